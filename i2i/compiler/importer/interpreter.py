"""Importing by abstract interpretation: each ONNX node maps `values.py`'s values to new ones.

Shapes are concrete, which lets the graph's own shape arithmetic fold. The result fits every size
that is a multiple of the total stride, because each feature map is an exact fraction of the image.
"""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, helper, numpy_helper

from i2i.compiler import graph as operators
from i2i.compiler.graph import Graph, sort_graph
from i2i.compiler.importer import folding, layouts, norms, pointwise, spatial
from i2i.compiler.importer.operation import ElementBudget, Operation
from i2i.compiler.importer.values import Constant, FeatureValue, Value
from i2i.compiler.shapes import Shape, infer_shapes
from i2i.compiler.simplification import simplify_graph
from i2i.compiler.symbolic import round_up
from i2i.compiler.validation import (
    MAX_SIZE_MULTIPLE,
    UnsupportedGraphError,
    require,
    validate_graph,
)
from i2i.errors import get_first_line
from i2i.images.sizing import SizeRule

MIN_OPSET = 9
MIN_IMAGE_SIZE = 32
_MAX_ONNX_NODE_COUNT = 8192
_PROBE_SIZE = (61, 67)  # height and width, in multiples. Odd, so too small a multiple fails
_DEFAULT_DOMAINS = ("", "ai.onnx")

_CONVERTERS: dict[str, Callable[[Operation], Value | list[Value]]] = {
    name: converter
    for names, converter in (
        ("Pad", spatial.convert_pad),
        ("Conv", spatial.convert_convolution),
        ("ConvTranspose", spatial.convert_transposed_convolution),
        ("AveragePool", spatial.convert_average_pool),
        ("DepthToSpace", spatial.convert_depth_to_space),
        ("Resize Upsample", spatial.convert_resize),
        ("BatchNormalization", norms.convert_batch_norm),
        ("InstanceNormalization GroupNormalization", norms.convert_instance_norm),
        ("ReduceMean GlobalAveragePool", norms.convert_mean),
        ("Add Sum Sub Neg Mul Div Max Min", pointwise.convert_arithmetic),
        ("Pow Sqrt Reciprocal", pointwise.convert_power),
        ("Relu LeakyRelu PRelu Clip Sigmoid Tanh", pointwise.convert_activation),
        ("HardSigmoid HardSwish Selu Abs", pointwise.convert_activation),
        ("Identity Dropout Cast", layouts.convert_identity),
        ("Transpose", layouts.convert_transpose),
        ("Reshape Squeeze Unsqueeze", layouts.convert_reshape),
        ("Concat", layouts.convert_concat),
        ("Gather", layouts.convert_gather),
        ("Slice", layouts.convert_slice),
        ("Split", layouts.convert_split),
    )
    for name in names.split()
}
_ACCEPTS_PADDED_INPUT = ("Conv", "AveragePool", "Transpose", "Identity", "Cast")
# What NumPy, onnx and the converters raise on operands or attributes that ONNX does not allow.
_MALFORMED_GRAPH_ERRORS = (
    ArithmeticError,
    AssertionError,
    AttributeError,
    LookupError,
    TypeError,
    ValueError,
)


class PixelConvention(NamedTuple):
    input_range: tuple[float, float]
    output_range: tuple[float, float]
    layout: str  # "nchw" or "nhwc"
    is_bgr: bool


@dataclass(frozen=True)
class ImportedGraph:
    """Both graphs take any image size, and RGB in [0, 1]."""

    graph: Graph  # validated, and in the form that fusion needs
    primitive_graph: Graph  # as the file spells it
    size_rule: SizeRule  # how they pad the image
    constant_size: tuple[int, int] | None = None  # the only width and height that the file takes


def import_graph(proto: ModelProto, convention: PixelConvention) -> ImportedGraph:
    """Import the first output of `proto`, or raise UnsupportedGraphError."""
    try:
        with np.errstate(all="ignore"):  # validation rejects what is not finite
            return _Interpreter(proto, convention).import_graph()
    except _MALFORMED_GRAPH_ERRORS as error:
        raise UnsupportedGraphError(f"a malformed graph ({get_first_line(error)})") from None


def _read_array(tensor: TensorProto) -> Any:
    # onnx would read such a tensor from the working directory.
    require(tensor.data_location != TensorProto.EXTERNAL, "weights in another file")
    array = numpy_helper.to_array(tensor)
    require(array.dtype.kind in "biuf", f"a tensor of the type {array.dtype}")
    return array


def _read_attributes(node: NodeProto) -> dict[str, Any]:
    attributes = {}
    for attribute in node.attribute:
        value = helper.get_attribute_value(attribute)
        value = _read_array(value) if isinstance(value, TensorProto) else value
        attributes[attribute.name] = value.decode() if isinstance(value, bytes) else value
    return attributes


def _list_live_nodes(proto: ModelProto) -> list[NodeProto]:
    node_count = len(proto.graph.node)
    require(node_count <= _MAX_ONNX_NODE_COUNT, f"{node_count} nodes, above {_MAX_ONNX_NODE_COUNT}")
    live_names, nodes = {proto.graph.output[0].name}, []
    for node in reversed(proto.graph.node):
        if live_names.intersection(node.output):
            live_names.update(filter(None, node.input))
            nodes.append(node)
    for node in reversed(nodes):
        is_known = node.op_type in _CONVERTERS or node.op_type in folding.FOLDED_OPERATORS
        require(is_known and node.domain in _DEFAULT_DOMAINS, f"the operator {node.op_type!r:.80}")
    return nodes[::-1]


class _Interpreter:
    def __init__(self, proto: ModelProto, convention: PixelConvention) -> None:
        self._convention, self._output_name = convention, proto.graph.output[0].name
        self._nodes = [(node, _read_attributes(node)) for node in _list_live_nodes(proto)]
        opsets = {opset.domain: opset.version for opset in proto.opset_import}
        self._opset = max(opsets.get(domain, 0) for domain in _DEFAULT_DOMAINS)
        require(self._opset >= MIN_OPSET, f"opset {self._opset}, below {MIN_OPSET}")
        self._weights = {
            tensor.name: Constant(_read_array(tensor)) for tensor in proto.graph.initializer
        }
        (self._input,) = (value for value in proto.graph.input if value.name not in self._weights)
        element_type = self._input.type.tensor_type.elem_type
        require(element_type == TensorProto.FLOAT, "an input that is not float32")

    def import_graph(self) -> ImportedGraph:
        axes = self._input.type.tensor_type.shape.dim
        height, width = (axes[self._convention.layout.index(axis)].dim_value for axis in "hw")
        # Exporters fix the size by default, though most of these networks take any.
        for power in range(MAX_SIZE_MULTIPLE.bit_length() - 1):
            with suppress(UnsupportedGraphError):
                return self._import_for_multiple(2**power)
        try:
            return self._import_for_multiple(MAX_SIZE_MULTIPLE)
        except UnsupportedGraphError:
            if min(height, width) <= 0:
                raise
        # The declared size is a constant of some Resize or Reshape, which becomes a factor.
        imported = self._finish(self._interpret(height, width), 1)
        min_size = imported.size_rule.min_size
        require(min(height, width) >= min_size, f"a fixed size below {min_size}x{min_size}")
        return replace(imported, constant_size=(width, height))

    def _import_for_multiple(self, multiple: int) -> ImportedGraph:
        height, width = (size * multiple for size in _PROBE_SIZE)
        return self._finish(self._interpret(height, width), multiple)

    def _interpret(self, height: int, width: int) -> Graph:
        convention, budget, image = self._convention, ElementBudget(), operators.Input(())
        channels = [2, 1, 0] if convention.is_bgr else [0, 1, 2]
        low, high = convention.input_range
        scale, shift = (np.full(3, value, np.float32) for value in (high - low, low))
        extended = operators.Extend((image,), 1, 1, scale, shift)  # `_finish` sets its sizes
        source = FeatureValue.from_node(extended, Shape(height, width, 3), convention.layout)
        values: dict[str, Value] = {**self._weights}
        values[self._input.name] = spatial.select_channels(source, channels, budget)
        for node, attributes in self._nodes:
            inputs = [values[name] if name else None for name in node.input]
            count = len(node.output)
            operation = Operation(node.op_type, inputs, attributes, count, self._opset, budget)
            values.update(zip(node.output, _convert(operation), strict=False))
        result = values[self._output_name]
        require(
            isinstance(result, FeatureValue)
            and (result.shape, result.axes, result.pad) == (source.shape, source.axes, None),
            "an output that is not an image of the input's shape",
        )
        assert isinstance(result, FeatureValue)
        low, high = convention.output_range
        result = spatial.select_channels(result, channels, budget)
        result = result.apply_affine(1 / (high - low), -low / (high - low))
        return sort_graph(operators.Output((result.node, image)))

    def _finish(self, graph: Graph, multiple: int) -> ImportedGraph:
        """Make the graph pad each image to a size that all of its nodes accept."""
        shapes = infer_shapes(graph, MAX_SIZE_MULTIPLE, MAX_SIZE_MULTIPLE)
        heights = {node: shapes[node].height for node in graph}
        require(min(heights.values()) >= 1, f"a total stride above {MAX_SIZE_MULTIPLE}")
        multiple = max(multiple, MAX_SIZE_MULTIPLE // min(heights.values()))
        reflected_sizes = (  # reflection needs a feature map that is larger than the padding
            (max(node.before, node.after) + 1) * MAX_SIZE_MULTIPLE // heights[node.inputs[0]]
            for node in graph
            if isinstance(node, operators.Pad) and node.mode == "reflect"
        )
        min_size = round_up(max(MIN_IMAGE_SIZE, 2 * multiple, *reflected_sizes), multiple)
        graph = _replace_extension(graph, {"min_size": min_size, "multiple": multiple})
        validate_graph(graph)
        simplified = simplify_graph(graph)
        validate_graph(simplified)
        return ImportedGraph(simplified, graph, SizeRule(min_size, multiple))


def _replace_extension(graph: Graph, fields: Mapping[str, Any]) -> Graph:
    copies: dict[operators.Node, operators.Node] = {}
    for node in graph:
        changes = fields if isinstance(node, operators.Extend) else {}
        copies[node] = replace(node, inputs=tuple(map(copies.__getitem__, node.inputs)), **changes)
    return [*copies.values()]


def _convert(operation: Operation) -> list[Value]:
    try:
        if folding.can_fold(operation):
            return [folding.fold_constant(operation)]
        require(operation.name in _CONVERTERS, "a feature map as its input")
        is_padded = any(isinstance(value, FeatureValue) and value.pad for value in operation.inputs)
        require(not is_padded or operation.name in _ACCEPTS_PADDED_INPUT, "a padded input")
        result = _CONVERTERS[operation.name](operation)
    except UnsupportedGraphError as error:
        raise UnsupportedGraphError(f"the operator {operation.name!r} with {error}") from None
    except _MALFORMED_GRAPH_ERRORS as error:
        cause = f"the operator {operation.name!r} with invalid operands ({get_first_line(error)})"
        raise UnsupportedGraphError(cause) from None
    return result if isinstance(result, list) else [result]
