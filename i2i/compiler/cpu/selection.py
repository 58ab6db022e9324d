"""Choosing a fused group's convolution kernel: its method, precision and register tile."""

import math

from i2i.compiler.cpu.kernels import (
    OPERAND_BYTES,
    RGB_LANES,
    ConvolutionKernel,
    Format,
    Gemm,
    Method,
)
from i2i.compiler.cpu.targets import Target
from i2i.compiler.cpu.winograd import MAX_POINT_COUNT, Window, create_tile_transform
from i2i.compiler.fusion import FusedGroup
from i2i.compiler.symbolic import round_up

_MIN_WIDE_CHANNELS = 8  # with fewer inputs, neither transforms nor dot products are faster
_SPANS = (6, 4, 2)
_MIN_LARGE_TILES = 100  # for a span of 6; with fewer, its overhang and its weights cancel its gain
_MAX_STRIDED_SPAN = 4  # beyond it, a block of transformed tiles outgrows the cache
_DEPTHWISE_TILE_PIXELS = 6
_MAX_DIRECT_WEIGHT_BYTES = 2**21  # a direct kernel reads all of them for every row
_MAX_WINOGRAD_WEIGHT_BYTES = 2**27
# Input times output channels, by lanes: with fewer, the transforms cost more than they save.
_MIN_STRIDED_WINOGRAD_PAIRS = {4: 24 * 48, 8: 24 * 48, 16: 64 * 128}
_MIN_STRIDED_WINOGRAD_TILES = 16  # fewer do not amortize fetching the transformed weights


def _get_window(group: FusedGroup) -> Window:
    geometry = (group.kernel_size, group.stride, group.dilation, group.pads)
    return Window(*geometry, group.transposed, group.merges_phases)


def _count_input_channels(group: FusedGroup) -> int:
    if group.dense_weights is None:
        assert group.depthwise_weights is not None
        return len(group.depthwise_weights)
    return int(group.dense_weights.shape[0 if group.transposed else 1])


def select_span(group: FusedGroup, result_area: int, target: Target) -> int:
    """Return the m of Winograd's F(m, r), or 1. A larger m trades multiplications for weights."""
    if group.depthwise_weights is not None or group.dilation > 1 or group.kernel_size < 3:
        return 1
    if group.merges_phases:
        return MAX_POINT_COUNT + 1 - group.kernel_size // 2
    window = _get_window(group)
    column_count = group.output_count * (4 if group.upsample or group.shuffle else 1)
    pair_count = _count_input_channels(group) * column_count
    is_strided = group.stride > 1 or group.transposed
    if _count_input_channels(group) < _MIN_WIDE_CHANNELS:
        return 1
    if is_strided and pair_count < _MIN_STRIDED_WINOGRAD_PAIRS[target.lanes]:
        return 1
    tap_count = max(len(taps) for _, taps in window.decompose())
    for span in _SPANS:
        if span + tap_count - 1 > MAX_POINT_COUNT or (is_strided and span > _MAX_STRIDED_SPAN):
            continue
        transform = create_tile_transform(window, span)
        tile_count = result_area / transform.output_size**2
        min_count = _MIN_LARGE_TILES if span > 4 else _MIN_STRIDED_WINOGRAD_TILES * is_strided
        is_amortized = tile_count >= min_count
        if is_amortized and 4 * pair_count * transform.point_count**2 <= _MAX_WINOGRAD_WEIGHT_BYTES:
            return span
    return 1


def select_convolution(
    group: FusedGroup, source: Format, target: Target, precision: str, span: int
) -> ConvolutionKernel:
    """Return a kernel without an epilogue, whose result is float32."""
    input_count = _count_input_channels(group) * (4 if group.merges_phases else 1)
    output_count = group.output_count
    has_phase_inputs = group.transposed or (group.upsample and group.depthwise_weights is not None)
    shares_inputs = group.phase_count > 1 and not has_phase_inputs
    method: Method = "direct" if group.depthwise_weights is None else "separable"
    if group.dense_weights is None:
        method, channels, lanes = (
            "depthwise",
            source.channels,
            math.gcd(target.lanes, source.channels),
        )
        gemm = Gemm("fp32", input_count, lanes, 1, _DEPTHWISE_TILE_PIXELS)
    elif group.precedes_output and input_count >= _MIN_WIDE_CHANNELS and not shares_inputs:
        channels = RGB_LANES
        gemm = _select_narrow_gemm(input_count, output_count, source, target, precision)
    else:
        uses_winograd = span > 1 and _suits_winograd(group, precision)
        precision = "fp32" if uses_winograd else _select_precision(group, source, target, precision)
        is_large = group.dense_weights.size * OPERAND_BYTES[precision] > _MAX_DIRECT_WEIGHT_BYTES
        if uses_winograd or (method == "direct" and is_large and not source.is_image):
            method, span = "tiled", span if uses_winograd else 1
        lanes = target.lanes * (2 if precision == "fp16" else 1)
        alignment = max(target.channel_alignment, lanes)
        if shares_inputs:  # two horizontally adjacent phases may share a vector
            alignment = RGB_LANES if output_count <= RGB_LANES else max(alignment // 2, RGB_LANES)
        channels = round_up(output_count, alignment)
        vector_count = channels * (4 if shares_inputs else 1) // lanes
        tile = next(tile for tile in target.register_tiles if vector_count % tile[0] == 0)
        gemm = Gemm(precision, input_count, lanes, *tile)
    separates_phases = method == "tiled" and group.transposed  # in its transform
    return ConvolutionKernel(
        method=method,
        source=source,
        result=Format(channels),
        gemm=gemm,
        window=_get_window(group),
        padding=group.padding,
        signed=group.signed,
        phase_count=1 if separates_phases else group.phase_count,
        has_phase_inputs=has_phase_inputs and not separates_phases,
        span=span if method == "tiled" else 1,
    )


def _suits_winograd(group: FusedGroup, precision: str) -> bool:
    """Its transforms amplify rounding errors, so it runs in fp32. At stride 1 it beats 16 bits."""
    is_strided = group.stride > 1 or group.transposed
    return precision == "fp32" or (precision != "int8" and not is_strided)


def _select_precision(group: FusedGroup, source: Format, target: Target, precision: str) -> str:
    # An image's three channels nearly fill one int8 word, but gain nothing from 16 bits.
    takes_bytes = source.is_image and precision == "int8" and group.depthwise_weights is None
    if _count_input_channels(group) < _MIN_WIDE_CHANNELS and not takes_bytes:
        return "fp32"
    # A ResNet's decoder, with as few as one tap per phase, would cause most of int8's error.
    if precision == "int8" and group.transposed and group.kernel_size == 3:
        return next(name for name in ("bf16", "fp16", "fp32") if name in target.precisions)
    return precision


def _select_narrow_gemm(
    input_count: int, output_count: int, source: Format, target: Target, precision: str
) -> Gemm:
    """It produces the image, where int8's error would be most visible."""
    lanes = math.gcd(target.lanes, source.channels)
    pixel_count = 4 if output_count <= 3 else 2  # larger tiles spill, even on NEON
    fills_vectors = source.channels % (2 * target.lanes) == 0
    uses_bf16 = precision != "fp32" and "bf16" in target.precisions and fills_vectors
    return Gemm(
        "bf16" if uses_bf16 else "fp32", input_count, lanes, output_count, pixel_count, True
    )
