"""Distillation: a teacher's translations make the task a paired one."""

import re
from typing import ClassVar, Literal, Self

from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt, model_validator
from torch import Tensor

from i2i.errors import ModelError, TrainingError
from i2i.formats.loading import load_network
from i2i.formats.models import ThirdPartyModel
from i2i.model.layers import find_last_layer_near_scale
from i2i.network.checkpoint import build_network
from i2i.network.device import autocast_bf16
from i2i.network.generator import GeneratorNetwork
from i2i.network.imported import ImportedNetwork
from i2i.runtime.engines.registry import open_engine
from i2i.runtime.importing import import_model
from i2i.train.config import PathOrName
from i2i.train.discriminators import Discriminator, DiscriminatorConfig
from i2i.train.losses import (
    HintLoss,
    average_losses,
    compute_bce,
    compute_relative_l1,
    compute_signed_l1,
    sum_weighted_losses,
)
from i2i.train.methods.base import Losses, Method, Optimizers, Presets
from i2i.train.optimizers import make_optimizer, step_optimizer

_HINT_SCALE = 1 / 4


class DistillConfig(DiscriminatorConfig):
    steps: PositiveInt | None = 4000
    generator_learning_rate: PositiveFloat = 2e-3
    adversarial_weight: NonNegativeFloat = 2

    teacher: PathOrName = ""
    """Required: a checkpoint, an ONNX file or a bundled name."""
    teacher_direction: Literal["a2b", "b2a"] = "a2b"
    """Which generator of the teacher's checkpoint to use."""
    teacher_range: str = ""
    """The pixel range of a third-party ONNX teacher, as in `i2i-run --range`."""
    teacher_layout: str = ""
    """The layout of a third-party ONNX teacher, as in `i2i-run --layout`."""
    pixel_weight: NonNegativeFloat = 10
    """Weight of the L1 distance between the student's and the teacher's translations."""
    feature_weight: NonNegativeFloat = 10
    """Weight of the L1 distance between the ResNet-18 features of the two translations."""
    hint_weight: NonNegativeFloat = 10
    """Weight of the cosine distance between the generators' last quarter-size feature maps."""

    @model_validator(mode="after")
    def _check_teacher(self) -> Self:
        if not self.teacher:
            raise ValueError("method=distill needs a teacher; give --teacher MODEL")
        return self

    @property
    def loss_weights(self) -> dict[str, float]:
        return {
            "pixel": self.pixel_weight,
            "hint": self.hint_weight,
            "feature": self.feature_weight,
            "adversarial": self.adversarial_weight,
        }


def _load_teacher(config: DistillConfig) -> tuple[GeneratorNetwork | ImportedNetwork, int, int]:
    """Return the teacher, and the index and the channel count of its feature map for the hint."""
    conventions = (config.teacher_range or None, config.teacher_layout or None)
    try:
        loaded = load_network(config.teacher, config.teacher_direction, *conventions)
        if isinstance(loaded, ThirdPartyModel):
            graph = import_model(loaded, "give another --teacher").primitive_graph
            open_engine("fused", loaded, 1, "fp32")  # checks the pixel range and the import
            imported = ImportedNetwork(graph)
            return imported, *imported.find_feature_near_scale(_HINT_SCALE)
    except ModelError as error:
        remedy = re.sub(r"--(range|layout) ?", r"--set teacher_\1=", error.remedy)
        raise ModelError(error.cause, remedy) from None
    if not isinstance(teacher := build_network(loaded), GeneratorNetwork):
        raise TrainingError(f"{config.teacher} is an autoencoder; give another --teacher")
    layer_index = find_last_layer_near_scale(teacher.layers, _HINT_SCALE)
    return teacher, layer_index, teacher.layers[layer_index].in_channels


class Distill(Method):
    config_type = DistillConfig
    presets: ClassVar[Presets] = {"default": {}}

    def __init__(self, config: DistillConfig) -> None:
        super().__init__()
        self.config = config
        self.teacher, self._teacher_layer_index, teacher_channels = _load_teacher(config)
        self.a_to_b = config.make_generator()
        self.hint = HintLoss(config.layers, _HINT_SCALE, teacher_channels)
        self.discriminator = Discriminator(config, 3, 1)

    def get_generators(self) -> dict[str, GeneratorNetwork]:
        return {"a2b": self.a_to_b}

    def make_optimizers(self) -> Optimizers:
        config, learning_rate = self.config, self.config.generator_learning_rate
        return {
            "generators": make_optimizer(config, learning_rate, self.a_to_b, self.hint),
            "discriminator": config.make_discriminator_optimizer(self.discriminator),
        }

    def step(self, a: Tensor, b: Tensor, optimizers: Optimizers, progress: float) -> Losses:
        config, discriminator, critic_losses = self.config, self.discriminator, {}
        with autocast_bf16(a.device):
            teacher = self.teacher.run_layers(a, self._teacher_layer_index)
            student = self.a_to_b.run_layers(a, self.hint.layer_index)
        losses = {
            "pixel": compute_signed_l1(student.translation, teacher.translation),
            "hint": self.hint(student.feature_map, teacher.feature_map),
        }
        with autocast_bf16(a.device):
            fake = discriminator.compute_head_inputs(student.translation)
            if discriminator.features:
                targets = discriminator.features(teacher.translation)
                terms = map(compute_relative_l1, fake[-config.stages :], targets)
                losses["feature"] = average_losses(terms)
        if config.adversarial_weight:
            with autocast_bf16(a.device):
                real_logits = discriminator(discriminator.compute_head_inputs(b))
                fake_logits = discriminator([x.detach() for x in fake])
                critic_losses["critic"] = average_losses(
                    compute_bce(real_head, 1) + compute_bce(fake_head, 0)
                    for real_head, fake_head in zip(real_logits, fake_logits, strict=True)
                )
            step_optimizer(optimizers["discriminator"], critic_losses["critic"])
            with autocast_bf16(a.device):
                head_losses = (compute_bce(logits, 1) for logits in discriminator(fake))
                losses["adversarial"] = average_losses(head_losses)
        step_optimizer(optimizers["generators"], sum_weighted_losses(losses, config.loss_weights))
        return losses | critic_losses
