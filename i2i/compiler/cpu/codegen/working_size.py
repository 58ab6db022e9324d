"""The kernels that resize an image to the working size, and add the resized residual back.

They serve `runtime/scaling.py` and the C library. The horizontal filter handles one pixel at a
time, so each kernel applies it where there are usually fewer rows: at the working size's height.
"""

from typing import Any, NamedTuple

from i2i.compiler.cpu.codegen import ir
from i2i.compiler.cpu.codegen.ir import F32, I8, I32, I64, POINTER, Value
from i2i.compiler.cpu.codegen.pixel_rows import (
    BLOCK_PIXELS,
    RGB_BYTES,
    Plane,
    Row,
    RowTask,
    load_channels,
    locate_row,
    loop_blocks,
    sum_products,
    to_bytes,
    to_floats,
)
from i2i.compiler.shapes import Size
from i2i.images.pixel_formats import GRAY_WEIGHTS
from i2i.model.info import ModelInfo

TAP_GROUP_SIZE = 4
_FLOAT_PIXEL_BYTES = 12
_BLOCK_LANES = BLOCK_PIXELS * RGB_BYTES
_BLOCK_TYPE = F32 * _BLOCK_LANES
_PIXEL_TYPE = F32 * 4  # the fourth lane overlaps the next pixel


class ResamplingArguments(NamedTuple):
    source_width: Any = 0
    result_width: Any = 0
    source: Plane = Plane()
    result: Plane = Plane()
    resized: Plane = Plane()  # the residual is `source` minus this
    original: Plane = Plane()  # and is added to this
    # A row for each result index: int32 first source index, int32 tap count, and float32 weights,
    # padded with zeros to a multiple of TAP_GROUP_SIZE.
    vertical_filter: Plane = Plane()
    horizontal_filter: Plane = Plane()
    workspace: Plane = Plane()  # a row of `count_workspace_bytes` for each thread


def count_workspace_bytes(source_width: Size, result_width: Size) -> Size:
    result_pixel_count = (result_width + BLOCK_PIXELS) * (1 + TAP_GROUP_SIZE)
    return (source_width + BLOCK_PIXELS + result_pixel_count) * _FLOAT_PIXEL_BYTES


class _Taps(NamedTuple):
    first_index: Value
    tap_count: Value
    weights: Value

    def load_group(self, first_tap: Value) -> tuple[list[Value], list[Value]]:
        """Return source indices and weights. A padding tap repeats the last index."""
        taps = [first_tap + offset for offset in range(TAP_GROUP_SIZE)]
        indices = [self.first_index + ir.minimum(tap, self.tap_count - 1) for tap in taps]
        return indices, [ir.load(self.weights + 4 * tap, F32) for tap in taps]


def generate_resize(arguments: ResamplingArguments, task: RowTask) -> None:
    sums, resampled = _split_workspace(arguments, task)
    for y in ir.loop(task.first_row, task.end_row):
        _clear_row(sums, arguments.source_width)
        taps = _load_taps(arguments.vertical_filter, y)
        for first_tap in ir.loop(0, taps.tap_count, TAP_GROUP_SIZE):
            indices, weights = taps.load_group(first_tap)
            rows = [locate_row(arguments.source, index, RGB_BYTES) for index in indices]
            _accumulate_rows(sums, rows, weights, arguments.source_width)
        _filter_horizontally(arguments, sums.address, resampled.address)
        outputs = [locate_row(arguments.result, y, RGB_BYTES)]
        for (block,), (result,) in loop_blocks(arguments.result_width, [resampled], outputs):
            ir.store(result, to_bytes(ir.load(block, _BLOCK_TYPE) + 0.5))


def generate_add_residual(arguments: ResamplingArguments, task: RowTask, info: ModelInfo) -> None:
    has_gray_output = info.output_channels == 1
    is_gray = has_gray_output or info.input_channels == 1
    (residual, sums), width = _split_workspace(arguments, task), arguments.result_width
    cached_indices = ir.Variable(-1, I64 * TAP_GROUP_SIZE)

    def locate_cached_row(index: Value) -> Row:
        offset = (index % TAP_GROUP_SIZE + 1) * (width + BLOCK_PIXELS) * _FLOAT_PIXEL_BYTES
        return sums._replace(address=sums.address + offset)

    def load_filtered_rows(taps: _Taps, first_tap: Value) -> tuple[list[Row], list[Value]]:
        """Consecutive result rows share most of their source rows, so these are cached."""
        indices, weights = taps.load_group(first_tap)
        for index in ir.loop(indices[0], indices[-1] + 1):
            tag = cached_indices.address + index % TAP_GROUP_SIZE * 8
            with ir.when(~ir.load(tag, I64).equals(index)):
                ir.store(tag, index)
                planes = (arguments.source, arguments.resized)
                rows = [locate_row(plane, index, RGB_BYTES) for plane in planes]
                for (new, old), (result,) in loop_blocks(arguments.source_width, rows, [residual]):
                    ir.store(result, _load_block(new, has_gray_output) - _load_block(old, is_gray))
                _filter_horizontally(arguments, residual.address, locate_cached_row(index).address)
        return [*map(locate_cached_row, indices)], weights

    _clear_row(sums, width)
    for y in ir.loop(task.first_row, task.end_row):
        # Enlarging takes one group of taps, and leaves `sums` at zero.
        taps = _load_taps(arguments.vertical_filter, y)
        last_group = (taps.tap_count - 1) // TAP_GROUP_SIZE * TAP_GROUP_SIZE
        for first_tap in ir.loop(0, last_group, TAP_GROUP_SIZE):
            _accumulate_rows(sums, *load_filtered_rows(taps, first_tap), width)
        rows, weights = load_filtered_rows(taps, last_group)
        inputs = [locate_row(arguments.original, y, RGB_BYTES), sums, *rows]
        outputs = [locate_row(arguments.result, y, RGB_BYTES)]
        for (original, *blocks), (result,) in loop_blocks(width, inputs, outputs):
            total, *values = (ir.load(block, _BLOCK_TYPE) for block in blocks)
            total = sum_products(values, weights, total + _load_block(original, is_gray))
            ir.store(result, to_bytes(total + 0.5))
        with ir.when(last_group > 0):
            _clear_row(sums, width)


def _accumulate_rows(sums: Row, rows: list[Row], weights: list[Value], width: Value) -> None:
    has_bytes = rows[0].pixel_bytes == RGB_BYTES
    for (total, *blocks), (result,) in loop_blocks(width, [sums, *rows], [sums]):
        values = [_load_block(b) if has_bytes else ir.load(b, _BLOCK_TYPE) for b in blocks]
        ir.store(result, sum_products(values, weights, ir.load(total, _BLOCK_TYPE)))


def _split_workspace(arguments: ResamplingArguments, task: RowTask) -> tuple[Row, Row]:
    """Return a row of floats at the source's width, and the first of those at the result's."""
    source = locate_row(arguments.workspace, task.thread, _FLOAT_PIXEL_BYTES)
    source = source._replace(is_padded=True)
    _clear_block(source, arguments.source_width)  # the taps that pad a group read it
    source_bytes = (arguments.source_width + BLOCK_PIXELS) * _FLOAT_PIXEL_BYTES
    return source, source._replace(address=source.address + source_bytes)


def _clear_row(row: Row, width: Value) -> None:
    for x in ir.loop(0, width, BLOCK_PIXELS):
        _clear_block(row, x)


def _clear_block(row: Row, x: Value) -> None:
    ir.store(row.address + x * _FLOAT_PIXEL_BYTES, ir.to_value(0, _BLOCK_TYPE))


def _load_block(address: Value, as_luma: bool = False) -> Value:
    """Return interleaved RGB as floats."""
    if not as_luma:
        return to_floats(ir.load(address, I8 * _BLOCK_LANES))
    channels = [*map(to_floats, load_channels(address, "rgb").values())]
    luma = sum_products(channels, GRAY_WEIGHTS, 0)
    return luma.shuffle(lane // RGB_BYTES for lane in range(_BLOCK_LANES))


def _load_taps(filter_: Plane, index: Value) -> _Taps:
    entry = filter_.address.convert(POINTER) + index * filter_.row_stride
    return _Taps(ir.load(entry, I32).convert(I64), ir.load(entry + 4, I32).convert(I64), entry + 8)


def _filter_horizontally(arguments: ResamplingArguments, source: Value, result: Value) -> None:
    for x in ir.loop(0, arguments.result_width):
        first_column, tap_count, weights = _load_taps(arguments.horizontal_filter, x)
        total = ir.Variable(0, _PIXEL_TYPE)
        for tap in ir.loop(0, tap_count, TAP_GROUP_SIZE):
            start, group = source + (first_column + tap) * _FLOAT_PIXEL_BYTES, range(TAP_GROUP_SIZE)
            pixels = [ir.load(start + index * _FLOAT_PIXEL_BYTES, _PIXEL_TYPE) for index in group]
            factors = [ir.load(weights + 4 * tap + 4 * index, F32) for index in group]
            total.value = sum_products(pixels, factors, total.value)
        ir.store(result + x * _FLOAT_PIXEL_BYTES, total.value)
