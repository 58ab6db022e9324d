"""Every engine against torch, and against the NumPy reference."""

from dataclasses import replace
from typing import get_args

import numpy as np
import pytest
import reference
from random_models import HEAVY_LAYERS, make_random_layers
from reference import MAX_ROUNDING_ERROR
from support import (
    ENGINES,
    GRAPH_ENGINE,
    compute_max_abs_error,
    make_random_network,
    needs_fused,
    translate_with_torch,
)

from i2i import Translator
from i2i.bundled import list_sample_images
from i2i.formats.loading import load_model
from i2i.formats.onnx_builder import build_model
from i2i.images import read_image, resize_image
from i2i.model.layers import Activation, Layer

SIZES = [(1, 1), (1, 9), (7, 1), (2, 2), (3, 5), (16, 16), (33, 47), (130, 61), (9, 1100)]


@pytest.mark.parametrize("engine", ENGINES)
def test_engines_match_torch_at_every_size(network, engine, make_random_image):
    translate = Translator(build_model("test", network.fold_weights()), engine, threads=2)
    for size in SIZES:
        pixels = make_random_image(*size)
        expected = translate_with_torch(network, pixels)
        assert compute_max_abs_error(translate(pixels), expected) < MAX_ROUNDING_ERROR, size


@needs_fused
def test_avx2_kernels_match_torch(network, make_random_image, monkeypatch):
    monkeypatch.setenv("I2I_MAX_ISA", "avx2")
    translate = Translator(build_model("test", network.fold_weights()), "fused", threads=3)
    for size in [(1, 1), (61, 35), (6, 700)]:
        pixels = make_random_image(*size)
        expected = translate_with_torch(network, pixels)
        assert compute_max_abs_error(translate(pixels), expected) < MAX_ROUNDING_ERROR, size


@pytest.mark.parametrize("upsampling", ["fused", "unfused"])
@pytest.mark.parametrize("pixel_format", ["float32", "uint8"])
def test_graph_variants_match_reference_at_borders(
    network, upsampling, pixel_format, make_random_image
):
    model = build_model("test", network.fold_weights(), pixel_format, upsampling)
    has_upsampling = any(layer.upsample for layer in network.layers)
    assert (b"Resize" in model.onnx_bytes) == (has_upsampling and upsampling == "unfused")
    for size in [(1, 1), (5, 8), (22, 15)]:
        pixels = make_random_image(*size)
        expected = reference.translate(model.generator, pixels)
        actual = Translator(model, GRAPH_ENGINE)(pixels)
        assert compute_max_abs_error(actual, expected) < MAX_ROUNDING_ERROR, size


@pytest.fixture(scope="module")
def flat_cases():
    """Flat images with and without one outlier, each with its reference translation."""
    generator, images = load_model("horse2zebra").generator, []
    for value in (0, 131, 255):
        images += [np.full((240, 640, 3), value, np.uint8) for _ in range(2)]
        images[-1][0, 0] = 255 - value
    return [(image, reference.translate(generator, image)) for image in images]


@pytest.mark.parametrize("engine", ENGINES)
def test_flat_images_match_reference(flat_cases, engine):
    """Their variance is almost zero, so a sum of squares suffers from cancellation."""
    translate = Translator("horse2zebra", engine, scale="full")
    for image, expected in flat_cases:
        assert compute_max_abs_error(translate(image), expected) <= 1


@pytest.mark.parametrize("engine", ENGINES)
def test_bundled_model_changes_style_and_preserves_content(engine):
    photo = resize_image(read_image(list_sample_images()[0]).rgb, 257, 255)
    actual = Translator(engine=engine)(photo)
    expected = reference.translate(load_model("cartoon").generator, photo)
    assert compute_max_abs_error(actual, expected) < MAX_ROUNDING_ERROR
    assert np.abs(actual.astype(int) - photo).mean() > 10
    assert np.corrcoef(actual.ravel(), photo.ravel())[0, 1] > 0.8


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("seed", range(24))
def test_random_layers_match_reference(seed, engine, make_random_image):
    network = make_random_network(make_random_layers(seed), seed)
    generator = network.fold_weights()
    translate = Translator(build_model("test", generator), engine, threads=1 + seed % 3)
    for size in np.random.default_rng(seed).integers(10, 70, (3, 2)):
        pixels = make_random_image(*size)
        expected = reference.translate(generator, pixels)
        assert compute_max_abs_error(translate(pixels), expected) < MAX_ROUNDING_ERROR
        assert compute_max_abs_error(translate_with_torch(network, pixels), expected) < 0.1


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("activation", get_args(Activation))
def test_every_activation_matches_reference(activation, engine, make_random_image):
    """A kernel applies it as it stores without a norm, and the next one as it loads with a norm."""
    layers = [Layer(3, 8, norm=False), Layer(8, 8), Layer(8, 3, norm=False, add=0)]
    network = make_random_network([replace(layer, activation=activation) for layer in layers])
    model, pixels = build_model("test", network.fold_weights()), make_random_image(13, 18)
    expected = reference.translate(model.generator, pixels)
    assert compute_max_abs_error(Translator(model, engine)(pixels), expected) < MAX_ROUNDING_ERROR
    assert compute_max_abs_error(translate_with_torch(network, pixels), expected) < 0.1


@pytest.fixture(scope="module")
def heavy_model():
    return build_model("test", make_random_network(HEAVY_LAYERS).fold_weights())


@needs_fused
def test_heavy_layers_match_reference(heavy_model, make_random_image, monkeypatch):
    from i2i.compiler.cpu.targets import detect_host_target

    isas = ("avx512", "avx2") if detect_host_target().name == "avx512" else ("avx2",)
    # The smallest leaves some taps only padding, and larger ones have longer Winograd filters.
    for thread_count, size in [(1, (7, 33)), (2, (30, 50)), (3, (150, 171)), (7, (70, 203))]:
        pixels = make_random_image(*size)
        expected = reference.translate(heavy_model.generator, pixels)
        for isa in isas:
            monkeypatch.setenv("I2I_MAX_ISA", isa)
            actual = Translator(heavy_model, "fused", threads=thread_count)(pixels)
            assert compute_max_abs_error(actual, expected) < MAX_ROUNDING_ERROR, (isa, size)


@needs_fused
@pytest.mark.parametrize("thread_count", [1, 3])
def test_batched_images_match_single_images_with_large_weights(
    heavy_model, thread_count, make_random_image
):
    translate = Translator(heavy_model, "fused", threads=thread_count)
    # The last batch's feature maps are too large to share the weights, so it is split.
    for image_count, size in [(2, (7, 33)), (9, (30, 50)), (19, (150, 171))]:
        batch = np.stack(
            [make_random_image(*size) // (1 + index % 5) for index in range(image_count)]
        )
        assert np.array_equal(translate(batch), [*map(translate, batch)])


@pytest.mark.parametrize("engine", ENGINES)
def test_identity_model_preserves_pixels(identity_path, engine, make_random_image):
    pixels = make_random_image(255, 257)
    assert np.array_equal(Translator(identity_path, engine)(pixels), pixels)


@pytest.mark.parametrize("engine", ENGINES)
def test_16_bit_pixels_keep_their_precision(model_path, identity_path, engine):
    pixels = np.random.default_rng(0).integers(0, 65536, (21, 34, 3), np.uint16)
    assert np.array_equal(Translator(identity_path, engine)(pixels), pixels)
    expected = reference.translate(load_model(model_path).generator, pixels / 257)
    assert compute_max_abs_error(Translator(model_path, engine)(pixels) / 257, expected) < 0.05


@needs_fused
def test_result_is_independent_of_thread_count_and_history(model_path, make_random_image):
    pixels = make_random_image(97, 83)
    expected = Translator(model_path, "fused", threads=1)(pixels)
    translate = Translator(model_path, "fused", threads=5)
    translate(make_random_image(200, 300))
    assert np.array_equal(translate(pixels), expected)
