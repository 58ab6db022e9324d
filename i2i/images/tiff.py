"""TIFF sample formats that Pillow cannot decode at their bit depth, or cannot open at all."""

from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from PIL.ExifTags import IFD
from PIL.ExifTags import Base as Tag

from i2i.errors import PictureError
from i2i.images.arrays import ImageArray
from i2i.images.decoded import scale_to_16_bits, unpremultiply_alpha

_WHITE_IS_ZERO, _BLACK_IS_ZERO, RGB_PHOTOMETRIC = 0, 1, 2
_PREMULTIPLIED_ALPHA, _STRAIGHT_ALPHA = 1, 2
_MAX_SAMPLES_PER_PIXEL = 16


def is_tiff(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(4) in (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")


class TiffHeaders(Image.Image):
    """The sizes and tags of a file that Pillow cannot open, behind Pillow's interface."""

    format = "TIFF"

    def __init__(self, path: Path, max_page_count: int) -> None:
        import tifffile

        super().__init__()
        with tifffile.TiffFile(path) as tiff:
            pages: Any = tiff.pages[:max_page_count]
            self._page_tags = [{tag.code: tag.value for tag in page.tags} for page in pages]
        self.n_frames = len(self._page_tags)
        self.seek(0)

    def seek(self, frame: int) -> None:
        self._page_index, self.tag_v2 = frame, self._page_tags[frame]
        self._size = (int(self.tag_v2[Tag.ImageWidth]), int(self.tag_v2[Tag.ImageLength]))
        self.info = {"icc_profile": self.tag_v2.get(Tag.InterColorProfile)}
        if scale := {2: 1, 3: 2.54}.get(self.tag_v2.get(Tag.ResolutionUnit, 2)):
            ratios = (self.tag_v2.get(tag, (0, 1)) for tag in (Tag.XResolution, Tag.YResolution))
            self.info["dpi"] = tuple(scale * dots / (length or 1) for dots, length in ratios)

    def tell(self) -> int:
        return self._page_index

    def getexif(self) -> Image.Exif:
        exif = Image.Exif()
        exif.update({tag: value for tag, value in self.tag_v2.items() if tag != IFD.Exif})
        named_tags = self.tag_v2.get(IFD.Exif, {})
        exif.update({tag: named_tags[tag.name] for tag in Tag if tag.name in named_tags})
        return exif


def decode_tiff_page(path: Path, page_index: int) -> ImageArray:
    """uint16 HxWxC: gray or RGB, then straight alpha if the page has any."""
    import tifffile

    with tifffile.TiffFile(path) as tiff:
        page: Any = tiff.pages[page_index]
        if (
            page.photometric not in (_WHITE_IS_ZERO, _BLACK_IS_ZERO, RGB_PHOTOMETRIC)
            or page.axes not in ("YX", "YXS", "SYX")
            or page.samplesperpixel > _MAX_SAMPLES_PER_PIXEL
            or page.dtype is None
            or page.dtype.kind not in "uf"
        ):
            raise PictureError(
                "its TIFF sample format is not supported",
                "save it as gray or RGB, with unsigned integer or floating-point samples",
            )
        values = page.asarray()
    values = np.moveaxis(values, 0, -1) if page.axes == "SYX" else np.atleast_3d(values)
    color_count = 3 if page.photometric == RGB_PHOTOMETRIC else 1
    extra_kind = next(iter(page.extrasamples), _STRAIGHT_ALPHA if values.shape[2] == 4 else None)
    has_alpha = extra_kind in (_PREMULTIPLIED_ALPHA, _STRAIGHT_ALPHA)
    if color_count == 1 and values.shape[2] > 1 + has_alpha:
        raise PictureError(f"it has {values.shape[2]} gray channels", "save it as gray or RGB")
    maximum = 1 if values.dtype.kind == "f" else 2**page.bitspersample - 1
    samples = scale_to_16_bits(values[..., : color_count + has_alpha], maximum)
    if page.photometric == _WHITE_IS_ZERO:
        samples[..., 0] = 65535 - samples[..., 0]
    if extra_kind == _PREMULTIPLIED_ALPHA:
        samples[..., :-1] = unpremultiply_alpha(samples[..., :-1], samples[..., -1])
    return samples
