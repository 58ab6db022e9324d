"""bf16, fp16 and int8 on the CPU, against the float64 reference.

Kernels that the host cannot run are emulated.
"""

import functools
from dataclasses import replace

import numpy as np
import pytest
import reference
from guard_pages import GuardedRunner
from random_models import HEAVY_LAYERS, make_random_generator, make_random_layers

from i2i import EngineError
from i2i.bundled import list_sample_images
from i2i.compiler.cpu.targets import AVX2, AVX512, NEON, adapt_to_host, detect_host_target
from i2i.formats.loading import load_model
from i2i.images import read_image, resize_image
from i2i.model.architectures import build_compact
from i2i.runtime.engines.fused.engine import FusedEngine
from i2i.runtime.parity import compute_psnr_db

CASES = [(AVX512, "bf16"), (AVX512, "int8"), (AVX2, "int8"), (NEON, "fp16"), (NEON, "int8")]
LAYERS = {
    "compact": (
        *build_compact(12)[:4],
        replace(build_compact(12)[-2], in_channels=24, out_channels=32),
        replace(build_compact(12)[-1], in_channels=32),
    ),
    "heavy": HEAVY_LAYERS,
    **{f"random{seed}": make_random_layers(seed) for seed in (1, 4, 8)},
}


# Mirrored and cropped, so it is not an image that int8 is calibrated on.
PHOTO = resize_image(read_image(list_sample_images()[1]).rgb[40:, :50:-1], 157, 131)
CROP = PHOTO[:67, :90]


@functools.lru_cache(1)
def load_bundled_case(name):
    """Return the generator, and its translations of PHOTO by the reference and in fp32."""
    generator = load_model(name).generator
    fp32_output = FusedEngine(generator, 2, "fp32")(PHOTO[None])
    return generator, reference.translate(generator, PHOTO), fp32_output


@functools.lru_cache(1)
def make_random_case(name):
    generator = make_random_generator(LAYERS[name])
    return generator, reference.translate(generator, CROP)


@pytest.mark.parametrize(
    ("name", "target", "precision"),
    [("vangogh", *case) for case in CASES] + [("horse2zebra", *case) for case in CASES[:2]],
    ids=lambda value: getattr(value, "name", value),
)
def test_bundled_models_keep_their_quality(name, target, precision):
    generator, expected, fp32_output = load_bundled_case(name)
    actual = FusedEngine(generator, 2, precision, adapt_to_host(target, precision))(PHOTO[None])
    psnr_db = compute_psnr_db(actual[0], expected)
    assert psnr_db > (35 if precision == "int8" else 50)
    assert not np.array_equal(actual, fp32_output)


@pytest.mark.parametrize(
    ("target", "precision"), CASES, ids=lambda value: getattr(value, "name", value)
)
@pytest.mark.parametrize("name", LAYERS)
def test_every_kind_of_matrix_product_matches_reference(name, target, precision):
    generator, expected = make_random_case(name)
    runner = GuardedRunner(generator, adapt_to_host(target, precision), precision)
    psnr_db = compute_psnr_db(runner.run(CROP[None])[0], expected)
    assert psnr_db > (33 if precision == "int8" else 45)


@pytest.mark.parametrize("precision", ["bf16", "fp16", "int8"])
def test_engine_rejects_precision_without_its_instructions(precision):
    target = replace(detect_host_target(), extensions=())
    with pytest.raises(EngineError, match=f"{precision} .*; use fp32"):
        FusedEngine(load_model("vangogh").generator, 1, precision, target)
