"""The layer record, from which the torch module, the ONNX graph and the kernels all derive."""

import itertools
import math
import operator
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Literal, get_args, get_origin

import numpy as np
from numpy.typing import NDArray

FloatArray = NDArray[np.float32]
Weights = tuple[Mapping[str, FloatArray], ...]  # of each layer, by name
Padding = Literal["zeros", "replicate", "reflect"]
Activation = Literal["none", "relu", "leaky", "selu", "tanh"]  # tanh is rescaled to [0, 1]

NORM_EPSILON = 1e-5
LEAKY_SLOPE = 0.2
SELU_ALPHA = 1.6732632423543772
SELU_SCALE = 1.0507009873554805

MAX_CHANNELS = 2048
MAX_LAYERS = 256
_MIN_SCALE = 2**-10
_FIELD_MAXIMA = {"kernel": 9, "stride": 2, "dilation": 8}


@dataclass(frozen=True)
class Layer:
    """One convolution and what fuses with it. The steps run in the order of the fields.

    A generator is a sequence of layers. It takes RGB in [0, 1]; its last value is cropped to
    the input's size and clamped to [0, 1]. Strides round sizes up, so any size is valid
    from `get_min_image_size` on. Until it is deployed, either end may be gray: see `gray.py`.
    """

    in_channels: int
    out_channels: int
    signed: bool = False  # from [0, 1] to [-1, 1]
    upsample: bool = False  # bilinear x2, half-pixel centers
    padding: Padding = "zeros"
    kernel: int = 3
    stride: int = 1
    dilation: int = 1
    separable: bool = False  # depthwise then pointwise, in place of one dense convolution
    depthwise: bool = False  # depthwise alone
    transposed: bool = False  # doubles the size: torch's ConvTranspose2d at stride 2, padding 1
    dirac: bool = False  # trained as W + alpha * identity; folding adds the identity to W
    norm: bool = True  # affine instance norm; a layer without one has a bias
    dropout: bool = False  # of half the values, in training only
    join: int | None = None  # crop to the input of that layer, and put its channels in front
    activation: Activation = "none"
    shuffle: bool = False  # pixel shuffle x2: the convolution makes 4 x out_channels
    add: int | None = None  # crop to, and add, the input of that layer (0 is the image)
    mask: bool = False  # one more channel, through tanh, blends from the image to the result

    def __post_init__(self) -> None:
        # Records come from files and parameterize native code, so every field is validated.
        for field in fields(self):
            value = getattr(self, field.name)
            if get_origin(field.type) is Literal:
                expected = " or ".join(get_args(field.type))
                is_valid = value in get_args(field.type)
            elif field.type is int:
                maximum = _FIELD_MAXIMA.get(field.name, MAX_CHANNELS)
                expected = f"1 to {maximum}"
                is_valid = type(value) is int and 1 <= value <= maximum
            else:
                expected = "a bool" if field.type is bool else "a layer index or None"
                is_valid = type(value) in (get_args(field.type) or (field.type,))
            if not is_valid:
                raise ValueError(f"a layer cannot have {field.name}={value!r}, expected {expected}")
        self._check_field_combinations()

    def _check_field_combinations(self) -> None:
        can_enlarge = self.stride == self.dilation == 1 and self.kernel in (3, 4)
        requirement = "needs kernel 3 or 4, stride 1, dilation 1 and"
        if self.upsample and not (can_enlarge and self.padding == "replicate"):
            raise ValueError(f"upsample {requirement} replicate padding, to fold exactly")
        if self.transposed and not (can_enlarge and self.padding == "zeros"):
            raise ValueError(f"transposed {requirement} zero padding")
        if self.upsample + self.transposed + self.shuffle > 1:
            raise ValueError("upsample, transposed and shuffle are mutually exclusive")
        if self.separable + self.depthwise + self.transposed > 1:
            raise ValueError("separable, depthwise and transposed are mutually exclusive")
        if self.depthwise and self.conv_channels != self.in_channels:
            raise ValueError(f"depthwise needs {self.in_channels} output channels")
        if self.shuffle and self.norm:
            raise ValueError("shuffle needs norm=False")
        if self.join is not None and (self.shuffle or self.mask or self.add is not None):
            raise ValueError("join cannot be combined with shuffle, mask or add")

    @property
    def conv_channels(self) -> int:
        return (self.out_channels + self.mask) * (4 if self.shuffle else 1)

    @property
    def is_enlarging(self) -> bool:
        return self.upsample or self.transposed or self.shuffle

    @property
    def pads(self) -> tuple[int, int]:
        """Pixels of padding before and after each axis."""
        total = self.dilation * (self.kernel - 1)
        return total // 2, total - total // 2

    @property
    def scale(self) -> float:
        """Output size over input size, before rounding."""
        return (2 if self.is_enlarging else 1) / self.stride

    @property
    def weight_shapes(self) -> dict[str, tuple[int, ...]]:
        """The layer's tensors, in torch's and ONNX's layout. `bias` follows the norm, if any."""
        window = (self.kernel, self.kernel)
        shapes: dict[str, tuple[int, ...]] = {}
        if self.separable or self.depthwise:
            shapes["depthwise"] = (self.in_channels, 1, *window)
            window = (1, 1)
        if self.transposed:
            shapes["conv"] = (self.in_channels, self.conv_channels, *window)
        elif not self.depthwise:
            shapes["conv"] = (self.conv_channels, self.in_channels, *window)
        if self.norm:
            shapes["gain"] = (self.conv_channels,)
        shapes["bias"] = (self.conv_channels,)
        return shapes


def check_layers(layers: Sequence[Layer]) -> None:
    """Raise ValueError unless the layers map a gray or RGB image to one of the same size."""
    if not 1 <= len(layers) <= MAX_LAYERS:
        raise ValueError(f"there are {len(layers)} layers, expected 1 to {MAX_LAYERS}")
    # The channel count and the scale of each layer's input.
    shapes = {0: (1 if layers[0].in_channels == 1 else 3, 1.0)}
    for index, layer in enumerate(layers):
        name, (in_channels, in_scale) = f"layers[{index}]", shapes[index]
        channels, scale = layer.out_channels, in_scale * layer.scale
        if layer.in_channels != in_channels:
            raise ValueError(f"{name}.in_channels is {layer.in_channels}, expected {in_channels}")
        if not _MIN_SCALE <= scale <= 1:
            raise ValueError(f"{name} has scale {scale:g}, expected {_MIN_SCALE:g} to 1")
        adds_image_to_output = layer.add == 0 and index == len(layers) - 1  # at any channel counts
        if layer.add is not None and not (
            adds_image_to_output or shapes.get(layer.add) == (channels, scale)
        ):
            raise ValueError(f"{name}.add is {layer.add}, expected an input of the same shape")
        if layer.join is not None:
            if layer.join not in shapes or shapes[layer.join][1] != scale:
                raise ValueError(f"{name}.join is {layer.join}, expected an input of the same size")
            channels += shapes[layer.join][0]
        if layer.mask and index < len(layers) - 1:
            raise ValueError(f"{name} has a mask, which only the last layer can have")
        shapes[index + 1] = (channels, scale)
    if (shape := shapes[len(layers)]) not in ((3, 1), (1, 1)):
        raise ValueError(f"the output's channels and scale are {shape}, expected (3, 1.0) or gray")
    _check_gray_ends(layers, is_input_gray=shapes[0][0] == 1, is_output_gray=shape[0] == 1)


def _check_gray_ends(layers: Sequence[Layer], is_input_gray: bool, is_output_gray: bool) -> None:
    """Reject what has no equivalent RGB generator."""
    *body, last = layers
    if not (is_input_gray or is_output_gray):
        return
    if any(0 in (layer.add, layer.join) for layer in body):
        raise ValueError("with a gray input or output, only the last layer can use the image")
    if layers[0].depthwise or last.depthwise or last.join is not None or last.add:
        raise ValueError("a gray input or output needs dense or separable ends, with only add=0")
    if is_output_gray and not is_input_gray and last.mask:
        raise ValueError("a mask blends from the RGB input, so the output cannot be gray")


def list_output_scales(layers: Iterable[Layer]) -> list[float]:
    """Return each layer's output size over the image's size."""
    return list(itertools.accumulate((layer.scale for layer in layers), operator.mul))


def count_conv_weights(layers: Iterable[Layer]) -> int:
    shapes = (shape for layer in layers for shape in layer.weight_shapes.values())
    return sum(math.prod(shape) for shape in shapes if len(shape) == 4)


def count_macs_per_pixel(layers: Sequence[Layer]) -> float:
    """Count the multiply-accumulates of the convolutions for each pixel of the image."""
    total = 0.0
    for layer, scale in zip(layers, list_output_scales(layers), strict=True):
        runs_at_input_size = layer.shuffle or layer.transposed
        total += count_conv_weights([layer]) * (scale / 2 if runs_at_input_size else scale) ** 2
    return total


def find_last_layer_near_scale(layers: Sequence[Layer], scale: float) -> int:
    """Return the index of the last layer whose input scale is nearest to `scale`."""
    scales = [1, *list_output_scales(layers[:-1])]
    return min(reversed(range(len(layers))), key=lambda index: abs(scales[index] - scale))


def get_min_image_size(layers: Sequence[Layer]) -> int:
    """Reflection needs a feature map that is wider than the padding. Without it this is 1."""

    def is_large_enough(image_size: int) -> bool:
        sizes = [image_size]
        for layer in layers:
            if layer.padding == "reflect" and max(layer.pads) >= sizes[-1]:
                return False
            skip = layer.add if layer.join is None else layer.join
            sizes.append(math.ceil(sizes[-1] * layer.scale) if skip is None else sizes[skip])
        return True

    return next(filter(is_large_enough, itertools.count(1)))


@dataclass(frozen=True)
class Generator:
    """Layers and their folded weights: everything needed to translate."""

    layers: tuple[Layer, ...]
    weights: Weights

    def __post_init__(self) -> None:
        check_layers(self.layers)
        last = self.layers[-1]
        joined_channels = 0 if last.join is None else self.layers[last.join].in_channels
        if (channels := (self.layers[0].in_channels, last.out_channels + joined_channels)) != (
            3,
            3,
        ):
            raise ValueError(f"the input and output have {channels} channels, expected (3, 3)")
        for index, (layer, tensors) in enumerate(zip(self.layers, self.weights, strict=True)):
            shapes = {name: tensor.shape for name, tensor in tensors.items()}
            if shapes != layer.weight_shapes:
                raise ValueError(f"weights[{index}] has {shapes}, expected {layer.weight_shapes}")
            if not all(np.isfinite(tensor).all() for tensor in tensors.values()):
                raise ValueError(f"weights[{index}] is not finite")
