"""Bilinear x2 followed by a convolution, rewritten as four convolutions at the lower size.

Each of the four phases (even or odd row, even or odd column) gets its own kernel, of the same
size and padding as the original. With replicate padding this is exact at the borders too:
padding the upsampled input gives the same values as upsampling the padded one.
"""

import numpy as np

from i2i.model.layers import FloatArray


def compute_axis_coefficients(kernel_size: int) -> FloatArray:
    """Return each weight's contribution to each tap along one axis, as [phase, tap, weight]."""
    coefficients = np.zeros((2, kernel_size, kernel_size), np.float32)
    center = (kernel_size - 1) // 2
    for phase, weight in np.ndindex(2, kernel_size):
        offset, is_odd = divmod(phase + weight - center, 2)
        coefficients[phase, center + offset, weight] += 0.75
        coefficients[phase, center + offset + (1 if is_odd else -1), weight] += 0.25
    return coefficients


def compute_phase_matrix(kernel_size: int) -> FloatArray:
    """Return the map from a flattened kernel to its four flattened phases, in row-major order."""
    coefficients = compute_axis_coefficients(kernel_size)
    matrix: FloatArray = np.einsum("pti,quj->ijpqtu", coefficients, coefficients)
    return matrix.reshape(kernel_size**2, 4 * kernel_size**2)


def split_upsampling_phases(weights: FloatArray) -> FloatArray:
    """Map [outputs, inputs, k, k] to [4, outputs, inputs, k, k]."""
    out_channels, in_channels, size, _ = weights.shape
    phases: FloatArray = weights.reshape(-1, size**2) @ compute_phase_matrix(size)
    return np.moveaxis(phases.reshape(out_channels, in_channels, 4, size, size), 2, 0)


def split_transposed_phases(weights: FloatArray) -> FloatArray:
    """Map a transposed convolution's [inputs, outputs, k, k] to [4, outputs, inputs, 2, 2].

    Along an axis, output 2n takes inputs n - 1 and n, and output 2n + 1 takes n and n + 1.
    """
    padding = 4 - weights.shape[-1]
    padded = np.pad(weights.swapaxes(0, 1), [(0, 0), (0, 0), (0, padding), (0, padding)])
    return np.stack([padded[..., row::-2, column::-2] for row in (3, 2) for column in (3, 2)])


def split_shuffled_phases(tensor: FloatArray) -> FloatArray:
    """A pixel shuffle takes channel c's four phases from outputs 4c to 4c + 3."""
    return tensor.reshape(-1, 4, *tensor.shape[1:]).swapaxes(0, 1)
