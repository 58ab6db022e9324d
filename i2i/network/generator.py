"""The one torch module that interprets layer records."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from i2i.model.folding import fold_generator, make_dirac_identity
from i2i.model.gray import LUMA_WEIGHTS, get_image_channels, restore_gray
from i2i.model.layers import LEAKY_SLOPE, Activation, FloatArray, Generator, Layer
from i2i.network.operations import (
    clamp_with_gradient,
    convolve,
    convolve_depthwise,
    instance_norm,
    pad_image,
)

_ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "none": lambda x: x,
    "relu": F.relu,
    "leaky": lambda x: F.leaky_relu(x, LEAKY_SLOPE),
    "selu": F.selu,
    "tanh": lambda x: torch.sigmoid(2 * x.float()),
}
_NEGATIVE_SLOPES: dict[Activation, float] = {"relu": 0, "leaky": LEAKY_SLOPE}


class ConvolutionWeights(nn.Module):
    """A convolution's weights: in Dirac form, W + alpha * identity, with alpha learned."""

    def __init__(self, shape: tuple[int, ...], dirac: bool, gain: float) -> None:
        super().__init__()
        output_channels, fan_in = shape[0], math.prod(shape[1:])
        std = (0.1 if dirac else gain) / math.sqrt(fan_in)
        self.weight = nn.Parameter(torch.randn(shape) * std)
        self.alpha = nn.Parameter(torch.ones(output_channels, 1, 1, 1)) if dirac else None
        if dirac:
            self.identity = nn.Buffer(torch.tensor(make_dirac_identity(shape)), persistent=False)

    def forward(self) -> Tensor:
        return self.weight if self.alpha is None else self.weight + self.alpha * self.identity


class LayerModule(nn.Module):
    """Runs one layer record."""

    def __init__(self, layer: Layer) -> None:
        super().__init__()
        self.layer = layer
        shapes = layer.weight_shapes
        # Without a norm, He's gain preserves the variance through a ReLU.
        gain = math.sqrt(2) if layer.activation == "relu" and not layer.norm else 0.6
        self.depthwise, self.conv = (
            ConvolutionWeights(shapes[name], layer.dirac, gain) if name in shapes else None
            for name in ("depthwise", "conv")
        )
        self.gain = nn.Parameter(torch.ones(shapes["gain"])) if layer.norm else None
        self.bias = nn.Parameter(torch.zeros(shapes["bias"]))

    def forward(self, x: Tensor, inputs: Mapping[int, Tensor] | None = None) -> Tensor:
        """`inputs` holds the inputs of the layers that this one refers to. A mask comes last."""
        layer, inputs = self.layer, inputs or {}
        x = self._convolve(x * 2 - 1 if layer.signed else x)
        activation = layer.activation
        if self.gain is not None:
            negative_slope = 1.0
            # A rectifier commutes with dropout, so the norm applies it unless channels follow.
            if activation in _NEGATIVE_SLOPES and layer.join is None and not layer.mask:
                negative_slope, activation = _NEGATIVE_SLOPES[activation], "none"
            x = instance_norm(x, self.gain, self.bias, negative_slope)
        if layer.dropout:
            x = F.dropout(x, 0.5, self.training)
        if layer.join is not None:
            x = torch.cat([inputs[layer.join], _crop_like(x, inputs[layer.join])], 1)
        if layer.shuffle:
            x = F.pixel_shuffle(x, 2)
        if layer.mask:
            x, mask = _crop_like(x, inputs[0]).float().split(layer.out_channels, 1)
        x = _ACTIVATIONS[activation](x)
        if layer.add is not None:
            x = _crop_like(x, inputs[layer.add]) + inputs[layer.add]
        return torch.cat([x, _ACTIVATIONS["tanh"](mask)], 1) if layer.mask else x

    def _convolve(self, x: Tensor) -> Tensor:
        layer = self.layer
        bias = None if layer.norm else self.bias
        if self.conv and layer.transposed:
            return F.conv_transpose2d(x, self.conv(), bias, 2, 1, layer.kernel % 2)
        if layer.upsample:
            x = F.interpolate(x, scale_factor=2, mode="bilinear")
        before, after = layer.pads
        if layer.padding != "zeros" or before != after:
            x, before = pad_image(x, before, after, layer.padding), 0
        window = (layer.stride, before, layer.dilation)
        if self.depthwise:
            x = convolve_depthwise(x, self.depthwise(), None if self.conv else bias, *window)
            window = (1, 0, 1)
        return convolve(x, self.conv(), bias, *window) if self.conv else x


class GeneratorOutput(NamedTuple):
    translation: Tensor
    mask: Tensor | None
    feature_map: Tensor  # the input of the layer that the caller chose


class GeneratorNetwork(nn.Module):
    """Maps NCHW RGB in [0, 1] to RGB of the same size and range, also if its layers are gray."""

    def __init__(self, layers: Sequence[Layer]) -> None:
        super().__init__()
        self.layers = tuple(layers)
        blocks = [LayerModule(layer) for layer in layers]
        self.blocks = nn.ModuleList(blocks)
        initialize_output_layer(blocks[-1])

    def forward(self, images: Tensor) -> Tensor:
        return self.run_layers(images).translation

    def run_layers(self, images: Tensor, feature_layer_index: int = 0) -> GeneratorOutput:
        skip_indices = (index for layer in self.layers for index in (layer.add, layer.join))
        saved_indices = {0, feature_layer_index, *skip_indices}
        channels, has_mask = get_image_channels(self.layers), self.layers[-1].mask
        luma = convert_to_luma(images) if 1 in channels else images
        inputs, mask = {0: images if has_mask else luma}, None
        x = luma if channels[0] == 1 else images
        for index, block in enumerate(self.blocks):
            if index in saved_indices:
                inputs.setdefault(index, x)
            x = block(x, inputs)
        x = _crop_like(x, images)
        if has_mask:
            x, mask = x.split([x.shape[1] - 1, 1], 1)
            x = torch.lerp(images, x, mask)
        x = clamp_with_gradient(x)
        if x.shape[1] == 1:
            x = x.expand_as(images).contiguous(memory_format=torch.channels_last)
        return GeneratorOutput(x, mask, inputs[feature_layer_index])

    def fold_weights(self) -> Generator:
        """Return plain arrays for deployment, with Dirac terms added into the weights."""
        return fold_generator(self.layers, get_state_arrays(self))


@torch.no_grad()
def initialize_output_layer(block: LayerModule) -> None:
    """Start near the identity if the layer adds the input image, and near mid-gray if not."""
    if block.conv:
        block.conv.weight.mul_(0.05)
    block.bias.fill_(0.5 if block.layer.add is None and block.layer.activation != "tanh" else 0)


def convert_to_network_input(pixels: Tensor) -> Tensor:
    """Convert uint8 NHWC to NCHW in [0, 1], which stays channels-last in memory."""
    return pixels.permute(0, 3, 1, 2) / 255


def convert_to_luma(images: Tensor) -> Tensor:
    """Convert NCHW RGB to one channel. The weights are scalars, which a CUDA graph can replay."""
    red, green, blue = map(torch.mul, images.split(1, 1), LUMA_WEIGHTS.tolist())
    return red + green + blue


def get_state_arrays(network: nn.Module) -> dict[str, FloatArray]:
    return {key: tensor.float().numpy(force=True) for key, tensor in network.state_dict().items()}


def build_generator_network(
    generator: Generator, input_channels: int = 3, output_channels: int = 3
) -> GeneratorNetwork:
    """Return a frozen network: the inverse of `fold_weights`."""
    layers, weights = restore_gray(generator, input_channels, output_channels)
    network = GeneratorNetwork([replace(layer, dirac=False) for layer in layers])
    for block, arrays in zip(network.blocks, weights, strict=True):
        keys = {name: f"{name}.weight" if x.ndim == 4 else name for name, x in arrays.items()}
        block.load_state_dict({keys[name]: torch.tensor(x) for name, x in arrays.items()})
    return network.eval().requires_grad_(False)


def _crop_like(x: Tensor, reference: Tensor) -> Tensor:
    # Even a full slice would cost a copy in the backward pass.
    height, width = reference.shape[2:]
    return x if x.shape[2:] == (height, width) else x[:, :, :height, :width]
