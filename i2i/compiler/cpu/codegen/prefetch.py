"""Software prefetching, spread evenly over the iterations of a matrix product."""

import math
from collections.abc import Sequence

from i2i.compiler.cpu.codegen import ir
from i2i.compiler.cpu.codegen.ir import POINTER, Operand, Value, Variable
from i2i.compiler.cpu.codegen.task import Task
from i2i.compiler.cpu.targets import CACHE_LINE_BYTES

_MAX_LINES_PER_ITERATION = 4


class Prefetcher:
    """Each `advance` prefetches `line_count` addresses, `step_bytes` apart."""

    def __init__(self, address: Value, line_count: int, step_bytes: Operand = CACHE_LINE_BYTES):
        self._address, self._line_count = Variable(address), line_count
        self._step_bytes = step_bytes

    def advance(self) -> None:
        for _ in range(self._line_count):
            ir.prefetch(self._address.value)
            self._address.value += self._step_bytes


class PrefetchQueue:
    """The memory that the next unit of work will access, in one chunk per register tile.

    A unit pushes at most the ranges of `range_bytes`, and pops at most `pop_count` prefetchers,
    each of which advances `iteration_count` times. Chunks that are never popped are dropped.
    """

    def __init__(
        self, task: Task, range_bytes: Sequence[int], pop_count: int, iteration_count: int
    ) -> None:
        for self._line_count in range(1, _MAX_LINES_PER_ITERATION + 1):
            self._chunk_bytes = iteration_count * self._line_count * CACHE_LINE_BYTES
            capacity = sum(math.ceil(size / self._chunk_bytes) for size in range_bytes)
            if capacity <= pop_count:
                break
        self._is_enabled = not task.target.is_wasm  # which has no prefetch instruction
        self._chunks = task.allocate(8 * (capacity + 1))
        self._length, self._position = Variable(0), Variable(0)

    def clear(self) -> None:
        self._length.value = self._position.value = 0
        ir.store(self._chunks, self._chunks)  # an empty queue repeats its last entry

    def push(self, address: Value, byte_count: Operand) -> None:
        if not self._is_enabled:
            return
        for offset in ir.loop(0, byte_count, self._chunk_bytes):
            self._length.value += 1
            ir.store(self._chunks + 8 * self._length.value, address + offset)

    def pop(self) -> Prefetcher:
        self._position.value = ir.minimum(self._position.value + 1, self._length.value)
        address = ir.load(self._chunks + 8 * self._position.value, POINTER)
        return Prefetcher(address, self._line_count)
