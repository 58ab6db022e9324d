"""Bicubic resampling in NumPy, as products with the blocks of a banded matrix.

The filter is Pillow's, which training uses. Pillow itself has no signed or 16-bit RGB mode, and
OpenCV does not load on many servers.
"""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from i2i.images.arrays import ImageArray, get_max_value
from i2i.model.gray import LUMA_WEIGHTS
from i2i.model.info import ModelInfo
from i2i.model.layers import FloatArray
from i2i.resources import check_memory

_FILTER_RADIUS = 2
_BLOCK_LENGTH = 8  # output rows or columns in each block: a longer block multiplies more zeros
# OpenBLAS starts threads for a larger product, and they would spin beside the engine's own.
_MAX_PRODUCT_MACS = 2**18


class ResamplingFilter(NamedTuple):
    """Each array has an entry for each output index."""

    first_indices: NDArray[np.int64]  # of the inputs
    tap_counts: NDArray[np.int64]
    weights: FloatArray  # [output, tap], padded with zeros


class _Block(NamedTuple):
    outputs: slice
    inputs: slice
    weights: FloatArray  # [output, input]


def compute_filter(input_length: int, output_length: int) -> ResamplingFilter:
    """Keys's kernel with a = -0.5, stretched when reducing, and renormalized at the borders."""
    step = input_length / output_length
    centers, stretch = (np.arange(output_length) + 0.5) * step, max(1, step)
    first_indices, end_indices = (
        (centers + sign * _FILTER_RADIUS * stretch + 0.5).clip(0, input_length).astype(np.int64)
        for sign in (-1, 1)
    )
    tap_counts = end_indices - first_indices
    indices = first_indices[:, None] + np.arange(tap_counts.max())
    x = np.abs(indices + 0.5 - centers[:, None]) / stretch
    weights = np.where(x < 1, (1.5 * x - 2.5) * x * x + 1, ((2.5 - 0.5 * x) * x - 4) * x + 2)
    weights[indices >= end_indices[:, None]] = 0
    weights /= weights.sum(1, keepdims=True)
    return ResamplingFilter(first_indices, tap_counts, weights.astype(np.float32))


@functools.lru_cache(16)
def _list_blocks(input_length: int, output_length: int, channel_count: int) -> list[_Block]:
    """The blocks for one axis, along which `channel_count` channels are interleaved."""
    first_indices, tap_counts, weights = compute_filter(input_length, output_length)
    identity, blocks = np.eye(channel_count, dtype=np.float32), []
    for start in range(0, output_length, _BLOCK_LENGTH):
        stop = min(start + _BLOCK_LENGTH, output_length)
        first, end = first_indices[start], first_indices[stop - 1] + tap_counts[stop - 1]
        matrix = np.zeros((stop - start, end - first), np.float32)
        for row, index in zip(matrix, range(start, stop), strict=True):
            tap_count = tap_counts[index]
            row[first_indices[index] - first :][:tap_count] = weights[index, :tap_count]
        outputs = slice(start * channel_count, stop * channel_count)
        inputs = slice(first * channel_count, end * channel_count)
        blocks.append(_Block(outputs, inputs, np.kron(matrix, identity)))
    return blocks


def _split_range(length: int, weights: FloatArray) -> Iterator[slice]:
    step = max(_BLOCK_LENGTH, _MAX_PRODUCT_MACS // weights.size)
    return (slice(start, start + step) for start in range(0, length, step))


def _resample_width(image: FloatArray, width: int) -> FloatArray:
    """`image` is HxWxC."""
    height, input_width, channel_count = image.shape
    rows, result = image.reshape(height, -1), np.empty((height, width * channel_count), np.float32)
    for outputs, inputs, weights in _list_blocks(input_width, width, channel_count):
        for part in _split_range(height, weights):
            np.matmul(rows[part, inputs], weights.T, result[part, outputs])
    return result.reshape(height, width, channel_count)


def _generate_resampled_rows(
    image: NDArray[Any], height: int
) -> Iterator[tuple[slice, FloatArray]]:
    """Yield the rows of HxWxC `image` at `height`, in strips that fit the CPU's cache."""
    for outputs, inputs, weights in _list_blocks(len(image), height, 1):
        rows = image[inputs].astype(np.float32, copy=False).reshape(weights.shape[1], -1)
        strip = np.empty((len(weights), rows.shape[1]), np.float32)
        for part in _split_range(rows.shape[1], weights):
            np.matmul(weights, rows[:, part], strip[:, part])
        yield outputs, strip.reshape(-1, *image.shape[1:])


def resize_into(image: ImageArray, out: ImageArray) -> None:
    """Both arrays are HxWx3."""
    (input_height, input_width, _), (height, width, _) = image.shape, out.shape
    # The rows at each width, as floats. `add_residual` later needs no more than that.
    check_memory(3 * 4 * height * (input_width + width), input_height, input_width)
    resampled = np.empty((height, input_width, 3), np.float32)
    for rows, strip in _generate_resampled_rows(image, height):
        resampled[rows] = strip
    _store_rounded(_resample_width(resampled, width), out)


def add_residual(
    image: ImageArray, resized: ImageArray, translated: ImageArray, info: ModelInfo, out: ImageArray
) -> None:
    """Write `image` plus `translated` minus `resized`, at the size of `image`, to `out`."""
    # A gray model starts from the luma, or the color detail that resizing removed would return.
    is_gray = 1 in (info.input_channels, info.output_channels)
    residual = np.subtract(
        _compute_luma(translated) if info.output_channels == 1 else translated,
        _compute_luma(resized) if is_gray else resized,
        dtype=np.float32,
    )
    height, width, _ = image.shape
    for rows, strip in _generate_resampled_rows(_resample_width(residual, width), height):
        strip += _compute_luma(image[rows]) if is_gray else image[rows]
        _store_rounded(strip, out[rows])


def _compute_luma(rgb: ImageArray) -> FloatArray:
    luma: FloatArray = np.einsum("...c,c", rgb, LUMA_WEIGHTS)
    return luma[..., None]


def _store_rounded(values: FloatArray, out: ImageArray) -> None:
    """This overwrites `values`."""
    values += 0.5
    out[...] = values.clip(0, get_max_value(out), out=values)
