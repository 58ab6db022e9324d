"""Shape inference. Sizes may be integers or symbols."""

from typing import NamedTuple

from i2i.compiler import graph as operators
from i2i.compiler.graph import Graph, Node
from i2i.compiler.symbolic import Size as Size
from i2i.compiler.symbolic import maximum, round_up


class Shape(NamedTuple):
    height: Size
    width: Size
    channels: int


def infer_shapes(graph: Graph, height: Size, width: Size) -> dict[Node, Shape]:
    """Return the shape of each node's feature map for an image of `height` x `width`."""
    shapes = {graph[0]: Shape(height, width, 3)}
    for node in graph[1:]:
        shapes[node] = _infer_shape(node, [shapes[source] for source in node.inputs])
    return shapes


def _infer_shape(node: Node, inputs: list[Shape]) -> Shape:
    height, width, channels = inputs[0]
    match node:
        case operators.Extend(min_size=min_size, multiple=multiple):
            height, width = (maximum(round_up(size, multiple), min_size) for size in inputs[0][:2])
            return Shape(height, width, channels)
        case operators.Interpolate(factor=factor):
            height, width = (
                size * factor.numerator // factor.denominator for size in (height, width)
            )
            return Shape(height, width, channels)
        case operators.Resize():
            return Shape(height * 2, width * 2, channels)
        case operators.Pad(before=before, after=after):
            return Shape(height + (before + after), width + (before + after), channels)
        case operators.Convolution(weights=weights, stride=stride, dilation=dilation):
            shrink = dilation * (weights.shape[-1] - 1) + 1 - stride
            return Shape((height - shrink) // stride, (width - shrink) // stride, len(weights))
        case operators.TransposedConvolution(weights=weights):
            return Shape(height * 2, width * 2, weights.shape[1])
        case operators.PixelShuffle():
            return Shape(height * 2, width * 2, channels // 4)
        case operators.Concat():
            return inputs[1]._replace(channels=inputs[1].channels + channels)
        case operators.Add() | operators.Blend() | operators.Output():
            return inputs[-1]
    return inputs[0]
