"""Toy tasks with known answers. As a control, a GAN must fail without its adversarial term."""

from contextlib import closing

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import write_domains

from i2i.formats.onnx_builder import build_model
from i2i.model.layers import Generator, Layer
from i2i.network.engine import wrap_network_as_engine
from i2i.train.data import CropSampler, generate_batches
from i2i.train.trainer import Trainer

CPU = torch.device("cpu")
SEED = 0  # after a change of settings, check the margins on other seeds too
SIZE = 24
RED, BLUE, GRAY = np.array([170, 110, 70]), np.array([70, 110, 170]), np.full(3, 120)


def train_engines(directory, a, b, **settings):
    """Return the trained generators as engines, by direction."""
    settings |= {"seed": SEED, "validation": 0}
    trainer = Trainer.start([write_domains(directory, a, b)], directory / "run", settings, CPU)
    with closing(generate_batches(CropSampler(trainer.domains, trainer.config), 0, CPU)) as batches:
        while trainer.progress < 1:
            trainer.train_step(*next(batches))
    return {name: wrap_network_as_engine(ema) for name, ema in trainer.ema_generators.items()}


def compute_relative_error(actual, expected, baseline):
    """The mean absolute error of `actual`, as a fraction of the error of `baseline`."""
    expected = expected.astype(float)
    return np.abs(actual - expected).mean() / np.abs(baseline - expected).mean()


def make_textures(rng, count, color):
    """Smooth random textures around `color`."""
    noise = torch.from_numpy(rng.uniform(-45, 45, (count, 1, 6, 6)))
    brightness = F.interpolate(noise, SIZE, mode="bilinear")[:, 0].numpy()
    return (brightness[..., None] + color).astype(np.uint8)


def make_boxes(rng, count, min_size=6, max_size=11):
    """Black images, each with one white box."""
    images = np.zeros((count, SIZE, SIZE, 3), np.uint8)
    for image in images:
        top, left = rng.integers(2, 12, 2)
        height, width = rng.integers(min_size, max_size, 2, endpoint=True)
        image[top : top + height, left : left + width] = 255
    return images


@pytest.fixture
def rng():
    return np.random.default_rng(SEED)


@pytest.mark.parametrize("is_control", [False, True])
def test_shared_d_learns_to_turn_red_textures_blue(tmp_path, rng, features_path, is_control):
    a, b, inputs = (make_textures(rng, 32, color) for color in (RED, BLUE, RED))
    settings = {"width": 4, "batch": 2, "stages": 3, "steps": 40, "generator_rate": 4e-3}
    settings |= {"adversarial_weight": 0} if is_control else {}
    engines = train_engines(tmp_path, a, b, features=str(features_path), **settings)
    error = compute_relative_error(engines["a2b"](inputs), inputs + (BLUE - RED), inputs)
    assert (error < 1 / 2) != is_control, error


@pytest.mark.parametrize("is_control", [False, True])
def test_one_gan_learns_to_invert_boxes(tmp_path, rng, is_control):
    a, b, inputs = (make_boxes(rng, 64) for _ in range(3))
    settings = {"width": 4, "critic_width": 8, "batch": 4, "steps": 150, "rate": 0.01}
    settings |= {"input_channels": 3, "output_channels": 3}
    settings |= {"adversarial_weight": 0} if is_control else {}
    engines = train_engines(tmp_path, a, 255 - b, method="one-gan", **settings)
    expected = 255 - inputs
    error = compute_relative_error(engines["a2b"](inputs), expected, expected.mean(0))
    assert (error < 1 / 2) != is_control, error


def test_one_gan_mask_changes_foreground_and_keeps_background(tmp_path, rng):
    red, blue = np.array([70, 0, -60]), np.array([-60, 0, 70])
    masks = [make_boxes(rng, 64, 10, 10) > 0 for _ in range(3)]
    a, b, inputs = (
        (make_textures(rng, 64, GRAY) + mask * offset).astype(np.uint8)
        for mask, offset in zip(masks, (red, blue, red), strict=True)
    )
    settings = {"width": 4, "critic_width": 8, "batch": 4, "steps": 120, "rate": 5e-3}
    engines = train_engines(
        tmp_path, a, b, method="one-gan", mask=True, mask_weight=0.3, **settings
    )
    change, is_foreground = np.abs(engines["a2b"](inputs) - inputs.astype(float)), masks[2]
    assert change[is_foreground].mean() > 50 and change[~is_foreground].mean() < 5


def test_interleaving_vae_learns_sharp_boxes_and_their_cycle(tmp_path, rng):
    """The mapping between boxes is arbitrary, so only the domain and the cycle are known."""
    a, b, inputs = (make_boxes(rng, 256) for _ in range(3))
    settings = {"batch": 16, "steps": 300}
    engines = train_engines(tmp_path, a, 255 - b, method="interleaving-vae", **settings)
    translations = engines["a2b"](inputs)
    black_fraction, white_fraction = (translations < 32).mean(), (translations > 223).mean()
    assert black_fraction > (b > 0).mean() / 2 and black_fraction + white_fraction > 0.95
    assert compute_relative_error(engines["b2a"](translations), inputs, inputs.mean(0)) < 1 / 2


def test_distill_learns_teacher_translation(tmp_path, rng, features_path):
    """The teacher exchanges red and blue. Domain B is red like A, so it gives no such signal."""
    weights = {"conv": np.eye(3, dtype=np.float32)[::-1, :, None, None], "bias": np.zeros(3, "f")}
    teacher = Generator((Layer(3, 3, kernel=1, norm=False),), (weights,))
    teacher_path = tmp_path / "teacher.onnx"
    teacher_path.write_bytes(build_model("teacher", teacher).onnx_bytes)
    a, inputs = (make_textures(rng, 16, RED) for _ in range(2))
    settings = {"teacher": str(teacher_path), "features": str(features_path), "stages": 3}
    settings |= {"width": 4, "batch": 2, "steps": 50, "generator_rate": 0.02}
    engines = train_engines(tmp_path, a, a, method="distill", adversarial_weight=0, **settings)
    assert compute_relative_error(engines["a2b"](inputs), inputs[..., ::-1], inputs) < 1 / 3
