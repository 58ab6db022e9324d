"""A third-party model as an ONNX graph with our interface: float32 NCHW RGB in [0, 1]."""

import itertools
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from i2i.compiler import graph as operators
from i2i.compiler.graph import Graph, Node
from i2i.compiler.shapes import infer_shapes
from i2i.formats.image_io import PIXEL_RANGES
from i2i.formats.models import GraphOnlyModel, ThirdPartyModel
from i2i.formats.onnx_builder import INPUT_NAME, OPSET, OUTPUT_NAME
from i2i.model.layers import SELU_ALPHA, SELU_SCALE, FloatArray

_IR_VERSION = 8
_PAD_MODES = {"zeros": "constant", "replicate": "edge", "reflect": "reflect"}
_OPERATORS = {
    "relu": "Relu",
    "sigmoid": "Sigmoid",
    "signed_tanh": "Tanh",
    "multiply": "Mul",
    "divide": "Div",
    "maximum": "Max",
    "minimum": "Min",
}


class _NodeWriter:
    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self._indices = itertools.count()

    def emit(self, operator: str, *inputs: Any, **attributes: Any) -> str:
        """`inputs` are tensor names or arrays. Return the name of the output."""
        names = [
            value
            if isinstance(value, str)
            else self.emit("Constant", value=numpy_helper.from_array(np.asarray(value)))
            for value in inputs
        ]
        name = f"i2i.{operator.lower()}{next(self._indices)}"
        self.nodes.append(helper.make_node(operator, names, [name], name, **attributes))
        return name

    def emit_affine(self, x: str, scale: FloatArray | float, shift: FloatArray | float) -> str:
        factor, term = (np.asarray(value, np.float32).reshape(-1, 1, 1) for value in (scale, shift))
        return self.emit("Add", self.emit("Mul", x, factor), term)

    def finish(self, model: ThirdPartyModel, proto: onnx.ModelProto, x: str) -> GraphOnlyModel:
        """Give `proto` these nodes, with `x` as its output."""
        self.nodes.append(helper.make_node("Identity", [x], [OUTPUT_NAME]))
        inputs, outputs = (
            [helper.make_tensor_value_info(name, TensorProto.FLOAT, (1, 3, "height", "width"))]
            for name in (INPUT_NAME, OUTPUT_NAME)
        )
        graph = helper.make_graph(self.nodes, "imported", inputs, outputs, proto.graph.initializer)
        proto.graph.CopyFrom(graph)
        proto.ir_version = max(proto.ir_version, 4)  # before it, weights had to be inputs too
        del proto.metadata_props[:]
        onnx_bytes = proto.SerializeToString()
        return GraphOnlyModel(name=model.name, description=model.description, onnx_bytes=onnx_bytes)


def wrap_graph(model: ThirdPartyModel) -> GraphOnlyModel:
    """Surround any graph with conversions, in operators that every opset from 7 has."""
    proto, spec, writer = onnx.load_from_string(model.onnx_bytes), model.io_spec, _NodeWriter()
    weight_names = {tensor.name for tensor in proto.graph.initializer}
    (source,) = (value for value in proto.graph.input if value.name not in weight_names)
    element_type = source.type.tensor_type.elem_type
    channels = np.array([2, 1, 0] if spec.layout.endswith("bgr") else [0, 1, 2])
    is_channels_last = spec.layout.startswith("nhwc")
    low, high = PIXEL_RANGES[spec.input_range]
    rounding = 0.5 * (element_type == TensorProto.UINT8)
    x = writer.emit_affine(INPUT_NAME, high - low, low + rounding)
    x = writer.emit("Gather", x, channels, axis=1)
    x = writer.emit("Transpose", x, perm=(0, 2, 3, 1)) if is_channels_last else x
    renamed = {name: f"i2i.source.{name}" for name in (INPUT_NAME, OUTPUT_NAME)}
    renamed[source.name] = writer.emit("Cast", x, to=element_type)
    for node in proto.graph.node:
        for names in (node.input, node.output):
            names[:] = [renamed.get(name, name) for name in names]
    writer.nodes += proto.graph.node
    result_name = proto.graph.output[0].name
    x = writer.emit("Cast", renamed.get(result_name, result_name), to=TensorProto.FLOAT)
    x = writer.emit("Transpose", x, perm=(0, 3, 1, 2)) if is_channels_last else x
    low, high = PIXEL_RANGES[spec.output_range]
    x = writer.emit("Gather", x, channels, axis=1)
    return writer.finish(model, proto, writer.emit_affine(x, 1 / (high - low), low / (low - high)))


def rebuild_graph(model: ThirdPartyModel, graph: Graph) -> GraphOnlyModel:
    """Write the primitive `graph` of an import. It has no constant sizes, and does not pad."""
    writer, shapes, names = _NodeWriter(), infer_shapes(graph, 1, 1), {graph[0]: INPUT_NAME}
    for node in graph[1:]:
        inputs = [names[source] for source in node.inputs]
        names[node] = _write_node(writer, node, inputs, shapes[node].channels)
    opsets = [helper.make_opsetid("", OPSET)]
    proto = onnx.ModelProto(ir_version=_IR_VERSION, opset_import=opsets)
    return writer.finish(model, proto, names[graph[-1]])


def _write_node(writer: _NodeWriter, node: Node, inputs: list[str], channel_count: int) -> str:
    emit, x = writer.emit, inputs[0]
    match node:
        case operators.Extend() | operators.Affine():
            return writer.emit_affine(x, node.scale, node.shift)
        case operators.Pad(mode=mode, before=before, after=after) if before or after:
            pads = np.array([0, 0, before, before, 0, 0, after, after])
            return emit("Pad", x, pads, mode=_PAD_MODES[mode])
        case operators.Convolution():
            geometry = {"strides": [node.stride] * 2, "dilations": [node.dilation] * 2}
            group_count = channel_count if node.depthwise else 1
            return emit("Conv", x, node.weights, group=group_count, **geometry)
        case operators.TransposedConvolution(weights=weights):
            geometry = {"strides": [2, 2], "output_padding": [4 - weights.shape[-1]] * 2}
            return emit("ConvTranspose", x, weights, pads=[1] * 4, **geometry)
        case operators.Bias():
            return emit("Add", x, node.bias.reshape(-1, 1, 1))
        case operators.InstanceNorm(group_size=1):
            return emit("InstanceNormalization", x, node.gain, node.bias, epsilon=node.epsilon)
        case operators.InstanceNorm():
            ones = np.ones(channel_count // node.group_size, np.float32)
            groups = emit("Reshape", x, np.array([0, len(ones), node.group_size, -1]))
            groups = emit("InstanceNormalization", groups, ones, 0 * ones, epsilon=node.epsilon)
            return writer.emit_affine(
                emit("Reshape", groups, emit("Shape", x)), node.gain, node.bias
            )
        case operators.Interpolate(sampling=(coordinates, rounding)):
            return emit(
                "Resize",
                x,
                "",
                np.array([1, 1, node.factor, node.factor], np.float32),
                mode="nearest" if rounding else "linear",
                coordinate_transformation_mode=coordinates,
                nearest_mode=rounding,
            )
        case operators.PixelShuffle():
            return emit("DepthToSpace", x, blocksize=2, mode="CRD")
        case operators.Concat():
            return emit("Concat", *inputs[::-1], axis=1)
        case operators.Add():
            return emit("Add", *inputs)
        case operators.Arithmetic():
            return emit(_OPERATORS[node.operation], *inputs)
        case operators.Prelu():
            return emit("PRelu", x, node.slopes.reshape(-1, 1, 1))
        case operators.Activate(function=operators.LeakyRelu(slope)):
            return emit("LeakyRelu", x, alpha=float(slope))
        case operators.Activate(function=operators.Clip(low, high)):
            return emit("Clip", x, np.float32(low), np.float32(high))
        case operators.Activate(function="selu"):  # WebGPU lacks Selu
            return emit("Mul", emit("Elu", x, alpha=SELU_ALPHA), np.float32(SELU_SCALE))
        case operators.Activate(function=str(name)):
            return emit(_OPERATORS[name], x)
    assert isinstance(node, operators.Pad | operators.Output)
    return x
