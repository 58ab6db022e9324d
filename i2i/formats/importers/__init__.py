"""Other projects' generators as our layer records, recognized by keys and shapes alone."""

from collections.abc import Sequence
from typing import Any

from i2i.errors import ModelError, get_first_line
from i2i.formats.checkpoint import reject_opaque_objects
from i2i.formats.importers.layer_builder import LayerBuilder
from i2i.formats.importers.resnet import import_resnet
from i2i.formats.importers.state_dicts import StateDict, find_generators, flatten_tensors
from i2i.formats.importers.unet import import_unet
from i2i.model.gray import get_image_channels
from i2i.model.info import ModelInfo
from i2i.model.layers import Generator

_REMEDY = "use a generator of CycleGAN, pix2pix, CUT, GAN Compression or OMGD, or our ckpt.pt"
_MODES = ("eval", "train")


def import_generator(
    name: str, contents: Any, selectors: Sequence[str] = ()
) -> tuple[Generator, ModelInfo]:
    """`selectors` holds a generator's key in `contents`, a mode, or both in that order."""
    mode = selectors[-1] if selectors and selectors[-1] in _MODES else None
    key = ":".join(selectors[:-1] if mode else selectors)
    state = _select_state_dict(name, contents, key)
    mode = mode or _infer_mode(f"{name}:{key}" if key else name, state)
    builder = LayerBuilder(state, use_running_statistics=mode == "eval")
    try:
        import_layers = import_unet if builder.has_tensor("model.model.0") else import_resnet
        import_layers(builder)
        generator = builder.build_generator()
    except (LookupError, ValueError) as error:
        raise ModelError(
            f"{name} is not an i2i checkpoint, and its layout is unknown "
            f"({get_first_line(error)[:80]})",
            _REMEDY,
        ) from None
    input_channels, output_channels = get_image_channels(builder.layers)
    return generator, ModelInfo(input_channels=input_channels, output_channels=output_channels)


def _select_state_dict(name: str, contents: Any, key: str) -> StateDict:
    tensors = flatten_tensors(contents)
    if not (generators := find_generators(tensors)):
        reject_opaque_objects(name, contents)
        kernels = [tensor for tensor in tensors.values() if tensor.ndim == 4]
        if kernels and kernels[-1].shape[0] == 1 and kernels[-1].shape[-1] in (1, 4):
            raise ModelError(
                f"{name} holds a discriminator", "give the generator, such as *_net_G.pth"
            )
        raise ModelError(f"{name} is not an i2i checkpoint or a generator's weights", _REMEDY)
    if key in generators:
        return generators[key]
    if not key and len(generators) == 1:
        return next(iter(generators.values()))
    cause = f"has no generator or mode {key!r}" if key else f"holds {len(generators)} generators"
    choices = " or ".join(f"{name}:{choice}" if choice else name for choice in generators)
    raise ModelError(f"{name} {cause}", f"give {choices}")


def _infer_mode(name: str, state: StateDict) -> str:
    """Whether the project that wrote `state` translates in eval mode or in train mode."""
    norms = [key.removesuffix("running_mean") for key in state if key.endswith(".running_mean")]
    # Before torch 0.4 every instance norm stored running statistics, which nothing used.
    markers = (norm + suffix for norm in norms for suffix in ("weight", "num_batches_tracked"))
    if not any(marker in state for marker in markers):
        return "train"
    if any(".conv_block.1.conv.0." in key for key in state):  # GAN Compression's and OMGD's blocks
        return "eval"
    raise ModelError(
        f"{name} has running statistics, and does not record whether to use them",
        f"give {name}:eval to use them, as GAN Compression and OMGD do, or {name}:train to "
        "normalize each image by its own, as pix2pix does without --eval",
    )
