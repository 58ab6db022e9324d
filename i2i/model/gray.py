"""One-channel generators. They are deployed as equivalent RGB ones, so engines need no gray path.

A gray input is the luma of the RGB image, and a gray output is repeated in three channels. The one
exception is a mask, which blends from the RGB image itself and so keeps any color in it.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from i2i.images.pixel_formats import GRAY_WEIGHTS
from i2i.model.layers import FloatArray, Generator, Layer, Weights, check_layers

LUMA_WEIGHTS = np.array(GRAY_WEIGHTS, np.float32)

LUMA_LAYER = Layer(3, 3, kernel=1, norm=False)
_LUMA_TENSORS = {
    "conv": np.tile(LUMA_WEIGHTS, (3, 1)).reshape(3, 3, 1, 1),
    "bias": np.zeros(3, np.float32),
}

_Tensors = Mapping[str, FloatArray]


def get_image_channels(layers: Sequence[Layer]) -> tuple[int, int]:
    """Return the channel counts of the input and the output."""
    return layers[0].in_channels, layers[-1].out_channels


def set_image_channels(
    layers: Sequence[Layer], input_channels: int, output_channels: int
) -> tuple[Layer, ...]:
    """Return the same architecture for 1 or 3 channels at each end."""
    *body, last = replace(layers[0], in_channels=input_channels), *layers[1:]
    return (*body, replace(last, out_channels=output_channels))


def lift_to_rgb(layers: Sequence[Layer], weights: Weights) -> Generator:
    """Return the RGB generator that computes the same function. RGB layers stay as they are."""
    check_layers(layers)
    (input_channels, output_channels), last = get_image_channels(layers), layers[-1]
    rgb_layers, rgb_weights = list(set_image_channels(layers, 3, 3)), list(weights)
    if input_channels == 1:
        rgb_weights[0] = _lift_input(layers[0], rgb_weights[0])
    if output_channels == 1:
        rgb_weights[-1] = _select_outputs(
            last, rgb_weights[-1], [0, 0, 0, 1] if last.mask else [0, 0, 0]
        )
    # The residual is added to the luma, which has no kernel to fold into and so takes a layer.
    if last.add == 0 and not last.mask:
        if output_channels == 1:  # luma(image + residual) is luma(image) + residual
            rgb_layers, rgb_weights = [*rgb_layers, LUMA_LAYER], [*rgb_weights, _LUMA_TENSORS]
        elif input_channels == 1:
            rgb_layers = [LUMA_LAYER, *(_shift_skips(layer, 1) for layer in rgb_layers)]
            rgb_weights = [_LUMA_TENSORS, *rgb_weights]
    return Generator(tuple(rgb_layers), tuple(rgb_weights))


def restore_gray(
    generator: Generator, input_channels: int, output_channels: int
) -> tuple[tuple[Layer, ...], Weights]:
    """Invert `lift_to_rgb`, to train further. Raise ValueError if the layers cannot be gray."""
    layers, weights = generator.layers, list(generator.weights)
    if output_channels == 1 and layers[-1] == LUMA_LAYER and layers[1:] and layers[-2].add == 0:
        layers, weights = layers[:-1], weights[:-1]
    elif input_channels == 1 and layers[0] == LUMA_LAYER and layers[-1].add == 1:
        layers, weights = tuple(_shift_skips(layer, -1) for layer in layers[1:]), weights[1:]
    check_layers(layers := set_image_channels(layers, input_channels, output_channels))
    if input_channels == 1:
        first = dict(weights[0])
        first["conv"] = first["conv"].sum(int(not layers[0].transposed), keepdims=True)
        if layers[0].separable:
            first["depthwise"] = first["depthwise"][:1]
        weights[0] = first
    if output_channels == 1:
        weights[-1] = _select_outputs(layers[-1], weights[-1], [0, 3] if layers[-1].mask else [0])
    return layers, tuple(weights)


def _lift_input(layer: Layer, tensors: _Tensors) -> _Tensors:
    """The luma is linear and its weights sum to 1, so it commutes with `signed` and padding."""
    luma = LUMA_WEIGHTS.reshape((3, 1, 1, 1) if layer.transposed else (1, 3, 1, 1))
    lifted = {**tensors, "conv": tensors["conv"] * luma}
    if layer.separable:
        lifted["depthwise"] = tensors["depthwise"].repeat(3, axis=0)
    return lifted


def _select_outputs(layer: Layer, tensors: _Tensors, channels: Sequence[int]) -> _Tensors:
    """Return the tensors that compute the listed output channels, of which a mask is the last."""
    row_count = 4 if layer.shuffle else 1
    rows = [channel * row_count + row for channel in channels for row in range(row_count)]
    axes = {"conv": int(layer.transposed), "gain": 0, "bias": 0}
    return {
        name: tensor.take(rows, axes[name]) if name in axes else tensor
        for name, tensor in tensors.items()
    }


def _shift_skips(layer: Layer, offset: int) -> Layer:
    add, join = (None if index is None else index + offset for index in (layer.add, layer.join))
    return replace(layer, add=add, join=join)
