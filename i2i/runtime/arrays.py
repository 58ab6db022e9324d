"""The host arrays that a caller of the embedding API passes in and gets back."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from i2i.errors import PictureError, get_first_line
from i2i.images import ImageArray
from i2i.images.arrays import get_max_value
from i2i.images.pixel_formats import FrameFormat, PixelLayout
from i2i.resources import check_memory
from i2i.runtime.conversions import Array, convert_from_rgb, convert_to_rgb, view_planes

_FORMATS_BY_CHANNEL_COUNT = {1: ("gray", "gray"), 3: ("rgb", "bgr"), 4: ("rgba", "bgra")}
# Resampling overshoots [0, 1] by less than this. [-1, 1] and [0, 255] exceed it.
_FLOAT_RANGE_MARGIN = 0.25
_SHAPE_REMEDY = (
    "give uint8 RGB as HxWx3 or NxHxWx3, or 1 or 4 channels, or uint16 or floats, or a PIL image"
)


@dataclass(frozen=True)
class FormatOptions:
    """The keyword arguments that describe an array's pixels."""

    bgr: bool = False
    pixel_format: str | None = None
    yuv_matrix: str = "bt601"
    full_range: bool = False

    def __post_init__(self) -> None:
        layout = self._build_format(self.pixel_format or "rgb").layout
        if self.bgr and self.pixel_format:
            raise PictureError("both bgr and pixel_format are given", "give only pixel_format")
        if not layout.is_yuv and (self.yuv_matrix != "bt601" or self.full_range):
            raise PictureError(
                "yuv_matrix and full_range apply only to YUV frames",
                "give a pixel_format such as nv12, or omit them",
            )

    def _build_format(self, pixel_format: str) -> FrameFormat:
        return FrameFormat(pixel_format, self.yuv_matrix, self.full_range)

    def parse_frame(self, image: object, out: object) -> "PackedFrame | YuvFrame":
        """Raise unless `image` has this format and `out`, if given, can hold its translation."""
        named_format = self._build_format(self.pixel_format) if self.pixel_format else None
        if named_format and named_format.layout.is_yuv:
            return YuvFrame(image, out, named_format)
        pixels = _view_array(image, "the image")
        shape = (*pixels.shape, 1) if pixels.ndim == 2 else pixels.shape
        has_valid_shape = len(shape) in (3, 4) and all(shape[-3:])
        has_valid_dtype = pixels.dtype in (np.uint8, np.uint16, np.float16, np.float32, np.float64)
        if not (has_valid_shape and has_valid_dtype and shape[-1] in _FORMATS_BY_CHANNEL_COUNT):
            description = _describe_value(pixels if pixels.ndim else image)
            raise PictureError(f"cannot translate {description}", _SHAPE_REMEDY)
        names = _FORMATS_BY_CHANNEL_COUNT[shape[-1]]
        if self.pixel_format and self.pixel_format not in names:
            raise PictureError(
                f"pixel_format is {self.pixel_format!r}, but the image has {shape[-1]} channel(s)",
                f"use {' or '.join(dict.fromkeys(names))}",
            )
        return PackedFrame(pixels, out, named_format or FrameFormat(names[bool(self.bgr)]))


class PackedFrame:
    """An image or a batch with interleaved channels, and the destination of its translation."""

    def __init__(self, pixels: Array, out: object, frame_format: FrameFormat) -> None:
        self._pixels, self._out, self._format = pixels, out, frame_format
        self._destination = None if out is None else _view_output(out, pixels)
        self._batch = _view_as_batch(pixels)
        self.is_8_bit_image = pixels.dtype == np.uint8 and pixels.ndim < 4

    def read_rgb(self, float_bit_depth: int = 16) -> ImageArray:
        """Return NxHxWx3. Floats are rounded to integers of `float_bit_depth` bits."""
        batch = self._batch
        is_float, is_rgb = batch.dtype.kind == "f", self._format.pixel_format == "rgb"
        if is_float or not is_rgb:
            check_memory(3 * batch[..., 0].nbytes, *batch.shape[1:3])
        if not is_rgb:
            rows = convert_to_rgb([batch.reshape(-1, *batch.shape[2:])], self._format)
            batch = rows.reshape(*batch.shape[:3], 3)
        return _quantize_floats(batch, np.dtype(f"uint{float_bit_depth}")) if is_float else batch

    def write_rgb(self, rgb: Array) -> Any:
        """Return `out`, or else a new array like the input."""
        source, destination = self._batch, self._destination
        if source.dtype.kind == "f":
            rgb = np.divide(rgb, get_max_value(rgb), dtype=np.result_type(source, np.float32))
            rgb = rgb.astype(source.dtype, copy=False)
        if self._format.pixel_format == "rgb":
            if destination is None:
                return rgb.reshape(self._pixels.shape)
            destination[...] = rgb.reshape(destination.shape)
            return self._out
        has_alpha = self._format.layout.has_alpha
        if destination is None:
            destination = np.empty(self._pixels.shape, source.dtype)
        elif has_alpha and destination is not self._pixels:
            source = source.copy() if np.may_share_memory(source, destination) else source
        for image, original, result in zip(rgb, source, _view_as_batch(destination), strict=True):
            convert_from_rgb(image, self._format, [result], original if has_alpha else None)
        return destination if self._out is None else self._out


class YuvFrame:
    """A sequence of planes, or one array of all their rows, and the translation's destination."""

    is_8_bit_image = True

    def __init__(self, image: object, out: object, frame_format: FrameFormat) -> None:
        self._out, self._format = out, frame_format
        self._is_split = isinstance(image, tuple | list)
        parts = image if isinstance(image, tuple | list) else [image]
        self._arrays = [_view_array(part, "the frame") for part in parts]
        self._planes = self._view_planes(self._arrays)
        self._destinations: list[Array] = []
        if out is not None:
            parts = out if self._is_split and isinstance(out, tuple | list) else [out]
            if len(parts) != len(self._arrays):
                remedy = f"give {len(self._arrays)} writeable planes, like the frame's"
                raise PictureError(f"out has {len(parts)} plane(s)", remedy)
            self._destinations = [*map(_view_output, parts, self._arrays)]

    def _view_planes(self, arrays: Sequence[Array]) -> list[Array]:
        layout, name = self._format.layout, self._format.pixel_format
        if not arrays or arrays[0].ndim != 2 or not arrays[0].size or arrays[0].dtype != np.uint8:
            raise PictureError(
                f"cannot translate {_describe_value(arrays[0] if arrays else ())} as {name}",
                f"give uint8, as a tuple of {len(layout.planes)} planes or as (H * 3 / 2)xW",
            )
        if not self._is_split:
            return _split_stacked_planes(arrays[0], layout)
        height, width = arrays[0].shape
        return view_planes(arrays, layout, height, width, arrays[0].dtype)

    def read_rgb(self, float_bit_depth: int = 16) -> ImageArray:
        check_memory(3 * self._planes[0].size, *self._planes[0].shape[:2])
        return convert_to_rgb(self._planes, self._format)[None]

    def write_rgb(self, rgb: Array) -> Any:
        results = self._destinations
        # The planes of a stacked array with padded rows would be copies, not views.
        if not results or not (self._is_split or results[0].flags.c_contiguous):
            results = [np.empty(array.shape, np.uint8) for array in self._arrays]
        convert_from_rgb(rgb[0], self._format, self._view_planes(results))
        if self._out is None:
            return tuple(results) if self._is_split else results[0]
        if results is not self._destinations:
            self._destinations[0][...] = results[0]
        return self._out


def _split_stacked_planes(stacked: Array, layout: PixelLayout) -> list[Array]:
    row_count, width = stacked.shape
    if row_count % 3 or width % 2:
        raise PictureError(
            f"a YUV frame of shape {stacked.shape} is not (H * 3 / 2)xW with even H and W",
            "give a frame of odd size as a tuple of planes",
        )
    height = row_count // 3 * 2
    _, chroma_shape, *_ = layout.list_plane_shapes(height, width)
    return [stacked[:height], *stacked[height:].reshape(-1, *chroma_shape)]


def _view_as_batch(pixels: Array) -> Array:
    if pixels.ndim == 2:
        return pixels[None, ..., None]
    return pixels[None] if pixels.ndim == 3 else pixels


def _view_array(value: Any, name: str) -> Array:
    if isinstance(value, np.ndarray) or not hasattr(value, "__dlpack__"):
        try:
            return np.asarray(value)
        except ValueError:
            raise PictureError(
                "cannot batch images of different sizes",
                "give one size, or a pixel_format for the planes of a YUV frame",
            ) from None
    try:
        return np.from_dlpack(value)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise PictureError(
            f"cannot read {name} through DLPack ({get_first_line(error)})",
            "give a detached tensor in host memory, of a type that NumPy has",
        ) from None


def _view_output(out: object, pixels: Array) -> Array:
    view = _view_array(out, "out") if hasattr(out, "__dlpack__") else out
    if not (
        isinstance(view, np.ndarray)
        and (view.dtype, view.shape) == (pixels.dtype, pixels.shape)
        and view.flags.writeable
    ):
        raise PictureError(
            f"cannot write to out, which is {_describe_value(view)}",
            f"give a writeable array, {_describe_value(pixels)}",
        )
    return view


def _quantize_floats(values: Array, dtype: np.dtype[Any]) -> ImageArray:
    low, high = (values.min(), values.max()) if values.size else (0, 0)
    if not -_FLOAT_RANGE_MARGIN <= low <= high <= 1 + _FLOAT_RANGE_MARGIN:  # NaN fails too
        raise PictureError(
            f"the image's floats run from {low:.3g} to {high:.3g}", "scale them to 0 to 1"
        )
    max_value = np.iinfo(dtype).max
    scaled = np.multiply(values, max_value, dtype=np.float32, order="C")
    scaled += 0.5
    integers: ImageArray = scaled.clip(0, max_value, out=scaled).astype(dtype)
    return integers


def _describe_value(value: object) -> str:
    if isinstance(value, np.ndarray):
        return f"{value.dtype} of shape {value.shape}"
    return f"a {type(value).__name__}"
