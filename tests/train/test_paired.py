"""Paired data, from the files to the scores."""

import json
from contextlib import closing

import numpy as np
import pytest
import torch
from cli_runner import call_cli
from support import assert_cli_error, save_image, write_domains

from i2i.errors import DataError
from i2i.evaluate import pair_metrics
from i2i.images.dataset import find_domains
from i2i.images.pairs import pair_domains
from i2i.network.checkpoint import load_checkpoint
from i2i.train.data import CropSampler, StreamedCrops, generate_batches, load_resident_crops
from i2i.train.methods import make_config
from i2i.train.trainer import Trainer

CPU = torch.device("cpu")
SETTINGS = {"method": "paired", "features": "none", "width": 8, "size": 24}


@pytest.fixture(autouse=True)
def skip_plots(monkeypatch):
    monkeypatch.setattr("i2i.train.trainer.plot_history", lambda path, history: None)


def compute_reference_ssim(x, y):
    """Wang et al.'s formula, on every 11x11 window of two HxW images in [0, 1]."""
    taps = np.exp(-0.5 * (np.arange(-5, 6) / 1.5) ** 2)

    def average(values):
        windows = np.lib.stride_tricks.sliding_window_view(values, (11, 11))
        return (windows * np.outer(taps, taps)).sum((2, 3)) / taps.sum() ** 2

    means = average(x) * average(y), average(x) ** 2 + average(y) ** 2
    luminance = (2 * means[0] + 0.01**2) / (means[1] + 0.01**2)
    covariance, variances = average(x * y) - means[0], average(x * x + y * y) - means[1]
    return (luminance * (2 * covariance + 0.03**2) / (variances + 0.03**2)).mean()


def test_paired_crops_stay_aligned_despite_unusable_files(tmp_path, make_random_image, caplog):
    for index, size in enumerate([(30, 41), (50, 33), (9, 9), (40, 40), (40, 40), (70, 90)]):
        save_image(tmp_path / f"a/{index}.png", image := make_random_image(*size) // 2 + 64)
        save_image(tmp_path / f"b/{index}.bmp", 255 - image)
    (tmp_path / "b/3.bmp").write_text("not an image")
    save_image(tmp_path / "b/4.bmp", make_random_image(40, 60))
    save_image(tmp_path / "a/00.png", make_random_image(30, 30))
    pairs = pair_domains(find_domains([tmp_path / "a", tmp_path / "b"], "train"))
    sampler = CropSampler(pairs, make_config({**SETTINGS, "batch": 40, "max_zoom": 2}))
    for a, b in (StreamedCrops(sampler)[0], load_resident_crops(sampler, CPU, 10**6)[1]):
        assert a.std() > 0.05
        torch.testing.assert_close(a, 1 - b, rtol=0, atol=1.1 / 255)
    assert [caplog.text.count(name) for name in ("00.png", "3.bmp", "4.bmp")] == [1, 1, 1]


def test_pair_domains_rejects_ambiguous_or_disjoint_names(tmp_path, make_random_image):
    for name in ("a/x.png", "b/y.png", "c/x.png", "c/x.bmp"):
        save_image(tmp_path / name, make_random_image(8, 8))
    for name, cause in [("b", "has the name of"), ("c", "the same image")]:
        with pytest.raises(DataError, match=cause):
            pair_domains(find_domains([tmp_path / "a", tmp_path / name], "train"))


def test_paired_run_learns_and_selects_best_checkpoint_by_psnr(tmp_path, monkeypatch):
    monkeypatch.setattr("i2i.train.trainer.MIN_VALIDATION_INTERVAL_STEPS", 30)
    # B's colors are distributed as A's are, so only the pairing reveals the transform.
    colors = np.random.default_rng(0).integers(64, 192, (40, 1, 1, 3), np.uint8)
    for index, image in enumerate(np.tile(colors, (1, 24, 24, 1))):
        save_image(tmp_path / f"trainA/{index}.png", image)
        save_image(tmp_path / f"trainB/{index}.bmp", image[..., ::-1])
    settings = {**SETTINGS, "steps": 120, "generator_rate": 0.01}
    trainer = Trainer.start([tmp_path], tmp_path / "run", settings, CPU)
    sources, targets = ([path.stem for path in d.paths] for d in trainer.validation_domains)
    assert sources == targets and len(sources) == 4
    trainer.train()
    key = "validation/psnr"
    scores = {step: metrics[key] for step, _, metrics in trainer.history if key in metrics}
    untranslated = 10 * np.log10(255**2 / np.square(colors - 1.0 * colors[..., ::-1]).mean())
    assert len(scores) == 4 and scores[120] > untranslated + 10
    assert load_checkpoint(tmp_path / "run/best.pt")["step"] == max(scores, key=scores.get)


def test_discriminator_is_conditioned_on_input(tmp_path, make_random_image):
    write_domains(tmp_path, make_random_image(2, 24, 24), make_random_image(2, 24, 24))
    trainer = Trainer.start(
        [tmp_path], tmp_path / "run", {**SETTINGS, "adversarial_weight": 1}, CPU
    )
    inputs = []
    trainer.method.discriminator.register_forward_pre_hook(lambda _, x: inputs.append(x[0][0]))
    with closing(generate_batches(CropSampler(trainer.domains, trainer.config), 0, CPU)) as batches:
        a, b = next(batches)
    translations = trainer.method.a_to_b(a).detach()
    trainer.train_step(a, b)
    fake = torch.cat([translations, a], 1)
    torch.testing.assert_close(
        inputs, [torch.cat([torch.cat([b, a], 1), fake]), fake], atol=0.01, rtol=0
    )


@pytest.mark.parametrize("band_pixels", [1, 100, 2**20])
def test_ssim_matches_formula_for_any_band_size(band_pixels, monkeypatch):
    monkeypatch.setattr(pair_metrics, "_SSIM_BAND_PIXELS", band_pixels)
    x, noise = np.random.default_rng(0).random((2, 25, 30))
    y = (x + noise * np.linspace(0, 1, 25)[:, None]) / 2
    actual = pair_metrics.compute_ssim(*(torch.tensor(image)[None, None] for image in (x, y)))
    assert actual == pytest.approx(compute_reference_ssim(x, y), abs=1e-5)


def test_eval_command_scores_whole_16_bit_pairs(tmp_path, identity_path):
    rng = np.random.default_rng(0)
    for index, size in enumerate([(20, 300), (30, 30), (40, 20)]):
        target = rng.integers(1000, 60000, size, np.uint16)
        save_image(
            tmp_path / f"testA/{index}.png",
            target + rng.integers(0, 2, size, np.uint16) * 200 - 100,
        )
        save_image(tmp_path / f"testB/{index}.png", target)
    (tmp_path / "testA/1.png").write_text("not an image")
    arguments = (
        "eval",
        identity_path,
        tmp_path,
        "--features",
        "random",
        "--dino",
        "none",
        "--json",
    )
    report = json.loads(call_cli(*arguments, "--paired", check=True).stdout)
    expected = pytest.approx(20 * np.log10(65535 / 100), abs=0.01)
    assert report["target_psnr"] == expected and report["baseline"]["target_psnr"] == expected
    assert report["pair_error"] < 1 and 0.999 < report["target_ssim"] < 1
    assert json.loads(call_cli(*arguments, check=True).stdout)["target_psnr"] is None


def test_train_command_rejects_paired_with_unpaired_method(tmp_path, data):
    result = call_cli("train", data, "--paired", "--method", "one-gan", "--out", tmp_path)
    assert_cli_error(result, "cannot use pairs")
