"""A generator rebuilt from standard torch.nn modules, as the input of the baseline runtimes."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from i2i.model.layers import LEAKY_SLOPE, Generator, Layer

type Size = tuple[int, int]  # height and width

ACTIVATIONS = {
    "none": lambda x: x,
    "relu": F.relu,
    "leaky": lambda x: F.leaky_relu(x, LEAKY_SLOPE),
    "selu": F.selu,
    "tanh": lambda x: torch.sigmoid(x * 2),  # tanh, rescaled to [0, 1]
}


def _build_convolutions(layer: Layer, tensors: dict[str, Tensor]) -> nn.Sequential:
    block, kernel_size = nn.Sequential(), layer.kernel
    if layer.transposed:
        channels = tensors["conv"].shape[:2]
        block.append(nn.ConvTranspose2d(*channels, kernel_size, 2, 1, kernel_size % 2, bias=False))
        block[-1].weight.data = tensors["conv"]
        return block
    if layer.upsample:
        block.append(nn.Upsample(scale_factor=2, mode="bilinear"))
    padding = layer.pads[0]
    if layer.padding != "zeros":
        pad_class = nn.ReplicationPad2d if layer.padding == "replicate" else nn.ReflectionPad2d
        block.append(pad_class(layer.pads * 2))
        padding = 0
    window_options = {"stride": layer.stride, "padding": padding, "dilation": layer.dilation}
    for name in (name for name in ("depthwise", "conv") if name in tensors):
        out_channels, group_channels, kernel_size, _ = tensors[name].shape
        options = {"groups": layer.in_channels // group_channels, "bias": False, **window_options}
        block.append(nn.Conv2d(layer.in_channels, out_channels, kernel_size, **options))
        block[-1].weight.data, window_options = tensors[name], {}
    return block


def _build_block(layer: Layer, tensors: dict[str, Tensor], group_norm: bool) -> nn.Sequential:
    block, channel_count = _build_convolutions(layer, tensors), layer.conv_channels
    if layer.norm:
        block.append(
            nn.GroupNorm(channel_count, channel_count)
            if group_norm
            else nn.InstanceNorm2d(channel_count, affine=True)
        )
        block[-1].weight.data = tensors["gain"]
    block[-1].bias = nn.Parameter(tensors["bias"])
    return block.append(nn.PixelShuffle(2)) if layer.shuffle else block


class TorchBaseline(nn.Module):
    """The generator in standard modules, which compilers and converters optimize best.

    It is built for one `size`, so that it pads and crops only where that size requires it.
    """

    def __init__(self, generator: Generator, size: Size, group_norm: bool = False) -> None:
        super().__init__()
        self.layers, self.input_pads, self.output_crops, sizes = generator.layers, [], [], [size]
        for layer in self.layers:
            # An even kernel has one more pixel of trailing padding, which an odd length reaches.
            is_asymmetric = layer.padding == "zeros" and layer.stride > 1 and layer.kernel % 2 == 0
            height, width = sizes[-1]
            pads = (0, width % 2, 0, height % 2)
            self.input_pads.append(pads if is_asymmetric and any(pads) else None)

            # The output is cropped to the size of the feature map that it is combined with.
            uncropped_size = (math.ceil(height * layer.scale), math.ceil(width * layer.scale))
            skip_index = layer.add if layer.join is None else layer.join
            if layer is self.layers[-1]:
                skip_index = 0
            sizes.append(uncropped_size if skip_index is None else sizes[skip_index])
            self.output_crops.append(None if sizes[-1] == uncropped_size else sizes[-1])
        self.blocks = nn.ModuleList(
            _build_block(layer, {name: torch.tensor(t) for name, t in tensors.items()}, group_norm)
            for layer, tensors in zip(generator.layers, generator.weights, strict=True)
        )
        self.eval().requires_grad_(False)

    def forward(self, x: Tensor) -> Tensor:
        feature_maps = [x]
        stages = zip(self.layers, self.blocks, self.input_pads, self.output_crops, strict=True)
        for layer, block, pads, crop in stages:
            x = x * 2 - 1 if layer.signed else x
            x = block(F.pad(x, pads) if pads else x)
            x = x[:, :, : crop[0], : crop[1]] if crop else x
            x = x if layer.join is None else torch.cat([feature_maps[layer.join], x], 1)
            if layer.mask:
                x, mask = x[:, :3], ACTIVATIONS["tanh"](x[:, 3:])
            x = ACTIVATIONS[layer.activation](x)
            x = x if layer.add is None else x + feature_maps[layer.add]
            x = feature_maps[0] + mask * (x - feature_maps[0]) if layer.mask else x
            feature_maps.append(x)
        return F.hardtanh(x, 0, 1)
