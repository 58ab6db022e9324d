"""The operators that move pixels: padding, convolution, pooling and resizing."""

import math
from collections.abc import Sequence
from dataclasses import replace
from fractions import Fraction
from typing import Any, get_args

import numpy as np
from numpy.typing import NDArray

from i2i.compiler import graph as operators
from i2i.compiler.graph import Node
from i2i.compiler.importer.operation import ElementBudget, Operation
from i2i.compiler.importer.values import FeatureValue, PendingPad, Value, View, get_weights
from i2i.compiler.sampling import Coordinates, Rounding, Sampling
from i2i.compiler.shapes import Shape
from i2i.compiler.validation import MAX_KERNEL_SIZE, require
from i2i.model.layers import MAX_CHANNELS, FloatArray, Padding

_PADDINGS: dict[str, Padding] = {"constant": "zeros", "edge": "replicate", "reflect": "reflect"}
# They differ only for a result of one pixel, or at a factor that gives a fractional size.
_HALF_PIXEL_MODES = ("pytorch_half_pixel", "half_pixel_symmetric")
_CHANGES_SIZE = "padding that does not keep the size, or halve it at stride 2"


def convert_pad(operation: Operation) -> Value:
    value, amounts = operation.get_unshaped_value(), operation.get_list("pads", 1)
    axes = operation.get_list("axes", 3) or range(4)
    pads = dict.fromkeys(value.axes, (0, 0))
    for axis, before, after in zip(axes, amounts[: len(axes)], amounts[len(axes) :], strict=True):
        pads[value.axes[axis]] = (before, after)
    if not any(amounts):
        return value
    mode = operation.attributes.get("mode", "constant")
    require(mode in _PADDINGS, f"the mode {mode!r}")
    require(mode != "constant" or not any(operation.get_list("value", 2)), "a value other than 0")
    require(min(amounts) >= 0 and pads["n"] == pads["c"] == (0, 0), f"the pads {amounts}")
    shape = tuple(size + sum(pads[axis]) for size, axis in zip(value.shape, pads, strict=True))
    return replace(value, shape=shape, pad=PendingPad(_PADDINGS[mode], (pads["h"], pads["w"])))


def _get_pads(operation: Operation, same_totals: Sequence[int]) -> list[tuple[int, int]]:
    """Return (before, after) for each axis. `same_totals` are the sums that SAME padding has."""
    auto_pad = operation.attributes.get("auto_pad", "NOTSET")
    if auto_pad.startswith("SAME"):
        starts = [(max(total, 0) + (auto_pad == "SAME_LOWER")) // 2 for total in same_totals]
        return [(n, max(total, 0) - n) for n, total in zip(starts, same_totals, strict=True)]
    top, left, bottom, right = operation.attributes.get("pads", [0] * 4)
    require(min(top, left, bottom, right) >= 0, "negative pads")
    return [(top, bottom), (left, right)]


def _get_isotropic(operation: Operation, name: str) -> int:
    vertical, horizontal = operation.attributes.get(name, (1, 1))
    require(vertical == horizontal > 0, f"the {name} {vertical} and {horizontal}")
    return int(vertical)


def _read_kernel(operation: Operation) -> FloatArray:
    weights = get_weights(operation.get_input(1))
    is_supported = weights.ndim == 4 and max(weights.shape[2:]) <= MAX_KERNEL_SIZE
    require(is_supported and weights.size, f"weights of shape {weights.shape}")
    operation.budget.charge(weights.size)
    return weights.astype(np.float32, copy=False)


def _read_bias(operation: Operation, output_count: int) -> FloatArray:
    if (constant := operation.get_input(2)) is None:
        return np.zeros(output_count, np.float32)
    return get_weights(constant).astype(np.float32).reshape(output_count)


def convert_convolution(operation: Operation) -> Value:
    value, weights = operation.get_feature_value(axes="nchw"), _read_kernel(operation)
    group_count, channel_count = operation.attributes.get("group", 1), value.map_shape.channels
    output_count, group_size = weights.shape[:2]
    require(
        group_count * group_size == channel_count and output_count % group_count == 0,
        f"weights of shape {weights.shape} in {group_count} group(s) for {channel_count} channels",
    )
    is_depthwise = 1 < group_count == channel_count == output_count
    if group_count > 1 and not is_depthwise:  # as a block-diagonal matrix
        operation.budget.charge(weights.size * group_count)
        blocks = weights.reshape(group_count, -1, 1, *weights.shape[1:])
        mask = np.eye(group_count, dtype=np.float32).reshape(group_count, 1, -1, 1, 1, 1)
        weights = (blocks * mask).reshape(output_count, channel_count, *weights.shape[2:])
    return _convolve(operation, value, weights, _read_bias(operation, output_count), is_depthwise)


def convert_average_pool(operation: Operation) -> Value:
    value, attributes = operation.get_feature_value(axes="nchw"), operation.attributes
    height, width = attributes["kernel_shape"]
    require(1 <= min(height, width) <= max(height, width) <= MAX_KERNEL_SIZE, "a large kernel")
    has_pads = any(attributes.get("pads", ())) or "SAME" in attributes.get("auto_pad", "")
    require(not has_pads or attributes.get("count_include_pad"), "pads that are not counted")
    require(not attributes.get("ceil_mode") or max(height, width) <= 2, "ceil_mode")
    channel_count = value.map_shape.channels
    weights = np.full((channel_count, 1, height, width), 1 / (height * width), np.float32)
    return _convolve(operation, value, weights, np.zeros(channel_count, np.float32), True)


def _convolve(
    operation: Operation,
    value: FeatureValue,
    weights: FloatArray,
    bias: FloatArray,
    is_depthwise: bool,
) -> FeatureValue:
    """Kernels need a square window and the same pads on both axes, so this adds zero taps."""
    stride, dilation = (_get_isotropic(operation, name) for name in ("strides", "dilations"))
    extents = [dilation * (size - 1) + 1 for size in weights.shape[2:]]
    same_totals = [
        extent - (size % stride or stride)
        for extent, size in zip(extents, value.shape[2:], strict=True)
    ]
    pads = np.array(_get_pads(operation, same_totals))
    mode = value.pad.mode if value.pad else "zeros"
    require(mode == "zeros" or not pads.any(), f"zero padding around {mode} padding")
    pads += value.pad.pads if value.pad else 0
    sizes = np.array(value.map_shape[:2])
    result_sizes = (sizes + pads.sum(1) - extents) // stride + 1
    require((result_sizes * stride == sizes).all(), _CHANGES_SIZE)
    before = int(pads[:, 0].max())
    offsets, remainders = divmod(before - pads[:, 0], dilation)
    size = int((offsets + weights.shape[2:]).max())
    require(size <= MAX_KERNEL_SIZE and not remainders.any(), f"the pads {pads.tolist()}")
    if weights.shape[2:] != (size, size):
        operation.budget.charge(math.prod(weights.shape[:2]) * size**2)
        widths = np.stack([offsets, size - offsets - weights.shape[2:]], 1)
        weights = np.pad(weights, [(0, 0), (0, 0), *widths.tolist()])
    node: Node = operators.Pad((value.node,), mode, before, dilation * (size - 1) - before)
    node = operators.Convolution((node,), weights, stride, dilation, is_depthwise)
    height, width = result_sizes.tolist()
    return FeatureValue.from_node(operators.Bias((node,), bias), Shape(height, width, len(weights)))


def convert_transposed_convolution(operation: Operation) -> Value:
    value, weights = operation.get_feature_value(axes="nchw"), _read_kernel(operation)
    attributes, size = operation.attributes, weights.shape[-1]
    geometry = [_get_isotropic(operation, name) for name in ("strides", "dilations")]
    require(geometry == [2, 1], "a stride other than 2, or a dilation")
    require(attributes.get("group", 1) == 1, "groups")
    require("output_shape" not in attributes, "output_shape")
    total = size - 2 + max(attributes.get("output_padding", (0, 0)))
    (before, after), horizontal_pads = _get_pads(operation, [total] * 2)
    is_isotropic = weights.shape[2] == size and len({*attributes.get("output_padding", [0])}) == 1
    require(is_isotropic and horizontal_pads == (before, after), "a window that is not square")
    require(before + after == total, "padding that does not double the size")
    bias = _read_bias(operation, weights.shape[1])
    node: Node
    if before <= 1 and size - before <= 3:  # it fits in 4x4 with padding 1
        widths = (1 - before, max(2 + before - size, 0))
        padded = np.pad(weights, [(0, 0), (0, 0), widths, widths])
        node = operators.Bias((operators.TransposedConvolution((value.node,), padded),), bias)
    else:
        node = _convolve_phases(value.node, weights, bias, before)
    height, width, _ = value.map_shape
    return FeatureValue.from_node(node, Shape(2 * height, 2 * width, len(bias)))


def _convolve_phases(source: Node, weights: FloatArray, bias: FloatArray, before: int) -> Node:
    """Output 2n + phase takes input n + offset with the tap `phase + before - 2 * offset`."""
    size = weights.shape[-1]
    offsets = np.arange(-((size - 1 - before) // 2), (1 + before) // 2 + 1)
    taps = np.arange(2)[:, np.newaxis] + before - 2 * offsets
    selection = (taps[..., np.newaxis] == np.arange(size)).astype(np.float32)
    phases = np.einsum("ioyx,pay,qbx->opqiab", weights, selection, selection, optimize=True)
    node: Node = operators.Pad((source,), "zeros", int(-offsets[0]), int(offsets[-1]))
    node = operators.Convolution((node,), phases.reshape(-1, *phases.shape[3:]))
    return operators.PixelShuffle((operators.Bias((node,), bias.repeat(4)),))


def select_channels(
    value: FeatureValue, channels: Sequence[int] | NDArray[Any], budget: ElementBudget
) -> FeatureValue:
    """Return the given `channels` of `value`, through a 1x1 convolution."""
    indices = np.arange(value.map_shape.channels)
    if np.array_equal(channels, indices):
        return value
    require(1 <= len(channels) <= MAX_CHANNELS, f"{len(channels)} channels")
    budget.charge(len(channels) * len(indices))
    weights = (indices[channels][:, np.newaxis] == indices).astype(np.float32)
    node: Node = operators.Convolution((value.node,), weights[..., np.newaxis, np.newaxis])
    node = operators.Bias((node,), np.zeros(len(channels), np.float32))
    return FeatureValue.from_node(
        node, value.map_shape._replace(channels=len(channels)), value.axes
    )


def shuffle_pixels(value: View) -> FeatureValue:
    height, width, channel_count = value.map_shape
    require(channel_count % 4 == 0, f"{channel_count} channels")
    node = operators.PixelShuffle((value.node,))
    return FeatureValue.from_node(node, Shape(2 * height, 2 * width, channel_count // 4))


def convert_depth_to_space(operation: Operation) -> Value:
    value, block_size = operation.get_feature_value(axes="nchw"), operation.attributes["blocksize"]
    require(block_size == 2, f"the block size {block_size}")
    if operation.attributes.get("mode", "DCR") == "DCR":
        channels = np.arange(value.map_shape.channels).reshape(4, -1).T.ravel()
        value = select_channels(value, channels, operation.budget)
    return shuffle_pixels(value)


def convert_resize(operation: Operation) -> Value:
    """Converts an Upsample too."""
    value, is_old = operation.get_unshaped_value(), operation.opset < 11
    axes = operation.attributes.get("axes", range(4))
    scales = operation.get_list("scales", 1 if is_old else 2) or [
        Fraction(size, value.shape[axis])
        for axis, size in zip(axes, operation.get_list("sizes", 3), strict=True)
    ]
    factors = dict.fromkeys(value.axes, Fraction(1))
    factors |= {value.axes[axis]: Fraction(scale) for axis, scale in zip(axes, scales, strict=True)}
    factor, (height, width, channel_count) = factors["h"], value.map_shape
    is_supported = (
        factors == {"n": 1, "c": 1, "h": factor, "w": factor}
        and factor > 0
        and (factor.numerator * factor.denominator).bit_count() == 1
        and height % factor.denominator == width % factor.denominator == 0
    )
    require(is_supported, "a factor that is not one power of two for the height and the width")
    if factor == 1:
        return value
    node = operators.Interpolate((value.node,), factor, _read_sampling(operation))
    map_shape = Shape(int(height * factor), int(width * factor), channel_count)
    return FeatureValue.from_node(node, map_shape, value.axes)


def _read_sampling(operation: Operation) -> Sampling:
    attributes = operation.attributes
    mode = attributes.get("mode", "nearest")
    require(mode in ("nearest", "linear"), f"the mode {mode!r}")
    require(not attributes.get("antialias"), "antialiasing")
    require(attributes.get("keep_aspect_ratio_policy", "stretch") == "stretch", "an aspect ratio")
    if operation.opset < 11:
        return Sampling("asymmetric", "floor" if mode == "nearest" else None)
    coordinates: Any = attributes.get("coordinate_transformation_mode", "half_pixel")
    coordinates = "half_pixel" if coordinates in _HALF_PIXEL_MODES else coordinates
    rounding = attributes.get("nearest_mode", "round_prefer_floor")
    require(coordinates in get_args(Coordinates), f"the coordinate mode {coordinates!r}")
    require(rounding in get_args(Rounding), f"the nearest_mode {rounding!r}")
    return Sampling(coordinates, rounding if mode == "nearest" else None)
