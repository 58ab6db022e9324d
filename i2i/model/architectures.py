"""The generators, as functions from a width to layer records."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise

from i2i.model.layers import Layer


def build_compact(width: int, skips: bool = False) -> tuple[Layer, ...]:
    """The 1-GAN paper's Dirac depthwise generator (section IV-B), or its U-Net form."""
    block = partial(Layer, separable=True, dirac=True, activation="selu")
    # Replicate padding is what lets the upsampling fold into the kernel exactly at the borders.
    up = partial(block, upsample=True, kernel=4, padding="replicate")
    layers = [block(3, width, dilation=3), block(width, width, dilation=2), block(width, width)]
    for channels in (2 * width, 4 * width):
        layers.append(block(channels // 2, channels, stride=2))
        layers += [block(channels, channels, dilation=dilation) for dilation in (3, 2, 1)]
    return (
        *layers,
        up(4 * width, 4 * width, join=7 if skips else None),
        block((6 if skips else 4) * width, 4 * width),
        up(4 * width, 2 * width, join=3 if skips else None),
        Layer((3 if skips else 2) * width, 3, separable=True, norm=False),
    )


def build_edge(
    width: int, deep: bool = False, norms: bool = True, skips: bool = False
) -> tuple[Layer, ...]:
    """A dense residual generator that works at quarter size and adds its result to the image.

    The deep form goes down to a sixteenth and back first, which lets it recognize whole objects.
    Without norms it sees absolute brightness and contrast, so flat regions stay flat.
    With `skips`, the first layer's output bypasses the quarter size, which keeps fine detail.
    """
    conv = partial(Layer, activation="relu", norm=norms)
    # Zero padding of the large feature maps would draw a border. The trunk learns to compensate.
    outer = partial(conv, padding="replicate")
    layers = [outer(3, width, stride=2, signed=not norms), outer(width, 2 * width, stride=2)]

    def add_residual_blocks(block_count: int) -> None:
        trunk = conv(layers[-1].out_channels, layers[-1].out_channels)
        for _ in range(block_count):
            layers.extend([trunk, replace(trunk, activation="none", add=len(layers))])

    if deep:
        width_8, width_16 = 8 * width // 3, 4 * width  # at 1/8 and 1/16 of the size
        up = partial(Layer, upsample=True, padding="replicate", norm=norms)
        layers += [conv(2 * width, width_8, stride=2), conv(width_8, width_16, stride=2)]
        add_residual_blocks(2)
        layers.append(up(width_16, width_8, add=3))
        add_residual_blocks(1)
        layers.append(up(width_8, 2 * width, add=2))
    add_residual_blocks(3 if deep else 5)
    last_up = outer(2 * width, width, upsample=True)
    return (
        *layers,
        replace(last_up, activation="none", add=1) if skips else last_up,
        Layer(width, 3, padding="replicate", norm=False, shuffle=True, add=0),
    )


def build_resnet(width: int, size: int = 256, dropout: bool = False) -> tuple[Layer, ...]:
    """CycleGAN's generator, with nine blocks for crops of 256 px or more and six below."""
    conv = partial(Layer, activation="relu")
    layers = [conv(3, width, signed=True, padding="reflect", kernel=7)]
    layers += [conv(channels, 2 * channels, stride=2) for channels in (width, 2 * width)]
    trunk = partial(Layer, 4 * width, 4 * width, padding="reflect")
    for _ in range(9 if size >= 256 else 6):
        layers += [trunk(activation="relu", dropout=dropout), trunk(add=len(layers))]
    layers += [conv(2 * channels, channels, transposed=True) for channels in (2 * width, width)]
    return (*layers, Layer(width, 3, padding="reflect", kernel=7, norm=False, activation="tanh"))


def build_unet(width: int, size: int = 256, dropout: bool = False) -> tuple[Layer, ...]:
    """pix2pix's generator, with as many levels as take a crop down to one pixel, up to eight."""
    level_count = min(8, size.bit_length() - 1)
    widths = [width * min(2**level, 8) for level in range(level_count)]
    down = partial(Layer, kernel=4, stride=2, activation="leaky")
    up = partial(Layer, kernel=4, transposed=True, activation="relu")
    layers = [down(3, width, signed=True, norm=False)]
    layers += [down(*channels) for channels in pairwise(widths[:-1])]
    layers.append(down(widths[-2], widths[-1], norm=False, activation="relu"))
    for level in range(level_count - 1, 0, -1):
        is_innermost = level == level_count - 1
        in_channels = widths[level] if is_innermost else 2 * widths[level]
        has_dropout = dropout and level > 3 and not is_innermost
        layers.append(up(in_channels, widths[level - 1], join=level, dropout=has_dropout))
    return (*layers, up(2 * width, 3, norm=False, activation="tanh"))


@dataclass(frozen=True)
class Architecture:
    layers: Callable[..., tuple[Layer, ...]]  # takes a width, and `options` as keywords
    default_width: int
    options: tuple[str, ...] = ()  # the training settings that it depends on


ARCHITECTURES = {
    "edge": Architecture(build_edge, 24, ("norms", "skips")),
    "edge-deep": Architecture(partial(build_edge, deep=True), 24, ("norms", "skips")),
    "compact": Architecture(build_compact, 64, ("skips",)),
    "resnet": Architecture(build_resnet, 64, ("size", "dropout")),
    "unet": Architecture(build_unet, 64, ("size", "dropout")),
}
