"""The Winograd convolution of CPU training, against torch's direct one in float64."""

import functools
import random
import sys

import pytest
import torch

from i2i.network.operations import convolve
from i2i.network.winograd import convolve_winograd

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs torch's GNU OpenMP")


@pytest.mark.parametrize("seed", range(12))
def test_convolution_and_gradients_match_direct_convolution(seed, request):
    request.addfinalizer(functools.partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(1 + seed % 3)
    rng, padding = random.Random(seed), seed % 2
    torch.manual_seed(seed)
    input_channels, output_channels = rng.choice([(24, 40), (72, 32)])
    sizes = [32, 32] if seed < 2 else [rng.randint(3 - 2 * padding, seed + 1) for _ in range(2)]
    x = torch.randn(rng.randint(1, 3), input_channels, *sizes)
    weight, bias = torch.randn(output_channels, input_channels, 3, 3), torch.randn(output_channels)
    inputs = [tensor.requires_grad_() for tensor in (x, weight, bias)]
    actual = convolve_winograd(*inputs, padding)
    expected = torch.conv2d(*(tensor.double() for tensor in inputs), 1, padding).float()
    gradient = torch.randn_like(expected)
    results = [(y, *torch.autograd.grad(y, inputs, gradient)) for y in (actual, expected)]
    for actual_tensor, expected_tensor in zip(*results, strict=True):
        assert actual_tensor.shape == expected_tensor.shape
        assert (actual_tensor - expected_tensor).abs().max() < 1e-4 * expected_tensor.abs().max()


def test_only_training_uses_winograd():
    x, weight = torch.randn(1, 24, 8, 8), torch.randn(24, 24, 3, 3)
    assert torch.equal(convolve(x, weight, None, 1, 1, 1), torch.conv2d(x, weight, None, 1, 1))
    assert "Winograd" in convolve(x, weight.requires_grad_(), None, 1, 1, 1).grad_fn.name()


def test_weight_cache_serves_both_tile_sizes_and_directions():
    torch.manual_seed(0)
    weight, cache = torch.randn(24, 24, 3, 3), {}
    for size in (3, 9, 3):
        x = torch.randn(1, 24, size, size, requires_grad=True)
        outputs = (
            convolve_winograd(x, weight, None, 1, cache),
            torch.conv2d(x, weight, None, 1, 1),
        )
        results = [(y, *torch.autograd.grad(y, x, x)) for y in outputs]
        torch.testing.assert_close(*results, atol=1e-3, rtol=0)
    assert len(cache) == 4
