"""The address of every tensor, and from that the arguments of every kernel call.

Sizes and addresses may be symbols, so Python and the generated C share one plan.
"""

import functools
import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from numpy.typing import NDArray

from i2i.compiler.cpu.kernels import (
    ClearKernel,
    ConvolutionKernel,
    Kernel,
    NormKernel,
    get_tile_shape,
)
from i2i.compiler.cpu.lowering import Step, Tensor
from i2i.compiler.cpu.signature import (
    MAX_SOURCE_COUNT,
    MAX_TASK_COUNT,
    MOMENT_BYTES,
    Call,
    FeatureMapArguments,
    Weights,
)
from i2i.compiler.cpu.streaming import Pass, Stage
from i2i.compiler.cpu.targets import CACHE_LINE_BYTES
from i2i.compiler.graph import Graph
from i2i.compiler.liveness import assign_buffers
from i2i.compiler.shapes import Size, infer_shapes
from i2i.compiler.symbolic import ceil_divide, maximum, minimum, round_up

# Above this, a model without norms streams, which costs it almost no time.
MAX_UNSTREAMED_BYTES = 2**28
_MAX_TASKS_PER_THREAD = 16
_MIN_TASK_COST = 2**19  # in multiply-adds: about 10 microseconds
_ELEMENT_COST = 16  # of loading and storing one value


class Invocation(NamedTuple):
    """What varies between runs of the same steps."""

    image_count: Size
    height: Size
    width: Size
    thread_count: Size
    input_address: Size
    output_address: Size
    scratch_address: Size


class Linkage(NamedTuple):
    """Where the code and the constants are."""

    functions: Mapping[Kernel, Any]
    locate_array: Callable[[NDArray[Any]], Any]
    workspace_bytes: int  # per thread: the most that any of the kernels needs


def list_kernels(steps: Sequence[Step]) -> list[Kernel]:
    norms: list[Kernel] = [step.norm.kernel for step in steps if step.norm]
    clear: list[Kernel] = [ClearKernel()] if norms else []
    return [*dict.fromkeys([step.kernel for step in steps] + norms + clear)]


class MemoryPlan:
    def __init__(
        self, graph: Graph, passes: Sequence[Pass], invocation: Invocation, linkage: Linkage
    ) -> None:
        self.passes, self._invocation, self._linkage = passes, invocation, linkage
        self._shapes = infer_shapes(graph, invocation.height, invocation.width)
        self.scratch_bytes: Size = 0
        steps = [*dict.fromkeys(stage.step for pass_ in passes for stage in pass_.stages)]
        image_count, thread_count = invocation.image_count, invocation.thread_count

        self._affines = {
            step.result: self.allocate(image_count * (8 * step.result.format.channels))
            for step in steps
            if step.norm
        }
        norms = (kernel for kernel in list_kernels(steps) if isinstance(kernel, NormKernel))
        moments_stride = MOMENT_BYTES * max((norm.column_count for norm in norms), default=0)
        self._moments = self.allocate(thread_count * image_count * moments_stride)
        self._common = Call(
            thread_count=thread_count,
            image_count=image_count,
            workspace=self.allocate(thread_count * linkage.workspace_bytes),
            workspace_stride=linkage.workspace_bytes,
            moments_stride=moments_stride,
        )
        self.fixed_bytes = self.scratch_bytes  # everything but the feature maps

        self._arguments: dict[Hashable, FeatureMapArguments] = {}
        images = {steps[0].sources[0]: invocation.input_address}
        images[passes[-1].stages[-1].step.result] = invocation.output_address
        for tensor, address in images.items():
            row_stride = invocation.width * tensor.format.pixel_bytes
            self._arguments[tensor] = self._describe(tensor, row_stride)._replace(address=address)
        self._place_tensors(steps)

    def allocate(self, byte_count: Size) -> Size:
        """Return the address of a new buffer in the scratch memory."""
        address = self._invocation.scratch_address + self.scratch_bytes
        self.scratch_bytes = self.scratch_bytes + round_up(byte_count, CACHE_LINE_BYTES)
        return address

    def _describe(
        self, tensor: Tensor, row_stride: Size, ring_rows: int = 0
    ) -> FeatureMapArguments:
        height, width, _ = self._shapes[tensor.node]
        return FeatureMapArguments(
            image_stride=row_stride * (ring_rows or height),
            row_stride=row_stride,
            row_mask=ring_rows - 1,
            height=height,
            width=width,
            affine=self._affines.get(tensor, 0),
        )

    def _place_tensors(self, steps: Sequence[Step]) -> None:
        """A ring buffer lives for one pass, so its key is (pass, tensor)."""
        tile_widths: dict[Tensor, set[int]] = {}
        for step in steps:  # a residual is read in whole tiles too
            for tensor in (step.result, *step.sources[1:]):
                tile_widths.setdefault(tensor, set()).add(get_tile_shape(step.kernel)[1])
        accesses, descriptions = [], {}
        for pass_ in self.passes:
            writes = []
            for stage in pass_.stages:
                if (tensor := stage.step.result).format.is_image:
                    continue
                width = self._shapes[tensor.node].width
                widths = (round_up(width, tile_width) for tile_width in sorted(tile_widths[tensor]))
                row_bytes = functools.reduce(maximum, widths) * tensor.format.pixel_bytes
                # With an odd number of cache lines, consecutive rows map to different cache sets.
                line_count = ceil_divide(row_bytes, CACHE_LINE_BYTES) // 2 * 2 + 1
                writes.append((id(pass_), tensor) if stage.ring_rows else tensor)
                descriptions[writes[-1]] = self._describe(
                    tensor, line_count * CACHE_LINE_BYTES, stage.ring_rows
                )
            reads = [source for stage in pass_.stages for source in stage.step.sources]
            accesses.append((reads, writes))
        buffers = assign_buffers(accesses)
        sizes: dict[int, Size] = {}
        for key, buffer in buffers.items():
            sizes[buffer] = maximum(sizes.get(buffer, 0), descriptions[key].image_stride)
        image_count = self._invocation.image_count
        addresses = {buffer: self.allocate(size * image_count) for buffer, size in sizes.items()}
        for key, buffer in buffers.items():
            self._arguments[key] = descriptions[key]._replace(address=addresses[buffer])

    def get_arguments(self, pass_: Pass, tensor: Tensor) -> FeatureMapArguments:
        return self._arguments.get((id(pass_), tensor)) or self._arguments[tensor]

    def build_prologue_calls(self) -> list[Call]:
        if not self._affines:
            return []
        function = self._linkage.functions[ClearKernel()]
        return [self._common._replace(function=function, moments=self._moments)]

    def get_sweep_range(self, pass_: Pass) -> tuple[int, Size]:
        if not pass_.is_streamed:
            return 0, 1
        last = pass_.stages[-1]
        return pass_.first_sweep, ceil_divide(
            self._shapes[last.step.result.node].height, last.row_count
        )

    def build_stage_call(self, pass_: Pass, stage: Stage, sweep: Size) -> Call:
        """The call must be skipped unless `first_row < end_row`."""
        step = stage.step
        first_row, end_row = 0, self._shapes[step.result.node].height
        if pass_.is_streamed:
            start = sweep * stage.row_count + stage.lead
            first_row, end_row = maximum(start, 0), minimum(start + stage.row_count, end_row)
        call = self._build_call(pass_, step)._replace(first_row=first_row, end_row=end_row)
        if stage is not pass_.stages[-1]:
            call = call._replace(moments=0)
        return _split_into_tasks(call, step, maximum(end_row - first_row, 0))

    def build_norm_calls(self, pass_: Pass) -> list[Call]:
        norm = pass_.stages[-1].step.norm
        return [self._build_call(pass_, norm)] if norm else []

    def build_calls(self) -> Iterator[Call]:
        """Yield every call in order. A streamed pass needs concrete image sizes."""
        yield from self.build_prologue_calls()
        for pass_ in self.passes:
            for sweep in range(*self.get_sweep_range(pass_)):
                calls = (self.build_stage_call(pass_, stage, sweep) for stage in pass_.stages)
                yield from (c for c in calls if not pass_.is_streamed or c.first_row < c.end_row)
            yield from self.build_norm_calls(pass_)

    def _build_call(self, pass_: Pass, step: Step) -> Call:
        sources = [self.get_arguments(pass_, tensor) for tensor in step.sources]
        sources += [FeatureMapArguments()] * (MAX_SOURCE_COUNT - len(sources))
        locate_array = self._linkage.locate_array
        return self._common._replace(
            function=self._linkage.functions[step.kernel],
            moments=self._moments,
            sources=tuple(sources),
            result=self.get_arguments(pass_, step.result),
            weights=Weights(
                *(0 if array is None else locate_array(array) for array in step.weights)
            ),
        )


def _split_into_tasks(call: Call, step: Step, row_count: Size) -> Call:
    """More tasks balance the load better, and fewer have less overhead."""
    kernel, thread_count = step.kernel, call.thread_count
    tile_height, tile_width = get_tile_shape(kernel)
    tile_rows = ceil_divide(row_count, tile_height) * call.image_count
    tile_count = tile_rows * ceil_divide(call.result.width, tile_width)
    tiled = kernel if isinstance(kernel, ConvolutionKernel) and kernel.method == "tiled" else None
    weight_count = 0 if step.weights.dense is None else step.weights.dense.size
    tile_cost = weight_count * (1 if tiled else tile_width // tile_height)
    tile_cost += tile_height * tile_width * step.result.format.channels * _ELEMENT_COST
    tiles_per_task = max(
        math.ceil(_MIN_TASK_COST / tile_cost), tiled.min_task_tiles if tiled else 1
    )
    max_count = minimum(thread_count * _MAX_TASKS_PER_THREAD, MAX_TASK_COUNT)
    part_count = maximum(minimum(tile_count // tiles_per_task, max_count), 1)
    # A multiple of the thread count, unless there are fewer parts than threads.
    multiple = minimum(part_count, thread_count)
    part_count = part_count // multiple * multiple
    if not tiled or tile_cost * tiled.min_task_tiles < _MIN_TASK_COST:
        return call._replace(task_count=part_count)
    group_count = maximum(thread_count // part_count, 1)
    return call._replace(task_count=part_count * group_count, column_group_count=group_count)
