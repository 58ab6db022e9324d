"""Images in memory, as a viewer displays them: oriented, in sRGB, with straight alpha."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from PIL.ExifTags import Base as Tag

from i2i.errors import PictureError
from i2i.images.arrays import ImageArray, get_max_value, resize_image, to_8_bits
from i2i.images.color_space import ColorSpace, convert_to_srgb
from i2i.images.icc import apply_profile, apply_profile_16_bit
from i2i.images.metadata import apply_exif_orientation


@dataclass(frozen=True)
class DecodedImage:
    rgb: ImageArray
    alpha: ImageArray | None = None  # of the same dtype, and not premultiplied
    duration_ms: float | None = None  # in an animation

    @classmethod
    def from_pil(cls, image: Image.Image, use_profile: bool = True) -> "DecodedImage":
        """Apply the EXIF orientation and, if `use_profile`, the ICC profile."""
        profile = image.info.get("icc_profile") if use_profile else None
        tiff_tags = getattr(image, "tag_v2", {})
        image = apply_exif_orientation(image)
        if image.mode[0] in "IF":
            return cls.from_16_bits(_read_16_bit_gray(image, tiff_tags), profile)
        alpha = None
        if image.has_transparency_data:
            is_gray = image.mode in ("1", "L", "LA")
            image = image.convert("RGBA")
            alpha = np.asarray(image.getchannel("A"))
            image = image.convert("L" if is_gray else "RGB")
        return cls(np.asarray(apply_profile(image, profile)), alpha)

    @classmethod
    def from_16_bits(cls, samples: ImageArray, profile: bytes | None) -> "DecodedImage":
        """From uint16 HxWxC: gray or RGB, then alpha if there is any."""
        color_count = 1 if samples.shape[2] < 3 else 3
        alpha = samples[..., color_count] if samples.shape[2] > color_count else None
        return cls(apply_profile_16_bit(samples[..., :color_count], profile), alpha)

    @property
    def size(self) -> tuple[int, int]:
        return self.rgb.shape[1], self.rgb.shape[0]

    @property
    def is_opaque(self) -> bool:
        return self.alpha is None or bool(self.alpha.min() == get_max_value(self.alpha))

    @property
    def samples(self) -> ImageArray:
        return self.rgb if self.alpha is None else np.dstack([self.rgb, self.alpha])

    def to_8_bits(self) -> "DecodedImage":
        alpha = None if self.alpha is None else to_8_bits(self.alpha)
        return replace(self, rgb=to_8_bits(self.rgb), alpha=alpha)

    def resize(self, width: int, height: int) -> "DecodedImage":
        if self.alpha is None or self.size == (width, height):
            return replace(self, rgb=resize_image(self.rgb, width, height))
        # Weighted by alpha, or the arbitrary colors under transparent pixels would bleed out.
        weighted = self.rgb * (self.alpha[..., None] / np.float32(get_max_value(self.alpha)))
        rgb = resize_image(np.rint(weighted).astype(self.rgb.dtype), width, height)
        alpha = resize_image(self.alpha, width, height)
        return replace(self, rgb=unpremultiply_alpha(rgb, alpha), alpha=alpha)

    def convert_from(self, space: ColorSpace | None) -> "DecodedImage":
        """Read `rgb` as coded in `space`, and convert it to sRGB."""
        return replace(self, rgb=convert_to_srgb(self.rgb, space)) if space else self

    def fill_transparent_pixels(self) -> "DecodedImage":
        """Replace the colors under alpha 0, which a model or a lossy encoder would spread."""
        if self.alpha is None:
            return self
        return replace(self, rgb=_extend_visible_colors(self.rgb, self.alpha > 0))

    def map_visible(self, function: Callable[[ImageArray], ImageArray]) -> "DecodedImage":
        """Apply `function` to the image. Colors under alpha 0 neither affect it nor change."""
        rgb = function(self.fill_transparent_pixels().rgb)
        if self.alpha is not None:
            rgb = np.where(self.alpha[..., None] > 0, rgb, self.rgb)
        return replace(self, rgb=rgb)

    def composite_on_white(self) -> ImageArray:
        if self.alpha is None:
            return self.rgb
        maximum = get_max_value(self.rgb)
        opacity = self.alpha[..., None] / np.float32(maximum)
        rgb: ImageArray = np.rint(maximum - (maximum - self.rgb) * opacity).astype(self.rgb.dtype)
        return rgb

    def to_pil(self) -> Image.Image:
        return Image.fromarray(self.to_8_bits().samples)


@dataclass(frozen=True)
class ImageSequence:
    """The content of a file: one image, an animation's frames, or a document's pages."""

    frames: list[DecodedImage]
    play_count: int = 1  # of an animation; 0 repeats forever
    dpi: tuple[float, float] | None = None
    # A PNG's gAMA and cHRM chunks. Viewers disagree about them, so they are passed on to a PNG,
    # and applied only for another format.
    calibration: ColorSpace | None = None
    date_tags: dict[int, str] = field(default_factory=dict)  # EXIF's, of the capture date
    has_primary_image: bool = False  # if so, `frames[0]` is the one that viewers show
    prefers_gray: bool = False  # if so, frames that have no color are written with one channel

    @property
    def is_animation(self) -> bool:
        return len(self.frames) > 1 and self.frames[0].duration_ms is not None


def unpremultiply_alpha(rgb: ImageArray, alpha: ImageArray) -> ImageArray:
    straight = rgb * (np.float32(get_max_value(alpha)) / np.maximum(alpha, 1))[..., None]
    result: ImageArray = np.rint(straight).clip(0, get_max_value(rgb)).astype(rgb.dtype)
    return result


def scale_to_16_bits(values: NDArray[Any], maximum: int) -> ImageArray:
    """Map 0..`maximum` to uint16. Floats may overshoot by 10%, as resampling filters leave them."""
    if values.dtype == np.uint16 and maximum == 65535:
        return values
    margin = 0.1 if values.dtype.kind == "f" else 0
    if not -margin <= values.min() <= values.max() <= maximum + margin:
        raise PictureError(
            f"its brightness range is unknown (samples span {values.min():g} to {values.max():g})",
            "save it with 8 or 16 unsigned bits, or as floats from 0 to 1",
        )
    scaled = np.multiply(values, 65535 / maximum, dtype=np.float32)
    samples: ImageArray = np.rint(scaled, out=scaled).clip(0, 65535, out=scaled).astype(np.uint16)
    return samples


def _read_16_bit_gray(image: Image.Image, tiff_tags: Mapping[int, object]) -> ImageArray:
    """Pillow's own conversion clips at 255, which turns a 16-bit image white."""
    values = np.asarray(image)
    max_integer = 4095 if tiff_tags.get(Tag.BitsPerSample) == (12,) else 65535
    gray = scale_to_16_bits(values, 1 if image.mode == "F" else max_integer)
    white_is_zero = tiff_tags.get(Tag.PhotometricInterpretation) == 0  # Pillow: up to 8 bits only
    channels = [65535 - gray if white_is_zero else gray]
    if "transparency" in image.info:
        channels.append(65535 * (values != image.info["transparency"]))
    return np.dstack(channels).astype(np.uint16)


def _extend_visible_colors(rgb: ImageArray, is_visible: NDArray[np.bool_]) -> ImageArray:
    """Fill the invisible pixels smoothly from the visible ones, through an image pyramid.

    A constant fill would show the model an edge, which it would draw as a halo.
    """
    if is_visible.all():
        return rgb
    if not is_visible.any():
        return np.zeros_like(rgb)
    height, width = is_visible.shape
    counts = _sum_2x2_blocks(is_visible[..., None])
    means = _sum_2x2_blocks(rgb * is_visible[..., None]) // np.maximum(counts, 1)
    coarse = _extend_visible_colors(means.astype(rgb.dtype), counts[..., 0] > 0)
    return np.where(is_visible[..., None], rgb, resize_image(coarse, width, height))


def _sum_2x2_blocks(values: ImageArray | NDArray[np.bool_]) -> NDArray[np.uint32]:
    sums = values[::2, ::2].astype(np.uint32)
    for row, column in ((0, 1), (1, 0), (1, 1)):
        corner = values[row::2, column::2]
        sums[: corner.shape[0], : corner.shape[1]] += corner
    return sums
