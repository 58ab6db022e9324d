"""3x3 convolutions and their gradients on generated Winograd kernels, for fp32 training on a CPU.

oneDNN convolves directly, with up to four times the multiplications. The kernels run on torch's
OpenMP threads, which would otherwise spin on the same cores.
"""

import ctypes
import functools
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from i2i.compiler.cpu.winograd import Window, create_tile_transform
from i2i.errors import EngineError

if TYPE_CHECKING:
    from i2i.compiler.cpu.codegen.training import TrainingKernel

_MIN_CHANNELS = 24  # below this the transforms cost as much as the GEMMs save
_CHANNEL_ALIGNMENT = 8
_MIN_PIXEL_COUNT = 16  # in the batch. Fewer cannot repay transforming the weights
_MIN_TASK_TILES = 8

# A frozen convolution's packed weights, by kernel and whether they are for the gradient.
type WeightCache = dict[tuple[object, bool], Tensor]


@functools.cache
def _get_parallel_function() -> Any:
    """Return GOMP_parallel, or None where torch's threads or our kernels are unavailable."""
    function = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
    if function is None or not find_spec("llvmlite"):
        return None
    try:
        _load_kernel(_CHANNEL_ALIGNMENT, _CHANNEL_ALIGNMENT, 2, False)
    except EngineError:  # a CPU without AVX2, or a system that forbids executable memory
        return None
    function.argtypes = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint)
    function.restype = None
    return function


@functools.cache
def _load_kernel(*fields: Any) -> tuple["TrainingKernel", int]:
    """Return the kernel with these fields, for this CPU, and its address."""
    from i2i.compiler.cpu.codegen.training import TrainingKernel, generate_training_kernel
    from i2i.compiler.cpu.jit import load_functions
    from i2i.compiler.cpu.objects import PLACEHOLDER_SYMBOL, name_module
    from i2i.compiler.cpu.targets import detect_host_target

    kernel = TrainingKernel(detect_host_target(), *fields)
    module = name_module(generate_training_kernel(kernel, PLACEHOLDER_SYMBOL), kernel.target)
    return kernel, load_functions([module], [module.symbol], kernel.target, quiet=True)[0]


@functools.cache
def _get_weight_transform(tile_size: int) -> Tensor:
    """Return the matrix from a kernel's 9 taps to its points."""
    taps = np.eye(9, dtype=np.float32).reshape(9, 3, 3)
    points = create_tile_transform(Window(3), tile_size).transform_weights(taps)
    return torch.from_numpy(points.reshape(9, -1).T.copy())


class _KernelCall:
    def __init__(
        self, x: Tensor, output_channels: int, padding: int, is_weight_gradient: bool
    ) -> None:
        self._x, self._padding = x.contiguous(memory_format=torch.channels_last), padding
        height, width = (size + 2 * padding - 2 for size in x.shape[2:])
        self.result_shape = (len(x), output_channels, height, width)
        # With few tiles the time goes to reading the weights, which small tiles keep small.
        tile_size = 4 if height * width > 16 else 2
        self.kernel, self._address = _load_kernel(
            x.shape[1], output_channels, tile_size, is_weight_gradient
        )
        tile_count = len(x) * height * width // tile_size**2
        self.task_count = max(1, min(torch.get_num_threads(), tile_count // _MIN_TASK_TILES))

    def run(self, result: Tensor, weights: Tensor, bias: Tensor | None = None) -> None:
        x = self._x
        zeros = x.new_zeros(max(x.shape[1], result.shape[1]))
        workspace = x.new_empty(self.task_count * self.kernel.workspace_bytes // 4)
        bias = zeros if bias is None else bias.contiguous()
        pointers = map(Tensor.data_ptr, (x, result, weights, bias, zeros, workspace))
        fields = (0, self.task_count, *pointers, len(x), *x.shape[2:], self._padding)
        arguments = (ctypes.c_int64 * len(fields))(*fields)  # a TrainingArguments
        _get_parallel_function()(self._address, arguments, torch.get_num_threads(), 0)


def _convolve(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    padding: int,
    cache: WeightCache | None,
    backward: bool,
) -> Tensor:
    """With `backward`, `x` is the result's gradient and `weight` acts transposed."""
    call = _KernelCall(x, weight.shape[1 if backward else 0], padding, False)
    kernel, cache = call.kernel, {} if cache is None else cache
    if (kernel, backward) not in cache:
        taps = (weight.flip(2, 3) if backward else weight.transpose(0, 1)).permute(2, 3, 0, 1)
        panels = taps.unflatten(3, (-1, kernel.panel_columns)).transpose(2, 3).reshape(9, -1)
        cache[kernel, backward] = _get_weight_transform(kernel.tile_size) @ panels
    result = torch.empty(
        call.result_shape, dtype=x.dtype, device=x.device, memory_format=torch.channels_last
    )
    call.run(result, cache[kernel, backward], bias)
    return result


def _compute_weight_gradient(x: Tensor, gradient: Tensor, padding: int) -> Tensor:
    call = _KernelCall(x, gradient.shape[1], padding, True)
    transform = _get_weight_transform(call.kernel.tile_size)
    sums = x.new_zeros(call.task_count, len(transform), x.shape[1] * gradient.shape[1])
    call.run(gradient, sums)
    return (transform.T @ sums).sum(0).view(3, 3, x.shape[1], -1).permute(3, 2, 0, 1)


class _WinogradConvolution(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, padding: int, cache: Any
    ) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        ctx.padding, ctx.cache = padding, cache
        return _convolve(x, weight, bias, padding, cache, backward=False)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), needs_gradient = ctx.saved_tensors, ctx.needs_input_grad
        gradient = gradient.contiguous(memory_format=torch.channels_last)
        x_gradient = weight_gradient = None
        if needs_gradient[0]:
            x_gradient = _convolve(
                gradient, weight, None, 2 - ctx.padding, ctx.cache, backward=True
            )
        if needs_gradient[1]:
            weight_gradient = _compute_weight_gradient(x, gradient, ctx.padding)
        bias_gradient = gradient.sum((0, 2, 3)) if needs_gradient[2] else None
        return x_gradient, weight_gradient, bias_gradient, None, None


def can_use_winograd(x: Tensor, weight: Tensor, padding: int) -> bool:
    """For a convolution with a stride and a dilation of 1, and zero padding."""
    return (
        x.is_cpu
        and x.dtype == weight.dtype == torch.float32
        and not torch.is_autocast_enabled("cpu")
        and weight.shape[1:] == (x.shape[1], 3, 3)
        and padding <= 1
        and min(x.shape[2:]) + 2 * padding >= 3
        and x.numel() >= _MIN_PIXEL_COUNT * x.shape[1]
        and all(n >= _MIN_CHANNELS and n % _CHANNEL_ALIGNMENT == 0 for n in weight.shape[:2])
        and _get_parallel_function() is not None
    )


def convolve_winograd(
    x: Tensor, weight: Tensor, bias: Tensor | None, padding: int, cache: WeightCache | None = None
) -> Tensor:
    result: Tensor = _WinogradConvolution.apply(x, weight, bias, padding, cache)
    return result
