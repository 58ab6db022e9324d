"""The frame processor for files and pipes, where the temporal filter may skip the model."""

import math
from collections.abc import Sequence

from i2i import Translator
from i2i.formats.models import GeneratorModel
from i2i.model.layers import Layer
from i2i.pipelines.options import RunOptions
from i2i.runtime.frame_processor import FrameProcessor

_LARGE_SIZE = (2**20, 2**20)  # any scaling changes it
# The edge of a receptive field has little effect: with 32 of `vangogh`'s 52 pixels, a patch is
# within one 8-bit value of the whole frame's translation.
_EFFECTIVE_RADIUS_FRACTION = 0.6


def create_processor(options: RunOptions, translator: Translator) -> FrameProcessor:
    settings = (options.strength, options.use_temporal_filter, options.can_skip_frames)
    return FrameProcessor(translator, *settings, choose_patch_margin(translator))


def choose_patch_margin(translator: Translator) -> int | None:
    """The context in pixels that a patch needs. None if only whole frames can be translated."""
    # On another engine, each new size of patch would cost a plan or a CUDA graph.
    can_translate_patches = (
        translator.engine == "fused"
        and isinstance(translator.model, GeneratorModel)
        and translator.get_working_size(*_LARGE_SIZE) == _LARGE_SIZE
    )
    radius = compute_receptive_radius(translator.model.layers) if can_translate_patches else None
    return radius and math.ceil(_EFFECTIVE_RADIUS_FRACTION * radius)


def compute_receptive_radius(layers: Sequence[Layer]) -> int | None:
    """A bound on the distance in pixels from an output to its inputs. A norm leaves none."""
    radius, step = 0.0, 1.0
    for layer in layers:
        if layer.norm:
            return None
        if layer.upsample or layer.transposed:
            radius, step = radius + step, step / 2
        radius += layer.kernel // 2 * layer.dilation * step
        step *= 1 if layer.transposed else layer.stride
        if layer.shuffle:
            radius, step = radius + step / 2, step / 2
    return math.ceil(radius)
