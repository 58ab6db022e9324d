"""Fusion: each convolution, with the operators before and after it, becomes one group.

Only an imported graph has operators left over. Adjacent pointwise ones then form groups too.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from i2i.compiler import graph as operators
from i2i.compiler.graph import ActivationFunction, Graph, Node, find_consumers
from i2i.model.layers import NORM_EPSILON, FloatArray, Padding
from i2i.model.polyphase import (
    split_shuffled_phases,
    split_transposed_phases,
    split_upsampling_phases,
)

_MAX_POINTWISE_SOURCES = 3
_MAX_POINTWISE_NODES = 16
_POINTWISE = (
    operators.Affine,
    operators.Activate,
    operators.Prelu,
    operators.Add,
    operators.Arithmetic,
    operators.Output,
)


@dataclass(frozen=True, eq=False, repr=False)
class FusedGroup:
    """The operations run in the order of the fields.

    Upsampling, transposition and pixel shuffle are all polyphase: the convolution runs at the
    size of `source`, and computes the four phases of a 2x2 output block in row-major order.
    """

    source: Node
    signed: bool
    upsample: bool
    padding: Padding
    pads: tuple[int, int]  # before and after each axis; (1, 1) if `transposed`
    kernel_size: int
    stride: int
    dilation: int
    transposed: bool
    depthwise_weights: FloatArray | None
    dense_weights: FloatArray | None  # 1x1 if there are `depthwise_weights`
    gain: FloatArray | None  # of the instance norm, if there is one
    bias: FloatArray  # follows the norm
    shuffle: bool
    convolved: Node  # the result so far. Its size is uncropped, and the norm covers all of it
    concat: Node | None  # its channels go in front, and pass through `activation` too
    activation: ActivationFunction
    residual: Node | None
    mask_image: Node | None  # blended in by the fourth channel of `convolved`
    output: Node  # what later groups read; the graph's Output in the last group
    precedes_output: bool  # directly, or through pointwise groups

    # The other fields differ from their defaults only in an imported graph.
    merges_phases: bool = False  # see `Convolution`
    convolution_bias: FloatArray | None = None  # precedes the shuffle and the norm
    norm_epsilon: float = NORM_EPSILON
    norm_group_size: int = 1
    slopes: FloatArray | None = None  # of a PReLU in place of `activation`, without a norm

    @property
    def inputs(self) -> tuple[Node, ...]:
        nodes = (self.source, self.concat, self.residual, self.mask_image)
        return tuple(node for node in nodes if node is not None)

    @property
    def is_last(self) -> bool:
        return isinstance(self.output, operators.Output)

    @property
    def phase_count(self) -> int:
        return 4 if self.upsample or self.transposed or self.shuffle else 1

    @property
    def output_count(self) -> int:
        """The channels of `convolved`."""
        return len(self.bias) // (4 if self.shuffle and self.gain is None else 1)

    def fold_dense_weights(self) -> FloatArray:
        """Return [phases, outputs, inputs, k, k], with one phase if all share their weights.

        A transposed convolution has k = 2: along an axis, phase p reads inputs n - 1 + p and n + p.
        """
        assert self.dense_weights is not None
        if self.shuffle:
            return split_shuffled_phases(self.dense_weights)
        if self.transposed:
            return split_transposed_phases(self.dense_weights)
        if self.upsample and self.depthwise_weights is None:
            return split_upsampling_phases(self.dense_weights)
        return self.dense_weights[np.newaxis]

    def fold_depthwise_weights(self) -> FloatArray:
        """Return [phases, input channels, k, k], with four phases only if `upsample`."""
        assert self.depthwise_weights is not None
        weights = self.depthwise_weights
        return (split_upsampling_phases(weights) if self.upsample else weights[np.newaxis])[:, :, 0]

    def fold_bias(self) -> FloatArray:
        """Return the convolution's own bias as [phases, outputs]: four phases only if `shuffle`."""
        bias = self.bias if self.convolution_bias is None else self.convolution_bias
        return split_shuffled_phases(bias) if self.shuffle else bias[np.newaxis]


@dataclass(frozen=True, eq=False, repr=False)
class PointwiseGroup:
    sources: tuple[Node, ...]
    nodes: tuple[Node, ...]  # in topological order. Other groups read only the last

    @property
    def output(self) -> Node:
        return self.nodes[-1]


type Group = FusedGroup | PointwiseGroup | Node  # a lone Extend, Interpolate or Concat
type _Consumers = Mapping[Node, list[Node]]


def fuse_operators(graph: Graph) -> list[FusedGroup]:
    """Return the groups of the convolutions. They cover the whole graph of a generator."""
    return [group for group in partition_graph(graph) if isinstance(group, FusedGroup)]


def partition_graph(graph: Graph) -> list[Group]:
    """Return groups that cover `graph`, in topological order."""
    consumers, indices = find_consumers(graph), {node: index for index, node in enumerate(graph)}
    groups: dict[Node, Group] = {}  # by output
    remaining = set(graph[1:])
    for node in graph:
        is_leftover = isinstance(node, (*_POINTWISE, operators.Concat))
        if node not in remaining or is_leftover:
            continue
        if isinstance(node, operators.Extend | operators.Interpolate):
            groups[node] = node
            remaining.remove(node)
        else:
            group, nodes = _match_convolution(node, consumers)
            groups[group.output] = group
            remaining.difference_update(nodes)
    for node in reversed(graph):
        if node in remaining and isinstance(node, _POINTWISE):
            groups[node] = pointwise = _match_pointwise(node, remaining, consumers, indices)
            remaining.difference_update(pointwise.nodes)
        elif node in remaining:
            groups[node] = node
    return [groups[node] for node in graph if node in groups]


def _match_pointwise(
    output: Node, remaining: set[Node], consumers: _Consumers, indices: Mapping[Node, int]
) -> PointwiseGroup:
    """Grow a group from `output` towards the input, over nodes that no other group reads."""

    def list_sources(nodes: list[Node]) -> tuple[Node, ...]:
        inputs = (  # an Output takes only its size from the image
            source
            for node in nodes
            for source in node.inputs[: 1 if isinstance(node, operators.Output) else None]
        )
        return tuple(dict.fromkeys(source for source in inputs if source not in nodes))

    nodes = [output]
    while len(nodes) < _MAX_POINTWISE_NODES:
        candidates = [
            source
            for source in list_sources(nodes)
            if source in remaining
            and isinstance(source, _POINTWISE)
            and all(consumer in nodes for consumer in consumers[source])
            and len(list_sources([*nodes, source])) <= _MAX_POINTWISE_SOURCES
        ]
        if not candidates:
            break
        nodes.append(max(candidates, key=indices.__getitem__))
    nodes.sort(key=indices.__getitem__)
    return PointwiseGroup(list_sources(nodes), tuple(nodes))


def _precedes_output(node: Node, consumers: _Consumers) -> bool:
    """Whether only pointwise operators lie between `node` and the Output, on every path."""
    descendants = {node}
    while readers := {reader for other in descendants for reader in consumers[other]} - descendants:
        if not all(isinstance(reader, _POINTWISE) for reader in readers):
            return False
        descendants |= readers
    return True


def _match_convolution(first: Node, consumers: _Consumers) -> tuple[FusedGroup, list[Node]]:
    """Return the longest chain from `first` that forms a group, and its nodes."""
    matched: list[Node] = []

    def find_successor(node: Node) -> Node | None:
        """Return the only reader of `node`, but for a Blend that takes it as its logits too."""
        readers = consumers[node]
        if len(readers) == 2 and isinstance(readers[1], operators.Blend):
            readers = readers[:1] if readers[1].inputs[1] is node else readers
        return readers[0] if len(readers) == 1 else None

    def peek() -> Node | None:
        node = find_successor(matched[-1]) if matched else first
        return node if node and (not matched or node.inputs[0] is matched[-1]) else None

    def match[T: Node](operator: type[T]) -> T | None:
        if not isinstance(node := peek(), operator):
            return None
        matched.append(node)
        return node

    rescale, resize, pad = match(operators.Rescale), match(operators.Resize), match(operators.Pad)
    convolution = match(operators.Convolution) or match(operators.TransposedConvolution)
    spatial = convolution if isinstance(convolution, operators.Convolution) else None
    depthwise = spatial if spatial and spatial.depthwise else None
    dense = match(operators.Convolution) if depthwise else convolution
    bias, shuffle = match(operators.Bias), match(operators.PixelShuffle)
    norm, convolved = match(operators.InstanceNorm), matched[-1]
    if convolution is None or (affine := norm or bias) is None:
        raise ValueError("a fused group needs a convolution, then a bias or an instance norm")
    concat, activate = match(operators.Concat), match(operators.Activate)
    prelu = None if norm or concat or activate else match(operators.Prelu)
    # After a norm an Add is a kernel of its own, so it had better join the operators after it.
    after_next = find_successor(node) if (node := peek()) else None
    is_add_deferred = norm and isinstance(after_next, _POINTWISE[:-1])
    add = None if concat or is_add_deferred else match(operators.Add)
    blend = match(operators.Blend)
    if not prelu:
        match(operators.Output)
    dense_weights = dense.weights if dense else None
    if depthwise and shuffle and not dense:  # only a matrix product can reorder the channels
        dense_weights = np.eye(len(depthwise.weights), dtype=np.float32)[
            ..., np.newaxis, np.newaxis
        ]
    group = FusedGroup(
        source=first.inputs[0],
        signed=rescale is not None,
        upsample=resize is not None,
        padding=pad.mode if pad else "zeros",
        pads=(pad.before, pad.after) if pad else (0, 0) if spatial else (1, 1),
        kernel_size=convolution.weights.shape[-1],
        stride=spatial.stride if spatial else 1,
        dilation=spatial.dilation if spatial else 1,
        transposed=spatial is None,
        depthwise_weights=depthwise.weights if depthwise else None,
        dense_weights=dense_weights,
        gain=norm.gain if norm else None,
        bias=affine.bias,
        shuffle=shuffle is not None,
        convolved=convolved,
        concat=concat.inputs[1] if concat else None,
        activation=activate.function if activate else "none",
        residual=add.inputs[1] if add else None,
        mask_image=blend.inputs[2] if blend else None,
        output=matched[-1],
        merges_phases=spatial is not None and spatial.merges_phases,
        convolution_bias=bias.bias if bias and norm else None,
        norm_epsilon=norm.epsilon if norm else NORM_EPSILON,
        norm_group_size=norm.group_size if norm else 1,
        slopes=prelu.slopes if prelu else None,
        precedes_output=_precedes_output(matched[-1], consumers),
    )
    return group, matched
