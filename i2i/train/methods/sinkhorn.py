"""One deterministic encoder for both domains, matched to the prior by a Sinkhorn divergence."""

import math
from typing import ClassVar

import torch
import torch.nn.functional as F
from pydantic import NonNegativeFloat, PositiveFloat
from torch import Tensor

from i2i.network.autoencoder import AutoencoderNetwork, Encoder
from i2i.train.methods.autoencoders import (
    PAPER_PRESET,
    AutoencoderConfig,
    AutoencoderMethod,
    LatentSize,
    compute_reconstruction_error,
)
from i2i.train.methods.base import Losses, Presets, detach_weights


class SinkhornConfig(AutoencoderConfig):
    latent_size: LatentSize = 6  # its unit length removes one degree of freedom
    beta: NonNegativeFloat = 400

    strict: bool = True
    """Freeze the decoders in the cycle. Otherwise they hide the latent in the translation."""
    epsilon: PositiveFloat = 0.1
    """Entropic regularization of the Sinkhorn divergence."""


def compute_sinkhorn_divergence(latents: Tensor, prior: Tensor, epsilon: float) -> Tensor:
    """2 W(R, Z) - W(R, R) - W(Z, Z), for unit vectors: half their squared distance is 1 - cos."""
    from geomloss import SamplesLoss

    loss = SamplesLoss("sinkhorn", p=2, blur=math.sqrt(epsilon), diameter=2, scaling=0.9)
    weights = latents.new_full((len(latents),), 1 / len(latents))  # GeomLoss uploads its default
    half_divergence: Tensor = loss(weights, latents, weights, prior)
    return 2 * half_divergence


class Sinkhorn(AutoencoderMethod):
    config_type = SinkhornConfig
    config: SinkhornConfig
    presets: ClassVar[Presets] = {
        "default": {},
        "paper": {**PAPER_PRESET, "beta": 100, "strict": False},
    }

    def __init__(self, config: SinkhornConfig) -> None:
        shape = config.make_shape(variational=False)
        super().__init__(config, shape)
        self.encoder = Encoder(shape)

    def get_generators(self) -> dict[str, AutoencoderNetwork]:
        return {
            "a2b": AutoencoderNetwork(self.encoder, self.decoder_b),
            "b2a": AutoencoderNetwork(self.encoder, self.decoder_a),
        }

    def _compute_prior_loss(self, latents: Tensor) -> Tensor:
        prior = F.normalize(torch.randn_like(latents))
        return self.config.beta * compute_sinkhorn_divergence(latents, prior, self.config.epsilon)

    def compute_losses(self, x: Tensor, source: int, target: int, progress: float) -> Losses:
        config, latents = self.config, self.encoder(x)
        prior_loss = self._compute_prior_loss(latents)
        error = compute_reconstruction_error(x, self.decoders[source](latents))
        losses = {"own": error + prior_loss}
        if progress >= config.cycle_start:
            decoders = list(map(detach_weights, self.decoders)) if config.strict else self.decoders
            cycle_latents = self.encoder(decoders[target](latents))
            error = compute_reconstruction_error(x, decoders[source](cycle_latents))
            cycle_loss = config.cycle_weight * error + prior_loss
            losses["cycle"] = cycle_loss + self._compute_prior_loss(cycle_latents)
        return losses
