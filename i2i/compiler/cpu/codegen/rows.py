"""The convolutions that work row by row: direct, depthwise and separable.

The feature map is cut into vertical strips. Each input row of a strip is normalized, activated and
padded once, into a ring of line buffers that stays in the cache.
"""

import itertools
import math
from collections.abc import Iterator

from i2i.compiler.cpu.codegen import ir
from i2i.compiler.cpu.codegen.elementwise import loop_channels
from i2i.compiler.cpu.codegen.epilogue import Epilogue
from i2i.compiler.cpu.codegen.feature_maps import FeatureMap, pad_coordinate
from i2i.compiler.cpu.codegen.gemm import RegisterTile, count_iterations, store_operand
from i2i.compiler.cpu.codegen.ir import F32, Operand, Value
from i2i.compiler.cpu.codegen.prefetch import PrefetchQueue
from i2i.compiler.cpu.codegen.task import Task, pad_stride
from i2i.compiler.cpu.kernels import OPERAND_BYTES, RGB_LANES, ConvolutionKernel
from i2i.compiler.cpu.targets import CACHE_LINE_BYTES
from i2i.compiler.symbolic import ceil_divide, round_up
from i2i.model.polyphase import compute_axis_coefficients

_LINE_BUFFER_BYTES = 2**18  # half of a small L2 cache
_MAX_STRIP_PIXELS = 256


class _LineBuffers:
    """Rows are indexed from the top of the padding, and pixels from the left of the strip's."""

    def __init__(self, task: Task, kernel: ConvolutionKernel) -> None:
        self._task, self._kernel, window = task, kernel, kernel.window
        self._holds_operands = kernel.method == "direct"
        element_bytes = OPERAND_BYTES[kernel.gemm.precision] if self._holds_operands else 4
        self.pixel_stride = pad_stride(kernel.source.channels * element_bytes)
        self.line_count = sum(window.pads) + 1
        tile_pixels = kernel.gemm.pixel_count
        fitting_pixels = _LINE_BUFFER_BYTES // (self.line_count * self.pixel_stride * window.stride)
        self.max_tile_count = max(min(fitting_pixels, _MAX_STRIP_PIXELS) // tile_pixels, 2)
        self.max_length = self.get_length(self.max_tile_count)
        self._line_stride = pad_stride(
            round_up(self.max_length * self.pixel_stride, CACHE_LINE_BYTES)
        )
        self._address = task.allocate(self.line_count * self._line_stride)

    def get_length(self, tile_count: Operand) -> Operand:
        pixel_count = tile_count * self._kernel.gemm.pixel_count
        return (pixel_count - 1) * self._kernel.window.stride + self.line_count

    def get_address(self, row: Operand, pixel: Operand = 0) -> Value:
        line: Value = self._address + row % self.line_count * self._line_stride
        return line + ir.to_value(pixel, ir.I64) * self.pixel_stride

    def fill(self, source: FeatureMap, row: Value, first_x: Value, length: Value) -> None:
        """`first_x` is the source column of the line's first pixel, and may be negative."""
        padding, line = self._kernel.padding, self.get_address(row)
        y, is_row_loaded = pad_coordinate(padding, row - self._kernel.window.pads[0], source.height)
        source_row, pixel_bytes = source.get_address(y), source.format.pixel_bytes
        start = ir.clamp(0 - first_x, 0, length)
        end = ir.clamp(source.width - source.format.is_image - first_x, start, length)
        end = ir.select(is_row_loaded, end, start)
        for index in ir.loop(start, end):
            pixel = source_row + (first_x + index) * pixel_bytes
            self._copy_pixel(source, pixel, line + index * self.pixel_stride, None)
        for border_index in ir.loop(0, length - (end - start)):
            index = ir.select(border_index < start, border_index, border_index + (end - start))
            x, is_loaded = pad_coordinate(padding, first_x + index, source.width)
            pixel, destination = source_row + x * pixel_bytes, line + index * self.pixel_stride
            self._copy_pixel(source, pixel, destination, is_loaded & is_row_loaded)

    def _copy_pixel(
        self, source: FeatureMap, pixel: Value, destination: Value, is_loaded: Value | None
    ) -> None:
        """`is_loaded` is None for an interior pixel."""
        is_interior, channel_count = is_loaded is None, source.format.channels
        vector_lanes = self._task.target.lanes
        channels = (
            loop_channels(channel_count, vector_lanes)
            if is_interior
            else _loop_vectors(channel_count, vector_lanes)
        )
        for channel, lanes in channels:
            value = source.load(pixel, channel, lanes, has_next_pixel=is_interior)
            value = value * 2 - 1 if self._kernel.signed else value
            value = value if is_loaded is None else ir.select(is_loaded, value, 0)
            if self._holds_operands:
                store_operand(self._task, self._kernel, destination, channel, value)
            else:
                ir.store(destination + 4 * channel, value)


def _loop_vectors(channel_count: int, max_lanes: int) -> Iterator[tuple[Operand, int]]:
    lanes = math.gcd(channel_count, max_lanes)
    return ((channel, lanes) for channel in ir.loop(0, channel_count, lanes))


class _RowConvolution:
    def __init__(self, task: Task, kernel: ConvolutionKernel) -> None:
        self._task, self._kernel, self._gemm = task, kernel, kernel.gemm
        self._lines = _LineBuffers(task, kernel)
        self._phase_count = kernel.phase_count if kernel.has_phase_inputs else 1
        self._window_size = 2 if kernel.window.transposed else kernel.window.size
        self._tap_count = self._window_size**2 if kernel.method == "direct" else 1
        max_pixels = self._lines.max_tile_count * self._gemm.pixel_count
        if kernel.method == "separable":
            operand_bytes = OPERAND_BYTES[self._gemm.precision]
            self._filtered_stride = pad_stride(kernel.source.channels * operand_bytes)
            self._filtered = task.allocate(max_pixels * self._filtered_stride)
        range_bytes = [self._lines.max_length * kernel.source.pixel_bytes] * kernel.window.stride
        result_bytes = max_pixels * kernel.phase_scale * kernel.result.pixel_bytes
        range_bytes += [result_bytes] * (kernel.phase_scale + bool(kernel.residual))
        block_count = kernel.column_count // self._gemm.block_columns
        is_depthwise = kernel.method == "depthwise"
        iteration_count = (
            kernel.window.size if is_depthwise else self._tap_count * count_iterations(self._gemm)
        )
        pop_count = self._lines.max_tile_count * block_count
        self._queue = PrefetchQueue(task, range_bytes, pop_count, iteration_count)

    def generate(self) -> None:
        """A unit of work is one row of one strip, in the order [images, strips, rows]."""
        task, kernel, call, lines = self._task, self._kernel, self._task.call, self._lines
        stride, tile_pixels = kernel.window.stride, self._gemm.pixel_count
        first_y = call.first_row // kernel.phase_scale
        row_count = call.end_row // kernel.phase_scale - first_y
        tiles_per_row = ceil_divide(call.result.width, kernel.tile_shape[1])
        strip_count = ceil_divide(tiles_per_row, lines.max_tile_count)
        unit_count = call.image_count * strip_count * row_count
        start, end = task.get_range(unit_count)
        # Unless the previous task was empty, it has left its last rows in the line buffers.
        is_resumed = task.is_continuation & (unit_count >= call.task_count)
        for unit in ir.loop(start, end):
            y, strip = first_y + unit % row_count, unit // row_count % strip_count
            image = unit // row_count // strip_count
            first_tile = tiles_per_row * strip // strip_count
            tile_count = tiles_per_row * (strip + 1) // strip_count - first_tile
            x, pixel_count = first_tile * tile_pixels, tile_count * tile_pixels
            source = FeatureMap(kernel.source, call.sources[0], image)
            epilogue = Epilogue(task, kernel, image)

            has_previous_row = (y > first_y) & ((unit > start) | is_resumed)
            kept_count = ir.select(has_previous_row, max(lines.line_count - stride, 0), 0)
            first_x, length = x * stride - kernel.window.pads[0], lines.get_length(tile_count)
            for row in ir.loop(y * stride + kept_count, y * stride + lines.line_count):
                lines.fill(source, row, first_x, length)

            self._queue.clear()
            for index in range(stride):
                next_y = y * stride + kernel.window.pads[1] + 1 + index
                address = source.get_address(next_y, first_x)
                self._queue.push(address, length * kernel.source.pixel_bytes)
            self._prefetch_results(epilogue, y + 1, x, pixel_count)

            self._convolve_row(epilogue, y, x, pixel_count)
            vector_count = kernel.column_count // (
                RGB_LANES if self._gemm.narrow else self._gemm.lanes
            )
            epilogue.accumulate_moments(
                (y, y + 1),
                (x, ir.minimum(x + pixel_count, epilogue.width)),
                (0, kernel.column_count),
                next(count for count in (4, 3, 2, 1) if vector_count % count == 0),
            )

    def _prefetch_results(self, epilogue: Epilogue, y: Value, x: Value, pixel_count: Value) -> None:
        scale = self._kernel.phase_scale
        byte_count = pixel_count * (scale * self._kernel.result.pixel_bytes)
        for index in range(scale):
            self._queue.push(epilogue.result.get_address(y * scale + index, x * scale), byte_count)
        if epilogue.residual:
            self._queue.push(epilogue.residual.get_address(y, x), byte_count)

    def _convolve_row(self, epilogue: Epilogue, y: Value, x: Value, pixel_count: Value) -> None:
        kernel, gemm = self._kernel, self._gemm
        phase_columns = kernel.column_count // self._phase_count
        if kernel.method == "depthwise":
            for phase in range(self._phase_count):
                for offset, channel, values in self._filter_row(y, pixel_count, phase):
                    epilogue.store(y, x + offset, phase * phase_columns + channel, values)
            return
        for phase in ir.loop(0, self._phase_count):
            if kernel.method == "separable":
                self._store_filtered_row(y, pixel_count, phase)
            for block in ir.loop(0, phase_columns, gemm.block_columns):
                column = phase * phase_columns + block
                for offset in ir.loop(0, pixel_count, gemm.pixel_count):
                    # The phases of a separable convolution share their pointwise weights.
                    weight_column = block if kernel.method == "separable" else column
                    prefetchers = [self._queue.pop()]
                    tile = RegisterTile(
                        self._task, gemm, weight_column, self._tap_count, prefetchers
                    )
                    if kernel.method == "separable":
                        inputs = self._filtered + offset * self._filtered_stride
                        tile.accumulate(inputs, self._filtered_stride)
                    else:
                        self._accumulate_window(tile, y, offset, phase)
                    for index, vectors in enumerate(zip(*tile.get_results(), strict=True)):
                        epilogue.store(y, x + offset, column + index * gemm.lanes, vectors)

    def _accumulate_window(
        self, tile: RegisterTile, y: Value, offset: Value, phase: Operand
    ) -> None:
        window, size, lines = self._kernel.window, self._window_size, self._lines
        shift_y, shift_x = (phase // 2, phase % 2) if window.transposed else (0, 0)
        # The even phase of a transposed 3x3 convolution has only its second tap.
        has_zero_taps = window.transposed and window.size == 3
        first_y, first_x = (1 - shift_y, 1 - shift_x) if has_zero_taps else (0, 0)
        is_unrolled = self._kernel.source.channels == RGB_LANES and not has_zero_taps  # short taps
        for tap_y in ir.loop(first_y, size):
            row = y * window.stride + tap_y * window.dilation + shift_y
            line = lines.get_address(row, offset * window.stride + shift_x)
            for tap_x in range(size) if is_unrolled else ir.loop(first_x, size):
                inputs = line + tap_x * (window.dilation * lines.pixel_stride)
                tile.accumulate(inputs, window.stride * lines.pixel_stride, tap_y * size + tap_x)

    def _store_filtered_row(self, y: Value, pixel_count: Value, phase: Operand) -> None:
        for static_phase in range(self._phase_count):
            with ir.when(ir.to_value(phase, ir.I64).equals(static_phase)):
                for offset, channel, values in self._filter_row(y, pixel_count, static_phase):
                    for index, value in enumerate(values):
                        pixel = self._filtered + (offset + index) * self._filtered_stride
                        store_operand(self._task, self._kernel, pixel, channel, value)

    def _filter_row(
        self, y: Value, pixel_count: Value, phase: int
    ) -> Iterator[tuple[Value, Operand, list[Value]]]:
        """Apply the depthwise filter. Yield (first pixel, channel, one vector per pixel)."""
        window, channel_count = self._kernel.window, self._kernel.source.channels
        height = width = window.size
        if self._phase_count > 1:  # folding can make a phase's last tap zero
            tap_counts = compute_axis_coefficients(window.size).any(2).sum(1).tolist()
            height, width = tap_counts[phase // 2], tap_counts[phase % 2]
        weights = self._task.get_weights("depthwise") + 4 * phase * window.size**2 * channel_count
        lines = [
            self._lines.get_address(y * window.stride + tap_y * window.dilation)
            for tap_y in range(height)
        ]
        tile_pixels, pixel_stride = self._gemm.pixel_count, self._lines.pixel_stride
        # Sorted by input pixel, so that each one is loaded once and needs a single register.
        products = sorted(
            (pixel * window.stride + tap_x * window.dilation, pixel, tap_x)
            for pixel, tap_x in itertools.product(range(tile_pixels), range(width))
        )
        for offset in ir.loop(0, pixel_count, tile_pixels):
            for channel, lanes in _loop_vectors(channel_count, self._task.target.lanes):
                prefetcher = self._queue.pop() if self._kernel.method == "depthwise" else None
                vector_weights = weights + 4 * window.size**2 * channel
                sums: dict[int, Value] = {}
                for tap_y, line in enumerate(lines):
                    if prefetcher:
                        prefetcher.advance()
                    first_input = line + offset * (window.stride * pixel_stride) + 4 * channel
                    taps = [
                        ir.load(vector_weights + 4 * lanes * (tap_y * window.size + x), F32 * lanes)
                        for x in range(width)
                    ]
                    for position, uses in itertools.groupby(products, lambda product: product[0]):
                        value = ir.load(first_input + position * pixel_stride, F32 * lanes)
                        for _, pixel, tap_x in uses:
                            sums[pixel] = (
                                ir.multiply_add(value, taps[tap_x], sums[pixel])
                                if pixel in sums
                                else value * taps[tap_x]
                            )
                yield offset, channel, [sums[pixel] for pixel in range(tile_pixels)]


def generate_rows(task: Task, kernel: ConvolutionKernel) -> None:
    _RowConvolution(task, kernel).generate()
