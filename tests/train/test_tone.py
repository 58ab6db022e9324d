"""The tone method: its curves, its distances, and what it learns from unpaired scenes."""

import numpy as np
import pytest
import torch
from support import GRAPH_ENGINE
from synthetic_scenes import make_scenes, render_night, render_thermal, write_scenes

from i2i import Translator
from i2i.images.dataset import find_domains
from i2i.network.generator import GeneratorNetwork
from i2i.train.color_statistics import compute_sliced_wasserstein
from i2i.train.selection import choose_method
from i2i.train.tone_curves import ToneCurves
from i2i.train.trainer import Trainer

CPU = torch.device("cpu")
QUICK_SETTINGS = {"steps": 120, "group_count": 256, "rate": 0.04}


@pytest.fixture(autouse=True)
def skip_plots(monkeypatch):
    monkeypatch.setattr("i2i.train.trainer.plot_history", lambda path, history: None)


def train_tone(directory, sources, targets, dtype=np.uint8, **settings):
    paths = [write_scenes(directory / n, x, dtype) for n, x in (("a", sources), ("b", targets))]
    trainer = Trainer.start(paths, directory / "run", QUICK_SETTINGS | settings, CPU)
    trainer.train()
    return trainer


def translate_scenes(trainer, scenes):
    """Run the checkpoint as a user would, at 16 bits."""
    pixels = np.rint(np.broadcast_to(scenes, (*scenes.shape[:3], 3)) * 65535).astype(np.uint16)
    with Translator(trainer.checkpointer.latest_path, GRAPH_ENGINE) as translate:
        return translate(pixels) / 65535


def compute_relative_error(actual, expected):
    """The best constant color scores 1."""
    variance = expected.var((0, 1, 2)).mean()
    return np.sqrt(np.square(actual - expected).mean() / variance)


@pytest.mark.parametrize(("input_channels", "output_channels"), [(3, 3), (3, 1), (1, 3), (1, 1)])
def test_tone_curves_equal_their_generator(input_channels, output_channels):
    torch.manual_seed(0)
    curves = ToneCurves(input_channels, output_channels, 6)
    curves.initialize(torch.rand(input_channels, 99), torch.rand(output_channels, 99), 1)
    for parameter in curves.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter)
    curves.copy_weights_to(generator := GeneratorNetwork(curves.layers))
    colors = torch.rand(2, input_channels, 50)
    actual = generator(colors[..., None].expand(-1, 3, -1, -1))[..., 0]
    torch.testing.assert_close(actual, curves(colors).expand(-1, 3, -1), rtol=0, atol=1e-5)


@pytest.mark.parametrize("polarity", [1, -1])
def test_tone_curves_start_by_matching_mean_and_deviation(polarity):
    sources = torch.rand(3, 5000, generator=torch.Generator().manual_seed(0))
    expected = 0.5 + polarity * torch.tensor([[0.2], [0.5], [0.9]]) * (sources - 0.5)
    curves = ToneCurves(3, 3, 8)
    curves.initialize(sources, expected.flip(1), polarity)
    torch.testing.assert_close(curves(sources), expected, rtol=0, atol=1e-3)


def test_sliced_wasserstein_ignores_order_and_measures_a_shift():
    gray, rgb = torch.rand(1, 100), torch.rand(3, 100)
    assert compute_sliced_wasserstein(rgb, rgb.flip(1)) < 1e-6
    assert compute_sliced_wasserstein(gray, gray.flip(1) + 0.25) == pytest.approx(0.25)


@pytest.mark.parametrize(
    "transform",
    [render_night, render_thermal, lambda scenes: 1 - scenes],
    ids=["night", "thermal", "inversion"],
)
def test_tone_learns_transform_without_pairs(transform, tmp_path):
    sources, targets, held_out = (make_scenes(40, seed) for seed in range(3))
    trainer = train_tone(tmp_path, sources, transform(targets), method="tone")
    actual = translate_scenes(trainer, held_out)
    assert compute_relative_error(actual, transform(held_out)) < 0.2
    is_gray = transform is render_thermal
    assert trainer.config.output_channels == (1 if is_gray else 3)
    assert (actual == actual[..., :1]).all() == is_gray
    assert np.ptp(translate_scenes(trainer, np.full((1, 9, 7, 3), 0.5)), (1, 2)).max() == 0


def test_tone_learns_narrow_range_of_16_bit_gray(tmp_path):
    """The sources span less than three 8-bit levels."""
    sources, targets, held_out = (make_scenes(40, seed)[..., 1:2] for seed in range(3))
    trainer = train_tone(tmp_path, 0.1 + sources / 100, targets**2, np.uint16, method="tone")
    actual = translate_scenes(trainer, 0.1 + held_out / 100)
    assert compute_relative_error(actual, held_out**2) < 0.2


def test_tone_maps_blank_image_to_blank_target(tmp_path):
    sources, targets = np.zeros((1, 1, 1, 3)), np.full((1, 2, 9, 3), (0.2, 0.4, 0.6))
    trainer = train_tone(tmp_path, sources, targets, method="tone", steps=3)
    np.testing.assert_allclose(translate_scenes(trainer, sources)[0, 0, 0], (0.2, 0.4, 0.6), 1e-3)


@pytest.mark.parametrize(
    ("grain_std", "settings", "expected"),
    [
        (0, {"arch": "compact"}, ("shared-d", "default")),
        (0, {"width": 5}, ("shared-d", "default")),
        (0.1, {}, ("shared-d", "style")),
        (0.1, {"arch": "compact"}, ("shared-d", "default")),
    ],
)
def test_choose_method_keeps_the_given_settings_valid(grain_std, settings, expected, tmp_path):
    sources, targets = (make_scenes(24, seed) for seed in (0, 1))
    grain = np.random.default_rng(0).normal(0, grain_std, (*targets.shape[:3], 1))
    targets = targets + grain if grain_std else render_night(targets)
    paths = [write_scenes(tmp_path / "a", sources), write_scenes(tmp_path / "b", targets)]
    assert choose_method(find_domains(paths, "train"), settings)[:2] == expected


def test_color_shift_selects_tone(tmp_path):
    trainer = train_tone(tmp_path, make_scenes(24, 0), render_night(make_scenes(24, 1)), steps=1)
    info = trainer.model_info
    assert (info.method, info.kind) == ("tone", "tone") and "darker" in info.reason
