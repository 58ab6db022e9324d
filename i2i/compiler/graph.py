"""The operator graph. A node stands for both an operation and the feature map that it produces."""

from dataclasses import dataclass
from fractions import Fraction
from typing import Literal

from i2i.compiler.sampling import Sampling
from i2i.model.layers import NORM_EPSILON, Activation, FloatArray, Generator, Padding


@dataclass(frozen=True)
class LeakyRelu:
    slope: float


@dataclass(frozen=True)
class Clip:
    low: float
    high: float


# The range of "signed_tanh" is [-1, 1], whereas that of "tanh" is [0, 1].
type ActivationFunction = Activation | Literal["sigmoid", "signed_tanh"] | LeakyRelu | Clip
type BinaryOperation = Literal["multiply", "divide", "maximum", "minimum"]


@dataclass(frozen=True, eq=False)
class Node:
    inputs: tuple["Node", ...]


@dataclass(frozen=True, eq=False)
class Input(Node):
    """The RGB image, in [0, 1]."""


@dataclass(frozen=True, eq=False)
class Extend(Node):
    """The image times `scale` plus `shift`, by channel, edge-padded at the bottom and right.

    Height and width become multiples of `multiple`, and at least `min_size`, which is one too.
    """

    min_size: int
    multiple: int
    scale: FloatArray
    shift: FloatArray


@dataclass(frozen=True, eq=False)
class Rescale(Node):
    """2x - 1, which maps [0, 1] to [-1, 1]."""


@dataclass(frozen=True, eq=False)
class Resize(Node):
    """Bilinear x2 upsampling with half-pixel centers."""


@dataclass(frozen=True, eq=False)
class Interpolate(Node):
    """Resizes by `factor`, a power of two that gives a whole height and width of at least 2."""

    factor: Fraction
    sampling: Sampling


@dataclass(frozen=True, eq=False)
class Pad(Node):
    mode: Padding
    before: int
    after: int


@dataclass(frozen=True, eq=False)
class Convolution(Node):
    """Unpadded. `weights` is [outputs, inputs, k, k], or [channels, 1, k, k] if `depthwise`."""

    weights: FloatArray
    stride: int = 1
    dilation: int = 1
    depthwise: bool = False
    merges_phases: bool = False  # at stride 2, compute each 2x2 input block as one pixel's channels


@dataclass(frozen=True, eq=False)
class TransposedConvolution(Node):
    """Stride 2 and padding 1, to twice the size. `weights` is [inputs, outputs, k, k]."""

    weights: FloatArray


@dataclass(frozen=True, eq=False)
class Bias(Node):
    bias: FloatArray


@dataclass(frozen=True, eq=False)
class InstanceNorm(Node):
    gain: FloatArray
    bias: FloatArray
    epsilon: float = NORM_EPSILON
    group_size: int = 1  # consecutive channels that share their statistics, as in a group norm


@dataclass(frozen=True, eq=False)
class Affine(Node):
    """x * scale + shift, by channel."""

    scale: FloatArray
    shift: FloatArray


@dataclass(frozen=True, eq=False)
class PixelShuffle(Node):
    """x2: channels 4c to 4c + 3 become the 2x2 block of channel c."""


@dataclass(frozen=True, eq=False)
class Concat(Node):
    """The channels of `inputs[1]`, then those of `inputs[0]` cropped to the size of `inputs[1]`."""


@dataclass(frozen=True, eq=False)
class Activate(Node):
    function: ActivationFunction


@dataclass(frozen=True, eq=False)
class Prelu(Node):
    slopes: FloatArray  # by channel


@dataclass(frozen=True, eq=False)
class Arithmetic(Node):
    """On two feature maps of one shape."""

    operation: BinaryOperation


@dataclass(frozen=True, eq=False)
class Add(Node):
    """`inputs[0]`, cropped to the size and channels of `inputs[1]`, plus `inputs[1]`."""


@dataclass(frozen=True, eq=False)
class Blend(Node):
    """`inputs` is (result, logits, image): image + tanh(logits[3]) * (result - image).

    `tanh` is the activation of that name, whose range is [0, 1].
    """


@dataclass(frozen=True, eq=False)
class Output(Node):
    """`inputs[0]`, cropped to the size of the image `inputs[1]` and clamped to [0, 1]."""


Graph = list[Node]  # in topological order, from the Input to the Output


def sort_graph(output: Node) -> Graph:
    """Return `output` and the nodes that it depends on, in topological order."""
    graph: dict[Node, None] = {}
    stack = [output]
    while stack:
        if missing := [node for node in stack[-1].inputs if node not in graph]:
            stack.append(missing[-1])
        else:
            graph[stack.pop()] = None
    return [*graph]


def find_consumers(graph: Graph) -> dict[Node, list[Node]]:
    """Return the nodes that read each node, once for each time that they list it."""
    consumers: dict[Node, list[Node]] = {node: [] for node in graph}
    for node in graph:
        for source in node.inputs:
            consumers[source].append(node)
    return consumers


def build_graph(generator: Generator) -> Graph:
    image = Input(())
    graph: Graph = [image]
    layer_inputs: list[Node] = []

    def append(operator: type[Node], *attributes: object, extra: tuple[Node, ...] = ()) -> None:
        graph.append(operator((graph[-1], *extra), *attributes))

    for layer, tensors in zip(generator.layers, generator.weights, strict=True):
        layer_inputs.append(graph[-1])
        if layer.signed:
            append(Rescale)
        if layer.upsample:
            append(Resize)
        if layer.transposed:
            append(TransposedConvolution, tensors["conv"])
        else:
            append(Pad, layer.padding, *layer.pads)
            depthwise = "depthwise" in tensors
            weights = tensors["depthwise" if depthwise else "conv"]
            append(Convolution, weights, layer.stride, layer.dilation, depthwise)
            if layer.separable:
                append(Convolution, tensors["conv"])
        if layer.norm:
            append(InstanceNorm, tensors["gain"], tensors["bias"])
        else:
            append(Bias, tensors["bias"])
        if layer.shuffle:
            append(PixelShuffle)
        if layer.join is not None:
            append(Concat, extra=(layer_inputs[layer.join],))
        logits = graph[-1]
        if layer.activation != "none":
            append(Activate, layer.activation)
        if layer.add is not None:
            append(Add, extra=(layer_inputs[layer.add],))
        if layer.mask:
            append(Blend, extra=(logits, image))
    append(Output, extra=(image,))
    return graph
