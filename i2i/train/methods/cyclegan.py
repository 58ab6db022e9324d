"""CycleGAN (Zhu et al., 2017), the baseline of both papers: two discriminators and two cycles."""

from typing import ClassVar

import torch
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor, nn

from i2i.network.device import autocast_bf16
from i2i.network.generator import GeneratorNetwork
from i2i.train.config import ConvolutionalConfig, Width
from i2i.train.discriminators import build_patch_gan
from i2i.train.losses import compute_signed_l1, sum_weighted_losses
from i2i.train.methods.base import Losses, Method, Optimizers, Presets
from i2i.train.optimizers import make_optimizer, step_optimizer
from i2i.train.pool import ImagePool


class CycleGanConfig(ConvolutionalConfig):
    steps: PositiveInt | None = 8000
    batch_size: PositiveInt = 2

    critic_width: Width = 32
    """Output channels of each PatchGAN's first layer."""
    cycle_weight: NonNegativeFloat = 1.5
    """Weight of the cycle loss. `edge` starts as the identity, and at 10 it stays there."""
    identity_weight: NonNegativeFloat = 0
    """Weight of the L1 change that a generator makes to images of its target domain."""
    generator_learning_rate: PositiveFloat = 1e-3
    """Learning rate of the generators."""
    critic_learning_rate: PositiveFloat = 4e-4
    """Learning rate of the discriminators."""
    pool_size: PositiveInt = 50
    """The number of earlier translations that are kept for each discriminator."""

    @property
    def loss_weights(self) -> dict[str, float]:
        return {"adversarial": 1, "cycle": self.cycle_weight, "identity": self.identity_weight}


def compute_least_squares(scores: Tensor, label: float) -> Tensor:
    return (scores.float() - label).square().mean()


def _compute_critic_loss(critic: nn.Module, pool: ImagePool, real: Tensor, fake: Tensor) -> Tensor:
    """Also push `fake` to `pool`."""
    real_scores, fake_scores = critic(torch.cat([real, pool.mix_batch(fake.detach())[0]])).chunk(2)
    pool.push(fake)
    return (compute_least_squares(real_scores, 1) + compute_least_squares(fake_scores, 0)) / 2


class CycleGan(Method):
    config_type = CycleGanConfig
    presets: ClassVar[Presets] = {
        "default": {},
        "paper": {
            "arch": "resnet",
            "width": 64,
            "size": 256,
            "min_zoom": 286 / 256,
            "max_zoom": 286 / 256,
            "batch": 1,
            "critic_width": 64,
            "cycle_weight": 10,
            "identity_weight": 5,
            "generator_rate": 2e-4,
            "critic_rate": 2e-4,
            "steps": None,
            "average": 0,
        },
    }

    def __init__(self, config: CycleGanConfig) -> None:
        super().__init__()
        self.config = config
        self.a_to_b, self.b_to_a = config.make_generator(), config.make_generator("b2a")
        self.critic_a = build_patch_gan(3, config.critic_width, 1)
        self.critic_b = build_patch_gan(3, config.critic_width, 1)
        self.pool_a, self.pool_b = (ImagePool(config.pool_size, config.size, 0.5) for _ in range(2))

    def get_generators(self) -> dict[str, GeneratorNetwork]:
        return {"a2b": self.a_to_b, "b2a": self.b_to_a}

    def make_optimizers(self) -> Optimizers:
        config = self.config
        generators, critics = (self.a_to_b, self.b_to_a), (self.critic_a, self.critic_b)
        return {
            "generators": make_optimizer(config, config.generator_learning_rate, *generators),
            "critics": make_optimizer(config, config.critic_learning_rate, *critics),
        }

    def step(self, a: Tensor, b: Tensor, optimizers: Optimizers, progress: float) -> Losses:
        config, l1 = self.config, compute_signed_l1
        with autocast_bf16(a.device):
            fake_b, fake_a = self.a_to_b(a), self.b_to_a(b)
            b_scores, a_scores = self.critic_b(fake_b), self.critic_a(fake_a)
            adversarial = compute_least_squares(b_scores, 1) + compute_least_squares(a_scores, 1)
            cycle = l1(self.b_to_a(fake_b), a) + l1(self.a_to_b(fake_a), b)
            losses = {"adversarial": adversarial, "cycle": cycle}
            if config.identity_weight:
                losses["identity"] = l1(self.a_to_b(b), b) + l1(self.b_to_a(a), a)
        step_optimizer(optimizers["generators"], sum_weighted_losses(losses, config.loss_weights))

        with autocast_bf16(a.device):
            a_loss = _compute_critic_loss(self.critic_a, self.pool_a, a, fake_a)
            b_loss = _compute_critic_loss(self.critic_b, self.pool_b, b, fake_b)
        losses["critic"] = a_loss + b_loss
        step_optimizer(optimizers["critics"], losses["critic"])
        return losses
