"""The GAN-free generators: an encoder, a latent vector and a decoder, for images of one size."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Literal, get_args

from i2i.model.architectures import build_compact
from i2i.model.layers import Activation, FloatArray, Layer, Weights

MAX_SIZE = 256  # the decoder's dense layer grows with the area
MAX_LATENT_SIZE = 256
MAPPER_WIDTH = 256
_ENCODER_LAYER_COUNT = 11

AutoencoderArchitecture = Literal["plain", "compact"]


def build_encoder_layers(width: int) -> tuple[Layer, ...]:
    """The compact generator's first half, which is the 1-GAN critic's body too."""
    return build_compact(width)[:_ENCODER_LAYER_COUNT]


def _build_plain(width: int) -> tuple[tuple[Layer, ...], tuple[Layer, ...]]:
    """An encoder and a decoder with no norm and no interpolation, so edges stay sharp."""
    conv = partial(Layer, norm=False, activation="relu")
    return (
        conv(3, width, stride=2, signed=True),
        conv(width, 2 * width, stride=2),
        conv(2 * width, 4 * width, stride=2),
        conv(4 * width, 4 * width),
    ), (
        conv(4 * width, 4 * width),
        conv(4 * width, 2 * width, transposed=True),
        conv(2 * width, width, transposed=True, kernel=4),
        Layer(width, 3, norm=False, transposed=True, kernel=4),
    )


@dataclass(frozen=True)
class AutoencoderShape:
    size: int
    width: int
    latent_size: int
    variational: bool = True  # the encoder gives a mean and a log variance, not a unit vector
    has_mapper: bool = False  # a two-layer perceptron runs between encoder and decoder
    arch: AutoencoderArchitecture = "compact"

    def __post_init__(self) -> None:
        if any(type(value) is not int for value in (self.size, self.width, self.latent_size)):
            raise ValueError("size, width and latent_size must be integers")
        if any(type(value) is not bool for value in (self.variational, self.has_mapper)):
            raise ValueError("variational and has_mapper must be bools")
        if self.arch not in get_args(AutoencoderArchitecture):
            raise ValueError(f"arch is {self.arch!r}, expected plain or compact")
        for name, maximum in (("size", MAX_SIZE), ("latent_size", MAX_LATENT_SIZE)):
            if not 1 <= getattr(self, name) <= maximum:
                raise ValueError(f"{name} is {getattr(self, name)}, expected 1 to {maximum}")

    @property
    def encoder(self) -> tuple[Layer, ...]:
        if self.arch == "plain":
            return _build_plain(self.width)[0]
        return build_encoder_layers(self.width)

    @property
    def decoder(self) -> tuple[Layer, ...]:
        if self.arch == "plain":
            return _build_plain(self.width)[1]
        return build_compact(self.width)[_ENCODER_LAYER_COUNT:]

    @property
    def feature_shape(self) -> tuple[int, int, int]:
        """Channels, height and width where the encoder ends and the decoder starts."""
        size = math.ceil(self.size * math.prod(layer.scale for layer in self.encoder))
        return 4 * self.width, size, size


@dataclass(frozen=True)
class DenseLayer:
    weight: FloatArray  # outputs x inputs
    bias: FloatArray
    activation: Activation = "none"
    l2_normalize: bool = False


@dataclass(frozen=True)
class AutoencoderGenerator:
    """Folded weights, in the order they run."""

    shape: AutoencoderShape
    encoder: Weights
    global_kernel: FloatArray  # a depthwise kernel as large as the feature map
    dense: tuple[DenseLayer, ...]
    decoder: Weights
