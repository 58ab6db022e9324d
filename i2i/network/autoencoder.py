"""Encoders and decoders in torch, and the generator that consists of one of each."""

import math
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from i2i.model.autoencoder import MAPPER_WIDTH, AutoencoderGenerator, AutoencoderShape
from i2i.model.folding import fold_autoencoder
from i2i.network.generator import LayerModule, get_state_arrays, initialize_output_layer
from i2i.network.operations import clamp_with_gradient


class Encoder(nn.Module):
    """Outputs means and log variances if `shape.variational`, and otherwise a unit vector."""

    def __init__(self, shape: AutoencoderShape) -> None:
        super().__init__()
        self.variational = shape.variational
        self.body = nn.Sequential(*map(LayerModule, shape.encoder))
        # A global depthwise kernel and a linear layer, as in the 1-GAN critic's head.
        channel_count, _, map_size = shape.feature_shape
        self.whole_map = nn.Parameter(torch.randn(shape.feature_shape) / map_size)
        self.pointwise = nn.Linear(
            channel_count, shape.latent_size * (2 if shape.variational else 1)
        )

    def forward(self, images: Tensor) -> Tensor:
        latents: Tensor = self.pointwise((self.body(images) * self.whole_map).sum((2, 3))).float()
        return latents if self.variational else F.normalize(latents)


class Decoder(nn.Module):
    """`has_leaky_clamp` lets a saturated output recover, but blurs edges if it stays set."""

    def __init__(self, shape: AutoencoderShape) -> None:
        super().__init__()
        self.shape, self.has_leaky_clamp = shape, True
        self.dense = nn.Linear(shape.latent_size, math.prod(shape.feature_shape))
        if not shape.variational:  # a unit vector's elements are this much smaller than N(0, 1)'s
            self.dense.weight.data *= math.sqrt(shape.latent_size)
        blocks = [LayerModule(layer) for layer in shape.decoder]
        initialize_output_layer(blocks[-1])
        self.body = nn.Sequential(*blocks)

    def forward(self, latents: Tensor) -> Tensor:
        x = F.selu(self.dense(latents)).view(-1, *self.shape.feature_shape)
        x = self.body(x.contiguous(memory_format=torch.channels_last))
        x = x[:, :, : self.shape.size, : self.shape.size]
        return clamp_with_gradient(x) if self.has_leaky_clamp else x.clamp(0, 1)


class LatentMapper(nn.Module):
    """Maps one domain's means and log variances to the other's."""

    def __init__(self, latent_size: int) -> None:
        super().__init__()
        self.first = nn.Linear(2 * latent_size, MAPPER_WIDTH)
        self.second = nn.Linear(MAPPER_WIDTH, 2 * latent_size)

    def forward(self, posterior: Tensor) -> Tensor:
        mapped: Tensor = self.second(F.selu(self.first(posterior))).float()
        return mapped


class AutoencoderNetwork(nn.Module):
    """Translates through the posterior's mean. Its submodules may be shared with other networks."""

    def __init__(self, encoder: Encoder, decoder: Decoder, mapper: nn.Module | None = None) -> None:
        super().__init__()
        self.encoder, self.mapper, self.decoder = encoder, mapper, decoder
        self.shape = decoder.shape

    @classmethod
    def from_shape(cls, shape: AutoencoderShape) -> Self:
        mapper = LatentMapper(shape.latent_size) if shape.has_mapper else None
        return cls(Encoder(shape), Decoder(shape), mapper)

    def forward(self, images: Tensor) -> Tensor:
        latents = self.encoder(images)
        latents = self.mapper(latents) if self.mapper else latents
        translation: Tensor = self.decoder(latents[:, : self.shape.latent_size])
        return translation

    def fold_weights(self) -> AutoencoderGenerator:
        return fold_autoencoder(self.shape, get_state_arrays(self))
