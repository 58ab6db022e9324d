"""Rewrites of an imported graph: into the form that fusion needs, then into faster convolutions."""

import itertools
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from i2i.compiler import graph as operators
from i2i.compiler.graph import Graph, Node, find_consumers, sort_graph
from i2i.compiler.sampling import Sampling
from i2i.compiler.shapes import Shape, infer_shapes
from i2i.model.layers import MAX_CHANNELS, FloatArray

# Nearest x2, then three taps: each weight's contribution to each tap, as [phase, tap, weight].
_NEAREST_COEFFICIENTS = np.array(
    [[[1, 0, 0], [0, 1, 1], [0, 0, 0]], [[0, 0, 0], [1, 1, 0], [0, 0, 1]]], np.float32
)
_MAX_MERGED_CHANNEL_PAIRS = 128 * 128  # each takes 4 KB of transformed weights
_MIN_WINOGRAD_CHANNELS = 8

# Takes a node with rewritten inputs, its shape, and a test of whether a node has one reader.
type _Rule = Callable[[Node, Shape, Callable[[Node], bool]], Node]


def simplify_graph(graph: Graph) -> Graph:
    """`graph` must be valid. The result computes the same function, up to rounding."""
    rules = (
        _fold_affine,
        _fold_upsampling,
        _merge_phases,
        _hoist_bias,
        _attach_to_convolution,
        _order_addends,
    )
    for rule in rules:
        graph = _apply_rule(graph, rule)
    return graph


def _apply_rule(graph: Graph, rule: _Rule) -> Graph:
    extension = graph[1]
    assert isinstance(extension, operators.Extend)
    # With consecutive multiples, a height and a width are both even only if they always are.
    shapes = infer_shapes(graph, extension.min_size, extension.min_size + extension.multiple)
    consumers = find_consumers(graph)
    rewritten: dict[Node, Node] = {}
    shared: set[Node] = set()
    for node in graph:
        copy = replace(node, inputs=tuple(rewritten[source] for source in node.inputs))
        rewritten[node] = rule(copy, shapes[node], lambda other: other not in shared)
        if len(consumers[node]) > 1:
            shared.add(rewritten[node])
    return sort_graph(rewritten[graph[-1]])


def _fold_affine(node: Node, _: Shape, is_private: Callable[[Node], bool]) -> Node:
    """Fold a batch norm, or any scale and shift, into the operator before it."""
    if not isinstance(node, operators.Affine):
        return node
    source, scale, shift = node.inputs[0], node.scale, node.shift
    if (scale == 1).all() and not shift.any():
        return source
    if not is_private(source):
        return node
    match source:
        case operators.Affine() | operators.Extend():
            return replace(source, scale=source.scale * scale, shift=source.shift * scale + shift)
        case operators.InstanceNorm():
            return replace(source, gain=source.gain * scale, bias=source.bias * scale + shift)
        case operators.Bias(inputs=(convolution,)):
            assert isinstance(convolution, operators.Convolution | operators.TransposedConvolution)
            shape = (-1, 1, 1, 1) if isinstance(convolution, operators.Convolution) else (-1, 1, 1)
            convolution = replace(convolution, weights=convolution.weights * scale.reshape(shape))
            return operators.Bias((convolution,), source.bias * scale + shift)
    return node


def _attach_to_convolution(node: Node, shape: Shape, is_private: Callable[[Node], bool]) -> Node:
    """Only a convolution's kernel sums moments or shuffles pixels, so insert one if need be."""
    if not isinstance(node, operators.InstanceNorm | operators.PixelShuffle):
        return node
    source, is_norm = node.inputs[0], isinstance(node, operators.InstanceNorm)
    cancels_bias = isinstance(node, operators.InstanceNorm) and node.group_size == 1
    if is_norm and is_private(source) and isinstance(source, operators.PixelShuffle):
        bias = source.inputs[0]
        assert isinstance(bias, operators.Bias)
        if cancels_bias and not np.ptp(bias.bias.reshape(-1, 4), 1).any():
            return replace(node, inputs=(replace(source, inputs=bias.inputs),))
        return node
    is_attached = is_private(source) and isinstance(source, operators.Bias)
    if not (is_attached and (is_norm or not _is_polyphase(source.inputs[0]))):
        ones = np.ones((shape.channels * (1 if is_norm else 4), 1, 1, 1), np.float32)
        identity = operators.Convolution((source,), ones, depthwise=True)
        source = operators.Bias((identity,), np.zeros(len(ones), np.float32))
    return replace(node, inputs=source.inputs if cancels_bias else (source,))


def _is_polyphase(convolution: Node) -> bool:
    pad = convolution.inputs[0]
    is_upsampled = isinstance(pad, operators.Pad) and isinstance(pad.inputs[0], operators.Resize)
    return is_upsampled or isinstance(convolution, operators.TransposedConvolution)


def _fold_upsampling(node: Node, _: Shape, __: Callable[[Node], bool]) -> Node:
    """Fold a resize by 2 into a 3x3 convolution after it, where that is exact at the borders."""
    if not (pad := _get_plain_pad(node)) or not pad.before == pad.after == 1:
        return node
    resize = pad.inputs[0]
    if not isinstance(resize, operators.Interpolate) or resize.factor != 2:
        return node
    assert isinstance(node, operators.Convolution)
    if resize.sampling == Sampling("half_pixel", None) and pad.mode == "replicate":
        return replace(node, inputs=(replace(pad, inputs=(operators.Resize(resize.inputs),)),))
    if not _duplicates_pixels(resize.sampling) or 4 * len(node.weights) > MAX_CHANNELS:
        return node
    phases = [y @ node.weights @ x.T for y, x in itertools.product(_NEAREST_COEFFICIENTS, repeat=2)]
    # The outermost pixel has a copy beside it, so reflection replicates it.
    pad = operators.Pad(resize.inputs, "zeros" if pad.mode == "zeros" else "replicate", 1, 1)
    return operators.PixelShuffle((operators.Convolution((pad,), _interleave_phases(phases)),))


def _interleave_phases(phases: list[FloatArray]) -> FloatArray:
    """Return the weights of a convolution whose pixel shuffle has these four filters."""
    return np.stack(phases, 1).reshape(-1, *phases[0].shape[1:])


def _duplicates_pixels(sampling: Sampling) -> bool:
    """Whether pixels 2n and 2n + 1 of a resize by 2 are both pixel n."""
    indices = np.arange(16)
    numerators, denominator = sampling.compute_position(indices, 8, 16)
    return bool(sampling.rounding) and np.array_equal(numerators // denominator, indices // 2)


def _get_plain_pad(node: Node) -> operators.Pad | None:
    """Return the Pad of `node`, if that is a dense convolution with stride 1 and dilation 1."""
    if not isinstance(node, operators.Convolution) or node.depthwise:
        return None
    pad = node.inputs[0]
    return pad if isinstance(pad, operators.Pad) and node.stride == node.dilation == 1 else None


def _merge_phases(node: Node, shape: Shape, _: Callable[[Node], bool]) -> Node:
    """Compute a large filter on 2x2 blocks of pixels, with four times the channels on each side.

    The filter is then half as long, which Winograd's method can take, and RGB fills the vectors.
    """
    if not (pad := _get_plain_pad(node)) or shape.height % 2 or shape.width % 2:
        return node
    assert isinstance(node, operators.Convolution)
    output_count, input_count, size, _size = node.weights.shape
    min_size = 5 if min(input_count, output_count) < _MIN_WINOGRAD_CHANNELS else 6
    is_small = input_count * output_count <= _MAX_MERGED_CHANNEL_PAIRS
    if size < min_size or not is_small or 4 * output_count > MAX_CHANNELS:
        return node
    extra = 2 - size % 2  # the second phase starts one tap later, and the new size is even
    phases = [
        np.pad(node.weights, [(0, 0), (0, 0), (y, extra - y), (x, extra - x)])
        for y, x in np.ndindex(2, 2)
    ]
    weights = _interleave_phases(phases)
    pad = replace(pad, after=pad.after + extra)
    return operators.PixelShuffle((operators.Convolution((pad,), weights, 2, merges_phases=True),))


def _hoist_bias(node: Node, _: Shape, __: Callable[[Node], bool]) -> Node:
    """Keep a bias next to its convolution, where a rule has put a pixel shuffle between them."""
    if isinstance(node, operators.Bias) and isinstance(node.inputs[0], operators.PixelShuffle):
        bias = operators.Bias(node.inputs[0].inputs, node.bias.repeat(4))
        return operators.PixelShuffle((bias,))
    return node


def _order_addends(node: Node, _: Shape, is_private: Callable[[Node], bool]) -> Node:
    """A convolution's group absorbs an Add only through its first input."""
    is_reversed = isinstance(node, operators.Add) and not is_private(node.inputs[0])
    return replace(node, inputs=node.inputs[::-1]) if is_reversed else node
