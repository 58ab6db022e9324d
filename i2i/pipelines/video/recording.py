"""A live recording. It is written in place, and plays whenever and however the writing stops."""

import os
import threading
from contextlib import ExitStack, suppress
from fractions import Fraction
from pathlib import Path

import av

from i2i.errors import VideoError
from i2i.filesystem import RECORDING_TAG
from i2i.pipelines.video import get_container
from i2i.pipelines.video.frames import VideoFrame
from i2i.pipelines.video.writer import VideoEncoder, open_output

_FRAGMENT_MS = 500
_SYNC_INTERVAL_SECONDS = 1
# hybrid_fragmented turns the fragments into an ordinary MP4 once the index has been written.
_MP4_OPTIONS = {"movflags": "+hybrid_fragmented", "frag_duration": str(1000 * _FRAGMENT_MS)}
_MATROSKA_OPTIONS = {"cluster_time_limit": str(_FRAGMENT_MS)}


class VideoRecording:
    """Creates `path`, which must not exist, and writes `first_frame` to it."""

    def __init__(
        self,
        path: Path,
        first_frame: VideoFrame,
        frame_rate: Fraction,
        time_base: Fraction,
        quality: int | None,
    ) -> None:
        options = _MP4_OPTIONS if get_container(path) in ("mp4", "mov") else _MATROSKA_OPTIONS
        path.parent.mkdir(parents=True, exist_ok=True)
        self._path, self._file = path, path.open("xb")
        self._header_bytes = self._playable_bytes = 0
        self._closing = threading.Event()
        self._sync_thread = threading.Thread(target=self._sync_periodically, daemon=True)
        self._sync_thread.start()
        self._stack = ExitStack()
        output = self._stack.enter_context(open_output(path, options | {"flush_packets": "1"}))
        output.metadata["comment"] = RECORDING_TAG
        self._encoder = VideoEncoder(
            output, first_frame, frame_rate, time_base, quality, is_live=True
        )
        self.write_frame(first_frame)
        self._header_bytes = self._playable_bytes

    def write_frame(self, frame: VideoFrame) -> None:
        try:
            self._encoder.write_frame(frame)
        except av.FFmpegError as error:
            self.close(error)
        # The muxers flush only whole fragments.
        self._playable_bytes = os.fstat(self._file.fileno()).st_size

    def close(self, write_error: av.FFmpegError | None = None) -> None:
        """Write the index. After a failed write, keep the complete fragments and raise."""
        if self._closing.is_set():
            return
        self._closing.set()
        try:
            with self._stack:
                self._encoder.flush()
        except av.FFmpegError as error:
            write_error = write_error or error
        self._sync_thread.join()
        with self._file:
            if write_error is None:
                os.fsync(self._file.fileno())
                return
            self._file.truncate(self._playable_bytes)  # players fail on a partial fragment
        outcome = "the earlier frames are kept"
        if self._playable_bytes == self._header_bytes:
            self._path.unlink()
            outcome = "nothing was recorded"
        raise VideoError(
            f"cannot write {self._path}: {write_error.strerror} ({outcome})",
            "check the free disk space",
        )

    def _sync_periodically(self) -> None:
        """Bound what a power failure loses. It has a thread because a sync can take seconds."""
        while not self._closing.wait(_SYNC_INTERVAL_SECONDS):
            with suppress(OSError):  # the muxer's next write reports a failing disk
                os.fsync(self._file.fileno())
