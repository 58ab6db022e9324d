"""The working size: resampling, and applying a model's change to the full-size image."""

import importlib
import pickle
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image
from support import GRAPH_ENGINE, compute_max_abs_error, make_random_network, needs_fused

from i2i import I2IError, Translator
from i2i.formats.onnx_builder import build_model
from i2i.model.info import ModelInfo
from i2i.model.layers import Layer
from i2i.runtime.scaling import Scaling

SUBJECT = ModelInfo(kind="subject", training_scale=16)
LUMA = np.array([[0.299], [0.587], [0.114]])


def resize_with_pillow(image, size):
    planes = (Image.fromarray(plane) for plane in np.moveaxis(image.astype(np.float32), -1, 0))
    return np.dstack([plane.resize(size, Image.Resampling.BICUBIC) for plane in planes])


def translate_with_pillow(translate, image, size):
    max_value = np.iinfo(image.dtype).max
    resized = np.rint(resize_with_pillow(image, size)).clip(0, max_value).astype(image.dtype)
    change = translate(resized).astype(float) - resized
    return (image + resize_with_pillow(change, image.shape[1::-1])).clip(0, max_value)


@pytest.fixture(scope="module")
def subject_model():
    generator = make_random_network([Layer(3, 3, norm=False, add=0)]).fold_weights()
    return build_model("subject", generator, info=SUBJECT)


@pytest.fixture(params=["resampling", pytest.param("resampling_kernels", marks=needs_fused)])
def functions(request):
    return importlib.import_module(f"i2i.runtime.{request.param}")


@pytest.mark.parametrize("seed", range(30))
def test_resampling_matches_pillow(functions, seed, make_random_image):
    height, width, *size = map(int, np.exp(np.random.default_rng(seed).uniform(0, 6, 4)))
    image, translated = make_random_image(height, width)[::-1], make_random_image(*size[::-1])
    functions.resize_into(image, resized := np.empty_like(translated))
    assert compute_max_abs_error(resized, resize_with_pillow(image, size).clip(0, 255)) < 0.51
    functions.add_residual(image, resized, translated, SUBJECT, actual := image.copy())
    expected = image + resize_with_pillow(translated.astype(int) - resized, (width, height))
    assert compute_max_abs_error(actual, expected.clip(0, 255)) < 0.51


def test_resize_splits_large_products(functions, make_random_image):
    image = make_random_image(700, 1000)
    functions.resize_into(image, actual := np.empty((350, 99, 3), np.uint8))
    assert compute_max_abs_error(actual, resize_with_pillow(image, (99, 350)).clip(0, 255)) < 0.51


@needs_fused
def test_kernels_reject_translation_of_another_size(make_random_image):
    from i2i.runtime.resampling_kernels import add_residual

    image, resized, translated = (make_random_image(size, size) for size in (9, 4, 5))
    with pytest.raises(ValueError, match="resized is uint8"):
        add_residual(image, resized, translated, SUBJECT, image.copy())


@pytest.mark.parametrize(
    ("kind", "options", "size", "expected"),
    [
        ("subject", {}, (1920, 1080), (455, 256)),
        ("subject", {}, (1080, 1920), (256, 455)),
        ("subject", {}, (900, 200), (900, 200)),
        ("subject", {"scale": "full"}, (1920, 1080), (1920, 1080)),
        ("subject", {"scale": 540}, (1920, 1080), (960, 540)),
        ("subject", {"stroke_size": 0.5}, (1024, 512), (1024, 512)),
        *((kind, {}, (640, 480), (640, 480)) for kind in ("style", "tone", "paired", "unknown")),
        ("style", {"stroke_size": 2}, (641, 480), (321, 240)),
        ("style", {"stroke_size": 16}, (100, 1), (6, 1)),
        ("unknown", {"scale": np.int64(240)}, (640, 480), (320, 240)),
    ],
)
def test_working_size_follows_kind_and_options(kind, options, size, expected):
    scaling = Scaling(ModelInfo(kind=kind, training_scale=256), **options)
    assert scaling.get_working_size(*size) == expected


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
@pytest.mark.parametrize("stroke_size", [0.5, 1, 1.7])
def test_scaled_engine_matches_pillow_reference(dtype, stroke_size):
    batch = np.random.default_rng(0).integers(np.iinfo(dtype).max, size=(2, 50, 71, 3), dtype=dtype)
    scaling = Scaling(SUBJECT, stroke_size=stroke_size)
    actual = scaling.wrap_engine(np.invert)(batch)
    size = scaling.get_working_size(71, 50)
    expected = [translate_with_pillow(np.invert, image, size) for image in batch]
    # A resized value at a tie may round either way, and inverting doubles that difference.
    assert actual.dtype == dtype and compute_max_abs_error(actual, expected) < 2.6
    assert np.abs(actual - np.array(expected)).mean() < 0.3


def test_unchanged_region_keeps_every_pixel(make_random_image):
    def darken_left_half(batch):
        return np.concatenate([batch[:, :, :8] // 2, batch[:, :, 8:]], 2)

    batch = make_random_image(1, 64, 64)
    actual = Scaling(SUBJECT).wrap_engine(darken_left_half)(batch)
    assert np.array_equal(actual[:, :, 40:], batch[:, :, 40:])
    assert actual[:, :, :24].mean() < 0.6 * batch.mean()


@pytest.mark.parametrize("channels", [(1, 1), (3, 1), (1, 3)], ids=str)
def test_scaled_gray_model_adds_no_color_detail(
    channels, functions, monkeypatch, make_random_image
):
    monkeypatch.setattr("i2i.runtime.scaling._load_kernels", lambda: functions)
    tint = [10, 0, -10] if channels[1] == 3 else [0, 0, 0]
    info = replace(SUBJECT, input_channels=channels[0], output_channels=channels[1])
    engine = Scaling(info).wrap_engine(lambda x: np.rint(x @ LUMA + tint).astype(np.uint8))
    batch = 64 + make_random_image(1, 40, 50) // 2
    actual = engine(batch)
    assert compute_max_abs_error(actual, batch @ LUMA + tint) < 1.3
    assert channels[1] == 3 or not np.ptp(actual, axis=-1).any()


def test_translator_runs_subject_model_at_training_scale(subject_model, make_random_image):
    translate, pixels = Translator(subject_model, GRAPH_ENGINE), make_random_image(48, 60)
    unscaled = Translator(subject_model, GRAPH_ENGINE, scale="full")
    assert translate.get_working_size(60, 48) == (20, 16)
    expected = translate_with_pillow(unscaled, pixels, (20, 16))
    assert compute_max_abs_error(translate(pixels), expected) < 1.5
    assert compute_max_abs_error(unscaled(pixels), expected) > 10
    assert np.array_equal(translate(pixels[:16]), unscaled(pixels[:16]))


def test_pickled_translator_keeps_scaling(subject_model, make_random_image):
    translate = Translator(subject_model, GRAPH_ENGINE, scale=24, stroke_size=2)
    copy, pixels = pickle.loads(pickle.dumps(translate)), make_random_image(48, 60)
    assert copy.get_working_size(60, 48) == (15, 12)
    assert np.array_equal(copy(pixels), translate(pixels))


@pytest.mark.parametrize(
    "options",
    [
        *({"scale": scale} for scale in ("half", "256", 0, 256.0, True, None, 2**40)),
        *({"stroke_size": size} for size in (0, 17, float("nan"), "2", None)),
    ],
    ids=str,
)
def test_translator_rejects_invalid_scaling(subject_model, options):
    with pytest.raises(I2IError, match=f"{next(iter(options))}="):
        Translator(subject_model, **options)
