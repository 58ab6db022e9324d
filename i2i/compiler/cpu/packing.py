"""A fused group's weights, in the layout and the precision that its kernel reads."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from i2i.compiler.cpu.kernels import ConvolutionKernel
from i2i.compiler.cpu.signature import Weights
from i2i.compiler.cpu.targets import CACHE_LINE_BYTES, Target
from i2i.compiler.fusion import FusedGroup
from i2i.model.layers import FloatArray

_ROUNDING_TOLERANCE = 1e-5


class ChannelRanges(NamedTuple):
    """Statistics of each input channel of a matrix product. The range includes the zero padding."""

    low: FloatArray
    high: FloatArray
    mean: FloatArray


def allocate_aligned(byte_count: int) -> NDArray[np.uint8]:
    """Return uninitialized memory that starts on a cache line."""
    memory = np.empty(byte_count + CACHE_LINE_BYTES, np.uint8)
    start = -memory.ctypes.data % CACHE_LINE_BYTES
    return memory[start : start + byte_count]


def pack_convolution(
    group: FusedGroup, kernel: ConvolutionKernel, target: Target, ranges: ChannelRanges | None
) -> Weights:
    """int8 needs `ranges`."""
    weights = Weights()
    if group.dense_weights is not None:
        matrices, precision = _arrange_matrices(group, kernel), kernel.gemm.precision
        if precision == "int8":
            assert ranges
            weights = _quantize(matrices, kernel, target, ranges)
        elif precision == "bf16":
            weights = Weights(((matrices.view(np.uint32) + 0x8000) >> 16).astype(np.uint16))
        else:
            weights = Weights(matrices.astype(np.float16) if precision == "fp16" else matrices)
        weights = weights._replace(dense=_arrange_panels(weights.dense, kernel))
    if group.depthwise_weights is not None:
        channel_count = kernel.source.channels
        taps = _pad_axis(group.fold_depthwise_weights(), 1, channel_count)
        lanes = math.gcd(target.lanes, channel_count)
        vectors = taps.reshape(len(taps), channel_count // lanes, lanes, -1)
        weights = weights._replace(depthwise=vectors.swapaxes(2, 3))
    if group.gain is None or group.convolution_bias is not None:
        bias = _pad_axis(group.fold_bias(), 1, kernel.result.channels)
        weights = weights._replace(bias=np.resize(bias, kernel.column_count))
    if group.slopes is not None:
        slopes = _pad_axis(group.slopes, 0, kernel.result.channels)
        weights = weights._replace(gain=np.resize(slopes, kernel.column_count))
    return _align_weights(weights)


def pack_norm(group: FusedGroup, channel_count: int) -> Weights:
    assert group.gain is not None
    gain, bias = (_pad_axis(vector, 0, channel_count) for vector in (group.gain, group.bias))
    return _align_weights(Weights(gain=gain, bias=bias))


def pack_constants(rows: Sequence[FloatArray], channel_count: int) -> Weights:
    """Each of `rows` has one value per channel."""
    bias = _pad_axis(np.stack(rows), 1, channel_count) if rows else None
    return _align_weights(Weights(bias=bias))


def _arrange_matrices(group: FusedGroup, kernel: ConvolutionKernel) -> FloatArray:
    """Return [columns, input channels, taps or points]."""
    assert group.dense_weights is not None
    if kernel.method == "tiled" and group.transposed:  # the transform separates the phases
        weights = group.dense_weights.swapaxes(0, 1)[np.newaxis]
    else:
        weights = group.fold_dense_weights()
    column_count = kernel.gemm.vector_count if kernel.gemm.narrow else kernel.result.channels
    weights = _pad_axis(weights, 1, column_count)
    if kernel.method == "tiled":
        weights = _transform_weights(weights, kernel, group.shuffle)
    return np.ascontiguousarray(weights).reshape(-1, weights.shape[2], weights.shape[3] ** 2)


def _transform_weights(weights: FloatArray, kernel: ConvolutionKernel, shuffle: bool) -> FloatArray:
    """Map [phases, outputs, inputs, k, k] to [phases, outputs, GEMM inputs, points, points]."""
    input_count = weights.shape[2]
    if kernel.window.merges_phases:
        weights = np.concatenate([weights[..., y::2, x::2] for y, x in np.ndindex(2, 2)], 2)
    transformed = kernel.transform.transform_weights(weights)
    if not (shuffle and kernel.result.deferred_norm):
        return transformed
    # A flat input is zero at every point but the first. If the phases come from one filter, they
    # get identical weights there, or the norm would amplify their rounding into a checkerboard.
    first_point = transformed[..., 0, 0]
    totals = first_point.reshape(*first_point.shape[:2], -1, input_count).sum(2)
    if np.ptp(totals, 0).max() <= _ROUNDING_TOLERANCE * np.abs(first_point).max():
        totals[1:] = totals[0]
    # Of merged input phases, all but the first are stored as differences from it at that point.
    first_point[..., :input_count] = totals
    return transformed


def _quantize(
    matrices: FloatArray, kernel: ConvolutionKernel, target: Target, ranges: ChannelRanges
) -> Weights:
    """Each input channel has its own step, which is folded into the weights."""
    step = (ranges.high - ranges.low) / 255
    zero_point = np.round(-ranges.low / step)
    if kernel.source.is_image:  # 8-bit pixels pass unchanged
        step = np.full_like(step, (2 if kernel.signed else 1) / 255)
        zero_point = np.full_like(step, 127.5 if kernel.signed else 0)
    exact = matrices * step[:, np.newaxis]
    scales = np.maximum(np.abs(exact).max((1, 2)) / 127, np.finfo(np.float32).tiny)
    exact /= scales[:, np.newaxis, np.newaxis]
    # Error diffusion along the taps: on a smooth feature map, most of the rounding cancels.
    rounded = np.diff(np.round(np.cumsum(exact, 2)), prepend=np.float32(0)).clip(-127, 127)
    # Accumulators start from a correction for the zero point and for the rounding of the weights.
    stored_zero_point = zero_point - (128 if target.has_signed_int8_inputs else 0)
    offsets = (ranges.mean / step) @ (exact - rounded) - stored_zero_point @ rounded
    offsets = offsets.T if kernel.method == "tiled" else offsets.sum(1)
    parameters = np.stack([1 / step, zero_point + 0.5]).astype(np.float32)
    return Weights(
        dense=rounded.astype(np.int8),
        input_quantization=_pad_axis(parameters, 1, kernel.source.channels),
        accumulator_offsets=np.round(offsets).astype(np.int32),
        output_scales=np.broadcast_to(scales.astype(np.float32), offsets.shape),
    )


def _arrange_panels(matrices: NDArray[Any], kernel: ConvolutionKernel) -> NDArray[Any]:
    """Return [points, panels, taps, steps, panel columns, step channels], less points or taps."""
    gemm = kernel.gemm
    padded = _pad_axis(matrices, 1, gemm.step_count * gemm.step_channels)
    shape = (-1, gemm.panel_columns, gemm.step_count, gemm.step_channels, matrices.shape[2])
    axes = (4, 0, 2, 1, 3) if kernel.method == "tiled" else (0, 4, 2, 1, 3)
    return padded.reshape(shape).transpose(axes)


def _pad_axis(array: NDArray[Any], axis: int, length: int) -> NDArray[Any]:
    widths = [(0, length - size if index == axis else 0) for index, size in enumerate(array.shape)]
    return array if array.shape[axis] == length else np.pad(array, widths)


def _align_weights(weights: Weights) -> Weights:
    def copy_aligned(array: NDArray[Any]) -> NDArray[Any]:
        copy = allocate_aligned(array.nbytes).view(array.dtype).reshape(array.shape)
        copy[...] = array
        return copy

    return Weights(*(None if array is None else copy_aligned(array) for array in weights))
