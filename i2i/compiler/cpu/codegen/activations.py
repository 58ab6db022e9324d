"""The activation functions, on float vectors."""

import math
from collections.abc import Callable

from i2i.compiler.cpu.codegen.ir import F32, I32, Operand, Value, clamp, maximum, minimum, select
from i2i.compiler.graph import ActivationFunction, Clip, LeakyRelu
from i2i.model.layers import LEAKY_SLOPE, SELU_ALPHA, SELU_SCALE

# The coefficients of 2 ** x on [-0.5, 0.5], highest power first. The error is below 2e-7.
_EXP2 = (1.3264727e-3, 9.6715129e-3, 5.5507336e-2, 2.4022242e-1, 6.9314698e-1, 1.0)
_MAX_EXPONENT = 40.0
# Adding this rounds to an integer, and leaves it in the low bits with the exponent's bias.
_ROUNDING_CONSTANT = 1.5 * 2**23 + 127


def _compute_exp(value: Value, factor: float = 1) -> Value:
    """Return factor * e ** value, for `value` up to `_MAX_EXPONENT`."""
    power = maximum(value, -_MAX_EXPONENT) * math.log2(math.e)
    biased = power + _ROUNDING_CONSTANT
    fraction = power - (biased - _ROUNDING_CONSTANT)
    # Estrin's scheme has a shorter dependency chain than Horner's.
    high, middle, low = (
        fraction * (_EXP2[index] * factor) + _EXP2[index + 1] * factor for index in (0, 2, 4)
    )
    square = fraction * fraction
    power_of_two = (biased.reinterpret(I32) << 23).reinterpret(F32)
    return ((high * square + middle) * square + low) * power_of_two


def _compute_selu(value: Value) -> Value:
    negative = _compute_exp(value, SELU_SCALE * SELU_ALPHA) - SELU_SCALE * SELU_ALPHA
    return select(value > 0, value * SELU_SCALE, negative)


def _compute_sigmoid(value: Value, factor: float = 1) -> Value:
    """Return the sigmoid of factor * value."""
    return 1 / (1 + _compute_exp(minimum(value * -factor, _MAX_EXPONENT)))


_NAMED_FUNCTIONS: dict[str, Callable[[Value], Value]] = {
    "none": lambda value: value,
    "relu": lambda value: maximum(value, 0),
    "leaky": lambda value: maximum(value, value * LEAKY_SLOPE),
    "selu": _compute_selu,
    "tanh": lambda value: _compute_sigmoid(value, 2),
    "signed_tanh": lambda value: _compute_sigmoid(value, 2) * 2 - 1,
    "sigmoid": _compute_sigmoid,
}


def apply_slope(value: Value, slope: Operand) -> Value:
    return select(value > 0, value, value * slope)


def apply_activation(function: ActivationFunction, value: Value) -> Value:
    match function:
        case LeakyRelu(slope):
            return maximum(value, value * slope) if slope <= 1 else minimum(value, value * slope)
        case Clip(low, high):
            return clamp(value, low, high)
    return _NAMED_FUNCTIONS[function](value)
