"""The kernels whose result has another size than their source: resizing and edge padding."""

from i2i.compiler.cpu.codegen import ir
from i2i.compiler.cpu.codegen.elementwise import (
    load_rgb_constants,
    loop_channels,
    loop_rgb_pixels,
    loop_rows,
)
from i2i.compiler.cpu.codegen.ir import F32, Value
from i2i.compiler.cpu.codegen.task import Task
from i2i.compiler.cpu.kernels import ExtendKernel, ResizeKernel
from i2i.compiler.sampling import Sampling


def generate_extend(task: Task, kernel: ExtendKernel) -> None:
    for y, (source,), result in loop_rows(task, [kernel.source], kernel.result):
        source_y = ir.minimum(y, source.height - 1)
        for x, count in loop_rgb_pixels(source.width):
            pixels = source.load_rgb_pixels(source.get_address(source_y, x), count)
            scale, shift = (load_rgb_constants(task, row, count) for row in (0, 1))
            result.store(result.get_address(y, x), 0, ir.multiply_add(pixels, scale, shift))
        edge = result.load(result.get_address(y, source.width - 1), 0, kernel.result.channels)
        for x in ir.loop(source.width, result.width):
            result.store(result.get_address(y, x), 0, edge)


def _locate_samples(
    sampling: Sampling, index: Value, source_size: Value, result_size: Value
) -> tuple[list[Value], Value]:
    """Return the one or two source indices for `index`, and the weight of the second."""
    numerator, denominator = sampling.compute_position(index, source_size, result_size)
    numerator = ir.clamp(numerator, 0, (source_size - 1) * denominator)
    first = numerator // denominator
    weight = (numerator - first * denominator).convert(F32) / denominator.convert(F32)
    indices = [first] if sampling.rounding else [first, ir.minimum(first + 1, source_size - 1)]
    return indices, weight


def _interpolate(values: list[Value], weight: Value) -> Value:
    first, last = values[0], values[-1]
    return first if first is last else ir.multiply_add(last - first, weight, first)


def generate_resize(task: Task, kernel: ResizeKernel) -> None:
    for y, (source,), result in loop_rows(task, [kernel.source], kernel.result):
        rows, row_weight = _locate_samples(kernel.sampling, y, source.height, result.height)
        for x in ir.loop(0, result.width):
            columns, column_weight = _locate_samples(kernel.sampling, x, source.width, result.width)
            pixels = [[source.get_address(row, column) for column in columns] for row in rows]
            for channel, lanes in loop_channels(kernel.result.channels, task.target.lanes):
                values = [
                    _interpolate([source.load(p, channel, lanes) for p in row], column_weight)
                    for row in pixels
                ]
                result.store(result.get_address(y, x), channel, _interpolate(values, row_weight))
