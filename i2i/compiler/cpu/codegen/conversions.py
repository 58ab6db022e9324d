"""The kernels that convert frames to and from contiguous RGB, and the one that applies strength.

Chroma is replicated on the way to RGB and averaged on the way back, so a color within the RGB
gamut survives the round trip. For a YUV frame, `first_row` is even, and so is `end_row` unless it
is the height.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from i2i.compiler.cpu.codegen import ir
from i2i.compiler.cpu.codegen.ir import F32, I8, I16, POINTER, Value
from i2i.compiler.cpu.codegen.pixel_rows import (
    BLOCK_PIXELS,
    RGB_BYTES,
    Plane,
    Row,
    RowTask,
    load_channels,
    locate_row,
    loop_blocks,
    store_channels,
    sum_products,
    to_bytes,
    to_floats,
)
from i2i.images.pixel_formats import GRAY_WEIGHTS, PixelLayout

MAX_PLANE_COUNT = 3
_RGBA_BYTES = 4


class ConversionArguments(NamedTuple):
    width: Any = 0
    rgb: Plane = Plane()
    planes: tuple[Plane, ...] = (Plane(),) * MAX_PLANE_COUNT
    alpha: Plane = Plane()  # 4-byte pixels whose last byte is copied; null for an opaque result
    coefficients: Any = 0  # float32: a YUV frame's color matrix, or the strength


def _locate_frame_rows(
    arguments: ConversionArguments, layout: PixelLayout, rows: Sequence[Value]
) -> list[Row]:
    """Return `rows` of the first plane, then the row of each chroma plane."""
    first, *chroma = arguments.planes[: len(layout.planes)]
    return [
        *(locate_row(first, y, layout.get_pixel_bytes(0)) for y in rows),
        *(locate_row(p, rows[0], layout.get_pixel_bytes(i), 2) for i, p in enumerate(chroma, 1)),
    ]


def _loop_row_groups(layout: PixelLayout, task: RowTask) -> Iterator[list[Value]]:
    """Yield the rows that share their chroma. The last row of an odd height pairs with itself."""
    for y in ir.loop(task.first_row, task.end_row, 2 if layout.is_yuv else 1):
        yield [y, ir.minimum(y + 1, task.end_row - 1)] if layout.is_yuv else [y]


def _load_color_matrix(arguments: ConversionArguments) -> list[list[Value]]:
    address = arguments.coefficients.convert(POINTER)
    rows = [[ir.load(address + 4 * (4 * i + j), F32) for j in range(4)] for i in range(3)]
    return [[*weights, offset + 0.5] for *weights, offset in rows]


def generate_to_rgb(arguments: ConversionArguments, task: RowTask, layout: PixelLayout) -> None:
    matrix = _load_color_matrix(arguments) if layout.is_yuv else []
    for rows in _loop_row_groups(layout, task):
        inputs = _locate_frame_rows(arguments, layout, rows)
        outputs = [locate_row(arguments.rgb, y, RGB_BYTES) for y in rows]
        for sources, results in loop_blocks(arguments.width, inputs, outputs):
            if layout.is_yuv:
                _convert_yuv_block(layout, matrix, sources, results)
                continue
            channels = load_channels(sources[0], layout.planes[0], dtype=layout.dtype)
            store_channels(results[0], "yyy" if "y" in channels else "rgb", channels)


def _convert_yuv_block(
    layout: PixelLayout, matrix: list[list[Value]], sources: list[Value], results: list[Value]
) -> None:
    chroma: dict[str, Value] = {}
    for address, names in zip(sources[2:], layout.planes[1:], strict=True):
        chroma |= load_channels(address, names, BLOCK_PIXELS // 2)
    uv = [to_floats(chroma[name]) for name in "uv"]
    repeated = [x // 2 for x in range(BLOCK_PIXELS)]
    offsets = [sum_products(uv, row[1:3], row[3]).shuffle(repeated) for row in matrix]
    for source, result in zip(sources, results, strict=False):
        luma = to_floats(ir.load(source, I8 * BLOCK_PIXELS))
        # Luma has the same weight in each of the three channels.
        values = (to_bytes(ir.multiply_add(luma, matrix[0][0], offset)) for offset in offsets)
        store_channels(result, "rgb", dict(zip("rgb", values, strict=True)))


def generate_from_rgb(arguments: ConversionArguments, task: RowTask, layout: PixelLayout) -> None:
    matrix = _load_color_matrix(arguments) if layout.is_yuv else []
    is_opaque = arguments.alpha.address.equals(0)
    for rows in _loop_row_groups(layout, task):
        inputs = [locate_row(arguments.rgb, y, RGB_BYTES) for y in rows]
        outputs = _locate_frame_rows(arguments, layout, rows)
        if layout.has_alpha:  # an opaque result reads its own row instead, and ignores the values
            alpha_row = locate_row(arguments.alpha, rows[0], _RGBA_BYTES).address
            inputs.append(Row(ir.select(is_opaque, outputs[0].address, alpha_row), _RGBA_BYTES))
        for sources, results in loop_blocks(arguments.width, inputs, outputs):
            if layout.is_yuv:
                _convert_rgb_block(layout, matrix, sources, results)
                continue
            channels = load_channels(sources[0], "rgb")
            if layout.has_alpha:
                channels["a"] = ir.select(is_opaque, -1, load_channels(sources[1], "rgba")["a"])
            elif layout.planes[0] == "y":
                rgb = [*map(to_floats, channels.values())]
                channels["y"] = to_bytes(sum_products(rgb, GRAY_WEIGHTS, 0.5))
            store_channels(results[0], layout.planes[0], channels, layout.dtype)


def _convert_rgb_block(
    layout: PixelLayout, matrix: list[list[Value]], sources: list[Value], results: list[Value]
) -> None:
    top, bottom = ([*load_channels(source, "rgb").values()] for source in sources)
    for row, result in zip((top, bottom), results, strict=False):
        luma = sum_products([*map(to_floats, row)], matrix[0][:3], matrix[0][3])
        ir.store(result, to_bytes(luma))
    means = [
        to_floats(_sum_pairs(upper) + _sum_pairs(lower)) * 0.25
        for upper, lower in zip(top, bottom, strict=True)
    ]
    u, v = (to_bytes(sum_products(means, row[:3], row[3])) for row in matrix[1:])
    for address, names in zip(results[2:], layout.planes[1:], strict=True):
        store_channels(address, names, {"u": u, "v": v})


def _sum_pairs(samples: Value) -> Value:
    pairs = samples.reinterpret(I16)
    return (pairs & 0xFF) + (pairs >> 8)


def generate_blend(arguments: ConversionArguments, task: RowTask) -> None:
    """Interpolate in place from the original, in the first plane, to the translation, in `rgb`."""
    strength = ir.load(arguments.coefficients.convert(POINTER), F32)
    for y in ir.loop(task.first_row, task.end_row):
        rows = [locate_row(plane, y, 1) for plane in (arguments.planes[0], arguments.rgb)]
        for sources, (result,) in loop_blocks(arguments.width * RGB_BYTES, rows, rows[1:]):
            original, translated = (to_floats(ir.load(s, I8 * BLOCK_PIXELS)) for s in sources)
            blend = ir.multiply_add(translated - original, strength, original + 0.5)
            ir.store(result, to_bytes(blend))
