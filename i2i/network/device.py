"""Where torch runs, and in which precision."""

import functools
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils._pytree import tree_map_only

from i2i.errors import EngineError

_is_fp32_forced = ContextVar("is_fp32_forced", default=False)


def choose_device(name: str) -> torch.device:
    """Under torchrun, `cuda` is the GPU at this process's LOCAL_RANK."""
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    available = ["cpu", *gpus, *(["mps"] if torch.backends.mps.is_available() else [])]
    if name == "auto" and torch.cuda.is_available():
        name = "cuda"
    elif name == "auto":  # torchrun's processes cannot average gradients on MPS
        name = "mps" if "mps" in available and "LOCAL_RANK" not in os.environ else "cpu"
    if name == "cuda" and gpus:
        name = f"cuda:{os.environ.get('LOCAL_RANK', 0)}"
    if name not in available:
        raise EngineError(
            f"device {name!r} is not available to torch; use {' or '.join(available)}"
        )
    return torch.device(name)


@contextmanager
def force_fp32() -> Iterator[None]:
    """Disable `autocast_bf16`, and cuDNN's TF32. Neither has the mantissa for 16-bit images."""
    cudnn, token = torch.backends.cudnn, _is_fp32_forced.set(True)
    allowed_tf32, cudnn.allow_tf32 = cudnn.allow_tf32, False
    try:
        yield
    finally:
        cudnn.allow_tf32 = allowed_tf32
        _is_fp32_forced.reset(token)


def autocast_bf16(device: torch.device, *, on_cpu: bool = True) -> torch.autocast:
    """Autocast to bf16 where the hardware supports it. Its range needs no loss scaling.

    Narrow networks are slower in bf16 on a CPU, so they pass `on_cpu=False`.
    """
    if _is_fp32_forced.get():
        enabled = False
    elif device.type == "cuda":
        enabled = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        enabled = device.type == "cpu" and on_cpu and torch.cpu._is_avx512_bf16_supported()
    # A cached cast would be shared between the streams of `run_concurrently`.
    return torch.autocast(
        device.type, torch.bfloat16 if enabled else None, enabled=enabled, cache_enabled=False
    )


def seed_device(device: torch.device, seed: int) -> None:
    """Unlike `torch.manual_seed`, this seeds no other device, so it is cheap at every step."""
    if device.type == "cpu":
        torch.default_generator.manual_seed(seed)
    else:
        torch.get_device_module(device).manual_seed(seed)


def get_free_memory_bytes(device: torch.device) -> int:
    """`device` is a CUDA or MPS device."""
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    return torch.mps.recommended_max_memory() - torch.mps.driver_allocated_memory()


def upload_array(array: NDArray[Any], device: torch.device) -> Tensor:
    """On CUDA the copy is from pinned memory, so the host does not wait for earlier work."""
    tensor = torch.from_numpy(array)
    if device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


@functools.cache
def _get_side_stream(device: torch.device, index: int) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def run_concurrently[T](
    functions: Sequence[Callable[[Tensor], T]], inputs: Sequence[Tensor]
) -> list[T]:
    """Return `functions[i](inputs[i])`. On CUDA call i, and its backward pass, run on stream i.

    One small network's kernels leave most of a GPU idle, so independent networks overlap.
    """
    device, calls = inputs[0].device, list(zip(functions, inputs, strict=True))
    if device.type != "cuda":
        return [function(x) for function, x in calls]
    current, results = torch.cuda.current_stream(device), []
    streams = [_get_side_stream(device, index) for index in range(len(calls))]
    for stream, (function, x) in zip(streams, calls, strict=True):
        stream.wait_stream(current)
        x.record_stream(stream)  # or the allocator could reuse its memory while `stream` reads it
        with torch.cuda.stream(stream):
            results.append(function(x))
    for stream in streams:
        current.wait_stream(stream)
    tree_map_only(Tensor, lambda result: result.record_stream(current), results)
    return results
