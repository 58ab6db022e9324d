"""Reading a camera on a thread, which keeps only the newest frame and reconnects."""

import logging
import sys
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from typing import Self, cast

from i2i.errors import CameraError
from i2i.images import ImageArray
from i2i.pipelines.live.sources import CameraMode, CameraSource
from i2i.runtime.opencv import cv2

log = logging.getLogger(__name__)

_CLOSE_SECONDS = 6  # a stalled stream blocks inside OpenCV until its timeout
_RETRY_SECONDS = 0.5


@dataclass(frozen=True)
class CapturedFrame:
    bgr: ImageArray
    index: int
    capture_time: float  # from time.perf_counter


def _open_first_capture(source: CameraSource, timeout_seconds: float) -> cv2.VideoCapture:
    capture, remedy = source.open(), "check that it is connected and not in use"
    if capture is None and sys.platform == "darwin" and source.is_device:
        # OpenCV shows the permission prompt, and fails without waiting for the answer.
        log.info("waiting for camera %s; allow access if macOS asks", source)
        deadline = time.monotonic() + timeout_seconds
        while capture is None and time.monotonic() < deadline:
            time.sleep(_RETRY_SECONDS)
            capture = source.open()
        remedy = f"allow this terminal under System Settings, Privacy & Security, Camera, {remedy}"
    if capture is None:
        raise CameraError(
            f"cannot open camera {source}",
            f"{remedy}, or give --camera another index, a stream URL or a video file",
        )
    return capture


def _read_frame(capture: cv2.VideoCapture) -> ImageArray | None:
    with suppress(cv2.error):  # some backends raise for an unplugged device or a corrupt frame
        has_frame, bgr = capture.read()
        return cast(ImageArray, bgr) if has_frame else None
    return None


class Camera:
    """Drivers queue frames, so a thread reads them all and a slow consumer skips the stale ones."""

    def __init__(self, source: CameraSource, reconnect_seconds: float = 0) -> None:
        self.source, self._reconnect_seconds = source, reconnect_seconds
        self._capture: cv2.VideoCapture | None = _open_first_capture(source, reconnect_seconds)
        self.mode = CameraMode.from_capture(self._capture)
        if not source.is_satisfied_by(self.mode):
            log.info("camera %s lacks the requested mode; it gives %s", source, self.mode)
        has_length = self._capture.get(cv2.CAP_PROP_FRAME_COUNT) > 0
        self.is_file = has_length if source.is_url else source.is_local_file
        self.has_ended = self.is_lost = False
        self._frame_count = 0
        self._newest_frame: CapturedFrame | None = None
        self._changed = threading.Condition()
        self._closing = threading.Event()
        self._reader_thread = threading.Thread(target=self._read_and_reconnect, daemon=True)

    def __enter__(self) -> Self:
        self._reader_thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._closing.set()
        self._reader_thread.join(_CLOSE_SECONDS)

    def take_frame(self, timeout_seconds: float) -> CapturedFrame | None:
        """The newest frame not yet taken. None at the timeout, or if the source has ended."""
        with self._changed:
            self._changed.wait_for(lambda: self._newest_frame or self.has_ended, timeout_seconds)
            frame, self._newest_frame = self._newest_frame, None
        return frame

    @property
    def is_exhausted(self) -> bool:
        with self._changed:
            return self.has_ended and self._newest_frame is None

    def _read_and_reconnect(self) -> None:
        can_reconnect = self.source.is_device or (self.source.is_url and not self.is_file)
        deadline = 0.0
        try:
            while True:
                if self._capture and self._read_frames(self._capture):
                    deadline = time.monotonic() + self._reconnect_seconds
                    if can_reconnect and self._reconnect_seconds and not self._closing.is_set():
                        log.info("camera %s stopped; trying to reconnect", self.source)
                # Checked before the delay, so that oversleeping cannot skip the only attempt.
                has_timed_out = time.monotonic() >= deadline
                if not can_reconnect or self._closing.wait(_RETRY_SECONDS):
                    return
                if has_timed_out:
                    self.is_lost = True
                    return
                self._capture = self.source.open()
        finally:
            with self._changed:
                self.has_ended = True
                self._changed.notify()

    def _read_frames(self, capture: cv2.VideoCapture) -> bool:
        """Read until `capture` ends, and return whether it delivered any frame."""
        first_index, start_time = self._frame_count, 0.0
        while not self._closing.is_set() and (bgr := _read_frame(capture)) is not None:
            if self.is_file:  # a file plays in real time, like a camera
                position_ms = capture.get(cv2.CAP_PROP_POS_MSEC)
                seconds = position_ms / 1000 or self._frame_count / self.mode.fps
                start_time = start_time or time.perf_counter() - seconds
                self._closing.wait(start_time + seconds - time.perf_counter())
            with self._changed:
                self._newest_frame = CapturedFrame(bgr, self._frame_count, time.perf_counter())
                self._changed.notify()
            self._frame_count += 1
        capture.release()
        return self._frame_count > first_index
