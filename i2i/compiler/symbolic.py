"""Symbolic integers, so that a memory plan is computed once for all image sizes."""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

type Size = Any  # an int, or a symbol that overloads its arithmetic

_OPERATIONS: dict[str, Callable[[int, int], int]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.floordiv,  # the same as in C, because no dividend is negative
    "maximum": max,
    "minimum": min,
}


@dataclass(frozen=True, eq=False)
class Symbol:
    """Passes each operation to `record`, which returns the symbol of the result."""

    name: str
    record: Callable[[str, Size, Size], "Symbol"]

    def __str__(self) -> str:
        return self.name

    def __add__(self, other: Size) -> "Symbol":
        return self if other == 0 else self.record("+", self, other)

    def __sub__(self, other: Size) -> "Symbol":
        return self if other == 0 else self.record("-", self, other)

    def __mul__(self, other: Size) -> "Symbol":
        return self if other == 1 else self.record("*", self, other)

    def __floordiv__(self, other: Size) -> "Symbol":
        return self if other == 1 else self.record("/", self, other)

    __radd__, __rmul__ = __add__, __mul__


def _apply(operation: str, left: Size, right: Size) -> Size:
    symbol = next((size for size in (left, right) if isinstance(size, Symbol)), None)
    return symbol.record(operation, left, right) if symbol else _OPERATIONS[operation](left, right)


def maximum(left: Size, right: Size) -> Size:
    return _apply("maximum", left, right)


def minimum(left: Size, right: Size) -> Size:
    return _apply("minimum", left, right)


def ceil_divide(dividend: Size, divisor: Size) -> Size:
    return (dividend + (divisor - 1)) // divisor


def round_up(value: Size, multiple: Size) -> Size:
    return ceil_divide(value, multiple) * multiple


class ShapeProgram:
    """Records arithmetic on its `parameters` once, and evaluates it for any of their values."""

    def __init__(self, *names: str) -> None:
        self.parameters = [Symbol(name, self._record) for name in names]
        self._indices: dict[Size, int] = {size: index for index, size in enumerate(self.parameters)}
        self._results: dict[tuple[str, int, int], Symbol] = {}
        self._instructions: list[tuple[int, Callable[[int, int], int], int, int]] = []

    def get_index(self, size: Size) -> int:
        """Return the index of `size` in the result of `evaluate`."""
        return self._indices.setdefault(size, len(self._indices))

    def evaluate(self, *arguments: int) -> NDArray[np.int64]:
        values = [*self._indices]  # constants stay, and every symbol is overwritten
        values[: len(self.parameters)] = arguments
        for index, operation, left, right in self._instructions:
            values[index] = operation(values[left], values[right])
        return np.array(values, np.int64)

    def _record(self, operation: str, left: Size, right: Size) -> Symbol:
        if (key := (operation, self.get_index(left), self.get_index(right))) not in self._results:
            result = self._results[key] = Symbol(operation, self._record)
            self._instructions.append((self.get_index(result), _OPERATIONS[operation], *key[1:]))
        return self._results[key]
