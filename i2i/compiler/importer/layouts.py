"""The operators that rearrange axes or channels."""

import itertools
import math
from dataclasses import replace

import numpy as np
from onnx import TensorProto

from i2i.compiler import graph as operators
from i2i.compiler.importer.folding import compute_reshaped_shape, get_slices
from i2i.compiler.importer.operation import Operation
from i2i.compiler.importer.spatial import select_channels, shuffle_pixels
from i2i.compiler.importer.values import Constant, FeatureValue, Value, View
from i2i.compiler.validation import require

_PIXEL_SHUFFLE_PERMUTATION = [0, 1, 4, 2, 5, 3]
_UNBOUNDED_END = 2**31 - 1
_NOT_CHANNELS = "an axis other than the channels"


def convert_identity(operation: Operation) -> Value:
    """Converts Identity, Dropout and Cast."""
    result_type = operation.attributes.get("to", TensorProto.FLOAT)
    require(result_type in (TensorProto.FLOAT, TensorProto.DOUBLE), "a type other than float32")
    require(not any(operation.get_list("training_mode", 2)), "training_mode")
    assert operation.inputs[0]
    return operation.inputs[0]


def convert_transpose(operation: Operation) -> Value:
    view = operation.inputs[0]
    assert view and not isinstance(view, Constant)
    permutation = operation.attributes.get("perm", [*reversed(range(len(view.shape)))])
    require(sorted(permutation) == [*range(len(view.shape))], f"the permutation {permutation}")
    shape = tuple(view.shape[axis] for axis in permutation)
    if "r" not in view.axes:
        axes = "".join(view.axes[axis] for axis in permutation) if view.axes else ""
        return replace(view, shape=shape, axes=axes)
    height, width, channel_count = view.map_shape
    is_shuffle = view.shape == (1, channel_count / 4, 2, 2, height, width)
    require(is_shuffle and permutation == _PIXEL_SHUFFLE_PERMUTATION, "an input that was reshaped")
    return replace(shuffle_pixels(operation.get_feature_value()), shape=shape, axes=view.axes)


def convert_reshape(operation: Operation) -> Value:
    """Converts Reshape, Squeeze and Unsqueeze."""
    view = operation.inputs[0]
    require(isinstance(view, View), "a shape that is not constant")
    assert view and not isinstance(view, Constant)
    shape, cause = compute_reshaped_shape(operation, view.shape), "a shape that mixes up the axes"
    if shape == view.shape:
        return view
    if not view.axes:
        require(math.prod(shape) == max(shape, default=1), cause)
        return replace(view, shape=shape)
    height, width, channel_count = view.map_shape
    require(view.axes == "nchw" or "r" in view.axes, cause)
    if shape == (1, channel_count, height, width):
        return replace(view, shape=shape, axes="nchw")
    require(len(shape) > 2 and shape[0] == 1 and channel_count % shape[1] == 0, cause)
    return replace(view, shape=shape, axes="nc".ljust(len(shape), "r"))


def _get_channel_input(operation: Operation, index: int = 0) -> FeatureValue:
    """Return an input whose channels are the operator's `axis`."""
    value = operation.get_unshaped_value(index)
    require(value.axes[operation.attributes.get("axis", 0)] == "c", _NOT_CHANNELS)
    return value


def convert_concat(operation: Operation) -> Value:
    result, *others = (_get_channel_input(operation, n) for n in range(len(operation.inputs)))
    for value in others:
        require(value.axes == result.axes, "inputs in different layouts")
        require(value.map_shape[:2] == result.map_shape[:2], "inputs of different sizes")
        channel_count = result.map_shape.channels + value.map_shape.channels
        node = operators.Concat((value.node, result.node))
        result = FeatureValue.from_node(
            node, value.map_shape._replace(channels=channel_count), value.axes
        )
    return result


def convert_gather(operation: Operation) -> Value:
    value, indices = _get_channel_input(operation), operation.inputs[1]
    require(indices and len(indices.shape) == 1, "indices that are not a vector")
    return select_channels(value, operation.get_list("indices", 1), operation.budget)


def convert_slice(operation: Operation) -> Value:
    value, ends = operation.get_unshaped_value(), operation.get_input(2)
    # A constant end would crop a larger image, though it spares this one.
    has_relative_ends = isinstance(ends, Constant) and ends.depends_on_size
    slices = dict(zip(value.axes, get_slices(operation, 4), strict=True))
    for axis, size in zip(value.axes, value.shape, strict=True):
        indices = range(size if has_relative_ends or axis == "n" else _UNBOUNDED_END)
        require(axis == "c" or indices[slices[axis]] == indices, _NOT_CHANNELS)
    channels = np.arange(value.map_shape.channels)[slices["c"]]
    return select_channels(value, channels, operation.budget)


def convert_split(operation: Operation) -> list[Value]:
    value, count = _get_channel_input(operation), operation.output_count
    channels = np.arange(value.map_shape.channels)
    sizes = operation.get_list("split", 1) or [math.ceil(len(channels) / count)] * count
    bounds = itertools.pairwise([0, *itertools.accumulate(sizes)])
    return [select_channels(value, channels[start:end], operation.budget) for start, end in bounds]
