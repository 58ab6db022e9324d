"""Norms: the operators, and algebra that recognizes any spelling of one in primitives."""

import itertools
import math
from dataclasses import replace

import numpy as np

from i2i.compiler import graph as operators
from i2i.compiler.importer.operation import Operation
from i2i.compiler.importer.values import (
    Constant,
    FeatureValue,
    Polynomial,
    Terms,
    Value,
    Vector,
    View,
    broadcast_to_channels,
    check_broadcast,
    get_weights,
    repeat_over_channels,
    to_float32,
)
from i2i.compiler.validation import require

_NOT_A_NORM = "a mean that is not part of an instance, group or layer norm"
_MAX_TERM_COUNT = 16
# Keys of `Polynomial.terms`.
_ONE, _X, _MEAN, _SQUARED_MEAN = (0, 0, 0, 0), (1, 0, 0, 0), (0, 1, 0, 0), (0, 2, 0, 0)
_MEAN_OF_SQUARE, _DEVIATION = (0, 0, 1, 0), (0, 0, 0, -1)
_SCALED_X, _SCALED_MEAN = (1, 0, 0, 1), (0, 1, 0, 1)


def _read_parameters(operation: Operation) -> tuple[FeatureValue, list[Vector], float]:
    """Return a norm's input, its other inputs by channel, and its epsilon."""
    value = operation.get_feature_value()
    require(value.axes.startswith("nc"), "an input whose second axis is not the channels")
    vectors = [
        repeat_over_channels(get_weights(constant), value.map_shape.channels)
        for constant in operation.inputs[1:]
    ]
    return value, vectors, operation.attributes.get("epsilon", 1e-5)


def convert_batch_norm(operation: Operation) -> Value:
    require(operation.output_count == 1, "the statistics of training mode")
    value, (gain, bias, mean, variance), epsilon = _read_parameters(operation)
    scale = gain / np.sqrt(variance + epsilon)
    return value.apply_affine(scale, bias - mean * scale)


def convert_instance_norm(operation: Operation) -> Value:
    """Converts a GroupNormalization too."""
    value, (gain, bias), epsilon = _read_parameters(operation)
    group_count = operation.attributes.get("num_groups", value.shape[1])
    require(group_count > 0 and value.shape[1] % group_count == 0, f"{group_count} groups")
    return _normalize(value, gain, bias, epsilon, value.map_shape.channels // group_count)


def _normalize(
    view: View, gain: Vector, bias: Vector, epsilon: float, group_size: int
) -> FeatureValue:
    vectors = (to_float32(vector, view.map_shape.channels) for vector in (gain, bias))
    value = FeatureValue(node=view.node, map_shape=view.map_shape, shape=view.shape, axes=view.axes)
    return value.apply(operators.InstanceNorm, *vectors, float(epsilon), group_size)


def convert_mean(operation: Operation) -> Value:
    """Converts a ReduceMean or a GlobalAveragePool."""
    view = operation.inputs[0]
    require(isinstance(view, View) and view.axes, _NOT_A_NORM)
    assert isinstance(view, View)
    indices = range(len(view.shape))
    reduced = {indices[axis] for axis in operation.get_list("axes", 1)} or {*indices}
    if operation.name == "GlobalAveragePool":
        reduced = {*indices[2:]}
    kept_axes = {view.axes[index] for index in indices if index not in reduced}
    is_noop = operation.attributes.get("noop_with_empty_axes")
    require(kept_axes <= {"n", "c"} and not is_noop, "axes other than the height and the width")
    shape = tuple(1 if index in reduced else view.shape[index] for index in indices)
    if not operation.attributes.get("keepdims", 1):
        shape = tuple(shape[index] for index in indices if index not in reduced)
    channel_count = view.map_shape.channels
    group_size = channel_count // math.prod(shape)
    if isinstance(view, Polynomial):
        require(view.group_size == group_size, _NOT_A_NORM)
        return replace(view, shape=shape, axes="", terms=_average_terms(view.terms, group_size))
    node, key = view.node, _MEAN
    is_product = isinstance(node, operators.Arithmetic) and node.operation == "multiply"
    if is_product and node.inputs[0] is node.inputs[1]:
        node, key = node.inputs[0], _MEAN_OF_SQUARE
    return Polynomial(
        node=node,
        map_shape=view.map_shape,
        shape=shape,
        axes="",
        terms={key: np.ones(channel_count)},
        group_size=group_size,
    )


def _collect_terms(pairs: list[tuple[tuple[int, ...], Vector]]) -> Terms:
    terms: dict[tuple[int, int, int, int], Vector] = {}
    for (x, mean, square, scale), coefficient in pairs:
        terms[x, mean, square, scale] = terms.get((x, mean, square, scale), 0) + coefficient
    require(len(terms) <= _MAX_TERM_COUNT, _NOT_A_NORM)
    return {key: coefficient for key, coefficient in terms.items() if coefficient.any()}


def _average_terms(terms: Terms, group_size: int) -> Terms:
    pairs: list[tuple[tuple[int, ...], Vector]] = []
    for (x, mean, square, scale), coefficient in terms.items():
        is_uniform = not np.ptp(coefficient.reshape(-1, group_size), 1).any()
        require(is_uniform and 0 <= x <= 2, _NOT_A_NORM)
        pairs.append(((0, mean + (x == 1), square + (x == 2), scale), coefficient))
    return _collect_terms(pairs)


def _lift(value: Value, polynomial: Polynomial) -> Terms:
    """Express the other operand of `polynomial` in the same feature map."""
    if isinstance(value, Constant):
        return {_ONE: broadcast_to_channels(value, polynomial)}
    if isinstance(value, Polynomial):
        is_same_norm = value.node is polynomial.node and value.group_size == polynomial.group_size
        require(is_same_norm and len({value.epsilon, polynomial.epsilon} - {None}) < 2, _NOT_A_NORM)
        return value.terms
    node, channel_count = value.node, value.map_shape.channels
    scale, shift = np.ones(channel_count), np.zeros(channel_count)
    while node is not polynomial.node:
        require(isinstance(node, operators.Affine), _NOT_A_NORM)
        assert isinstance(node, operators.Affine)
        scale, shift, node = scale * node.scale, shift + scale * node.shift, node.inputs[0]
    return {_X: scale, _ONE: shift}


def combine_polynomials(name: str, left: Value, right: Value) -> Value:
    """Apply Add, Sub, Mul or Div to operands of which at least one is a Polynomial."""
    polynomials = [value for value in (left, right) if isinstance(value, Polynomial)]
    first, second = (_lift(value, polynomials[0]) for value in (left, right))
    if name == "Div":
        second = _invert_terms(second)
    if name in ("Mul", "Div"):
        pairs = [
            (tuple(map(sum, zip(key, other_key, strict=True))), coefficient * other)
            for (key, coefficient), (other_key, other) in itertools.product(
                first.items(), second.items()
            )
        ]
    else:
        sign = -1 if name == "Sub" else 1
        pairs = [*first.items(), *((key, sign * other) for key, other in second.items())]
    views = [value for value in (left, right) if isinstance(value, View)]
    view = max(views, key=lambda value: len(value.axes))
    other = right if view is left else left
    if isinstance(other, View) and other.axes:
        require((other.shape, other.axes) == (view.shape, view.axes), _NOT_A_NORM)
    else:
        check_broadcast(other.shape, view)
    result = replace(
        polynomials[0],
        shape=np.broadcast_shapes(left.shape, right.shape),
        axes=view.axes,
        terms=_collect_terms(pairs),
        epsilon=polynomials[0].epsilon or polynomials[-1].epsilon,
    )
    return _recognize_norm(result) or result


def _recognize_norm(polynomial: Polynomial) -> FeatureValue | None:
    terms, epsilon = polynomial.terms, polynomial.epsilon
    if terms.keys() - {_ONE} != {_SCALED_X, _SCALED_MEAN} or epsilon is None:
        return None
    gain = terms[_SCALED_X]
    if not np.allclose(gain, -terms[_SCALED_MEAN], 1e-6, 0):
        return None
    return _normalize(polynomial, gain, terms.get(_ONE, 0 * gain), epsilon, polynomial.group_size)


def _invert_terms(terms: Terms) -> Terms:
    require(len(terms) == 1, _NOT_A_NORM)
    return _collect_terms([(tuple(-power for power in key), 1 / terms[key]) for key in terms])


def raise_polynomial(polynomial: Polynomial, exponent: float) -> Value:
    if exponent == 2:
        return combine_polynomials("Mul", polynomial, polynomial)
    require(exponent in (0.5, -0.5, -1), f"the exponent {exponent}")
    terms, epsilon = polynomial.terms, polynomial.epsilon
    if abs(exponent) == 0.5:  # of factor * (variance + epsilon)
        require(terms.keys() == {_MEAN_OF_SQUARE, _SQUARED_MEAN, _ONE}, _NOT_A_NORM)
        factor = terms[_MEAN_OF_SQUARE]
        epsilons = terms[_ONE] / factor
        is_variance = np.allclose(factor, -terms[_SQUARED_MEAN], 1e-9, 0)
        require(is_variance and np.allclose(epsilons, epsilons[0], 1e-6, 0), _NOT_A_NORM)
        terms, epsilon = {_DEVIATION: np.sqrt(factor)}, float(epsilons[0])
    terms = _invert_terms(terms) if exponent < 0 else terms
    return replace(polynomial, terms=terms, epsilon=epsilon)
