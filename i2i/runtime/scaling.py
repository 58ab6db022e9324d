"""The working size: running a model on a resized image, and applying its residual to the original.

A subject model knows its subject only at the size that it was trained on, and a style's strokes
have a fixed size in pixels. Resizing only the residual keeps the image's own detail.
"""

import functools
import math
from contextlib import suppress
from dataclasses import dataclass
from importlib.util import find_spec
from numbers import Integral, Real
from types import ModuleType
from typing import Literal

import numpy as np

from i2i.errors import EngineError, I2IError
from i2i.images.arrays import ImageArray
from i2i.images.sizing import Engine
from i2i.model.info import MAX_SCALE, MIN_SCALE, ModelInfo
from i2i.resources import check_memory
from i2i.runtime import resampling

Scale = Literal["auto", "full"] | int

MIN_STROKE_SIZE, MAX_STROKE_SIZE = 0.5, 16


def check_scaling(scale: Scale, stroke_size: float) -> None:
    is_pixel_count = isinstance(scale, Integral) and MIN_SCALE <= int(scale) <= MAX_SCALE
    if not is_pixel_count and scale not in ("auto", "full"):
        raise I2IError(
            f"scale={scale!r:.40} is invalid",
            f"give auto, full or a short edge of {MIN_SCALE} to {MAX_SCALE} pixels",
        )
    if not (isinstance(stroke_size, Real) and MIN_STROKE_SIZE <= stroke_size <= MAX_STROKE_SIZE):
        raise I2IError(
            f"stroke_size={stroke_size!r:.40} is out of range",
            f"give {MIN_STROKE_SIZE} to {MAX_STROKE_SIZE}",
        )


@dataclass(frozen=True)
class Scaling:
    info: ModelInfo
    scale: Scale = "auto"
    stroke_size: float = 1.0

    def __post_init__(self) -> None:
        check_scaling(self.scale, self.stroke_size)

    @property
    def max_short_edge(self) -> int | None:
        """A larger image is reduced to it, before `stroke_size` divides the size."""
        if not isinstance(self.scale, str):
            return self.scale
        is_at_training_scale = self.scale == "auto" and self.info.kind == "subject"
        return self.info.training_scale if is_at_training_scale else None

    @property
    def is_explicit(self) -> bool:
        """Whether the caller asked for resizing."""
        return not isinstance(self.scale, str) or self.stroke_size != 1

    def get_working_size(self, width: int, height: int) -> tuple[int, int]:
        short_edge = min(width, height)
        factor = self.stroke_size * max(1, short_edge / (self.max_short_edge or short_edge))
        return max(1, int(width / factor + 0.5)), max(1, int(height / factor + 0.5))

    def wrap_engine(self, engine: Engine) -> Engine:
        if self.max_short_edge is None and self.stroke_size == 1:
            return engine

        def translate_scaled(batch: ImageArray) -> ImageArray:
            height, width = batch.shape[1:3]
            if (size := self.get_working_size(width, height)) == (width, height):
                return engine(batch)
            check_memory(batch.nbytes + 2 * 3 * batch.itemsize * math.prod(size), height, width)
            functions = _load_kernels() if batch.dtype == np.uint8 else resampling
            resized = np.empty((size[1], size[0], 3), batch.dtype)
            results = np.empty(batch.shape, batch.dtype)
            for image, result in zip(batch, results, strict=True):
                functions.resize_into(image, resized)
                (translated,) = engine(resized[None])
                functions.add_residual(image, resized, translated, self.info, result)
            return results

        return translate_scaled


@functools.cache
def _load_kernels() -> ModuleType:
    """Return NumPy's functions on a system that cannot run the fused engine."""
    if find_spec("llvmlite"):
        with suppress(EngineError):
            from i2i.runtime import resampling_kernels

            resampling_kernels.load_kernel(None)
            return resampling_kernels
    return resampling
