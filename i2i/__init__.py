"""Image-to-image translation on the edge. See `Translator`."""

import logging
from importlib import import_module
from typing import TYPE_CHECKING

from i2i.errors import EngineError, I2IError, ModelError, PictureError

if TYPE_CHECKING:
    from i2i.runtime.translator import Stream, Translator

__all__ = ["EngineError", "I2IError", "ModelError", "PictureError", "Stream", "Translator"]

logging.getLogger(__name__).addHandler(logging.NullHandler())


if not TYPE_CHECKING:  # or a type checker would accept any misspelled name

    def __getattr__(name):
        # Loaded on first use, so that importing the package, and every --help, stays quick.
        if name in ("Stream", "Translator"):
            return getattr(import_module("i2i.runtime.translator"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
