"""Steps with their kernels loaded, and their tables of calls for each image size."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from i2i.compiler.cpu.jit import load_kernels
from i2i.compiler.cpu.lowering import Lowering, Step
from i2i.compiler.cpu.memory_plan import Invocation, MemoryPlan, list_kernels
from i2i.compiler.cpu.signature import CALL_WORD_COUNT, flatten_record
from i2i.compiler.cpu.streaming import Pass, enumerate_streamed_schedules, schedule_whole
from i2i.compiler.symbolic import ShapeProgram


class CallTable:
    """A schedule's calls. A streamed one is for a fixed `size`, and any other for all sizes."""

    def __init__(
        self, program: "Program", passes: Sequence[Pass], size: tuple[int, int] | None = None
    ) -> None:
        self._shape_program = ShapeProgram(*Invocation._fields)
        invocation = Invocation(*self._shape_program.parameters)
        if size:
            invocation = invocation._replace(
                image_count=1, height=size[0], width=size[1], thread_count=program.thread_count
            )
        plan, get_index = program.plan_memory(passes, invocation), self._shape_program.get_index
        words = (word for call in plan.build_calls() for word in flatten_record(call))
        self._indices = np.fromiter(map(get_index, words), np.int32).reshape(-1, CALL_WORD_COUNT)
        self._byte_indices = [get_index(plan.scratch_bytes), get_index(plan.fixed_bytes)]
        self._image_word_indices = [
            np.flatnonzero(self._indices == get_index(address))
            for address in (invocation.input_address, invocation.output_address)
        ]
        self._thread_count = program.thread_count
        self._key: tuple[int, ...] = ()

    def measure_bytes(self, shape: Sequence[int], scratch_address: int) -> tuple[int, int]:
        """Return the scratch bytes for [images, height, width], and the feature maps' part."""
        self._evaluate(shape, scratch_address)
        return self._scratch_bytes, self._scratch_bytes - self._fixed_bytes

    def bind(
        self, images: NDArray[np.generic], results: NDArray[np.generic], scratch_address: int
    ) -> NDArray[np.int64]:
        self._evaluate(images.shape[:3], scratch_address)
        for indices, array in zip(self._image_word_indices, (images, results), strict=True):
            self._calls.put(indices, array.ctypes.data)
        return self._calls

    def _evaluate(self, shape: Sequence[int], scratch_address: int) -> None:
        if (key := (*shape, self._thread_count, 0, 0, scratch_address)) != self._key:
            values = self._shape_program.evaluate(*key)
            self._scratch_bytes, self._fixed_bytes = values[self._byte_indices].tolist()
            self._calls: NDArray[np.int64] = values[self._indices]
            self._key = key


class Program:
    def __init__(self, lowering: Lowering, steps: list[Step], thread_count: int) -> None:
        self.steps, self.thread_count, self._graph = steps, thread_count, lowering.graph
        self._linkage = load_kernels(list_kernels(steps), lowering.target)
        self.whole_table = CallTable(self, schedule_whole(steps))

    def plan_memory(self, passes: Sequence[Pass], invocation: Invocation) -> MemoryPlan:
        return MemoryPlan(self._graph, passes, invocation, self._linkage)

    def build_streamed_table(self, height: int, width: int, budget_bytes: int) -> CallTable:
        """Use the fastest schedule within `budget_bytes`, or else the smallest."""
        invocation = Invocation(1, height, width, self.thread_count, 0, 0, 0)
        candidates = []
        for passes in (schedule_whole(self.steps), *enumerate_streamed_schedules(self.steps)):
            plan = self.plan_memory(passes, invocation)
            candidates.append((max(plan.scratch_bytes, budget_bytes), passes))
        _, passes = min(candidates, key=lambda candidate: candidate[0])
        return CallTable(self, passes, (height, width))
