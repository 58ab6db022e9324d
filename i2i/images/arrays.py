"""Image arrays: uint8, or uint16 for a higher bit depth, with channels last."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

ImageArray = NDArray[np.unsignedinteger[Any]]

MAX_PIXELS = 250_000_000


def get_max_value(pixels: ImageArray) -> int:
    return int(np.iinfo(pixels.dtype).max)


def is_gray(rgb: ImageArray) -> bool:
    """Whether the three channels are equal. A sample of the pixels rejects most color images."""
    return all(
        np.array_equal(part[..., 0], part[..., index])
        for part in (rgb[::16, ::16], rgb)
        for index in (1, 2)
    )


def to_8_bits(pixels: ImageArray) -> ImageArray:
    if pixels.dtype == np.uint8:
        return pixels
    return ((pixels.astype(np.uint32) + 128) // 257).astype(np.uint8)


def from_8_bits(pixels: ImageArray, dtype: Any) -> ImageArray:
    return pixels if dtype == np.uint8 else pixels.astype(dtype) * 257


def limit_size(width: int, height: int, max_size: int | None) -> tuple[int, int]:
    """Scale the size down, never up, until its longer edge is at most `max_size`."""
    scale = min(1.0, max_size / max(width, height)) if max_size else 1.0
    return max(1, round(width * scale)), max(1, round(height * scale))


def resize_image(pixels: ImageArray, width: int, height: int) -> ImageArray:
    """Bicubic resampling of an HxW or HxWx3 array."""
    if pixels.shape[:2] == (height, width):
        return pixels
    if pixels.dtype == np.uint8:
        return np.asarray(Image.fromarray(pixels).resize((width, height), Image.Resampling.BICUBIC))
    if pixels.ndim == 3:  # Pillow has no multichannel mode above 8 bits
        return np.dstack([resize_image(pixels[..., index], width, height) for index in range(3)])
    plane = Image.fromarray(pixels.astype(np.float32))
    plane = plane.resize((width, height), Image.Resampling.BICUBIC)
    return np.asarray(np.rint(np.asarray(plane)).clip(0, get_max_value(pixels)), pixels.dtype)


def fit_within(width: float, height: float, max_width: int, max_height: int) -> tuple[int, int]:
    """The largest size with this aspect ratio inside the limits. A gap of 1 pixel is closed."""
    scale = min(max_width / width, max_height / height)
    width, height = max(1, round(width * scale)), max(1, round(height * scale))
    return (
        max_width if max_width - width <= 1 else width,
        max_height if max_height - height <= 1 else height,
    )


def letterbox(pixels: ImageArray, width: int, height: int) -> ImageArray:
    """Resize HxW or HxWx3 to that size without distortion, and pad it with zeros."""
    pixels = resize_image(pixels, *fit_within(pixels.shape[1], pixels.shape[0], width, height))
    margins = (height - pixels.shape[0], width - pixels.shape[1], 0)[: pixels.ndim]
    padding = [(margin // 2, margin - margin // 2) for margin in margins]
    return np.pad(pixels, padding) if any(margins) else pixels


def to_planes(batch: ImageArray) -> NDArray[np.float32]:
    """Integer NHWC to the networks' input format: float32 NCHW in [0, 1]."""
    planes = batch.transpose(0, 3, 1, 2).astype(np.float32, order="C")
    planes /= get_max_value(batch)
    return planes


def from_planes(planes: NDArray[np.float32], dtype: Any = np.uint8) -> ImageArray:
    """The inverse of `to_planes`, with rounding and clipping."""
    max_value = np.iinfo(dtype).max
    scaled = planes * max_value + 0.5
    channels = scaled.clip(0, max_value, out=scaled).astype(dtype).swapaxes(0, 1)
    return np.stack(list(channels), axis=-1)
