"""What the kernels assume of an imported graph. They have no bounds checks."""

from dataclasses import astuple, fields

import numpy as np

from i2i.compiler import graph as operators
from i2i.compiler.graph import Graph, Node
from i2i.compiler.shapes import Shape, infer_shapes
from i2i.model.layers import MAX_CHANNELS

MAX_KERNEL_SIZE = 9
MAX_SIZE_MULTIPLE = 256
_MAX_DILATION = 8
_MAX_MIN_SIZE = 2048
_MAX_NODE_COUNT = 4096


class UnsupportedGraphError(Exception):
    """The message is a noun phrase: what the graph has that the compiler lacks."""


def require(condition: object, feature: str) -> None:
    if not condition:
        raise UnsupportedGraphError(feature)


def validate_graph(graph: Graph) -> None:
    """Raise UnsupportedGraphError unless the graph is consistent at every image size.

    After the Extend, each size is a multiple of the one checked here. The rules below make every
    feature map scale with it exactly, so sizes that are equal here are always equal.
    """
    require(len(graph) <= _MAX_NODE_COUNT, f"{len(graph)} operations, above {_MAX_NODE_COUNT}")
    extension = graph[1]
    assert isinstance(extension, operators.Extend)
    min_size, multiple = extension.min_size, extension.multiple
    require(
        2 * multiple <= min_size <= _MAX_MIN_SIZE and min_size % multiple == 0,
        f"a minimum image size of {min_size}",
    )
    # The sizes are consecutive multiples, so any stride that does not divide all is detected.
    shapes = infer_shapes(graph, min_size, min_size + multiple)
    for node in graph[1:]:
        height, _, channel_count = shapes[node]
        require(1 <= channel_count <= MAX_CHANNELS, f"a feature map of {channel_count} channels")
        is_padded = isinstance(node, operators.Pad)
        require(is_padded or height <= min_size, "a feature map that is larger than the image")
        _validate_parameters(node, shapes[node])
        _validate_geometry(node, shapes)


def _validate_parameters(node: Node, shape: Shape) -> None:
    for field in fields(node):
        value = getattr(node, field.name)
        if field.type is int:
            require(type(value) is int, f"{value!r} for the integer `{field.name}`")
        elif isinstance(value, operators.LeakyRelu | operators.Clip):
            require(np.isfinite(np.array(astuple(value), "f")).all(), f"the activation {value}")
        elif isinstance(value, np.ndarray):
            is_finite = value.dtype == np.float32 and np.isfinite(value).all()
            require(is_finite, "weights that are not finite")
            is_consistent = value.ndim == 4 or value.shape == (shape.channels,)
            require(
                is_consistent, f"parameters of shape {value.shape} for {shape.channels} channels"
            )


def _validate_geometry(node: Node, shapes: dict[Node, Shape]) -> None:
    inputs = [shapes[source] for source in node.inputs]
    height, width, channel_count = inputs[0]
    match node:
        case operators.Convolution():
            _validate_convolution(node, shapes)
        case operators.TransposedConvolution(weights=weights):
            is_valid = len(weights) == channel_count and weights.shape[2:] in ((3, 3), (4, 4))
            require(is_valid, f"transposed weights of shape {weights.shape}")
        case operators.Interpolate(factor=factor):
            is_exact = height % factor.denominator == width % factor.denominator == 0
            require(is_exact, f"a resize by {factor} to a fractional size")
        case operators.InstanceNorm(epsilon=epsilon, group_size=group_size):
            require(1e-30 < epsilon < 1e30, f"a norm with the epsilon {epsilon}")
            require(channel_count % group_size == 0, f"a norm with groups of {group_size} channels")
        case operators.PixelShuffle():
            require(channel_count % 4 == 0, f"a pixel shuffle of {channel_count} channels")
        case operators.Add() | operators.Arithmetic():
            require(inputs[0] == inputs[1], "arithmetic on feature maps of different shapes")
        case operators.Concat():
            require(inputs[0][:2] == inputs[1][:2], "a concatenation of different sizes")
        case operators.Output():
            require(inputs[0] == inputs[1], "an output that is not an image of the input's shape")


def _validate_convolution(node: operators.Convolution, shapes: dict[Node, Shape]) -> None:
    source, weights, stride = node.inputs[0], node.weights, node.stride
    pads = (0, 0)
    if isinstance(pad := source, operators.Pad):
        source, pads = pad.inputs[0], (pad.before, pad.after)
    height, width, channel_count = shapes[source]
    output_count, input_count, size, _ = weights.shape
    require(
        (output_count if node.depthwise else input_count) == channel_count
        and (input_count == 1 or not node.depthwise)
        and 1 <= size == weights.shape[3] <= MAX_KERNEL_SIZE + node.merges_phases,
        f"weights of shape {weights.shape} for {channel_count} channels",
    )
    require(1 <= node.dilation <= _MAX_DILATION, f"a convolution with the dilation {node.dilation}")
    require(
        stride in (1, 2) and height % stride == width % stride == 0,
        f"a convolution with the stride {stride}",
    )
    require(
        min(pads) >= 0 and sum(pads) == node.dilation * (size - 1),
        f"a convolution with the pads {pads}",
    )
