"""`model_translate_frame` and the library's settings: formats, strength, scale and memory."""

import shutil
import subprocess
from pathlib import Path

import numpy as np
import psutil
import pytest
from cli_runner import call_cli
from native_library import describe_frame, load_library, translate_planes, translate_rgb
from random_models import make_random_generator
from support import compute_max_abs_error, needs_fused
from yuv_reference import (
    COLOR_SPACES,
    MAX_ROUNDING_ERROR,
    YUV_FORMATS,
    decode_yuv,
    encode_yuv,
    make_random_yuv,
    pack_planes,
)

from i2i import Translator
from i2i.formats.onnx_builder import build_model
from i2i.model.info import ModelInfo
from i2i.model.layers import Layer

pytestmark = [needs_fused, pytest.mark.skipif(not shutil.which("cc"), reason="needs cc")]

LAYERS = [
    Layer(3, 8, activation="relu"),
    Layer(8, 8, stride=2, activation="relu"),
    Layer(8, 3, upsample=True, padding="replicate", norm=False, add=0),
]
# The last has enough pixels for several tasks.
SIZES = [(1, 1), (7, 33), (10, 16), (203, 331)]
BAD_ARGUMENT = 1


def export_model(directory, **info):
    model = build_model("m", make_random_generator(LAYERS), info=ModelInfo(**info))
    (directory / "m.onnx").write_bytes(model.onnx_bytes)
    call_cli("export", "native", directory / "m.onnx", "-o", directory, check=True)
    return directory


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return export_model(tmp_path_factory.mktemp("frames"), kind="subject", training_scale=24)


@pytest.fixture
def library(directory):
    library = load_library(directory / "libmodel.so")
    assert library.model_set_scale(0, 1) == library.model_set_threads(2) == 0
    yield library
    library.model_set_memory_limit(0)


@pytest.mark.parametrize("pixel_format", YUV_FORMATS)
@pytest.mark.parametrize("color_space", COLOR_SPACES, ids=str)
def test_yuv_frames_match_standard_equations(library, pixel_format, color_space):
    for size in SIZES:
        yuv, rgb = make_random_yuv(*size), np.empty((*size, 3), np.uint8)
        planes = pack_planes(pixel_format, *yuv)
        source = describe_frame(planes, pixel_format, *color_space)
        assert library.model_translate_frame(source, describe_frame([rgb]), 0) == 0
        assert compute_max_abs_error(rgb, decode_yuv(*yuv, *color_space)) < MAX_ROUNDING_ERROR
        expected = pack_planes(pixel_format, *encode_yuv(translate_rgb(library, rgb), *color_space))
        actual = translate_planes(library, planes, pixel_format, *color_space)
        assert max(map(compute_max_abs_error, actual, expected)) < MAX_ROUNDING_ERROR


def test_packed_frames_match_their_rgb(library, make_random_image):
    for size in SIZES:
        rgb, alpha = make_random_image(*size), make_random_image(*size)[..., 0]
        translated = translate_rgb(library, rgb)
        for name in ("rgb", "bgr", "rgba", "bgra"):
            order = ["rgba".index(channel) for channel in name]
            pixels, expected = (np.dstack([x, alpha]).take(order, 2) for x in (rgb, translated))
            assert np.array_equal(translate_planes(library, [pixels], name)[0], expected)
        opaque = np.zeros((*size, 4), np.uint8)
        library.model_translate_frame(describe_frame([rgb]), describe_frame([opaque], "rgba"), 1)
        assert np.array_equal(opaque[..., :3], translated) and (opaque[..., 3] == 255).all()
        luma = translate_rgb(library, np.dstack([alpha] * 3)) @ [0.299, 0.587, 0.114]
        (gray,) = translate_planes(library, [alpha.copy()], "gray")
        assert compute_max_abs_error(gray, luma) < MAX_ROUNDING_ERROR


def test_float_frames_are_clipped_and_rounded(library, make_random_image):
    rgb = make_random_image(9, 35)
    floats = (rgb / 255).astype(np.float32)
    floats[0, :2], rgb[0, :2] = [[np.nan, -np.inf, -1], [np.inf, 1e30, 2]], [[0], [255]]
    (actual,) = translate_planes(library, [floats], "rgb_float")
    assert compute_max_abs_error(actual, translate_rgb(library, rgb) / 255) < 1e-6


@pytest.mark.parametrize("pixel_format", ["rgb", "bgra", "nv12", "i420"])
@pytest.mark.parametrize(("padding", "row_step"), [(0, 1), (5, 1), (0, -1)])
def test_frames_with_row_strides_translate_in_place(library, pixel_format, padding, row_step):
    yuv = make_random_yuv(9, 35)
    planes = [np.dstack([yuv[0] + index * 50 for index in range(len(pixel_format))])]
    planes = pack_planes(pixel_format, *yuv) if pixel_format in YUV_FORMATS else planes
    expected = translate_planes(library, planes, pixel_format, strength=0.5)
    buffers = [np.full((len(p), p.shape[1] + padding, *p.shape[2:]), 7, np.uint8) for p in planes]
    views = [buffer[::row_step, : p.shape[1]] for buffer, p in zip(buffers, planes, strict=True)]
    for view, plane in zip(views, planes, strict=True):
        view[...] = plane
    frame = describe_frame(views, pixel_format)
    assert library.model_translate_frame(frame, frame, 0.5) == 0
    assert all(map(np.array_equal, views, expected))
    assert all((buffer[:, buffer.shape[1] - padding :] == 7).all() for buffer in buffers)


@pytest.mark.parametrize("strength", [0, 0.3, 1])
def test_strength_interpolates_from_input_to_translation(library, strength, make_random_image):
    rgb = make_random_image(*SIZES[-1])
    expected = rgb + strength * (translate_rgb(library, rgb).astype(float) - rgb)
    (actual,) = translate_planes(library, [rgb], strength=strength)
    assert compute_max_abs_error(actual, expected) < MAX_ROUNDING_ERROR


def assert_same_scaling(actual, expected):
    """A reduced pixel may round either way, which the model then amplifies."""
    errors = np.abs(actual.astype(int) - expected)
    assert errors.max() <= 2 and errors.mean() < 0.02


@pytest.mark.parametrize(("scale", "stroke_size"), [(24, 1), (0, 0.5), (0, 1.7), (0, 16), (100, 2)])
def test_working_size_matches_python(library, directory, scale, stroke_size, make_random_image):
    translate = Translator(directory / "m.onnx", scale=scale or "full", stroke_size=stroke_size)
    assert library.model_set_scale(scale, stroke_size) == 0
    for size in [*SIZES, (48, 96), (131, 27)]:
        rgb = make_random_image(*size)
        assert_same_scaling(translate_planes(library, [rgb])[0], translate(rgb))


@pytest.mark.parametrize("channels", [(3, 3), (1, 3), (3, 1)], ids=str)
def test_only_frames_default_to_the_training_scale(channels, tmp_path, make_random_image):
    info = {"input_channels": channels[0], "output_channels": channels[1]}
    path = export_model(tmp_path, kind="subject", training_scale=24, **info) / "libmodel.so"
    library, rgb = load_library(path), make_random_image(61, 83)
    expected = Translator(tmp_path / "m.onnx")(rgb)
    assert_same_scaling(translate_planes(library, [rgb])[0], expected)
    assert_same_scaling(Translator(path, "native")(rgb), expected)
    full_size = Translator(tmp_path / "m.onnx", scale="full")(rgb)
    assert compute_max_abs_error(translate_rgb(library, rgb), full_size) <= 1
    assert compute_max_abs_error(expected, full_size) > 10


def test_memory_limit_streams_a_model_with_norms(library, make_random_image):
    rgb, results, held_bytes = make_random_image(1500, 1000), [], []
    for limit_bytes in (0, 30_000_000, 1):
        library.model_set_memory_limit(limit_bytes)
        results.append(translate_rgb(library, rgb))
        rss_bytes = psutil.Process().memory_info().rss
        library.model_release()
        held_bytes.append(rss_bytes - psutil.Process().memory_info().rss)
    assert all(np.array_equal(result, results[0]) for result in results)
    assert held_bytes[0] > 40_000_000 and max(held_bytes[1:]) < 30_000_000


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("width", 0),
        ("width", 6),
        ("height", 65536),
        ("pixel_format", -1),
        ("pixel_format", 9),
        ("yuv_matrix", 2),
        ("full_range", 2),
        ("planes", (1, 0, 0)),
        ("row_strides", (6, 0, 0)),
        ("row_strides", (0, -7, 0)),
    ],
)
def test_invalid_frame_is_rejected(library, field, value):
    planes = pack_planes("nv12", *make_random_yuv(5, 7))
    valid, invalid = describe_frame(planes, "nv12"), describe_frame(planes, "nv12")
    setattr(invalid, field, value)
    assert library.model_translate_frame(valid, invalid, 1) == BAD_ARGUMENT
    assert library.model_translate_frame(invalid, valid, 1) == BAD_ARGUMENT


def test_invalid_settings_are_rejected(library, make_random_image):
    frame = describe_frame([rgb := make_random_image(5, 7)])
    original = rgb.copy()
    for arguments in [(None, frame, 1), *((frame, frame, x) for x in (-0.1, 1.1, np.nan))]:
        assert library.model_translate_frame(*arguments) == BAD_ARGUMENT
    assert np.array_equal(rgb, original)
    for arguments in [(-1, 1), (7, 1), (0, 0.4), (0, 17), (0, np.nan)]:
        assert library.model_set_scale(*arguments) == BAD_ARGUMENT


@pytest.mark.skipif(not shutil.which("valgrind"), reason="needs valgrind")
def test_every_pair_of_formats_stays_within_its_buffers(directory):
    source, program = Path(__file__).with_name("frame_client.c"), directory / "client"
    options = (f"-I{directory}", directory / "libmodel.a", "-lpthread", "-Wall", "-Werror")
    subprocess.run(["cc", source, *options, "-o", program], check=True)
    command = ["valgrind", "--quiet", "--error-exitcode=9", program]
    assert subprocess.check_output(command) == b"fp32\n"
