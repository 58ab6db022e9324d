"""Measurements of the training data, which the choice of a method and its settings rests on."""

import statistics
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from i2i.images import ImageArray
from i2i.images.dataset import Domain

_FORMAT_SAMPLE_COUNT = 32
_PAIR_SAMPLE_COUNT = 16
_THUMBNAIL_SIZE = 64  # small, so that noise and blur do not hide shared structure


def _read_samples(domain: Domain, count: int) -> Iterator[ImageArray]:
    samples = domain.subsample(count)
    return (samples.read_array(index, _THUMBNAIL_SIZE) for index in range(len(samples)))


def count_channels(domain: Domain) -> int:
    """Return 1 if every sampled image is gray, also where a file stores it as RGB."""
    images = _read_samples(domain, _FORMAT_SAMPLE_COUNT)
    return 1 if all((image == image[..., :1]).all() for image in images) else 3


def has_high_bit_depth(domain: Domain) -> bool:
    return any(image.dtype == np.uint16 for image in _read_samples(domain, 4))


def _read_gradients(domain: Domain) -> list[NDArray[np.float32]]:
    """Return each sampled image's differences between adjacent pixels, as [difference, RGB]."""
    samples, gradients = domain.subsample(_PAIR_SAMPLE_COUNT), []
    for index in range(len(samples)):
        image = samples.read_center_crop(index, _THUMBNAIL_SIZE).astype(np.float32)
        differences = (np.diff(image, axis=axis).reshape(-1, 3) for axis in (0, 1))
        gradients.append(np.concatenate(list(differences)))
    return gradients


def _compute_explained_fraction(source: NDArray[np.float32], target: NDArray[np.float32]) -> float:
    prediction = source @ np.linalg.lstsq(source, target, rcond=1e-3)[0]
    return float(np.square(prediction).sum() / max(np.square(target).sum(), 1))


def measure_alignment(pairs: Sequence[Domain]) -> tuple[float, float]:
    """Return the fraction of B's edge energy that a linear function of A's edges explains.

    The first value is for images of the same index. The second is for images of different indices,
    and is high too if all of them share a background.
    """
    sources, targets = map(_read_gradients, pairs)
    matched, mismatched = (
        statistics.median(map(_compute_explained_fraction, sources, candidates))
        for candidates in (targets, targets[1:] + targets[:1])
    )
    return matched, mismatched
