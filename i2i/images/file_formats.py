"""The supported image formats and their capabilities."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from i2i.errors import PictureError

FORMAT_NAMES = "JPEG, PNG, HEIC, WebP, AVIF, TIFF, BMP, GIF or PPM"
BEST_QUALITY = 100


@dataclass(frozen=True)
class ImageFormat:
    name: str  # Pillow's
    suffixes: tuple[str, ...]
    has_alpha: bool = True
    has_16_bits: bool = False  # takes uint16 samples
    sequence_kind: Literal["animation", "pages"] | None = None
    default_quality: int | None = None  # None for a lossless format
    options: Mapping[str, Any] = field(default_factory=dict)
    best_options: Mapping[str, Any] = field(default_factory=dict)  # added at BEST_QUALITY


# An allowlist: Pillow would otherwise hand PostScript, which is a program, to Ghostscript.
FORMATS = (
    ImageFormat(
        "JPEG",
        (".jpg", ".jpeg", ".jpe", ".jfif"),
        has_alpha=False,
        default_quality=95,
        best_options={"subsampling": "4:4:4"},
    ),
    ImageFormat(
        "PNG",
        (".png", ".apng"),
        has_16_bits=True,
        sequence_kind="animation",
        options={"compress_level": 1},
    ),
    ImageFormat(
        "WEBP",
        (".webp",),
        sequence_kind="animation",
        default_quality=95,
        best_options={"lossless": True, "exact": True, "quality": 50},
    ),
    ImageFormat(
        "AVIF",
        (".avif",),
        sequence_kind="animation",
        default_quality=90,
        options={"speed": 8},
        best_options={"subsampling": "4:4:4"},
    ),
    ImageFormat(
        "HEIF",
        (".heic", ".heif", ".hif"),
        has_16_bits=True,
        sequence_kind="pages",
        default_quality=70,
        options={"enc_params": {"preset": "ultrafast"}},
        best_options={"quality": -1, "chroma": 444, "matrix_coefficients": 0},
    ),
    ImageFormat("TIFF", (".tif", ".tiff"), has_16_bits=True, sequence_kind="pages"),
    ImageFormat("GIF", (".gif",), sequence_kind="animation", options={"disposal": 2}),
    ImageFormat("BMP", (".bmp",), has_alpha=False),
    ImageFormat("PPM", (".ppm", ".pgm"), has_alpha=False),
)
_FORMAT_BY_SUFFIX = {suffix: entry for entry in FORMATS for suffix in entry.suffixes}


def is_image_file(path: Path) -> bool:
    return path.suffix.lower() in _FORMAT_BY_SUFFIX


def get_image_format(path: Path) -> ImageFormat:
    if not is_image_file(path):
        raise PictureError(f"cannot write {path}: it has no image suffix", f"use {FORMAT_NAMES}")
    return _FORMAT_BY_SUFFIX[path.suffix.lower()]
