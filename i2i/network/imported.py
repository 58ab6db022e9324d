"""A third-party ONNX graph as a frozen torch module, to serve as a teacher."""

from collections.abc import Callable
from dataclasses import fields

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from i2i.compiler import graph as operators
from i2i.compiler.graph import ActivationFunction, Graph, Node, find_consumers
from i2i.compiler.sampling import Sampling
from i2i.compiler.shapes import infer_shapes
from i2i.compiler.symbolic import round_up
from i2i.network.generator import GeneratorOutput

_EXACT_SIZE = 2**16  # no stride rounds it
_FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": F.relu,
    "selu": F.selu,
    "sigmoid": torch.sigmoid,
    "signed_tanh": torch.tanh,
}
_OPERATIONS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "multiply": torch.mul,
    "divide": torch.div,
    "maximum": torch.maximum,
    "minimum": torch.minimum,
}


class ImportedNetwork(nn.Module):
    """Maps NCHW images in [0, 1] to images of the same size and range, like a GeneratorNetwork.

    `graph` is the primitive graph of an import.
    """

    def __init__(self, graph: Graph) -> None:
        super().__init__()
        self._graph, self._consumers = graph, find_consumers(graph)
        for index, node in enumerate(graph):
            for field in fields(node):
                if isinstance(array := getattr(node, field.name), np.ndarray):
                    self.register_buffer(f"{field.name}{index}", torch.tensor(array), False)

    def find_feature_near_scale(self, scale: float) -> tuple[int, int]:
        """Return the index and the channels of the last convolution input nearest to `scale`."""
        shapes = infer_shapes(self._graph, _EXACT_SIZE, _EXACT_SIZE)
        readers = (operators.Pad, operators.TransposedConvolution)
        inputs = [node.inputs[0] for node in self._graph if isinstance(node, readers)]
        node = min(
            inputs[::-1] or self._graph[:1],
            key=lambda node: abs(shapes[node].height / _EXACT_SIZE - scale),
        )
        return self._graph.index(node), shapes[node].channels

    def forward(self, images: Tensor) -> Tensor:
        return self.run_layers(images).translation

    def run_layers(self, images: Tensor, feature_index: int = 0) -> GeneratorOutput:
        values = {self._graph[0]: images.float()}
        # Nothing is known of the scale of its feature maps, so bfloat16 could be too coarse.
        with torch.autocast(images.device.type, enabled=False):
            for index, node in enumerate(self._graph[1:], 1):
                values[node] = self._run_node(index, node, *(values[n] for n in node.inputs))
                for source in {*node.inputs} - {self._graph[feature_index]}:
                    if self._consumers[source][-1] is node:
                        del values[source]
        return GeneratorOutput(values[self._graph[-1]], None, values[self._graph[feature_index]])

    def _run_node(self, index: int, node: Node, x: Tensor, other: Tensor | None = None) -> Tensor:
        def get_weights(name: str) -> Tensor:
            return self.get_buffer(f"{name}{index}")

        if other is not None:
            return _combine(node, x, other)
        match node:
            case operators.Extend() | operators.Affine():
                if isinstance(node, operators.Extend):
                    bottom, right = (
                        max(round_up(size, node.multiple), node.min_size) - size
                        for size in x.shape[2:]
                    )
                    x = F.pad(x, (0, right, 0, bottom), "replicate")
                return x * get_weights("scale")[:, None, None] + get_weights("shift")[:, None, None]
            case operators.Pad():
                mode = "constant" if node.mode == "zeros" else node.mode
                return F.pad(x, (node.before, node.after) * 2, mode)
            case operators.Convolution(stride=stride, dilation=dilation):
                group_count = x.shape[1] if node.depthwise else 1
                return F.conv2d(x, get_weights("weights"), None, stride, 0, dilation, group_count)
            case operators.TransposedConvolution(weights=weights):
                output_padding = 4 - weights.shape[-1]
                return F.conv_transpose2d(x, get_weights("weights"), None, 2, 1, output_padding)
            case operators.Bias():
                return x + get_weights("bias")[:, None, None]
            case operators.InstanceNorm(epsilon=epsilon):
                parameters = (get_weights("gain"), get_weights("bias"), epsilon)
                return F.group_norm(x.contiguous(), x.shape[1] // node.group_size, *parameters)
            case operators.Interpolate():
                for axis in (2, 3):
                    x = _resize_axis(x, axis, int(x.shape[axis] * node.factor), node.sampling)
                return x
            case operators.PixelShuffle():
                return F.pixel_shuffle(x, 2)
            case operators.Prelu():
                return F.prelu(x, get_weights("slopes"))
        assert isinstance(node, operators.Activate)
        return _activate(x, node.function)


def _combine(node: Node, first: Tensor, second: Tensor) -> Tensor:
    match node:
        case operators.Add():
            return first + second
        case operators.Arithmetic():
            return _OPERATIONS[node.operation](first, second)
        case operators.Concat():
            return torch.cat([second, first], 1)
    assert isinstance(node, operators.Output)
    return first[:, :, : second.shape[2], : second.shape[3]].clamp(0, 1)


def _activate(x: Tensor, function: ActivationFunction) -> Tensor:
    match function:
        case operators.LeakyRelu(slope):
            return F.leaky_relu(x, slope)
        case operators.Clip(low, high):
            return x.clamp(low, high)
    return _FUNCTIONS[function](x)


def _resize_axis(x: Tensor, axis: int, size: int, sampling: Sampling) -> Tensor:
    last_index, indices = x.shape[axis] - 1, torch.arange(size, device=x.device)
    numerators, denominator = sampling.compute_position(indices, x.shape[axis], size)
    numerators = numerators.clamp(0, last_index * denominator)
    first = x.index_select(axis, numerators // denominator)
    if sampling.rounding:
        return first
    second = x.index_select(axis, (numerators // denominator + 1).clamp(max=last_index))
    weights = numerators % denominator / denominator
    return torch.lerp(first, second, weights[:, None] if axis == 2 else weights)
