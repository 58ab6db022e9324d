"""OpenCV, which only cameras and the temporal filter need."""

from i2i.errors import I2IError, get_first_line

try:
    import cv2
except ImportError as error:
    raise I2IError(
        "cameras and the temporal filter need OpenCV, which does not load "
        f"({get_first_line(error)})",
        "on Debian or Ubuntu, run: apt install libgl1 libglib2.0-0",
    ) from None

__all__ = ["cv2"]
