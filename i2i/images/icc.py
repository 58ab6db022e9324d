"""ICC profiles to sRGB. As in a viewer, a corrupt or mismatched profile is ignored."""

import functools
import io
import itertools

import numpy as np
from PIL import Image, ImageCms

from i2i.images.arrays import ImageArray


@functools.lru_cache(maxsize=8)  # a camera writes one profile into every file
def _build_transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        srgb, flags = ImageCms.createProfile("sRGB"), ImageCms.Flags.NOCACHE  # threads share it
        transform = ImageCms.buildTransform(source, srgb, mode, "RGB", flags=flags)
    except (OSError, ImageCms.PyCMSError):
        return None
    return None if mode == "RGB" and _is_identity(transform) else transform


def _is_identity(transform: ImageCms.ImageCmsTransform) -> bool:
    """Whether the profile is sRGB within rounding. Its name says nothing reliable."""
    colors = np.array([list(itertools.product(range(0, 256, 17), repeat=3))], np.uint8)
    converted = np.asarray(transform.apply(Image.fromarray(colors)), np.int16)
    return bool(np.abs(converted - colors).max() <= 1)


def apply_profile(image: Image.Image, profile: bytes | None) -> Image.Image:
    if image.mode not in ("RGB", "L", "CMYK"):
        image = image.convert("L" if image.mode == "1" else "RGB")
    if profile and (transform := _build_transform(profile, image.mode)):
        return transform.apply(image)
    return image if image.mode == "RGB" else image.convert("RGB")


def apply_profile_16_bit(samples: ImageArray, profile: bytes | None) -> ImageArray:
    """uint16 HxWx1 or HxWx3 to HxWx3. Pillow converts only 8 bits."""
    mode, space = ("L", "gray") if samples.shape[2] == 1 else ("RGB", "rgb")
    if profile and _build_transform(profile, mode):
        import imagecodecs

        source = np.ascontiguousarray(samples[..., 0] if mode == "L" else samples)
        srgb = imagecodecs.cms_profile("srgb")
        flags = imagecodecs.CMS.FLAGS.NOOPTIMIZE  # the optimizer's coarse tables band the shadows
        spaces = {"colorspace": space, "outcolorspace": "rgb"}
        return np.asarray(imagecodecs.cms_transform(source, profile, srgb, flags=flags, **spaces))
    return samples.repeat(3, axis=2) if mode == "L" else samples
