"""One-channel generators, and the RGB generators that they are deployed as."""

from dataclasses import replace

import numpy as np
import onnx
import pytest
import reference
import third_party
import torch
from support import (
    ENGINES,
    GRAPH_ENGINE,
    compute_max_abs_error,
    make_random_network,
    needs_onnx_runtime,
    translate_with_torch,
)

from i2i import Translator
from i2i.bundled import SAMPLES_DIRECTORY
from i2i.export.quantization import PrecisionOptions, build_quantized_model
from i2i.export.sources import ExportSource
from i2i.formats.loading import load_generator, load_model
from i2i.formats.onnx_builder import build_model
from i2i.formats.records import serialize_layers
from i2i.model.architectures import build_compact, build_edge, build_resnet, build_unet
from i2i.model.gray import set_image_channels
from i2i.model.layers import Layer, check_layers
from i2i.network.checkpoint import build_network
from i2i.network.engine import wrap_network_as_engine
from i2i.network.generator import build_generator_network

GRAY_CHANNELS = [(1, 1), (1, 3), (3, 1)]
ARCHITECTURES = {
    "edge": build_edge(4),
    "edge-norm-free": build_edge(4, norms=False),
    "compact": build_compact(3),
    "resnet": build_resnet(3, size=64),
    "unet": build_unet(3, size=16),
}


def compute_luma(pixels):
    return (pixels @ [[0.299], [0.587], [0.114]]).astype(np.float32)


def add_mask(layers):
    return (*layers[:-1], replace(layers[-1], mask=True))


@pytest.mark.parametrize("channels", GRAY_CHANNELS, ids=str)
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_lifted_generator_matches_gray_network(name, channels, make_random_image):
    network = make_random_network(set_image_channels(ARCHITECTURES[name], *channels))
    pixels = make_random_image(35, 42)
    actual = reference.translate(network.fold_weights(), pixels)
    assert compute_max_abs_error(actual, translate_with_torch(network, pixels)) < 0.05
    assert (np.ptp(actual, axis=-1).max() < 1e-3) == (channels[1] == 1)
    from_luma = reference.translate(network.fold_weights(), compute_luma(pixels).repeat(3, -1))
    assert (compute_max_abs_error(actual, from_luma) < 0.05) == (channels[0] == 1)


@pytest.mark.parametrize("channels", [(1, 1), (1, 3)], ids=str)
@pytest.mark.parametrize("name", ["edge", "unet"])
def test_lifted_generator_with_mask_matches_gray_network(name, channels, make_random_image):
    network = make_random_network(add_mask(set_image_channels(ARCHITECTURES[name], *channels)))
    generator, pixels = network.fold_weights(), make_random_image(35, 42)
    expected = translate_with_torch(network, pixels)
    assert compute_max_abs_error(reference.translate(generator, pixels), expected) < 0.05
    from_gray = reference.translate(generator, pixels[..., [0, 0, 0]])
    assert (np.ptp(from_gray, axis=-1).max() < 1e-3) == (channels[1] == 1)


@pytest.mark.parametrize("channels", GRAY_CHANNELS, ids=str)
@pytest.mark.parametrize("name", [*ARCHITECTURES, "mask"])
def test_gray_network_is_restored_from_lifted_generator(name, channels, make_random_image):
    layers = set_image_channels(ARCHITECTURES.get(name, ARCHITECTURES["edge"]), *channels)
    layers = add_mask(layers) if name == "mask" and channels != (3, 1) else layers
    network, pixels = make_random_network(layers), make_random_image(20, 23)
    restored = build_generator_network(network.fold_weights(), *channels)
    assert restored.layers == tuple(replace(layer, dirac=False) for layer in layers)
    actual, expected = (translate_with_torch(module, pixels) for module in (restored, network))
    assert compute_max_abs_error(actual, expected) < 0.05


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("scale", [np.uint8(1), np.uint16(257)], ids=["8-bit", "16-bit"])
def test_gray_generator_returns_equal_channels(engine, scale, make_random_image):
    network = make_random_network(set_image_channels(ARCHITECTURES["edge"], 1, 1))
    pixels = make_random_image(21, 30)
    actual = Translator(build_model("gray", network.fold_weights()), engine)(pixels * scale)
    assert actual.dtype == scale.dtype and not np.ptp(actual, axis=-1).any()
    assert compute_max_abs_error(actual / scale, translate_with_torch(network, pixels)) < 0.6


@needs_onnx_runtime
def test_int8_export_quantizes_same_convolutions_as_for_rgb():
    node_counts = set()
    for channels in ((3, 3), (1, 1), (1, 3)):
        layers = [Layer(3, 4, norm=False), Layer(4, 4, norm=False), Layer(4, 3, norm=False, add=0)]
        network = make_random_network(set_image_channels(layers, *channels))
        source = ExportSource(network.fold_weights(), wrap_network_as_engine(network))
        options = PrecisionOptions("int8", SAMPLES_DIRECTORY)
        model, _ = build_quantized_model("m", source, "float32", "auto", options)
        nodes = onnx.load_model_from_string(model.onnx_bytes).graph.node
        node_counts.add(sum(node.op_type == "DequantizeLinear" for node in nodes))
    assert node_counts == {3}  # the middle convolution's input, weights and output


@pytest.mark.parametrize("channels", [*GRAY_CHANNELS, (3, 3)], ids=str)
def test_cyclegan_import_records_channels(channels, tmp_path, make_random_image):
    network = third_party.build_randomized(
        third_party.build_resnet, norm="instance", channels=channels
    )
    torch.save(network.state_dict(), path := tmp_path / "G.pth")
    model, pixels = load_model(path), make_random_image(16, 24)
    assert (model.info.input_channels, model.info.output_channels) == channels
    expected = third_party.translate(network, compute_luma(pixels) if channels[0] == 1 else pixels)
    actual = Translator(model, GRAPH_ENGINE)(pixels)
    assert compute_max_abs_error(actual, np.broadcast_to(expected, pixels.shape)) < 0.6


def test_checkpoint_reverses_channels_for_b2a(tmp_path, make_random_image):
    networks = {
        direction: make_random_network(set_image_channels(ARCHITECTURES["edge"], *channels))
        for direction, channels in (("a2b", (3, 1)), ("b2a", (1, 3)))
    }
    contents = {"i2i_checkpoint": 2, "layers": serialize_layers(networks["a2b"].layers)}
    contents |= {"generators": {name: value.state_dict() for name, value in networks.items()}}
    contents |= {"recipe": {}, "folders": [], "step": 1, "seconds": 1, "history": []}
    torch.save(contents | {"method": {}, "optimisers": {}}, path := tmp_path / "ckpt.pt")
    loaded, pixels = load_generator(path, "b2a"), make_random_image(16, 24)
    assert (loaded.info.input_channels, loaded.info.output_channels) == (1, 3)
    expected = translate_with_torch(networks["b2a"], pixels)
    assert np.array_equal(translate_with_torch(build_network(loaded), pixels), expected)
    assert compute_max_abs_error(reference.translate(loaded.generator, pixels), expected) < 0.05


@pytest.mark.parametrize(
    "layers",
    [
        [Layer(2, 3)],
        [Layer(3, 1, mask=True)],
        [Layer(1, 1, add=0), Layer(1, 1)],
        [Layer(1, 2, join=0), Layer(3, 1)],
        [Layer(1, 1, depthwise=True), Layer(1, 3)],
        [Layer(3, 1), Layer(1, 1, add=1)],
    ],
)
def test_check_layers_rejects_gray_layers_without_rgb_equivalent(layers):
    with pytest.raises(ValueError):
        check_layers(layers)
