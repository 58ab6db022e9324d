"""A memory plan as a program for a small register machine, which an exported runtime interprets.

It is the fused engine's plan, on symbolic sizes. A model with norms has a thousand calls in its
streamed schedules, which as source code would take long to compile.

The registers are 64-bit integers: the fields of `Invocation`, then `constants`, then temporaries.
An instruction is (operation, target, left, right), where `left` and `right` index registers:

    an arithmetic operation  registers[target] = operation(left, right); no dividend is negative
    "allocate"               the plan needs `left` bytes of scratch memory; a dry run ends here
    "call"                   if left < right, enqueue the registers that calls[target] indexes
    "jump"                   if left < right, continue at instructions[target]
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from i2i.compiler.cpu.memory_plan import Invocation, Linkage, MemoryPlan
from i2i.compiler.cpu.signature import Call, flatten_record
from i2i.compiler.cpu.streaming import Pass
from i2i.compiler.graph import Graph
from i2i.compiler.shapes import Size
from i2i.compiler.symbolic import Symbol

OPERATIONS = ("+", "-", "*", "/", "maximum", "minimum", "allocate", "call", "jump")


class PlanProgram(NamedTuple):
    constants: list[Any]  # integers, and the addresses as the `Linkage` gave them
    register_count: int
    instructions: NDArray[np.int32]  # [count, 4]; an operation is its index in OPERATIONS
    calls: NDArray[np.int32]  # [count, CALL_WORD_COUNT]


def build_plan_program(graph: Graph, passes: Sequence[Pass], linkage: Linkage) -> PlanProgram:
    """Return the program that translates one image."""
    recorder = _Recorder()
    plan = MemoryPlan(graph, passes, recorder.invocation._replace(image_count=1), linkage)
    recorder.instructions.append(("allocate", 0, plan.scratch_bytes, 0))
    for call in plan.build_prologue_calls():
        recorder.record_call(call)
    for pass_ in passes:
        start, end = plan.get_sweep_range(pass_)
        sweep = recorder.record_assignment("+", start, 0) if pass_.is_streamed else start
        # The body runs at least once, so later passes may reuse the values that it computes.
        body_index = len(recorder.instructions)
        for stage in pass_.stages:
            call = plan.build_stage_call(pass_, stage, sweep)
            recorder.record_call(call, call.first_row, call.end_row)
        if pass_.is_streamed:
            recorder.instructions += [("+", sweep, sweep, 1), ("jump", body_index, sweep, end)]
        for call in plan.build_norm_calls(pass_):
            recorder.record_call(call)
    return recorder.assign_registers()


class _Recorder:
    def __init__(self) -> None:
        self.invocation = Invocation(*(Symbol(name, self._record) for name in Invocation._fields))
        self.instructions: list[tuple[str, Size, Size, Size]] = []
        self._calls: list[list[Size]] = []
        self._results: dict[tuple[str, Size, Size], Symbol] = {}

    def record_assignment(self, operation: str, left: Size, right: Size) -> Symbol:
        result = Symbol(operation, self._record)
        self.instructions.append((operation, result, left, right))
        return result

    def record_call(self, call: Call, first_row: Size = 0, end_row: Size = 1) -> None:
        self.instructions.append(("call", len(self._calls), first_row, end_row))
        self._calls.append(flatten_record(call))

    def assign_registers(self) -> PlanProgram:
        operands = [operand for _, _, *pair in self.instructions for operand in pair]
        operands += [word for call in self._calls for word in call]
        constants = [*dict.fromkeys(value for value in operands if not isinstance(value, Symbol))]
        temporaries = (target for _, target, *_ in self.instructions if isinstance(target, Symbol))
        values = dict.fromkeys([*self.invocation, *constants, *temporaries])
        registers = {value: index for index, value in enumerate(values)}
        instructions = [
            (
                OPERATIONS.index(operation),
                registers[target] if isinstance(target, Symbol) else target,
                registers[left],
                registers[right],
            )
            for operation, target, left, right in self.instructions
        ]
        calls = [[registers[word] for word in call] for call in self._calls]
        return PlanProgram(
            constants, len(registers), np.array(instructions, np.int32), np.array(calls, np.int32)
        )

    def _record(self, operation: str, left: Size, right: Size) -> Symbol:
        if (key := (operation, left, right)) not in self._results:
            self._results[key] = self.record_assignment(*key)
        return self._results[key]
