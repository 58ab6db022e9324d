"""The functions of `resampling.py` for 8-bit images, on the kernels that the C library also uses.

They run on the calling thread, without the GIL. Importing this module needs llvmlite.
"""

import ctypes
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from i2i.compiler.cpu.codegen.pixel_rows import Plane
from i2i.compiler.cpu.codegen.working_size import (
    TAP_GROUP_SIZE,
    ResamplingArguments,
    count_workspace_bytes,
)
from i2i.compiler.cpu.jit import load_functions
from i2i.compiler.cpu.row_kernels import trace_add_residual, trace_resize
from i2i.compiler.cpu.signature import flatten_record
from i2i.compiler.cpu.targets import detect_host_target
from i2i.compiler.symbolic import round_up
from i2i.images.arrays import ImageArray
from i2i.model.info import ModelInfo
from i2i.runtime.resampling import compute_filter

type _Kernel = Callable[..., None]


@functools.cache
def load_kernel(residual_channels: tuple[int, int] | None) -> _Kernel:
    """Return the kernel that adds a model's residual or, for None, the one that resizes."""
    target = detect_host_target()
    if residual_channels:
        info = ModelInfo(input_channels=residual_channels[0], output_channels=residual_channels[1])
        module = trace_add_residual(info, target)
    else:
        module = trace_resize(target)
    (address,) = load_functions([module], [module.symbol], target, quiet=True)
    return ctypes.CFUNCTYPE(None, ctypes.c_void_p, *[ctypes.c_int64] * 3)(address)


@functools.lru_cache(16)
def _build_filter_table(input_length: int, output_length: int) -> NDArray[np.int32]:
    first_indices, tap_counts, weights = compute_filter(input_length, output_length)
    table = np.zeros((output_length, 2 + round_up(weights.shape[1], TAP_GROUP_SIZE)), np.int32)
    table[:, 0], table[:, 1] = first_indices, tap_counts
    table[:, 2 : 2 + weights.shape[1]] = weights.view(np.int32)
    return table


def _run_kernel(
    kernel: _Kernel, source: ImageArray, result: ImageArray, **images: ImageArray
) -> None:
    (source_height, source_width, _), (height, width, _) = source.shape, result.shape
    images = {"source": source, **images}
    arrays: dict[str, NDArray[Any]] = {
        **{name: np.ascontiguousarray(image) for name, image in images.items()},
        "result": result,
    }
    # The kernels have no bounds checks.
    for name, array in arrays.items():
        size = (source_height, source_width) if name in ("source", "resized") else (height, width)
        if array.dtype != np.uint8 or array.shape != (*size, 3) or not array.flags.c_contiguous:
            raise ValueError(
                f"{name} is {array.dtype} {array.shape}, expected contiguous RGB {size}"
            )
    arrays["vertical_filter"] = _build_filter_table(source_height, height)
    arrays["horizontal_filter"] = _build_filter_table(source_width, width)
    arrays["workspace"] = np.empty((1, count_workspace_bytes(source_width, width)), np.uint8)
    planes = {name: Plane(array.ctypes.data, array.strides[0]) for name, array in arrays.items()}
    words = flatten_record(ResamplingArguments(source_width, width, **planes))
    kernel((ctypes.c_int64 * len(words))(*words), 0, height, 0)


def resize_into(image: ImageArray, out: ImageArray) -> None:
    _run_kernel(load_kernel(None), image, out)


def add_residual(
    image: ImageArray, resized: ImageArray, translated: ImageArray, info: ModelInfo, out: ImageArray
) -> None:
    kernel = load_kernel((info.input_channels, info.output_channels))
    _run_kernel(kernel, translated, out, resized=resized, original=image)
