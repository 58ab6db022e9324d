"""The triton engine: compile once, tune and plan memory for each new shape, then only launch.

Triton only compiles. Its own launcher needs torch's tensors and a C compiler; the driver does not.
"""

import ctypes
import functools
import logging
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from cuda.bindings import driver as cuda
from numpy.typing import NDArray

from i2i.compiler.triton import compilation
from i2i.compiler.triton.lowering import KernelSpec, Launch, TritonLowering, TritonProgram
from i2i.compiler.triton.packing import Buffer, TileConfig
from i2i.errors import EngineError
from i2i.formats.models import GeneratorModel
from i2i.model.layers import Generator
from i2i.resources import count_usable_cpus
from i2i.runtime.cuda_arrays import BatchShape
from i2i.runtime.engines.nvidia.driver import (
    CudaResource,
    CudaStream,
    DeviceMemory,
    PinnedMemory,
    call_driver,
    get_gpu,
)
from i2i.runtime.engines.nvidia.measurements import read_measurement, write_measurement
from i2i.runtime.engines.nvidia.pipeline import Enqueue, GpuPipeline

log = logging.getLogger(__name__)

MIN_TUNED_PIXEL_COUNT = 2**15  # below this, launch latency hides the differences
_MIN_CAPABILITY = 80
_DEPENDENT_LAUNCH_CAPABILITY = 90
_BATCH_PIXEL_COUNT = 2**20  # enough to fill a GPU. Larger batches overlap the host's copies less
_MAX_GRID_DEPTH = 65535


class _LoadedKernel:
    def __init__(self, binary: compilation.KernelBinary, dependent_launch: bool) -> None:
        self._binary = binary
        self._module = CudaResource(call_driver("cuModuleLoadData", binary.cubin), "cuModuleUnload")
        self._function = call_driver(
            "cuModuleGetFunction", self._module.handle, binary.symbol.encode()
        )
        limit = cuda.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        call_driver("cuFuncSetAttribute", self._function, limit, binary.shared_bytes)
        self._config = config = cuda.CUlaunchConfig()
        config.blockDimX, config.blockDimY, config.blockDimZ = binary.thread_count, 1, 1
        config.sharedMemBytes = binary.shared_bytes
        if dependent_launch:
            attribute, ids = cuda.CUlaunchAttribute(), cuda.CUlaunchAttributeID
            attribute.id = ids.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
            attribute.value.programmaticStreamSerializationAllowed = 1
            config.attrs, config.numAttrs = [attribute], 1

    def launch(self, launch: Launch, addresses: Mapping[Buffer, int], stream: CudaStream) -> None:
        pairs = [
            (addresses[value], ctypes.c_void_p)
            if isinstance(value, Buffer)
            else (value, ctypes.c_int)
            for value in map(launch.arguments.__getitem__, self._binary.parameter_names)
        ]
        pairs += [(0, ctypes.c_void_p)] * compilation.SCRATCH_POINTER_COUNT
        config = self._config
        config.gridDimX, config.gridDimY, config.gridDimZ = launch.grid
        config.hStream = stream.handle
        call_driver("cuLaunchKernelEx", config, self._function, tuple(zip(*pairs, strict=True)), 0)


def create_engine(model: GeneratorModel, thread_count: int, precision: str) -> "TritonEngine":
    return TritonEngine(model.generator, precision)


class TritonEngine(GpuPipeline):
    def __init__(self, generator: Generator, precision: str) -> None:
        if get_gpu().capability < _MIN_CAPABILITY:
            raise EngineError(
                f"the triton engine needs an Ampere GPU or a later one, not a {get_gpu().name}",
                "use the tensorrt or cuda engine",
            )
        super().__init__()
        self._generator = generator
        with get_gpu().activate_context():
            self._overflow_flag = PinnedMemory(
                4
            )  # kernels write to it directly, and only on overflow
            self._set_precision(precision)

    def _set_precision(self, precision: str) -> None:
        dependent_launch = get_gpu().capability >= _DEPENDENT_LAUNCH_CAPABILITY
        lowering = TritonLowering(self._generator, precision, dependent_launch)
        constants = {
            buffer: DeviceMemory.from_array(buffer.values)
            for packed in lowering.convolutions
            for buffer in {packed.weights, packed.depthwise_weights, packed.parameters}
            if buffer.values is not None
        }
        self._lowering, self._constants = lowering, constants
        self._kernels: dict[KernelSpec, _LoadedKernel | None] = {}

    def get_max_batch_size(self, height: int, width: int) -> int:
        return max(1, min(_BATCH_PIXEL_COUNT // (height * width), _MAX_GRID_DEPTH))

    def bind(self, shape: BatchShape, source: int, result: int) -> Enqueue:
        program = self._lowering.lower(shape, self._choose_configs(shape, source, result))
        self._load_kernels(program.launches)
        enqueue = self._bind_program(program, source, result)
        self._overflow_flag.array[:] = 0  # tuning runs on uninitialized memory
        return functools.partial(enqueue, program.launches)

    def recover_from_overflow(self) -> bool:
        if not self._overflow_flag.array[0]:
            return False
        log.warning("a value overflowed fp16, so the triton engine runs in fp32 from now on")
        self._set_precision("fp32")
        return True

    def _load_kernels(self, launches: Iterable[Launch]) -> None:
        """A kernel that needs more shared memory than the GPU has is stored as None."""
        missing = list({launch.kernel for launch in launches} - self._kernels.keys())
        if not missing:
            return
        compile_kernel = functools.partial(
            compilation.compile_kernel, capability=get_gpu().capability
        )
        with ThreadPoolExecutor(count_usable_cpus()) as pool:
            for kernel, binary in zip(missing, pool.map(compile_kernel, missing), strict=True):
                self._kernels[kernel] = None
                if binary.shared_bytes <= get_gpu().max_shared_bytes:
                    self._kernels[kernel] = _LoadedKernel(binary, self._lowering.dependent_launch)

    def _bind_program(
        self, program: TritonProgram, source: int, result: int
    ) -> Callable[[Iterable[Launch], CudaStream], None]:
        offsets, arena_bytes = program.plan_memory()
        arena, kernels = DeviceMemory(max(arena_bytes, 1)), self._kernels
        addresses = {buffer: memory.address for buffer, memory in self._constants.items()}
        addresses |= {buffer: arena.address + offset for buffer, offset in offsets.items()}
        addresses |= {program.image: source, program.translation: result}
        addresses[program.overflow_flag] = self._overflow_flag.handle

        def enqueue_launches(
            launches: Iterable[Launch], stream: CudaStream, _owner: DeviceMemory = arena
        ) -> None:
            for launch in launches:
                if not (kernel := kernels[launch.kernel]):
                    raise EngineError(
                        f"a {get_gpu().name} has too little shared memory for the triton engine",
                        "use another engine",
                    )
                kernel.launch(launch, addresses, stream)

        return enqueue_launches

    def _choose_configs(self, shape: BatchShape, source: int, result: int) -> list[TileConfig]:
        """Return each layer's fastest tiles. Shapes within a factor of 4 in area share a result."""
        candidates = [convolution.list_configs() for convolution in self._lowering.convolutions]
        pixel_count = int(np.prod(shape))
        if pixel_count < MIN_TUNED_PIXEL_COUNT or max(map(len, candidates)) == 1:
            return [configs[0] for configs in candidates]
        area_bucket = (min(pixel_count, 2**22).bit_length() - 1) // 2
        key = (compilation.get_compiler_version(), self._generator.layers, candidates, area_bucket)
        indices = read_measurement(key)
        if not isinstance(indices, list) or len(indices) != len(candidates):
            log.info("tuning the triton engine for %dx%d on this GPU, once", shape[2], shape[1])
            indices = self.time_configs(shape, source, result).argmin(0).tolist()
            write_measurement(key, indices)
        return [configs[index] for configs, index in zip(candidates, indices, strict=True)]

    def time_configs(self, shape: BatchShape, source: int, result: int) -> NDArray[np.float64]:
        """Return the seconds of each convolution as [config index, layer], or inf if unusable."""
        candidates = [convolution.list_configs() for convolution in self._lowering.convolutions]
        programs = [
            self._lowering.lower(
                shape, [configs[min(i, len(configs) - 1)] for configs in candidates]
            )
            for i in range(max(map(len, candidates)))
        ]
        rows = [[x for x in p.launches if x.kernel.name == "convolve"] for p in programs]
        self._load_kernels(launch for row in rows for launch in row)
        seconds: dict[tuple[KernelSpec, tuple[int, ...]], float] = {}
        for program, row in zip(programs, rows, strict=True):
            enqueue = self._bind_program(program, source, result)
            for launch in row:
                if (launch.kernel, launch.grid) not in seconds and self._kernels[launch.kernel]:
                    run = functools.partial(enqueue, [launch])
                    seconds[launch.kernel, launch.grid] = self.stream.measure_seconds(run)
            enqueue = run = None  # type: ignore[assignment]  # one arena at a time
        return np.array([[seconds.get((x.kernel, x.grid), np.inf) for x in row] for row in rows])
