"""Fakes of the CUDA driver and TensorRT, so that the code which calls them runs on a CPU.

The driver makes races deterministic: nothing on a stream runs until the stream is synchronized,
and newly allocated memory is filled with NaNs.
"""

import ctypes
import ctypes.util
import enum
import itertools
import json
import os
from collections import deque
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType, SimpleNamespace

import numpy as np
import pytest

from i2i.runtime.engines import nvidia

cuda = pytest.importorskip("cuda.bindings.driver", reason="cuda-bindings is not installed")
HAS_REAL_DRIVER = bool(ctypes.util.find_library("cuda"))


def get_side_package_directory(name):
    """Return the directory in which .ci/nvidia installed the package `name`."""
    if "NVIDIA_PACKAGES" not in os.environ:
        pytest.skip(f"needs {name}; run .ci/nvidia DIR, and set NVIDIA_PACKAGES=DIR")
    return str(Path(os.environ["NVIDIA_PACKAGES"], name).resolve(strict=True))


def fake_driver_presence(patch):
    patch.setattr(nvidia, "ctypes", SimpleNamespace(CDLL=lambda name: None))
    patch.setenv("CUDA_VISIBLE_DEVICES", "fake")  # a real driver has no such GPU


class FakeDriver:
    """Device memory is host memory. `failing` maps a function's name to its status code."""

    def __init__(self):
        self.name, self.capability, self.memory_limit = "Fake GPU", (8, 6), 2**30
        self.failing, self.calls, self.completed = {}, [], []
        self.memory, self.pinned, self.registered, self.objects = {}, set(), {}, {}
        self._handles, self._context_depth, self._capture = itertools.count(1), 0, None
        self._streams, self._checked_signatures = {}, set()

    def install(self, patch):
        from i2i.runtime.engines.nvidia import driver

        for name in (name for name in dir(self) if name.startswith("cu")):
            patch.setattr(cuda, name, self._wrap_binding(name, getattr(cuda, name)))
        fake_init, release = cuda.cuInit, driver._release
        # Objects that outlive the fake must not pass its handles to the real driver.
        patch.setattr(driver, "_release", lambda *args: cuda.cuInit is fake_init and release(*args))
        fake_driver_presence(patch)
        driver.get_gpu.cache_clear()
        return self

    def _wrap_binding(self, name, real):
        def call_fake(*arguments):
            signature = (name, *map(type, arguments))
            if not HAS_REAL_DRIVER and signature not in self._checked_signatures:
                # The real binding converts its arguments, and only then fails to find the driver.
                with pytest.raises(RuntimeError, match=r"(?i)driver|libcuda|not view"):
                    real(*arguments)
                self._checked_signatures.add(signature)
            assert self._context_depth or name.startswith(("cuInit", "cuDevice", "cuCtxPush")), name
            self.calls.append(name)
            if name in self.failing:
                self._capture = None if name == "cuStreamEndCapture" else self._capture
                return getattr(cuda.CUresult, self.failing[name]), None
            try:
                result = getattr(self, name)(*arguments)
            except MemoryError:
                return cuda.CUresult.CUDA_ERROR_OUT_OF_MEMORY, None
            return cuda.CUresult.CUDA_SUCCESS, *([] if result is None else [result])

        return call_fake

    def get_view(self, address, size_bytes):
        """Assert that the byte range lies in one live allocation, and return it."""
        start = max(start for start in self.memory if start <= int(address))
        view = self.memory[start][int(address) - start :][:size_bytes]
        assert len(view) == size_bytes
        return view

    def enqueue(self, stream, label, action):
        capturing = self._capture and self._capture[0] == int(stream)
        (self._capture[1] if capturing else self._streams[int(stream)]).append((label, action))

    def _create_handle(self, kind, value):
        self.objects[handle := next(self._handles)] = value
        return kind(handle)

    def _destroy_handle(self, handle):
        del self.objects[int(handle)]

    cuGraphDestroy = cuGraphExecDestroy = cuModuleUnload = _destroy_handle

    def cuInit(self, flags):
        pass

    def cuDeviceGet(self, index):
        return cuda.CUdevice(index)

    def cuDeviceGetAttribute(self, attribute, device):
        return (*self.capability, 99 * 1024)[["MAJOR", "MINOR", "OPTIN"].index(attribute.name[-5:])]

    def cuDeviceGetName(self, length, device):
        return f"{self.name}\0".encode().ljust(length)

    def cuDevicePrimaryCtxRetain(self, device):
        return cuda.CUcontext(1)

    def cuCtxPushCurrent(self, context):
        self._context_depth += 1

    def cuCtxPopCurrent(self):
        self._context_depth -= 1

    def cuMemAlloc(self, size):
        assert not self._capture
        if size + sum(map(len, self.memory.values())) > self.memory_limit:
            raise MemoryError
        block = np.full(size, 255, np.uint8)
        self.memory[block.ctypes.data] = block
        return cuda.CUdeviceptr(block.ctypes.data)

    def cuMemFree(self, address):
        assert not self._capture or self._capture[2].name.endswith("RELAXED"), "invalidates capture"
        del self.memory[int(address)]

    def cuMemHostAlloc(self, size, flags):
        self.pinned.add(address := int(self.cuMemAlloc(size)))
        return address

    def cuMemFreeHost(self, address):
        self.pinned.remove(address)
        self.cuMemFree(address)

    def cuMemcpyHtoD(self, target, source, size):
        ctypes.memmove(self.get_view(target, size).ctypes.data, source, size)

    def cuMemHostRegister(self, address, size, flags):
        self.registered[address] = size

    def cuMemHostUnregister(self, address):
        del self.registered[address]

    def _resolve_address(self, address, size):
        """Return the bytes, and whether they are on the device."""
        if any(start <= address < start + len(block) for start, block in self.memory.items()):
            return self.get_view(address, size), True
        return np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(address)), False

    def cuMemcpyAsync(self, target, source, size, stream):
        to_device, from_device = (
            self._resolve_address(address, size)[1] for address in (target, source)
        )
        label = "copy" if to_device == from_device else "upload" if to_device else "download"
        self.enqueue(
            stream,
            label,
            lambda: np.copyto(
                self._resolve_address(target, size)[0], self._resolve_address(source, size)[0]
            ),
        )

    def cuStreamCreate(self, flags):
        self._streams[int(stream := self._create_handle(cuda.CUstream, None))] = deque()
        return stream

    def cuStreamDestroy(self, stream):
        assert not self._streams.pop(int(stream)) or self.failing
        self._destroy_handle(stream)

    def cuStreamSynchronize(self, stream):
        assert not self._capture
        while queue := self._streams.get(int(stream)):
            label, action = queue.popleft()
            action()
            self.completed.append(label)

    def cuStreamBeginCapture(self, stream, mode):
        self._capture = (int(stream), [], mode)

    def cuStreamEndCapture(self, stream):
        (_, work, _), self._capture = self._capture, None
        return self._create_handle(cuda.CUgraph, work)

    def cuGraphInstantiate(self, graph, flags):
        return self._create_handle(cuda.CUgraphExec, self.objects[int(graph)])

    def cuGraphLaunch(self, graph, stream):
        self._streams[int(stream)].extend(self.objects[int(graph)])

    def cuModuleLoadData(self, image):
        return self._create_handle(cuda.CUmodule, image)

    def cuModuleGetFunction(self, module, name):
        return cuda.CUfunction(int(module))

    def cuFuncSetAttribute(self, function, attribute, value):
        pass

    def cuLaunchKernelEx(self, config, function, parameters, extra):
        """The caller sets `interpret`, which executes a loaded module image."""
        image = self.objects[int(function)]
        grid = (config.gridDimX, config.gridDimY, config.gridDimZ)
        self.enqueue(config.hStream, "compute", lambda: self.interpret(image, grid, *parameters))


class FakeTensorRt:
    """The state of a fake TensorRT module. Its plans are ONNX graphs, run by ONNX Runtime.

    `failing` names methods that report failure, and `corrupt_result` edits each result.
    """

    def __init__(self, driver, name="tensorrt"):
        self.driver, self.failing, self.builds, self.received_timing_caches = driver, set(), [], []
        self.corrupt_result = lambda image, result: result
        self.is_capturable, self.specialization_count = True, 0
        self.module = _build_module(self, name)


def _build_module(state, name):
    """Every public name here is compared with the real bindings, and no other is offered."""
    onnxruntime = pytest.importorskip("onnxruntime")

    loggers = []

    def allow_failure(failure):
        def decorate(method):
            def call_or_fail(self, *arguments):
                if method.__name__ not in state.failing:
                    return method(self, *arguments)
                loggers[0].log(ILogger.Severity.ERROR, f"{method.__name__}\nwent wrong")
                return failure

            call_or_fail.__wrapped__ = method
            return call_or_fail

        return decorate

    class ILogger:
        Severity = enum.IntEnum("Severity", "INTERNAL_ERROR ERROR WARNING", start=0)

    NetworkDefinitionCreationFlag = enum.IntEnum("_", {"STRONGLY_TYPED": 5})
    is_rtx = name == "tensorrt_rtx"
    BuilderFlag = enum.Enum("_", "TF32 REQUIRE_USER_ALLOCATION" if is_rtx else "TF32")
    TensorIOMode = enum.Enum("_", "INPUT OUTPUT")
    DataType = enum.Enum("_", "UINT8")

    class INetworkDefinition:
        def get_input(self, index):
            return SimpleNamespace(name="picture")

    class OnnxParser:
        num_errors = 0

        def __init__(self, network, logger):
            self._network = network

        @allow_failure(False)
        def parse(self, model):
            self._network._graph = model
            return True

    class IOptimizationProfile:
        def set_shape(self, input, min, opt, max):
            self._shapes = (min, opt, max)

    class ITimingCache:
        @allow_failure(None)
        def serialize(self):
            return memoryview(b"timings")

    class IBuilderConfig:
        _features = ()

        def clear_flag(self, flag):
            self._cleared = flag

        @allow_failure(-1)
        def add_optimization_profile(self, profile):
            self._shapes = profile._shapes
            return 0

        @allow_failure(None)
        def create_timing_cache(self, serialized_timing_cache):
            state.received_timing_caches.append(serialized_timing_cache)
            return ITimingCache() if serialized_timing_cache in (b"", b"timings") else None

        @allow_failure(False)
        def set_timing_cache(self, cache, ignore_mismatch):
            return True

        def get_timing_cache(self):
            return ITimingCache()

    class Builder:
        def __init__(self, logger):
            loggers[:] = [logger]

        @allow_failure(None)
        def create_network(self, flags):
            assert flags == 1 << NetworkDefinitionCreationFlag.STRONGLY_TYPED
            return INetworkDefinition()

        @allow_failure(None)
        def create_builder_config(self):
            return IBuilderConfig()

        def create_optimization_profile(self):
            return IOptimizationProfile()

        @allow_failure(None)
        def build_serialized_network(self, network, config):
            assert config._cleared is BuilderFlag.TF32
            state.builds.append(config._shapes)
            header = json.dumps(
                [state.driver.name, trt.__version__, config._features, config._shapes]
            )
            return memoryview(header.encode() + b"\n" + network._graph)

    class IExecutionContext:
        def __init__(self, engine):
            self._engine, self._addresses = engine, {}

        @allow_failure(False)
        def set_input_shape(self, name, shape):
            min_shape, _, max_shape = self._engine._shapes
            self._shape, self._has_run = shape, False
            return all(a <= b <= c for a, b, c in zip(min_shape, shape, max_shape, strict=True))

        @allow_failure((1, -1, -1, 3))
        def get_tensor_shape(self, name):
            return self._shape

        @allow_failure(False)
        def set_tensor_address(self, name, memory):
            self._addresses[name] = memory
            return True

        @allow_failure(False)
        def execute_async_v3(self, stream_handle):
            assert self._has_run or not state.driver._capture, "captured before a plain run"
            self._has_run, shape, addresses = True, self._shape, dict(self._addresses)
            session = self._engine._session

            def run_session():
                image, result = (
                    state.driver.get_view(addresses[name], np.prod(shape)).reshape(shape)
                    for name in ("picture", "translation")
                )
                result[...] = state.corrupt_result(image, session.run(None, {"picture": image})[0])

            state.driver.enqueue(stream_handle, "compute", run_session)
            return True

    class ICudaEngine:
        num_io_tensors = 2

        def get_tensor_name(self, index):
            return ("translation", "picture")[index]

        def get_tensor_mode(self, name):
            return TensorIOMode.INPUT if name == "picture" else TensorIOMode.OUTPUT

        @allow_failure(None)
        def get_tensor_dtype(self, name):
            return DataType.UINT8

        @allow_failure(None)
        def create_execution_context(self):
            return IExecutionContext(self)

    class Runtime:
        def __init__(self, logger):
            loggers[:] = [logger]

        @allow_failure(None)
        def deserialize_cuda_engine(self, serialized_engine):
            header, _, graph = serialized_engine.partition(b"\n")
            engine = ICudaEngine()
            *built_for, engine._features, engine._shapes = json.loads(header)
            options = onnxruntime.SessionOptions()
            options.intra_op_num_threads, options.log_severity_level = 1, 3
            engine._session = onnxruntime.InferenceSession(graph, options)
            return engine if built_for == [state.driver.name, trt.__version__] else None

    if is_rtx:
        ComputeCapability = enum.Enum("_", "SM75")
        DynamicShapesKernelSpecializationStrategy = enum.Enum("_", "EAGER")

        class IRuntimeCache:
            def __init__(self):
                self._shapes = []

            def deserialize(self, blob):
                self._shapes = json.loads(blob) if blob.startswith(b"[") else []
                return bool(self._shapes)

            def serialize(self):
                return memoryview(json.dumps(self._shapes).encode())

        class IRuntimeConfig:
            def create_runtime_cache(self):
                return IRuntimeCache()

            def set_runtime_cache(self, cache):
                self._cache = cache
                return True

        class IBuilderConfig(IBuilderConfig):
            num_compute_capabilities = 0

            def set_flag(self, flag):
                assert flag is BuilderFlag.REQUIRE_USER_ALLOCATION
                self._features = [*self._features, flag.name]

            def set_compute_capability(self, compute_capability, index):
                self._features = [*self._features, compute_capability.name]
                return index < self.num_compute_capabilities

        class IExecutionContext(IExecutionContext):
            def is_stream_capturable(self, stream):
                return state.is_capturable and "REQUIRE_USER_ALLOCATION" in self._engine._features

            def execute_async_v3(self, stream_handle):
                assert not state.driver._capture or self.is_stream_capturable(stream_handle)
                if list(self._shape) not in (shapes := self._engine._cache._shapes):
                    shapes.append(list(self._shape))
                    state.specialization_count += 1
                return super().execute_async_v3(stream_handle)

        class ICudaEngine(ICudaEngine):
            def create_runtime_config(self):
                return IRuntimeConfig()

            def create_execution_context(self, runtime_config):
                strategy = runtime_config.dynamic_shapes_kernel_specialization_strategy
                assert strategy is DynamicShapesKernelSpecializationStrategy.EAGER
                self._cache = runtime_config._cache
                is_turing = state.driver.capability == (7, 5)
                return IExecutionContext(self) if is_turing == ("SM75" in self._features) else None

    classes = {key: value for key, value in dict(locals()).items() if key[0].isupper()}
    trt = ModuleType(name)
    vars(trt).update(classes)
    trt.__version__, trt.__spec__ = "10.3.0", ModuleSpec(name, None)
    return trt


class FakeCudaArray:
    """An array in the fake driver's memory, exported by NumPy's DLPack under CUDA's device type."""

    def __init__(self, driver, values, device_index=0):
        self._driver, self.values, self._device_index = driver, values, device_index
        self.shape, self.stream_handles = values.shape, []

    def __dlpack_device__(self):
        return 2, self._device_index

    def __dlpack__(self, *, stream=None):
        self.stream_handles.append(stream)
        return self.values.__dlpack__()

    def _wrap(self, values):
        return FakeCudaArray(self._driver, values, self._device_index)

    def reshape(self, shape):
        return self._wrap(self.values.reshape(shape))

    def __getitem__(self, index):
        return self._wrap(self.values[index])

    def __setitem__(self, index, other):
        self.values[index] = other.values

    def __add__(self, value):
        return upload_to_fake_gpu(self._driver, self.values + value)


def upload_to_fake_gpu(driver, values, device_index=0):
    memory = driver.get_view(int(driver.cuMemAlloc(max(values.nbytes, 1))), values.nbytes)
    array = memory.view(values.dtype).reshape(values.shape)
    array[...] = values
    return FakeCudaArray(driver, array, device_index)
