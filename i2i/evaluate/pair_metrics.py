"""PSNR and SSIM between translations and their targets."""

import math
import statistics
from collections.abc import Sequence

import torch
from torch import Tensor

from i2i.errors import DataError
from i2i.images import to_planes
from i2i.images.dataset import Domain
from i2i.images.pairs import try_read_pair
from i2i.images.sizing import Engine

MAX_PSNR_DB = 100  # for equal images, which would make the mean infinite
_SSIM_WINDOW_SIZE = 11
_SSIM_BAND_PIXELS = 2**20  # SSIM needs about 500 bytes for each pixel


def compute_psnr(actual: Tensor, expected: Tensor) -> float:
    """In dB, of images in [0, 1]."""
    error = float((actual - expected).square().mean())
    return -10 * math.log10(max(error, 10 ** (-MAX_PSNR_DB / 10)))


def compute_ssim(actual: Tensor, expected: Tensor) -> float:
    """Of NCHW images in [0, 1]: the mean over the channels, and the windows inside the image."""
    from torchmetrics.functional.image import structural_similarity_index_measure  # slow to import

    (height, width), margin = actual.shape[2:], _SSIM_WINDOW_SIZE // 2
    row_count, row_means = max(1, _SSIM_BAND_PIXELS // width), []
    for top in range(0, height - 2 * margin, row_count):
        bands = (x[:, :, top : top + row_count + 2 * margin] for x in (actual, expected))
        _, scores = structural_similarity_index_measure(
            next(bands), next(bands), data_range=1.0, return_full_image=True
        )
        row_means.append(scores[:, :, margin:-margin, margin:-margin].mean((0, 1, 3)))
    return float(torch.cat(row_means).mean())


def score_pairs(pairs: Sequence[Domain], engine: Engine) -> tuple[float, float]:
    """Return the mean PSNR and SSIM of whole images, at their own size and bit depth."""
    psnrs, ssims = [], []
    for index in range(len(pairs[0])):
        pair = try_read_pair(pairs, index, None)
        if pair and min(pair[0].shape[:2]) >= _SSIM_WINDOW_SIZE:
            batches = engine(pair[0][None]), pair[1][None]
            actual, expected = (torch.from_numpy(to_planes(batch)) for batch in batches)
            psnrs.append(compute_psnr(actual, expected))
            ssims.append(compute_ssim(actual, expected))
    if not psnrs:
        raise DataError(
            f"no pair in {pairs[0].root} can be scored",
            f"give images of one aspect ratio, and of {_SSIM_WINDOW_SIZE} px or more",
        )
    return statistics.fmean(psnrs), statistics.fmean(ssims)
