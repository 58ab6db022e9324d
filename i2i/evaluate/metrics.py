"""Distances between sets of features (FID, KID), and between images and their translations."""

import math
import statistics
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchmetrics.functional.image import structural_similarity_index_measure
from torchmetrics.image.fid import FrechetInceptionDistance
from torchmetrics.image.kid import poly_mmd

from i2i.images import ImageArray
from i2i.network.generator import convert_to_network_input

_BOOTSTRAP_COUNT = 10
_KID_SUBSET_COUNT, _KID_SUBSET_SIZE = 100, 100


class Estimate(NamedTuple):
    value: float
    std: float


class _PrecomputedFeatures(nn.Identity):
    def __init__(self, num_features: int) -> None:
        super().__init__()
        self.num_features = num_features  # torchmetrics reads this


def _compute_frechet_distance(fake: Tensor, real: Tensor) -> float:
    metric = FrechetInceptionDistance(_PrecomputedFeatures(fake.shape[1]), sync_on_compute=False)
    metric.update(fake, real=False)
    metric.update(real, real=True)
    return float(metric.compute())


def compute_fid(fake: Tensor, real: Tensor) -> Estimate:
    """The standard deviation is over bootstrap samples of `fake`."""
    # Outside the span of `fake`, the distance is a sum of squares of `real`. Inside it there are
    # only len(fake) dimensions, which makes the matrix square root hundreds of times faster.
    fake, real = fake.double(), real.double()
    basis = torch.linalg.qr(fake.T).Q
    fake, projected = fake @ basis, real @ basis
    residual = real - projected @ basis.T
    residual_distance = float(residual.mean(0).square().sum() + residual.var(0).sum())
    rng = torch.Generator().manual_seed(0)
    samples = torch.randint(len(fake), (_BOOTSTRAP_COUNT, len(fake)), generator=rng)
    distances = [_compute_frechet_distance(fake[indices], projected) for indices in samples]
    value = _compute_frechet_distance(fake, projected) + residual_distance
    return Estimate(value, float(torch.tensor(distances).std()))


def compute_kid(fake: Tensor, real: Tensor) -> Estimate:
    """Return the mean and standard deviation over random subsets of equal size."""
    size, rng = min(_KID_SUBSET_SIZE, len(fake), len(real)), torch.Generator().manual_seed(0)
    if size == len(fake) == len(real):  # or every subset would be the same
        size = max(2, size * 4 // 5)

    def sample_subset(features: Tensor) -> Tensor:
        return features[torch.randperm(len(features), generator=rng)[:size]].double()

    scores = torch.stack(
        [poly_mmd(sample_subset(real), sample_subset(fake)) for _ in range(_KID_SUBSET_COUNT)]
    )
    return Estimate(float(scores.mean()), float(scores.std()))


def find_background(patch_tokens: Tensor) -> Tensor:
    """Return a boolean [image, row, column] mask, from each image's DINOv2 patch tokens.

    Over a set of images, the tokens' first principal component separates foreground from background
    (Oquab et al., 2023). The foreground has the sign that dominates the images' centers.
    """
    tokens = F.normalize(patch_tokens, dim=-1).flatten(0, 1)
    tokens -= tokens.mean(0)
    size = math.isqrt(patch_tokens.shape[1])
    component: Tensor = torch.linalg.eigh(tokens.T @ tokens).eigenvectors[:, -1]
    projections = (tokens @ component).view(-1, size, size)
    center = slice(size // 4, size - size // 4)
    return projections * projections[:, center, center].mean() < 0


def compute_mean_abs_error(
    first: ImageArray, second: ImageArray, patch_mask: Tensor | None = None
) -> float:
    """In 8-bit values, over all pixels or over the patches in `patch_mask`."""
    pairs = zip(first, second, strict=True)
    errors = torch.from_numpy(
        np.stack([np.abs(x.astype(np.float32) - y).mean(2) for x, y in pairs])
    )
    if patch_mask is not None:
        _, row_count, column_count = patch_mask.shape
        errors = F.adaptive_avg_pool2d(errors, (row_count, column_count))[patch_mask]
    return float(errors.mean())


def compute_mean_ssim(first: ImageArray, second: ImageArray) -> float:
    pairs = (torch.from_numpy(np.stack(pair)) for pair in zip(first, second, strict=True))
    batches = map(convert_to_network_input, pairs)
    scores = (structural_similarity_index_measure(x[:1], x[1:], data_range=1.0) for x in batches)
    return statistics.fmean(float(score) for score in scores)  # type: ignore[arg-type]
