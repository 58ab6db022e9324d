"""Distances between the colors of two sets of images, and between where those colors occur."""

from collections.abc import Iterator

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor, nn

from i2i.images import resize_image, to_planes
from i2i.images.dataset import Domain
from i2i.network.generator import convert_to_luma
from i2i.train.tone_curves import compute_principal_axes

_MAX_IMAGE_COUNT = 1000
_GROUPS_PER_IMAGE = 256
_NEIGHBOR_DISTANCES = (1 / 64, 3 / 64, 9 / 64, 27 / 64)  # as fractions of the image's size
_PROJECTION_COUNT = 4
_PRIOR_VARIANCE = 0.1  # of a moment between images, with the weight of one image


def read_thumbnails(domain: Domain, max_count: int, size: int) -> Iterator[NDArray[np.float32]]:
    """Yield whole images as [RGB, size, size] in [0, 1], at their full bit depth."""
    samples = domain.subsample(max_count)
    for index in range(len(samples)):
        yield to_planes(resize_image(samples.read_array(index, size), size, size)[None])[0]


class PixelGroups(nn.Module):
    """A fixed sample of a domain. A group is a pixel, and one neighbor at each of four distances.

    `colors` is [pixel in the group, channel, group], and an image's groups are consecutive.
    `heights` is the first pixel's row, from -1 to 1.
    """

    def __init__(self, domain: Domain, size: int, channel_count: int) -> None:
        super().__init__()
        rng, colors = np.random.default_rng(0), []
        rows = np.arange(_GROUPS_PER_IMAGE) * size // _GROUPS_PER_IMAGE
        distances = np.ceil(size * np.array([0, *_NEIGHBOR_DISTANCES]))[:, None]
        for thumbnail in read_thumbnails(domain, _MAX_IMAGE_COUNT, size):
            centers = np.stack([rows, rng.integers(size, size=len(rows))])[:, None]
            angles = rng.uniform(0, 2 * np.pi, (len(distances), len(rows)))
            offsets = np.rint(distances * np.stack([np.sin(angles), np.cos(angles)])).astype(int)
            y, x = size - 1 - np.abs(size - 1 - np.abs(centers + offsets))  # reflects at the edges
            colors.append(thumbnail[:, y, x].swapaxes(0, 1))
        rgb = torch.from_numpy(np.concatenate(colors, 2))
        heights = torch.from_numpy(2 * rows / (size - 1) - 1).float().repeat(len(colors))
        self.colors = nn.Buffer(
            rgb if channel_count == 3 else convert_to_luma(rgb), persistent=False
        )
        self.heights = nn.Buffer(heights, persistent=False)

    def sample(self, count: int) -> tuple[Tensor, Tensor]:
        """Return the colors and heights of `count` random groups."""
        indices = torch.randint(len(self.heights), (count,), device=self.heights.device)
        return self.colors[..., indices], self.heights[indices]


def compute_sliced_wasserstein(first: Tensor, second: Tensor) -> Tensor:
    """The RMS difference of the quantiles of two [channel, pixel] samples, along random axes."""
    if len(first) > 1:
        axes = F.normalize(torch.randn(_PROJECTION_COUNT, len(first), device=first.device))
        first, second = axes @ first, axes @ second
    differences = first.sort().values - second.sort().values
    distance: Tensor = differences.norm() / differences.numel() ** 0.5
    return distance


class LayoutDistance(nn.Module):
    """Compares how colors vary with height and with local contrast, against the target domain.

    Many mappings give the same histogram, and these moments tell them apart. The distance is
    Mahalanobis's, so a moment counts less if it varies much from one target image to another.
    """

    def __init__(self, targets: PixelGroups) -> None:
        super().__init__()
        stds, axes = compute_principal_axes(targets.colors[0])
        self._whitening = nn.Buffer((axes / stds).T, persistent=False)
        self._color_mean = nn.Buffer(targets.colors[0].mean(1, keepdim=True), persistent=False)
        images = zip(
            targets.colors.split(_GROUPS_PER_IMAGE, 2),
            targets.heights.split(_GROUPS_PER_IMAGE),
            strict=True,
        )
        moments = torch.stack([self._compute_moments(*image) for image in images]).double()
        image_count, moment_count = moments.shape
        # Few images give poor estimates, so these shrink toward independent moments of one scale.
        moment_stds = (moments.var(0, correction=0) + _PRIOR_VARIANCE / image_count).sqrt()
        standardized = (moments - moments.mean(0)) / moment_stds
        shrinkage = moment_count / (moment_count + 4 * image_count)
        identity = torch.eye(moment_count).double()
        covariance = (standardized.T @ standardized / image_count).lerp(identity, shrinkage)
        precision_root = torch.linalg.cholesky(covariance).inverse() / moment_stds
        self._precision_root = nn.Buffer(
            precision_root.float() / moment_count**0.5, persistent=False
        )
        self._target_moments = nn.Buffer(moments.mean(0).float(), persistent=False)

    def _compute_moments(self, colors: Tensor, heights: Tensor) -> Tensor:
        # Bounded values keep a few saturated pixels from dominating the higher powers.
        values = (self._whitening / 2 @ (colors - self._color_mean)).tanh()
        center, neighbors = values[0], values[1:]
        contrasts = ((neighbors - center).abs() + 0.01).sqrt().transpose(0, 1)
        square, rows = center.square(), heights.expand_as(center)
        powers = torch.stack([torch.ones_like(center), center, square], 1)
        factors = torch.cat([torch.stack([rows, rows.square(), square], 1), contrasts], 1)
        products = (powers @ factors.mT).flatten(1)[:, 2:]  # the first two depend on no color
        others = [center.mean(1, keepdim=True) * len(heights), contrasts @ heights]
        return torch.cat([products, *others], 1).flatten() / len(heights)

    def forward(self, colors: Tensor, heights: Tensor) -> Tensor:
        differences = self._compute_moments(colors, heights) - self._target_moments
        distance: Tensor = (self._precision_root @ differences).norm()
        return distance
