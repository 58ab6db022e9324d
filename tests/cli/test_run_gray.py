"""A model with a gray output writes one-channel files."""

import imagecodecs
import numpy as np
import pytest
import tifffile
from cli_runner import call_cli
from PIL import Image
from support import GRAPH_ENGINE, compute_max_abs_error, make_random_network, save_image

from i2i import Translator
from i2i.formats.onnx_builder import build_model
from i2i.images import read_image_sequence
from i2i.model.info import ModelInfo
from i2i.model.layers import Layer

GENERATOR = make_random_network([Layer(1, 1, norm=False, add=0)]).fold_weights()
MODEL = build_model("gray", GENERATOR, info=ModelInfo(input_channels=1, output_channels=1))


def run_gray_model(input_path, output_path, *options):
    (model_path := input_path.with_name("gray.onnx")).write_bytes(MODEL.onnx_bytes)
    arguments = (input_path, "-o", output_path, "-m", model_path, "--engine", GRAPH_ENGINE)
    call_cli("run", *arguments, *options, check=True)
    return output_path


@pytest.mark.parametrize("suffix", [".png", ".tif"])
@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
@pytest.mark.parametrize("channel_count", [1, 2], ids=["opaque", "alpha"])
def test_gray_file_keeps_channels_and_bit_depth(suffix, dtype, channel_count, tmp_path):
    shape = (9, 12, channel_count)
    samples = np.random.default_rng(0).integers(1, np.iinfo(dtype).max, shape, dtype)
    (tmp_path / "in.png").write_bytes(imagecodecs.png_encode(samples))
    path = run_gray_model(tmp_path / "in.png", tmp_path / f"out{suffix}")
    actual = (
        imagecodecs.png_decode(path.read_bytes()) if suffix == ".png" else tifffile.imread(path)
    )
    expected = samples.copy()
    expected[..., 0] = Translator(MODEL, GRAPH_ENGINE)(samples[..., [0, 0, 0]])[..., 0]
    assert actual.dtype == dtype and np.array_equal(actual, expected.squeeze())
    assert np.array_equal(read_image_sequence(path).frames[0].rgb[..., 1], expected[..., 0])


@pytest.mark.parametrize(
    ("name", "options", "mode"),
    [
        ("out.jpg", ("--quality", 100), "L"),
        ("out.bmp", (), "L"),
        ("out.webp", ("--quality", 100), "RGB"),
        ("out.png", ("--strength", 0.5), "RGB"),
    ],
)
def test_color_file_becomes_gray_where_nothing_is_lost(
    name, options, mode, tmp_path, make_random_image
):
    input_path = save_image(tmp_path / "in.png", pixels := make_random_image(9, 12))
    expected = Translator(MODEL, GRAPH_ENGINE)(pixels)
    expected = expected / 2 + pixels / 2 if "--strength" in options else expected
    with Image.open(run_gray_model(input_path, tmp_path / name, *options)) as actual:
        assert actual.mode == mode
        assert compute_max_abs_error(actual.convert("RGB"), expected) <= 1
