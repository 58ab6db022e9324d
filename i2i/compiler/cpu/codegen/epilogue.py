"""Storing a convolution's results. Coordinates are those of its matrix product.

With four phases, (y, x, column) is a channel of one of the result pixels (2y + 0|1, 2x + 0|1).
"""

import math
from collections.abc import Iterator, Sequence

from i2i.compiler.cpu.codegen import ir
from i2i.compiler.cpu.codegen.activations import apply_activation, apply_slope
from i2i.compiler.cpu.codegen.feature_maps import FeatureMap
from i2i.compiler.cpu.codegen.ir import Operand, Value, Variable
from i2i.compiler.cpu.codegen.moments import add_moments, get_moments_address
from i2i.compiler.cpu.codegen.task import Task
from i2i.compiler.cpu.kernels import RGB_LANES, ConvolutionKernel

type Interval = tuple[Operand, Operand]  # start and end


class Epilogue:
    def __init__(self, task: Task, kernel: ConvolutionKernel, image: Operand) -> None:
        self._task, self._kernel, self._image = task, kernel, image
        self.result = FeatureMap(kernel.result, task.call.result, image)
        self.residual = None
        if kernel.residual:
            self.residual = FeatureMap(kernel.residual, task.call.sources[1], image)
        self.width = self.result.width // kernel.phase_scale
        self._lanes = RGB_LANES if kernel.gemm.narrow else kernel.gemm.lanes
        self._pixel_bytes = kernel.phase_scale * kernel.result.pixel_bytes
        self._row_columns = kernel.phase_scale * kernel.result.channels
        self._piece_lanes = math.gcd(self._lanes, self._row_columns)

    def store(self, y: Operand, x: Operand, column: Operand, values: Sequence[Value]) -> None:
        """Store one vector for each pixel from `x` on. Rows have room for whole tiles."""
        if self._kernel.has_bias_before_norm or not self._kernel.result.deferred_norm:
            bias = ir.load(self._task.get_weights("bias") + 4 * column, values[0].type)
            values = [apply_activation(self._kernel.activation, value + bias) for value in values]
        if self._kernel.has_slopes:
            slopes = ir.load(self._task.get_weights("gain") + 4 * column, values[0].type)
            values = [apply_slope(value, slopes) for value in values]
        if residual := self.residual:  # its rows have room too
            pixel, stride = residual.get_address(y, x), residual.format.pixel_bytes
            values = [
                value + residual.load(pixel + index * stride, column, self._lanes)
                for index, value in enumerate(values)
            ]
        for lane, address in self._locate_pieces(y, x, column):
            for index, value in enumerate(values):
                piece = value.shuffle(range(lane, lane + self._piece_lanes))
                self.result.store(address + index * self._pixel_bytes, 0, piece)

    def accumulate_moments(
        self, rows: Interval, pixels: Interval, columns: Interval, vector_count: int
    ) -> None:
        """Add the stored results of a non-empty region, while they are in the L1 cache."""
        if not self._kernel.result.deferred_norm:
            return
        moments = get_moments_address(self._task.call, self._task.thread, self._image)
        pixel_count = (rows[1] - rows[0]) * (pixels[1] - pixels[0])
        with ir.when(~self._task.call.moments.equals(0)):
            for first_column in ir.loop(*columns, vector_count * self._lanes):
                starts = [first_column + index * self._lanes for index in range(vector_count)]
                # Deviations from a pivot, unlike raw squares, stay accurate on flat regions.
                pivots = [self._load(rows[0], pixels[0], column) for column in starts]
                sums, squares = ([Variable(0, pivot.type) for pivot in pivots] for _ in range(2))
                for y in ir.loop(*rows):
                    for x in ir.loop(*pixels):
                        for index, column in enumerate(starts):
                            deviation = self._load(y, x, column) - pivots[index]
                            sums[index].value += deviation
                            squares[index].value += deviation * deviation
                for column, pivot, total, square in zip(starts, pivots, sums, squares, strict=True):
                    add_moments(
                        moments + 8 * column,
                        self._kernel.column_count,
                        pixel_count,
                        (pivot, total.value, square.value),
                    )

    def _load(self, y: Operand, x: Operand, column: Operand) -> Value:
        addresses = (address for _, address in self._locate_pieces(y, x, column))
        return ir.concatenate([self.result.load_stored(a, 0, self._piece_lanes) for a in addresses])

    def _locate_pieces(
        self, y: Operand, x: Operand, column: Operand
    ) -> Iterator[tuple[int, Value]]:
        """Yield (first lane, address) for each part of a vector that lies in one result row."""
        for lane in range(0, self._lanes, self._piece_lanes):
            row, offset = y, column + lane
            if self._kernel.phase_count > 1:
                row, offset = 2 * y + offset // self._row_columns, offset % self._row_columns
            address = self.result.get_address(row) + offset * self._kernel.result.element_bytes
            yield lane, address + x * self._pixel_bytes
