"""Choices that were timed on this GPU, cached on disk for later processes."""

import json
from contextlib import suppress
from typing import Any

from i2i.cache import GPU_MEASUREMENT_CACHE
from i2i.errors import EngineError


def _add_gpu_name(key: object) -> object:
    from i2i.runtime.engines.nvidia.driver import get_gpu  # needs cuda-bindings, which is optional

    return get_gpu().name, key


def read_measurement(key: object) -> Any:
    """Return None if there is no readable entry."""
    with suppress(ValueError, ImportError, EngineError):
        return json.loads(GPU_MEASUREMENT_CACHE.read(_add_gpu_name(key)) or b"null")
    return None


def write_measurement(key: object, value: object) -> None:
    with suppress(ImportError):
        GPU_MEASUREMENT_CACHE.write(_add_gpu_name(key), json.dumps(value).encode())
