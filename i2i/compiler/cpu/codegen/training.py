"""Winograd 3x3 convolutions for training: batches of float32 NHWC, and a gradient for the weights.

Each thread takes a block of tiles through both transforms and the product, so it stays in cache.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from i2i.compiler.cpu.codegen import ir
from i2i.compiler.cpu.codegen.ir import F32, I64, POINTER, Operand, Value, Variable
from i2i.compiler.cpu.targets import CACHE_LINE_BYTES, Target
from i2i.compiler.cpu.winograd import TileTransform, Values, Window, create_tile_transform

ROW_COUNT = 4  # of a register tile. Input channels must be a multiple of this
_UNROLL_STEPS = 4


class TrainingArguments(NamedTuple):
    """The struct of 64-bit integers that every thread calls the kernel with."""

    next_task: Any  # an atomic counter, from 0
    task_count: Any
    source: Any
    result: Any  # for the weights' gradient, this is the result's gradient and is only read
    weights: Any  # [point, panel, input, column]; or the gradient: [task, point, input, output]
    bias: Any
    zeros: Any  # one pixel, which stands in for the padding
    workspace: Any  # [task, workspace_bytes]
    image_count: Any
    height: Any  # of `source`
    width: Any
    padding: Any


@dataclass(frozen=True)
class TrainingKernel:
    target: Target
    input_channels: int
    output_channels: int
    tile_size: int
    is_weight_gradient: bool

    @property
    def transform(self) -> TileTransform:
        return create_tile_transform(Window(3), self.tile_size)

    @property
    def lanes(self) -> int:
        return math.gcd(self.target.lanes, self.input_channels, self.output_channels)

    @property
    def panel_columns(self) -> int:
        """Of a register tile, which leaves room for its operands."""
        counts = range(self.target.register_count // (ROW_COUNT + 1), 0, -1)
        return next(n * self.lanes for n in counts if self.output_channels % (n * self.lanes) == 0)

    @property
    def block_tiles(self) -> int:
        """Wide layers and gradients take more, to share each pass over the weights."""
        return 32 if self.is_weight_gradient or self.input_channels > 64 else 8

    @property
    def point_stride(self) -> int:
        """The extra line keeps a tile's points in different cache sets."""
        channels = self.input_channels + self.output_channels
        return 4 * self.block_tiles * channels + CACHE_LINE_BYTES

    @property
    def workspace_bytes(self) -> int:
        """The points, then one pixel that takes the stores outside the result."""
        return self.transform.point_count**2 * self.point_stride + 4 * self.output_channels


def _transform_both_axes(function: Callable[[Values], Values], values: Values) -> Iterator[Value]:
    """Both `values` and the results are square and row-major."""
    rows = map(function, itertools.batched(values, math.isqrt(len(values))))
    return itertools.chain(*zip(*map(function, zip(*rows, strict=True)), strict=True))


class _Generator:
    def __init__(self, kernel: TrainingKernel, arguments: TrainingArguments, task: Value) -> None:
        self._kernel, self._arguments, self._task = kernel, arguments, task
        self._vector, self._point_count = F32 * kernel.lanes, kernel.transform.point_count**2
        self._input_bytes, self._output_bytes = (
            4 * kernel.input_channels,
            4 * kernel.output_channels,
        )
        self._inputs = arguments.workspace.convert(POINTER) + task * kernel.workspace_bytes
        self._outputs = self._inputs + kernel.block_tiles * self._input_bytes
        self._source_size = (arguments.height, arguments.width)
        self._result_size = [size + arguments.padding * 2 - 2 for size in self._source_size]
        self._grid = [
            (size + kernel.tile_size - 1) // kernel.tile_size for size in self._result_size
        ]

    def generate(self) -> None:
        kernel, arguments = self._kernel, self._arguments
        tile_count = arguments.image_count * self._grid[0] * self._grid[1]
        start, end = (tile_count * (self._task + n) // arguments.task_count for n in (0, 1))
        for first in ir.loop(start, end, kernel.block_tiles):
            count = ir.minimum(end - first, kernel.block_tiles)
            # A register tile reads whole groups of rows, so the last tile is repeated.
            for slot in ir.loop(0, (count + ROW_COUNT - 1) // ROW_COUNT * ROW_COUNT):
                self._transform_source(first + ir.minimum(slot, count - 1), slot)
            if kernel.is_weight_gradient:
                for slot in ir.loop(0, count):
                    self._transform_result(first + slot, slot)
                self._accumulate_weight_gradient(count)
            else:
                self._multiply_by_weights(count)
                for slot in ir.loop(0, count):
                    self._transform_result(first + slot, slot)

    def _list_pixels(self, tile: Value, is_source: bool, outside: Value) -> list[Value]:
        """Return the addresses of a tile's window, with `outside` where it leaves the image."""
        kernel, arguments, (row_count, column_count) = self._kernel, self._arguments, self._grid
        image, pixel_bytes, (height, width), padding, window_size = (
            (
                arguments.source,
                self._input_bytes,
                self._source_size,
                arguments.padding,
                kernel.tile_size + 2,
            )
            if is_source
            else (arguments.result, self._output_bytes, self._result_size, 0, kernel.tile_size)
        )
        top = tile // column_count % row_count * kernel.tile_size - padding
        left = tile % column_count * kernel.tile_size - padding
        first_row, pixels = tile // (row_count * column_count) * height, []
        for row, column in itertools.product(range(window_size), repeat=2):
            y, x = top + row, left + column
            address = image.convert(POINTER) + ((first_row + y) * width + x) * pixel_bytes
            pixels.append(
                ir.select((y >= 0) & (y < height) & (x >= 0) & (x < width), address, outside)
            )
        return pixels

    def _list_points(self, first: Value) -> list[Value]:
        return [first + index * self._kernel.point_stride for index in range(self._point_count)]

    def _transform(
        self,
        function: Callable[[Values], Values],
        sources: Sequence[Value],
        destinations: Sequence[Value],
        byte_count: int,
        bias: Value | None = None,
    ) -> None:
        for offset in ir.loop(0, byte_count, 4 * self._kernel.lanes):
            values = [ir.load(source + offset, self._vector) for source in sources]
            addend = 0 if bias is None else ir.load(bias + offset, self._vector)
            results = _transform_both_axes(function, values)
            for destination, result in zip(destinations, results, strict=True):
                ir.store(destination + offset, result + addend)

    def _transform_source(self, tile: Value, slot: Value) -> None:
        pixels = self._list_pixels(tile, True, self._arguments.zeros.convert(POINTER))
        points = self._list_points(self._inputs + slot * self._input_bytes)
        self._transform(self._kernel.transform.transform_inputs, pixels, points, self._input_bytes)

    def _transform_result(self, tile: Value, slot: Value) -> None:
        """Transform points to the result or, by the transpose, the result's gradient to points."""
        kernel, arguments = self._kernel, self._arguments
        points, function = (
            self._list_points(self._outputs + slot * self._output_bytes),
            kernel.transform.transform_products,
        )
        if not kernel.is_weight_gradient:
            pixels = self._list_pixels(
                tile, False, self._inputs + self._point_count * kernel.point_stride
            )
            self._transform(
                function, points, pixels, self._output_bytes, arguments.bias.convert(POINTER)
            )
            return
        matrix = np.array(function(list(np.eye(kernel.transform.point_count)))).T.tolist()

        def transform_gradients(values: Values) -> Values:
            return [sum(x * k for x, k in zip(values, row, strict=True) if k) for row in matrix]

        pixels = self._list_pixels(tile, False, arguments.zeros.convert(POINTER))
        self._transform(transform_gradients, pixels, points, self._output_bytes)

    def _multiply_tile(
        self,
        left: Value,
        left_strides: tuple[int, int],
        right: Value,
        right_stride: int,
        depth: Operand,
        output: Value,
    ) -> None:
        """One register tile. `left_strides` are between its rows, then along the depth."""
        kernel = self._kernel
        columns = range(0, 4 * kernel.panel_columns, 4 * kernel.lanes)
        cells = list(itertools.product(range(ROW_COUNT), columns))
        addresses = {
            (row, column): output + (row * self._output_bytes + column) for row, column in cells
        }
        sums = {
            cell: Variable(
                ir.load(address, self._vector) if kernel.is_weight_gradient else 0, self._vector
            )
            for cell, address in addresses.items()
        }
        unroll = _UNROLL_STEPS if isinstance(depth, int) else 1
        for first in ir.loop(0, depth, unroll):
            left_step, right_step = left + first * left_strides[1], right + first * right_stride
            for step in range(unroll):
                vectors = {
                    n: ir.load(right_step + (step * right_stride + n), self._vector)
                    for n in columns
                }
                for row in range(ROW_COUNT):
                    scalar = ir.load(
                        left_step + (row * left_strides[0] + step * left_strides[1]), F32
                    )
                    for column, vector in vectors.items():
                        sums[row, column].value = ir.multiply_add(
                            scalar, vector, sums[row, column].value
                        )
        for cell, address in addresses.items():
            ir.store(address, sums[cell].value)

    def _multiply_by_weights(self, tile_count: Value) -> None:
        kernel, weights = self._kernel, self._arguments.weights.convert(POINTER)
        for point in ir.loop(0, self._point_count):
            inputs, outputs = (
                x + point * kernel.point_stride for x in (self._inputs, self._outputs)
            )
            for column in ir.loop(0, kernel.output_channels, kernel.panel_columns):
                panel = weights + (point * kernel.output_channels + column) * self._input_bytes
                for slot in ir.loop(0, tile_count, ROW_COUNT):
                    self._multiply_tile(
                        inputs + slot * self._input_bytes,
                        (self._input_bytes, 4),
                        panel,
                        4 * kernel.panel_columns,
                        kernel.input_channels,
                        outputs + slot * self._output_bytes + 4 * column,
                    )

    def _accumulate_weight_gradient(self, tile_count: Value) -> None:
        kernel, weights = self._kernel, self._arguments.weights.convert(POINTER)
        for point in ir.loop(0, self._point_count):
            inputs, outputs = (
                x + point * kernel.point_stride for x in (self._inputs, self._outputs)
            )
            first_row = (self._task * self._point_count + point) * kernel.input_channels
            for row in ir.loop(0, kernel.input_channels, ROW_COUNT):
                for column in ir.loop(0, kernel.output_channels, kernel.panel_columns):
                    self._multiply_tile(
                        inputs + 4 * row,
                        (4, self._input_bytes),
                        outputs + 4 * column,
                        self._output_bytes,
                        tile_count,
                        weights + (first_row + row) * self._output_bytes + 4 * column,
                    )


def generate_training_kernel(kernel: TrainingKernel, name: str) -> ir.Module:
    """Tasks have fixed ranges and sums of their own, so results do not depend on their order."""
    module = ir.Module()
    with ir.define_function(module, name, POINTER) as (address,):
        offsets = range(0, 8 * len(TrainingArguments._fields), 8)
        arguments = TrainingArguments(*(ir.load(address + offset, I64) for offset in offsets))
        with ir.Loop() as tasks:
            task = ir.atomic_update("add", address, 1)
            tasks.exit_if(task >= arguments.task_count)
            _Generator(kernel, arguments, task).generate()
    return module
