"""Which source pixels a resize reads, in exact integer arithmetic."""

from typing import Any, Literal, NamedTuple

# ONNX's names for the modes of Resize.
Coordinates = Literal["half_pixel", "asymmetric", "align_corners", "tf_half_pixel_for_nn"]
Rounding = Literal["floor", "ceil", "round_prefer_floor", "round_prefer_ceil"]


class Sampling(NamedTuple):
    coordinates: Coordinates
    rounding: Rounding | None  # to the nearest pixel; None is bilinear

    def compute_position(self, index: Any, source_size: Any, result_size: Any) -> tuple[Any, Any]:
        """Return the source position of the result's `index`, as (numerator, denominator).

        The caller clamps it to [0, source_size - 1]. Its floor is then the nearest pixel, or the
        first of the two to interpolate. The arguments may be integers, arrays or IR values.
        """
        if self.coordinates == "align_corners":
            source_size, result_size = source_size - 1, result_size - 1
        numerator = index * source_size * 2
        if self.coordinates == "half_pixel":
            numerator = numerator + (source_size - result_size)
        elif self.coordinates == "tf_half_pixel_for_nn":
            numerator = numerator + source_size
        if self.rounding == "ceil":
            numerator = numerator + (result_size * 2 - 1)
        elif self.rounding in ("round_prefer_floor", "round_prefer_ceil"):
            numerator = numerator + (result_size - int(self.rounding == "round_prefer_floor"))
        return numerator, result_size * 2
