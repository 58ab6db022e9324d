"""Reading a video file as RGB frames, interleaved with the packets of its other streams."""

import logging
from collections.abc import Generator
from fractions import Fraction
from pathlib import Path
from typing import Any, Self

import av

from i2i.errors import VideoError
from i2i.filesystem import check_regular_file
from i2i.images import MAX_PIXELS
from i2i.pipelines.video.frames import RgbConverter, VideoFrame
from i2i.pipelines.video.tracks import has_coordinates
from i2i.pipelines.video.truncation import check_file_size, demux_to_declared_end

log = logging.getLogger(__name__)

# Playlists and scripts, whatever their suffix, would make FFmpeg open other files and URLs.
_PLAIN_FILES_ONLY = {
    "format_whitelist": "mov,matroska,avi,mpegts,mpeg,mpegvideo,asf,flv,ogg,yuv4mpegpipe",
    "protocol_whitelist": "file",
    "max_pixels": str(MAX_PIXELS),
    "flv_full_metadata": "1",  # for the declared file size
}
# FFmpeg's own VP8 and VP9 decoders ignore the alpha plane.
_ALPHA_DECODERS = {"vp8": "libvpx", "vp9": "libvpx-vp9"}
_MIN_OPAQUE_ALPHA = 253  # lossy codecs do not keep 255 exactly
_MAX_GAP_SECONDS = 10  # a longer gap between packets is a timestamp discontinuity


class VideoReader:
    def __init__(self, path: Path, max_size: int | None) -> None:
        self._path, self._max_size = path, max_size
        check_regular_file(path)
        self.container = self._open_container()
        check_file_size(path, self.container)
        self.video = self.container.streams.best("video")
        if self.video is None or self.video.disposition & av.stream.Disposition.attached_pic:
            raise VideoError("it has no video stream", "give a video")
        if self.video.codec_context is None:
            raise VideoError("its codec is not supported", "save it as H.264")
        if self.video.codec_context.width * self.video.codec_context.height > MAX_PIXELS:
            raise VideoError(
                f"its frames are over {MAX_PIXELS // 10**6} megapixels", "reduce its size"
            )
        self.frame_rate = _to_fraction(self.video.guessed_rate or self.video.average_rate or 25)
        self.time_base = _to_fraction(self.video.time_base)
        self.duration_seconds = (self.container.duration or 0) / av.time_base

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.container.close()

    def read_items(self) -> Generator[VideoFrame | av.Packet, None, None]:
        has_alpha, decoder = self._has_transparency(), _configure_decoder(self.video)
        converter, corrupt_count = None, 0
        first_aspect = coded_aspect = Fraction(1)
        aspect = _to_fraction(self.video.sample_aspect_ratio or 1)
        packet_timestampers = [_PacketTimestamper(stream) for stream in self.container.streams]
        step = max(1, round(1 / (self.frame_rate * self.time_base)))
        frame_timestamper = _FrameTimestamper(self.container.format.name, step)
        for packet in demux_to_declared_end(self.container):
            packet_timestampers[packet.stream.index].correct_timestamps(packet)
            if packet.stream is not self.video:
                yield packet
                continue
            for frame in decoder.decode(packet):
                frame_timestamper.correct_timestamps(frame)
                corrupt_count += bool(frame.is_corrupt)
                if frame.key_frame or converter is None:  # otherwise the decoder may be ahead
                    coded_aspect = _to_fraction(decoder.sample_aspect_ratio or coded_aspect)
                if converter is None:
                    first_aspect = coded_aspect
                    converter = RgbConverter(frame, aspect, self._max_size, has_alpha)
                yield from converter.convert_frame(frame, coded_aspect / first_aspect)
        if converter is None:
            raise VideoError("none of its frames can be decoded", "copy or save it again")
        yield from converter.flush()
        if corrupt_count:
            log.warning("%s has %d corrupt or truncated frame(s)", self._path, corrupt_count)

    def find_location_streams(self) -> set[int]:
        """The indices of the subtitle streams that contain coordinates."""
        if not self.container.streams.subtitles:
            return set()
        with self._open_container() as container:
            packets = container.demux(container.streams.subtitles)
            return {packet.stream.index for packet in packets if has_coordinates(packet)}

    def _open_container(self) -> Any:
        return av.open(f"file:{self._path.absolute()}", options=_PLAIN_FILES_ONLY)

    def _has_transparency(self) -> bool:
        """Screen recorders and editors often write an alpha plane that is opaque throughout."""
        video_format = self.video.codec_context.format
        if not (_get_alpha_decoder(self.video) or video_format is None or _has_alpha(video_format)):
            return False
        with self._open_container() as container:
            stream = container.streams[self.video.index]
            decoder = _configure_decoder(stream)
            for packet in container.demux(stream):
                for frame in decoder.decode(packet):
                    if not _has_alpha(frame.format):
                        return False
                    if frame.to_ndarray(format="rgba")[..., 3].min() < _MIN_OPAQUE_ALPHA:
                        return True
        return False


def _has_alpha(video_format: Any) -> bool:
    return video_format.has_palette or any(part.is_alpha for part in video_format.components)


def _get_alpha_decoder(stream: Any) -> str | None:
    has_alpha = any(key.lower() == "alpha_mode" for key in stream.metadata)
    return _ALPHA_DECODERS.get(stream.codec_context.codec.canonical_name) if has_alpha else None


def _configure_decoder(stream: Any) -> Any:
    decoder = stream.codec_context
    if name := _get_alpha_decoder(stream):
        decoder = av.CodecContext.create(name, "r")
        for field in ("colorspace", "color_range", "color_primaries", "color_trc"):
            setattr(decoder, field, getattr(stream.codec_context, field))
    decoder.thread_type = "AUTO"
    decoder.options = {"max_pixels": str(MAX_PIXELS)}
    return decoder


def _to_fraction(value: Fraction | int) -> Fraction:
    return Fraction(value.numerator, value.denominator)  # PyAV has its own rational type


class _PacketTimestamper:
    """Starts timestamps at zero, and removes the jumps of joined camcorder or broadcast files."""

    def __init__(self, stream: av.stream.Stream) -> None:
        container, self._tick_seconds = stream.container, float(stream.time_base or 1)
        start_seconds = max(0, container.start_time or 0) / av.time_base
        self._offset = -round(start_seconds / self._tick_seconds)
        has_discontinuities = container.format.flags & av.format.Flags.ts_discont.value
        self._can_jump = has_discontinuities and stream.type in ("audio", "video")
        self._last_dts: int | None = None
        self._step = 1

    def correct_timestamps(self, packet: av.Packet) -> None:
        if packet.dts is not None:
            if self._can_jump and self._last_dts is not None:
                step = packet.dts + self._offset - self._last_dts
                if 0 <= step * self._tick_seconds < _MAX_GAP_SECONDS:
                    self._step = step
                self._offset += self._step - step
            packet.dts = self._last_dts = packet.dts + self._offset
        if packet.pts is not None:
            packet.pts += self._offset


class _FrameTimestamper:
    """Gives each decoded frame a duration, and a strictly increasing `pts`."""

    def __init__(self, container_name: str, default_step: int) -> None:
        self._has_pts = container_name != "avi"  # which stores only the decoding order
        self._step = default_step
        self._last_pts: int | None = None

    def correct_timestamps(self, frame: av.VideoFrame) -> None:
        pts = frame.pts if self._has_pts and frame.pts is not None else frame.dts
        if self._last_pts is not None:
            pts = self._last_pts + self._step if pts is None else max(pts, self._last_pts + 1)
        frame.pts = self._last_pts = pts or 0
        frame.duration = frame.duration or self._step
