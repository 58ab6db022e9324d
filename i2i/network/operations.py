"""Operations whose torch.nn.functional form trains slowly, or lacks a feature."""

import functools
import logging
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from i2i.errors import get_first_line
from i2i.model.layers import NORM_EPSILON, Padding
from i2i.network.winograd import can_use_winograd, convolve_winograd

log = logging.getLogger(__name__)

_MIN_BATCH_NORM_VALUES = 2**13  # in one image's feature map. Below this, a call per image is slower


def instance_norm(x: Tensor, gain: Tensor, bias: Tensor, negative_slope: float = 1) -> Tensor:
    """Normalize, then multiply negative values by `negative_slope`: 0 is a ReLU.

    Unlike F.instance_norm, this takes 1x1 feature maps and keeps the channels-last layout.
    """
    # The fused kernels have no second derivative. Losses that need one are computed in fp32.
    if x.is_cuda and x.dtype == torch.bfloat16 and (fused_norm := _load_fused_norm(x.device)):
        result: Tensor = fused_norm.apply(x, gain, bias, negative_slope)
        return result
    x = _normalize(x, gain, bias)
    if negative_slope == 1:
        return x
    return F.leaky_relu_(x, negative_slope) if negative_slope else x.relu_()


@functools.cache
def _load_fused_norm(device: torch.device) -> Any:
    """Return None where Triton cannot launch: on Windows, or without a C compiler."""
    try:
        from i2i.network.norm_kernels import FusedInstanceNorm

        x = torch.ones(1, 1, 1, 1, device=device)
        FusedInstanceNorm.apply(x, x, x, 1)
    except Exception as error:  # the importer's, the C compiler's or Triton's
        log.warning(
            "Triton cannot run (%s), so instance norms are not fused", get_first_line(error)
        )
        return None
    return FusedInstanceNorm


def _normalize(x: Tensor, gain: Tensor, bias: Tensor) -> Tensor:
    is_large_on_cpu = x.is_cpu and x[0].numel() >= _MIN_BATCH_NORM_VALUES
    if is_large_on_cpu and (x.requires_grad or _is_cpu_autocast(x)):
        # On one image a batch norm is equivalent, and its kernel is six times as fast.
        results = [
            F.batch_norm(image, None, None, gain, bias, training=True, momentum=0, eps=NORM_EPSILON)
            for image in x.split(1)
        ]
        return torch.cat(results) if len(x) > 1 else results[0]
    centered = x.float() - x.mean((2, 3), keepdim=True, dtype=torch.float32)
    rstd = (centered.square().mean((2, 3), keepdim=True) + NORM_EPSILON).rsqrt()
    return torch.addcmul(bias[:, None, None], centered, rstd * gain[:, None, None]).to(x.dtype)


def pad_image(x: Tensor, before: int, after: int, padding: Padding) -> Tensor:
    if padding == "zeros":
        return F.pad(x, (before, after) * 2)
    if not x.is_cuda:
        return F.pad(x, (before, after) * 2, padding)
    # CUDA's 2D kernels convert to NCHW and back. As a volume, NHWC keeps its layout.
    volume = F.pad(x.permute(0, 2, 3, 1), (0, 0, before, after, before, after), padding)
    return volume.permute(0, 3, 1, 2)


def convolve(
    x: Tensor, weight: Tensor, bias: Tensor | None, stride: int, padding: int, dilation: int
) -> Tensor:
    """Outside training this is F.conv2d, so exports are checked against independent code."""
    is_training = torch.is_grad_enabled() and (weight.requires_grad or x.requires_grad)
    if is_training and stride == dilation == 1 and can_use_winograd(x, weight, padding):
        return convolve_winograd(x, weight, bias, padding)
    return F.conv2d(x, weight, bias, stride, padding, dilation)


def _is_cpu_autocast(x: Tensor) -> bool:
    return x.is_cpu and torch.is_autocast_enabled("cpu")


class _WideDepthwise(torch.autograd.Function):
    """For large or dilated bf16 kernels, oneDNN's weight gradient is over 10x slower, or NaN."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, kernel: Tensor, padding: int, dilation: int) -> Tensor:
        ctx.save_for_backward(x, kernel)
        ctx.window = (1, padding, dilation, x.shape[1])
        return F.conv2d(x, kernel, None, *ctx.window)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None, None]:
        (x, kernel), (_, padding, dilation, channels) = ctx.saved_tensors, ctx.window
        # The kernel's gradient is itself a convolution, of the input with the output's gradient.
        kernel_gradients = []
        for image, image_gradient in zip(x.split(1), gradient, strict=True):
            padded = F.pad(image, [padding] * 4) if padding else image
            kernel_gradients.append(
                F.conv2d(padded, image_gradient[:, None], stride=dilation, groups=channels)
            )
        flipped, full_padding = kernel.flip(2, 3), dilation * (kernel.shape[-1] - 1) - padding
        x_gradient = F.conv2d(gradient, flipped, None, 1, full_padding, dilation, channels)
        return x_gradient, torch.cat(kernel_gradients).sum(0)[:, None], None, None


def convolve_depthwise(
    x: Tensor, kernel: Tensor, bias: Tensor | None, stride: int, padding: int, dilation: int
) -> Tensor:
    is_wide = dilation > 1 or kernel.shape[-1] > 3
    if _is_cpu_autocast(x) and stride == 1 and bias is None and is_wide:
        result: Tensor = _WideDepthwise.apply(x.bfloat16(), kernel.bfloat16(), padding, dilation)
        return result
    return F.conv2d(x, kernel, bias, stride, padding, dilation, x.shape[1])


class _Clamp(torch.autograd.Function):
    """Clamps to [0, 1], but passes gradients that point into that range, so saturation recovers."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        clamped = x.clamp(0, 1)
        ctx.save_for_backward(x - clamped)
        return clamped

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        (excess,) = ctx.saved_tensors
        return gradient.where(excess * gradient >= 0, 0)


def clamp_with_gradient(x: Tensor) -> Tensor:
    clamped: Tensor = _Clamp.apply(x.float())
    return clamped
