"""Assembling a live run: camera, inference thread, outputs and preview window."""

import functools
import itertools
import logging
import os
import time
from array import array
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from i2i import Translator
from i2i.bundled import list_bundled_models
from i2i.errors import CameraError
from i2i.pipelines.live.camera import Camera
from i2i.pipelines.live.inference import InferenceWorker, ResolutionController, TranslatedFrame
from i2i.pipelines.live.outputs import (
    FrameSink,
    open_recording,
    open_virtual_camera,
    wrap_for_input,
)
from i2i.pipelines.live.preview import PreviewWindow, check_display
from i2i.pipelines.live.server import serve_frames
from i2i.pipelines.live.sources import CameraSource
from i2i.pipelines.options import LiveOptions, RunOptions
from i2i.runtime.frame_processor import FrameProcessor

log = logging.getLogger(__name__)

_DEFAULT_TARGET_FPS = 30  # a faster camera does not justify a lower resolution, unless requested


class FrameStatistics:
    """Throughput, and latency from capture to output. All but the caption need one frame."""

    def __init__(self) -> None:
        self._latencies_ms = array("d")
        self._recent_times: deque[float] = deque(maxlen=30)
        self._first_time = 0.0
        self.last_frame: TranslatedFrame

    def add_frame(self, frame: TranslatedFrame) -> None:
        now = time.perf_counter()
        self.last_frame, self._first_time = frame, self._first_time or now
        self._recent_times.append(now)
        self._latencies_ms.append(1000 * (now - frame.source.capture_time))

    @property
    def frame_count(self) -> int:
        return len(self._latencies_ms)

    @property
    def dropped_count(self) -> int:
        return self.last_frame.source.index + 1 - self.frame_count

    @property
    def fps(self) -> float:
        seconds = self._recent_times[-1] - self._first_time
        return (self.frame_count - 1) / seconds if seconds else 1000 / self._latencies_ms[0]

    def compute_latency_ms(self, percentile: float) -> float:
        return float(np.percentile(self._latencies_ms, percentile))

    def format_caption(self) -> str:
        """The rate and median latency of the recent frames, and the working size."""
        if (count := len(self._recent_times)) < 2:
            return "starting"
        fps = (count - 1) / (self._recent_times[-1] - self._recent_times[0])
        width, height = self.last_frame.working_size
        return f"{fps:.1f} FPS   {np.median(self._latencies_ms[-count:]):.0f} ms   {width}x{height}"

    def __str__(self) -> str:
        return (
            f"{self.frame_count} frames at {self.fps:.1f} FPS, {self.dropped_count} dropped; "
            f"latency {self.compute_latency_ms(50):.1f} ms (p95 {self.compute_latency_ms(95):.1f})"
        )


@dataclass(frozen=True)
class LiveReport:
    translator: Translator  # the last one in use
    statistics: FrameStatistics
    error: CameraError | None  # if the camera was lost


class _ModelCycle:
    """The models that the N key steps through: those in the options, then the bundled ones."""

    def __init__(self, options: RunOptions) -> None:
        load_model = functools.cache(options.load_model)
        for name in options.model_names:
            load_model(name)  # an invalid one fails now, not during a recording
        self._options = options
        self._open = functools.cache(lambda name: options.open_translator(load_model(name)))
        self._names = itertools.cycle(dict.fromkeys([*options.model_names, *list_bundled_models()]))
        self.translator: Translator

    def open_next_processor(self) -> FrameProcessor:
        self.translator, options = self._open(next(self._names)), self._options
        log.info("running %s", self.translator)
        return FrameProcessor(self.translator, options.strength, options.use_temporal_filter)


def run_live(
    options: RunOptions,
    live: LiveOptions,
    output_path: Path | None,
    stop_watcher: AbstractContextManager[Callable[[], bool]],
) -> LiveReport:
    """`stop_watcher` is entered once the model has loaded, and yields a stop predicate."""
    input_path = live.input_recording_path
    if output_path and input_path and output_path.resolve() == input_path.resolve():
        raise CameraError(f"-o and --record-input are both {output_path}", "give different paths")
    source = CameraSource(live.camera_address, live.size, live.fps)
    if not source.is_local_file and not source.address.startswith("rtsp"):
        # By default, FFmpeg probes a stream for 5 s before it returns the first frame.
        probe_limits = "formatprobesize;65536|analyzeduration;300000"
        os.environ.setdefault("OPENCV_FFMPEG_CAPTURE_OPTIONS", probe_limits)
    camera = Camera(source, live.reconnect_seconds)
    camera_fps = camera.mode.fps
    if live.show_window:
        check_display()
    with ExitStack() as stack:
        sinks: list[FrameSink] = []
        if live.use_virtual_camera:
            sinks.append(stack.enter_context(open_virtual_camera(camera.mode)))

        def start_recording(path: Path) -> FrameSink:
            source_paths = [] if source.is_url else [Path(source.address)]
            recording = open_recording(
                path, camera_fps, options.quality, source_paths, overwrite=options.overwrite
            )
            return stack.enter_context(recording)

        if output_path:
            sinks.append(start_recording(output_path))
        if input_path:
            sinks.append(wrap_for_input(start_recording(input_path)))
        if live.server_address:
            sinks.append(stack.enter_context(serve_frames(live.server_address)))
        models = _ModelCycle(options)
        target_fps = min(camera_fps, live.fps or _DEFAULT_TARGET_FPS)
        controller = None if live.is_fixed_size else ResolutionController(target_fps)
        worker = InferenceWorker(camera, models.open_next_processor(), controller)
        is_stop_requested = stack.enter_context(stop_watcher)
        window = None
        if live.show_window:
            switch_model = functools.partial(worker.switch_processor, models.open_next_processor)
            window = stack.enter_context(PreviewWindow(camera_fps, worker, switch_model))
        with camera:
            statistics = dispatch_frames(
                worker, sinks, window, live.max_frame_count, is_stop_requested
            )
    if not statistics.frame_count:
        raise CameraError(f"camera {source} sent no frames", "check it, or try another --camera")
    log.info("%s", statistics)
    error = CameraError(f"camera {source} stopped sending frames", "check its connection")
    return LiveReport(models.translator, statistics, error if camera.is_lost else None)


def dispatch_frames(
    worker: InferenceWorker,
    sinks: Sequence[FrameSink] = (),
    window: PreviewWindow | None = None,
    max_frame_count: int | None = None,
    is_stop_requested: Callable[[], bool] = lambda: False,
) -> FrameStatistics:
    """Pass each translated frame to `window` and `sinks`, until any stop condition holds."""
    statistics, is_open = FrameStatistics(), True
    with worker:
        while is_open and statistics.frame_count != max_frame_count:
            if is_stop_requested() or worker.is_finished():
                break
            frame = worker.take_frame()
            if frame and window:
                window.show_frame(frame, statistics.format_caption())
            is_open = window is None or window.handle_events()
            if frame:
                for write_frame in sinks:
                    write_frame(frame)
                statistics.add_frame(frame)
    return statistics
