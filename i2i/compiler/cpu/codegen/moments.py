"""The statistics of an instance norm.

Each thread adds its regions' sums to accumulators of its own. They are compensated float64 sums,
so the result does not depend on which thread ran which task, or on streaming.
"""

import math

from i2i.compiler.cpu.codegen import ir
from i2i.compiler.cpu.codegen.feature_maps import FeatureMap
from i2i.compiler.cpu.codegen.ir import F32, F64, I64, POINTER, Operand, Value, Variable
from i2i.compiler.cpu.codegen.task import Task
from i2i.compiler.cpu.kernels import ClearKernel, Format, NormKernel
from i2i.compiler.cpu.signature import Call
from i2i.compiler.cpu.targets import CACHE_LINE_BYTES


def get_moments_address(call: Call, thread: Operand, image: Operand) -> Value:
    """Return float64 [sum | sum of squares, value | rounding error, columns]."""
    offset = (thread * call.image_count + image) * call.moments_stride
    address: Value = call.moments.convert(POINTER) + offset
    return address


def _two_sum(left: Value, right: Value) -> tuple[Value, Value]:
    """Knuth's TwoSum: return the rounded sum and its exact rounding error."""
    total = left + right
    rounded_right = total - left
    return total, (left - (total - rounded_right)) + (right - rounded_right)


def _get_accumulator_addresses(address: Value, column_count: int) -> list[tuple[Value, Value]]:
    plane_bytes = 8 * column_count
    return [(address + n * plane_bytes, address + (n + 1) * plane_bytes) for n in (0, 2)]


def add_moments(
    address: Value, column_count: int, pixel_count: Operand, region: tuple[Value, Value, Value]
) -> None:
    """`region` is a pivot, and the sum and the sum of squares of the deviations from it."""
    pivot, deviations, squares = (value.convert(F64) for value in region)
    total = ir.multiply_add(pivot, ir.to_value(pixel_count, I64).convert(F64), deviations)
    terms = (total, ir.multiply_add(pivot, total + deviations, squares))
    accumulators = _get_accumulator_addresses(address, column_count)
    for term, (sum_address, error_address) in zip(terms, accumulators, strict=True):
        total, error = _two_sum(ir.load(sum_address, term.type), term)
        ir.store(sum_address, total)
        ir.store(error_address, ir.load(error_address, term.type) + error)


def generate_norm(task: Task, kernel: NormKernel) -> None:
    """Also zeroes the accumulators, for the next norm."""
    call, column_count = task.call, kernel.column_count
    lanes = math.gcd(task.target.lanes, kernel.channels)
    zero = ir.to_value(0, F64 * lanes)
    pixel_count = (call.result.height * call.result.width).convert(F64)
    means, variances = (task.allocate(8 * kernel.channels) for _ in range(2))
    for image in ir.loop(*task.get_range(call.image_count)):
        affine = FeatureMap(Format(kernel.channels), call.result, image).affine
        for channel in ir.loop(0, kernel.channels, lanes):
            totals = [(Variable(zero), Variable(zero)) for _ in range(2)]
            for thread in ir.loop(0, call.thread_count):
                for column in ir.loop(0, column_count, kernel.channels):
                    address = get_moments_address(call, thread, image) + 8 * (column + channel)
                    accumulators = _get_accumulator_addresses(address, column_count)
                    for (total, errors), addresses in zip(totals, accumulators, strict=True):
                        term, term_error = (ir.load(address, zero.type) for address in addresses)
                        total.value, error = _two_sum(total.value, term)
                        errors.value += error + term_error
                        for address in addresses:
                            ir.store(address, zero)
            mean, square = ((total.value + errors.value) / pixel_count for total, errors in totals)
            ir.store(means + 8 * channel, mean)
            ir.store(variances + 8 * channel, ir.maximum(square - mean * mean, 0))
        if kernel.group_size > 1:
            _pool_groups(kernel, means, variances)
        for channel in ir.loop(0, kernel.channels, lanes):
            mean, variance = (ir.load(a + 8 * channel, zero.type) for a in (means, variances))
            gain, bias = (
                ir.load(task.get_weights(name) + 4 * channel, F32 * lanes).convert(F64)
                for name in ("gain", "bias")
            )
            scale = gain / ir.square_root(variance + kernel.epsilon)
            ir.store(affine + 4 * channel, scale.convert(F32))
            ir.store(affine + 4 * (kernel.channels + channel), (bias - mean * scale).convert(F32))


def _pool_groups(kernel: NormKernel, means: Value, variances: Value) -> None:
    """Replace each channel's mean and variance with its group's."""
    size = kernel.group_size
    for first in ir.loop(0, kernel.channels // size * size, size):
        mean, variance = Variable(0, F64), Variable(0, F64)
        for channel in ir.loop(first, first + size):
            mean.value += ir.load(means + 8 * channel, F64)
        mean.value /= size
        for channel in ir.loop(first, first + size):
            deviation = ir.load(means + 8 * channel, F64) - mean.value
            variance.value += ir.load(variances + 8 * channel, F64) + deviation * deviation
        for channel in ir.loop(first, first + size):
            ir.store(means + 8 * channel, mean.value)
            ir.store(variances + 8 * channel, variance.value / size)


def generate_clear(task: Task, _: ClearKernel) -> None:
    call = task.call
    start, end = task.get_range(call.thread_count)
    byte_count = (end - start) * call.image_count * call.moments_stride
    for offset in ir.loop(0, byte_count, CACHE_LINE_BYTES):
        ir.store(get_moments_address(call, start, 0) + offset, ir.to_value(0, F64 * 8))
