import json

import cv2
import numpy as np
import pytest
import typer
from cli_runner import call_cli
from PIL import Image
from support import (
    GRAPH_ENGINE,
    assert_cli_error,
    compute_max_abs_error,
    run_cli,
    run_cli_without,
    save_image,
)

from i2i import Translator
from i2i.cli.run import app


def read_tree(directory):
    files = (path for path in directory.rglob("[!.]*") if path.is_file())
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in files}


def test_run_has_the_documented_option_names():
    parameters = typer.main.get_command(app).params
    actual = {name for option in parameters for name in (*option.opts, *option.secondary_opts)}
    expected = """
        -o --out --overwrite --sample -m --model --strength --steady --no-steady --format --quality
        --max-size --webcam --camera --list-cameras --size --fps --fixed-size --frames --no-window
        --serve --virtual-camera --reconnect --engine --precision --threads --range --layout --json
        --version --install-completion --show-completion --scale --stroke-size --record-input
        --every-frame
    """
    assert {name for name in actual if name.startswith("-")} == set(expected.split())


def test_run_on_one_file_matches_the_python_api(tmp_path, make_random_image):
    pixels = make_random_image(31, 45)
    result = run_cli(
        "run", save_image(tmp_path / "a.png", pixels), "-o", tmp_path / "b.png", check=True
    )
    assert np.array_equal(Image.open(tmp_path / "b.png"), Translator()(pixels))
    assert f"cartoon on the {Translator().engine} engine" in result.stderr


def test_run_mirrors_a_directory_and_isolates_a_corrupt_file(tmp_path, make_random_image):
    names = [
        "a.jpg",
        "a.png",
        "UPPER.JPG",
        "deep/er/фото 1.webp",
        *(f"n/{n}.png" for n in range(115)),
    ]
    for index, name in enumerate(names):
        save_image(tmp_path / "in" / name, make_random_image(1 + index, 130 - index))
    for name in ("bad.jpg", "notes.txt", "._a.jpg"):
        (tmp_path / "in" / name).write_text("not an image")
    result = call_cli("run", "in", "-o", "out", "--json", cwd=tmp_path)
    assert result.returncode == 1
    assert "bad.jpg" in result.stderr and "notes.txt" in result.stderr
    expected = {"model": "cartoon", "engine": Translator().engine, "written": len(names)}
    assert json.loads(result.stdout) == {**expected, "reused": 0, "failed": ["in/bad.jpg"]}
    assert read_tree(tmp_path / "out").keys() == set(names)
    for name in names:
        source, target = (Image.open(tmp_path / directory / name) for directory in ("in", "out"))
        assert (target.size, target.format) == (source.size, source.format)


def test_rerun_translates_only_missing_or_outdated_outputs(
    tmp_path, make_random_image, identity_path
):
    for name in "abcd":
        save_image(tmp_path / f"in/{name}.png", make_random_image(9, 9))

    def count_written(*options):
        result = call_cli("run", "in", "-o", "out", "--json", *options, cwd=tmp_path, check=True)
        return json.loads(result.stdout)["written"]

    assert count_written() == 4
    first_outputs = read_tree(tmp_path / "out")
    assert count_written() == 0
    (tmp_path / "out/a.png").unlink()
    (tmp_path / "out/b.png").write_text("corrupt")
    save_image(tmp_path / "in/c.png", make_random_image(8, 8))
    assert count_written("--overwrite") == 3
    assert count_written("-m", identity_path) == 4
    assert count_written() == 4 and read_tree(tmp_path / "out")["d.png"] == first_outputs["d.png"]
    assert count_written("--strength", 0.5) == 4


def test_failed_job_reports_its_stale_output(tmp_path):
    source = save_image(tmp_path / "in/a.jpg", np.zeros((4, 4, 3), np.uint8))
    call_cli("run", "in", "-o", "out", cwd=tmp_path, check=True)
    source.write_text("not an image")
    assert_cli_error(
        call_cli("run", "in", "-o", "out", cwd=tmp_path), "out/a.jpg is from an earlier run"
    )


def test_run_preserves_bit_depth_and_alpha(tmp_path, make_random_image, identity_path):
    ramp = np.linspace(0, 65535, 40 * 50 * 4).astype(np.uint16).reshape(40, 50, 4)
    save_image(tmp_path / "in/gray and alpha.png", make_random_image(5, 6)[..., :2])
    for suffix in (".png", ".tif"):
        for name, samples in (("gray", ramp[..., 0]), ("rgb", ramp[..., :3]), ("rgba", ramp)):
            cv2.imwrite(str(tmp_path / f"in/{name}{suffix}"), samples)
    call_cli("run", "in", "-o", "out", "-m", identity_path, cwd=tmp_path, check=True)
    for name in read_tree(tmp_path / "in"):
        before, after = (
            cv2.imread(str(tmp_path / directory / name), -1) for directory in ("in", "out")
        )
        assert after.dtype == before.dtype and np.array_equal(after, before)


def test_run_applies_format_max_size_and_strength(tmp_path, make_random_image):
    pixels = make_random_image(20, 30)
    for name, image in (
        ("a.png", pixels),
        ("a.bmp", pixels),
        ("large.png", make_random_image(100, 200)),
    ):
        save_image(tmp_path / "in" / name, image)
    options = ("--format", "webp", "--quality", 100, "--max-size", 50, "--strength", 0.25)
    call_cli("run", "in", "-o", "out", *options, cwd=tmp_path, check=True)
    assert read_tree(tmp_path / "out").keys() == {"a.png.webp", "a.bmp.webp", "large.webp"}
    assert Image.open(tmp_path / "out/large.webp").size == (50, 25)
    expected = 0.75 * pixels + 0.25 * Translator()(pixels)
    assert compute_max_abs_error(Image.open(tmp_path / "out/a.png.webp"), expected) <= 0.5


def test_run_follows_directory_links_but_not_cycles(tmp_path, make_random_image):
    for name in ("in/a.png", "elsewhere/b.png"):
        save_image(tmp_path / name, make_random_image(4, 4))
    (tmp_path / "in/linked").symlink_to("../elsewhere")
    (tmp_path / "elsewhere/back").symlink_to("../in")
    (tmp_path / "in/up").symlink_to("..")
    call_cli("run", "in", "-o", "out", cwd=tmp_path, check=True)
    assert read_tree(tmp_path / "out").keys() == {"a.png", "linked/b.png"}


def test_run_separates_inputs_of_the_same_name(tmp_path, make_random_image):
    for name in ("x/a.png", "y/a.png"):
        save_image(tmp_path / name, make_random_image(4, 4))
    call_cli("run", "x/a.png", "y/a.png", "-o", "out", cwd=tmp_path, check=True)
    assert read_tree(tmp_path / "out").keys() == {"x/a.png", "y/a.png"}


def test_run_skips_an_output_directory_inside_the_input(tmp_path, make_random_image):
    save_image(tmp_path / "a.png", make_random_image(4, 4))
    for _ in range(2):
        call_cli("run", ".", "-o", "out", cwd=tmp_path, check=True)
    assert {name for name in read_tree(tmp_path) if name.endswith(".png")} == {"a.png", "out/a.png"}
    call_cli("run", ".", "-o", "out", "--strength", 0.5, cwd=tmp_path, check=True)
    original = save_image(tmp_path / "out/a.png", make_random_image(9, 9)).read_bytes()
    assert_cli_error(call_cli("run", ".", "-o", "out", cwd=tmp_path), "--overwrite")
    assert (tmp_path / "out/a.png").read_bytes() == original


@pytest.mark.parametrize(
    ("source", "output"),
    [
        ("in/a.png", "in/a.png"),
        ("in/a.png", "in"),
        ("in", "in"),
        ("in", "link"),
        ("in", "new/../in"),
        ("in", "in/more"),
        ("in", "."),
    ],
)
def test_run_never_overwrites_an_input(tmp_path, make_random_image, source, output):
    for name in ("a.png", "more/a.png", "in/a.png"):
        save_image(tmp_path / "in" / name, make_random_image(4, 4))
    (tmp_path / "link").symlink_to("in")
    before = read_tree(tmp_path)
    assert_cli_error(call_cli("run", source, "-o", output, cwd=tmp_path), "overwrit")
    assert read_tree(tmp_path) == before


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("absent -o out", "no file or directory absent"),
        ("empty -o out", "contains no images"),
        ("bad.jpg -o out.jpg", "cannot read bad.jpg"),
        ("good.png -o out.xyz", "cannot write out.xyz"),
        ("good.png -o bad.jpg/out.png", "cannot write"),
        ("good.png -o out --engine vulkan", "no engine 'vulkan'"),
        ("good.png -o out --precision fp16", "fp16"),
        ("good.png -o out.mp4", "no image suffix"),
        ("good.png -o out --format pdf", "no format 'pdf'"),
        ("good.png -o out --strength nan", "strength"),
        ("good.png -o out --frames 3", "--webcam"),
        ("good.png", "-o OUT"),
    ],
)
def test_run_reports_invalid_input_in_one_line_and_writes_nothing(
    tmp_path, make_random_image, arguments, cause
):
    (tmp_path / "empty").mkdir()
    (tmp_path / "bad.jpg").write_text("not an image")
    save_image(tmp_path / "good.png", make_random_image(4, 4))
    before = read_tree(tmp_path)
    assert_cli_error(call_cli("run", *arguments.split(), cwd=tmp_path), cause)
    assert read_tree(tmp_path) == before


def test_run_without_llvmlite_falls_back_unless_fused_is_requested(tmp_path):
    missing, arguments = ["llvmlite", "torch"], ("run", "--sample", "-o", tmp_path)
    assert_cli_error(
        run_cli_without(missing, *arguments, "--engine", "fused"), "fused engine needs"
    )
    assert f"on the {GRAPH_ENGINE} engine" in run_cli_without(missing, *arguments).stderr
    assert len(read_tree(tmp_path)) == 3
