"""A convolution as an input transform, one matrix product per point, and an output transform.

Along an axis, a strided or transposed convolution decomposes into filters of stride 1. Winograd's
F(m, r) computes m outputs of an r-tap filter with m + r - 1 multiplications (Lavin and Gray, 2016).
With m = 1 or r = 1 the transforms only gather inputs and add products.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from i2i.model.layers import FloatArray

type Values = Sequence[Any]  # NumPy arrays or IR values

_ROOTS = (1.0, 2.0, 0.5)
MAX_POINT_COUNT = 2 * len(_ROOTS) + 2


class _Filter:
    """F(m, r) on the points +-root for each root, infinity, and 0 if their count is even."""

    def __init__(self, output_count: int, tap_count: int) -> None:
        self._output_count, self._tap_count = output_count, tap_count
        self.point_count = output_count + tap_count - 1
        self._is_identity = 1 in (output_count, tap_count)
        self._has_zero = self.point_count % 2 == 0
        self._roots = _ROOTS[: (self.point_count - 1) // 2]

    def compute_weight_matrix(self) -> NDArray[np.float64]:
        """Return [points, taps]."""
        if self._is_identity:
            return np.tile(np.eye(self._tap_count), (self._output_count, 1))
        points = [sign * root for root in self._roots for sign in (1, -1)] + [0.0] * self._has_zero
        rows = [
            point ** np.arange(self._tap_count)
            / math.prod(point - other for other in points if other != point)
            for point in points
        ]
        return np.array([*rows, np.eye(self._tap_count)[-1]])

    def transform_inputs(self, inputs: Values) -> Values:
        if self._is_identity:
            return inputs

        # In this factored form, a constant input gives exact zeros at every point but 1.
        @functools.cache
        def apply_factors(roots: tuple[float, ...], offset: int) -> Any:
            """Correlate `inputs[offset:]` with the product of (x^2 - root^2) over `roots`."""
            if not roots:
                return inputs[offset]
            shifted = apply_factors(roots[:-1], offset + 2)
            return shifted - apply_factors(roots[:-1], offset) * roots[-1] ** 2

        offset, points = int(self._has_zero), []
        for root in self._roots:
            others = tuple(other for other in self._roots if other != root)
            even, odd = apply_factors(others, offset + 1), apply_factors(others, offset)
            points += [even + odd * root, even + odd * -root]
        return points + [apply_factors(self._roots, start) for start in range(offset + 1)]

    def transform_products(self, products: Values) -> Values:
        if self._is_identity:
            return products if self._tap_count == 1 else [sum(products[1:], products[0])]
        pairs = [products[2 * index : 2 * index + 2] for index in range(len(self._roots))]
        by_parity = [[a + b for a, b in pairs], [a - b for a, b in pairs]]
        outputs = []
        for power in range(self._output_count):
            factors = (root**power for root in self._roots)
            terms = [
                term * factor for term, factor in zip(by_parity[power % 2], factors, strict=True)
            ]
            outputs.append(sum(terms[1:], terms[0]))
        if self._has_zero:
            outputs[0] = outputs[0] + products[-2]
        outputs[-1] = outputs[-1] + products[-1]
        return outputs


class Window(NamedTuple):
    """The geometry of a convolution, which is the same along both axes."""

    size: int
    stride: int = 1
    dilation: int = 1
    pads: tuple[int, int] = (0, 0)
    transposed: bool = False
    # With stride 2 and an even size: the four phases of the input are channels of one filter.
    merges_phases: bool = False

    def decompose(self) -> list[tuple[int, dict[int, int]]]:
        """Return each stride-1 filter as (output phase, {input offset: tap}), in offset order."""
        taps = range(self.size)
        if self.transposed:
            return [
                (phase, {(phase + 1 - tap) // 2: tap for tap in reversed(taps[1 - phase :: 2])})
                for phase in (0, 1)
            ]
        return [
            (0, {tap * self.dilation - self.pads[0]: tap for tap in taps[start :: self.stride]})
            for start in taps[: 1 if self.merges_phases else self.stride]
        ]


class TileTransform:
    """One axis of `window`, with `span` outputs per filter. A span above 1 needs dilation 1."""

    def __init__(self, window: Window, span: int) -> None:
        self._phase_count = 2 if window.transposed else 1
        self.output_size, self.input_step = span * self._phase_count, span * window.stride
        self._filters: list[tuple[int, _Filter, list[int]]] = []
        matrices = []
        for phase, taps in window.decompose():
            algorithm, offsets = _Filter(span, len(taps)), [*taps]
            offsets += [offsets[-1] + window.stride * index for index in range(1, span)]
            self._filters.append((phase, algorithm, offsets))
            matrices.append(
                algorithm.compute_weight_matrix() @ np.eye(window.size)[[*taps.values()]]
            )
        step = window.stride if window.merges_phases else 1  # between the taps of one phase
        self._weight_matrix = np.concatenate(matrices)[:, ::step]
        # With a span of 1, each point is the input at its offset.
        self.point_offsets = [offset for *_, offsets in self._filters for offset in offsets]
        self.point_count = len(self.point_offsets)
        first, last = min(self.point_offsets), max(self.point_offsets)
        self.input_offsets = range(first, last + 1, window.dilation * step)

    def transform_weights(self, weights: FloatArray) -> FloatArray:
        """Transform both axes: [..., k, k] becomes [..., points, points]. Merging halves k."""
        matrix = np.kron(self._weight_matrix, self._weight_matrix).T.astype(np.float32)
        flat = weights.reshape(-1, len(matrix)) @ matrix
        result: FloatArray = flat.reshape(*weights.shape[:-2], self.point_count, self.point_count)
        return result

    def transform_inputs(self, inputs: Values) -> Values:
        """Map the values at `input_offsets` to one value per point."""
        by_offset = dict(zip(self.input_offsets, inputs, strict=True))
        return [
            value
            for _, algorithm, offsets in self._filters
            for value in algorithm.transform_inputs([by_offset[offset] for offset in offsets])
        ]

    def transform_products(self, products: Values) -> Values:
        """Map one value per point to `output_size` outputs."""
        terms: list[list[Any]] = [[] for _ in range(self.output_size)]
        for phase, algorithm, _ in self._filters:
            outputs = algorithm.transform_products(products[: algorithm.point_count])
            products = products[algorithm.point_count :]
            for index, value in enumerate(outputs):
                terms[index * self._phase_count + phase].append(value)
        return [sum(rest, first) for first, *rest in terms]


create_tile_transform = functools.cache(TileTransform)
