import json
import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from cli_runner import call_cli
from PIL import Image
from support import assert_cli_error, save_image

from i2i import Translator
from i2i.evaluate.evaluator import EvaluationDataset, Evaluator
from i2i.evaluate.feature_extractors import load_feature_extractor

SCORE_KEYS = {
    *("fid", "kid", "fid_test", "dino_fid", "dino_kid"),
    *("fid_spread", "kid_spread", "fid_test_spread", "dino_fid_spread", "dino_kid_spread"),
    *("ssim", "change", "background_change", "pair_error", "target_psnr", "target_ssim"),
}
PROTOCOL_KEYS = {"direction", "features", "dino", "images", "references", "size"}


@pytest.fixture
def dataset_directory(tmp_path, make_random_image):
    """Domain B is brighter than domain A by 128."""
    for split, count in (("train", 7), ("test", 10)):
        for index in range(count):
            save_image(tmp_path / f"{split}A/{index}.png", make_random_image(32, 40) // 2)
            save_image(tmp_path / f"{split}B/{index}.png", make_random_image(32, 32) // 2 + 128)
    return tmp_path


def compute_scores(dataset_directory, direction, translate):
    dataset = EvaluationDataset([dataset_directory], direction)
    extractor = load_feature_extractor("random", torch.device("cpu"))
    return Evaluator(dataset, extractor, None).compute_scores(translate(dataset.inputs))


def test_correct_translation_scores_better_than_identity(dataset_directory):
    correct = compute_scores(dataset_directory, "a2b", lambda x: x + 128)
    identity = compute_scores(dataset_directory, "a2b", lambda x: x)
    assert correct["fid"] < identity["fid"] / 3 and abs(correct["kid"]) < identity["kid"] / 10
    assert (correct["change"], identity["change"], identity["ssim"]) == pytest.approx((128, 0, 1))
    assert compute_scores(dataset_directory, "b2a", lambda x: x - 128)["fid"] < identity["fid"] / 3


def test_cached_features_are_recomputed_after_images_change(dataset_directory, make_random_image):
    before = compute_scores(dataset_directory, "a2b", lambda x: x + 128)
    for path in dataset_directory.glob("trainB/*"):
        save_image(path, make_random_image(32, 32) // 8)
    after = compute_scores(dataset_directory, "a2b", lambda x: x + 128)
    assert after["fid"] > 2 * before["fid"] and after["fid_test"] == before["fid_test"]


def test_eval_command_scores_models_and_baseline(
    dataset_directory, model_path, identity_path, features_path
):
    from transformers import Dinov2Config, Dinov2Model  # slow to import

    dino_directory, grid_path = dataset_directory / "dino", dataset_directory / "grid.png"
    config = Dinov2Config(hidden_size=24, num_hidden_layers=1, num_attention_heads=2)
    Dinov2Model(config).save_pretrained(dino_directory)
    options = ["--beside", identity_path, "--features", features_path, "--dino", dino_directory]
    options += ["--sheet", grid_path, "--json"]
    result = call_cli("eval", model_path, dataset_directory, *options, check=True)
    report = json.loads(result.stdout)
    assert report.keys() == {"model", "baseline", "beside", *SCORE_KEYS, *PROTOCOL_KEYS}
    assert report["baseline"].keys() == SCORE_KEYS
    assert (report["images"], report["references"], report["size"]) == (10, 17, 32)
    assert report["features"] == str(features_path)
    assert report["beside"] == [{"model": str(identity_path), **report["baseline"]}]
    assert report["background_change"] > 3 and report["ssim"] < 0.99
    assert all(report[key] != report["baseline"][key] for key in ("fid", "kid", "dino_fid"))
    first_input, first_output, _ = np.vsplit(np.asarray(Image.open(grid_path))[:, :32], 3)
    expected_input = np.asarray(Image.open(dataset_directory / "testA/0.png"))[:, 4:36]
    assert np.array_equal(first_input, expected_input)
    assert np.array_equal(first_output, Translator(model_path)(first_input))


def test_eval_command_reports_error_of_side_by_side_pairs(
    tmp_path, identity_path, make_random_image
):
    for index in range(3):
        left = make_random_image(32, 32) // 2
        save_image(tmp_path / f"test/{index}.png", np.hstack([left, left + 7]))
    options = ("--features", "random", "--dino", "none")
    result = call_cli("eval", identity_path, tmp_path, *options, check=True)
    *_, headings, baseline_row, model_row = result.stdout.splitlines()
    assert headings.endswith("pair error") and "untranslated" in baseline_row
    assert model_row.endswith(" 7.0")


def test_eval_command_reports_invalid_arguments_in_one_line(data, dataset_directory, model_path):
    for arguments, cause in [
        ((data,), "testA"),
        ((dataset_directory, "--features", model_path), "Inception"),
        ((dataset_directory, "--sheet", dataset_directory / "testB/0.png"), "overwrite"),
    ]:
        assert_cli_error(call_cli("eval", model_path, *arguments), cause)


@pytest.mark.skipif("HUB_TESTS" not in os.environ, reason="it downloads weights; set HUB_TESTS=1")
def test_inception_features_match_timm():
    script = (
        "import numpy as np, torch\n"
        "from i2i.evaluate.feature_extractors import DEFAULT_INCEPTION, load_feature_extractor\n"
        "ramp = np.uint8(np.arange(299 * 299 * 3) ** 2 // 99999 % 256).reshape(299, 299, 3)\n"
        "features = load_feature_extractor(DEFAULT_INCEPTION, torch.device('cpu'))([ramp])[0]\n"
        "print(features.view(8, -1).square().sum(1).tolist())"
    )
    environment = {**os.environ, "HF_HUB_OFFLINE": "0"}
    actual = json.loads(subprocess.check_output([sys.executable, "-c", script], env=environment))
    expected = [36.75, 32.54, 29.113, 27.962, 47.454, 73.898, 77.102, 60.127]
    assert actual == pytest.approx(expected, 1e-3)
