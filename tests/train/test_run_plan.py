"""What a run takes from its data: the method, the channels, the precision and the model info."""

import numpy as np
import pytest
import torch
from cli_runner import call_cli
from support import GRAPH_ENGINE, assert_cli_error, save_image, write_domains

from i2i import Translator
from i2i.bundled import list_sample_images
from i2i.formats.loading import load_model
from i2i.images import read_image
from i2i.network.device import autocast_bf16
from i2i.train import resume_training, train_model
from i2i.train.run_plan import plan_new_run
from i2i.train.trainer import Trainer

CPU = torch.device("cpu")
SMALL_SETTINGS = {"width": 4, "critic_width": 4, "batch": 1, "steps": 1}


@pytest.fixture(autouse=True)
def skip_plots(monkeypatch):
    monkeypatch.setattr("i2i.train.trainer.plot_history", lambda path, history: None)


@pytest.fixture(scope="module")
def photos():
    """24 crops of the bundled photos."""
    images, rng = (
        [read_image(path).rgb[::2, ::2] for path in list_sample_images()],
        np.random.default_rng(0),
    )
    corners = rng.integers(0, 80, (24, 2))
    return np.stack([images[n % 3][y : y + 48, x : x + 48] for n, (y, x) in enumerate(corners)])


def get_choice(*paths, is_paired=False, **overrides):
    config = plan_new_run(paths, overrides, is_paired).config
    return config.method, config.preset


def test_pairs_are_recognized_by_content_and_not_by_name(tmp_path, photos):
    aligned = write_domains(tmp_path / "aligned", photos[:8], photos[:8] // 2)
    unrelated = write_domains(tmp_path / "unrelated", photos[:12], photos[12:])
    one_scene = write_domains(tmp_path / "one_scene", photos[[0] * 8], photos[[0] * 8])
    assert get_choice(aligned) == get_choice(aligned, is_paired=True) == ("paired", "default")
    assert get_choice(unrelated) == ("shared-d", "repaint")
    assert (
        get_choice(one_scene) == get_choice(unrelated, features="none") == ("shared-d", "default")
    )
    assert get_choice(unrelated, is_paired=True) == ("paired", "synthesis")


def test_side_by_side_pairs_yield_to_explicit_settings(tmp_path, photos):
    for index, photo in enumerate(photos[:3]):
        save_image(tmp_path / f"train/{index}.png", np.hstack([photo, 255 - photo]))
    assert get_choice(tmp_path, width=8) == ("paired", "default")
    assert get_choice(tmp_path, method="one-gan") == ("one-gan", "default")
    assert get_choice(tmp_path, preset="subject") == ("shared-d", "subject")
    assert get_choice(tmp_path, l1_weight=3) == ("shared-d", "default")
    assert plan_new_run([tmp_path], {"preset": "default"}).reason == ""


def test_few_references_select_style(tmp_path, photos):
    write_domains(tmp_path, photos[:20], photos[20:])
    assert get_choice(tmp_path) == ("style", "default")
    assert get_choice(tmp_path / "trainB", tmp_path / "trainA/0.png") == ("style", "default")
    assert get_choice(tmp_path / "trainB", tmp_path / "trainA", swap="true") == ("style", "default")
    assert get_choice(tmp_path, swap=True)[0] != "style"


def test_choice_is_logged_stored_and_kept_on_resume(tmp_path, photos):
    write_domains(tmp_path, photos[:4], photos[:4] // 2)
    options = ("--features", "none", "--width", 4, "--steps", 1, "--license", "CC0-1.0")
    result = call_cli("train", tmp_path, "--out", tmp_path / "run", *options, check=True)
    resumed = resume_training(tmp_path / "run", steps=2)
    info = load_model(resumed.checkpoint_path).info
    assert f"chose --method paired --preset default: {info.reason}\n" in result.stderr
    assert (info.kind, info.training_scale, info.license) == ("paired", 48, "CC0-1.0")
    assert "same name" in info.reason and resumed.step == 2 and resumed.sample_grid_path.is_file()
    settings = {"method": "distill", "teacher": str(resumed.checkpoint_path)}
    student_info = plan_new_run([tmp_path], settings).make_model_info()
    assert (student_info.kind, student_info.license) == ("paired", "CC0-1.0")


@pytest.mark.parametrize(
    ("option", "cause"),
    [("--license=a\nb", "license"), ("--set=output_directory=x", "no method has")],
)
def test_train_command_rejects_invalid_text_and_names(option, cause, tmp_path, data):
    assert_cli_error(call_cli("train", data, "--out", tmp_path, option), cause)


@pytest.mark.parametrize(
    ("method", "channels"),
    [("shared-d", (1, 3)), ("one-gan", (3, 1)), ("cyclegan", (1, 3)), ("paired", (1, 1))],
)
def test_gray_data_trains_one_channel_generators(method, channels, tmp_path, photos):
    domains = (photos[:2] if count == 3 else photos[2:4, ..., 0] for count in channels)
    write_domains(tmp_path, *domains)
    settings = {"features": "none"} if method in ("shared-d", "paired") else {}
    result = train_model(
        tmp_path, output_directory=tmp_path / "run", method=method, **settings, **SMALL_SETTINGS
    )
    for direction, expected in [("a2b", channels), ("b2a", channels[::-1])][
        : 1 + (method in ("shared-d", "cyclegan"))
    ]:
        model = load_model(result.checkpoint_path, direction=direction)
        assert (model.info.input_channels, model.info.output_channels) == expected
        outputs = Translator(model, GRAPH_ENGINE)(photos[0])
        assert (outputs == outputs[..., :1]).all() == (expected[1] == 1)


def test_gray_model_is_fine_tuned_in_rgb_on_color_data(tmp_path, photos, data):
    write_domains(tmp_path, photos[:2, ..., 0], photos[2:4, ..., 0])
    result = train_model(
        tmp_path, output_directory=tmp_path / "run", method="cyclegan", **SMALL_SETTINGS
    )
    for directory, expected in [(tmp_path, 1), (data, 3)]:
        config = plan_new_run(
            [directory], {"method": "cyclegan", "init": str(result.checkpoint_path)}
        ).config
        assert config.layers[0].in_channels == config.layers[-1].out_channels == expected


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_16_bit_data_trains_without_bf16(dtype, tmp_path, photos, monkeypatch):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: True)
    write_domains(tmp_path, *[photos[:2, ..., 0].astype(dtype)] * 2)
    trainer = Trainer.start([tmp_path], tmp_path / "run", {"features": "none", "width": 4}, CPU)

    def report_precision(a, b, **_):
        with autocast_bf16(CPU):
            return {"product": a @ b}

    trainer.method.step = report_precision
    actual = trainer.train_step(torch.eye(2), torch.eye(2))["product"].dtype
    assert actual == (torch.float32 if dtype == np.uint16 else torch.bfloat16)
