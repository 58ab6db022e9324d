"""The tile transforms, on NumPy arrays."""

import numpy as np
import pytest
import reference

from i2i.compiler.cpu.winograd import TileTransform, Window
from i2i.model.layers import Layer


@pytest.mark.parametrize("span", [1, 2, 3, 4, 6])
@pytest.mark.parametrize(
    "window",
    [Window(3, pads=(1, 1))]
    + [Window(size, 2, pads=(1, size - 2)) for size in (3, 4)]
    + [Window(size, pads=(1, 1), transposed=True) for size in (3, 4)],
)
def test_tile_transform_matches_direct_convolution(window, span):
    transform, rng = TileTransform(window, span), np.random.default_rng(span)
    image, weights = rng.normal(size=(40, 40, 1)), rng.normal(size=(1, 1, window.size, window.size))
    layer = Layer(1, 1, kernel=window.size, stride=window.stride, transposed=window.transposed)
    expected = reference.convolve(image, layer, {"conv": weights})[..., 0]

    def transform_inputs(rows):
        inputs = [rows[transform.input_step + offset] for offset in transform.input_offsets]
        return np.array(transform.transform_inputs(inputs)).T

    def transform_products(rows):
        return np.array(transform.transform_products([*rows])).T

    products = transform_inputs(transform_inputs(image[..., 0])) * transform.transform_weights(
        weights[0, 0]
    )
    second_tile = slice(transform.output_size, 2 * transform.output_size)
    actual = transform_products(transform_products(products))
    assert np.allclose(actual, expected[second_tile, second_tile], atol=1e-4)
    assert transform.point_count == window.size + (span - 1) * len(window.decompose())
