"""Loss terms that more than one method uses."""

from collections.abc import Iterable, Mapping, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from i2i.model.layers import Layer, find_last_layer_near_scale


def compute_bce(logits: Tensor, label: float) -> Tensor:
    return F.binary_cross_entropy_with_logits(logits, torch.full_like(logits, label))


def compute_inverted_huber(error: Tensor) -> Tensor:
    return torch.maximum(error.abs(), error.square()).mean()


def compute_signed_l1(first: Tensor, second: Tensor) -> Tensor:
    """The L1 distance of images rescaled to [-1, 1], which the papers' weights assume."""
    return 2 * F.l1_loss(first, second)


def compute_relative_l1(features: Tensor, target: Tensor) -> Tensor:
    return F.l1_loss(features.float(), target.float()) / target.float().abs().mean()


def average_losses(losses: Iterable[Tensor]) -> Tensor:
    return torch.stack(list(losses)).mean()


def sum_weighted_losses(losses: Mapping[str, Tensor], weights: Mapping[str, float]) -> Tensor:
    return torch.stack([weights[name] * loss for name, loss in losses.items()]).sum()


class HintLoss(nn.Module):
    """Trains the input of a generator's layer `layer_index` to predict another network's features.

    A 1x1 adapter matches the channel counts, and is not exported.
    """

    def __init__(self, layers: Sequence[Layer], scale: float, target_channels: int) -> None:
        super().__init__()
        self.layer_index = find_last_layer_near_scale(layers, scale)
        self.adapter = nn.Conv2d(layers[self.layer_index].in_channels, target_channels, 1)

    def forward(self, feature_map: Tensor, target: Tensor) -> Tensor:
        prediction = self.adapter(F.interpolate(feature_map.float(), target.shape[2:], mode="area"))
        centered_target = target.float() - target.float().mean((0, 2, 3), keepdim=True)
        return 1 - F.cosine_similarity(prediction, centered_target).mean()
