"""Under a memory budget, feature maps stream through ring buffers. No pixel may change."""

import tracemalloc

import numpy as np
import pytest
import reference
from guard_pages import GuardedRunner
from random_models import HEAVY_LAYERS, make_random_generator, make_random_layers
from reference import MAX_ROUNDING_ERROR
from support import compute_max_abs_error, needs_fused

from i2i import EngineError, Translator
from i2i.bundled import list_sample_images
from i2i.compiler.cpu.streaming import enumerate_streamed_schedules
from i2i.images import read_image, resize_image
from i2i.model.architectures import build_compact, build_edge, build_resnet, build_unet

pytestmark = needs_fused

LAYERS = {
    "edge": build_edge(24),
    "edge-without-norms": build_edge(24, norms=False),
    "edge-deep": build_edge(6, deep=True),
    "compact": build_compact(7),
    "resnet": build_resnet(4, size=128),
    "unet": build_unet(3),
    "heavy": HEAVY_LAYERS,
    **{f"random{seed}": make_random_layers(seed) for seed in range(12)},
}


@pytest.mark.parametrize("name", LAYERS)
def test_every_schedule_gives_the_same_image(name, make_random_image):
    generator, seed = make_random_generator(LAYERS[name]), list(LAYERS).index(name)
    image = make_random_image(700 + 13 * seed, 19 + seed)
    image[:350] //= 16  # a norm over only some rows would show here
    runner = GuardedRunner(generator, thread_count=1 + seed % 3)
    expected = runner.run(image[None])
    assert (
        compute_max_abs_error(expected[0], reference.translate(generator, image))
        < MAX_ROUNDING_ERROR
    )
    schedules = [*enumerate_streamed_schedules(runner.lower(image[None]))]
    assert all(any(pass_.is_streamed for pass_ in passes) for passes in schedules)
    assert len(schedules) >= 2
    for passes in schedules:
        assert np.array_equal(runner.run(image[None], passes), expected)


def measure_peak_bytes_and_result(model, pixels):
    translate = Translator(model, "fused", threads=2, scale="full")
    tracemalloc.start()
    result = translate(pixels)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak_bytes - result.nbytes, result


@pytest.mark.parametrize("model", ["vangogh", "horse2zebra"])
def test_streaming_obeys_budget_and_preserves_pixels(model, monkeypatch):
    pixels = resize_image(read_image(list_sample_images()[0]).rgb, 301, 3003).copy()
    pixels[:1500] //= 16
    whole_bytes, expected = measure_peak_bytes_and_result(model, pixels)
    monkeypatch.setenv("I2I_MEMORY_MB", "24")
    streamed_bytes, actual = measure_peak_bytes_and_result(model, pixels)
    assert streamed_bytes < 34 * 2**20 < whole_bytes / 1.25  # the table of calls takes the rest
    assert np.array_equal(actual, expected)


def test_model_without_norms_streams_by_default():
    streamed_bytes, _ = measure_peak_bytes_and_result(
        "vangogh", np.zeros((6000, 1500, 3), np.uint8)
    )
    assert streamed_bytes < 2**28  # whole, it takes twice that


def test_non_numeric_budget_is_rejected(monkeypatch, make_random_image):
    monkeypatch.setenv("I2I_MEMORY_MB", "2G")
    with pytest.raises(EngineError, match="I2I_MEMORY_MB"):
        Translator(engine="fused")(make_random_image(8, 8))
