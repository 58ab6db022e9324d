"""The U-Net of pix2pix and CycleGAN: nested levels, each with a downsampling and an upsampling."""

from i2i.formats.importers.layer_builder import LayerBuilder


def import_unet(builder: LayerBuilder) -> None:
    levels = ["model.model.1.model"]  # all but the outermost
    while builder.has_tensor(f"{levels[-1]}.3.model.1"):
        levels.append(f"{levels[-1]}.3.model")
    *middle_levels, innermost = levels
    has_norms = builder.has_norm(f"{innermost}.3", f"{innermost}.4")

    # Their levels start with the activation, which in our records ends the previous layer.
    builder.add_convolution("model.model.0", None, signed=True, stride=2, activation="leaky")
    for level in middle_levels:
        norm = f"{level}.2" if has_norms else None
        builder.add_convolution(f"{level}.1", norm, stride=2, activation="leaky")
    builder.add_convolution(f"{innermost}.1", None, stride=2, activation="relu")
    for join, level in reversed(list(enumerate(levels, 1))):
        index = 3 if level == innermost else 5
        conv, norm = f"{level}.{index}", f"{level}.{index + 1}" if has_norms else None
        builder.add_convolution(conv, norm, transposed=True, join=join, activation="relu")
    builder.add_convolution("model.model.3", None, transposed=True, activation="tanh")
