"""Decoding image files. Pillow has no color mode above 8 bits, so other decoders read those."""

import io
import logging
import os
import re
import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, UnidentifiedImageError
from PIL.ExifTags import Base as Tag
from PIL.TiffImagePlugin import TiffImageFile

from i2i.errors import I2IError, PictureError, get_first_line
from i2i.filesystem import check_regular_file
from i2i.images.arrays import MAX_PIXELS
from i2i.images.decoded import DecodedImage, ImageSequence
from i2i.images.file_formats import FORMAT_NAMES, FORMATS
from i2i.images.metadata import (
    ImageSource,
    orient_samples,
    read_color_space,
    read_date_tags,
    read_heif_info,
    read_png_calibration,
)
from i2i.images.tiff import RGB_PHOTOMETRIC, TiffHeaders, decode_tiff_page, is_tiff

log = logging.getLogger(__name__)

MAX_FRAMES = 10_000
MAX_SEQUENCE_PIXELS = 1_000_000_000  # encoders need a whole animation in memory

_PILLOW_FORMATS = [entry.name for entry in FORMATS if entry.name != "HEIF"]
_COLLECTION_FORMATS = ("HEIF", "MPO")  # a primary image, and perhaps others
_HEIF_COLOR_KEYS = {"nclx_profile", "bit_depth"}
_MP_ENTRIES = 0xB002
_MOTION_PHOTO = re.compile(rb"Camera:(MotionPhoto|MicroVideo)(=.|>)1")
# The decoders report corrupt data with many exception types.
_DECODER_ERRORS = (
    OSError,
    ValueError,
    SyntaxError,
    EOFError,
    RuntimeError,
    LookupError,
    ArithmeticError,
    TypeError,
    struct.error,
)


def _add_avif_color_info(source: ImageSource, image: Image.Image) -> None:
    heif_info = read_heif_info(source)
    image.info |= {key: heif_info[key] for key in heif_info.keys() & _HEIF_COLOR_KEYS}


def _open_image(path: Path) -> Any:
    check_regular_file(path)
    try:
        image = Image.open(path, formats=_PILLOW_FORMATS)
    except UnidentifiedImageError:
        if is_tiff(path):
            return TiffHeaders(path, MAX_FRAMES + 1)
        import pillow_heif

        if not pillow_heif.is_supported(path):
            raise
        return pillow_heif.HeifImageFile(path)
    if image.format == "AVIF":
        _add_avif_color_info(path, image)
    elif isinstance(image, TiffImageFile):
        try:
            for index in reversed(range(min(image.n_frames, MAX_FRAMES))):
                image.seek(index)
        except SyntaxError:  # a later page has a sample format that Pillow does not know
            image.close()
            return TiffHeaders(path, MAX_FRAMES + 1)
    return image


@contextmanager
def _open_checked(path: Path) -> Iterator[Any]:
    try:
        with _open_image(path) as image:
            yield image
            return
    except UnidentifiedImageError:
        cause, remedy = "it is corrupt or not an image", f"save it as {FORMAT_NAMES}"
    except Image.DecompressionBombError:
        cause, remedy = "it has more megapixels than Pillow is set to open", "reduce its size"
    except I2IError as error:
        cause, remedy = error.cause, error.remedy
    except (FileNotFoundError, PermissionError) as error:
        cause, remedy = str(error.strerror), "check the path and its permissions"
    except _DECODER_ERRORS as error:
        cause, remedy = f"it is corrupt ({get_first_line(error)})", "copy or save it again"
    raise PictureError(f"cannot read {path}: {cause}", remedy)


def _check_size_limits(image: Image.Image, frame_count: int = 1) -> None:
    pixel_count = image.width * image.height
    if pixel_count > MAX_PIXELS:
        raise PictureError(
            f"{image.width}x{image.height} is over {MAX_PIXELS // 10**6} megapixels",
            "reduce its size",
        )
    if frame_count > MAX_FRAMES or frame_count * pixel_count > MAX_SEQUENCE_PIXELS:
        raise PictureError(
            f"it has over {MAX_FRAMES:,} frames, "
            f"or {MAX_SEQUENCE_PIXELS // 10**6:,} megapixels in total",
            "split it, or save it as a video",
        )


def _decode_current_frame(path: Path, image: Image.Image) -> DecodedImage:
    if space := read_color_space(path, image):
        image.info.pop("icc_profile", None)
    if _has_high_bit_depth_color(image):
        return _decode_high_bit_depth(path, image).convert_from(space)
    return DecodedImage.from_pil(image).convert_from(space)


def convert_pil_image(image: Image.Image) -> DecodedImage:
    """Convert a caller's image as `read_image` would, as far as its file is still readable."""
    path, file = Path(os.fsdecode(getattr(image, "filename", ""))), getattr(image, "fp", None)
    source = file if file and not file.closed else path if path.is_file() else io.BytesIO()
    if image.format == "AVIF":
        _add_avif_color_info(source, image)
    space = read_color_space(source, image) or read_png_calibration(source, image)
    return DecodedImage.from_pil(image, use_profile=space is None).convert_from(space)


def read_image(
    path: Path, *, min_size: int | None = None, keep_bit_depth: bool = False
) -> DecodedImage:
    """The first frame. Given `min_size`, it may be scaled down, to that shorter edge."""
    with _open_checked(path) as image:
        _check_size_limits(image)
        if min_size:
            image.draft(None, (min_size, min_size))
        frame = _decode_current_frame(path, image).convert_from(read_png_calibration(path, image))
        return frame if keep_bit_depth else frame.to_8_bits()


def read_image_sequence(
    path: Path, check_memory: Callable[[int, int, int], None] | None = None
) -> ImageSequence:
    """Every frame, at its bit depth. Calls `check_memory(bytes, height, width)` before decoding."""
    with _open_checked(path) as image:
        _check_size_limits(image)
        indices = _list_frame_indices(image)
        _check_size_limits(image, len(indices))
        if check_memory:
            pixel_bytes = 4 + 3 * len(indices)  # at least Pillow's frame, and an array for each
            check_memory(pixel_bytes * image.height * image.width, image.height, image.width)
        if _MOTION_PHOTO.search(image.info.get("xmp") or b""):
            log.warning("%s is a motion photo; its embedded video is left out", path)
        is_animation = len(indices) > 1 and image.format not in ("TIFF", *_COLLECTION_FORMATS)
        play_count = image.info.get("loop", 1 if image.format == "GIF" else 0)
        if image.format == "GIF" and image.info.get("loop"):
            play_count += 1  # GIF counts repeats
        prefers_gray = not isinstance(image, TiffHeaders) and Image.getmodebase(image.mode) == "L"
        frames = _decode_frames(path, image, indices, is_animation)
        first_frame = next(frames)
        # The metadata is read while `image` is at the first frame.
        sequence = ImageSequence(
            [first_frame],
            play_count if is_animation else 1,
            None if is_animation else _read_dpi(image),
            read_png_calibration(path, image),
            read_date_tags(image),
            has_primary_image=image.format in _COLLECTION_FORMATS,
            prefers_gray=prefers_gray,
        )
        sequence.frames.extend(frames)
        return sequence


def _list_frame_indices(image: Any) -> Sequence[int]:
    if image.format == "HEIF":  # it opens at its primary image
        return sorted(range(image.n_frames), key=lambda index: index != image.tell())
    if image.format == "MPO":  # its other entries are thumbnails, depth maps and gain maps
        kinds = [entry["Attribute"]["MPType"] for entry in image.mpinfo[_MP_ENTRIES]]
        return [index for index, kind in enumerate(kinds) if not index or "Multi-Frame" in kind]
    frame_count = getattr(image, "n_frames", 1)
    has_fallback_image = frame_count > 1 and image.info.get("default_image")  # in an APNG
    return range(1 if has_fallback_image else 0, frame_count)


def _decode_frames(
    path: Path, image: Any, indices: Sequence[int], is_animation: bool
) -> Iterator[DecodedImage]:
    for index in indices:
        if index != image.tell():
            image.seek(index)
            _check_size_limits(image, len(indices))
        if index and image.format == "TIFF" and image.tag_v2.get(Tag.NewSubfileType, 0) & 1:
            continue  # a thumbnail
        frame = _decode_current_frame(path, image)
        if is_animation:
            frame = replace(frame.to_8_bits(), duration_ms=image.info.get("duration", 0))
        yield frame


def _read_dpi(image: Image.Image) -> tuple[float, float] | None:
    x_dpi, y_dpi = map(float, image.info.get("dpi", (0, 0)))
    return (x_dpi, y_dpi) if 1 < x_dpi < 2**16 and 1 < y_dpi < 2**16 else None


def _has_high_bit_depth_color(image: Any) -> bool:
    """Call this before the current frame of `image` is loaded."""
    if isinstance(image, TiffHeaders):
        return True
    if image.format == "PNG":
        is_16_bit = any(";16" in str(tile.args) for tile in image.tile)  # a raw mode: "RGB;16B"
        return is_16_bit and image.mode[0] != "I" and not image.is_animated
    if image.format == "TIFF":
        is_rgb = image.tag_v2.get(Tag.PhotometricInterpretation) == RGB_PHOTOMETRIC
        return is_rgb and set(image.tag_v2.get(Tag.BitsPerSample, ())) == {16}
    is_still = image.format == "HEIF" or (image.format == "AVIF" and not image.is_animated)
    return is_still and image.info.get("bit_depth", 8) > 8


def _decode_high_bit_depth(path: Path, image: Image.Image) -> DecodedImage:
    """Decode the current frame of `image`."""
    import imagecodecs

    if image.format == "TIFF":
        samples = decode_tiff_page(path, image.tell())
    elif image.format == "PNG":
        samples = imagecodecs.png_decode(path.read_bytes())
    else:
        bit_depth = image.info["bit_depth"]
        if image.format == "HEIF":
            import pillow_heif

            heif = pillow_heif.open_heif(path, convert_hdr_to_8bit=False)
            samples = np.atleast_3d(np.array(heif[image.tell()]))
        else:
            samples = np.atleast_3d(imagecodecs.avif_decode(path.read_bytes(), index=0))
            samples <<= 16 - bit_depth
        samples |= samples >> bit_depth  # a shift alone leaves white short of 65535
    return DecodedImage.from_16_bits(orient_samples(samples, image), image.info.get("icc_profile"))
