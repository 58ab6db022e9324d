"""The temporal filter's kernels against NumPy, and the frames for which it skips the model."""

from dataclasses import replace

import cv2
import numpy as np
import pytest
import reference
from support import compute_max_abs_error, make_random_network

from i2i.bundled import SAMPLES_DIRECTORY
from i2i.compiler.cpu import targets
from i2i.compiler.cpu.codegen.temporal import MARGIN, generate_blend, generate_sharpen
from i2i.errors import EngineError
from i2i.images import read_image
from i2i.model.architectures import ARCHITECTURES
from i2i.pipelines.processor import compute_receptive_radius
from i2i.runtime import temporal_kernels
from i2i.runtime.host_kernels import load_host_kernel
from i2i.runtime.patches import plan_patches, translate_patches
from i2i.runtime.temporal_filter import TemporalFilter

COFFEE = read_image(SAMPLES_DIRECTORY / "coffee.jpg").rgb


def interpolate_corners(corners):
    """Bilinear, at the pixel centers of 8x8 blocks."""
    for _ in range(2):
        positions = (np.arange(8 * (len(corners) - 1)) + 0.5) / 8
        corners = np.array([np.interp(positions, range(len(c)), c) for c in corners.T])
    return corners[..., None]


def warp_residual(residual, vectors):
    """Lanczos-3 with replicated edges, and one vector for each block."""
    warped = np.empty_like(residual)
    for row, column in np.ndindex(vectors.shape[:2]):
        matrices = []
        for index, shift, size in zip(
            (row, column), vectors[row, column, ::-1], residual.shape, strict=False
        ):
            samples = np.arange(-40, size + 40)
            distances = samples - (8 * index + np.arange(8)[:, None] + shift)
            taps = np.sinc(distances) * np.sinc(distances / 3) * (np.abs(distances) < 3)
            matrices.append(taps / taps.sum(1)[:, None] @ np.eye(size)[samples.clip(0, size - 1)])
        block = np.einsum("ay,bx,yxc->abc", *matrices, residual)
        warped[8 * row : 8 * row + 8, 8 * column : 8 * column + 8] = block
    return warped


@pytest.fixture(params=["host", "without_avx2"])
def kernels(request, monkeypatch):
    if request.param == "without_avx2":

        def reject_host():
            raise EngineError("this CPU has no AVX2")

        monkeypatch.setattr(targets, "detect_host_target", reject_host)
        monkeypatch.setattr(temporal_kernels, "_blend", load_host_kernel(generate_blend))
        monkeypatch.setattr(temporal_kernels, "_sharpen", load_host_kernel(generate_sharpen))
    return temporal_kernels


def test_kernels_match_numpy(kernels):
    random = np.random.default_rng(0)
    frame, translated, blurred = random.integers(0, 256, (3, 24, 40, 3), np.uint8)
    residual = random.integers(-200, 200, frame.shape).astype(float)
    vectors = np.float32(random.integers(-30 * 32, 30 * 32, (3, 5, 2)) / 32)
    vectors[1] /= 32  # fractions of a pixel, where the others reach beyond the margin
    vectors = np.rint(vectors * 32) / 32
    weights = random.random((4, 6), np.float32)
    history = np.pad(np.int16((residual + 256) * 64), [(MARGIN,) * 2] * 2 + [(0, 0)], "edge")
    blended, new_history = np.empty_like(frame), np.zeros_like(history)
    details = kernels.run_blend(frame, translated, blended, history, new_history, vectors, weights)

    change = warp_residual(residual, vectors) + frame - translated
    expected = (translated + interpolate_corners(weights) * change).clip(0, 255)
    assert compute_max_abs_error(blended, expected) < 0.51
    new_residual = new_history[MARGIN:-MARGIN, MARGIN:-MARGIN] / 64 - 256
    assert compute_max_abs_error(new_residual, expected - frame) < 0.02
    for index, image in enumerate((translated.astype(float), expected)):
        gradients = np.abs(image[1::2] - image[::2]).reshape(3, 4, 5, -1).sum((1, 3))
        assert details[..., index] == pytest.approx(gradients, rel=1e-4)

    expected = frame + interpolate_corners(weights) * (frame.astype(float) - blurred)
    kernels.run_sharpen(frame, blurred, weights)
    assert compute_max_abs_error(blurred, expected.clip(0, 255)) < 0.51


def test_filter_rejects_a_translation_of_another_shape():
    with pytest.raises(ValueError, match="expected C-contiguous uint8"):
        TemporalFilter()(COFFEE[:64, :64], COFFEE[:32, :64])


def filter_clip(frames, translate, patch_margin=None):
    """Return the results, and the indices of the frames that were translated."""
    temporal_filter, results, indices = TemporalFilter(True, patch_margin), [], []
    for frame in frames:
        results.append(
            temporal_filter.filter_frame(
                frame, lambda rgb: indices.append(len(results)) or translate(rgb)
            )
        )
    return np.array(results), indices


def make_pan(speed, frame_count=7):
    return [COFFEE[80:317, 100 + speed * index :][:, :315] for index in range(frame_count)]


@pytest.mark.parametrize("speed", [0, 1])
def test_filter_skips_every_second_predictable_frame(speed):
    frames = make_pan(speed)
    actual, indices = filter_clip(frames, np.invert)
    assert indices == [0, 2, 4, 6]
    expected, temporal_filter = np.invert(frames).astype(int), TemporalFilter()
    unskipped = np.array([temporal_filter(frame, ~frame) for frame in frames])
    assert np.abs(actual - expected).mean() <= 1.25 * np.abs(unskipped - expected).mean()


def make_fade():
    return [np.uint8(frame // 2 + 10 * index) for index, frame in enumerate(make_pan(0))]


def make_small_moving_object():
    frames = [frame // 2 for frame in make_pan(0)]
    for index, frame in enumerate(frames):
        frame[100:110, 40 * index : 40 * index + 10] = 255
    return frames


@pytest.mark.parametrize("make_frames", [make_fade, make_small_moving_object, lambda: make_pan(12)])
def test_filter_translates_every_unpredictable_frame(make_frames):
    assert filter_clip(make_frames(), np.invert)[1] == list(range(7))


def test_filter_keeps_a_gray_translation_of_color_frames_gray():
    actual, _ = filter_clip(make_pan(1), lambda rgb: rgb[..., :1].repeat(3, axis=2))
    assert np.ptp(actual, axis=3).max() == 0


def test_filter_translates_only_patches_around_a_small_moving_object():
    frames, areas = make_small_moving_object(), []
    actual, _ = filter_clip(frames, lambda rgb: areas.append(rgb.size) or ~rgb, patch_margin=1)
    assert sum(areas) < 4.5 * frames[0].size  # of 7 frames
    assert compute_max_abs_error(actual, np.invert(frames)) < 20


@pytest.mark.parametrize("seed", range(20))
def test_patches_equal_the_whole_translation_around_each_block(seed, make_random_image):
    random = np.random.default_rng(seed)
    radius, frame = int(random.integers(1, 18)), make_random_image(*random.integers(250, 330, 2))
    mask = np.zeros([-(-size // 8) for size in frame.shape[:2]], bool)
    mask.flat[random.integers(mask.size, size=3)] = True

    def translate(rgb):
        return np.uint8(
            cv2.boxFilter(rgb, cv2.CV_32S, (2 * radius + 1,) * 2, normalize=False) % 256
        )

    patches, covered = plan_patches(mask, radius), np.zeros_like(mask)
    for patch in patches:
        covered[patch.blocks] = True
    assert covered[mask].all()
    used = cv2.dilate(np.uint8(covered), np.ones((3, 3))).repeat(8, 0).repeat(8, 1) > 0
    used = used[: frame.shape[0], : frame.shape[1]]
    assert np.array_equal(
        translate_patches(frame, patches, translate)[used], translate(frame)[used]
    )


@pytest.mark.parametrize("name", ["edge", "compact"])
def test_receptive_radius_bounds_the_effect_of_a_pixel(name, make_random_image):
    layers = ARCHITECTURES[name].layers(8)
    assert compute_receptive_radius([replace(layer, norm=True) for layer in layers[:1]]) is None
    layers = [replace(layer, norm=False) for layer in layers]
    generator, radius = make_random_network(layers).fold_weights(), compute_receptive_radius(layers)
    image, distances = make_random_image(16, 400), []
    expected = reference.translate(generator, image)
    for x in range(200, 204):
        changed = image.copy()
        changed[:, x] ^= 128
        is_changed = (reference.translate(generator, changed) != expected).any((0, 2))
        distances.append(np.abs(np.flatnonzero(is_changed) - x).max())
    assert 0.6 * radius < max(distances) <= radius


def test_filter_keeps_the_color_that_enters_a_gray_scene():
    frames = [frame[..., :1].repeat(3, axis=2) for frame in make_pan(0, 2)]
    frames[1][100:110, 100:110] = (255, 0, 0)
    assert np.array_equal(filter_clip(frames, np.copy, patch_margin=1)[0], frames)
