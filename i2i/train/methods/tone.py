"""A global change of color and tone, learned by matching the statistics of unpaired images."""

from collections.abc import Sequence
from typing import Annotated, ClassVar, Literal

import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor

from i2i.images.dataset import Domain
from i2i.network.generator import GeneratorNetwork
from i2i.train.color_statistics import LayoutDistance, PixelGroups, compute_sliced_wasserstein
from i2i.train.config import ChannelCount, CropSize, Momentum, TrainingConfig, UnitInterval, Zoom
from i2i.train.losses import sum_weighted_losses
from i2i.train.methods.base import A, B, Losses, Method, Optimizers, Presets
from i2i.train.optimizers import make_optimizer, step_optimizer
from i2i.train.tone_curves import ToneCurves

_MAX_INVERTED_DISTANCE_RATIO = 0.6  # to the distance without inversion


class ToneConfig(TrainingConfig):
    steps: PositiveInt | None = 1000
    momentum: Momentum = 0.9
    ema_decay: UnitInterval = 0.99
    max_zoom: Zoom = 4
    batch_size: PositiveInt = 1
    """Used only to convert `epochs` to steps. A step's size is `group_count`."""
    validation_fraction: Annotated[float, Field(ge=0, le=0.5)] = 0
    """Not used: KID cannot judge a change of tone."""
    arch: Literal["curves"] = "curves"
    """Always `curves`: two 1x1 layers that hold a color matrix and tone curves."""
    width: Annotated[int, Field(ge=2, le=64, multiple_of=2)] = 8
    """Linear segments of each tone curve."""
    size: CropSize = 64
    """Edge of the thumbnails that the statistics are measured on."""

    input_channels: ChannelCount = 3
    """3, or 1 for gray. Unless given, it is 1 if the images of A are gray."""
    output_channels: ChannelCount = 3
    """The same, for the images of B."""
    group_count: Annotated[int, Field(ge=16, le=2**20)] = 2048
    """Groups of five pixels per step, in each process."""
    learning_rate: PositiveFloat = 0.02
    """Learning rate of the color matrix and the curves."""
    layout_weight: NonNegativeFloat = 1
    """Weight of the distance between how colors vary with height and with local contrast."""
    curvature_weight: NonNegativeFloat = 0.1
    """Weight of the squared changes of slope along the curves."""
    cross_weight: NonNegativeFloat = 0.3
    """Weight of the L1 norm of the terms that a color matrix and increasing curves do not cover."""
    rotation_weight: NonNegativeFloat = 0.02
    """Weight of the color matrix's distance from the identity."""

    @property
    def crops_per_domain(self) -> int:
        return 1  # the step ignores it

    @property
    def needs_target_crops(self) -> bool:
        return False

    @property
    def loss_weights(self) -> dict[str, float]:
        return {
            "histogram": 1,
            "layout": self.layout_weight,
            "curvature": self.curvature_weight,
            "cross": self.cross_weight,
            "rotation": self.rotation_weight,
        }


class Tone(Method):
    """A batch of crops covers too few images for these statistics, so it samples its own pixels."""

    config_type = ToneConfig
    presets: ClassVar[Presets] = {"default": {}}

    def __init__(self, config: ToneConfig) -> None:
        super().__init__()
        self.config = config
        self.curves = ToneCurves(config.input_channels, config.output_channels, config.width)
        self.a_to_b = GeneratorNetwork(self.curves.layers)

    def get_generators(self) -> dict[str, GeneratorNetwork]:
        return {"a2b": self.a_to_b}

    def make_optimizers(self) -> Optimizers:
        return {"curves": make_optimizer(self.config, self.config.learning_rate, self.curves)}

    @torch.no_grad()
    def prepare(self, domains: Sequence[Domain]) -> None:
        config = self.config
        self.sources = PixelGroups(domains[A], config.size, config.input_channels)
        self.targets = PixelGroups(domains[B], config.size, config.output_channels)
        self.layout_distance = LayoutDistance(self.targets)
        self.to(self.curves.offsets.device)
        # Gradient descent cannot turn a positive into a negative, so both are tried as the start.
        distances = {}
        for polarity in (1, -1):
            self.curves.initialize(self.sources.colors[0], self.targets.colors[0], polarity)
            fake = self.curves(self.sources.colors)
            distances[polarity] = float(self.layout_distance(fake, self.sources.heights))
        if distances[-1] >= _MAX_INVERTED_DISTANCE_RATIO * distances[1]:
            self.curves.initialize(self.sources.colors[0], self.targets.colors[0], 1)
        self.curves.copy_weights_to(self.a_to_b)

    def step(self, a: Tensor, b: Tensor, optimizers: Optimizers, progress: float) -> Losses:
        config = self.config
        colors, heights = self.sources.sample(config.group_count)
        fake, (real, _) = self.curves(colors), self.targets.sample(config.group_count)
        scale = self.curves.output_std.mean() + 1e-6
        losses = {
            "histogram": compute_sliced_wasserstein(fake[0], real[0]) / scale,
            "layout": self.layout_distance(fake, heights),
            **self.curves.compute_penalties(),
        }
        step_optimizer(optimizers["curves"], sum_weighted_losses(losses, config.loss_weights))
        self.curves.copy_weights_to(self.a_to_b)
        return losses
