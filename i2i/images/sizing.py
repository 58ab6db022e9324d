"""Adapting images of any size to an engine that accepts only some sizes."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from i2i.images.arrays import ImageArray, resize_image

Engine = Callable[[ImageArray], ImageArray]  # NxHxWx3, to a new array of that shape and dtype


def wrap_with_padding(engine: Engine, min_size: int = 1, multiple: int = 1) -> Engine:
    """Edge-pad height and width to `min_size` and to a multiple of `multiple`; crop the output."""

    def translate_padded(batch: ImageArray) -> ImageArray:
        height, width = batch.shape[1:3]
        bottom, right = (max(min_size - size, -size % multiple) for size in (height, width))
        if bottom == right == 0:
            return engine(batch)
        padded = np.pad(batch, [(0, 0), (0, bottom), (0, right), (0, 0)], "edge")
        return engine(padded)[:, :height, :width].copy()

    return translate_padded


def wrap_with_resizing(engine: Engine, width: int, height: int) -> Engine:
    """Resize each image to `width` x `height`, and its translation back to the original size."""

    def translate_resized(batch: ImageArray) -> ImageArray:
        outputs = np.empty_like(batch, order="C")
        for image, output in zip(batch, outputs, strict=True):
            (translated,) = engine(resize_image(image, width, height)[None])
            output[...] = resize_image(translated, image.shape[1], image.shape[0])
        return outputs

    return translate_resized


class SizeRule(NamedTuple):
    """The image sizes that a graph accepts."""

    min_size: int = 1
    multiple: int = 1
    fixed_size: tuple[int, int] | None = None  # width and height

    def wrap_engine(self, engine: Engine) -> Engine:
        if self.fixed_size:
            return wrap_with_resizing(engine, *self.fixed_size)
        return wrap_with_padding(engine, self.min_size, self.multiple)
