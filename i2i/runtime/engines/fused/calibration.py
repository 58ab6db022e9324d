"""The range of each matrix product's inputs, which int8 must cover. The fp32 kernels measure it."""

from collections.abc import Iterator

import numpy as np

from i2i.bundled import list_sample_images
from i2i.compiler.cpu.lowering import Lowering, Step
from i2i.compiler.cpu.memory_plan import Invocation
from i2i.compiler.cpu.packing import ChannelRanges, allocate_aligned
from i2i.compiler.cpu.signature import flatten_record
from i2i.compiler.cpu.streaming import schedule_whole
from i2i.compiler.cpu.targets import Target
from i2i.compiler.fusion import FusedGroup
from i2i.compiler.graph import Graph, Node
from i2i.compiler.shapes import infer_shapes
from i2i.images import ImageArray, read_image, resize_image
from i2i.model.layers import FloatArray
from i2i.runtime.engines.fused.program import Program
from i2i.runtime.engines.fused.thread_pool import ThreadPool

_HEADROOM = 1.1
_SIZE = 256


def generate_images() -> Iterator[ImageArray]:
    """Yield each sample photo, its channels rotated, its negative, and a mirrored close-up."""
    center = slice(_SIZE // 4, -_SIZE // 4)
    for index, path in enumerate(list_sample_images()):
        photo = resize_image(read_image(path).rgb, _SIZE, _SIZE)
        close_up = resize_image(photo[center, center], _SIZE, _SIZE)[:, ::-1]
        yield from (photo, np.roll(photo, 1 + index % 2, axis=2), 255 - photo, close_up)


def measure_ranges(graph: Graph, target: Target, thread_count: int) -> dict[Node, ChannelRanges]:
    """Return the ranges by each group's `convolved` node."""
    lowering, shapes = Lowering(graph, target), infer_shapes(graph, _SIZE, _SIZE)
    probes: dict[Step, FusedGroup] = {}
    spans = lowering.select_spans(_SIZE, _SIZE)
    steps = lowering.lower("uint8", spans, lambda group, step: probes.update({step: group}))
    program, passes = Program(lowering, steps, thread_count), schedule_whole(steps)
    pool = ThreadPool(target, thread_count)
    image, output = np.empty((2, _SIZE, _SIZE, 3), np.uint8)
    invocation = Invocation(1, _SIZE, _SIZE, thread_count, image.ctypes.data, output.ctypes.data, 0)
    scratch = allocate_aligned(program.plan_memory(passes, invocation).scratch_bytes)
    plan = program.plan_memory(passes, invocation._replace(scratch_address=scratch.ctypes.data))

    statistics: dict[FusedGroup, list[FloatArray]] = {group: [] for group in probes.values()}
    for image[:] in generate_images():
        calls = plan.build_prologue_calls()
        for step, pass_ in zip(steps, passes, strict=True):
            calls += [
                plan.build_stage_call(pass_, pass_.stages[0], 0),
                *plan.build_norm_calls(pass_),
            ]
            if not (group := probes.get(step)):
                continue
            pool.run(np.array([flatten_record(call) for call in calls], np.int64))
            calls.clear()
            stored = plan.get_arguments(pass_, step.result)
            strides = (stored.row_stride, step.result.format.pixel_bytes, 4)
            shape = (stored.height, stored.width, shapes[group.source].channels)
            offset = stored.address - scratch.ctypes.data
            values: FloatArray = np.ndarray(shape, np.float32, scratch, offset, strides)
            summary = np.stack(
                [reduce(reduce(values, 0), 0) for reduce in (np.min, np.max, np.mean)]
            )
            is_rescaled = group.signed and group.depthwise_weights is None  # the probe precedes it
            statistics[group].append(summary * 2 - 1 if is_rescaled else summary)
    return {
        group.convolved: _merge_statistics(*np.stack(rows, 1)) for group, rows in statistics.items()
    }


def _merge_statistics(lows: FloatArray, highs: FloatArray, means: FloatArray) -> ChannelRanges:
    low, high = np.minimum(lows.min(0), 0), np.maximum(highs.max(0), 0)
    # A channel that is inactive during calibration would saturate on other inputs.
    high = np.maximum(high, np.median(high) / 2 + 1e-6)
    low = np.minimum(low, np.median(low) / 2)
    return ChannelRanges(low * _HEADROOM, high * _HEADROOM, means.mean(0))
