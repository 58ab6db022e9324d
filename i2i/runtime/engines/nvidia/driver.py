"""The CUDA driver, with every status checked and every resource freed with its Python object."""

import ctypes
import functools
import os
import timeit
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
from cuda.bindings import driver as cuda
from numpy.typing import NDArray

from i2i.errors import EngineError

_ATTRIBUTE_NAMES = (
    "COMPUTE_CAPABILITY_MAJOR",
    "COMPUTE_CAPABILITY_MINOR",
    "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN",
)
_TIMED_REPEAT_COUNT, _TIMED_ROUND_COUNT = 8, 3


class GpuOutOfMemoryError(EngineError):
    """An allocation of device memory or pinned host memory failed."""


def call_driver(name: str, *arguments: Any) -> Any:
    """Call the driver function `name`, check its status, and return its result if it has one."""
    status, *results = getattr(cuda, name)(*arguments)
    if status == cuda.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        raise GpuOutOfMemoryError("the GPU is out of memory", "close other programs that use it")
    if status != cuda.CUresult.CUDA_SUCCESS:
        raise EngineError(
            f"CUDA's {name} failed with {status.name}",
            "check the GPU with nvidia-smi, or use a CPU engine",
        )
    return results[0] if results else None


@dataclass(frozen=True)
class Gpu:
    name: str
    capability: int  # 86 for 8.6
    max_shared_bytes: int  # for one thread block
    context: Any  # the primary one, which TensorRT and torch use too

    @contextmanager
    def activate_context(self) -> Iterator[None]:
        """Make the context current on this thread, and restore the previous one afterwards."""
        call_driver("cuCtxPushCurrent", self.context)
        try:
            yield
        finally:
            cuda.cuCtxPopCurrent()  # after a failure this fails too, and must not hide the first


@functools.cache
def get_gpu() -> Gpu:
    """Return the first device of CUDA_VISIBLE_DEVICES."""
    call_driver("cuInit", 0)
    device, attribute = call_driver("cuDeviceGet", 0), cuda.CUdevice_attribute
    major, minor, max_shared_bytes = (
        call_driver(
            "cuDeviceGetAttribute", getattr(attribute, f"CU_DEVICE_ATTRIBUTE_{name}"), device
        )
        for name in _ATTRIBUTE_NAMES
    )
    name = call_driver("cuDeviceGetName", 256, device).partition(b"\0")[0].decode()
    return Gpu(
        name, 10 * major + minor, max_shared_bytes, call_driver("cuDevicePrimaryCtxRetain", device)
    )


class CudaResource:
    """A handle that the driver function `destructor` frees. `owner` is kept alive until then.

    Create and use it while the GPU's context is current.
    """

    def __init__(self, handle: Any, destructor: str, owner: object = None) -> None:
        self.handle = handle
        arguments = (get_gpu(), destructor, handle, os.getpid(), owner)
        weakref.finalize(self, _release, *arguments).atexit = False


def _release(device: Gpu, destructor: str, handle: Any, process_id: int, _owner: object) -> None:
    if process_id == os.getpid():  # a forked child cannot use the context
        with suppress(EngineError), device.activate_context():  # a fault was already raised
            call_driver(destructor, handle)


class DeviceMemory(CudaResource):
    def __init__(self, size_bytes: int) -> None:
        super().__init__(call_driver("cuMemAlloc", size_bytes), "cuMemFree")
        self.address = int(self.handle)

    @classmethod
    def from_array(cls, values: NDArray[Any]) -> "DeviceMemory":
        memory, values = cls(values.nbytes), np.ascontiguousarray(values)
        call_driver("cuMemcpyHtoD", memory.handle, values.ctypes.data, values.nbytes)
        call_driver(
            "cuStreamSynchronize", 0
        )  # the copy may return early, and our streams would not wait
        return memory


class PinnedMemory(CudaResource):
    """Host memory that kernels can address. The array must not outlive this."""

    def __init__(self, size_bytes: int) -> None:
        super().__init__(call_driver("cuMemHostAlloc", size_bytes, 0), "cuMemFreeHost")
        self.array = np.ctypeslib.as_array((ctypes.c_uint8 * size_bytes).from_address(self.handle))


class CudaStream(CudaResource):
    def __init__(self) -> None:
        flags = cuda.CUstream_flags.CU_STREAM_NON_BLOCKING
        super().__init__(call_driver("cuStreamCreate", int(flags)), "cuStreamDestroy")

    def enqueue_call(self, name: str, *arguments: Any) -> None:
        """Call a driver function whose last parameter is a stream."""
        call_driver(name, *arguments, self.handle)

    def enqueue_copy(self, destination: int, source: int, size_bytes: int) -> None:
        """Either address may be on the host or the device."""
        call_driver("cuMemcpyAsync", destination, source, size_bytes, self.handle)

    def synchronize(self) -> None:
        call_driver("cuStreamSynchronize", self.handle)

    def measure_seconds(self, enqueue: Callable[["CudaStream"], None]) -> float:
        """Time one run of `enqueue`. A graph repeats it, so that Python's overhead is left out."""

        def enqueue_repeats(stream: CudaStream) -> None:
            for _ in range(_TIMED_REPEAT_COUNT):
                enqueue(stream)

        def run_graph() -> None:
            self.enqueue_call("cuGraphLaunch", graph.handle)
            self.synchronize()

        graph = self.capture(enqueue_repeats)
        round_seconds = timeit.repeat(run_graph, repeat=_TIMED_ROUND_COUNT, number=1)
        return min(round_seconds) / _TIMED_REPEAT_COUNT

    def capture(self, enqueue: Callable[["CudaStream"], None]) -> CudaResource:
        """Record the calls of `enqueue` as a CUDA graph, without running them."""
        # Python may collect an old engine at any moment. Other modes forbid its frees.
        mode = cuda.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        call_driver("cuStreamBeginCapture", self.handle, mode)
        try:
            enqueue(self)
        finally:
            graph = CudaResource(call_driver("cuStreamEndCapture", self.handle), "cuGraphDestroy")
        return CudaResource(
            call_driver("cuGraphInstantiate", graph.handle, 0), "cuGraphExecDestroy"
        )
