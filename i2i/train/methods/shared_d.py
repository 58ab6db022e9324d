"""Shared-D: two generators, and one discriminator that classifies domain A (0) against B (1).

A translation keeps its source's label. In the paper's symbols, a' and b' are the generators'
inputs, a* and b* their outputs, and a and b are real images.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Annotated, Any, ClassVar, Literal, Self, cast

import torch
import torch.nn.functional as F
from pydantic import BeforeValidator, Field, NonNegativeFloat, PositiveInt, model_validator
from torch import Tensor, nn

from i2i.network.device import autocast_bf16, run_concurrently
from i2i.network.generator import GeneratorNetwork, GeneratorOutput
from i2i.network.pretrained import STAGE_CHANNELS
from i2i.train import distributed
from i2i.train.config import UnitInterval
from i2i.train.discriminators import Discriminator, DiscriminatorConfig
from i2i.train.losses import (
    HintLoss,
    average_losses,
    compute_relative_l1,
    compute_signed_l1,
    sum_weighted_losses,
)
from i2i.train.methods.base import Losses, Method, Optimizers, Presets, detach_weights
from i2i.train.optimizers import make_optimizer, step_optimizer
from i2i.train.pool import ImagePool

_PROBE_LEARNING_RATE = 3e-3
_COLOR_PATCH_SIZE = 16
_CAMERA_NOISE_STD = 3 / 255


class SharedDConfig(DiscriminatorConfig):
    # The paper conditions D on the generator's input. Only fakes align with that image, so D learns
    # to detect alignment; by default the condition is the direction. Eq. 2 and 4 print none.
    condition: Literal["direction", "picture", "none"] = "direction"
    """The discriminator's condition: `direction`, `picture` (the generator's input) or `none`."""
    terms: Annotated[Literal[4, 6], BeforeValidator(int)] = 6
    """Terms in the discriminator's loss: 6, or 4 to omit the real images of the source domain."""
    bidirectional: bool = True
    """Also train the generator from B to A."""
    l1_weight: NonNegativeFloat = 6
    """Weight of the L1 distance between an input and its translation."""
    color_weight: NonNegativeFloat = 0
    """Weight of the L1 distance between the mean colors of their 16 px patches."""
    content_weight: NonNegativeFloat = 0
    """Weight of the L1 distance between their third-stage ResNet-18 features."""
    background_weight: NonNegativeFloat = 0
    """Weight of their L1 distance outside the foreground, which is estimated without labels."""
    foreground_focus: Annotated[float, Field(ge=0, lt=1)] = 0
    """Fraction by which the adversarial losses' weight is reduced outside that foreground."""
    hint_weight: NonNegativeFloat = 0
    """Weight of a loss that makes the generator's coarsest feature map predict those features."""
    noise_weight: NonNegativeFloat = 0
    """Weight of the change in a translation when camera noise is added to its input."""
    scale_jitter: Annotated[float, Field(ge=1, le=2)] = 1
    """Each crop is enlarged or reduced by a random factor of up to this."""
    pool_size: PositiveInt = 50
    """The number of earlier translations in each generator's pool."""
    pool_probability: UnitInterval = 0
    """Probability that a generator's input comes from its pool."""
    stage_2_start: UnitInterval = 0.5
    """Fraction of the run after which each pool receives the other generator's outputs."""

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        if self.condition == "picture" and self.features != "none":
            raise ValueError("condition=picture needs a pixel discriminator; add --features none")
        for name in ("content_weight", "background_weight", "hint_weight"):
            if (weight := getattr(self, name)) and self.features == "none":
                raise ValueError(f"{name}={weight} conflicts with features=none; set it to 0")
        if (weight := self.background_weight) and (self.stages < 4 or self.pool_probability):
            raise ValueError(
                f"background_weight={weight} needs stages=4 and pool_share=0; set it to 0"
            )
        if self.foreground_focus and not self.background_weight:
            raise ValueError(
                f"foreground_focus={self.foreground_focus} needs a background_weight; set it to 0"
            )
        if self.pool_probability and not self.bidirectional:
            raise ValueError(
                f"pool_share={self.pool_probability} needs both generators; set both_ways=true"
            )
        return self

    @property
    def crops_per_domain(self) -> int:
        return self.batch_size * (2 if self.condition == "picture" else 1)

    @property
    def loss_weights(self) -> dict[str, float]:
        return {
            "adversarial": self.adversarial_weight,
            "l1": self.l1_weight,
            "colour": self.color_weight,
            "noise": self.noise_weight,
            "content": self.content_weight,
            "hint": self.hint_weight,
            "background": self.background_weight,
        }


def compute_label_losses(
    head_logits: Sequence[Tensor], group_count: int, weights: Tensor | None = None
) -> Tensor:
    """Return the BCE of each label as [group of images, output, label].

    It is the mean over the heads, the positions and the images of a group. The equations then
    index this table, which takes far fewer operators than one BCE for each head and term.
    `weights` has one map for each image, and makes the means weighted.
    """
    tables = []
    for logits in head_logits:
        grouped = logits.unflatten(0, (group_count, -1))
        losses = F.softplus(torch.stack([grouped, -grouped], -1))
        if weights is not None:
            resized = F.interpolate(weights, logits.shape[2:], mode="bilinear")
            resized = resized.unflatten(0, (group_count, -1))[..., None]
            losses = losses * (resized / resized.mean((1, 3, 4), keepdim=True))
        tables.append(losses.mean((1, 3, 4)))
    return torch.stack(tables).mean(0)


def compute_discriminator_loss(source: int, real: Tensor, fake: Tensor, term_count: int) -> Tensor:
    """One direction's half of Eq. 1, negated. For A, `real` is from D(a|a') and D(b|a').

    `real` holds the losses by [domain, label], and `fake` by [label].
    """
    target = 1 - source
    loss = real[target, target] + fake[source]
    return loss + real[source, source] if term_count == 6 else loss


def get_adversarial_loss(source: int, fake: Tensor) -> Tensor:
    """Eq. 2 or 4, negated, from the losses by label of D(b*|a') or D(a*|b')."""
    return fake[1 - source]


def compute_noise_loss(generator: nn.Module, inputs: Tensor, outputs: Tensor) -> Tensor:
    """Sensitivity to noise causes flicker in video. Half a batch is enough to measure it."""
    noisy_inputs = inputs[::2] + _CAMERA_NOISE_STD * torch.randn_like(inputs[::2])
    return compute_signed_l1(generator(noisy_inputs), outputs[::2])


def jitter_scale(images: Tensor, max_factor: float) -> Tensor:
    """Zoom each image about its center, and fill any margin by reflection."""
    factors = max_factor ** (2 * torch.rand(len(images), 1, 1, device=images.device) - 1)
    transforms = factors * torch.eye(2, 3, device=images.device)
    grid = F.affine_grid(transforms, list(images.shape), align_corners=False)
    zoomed = F.grid_sample(images, grid, "bicubic", "reflection", align_corners=False)
    return zoomed.clamp(0, 1).contiguous(memory_format=torch.channels_last)


class ForegroundEstimator(nn.Module):
    """Locates, without labels, the regions that determine an image's domain.

    A class activation map on the fourth stage is coarse, so it supervises a probe on the third.
    """

    _EMA_DECAY = 0.98
    _THRESHOLD_FRACTION = 0.3  # of a typical crop's peak activation

    def __init__(self) -> None:
        super().__init__()
        self.probe = nn.Conv2d(STAGE_CHANNELS[2], 2, 1)
        self.means = nn.Buffer(torch.zeros(2, STAGE_CHANNELS[3]))
        self.peaks = nn.Buffer(torch.zeros(2))

    def forward(self, third_stage: Tensor, fourth_stage: Tensor) -> tuple[Tensor, Tensor]:
        """Each batch holds A's images, then B's. Return foreground logits, and the probe's loss."""
        by_domain, ema_weight = fourth_stage.float().unflatten(0, (2, -1)), 1 - self._EMA_DECAY
        self.means.lerp_(distributed.all_reduce_mean(by_domain.mean((1, 3, 4))), ema_weight)
        channel_weights = (self.means - self.means.flip(0)).relu()
        activation = torch.einsum("dnchw,dc->dnhw", by_domain, channel_weights)
        self.peaks.lerp_(distributed.all_reduce_mean(activation.amax((2, 3)).mean(1)), ema_weight)
        activation = F.interpolate(activation, third_stage.shape[2:], mode="bilinear")
        is_foreground = activation > self._THRESHOLD_FRACTION * self.peaks.view(2, 1, 1, 1)
        a_logits, b_logits = self.probe(third_stage.float()).chunk(2)
        logits = torch.cat([a_logits[:, :1], b_logits[:, 1:]])
        target = is_foreground.flatten(0, 1)[:, None].float()
        return logits.detach(), F.binary_cross_entropy_with_logits(logits, target)


_SUBJECT_PRESET = {
    "arch": "edge-deep",
    "mask": True,
    "l1_weight": 2,
    "content_weight": 4,
    "background_weight": 30,
    "hint_weight": 10,
}
_PAPER_PRESET = {
    "arch": "resnet",
    "width": 64,
    "condition": "picture",
    "features": "none",
    "critic_width": 64,
    "l1_weight": 100,
    "optimiser": "adam",
    "momentum": 0.5,
    "generator_rate": 1e-4,
    "critic_rate": 1e-4,
    "pool_share": 0.5,
    "min_zoom": 1.125,
    "max_zoom": 1.125,
    "steps": None,
    "average": 0,
}


class SharedD(Method):
    config_type = SharedDConfig
    presets: ClassVar[Presets] = {
        "default": {},
        "subject": _SUBJECT_PRESET,
        "repaint": {
            **_SUBJECT_PRESET,
            "kind": "subject",
            "additive": False,
            "foreground_focus": 0.8,
            "content_weight": 3,
            "scale_jitter": 1.25,
        },
        "style": {
            "norms": False,
            "min_zoom": 2.5,
            "max_zoom": 2.5,
            "poor_light": 0.25,
            "l1_weight": 2,
            "colour_weight": 20,
            "noise_weight": 40,
            "content_weight": 2,
        },
        "paper": _PAPER_PRESET,
        "four-terms": {**_PAPER_PRESET, "terms": 4},
        "no-pool": {**_PAPER_PRESET, "pool_share": 0},
        "no-stage-1": {**_PAPER_PRESET, "stage_2_start": 0},
        "no-stage-2": {**_PAPER_PRESET, "stage_2_start": 1},
    }

    def __init__(self, config: SharedDConfig) -> None:
        super().__init__()
        self.config = config
        self.a_to_b = config.make_generator()
        self.b_to_a = config.make_generator("b2a") if config.bidirectional else None
        self._sources = range(len(self.get_generators()))  # the source domains' indices
        self._has_image_condition = config.condition == "picture"
        input_channels = 6 if self._has_image_condition else 3
        output_count = len(self._sources) if config.condition == "direction" else 1
        self.discriminator = Discriminator(config, input_channels, output_count)
        self.subjects = ForegroundEstimator() if config.background_weight else None
        self.hints = nn.ModuleList()
        if config.hint_weight:
            self.hints += [
                HintLoss(config.layers, 1 / 16, STAGE_CHANNELS[2]) for _ in self._sources
            ]
        capacity = config.pool_size if config.pool_probability else 0
        self.pool_a = ImagePool(capacity, config.size, config.pool_probability)
        self.pool_b = ImagePool(capacity, config.size, config.pool_probability)

    def get_generators(self) -> dict[str, GeneratorNetwork]:
        return {"a2b": self.a_to_b} | ({"b2a": self.b_to_a} if self.b_to_a else {})

    def make_optimizers(self) -> Optimizers:
        config, networks = self.config, (*self.get_generators().values(), self.hints)
        optimizers = {
            "generators": make_optimizer(config, config.generator_learning_rate, *networks),
            "discriminator": config.make_discriminator_optimizer(self.discriminator),
        }
        if self.subjects:
            optimizers["probe"] = make_optimizer(config, _PROBE_LEARNING_RATE, self.subjects)
        return optimizers

    @property
    def phase_boundaries(self) -> tuple[float, ...]:
        return (self.config.stage_2_start,) if self.config.pool_probability else ()

    def step(self, a: Tensor, b: Tensor, optimizers: Optimizers, progress: float) -> Losses:
        config, batch_size, sources = self.config, self.config.batch_size, self._sources
        if config.scale_jitter > 1:
            a, b = jitter_scale(torch.cat([a, b]), config.scale_jitter).chunk(2)
        pools, batches = (self.pool_a, self.pool_b), (a[:batch_size], b[:batch_size])
        mixed_batches = [pools[source].mix_batch(batches[source]) for source in sources]
        inputs = torch.cat([images for images, _ in mixed_batches])
        a, b = a[-batch_size:], b[-batch_size:]  # a separate draw where a' is the condition
        hint_index = cast(HintLoss, self.hints[0]).layer_index if self.hints else 0
        functions: list[Callable[[Tensor], Any]] = [
            partial(generator.run_layers, feature_layer_index=hint_index)
            for generator in self.get_generators().values()
        ]
        with autocast_bf16(a.device):
            results: list[Any] = run_concurrently(
                [*functions, self.discriminator.compute_head_inputs],
                [*inputs.split(batch_size), self._attach_conditions(a, b, inputs)],
            )
            *outputs, real = results
            translations = torch.cat([output.translation for output in outputs])
            fake = self.discriminator.compute_head_inputs(
                torch.cat([translations, inputs], 1) if self._has_image_condition else translations
            )
        background = self._estimate_background(real, optimizers)
        # A translation takes its source's weights, so replacing the subject by scenery is detected.
        real_weights = fake_weights = None
        if background is not None and config.foreground_focus:
            real_weights = 1 - config.foreground_focus * background
            fake_weights = real_weights[: len(inputs)]
        with autocast_bf16(a.device):
            discriminator_loss = self._compute_discriminator_loss(real, fake, real_weights)
        step_optimizer(optimizers["discriminator"], discriminator_loss)

        with autocast_bf16(a.device):
            logits = detach_weights(self.discriminator)(fake)
            table = compute_label_losses(logits, len(sources), fake_weights)
        terms = (get_adversarial_loss(s, table[s, self._get_output_index(s)]) for s in sources)
        losses = {  # Eq. 2 to 5
            "adversarial": average_losses(terms),
            "l1": compute_signed_l1(translations, inputs),
        }
        losses |= self._compute_extra_losses(inputs, translations, outputs, real, fake, background)
        # The paper adds the directions' losses, where a batch averages them.
        losses = {name: len(sources) * loss for name, loss in losses.items()}
        step_optimizer(optimizers["generators"], sum_weighted_losses(losses, config.loss_weights))

        # Stage 1 pushes a generator's outputs to its own pool, and stage 2 to the other's.
        # Translations of pooled images are not pushed, or the L1 target would drift.
        if config.pool_probability:
            for source, (_, is_original) in enumerate(mixed_batches):
                destination = 1 - source if progress >= config.stage_2_start else source
                pools[destination].push(outputs[source].translation, is_original)
        return {"critic": discriminator_loss, **losses}

    def _get_output_index(self, source: int) -> int:
        return source if self.config.condition == "direction" else 0

    def _attach_conditions(self, a: Tensor, b: Tensor, inputs: Tensor) -> Tensor:
        """Return the real images of A, then of B. Conditioned, each appears once per direction."""
        if not self._has_image_condition:
            return torch.cat([a, b])
        conditions = inputs.split(len(a))
        return torch.cat([torch.cat([x, condition], 1) for x in (a, b) for condition in conditions])

    def _estimate_background(self, real: list[Tensor], optimizers: Optimizers) -> Tensor | None:
        """Step the foreground estimator, and return the real images' background probabilities."""
        if not self.subjects:
            return None
        foreground_logits, probe_loss = self.subjects(*real[-2:])
        step_optimizer(optimizers["probe"], probe_loss)
        return torch.sigmoid(-foreground_logits)

    def _compute_discriminator_loss(
        self, real: list[Tensor], fake: list[Tensor], weights: Tensor | None
    ) -> Tensor:
        """Eq. 1, in one pass over the head inputs of the real images and the translations."""
        head_inputs = [torch.cat([x, y.detach()]) for x, y in zip(real, fake, strict=True)]
        group_count = len(head_inputs[0]) // self.config.batch_size
        if weights is not None:
            weights = torch.cat([weights, weights[: len(fake[0])]])
        table = compute_label_losses(self.discriminator(head_inputs), group_count, weights)
        real_table, fake_table = table.tensor_split([-len(self._sources)])
        # [domain, direction, label]. With condition=none, both directions share one entry.
        real_table = real_table.reshape(2, -1, 2).expand(2, len(self._sources), 2)
        terms = []
        for source in self._sources:
            tables = real_table[:, source], fake_table[source, self._get_output_index(source)]
            terms.append(compute_discriminator_loss(source, *tables, self.config.terms))
        return torch.stack(terms).sum()

    def _compute_extra_losses(
        self,
        inputs: Tensor,
        translations: Tensor,
        outputs: Sequence[GeneratorOutput],
        real: Sequence[Tensor],
        fake: Sequence[Tensor],
        background: Tensor | None,
    ) -> Losses:
        """Return the generator losses that the paper lacks."""
        config, batch_size, losses = self.config, self.config.batch_size, {}
        third_stage = 2 - config.stages  # an index from the end: the stages follow any pixel input
        with autocast_bf16(inputs.device):
            if config.color_weight:
                patch_means = (F.avg_pool2d(x, _COLOR_PATCH_SIZE) for x in (translations, inputs))
                losses["colour"] = compute_signed_l1(*patch_means)
            if config.noise_weight:
                functions = [
                    partial(compute_noise_loss, generator, outputs=outputs[source].translation)
                    for source, generator in enumerate(self.get_generators().values())
                ]
                terms = run_concurrently(functions, inputs.split(batch_size))
                losses["noise"] = average_losses(terms)
            if config.content_weight or self.hints:
                is_pooled = config.pool_probability > 0
                features = self.discriminator.compute_head_inputs(inputs) if is_pooled else real
                content = features[third_stage][: len(inputs)]
            if config.content_weight:
                distance = compute_relative_l1(fake[third_stage], content)
                losses["content"] = distance / len(self._sources)
        if self.hints:
            calls = zip(self.hints, outputs, content.split(batch_size), strict=True)
            losses["hint"] = average_losses(hint(x.feature_map, y) for hint, x, y in calls)
        if background is not None:
            background = F.interpolate(background[: len(inputs)], inputs.shape[2:], mode="bilinear")
            losses["background"] = compute_signed_l1(background * translations, background * inputs)
        return losses
