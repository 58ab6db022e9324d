"""Layer records as a standard ONNX graph, with dynamic batch, height and width."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from onnx import ModelProto, NodeProto, TensorProto, helper, numpy_helper

from i2i.formats.models import OnnxModel
from i2i.formats.onnx_file import PRODUCER, get_weight_name, parse_model, write_metadata
from i2i.model.autoencoder import AutoencoderGenerator
from i2i.model.info import ModelInfo
from i2i.model.layers import (
    LEAKY_SLOPE,
    NORM_EPSILON,
    SELU_ALPHA,
    SELU_SCALE,
    Activation,
    FloatArray,
    Generator,
    Layer,
    Weights,
)
from i2i.model.polyphase import compute_phase_matrix, split_upsampling_phases

OPSET = 17  # TensorRT 10 parses it
_IR_VERSION = 8
# On a flat image the first feature maps have almost no variance, and their norms amplify a
# runtime's rounding of the mean to tens of 8-bit levels. Subtracting the mean twice prevents that.
_CENTERED_NORM_COUNT = 3
INPUT_NAME, OUTPUT_NAME = "picture", "translation"

PixelFormat = Literal["float32", "uint8"]  # NCHW in [0, 1], or NHWC
Upsampling = Literal["auto", "fused", "unfused"]


@dataclass(frozen=True)
class OnnxGraphOptions:
    """Selects among the equivalent graphs of one generator."""

    upsampling: Upsampling = "auto"
    centered_norm_count: int = _CENTERED_NORM_COUNT
    selu_as_elu: bool = False  # for runtimes that lack Selu; it costs a pass over each feature map
    half: bool = False  # fp16, except for the norms, the input and the output
    constant_kernels: bool = False  # fold the upsampling now, for tools that fold no constants


class _GraphBuilder:
    def __init__(self, options: OnnxGraphOptions, prefix: str = "") -> None:
        self._options, self._prefix = options, prefix
        self._remaining_centered_norms = options.centered_norm_count
        self._dtype: type[np.floating[Any]] = np.float32  # of the feature maps being built
        self._layer_indices = itertools.count()
        self.nodes: list[NodeProto] = []
        self.tensors: list[TensorProto] = []

    def emit(self, op_type: str, *inputs: str, **attributes: Any) -> str:
        """Append a node, and return the name of its output."""
        name = f"{self._prefix}{op_type.lower()}{len(self.nodes)}"
        self.nodes.append(helper.make_node(op_type, inputs, [name], name, **attributes))
        return name

    def add_tensor(self, values: NDArray[Any], name: str = "") -> str:
        name = name or f"{self._prefix}constant{len(self.tensors)}"
        self.tensors.append(numpy_helper.from_array(values, name))
        return name

    def add_ints(self, *values: int) -> str:
        return self.add_tensor(np.array(values, np.int64))

    def add_scalar(self, value: float) -> str:
        return self.add_tensor(np.array(value, self._dtype))

    def cast_if_half(self, x: str, to: int) -> str:
        return self.emit("Cast", x, to=to) if self._options.half else x

    def crop_like(self, x: str, other: str) -> str:
        size = self.emit("Shape", other, start=2)
        return self.emit("Slice", x, self.add_ints(0, 0), size, self.add_ints(2, 3))

    def shuffle_pixels(self, x: str) -> str:
        return self.emit("DepthToSpace", x, blocksize=2, mode="CRD")

    def add_phase_kernels(self, weights: str, values: FloatArray) -> str:
        out_channels, in_channels, size, _ = values.shape
        if self._options.constant_kernels:
            kernels = split_upsampling_phases(values).swapaxes(0, 1)
            return self.add_tensor(kernels.reshape(-1, in_channels, size, size).astype(self._dtype))
        # Runtimes fold this into a constant on loading, so the file holds each weight once.
        flat = self.emit("Reshape", weights, self.add_ints(-1, size * size))
        matrix = self.add_tensor(compute_phase_matrix(size).astype(self._dtype))
        phases = self.emit("MatMul", flat, matrix)
        phases = self.emit("Reshape", phases, self.add_ints(out_channels, in_channels, 4, -1))
        phases = self.emit("Transpose", phases, perm=(0, 2, 1, 3))
        return self.emit(
            "Reshape", phases, self.add_ints(4 * out_channels, in_channels, size, size)
        )

    def convolve(
        self, x: str, layer: Layer, names: Mapping[str, str], tensors: Mapping[str, FloatArray]
    ) -> str:
        bias = [] if layer.norm else [names["bias"]]
        window = [layer.kernel] * 2
        if layer.transposed:
            sizes = {"strides": [2, 2], "pads": [1] * 4, "output_padding": [layer.kernel % 2] * 2}
            return self.emit("ConvTranspose", x, names["conv"], *bias, kernel_shape=window, **sizes)
        kernel_name = "depthwise" if "depthwise" in names else "conv"
        kernel, upsampling = names[kernel_name], self._options.upsampling
        # On ONNX Runtime fusing speeds up a dense convolution, but slows down a depthwise one.
        should_fuse = kernel_name == "conv" if upsampling == "auto" else upsampling == "fused"
        is_fused = layer.upsample and should_fuse
        if is_fused:
            kernel = self.add_phase_kernels(kernel, tensors[kernel_name])
        elif layer.upsample:
            scales = self.add_tensor(np.array([1, 1, 2, 2], np.float32))
            x = self.emit("Resize", x, "", scales, mode="linear")
        before, after = layer.pads
        if layer.padding != "zeros":
            mode = "edge" if layer.padding == "replicate" else layer.padding
            pads = self.add_ints(0, 0, before, before, 0, 0, after, after)
            x = self.emit("Pad", x, pads, mode=mode)
            before = after = 0
        x = self.emit(
            "Conv",
            *(x, kernel, *([] if layer.separable or is_fused else bias)),
            kernel_shape=window,
            strides=[layer.stride] * 2,
            dilations=[layer.dilation] * 2,
            pads=[before, before, after, after],
            group=layer.in_channels if kernel_name == "depthwise" else 1,
        )
        if is_fused:
            x = self.shuffle_pixels(x)
        if layer.separable:
            x = self.emit("Conv", x, names["conv"], *bias, kernel_shape=[1, 1])
        elif is_fused and bias:
            x = self.emit("Add", x, self.emit("Reshape", *bias, self.add_ints(-1, 1, 1)))
        return x

    def normalize(self, x: str, names: Mapping[str, str]) -> str:
        # Runtimes have summed fp16 statistics in fp16. Only a cast rules that out in all of them.
        x = self.cast_if_half(x, TensorProto.FLOAT)
        if self._remaining_centered_norms:
            self._remaining_centered_norms -= 1
            x = self.emit("Sub", x, self.emit("GlobalAveragePool", x))
        x = self.emit(
            "InstanceNormalization", x, names["gain"], names["bias"], epsilon=NORM_EPSILON
        )
        return self.cast_if_half(x, TensorProto.FLOAT16)

    def activate(self, x: str, activation: Activation) -> str:
        match activation:
            case "none":
                return x
            case "relu":
                return self.emit("Relu", x)
            case "leaky":
                return self.emit("LeakyRelu", x, alpha=LEAKY_SLOPE)
            case "selu" if self._options.selu_as_elu:
                x = self.emit("Elu", x, alpha=SELU_ALPHA)
                return self.emit("Mul", x, self.add_scalar(SELU_SCALE))
            case "selu":
                return self.emit("Selu", x)
            case "tanh":  # (tanh(x) + 1) / 2
                return self.emit("Sigmoid", self.emit("Mul", x, self.add_scalar(2)))

    def slice_channels(self, x: str, start: int, end: int) -> str:
        return self.emit("Slice", x, self.add_ints(start), self.add_ints(end), self.add_ints(1))

    def add_layers(self, x: str, layers: Sequence[Layer], weights: Weights) -> str:
        """The input `x` and the result are float32."""
        self._dtype = np.float16 if self._options.half else np.float32
        inputs = [x := self.cast_if_half(x, TensorProto.FLOAT16)]
        needs_crop = False  # only enlarging a rounded-up size can leave extra rows and columns
        for layer, tensors in zip(layers, weights, strict=True):
            names = self.add_weights(layer, tensors)
            if layer.signed:
                x = self.emit("Sub", self.emit("Mul", x, self.add_scalar(2)), self.add_scalar(1))
            x = self.convolve(x, layer, names, tensors)
            x = self.normalize(x, names) if layer.norm else x
            x = self.shuffle_pixels(x) if layer.shuffle else x
            needs_crop |= layer.is_enlarging
            skip_indices = (layer.join, layer.add, 0 if layer.mask else None)
            skip_index = next((index for index in skip_indices if index is not None), None)
            if skip_index is not None and needs_crop:
                x = self.crop_like(x, inputs[skip_index])
            inputs.append(x := self._add_epilogue(x, layer, inputs))
        self._dtype = np.float32
        return self.cast_if_half(x, TensorProto.FLOAT)

    def _add_epilogue(self, x: str, layer: Layer, inputs: Sequence[str]) -> str:
        if layer.join is not None:
            x = self.emit("Concat", inputs[layer.join], x, axis=1)
        if layer.mask:
            x, mask = self.slice_channels(x, 0, 3), self.slice_channels(x, 3, 4)
            mask = self.activate(mask, "tanh")
        x = self.activate(x, layer.activation)
        if layer.add is not None:
            x = self.emit("Add", x, inputs[layer.add])
        if layer.mask:
            change = self.emit("Mul", mask, self.emit("Sub", x, inputs[0]))
            x = self.emit("Add", inputs[0], change)
        return x

    def add_weights(self, layer: Layer, tensors: Mapping[str, FloatArray]) -> dict[str, str]:
        index, names = next(self._layer_indices), {}
        for name, values in tensors.items():
            dtype = np.float32 if layer.norm and name in ("gain", "bias") else self._dtype
            names[name] = self.add_tensor(values.astype(dtype), get_weight_name(index, name))
        return names

    def add_autoencoder(self, x: str, generator: AutoencoderGenerator) -> str:
        shape = generator.shape
        x = self.add_layers(x, shape.encoder, generator.encoder)
        x = self.emit("Mul", x, self.add_tensor(generator.global_kernel))
        x = self.emit("ReduceSum", x, self.add_ints(2, 3), keepdims=0)
        for dense in generator.dense:
            weight, bias = self.add_tensor(dense.weight), self.add_tensor(dense.bias)
            x = self.emit("Gemm", x, weight, bias, transB=1)
            x = self.activate(x, dense.activation)
            x = self.emit("LpNormalization", x, axis=1) if dense.l2_normalize else x
        x = self.emit("Reshape", x, self.add_ints(-1, *shape.feature_shape))
        return self.add_layers(x, shape.decoder, generator.decoder)


def build_proto(
    generator: Generator | AutoencoderGenerator, options: OnnxGraphOptions
) -> ModelProto:
    """Return a graph with a float32 input and output, and no metadata."""
    builder = _GraphBuilder(options)
    size: tuple[str | int, ...]
    if isinstance(generator, AutoencoderGenerator):
        size = (generator.shape.size,) * 2
        x = builder.crop_like(builder.add_autoencoder(INPUT_NAME, generator), INPUT_NAME)
    else:
        size, last = ("height", "width"), generator.layers[-1]
        x = builder.add_layers(INPUT_NAME, generator.layers, generator.weights)
        x = x if last.add == 0 or last.mask else builder.crop_like(x, INPUT_NAME)
    builder.emit("Clip", x, builder.add_scalar(0), builder.add_scalar(1))
    builder.nodes[-1].output[0] = OUTPUT_NAME
    source, result = (
        helper.make_tensor_value_info(name, TensorProto.FLOAT, ("batch", 3, *size))
        for name in (INPUT_NAME, OUTPUT_NAME)
    )
    proto = helper.make_model(
        helper.make_graph(builder.nodes, "generator", [source], [result], builder.tensors),
        producer_name=PRODUCER,
        ir_version=_IR_VERSION,
        opset_imports=[helper.make_opsetid("", OPSET)],
    )
    if options.half:  # in fp32 the unfolded kernels stay, so that the generator can be recovered
        drop_unused_tensors(proto)
    return proto


def drop_unused_tensors(proto: ModelProto) -> None:
    used = {name for node in proto.graph.node for name in node.input}
    for tensor in [tensor for tensor in proto.graph.initializer if tensor.name not in used]:
        proto.graph.initializer.remove(tensor)


def convert_io_to_uint8(proto: ModelProto) -> None:
    """Make one of our graphs take and return uint8 NHWC, unless it does already."""
    graph, builder = proto.graph, _GraphBuilder(OnnxGraphOptions(), "bytes.")
    source, result = graph.input[0], graph.output[0]
    if source.type.tensor_type.elem_type == TensorProto.UINT8:
        return
    # TensorRT takes uint8 only at the input and output, so cast before transposing.
    x = builder.emit("Cast", source.name, to=TensorProto.FLOAT)
    x = builder.emit("Transpose", x, perm=(0, 3, 1, 2))
    x = builder.emit("Div", x, builder.add_scalar(255))
    renamed = {source.name: x, result.name: "bytes.planes"}
    for node in graph.node:
        for names in (node.input, node.output):
            names[:] = [renamed.get(name, name) for name in names]
    builder.nodes += graph.node
    x = builder.emit("Mul", renamed[result.name], builder.add_scalar(255))
    x = builder.emit("Add", x, builder.add_scalar(0.5))
    builder.emit("Cast", builder.emit("Transpose", x, perm=(0, 2, 3, 1)), to=TensorProto.UINT8)
    builder.nodes[-1].output[0] = result.name
    axes = source.type.tensor_type.shape.dim
    batch, channels, *size = (axis.dim_param or axis.dim_value for axis in axes)
    input_info, output_info = (
        helper.make_tensor_value_info(name, TensorProto.UINT8, (batch, *size, channels))
        for name in (source.name, result.name)
    )
    tensors = [*graph.initializer, *builder.tensors]
    graph.CopyFrom(
        helper.make_graph(builder.nodes, graph.name, [input_info], [output_info], tensors)
    )


def finalize_proto(
    name: str,
    proto: ModelProto,
    layers: Sequence[Layer],
    pixels: PixelFormat,
    info: ModelInfo | None = None,
) -> OnnxModel:
    if pixels == "uint8":
        convert_io_to_uint8(proto)
    write_metadata(proto, layers, info)
    return parse_model(name, proto.SerializeToString())


def list_layers(generator: Generator | AutoencoderGenerator) -> tuple[Layer, ...]:
    return generator.layers if isinstance(generator, Generator) else ()


def build_model(
    name: str,
    generator: Generator | AutoencoderGenerator,
    pixels: PixelFormat = "float32",
    upsampling: Upsampling = "auto",
    *,
    info: ModelInfo | None = None,
    **options: Any,
) -> OnnxModel:
    """`options` holds any other fields of `OnnxGraphOptions`."""
    proto = build_proto(generator, OnnxGraphOptions(upsampling, **options))
    return finalize_proto(name, proto, list_layers(generator), pixels, info)
