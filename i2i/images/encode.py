"""Encoding image files. Of the EXIF data, only the capture date is written."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from PIL import Image, PngImagePlugin

from i2i.errors import PictureError, get_first_line
from i2i.filesystem import atomic_write
from i2i.images.arrays import ImageArray, is_gray, to_8_bits
from i2i.images.decoded import DecodedImage, ImageSequence
from i2i.images.file_formats import BEST_QUALITY, ImageFormat, get_image_format
from i2i.images.metadata import encode_exif

log = logging.getLogger(__name__)

_EXIF_FORMATS = ("JPEG", "WEBP", "AVIF", "HEIF")  # whose encoders take an `exif` option
_GRAY_FORMATS = ("JPEG", "PNG", "TIFF", "BMP")  # and PGM, but not PPM
_PNG_HEADER_BYTES = 33  # the signature and the IHDR chunk


def write_image(path: Path, image: DecodedImage) -> None:
    write_image_sequence(path, ImageSequence([image]))


def write_image_grid(path: Path, rows: Sequence[ImageArray]) -> None:
    """Each row is an NxHxWx3 batch, and all rows have the same shape."""
    write_image(path, DecodedImage(np.vstack([np.hstack(list(row)) for row in rows])))


def write_image_sequence(path: Path, sequence: ImageSequence, quality: int | None = None) -> None:
    """Write in the format that the suffix names, unless that would lose frames or transparency."""
    image_format = get_image_format(path)
    frames = _select_frames(path, sequence, image_format)
    if image_format.name != "PNG":
        frames = [frame.convert_from(sequence.calibration) for frame in frames]
    options = dict(image_format.options)
    if image_format.default_quality:
        options["quality"] = quality or image_format.default_quality
    if quality == BEST_QUALITY:
        options |= image_format.best_options
    elif image_format.default_quality:
        frames = [frame.fill_transparent_pixels() for frame in frames]
    if sequence.date_tags and image_format.name == "TIFF":
        options["tiffinfo"] = sequence.date_tags
    elif sequence.date_tags and image_format.name in _EXIF_FORMATS:
        options["exif"] = encode_exif(sequence.date_tags)
    has_gray_mode = image_format.name in _GRAY_FORMATS or path.suffix.lower() == ".pgm"
    use_gray = sequence.prefers_gray and has_gray_mode and all(is_gray(item.rgb) for item in frames)
    try:
        with atomic_write(path) as file:
            selected = replace(sequence, frames=frames, prefers_gray=use_gray)
            _encode_sequence(file, image_format, selected, options)
            if image_format.name == "PNG":
                _insert_png_metadata(file, sequence)
    except (OSError, ValueError, RuntimeError) as error:
        if isinstance(error, OSError) and error.strerror:
            cause, remedy = error.strerror, "check the path and the free disk space"
        else:
            cause, remedy = get_first_line(error), "try another format"
        raise PictureError(f"cannot write {path}: {cause}", remedy) from None
    if omitted_count := len(sequence.frames) - len(frames):
        log.warning(
            "%s has only the primary image, and leaves out %d more; use .heic or .tif to keep all",
            *(path, omitted_count),
        )


def _select_frames(
    path: Path, sequence: ImageSequence, image_format: ImageFormat
) -> list[DecodedImage]:
    """The frames as `image_format` stores them. Only secondary images may be dropped."""
    frames, cause = sequence.frames, f"cannot write {path}: {image_format.name} would lose its"
    required_kind = "animation" if sequence.is_animation else "pages"
    if len(frames) > 1 and image_format.sequence_kind != required_kind:
        if not sequence.has_primary_image:
            suffixes = ".webp, .png or .gif" if sequence.is_animation else ".tif"
            raise PictureError(f"{cause} frames", f"use {suffixes}")
        frames = frames[:1]
    if image_format.has_alpha:
        return frames
    if not all(frame.is_opaque for frame in frames):
        raise PictureError(f"{cause} transparency", "use .png")
    return [replace(frame, alpha=None) for frame in frames]


def _encode_sequence(
    file: BinaryIO, image_format: ImageFormat, sequence: ImageSequence, options: dict[str, Any]
) -> None:
    name, frames = image_format.name, sequence.frames
    if name == "HEIF":
        return _encode_heif(file, sequence, options)
    if image_format.has_16_bits and any(frame.rgb.dtype == np.uint16 for frame in frames):
        return _encode_16_bits(file, name, sequence, options)
    if sequence.is_animation and any(frame.alpha is not None for frame in frames):
        opaque = np.full(frames[0].rgb.shape[:2], 255, np.uint8)  # all frames must have one mode
        frames = [replace(item, alpha=opaque) if item.alpha is None else item for item in frames]
    first, *others = (
        _quantize_to_palette(frame)
        if name == "GIF"
        else Image.fromarray(to_8_bits(_select_samples(frame, sequence.prefers_gray)))
        for frame in frames
    )
    if sequence.dpi:
        options["dpi"] = sequence.dpi
    if others:
        options |= {"save_all": True, "append_images": others}
    if sequence.is_animation:
        options["duration"] = [round(frame.duration_ms or 0) for frame in frames]
        if name != "GIF":
            options["loop"] = sequence.play_count
        elif sequence.play_count != 1:  # GIF counts repeats
            options["loop"] = max(sequence.play_count - 1, 0)
    first.save(file, name, **options)


def _select_samples(frame: DecodedImage, use_gray: bool) -> ImageArray:
    """HxW for gray, or else HxWxC with alpha last."""
    if not use_gray:
        return frame.samples
    return frame.rgb[..., 0] if frame.alpha is None else frame.samples[..., 2:]


def _encode_16_bits(
    file: BinaryIO, format_name: str, sequence: ImageSequence, options: dict[str, Any]
) -> None:
    pages = [
        np.ascontiguousarray(_select_samples(frame, sequence.prefers_gray))
        for frame in sequence.frames
    ]
    if format_name == "PNG":
        import imagecodecs

        file.write(imagecodecs.png_encode(pages[0], level=options["compress_level"]))
        return
    import tifffile

    with tifffile.TiffWriter(file) as tiff:
        for samples in pages:
            tiff.write(
                samples,
                photometric="minisblack" if sequence.prefers_gray else "rgb",
                extrasamples=["unassalpha"] if samples.shape[2:] in ((2,), (4,)) else [],
                resolution=sequence.dpi,
                metadata=None,
                extratags=[(tag, "s", 0, text) for tag, text in sequence.date_tags.items()],
            )


def _encode_heif(file: BinaryIO, sequence: ImageSequence, options: dict[str, Any]) -> None:
    import pillow_heif

    heif = pillow_heif.HeifFile()
    for frame in sequence.frames:
        samples = frame.samples
        mode = "RGBA"[: samples.shape[2]] + (";16" if samples.dtype == np.uint16 else "")
        # `save` applies options such as the chroma format only to the primary image.
        heif.add_frombytes(mode, frame.size, samples.tobytes()).info.update(options)
    heif.save(file, primary_index=0, **options)


def _insert_png_metadata(file: BinaryIO, sequence: ImageSequence) -> None:
    """Done after encoding, because the 16-bit encoder takes no chunks."""
    chunks = {}
    if sequence.date_tags:
        chunks[b"eXIf"] = encode_exif(sequence.date_tags).removeprefix(b"Exif\0\0")
    if space := sequence.calibration:
        white_first = (*space.chromaticities[6:], *space.chromaticities[:6])
        values = {b"gAMA": (1 / (space.gamma or 2.2),), b"cHRM": white_first}
        for name, numbers in values.items():
            chunks[name] = b"".join(round(100_000 * number).to_bytes(4) for number in numbers)
    if chunks:
        file.seek(_PNG_HEADER_BYTES)
        remainder = file.read()
        file.seek(_PNG_HEADER_BYTES)
        for name, data in chunks.items():
            PngImagePlugin.putchunk(file, name, data)
        file.write(remainder)


def _quantize_to_palette(frame: DecodedImage) -> Image.Image:
    """By default, Pillow quantizes images with alpha by a much coarser method."""
    frame = frame.to_8_bits()
    if frame.alpha is None or frame.is_opaque:
        return Image.fromarray(frame.rgb).quantize(256)
    is_hidden = frame.alpha < 128
    # Hidden pixels take a visible pixel's color, so that they use no palette entry.
    visible_color = frame.rgb.reshape(-1, 3)[is_hidden.argmin()]
    image = Image.fromarray(np.where(is_hidden[..., None], visible_color, frame.rgb)).quantize(255)
    image.putpalette(bytes(image.getpalette() or []).ljust(3 * 256, b"\0"))
    image.paste(255, mask=Image.fromarray(is_hidden))
    image.info["transparency"] = 255
    return image
