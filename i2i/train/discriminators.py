"""Discriminators and critics. All take NCHW images in [0, 1]."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Annotated

import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor, nn
from torch.nn.utils.parametrizations import spectral_norm
from torch.optim import Optimizer

from i2i.model.autoencoder import build_encoder_layers
from i2i.model.layers import LEAKY_SLOPE
from i2i.network.device import run_concurrently
from i2i.network.generator import LayerModule
from i2i.network.operations import convolve, instance_norm
from i2i.network.pretrained import DEFAULT_RESNET, STAGE_CHANNELS, ResNetFeatures, load_resnet
from i2i.train.config import ConvolutionalConfig, Momentum, OptimizerName, PathOrName, Width
from i2i.train.optimizers import make_optimizer


class _SignedRange(nn.Module):
    def forward(self, images: Tensor) -> Tensor:
        return images * 2 - 1


class _NormalizedRectifier(nn.Module):
    """An instance norm with no learned terms, then a leaky ReLU."""

    def __init__(self, channel_count: int) -> None:
        super().__init__()
        self.gain = nn.Buffer(torch.ones(channel_count), persistent=False)
        self.bias = nn.Buffer(torch.zeros(channel_count), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        return instance_norm(x, self.gain, self.bias, LEAKY_SLOPE)


def build_patch_gan(input_channels: int, width: int, output_channels: int) -> nn.Sequential:
    """The 70x70 PatchGAN, with CycleGAN's initial weights. Images must be at least 24 px."""
    widths = [input_channels, width, 2 * width, 4 * width, 8 * width, output_channels]
    modules: list[nn.Module] = [_SignedRange()]
    for index, (in_channels, out_channels) in enumerate(pairwise(widths)):
        conv = nn.Conv2d(in_channels, out_channels, 4, 2 if index < 3 else 1, 1)
        nn.init.normal_(conv.weight, std=0.02)
        if 1 <= index <= 3:  # the Identity keeps the module indices, which are checkpoint keys
            modules += [conv, _NormalizedRectifier(out_channels), nn.Identity()]
        else:
            modules += [conv, nn.LeakyReLU(LEAKY_SLOPE, inplace=True)]
    return nn.Sequential(*modules[:-1])


class _WinogradConv2d(nn.Conv2d):
    def forward(self, x: Tensor) -> Tensor:
        return convolve(x, self.weight, self.bias, self.stride[0], int(self.padding[0]), 1)


def _build_feature_head(stage_index: int, output_channels: int) -> nn.Sequential:
    # The last stage has many channels, and its receptive field already covers the crop.
    kernel_size, stride = 1 if stage_index == 3 else 3, 2 if stage_index == 0 else 1
    input_channels = STAGE_CHANNELS[stage_index]
    return nn.Sequential(
        spectral_norm(_WinogradConv2d(input_channels, 64, kernel_size, stride, kernel_size // 2)),
        nn.LeakyReLU(LEAKY_SLOPE, inplace=True),
        spectral_norm(_WinogradConv2d(64, 64, 3, 1, 1)),
        nn.LeakyReLU(LEAKY_SLOPE, inplace=True),
        nn.Conv2d(64, output_channels, 1),
    )


class DiscriminatorConfig(ConvolutionalConfig):
    """For methods that train against a `Discriminator`."""

    steps: PositiveInt | None = 8000
    optimizer: OptimizerName = "muon"
    momentum: Momentum = 0.8

    features: PathOrName = DEFAULT_RESNET
    """The discriminator's frozen ResNet-18: a hub name, a weights file or `none`."""
    stages: Annotated[int, Field(ge=3, le=len(STAGE_CHANNELS))] = 4
    """The number of ResNet-18 stages that have a discriminator head: 3 or 4."""
    pixel_head: bool = False
    """Add a PatchGAN on the pixels. With `features=none` it is always present."""
    critic_width: Width = 16
    """Output channels of the PatchGAN's first layer."""
    adversarial_weight: NonNegativeFloat = 10
    """Weight of the adversarial loss."""
    generator_learning_rate: PositiveFloat = 1e-3
    """Learning rate of the generators."""
    critic_learning_rate: PositiveFloat = 4e-4
    """Learning rate of the discriminator, which uses Adam where the generators use Muon."""

    def make_discriminator_optimizer(self, discriminator: nn.Module) -> Optimizer:
        config = self.model_copy(update={"optimizer": self.optimizer.replace("muon", "adam")})
        return make_optimizer(config, self.critic_learning_rate, discriminator)


class Discriminator(nn.Module):
    """A PatchGAN on pixels, or a small head on each stage of frozen features, or both."""

    def __init__(self, config: DiscriminatorConfig, input_channels: int, output_count: int) -> None:
        super().__init__()
        self.features: ResNetFeatures | None = None
        self._has_pixel_head = config.pixel_head or config.features == "none"
        heads = []
        if self._has_pixel_head:
            heads.append(build_patch_gan(input_channels, config.critic_width, output_count))
        if config.features != "none":
            self.features = load_resnet(config.features, config.stages)
            heads += [_build_feature_head(index, output_count) for index in range(config.stages)]
        self.heads = nn.ModuleList(heads)

    def compute_head_inputs(self, images: Tensor) -> list[Tensor]:
        """These depend on no trained weight, so both updates of a step can share them."""
        features = self.features(images) if self.features else []
        return [images, *features] if self._has_pixel_head else features

    def forward(self, head_inputs: Sequence[Tensor]) -> list[Tensor]:
        return [logits.float() for logits in run_concurrently(list(self.heads), head_inputs)]


class PlainCritic(nn.Sequential):
    """Outputs a score for each position. It has no norms, so it is sensitive to brightness."""

    def __init__(self, width: int) -> None:
        super().__init__(
            _SignedRange(),
            nn.Conv2d(3, width, 4, 2, 1),
            nn.LeakyReLU(LEAKY_SLOPE, inplace=True),
            nn.Conv2d(width, 2 * width, 4, 2, 1),
            nn.LeakyReLU(LEAKY_SLOPE, inplace=True),
            nn.Conv2d(2 * width, 4 * width, 3, 2, 1),
            nn.LeakyReLU(LEAKY_SLOPE, inplace=True),
            nn.Conv2d(4 * width, 1, 3, 1, 1),
        )


class PaperCritic(nn.Module):
    """The 1-GAN paper's critic: the generator's first half, then a global depthwise kernel.

    The caller does that kernel's reduction, so this too outputs a score for each position.
    """

    def __init__(self, width: int, image_size: int) -> None:
        super().__init__()
        self.body = nn.Sequential(*map(LayerModule, build_encoder_layers(width)))
        map_size = math.ceil(image_size / 4)
        self.depthwise = nn.Parameter(torch.randn(4 * width, map_size, map_size) / map_size)
        self.pointwise = nn.Conv2d(4 * width, 10, 1, bias=False)

    def forward(self, images: Tensor) -> Tensor:
        position_count = self.depthwise[0].numel()  # callers take a mean where the kernel sums
        scores: Tensor = self.pointwise(self.body(images) * (self.depthwise * position_count))
        return scores.mean(1, keepdim=True)
