"""Arithmetic and activations."""

import functools
from dataclasses import replace

import numpy as np

from i2i.compiler import graph as operators
from i2i.compiler.graph import ActivationFunction, BinaryOperation, Clip, LeakyRelu
from i2i.compiler.importer.norms import combine_polynomials, raise_polynomial
from i2i.compiler.importer.operation import Operation
from i2i.compiler.importer.spatial import select_channels
from i2i.compiler.importer.values import (
    Constant,
    FeatureValue,
    Polynomial,
    Value,
    broadcast_to_channels,
    get_weights,
    to_float32,
)
from i2i.compiler.validation import require
from i2i.model.layers import SELU_ALPHA, SELU_SCALE

_MAX_FLOAT = float(np.finfo(np.float32).max)
_OPERATIONS: dict[str, BinaryOperation] = {
    "Mul": "multiply",
    "Div": "divide",
    "Max": "maximum",
    "Min": "minimum",
}
_FUNCTIONS: dict[str, ActivationFunction] = {
    "Relu": "relu",
    "Sigmoid": "sigmoid",
    "Tanh": "signed_tanh",
    "Abs": LeakyRelu(-1),
}
_EXPONENTS = {"Sqrt": 0.5, "Reciprocal": -1}


def convert_arithmetic(operation: Operation) -> Value:
    """Converts Add, Sum, Sub, Neg, Mul, Div, Max and Min."""
    operands = [value for value in operation.inputs if value]
    if operation.name == "Neg":
        return _combine(replace(operation, name="Mul"), operands[0], Constant(np.array(-1.0)))
    operation = replace(operation, name="Add") if operation.name == "Sum" else operation
    return functools.reduce(functools.partial(_combine, operation), operands)


def _combine(operation: Operation, left: Value, right: Value) -> Value:
    name = operation.name
    if isinstance(left, Polynomial) or isinstance(right, Polynomial):
        require(name not in ("Max", "Min"), "an input with a mean that is not part of a norm")
        return combine_polynomials(name, left, right)
    if name == "Sub" and isinstance(right, FeatureValue):
        name, right = "Add", right.apply_affine(-1, 0)
    if isinstance(left, Constant) and name != "Div":
        left, right = right, left
    if isinstance(right, Constant):
        require(isinstance(left, FeatureValue), "only constant inputs")
        assert isinstance(left, FeatureValue)
        vector = broadcast_to_channels(right, left)
        if name in ("Add", "Sub"):
            return left.apply_affine(1, vector if name == "Add" else -vector)
        if name in ("Mul", "Div"):
            return left.apply_affine(vector if name == "Mul" else 1 / vector, 0)
        if not np.ptp(vector):
            bounds = (vector[0], _MAX_FLOAT) if name == "Max" else (-_MAX_FLOAT, vector[0])
            return _clip(left, *bounds)
        right = left.apply_affine(0, vector)
    elif isinstance(left, Constant):
        left = right.apply_affine(0, broadcast_to_channels(left, right))
    require(left.axes == right.axes, "inputs in different layouts")
    channel_count = max(left.map_shape.channels, right.map_shape.channels)
    left, right = (  # a mask of one channel is broadcast
        select_channels(value, [0] * channel_count, operation.budget)
        if value.map_shape.channels == 1 and "h" in value.axes
        else value
        for value in (left, right)
    )
    require(left.shape == right.shape, "inputs of different shapes")
    inputs = (left.node, right.node)
    node = (
        operators.Add(inputs) if name == "Add" else operators.Arithmetic(inputs, _OPERATIONS[name])
    )
    return replace(left, node=node)


def convert_power(operation: Operation) -> Value:
    """Converts Pow, Sqrt and Reciprocal."""
    exponent = _EXPONENTS.get(operation.name) or get_weights(operation.get_input(1)).item()
    if isinstance(base := operation.inputs[0], Polynomial):
        return raise_polynomial(base, exponent)
    value = operation.get_feature_value()
    require(exponent in (2, -1), f"the exponent {exponent} outside a norm")
    if exponent == 2:
        return _combine(replace(operation, name="Mul"), value, value)
    return _combine(replace(operation, name="Div"), Constant(np.array(1.0)), value)


def _clip(value: FeatureValue, low: float, high: float) -> FeatureValue:
    low, high = np.clip([low, high], -_MAX_FLOAT, _MAX_FLOAT).tolist()
    return value.apply(operators.Activate, Clip(low, high))


def convert_activation(operation: Operation) -> Value:
    value, attributes = operation.get_feature_value(), operation.attributes
    match operation.name:
        case "LeakyRelu":
            return value.apply(operators.Activate, LeakyRelu(float(attributes.get("alpha", 0.01))))
        case "PRelu":
            slopes = broadcast_to_channels(Constant(get_weights(operation.get_input(1))), value)
            if not np.ptp(slopes):
                return value.apply(operators.Activate, LeakyRelu(float(slopes[0])))
            return value.apply(operators.Prelu, to_float32(slopes, len(slopes)))
        case "Clip":
            for bound in filter(None, operation.inputs[1:]):
                get_weights(bound)
            (low,) = operation.get_list("min", 1) or [-_MAX_FLOAT]
            (high,) = operation.get_list("max", 2) or [_MAX_FLOAT]
            return _clip(value, low, high)
        case "HardSigmoid":
            slope, offset = attributes.get("alpha", 0.2), attributes.get("beta", 0.5)
            return _clip(value.apply_affine(slope, offset), 0, 1)
        case "HardSwish":
            gate = _clip(value.apply_affine(1 / 6, 0.5), 0, 1)
            return _combine(replace(operation, name="Mul"), value, gate)
        case "Selu":
            parameters = attributes.get("alpha", SELU_ALPHA), attributes.get("gamma", SELU_SCALE)
            require(np.allclose(parameters, (SELU_ALPHA, SELU_SCALE)), "its own alpha or gamma")
            return value.apply(operators.Activate, "selu")
    return value.apply(operators.Activate, _FUNCTIONS[operation.name])
