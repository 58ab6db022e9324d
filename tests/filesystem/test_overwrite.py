"""The overwrite policy, and the manifest that it and reruns rely on."""

import hashlib
import json
import os
import shutil
import subprocess
import sys
import time

import pytest
from cli_runner import call_cli
from support import assert_cli_error, save_image

from i2i.cli.common import parse_size
from i2i.errors import I2IError
from i2i.filesystem import atomic_path, atomic_write, guard_outputs, remove_partial_files


def read_tree(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("arguments", "existing"),
    [
        ("run in -o out", "out/b.png"),
        ("run in -o new/../out", "out/b.png"),
        ("run in/a.png in/b.png -o in --format jpg", "in/b.jpg"),
        ("run in/a.png -o out", "out/a.png"),
        ("export onnx vangogh", "vangogh.onnx"),
        ("export onnx vangogh -o out", "out/vangogh.onnx"),
    ],
)
def test_unlisted_file_stops_the_command_before_any_write(
    tmp_path, make_random_image, arguments, existing
):
    for name in ("in/a.png", "in/b.png", "out/c.png"):
        save_image(tmp_path / name, make_random_image(4, 4))
    (tmp_path / existing).write_text("the user's file")
    expected = read_tree(tmp_path)
    assert_cli_error(call_cli(*arguments.split(), cwd=tmp_path), "--overwrite")
    assert read_tree(tmp_path) == expected
    call_cli(*arguments.split(), "--overwrite", cwd=tmp_path, check=True)
    assert (tmp_path / existing).read_bytes() != b"the user's file"


def test_named_file_is_replaced_but_never_an_input(tmp_path, make_random_image):
    source, target = (
        save_image(tmp_path / name, make_random_image(4, 4)) for name in ("in.png", "out.png")
    )
    previous = target.read_bytes()
    call_cli("run", source, "-o", target, check=True)
    assert target.read_bytes() != previous and len(list(tmp_path.iterdir())) == 2
    assert_cli_error(call_cli("run", source, "-o", source, "--overwrite"), "overwrite an input")


def test_export_replaces_only_its_own_unchanged_variant(tmp_path):
    for options in ((), ("--pixels", "UINT8", "--precision", "FP32"), ()):
        call_cli("export", "onnx", "vangogh", *options, cwd=tmp_path, check=True)
    names = {path.name for path in tmp_path.glob("*.onnx")}
    assert names == {"vangogh.onnx", "vangogh.uint8.onnx"}


@pytest.mark.skipif("I2I_WEB_RUNTIME" not in os.environ, reason="needs I2I_WEB_RUNTIME")
def test_web_export_keeps_the_users_edits(tmp_path):
    for _ in range(2):
        call_cli("export", "web", "vangogh", "-o", tmp_path, check=True)
    (tmp_path / "page.css").write_text("body { color: red }")
    assert_cli_error(call_cli("export", "web", "vangogh", "-o", tmp_path), "page.css")
    assert (tmp_path / "page.css").read_text() == "body { color: red }"


@pytest.mark.parametrize("arguments", ["run --sample", "export onnx vangogh", "export web vangogh"])
def test_dash_is_not_an_output_path(tmp_path, arguments):
    assert_cli_error(call_cli(*arguments.split(), "-o", "-", cwd=tmp_path), "standard output")
    assert not list(tmp_path.iterdir())


def test_outputs_of_release_0_3_0_are_recognized_after_a_move(tmp_path, make_random_image):
    save_image(tmp_path / "in/a.png", make_random_image(4, 4))
    status = save_image(tmp_path / "old/a.png", make_random_image(4, 4)).stat()
    record = repr(("a.png", status.st_size, status.st_mtime_ns))
    (tmp_path / "old/.i2i-done").write_text(hashlib.sha256(record.encode()).hexdigest()[:32])
    shutil.move(tmp_path / "old", tmp_path / "out")
    result = call_cli("run", "in", "-o", "out", "--json", cwd=tmp_path, check=True)
    assert json.loads(result.stdout)["written"] == 1


def test_file_that_appears_during_a_run_is_not_replaced(tmp_path):
    path = tmp_path / "a.txt"
    with guard_outputs(tmp_path, [path], [], overwrite=False):
        path.write_text("saved meanwhile")
        with pytest.raises(I2IError, match="--overwrite"), atomic_write(path) as file:
            file.write(b"output")
    assert read_tree(tmp_path) == {path: b"saved meanwhile"}


def test_only_stale_partial_files_are_removed(tmp_path):
    script = (
        "import os, sys, pathlib, i2i.filesystem\n"
        "with i2i.filesystem.atomic_write(pathlib.Path(sys.argv[1])): os._exit(0)"
    )
    with atomic_path(tmp_path / "a.txt") as running_path:
        running_path.touch()
        subprocess.run([sys.executable, "-c", script, tmp_path / "killed.txt"], check=True)
        remote_paths = [tmp_path / f".partial-{digit * 32}.jpg" for digit in "01"]
        for path in (*remote_paths, users_path := tmp_path / ".partial-notes.txt"):
            path.touch()
        for path in (remote_paths[0], users_path):
            os.utime(path, (0, time.time() - 2 * 86_400))
        assert len(list(tmp_path.iterdir())) == 5
        remove_partial_files(tmp_path)
        assert set(tmp_path.iterdir()) == {running_path, remote_paths[1], users_path}


@pytest.mark.parametrize("text", ["1280x720", "1280X720", "1280 \N{MULTIPLICATION SIGN} 720"])
def test_parse_size_accepts_common_spellings(text):
    assert parse_size(text) == (1280, 720)
