"""Encoding frames into a container."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from fractions import Fraction
from pathlib import Path
from typing import Any

import av

from i2i.errors import VideoError
from i2i.filesystem import atomic_path
from i2i.images.arrays import letterbox
from i2i.images.color_space import BT709, UNSPECIFIED
from i2i.images.file_formats import BEST_QUALITY
from i2i.pipelines.video import get_container
from i2i.pipelines.video.frames import LIMITED_RANGE, VideoFrame, convert_from_frame

DEFAULT_QUALITY = 85
# Without these, an encoder buffers dozens of frames, which a crash would lose.
_NO_DELAY_OPTIONS = {
    "libx264": {"tune": "zerolatency"},
    "libx264rgb": {"tune": "zerolatency"},
    "libvpx-vp9": {"lag-in-frames": "0"},
}


def _choose_encoder(
    container: str, quality: int, is_even: bool, has_alpha: bool
) -> tuple[str, str, dict[str, str]]:
    """Codec, pixel format and options. Every player supports 4:2:0, but it needs even sizes."""
    is_lossless, crf = quality == BEST_QUALITY, round(14 + (BEST_QUALITY - quality) * 0.37)
    pixel_format = "yuv420p" if is_even else "yuv444p"
    if has_alpha and container == "mp4":
        raise VideoError("MP4 would lose its transparency", "use .mov, .mkv or .webm")
    if has_alpha and container == "mov":
        if is_lossless:
            return "png", "rgba", {}
        return "prores_ks", "yuva444p10le", {"profile": "4"}
    if container == "webm" or has_alpha:
        options = {"deadline": "realtime", "cpu-used": "7", "row-mt": "1"}
        if is_lossless:  # FFmpeg counts VP9 with RGB and alpha as experimental
            options |= {"lossless": "1", "strict": "experimental"}
            return "libvpx-vp9", "gbrap" if has_alpha else "gbrp", options
        options |= {"crf": str(crf + 8), "b": "0"}
        return "libvpx-vp9", "yuva420p" if has_alpha else pixel_format, options
    if is_lossless:
        return "libx264rgb", "rgb24", {"preset": "ultrafast", "qp": "0"}
    return "libx264", pixel_format, {"preset": "veryfast", "crf": str(crf)}


class VideoEncoder:
    """A video stream of `output`. Frames of another shape than `first_frame` are letterboxed."""

    def __init__(
        self,
        output: Any,
        first_frame: VideoFrame,
        frame_rate: Fraction,
        time_base: Fraction,
        quality: int | None,
        *,
        is_live: bool = False,
    ) -> None:
        self._output, self._time_base = output, time_base
        self._durations: dict[int, int] = {}  # by pts; encoders do not pass them on
        height, width = first_frame.rgb.shape[:2]
        is_even, has_alpha = width % 2 == height % 2 == 0, first_frame.alpha is not None
        codec, pixel_format, options = _choose_encoder(
            output.format.name, quality or DEFAULT_QUALITY, is_even, has_alpha
        )
        if is_live:
            options |= _NO_DELAY_OPTIONS[codec]
        self.stream = output.add_stream(codec, frame_rate, options)
        self.stream.time_base = time_base
        context, metadata = self.stream.codec_context, first_frame.color_metadata
        context.width, context.height, context.pix_fmt = width, height, pixel_format
        context.time_base, context.sample_aspect_ratio = time_base, metadata.pixel_aspect
        context.thread_type = "SLICE" if is_live else "AUTO"
        if metadata.is_tagged:
            context.color_primaries, context.color_trc = metadata.primaries, metadata.transfer
        if pixel_format.startswith("yuv"):
            context.colorspace = BT709 if metadata.is_tagged else UNSPECIFIED
            context.color_range = LIMITED_RANGE

    def write_frame(self, frame: VideoFrame) -> None:
        context = self.stream.codec_context
        size = (context.width, context.height)
        alpha = None if frame.alpha is None else letterbox(frame.alpha, *size)
        frame = replace(frame, rgb=letterbox(frame.rgb, *size), alpha=alpha)
        image = convert_from_frame(frame, context.pix_fmt, BT709, LIMITED_RANGE)
        image.pts, image.time_base = frame.pts, self._time_base
        self._durations[frame.pts] = frame.duration
        self._encode_frame(image)

    def flush(self) -> None:
        self._encode_frame(None)

    def _encode_frame(self, image: av.VideoFrame | None) -> None:
        for packet in self.stream.encode(image):
            packet.duration = self._durations.pop(packet.pts, 0)
            self._output.mux(packet)


@contextmanager
def open_output(path: Path, options: dict[str, str]) -> Iterator[Any]:
    """A container of the kind that the suffix names. An error in its trailer is raised too."""
    output = av.open(f"file:{path.absolute()}", "w", get_container(path), container_options=options)
    try:
        yield output
        output.close()
    finally:
        with suppress(av.FFmpegError):
            output.close()


def write_video(
    path: Path, frames: Iterator[VideoFrame], frame_rate: Fraction, quality: int | None = None
) -> None:
    """A video without other streams, from frames whose `pts` counts periods of `frame_rate`."""
    with atomic_path(path) as partial_path, open_output(partial_path, {}) as output:
        first_frame = next(frames)
        encoder = VideoEncoder(output, first_frame, frame_rate, 1 / frame_rate, quality)
        for frame in itertools.chain([first_frame], frames):
            encoder.write_frame(frame)
        encoder.flush()
