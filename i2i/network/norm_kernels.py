"""Instance norm with a fused rectifier for training on CUDA: two launches in each direction.

A tensor is [image, pixel, channel]. The grid is (pixel chunk, channel block, image).
"""

import torch
import triton
import triton.language as tl

from i2i.model.layers import NORM_EPSILON

_EPSILON = tl.constexpr(NORM_EPSILON)
_MAX_CHUNKS = tl.constexpr(32)
_BLOCK_VALUES = 4096


@triton.jit
def _load_statistics(statistics, gain, bias, channel, CHANNELS: tl.constexpr):
    """Return the mean, reciprocal standard deviation, gain and bias, each as [1, channels]."""
    row, mask = statistics + tl.program_id(2) * 2 * CHANNELS, channel < CHANNELS
    return (
        tl.load(row + channel, mask, 0.0)[None, :],
        tl.load(row + CHANNELS + channel, mask, 0.0)[None, :],
        tl.load(gain + channel, mask, 0.0)[None, :],
        tl.load(bias + channel, mask, 0.0)[None, :],
    )


@triton.jit
def _get_block(first_pixel, end_pixel, channel, CHANNELS: tl.constexpr, PIXELS: tl.constexpr):
    pixel = first_pixel + tl.arange(0, PIXELS)
    mask = (pixel < end_pixel)[:, None] & (channel < CHANNELS)[None, :]
    return pixel[:, None] * CHANNELS + channel[None, :], mask


@triton.jit(do_not_specialize=["pixel_count", "chunk_size"])
def reduce_chunks(
    x,
    gradient,
    gain,
    bias,
    statistics,
    partial_sums,
    pixel_count,
    chunk_size,
    negative_slope,
    BACKWARD: tl.constexpr,
    CHANNELS: tl.constexpr,
    PIXELS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Write two sums for each chunk and channel.

    Forward, they are of d and d^2, where d is the deviation from the first pixel. Backward, they
    are of g and g * normalized, where g is the gradient before the rectifier.
    """
    channel = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    image_offset = tl.program_id(2).to(tl.int64) * pixel_count * CHANNELS
    x, gradient = x + image_offset, gradient + image_offset
    if BACKWARD:
        mean, rstd, gains, biases = _load_statistics(statistics, gain, bias, channel, CHANNELS)
    else:
        mean = tl.load(x + channel, channel < CHANNELS, 0.0).to(tl.float32)[None, :]
    first_sum = tl.zeros((PIXELS, BLOCK), tl.float32)
    second_sum = tl.zeros((PIXELS, BLOCK), tl.float32)
    start = tl.program_id(0) * chunk_size
    end = tl.minimum(start + chunk_size, pixel_count)
    for first_pixel in range(start, end, PIXELS):
        offset, mask = _get_block(first_pixel, end, channel, CHANNELS, PIXELS)
        deviation = tl.where(mask, tl.load(x + offset, mask, 0.0).to(tl.float32) - mean, 0.0)
        term = deviation
        if BACKWARD:
            deviation *= rstd
            term = tl.load(gradient + offset, mask, 0.0).to(tl.float32)
            term = tl.where(deviation * gains + biases > 0, term, term * negative_slope)
        first_sum += term
        second_sum += term * deviation
    row = partial_sums + (tl.program_id(2) * tl.num_programs(0) + tl.program_id(0)) * 2 * CHANNELS
    tl.store(row + channel, tl.sum(first_sum, 0), channel < CHANNELS)
    tl.store(row + CHANNELS + channel, tl.sum(second_sum, 0), channel < CHANNELS)


@triton.jit(do_not_specialize=["pixel_count", "chunk_size"])
def apply_chunks(
    x,
    gradient,
    gain,
    bias,
    statistics,
    partial_sums,
    output,
    pixel_count,
    chunk_size,
    negative_slope,
    BACKWARD: tl.constexpr,
    CHANNELS: tl.constexpr,
    PIXELS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Merge the partial sums, then write the result and `statistics`, or the input's gradient."""
    channel = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    channel_mask, chunk = channel < CHANNELS, tl.arange(0, _MAX_CHUNKS)
    image_offset = tl.program_id(2).to(tl.int64) * pixel_count * CHANNELS
    x, gradient, output = x + image_offset, gradient + image_offset, output + image_offset
    rows = (tl.program_id(2) * tl.num_programs(0) + chunk) * 2 * CHANNELS
    sums = partial_sums + rows[:, None] + channel[None, :]
    sum_mask = (chunk < tl.num_programs(0))[:, None] & channel_mask[None, :]
    first_mean = tl.sum(tl.load(sums, sum_mask, 0.0), 0) / pixel_count
    second_mean = tl.sum(tl.load(sums + CHANNELS, sum_mask, 0.0), 0) / pixel_count
    if BACKWARD:
        mean, rstd, gains, biases = _load_statistics(statistics, gain, bias, channel, CHANNELS)
    else:
        means = tl.load(x + channel, channel_mask, 0.0).to(tl.float32) + first_mean
        rstds = 1 / tl.sqrt(tl.maximum(second_mean - first_mean * first_mean, 0.0) + _EPSILON)
        if tl.program_id(0) == 0:
            row = statistics + tl.program_id(2) * 2 * CHANNELS
            tl.store(row + channel, means, channel_mask)
            tl.store(row + CHANNELS + channel, rstds, channel_mask)
        mean, rstd = means[None, :], rstds[None, :]
        gains = tl.load(gain + channel, channel_mask, 0.0)[None, :]
        biases = tl.load(bias + channel, channel_mask, 0.0)[None, :]
    start = tl.program_id(0) * chunk_size
    end = tl.minimum(start + chunk_size, pixel_count)
    for first_pixel in range(start, end, PIXELS):
        offset, mask = _get_block(first_pixel, end, channel, CHANNELS, PIXELS)
        normalized = (tl.load(x + offset, mask, 0.0).to(tl.float32) - mean) * rstd
        result = normalized * gains + biases
        slope = tl.where(result > 0, 1.0, negative_slope)
        if BACKWARD:
            result = tl.load(gradient + offset, mask, 0.0).to(tl.float32) * slope
            result -= first_mean[None, :] + normalized * second_mean[None, :]
            result *= gains * rstd
        else:
            result *= slope
        tl.store(output + offset, result.to(output.dtype.element_ty), mask)


def _launch_kernels(x, gradient, gain, bias, statistics, negative_slope):
    """Return the output and the partial sums. The pass is forward if `gradient` is None."""
    image_count, channel_count, height, width = x.shape
    block = min(64, triton.next_power_of_2(channel_count))
    pixel_count, block_pixels = height * width, _BLOCK_VALUES // block
    chunk_size = triton.cdiv(pixel_count, _MAX_CHUNKS.value * block_pixels) * block_pixels
    grid = (triton.cdiv(pixel_count, chunk_size), triton.cdiv(channel_count, block), image_count)
    partial_sums = statistics.new_empty(image_count * grid[0], 2, channel_count)
    output = torch.empty_like(x)
    tensors = (x, x if gradient is None else gradient, gain, bias, statistics, partial_sums)
    scalars = (pixel_count, chunk_size, float(negative_slope))
    constants = (gradient is not None, channel_count, block_pixels, block)
    reduce_chunks[grid](*tensors, *scalars, *constants, num_warps=8)
    apply_chunks[grid](*tensors, output, *scalars, *constants, num_warps=8)
    return output, partial_sums


class FusedInstanceNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, gain, bias, negative_slope):
        x = x.contiguous(memory_format=torch.channels_last)
        statistics = gain.new_empty(len(x), 2, x.shape[1])
        ctx.save_for_backward(x, gain, bias, statistics)
        ctx.negative_slope = negative_slope
        return _launch_kernels(x, None, gain, bias, statistics, negative_slope)[0]

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, gradient):
        x, *parameters = ctx.saved_tensors
        gradient = gradient.contiguous(memory_format=torch.channels_last)
        x_gradient, partial_sums = _launch_kernels(x, gradient, *parameters, ctx.negative_slope)
        bias_gradient, gain_gradient = partial_sums.sum(0)
        return x_gradient, gain_gradient, bias_gradient, None
