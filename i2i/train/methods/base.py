"""The interface between the trainer and a method."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

from torch import Tensor, nn
from torch.func import functional_call
from torch.optim import Optimizer

from i2i.images.dataset import Domain
from i2i.network.checkpoint import Network
from i2i.train.config import TrainingConfig

A, B = 0, 1  # domain indices

Losses = dict[str, Tensor]  # the names are stored in the checkpoint's history
Optimizers = Mapping[str, Optimizer]  # the names are checkpoint keys
Presets = Mapping[str, Mapping[str, Any]]  # changes to a config's defaults, under --set's names


class Method(nn.Module):
    """Defines networks, optimizers and their update order. It does no logging, saving or loading.

    Submodule names are checkpoint keys, and optimizer state is stored in parameter order.
    """

    config_type: ClassVar[type[TrainingConfig]]
    presets: ClassVar[Presets]

    def get_generators(self) -> Mapping[str, Network]:
        """Return the generators that can be exported, by direction."""
        raise NotImplementedError

    def prepare(self, domains: Sequence[Domain]) -> None:
        """Read what the method needs from whole training images of A and B, such as style targets.

        It runs at every start and resume: on the device, after `make_optimizers` and any `init`
        weights, and before a checkpoint's state is loaded. Every rank must get the same result.
        """

    def make_optimizers(self) -> Optimizers:
        """Called once, after the networks have moved to their device."""
        raise NotImplementedError

    def compute_heat_map(self, a: Tensor) -> Tensor | None:
        """Return a one-channel map in [0, 1] for the sample grid, if the method has one."""
        return None

    @property
    def phase_boundaries(self) -> tuple[float, ...]:
        """The values that `step` compares `progress` with. It may not use `progress` otherwise."""
        return ()

    def step(self, a: Tensor, b: Tensor, optimizers: Optimizers, progress: float) -> Losses:
        """Train on a batch of each domain, and return the losses. `progress` runs from 0 to 1.

        A CUDA graph replays this, so it must not read a tensor's value or upload one. Without
        `config.needs_target_crops`, `b` is a second reference to `a`.
        """
        raise NotImplementedError


def detach_weights(network: nn.Module) -> Callable[[Any], Any]:
    """Return `network` as a function that passes gradients to its input but not to its weights."""
    weights = {name: weight.detach() for name, weight in network.named_parameters()}
    return lambda x: functional_call(network, weights, (x,))
