"""The fused engine: lower and plan once, so that an image is a single native call."""

import threading

import numpy as np

from i2i.compiler.cpu.lowering import DEFAULT_SIZE, Lowering
from i2i.compiler.cpu.packing import allocate_aligned
from i2i.compiler.cpu.targets import Target, detect_host_target
from i2i.compiler.graph import Graph, build_graph
from i2i.errors import EngineError
from i2i.formats.models import GeneratorModel, ThirdPartyModel
from i2i.images import ImageArray
from i2i.model.layers import Generator
from i2i.resources import check_memory
from i2i.runtime.engines.base import UnsupportedPrecisionError
from i2i.runtime.engines.fused.budget import choose_batch_size, get_budget_bytes, is_within_budget
from i2i.runtime.engines.fused.calibration import measure_ranges
from i2i.runtime.engines.fused.program import CallTable, Program
from i2i.runtime.engines.fused.thread_pool import ThreadPool

_REQUIRED_INSTRUCTIONS = {
    "bf16": "AVX-512 BF16",
    "int8": "AVX-VNNI, AVX-512 VNNI or Arm's dot product",
}


def create_engine(
    model: GeneratorModel | ThirdPartyModel, thread_count: int, precision: str
) -> "FusedEngine":
    if isinstance(model, ThirdPartyModel):
        from i2i.runtime.engines.fused.imported import open_imported_model

        return open_imported_model(model, thread_count)
    return FusedEngine(model.generator, thread_count, precision)


class FusedEngine:
    def __init__(
        self,
        network: Generator | Graph,
        thread_count: int,
        precision: str,
        target: Target | None = None,
    ) -> None:
        target = target or detect_host_target()
        if precision == "fp16" and precision not in target.precisions:
            raise UnsupportedPrecisionError(
                "the fused engine does not run in fp16 without Arm's fp16 arithmetic", "use fp32"
            )
        if precision not in target.precisions:
            raise EngineError(
                f"{precision} gains nothing on this CPU, as its kernels need "
                f"{_REQUIRED_INSTRUCTIONS[precision]} instructions",
                "use fp32",
            )
        graph = build_graph(network) if isinstance(network, Generator) else network
        self._thread_count = thread_count
        ranges = measure_ranges(graph, target, thread_count) if precision == "int8" else None
        self._lowering = Lowering(graph, target, precision, ranges)
        self._programs: dict[tuple[str, tuple[int, ...]], Program] = {}
        self._get_program("uint8", *DEFAULT_SIZE)
        self._pool = ThreadPool(target, thread_count)
        self._allocate_scratch(0)
        self._plans: dict[tuple[object, ...], tuple[CallTable, int]] = {}  # only the latest
        self._lock = threading.Lock()  # calls share the scratch memory and the pool

    def __call__(self, batch: ImageArray) -> ImageArray:
        check_memory(batch.nbytes, *batch.shape[1:3])  # for the result, which cannot stream
        with self._lock:
            if (key := (batch.dtype, batch.shape)) not in self._plans:
                self._plans.clear()
                self._plans[key] = self._plan_calls(batch.dtype.name, *batch.shape[:3])
            table, batch_size = self._plans[key]
            batch, results = np.ascontiguousarray(batch), np.empty(batch.shape, batch.dtype)
            for start in range(0, len(batch), batch_size):
                part = slice(start, start + batch_size)
                self._pool.run(table.bind(batch[part], results[part], self._scratch_address))
        return results

    def _get_program(self, dtype: str, height: int, width: int) -> Program:
        if (key := (dtype, self._lowering.select_spans(height, width))) not in self._programs:
            steps = self._lowering.lower(*key)
            self._programs[key] = Program(self._lowering, steps, self._thread_count)
        return self._programs[key]

    def _allocate_scratch(self, byte_count: int) -> None:
        self._scratch = allocate_aligned(byte_count)
        self._scratch_address = self._scratch.ctypes.data

    def _plan_calls(
        self, dtype: str, image_count: int, height: int, width: int
    ) -> tuple[CallTable, int]:
        """Allocate enough scratch memory, and return a table with its batch size."""
        program, held_bytes = self._get_program(dtype, height, width), len(self._scratch)
        table, batch_size = program.whole_table, 1
        byte_count, image_bytes = table.measure_bytes((1, height, width), self._scratch_address)
        if is_within_budget(program.steps, byte_count, held_bytes):
            batch_size = choose_batch_size(program.steps, image_count, image_bytes, held_bytes)
        else:
            table = program.build_streamed_table(
                height, width, get_budget_bytes(program.steps, held_bytes)
            )
        byte_count, _ = table.measure_bytes((batch_size, height, width), self._scratch_address)
        if byte_count > held_bytes:
            self._allocate_scratch(0)  # frees the old memory first
            check_memory(byte_count, height, width)
            self._allocate_scratch(byte_count)
        return table, batch_size
