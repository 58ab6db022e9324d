"""Disabling ONNX Runtime's telemetry.

Its wheels start an uploader as they load, which also hangs or crashes a forked child at exit.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager

_VARIABLE = "ORT_DISABLE_TELEMETRY"  # read once, on loading


@contextmanager
def disable_telemetry() -> Iterator[None]:
    """For a block that may import onnxruntime. A value that the user has set is kept."""
    if _VARIABLE in os.environ:
        yield
        return
    os.environ[_VARIABLE] = "1"
    try:
        yield
    finally:
        os.environ.pop(_VARIABLE, None)
