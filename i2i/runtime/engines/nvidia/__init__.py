"""Whether the NVIDIA engines are available. Nothing heavy is imported until a driver is found."""

import ctypes
import os
import sys
from importlib.util import find_spec

from i2i.runtime.engines.base import EngineUnavailableError, require_onnx_runtime

TENSORRT_LIBRARIES = ("tensorrt", "tensorrt_rtx")  # the first that is installed is used


def has_driver() -> bool:
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return False
    try:
        ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return False
    return True


def list_installed_tensorrts() -> list[str]:
    return [name for name in TENSORRT_LIBRARIES if find_spec(name)]


def format_install_command(extra: str) -> str:
    return f'run pip install ".[{extra}]" in the i2i checkout'


def _require_driver(subject: str) -> None:
    if not has_driver():
        raise EngineUnavailableError(
            f"{subject} needs an NVIDIA GPU, and none is found",
            "install its driver, or run an fp32 .onnx file on the CPU",
        )


def require_packages(engine: str, is_installed: object, extra: str) -> None:
    if not (is_installed and find_spec("cuda") and find_spec("cuda.bindings")):
        raise EngineUnavailableError(
            f"the {engine} engine needs {engine} and cuda-bindings", format_install_command(extra)
        )


def require_tensorrt(subject: str) -> None:
    _require_driver(subject)
    require_packages("tensorrt", list_installed_tensorrts(), "tensorrt")


def require_triton(subject: str) -> None:
    _require_driver(subject)
    require_packages("triton", find_spec("triton"), "gpu")


def require_cuda_provider(subject: str) -> None:
    _require_driver(subject)
    require_onnx_runtime(subject)
    from i2i.runtime.engines.nvidia import cuda_engine

    cuda_engine.require_gpu_wheel()
