"""A style from one image or a few: Johnson et al.'s perceptual losses, on a frozen VGG-16."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, ClassVar

import torch
import torch.nn.functional as F
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor, nn

from i2i.images import resize_image
from i2i.images.dataset import Domain
from i2i.model.layers import Layer
from i2i.network.device import autocast_bf16
from i2i.network.generator import GeneratorNetwork, convert_to_network_input
from i2i.network.pretrained import DEFAULT_VGG, STAGE_CHANNELS, load_vgg
from i2i.train.config import (
    ConvolutionalConfig,
    Momentum,
    OptimizerName,
    PathOrName,
    UnitInterval,
    Zoom,
)
from i2i.train.losses import sum_weighted_losses
from i2i.train.methods.base import B, Losses, Method, Optimizers, Presets
from i2i.train.optimizers import make_optimizer, step_optimizer

_MAX_STYLE_IMAGE_COUNT = 32
_MAX_STYLE_ASPECT_RATIO = 4
_STAGE_WEIGHTS = (0.5, 1, 1.5, 1.5)  # deeper stages describe larger strokes
_CONTENT_STAGE_COUNT = 3
_MAX_SHIFT_FRACTION = 0.1  # of a crop's edge
_MAX_NOISE_STD = 4 / 255
_PATCH_SIZE = 8
_MIN_SHADING_VARIANCE = 1e-3
_EPSILON = 1e-6


class StyleConfig(ConvolutionalConfig):
    steps: PositiveInt | None = 4000
    batch_size: PositiveInt = 2
    optimizer: OptimizerName = "muon"
    momentum: Momentum = 0.9
    ema_decay: UnitInterval = 0.99
    min_zoom: Zoom = 2
    max_zoom: Zoom = 4
    additive: bool = False

    features: PathOrName = DEFAULT_VGG
    """The frozen VGG-16: a hub name or a weights file."""
    learning_rate: PositiveFloat = 3e-3
    """Learning rate of the generator."""
    style_size: Annotated[int, Field(ge=32, le=1024)] = 320
    """Short edge that the style images are resized to. A larger one gives larger strokes."""
    style_weight: NonNegativeFloat = 1
    """Weight of the distance between the Gram matrices of the translations and the style."""
    content_weight: NonNegativeFloat = 0.7
    """Weight of the squared distance between the relu3_3 features of input and translation."""
    shading_weight: NonNegativeFloat = 1
    """Weight of the correlation between their blurred brightness, which keeps light and shade."""
    variation_weight: NonNegativeFloat = 2
    """Weight of the translation's total variation."""
    shift_weight: NonNegativeFloat = 6
    """Weight of the change in a translation when its input moves and gets other noise."""
    min_exposure: Annotated[float, Field(gt=0, le=1)] = 0.2
    """The generator's input is dimmed by a random factor down to this, and its targets are not."""

    @property
    def layers(self) -> tuple[Layer, ...]:
        """Zero padding tells a generator where the border is, and it would draw a frame there."""
        if self.init or not self.arch.startswith("edge"):
            return super().layers
        return tuple(replace(layer, padding="replicate") for layer in super().layers)

    @property
    def needs_target_crops(self) -> bool:
        return False

    @property
    def loss_weights(self) -> dict[str, float]:
        return {
            "style": self.style_weight,
            "content": self.content_weight,
            "shading": self.shading_weight,
            "variation": self.variation_weight,
            "shift": self.shift_weight,
        }


def compute_gram_matrix(features: Tensor) -> Tensor:
    """The mean is over the whole batch, so that one crop need not show every motif."""
    vectors = features.permute(0, 2, 3, 1).flatten(0, 2)
    # A symmetric loss gives both factors the same gradient, so one is computed and doubled.
    product = (vectors.detach().T @ vectors).float() / len(vectors)
    return 2 * product - product.detach()


def shift_images(images: Tensor, offsets: Tensor) -> Tensor:
    """Move by `offsets`, a (y, x) on the device, and fill the margin by reflection."""
    pixels = images.permute(0, 2, 3, 1)
    for axis, offset in enumerate(offsets.unbind(), 1):
        last = pixels.shape[axis] - 1
        indices = (torch.arange(last + 1, device=images.device) - offset).abs()
        pixels = pixels.index_select(axis, last - (last - indices).abs())
    return pixels.permute(0, 3, 1, 2)


def compute_shading_loss(outputs: Tensor, targets: Tensor) -> Tensor:
    """One minus the correlation of the images' blurred brightness."""
    shades = [F.avg_pool2d(x, _PATCH_SIZE).mean(1).flatten(1) for x in (outputs, targets)]
    first, second = (shade - shade.mean(1, keepdim=True) for shade in shades)
    # The floor bounds the gradient while the outputs are still flat.
    variances = [x.square().mean() + _MIN_SHADING_VARIANCE for x in (first, second)]
    return 1 - (first * second).mean() * (variances[0] * variances[1]).rsqrt()


def _add_camera_noise(images: Tensor) -> Tensor:
    std = _MAX_NOISE_STD * torch.rand_like(images[:, :1, :1, :1])
    return (images + std * torch.randn_like(images)).clamp(0, 1)


class Style(Method):
    config_type = StyleConfig
    presets: ClassVar[Presets] = {"default": {}}

    def __init__(self, config: StyleConfig) -> None:
        super().__init__()
        self.config = config
        self.a_to_b = config.make_generator()
        self.features = load_vgg(config.features)
        self.gram_matrices = nn.Buffer(
            torch.zeros(sum(channels**2 for channels in STAGE_CHANNELS)), persistent=False
        )

    def get_generators(self) -> dict[str, GeneratorNetwork]:
        return {"a2b": self.a_to_b}

    def make_optimizers(self) -> Optimizers:
        return {"generators": make_optimizer(self.config, self.config.learning_rate, self.a_to_b)}

    @torch.no_grad()
    def prepare(self, domains: Sequence[Domain]) -> None:
        """Average the style images' Gram matrices."""
        domain, size = domains[B].subsample(_MAX_STYLE_IMAGE_COUNT), self.config.style_size
        self.gram_matrices.zero_()
        for index in range(len(domain)):
            image = domain.read_array(index, size, keep_bit_depth=False)
            short_edge = min(image.shape[:2])
            max_edge = _MAX_STYLE_ASPECT_RATIO * short_edge
            image = image[:max_edge, :max_edge]
            height, width = (round(edge * size / short_edge) for edge in image.shape[:2])
            pixels = torch.tensor(resize_image(image, width, height)[None])
            images = convert_to_network_input(pixels.to(self.gram_matrices.device))
            with autocast_bf16(images.device):
                features = self.features(images)
                matrices = [compute_gram_matrix(stage).flatten() for stage in features]
            self.gram_matrices.add_(torch.cat(matrices) / len(domain))

    def step(self, a: Tensor, b: Tensor, optimizers: Optimizers, progress: float) -> Losses:
        config = self.config
        dimmed = a * config.min_exposure ** torch.rand_like(a[:, :1, :1, :1]).square()
        # Unshifted, the generator's stride and border would line up with VGG's, and it would learn
        # to draw a grid and a frame.
        max_shift = round(_MAX_SHIFT_FRACTION * config.size)
        offsets = torch.randint(-max_shift, max_shift, (2,), device=a.device)
        inputs = _add_camera_noise(torch.cat([dimmed, shift_images(dimmed[:1], offsets)]))
        with autocast_bf16(a.device):
            outputs, moved = self.a_to_b(inputs).split([len(a), 1])
            outputs, targets = shift_images(outputs, offsets), shift_images(a, offsets)
            features = self.features(outputs)
            content = self.features(targets, _CONTENT_STAGE_COUNT)[-1].float()
            matrices = [compute_gram_matrix(stage).flatten() for stage in features]
        expected_matrices = self.gram_matrices.split([len(matrix) for matrix in matrices])
        style_terms = [
            weight * (matrix - expected).norm() / (expected.norm() + _EPSILON)
            for weight, matrix, expected in zip(
                _STAGE_WEIGHTS, matrices, expected_matrices, strict=True
            )
        ]
        content_error = F.mse_loss(features[_CONTENT_STAGE_COUNT - 1].float(), content)
        interior = slice(max_shift, -max_shift)
        losses = {
            "style": torch.stack(style_terms).sum(),
            "content": content_error / (content.square().mean() + _EPSILON),
            "shading": compute_shading_loss(outputs, targets),
            "variation": outputs.diff(dim=2).abs().mean() + outputs.diff(dim=3).abs().mean(),
            "shift": (moved - outputs[:1])[..., interior, interior].abs().mean(),
        }
        step_optimizer(optimizers["generators"], sum_weighted_losses(losses, config.loss_weights))
        return losses
