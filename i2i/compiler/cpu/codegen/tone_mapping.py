"""`images.color_space.convert_to_srgb` for video: uint16 RGB to uint8 RGB, in one pass.

    void convert(source, result, decoding_table, encoding_table, matrix, luminance_weights,
                 hlg_gains, pixel_count)

The arrays are those of a `ColorTransform`. `pixel_count` is at least `LANE_COUNT`.
"""

from i2i.compiler.cpu.codegen import ir
from i2i.compiler.cpu.codegen.ir import F32, I8, I16, I32, I64, POINTER, Value
from i2i.images.color_space import HDR_TRANSFERS, HLG, compute_highlight_gain

LANE_COUNT = 8


def _gather(table: Value, type_: ir.Type, indices: list[Value]) -> Value:
    """Scalar loads, which are no slower than x86's gather instructions."""
    vector = ir.to_value(0, type_ * len(indices))
    for lane, index in enumerate(indices):
        item = ir.load(table + index * (type_.element_bits // 8), type_)
        vector = ir.emit(vector.type, f"insertelement {vector}, {item}, i32 {lane}")
    return vector


def _list_root_indices(linear: Value) -> list[Value]:
    """The indices into a table of 65536 entries, by the square root of 0 to 1."""
    indices = (ir.square_root(ir.clamp(linear, 0, 1)) * 65535 + 0.5).convert(I32) & 0xFFFF
    return [indices.shuffle([lane]).convert(I64, signed=False) for lane in range(LANE_COUNT)]


def _multiply_row(row: Value, channels: list[Value]) -> Value:
    first, *others = (value * ir.load(row + 4 * at, F32) for at, value in enumerate(channels))
    return sum(others, first)


def generate_conversion(transfer: int, symbol: str) -> ir.Module:
    module = ir.Module()
    with ir.define_function(module, symbol, *[POINTER] * 7, I64) as parameters:
        source, result, decoding_table, encoding_table, matrix, weights = parameters[:6]
        hlg_gains, pixel_count = parameters[6:]
        for index in ir.loop(0, pixel_count, LANE_COUNT):
            start = 3 * ir.minimum(index, pixel_count - LANE_COUNT)  # the last vector overlaps
            samples = [
                ir.load(source + 2 * start + 2 * offset, I16).convert(I64, signed=False)
                for offset in range(3 * LANE_COUNT)
            ]
            channels = [_gather(decoding_table, F32, samples[at::3]) for at in range(3)]
            if transfer == HLG:
                luminance = _multiply_row(weights, channels)
                gain = _gather(hlg_gains, F32, _list_root_indices(luminance))
                channels = [channel * gain for channel in channels]
            channels = [_multiply_row(matrix + 12 * row, channels) for row in range(3)]
            if transfer in HDR_TRANSFERS:
                peak = ir.maximum(ir.maximum(channels[0], channels[1]), channels[2])
                gain = compute_highlight_gain(peak, ir.maximum)
                channels = [channel * gain for channel in channels]
            for at, channel in enumerate(channels):
                for lane, entry in enumerate(_list_root_indices(channel)):
                    ir.store(result + start + (3 * lane + at), ir.load(encoding_table + entry, I8))
    return module
