"""The pointwise kernel, which also writes the output image, and the one that concatenates."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from i2i.compiler.cpu.codegen import ir
from i2i.compiler.cpu.codegen.activations import apply_activation, apply_slope
from i2i.compiler.cpu.codegen.feature_maps import FeatureMap
from i2i.compiler.cpu.codegen.ir import Operand, Value
from i2i.compiler.cpu.codegen.task import Task
from i2i.compiler.cpu.kernels import RGB_LANES, ConcatKernel, Format, PointwiseKernel

_RGB_PIXELS_PER_ITERATION = 4
_MAX_UNROLLED_VECTORS = 4


def loop_channels(channel_count: int, lanes: int) -> Iterator[tuple[Operand, int]]:
    """Yield (first channel, lanes) for vectors that cover `channel_count` channels exactly."""
    step = _MAX_UNROLLED_VECTORS * lanes
    unrolled_end = channel_count // step * step
    for first in ir.loop(0, unrolled_end, step):
        yield from ((first + offset, lanes) for offset in range(0, step, lanes))
    for first in range(unrolled_end, channel_count, lanes):
        yield first, min(lanes, channel_count - first)


def loop_rows(
    task: Task, source_formats: Sequence[Format], result_format: Format
) -> Iterator[tuple[Value, list[FeatureMap], FeatureMap]]:
    """Yield (row of the result, sources, result) for each row of this task."""
    call = task.call
    row_count = call.end_row - call.first_row
    for index in ir.loop(*task.get_range(call.image_count * row_count)):
        image = index // row_count
        sources = [
            FeatureMap(*pair, image) for pair in zip(source_formats, call.sources, strict=False)
        ]
        yield (
            call.first_row + index % row_count,
            sources,
            FeatureMap(result_format, call.result, image),
        )


def loop_rgb_pixels(width: Value) -> Iterator[tuple[Value, int]]:
    """Yield (first pixel, pixel count) for vectors that cover `width` pixels exactly."""
    vectorized_end = width // _RGB_PIXELS_PER_ITERATION * _RGB_PIXELS_PER_ITERATION
    for x in ir.loop(0, vectorized_end, _RGB_PIXELS_PER_ITERATION):
        yield x, _RGB_PIXELS_PER_ITERATION
    for x in ir.loop(vectorized_end, width):
        yield x, 1


def load_rgb_constants(task: Task, row: int, pixel_count: int) -> Value:
    """Load a row of the weights' `bias`, repeated for `pixel_count` pixels."""
    vector = ir.load(task.get_weights("bias") + 4 * RGB_LANES * row, ir.F32 * RGB_LANES)
    return vector.shuffle([*range(RGB_LANES)] * pixel_count)


def _evaluate(
    kernel: PointwiseKernel, inputs: list[Value], load_constants: Callable[[int], Value]
) -> Value:
    registers, constants = [*inputs], map(load_constants, itertools.count())
    for operation, operands in kernel.instructions:
        left, right = registers[operands[0]], registers[operands[-1]]
        match operation:
            case "add":
                value = left + right
            case "multiply":
                value = left * right
            case "divide":  # 0 / 0 in a padding channel would survive a product with zero
                value = ir.select(next(constants) > 0, left / right, 0)
            case "maximum":
                value = ir.maximum(left, right)
            case "minimum":
                value = ir.minimum(left, right)
            case "affine":
                value = ir.multiply_add(left, next(constants), next(constants))
            case "prelu":
                value = apply_slope(left, next(constants))
            case _:
                value = apply_activation(operation, left)
        registers.append(value)
    return registers[-1 if kernel.instructions else 0]


def generate_pointwise(task: Task, kernel: PointwiseKernel) -> None:
    def load_constants(channel: Operand, lanes: int, row: int) -> Value:
        address = task.get_weights("bias") + 4 * kernel.result.channels * row + 4 * channel
        return ir.load(address, ir.F32 * lanes)

    for y, sources, result in loop_rows(task, kernel.sources, kernel.result):
        if kernel.result.is_image:
            for x, count in loop_rgb_pixels(result.width):
                pixels = _compute_output_pixels(task, kernel, sources, y, x, count)
                result.store_rgb_pixels(result.get_address(y, x), pixels)
            continue
        for x in ir.loop(0, result.width):
            for channel, lanes in loop_channels(kernel.result.channels, task.target.lanes):
                inputs = [s.load(s.get_address(y, x), channel, lanes) for s in sources]
                value = _evaluate(kernel, inputs, partial(load_constants, channel, lanes))
                result.store(result.get_address(y, x), channel, value)


def _compute_output_pixels(
    task: Task, kernel: PointwiseKernel, sources: list[FeatureMap], y: Value, x: Value, count: int
) -> Value:
    loaded = [source.load_rgb_pixels(source.get_address(y, x), count) for source in sources]
    inputs = [source.activate(value) for source, value in zip(sources, loaded, strict=True)]
    value = _evaluate(kernel, inputs, lambda row: load_rgb_constants(task, row, count))
    if not kernel.masked:
        return value
    image, logits = inputs[-1], loaded[0].shuffle(lane | 3 for lane in range(count * RGB_LANES))
    return image + apply_activation("tanh", logits) * (value - image)


def generate_concat(task: Task, kernel: ConcatKernel) -> None:
    padding_lanes = math.gcd(kernel.result.channels, 16)
    for y, sources, result in loop_rows(task, kernel.sources, kernel.result):
        for x in ir.loop(0, result.width):
            pixel, offset = result.get_address(y, x), 0
            if sum(kernel.channel_counts) < kernel.result.channels:
                zeros = ir.to_value(0, ir.F32 * padding_lanes)
                result.store(pixel, kernel.result.channels - padding_lanes, zeros)
            for source, channel_count in zip(sources, kernel.channel_counts, strict=True):
                for channel, lanes in loop_channels(channel_count, task.target.lanes):
                    value = source.load(source.get_address(y, x), channel, lanes)
                    result.store(
                        pixel, offset + channel, apply_activation(kernel.activation, value)
                    )
                offset += channel_count
