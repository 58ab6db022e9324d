"""The live application: translating a camera's frames as they arrive."""

import os

# OpenCV reads these when it loads. Its messages would repeat ours, with any password in a URL.
os.environ.setdefault("OPENCV_LOG_LEVEL", "SILENT")
os.environ.setdefault("OPENCV_FFMPEG_LOGLEVEL", "-8")

# OpenCV must load before PyAV. Their Linux wheels bundle XCB libraries of the same names, and with
# PyAV's copies OpenCV's window hangs.
import i2i.runtime.opencv  # noqa: F401
