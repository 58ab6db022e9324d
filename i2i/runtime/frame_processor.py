"""Applying a translator to frames: blending by strength and, for video, temporal filtering."""

import functools
import importlib
import logging
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from i2i.errors import I2IError
from i2i.images import ImageArray

TranslateFunction = Callable[[ImageArray], ImageArray]

log = logging.getLogger(__name__)


@functools.cache
def has_temporal_filter() -> bool:
    """OpenCV's wheel needs window libraries, which servers lack, and the kernels need the JIT.

    This warns once.
    """
    try:
        importlib.import_module("i2i.runtime.temporal_filter")
    except I2IError as error:
        log.warning("frames are translated without the temporal filter: %s", error)
        return False
    return True


def check_strength(strength: float) -> None:
    if not 0 <= strength <= 1:
        raise I2IError(f"strength={strength} is out of range", "give 0 to 1")


@dataclass(frozen=True)
class FrameProcessor:
    translate: TranslateFunction
    strength: float = 1.0
    use_temporal_filter: bool = True
    # `TemporalFilter` describes these two.
    can_skip_frames: bool = False
    patch_margin: int | None = None

    def __post_init__(self) -> None:
        check_strength(self.strength)

    def __call__(self, rgb: ImageArray) -> ImageArray:
        translated = self.translate(rgb)
        if self.strength == 1:
            return translated
        blend = np.subtract(translated, rgb, dtype=np.float32)
        blend *= self.strength
        blend += rgb
        result: ImageArray = np.rint(blend, out=blend).astype(rgb.dtype)
        return result

    def start_clip(self) -> TranslateFunction:
        """Return a stateful function, to be called with the frames of one clip in order."""
        if not (self.use_temporal_filter and has_temporal_filter()):
            return self
        from i2i.runtime.temporal_filter import TemporalFilter

        temporal_filter = TemporalFilter(self.can_skip_frames, self.patch_margin)
        return functools.partial(temporal_filter.filter_frame, translate=self)
