"""YUV 4:2:0 in float64, from the equations of BT.601 and BT.709. It shares no code with i2i."""

import numpy as np

RED_AND_BLUE_WEIGHTS = {"bt601": (0.299, 0.114), "bt709": (0.2126, 0.0722)}
YUV_FORMATS = ("nv12", "nv21", "i420")
COLOR_SPACES = [(matrix, full_range) for matrix in ("bt601", "bt709") for full_range in (0, 1)]
MAX_ROUNDING_ERROR = 0.501


def decode_yuv(y, u, v, matrix="bt601", full_range=False):
    """Return unrounded RGB in [0, 255]."""
    k_red, k_blue = RED_AND_BLUE_WEIGHTS[matrix]
    rows, columns = np.indices(y.shape) // 2
    luma = y / 255 if full_range else (y - 16.0) / 219
    p_blue, p_red = ((c[rows, columns] - 128.0) / (255 if full_range else 224) for c in (u, v))
    red, blue = luma + 2 * (1 - k_red) * p_red, luma + 2 * (1 - k_blue) * p_blue
    green = (luma - k_red * red - k_blue * blue) / (1 - k_red - k_blue)
    return np.dstack([red, green, blue]).clip(0, 1) * 255


def encode_yuv(rgb, matrix="bt601", full_range=False):
    """Return unrounded Y, U and V. A chroma sample is the mean of the pixels that it covers."""
    k_red, k_blue = RED_AND_BLUE_WEIGHTS[matrix]
    red, green, blue = np.moveaxis(rgb / 255, 2, 0)
    luma = k_red * red + (1 - k_red - k_blue) * green + k_blue * blue
    planes = [luma * 255 if full_range else 16 + 219 * luma]
    rows, columns = np.indices(luma.shape) // 2
    indices = (rows * (columns.max() + 1) + columns).ravel()
    for difference in ((blue - luma) / (2 - 2 * k_blue), (red - luma) / (2 - 2 * k_red)):
        means = np.bincount(indices, difference.ravel()) / np.bincount(indices)
        planes.append(128 + (255 if full_range else 224) * means.reshape(rows.max() + 1, -1))
    return [plane.clip(0, 255) for plane in planes]


def make_random_yuv(height, width, seed=0):
    random, chroma_shape = np.random.default_rng(seed), (-(-height // 2), -(-width // 2))
    shapes = ((height, width), chroma_shape, chroma_shape)
    return [random.integers(0, 256, shape, np.uint8) for shape in shapes]


def pack_planes(pixel_format, y, u, v):
    if pixel_format == "i420":
        return y, u, v
    return y, np.dstack([u, v] if pixel_format == "nv12" else [v, u])
