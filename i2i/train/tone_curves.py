"""A color matrix followed by tone curves, and the two 1x1 layers that compute the same function."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from i2i.model.layers import Layer
from i2i.network.generator import GeneratorNetwork
from i2i.network.operations import clamp_with_gradient

_KNOT_RANGE = 2.4  # in standard deviations on each side of the mean
_MIN_VARIANCE_FRACTION = 1e-3  # of the largest eigenvalue, so that whitening amplifies no noise
_MIN_VARIANCE = 1e-8

type _LinearWeights = tuple[Tensor, Tensor]  # the matrix and the bias


def compute_principal_axes(colors: Tensor) -> tuple[Tensor, Tensor]:
    """Return the standard deviations of [channel, pixel] `colors`, and their axes as columns."""
    centered = colors.double() - colors.double().mean(1, keepdim=True)
    variances, axes = torch.linalg.eigh(centered @ centered.T / colors.shape[1])
    min_variance = _MIN_VARIANCE_FRACTION * variances.max() + _MIN_VARIANCE
    return (variances + min_variance).sqrt().float(), axes.float()


class ToneCurves(nn.Module):
    """Maps [..., channel, pixel] colors. Each curve is piecewise linear in one mix of channels.

    An output channel is its own increasing curve, plus `cross_slopes` terms of every curve's input.
    The parameters are in units of the data's deviations, so one learning rate suits any range.
    """

    def __init__(self, input_channels: int, output_channels: int, segment_count: int) -> None:
        super().__init__()
        curve_count = min(input_channels, output_channels)
        hidden_channels = curve_count * segment_count
        self.layers = (
            Layer(input_channels, hidden_channels, kernel=1, norm=False, activation="relu"),
            Layer(hidden_channels, output_channels, kernel=1, norm=False),
        )
        # The last two axes are the side of the mean, and the segment's index from the mean.
        segment_shape = (2, segment_count // 2)
        self.directions = nn.Parameter(torch.zeros(curve_count, input_channels))
        self.log_slopes = nn.Parameter(torch.zeros(output_channels, segment_count))
        self.cross_slopes = nn.Parameter(torch.zeros(output_channels, curve_count, segment_count))
        self.offsets = nn.Parameter(torch.zeros(output_channels))

        self.initial_directions = nn.Buffer(torch.zeros_like(self.directions))
        self.whitening = nn.Buffer(torch.eye(input_channels))
        self.input_mean = nn.Buffer(torch.zeros(input_channels))
        self.output_mean = nn.Buffer(torch.zeros(output_channels))
        self.output_std = nn.Buffer(torch.ones(output_channels))
        own_curves = torch.eye(curve_count).expand(output_channels, -1).clone()
        self._own_curves = nn.Buffer(own_curves, persistent=False)
        self._signs = nn.Buffer(torch.tensor([[-1.0], [1.0]]), persistent=False)
        knots = torch.linspace(0, _KNOT_RANGE, segment_shape[1] + 1)[:-1]
        self._knots = nn.Buffer(knots, persistent=False)
        self._segment_shape = segment_shape

    @torch.no_grad()
    def initialize(self, sources: Tensor, targets: Tensor, polarity: int) -> None:
        """Match each channel's mean and deviation. A `polarity` of -1 also inverts the channels."""
        stds, axes = compute_principal_axes(sources.cpu())
        mixes = axes * stds  # row n gives channel n from whitened colors
        if len(self.directions) == 1:
            mixes = mixes.mean(0, keepdim=True)
        self.initial_directions.copy_(polarity * F.normalize(mixes))
        self.directions.copy_(self.initial_directions)
        self.whitening.copy_((axes / stds).T)
        self.input_mean.copy_(sources.mean(1))
        self.output_mean.copy_(targets.mean(1))
        self.output_std.copy_(targets.std(1))

    def _compute_weights(self) -> tuple[_LinearWeights, _LinearWeights]:
        """A hidden unit is one hinge, `relu(sign * mix - knot)`, weighted by a change of slope."""
        mixes = F.normalize(self.directions) @ self.whitening
        signed_mixes = (mixes[:, None] * self._signs)[:, :, None]
        hidden_matrix = signed_mixes.expand(-1, *self._segment_shape, -1)
        hidden_bias = -(hidden_matrix * self.input_mean).sum(-1) - self._knots
        slopes = self._own_curves[..., None] * self.log_slopes.exp()[:, None] + self.cross_slopes
        slope_changes = F.pad(slopes.unflatten(-1, self._segment_shape), (1, 0)).diff()
        output_matrix = (slope_changes * self._signs).flatten(1) * self.output_std[:, None]
        return (
            (hidden_matrix.flatten(0, 2), hidden_bias.flatten()),
            (output_matrix, self.output_mean + self.output_std * self.offsets),
        )

    def forward(self, colors: Tensor) -> Tensor:
        (hidden_matrix, hidden_bias), (output_matrix, output_bias) = self._compute_weights()
        hinges = (hidden_matrix @ colors + hidden_bias[:, None]).relu_()
        return clamp_with_gradient(output_matrix @ hinges + output_bias[:, None])

    def compute_penalties(self) -> dict[str, Tensor]:
        """Return the distances from the initial mapping, which unpaired data leaves ambiguous."""
        slopes = torch.cat([self.log_slopes[:, None], self.cross_slopes], 1)
        left, right = slopes.chunk(2, -1)
        correlations = (F.normalize(self.directions) * self.initial_directions).sum(1)
        return {
            "curvature": torch.cat([left.flip(-1), right], -1).diff().square().sum(1).mean(),
            "cross": self.cross_slopes.abs().sum(1).mean(),
            "rotation": 1 - correlations.mean(),
        }

    @torch.no_grad()
    def copy_weights_to(self, generator: GeneratorNetwork) -> None:
        """`generator` was built from `self.layers`."""
        for block, (matrix, bias) in zip(generator.blocks, self._compute_weights(), strict=True):
            block.get_parameter("conv.weight").copy_(matrix[:, :, None, None])
            block.get_parameter("bias").copy_(bias)
