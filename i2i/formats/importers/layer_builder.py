"""Converting a third-party state dict to layers, module by module. Every tensor must be used."""

from typing import Any

import numpy as np

from i2i.formats.importers.state_dicts import StateDict
from i2i.model.gray import get_image_channels, lift_to_rgb
from i2i.model.layers import NORM_EPSILON, FloatArray, Generator, Layer


class LayerBuilder:
    def __init__(self, state: StateDict, use_running_statistics: bool) -> None:
        unused: tuple[str, ...] = ("num_batches_tracked",)
        if not use_running_statistics:
            unused += ("running_mean", "running_var")
        self._remaining = {key: array for key, array in state.items() if not key.endswith(unused)}
        self.layers: list[Layer] = []
        self._weights: list[dict[str, FloatArray]] = []

    def has_tensor(self, module: str, name: str = "weight") -> bool:
        return f"{module}.{name}" in self._remaining

    def pop_tensor(
        self, module: str, name: str = "weight", default: float | None = None
    ) -> FloatArray:
        if (array := self._remaining.pop(f"{module}.{name}", default)) is None:
            raise ValueError(f"it has no {module}.{name}")
        return np.array(array, np.float32, order="C")

    def get_shape(self, module: str) -> tuple[int, ...]:
        return self._remaining[f"{module}.weight"].shape if self.has_tensor(module) else ()

    def has_norm(self, conv: str, norm: str) -> bool:
        """Batch norm has weights. Instance norm has none, but its convolution has a bias."""
        return self.has_tensor(norm) or self.has_tensor(conv, "bias")

    @np.errstate(all="ignore")  # Generator rejects weights that are not finite
    def add_convolution(self, conv: str, norm: str | None, **fields: Any) -> None:
        """`norm` names the norm module that follows `conv`, which need not have tensors."""
        kernel, bias = self.pop_tensor(conv), self.pop_tensor(conv, "bias", 0)
        if not norm:
            self.add_layer(kernel, bias, **fields)
            return
        gain, shift = self.pop_tensor(norm, default=1), self.pop_tensor(norm, "bias", 0)
        if not self.has_tensor(norm, "running_mean"):
            self.add_layer(kernel, shift, gain, **fields)  # the mean removes the convolution's bias
            return
        # With fixed statistics the norm is affine, and folds into the convolution.
        mean, variance = (self.pop_tensor(norm, f"running_{name}") for name in ("mean", "var"))
        if any(vector.ndim > 1 for vector in (bias, gain, shift, mean, variance)):
            raise ValueError(f"the tensors of {norm} are not vectors")
        scale = gain / np.sqrt(variance + NORM_EPSILON)
        kernel *= scale.reshape((1, -1, 1, 1) if fields.get("transposed") else (-1, 1, 1, 1))
        self.add_layer(kernel, (bias - mean) * scale + shift, **fields)

    def add_layer(self, kernel: FloatArray, bias: Any = 0, gain: Any = None, **fields: Any) -> None:
        """A layer with a `gain` has an instance norm."""
        out_channels, in_channels, size, _ = kernel.shape
        if fields.get("transposed"):
            out_channels, in_channels = in_channels, out_channels
        kernel_name = "depthwise" if fields.get("depthwise") else "conv"
        in_channels = out_channels if kernel_name == "depthwise" else in_channels
        layer = Layer(in_channels, out_channels, kernel=size, norm=gain is not None, **fields)
        vectors = {"bias": bias} if gain is None else {"bias": bias, "gain": gain}
        filled = {name: np.full(out_channels, value, np.float32) for name, value in vectors.items()}
        self.layers.append(layer)
        self._weights.append({kernel_name: kernel, **filled})

    def build_generator(self) -> Generator:
        if self._remaining:
            raise ValueError(f"the tensor {next(iter(self._remaining))} is unexpected")
        in_channels, out_channels = get_image_channels(self.layers)
        if not {in_channels, out_channels} <= {1, 3}:
            raise ValueError(f"it maps {in_channels} channel(s) to {out_channels}, not gray or RGB")
        return lift_to_rgb(self.layers, tuple(self._weights))
