"""The motion between consecutive frames, as one vector for each block of 8x8 pixels."""

from typing import NamedTuple

import numpy as np

from i2i.compiler.cpu.codegen.temporal import BLOCK_SIZE
from i2i.images import ImageArray
from i2i.runtime.opencv import cv2
from i2i.runtime.temporal_kernels import Array

_DOWNSCALE_FACTOR = BLOCK_SIZE // 2  # so a block is 2x2 pixels of the downscaled frame
_MIN_FLOW_SIZE = 32  # the flow estimator's patches must fit
_MAX_FINE_FLOW_SIZE = 160  # above this downscaled size, flow at half of it is accurate enough
_MIN_MOTION_PIXELS = 0.3  # less is noise, and warping by it would only blur
_STATIC_PENALTY = 1.4  # in a flat region both errors are only noise, and the flow should win


class Motion(NamedTuple):
    vectors: Array  # float32 [rows, columns, 2]: x and y to the previous frame, in pixels
    errors: Array  # float32 [rows, columns]: how far the frames differ even so, in 8-bit values


def _halve_size(image: Array) -> Array:
    return cv2.resize(image, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)


def _compute_block_errors(first: Array, second: Array) -> Array:
    """The largest difference in each block."""
    red, green, blue = cv2.split(cv2.absdiff(first, second))
    errors = cv2.dilate(cv2.max(cv2.max(red, green), blue), np.ones((2, 2), np.uint8))
    return errors[1::2, 1::2].astype(np.float32)


class MotionEstimator:
    """Takes frames of one size, whose height and width are multiples of `BLOCK_SIZE`."""

    def __init__(self, first_frame: ImageArray) -> None:
        height, width = (size // _DOWNSCALE_FACTOR for size in first_frame.shape[:2])
        self._flow_size = (max(width, _MIN_FLOW_SIZE), max(height, _MIN_FLOW_SIZE))
        self._flow_estimator = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_ULTRAFAST)
        self._flow_estimator.setFinestScale(int(min(self._flow_size) > _MAX_FINE_FLOW_SIZE))
        self._previous = self._downscale_frame(first_frame)

    def estimate_motion(self, frame: ImageArray) -> Motion:
        previous, previous_gray = self._previous
        small, gray = self._previous = self._downscale_frame(frame)
        height, width = frame.shape[:2]
        flow = self._flow_estimator.calc(gray, previous_gray, None)  # type: ignore[call-overload]
        grid_size = (width // BLOCK_SIZE, height // BLOCK_SIZE)
        x, y = cv2.split(cv2.resize(flow, grid_size, interpolation=cv2.INTER_AREA))
        x = cv2.medianBlur(x, 5) * (width / self._flow_size[0])
        y = cv2.medianBlur(y, 5) * (height / self._flow_size[1])
        small_flow = cv2.merge([x / _DOWNSCALE_FACTOR, y / _DOWNSCALE_FACTOR])
        small_flow = cv2.resize(small_flow, None, fx=2, fy=2, interpolation=cv2.INTER_NEAREST)
        flags = cv2.INTER_LINEAR | cv2.WARP_RELATIVE_MAP
        warped = cv2.remap(previous, small_flow, None, flags, None, cv2.BORDER_REPLICATE)
        warped_errors = _compute_block_errors(small, warped)
        # Flow bleeds out of moving objects, and would drag a static background along.
        static_errors = _compute_block_errors(small, previous)
        is_moving = warped_errors < static_errors * _STATIC_PENALTY
        is_moving &= cv2.magnitude(x, y) > _MIN_MOTION_PIXELS
        vectors = cv2.merge([x * is_moving, y * is_moving])
        return Motion(vectors, np.where(is_moving, warped_errors, static_errors))

    def _downscale_frame(self, frame: ImageArray) -> tuple[Array, Array]:
        """The RGB image for matching, and the gray one for the flow."""
        small = _halve_size(_halve_size(frame))  # OpenCV vectorizes only this factor
        gray = cv2.resize(cv2.cvtColor(small, cv2.COLOR_RGB2GRAY), self._flow_size)
        return cv2.blur(small, (3, 3)), gray  # aliasing would count as an error at sharp edges
