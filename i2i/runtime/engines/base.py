"""The description of an engine, and the errors that `auto` tells apart."""

from collections.abc import Callable
from dataclasses import dataclass
from importlib.util import find_spec

from i2i.errors import EngineError
from i2i.formats.models import Model

ONNX_RUNTIME_REMEDY = "run pip install onnxruntime, on Python 3.14 if yours has no wheel for it"


class EngineUnavailableError(EngineError):
    """The machine lacks the engine's hardware or packages."""


class UnsupportedPrecisionError(EngineError):
    """The engine does not support that precision for this model."""


class ModelTypeError(EngineError):
    """The engine runs no model of that type."""


@dataclass(frozen=True, kw_only=True)
class EngineSpec:
    name: str
    # In this package, imported on use. It has `create_engine(model, thread_count, precision)`.
    module: str
    model_types: tuple[type[Model], ...]
    precisions: tuple[str, ...]
    # Those of `precisions` that it converts a generator to. The others need a file that has them.
    converted_precisions: tuple[str, ...] = ()
    bit_depths: tuple[int, ...] = (8, 16)  # of the images that it translates without rounding
    # Raises EngineError if the machine lacks something. Its argument is the message's subject.
    check_available: Callable[[str], None] = lambda subject: None
    is_gpu: bool = False  # a GPU engine is checked against the CPU, and `auto` times it
    is_automatic: bool = True  # whether `auto` and i2i-bench try it


def has_onnx_runtime() -> bool:
    return find_spec("onnxruntime") is not None


def require_onnx_runtime(subject: str) -> None:
    if not has_onnx_runtime():
        raise EngineUnavailableError(f"{subject} needs ONNX Runtime", ONNX_RUNTIME_REMEDY)


def require_llvmlite(subject: str, remedy: str = "use the onnxruntime engine") -> None:
    if not find_spec("llvmlite"):
        raise EngineError(f"{subject} needs llvmlite, which this platform lacks", remedy)
