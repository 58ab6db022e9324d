"""Constant folding, mostly of the arithmetic that exporters emit for shapes and pads."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import helper

from i2i.compiler.importer.operation import Operation
from i2i.compiler.importer.values import Constant
from i2i.compiler.validation import require

_FOLDED_ELEMENT_COST = 8  # against that of a weight, which the file has to store


def _divide(left: NDArray[Any], right: NDArray[Any]) -> Any:
    return (left / right).astype(left.dtype)  # integers truncate towards zero


_ELEMENTWISE: dict[str, Callable[..., Any]] = {
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Div": _divide,
    "Pow": np.power,
    "Equal": np.equal,
    "Where": np.where,
    "Neg": np.negative,
    "Floor": np.floor,
    "Ceil": np.ceil,
    "Sqrt": np.sqrt,
    "Reciprocal": np.reciprocal,
}
RESHAPING_OPERATORS = ("Reshape", "Squeeze", "Unsqueeze")
FOLDED_OPERATORS = {
    *_ELEMENTWISE,
    *RESHAPING_OPERATORS,
    *("Constant", "ConstantOfShape", "Shape", "Identity", "Cast", "Transpose", "Expand", "Mod"),
    *("Concat", "Gather", "Slice"),
}


def compute_reshaped_shape(operation: Operation, shape: tuple[int, ...]) -> tuple[int, ...]:
    """Return the result's shape for one of `RESHAPING_OPERATORS`."""
    placeholder = np.broadcast_to(np.False_, shape)  # it and its views take no memory
    if operation.name == "Reshape":
        sizes = operation.get_list("shape", 1)
        return tuple(placeholder.reshape([n or shape[i] for i, n in enumerate(sizes)]).shape)
    axes = tuple(operation.get_list("axes", 1))
    if operation.name == "Squeeze":
        return tuple(placeholder.squeeze(axes or None).shape)
    return tuple(np.expand_dims(placeholder, axes).shape)


def get_slices(operation: Operation, rank: int) -> list[slice]:
    """Return the parameters of a Slice for each axis."""
    starts, ends = operation.get_list("starts", 1), operation.get_list("ends", 2)
    axes = operation.get_list("axes", 3) or range(len(starts))
    steps = operation.get_list("steps", 4) or [1] * len(starts)
    slices = [slice(None)] * rank
    for axis, *bounds in zip(axes, starts, ends, steps, strict=True):
        slices[axis] = slice(*bounds)
    return slices


def can_fold(operation: Operation) -> bool:
    is_constant = all(isinstance(value, Constant | None) for value in operation.inputs)
    return operation.name == "Shape" or (is_constant and operation.name in FOLDED_OPERATORS)


def fold_constant(operation: Operation) -> Constant:
    if operation.name == "Shape":
        assert operation.inputs[0]
        axes = slice(operation.attributes.get("start"), operation.attributes.get("end"))
        is_weight = (
            isinstance(source := operation.inputs[0], Constant) and not source.depends_on_size
        )
        return Constant(np.array(source.shape[axes], np.int64), not is_weight)
    constants = [value for value in operation.inputs if isinstance(value, Constant)]
    array = np.asarray(_evaluate(operation, [constant.array for constant in constants]))
    return Constant(array, any(constant.depends_on_size for constant in constants))


def _evaluate(operation: Operation, arrays: list[NDArray[Any]]) -> Any:
    def charge(element_count: int) -> None:
        operation.budget.charge(element_count * _FOLDED_ELEMENT_COST)

    attributes = operation.attributes
    match operation.name:
        case "Constant":
            (value,) = attributes.values()
            require(np.asarray(value).dtype.kind in "biuf", "a value that is not numeric")
            return value
        case "ConstantOfShape":
            charge(math.prod(shape := operation.get_list("shape", 0)))
            return np.full(shape, np.ravel(attributes.get("value", np.float32(0)))[0])
        case "Identity":
            return arrays[0]
        case "Transpose":
            return arrays[0].transpose(attributes.get("perm"))
        case "Slice":
            return arrays[0][*get_slices(operation, arrays[0].ndim)]
        case "Cast":
            charge(arrays[0].size)
            dtype = helper.tensor_dtype_to_np_dtype(attributes["to"])
            require(dtype.kind in "biuf", f"the type {dtype}")
            return arrays[0].astype(dtype)
        case "Concat":
            charge(sum(array.size for array in arrays))
            return np.concatenate(arrays, attributes["axis"])
        case "Gather":
            axis = attributes.get("axis", 0)
            charge(arrays[0].size // arrays[0].shape[axis] * arrays[1].size)
            return arrays[0].take(arrays[1], axis)
        case "Expand":
            shape = [*np.broadcast_shapes(arrays[0].shape, operation.get_list("shape", 1))]
            charge(math.prod(shape))
            return np.broadcast_to(arrays[0], shape)
        case name if name in RESHAPING_OPERATORS:
            charge(arrays[0].size)
            return arrays[0].reshape(compute_reshaped_shape(operation, arrays[0].shape))
    charge(math.prod(np.broadcast_shapes(*(array.shape for array in arrays))))
    if operation.name == "Mod":
        return (np.fmod if attributes.get("fmod") else np.mod)(arrays[0], arrays[1])
    return _ELEMENTWISE[operation.name](*arrays)
