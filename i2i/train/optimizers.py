"""Optimizers whose learning rate is a tensor on the device, so that a CUDA graph can replay them.

torch's RMSprop and Adadelta read such a learning rate on the host when they run on a CPU or on MPS.
State keys are torch's, because checkpoints store them.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from i2i.network.device import autocast_bf16
from i2i.train import distributed
from i2i.train.config import TrainingConfig


def _get_parameters(optimizer: Optimizer) -> list[Tensor]:
    (group,) = optimizer.param_groups
    parameters: list[Tensor] = group["params"]
    return parameters


def _get_trained_parameters(optimizer: Optimizer) -> tuple[list[Tensor], list[Tensor]]:
    """Return the parameters that have gradients, and those gradients."""
    parameters = [weight for weight in _get_parameters(optimizer) if weight.grad is not None]
    return parameters, [weight.grad for weight in parameters if weight.grad is not None]


def _get_state(optimizer: Optimizer, parameters: list[Tensor], key: str) -> list[Tensor]:
    for weight in parameters:
        if key not in optimizer.state[weight]:
            optimizer.state[weight][key] = torch.zeros_like(weight)
    return [optimizer.state[weight][key] for weight in parameters]


def _update_mean_square(mean_squares: list[Tensor], values: Any, decay: float) -> None:
    torch._foreach_mul_(mean_squares, decay)
    torch._foreach_addcmul_(mean_squares, values, values, 1 - decay)


class RmsProp(Optimizer):
    DECAY, EPSILON = 0.99, 1e-8

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        parameters, gradients = _get_trained_parameters(self)
        mean_squares = _get_state(self, parameters, "square_avg")
        _update_mean_square(mean_squares, gradients, self.DECAY)
        denominators = torch._foreach_add(torch._foreach_sqrt(mean_squares), self.EPSILON)
        numerators = torch._foreach_mul(gradients, self.param_groups[0]["lr"])
        torch._foreach_addcdiv_(parameters, numerators, denominators, -1)


class NesterovAdadelta(Optimizer):
    """The 1-GAN paper's: Adadelta's step, passed through Nesterov momentum."""

    DECAY, EPSILON, MOMENTUM = 0.9, 1e-6, 0.9

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        parameters, gradients = _get_trained_parameters(self)
        mean_squares, delta_squares, velocities = (
            _get_state(self, parameters, key) for key in ("square_avg", "acc_delta", "velocity")
        )
        _update_mean_square(mean_squares, gradients, self.DECAY)
        deltas = torch._foreach_add(delta_squares, self.EPSILON)
        torch._foreach_div_(deltas, torch._foreach_add(mean_squares, self.EPSILON))
        torch._foreach_sqrt_(deltas)
        torch._foreach_mul_(deltas, gradients)
        _update_mean_square(delta_squares, deltas, self.DECAY)
        torch._foreach_mul_(deltas, -self.param_groups[0]["lr"])
        torch._foreach_mul_(velocities, self.MOMENTUM)
        torch._foreach_add_(velocities, deltas)
        torch._foreach_add_(deltas, velocities, alpha=self.MOMENTUM)
        torch._foreach_add_(parameters, deltas)


class Muon(torch.optim.Adam):
    """Muon (Jordan et al., 2024) for wide kernels, and Adam for the rest.

    torch.optim.Muon takes matrices only. A kernel's update is its momentum with every singular
    value brought near 1 by a Newton-Schulz iteration.
    """

    MIN_CHANNELS = 20
    UPDATE_RMS = 0.4  # in units of the learning rate
    _NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.775, 2.0315)

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        kernels_by_shape = defaultdict(list)
        for weight in _get_trained_parameters(self)[0]:
            if weight.ndim == 4 and min(weight.shape[:2]) >= self.MIN_CHANNELS:
                kernels_by_shape[weight.shape].append(weight)
        for kernels in kernels_by_shape.values():
            self._update_kernels(kernels)
        super().step(closure)

    def _update_kernels(self, kernels: list[Any]) -> None:
        """Update kernels of one shape in one batch, and hide their gradients from Adam."""
        (group,) = self.param_groups
        momenta = _get_state(self, kernels, "exp_avg")
        torch._foreach_lerp_(momenta, [kernel.grad for kernel in kernels], 1 - group["betas"][0])
        # In this order a channels-last kernel flattens without a copy.
        stacked = torch.stack([momentum.permute(0, 2, 3, 1) for momentum in momenta])
        updates = self._orthogonalize(stacked.flatten(2)).float()
        updates *= group["lr"] * (self.UPDATE_RMS * math.sqrt(max(updates.shape[1:])))
        torch._foreach_sub_(kernels, updates.view_as(stacked).permute(0, 1, 4, 2, 3).unbind())
        for kernel in kernels:
            kernel.grad = None
            if "step" not in self.state[kernel]:  # Adam's loader expects it
                self.state[kernel]["step"] = kernel.new_zeros(())

    def _orthogonalize(self, matrices: Tensor) -> Tensor:
        a, b, c = self._NEWTON_SCHULZ_COEFFICIENTS
        x: Tensor = matrices / (torch.linalg.vector_norm(matrices, 2, (1, 2), keepdim=True) + 1e-9)
        with autocast_bf16(x.device):
            for _ in range(5):
                gram = x @ x.mT
                x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
        return x


def make_optimizer(config: TrainingConfig, learning_rate: float, *networks: nn.Module) -> Optimizer:
    parameters = list(nn.ModuleList(networks).parameters())
    groups = [{"params": parameters, "lr": parameters[0].new_tensor(learning_rate)}]
    if config.optimizer == "adadelta":
        return NesterovAdadelta(groups, {"lr": learning_rate})
    if config.optimizer == "rmsprop":
        return RmsProp(groups, {"lr": learning_rate})
    optimizer_type = Muon if config.optimizer == "muon" else torch.optim.Adam
    betas, capturable = (config.momentum, 0.999), parameters[0].is_cuda
    optimizer = optimizer_type(groups, learning_rate, betas, fused=True, capturable=capturable)
    # The steps before a capture are eager by design, and torch would warn about them.
    optimizer._warned_capturable_if_run_uncaptured = True
    return optimizer


def step_optimizer(optimizer: Optimizer, loss: Tensor) -> None:
    """Update this optimizer's weights. Other networks pass gradients through, and store none."""
    optimizer.zero_grad()
    torch.autograd.backward(loss, inputs=_get_parameters(optimizer))
    distributed.all_reduce_mean_in_place(_get_trained_parameters(optimizer)[1])
    optimizer.step()


def scale_learning_rate(optimizer: Optimizer, factor: float) -> None:
    optimizer.param_groups[0]["lr"].fill_(optimizer.defaults["lr"] * factor)


def load_optimizer_state(optimizer: Optimizer, saved_state: dict[str, Any]) -> None:
    """Keep this process's options, which depend on the device and not on the checkpoint."""
    optimizer.load_state_dict({**optimizer.state_dict(), "state": saved_state["state"]})
    for weight, state in optimizer.state.items():
        for key, value in state.items():
            # Fused kernels assume that the state has the device and strides of its parameter.
            template = weight if value.ndim else weight.new_empty(())
            state[key] = torch.empty_like(template).copy_(value)


@contextmanager
def revert_unless(condition: Tensor, optimizer: Optimizer) -> Iterator[None]:
    """Undo the block's changes to the parameters and state where `condition` is 0, on the device.

    State that the block creates returns to zero, which is its initial value.
    """

    def list_tensors() -> list[Tensor]:
        states = (value for state in optimizer.state.values() for value in state.values())
        return [tensor.detach() for tensor in (*_get_parameters(optimizer), *states)]

    tensors = list_tensors()
    previous = torch._foreach_mul(tensors, 1 - condition)
    yield
    torch._foreach_mul_(list_tensors(), condition)
    torch._foreach_add_(tensors, previous)
