"""Whether two unpaired domains differ in overall color, in overall texture, or in neither."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from i2i.images.dataset import Domain
from i2i.model.gray import LUMA_WEIGHTS
from i2i.train.color_statistics import read_thumbnails

_MIN_IMAGE_COUNT, _MAX_IMAGE_COUNT = 12, 64
_THUMBNAIL_SIZE, _PATCH_SIZE = 128, 8

# A separation is the fraction of (A, B) image pairs in which one domain has the higher value.
_MIN_COLOR_SEPARATION = 0.93
_MIN_TEXTURE_SEPARATION = 0.85
_MIN_STYLE_SEPARATION = 0.8
# Frames of one scene are so alike that any difference separates them, so it must also be large.
_MIN_COLOR_DIFFERENCE = 0.25  # in units of a typical image's contrast
_MIN_TEXTURE_RATIO = 1.4
_MAX_GRAY_SATURATION = 0.02  # in units of a typical image's contrast

_COLOR_COMPARISONS = (  # for a lower and a higher value in B, in `_measure_colors`'s order
    ("has darker shadows", "has lighter shadows"),
    ("is darker", "is lighter"),
    ("has darker highlights", "has lighter highlights"),
    ("is greener", "is redder"),
    ("is bluer", "is yellower"),
    ("is less colorful", "is more colorful"),
)

type _FloatArray = NDArray[np.floating]


class DomainDifference(NamedTuple):
    kind: Literal["tone", "style", "subject", "unknown"]
    reason: str


class _Measurements(NamedTuple):
    colors: _FloatArray  # [image, statistic]
    textures: _FloatArray  # [image, statistic]
    contrast: float


def _measure_colors(rgb: _FloatArray, luma: _FloatArray) -> list[float]:
    red, green, blue = rgb[:, ::2, ::2]
    redness, yellowness = red - green, (red + green) / 2 - blue
    return [
        *np.quantile(luma[::2, ::2], (0.05, 0.5, 0.95)),
        *map(np.median, (redness, yellowness)),
        np.hypot(redness.std(), yellowness.std()),
    ]


def _measure_textures(luma: _FloatArray) -> _FloatArray:
    """Return the log edge strength, over the contrast, of a smooth, a median and a busy patch."""
    edges = sum(np.abs(np.diff(luma, axis=axis, append=luma.take([-1], axis))) for axis in (0, 1))
    patch_count = _THUMBNAIL_SIZE // _PATCH_SIZE
    strengths = np.reshape(edges, (patch_count, _PATCH_SIZE) * 2).mean((1, 3)) / (luma.std() + 1e-6)
    quantiles: _FloatArray = np.quantile(strengths, (0.05, 0.5, 0.95))
    return np.asarray(np.log(quantiles + 1e-2))


def _measure_domain(domain: Domain) -> _Measurements:
    colors, textures, contrasts = [], [], []
    for rgb in read_thumbnails(domain, _MAX_IMAGE_COUNT, _THUMBNAIL_SIZE):
        luma = np.tensordot(LUMA_WEIGHTS, rgb, 1)
        colors.append(_measure_colors(rgb, luma))
        textures.append(_measure_textures(luma))
        contrasts.append(luma.std())
    return _Measurements(np.array(colors), np.array(textures), float(np.median(contrasts)))


def _compare_statistics(
    a: _FloatArray, b: _FloatArray, min_difference: float
) -> tuple[_FloatArray, _FloatArray]:
    """Return each statistic's separation, or 0 if its change is small, and its median's change."""
    differences = np.median(b, 0) - np.median(a, 0)
    separations = (1 + np.abs(np.sign(b[:, None] - a).mean((0, 1)))) / 2
    return separations * (np.abs(differences) > min_difference), differences


def classify_domain_difference(domains: Sequence[Domain]) -> DomainDifference:
    """`domains` are A and B. `subject` is inferred by exclusion, so it covers subtle shifts too."""
    if min(map(len, domains)) < _MIN_IMAGE_COUNT:
        return DomainDifference("unknown", "there are too few images to compare their colors")
    a, b = map(_measure_domain, domains)
    contrast = max(a.contrast, b.contrast)
    colors, color_changes = _compare_statistics(
        a.colors, b.colors, _MIN_COLOR_DIFFERENCE * contrast
    )
    textures, texture_changes = _compare_statistics(
        a.textures, b.textures, np.log(_MIN_TEXTURE_RATIO)
    )

    if colors[index := int(colors.argmax())] >= _MIN_COLOR_SEPARATION:
        comparison = _COLOR_COMPARISONS[index][int(color_changes[index] > 0)]
        evidence = f"B {comparison} than A in {colors[index]:.0%} of image comparisons"
        if textures[1:].max() >= _MIN_TEXTURE_SEPARATION:
            return DomainDifference("unknown", f"{evidence}, but its texture differs too")
        if (
            np.median(a.colors[:, -1])
            < _MAX_GRAY_SATURATION * contrast
            < np.median(b.colors[:, -1])
        ):
            return DomainDifference("unknown", f"{evidence}, but A has no colors to map to B's")
        return DomainDifference("tone", f"{evidence}, with a similar texture")
    # A subject leaves the smooth regions of an image alone, and a style does not.
    if textures[0] >= _MIN_STYLE_SEPARATION:
        return DomainDifference(
            "style",
            f"B's smoothest regions have {'more' if texture_changes[0] > 0 else 'less'} texture "
            f"than A's in {textures[0]:.0%} of image comparisons",
        )
    return DomainDifference(
        "subject", "A and B have similar overall colors and textures, so they differ in a subject"
    )
