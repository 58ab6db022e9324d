"""Telling a color shift and a style from other differences between unpaired domains."""

import numpy as np
import pytest
from synthetic_scenes import make_scenes, render_night, write_scenes

from i2i.images.dataset import find_domains
from i2i.train.domain_difference import classify_domain_difference

IMAGE_COUNT, SIZE = 16, 64


def classify_scenes(directory, sources, targets):
    paths = [write_scenes(directory / "a", sources), write_scenes(directory / "b", targets)]
    return classify_domain_difference(find_domains(paths, "train"))


def add_grain(scenes):
    return scenes + np.random.default_rng(0).normal(0, 0.08, (*scenes.shape[:3], 1))


def add_striped_subject(scenes):
    scenes = scenes.copy()
    scenes[:, 36:56, 20:44:2], scenes[:, 36:56, 21:44:2] = 0.2, 0.6
    return scenes


@pytest.mark.parametrize(
    ("transform", "expected_kind", "expected_reason"),
    [
        (render_night, "tone", "darker"),
        (lambda scenes: scenes.mean(3, keepdims=True), "tone", "100% of image comparisons"),
        (lambda scenes: 0.4 * scenes + 0.5, "tone", "lighter"),
        (add_grain, "style", "more texture"),
        (lambda scenes: 0.5 * add_grain(scenes), "unknown", "texture differs"),
        (add_striped_subject, "subject", "similar"),
        (np.asarray, "subject", "similar"),
    ],
    ids=["night", "gray", "fog", "grain", "dark-grain", "subject", "identity"],
)
def test_classify_domain_difference_names_the_transform(
    transform, expected_kind, expected_reason, tmp_path
):
    sources, targets = (make_scenes(IMAGE_COUNT, seed, SIZE) for seed in (0, 1))
    actual = classify_scenes(tmp_path, sources, transform(targets))
    assert actual.kind == expected_kind and expected_reason in actual.reason


def test_classify_domain_difference_rejects_colorization(tmp_path):
    sources, targets = (make_scenes(IMAGE_COUNT, seed) for seed in (0, 1))
    actual = classify_scenes(tmp_path, sources.mean(3, keepdims=True), targets)
    assert actual.kind == "unknown" and "A has no colors" in actual.reason


def test_classify_domain_difference_ignores_small_shift_between_static_videos(tmp_path):
    frames = make_scenes(1, 0).repeat(IMAGE_COUNT, 0)
    assert classify_scenes(tmp_path, frames, frames + 0.01).kind == "subject"


def test_classify_domain_difference_needs_enough_images(tmp_path):
    actual = classify_scenes(tmp_path, make_scenes(5, 0), render_night(make_scenes(5, 1)))
    assert actual.kind == "unknown" and "too few" in actual.reason


def test_classify_domain_difference_accepts_blank_images(tmp_path):
    blank = np.zeros((IMAGE_COUNT, 1, 3, 3))
    assert classify_scenes(tmp_path, blank, blank).kind == "subject"
