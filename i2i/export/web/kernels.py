"""A model as the files that page/kernel-runner.js runs: WebAssembly kernels, weights and a plan."""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from i2i.compiler.cpu.codegen.scheduler import POOL_BYTES
from i2i.compiler.cpu.kernels import ConvolutionKernel
from i2i.compiler.cpu.lowering import DEFAULT_SIZE, Lowering, Step
from i2i.compiler.cpu.memory_plan import MAX_UNSTREAMED_BYTES, Invocation, Linkage, list_kernels
from i2i.compiler.cpu.objects import trace_kernel
from i2i.compiler.cpu.signature import CALL_WORD_COUNT
from i2i.compiler.cpu.streaming import Pass, enumerate_streamed_schedules, schedule_whole
from i2i.compiler.cpu.targets import CACHE_LINE_BYTES, WASM, WASM_RELAXED
from i2i.compiler.cpu.wasm import compile_wasm_module
from i2i.compiler.graph import Graph
from i2i.compiler.symbolic import round_up
from i2i.export.plan_programs import OPERATIONS, build_plan_program
from i2i.export.web import file_names

_FIRST_WEIGHT_ADDRESS = 2**16  # so that no address is null, or wraps around at a negative offset
_MAX_UNSTREAMED_NORM_BYTES = 2**30  # higher than without norms, because streaming then recomputes


class _WeightFile:
    """Places arrays in the module's memory, and stores what the browser needs to recreate them.

    Winograd's weights are up to 9 times as large as the filters that they are computed from. For
    them, the file holds a [points, taps] matrix and the [taps, columns] filters that it multiplies.
    """

    def __init__(self, steps: Sequence[Step]) -> None:
        self.data = bytearray()
        self.segments: list[dict[str, int]] = []  # in the order of `data`
        self.end_address = _FIRST_WEIGHT_ADDRESS
        self._addresses: dict[int, int] = {}
        self._matrices = {
            id(step.weights.dense): _compute_transform_matrix(step.kernel)
            for step in steps
            if isinstance(step.kernel, ConvolutionKernel)
            and step.kernel.span > 1
            and not step.kernel.window.merges_phases  # packing alters these after the transform
        }

    def locate_array(self, array: NDArray[Any]) -> int:
        if id(array) not in self._addresses:
            self._addresses[id(array)] = self.end_address
            self._append_segment(array)
            self.end_address += round_up(array.nbytes, CACHE_LINE_BYTES)
        return self._addresses[id(array)]

    def _append_segment(self, array: NDArray[Any]) -> None:
        segment = {"address": self.end_address, "length": array.nbytes // 4}
        if (matrix := self._matrices.get(id(array))) is None:
            self.data += array.tobytes()
        else:
            filters = np.linalg.pinv(matrix.astype(np.float64)) @ array.reshape(len(matrix), -1)
            self.data += matrix.tobytes() + filters.astype(np.float32).tobytes()
            segment["pointCount"], segment["tapCount"] = matrix.shape
        self.segments.append(segment)


def _compute_transform_matrix(kernel: ConvolutionKernel) -> NDArray[np.float32]:
    size = kernel.window.size
    unit_filters = np.eye(size**2, dtype=np.float32).reshape(-1, size, size)
    return kernel.transform.transform_weights(unit_filters).reshape(size**2, -1).T


def compile_kernel_files(graph: Graph) -> dict[str, bytes]:
    """Return the contents by file name."""
    lowering = Lowering(graph, WASM)
    steps = lowering.lower("uint8", lowering.select_spans(*DEFAULT_SIZE))
    kernels, weights = list_kernels(steps), _WeightFile(steps)
    linkage = Linkage(
        {kernel: index for index, kernel in enumerate(kernels)},  # in the function table
        weights.locate_array,
        max(trace_kernel(kernel, WASM).workspace_bytes for kernel in kernels),
    )

    def serialize_plan(passes: Sequence[Pass]) -> dict[str, Any]:
        plan = build_plan_program(graph, passes, linkage)
        instructions, calls = plan.instructions.tolist(), plan.calls.tolist()
        return {"constants": plan.constants, "instructions": instructions, "calls": calls}

    whole_plan = serialize_plan(schedule_whole(steps))
    streamed_plans = [*map(serialize_plan, enumerate_streamed_schedules(steps))]
    has_norms = any(step.norm for step in steps)
    program = {
        "kernelCount": len(kernels),
        "callWordCount": CALL_WORD_COUNT,
        "poolBytes": POOL_BYTES,
        "budgetBytes": _MAX_UNSTREAMED_NORM_BYTES if has_norms else MAX_UNSTREAMED_BYTES,
        "invocationFields": Invocation._fields,
        "operations": OPERATIONS,
        "wholePlan": whole_plan,
        "weightFileBytes": len(weights.data),
        "weightSegments": weights.segments,
        "weightEndAddress": weights.end_address,
    }
    return {
        file_names.MODULE: compile_wasm_module(kernels, WASM),
        file_names.RELAXED_MODULE: compile_wasm_module(kernels, WASM_RELAXED),
        file_names.PROGRAM: json.dumps(program, separators=(",", ":")).encode(),
        file_names.STREAMED_PLANS: json.dumps(streamed_plans, separators=(",", ":")).encode(),
        file_names.WEIGHTS: bytes(weights.data),
    }
