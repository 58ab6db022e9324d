"""1-GAN (section III-B and Algorithm 1): one Wasserstein critic and one cycle.

In the paper's symbols, x is from domain A and y from B; G maps A to B and F maps back.
"""

import math
from typing import ClassVar, Literal

import torch
import torch.nn.functional as F
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor, nn

from i2i.network.device import autocast_bf16
from i2i.network.generator import GeneratorNetwork, GeneratorOutput
from i2i.train import distributed
from i2i.train.config import ConvolutionalConfig, UnitInterval, Width, Zoom
from i2i.train.discriminators import PaperCritic, PlainCritic
from i2i.train.losses import compute_bce, compute_inverted_huber, sum_weighted_losses
from i2i.train.methods.base import Losses, Method, Optimizers, Presets
from i2i.train.optimizers import make_optimizer, revert_unless, step_optimizer


class OneGanConfig(ConvolutionalConfig):
    arch: str = "compact"
    width: Width = 16
    max_zoom: Zoom = 1
    flip: bool = False
    batch_size: PositiveInt = 16
    steps: PositiveInt | None = 4000
    ema_decay: UnitInterval = 0.99

    critic: Literal["plain", "paper"] = "plain"
    """`plain` or `paper`. The paper's critic starts with a norm, so it cannot detect brightness."""
    critic_width: Width = 32
    """Output channels of the first layer of the critic and the classifier."""
    learning_rate: PositiveFloat = 1e-3
    """Learning rate of every network."""
    adversarial_weight: NonNegativeFloat = 1
    """Weight of the adversarial loss."""
    cycle_weight: NonNegativeFloat | None = None
    """Weight of the cycle loss. If unset, 0.2 times the square root of the values in a crop."""
    critic_gradient_weight: NonNegativeFloat = 2
    """Weight of the critic's gradient penalty."""
    generator_gradient_weight: NonNegativeFloat = 0
    """Weight of the generator's penalty on the gradient of the critic's loss."""
    similarity_weight: NonNegativeFloat = 0
    """Weight of the L1 change of the background, which a domain classifier's heat map locates."""
    mask_weight: NonNegativeFloat = 0.05
    """With `mask`, the weight of the mask's mean, as a multiple of the cycle's weight."""
    adversarial_start: UnitInterval = 0
    """Fraction of the run before which the generators learn the identity and ignore the critic."""

    def get_loss_weights(self, value_count: int) -> dict[str, float]:
        # A mean over N values has a gradient of norm 1 / sqrt(N), and the critic's stays near 1.
        balanced_weight = 0.2 * math.sqrt(value_count)
        cycle_weight = balanced_weight if self.cycle_weight is None else self.cycle_weight
        return {
            "adversarial": self.adversarial_weight,
            "cycle": cycle_weight,
            "identity": cycle_weight,
            "similarity": self.similarity_weight,
            "generator_gradient": self.generator_gradient_weight,
            "mask": self.mask_weight * cycle_weight,
        }

    def make_critic(self) -> nn.Module:
        width = self.critic_width
        return PaperCritic(width, self.size) if self.critic == "paper" else PlainCritic(width)


def score_images(critic: nn.Module, images: Tensor) -> Tensor:
    position_scores: Tensor = critic(images)
    return position_scores.float().mean((1, 2, 3))


def compute_critic_loss(critic: nn.Module, fake: Tensor, y: Tensor) -> Tensor:
    """L_D."""
    fake_scores, real_scores = score_images(critic, torch.cat([fake, y])).chunk(2)
    return fake_scores.mean() - real_scores.mean()


def compute_critic_gradient_loss(critic: nn.Module, fake: Tensor, y: Tensor) -> Tensor:
    """L_grad-D: the gradient's norm between fake and real, to the sixth power, as in WGAN-div."""
    blend = torch.lerp(fake, y, torch.rand(len(y), 1, 1, 1, device=y.device)).requires_grad_()
    (gradient,) = torch.autograd.grad(score_images(critic, blend).sum(), blend, create_graph=True)
    return gradient.square().sum((1, 2, 3)).pow(3).mean()


def compute_generator_gradient_loss(critic: nn.Module, fake: Tensor, y: Tensor) -> Tensor:
    """L_grad-G: the squared norm of L_D's gradient over the critic's weights."""
    loss = compute_critic_loss(critic, fake, y)
    gradients = torch.autograd.grad(loss, list(critic.parameters()), create_graph=True)
    return torch.stack([gradient.square().sum() for gradient in gradients]).sum()


def compute_classifier_loss(classifier: nn.Module, x: Tensor, y: Tensor) -> Tensor:
    """L_C. The paper's first term lacks its minus sign."""
    x_logits, y_logits = score_images(classifier, torch.cat([x, y])).chunk(2)
    return compute_bce(x_logits, 1) + compute_bce(y_logits, 0)


@torch.no_grad()
def compute_heat_map(classifier: nn.Module, x: Tensor) -> Tensor:
    """Return the evidence at each position that x belongs to A, scaled to [0, 1]."""
    logits = classifier(x).float().relu()
    heat_map = logits / logits.amax((2, 3), keepdim=True).clamp_min(1e-12)
    return F.interpolate(heat_map, x.shape[2:], mode="bilinear")


def compute_similarity_loss(heat_map: Tensor, x: Tensor, fake: Tensor) -> Tensor:
    """L_sim. The paper prints the weight as h, but its prose protects regions where h is low."""
    return ((1 - heat_map) * (x - fake).abs()).mean()


class OneGan(Method):
    config_type = OneGanConfig
    presets: ClassVar[Presets] = {
        "default": {},
        "paper": {
            "width": 64,
            "critic": "paper",
            "critic_width": 64,
            "optimiser": "adadelta",
            "rate": 1,
            "cycle_weight": 1,
            "generator_gradient_weight": 0.5,
            "similarity_weight": 1,
            "steps": None,
            "epochs": 10,
            "decay_share": 0,
            "average": 0,
        },
    }

    def __init__(self, config: OneGanConfig) -> None:
        super().__init__()
        self.config = config
        self.a_to_b, self.b_to_a = config.make_generator(), config.make_generator("b2a")
        self.critic = config.make_critic()
        self.classifier = config.make_critic() if config.similarity_weight else None

    def get_generators(self) -> dict[str, GeneratorNetwork]:
        return {"a2b": self.a_to_b}  # F is never trained on real images of B

    def make_optimizers(self) -> Optimizers:
        config, learning_rate = self.config, self.config.learning_rate
        optimizers = {
            "generators": make_optimizer(config, learning_rate, self.a_to_b, self.b_to_a),
            "critic": make_optimizer(config, learning_rate, self.critic),
        }
        if self.classifier is not None:
            optimizers["classifier"] = make_optimizer(config, learning_rate, self.classifier)
        return optimizers

    def compute_heat_map(self, a: Tensor) -> Tensor | None:
        return None if self.classifier is None else compute_heat_map(self.classifier, a)

    @property
    def phase_boundaries(self) -> tuple[float, ...]:
        return (self.config.adversarial_start,)

    def step(self, a: Tensor, b: Tensor, optimizers: Optimizers, progress: float) -> Losses:
        config, x, y = self.config, a, b
        with autocast_bf16(x.device, on_cpu=False):
            output = self.a_to_b.run_layers(x)
            fake = output.translation.detach()
            critic_loss = compute_critic_loss(self.critic, fake, y)
        # Second derivatives stay in fp32: a sixth power magnifies bf16's rounding.
        penalty = compute_critic_gradient_loss(self.critic, fake, y)
        step_optimizer(optimizers["critic"], critic_loss + config.critic_gradient_weight * penalty)
        # The generators update only if the critic scores real above fake, averaged over all ranks.
        gate = (distributed.all_reduce_mean(critic_loss) < 0).float()
        losses, weights = self._compute_losses(x, y, output), config.get_loss_weights(x[0].numel())
        if progress < config.adversarial_start:
            # A cycle alone allows any invertible mapping, so this selects one near the identity.
            identity_loss = compute_inverted_huber(x - output.translation)
            losses = {"cycle": losses["cycle"], "identity": identity_loss}
            gate = torch.ones_like(gate)
        with revert_unless(gate, optimizers["generators"]):
            step_optimizer(optimizers["generators"], sum_weighted_losses(losses, weights))
        if self.classifier is not None:
            with autocast_bf16(x.device, on_cpu=False):
                losses["classifier"] = compute_classifier_loss(self.classifier, x, y)
            step_optimizer(optimizers["classifier"], losses["classifier"])
        return {"critic": critic_loss, "critic_gradient": penalty, "gate": gate, **losses}

    def _compute_losses(self, x: Tensor, y: Tensor, output: GeneratorOutput) -> Losses:
        """Return the generators' losses."""
        fake = output.translation
        with autocast_bf16(x.device, on_cpu=False):
            losses = {
                "adversarial": -score_images(self.critic, fake).mean(),  # L_G
                "cycle": compute_inverted_huber(x - self.b_to_a(fake)),  # L_cyc
            }
            if (heat_map := self.compute_heat_map(x)) is not None:
                losses["similarity"] = compute_similarity_loss(heat_map, x, fake)
        if output.mask is not None:
            losses["mask"] = output.mask.mean()
        if self.config.generator_gradient_weight:
            losses["generator_gradient"] = compute_generator_gradient_loss(self.critic, fake, y)
        return losses
