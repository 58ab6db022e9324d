"""The options of i2i-export, its sources, and fp32 ONNX files."""

import os
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from export_support import run_export
from PIL import Image
from support import (
    GRAPH_ENGINE,
    assert_cli_error,
    compute_max_abs_error,
    needs_fused,
    run_cli,
    run_cli_without,
    save_image,
    translate_with_torch,
)
from typer.main import get_command

from i2i import ModelError, Translator
from i2i.cli.export import app
from i2i.export.onnx import export_onnx
from i2i.export.sources import load_source
from i2i.model.layers import Generator
from i2i.network.checkpoint import build_ema_generator, load_checkpoint


def test_export_commands_keep_public_option_names():
    common = "source --out -o --direction --precision --overwrite --license --kind --training-scale"
    expected = {
        "onnx": "--calibrate --min-psnr --upsampling --pixels --range --layout",
        "tensorrt": "--calibrate --min-psnr --upsampling --min-size --size --max-size --library",
        "native": "--name --target --min-psnr --range --layout",
        "web": "--runtime --webgpu --range --layout",
    }
    actual = {
        name: {option for parameter in command.params for option in parameter.opts}
        for name, command in get_command(app).commands.items()
    }
    assert actual.pop("info") == {"source", "--direction", "--range", "--layout", "--json"}
    assert actual == {name: {*common.split(), *text.split()} for name, text in expected.items()}


def test_export_writes_each_direction_beside_checkpoint(checkpoint, tmp_path, make_random_image):
    source, image, outputs = shutil.copy(checkpoint, tmp_path), make_random_image(37, 50), []
    for direction, file_name in (("a2b", "ckpt.onnx"), ("b2a", "ckpt.b2a.onnx")):
        run_export("onnx", source, "--direction", direction)
        network = build_ema_generator(load_checkpoint(checkpoint), direction)
        outputs.append(actual := Translator(tmp_path / file_name)(image))
        assert compute_max_abs_error(actual, translate_with_torch(network, image)) <= 1
    assert compute_max_abs_error(*outputs) > 2


def test_run_accepts_checkpoint_without_torch(checkpoint, tmp_path, make_random_image):
    image = make_random_image(21, 30)
    input_path, output_path = save_image(tmp_path / "in.png", image), tmp_path / "out.png"
    result = run_cli_without(["torch"], "run", input_path, "-o", output_path, "-m", checkpoint)
    assert result.returncode == 0, result.stderr
    expected = translate_with_torch(build_ema_generator(load_checkpoint(checkpoint), "a2b"), image)
    assert compute_max_abs_error(Image.open(output_path), expected) <= 1


def test_export_accepts_bundled_model_without_torch(tmp_path, make_random_image):
    path, image = tmp_path / "uint8.onnx", make_random_image(19, 33)
    result = run_cli_without(
        ["torch"], "export", "onnx", "cartoon", "-o", path, "--pixels", "uint8"
    )
    assert result.returncode == 0, result.stderr
    assert compute_max_abs_error(Translator(path, GRAPH_ENGINE)(image), Translator()(image)) <= 1


def test_export_writes_nothing_if_parity_check_fails(checkpoint, tmp_path):
    source = load_source(str(checkpoint))
    *body_weights, last_weights = source.generator.weights
    shifted_weights = {**last_weights, "bias": last_weights["bias"] + np.float32(3 / 255)}
    generator = Generator(source.generator.layers, (*body_weights, shifted_weights))
    (path := tmp_path / "model.onnx").write_text("the earlier export")
    with pytest.raises(ModelError, match="differs by"):
        export_onnx(replace(source, generator=generator), path, "float32", "auto")
    assert path.read_text() == "the earlier export"


def test_export_never_overwrites_source(model_path, checkpoint):
    assert_cli_error(run_cli("export", "onnx", model_path), "overwrite")
    assert_cli_error(run_cli("export", "onnx", checkpoint, "-o", checkpoint), "overwrite")


@needs_fused
def test_export_checkpoint_without_torch_matches_export_with_torch(checkpoint, tmp_path):
    actual_path, expected_path = tmp_path / "actual.onnx", tmp_path / "expected.onnx"
    result = run_cli_without(["torch"], "export", "onnx", checkpoint, "-o", actual_path)
    assert result.returncode == 0, result.stderr
    run_export("onnx", checkpoint, "-o", expected_path)
    assert actual_path.read_bytes() == expected_path.read_bytes()


def test_export_rejects_unsupported_precision(checkpoint):
    assert_cli_error(run_cli("export", "onnx", checkpoint, "--precision", "bf16"), "bf16")


class MkdirPayload:
    """Creates `path` if it is unpickled without restrictions."""

    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize(
    ("key", "cause"), [("step", "more than tensors"), ("i2i_checkpoint", "format version")]
)
def test_load_source_runs_no_pickled_code(tmp_path, key, cause):
    contents = {"i2i_checkpoint": 2} | {key: MkdirPayload(tmp_path / "created")}
    torch.save(contents, tmp_path / "ckpt.pt")
    with pytest.raises(ModelError, match=cause):
        load_source(str(tmp_path / "ckpt.pt"))
    assert not (tmp_path / "created").exists()


def test_load_source_rejects_unrecognized_checkpoint(features_path):
    with pytest.raises(ModelError, match="not an i2i checkpoint"):
        load_source(str(features_path))
