"""What the 1-GAN paper's four GAN-free models share (section III-C)."""

from typing import Annotated

import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor

from i2i.evaluate.feature_extractors import RANDOM_FEATURES
from i2i.model.autoencoder import (
    MAX_LATENT_SIZE,
    MAX_SIZE,
    AutoencoderArchitecture,
    AutoencoderShape,
)
from i2i.network.autoencoder import Decoder
from i2i.train.config import (
    MIN_CROP_SIZE,
    Momentum,
    OptimizerName,
    PathOrName,
    TrainingConfig,
    UnitInterval,
    Width,
    Zoom,
)
from i2i.train.losses import compute_inverted_huber
from i2i.train.methods.base import A, B, Losses, Method, Optimizers
from i2i.train.optimizers import make_optimizer, step_optimizer

LatentSize = Annotated[int, Field(ge=1, le=MAX_LATENT_SIZE)]

PAPER_PRESET = {
    "arch": "compact",
    "width": 64,
    "code": 100,
    "beta": 1,
    "cycle_weight": 1,
    "cycle_start": 0,
    "leak_share": 1,
    "optimiser": "adam",
    "batch": 128,
    "rate": 1e-3,
    "steps": None,
    "epochs": 10,
    "decay_share": 0,
    "average": 0,
}


class AutoencoderConfig(TrainingConfig):
    width: Width = 16
    size: Annotated[int, Field(ge=MIN_CROP_SIZE, le=MAX_SIZE)] = 32
    max_zoom: Zoom = 1
    flip: bool = False
    batch_size: PositiveInt = 32
    steps: PositiveInt | None = 3000
    ema_decay: UnitInterval = 0.99
    optimizer: OptimizerName = "muon"
    momentum: Momentum = 0.9
    validation_features: PathOrName = RANDOM_FEATURES  # ImageNet features need larger images

    arch: AutoencoderArchitecture = "plain"
    """The encoder and decoder: `plain` or `compact`. Changing it to `compact` resets `width`."""
    learning_rate: PositiveFloat = 4e-3
    """Learning rate of every network."""
    latent_size: LatentSize = 5
    """Dimensions of the latent vector. With many, most samples of the prior decode poorly."""
    beta: NonNegativeFloat = 2
    """Weight of the latents' divergence from the prior."""
    cycle_weight: NonNegativeFloat = 0.3
    """Weight of the cycle's reconstruction error. A high one favors latents that decode poorly."""
    cycle_start: UnitInterval = 0.75
    """Fraction of the run after which the cycle is trained. Before it, only reconstruction is."""
    leak_fraction: UnitInterval = 0.2
    """Initial fraction of the run in which gradients pass through the decoders' clamp."""

    def make_shape(self, variational: bool = True, has_mapper: bool = False) -> AutoencoderShape:
        return AutoencoderShape(
            self.size, self.width, self.latent_size, variational, has_mapper, self.arch
        )


def compute_reconstruction_error(images: Tensor, reconstructions: Tensor) -> Tensor:
    """Summed over an image's values. With a mean, the prior's term would collapse the latents."""
    return compute_inverted_huber(images - reconstructions) * images[0].numel()


class AutoencoderMethod(Method):
    """Has a decoder for each domain. Each loss is the sum over both directions."""

    def __init__(self, config: AutoencoderConfig, shape: AutoencoderShape) -> None:
        super().__init__()
        self.config = config
        self.decoder_a, self.decoder_b = self.decoders = Decoder(shape), Decoder(shape)

    def compute_losses(self, x: Tensor, source: int, target: int, progress: float) -> Losses:
        """`x` holds images of domain `source`."""
        raise NotImplementedError

    def make_optimizers(self) -> Optimizers:
        return {"all": make_optimizer(self.config, self.config.learning_rate, self)}

    @property
    def phase_boundaries(self) -> tuple[float, ...]:
        return self.config.leak_fraction, self.config.cycle_start

    def step(self, a: Tensor, b: Tensor, optimizers: Optimizers, progress: float) -> Losses:
        for decoder in self.decoders:
            decoder.has_leaky_clamp = progress < self.config.leak_fraction
        a_losses = self.compute_losses(a, A, B, progress)
        b_losses = self.compute_losses(b, B, A, progress)
        losses = {name: a_losses[name] + b_losses[name] for name in a_losses}
        step_optimizer(optimizers["all"], torch.stack(list(losses.values())).sum())
        return losses
