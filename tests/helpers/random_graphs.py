"""Seeded random ONNX graphs, of the operators and spellings that the importer accepts."""

import random
from typing import NamedTuple

import numpy as np
from onnx import TensorProto, helper, numpy_helper

OPSETS = (9, 10, 11, 13, 18)
_WIDTHS = (1, 3, 4, 8, 12, 17, 32, 48)
_COORDINATE_MODES = ("half_pixel", "pytorch_half_pixel", "asymmetric", "align_corners")
_NEAREST_MODES = ("floor", "ceil", "round_prefer_floor", "round_prefer_ceil")


class FeatureMap(NamedTuple):
    name: str
    channels: int
    stride: int


class GraphBuilder:
    def __init__(self, opset=17, seed=0):
        self.opset, self.nodes, self.tensors = opset, [], []
        self.rng, self._numpy_rng = random.Random(seed), np.random.default_rng(seed)

    def emit(self, operator, *inputs, **attributes):
        """`inputs` are names, or values of which floats become float32."""
        names = []
        for value in inputs:
            if not isinstance(value, str):
                array = np.asarray(value)
                array = array.astype(np.float32) if array.dtype.kind == "f" else array
                self.tensors.append(numpy_helper.from_array(array, f"k{len(self.tensors)}"))
            names.append(value if isinstance(value, str) else self.tensors[-1].name)
        self.nodes.append(helper.make_node(operator, names, [f"t{len(self.nodes)}"], **attributes))
        return self.nodes[-1].output[0]

    def emit_for_opset(self, first_opset, operator, x, parameters, **attributes):
        """`parameters` are attributes before `first_opset`, and inputs from then on."""
        if self.opset < first_opset:
            return self.emit(operator, x, **parameters, **attributes)
        return self.emit(operator, x, *parameters.values(), **attributes)

    def sample_normal(self, *shape):
        return self._numpy_rng.standard_normal(shape)

    def sample_weights(self, *shape):
        return self.sample_normal(*shape) / np.prod(shape[1:]) ** 0.5

    def serialize(self, output, shape=(1, 3, "height", "width")):
        values = [
            [helper.make_tensor_value_info(n, TensorProto.FLOAT, shape)] for n in ("x", output)
        ]
        graph = helper.make_graph(self.nodes, "graph", *values, self.tensors)
        opsets = [helper.make_opsetid("", self.opset)]
        return helper.make_model(graph, ir_version=8, opset_imports=opsets).SerializeToString()

    def add_convolution(self, x, channels=None, stride=1, size=None):
        rng, dilation = self.rng, self.rng.choice([1, 1, 1, 2])
        window = [size or rng.choice([1, 2, 3, 3, 3, 4, 5, 6, 7, 9])] * 2
        window[rng.randrange(2)] = 1 if rng.random() < 0.1 else window[0]
        channels = channels or rng.choice([*_WIDTHS, x.channels])
        group = rng.choice([1, 1, np.gcd(channels, x.channels).item()])
        slack = rng.randrange(stride)  # the last pixel of padding that a stride never reaches
        totals = [max(dilation * (size - 1) - slack, 0) for size in window]
        starts = [total // 2 for total in totals]
        if window[0] == window[1] and rng.random() < 0.2:
            starts = [rng.randint(0, min(totals))] * 2
        if (starts[0] - starts[1]) % dilation:
            return self.add_convolution(x, channels, stride, size)
        (top, left), (bottom, right) = starts, np.subtract(totals, starts).tolist()
        name, pads = x.name, [top, left, bottom, right]
        if mode := rng.choice([None, "constant", "edge", "reflect"]):
            parameters = {"pads": [0, 0, top, left, 0, 0, bottom, right]}
            name, pads = self.emit_for_opset(11, "Pad", name, parameters, mode=mode), [0] * 4
        weights = self.sample_weights(channels, x.channels // group, *window)
        bias = [self.sample_normal(channels) * 0.3] * rng.randrange(2)
        geometry = {"strides": [stride] * 2, "dilations": [dilation] * 2, "pads": pads}
        name = self.emit("Conv", name, weights, *bias, group=group, **geometry)
        return FeatureMap(name, channels, x.stride * stride)

    def add_resize(self, x, factor):
        rng, scales = self.rng, [1.0, 1.0, factor, factor]
        mode = rng.choice(["nearest", "linear"])
        if self.opset < 10 and factor < 1:
            name = self.emit("AveragePool", x.name, kernel_shape=[2, 2], strides=[2, 2])
        elif self.opset < 11:
            name = self.emit("Upsample" if self.opset == 9 else "Resize", x.name, scales, mode=mode)
        else:
            modes = {
                "coordinate_transformation_mode": rng.choice(_COORDINATE_MODES),
                "nearest_mode": rng.choice(_NEAREST_MODES),
            }
            parameters = [scales]
            if rng.random() < 0.5:
                shape = self.emit("Cast", self.emit("Shape", x.name), to=TensorProto.FLOAT)
                sizes = self.emit("Cast", self.emit("Mul", shape, scales), to=TensorProto.INT64)
                parameters = [np.empty(0) if self.opset < 13 else "", sizes]
            name = self.emit("Resize", x.name, np.empty(0), *parameters, mode=mode, **modes)
        return x._replace(name=name, stride=round(x.stride / factor))

    def add_upsampling(self, x):
        rng, channels = self.rng, self.rng.choice(_WIDTHS)
        match rng.randrange(5):
            case 0:
                size = rng.choice([2, 3, 4, 5, 6])
                before = rng.choice([(size - 2) // 2, (size - 1) // 2])
                weights = self.sample_weights(channels, x.channels, size, size).swapaxes(0, 1)
                geometry = {"strides": [2, 2], "pads": [before] * 2 + [(size - 1) // 2] * 2}
                output_padding = [before + (size - 1) // 2 + 2 - size] * 2
                name = self.emit(
                    "ConvTranspose", x.name, weights * 2, output_padding=output_padding, **geometry
                )
            case 1:
                x = self.add_convolution(x, 4 * channels)
                x = self.add_activation(x) if rng.random() < 0.3 else x
                mode = {"mode": rng.choice(["CRD", "DCR"])} if self.opset >= 11 else {}
                name = self.emit("DepthToSpace", x.name, blocksize=2, **mode)
            case 2:
                return self.add_resize(x, 2.0)
            case _:
                return self.add_convolution(self.add_resize(x, 2.0), size=3)
        return FeatureMap(name, channels, x.stride // 2)

    def add_norm(self, x):
        emit, rng, name = self.emit, self.rng, x.name
        gain, bias, mean = self.sample_normal(3, x.channels) * 0.2 + [[1], [0], [0]]
        epsilon = rng.choice([1e-3, 1e-2])  # with less, a constant channel amplifies rounding
        match rng.randrange(5):
            case 0:
                name = emit("BatchNormalization", name, gain, bias, mean, gain**2, epsilon=epsilon)
                return x._replace(name=name)
            case 1:
                return x._replace(
                    name=emit("InstanceNormalization", name, gain, bias, epsilon=epsilon)
                )
            case 2:
                ones = np.ones(rng.choice([n for n in (1, 2, 4) if x.channels % n == 0]))
                groups = emit("Reshape", name, [0, len(ones), -1])
                groups = emit("InstanceNormalization", groups, ones, ones / 4, epsilon=epsilon)
                name = emit("Reshape", groups, emit("Shape", name))
            case spelling:
                axes = {"axes": rng.choice([[2, 3], [1, -2, -1] if self.opset > 10 else [1, 2, 3]])}
                average = self.emit_for_opset(18, "ReduceMean", name, axes)
                deviation = emit("Sub", name, average)
                square = emit("Pow", deviation if spelling == 3 else name, 2.0)
                variance = self.emit_for_opset(18, "ReduceMean", square, axes)
                if spelling == 4:
                    variance = emit("Sub", variance, emit("Mul", average, average))
                name = emit("Div", deviation, emit("Sqrt", emit("Add", variance, epsilon)))
        name = emit("Add", emit("Mul", gain[:, None, None], name), bias[:, None, None])
        return x._replace(name=name)

    def add_activation(self, x):
        operator = self.rng.choice(
            ["Relu", "LeakyRelu", "PRelu", "Clip", "Sigmoid", "Tanh", "HardSigmoid", "Selu", "Abs"]
        )
        if operator == "Clip":
            return x._replace(
                name=self.emit_for_opset(11, "Clip", x.name, {"min": -0.5, "max": 1.5})
            )
        slopes = [self.sample_normal(x.channels, 1, 1)] if operator == "PRelu" else []
        alpha = {"alpha": self.rng.choice([0.1, 1.5])} if operator == "LeakyRelu" else {}
        return x._replace(name=self.emit(operator, x.name, *slopes, **alpha))

    def add_merge(self, x, other):
        operator = self.rng.choice(["Add", "Add", "Sub", "Mul", "Div", "Max", "Concat", "Concat"])
        if operator != "Concat" and other.channels != x.channels:
            x = self.add_convolution(x, self.rng.choice([other.channels, other.channels, 1]))
        first, second = self.rng.sample([x.name, other.name], 2)
        if operator == "Concat":
            name = self.emit("Concat", first, second, axis=1)
            return x._replace(name=name, channels=x.channels + other.channels)
        if operator in ("Mul", "Div"):  # the divisor is away from zero, except in the padding
            second = self.emit("Add", self.emit("Tanh", second), 1.5)
        return other._replace(name=self.emit(operator, first, second))


def make_random_graph(seed):
    """Return an ONNX file, its pixel range and its layout."""
    builder = GraphBuilder(OPSETS[seed % len(OPSETS)], seed)
    rng, emit = builder.rng, builder.emit
    pixel_range = rng.choice(["0..1", "-1..1", "0..255"])
    layout = rng.choice(["nchw", "nchw", "nhwc", "nhwc-bgr"])
    low, high = map(float, pixel_range.split(".."))
    name = "x" if layout == "nchw" else emit("Transpose", "x", perm=[0, 3, 1, 2])
    x = FeatureMap(emit("Div", name, high), 3, 1)
    maps = [x]
    strides = rng.choice([[1, 1, 1], [1, 2, 2, 1], [2, 4, 2, 1], [1, 2, 4, 4, 2, 1]])
    for stride in strides:
        if stride < x.stride:
            x = builder.add_upsampling(x)
        elif stride > x.stride and rng.random() < 0.2:
            x = builder.add_resize(x, 0.5)
        else:
            x = builder.add_convolution(x, stride=stride // x.stride)
        steps = [builder.add_norm, builder.add_activation, builder.add_merge]
        for step in steps if rng.random() < 0.6 else rng.choices(steps, k=3):
            others = [other for other in maps if other.stride == stride]
            if rng.random() < 0.6 and (others or step is not steps[2]):
                maps.append(x)
                x = step(x, rng.choice(others)) if step is steps[2] else step(x)
        maps.append(x)
    x = builder.add_convolution(x, 3)
    name = emit("Add", x.name, maps[0].name) if rng.random() < 0.3 else x.name
    name = emit("Tanh", emit("Mul", name, 0.5)) if rng.random() < 0.5 else emit("Mul", name, 0.4)
    name = emit("Add", emit("Mul", name, (high - low) / 2), (high + low) / 2)
    if layout == "nchw":
        return builder.serialize(name), pixel_range, layout
    name = emit("Transpose", name, perm=[0, 2, 3, 1])
    return builder.serialize(name, (1, "height", "width", 3)), pixel_range, layout
