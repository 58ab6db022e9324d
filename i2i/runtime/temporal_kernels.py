"""Calling the temporal filter's kernels, whose arrays `codegen/temporal.py` describes.

They run on the calling thread, without the GIL. Importing this module compiles or loads them.
"""

import ctypes
from typing import Any

import numpy as np
from numpy.typing import NDArray

from i2i.compiler.cpu.codegen import temporal
from i2i.compiler.cpu.codegen.temporal import BLOCK_SIZE, MARGIN, PHASE_COUNT, TAP_COUNT
from i2i.runtime.host_kernels import load_host_kernel

type Array = NDArray[Any]


def _build_lanczos_taps() -> Array:
    phases = np.arange(PHASE_COUNT)[:, None] / PHASE_COUNT
    distances = np.arange(TAP_COUNT) - (TAP_COUNT // 2 - 1) - phases
    taps = np.sinc(distances) * np.sinc(distances / (TAP_COUNT // 2))
    return np.asarray(taps / taps.sum(axis=1, keepdims=True), np.float32)


_blend, _sharpen = map(load_host_kernel, (temporal.generate_blend, temporal.generate_sharpen))
_TAPS = _build_lanczos_taps()


def _get_addresses(dtype: Any, shape: tuple[int, ...], *arrays: Array) -> list[ctypes.c_void_p]:
    """The kernels have no bounds checks, so this checks the arrays."""
    for array in arrays:
        if (array.dtype, array.shape) != (dtype, shape) or not array.flags.c_contiguous:
            raise ValueError(
                f"an array is {array.dtype} {array.shape}, "
                f"expected C-contiguous {np.dtype(dtype)} {shape}"
            )
    return [ctypes.c_void_p(array.ctypes.data) for array in arrays]


def run_blend(
    frame: Array,
    translated: Array,
    blended: Array,
    history: Array,
    new_history: Array,
    vectors: Array,
    weights: Array,
) -> Array:
    """Write `blended` and the inside of `new_history`, and return the kernel's `details`."""
    row_count, column_count, _ = vectors.shape
    height, width = BLOCK_SIZE * row_count, BLOCK_SIZE * column_count
    details = np.empty_like(vectors)
    _blend(
        *_get_addresses(np.uint8, (height, width, 3), frame, translated, blended),
        *_get_addresses(
            np.int16, (height + 2 * MARGIN, width + 2 * MARGIN, 3), history, new_history
        ),
        *_get_addresses(np.float32, (row_count, column_count, 2), vectors, details),
        *_get_addresses(np.float32, (row_count + 1, column_count + 1), weights),
        *_get_addresses(np.float32, (PHASE_COUNT, TAP_COUNT), _TAPS),
        *map(ctypes.c_int64, (row_count, column_count)),
    )
    return details


def run_sharpen(blended: Array, blurred: Array, gains: Array) -> None:
    """Replace `blurred` with the unsharp mask of `blended`."""
    row_count, column_count = (size - 1 for size in gains.shape)
    shape = (BLOCK_SIZE * row_count, BLOCK_SIZE * column_count, 3)
    _sharpen(
        *_get_addresses(np.uint8, shape, blended, blurred),
        *_get_addresses(np.float32, gains.shape, gains),
        *map(ctypes.c_int64, (row_count, column_count)),
    )
