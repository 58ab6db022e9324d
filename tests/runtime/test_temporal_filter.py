import numpy as np
import pytest

from i2i.bundled import SAMPLES_DIRECTORY
from i2i.images import read_image
from i2i.runtime.frame_processor import FrameProcessor

COFFEE, ROCKET = (read_image(SAMPLES_DIRECTORY / name).rgb for name in ("coffee.jpg", "rocket.jpg"))


def add_noise(pixels, seed):
    return np.rint(np.random.default_rng(seed).normal(pixels, 2)).clip(0, 255).astype(np.uint8)


def draw_contours(rgb):
    """A fake model that amplifies noise. Unlike a real one, retraining cannot change it."""
    return np.rint(rgb + 40 * np.sin(rgb / 6)).clip(0, 255).astype(np.uint8)


def translate_clip(frames, translate=draw_contours, *, use_temporal_filter=True):
    processor = FrameProcessor(translate, use_temporal_filter=use_temporal_filter)
    return np.array(list(map(processor.start_clip(), frames)), float)


@pytest.mark.parametrize("speed", [0, 3])
def test_filter_halves_flicker_and_keeps_detail(speed):
    frames = [add_noise(COFFEE[80:320, 100 + speed * n :][:, :320], n) for n in range(16)]
    filtered, unfiltered = translate_clip(frames), translate_clip(frames, use_temporal_filter=False)

    def measure_flicker(clip):
        return np.abs(clip[1:, :, : 320 - speed] - clip[:-1, :, speed:]).mean()

    def measure_detail(clip):
        return np.abs(np.diff(clip[-1], axis=1)).mean()

    assert measure_flicker(filtered) < 0.5 * measure_flicker(unfiltered)
    assert measure_detail(filtered) > 0.7 * measure_detail(unfiltered)


def test_filter_resets_at_a_scene_cut():
    scenes = [COFFEE] * 4 + [ROCKET]
    frames = [add_noise(scene[:240, :320], seed) for seed, scene in enumerate(scenes)]
    expected = translate_clip(frames, use_temporal_filter=False)[-1]
    assert np.array_equal(translate_clip(frames)[-1], expected)


def test_filter_leaves_no_ghost_behind_a_fast_object():
    frames = [ROCKET[:240, :320].copy() for _ in range(6)]
    for index, frame in enumerate(frames):
        frame[100:140, 50 * index : 50 * index + 40] = 250
    actual, expected = translate_clip(frames, np.invert)[-1], 255 - frames[-1]
    error = np.abs(actual - expected)
    assert error[100:140, :245].mean() < 1 and error.max() < 20


@pytest.mark.parametrize("size", [(1, 1), (5, 900), (130, 33), (241, 319)])
def test_filter_preserves_an_identity_model_at_any_size(size, make_random_image):
    frames = [add_noise(make_random_image(*size) // 32, seed) for seed in range(3)]
    assert np.array_equal(translate_clip(frames, np.copy), frames)
