"""i2i-run's --scale, --stroke-size and --record-input."""

import json

import av
import cv2
import numpy as np
import pytest
from cli_runner import call_cli
from PIL import Image
from support import (
    GRAPH_ENGINE,
    assert_cli_error,
    compute_max_abs_error,
    make_random_network,
    save_image,
)

from i2i import Translator
from i2i.formats.onnx_builder import build_model
from i2i.model.info import ModelInfo
from i2i.model.layers import Layer

ORANGE = (230, 120, 20)


@pytest.fixture
def run_subject_model(tmp_path):
    generator = make_random_network([Layer(3, 3, norm=False)]).fold_weights()
    model = build_model("m", generator, info=ModelInfo(kind="subject", training_scale=24))
    (tmp_path / "m.onnx").write_bytes(model.onnx_bytes)
    options = ("-m", "m.onnx", "--engine", GRAPH_ENGINE, "--json")
    return lambda arguments: call_cli("run", *arguments.split(), *options, cwd=tmp_path)


@pytest.fixture
def clip_path(tmp_path):
    path = tmp_path / "clip.avi"
    writer = cv2.VideoWriter(str(path), cv2.VideoWriter.fourcc(*"MJPG"), 30, (64, 48))
    for _ in range(600):
        writer.write(np.full((48, 64, 3), ORANGE[::-1], np.uint8))
    writer.release()
    return path


def test_run_translates_again_for_each_scaling(run_subject_model, tmp_path, make_random_image):
    save_image(tmp_path / "in/a.png", pixels := make_random_image(48, 64))
    for arguments, options in (
        ("", {}),
        ("--scale FULL", {"scale": "full"}),
        ("--scale 32", {"scale": 32}),
        ("--scale 32 --stroke-size 2", {"scale": 32, "stroke_size": 2}),
    ):
        assert json.loads(run_subject_model(f"in -o out {arguments}").stdout)["written"] == 1
        expected = Translator(tmp_path / "m.onnx", GRAPH_ENGINE, **options)(pixels)
        assert np.array_equal(Image.open(tmp_path / "out/a.png"), expected)


@pytest.mark.parametrize("name", ["content", "content.mp4"])
def test_live_run_records_input_beside_translation(name, run_subject_model, clip_path, tmp_path):
    arguments = f"--camera {clip_path.name} --no-window --frames 3 --stroke-size 2 -o last.png"
    report = json.loads(run_subject_model(f"{arguments} --record-input {name}").stdout)
    assert (report["working_width"], report["working_height"]) == (16, 12)
    if (path := tmp_path / name).is_dir():
        frames = [np.asarray(Image.open(frame_path)) for frame_path in path.glob("*.jpg")]
    else:
        with av.open(path) as container:
            frames = [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]
    assert compute_max_abs_error(frames, np.full((3, 48, 64, 3), ORANGE)) <= 6
    assert compute_max_abs_error(Image.open(tmp_path / "last.png"), frames[0]) > 50


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--sample -o out --scale half", "scale='half'"),
        ("--sample -o out --scale 0", "scale=0"),
        ("--sample -o out --stroke-size nan", "stroke_size=nan"),
        ("--sample -o out --record-input a.mp4", "need a camera"),
        ("--camera clip.avi --no-window -o out --record-input ./out", "both out"),
        ("--camera clip.avi --no-window --record-input clip.avi --overwrite", "clip.avi"),
    ],
)
def test_run_rejects_invalid_options(arguments, cause, run_subject_model, clip_path, tmp_path):
    expected = clip_path.read_bytes()
    assert_cli_error(run_subject_model(arguments), cause)
    assert clip_path.read_bytes() == expected and not (tmp_path / "out").exists()
