"""Color spaces named by ITU-T H.273 codes or by chromaticities, and their conversion to sRGB."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from i2i.images.arrays import ImageArray

# The xy coordinates of red, green, blue and white.
Chromaticities = tuple[float, ...]
_Floats = NDArray[np.floating[Any]]

BT709, UNSPECIFIED, SRGB, PQ, HLG = 1, 2, 13, 16, 18
HDR_TRANSFERS = (PQ, HLG)
WIDE_PRIMARIES = (9, 10, 11, 12)  # BT.2020, XYZ and both P3s

_D65, _ILLUMINANT_C = (0.3127, 0.329), (0.31, 0.316)
_P3 = (0.68, 0.32, 0.265, 0.69, 0.15, 0.06)
_SMPTE_C = (0.63, 0.34, 0.31, 0.595, 0.155, 0.07, *_D65)
SRGB_CHROMATICITIES = (0.64, 0.33, 0.3, 0.6, 0.15, 0.06, *_D65)
_CHROMATICITIES = {
    4: (0.67, 0.33, 0.21, 0.71, 0.14, 0.08, *_ILLUMINANT_C),
    5: (0.64, 0.33, 0.29, 0.6, 0.15, 0.06, *_D65),
    6: _SMPTE_C,
    7: _SMPTE_C,
    8: (0.681, 0.319, 0.243, 0.692, 0.145, 0.049, *_ILLUMINANT_C),
    9: (0.708, 0.292, 0.17, 0.797, 0.131, 0.046, *_D65),
    10: (1, 0, 0, 1, 0, 0, 1 / 3, 1 / 3),
    11: (*_P3, 0.314, 0.351),
    12: (*_P3, *_D65),
    22: (0.63, 0.34, 0.295, 0.605, 0.155, 0.077, *_D65),
}
_GAMMAS = {4: 2.2, 5: 2.8, 8: 1.0, 17: 2.6}
_LOG_DECADES = {9: 2.0, 10: 2.5}
_BT1886_TRANSFERS = (1, 6, 7, 11, 12, 14, 15)  # camera curves, displayed with a gamma of 2.4
_BRADFORD = np.array(
    [[0.8951, 0.2664, -0.1614], [-0.7502, 1.7135, 0.0367], [0.0389, -0.0685, 1.0296]]
)

_REFERENCE_WHITE_NITS, _HLG_PEAK_NITS = 203, 1000  # ITU-R BT.2408
_KNEE = 0.8  # of reference white, in linear light; brighter values are compressed
_CHUNK_PIXELS = 2**15  # keeps the float temporaries in the CPU's cache


@dataclass(frozen=True)
class ColorSpace:
    chromaticities: Chromaticities = SRGB_CHROMATICITIES
    transfer: int = SRGB
    gamma: float | None = None  # a power law, in place of `transfer`
    is_full_range: bool = True
    peak_fraction: float = 1.0  # of the sample type's maximum, where the signal reaches 1

    @classmethod
    def from_codes(cls, primaries: int, transfer: int, is_full_range: bool = True) -> "ColorSpace":
        """Unspecified and reserved codes are read as sRGB's."""
        is_known = transfer in (*HDR_TRANSFERS, *_GAMMAS, *_LOG_DECADES, *_BT1886_TRANSFERS)
        return cls(
            _CHROMATICITIES.get(primaries, SRGB_CHROMATICITIES),
            transfer if is_known else SRGB,
            is_full_range=is_full_range,
        )


ADOBE_RGB = ColorSpace((0.64, 0.33, 0.21, 0.71, 0.15, 0.06, *_D65), gamma=563 / 256)


class ColorTransform(NamedTuple):
    """C-contiguous arrays. Each table but the first is indexed by a square root, 0 to 65535."""

    decoding_table: _Floats
    encoding_table: ImageArray
    matrix: _Floats
    luminance_weights: _Floats
    hlg_gains: _Floats


def build_color_transform(
    space: ColorSpace, source_dtype: np.dtype[Any], result_dtype: np.dtype[Any]
) -> ColorTransform:
    return ColorTransform(
        _build_decoding_table(space, int(np.iinfo(source_dtype).max)),
        _build_encoding_table(space.transfer in _BT1886_TRANSFERS, result_dtype),
        *_compute_matrices(space.chromaticities),
        _build_hlg_table(),
    )


def convert_to_srgb(rgb: ImageArray, space: ColorSpace, dtype: Any = None) -> ImageArray:
    """Convert HxWx3, clipping colors outside the gamut. HDR reference white maps to 243 of 255.

    BT.709's tone curve is kept, because viewers show it and sRGB's alike.
    """
    dtype = np.dtype(dtype or rgb.dtype)
    keeps_curve = space.transfer in _BT1886_TRANSFERS
    is_srgb = space == ColorSpace(transfer=space.transfer if keeps_curve else SRGB)
    if is_srgb and dtype == rgb.dtype:
        return rgb
    transform = build_color_transform(space, rgb.dtype, dtype)
    pixels = rgb.reshape(-1, 3)
    result = np.empty(pixels.shape, dtype)
    for start in range(0, len(pixels), _CHUNK_PIXELS):
        linear = transform.decoding_table.take(pixels[start : start + _CHUNK_PIXELS].T)
        if space.transfer == HLG:
            linear *= _compute_hlg_gain(_multiply_matrix(transform.luminance_weights, linear))
        linear = _multiply_matrix(transform.matrix, linear)
        if space.transfer in HDR_TRANSFERS:
            linear *= compute_highlight_gain(linear.max(axis=0))
        indices = np.sqrt(linear.clip(0, 1, out=linear), out=linear) * 65535 + 0.5
        for channel, values in enumerate(transform.encoding_table.take(indices.astype(np.uint16))):
            result[start : start + _CHUNK_PIXELS, channel] = values
    return result.reshape(rgb.shape)


def _multiply_matrix(matrix: _Floats, planes: _Floats) -> _Floats:
    """Not `@`, for which BLAS would start threads that compete with the engine's."""
    product: _Floats = np.einsum("ij,jn->in", matrix, planes)
    return product


def compute_highlight_gain(peak: Any, maximum: Callable[[Any, float], Any] = np.maximum) -> Any:
    """Reinhard's curve above the knee, on the largest channel, which preserves hue.

    `peak` is an array, or a value of a generated kernel with that kernel's `maximum`.
    """
    peak = maximum(peak, _KNEE)
    excess, headroom = peak - _KNEE, 1 - _KNEE
    return (_KNEE + headroom * excess / (headroom + excess)) / peak


def _compute_hlg_gain(luminance: _Floats) -> _Floats:
    """BT.2100's OOTF, from scene light to display light."""
    return luminance**0.2 * (_HLG_PEAK_NITS / _REFERENCE_WHITE_NITS)


@functools.cache
def _build_hlg_table() -> _Floats:
    return _compute_hlg_gain(np.linspace(0, 1, 65536, dtype=np.float32) ** 2)


@functools.lru_cache(maxsize=8)
def _build_decoding_table(space: ColorSpace, maximum: int) -> _Floats:
    """Linear light for each sample value: 1 is reference white, or the scene's peak for HLG."""
    signal = (np.linspace(0, 1, maximum + 1) / space.peak_fraction).clip(0, 1)
    if not space.is_full_range:
        step = (maximum + 1) / 256 / maximum
        signal = ((signal - 16 * step) / (219 * step)).clip(0, 1)
    if gamma := space.gamma or _GAMMAS.get(space.transfer):
        linear = signal**gamma
    elif space.transfer in _BT1886_TRANSFERS:
        linear = signal**2.4
    elif space.transfer in _LOG_DECADES:
        linear = 10 ** (_LOG_DECADES[space.transfer] * (signal - 1)) * (signal > 0)
    elif space.transfer == PQ:
        power = signal ** (32 / 2523)
        ratio = np.maximum(power - 107 / 128, 0) / (2413 / 128 - 2392 / 128 * power)
        linear = ratio ** (8192 / 1305) * (10_000 / _REFERENCE_WHITE_NITS)
    elif space.transfer == HLG:
        upper = (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
        linear = np.where(signal <= 0.5, signal**2 / 3, upper)
    else:
        linear = np.where(signal <= 0.04045, signal / 12.92, ((signal + 0.055) / 1.055) ** 2.4)
    table: _Floats = linear.astype(np.float32)
    return table


@functools.cache
def _build_encoding_table(is_bt1886: bool, dtype: np.dtype[Any]) -> ImageArray:
    """Indexed by the square root of linear light, which resolves the shadows."""
    linear = np.linspace(0, 1, 65536) ** 2
    signal = linear ** (1 / 2.4)
    if not is_bt1886:
        signal = np.where(linear <= 0.0031308, 12.92 * linear, 1.055 * signal - 0.055)
    table: ImageArray = np.rint(signal * np.iinfo(dtype).max).astype(dtype)
    return table


@functools.lru_cache(maxsize=8)
def _compute_matrices(chromaticities: Chromaticities) -> tuple[_Floats, _Floats]:
    """The 3x3 matrix to linear sRGB, with white mapped to white, and the 1x3 to luminance."""
    source, target = map(_compute_xyz_matrix, (chromaticities, SRGB_CHROMATICITIES))
    cone_gains = (_BRADFORD @ target.sum(axis=1)) / (_BRADFORD @ source.sum(axis=1))
    adaptation = np.linalg.solve(_BRADFORD, cone_gains[:, None] * _BRADFORD)
    matrix = np.linalg.solve(target, adaptation @ source)
    return matrix.astype(np.float32, "C"), source[1:2].astype(np.float32, "C")


def _compute_xyz_matrix(chromaticities: Chromaticities) -> _Floats:
    x, y = np.reshape(chromaticities, (4, 2)).T
    xyz = np.array([x, y, 1 - x - y])
    matrix: _Floats = xyz[:, :3] * np.linalg.solve(xyz[:, :3], xyz[:, 3] / y[3])
    return matrix
