"""The pixel formats of applications' frames, and the YUV matrices of ITU-T H.273."""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from i2i.errors import PictureError

type ColorMatrix = NDArray[np.float32]  # [3 outputs, 3 inputs and an offset], in 8-bit values


class PixelLayout(NamedTuple):
    # Each plane's interleaved channels. Planes after the first have one sample per 2x2 pixels.
    planes: tuple[str, ...]
    dtype: str = "uint8"

    @property
    def is_yuv(self) -> bool:
        return len(self.planes) > 1

    @property
    def has_alpha(self) -> bool:
        return "a" in self.planes[0]

    def get_pixel_bytes(self, plane_index: int) -> int:
        return len(self.planes[plane_index]) * np.dtype(self.dtype).itemsize

    def list_plane_shapes(self, height: int, width: int) -> list[tuple[int, int, int]]:
        sizes = [(height, width), *[((height + 1) // 2, (width + 1) // 2)] * (len(self.planes) - 1)]
        return [(*size, len(channels)) for size, channels in zip(sizes, self.planes, strict=True)]


PIXEL_LAYOUTS = {
    "rgb": PixelLayout(("rgb",)),
    "bgr": PixelLayout(("bgr",)),
    "rgba": PixelLayout(("rgba",)),
    "bgra": PixelLayout(("bgra",)),
    "gray": PixelLayout(("y",)),
    "nv12": PixelLayout(("y", "uv")),
    "nv21": PixelLayout(("y", "vu")),
    "i420": PixelLayout(("y", "u", "v")),
}
LUMA_WEIGHTS = {"bt601": (0.299, 0.587, 0.114), "bt709": (0.2126, 0.7152, 0.0722)}
GRAY_WEIGHTS = LUMA_WEIGHTS["bt601"]  # as in Pillow and OpenCV


@dataclass(frozen=True)
class FrameFormat:
    pixel_format: str
    yuv_matrix: str = "bt601"
    full_range: bool = False

    def __post_init__(self) -> None:
        for name, choices in (("pixel_format", PIXEL_LAYOUTS), ("yuv_matrix", LUMA_WEIGHTS)):
            if not isinstance(value := getattr(self, name), str) or value not in choices:
                raise PictureError(f"{name} is {value!r}", f"use one of {', '.join(choices)}")
        if self.full_range not in (False, True):
            raise PictureError(f"full_range is {self.full_range!r}", "use True or False")

    @property
    def layout(self) -> PixelLayout:
        return PIXEL_LAYOUTS[self.pixel_format]


@functools.cache
def get_color_matrices(yuv_matrix: str, full_range: bool) -> tuple[ColorMatrix, ColorMatrix]:
    """Return the affine transform from YUV to RGB, and its inverse."""
    luma = np.array(LUMA_WEIGHTS[yuv_matrix])
    red, _, blue = np.eye(3)
    luma_span, chroma_span, black = (255, 255, 0) if full_range else (219, 224, 16)
    to_yuv = np.eye(4)
    to_yuv[0] = *(luma * luma_span / 255), black
    to_yuv[1] = *((blue - luma) / (2 - 2 * luma[2]) * chroma_span / 255), 128
    to_yuv[2] = *((red - luma) / (2 - 2 * luma[0]) * chroma_span / 255), 128
    return np.linalg.inv(to_yuv)[:3].astype(np.float32), to_yuv[:3].astype(np.float32)
