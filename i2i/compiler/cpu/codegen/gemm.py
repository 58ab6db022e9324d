"""The register tile of a matrix product, in each precision."""

import itertools

from i2i.compiler.cpu.codegen import ir
from i2i.compiler.cpu.codegen.ir import F16, F32, I8, I16, I32, Operand, Value, Variable
from i2i.compiler.cpu.codegen.prefetch import Prefetcher
from i2i.compiler.cpu.codegen.task import Task
from i2i.compiler.cpu.kernels import OPERAND_BYTES, RGB_LANES, ConvolutionKernel, Gemm
from i2i.compiler.cpu.targets import NEON, Target

UNROLL_STEPS = 4
_WORD_TYPES = {"fp32": F32, "fp16": F16, "bf16": I32, "int8": I32}
_ACCUMULATOR_TYPES = {"fp32": F32, "fp16": F16, "bf16": F32, "int8": I32}


def count_iterations(gemm: Gemm) -> int:
    """Return how often one `RegisterTile.accumulate` advances its prefetchers."""
    return max(gemm.step_count // UNROLL_STEPS, 1)


def store_operand(
    task: Task, kernel: ConvolutionKernel, pixel: Value, channel: Operand, value: Value
) -> None:
    """Round the float32 `value` to the precision of the matrix product, and store it."""
    precision = kernel.gemm.precision
    if precision == "fp16":
        value = value.convert(F16)
    elif precision == "bf16":
        value = ((value.reinterpret(I32) + 0x8000) >> 16).convert(I16)
    elif precision == "int8":
        parameters = task.get_weights("input_quantization") + 4 * channel
        scale = ir.load(parameters, value.type)
        zero_point = ir.load(parameters + 4 * kernel.source.channels, value.type)
        value = ir.clamp(value * scale + zero_point, 0, 255).convert(I32).convert(I8)
        value = value + -128 if task.target.has_signed_int8_inputs else value
    ir.store(pixel + channel * OPERAND_BYTES[precision], value)


def _multiply_accumulate(
    target: Target, precision: str, accumulator: Value, inputs: Value, weights: Value
) -> Value:
    """`inputs` and `weights` have one word per lane of `accumulator`."""
    if target.portable and precision != "fp32":
        return _expand_instruction(target, precision, accumulator, inputs, weights)
    if precision in ("fp32", "fp16"):
        return ir.multiply_add(inputs, weights, accumulator)
    bits = 32 * accumulator.type.lanes
    if precision == "bf16":
        name, element = f"llvm.x86.avx512bf16.dpbf16ps.{bits}", ir.BF16
    elif target.is_arm:
        name, element = "llvm.aarch64.neon.sdot.v4i32.v16i8", I8
        inputs, weights = weights, inputs  # only the last operand can be a lane of a register
    else:
        name, element = f"llvm.x86.avx512.vpdpbusd.{bits}", I8  # also selects AVX-VNNI's encoding
    operands = (inputs.reinterpret(element), weights.reinterpret(element))
    return ir.call(name, accumulator.type, accumulator, *operands)


def _expand_instruction(
    target: Target, precision: str, accumulator: Value, inputs: Value, weights: Value
) -> Value:
    if precision == "fp16":
        operands = (value.convert(F32) for value in (inputs, weights, accumulator))
        return ir.multiply_add(*operands).convert(F16)
    if precision == "bf16":
        for shift in (0, 16):
            left, right = ((word >> shift << 16).reinterpret(F32) for word in (inputs, weights))
            accumulator = ir.multiply_add(left, right, accumulator)
        return accumulator

    def extract_byte(words: Value, shift: int, signed: bool) -> Value:
        sign_bit = 128 if signed else 0
        return ((words >> shift) + sign_bit & 255) - sign_bit

    for shift in (0, 8, 16, 24):
        left = extract_byte(inputs, shift, target.has_signed_int8_inputs)
        accumulator += left * extract_byte(weights, shift, True)
    return accumulator


def _sum_lanes(vectors: list[Value]) -> Value:
    """Return the sums of up to four `vectors`, as four lanes."""
    while (lanes := vectors[0].type.lanes) > RGB_LANES:
        low, high = range(lanes // 2), range(lanes // 2, lanes)
        vectors = [vector.shuffle(low) + vector.shuffle(high) for vector in vectors]
    vectors = vectors + [ir.to_value(0, F32 * RGB_LANES)] * (RGB_LANES - len(vectors))

    def add_pairs(left: Value, right: Value) -> Value:
        return left.shuffle((0, 2, 4, 6), right) + left.shuffle((1, 3, 5, 7), right)

    return add_pairs(add_pairs(*vectors[:2]), add_pairs(*vectors[2:]))


class RegisterTile:
    """Accumulates `gemm.pixel_count` pixels by `gemm.block_columns` output columns.

    `column` is the first column's index in the weights, which are [panels, taps, steps, columns].
    """

    def __init__(
        self, task: Task, gemm: Gemm, column: Operand, tap_count: int, prefetchers: list[Prefetcher]
    ) -> None:
        self._task, self._gemm, self._column, self._prefetchers = task, gemm, column, prefetchers
        self._word = _WORD_TYPES[gemm.precision]
        self._weight_step_bytes = gemm.panel_columns * gemm.step_bytes
        self._panel_bytes = tap_count * gemm.step_count * self._weight_step_bytes
        panel_index = column // (RGB_LANES if gemm.narrow else gemm.panel_columns)
        self._weights = task.get_weights("dense") + panel_index * self._panel_bytes
        accumulator_type = _ACCUMULATOR_TYPES[gemm.precision] * gemm.lanes
        initial_values = (
            self._load_columns("accumulator_offsets", I32)
            if gemm.precision == "int8"
            else [ir.to_value(0, accumulator_type)] * gemm.vector_count
        )
        self._accumulators = [[*map(Variable, initial_values)] for _ in range(gemm.pixel_count)]

    def accumulate(self, inputs: Value, pixel_stride: int, tap: Operand = 0) -> None:
        """Add the products of one tap, whose operands for each pixel are `pixel_stride` apart."""
        step_count = self._gemm.step_count
        weights = self._weights + tap * (step_count * self._weight_step_bytes)

        def emit_steps(first: Operand, count: int) -> None:
            first_input = ir.pin_value(inputs + first * self._gemm.step_bytes)
            pixels = [first_input + index * pixel_stride for index in range(self._gemm.pixel_count)]
            self._emit_steps(pixels, ir.pin_value(weights + first * self._weight_step_bytes), count)

        unroll = min(UNROLL_STEPS, step_count)
        remainder = step_count % unroll
        for step in ir.loop(0, step_count - remainder, unroll):
            for prefetcher in self._prefetchers:
                prefetcher.advance()
            emit_steps(step, unroll)
        emit_steps(step_count - remainder, remainder)

    def get_results(self) -> list[list[Value]]:
        """Return float32 vectors, by pixel."""
        pixels = [[variable.value.convert(F32) for variable in row] for row in self._accumulators]
        if self._gemm.narrow:
            return [[_sum_lanes(row)] for row in pixels]
        if self._gemm.precision == "int8":
            scales = self._load_columns("output_scales", F32)
            return [[a * b for a, b in zip(row, scales, strict=True)] for row in pixels]
        return pixels

    def _load_columns(self, name: str, element: ir.Type) -> list[Value]:
        address, lanes = self._task.get_weights(name) + 4 * self._column, self._gemm.lanes
        offsets = range(0, 4 * self._gemm.block_columns, 4 * lanes)
        return [ir.load(address + offset, element * lanes) for offset in offsets]

    def _emit_steps(self, pixels: list[Value], weights: Value, count: int) -> None:
        gemm, target, vector_type = self._gemm, self._task.target, self._word * self._gemm.lanes
        # NEON multiplies by one lane of a register, so one load serves several steps.
        uses_lanes = target.name == NEON.name and count == UNROLL_STEPS and not gemm.narrow
        words = [ir.load(pixel, self._word * count) for pixel in pixels] if uses_lanes else []
        for step in range(count):
            vectors = []
            for index in range(gemm.vector_count):
                panel, column = divmod(
                    index * (1 if gemm.narrow else gemm.lanes), gemm.panel_columns
                )
                offset = step * self._weight_step_bytes + column * gemm.step_bytes
                vectors.append(ir.load(weights + (panel * self._panel_bytes + offset), vector_type))
            for index, pixel, accumulators in zip(itertools.count(), pixels, self._accumulators):
                if uses_lanes:
                    inputs = words[index].shuffle([step] * gemm.lanes)
                else:
                    loaded_type = vector_type if gemm.narrow else self._word
                    inputs = ir.load(pixel + step * gemm.step_bytes, loaded_type)
                    inputs = ir.to_value(inputs, vector_type)
                for accumulator, vector in zip(accumulators, vectors, strict=True):
                    total = _multiply_accumulate(
                        target, gemm.precision, accumulator.value, inputs, vector
                    )
                    accumulator.value = ir.pin_value(total)
