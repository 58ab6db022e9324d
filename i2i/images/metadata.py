"""The metadata that affects an output: color space, orientation and capture date."""

import os
import re
import struct
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import IO, Any

import numpy as np
from PIL import Image
from PIL.ExifTags import IFD, Interop
from PIL.ExifTags import Base as Tag

from i2i.images.arrays import ImageArray
from i2i.images.color_space import ADOBE_RGB, SRGB_CHROMATICITIES, ColorSpace

# As in a viewer, corrupt EXIF is ignored.
_EXIF_ERRORS = (SyntaxError, ValueError, TypeError, KeyError, OSError, struct.error)
# Only text of these forms is copied, so nothing else can travel in the tags.
_DATE_PATTERNS = {
    Tag.DateTimeOriginal: r"\d{4}:\d\d:\d\d \d\d:\d\d:\d\d",
    Tag.OffsetTimeOriginal: r"[+-]\d\d:\d\d",
    Tag.SubsecTimeOriginal: r"\d{1,9}",
}
_EXIF_UNCALIBRATED = 0xFFFF
_TRANSPOSE_BY_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

type ImageSource = Path | IO[bytes]  # the encoded file, for the metadata that Pillow discards


def _read_orientation(image: Image.Image) -> int:
    with suppress(*_EXIF_ERRORS):
        return int(image.getexif().get(Tag.Orientation, 1))
    return 1


def apply_exif_orientation(image: Image.Image) -> Image.Image:
    """Pillow's `exif_transpose` rewrites every tag, and fails on one of the wrong type."""
    image.load()  # a TIFF applies its orientation here, and drops the tag
    method = _TRANSPOSE_BY_ORIENTATION.get(_read_orientation(image))
    return image if method is None else image.transpose(method)


def orient_samples(samples: ImageArray, image: Image.Image) -> ImageArray:
    """Apply the EXIF orientation of `image` to samples that another decoder read from its file."""
    orientation = _read_orientation(image)
    if orientation in (5, 6, 7, 8):
        samples = samples.swapaxes(0, 1)
    if orientation in (2, 3, 6, 7):
        samples = samples[:, ::-1]
    return samples[::-1] if orientation in (3, 4, 7, 8) else samples


def read_date_tags(image: Image.Image) -> dict[int, str]:
    """The EXIF tags of the capture date. TIFF/EP puts them in the first IFD."""
    tags: dict[int, Any] = {}
    with suppress(*_EXIF_ERRORS):
        tags |= image.getexif()
        tags |= image.getexif().get_ifd(IFD.Exif)
    texts = {tag: str(tags.get(tag)).strip("\0 ") for tag in _DATE_PATTERNS}
    return {
        int(tag): text
        for tag, text in texts.items()
        if re.fullmatch(_DATE_PATTERNS[tag], text, re.ASCII)
    }


def encode_exif(date_tags: dict[int, str]) -> bytes:
    exif = Image.Exif()
    exif[IFD.Exif] = date_tags
    return exif.tobytes()


def read_heif_info(source: ImageSource) -> dict[str, Any]:
    """For an AVIF file, whose color codes and bit depth Pillow does not expose."""
    import pillow_heif

    try:
        return dict(pillow_heif.open_heif(source).info)
    except (ValueError, RuntimeError, SyntaxError, EOFError):  # a sequence needs no still image
        return {}


def read_color_space(source: ImageSource, image: Image.Image) -> ColorSpace | None:
    """The color space of the current frame, if codes name it and no ICC profile overrides them."""
    if image.format == "PNG" and len(codes := _read_png_cicp(source)) == 4:
        return ColorSpace.from_codes(codes[0], codes[1], is_full_range=bool(codes[3]))
    if image.info.get("icc_profile"):
        return None
    if nclx := image.info.get("nclx_profile"):
        return ColorSpace.from_codes(nclx["color_primaries"], nclx["transfer_characteristics"])
    if image.format in ("JPEG", "MPO"):  # cameras name Adobe RGB in EXIF, without a profile
        with suppress(*_EXIF_ERRORS):
            exif = image.getexif()
            is_uncalibrated = exif.get_ifd(IFD.Exif).get(Tag.ColorSpace) == _EXIF_UNCALIBRATED
            if is_uncalibrated and exif.get_ifd(IFD.Interop)[Interop.InteropIndex] == "R03":
                return ADOBE_RGB
    return None


def read_png_calibration(source: ImageSource, image: Image.Image) -> ColorSpace | None:
    """A PNG's gAMA and cHRM chunks, unless another chunk overrides them or they describe sRGB."""
    if (
        image.format != "PNG"
        or {"icc_profile", "srgb"} & image.info.keys()
        or _read_png_cicp(source)
    ):
        return None
    gamma = 1 / (image.info.get("gamma") or 1 / 2.2)
    chromaticities = tuple(np.roll(image.info.get("chromaticity", ()), -2).tolist())  # white last
    is_valid = _is_valid_gamut(chromaticities)
    if not is_valid or np.allclose(chromaticities, SRGB_CHROMATICITIES, atol=0.001):
        chromaticities = SRGB_CHROMATICITIES
    space = ColorSpace(chromaticities, gamma=None if abs(gamma - 2.2) < 0.05 else gamma)
    return None if space == ColorSpace() else space


def _is_valid_gamut(chromaticities: tuple[float, ...]) -> bool:
    """Whether the white point lies inside the triangle of the primaries."""
    if len(chromaticities) != 8 or not 0 <= min(chromaticities) <= max(chromaticities) <= 1:
        return False
    x, y = (np.reshape(chromaticities[:6], (3, 2)) - chromaticities[6:]).T
    return bool((x * np.roll(y, -1) > y * np.roll(x, -1)).all())


def _read_png_cicp(source: ImageSource) -> bytes:
    """Pillow discards this chunk."""
    with source.open("rb") if isinstance(source, Path) else nullcontext(source) as file:
        file.seek(8)
        while len(header := file.read(8)) == 8 and header[4:] != b"IDAT":
            if header[4:] == b"cICP":
                return file.read(4)
            file.seek(int.from_bytes(header[:4]) + 4, os.SEEK_CUR)
    return b""
