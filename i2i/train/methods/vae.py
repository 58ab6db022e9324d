"""The three models built on a beta-VAE for each domain. t is the translation of x.

A posterior is a tensor of means followed by log variances.
"""

from collections.abc import Callable
from typing import ClassVar

import torch
from torch import Tensor

from i2i.model.autoencoder import AutoencoderShape
from i2i.network.autoencoder import AutoencoderNetwork, Encoder, LatentMapper
from i2i.train.methods.autoencoders import (
    PAPER_PRESET,
    AutoencoderConfig,
    AutoencoderMethod,
    compute_reconstruction_error,
)
from i2i.train.methods.base import A, B, Losses, Presets, detach_weights


class CycleVaeConfig(AutoencoderConfig):
    strict: bool = True
    """Freeze half of each VAE in the cycle. Otherwise copying the input minimizes the loss."""
    cycle_prior: bool = True
    """Add the KL divergence of the cycle's two posteriors to the cycle loss."""


def compute_kl_divergence(posterior: Tensor) -> Tensor:
    """From N(0, I): summed over the latent dimensions, and averaged over the batch."""
    mean, log_variance = posterior.chunk(2, 1)
    return (mean.square() + log_variance.exp() - 1 - log_variance).sum(1).mean() / 2


def sample_latents(posterior: Tensor) -> Tensor:
    mean, log_variance = posterior.chunk(2, 1)
    return mean + torch.randn_like(mean) * (log_variance / 2).exp()


class _VaeMethod(AutoencoderMethod):
    def __init__(self, config: AutoencoderConfig, shape: AutoencoderShape) -> None:
        super().__init__(config, shape)
        self.encoder_a, self.encoder_b = self.encoders = Encoder(shape), Encoder(shape)

    def _compute_vae_loss(self, x: Tensor, source: int) -> Tensor:
        posterior = self.encoders[source](x)
        error = compute_reconstruction_error(x, self.decoders[source](sample_latents(posterior)))
        return error + self.config.beta * compute_kl_divergence(posterior)


class _CycleVaeMethod(_VaeMethod):
    """A cycle through both VAEs. The two subclasses differ in which encoder reads an image."""

    config_type = CycleVaeConfig
    config: CycleVaeConfig
    uses_target_encoder: ClassVar[bool]

    def __init__(self, config: CycleVaeConfig) -> None:
        super().__init__(config, config.make_shape())

    def _make_generator(self, target: int) -> AutoencoderNetwork:
        encoder = self.encoders[target if self.uses_target_encoder else 1 - target]
        return AutoencoderNetwork(encoder, self.decoders[target])

    def get_generators(self) -> dict[str, AutoencoderNetwork]:
        return {"a2b": self._make_generator(B), "b2a": self._make_generator(A)}

    def compute_losses(self, x: Tensor, source: int, target: int, progress: float) -> Losses:
        config, losses = self.config, {"vae": self._compute_vae_loss(x, source)}
        if progress < config.cycle_start:
            return losses
        t, divergence = x, x.new_zeros(())
        for generator in map(self._make_generator, (target, source)):
            encode: Callable[[Tensor], Tensor] = generator.encoder
            decode: Callable[[Tensor], Tensor] = generator.decoder
            if config.strict and self.uses_target_encoder:
                decode = detach_weights(generator.decoder)
            elif config.strict:
                encode = detach_weights(generator.encoder)
            posterior = encode(t)
            t = decode(sample_latents(posterior))
            divergence = divergence + compute_kl_divergence(posterior)
        error = config.cycle_weight * compute_reconstruction_error(x, t)
        return losses | {"cycle": error + config.beta * divergence if config.cycle_prior else error}


class SequentialVae(_CycleVaeMethod):
    """t = D_B(E_B(x)). The strict variant freezes the decoders in the cycle."""

    uses_target_encoder = True
    # Only the cycle trains an encoder on the other domain, and the prior dominates a weak cycle.
    presets: ClassVar[Presets] = {
        "default": {"cycle_weight": 1, "cycle_start": 0.6},
        "paper": PAPER_PRESET,
    }


class InterleavingVae(_CycleVaeMethod):
    """t = D_B(E_A(x)). The strict variant freezes the encoders in the cycle."""

    uses_target_encoder = False
    # With the encoders frozen, the KL terms can only distort the decoders' images.
    presets: ClassVar[Presets] = {"default": {"cycle_prior": False}, "paper": PAPER_PRESET}


class AlignedVae(_VaeMethod):
    """t = D_B(M_AB(E_A(x))). The VAEs are trained first, and frozen while the mappers train."""

    config_type = AutoencoderConfig
    presets: ClassVar[Presets] = {"default": {}, "paper": {**PAPER_PRESET, "cycle_start": 0.5}}

    def __init__(self, config: AutoencoderConfig) -> None:
        super().__init__(config, config.make_shape(has_mapper=True))
        self.mappers = LatentMapper(config.latent_size), LatentMapper(config.latent_size)
        self.a_to_b, self.b_to_a = self.mappers

    def get_generators(self) -> dict[str, AutoencoderNetwork]:
        return {
            "a2b": AutoencoderNetwork(self.encoder_a, self.decoder_b, self.a_to_b),
            "b2a": AutoencoderNetwork(self.encoder_b, self.decoder_a, self.b_to_a),
        }

    def compute_losses(self, x: Tensor, source: int, target: int, progress: float) -> Losses:
        if progress < self.config.cycle_start:
            return {"vae": self._compute_vae_loss(x, source)}
        encoders, decoders = (list(map(detach_weights, p)) for p in (self.encoders, self.decoders))
        map_forward, map_back = self.mappers[source], self.mappers[target]
        posterior = encoders[source](x)
        mapped = map_forward(posterior)
        t = decoders[target](sample_latents(mapped))
        reconstruction = decoders[source](sample_latents(map_back(encoders[target](t))))
        return {
            "cycle": self.config.cycle_weight * compute_reconstruction_error(x, reconstruction),
            "prior": compute_kl_divergence(mapped),
            "code_cycle": (posterior - map_back(mapped)).square().sum(1).mean(),
        }
