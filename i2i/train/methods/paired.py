"""Paired training: pixel and feature losses, and optionally a conditional discriminator."""

from typing import Annotated, ClassVar, Self

import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator
from torch import Tensor

from i2i.network.device import autocast_bf16
from i2i.network.generator import GeneratorNetwork
from i2i.network.pretrained import load_resnet
from i2i.train.config import CropSize, Momentum, UnitInterval, ValidationMetric, Zoom
from i2i.train.discriminators import Discriminator, DiscriminatorConfig
from i2i.train.losses import (
    average_losses,
    compute_bce,
    compute_relative_l1,
    compute_signed_l1,
    sum_weighted_losses,
)
from i2i.train.methods.base import Losses, Method, Optimizers, Presets, detach_weights
from i2i.train.optimizers import make_optimizer, step_optimizer


class PairedConfig(DiscriminatorConfig):
    steps: PositiveInt | None = 4000
    size: CropSize = 64
    max_zoom: Zoom = 17  # resizing changes noise and blur, so up to 1080p keeps its own scale
    momentum: Momentum = 0.9
    ema_decay: UnitInterval = 0.99
    norms: bool = False
    skips: bool = True
    stages: Annotated[int, Field(ge=1, le=4)] = 1
    """The number of ResNet-18 stages that the feature loss and the discriminator use."""
    pixel_head: bool = True
    """Add a PatchGAN that sees the input beside the translation or the target."""
    adversarial_weight: NonNegativeFloat = 0
    """Weight of the adversarial loss. At 0 there is no discriminator."""
    generator_learning_rate: PositiveFloat = 2e-3

    pixel_weight: NonNegativeFloat = 10
    """Weight of the L1 distance between a translation and its target."""
    feature_weight: NonNegativeFloat = 0.5
    """Weight of the L1 distance between their ResNet-18 features, unless `features` is `none`."""

    @model_validator(mode="after")
    def _check_losses(self) -> Self:
        if not (self.pixel_weight or self.has_feature_loss or self.adversarial_weight):
            raise ValueError("every loss has weight 0; give pixel_weight a positive value")
        return self

    @property
    def is_paired(self) -> bool:
        return True

    @property
    def has_feature_loss(self) -> bool:
        return self.feature_weight > 0 and self.features != "none"

    @property
    def validation_metric(self) -> ValidationMetric:
        return "kid" if self.adversarial_weight else "psnr"  # PSNR would select the blurriest

    @property
    def loss_weights(self) -> dict[str, float]:
        return {
            "pixel": self.pixel_weight,
            "feature": self.feature_weight,
            "adversarial": self.adversarial_weight,
        }


class Paired(Method):
    config_type = PairedConfig
    presets: ClassVar[Presets] = {
        "default": {},
        "synthesis": {
            "arch": "edge-deep",
            "norms": True,
            "additive": False,
            "size": 128,
            "max_zoom": 2,
            "batch": 2,
            "momentum": 0.8,
            "stages": 3,
            "feature_weight": 10,
            "adversarial_weight": 2,
        },
    }

    def __init__(self, config: PairedConfig) -> None:
        super().__init__()
        self.config = config
        self.a_to_b = config.make_generator()
        self.discriminator = Discriminator(config, 6, 1) if config.adversarial_weight else None
        self.features = None
        if self.discriminator:
            self.features = self.discriminator.features
        elif config.has_feature_loss:
            self.features = load_resnet(config.features, config.stages)

    def get_generators(self) -> dict[str, GeneratorNetwork]:
        return {"a2b": self.a_to_b}

    def make_optimizers(self) -> Optimizers:
        config, learning_rate = self.config, self.config.generator_learning_rate
        optimizers = {"generators": make_optimizer(config, learning_rate, self.a_to_b)}
        if self.discriminator:
            optimizers["discriminator"] = config.make_discriminator_optimizer(self.discriminator)
        return optimizers

    def _extract_features(self, images: Tensor) -> list[Tensor]:
        return self.features(images) if self.features else []

    def step(self, a: Tensor, b: Tensor, optimizers: Optimizers, progress: float) -> Losses:
        config, critic_losses = self.config, {}
        with autocast_bf16(a.device):
            translations = self.a_to_b(a)
            fake, real = map(self._extract_features, (translations, b))
        losses = {"pixel": compute_signed_l1(translations, b)}
        if config.has_feature_loss:
            losses["feature"] = average_losses(map(compute_relative_l1, fake, real))
        if self.discriminator:
            if config.pixel_head or not self.features:
                fake, real = [torch.cat([translations, a], 1), *fake], [torch.cat([b, a], 1), *real]
            with autocast_bf16(a.device):
                head_inputs = [torch.cat([x, y.detach()]) for x, y in zip(real, fake, strict=True)]
                halves = (logits.chunk(2) for logits in self.discriminator(head_inputs))
                terms = (compute_bce(x, 1) + compute_bce(y, 0) for x, y in halves)
                critic_losses["critic"] = average_losses(terms)
            step_optimizer(optimizers["discriminator"], critic_losses["critic"])
            with autocast_bf16(a.device):
                head_logits = detach_weights(self.discriminator)(fake)
                losses["adversarial"] = average_losses(compute_bce(x, 1) for x in head_logits)
        step_optimizer(optimizers["generators"], sum_weighted_losses(losses, config.loss_weights))
        return losses | critic_losses
