"""Converting HDR and wide-gamut video frames to sRGB, with a generated kernel."""

import ctypes
import functools
from collections.abc import Callable

import numpy as np

from i2i.compiler.cpu.codegen.tone_mapping import LANE_COUNT, generate_conversion
from i2i.errors import EngineError
from i2i.images import ImageArray
from i2i.images.color_space import ColorSpace, build_color_transform, convert_to_srgb
from i2i.runtime.host_kernels import load_host_kernel


@functools.cache
def _load_kernel(transfer: int) -> Callable[..., None] | None:
    try:
        return load_host_kernel(functools.partial(generate_conversion, transfer))
    except EngineError:  # a system without the JIT
        return None


def convert_frame_to_srgb(rgb: ImageArray, space: ColorSpace) -> ImageArray:
    """Like `convert_to_srgb`, from uint16 to uint8."""
    pixel_count = rgb.size // 3
    if pixel_count < LANE_COUNT or not (kernel := _load_kernel(space.transfer)):
        return convert_to_srgb(rgb, space, np.uint8)
    source, result = np.ascontiguousarray(rgb, np.uint16), np.empty(rgb.shape, np.uint8)
    arrays = (source, result, *build_color_transform(space, source.dtype, result.dtype))
    kernel(*(ctypes.c_void_p(array.ctypes.data) for array in arrays), ctypes.c_int64(pixel_count))
    return result
