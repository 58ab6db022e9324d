import numpy as np
import pytest
import reference
import third_party
import torch
import torch.nn.functional as F
from support import compute_max_abs_error, make_random_network, translate_with_torch

from i2i.formats.importers import import_generator
from i2i.model.architectures import build_compact, build_edge, build_resnet, build_unet
from i2i.model.layers import Layer, check_layers, count_conv_weights, count_macs_per_pixel
from i2i.network.generator import GeneratorNetwork, get_state_arrays
from i2i.network.operations import convolve_depthwise, instance_norm


def test_compact_weight_count_matches_paper():
    assert count_conv_weights(build_compact(64)) == 484_251
    generator = GeneratorNetwork(build_compact(64)).fold_weights()
    tensors = [tensor for layer in generator.weights for tensor in layer.values()]
    assert sum(tensor.size for tensor in tensors if tensor.ndim == 4) == 484_251


@pytest.mark.parametrize(
    ("layers", "weight_count", "gmac"),
    [
        (build_edge(24), 231_336, 1.1),
        (build_edge(24, deep=True), 719_784, 1.1),
        (build_compact(64), 484_251, 7.4),
        (build_resnet(64), 11_372_928, 49.6),
        (build_unet(64), 54_404_096, 6.0),
    ],
)
def test_architecture_weight_and_mac_counts_match_docs(layers, weight_count, gmac):
    assert count_conv_weights(layers) == weight_count
    assert round(count_macs_per_pixel(layers) * 256**2 / 1e9, 1) == gmac


@pytest.mark.parametrize("size", [(1, 1), (5, 3), (33, 46)])
def test_folded_weights_match_torch_output(network, make_random_image, size):
    pixels = make_random_image(*size)
    expected = reference.translate(network.fold_weights(), pixels)
    assert compute_max_abs_error(translate_with_torch(network, pixels), expected) < 0.1


def test_random_networks_are_not_saturated(network, make_random_image):
    """Saturated outputs would hide errors from the comparisons that use these networks."""
    result = translate_with_torch(network, make_random_image(32, 32))
    assert result.std() > 10
    assert np.mean((result > 0) & (result < 255)) > 0.6


@pytest.mark.parametrize(("sign", "has_gradient"), [(1, True), (-1, False)])
def test_clamp_passes_only_gradients_that_reduce_saturation(sign, has_gradient):
    torch.manual_seed(0)
    network = GeneratorNetwork(build_edge(4))
    network.blocks[-1].bias.data.fill_(5)
    (sign * network(torch.rand(1, 3, 8, 8)).sum()).backward()
    assert network.blocks[-1].bias.grad.any() == has_gradient


@pytest.mark.parametrize(
    "fields",
    [
        {"kernel": 0},
        {"stride": 3},
        {"dilation": 10**9},
        {"kernel": 3.0},
        {"norm": 1},
        {"activation": "gelu"},
        {"transposed": True, "kernel": 5},
        {"transposed": True, "separable": True},
        {"depthwise": True, "mask": True},
        {"join": 0, "add": 0},
        {"upsample": True},
        {"shuffle": True},
    ],
)
def test_layer_rejects_unsupported_fields(fields):
    with pytest.raises(ValueError):
        Layer(3, 3, **fields)


@pytest.mark.parametrize(
    "layers",
    [
        [],
        [Layer(3, 8)],
        [Layer(3, 8), Layer(4, 3)],
        [Layer(3, 3, stride=2)],
        [Layer(3, 8, add=0), Layer(8, 3)],
        [Layer(3, 3, add=1)],
        [Layer(3, 3, add=-1)],
        [Layer(3, 3, mask=True), Layer(3, 3)],
        [Layer(3, 3, stride=2, join=0), Layer(6, 3, transposed=True)],
    ],
)
def test_check_layers_rejects_inconsistent_sequence(layers):
    with pytest.raises(ValueError):
        check_layers(layers)


@pytest.mark.parametrize(
    ("layers", "make_reference", "options"),
    [
        (build_resnet(8, 256), third_party.build_resnet, {"blocks": 9}),
        (build_resnet(8, 128), third_party.build_resnet, {"blocks": 6}),
        (build_unet(8, 256), third_party.build_unet, {"levels": 8}),
        (build_unet(8, 128), third_party.build_unet, {"levels": 7}),
    ],
)
def test_resnet_and_unet_match_published_architectures(layers, make_reference, options):
    state = get_state_arrays(make_reference(norm="instance", width=8, **options))
    assert layers == import_generator("reference", state)[0].layers


@pytest.mark.parametrize("build_layers", [build_resnet, build_unet])
def test_dropout_applies_only_in_training(build_layers):
    network, image = (
        make_random_network(build_layers(4, 64, dropout=True)),
        torch.rand(1, 3, 64, 64),
    )
    assert torch.equal(network(image), network(image))
    assert not torch.equal(network.train()(image), network(image))


def compute_output_and_gradients(function, *tensors):
    tensors = [tensor.clone().requires_grad_() for tensor in tensors]
    result = function(*tensors).float()
    output_gradient = torch.randn(result.shape, generator=torch.Generator().manual_seed(0))
    return [result, *torch.autograd.grad(result, tensors, output_gradient)]


@pytest.mark.parametrize(("kernel", "padding", "dilation"), [(4, 0, 1), (3, 2, 2), (3, 3, 3)])
def test_bf16_depthwise_gradients_match_torch(kernel, padding, dilation):
    torch.manual_seed(0)
    x, weight = torch.randn(2, 5, 9, 12), torch.randn(5, 1, kernel, kernel)
    expected = compute_output_and_gradients(
        lambda x, w: F.conv2d(x, w, None, 1, padding, dilation, 5), x, weight
    )
    with torch.autocast("cpu"):
        actual = compute_output_and_gradients(
            lambda x, w: convolve_depthwise(x, w, None, 1, padding, dilation), x, weight
        )
    for actual_tensor, expected_tensor in zip(actual, expected, strict=True):
        assert (actual_tensor - expected_tensor).norm() < 0.01 * expected_tensor.norm()


@pytest.mark.parametrize("size", [3, 40])
def test_instance_norm_gradients_match_torch(size):
    torch.manual_seed(0)
    tensors = (torch.randn(2, 8, size, size) + 3, torch.randn(8), torch.randn(8))
    expected = compute_output_and_gradients(
        lambda x, g, b: F.instance_norm(x, weight=g, bias=b), *tensors
    )
    torch.testing.assert_close(
        compute_output_and_gradients(instance_norm, *tensors), expected, atol=1e-3, rtol=0
    )
