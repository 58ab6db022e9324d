"""From the state dict of a generator in training to its deployable weights, without torch."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from i2i.model.autoencoder import MAPPER_WIDTH, AutoencoderGenerator, AutoencoderShape, DenseLayer
from i2i.model.gray import lift_to_rgb
from i2i.model.layers import FloatArray, Generator, Layer, Weights


def make_dirac_identity(shape: tuple[int, ...]) -> FloatArray:
    """The identity kernel. Where the channel counts differ, it repeats across the larger one."""
    out_channels, in_channels, size, _ = shape
    channel, center = np.arange(max(out_channels, in_channels)), (size - 1) // 2
    identity = np.zeros(shape, np.float32)
    identity[channel % out_channels, channel % in_channels, center, center] = 1
    return identity


@np.errstate(over="ignore")
def fold_generator(layers: Sequence[Layer], state: Mapping[str, Any]) -> Generator:
    """Raises ValueError unless `state` has exactly the arrays that `layers` need."""
    reader = _StateReader(state)
    weights = reader.pop_layers("blocks", layers)
    reader.check_empty()
    return lift_to_rgb(layers, weights)


@np.errstate(over="ignore")
def fold_autoencoder(shape: AutoencoderShape, state: Mapping[str, Any]) -> AutoencoderGenerator:
    """Raises ValueError unless `state` has exactly the arrays that `shape` needs."""
    reader, latent_size = _StateReader(state), shape.latent_size

    def pop_linear(
        module: str, out_features: int, in_features: int
    ) -> tuple[FloatArray, FloatArray]:
        weight = reader.pop_array(f"{module}.weight", (out_features, in_features))
        return weight, reader.pop_array(f"{module}.bias", (out_features,))

    # Inference keeps the latent means, and drops the log variances that follow them.
    moment_count = latent_size * (2 if shape.variational else 1)
    weight, bias = pop_linear("encoder.pointwise", moment_count, shape.feature_shape[0])
    dense = []
    if shape.has_mapper:
        hidden = pop_linear("mapper.first", MAPPER_WIDTH, 2 * latent_size)
        dense = [DenseLayer(weight, bias), DenseLayer(*hidden, "selu")]
        weight, bias = pop_linear("mapper.second", 2 * latent_size, MAPPER_WIDTH)
    l2_normalize = not (shape.variational or shape.has_mapper)
    dense.append(DenseLayer(weight[:latent_size], bias[:latent_size], l2_normalize=l2_normalize))
    dense.append(
        DenseLayer(
            *pop_linear("decoder.dense", math.prod(shape.feature_shape), latent_size), "selu"
        )
    )
    generator = AutoencoderGenerator(
        shape,
        reader.pop_layers("encoder.body", shape.encoder),
        reader.pop_array("encoder.whole_map", shape.feature_shape),
        tuple(dense),
        reader.pop_layers("decoder.body", shape.decoder),
    )
    reader.check_empty()
    return generator


class _StateReader:
    """Compares each array with its expected shape before anything of that shape is allocated."""

    def __init__(self, state: Mapping[str, Any]) -> None:
        self._remaining = dict(state)

    def pop_array(self, key: str, shape: tuple[int, ...]) -> FloatArray:
        tensor = self._remaining.pop(key, None)
        if not hasattr(tensor, "shape"):
            raise ValueError(f"the tensor {key} is missing")
        if tensor.shape != shape:
            raise ValueError(f"{key} has shape {tuple(tensor.shape)}, expected {shape}")
        array: FloatArray = np.asarray(tensor).astype(np.float32, order="C")
        if not np.isfinite(array).all():
            raise ValueError(f"{key} is not finite")
        return array

    def pop_layers(self, module: str, layers: Sequence[Layer]) -> Weights:
        return tuple(
            {
                name: self._pop_weight(f"{module}.{index}.{name}", shape, layer.dirac)
                for name, shape in layer.weight_shapes.items()
            }
            for index, layer in enumerate(layers)
        )

    def check_empty(self) -> None:
        if self._remaining:
            raise ValueError(f"the tensor {next(iter(self._remaining))} is unexpected")

    def _pop_weight(self, key: str, shape: tuple[int, ...], dirac: bool) -> FloatArray:
        if len(shape) == 1:
            return self.pop_array(key, shape)
        kernel = self.pop_array(f"{key}.weight", shape)
        if dirac:
            alpha = self.pop_array(f"{key}.alpha", (shape[0], 1, 1, 1))
            kernel += alpha * make_dirac_identity(shape)
        return kernel
