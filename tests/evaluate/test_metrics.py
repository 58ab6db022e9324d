import numpy as np
import pytest
import torch
from scipy.linalg import sqrtm

from i2i.evaluate.metrics import compute_fid, compute_kid, compute_mean_abs_error, find_background


def sample_gaussians(seed, counts, dimension_count):
    rng, matrix_shape = np.random.default_rng(seed), (dimension_count, dimension_count)
    return [
        rng.normal(size=(count, dimension_count)) @ rng.normal(size=matrix_shape) / 4 + mean
        for count, mean in zip(counts, (0.3, 0), strict=True)
    ]


@pytest.mark.filterwarnings("ignore:Matrix is")
@pytest.mark.parametrize("counts", [(12, 200), (90, 15), (150, 200)])
def test_fid_equals_frechet_distance(counts):
    fake, real = sample_gaussians(0, counts, 40)
    fake_covariance, real_covariance = np.cov(fake.T), np.cov(real.T)
    root = sqrtm(fake_covariance @ real_covariance).real
    expected = np.square(fake.mean(0) - real.mean(0)).sum()
    expected += np.trace(fake_covariance + real_covariance - 2 * root)
    actual = compute_fid(torch.tensor(fake), torch.tensor(real)).value
    assert actual == pytest.approx(expected, 1e-5)


def test_fid_std_approximates_std_over_independent_samples():
    rng = np.random.default_rng(0)
    real = torch.tensor(rng.normal(size=(500, 8)))
    estimates = [compute_fid(torch.tensor(rng.normal(1, 1, (100, 8))), real) for _ in range(30)]
    values, stds = np.array(estimates).T
    assert 0.6 < stds.mean() / values.std() < 1.6


def test_kid_equals_unbiased_cubic_mmd():
    fake, real = sample_gaussians(1, (120, 300), 30)

    def average_kernel(x, y):
        kernel = (x @ y.T / 30 + 1) ** 3
        return kernel[~np.eye(len(x), dtype=bool)].mean() if x is y else kernel.mean()

    expected = average_kernel(fake, fake) + average_kernel(real, real)
    expected -= 2 * average_kernel(fake, real)
    actual, std = compute_kid(torch.tensor(fake), torch.tensor(real))
    assert abs(actual - expected) < std / 2 < expected / 10


@pytest.mark.parametrize("sign", [1, -1])
def test_background_change_excludes_foreground(sign):
    foreground = torch.zeros(6, 8, 8, dtype=torch.bool)
    for index, mask in enumerate(foreground):
        mask[2:6, index // 2 + 1 : index // 2 + 5] = True
    torch.manual_seed(0)
    tokens = torch.randn(6, 64, 16) * 0.2 + torch.randn(16)
    background = find_background(tokens + sign * foreground.view(6, 64, 1) * torch.randn(16))
    assert torch.equal(background, ~foreground)
    inputs = np.full((6, 32, 32, 3), 100, np.uint8)
    change = np.where(np.kron(foreground, np.ones((4, 4))), 50, 2).astype(np.uint8)
    outputs = inputs - change[..., None]
    assert compute_mean_abs_error(inputs, outputs, background) == 2
    assert compute_mean_abs_error(inputs, outputs) == 14
