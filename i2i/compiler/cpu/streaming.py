"""The order of the steps, given which tensors are kept whole.

Every other tensor streams: in each sweep, a few of its rows are produced into a ring buffer just
ahead of their consumers. A norm needs its whole tensor before any of it can be read, so the
streamed tensors that lead to a norm are recomputed for each later pass.
"""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction

from i2i.compiler.cpu.kernels import ConvolutionKernel, ResizeKernel, get_tile_shape
from i2i.compiler.cpu.lowering import Step, Tensor

# Taller sweeps have more parallelism, and shorter ones need less memory.
_TILE_ROWS_PER_SWEEP = (4, 1)


@dataclass(frozen=True)
class Stage:
    """A step that produces `row_count` more rows in each sweep."""

    step: Step
    row_count: int
    lead: int  # how many rows it is ahead of the last stage
    ring_rows: int  # a power of two; 0 if the result is kept whole


@dataclass(frozen=True)
class Pass:
    """Produces one tensor, or only its norm, from tensors that are kept whole."""

    stages: list[Stage]

    @property
    def is_streamed(self) -> bool:
        return any(stage.ring_rows for stage in self.stages)

    @property
    def first_sweep(self) -> int:
        return -max(math.ceil(stage.lead / stage.row_count) for stage in self.stages)


def schedule_whole(steps: Sequence[Step]) -> list[Pass]:
    return [Pass([Stage(step, 1, 0, 0)]) for step in steps]


def enumerate_streamed_schedules(steps: Sequence[Step]) -> Iterator[list[Pass]]:
    """Yield schedules from the fastest to the smallest. The largest tensors stream first."""
    sizes = {
        step.result: step.result.format.pixel_bytes * step.result.scale**2 for step in steps[:-1]
    }
    limits = sorted({Fraction(0), *sizes.values()}, reverse=True)[1:]
    # Without norms nothing is recomputed, so keeping a tensor has no benefit.
    for limit in limits if any(step.norm for step in steps) else limits[-1:]:
        kept = {steps[-1].result} | {tensor for tensor, size in sizes.items() if size <= limit}
        for tile_rows in _TILE_ROWS_PER_SWEEP:
            yield [
                _build_pass(steps[: index + 1], kept, tile_rows)
                for index, step in enumerate(steps)
                if step.norm or step.result in kept
            ]


def _build_pass(steps: Sequence[Step], kept: Collection[Tensor], tile_rows: int) -> Pass:
    """Return the pass for the last of `steps`."""
    needed = [steps[-1]]  # in reverse order
    for step in reversed(steps[:-1]):
        if step.result not in kept and any(step.result in other.sources for other in needed):
            needed.append(step)
    periods = (int(get_tile_shape(step.kernel)[0] / step.result.scale) for step in needed)
    image_rows = math.lcm(*periods) * tile_rows
    stages: list[Stage] = []
    for step in needed:
        windows = [*_find_read_windows(step.result, stages)] or [(0, 0)]
        tile_height, row_count = get_tile_shape(step.kernel)[0], int(image_rows * step.result.scale)
        lead = math.ceil(max(end for _, end in windows) / tile_height) * tile_height
        live_rows = lead + row_count - min(start for start, _ in windows)
        ring_rows = 0 if step.result in kept else 1 << (live_rows - 1).bit_length()
        stages.append(Stage(step, row_count, lead, ring_rows))
    return Pass(stages[::-1])


def _find_read_windows(tensor: Tensor, stages: Sequence[Stage]) -> Iterator[tuple[int, int]]:
    """For each consumer after a sweep, yield the first row that it will read again, and the end
    of the rows that it has read. Like leads, both are relative to the last stage's progress.
    """
    for stage in stages:
        kernel = stage.step.kernel
        position = stage.lead * tensor.scale / stage.step.result.scale
        for index in (index for index, other in enumerate(stage.step.sources) if other is tensor):
            before = after = 0
            if isinstance(kernel, ConvolutionKernel) and index == 0:
                before, after = kernel.window.pads
                if kernel.padding == "reflect":  # a tile that overhangs the bottom reads upwards
                    after = max(before, after)  # and the top reads downwards
                    before = after + kernel.tile_shape[0] * kernel.window.stride
            elif isinstance(kernel, ResizeKernel):
                before = after = 1 + math.ceil(tensor.scale / stage.step.result.scale)
            yield math.floor(position - before), math.ceil(position + after)
