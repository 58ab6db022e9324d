"""What the kernels on 8-bit images share: rows in blocks of pixels, and their channels.

    void kernel(const Arguments *, first_row, end_row, thread)

Each kernel has its own `Arguments`, a struct of 64-bit integers.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from i2i.compiler.cpu.codegen import ir
from i2i.compiler.cpu.codegen.ir import F32, I8, I32, I64, POINTER, Operand, Value

ROW_KERNEL_PARAMETERS = (POINTER, I64, I64, I64)
BLOCK_PIXELS = 16
RGB_BYTES = 3


class RowTask(NamedTuple):
    first_row: Value
    end_row: Value
    thread: Value


class Plane(NamedTuple):
    address: Any = 0
    row_stride: Any = 0


class Row(NamedTuple):
    address: Value
    pixel_bytes: int
    subsampling: int = 1
    is_padded: bool = False  # whether a whole block may be accessed at its end


def locate_row(plane: Plane, y: Value, pixel_bytes: int, subsampling: int = 1) -> Row:
    address = plane.address.convert(POINTER) + y // subsampling * plane.row_stride
    return Row(address, pixel_bytes, subsampling)


def loop_blocks(
    width: Value, inputs: Sequence[Row], outputs: Sequence[Row]
) -> Iterator[tuple[list[Value], list[Value]]]:
    """Yield the addresses of a block of pixels in each of `inputs` and `outputs`.

    A last, partial block goes through buffers on the stack, unless its row is padded.
    """
    rows, input_count = [*inputs, *outputs], len(inputs)
    for x in ir.loop(0, width // BLOCK_PIXELS * BLOCK_PIXELS, BLOCK_PIXELS):
        addresses = [row.address + x // row.subsampling * row.pixel_bytes for row in rows]
        yield addresses[:input_count], addresses[input_count:]
    with ir.when((remainder := width % BLOCK_PIXELS) > 0):
        x = width - remainder
        starts = [row.address + x // row.subsampling * row.pixel_bytes for row in rows]
        addresses, copies = [*starts], []
        for index, row in enumerate(rows):
            if not row.is_padded:
                addresses[index] = ir.Variable(0, I8 * (BLOCK_PIXELS * row.pixel_bytes)).address
                count = (remainder + (row.subsampling - 1)) // row.subsampling
                copies.append((index, count, row.pixel_bytes))
        for index, count, pixel_bytes in (copy for copy in copies if copy[0] < input_count):
            # One more pixel completes the last pair of an odd width.
            for x in ir.loop(0, ir.minimum(count + 1, BLOCK_PIXELS)):
                source = starts[index] + ir.minimum(x, count - 1) * pixel_bytes
                _copy_pixel(source, addresses[index] + x * pixel_bytes, pixel_bytes)
        yield addresses[:input_count], addresses[input_count:]
        for index, count, pixel_bytes in (copy for copy in copies if copy[0] >= input_count):
            for offset in ir.loop(0, count * pixel_bytes, pixel_bytes):
                _copy_pixel(addresses[index] + offset, starts[index] + offset, pixel_bytes)


def _copy_pixel(source: Value, destination: Value, pixel_bytes: int) -> None:
    ir.store(destination, ir.load(source, I8 * pixel_bytes))


def to_floats(samples: Value) -> Value:
    return samples.convert(I32, signed=False).convert(F32)


def to_bytes(values: Value) -> Value:
    """Truncate and saturate. Each caller has added 0.5 to an offset, so that this rounds."""
    return ir.clamp(values.convert(I32), 0, 255).convert(I8)


def load_channels(
    address: Value, names: str, pixel_count: int = BLOCK_PIXELS, dtype: str = "uint8"
) -> dict[str, Value]:
    """Return a vector of bytes for each interleaved channel in `names`."""
    sample_count = pixel_count * len(names)
    if dtype == "uint8":
        samples = ir.load(address, I8 * sample_count)
    else:
        values = ir.load(address, F32 * sample_count)
        values = ir.select(values > 0, ir.select(values < 1, values, 1), 0)  # NaN becomes 0
        samples = to_bytes(values * 255 + 0.5)
    return {
        name: samples.shuffle(range(index, sample_count, len(names)))
        for index, name in enumerate(names)
    }


def store_channels(
    address: Value, names: str, channels: dict[str, Value], dtype: str = "uint8"
) -> None:
    vectors = [channels[name] for name in names]
    lanes = vectors[0].type.lanes
    samples = vectors[0]
    if len(vectors) > 1:
        vectors += [ir.to_value(0, samples.type)] * (len(vectors) % 2)
        half = len(vectors) // 2
        indices = (channel * lanes + x for x in range(lanes) for channel in range(len(names)))
        # LLVM recognizes an interleaving store only if one shuffle directly feeds it.
        samples = ir.concatenate(vectors[:half]).shuffle(indices, ir.concatenate(vectors[half:]))
    ir.store(address, samples if dtype == "uint8" else to_floats(samples) / 255)


def sum_products(values: Sequence[Value], weights: Sequence[Operand], offset: Operand) -> Value:
    for value, weight in zip(values, weights, strict=True):
        offset = ir.multiply_add(value, weight, offset)
    total: Value = offset
    return total
