"""The kernels of each instruction set against the NumPy reference, with guard pages."""

import numpy as np
import pytest
import reference
from guard_pages import GuardedRunner
from random_models import HEAVY_LAYERS, make_random_generator, make_random_layers

from i2i.compiler.cpu.targets import AVX2, AVX512, NEON, adapt_to_host
from i2i.model.architectures import build_compact, build_edge, build_resnet, build_unet
from i2i.model.layers import Layer, get_min_image_size

SIZES = [(1, 1), (1, 9), (7, 1), (2, 2), (3, 5), (16, 16), (33, 47), (125, 131), (9, 1100)]
LAYERS = {
    "edge": build_edge(24, norms=False),
    "compact": build_compact(7, skips=True),
    "resnet": build_resnet(8, size=128),
    "unet": build_unet(4, size=8),
    "concat-last": [Layer(3, 2), Layer(2, 9, kernel=9), Layer(9, 1, join=1, activation="tanh")],
    "concat-image": [Layer(3, 9, join=0, activation="selu"), Layer(12, 3, norm=False, add=0)],
    "depthwise-only": [Layer(3, 3, depthwise=True, add=0), Layer(3, 3, depthwise=True, norm=False)],
    "depthwise-shuffle": [
        Layer(3, 16, stride=2, kernel=1),
        Layer(16, 4, depthwise=True, shuffle=True, norm=False),
        Layer(4, 3, depthwise=True, mask=True, dilation=8),
    ],
    "large-windows": [
        Layer(3, 40),
        Layer(40, 40, kernel=7, stride=2, padding="reflect"),
        Layer(40, 8, kernel=7, padding="replicate", signed=True),
        Layer(8, 3, kernel=5, shuffle=True, norm=False),
    ],
    **{f"random{seed}": make_random_layers(seed) for seed in range(24)},
}
EMULATED = ("edge", "resnet", "unet", "concat-image", *(f"random{seed}" for seed in range(6)))


def assert_matches_reference(layers, sizes, target=None, dtype=np.uint8):
    generator, rng = make_random_generator(layers), np.random.default_rng(0)
    runner = GuardedRunner(generator, target, thread_count=1 + len(layers) % 4)
    scale = np.iinfo(dtype).max // 255
    for index, size in enumerate(sizes):
        shape = (1 + index % 2, *np.maximum(size, get_min_image_size(layers)), 3)
        batch = rng.integers(0, 255 * scale, shape, dtype, endpoint=True)
        expected = np.stack([reference.translate(generator, image / scale) for image in batch])
        assert np.abs(runner.run(batch) / scale - expected).max() < reference.MAX_ROUNDING_ERROR, (
            shape
        )


@pytest.mark.parametrize("name", LAYERS)
def test_host_kernels_match_reference(name):
    assert_matches_reference(LAYERS[name], SIZES)


@pytest.mark.parametrize("name", ["edge", "random3"])
def test_host_kernels_match_reference_on_16_bit_images(name):
    assert_matches_reference(LAYERS[name], SIZES, dtype=np.uint16)


def test_host_kernels_match_reference_on_large_weights():
    assert_matches_reference(HEAVY_LAYERS, [(7, 33), (30, 50), (150, 171)])


@pytest.mark.parametrize("target", [AVX2, AVX512, NEON], ids=lambda target: target.name)
@pytest.mark.parametrize("name", EMULATED)
def test_kernels_of_every_target_match_reference(name, target):
    assert_matches_reference(LAYERS[name], [(3, 5), (33, 47), (9, 600)], adapt_to_host(target))
