"""The outputs of a live run. Each is a context manager that yields a `FrameSink`."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from fractions import Fraction
from pathlib import Path
from typing import Any, cast

from i2i.errors import CameraError, get_first_line
from i2i.filesystem import check_new_outputs
from i2i.images import DecodedImage, ImageArray, ImageSequence, is_image_file, write_image_sequence
from i2i.images.arrays import letterbox
from i2i.pipelines.live.inference import TranslatedFrame
from i2i.pipelines.live.sources import CameraMode
from i2i.pipelines.video import CONTAINER_BY_SUFFIX, CONTAINER_NAMES
from i2i.pipelines.video.frames import ColorMetadata, VideoFrame
from i2i.pipelines.video.recording import VideoRecording
from i2i.runtime.opencv import cv2

FrameSink = Callable[[TranslatedFrame], None]

_TICKS_PER_SECOND = 90_000
_MIN_PTS_STEP = _TICKS_PER_SECOND // 1000  # Matroska counts in milliseconds


def open_recording(
    path: Path,
    fps: float,
    quality: int | None = None,
    input_paths: Sequence[Path] = (),
    *,
    overwrite: bool = False,
) -> AbstractContextManager[FrameSink]:
    """A video, the last frame as an image, or a directory of numbered images.

    With `overwrite`, the earlier recording is kept until the first new frame arrives.
    """
    if path.is_dir() or not path.suffix:
        old_paths = sorted(path.resolve().glob(f"frame-{'[0-9]' * 7}*.jpg"))
        check_new_outputs(old_paths or [_get_frame_path(path, 0)], input_paths, overwrite=overwrite)
        return _open_frame_directory(path, quality, old_paths)
    check_new_outputs([path], input_paths, overwrite=overwrite)
    if is_image_file(path):
        return _open_last_frame_image(path, quality)
    if path.suffix.lower() in CONTAINER_BY_SUFFIX:
        return _open_video(path, fps, quality, overwrite)
    raise CameraError(f"cannot record to {path}", f"use {CONTAINER_NAMES}, an image or a directory")


def wrap_for_input(write_frame: FrameSink) -> FrameSink:
    """Return a sink that passes the camera's frame to `write_frame`, not its translation."""
    return lambda frame: write_frame(
        replace(frame, rgb=cast(ImageArray, cv2.cvtColor(frame.source.bgr, cv2.COLOR_BGR2RGB)))
    )


def _get_frame_path(directory: Path, frame_index: int) -> Path:
    return directory / f"frame-{frame_index:07d}.jpg"


def write_snapshot(path: Path, frame: TranslatedFrame, quality: int | None = None) -> None:
    write_image_sequence(path, ImageSequence([DecodedImage(frame.rgb)]), quality)


@contextmanager
def _open_frame_directory(
    directory: Path, quality: int | None, old_paths: list[Path]
) -> Iterator[FrameSink]:
    def write_frame(frame: TranslatedFrame) -> None:
        while old_paths:  # or two recordings would be interleaved
            old_paths.pop().unlink(missing_ok=True)
        write_snapshot(_get_frame_path(directory, frame.source.index), frame, quality)

    yield write_frame


@contextmanager
def _open_last_frame_image(path: Path, quality: int | None) -> Iterator[FrameSink]:
    frames: deque[TranslatedFrame] = deque(maxlen=1)
    try:
        yield frames.append
    finally:
        if frames:
            write_snapshot(path, frames[0], quality)


@contextmanager
def _open_video(
    path: Path, fps: float, quality: int | None, overwrite: bool
) -> Iterator[FrameSink]:
    """Frames keep their capture times, so dropped frames and outages do not speed it up."""
    video: VideoRecording | None = None
    start_time, pts = 0.0, -_MIN_PTS_STEP

    def write_frame(frame: TranslatedFrame) -> None:
        nonlocal video, start_time, pts
        start_time = start_time if video else frame.source.capture_time
        elapsed_seconds = frame.source.capture_time - start_time
        pts = max(pts + _MIN_PTS_STEP, round(elapsed_seconds * _TICKS_PER_SECOND))
        video_frame = VideoFrame(frame.rgb, pts, round(_TICKS_PER_SECOND / fps), ColorMetadata())
        if video:
            video.write_frame(video_frame)
            return
        if overwrite:
            path.unlink(missing_ok=True)
        frame_rate = Fraction(fps).limit_denominator(1001)
        video = VideoRecording(
            path, video_frame, frame_rate, Fraction(1, _TICKS_PER_SECOND), quality
        )

    try:
        yield write_frame
    finally:
        if video:
            video.close()


@contextmanager
def open_virtual_camera(mode: CameraMode) -> Iterator[FrameSink]:
    import pyvirtualcam

    try:
        device: Any = pyvirtualcam.Camera(mode.width, mode.height, mode.fps)
    except RuntimeError as error:
        raise CameraError(
            f"there is no virtual camera to write to ({get_first_line(error)[:80]})",
            "load v4l2loopback on Linux, or install OBS on Windows and macOS",
        ) from None
    with device:
        yield lambda frame: device.send(letterbox(frame.rgb, mode.width, mode.height))
