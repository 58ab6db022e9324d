"""Converting a frame's planes to and from RGB, on the calling thread and without the GIL.

A plane is HxWxC, or HxW if it has one channel. 8-bit frames go through the kernels that the C
library also uses. NumPy converts the other types, and everything on a system without the JIT.
"""

import ctypes
import functools
from collections.abc import Callable, Sequence
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from i2i.errors import EngineError, PictureError
from i2i.images.pixel_formats import (
    GRAY_WEIGHTS,
    ColorMatrix,
    FrameFormat,
    PixelLayout,
    get_color_matrices,
)

if TYPE_CHECKING:
    from i2i.compiler.cpu.row_kernels import ConversionDirection

type Array = NDArray[Any]
type _Kernel = Callable[[Array, Sequence[Array], Array | None, ColorMatrix], None]


def convert_to_rgb(planes: Sequence[Array], frame_format: FrameFormat) -> Array:
    """Return a new HxWx3 array of the planes' type."""
    layout, (height, width) = frame_format.layout, planes[0].shape[:2]
    planes = view_planes(planes, layout, height, width, planes[0].dtype)
    rgb = np.empty((height, width, 3), planes[0].dtype)
    matrix, _ = get_color_matrices(frame_format.yuv_matrix, frame_format.full_range)
    if rgb.dtype == np.uint8 and (kernel := _load_kernel(layout, "to_rgb")):
        kernel(rgb, [*map(_make_rows_contiguous, planes)], None, matrix)
        return rgb
    channels = _split_channels(planes, layout)
    if layout.is_yuv:
        u, v = (channels[name].repeat(2, 0).repeat(2, 1)[:height, :width] for name in "uv")
        _store_rounded(rgb, np.dstack([channels["y"], u, v]) @ matrix[:, :3].T + matrix[:, 3])
    else:  # several times as fast as copying a reversed or broadcast view
        for index, name in enumerate("yyy" if "y" in channels else "rgb"):
            rgb[..., index] = channels[name]
    return rgb


def convert_from_rgb(
    rgb: Array,
    frame_format: FrameFormat,
    out: Sequence[Array] | None = None,
    alpha_source: Array | None = None,
) -> tuple[Array, ...]:
    """Return the planes `out`, or new ones. They must not overlap `rgb`.

    A format with alpha needs `alpha_source`, the HxWx4 frame to copy it from. That may be `out[0]`.
    """
    layout, (height, width, _) = frame_format.layout, rgb.shape
    if out is None:
        shapes = layout.list_plane_shapes(height, width)
        out = [np.empty(shape if shape[2] > 1 else shape[:2], rgb.dtype) for shape in shapes]
    planes = view_planes(out, layout, height, width, rgb.dtype)
    _, matrix = get_color_matrices(frame_format.yuv_matrix, frame_format.full_range)
    if rgb.dtype == np.uint8 and (kernel := _load_kernel(layout, "from_rgb")):
        results = [*map(_make_rows_contiguous, planes)]
        alpha = None if alpha_source is None else _make_rows_contiguous(alpha_source)
        kernel(_make_rows_contiguous(rgb), results, alpha, matrix)
        for plane, result in zip(planes, results, strict=True):
            if result is not plane:
                plane[...] = result
        return tuple(out)
    channels = _split_channels(planes, layout)
    if layout.is_yuv:
        padded = np.pad(rgb, [(0, height % 2), (0, width % 2), (0, 0)], "edge").astype(np.float32)
        means = (padded[::2, ::2] + padded[::2, 1::2] + padded[1::2, ::2] + padded[1::2, 1::2]) / 4
        for name, values, row in zip("yuv", (rgb, means, means), matrix, strict=True):
            _store_rounded(channels[name], values @ row[:3] + row[3])
    elif "y" in channels:
        _store_rounded(channels["y"], rgb @ np.array(GRAY_WEIGHTS, np.float32))
    else:
        for index, name in enumerate("rgb"):
            channels[name][...] = rgb[..., index]
        if alpha_source is not None:
            channels["a"][...] = alpha_source[..., 3]
    return tuple(out)


def view_planes(
    planes: Sequence[Array], layout: PixelLayout, height: int, width: int, dtype: np.dtype[Any]
) -> list[Array]:
    """Return each plane as HxWxC. The kernels have no bounds checks, so this checks the shapes."""
    shapes = layout.list_plane_shapes(height, width)
    views = [
        # Interleaved chroma may also come as rows of bytes.
        plane.reshape(shape) if plane.shape == (shape[0], shape[1] * shape[2]) else plane
        for plane, shape in zip(planes, shapes, strict=False)
    ]
    if len(planes) != len(shapes) or any(
        (view.shape, view.dtype) != (shape, dtype)
        for view, shape in zip(views, shapes, strict=True)
    ):
        actual = " and ".join(f"{plane.dtype} {plane.shape}" for plane in planes[:4])
        expected = " and ".join(str(shape if shape[2] > 1 else shape[:2]) for shape in shapes)
        raise PictureError(
            f"the planes of a {width}x{height} frame are {actual}", f"give {dtype} as {expected}"
        )
    return views


def _split_channels(planes: Sequence[Array], layout: PixelLayout) -> dict[str, Array]:
    return {
        name: plane[..., index]
        for plane, names in zip(planes, layout.planes, strict=True)
        for index, name in enumerate(names)
    }


def _store_rounded(destination: Array, values: Array) -> None:
    if destination.dtype.kind == "u":
        values = (values + 0.5).clip(0, np.iinfo(destination.dtype).max)
    destination[...] = values


def _make_rows_contiguous(plane: Array) -> Array:
    return plane if plane[:1].flags.c_contiguous else plane.copy()


@functools.cache
def _load_kernel(layout: PixelLayout, direction: "ConversionDirection") -> _Kernel | None:
    """Return None on a system that cannot run the fused engine, and so runs another."""
    if not find_spec("llvmlite"):
        return None
    from i2i.compiler.cpu.codegen.conversions import MAX_PLANE_COUNT, ConversionArguments
    from i2i.compiler.cpu.codegen.pixel_rows import Plane
    from i2i.compiler.cpu.jit import load_functions
    from i2i.compiler.cpu.row_kernels import trace_conversion
    from i2i.compiler.cpu.signature import flatten_record
    from i2i.compiler.cpu.targets import detect_host_target

    try:
        module = trace_conversion(layout, direction, target := detect_host_target())
        (address,) = load_functions([module], [module.symbol], target, quiet=True)
    except EngineError:
        return None
    function = ctypes.CFUNCTYPE(None, ctypes.c_void_p, *[ctypes.c_int64] * 3)(address)

    def locate_plane(array: Array | None) -> Plane:
        return Plane() if array is None else Plane(array.ctypes.data, array.strides[0])

    def run_kernel(
        rgb: Array, planes: Sequence[Array], alpha: Array | None, matrix: ColorMatrix
    ) -> None:
        height, width, _ = rgb.shape
        located = (*map(locate_plane, planes), *[Plane()] * (MAX_PLANE_COUNT - len(planes)))
        words = flatten_record(
            ConversionArguments(
                width, locate_plane(rgb), located, locate_plane(alpha), matrix.ctypes.data
            )
        )
        function((ctypes.c_int64 * len(words))(*words), 0, height, 0)

    return run_kernel
