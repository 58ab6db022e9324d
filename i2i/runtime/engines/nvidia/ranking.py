"""Choosing among the GPU engines by timing them on the model, once for each GPU."""

import functools
import hashlib
import logging
import timeit
from collections.abc import Callable, Sequence
from importlib.metadata import distributions
from typing import Protocol

from i2i.formats.models import OnnxModel
from i2i.images.sizing import Engine
from i2i.runtime.engines.nvidia import has_driver
from i2i.runtime.engines.nvidia.measurements import read_measurement, write_measurement
from i2i.runtime.parity import make_probe_frames

log = logging.getLogger(__name__)

_TIMED_SIZE = (640, 480)
_CALL_COUNT = 10  # the first two tune and capture
_PACKAGE_PREFIXES = ("i2i", "onnxruntime", "tensorrt", "triton")


class Candidate(Protocol):
    @property
    def translate(self) -> Engine: ...


def measure_latency_seconds(engine: Engine) -> float:
    batch = make_probe_frames(_TIMED_SIZE)["a photo"][None]
    return min(timeit.repeat(lambda: engine(batch), repeat=_CALL_COUNT, number=1))


def choose_fastest[T: Candidate](
    names: Sequence[str],
    try_open: Callable[[str], T | None],
    model: OnnxModel,
    precisions: Sequence[str],
) -> T | None:
    """With a cached result, only that engine is opened."""
    try_open, key = functools.cache(try_open), None
    if has_driver():
        packages = (f"{package.name} {package.version}".lower() for package in distributions())
        versions = sorted(text for text in packages if text.startswith(_PACKAGE_PREFIXES))
        key = (hashlib.sha256(model.onnx_bytes).hexdigest(), precisions, versions)
        if (name := read_measurement(key)) in names and (opened := try_open(name)):
            return opened
    candidates = {name: opened for name in names if (opened := try_open(name))}
    if len(candidates) < 2:
        return next(iter(candidates.values()), None)
    latencies = {name: measure_latency_seconds(c.translate) for name, c in candidates.items()}
    fastest = min(latencies, key=latencies.__getitem__)
    summary = ", ".join(f"{name} {1000 * seconds:.2f} ms" for name, seconds in latencies.items())
    log.info("using the %s engine, the fastest on this GPU (%s)", fastest, summary)
    write_measurement(key, fastest)
    return candidates[fastest]
