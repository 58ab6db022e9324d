"""One ONNX node with its operands, in a form that is the same for every opset."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from i2i.compiler.importer.values import Constant, FeatureValue, Value
from i2i.compiler.validation import require

_MAX_ELEMENT_COUNT = 2**27


class ElementBudget:
    """Bounds the arrays of one import, because a small file can describe huge ones."""

    def __init__(self) -> None:
        self._element_count = 0

    def charge(self, element_count: int) -> None:
        self._element_count += max(element_count, 0)
        require(
            self._element_count <= _MAX_ELEMENT_COUNT,
            "arrays that take too much memory",
        )


@dataclass(frozen=True)
class Operation:
    name: str
    inputs: Sequence[Value | None]  # None for an omitted one
    attributes: Mapping[str, Any]
    output_count: int
    opset: int
    budget: ElementBudget

    def get_input(self, index: int) -> Value | None:
        return self.inputs[index] if index < len(self.inputs) else None

    def get_list(self, name: str, index: int) -> list[Any]:
        """Return a parameter that is the attribute `name` in old opsets, or the input `index`."""
        if name in self.attributes:
            return list(np.ravel(self.attributes[name]).tolist())
        if (value := self.get_input(index)) is None:
            return []
        require(isinstance(value, Constant), f"`{name}` that is not constant")
        assert isinstance(value, Constant)
        require(value.array.size <= 4096, f"{value.array.size} values for `{name}`")
        return list(value.array.ravel().tolist())

    def get_feature_value(self, index: int = 0, axes: str | None = None) -> FeatureValue:
        """Return an input that must be a feature map, with `axes` if that is given."""
        value = self.get_input(index)
        require(not isinstance(value, Constant | None), "a constant in place of a feature map")
        require(isinstance(value, FeatureValue), "an input with a mean that is not part of a norm")
        assert isinstance(value, FeatureValue)
        require(axes in (None, value.axes), f"an input that is not {(axes or '').upper()}")
        return value

    def get_unshaped_value(self, index: int = 0) -> FeatureValue:
        """Return a feature map whose axes are N, C, H and W in some order."""
        value = self.get_feature_value(index)
        require("h" in value.axes, "an input that was reshaped")
        return value
