"""The Triton kernels. Feature maps are NHWC, and are stored normalized and activated.

So a convolution's loads are plain copies, which Triton pipelines. A layer without a norm is one
launch of `convolve`. One with a norm adds `merge_moments`, and an elementwise `finish`.
Upper-case parameters are compile-time constants. The last grid axis is the image in the batch.
"""

import triton
import triton.language as tl
from triton.language.extra import cuda

from i2i.model import layers

_EPSILON = tl.constexpr(layers.NORM_EPSILON)
_LEAKY_SLOPE = tl.constexpr(layers.LEAKY_SLOPE)
_SELU_SCALE = tl.constexpr(layers.SELU_SCALE)
_SELU_SATURATION = tl.constexpr(layers.SELU_SCALE * layers.SELU_ALPHA)
_MAX_FP32 = tl.constexpr(3.4e38)


@triton.jit
def _wait_for_previous_kernel(DEPENDENT_LAUNCH: tl.constexpr):
    """From Hopper on, a kernel can be scheduled while the previous one is still running."""
    if DEPENDENT_LAUNCH:
        cuda.gdc_wait()
        cuda.gdc_launch_dependents()


@triton.jit
def _apply_activation(x, ACTIVATION: tl.constexpr):
    if ACTIVATION == "relu":
        x = tl.maximum(x, 0.0)
    elif ACTIVATION == "leaky":
        x = tl.maximum(x, _LEAKY_SLOPE * x)
    elif ACTIVATION == "selu":
        negative = _SELU_SATURATION * tl.exp(tl.minimum(x, 0.0)) - _SELU_SATURATION
        x = tl.where(x > 0, _SELU_SCALE * x, negative)
    elif ACTIVATION == "tanh":
        x = 1 / (1 + tl.exp(tl.minimum(-2 * x, 80.0)))
    else:
        tl.static_assert(ACTIVATION == "none")
    return x


@triton.jit
def _flag_non_finite(values, overflow_flag):
    """An fp16 overflow stores an infinity, which reaches the sums of whatever reads it next."""
    tl.store(overflow_flag, 1, ~(tl.abs(tl.sum(values)) < _MAX_FP32))


@triton.jit
def _load_values(pointers, mask):
    """Load a feature map as it is stored, or an 8-bit image as fp32 in [0, 1]."""
    values = tl.load(pointers, mask, 0)
    if values.dtype == tl.uint8:
        values = values.to(tl.float32) * (1 / 255)
    return values


@triton.jit
def _get_offsets(y, x, channel, height, width, CHANNELS: tl.constexpr):
    return ((tl.program_id(2) * height + y) * width + x).to(tl.int64) * CHANNELS + channel


@triton.jit
def _pad_index(index, size, PADDING: tl.constexpr):
    if PADDING == "reflect":
        index = tl.abs(index)
        index = tl.minimum(index, 2 * size - 2 - index)
    if PADDING != "zeros":
        index = tl.minimum(tl.maximum(index, 0), size - 1)
    return index


@triton.jit
def _load_padded(
    source,  # points to row `first_row`, so that offsets fit in 32 bits
    first_row,
    y,
    x,
    channel,
    mask,
    height,
    width,
    CHANNELS: tl.constexpr,
    PADDING: tl.constexpr,
    SIGNED: tl.constexpr,
):
    y, x = _pad_index(y, height, PADDING), _pad_index(x, width, PADDING)
    if PADDING == "zeros":
        mask = mask & (y >= 0) & (y < height) & (x >= 0) & (x < width)
    offsets = ((y - first_row) * width + x) * CHANNELS + channel
    values = _load_values(source + offsets, tl.broadcast_to(mask, offsets.shape))
    if SIGNED:
        values = tl.where(mask, 2 * values.to(tl.float32) - 1, 0.0)
    return values


@triton.jit
def _store_output(
    values,  # [pixel, column], in fp32
    y,
    x,
    channel,
    mask,
    residual,
    image,
    output,
    overflow_flag,
    residual_height,
    residual_width,
    output_height,
    output_width,
    OUTPUT_CHANNELS: tl.constexpr,
    CHANNEL_OFFSET: tl.constexpr,
    ACTIVATION: tl.constexpr,
    RESIDUAL: tl.constexpr,
    BLEND: tl.constexpr,
    CHECK_OVERFLOW: tl.constexpr,
):
    """The fused epilogue: activate, add the residual, blend by the mask, crop and store."""
    mask = mask & (y < output_height) & (x < output_width)
    if CHECK_OVERFLOW:  # before an activation can hide it
        _flag_non_finite(values, overflow_flag)
    if BLEND:  # every fourth column holds the logit of the three before it
        logits = tl.where(channel == 3, values, 0.0)
        logits = tl.reshape(logits, (values.shape[0], values.shape[1] // 4, 4))
        logits = tl.broadcast_to(tl.sum(logits, 2)[:, :, None], logits.shape)
        blend_weight = _apply_activation(tl.reshape(logits, values.shape), "tanh")
        mask = mask & (channel < 3)
    values = _apply_activation(values, ACTIVATION)
    if RESIDUAL:
        offsets = _get_offsets(y, x, channel, residual_height, residual_width, OUTPUT_CHANNELS)
        values += _load_values(residual + offsets, mask).to(tl.float32)
    offsets = _get_offsets(y, x, channel, output_height, output_width, OUTPUT_CHANNELS)
    if BLEND:
        original = _load_values(image + offsets, mask)
        values = original + blend_weight * (values - original)
    if output.dtype.element_ty == tl.uint8:
        if CHECK_OVERFLOW and residual.dtype.element_ty == tl.float16:
            _flag_non_finite(values, overflow_flag)
        values = tl.minimum(tl.maximum(values, 0.0), 1.0) * 255 + 0.5
    tl.store(output + offsets + CHANNEL_OFFSET, values.to(output.dtype.element_ty), mask)


@triton.jit
def convolve(
    source,
    depthwise_weights,  # [grid phase, tap, input channel]
    weights,  # [grid phase, tap, input channel, column], or [input channel, column] if SEPARABLE
    bias,  # [column]
    moments,  # [image, tile and phase, (count, mean, sum of squared deviations), channel]
    residual,
    image,
    output,
    overflow_flag,
    height,
    width,
    residual_height,
    residual_width,
    output_height,
    output_width,
    INPUT_CHANNELS: tl.constexpr,
    CHANNELS: tl.constexpr,
    SIGNED: tl.constexpr,
    PADDING: tl.constexpr,
    PAD_BEFORE: tl.constexpr,
    KERNEL_SIZE: tl.constexpr,
    STRIDE: tl.constexpr,
    DILATION: tl.constexpr,
    SEPARABLE: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    COLUMN_PHASES: tl.constexpr,  # phases that share their inputs are columns of one product
    GRID_PHASES: tl.constexpr,  # the others are separate programs
    NORM: tl.constexpr,
    ACTIVATION: tl.constexpr,
    RESIDUAL: tl.constexpr,
    BLEND: tl.constexpr,
    CHECK_OVERFLOW: tl.constexpr,
    DEPENDENT_LAUNCH: tl.constexpr,
    TILE_HEIGHT: tl.constexpr,
    TILE_WIDTH: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    BLOCK_INPUTS: tl.constexpr,
):
    """One tile of pixels by one block of columns, as a matrix product on the tensor cores."""
    TILE_PIXELS: tl.constexpr = TILE_HEIGHT * TILE_WIDTH
    TAPS: tl.constexpr = KERNEL_SIZE * KERNEL_SIZE
    COLUMNS: tl.constexpr = COLUMN_PHASES * CHANNELS
    COLUMN_BLOCKS: tl.constexpr = (COLUMNS + BLOCK_COLUMNS - 1) // BLOCK_COLUMNS
    PHASES: tl.constexpr = COLUMN_PHASES * GRID_PHASES
    dtype: tl.constexpr = weights.dtype.element_ty

    # Programs that read the same input tile are adjacent, so they share it in the cache.
    program = tl.program_id(0)
    tile = program // (COLUMN_BLOCKS * GRID_PHASES)
    grid_phase = program // COLUMN_BLOCKS % GRID_PHASES
    column = (program % COLUMN_BLOCKS * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS))[None, :]
    column_mask = column < COLUMNS
    row_count, column_count = tl.cdiv(height, STRIDE), tl.cdiv(width, STRIDE)
    tile_top = tile // tl.cdiv(column_count, TILE_WIDTH) * TILE_HEIGHT
    tile_left = tile % tl.cdiv(column_count, TILE_WIDTH) * TILE_WIDTH
    y = (tile_top + tl.arange(0, TILE_PIXELS) // TILE_WIDTH)[:, None]
    x = (tile_left + tl.arange(0, TILE_PIXELS) % TILE_WIDTH)[:, None]
    top, left = y * STRIDE - PAD_BEFORE, x * STRIDE - PAD_BEFORE
    if TRANSPOSED:
        top, left = top + grid_phase // 2, left + grid_phase % 2
    first_row = tile_top * STRIDE
    source += _get_offsets(first_row, 0, 0, height, width, INPUT_CHANNELS)
    _wait_for_previous_kernel(DEPENDENT_LAUNCH)

    accumulators = tl.zeros((TILE_PIXELS, BLOCK_COLUMNS), tl.float32)
    # A dense convolution reduces over one flat (tap, channel) axis, so no block is partly empty.
    DEPTH: tl.constexpr = INPUT_CHANNELS if SEPARABLE else TAPS * INPUT_CHANNELS
    if not SEPARABLE:
        weights += grid_phase * DEPTH * COLUMNS
    for first in range(0, DEPTH, BLOCK_INPUTS):
        k = first + tl.arange(0, BLOCK_INPUTS)
        k_mask = k < DEPTH
        if DEPTH % BLOCK_INPUTS == 0:  # a constant mask is compiled away
            k_mask = tl.full((BLOCK_INPUTS,), True, tl.int1)
        if SEPARABLE:
            inputs = tl.zeros((TILE_PIXELS, BLOCK_INPUTS), dtype)
            tap_weights = depthwise_weights + grid_phase * TAPS * INPUT_CHANNELS + k
            # Unrolled, Triton would move every tap through shared memory, not just their sum.
            for row in range(KERNEL_SIZE):
                for tap in tl.static_range(KERNEL_SIZE):
                    values = _load_padded(
                        source, first_row, top + row * DILATION, left + tap * DILATION,
                        k[None, :], k_mask[None, :], height, width, INPUT_CHANNELS, PADDING, SIGNED,
                    )  # fmt: skip
                    offset = (row * KERNEL_SIZE + tap) * INPUT_CHANNELS
                    weight = tl.load(tap_weights + offset, k_mask, 0.0)
                    inputs = tl.fma(values.to(dtype), weight[None, :], inputs)
        else:
            tap_y = top + (k // (KERNEL_SIZE * INPUT_CHANNELS) * DILATION)[None, :]
            tap_x = left + (k // INPUT_CHANNELS % KERNEL_SIZE * DILATION)[None, :]
            inputs = _load_padded(
                source, first_row, tap_y, tap_x, (k % INPUT_CHANNELS)[None, :], k_mask[None, :],
                height, width, INPUT_CHANNELS, PADDING, SIGNED,
            ).to(dtype)  # fmt: skip
        matrix = tl.load(
            weights + k[:, None] * COLUMNS + column, k_mask[:, None] & column_mask, 0.0
        )
        accumulators = tl.dot(inputs, matrix, accumulators, input_precision="tf32x3")

    pixel_mask = (y < row_count) & (x < column_count)
    phase, channel = grid_phase, column
    if COLUMN_PHASES > 1:
        phase, channel = column // CHANNELS, column % CHANNELS
    if PHASES > 1:
        y, x = 2 * y + phase // 2, 2 * x + phase % 2
    if NORM:
        offsets = _get_offsets(y, x, channel, output_height, output_width, CHANNELS)
        tl.store(output + offsets, accumulators.to(dtype), pixel_mask & column_mask)
        # Reloading changes the layout, so that sums over pixels need a sixth of the shuffles.
        tl.debug_barrier()
        rounded = tl.load(output + offsets, pixel_mask & column_mask, 0.0)
        # The moments are of the rounded values, and centered, so a flat map normalizes to zero.
        count = tl.minimum(TILE_HEIGHT, row_count - tile_top).to(tl.float32)
        count *= tl.minimum(TILE_WIDTH, column_count - tile_left)
        mean = tl.sum(rounded.to(tl.float32), 0)[None, :] / count
        deviations = tl.where(pixel_mask, rounded.to(tl.float32) - mean, 0.0)
        tile_count = tl.num_programs(0) // (COLUMN_BLOCKS * GRID_PHASES)
        record = moments + _get_offsets(tile, phase, channel, tile_count, PHASES, 3 * CHANNELS)
        tl.store(record, tl.zeros_like(mean) + count, column_mask)
        tl.store(record + CHANNELS, mean, column_mask)
        tl.store(record + 2 * CHANNELS, tl.sum(deviations * deviations, 0)[None, :], column_mask)
    else:
        _store_output(
            accumulators + tl.load(bias + column, column_mask, 0.0),
            y, x, channel, pixel_mask & column_mask,
            residual, image, output, overflow_flag,
            residual_height, residual_width, output_height, output_width,
            CHANNELS - BLEND, 0, ACTIVATION, RESIDUAL, BLEND, CHECK_OVERFLOW,
        )  # fmt: skip


@triton.jit
def merge_moments(
    moments,
    parameters,  # [(gain, bias), channel]
    merged,  # records like those of `moments`, or [image, (scale, shift), channel] if FINAL
    overflow_flag,
    record_count,
    CHANNELS: tl.constexpr,
    FINAL: tl.constexpr,
    CHECK_OVERFLOW: tl.constexpr,
    DEPENDENT_LAUNCH: tl.constexpr,
    BLOCK_RECORDS: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
):
    """One level of a reduction tree: each program merges BLOCK_RECORDS records into one."""
    channel = tl.program_id(1) * BLOCK_CHANNELS + tl.arange(0, BLOCK_CHANNELS)
    channel_mask, first = channel < CHANNELS, tl.program_id(0) * BLOCK_RECORDS
    moments += _get_offsets(first, 0, 0, record_count, 1, 3 * CHANNELS)
    index = tl.arange(0, BLOCK_RECORDS)[:, None]
    records = moments + index * 3 * CHANNELS + channel[None, :]
    mask = (first + index < record_count) & channel_mask[None, :]
    _wait_for_previous_kernel(DEPENDENT_LAUNCH)
    pivot = tl.load(moments + CHANNELS + channel, channel_mask, 0.0)  # keeps a flat mean exact
    counts = tl.load(records, mask, 0.0)
    means = tl.load(records + CHANNELS, mask, 0.0) - pivot[None, :]
    square_sums = tl.load(records + 2 * CHANNELS, mask, 0.0)
    count = tl.maximum(tl.sum(counts, 0), 1.0)
    mean = tl.sum(counts * means, 0) / count
    means -= mean[None, :]
    square_sum = tl.sum(square_sums + counts * means * means, 0)
    if FINAL:
        if CHECK_OVERFLOW:
            _flag_non_finite(square_sum, overflow_flag)
        gain = tl.load(parameters + channel, channel_mask, 0.0)
        bias = tl.load(parameters + CHANNELS + channel, channel_mask, 0.0)
        scale = gain / tl.sqrt(square_sum / count + _EPSILON)
        merged += tl.program_id(2) * 2 * CHANNELS + channel
        tl.store(merged, scale, channel_mask)
        tl.store(merged + CHANNELS, bias - (pivot + mean) * scale, channel_mask)
    else:
        merged += _get_offsets(tl.program_id(0), 0, channel, tl.num_programs(0), 1, 3 * CHANNELS)
        tl.store(merged, count, channel_mask)
        tl.store(merged + CHANNELS, pivot + mean, channel_mask)
        tl.store(merged + 2 * CHANNELS, square_sum, channel_mask)


@triton.jit
def finish(
    source,
    affine,  # [image, (scale, shift), channel]
    residual,
    image,
    output,
    overflow_flag,
    height,
    width,
    residual_height,
    residual_width,
    output_height,
    output_width,
    CHANNELS: tl.constexpr,
    OUTPUT_CHANNELS: tl.constexpr,
    CHANNEL_OFFSET: tl.constexpr,
    NORM: tl.constexpr,
    ACTIVATION: tl.constexpr,
    RESIDUAL: tl.constexpr,
    BLEND: tl.constexpr,
    CHECK_OVERFLOW: tl.constexpr,
    DEPENDENT_LAUNCH: tl.constexpr,
    BLOCK_PIXELS: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
):
    """Apply a norm's scale and shift, then the epilogue. `output` may be `source` itself."""
    # In reverse, because the end of `source` was written last and is still in the L2 cache.
    block = tl.num_programs(0) - 1 - tl.program_id(0)
    blocks_per_row = tl.cdiv(output_width, BLOCK_PIXELS)
    y = tl.full((1, 1), block // blocks_per_row, tl.int32)
    x = (block % blocks_per_row * BLOCK_PIXELS + tl.arange(0, BLOCK_PIXELS))[:, None]
    channel = (tl.program_id(1) * BLOCK_CHANNELS + tl.arange(0, BLOCK_CHANNELS))[None, :]
    mask = (x < output_width) & (channel < CHANNELS)
    _wait_for_previous_kernel(DEPENDENT_LAUNCH)
    offsets = _get_offsets(y, x, channel, height, width, CHANNELS)
    values = _load_values(source + offsets, mask).to(tl.float32)
    if NORM:
        affine += tl.program_id(2) * 2 * CHANNELS + channel
        values *= tl.load(affine, channel < CHANNELS, 0.0)
        values += tl.load(affine + CHANNELS, channel < CHANNELS, 0.0)
    _store_output(
        values, y, x, channel, mask,
        residual, image, output, overflow_flag,
        residual_height, residual_width, output_height, output_width,
        OUTPUT_CHANNELS, CHANNEL_OFFSET, ACTIVATION, RESIDUAL, BLEND, CHECK_OVERFLOW,
    )  # fmt: skip
