"""Temporal filtering, which removes the flicker from translated video.

The filter smooths the model's residual (translation minus frame). The
previous residual is warped by the scene's motion, and weighted by how well the frames match.
Averaging weakens the strokes, so each region is then sharpened up to the translation's detail.
If the model removes sensor noise, the residual is taken from a blurred frame, or it would return.
"""

from collections.abc import Callable

import numpy as np

from i2i.compiler.cpu.codegen.temporal import BLOCK_SIZE, MARGIN
from i2i.images import ImageArray
from i2i.images.arrays import is_gray
from i2i.runtime.motion import Motion, MotionEstimator
from i2i.runtime.opencv import cv2
from i2i.runtime.patches import Patch, plan_patches, translate_patches
from i2i.runtime.temporal_kernels import Array, run_blend, run_sharpen

_HISTORY_WEIGHT = 0.88  # of the previous residual, at full confidence
_FULL_CONFIDENCE_ERROR, _ZERO_CONFIDENCE_ERROR = 5, 14  # in 8-bit values
_MAX_FLOW_DISCONTINUITY_PIXELS = 8
_SCENE_CUT_FRACTION = 0.6  # of the blocks, with zero confidence

_GAIN_PER_LOST_DETAIL, _MAX_GAIN, _GAIN_HISTORY_WEIGHT = 3.0, 1.5, 0.7
_NOISE_DETAIL_FRACTION = 0.08  # of a static block: this much of the loss is sensor noise
_MIN_BLOCK_DETAIL = 200  # keeps the gain of a flat block near zero

_MAX_NOISE_STEP, _NOISE_ROW_STRIDE = 8, 16  # in 8-bit values between neighbors, and in rows
_MAX_NOISE_GAIN, _SMOOTHING_HISTORY_WEIGHT = 0.8, 0.8

_MIN_MEAN_CONFIDENCE = 0.9  # for skipping the model; a fade is below it

_CORNER_NEIGHBORS = np.ones((2, 2), np.uint8)


def _pad_to_blocks(image: ImageArray) -> ImageArray:
    bottom, right = (-size % BLOCK_SIZE for size in image.shape[:2])
    if bottom or right:
        return np.asarray(cv2.copyMakeBorder(image, 0, bottom, 0, right, cv2.BORDER_REPLICATE))
    return np.ascontiguousarray(image)


def _to_corners(blocks: Array) -> Array:
    """The minimum of the blocks around each corner, so that a block's 0 holds in all of it."""
    padded = cv2.copyMakeBorder(blocks, 0, 1, 0, 1, cv2.BORDER_REPLICATE)
    return cv2.erode(padded, _CORNER_NEIGHBORS)


def _measure_noise_removal(frame: ImageArray, translated: ImageArray) -> float:
    """From 0, if the translation keeps the frame's faint pixel-to-pixel changes, to 1."""
    before, after = (
        np.diff(image[::_NOISE_ROW_STRIDE].astype(np.float32), 2, axis=1)
        for image in (frame, translated)
    )
    before *= np.abs(before) <= _MAX_NOISE_STEP
    gain = (np.einsum("ijk,ijk", before, after) + 1) / (np.einsum("ijk,ijk", before, before) + 1)
    return float(np.clip(2 * (1 - gain / _MAX_NOISE_GAIN), 0, 1))


def _compute_confidence(motion: Motion) -> Array:
    """From 0 to 1, for each block."""
    margins = _ZERO_CONFIDENCE_ERROR - motion.errors
    confidence = np.clip(margins / (_ZERO_CONFIDENCE_ERROR - _FULL_CONFIDENCE_ERROR), 0, 1)
    # A block on a discontinuity has a vector that fits neither side.
    x, y = cv2.split(cv2.morphologyEx(motion.vectors, cv2.MORPH_GRADIENT, _CORNER_NEIGHBORS))
    return np.asarray(confidence * (cv2.max(x, y) < _MAX_FLOW_DISCONTINUITY_PIXELS))


def _plan_skip(
    motion: Motion, confidence: Array, patch_margin: int | None
) -> tuple[list[Patch], Array] | None:
    """The patches to translate, and the history's weights. None if the whole frame must be."""
    vectors, errors = motion
    # Where the scene enters the frame, nothing can match. That may be the outermost blocks only.
    entering = (-vectors[:, 0, 0], vectors[:, -1, 0], -vectors[0, :, 1], vectors[-1, :, 1])
    if np.concatenate(entering).max() > BLOCK_SIZE or confidence.mean() < _MIN_MEAN_CONFIDENCE:
        return None
    is_unmatched = errors >= _ZERO_CONFIDENCE_ERROR
    is_unmatched[[0, -1]] = is_unmatched[:, [0, -1]] = False
    if (patches := plan_patches(is_unmatched, patch_margin)) is None:
        return None
    weights = np.ones_like(confidence)
    for patch in patches:
        weights[patch.blocks] = confidence[patch.blocks]
    return patches, weights


class _ResidualHistory:
    """The filtered residual and its sharpening, for frames of one size in whole blocks."""

    def __init__(self, height: int, width: int) -> None:
        shape = (height + 2 * MARGIN, width + 2 * MARGIN, 3)
        self._history, self._spare_history = np.zeros((2, *shape), np.int16)
        self._blended = np.empty((height, width, 3), np.uint8)
        self._gains = np.zeros((height // BLOCK_SIZE, width // BLOCK_SIZE), np.float32)
        self._smoothing = 0.0

    def reset(self, frame: ImageArray, translated: ImageArray) -> None:
        self._gains = zeros = np.zeros_like(self._gains)
        vectors, self._smoothing = np.dstack([zeros, zeros]), 0.0
        self._blend_residual(frame, translated, vectors, zeros)  # also validates the arrays
        self._smoothing = _measure_noise_removal(frame, translated)
        if self._smoothing:
            self._blend_residual(frame, translated, vectors, zeros)

    def add_translation(
        self, frame: ImageArray, translated: ImageArray, vectors: Array, weights: Array
    ) -> None:
        details = self._blend_residual(frame, translated, vectors, weights)
        removal = _measure_noise_removal(frame, translated)
        self._smoothing = removal + _SMOOTHING_HISTORY_WEIGHT * (self._smoothing - removal)
        expected, actual = cv2.split(cv2.blur(details, (5, 5)))
        lost_fraction = (expected - actual) / (actual + _MIN_BLOCK_DETAIL)
        lost_fraction -= _NOISE_DETAIL_FRACTION * ((vectors[..., 0] == 0) & (vectors[..., 1] == 0))
        gains = np.clip(_GAIN_PER_LOST_DETAIL * lost_fraction, 0, _MAX_GAIN)
        gains += _GAIN_HISTORY_WEIGHT * (self._gains - gains)
        self._gains = np.minimum(gains, weights * (_MAX_GAIN / _HISTORY_WEIGHT**2))

    def advance(
        self, frame: ImageArray, patched: ImageArray, vectors: Array, weights: Array
    ) -> None:
        """Warp the residual onto `frame`. `patched` is translated only where `weights` need it."""
        self._blend_residual(frame, patched, vectors, weights)
        self._gains *= weights

    def render_frame(self) -> ImageArray:
        result: Array = cv2.blur(self._blended, (5, 5))
        run_sharpen(self._blended, result, _to_corners(self._gains))
        return result

    def _blend_residual(
        self, frame: ImageArray, translated: ImageArray, vectors: Array, weights: Array
    ) -> Array:
        old, new = self._history, self._spare_history
        if self._smoothing > 1 / 255:
            blurred, weight = cv2.blur(frame, (9, 9)), self._smoothing
            frame = np.asarray(cv2.addWeighted(blurred, weight, frame, 1 - weight, 0))
        images = (frame, translated, self._blended)
        details = run_blend(*images, old, new, vectors, _to_corners(weights))
        for view in (new, new.swapaxes(0, 1)):
            view[:MARGIN], view[-MARGIN:] = view[MARGIN], view[-MARGIN - 1]
        self._history, self._spare_history = new, old
        return details


class TemporalFilter:
    """The state of one clip. Call it with uint8 frames in order; a new size or a cut resets it.

    With `can_skip_frames`, a frame that the motion predicts gets the warped residual alone, and is
    not translated. That never happens twice in a row. `patch_margin` is the context, in pixels,
    that the model needs around a region. With it, the frame may also have a few regions that do
    not match, and only those are translated.
    """

    def __init__(self, can_skip_frames: bool = False, patch_margin: int | None = None) -> None:
        self._can_skip_frames, self._patch_margin = can_skip_frames, patch_margin
        self._shape: tuple[int, ...] = ()
        self._skipped_confidence: Array | None = None  # of the previous frame, if it was skipped
        self._is_gray = self._is_input_gray = False  # of the latest translation, and frame

    def __call__(self, frame: ImageArray, translated: ImageArray) -> ImageArray:
        return self.filter_frame(frame, lambda _: translated, can_skip=False)

    def filter_frame(
        self,
        frame: ImageArray,
        translate: Callable[[ImageArray], ImageArray],
        can_skip: bool = True,
    ) -> ImageArray:
        padded, was_input_gray = _pad_to_blocks(frame), self._is_input_gray
        self._is_input_gray = is_gray(frame)
        can_skip &= self._is_input_gray == was_input_gray  # only the model knows what color becomes
        if frame.shape != self._shape:
            self._shape, self._motion_estimator = frame.shape, MotionEstimator(padded)
            self._residual = _ResidualHistory(*padded.shape[:2])
            return self._start_scene(padded, translate(frame))
        motion = self._motion_estimator.estimate_motion(padded)
        confidence = _compute_confidence(motion)
        if np.mean(confidence == 0) >= _SCENE_CUT_FRACTION:
            return self._start_scene(padded, translate(frame))
        can_skip &= self._can_skip_frames and self._skipped_confidence is None
        if can_skip and (plan := _plan_skip(motion, confidence, self._patch_margin)):
            self._skipped_confidence, (patches, weights) = confidence, plan
            patched = _pad_to_blocks(translate_patches(frame, patches, translate))
            self._residual.advance(padded, patched, motion.vectors, weights)
        else:
            weights, translated = _HISTORY_WEIGHT * confidence, translate(frame)
            if self._skipped_confidence is not None:  # the history is two frames old
                weights *= _HISTORY_WEIGHT * self._skipped_confidence
            self._skipped_confidence, self._is_gray = None, is_gray(translated)
            translated = _pad_to_blocks(translated)
            self._residual.add_translation(padded, translated, motion.vectors, weights)
        result: Array = self._residual.render_frame()[: frame.shape[0], : frame.shape[1]]
        if self._is_gray:  # a color frame plus another frame's residual is not
            result = cv2.cvtColor(cv2.cvtColor(result, cv2.COLOR_RGB2GRAY), cv2.COLOR_GRAY2RGB)
        return np.ascontiguousarray(result)

    def _start_scene(self, padded: ImageArray, translated: ImageArray) -> ImageArray:
        self._skipped_confidence, self._is_gray = None, is_gray(translated)
        self._residual.reset(padded, _pad_to_blocks(translated))
        return translated
