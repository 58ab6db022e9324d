"""The inference thread between the camera and the outputs, and its working resolution."""

import logging
import math
import queue
import statistics
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Self, cast

from i2i import Translator
from i2i.images import ImageArray
from i2i.pipelines.live.camera import Camera, CapturedFrame
from i2i.runtime.frame_processor import FrameProcessor
from i2i.runtime.opencv import cv2

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.05  # keeps the keys and Ctrl-C responsive while no frame arrives
_SAMPLE_COUNT = 9  # frame times per adjustment
_MIN_LONGER_EDGE = 160  # below this, the scene is unrecognizable
# The load is the frame time as a fraction of the frame period. The hysteresis prevents oscillation.
_MIN_LOAD, _TARGET_LOAD, _MAX_LOAD = 0.45, 0.75, 0.95


@dataclass(frozen=True)
class TranslatedFrame:
    source: CapturedFrame
    rgb: ImageArray  # at the size of `source`
    working_size: tuple[int, int]  # the (width, height) at which the model ran


class ResolutionController:
    """Scales the working size so that the model sustains `target_fps`."""

    def __init__(self, target_fps: float) -> None:
        self._target_fps, self._scale = target_fps, 1.0
        self._frame_seconds: list[float] = []

    def get_working_size(self, width: int, height: int) -> tuple[int, int]:
        return max(1, round(width * self._scale)), max(1, round(height * self._scale))

    def record_frame_time(self, seconds: float, width: int, height: int) -> None:
        """`width` and `height` are the camera's, not the working size."""
        self._frame_seconds.append(seconds)
        if len(self._frame_seconds) < _SAMPLE_COUNT:
            return
        load = statistics.median(self._frame_seconds) * self._target_fps
        self._frame_seconds.clear()
        if _MIN_LOAD <= load <= _MAX_LOAD:
            return
        previous_scale, min_scale = self._scale, _MIN_LONGER_EDGE / max(width, height)
        self._scale = min(1.0, max(min_scale, self._scale * math.sqrt(_TARGET_LOAD / load)))
        if self._scale != previous_scale:
            size = self.get_working_size(width, height)
            log.info("working at %dx%d to hold %.4g FPS", *size, self._target_fps)


class InferenceWorker:
    """Translates the camera's newest frame on a thread, which runs inside a `with` block."""

    def __init__(
        self, camera: Camera, processor: FrameProcessor, controller: ResolutionController | None
    ) -> None:
        self._camera, self._controller = camera, controller
        self.strength = processor.strength  # any thread may set it, for the following frames
        self._start_clip(processor)
        self._switch_requests: queue.SimpleQueue[Callable[[], FrameProcessor]] = queue.SimpleQueue()
        self._results: queue.Queue[TranslatedFrame] = queue.Queue(1)
        self._closing = threading.Event()
        self._executor = ThreadPoolExecutor(1)

    def __enter__(self) -> Self:
        self._future = self._executor.submit(self._translate_frames)
        return self

    def __exit__(self, *_: object) -> None:
        self._closing.set()
        with suppress(queue.Empty):
            self._results.get_nowait()  # unblocks the thread's last `put`
        self._executor.shutdown()

    def switch_processor(self, open_processor: Callable[[], FrameProcessor]) -> None:
        """The worker thread calls `open_processor`, so the window responds during compilation."""
        self._switch_requests.put(open_processor)

    def is_finished(self) -> bool:
        """Re-raises an exception that ended the thread."""
        if not self._future.done():
            return False
        self._future.result()
        return self._results.empty()

    def take_frame(self) -> TranslatedFrame | None:
        with suppress(queue.Empty):
            return self._results.get(timeout=_POLL_SECONDS)
        return None

    def _start_clip(self, processor: FrameProcessor) -> None:
        self._processor = replace(processor, strength=self.strength)
        self._translate = self._processor.start_clip()

    def _translate_frames(self) -> None:
        while not (self._closing.is_set() or self._camera.is_exhausted):
            if not self._switch_requests.empty():
                open_processor = self._switch_requests.get()
                self._start_clip(open_processor())
            if self.strength != self._processor.strength:
                self._start_clip(self._processor)
            if frame := self._camera.take_frame(_POLL_SECONDS):
                self._results.put(self._translate_frame(frame))

    def _translate_frame(self, frame: CapturedFrame) -> TranslatedFrame:
        start_time, size = time.perf_counter(), (frame.bgr.shape[1], frame.bgr.shape[0])
        working_size = self._controller.get_working_size(*size) if self._controller else size
        bgr = cv2.resize(frame.bgr, working_size, interpolation=cv2.INTER_AREA)
        translated = self._translate(cast(ImageArray, cv2.cvtColor(bgr, cv2.COLOR_BGR2RGB)))
        rgb = cast(ImageArray, cv2.resize(translated, size))
        if self._controller:
            self._controller.record_frame_time(time.perf_counter() - start_time, *size)
        if isinstance(translator := self._processor.translate, Translator):
            working_size = translator.get_working_size(*working_size)
        return TranslatedFrame(frame, rgb, working_size)
