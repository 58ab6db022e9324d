"""The ResNet generators of CycleGAN, pix2pix and CUT, and their mobile forms.

Each is one nn.Sequential, so a module's index shows which modules precede it.
"""

from typing import Any

import numpy as np

from i2i.formats.importers.layer_builder import LayerBuilder

_BILINEAR = np.outer([1, 3, 3, 1], [1, 3, 3, 1]) / 16


def import_resnet(builder: LayerBuilder) -> None:
    has_norms = builder.has_norm("model.1", "model.2")

    def add_conv(parent: str, index: int, **fields: Any) -> None:
        module = f"{parent}.{index}"
        if builder.has_tensor(f"{module}.conv.0"):
            # A mobile block has an instance norm after its depthwise step, whatever --norm is.
            depthwise = {"depthwise": True, "padding": fields.pop("padding", "zeros")}
            builder.add_convolution(f"{module}.conv.0", f"{module}.conv.1", **depthwise)
            module = f"{module}.conv.2"
        builder.add_convolution(module, f"{parent}.{index + 1}" if has_norms else None, **fields)

    def is_conv(module: str) -> bool:
        return len(builder.get_shape(module)) == 4 or builder.has_tensor(f"{module}.conv.0")

    add_conv("model", 1, signed=True, padding="reflect", activation="relu")
    index = 4
    while builder.get_shape(f"model.{index}")[2:] == (3, 3):
        has_blur = builder.has_tensor(f"model.{index + 3}", "filt")  # CUT's strided low-pass filter
        add_conv("model", index, stride=1 if has_blur else 2, activation="relu")
        if has_blur:
            blur = builder.pop_tensor(f"model.{index + 3}", "filt")
            builder.add_layer(blur, depthwise=True, padding="reflect", stride=2)
        index += 3 + has_blur
    downsampling_count = sum(layer.stride == 2 for layer in builder.layers)

    while is_conv(f"{(block := f'model.{index}.conv_block')}.1"):
        block_input = len(builder.layers)
        add_conv(block, 1, padding="reflect", activation="relu")
        second_index = 6 if is_conv(f"{block}.6") else 5  # with or without a dropout module
        add_conv(block, second_index, padding="reflect", add=block_input)
        index += 1

    for _ in range(downsampling_count):
        is_bilinear = builder.has_tensor(f"model.{index}", "filt")
        if is_bilinear:
            _add_bilinear_upsampling(builder, f"model.{index}")
        add_conv("model", index + is_bilinear, transposed=not is_bilinear, activation="relu")
        index += 3 + is_bilinear
    builder.add_convolution(f"model.{index + 1}", None, padding="reflect", activation="tanh")


def _add_bilinear_upsampling(builder: LayerBuilder, module: str) -> None:
    """CUT's upsampling is plain bilinear, so the kernel that follows ours is the identity."""
    filters = builder.pop_tensor(module, "filt")
    if filters.shape[1:] != (1, 4, 4) or not np.allclose(filters, _BILINEAR):
        raise ValueError(f"{module} is not bilinear")
    identity = np.zeros((len(filters), 1, 3, 3), np.float32)
    identity[..., 1, 1] = 1
    builder.add_layer(identity, upsample=True, padding="replicate", depthwise=True)
