"""What the importer knows of each ONNX tensor, for one image of one size."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from i2i.compiler import graph as operators
from i2i.compiler.graph import Node
from i2i.compiler.shapes import Shape
from i2i.compiler.validation import require
from i2i.model.layers import FloatArray, Padding

type Vector = NDArray[np.float64]  # one value per channel
type Terms = Mapping[tuple[int, int, int, int], Vector]


@dataclass(frozen=True, eq=False)
class Constant:
    array: NDArray[Any]
    depends_on_size: bool = False  # it derives from a Shape, so it may only describe geometry

    @property
    def shape(self) -> tuple[int, ...]:
        return self.array.shape


class PendingPad(NamedTuple):
    """A Pad that a convolution has yet to absorb."""

    mode: Padding
    pads: tuple[tuple[int, int], ...]  # before and after, for the height and then the width


@dataclass(frozen=True, eq=False, kw_only=True)
class View:
    """A tensor that derives from the feature map of `node`.

    `axes` has a letter for each axis of `shape`. It is a permutation of "nchw", or "nc" and some
    "r" if NCHW was reshaped so that the second axis indexes groups of channels.
    """

    node: Node
    map_shape: Shape
    shape: tuple[int, ...]
    axes: str


@dataclass(frozen=True, eq=False, kw_only=True)
class FeatureValue(View):
    """The feature map itself."""

    pad: PendingPad | None = None  # `shape` includes it

    @classmethod
    def from_node(cls, node: Node, map_shape: Shape, axes: str = "nchw") -> "FeatureValue":
        sizes = {"n": 1, "c": map_shape.channels, "h": map_shape.height, "w": map_shape.width}
        shape = tuple(sizes[axis] for axis in axes)
        return cls(node=node, map_shape=map_shape, shape=shape, axes=axes)

    def apply(self, operator: type[Node], *attributes: object) -> "FeatureValue":
        """Apply an `operator` that preserves the shape."""
        return replace(self, node=operator((self.node,), *attributes))

    def apply_affine(self, scale: Vector | float, shift: Vector | float) -> "FeatureValue":
        vectors = (to_float32(vector, self.map_shape.channels) for vector in (scale, shift))
        return self.apply(operators.Affine, *vectors)


@dataclass(frozen=True, eq=False, kw_only=True)
class Polynomial(View):
    """An intermediate result of a norm that is spelled out in primitives.

    Each key of `terms` has the powers of the feature map x, its mean, the mean of its square, and
    1 / sqrt(variance + `epsilon`). Without x it is a statistic: `axes` is then empty, and the only
    axis that may be longer than 1 indexes groups of channels.
    """

    terms: Terms
    group_size: int
    epsilon: float | None = None


type Value = Constant | FeatureValue | Polynomial


def to_float32(vector: Vector | float, channel_count: int) -> FloatArray:
    return np.broadcast_to(vector, channel_count).astype(np.float32)


def check_broadcast(shape: tuple[int, ...], view: View) -> None:
    """Require that an operand of `shape` varies along the channels of `view`, at most."""
    if view.axes:
        rank_difference = len(view.shape) - len(shape)
        is_valid = rank_difference >= 0 and all(
            size == 1 or (axis == "c" and size == view_size)
            for size, view_size, axis in zip(
                shape, view.shape[rank_difference:], view.axes[rank_difference:], strict=True
            )
        )
    else:
        combined = np.broadcast_shapes(shape, view.shape)
        size = math.prod(combined)
        is_valid = size == max(combined, default=1) and view.map_shape.channels % size == 0
    require(is_valid, f"an operand of shape {shape}, which is not one value per channel")


def get_weights(constant: Value | None) -> NDArray[Any]:
    require(isinstance(constant, Constant), "weights that are not constant")
    assert isinstance(constant, Constant)
    require(not constant.depends_on_size, "an operand that depends on the image size")
    return constant.array


def repeat_over_channels(values: NDArray[Any], channel_count: int) -> Vector:
    """Expand one value per group of channels to one per channel."""
    require(
        values.size and channel_count % values.size == 0,
        f"{values.size} parameters for {channel_count} channels",
    )
    return np.repeat(values.astype(np.float64), channel_count // values.size)


def broadcast_to_channels(constant: Constant, view: View) -> Vector:
    check_broadcast(constant.shape, view)
    return repeat_over_channels(get_weights(constant), view.map_shape.channels)
