"""The convolution that takes blocks of tiles through the three stages of a `TileTransform`."""

import math
from collections.abc import Iterator

from i2i.compiler.cpu.codegen import ir
from i2i.compiler.cpu.codegen.epilogue import Epilogue
from i2i.compiler.cpu.codegen.feature_maps import FeatureMap, pad_coordinate
from i2i.compiler.cpu.codegen.gemm import (
    UNROLL_STEPS,
    RegisterTile,
    count_iterations,
    store_operand,
)
from i2i.compiler.cpu.codegen.ir import F32, Operand, Value, Variable
from i2i.compiler.cpu.codegen.prefetch import Prefetcher, PrefetchQueue
from i2i.compiler.cpu.codegen.task import Task, pad_stride, split_range
from i2i.compiler.cpu.kernels import OPERAND_BYTES, ConvolutionKernel
from i2i.compiler.cpu.targets import CACHE_LINE_BYTES
from i2i.compiler.symbolic import ceil_divide, round_up

_CHUNK_CHANNELS = 64  # transformed together, so that the first pass's results stay in L1
_L2_WEIGHT_BYTES = 3 * 2**17  # larger weights are prefetched
_CACHED_BLOCK_TILES = 12
_STREAMED_BLOCK_GROUPS = 8  # share each fetch of weights that exceed the L2 cache
_MAX_BLOCK_BYTES = 2**23
_WEIGHT_PREFETCHES_PER_ITERATION = 2


class _TiledConvolution:
    """Tiles are numbered in the order [images, rows, columns]."""

    def __init__(self, task: Task, kernel: ConvolutionKernel) -> None:
        self._task, self._kernel, self._gemm = task, kernel, kernel.gemm
        self._transform = transform = kernel.transform
        call, tile_size = task.call, kernel.tile_shape[0]
        self._first_tile_row = call.first_row // tile_size
        self._tile_rows = ceil_divide(call.end_row, tile_size) - self._first_tile_row
        self._tile_columns = ceil_divide(call.result.width, tile_size)

        self._input_bytes = kernel.source.channels * OPERAND_BYTES[self._gemm.precision]
        if kernel.window.merges_phases:  # each phase overwrites the previous one's padding channels
            phase_bytes = 4 * (self._gemm.input_channels // 4)
            self._input_bytes = round_up(3 * phase_bytes + self._input_bytes, 32)
        self._input_stride = pad_stride(self._input_bytes)
        self._product_stride = pad_stride(4 * kernel.column_count)
        tile_bytes = max(self._input_stride, self._product_stride)
        self._matrix_count = transform.point_count**2
        streamed_tiles = _STREAMED_BLOCK_GROUPS * self._gemm.pixel_count
        block_tiles = streamed_tiles if kernel.streams_weights else _CACHED_BLOCK_TILES
        block_tiles = min(block_tiles, _MAX_BLOCK_BYTES // (self._matrix_count * tile_bytes))
        self._max_group_count = max(ceil_divide(block_tiles, self._gemm.pixel_count), 1)
        block_tiles = self._max_group_count * self._gemm.pixel_count
        self._point_stride = round_up(block_tiles * tile_bytes, 128) + CACHE_LINE_BYTES
        # Each point's products overwrite the inputs of the previous point, which are still cached.
        self._products = task.allocate((self._matrix_count + 1) * self._point_stride)
        self._inputs = self._products + self._point_stride
        longest_axis = max(len(transform.input_offsets), transform.output_size)
        widest_chunk = min(max(kernel.source.channels, kernel.column_count), _CHUNK_CHANNELS)
        self._partial_stride = pad_stride(4 * widest_chunk)
        self._partial = task.allocate(longest_axis * transform.point_count * self._partial_stride)

        self._source_row_bytes = transform.input_step * kernel.source.pixel_bytes
        self._result_row_bytes = tile_size * kernel.result.pixel_bytes
        range_bytes = [self._source_row_bytes] * transform.input_step
        range_bytes += [self._result_row_bytes] * (tile_size * (2 if kernel.residual else 1))
        block_count = kernel.column_count // self._gemm.block_columns
        pop_count = self._matrix_count * block_count * self._max_group_count
        self._queue = PrefetchQueue(
            task, range_bytes * block_tiles, pop_count, count_iterations(self._gemm)
        )

    def generate(self) -> None:
        """A group is the tiles of one register tile, and a block is several groups."""
        task, call, gemm = self._task, self._task.call, self._gemm
        tile_count = call.image_count * self._tile_rows * self._tile_columns
        part_count = call.task_count // call.column_group_count
        first_group, end_group = split_range(
            ceil_divide(tile_count, gemm.pixel_count), task.index % part_count, part_count
        )
        first_column, end_column = (
            index * gemm.block_columns
            for index in split_range(
                self._kernel.column_count // gemm.block_columns,
                task.index // part_count,
                call.column_group_count,
            )
        )
        block_count = ceil_divide(end_group - first_group, self._max_group_count)
        for block in ir.loop(0, ir.select(first_column < end_column, block_count, 0)):
            start, end = (
                (first_group + index) * gemm.pixel_count
                for index in split_range(end_group - first_group, block, block_count)
            )
            slot_count, end = end - start, ir.minimum(end, tile_count)
            for slot, image, row, column in self._loop_tiles(start, end):
                for phase in ir.loop(0, 4 if self._kernel.window.merges_phases else 1):
                    self._transform_input(slot, image, row, column, phase)
            self._clear_inputs(end - start, slot_count)
            if not self._kernel.streams_weights:  # the weights would evict the prefetched tiles
                self._enqueue_tiles(end, ir.minimum(end + slot_count, tile_count))
            self._multiply(slot_count, first_column, end_column)
            for slot, image, row, column in self._loop_tiles(start, end):
                self._transform_output(slot, image, row, column, (first_column, end_column))

    def _loop_tiles(self, start: Value, end: Value) -> Iterator[tuple[Value, Value, Value, Value]]:
        """Yield (index in the block, image, tile row, tile column)."""
        column = Variable(start % self._tile_columns)
        row = Variable(start // self._tile_columns % self._tile_rows)
        image = Variable(start // self._tile_columns // self._tile_rows)
        for slot in ir.loop(0, end - start):
            yield slot, image.value, self._first_tile_row + row.value, column.value
            column.value += 1
            with ir.when(column.value.equals(self._tile_columns)):
                column.value, row.value = 0, row.value + 1
                with ir.when(row.value.equals(self._tile_rows)):
                    row.value, image.value = 0, image.value + 1

    def _get_partial(self, index: Operand, point: Operand, channel: Operand) -> Value:
        """Return an address in the buffer between the two passes of a transform."""
        row = index * self._transform.point_count + point
        address: Value = self._partial + row * self._partial_stride + 4 * channel
        return address

    def _transform_input(
        self, slot: Value, image: Value, row: Value, column: Value, phase: Operand
    ) -> None:
        kernel, transform, offsets = self._kernel, self._transform, self._transform.input_offsets
        source = FeatureMap(kernel.source, self._task.call.sources[0], image)
        channel_count, point_count = kernel.source.channels, transform.point_count
        lanes = math.gcd(self._task.target.lanes, channel_count)
        operand_bytes = OPERAND_BYTES[self._gemm.precision]
        top = row * transform.input_step + phase // 2
        left = column * transform.input_step + phase % 2
        phase_offset = phase * (operand_bytes * (self._gemm.input_channels // 4))
        stores_differences = kernel.window.merges_phases and kernel.result.deferred_norm
        is_interior = (left + offsets[0] >= 0) & (left + offsets[-1] < source.width)
        for chunk in ir.loop(0, channel_count, _CHUNK_CHANNELS):
            chunk_size = ir.minimum(channel_count - chunk, _CHUNK_CHANNELS)
            with ir.when(is_interior):
                self._transform_input_rows(source, top, left, chunk, chunk_size, is_interior=True)
            with ir.when(~is_interior):
                self._transform_input_rows(source, top, left, chunk, chunk_size, is_interior=False)
            for point_x in ir.loop(0, point_count):
                first = self._inputs + slot * self._input_stride + point_x * self._point_stride
                for channel in ir.loop(0, chunk_size, lanes):
                    values = [
                        ir.load(self._get_partial(index, point_x, channel), F32 * lanes)
                        for index in range(len(offsets))
                    ]
                    for point_y, value in enumerate(transform.transform_inputs(values)):
                        address = first + point_y * point_count * self._point_stride
                        if stores_differences and point_y == 0:  # see `packing.py`
                            pivot = ir.load(address + 4 * (chunk + channel), value.type)
                            value -= ir.select(point_x.equals(0) & (phase > 0), pivot, 0)
                        address += phase_offset
                        store_operand(self._task, kernel, address, chunk + channel, value)
                        self._prefetch_next_chunk(address, chunk + channel, operand_bytes)

    def _transform_input_rows(
        self,
        source: FeatureMap,
        top: Value,
        left: Value,
        chunk: Operand,
        chunk_size: Value,
        *,
        is_interior: bool,
    ) -> None:
        """Transform along x. `is_interior` says that no column of the tile is padding."""
        kernel, offsets = self._kernel, self._transform.input_offsets
        lanes = math.gcd(self._task.target.lanes, kernel.source.channels)
        zero = ir.to_value(0, F32 * lanes)
        columns: list[
            tuple[Operand, Operand]
        ] = []  # the offset from `left`, and a factor of 0 or 1
        for offset in offsets:
            x, is_loaded = pad_coordinate(kernel.padding, left + offset, source.width)
            factor = is_loaded.convert(F32, signed=False)
            columns.append((offset, 1) if is_interior else (x - left, factor))
        for index in ir.loop(0, len(offsets)):
            unpadded_y = top + offsets.start + index * offsets.step
            y, is_loaded = pad_coordinate(kernel.padding, unpadded_y, source.height)
            first_pixel = source.get_address(y, left)
            with ir.when(is_loaded):
                for channel in ir.loop(0, chunk_size, lanes):
                    values = []
                    for offset, factor in columns:
                        pixel = first_pixel + offset * kernel.source.pixel_bytes
                        value = source.load(pixel, chunk + channel, lanes)
                        values.append((value * 2 - 1 if kernel.signed else value) * factor)
                    for point, value in enumerate(self._transform.transform_inputs(values)):
                        ir.store(self._get_partial(index, point, channel), value)
            with ir.when(~is_loaded):
                for channel in ir.loop(0, chunk_size, lanes):
                    for point in range(self._transform.point_count):
                        ir.store(self._get_partial(index, point, channel), zero)

    def _clear_inputs(self, start: Value, end: Value) -> None:
        """The products of unused slots are discarded, but denormal inputs would be slow."""
        zeros = ir.to_value(0, ir.I8 * math.gcd(self._input_bytes, 32))
        for slot in ir.loop(start, end):
            for point in ir.loop(0, self._matrix_count):
                address = self._inputs + point * self._point_stride + slot * self._input_stride
                for offset in ir.loop(0, self._input_bytes, zeros.type.lanes):
                    ir.store(address + offset, zeros)

    def _enqueue_tiles(self, start: Value, end: Value) -> None:
        kernel, step, size = self._kernel, self._transform.input_step, self._kernel.tile_shape[0]
        self._queue.clear()
        for _, image, row, column in self._loop_tiles(start, end):
            source = FeatureMap(kernel.source, self._task.call.sources[0], image)
            # The tiles above and to the left have loaded the inputs before this offset.
            offset = self._transform.input_offsets[-1] + 1 - step
            for index in ir.loop(offset, offset + step):
                address = source.get_address(row * step + index, column * step + offset)
                self._queue.push(address, self._source_row_bytes)
        for _, image, row, column in self._loop_tiles(start - (end - start), start):
            epilogue = Epilogue(self._task, kernel, image)
            for index in ir.loop(0, size):
                for feature_map in filter(None, (epilogue.result, epilogue.residual)):
                    address = feature_map.get_address(row * size + index, column * size)
                    self._queue.push(address, self._result_row_bytes)

    def _multiply(self, slot_count: Value, first_column: Value, end_column: Value) -> None:
        gemm, column_count = self._gemm, self._kernel.column_count
        zero = ir.to_value(0, F32 * gemm.lanes)
        for point in ir.loop(0, self._matrix_count):
            inputs = self._inputs + point * self._point_stride
            products = self._products + point * self._point_stride
            is_needed = self._is_point_needed(point)
            next_inputs = self._prefetch_inputs(point + 1, end_column - first_column)
            with ir.when(is_needed):
                for column in ir.loop(first_column, end_column, gemm.block_columns):
                    next_column = column + gemm.block_columns
                    next_column = ir.select(
                        next_column < end_column, next_column, first_column + column_count
                    )
                    weights = self._prefetch_weights(point * column_count + next_column, slot_count)
                    for slot in ir.loop(0, slot_count, gemm.pixel_count):
                        prefetchers = [weights] if weights else []
                        prefetchers.append(next_inputs or self._queue.pop())
                        weight_column = point * column_count + column
                        tile = RegisterTile(self._task, gemm, weight_column, 1, prefetchers)
                        tile.accumulate(inputs + slot * self._input_stride, self._input_stride)
                        first = products + slot * self._product_stride + 4 * column
                        for pixel, vectors in enumerate(tile.get_results()):
                            for index, vector in enumerate(vectors):
                                offset = pixel * self._product_stride + 4 * index * gemm.lanes
                                ir.store(first + offset, vector)
            with ir.when(~is_needed):
                for slot in ir.loop(0, slot_count):
                    for column in ir.loop(first_column, end_column, gemm.lanes):
                        ir.store(products + slot * self._product_stride + 4 * column, zero)

    def _prefetch_weights(self, column: Value, slot_count: Value) -> Prefetcher | None:
        """Spread the block of weights from `column` on over the groups of `slot_count` tiles."""
        if self._kernel.tiled_weight_bytes <= _L2_WEIGHT_BYTES:
            return None
        gemm, count = self._gemm, _WEIGHT_PREFETCHES_PER_ITERATION
        address = self._task.get_weights("dense") + column * (gemm.step_count * gemm.step_bytes)
        iteration_bytes = UNROLL_STEPS * gemm.step_bytes * gemm.block_columns
        step_bytes = ceil_divide(iteration_bytes // count, slot_count // gemm.pixel_count)
        return Prefetcher(address, count, ir.minimum(step_bytes, CACHE_LINE_BYTES))

    def _prefetch_inputs(self, point: Operand, column_count: Value) -> Prefetcher | None:
        """Spread the inputs of `point` over the products of `column_count` columns."""
        if not self._kernel.streams_weights:  # a small block is in the L2 cache already
            return None
        gemm = self._gemm
        iteration_count = column_count // gemm.block_columns * count_iterations(gemm)
        step_bytes = ceil_divide(self._input_stride * gemm.pixel_count, iteration_count)
        address = self._inputs + point * self._point_stride
        return Prefetcher(address, 1, ir.minimum(step_bytes, CACHE_LINE_BYTES))

    def _prefetch_next_chunk(self, tile: Value, channel: Operand, element_bytes: int) -> None:
        if self._kernel.streams_weights:
            ir.prefetch(tile + (channel + _CHUNK_CHANNELS) * element_bytes)

    def _is_point_needed(self, point: Operand) -> Value:
        """At the bottom of a U-Net most taps meet only padding, so their weights are skipped."""
        transform, source = self._transform, self._task.call.sources[0]
        is_needed = ir.to_value(True, ir.BOOL)
        if self._kernel.span > 1 or self._kernel.padding != "zeros":
            return is_needed
        point_y, point_x = point // transform.point_count, point % transform.point_count
        for index, size in ((point_y, source.height), (point_x, source.width)):
            offset = ir.to_value(0, ir.I64)
            for candidate, value in enumerate(transform.point_offsets):
                offset = ir.select(ir.to_value(index, ir.I64).equals(candidate), value, offset)
            last_start = (size - 1) // transform.input_step * transform.input_step
            is_needed &= (offset < size) & (last_start + offset >= 0)
        return is_needed

    def _transform_output(
        self, slot: Value, image: Value, row: Value, column: Value, columns: tuple[Value, Value]
    ) -> None:
        transform, vector_type = self._transform, F32 * self._gemm.lanes
        epilogue, size = Epilogue(self._task, self._kernel, image), transform.output_size
        top, left, point_count = row * size, column * size, transform.point_count
        height = ir.minimum(self._task.call.end_row // self._kernel.phase_scale - top, size)
        for chunk in ir.loop(*columns, _CHUNK_CHANNELS):
            chunk_size = ir.minimum(columns[1] - chunk, _CHUNK_CHANNELS)
            for point_x in ir.loop(0, point_count):
                first = self._products + slot * self._product_stride + point_x * self._point_stride
                for channel in ir.loop(0, chunk_size, vector_type.lanes):
                    address, stride = (
                        first + 4 * (chunk + channel),
                        point_count * self._point_stride,
                    )
                    values = [
                        ir.load(address + y * stride, vector_type) for y in range(point_count)
                    ]
                    for y in range(point_count):
                        self._prefetch_next_chunk(first + y * stride, chunk + channel, 4)
                    for index, value in enumerate(transform.transform_products(values)):
                        ir.store(self._get_partial(index, point_x, channel), value)
            for index in ir.loop(0, height):
                for channel in ir.loop(0, chunk_size, vector_type.lanes):
                    values = [
                        ir.load(self._get_partial(index, point, channel), vector_type)
                        for point in range(point_count)
                    ]
                    outputs = transform.transform_products(values)
                    epilogue.store(top + index, left, chunk + channel, outputs)
        pixels = (left, ir.minimum(left + size, epilogue.width))
        epilogue.accumulate_moments((top, top + height), pixels, columns, self._gemm.vector_count)


def generate_tiles(task: Task, kernel: ConvolutionKernel) -> None:
    _TiledConvolution(task, kernel).generate()
