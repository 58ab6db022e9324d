"""Timing an engine in a new process, so that the start-up time and the memory are its own."""

import multiprocessing
import re
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import psutil

from i2i.formats.image_io import Size
from i2i.formats.models import Model
from i2i.runtime.parity import read_sample_photo
from i2i.runtime.translator import Translator

_WARM_UP_CALL_COUNT = 2
_MIN_CALL_COUNT = 5


@dataclass(frozen=True)
class Measurement:
    engine: str
    latency_p50_ms: float
    latency_p95_ms: float
    fps: float
    peak_memory_mb: float
    startup_ms: float  # from launching the process to its first translated image
    call_count: int


def measure_engine(
    model: Model, engine: str, precision: str, size: Size, thread_count: int, seconds: float
) -> Measurement:
    with Translator(model, engine, precision, thread_count, scale="full") as translate:
        translate(read_sample_photo(size))  # fills the caches
    arguments = (model, translate.engine, precision, thread_count)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        return executor.submit(_measure_in_child, arguments, size, seconds, time.time()).result()


def _measure_in_child(
    arguments: tuple[Model, str, str, int], size: Size, seconds: float, launch_time: float
) -> Measurement:
    translate, pixels = Translator(*arguments, scale="full"), read_sample_photo(size)
    translate(pixels)
    startup_ms = 1000 * (time.time() - launch_time)
    for _ in range(_WARM_UP_CALL_COUNT):
        translate(pixels)
    latencies_ms: list[float] = []
    deadline = time.perf_counter() + seconds
    while (start := time.perf_counter()) < deadline or len(latencies_ms) < _MIN_CALL_COUNT:
        translate(pixels)
        latencies_ms.append(1000 * (time.perf_counter() - start))
    call_count, peak_mb = len(latencies_ms), _get_peak_memory_bytes() / 1e6
    p50_ms, p95_ms = np.percentile(latencies_ms, (50, 95)).tolist()
    fps = 1000 * call_count / sum(latencies_ms)
    return Measurement(translate.engine, p50_ms, p95_ms, fps, peak_mb, startup_ms, call_count)


def _get_peak_memory_bytes() -> int:
    if sys.platform == "linux":  # getrusage would count the parent's memory too
        return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
