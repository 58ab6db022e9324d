"""The temporal filter's passes over whole frames, which are RGB in blocks of 8x8 pixels.

A block has one motion vector, so its warp is a separable filter on contiguous samples.

    void blend(frame, translated, blended, history, new_history, vectors, details, weights, taps,
               row_count, column_count)
    void sharpen(blended, blurred, gains, row_count, column_count)     the result is in `blurred`

`row_count` and `column_count` count blocks, and every array is C-contiguous:

    frame, translated, blended, blurred   uint8 [height, width, 3]
    history, new_history   the encoded residual, int16 [height + 2 * MARGIN, width + 2 * MARGIN, 3]
    vectors   float32 [rows, columns, 2]: x and y to the previous frame, in pixels
    taps      float32 [PHASE_COUNT, TAP_COUNT]
    weights, gains   float32 [rows + 1, columns + 1], at the corners of the blocks
    details   float32 [rows, columns, 2]: the vertical gradient sums of `translated` and `blended`
"""

from collections.abc import Iterator
from typing import NamedTuple

from i2i.compiler.cpu.codegen import ir
from i2i.compiler.cpu.codegen.ir import F32, I8, I16, I32, I64, POINTER, Operand, Value

BLOCK_SIZE = 8
TAP_COUNT, PHASE_COUNT = 6, 32
MARGIN = 16  # pixels around the history: more than a block and its filter's support
# A residual r is stored as (r + 256) * 64, which is positive, so truncation can round it.
_HISTORY_OFFSET, _HISTORY_SCALE = 256, 64
_CHANNEL_COUNT = 3
_LANE_COUNT = 8
_BLOCK_ROW_SAMPLES = _CHANNEL_COUNT * BLOCK_SIZE


class _Strip(NamedTuple):
    """A vector of samples in each row of a block."""

    offsets: list[Value]  # of the vectors in a frame, in bytes
    sample_index: int  # of the first lane, in the block's row
    factors: list[Value]  # interpolated between the block's corners


def _list_strips(
    row: Value, column: Value, column_count: Value, corners: Value
) -> Iterator[_Strip]:
    stride, corner_stride = column_count * _BLOCK_ROW_SAMPLES, 4 * (column_count + 1)
    origin = row * BLOCK_SIZE * stride + column * _BLOCK_ROW_SAMPLES
    edges = [
        [ir.load(corners + (row + y) * corner_stride + 4 * (column + x), F32) for x in (0, 1)]
        for y in (0, 1)
    ]
    for start in range(0, _BLOCK_ROW_SAMPLES, _LANE_COUNT):
        pixels = ((start + lane) // _CHANNEL_COUNT for lane in range(_LANE_COUNT))
        lanes = (str(ir.to_value((pixel + 0.5) / BLOCK_SIZE, F32)) for pixel in pixels)
        ramp = Value(F32 * _LANE_COUNT, f"<{', '.join(lanes)}>")
        top, bottom = (ramp * (right - left) + left for left, right in edges)
        yield _Strip(
            [origin + y * stride + start for y in range(BLOCK_SIZE)],
            start,
            [(bottom - top) * ((y + 0.5) / BLOCK_SIZE) + top for y in range(BLOCK_SIZE)],
        )


def _prefetch_block(array: Value, block_index: Value, sample_bytes: int = 1) -> None:
    """Fetch one block's worth of bytes, in address order. A block's rows are too many streams for
    the hardware prefetcher, so each row of blocks fetches the next.
    """
    block_bytes = BLOCK_SIZE * _BLOCK_ROW_SAMPLES * sample_bytes
    for offset in range(0, block_bytes, 64):
        ir.prefetch(array + block_index * block_bytes + offset)


def _load_samples(address: Value, type_: ir.Type = I8) -> Value:
    return ir.load(address, type_ * _LANE_COUNT).convert(I32, signed=False).convert(F32)


def _store_samples(address: Value, values: Value, type_: ir.Type = I8) -> None:
    """`values` must be in the positive range of `type_`."""
    ir.store(address, (values + 0.5).convert(I32).convert(type_))


def _sum_products(values: list[Value], taps: list[Value]) -> Value:
    first, *others = (value * tap for value, tap in zip(values, taps, strict=True))
    return sum(others, first)


def _sum_gradients(rows: list[Value]) -> Value:
    differences = [lower - upper for upper, lower in zip(rows[::2], rows[1::2], strict=True)]
    type_ = differences[0].type
    first, *others = (ir.call(f"llvm.fabs.{type_.suffix}", type_, item) for item in differences)
    return sum(others, first)


def _sum_lanes(vector: Value) -> Value:
    while (half := vector.type.lanes // 2) > 0:
        vector = vector.shuffle(range(half)) + vector.shuffle(range(half, 2 * half))
    return vector


def _locate_source(
    index: Value, count: Value, displacement: Value, taps: Value
) -> tuple[Value, list[Value]]:
    """Along one axis: the first history pixel that a block reads, and the filter's taps."""
    # Only the clamp keeps the reads in bounds, and `freeze` defines its input even for NaN.
    phases = ir.emit(I64, f"freeze {(displacement * PHASE_COUNT).convert(I64)}")
    position = (index * BLOCK_SIZE + (MARGIN + 1 - TAP_COUNT // 2)) * PHASE_COUNT + phases
    last_start = count * BLOCK_SIZE + (2 * MARGIN + 1 - BLOCK_SIZE - TAP_COUNT)
    position = ir.clamp(position, 0, last_start * PHASE_COUNT)
    address = taps + position % PHASE_COUNT * (4 * TAP_COUNT)
    return position // PHASE_COUNT, [ir.load(address + 4 * tap, F32) for tap in range(TAP_COUNT)]


def _warp_strip(
    source: Value, stride: Value, x_taps: list[Value], y_taps: list[Value]
) -> list[Value]:
    """The residual in each row of a strip."""
    rows = []
    for y in range(BLOCK_SIZE + TAP_COUNT - 1):
        addresses = (source + y * stride + 2 * _CHANNEL_COUNT * x for x in range(TAP_COUNT))
        rows.append(_sum_products([_load_samples(address, I16) for address in addresses], x_taps))
    return [
        _sum_products(rows[y : y + TAP_COUNT], y_taps) * (1 / _HISTORY_SCALE) - _HISTORY_OFFSET
        for y in range(BLOCK_SIZE)
    ]


def generate_blend(symbol: str) -> ir.Module:
    module = ir.Module()
    with ir.define_function(module, symbol, *[POINTER] * 9, I64, I64) as parameters:
        frame, translated, blended, history, new_history = parameters[:5]
        vectors, details, weights, taps, row_count, column_count = parameters[5:]
        stride = (column_count * BLOCK_SIZE + 2 * MARGIN) * (2 * _CHANNEL_COUNT)

        def get_history_offset(x: Operand, y: Operand) -> Value:
            offset: Value = y * stride + x * (2 * _CHANNEL_COUNT)
            return offset

        for row in ir.loop(0, row_count):
            for column in ir.loop(0, column_count):
                pair_offset = 8 * (row * column_count + column)
                x_shift, y_shift = (ir.load(vectors + pair_offset + at, F32) for at in (0, 4))
                x, x_taps = _locate_source(column, column_count, x_shift, taps)
                y, y_taps = _locate_source(row, row_count, y_shift, taps)
                source = history + get_history_offset(x, y)
                target = new_history + get_history_offset(
                    column * BLOCK_SIZE + MARGIN, row * BLOCK_SIZE + MARGIN
                )
                for image in (frame, translated, blended):
                    _prefetch_block(image, (row + 1) * column_count + column)
                for array in (history, new_history):
                    next_row = get_history_offset(MARGIN, (row + 2) * BLOCK_SIZE + MARGIN)
                    _prefetch_block(array + next_row, column, sample_bytes=2)
                gradient_sums: list[Operand] = [0, 0]
                for strip in _list_strips(row, column, column_count, weights):
                    start = 2 * strip.sample_index
                    warped = _warp_strip(source + start, stride, x_taps, y_taps)
                    inputs, outputs = [], []
                    for index, offset in enumerate(strip.offsets):
                        pixels, new = (_load_samples(at + offset) for at in (frame, translated))
                        change = (warped[index] + pixels - new) * strip.factors[index]
                        result = ir.clamp(new + change, 0, 255)
                        _store_samples(blended + offset, result)
                        encoded = (result - pixels + _HISTORY_OFFSET) * _HISTORY_SCALE
                        _store_samples(target + index * stride + start, encoded, I16)
                        inputs.append(new)
                        outputs.append(result)
                    for index, rows in enumerate((inputs, outputs)):
                        gradient_sums[index] = _sum_gradients(rows) + gradient_sums[index]
                for index, vector in enumerate(gradient_sums):
                    ir.store(details + pair_offset + 4 * index, _sum_lanes(vector))
    return module


def generate_sharpen(symbol: str) -> ir.Module:
    module = ir.Module()
    with ir.define_function(module, symbol, *[POINTER] * 3, I64, I64) as parameters:
        blended, blurred, gains, row_count, column_count = parameters
        for row in ir.loop(0, row_count):
            for column in ir.loop(0, column_count):
                for image in (blended, blurred):
                    _prefetch_block(image, (row + 1) * column_count + column)
                for strip in _list_strips(row, column, column_count, gains):
                    for offset, gain in zip(strip.offsets, strip.factors, strict=True):
                        sharp, smooth = (_load_samples(at + offset) for at in (blended, blurred))
                        result = ir.clamp((sharp - smooth) * gain + sharp, 0, 255)
                        _store_samples(blurred + offset, result)
    return module
