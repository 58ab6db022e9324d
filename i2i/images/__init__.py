"""Image files to oriented sRGB arrays and back. Training and inference share this decoder."""

from i2i.images.arrays import MAX_PIXELS, ImageArray, from_planes, resize_image, to_planes
from i2i.images.decode import read_image, read_image_sequence
from i2i.images.decoded import DecodedImage, ImageSequence
from i2i.images.encode import write_image, write_image_sequence
from i2i.images.file_formats import FORMAT_NAMES, is_image_file

__all__ = [
    "FORMAT_NAMES",
    "MAX_PIXELS",
    "DecodedImage",
    "ImageArray",
    "ImageSequence",
    "from_planes",
    "is_image_file",
    "read_image",
    "read_image_sequence",
    "resize_image",
    "to_planes",
    "write_image",
    "write_image_sequence",
]
