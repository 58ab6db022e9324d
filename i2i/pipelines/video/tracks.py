"""What a translated video takes from its source: audio, subtitles, chapters and some tags."""

import io
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import av

# Audio that common players take in each container. Matroska takes anything.
_PLAYABLE_AUDIO = {
    "mp4": ("aac", "mp3", "ac3", "eac3", "alac", "flac", "opus"),
    "mov": ("aac", "mp3", "ac3", "eac3", "alac", "pcm_"),
    "webm": ("opus", "vorbis"),
    "matroska": ("",),
}
# The only layouts that libopus accepts, from the fewest channels to the most.
_OPUS_LAYOUTS = ("mono", "stereo", "3.0", "quad", "5.0", "5.1", "6.1", "7.1")
_SAMPLE_RATE = 48_000
# An allowlist, because other tags can hold a location or a device's serial number.
_FILE_TAGS = ("title", "creation_time", "date")
_STREAM_TAGS = ("title", "language", "timecode", "filename", "mimetype")
_BITMAP_CODECS = ("dvd_subtitle", "dvb_subtitle", "hdmv_pgs_subtitle", "xsub")
# The positions that drones, dash cameras and action cameras write as subtitles.
_COORDINATES = re.compile(
    r"""
      \b(gps|gnss|rtk|home)\s{0,3}[(:=\[][\s(]{0,3}([nsew]:?\s?)?[-+]?\d{1,3}\.\d  # GPS (8.54, ...
    | (\b|_)(lat|lon|lng|latitude|longt?itude)"?\s{0,3}[:=]?\s{0,3}[-+]?\d{1,3}[.,]\d
    | \bg[pnl](rmc|gga|gll),                                                    # NMEA sentences
    | \d\.\d{4,20}[^\d]{1,12}\d{1,5}\.\d{4}                                     # 47.3769, 8.5417
    | \d\s?°\s?\d{1,2}(\.\d{1,9})?\s?['\u2032\u2019]                            # 47° 22'
    | \d\s?°\s?[ns]\b.{0,20}\d\s?°\s?[ew]\b                                     # 47.4° N, 8.5° E
    """,
    re.IGNORECASE | re.VERBOSE,
)


def is_bitmap_subtitle(stream: av.stream.Stream) -> bool:
    context = stream.codec_context
    return context is not None and context.codec.canonical_name in _BITMAP_CODECS


def has_coordinates(packet: av.Packet) -> bool:
    context = packet.stream.codec_context
    if context is None or is_bitmap_subtitle(packet.stream):
        return False
    text = bytes(packet)
    if context.codec.canonical_name == "mov_text":
        text = text[2:]  # after its length
    elif context.codec.canonical_name == "ass":
        text = re.sub(rb"\{[^{}]*\}", b"", text)  # style overrides hold decimal positions
    return bool(_COORDINATES.search(text.decode(errors="replace")))


def copy_file_metadata(source: Any, output: Any) -> None:
    output.metadata.update(_select_tags(source.metadata, _FILE_TAGS))
    start_seconds = max(0, source.start_time or 0) / av.time_base  # the output starts at zero
    chapters = source.chapters()
    for chapter in chapters:
        offset = round(start_seconds / float(chapter["time_base"]))
        chapter |= {key: max(0, chapter[key] - offset) for key in ("start", "end")}
        chapter["metadata"] = _select_tags(chapter["metadata"], ("title",))
    output.set_chapters(chapters)


def copy_stream_metadata(source: Any, stream: Any) -> None:
    tags = dict(source.metadata)
    if "name" in tags:  # MP4 stores the title under this key
        tags.setdefault("title", tags["name"])
    stream.metadata.clear()
    stream.metadata.update(_select_tags(tags, _STREAM_TAGS))


def _select_tags(tags: Mapping[str, str], keys: tuple[str, ...]) -> dict[str, str]:
    return {key.lower(): value for key, value in tags.items() if key.lower() in keys}


class CopiedTrack:
    def __init__(self, source: Any, output: Any) -> None:
        self._output, self.stream = output, output.add_stream_from_template(source)

    def write_packet(self, packet: av.Packet) -> None:
        if packet.size:  # the empty ones at the end are for decoders
            packet.stream = self.stream
            self._output.mux(packet)

    def flush(self) -> None:
        pass


class TranscodedAudioTrack:
    def __init__(self, source: Any, output: Any) -> None:
        layout = source.codec_context.layout
        layout = av.AudioLayout(f"{layout.nb_channels}c") if "channels" in layout.name else layout
        codec, options = "aac", {}
        if output.format.name == "webm":
            codec, layout = "libopus", _choose_opus_layout(layout)
            if layout.nb_channels > 2:  # the default mapping swaps channels of 5.0 and 6.1
                options["mapping_family"] = "1"
        self._output = output
        self.stream = output.add_stream(codec, _SAMPLE_RATE, options, layout=layout.name)
        self.stream.codec_context.bit_rate = 96_000 * layout.nb_channels
        self._resampler: Any = None
        self._input_format: tuple[object, ...] = ()

    def write_packet(self, packet: av.Packet) -> None:
        for frame in packet.decode():
            # Broadcasts switch between stereo and surround, and a resampler takes one format.
            input_format = (frame.format.name, frame.layout.name, frame.sample_rate)
            if input_format != self._input_format:
                self._encode_frame(None)
                context, self._input_format = self.stream.codec_context, input_format
                self._resampler = av.AudioResampler(context.format, context.layout, _SAMPLE_RATE)
            self._encode_frame(frame)

    def flush(self) -> None:
        self._encode_frame(None)
        self._output.mux(self.stream.encode(None))

    def _encode_frame(self, frame: av.AudioFrame | None) -> None:
        for resampled in self._resampler.resample(frame) if self._resampler else ():
            self._output.mux(self.stream.encode(resampled))


def _choose_opus_layout(layout: av.AudioLayout) -> av.AudioLayout:
    """The smallest layout that has every channel, where a side channel may become a back one."""

    def get_positions(layout: av.AudioLayout) -> set[str]:
        names = (channel.name for channel in layout.channels)
        return {{"SL": "BL", "SR": "BR"}.get(name, name) for name in names}

    candidates = [av.AudioLayout(name) for name in _OPUS_LAYOUTS]
    for candidate in candidates:
        has_positions = get_positions(layout) <= get_positions(candidate)
        if has_positions and layout.nb_channels <= candidate.nb_channels:
            return candidate
    return candidates[-1]


type Track = CopiedTrack | TranscodedAudioTrack


def add_track(source: Any, output: Any) -> Track | None:
    """Add the counterpart of stream `source` to `output`. None if the container cannot hold it."""
    container = output.format.name
    if source.type == "attachment" and container == "matroska":  # the subtitles' fonts
        return CopiedTrack(source, output)
    if source.type not in ("audio", "subtitle") or source.codec_context is None:
        return None
    codec = source.codec_context.codec.canonical_name
    is_playable = source.type == "subtitle" or codec.startswith(_PLAYABLE_AUDIO[container])
    track: Track
    if is_playable and _can_copy(source, container):
        track = CopiedTrack(source, output)
    elif source.type == "audio":
        track = TranscodedAudioTrack(source, output)
    else:
        return None
    track.stream.disposition = source.disposition
    copy_stream_metadata(source, track.stream)
    return track


def _can_copy(source: Any, container: str) -> bool:
    """Only writing a header shows for sure whether a container takes a stream."""
    with suppress(ValueError, av.FFmpegError):
        with av.open(io.BytesIO(), "w", container) as probe:
            probe.add_stream_from_template(source)
            probe.start_encoding()
        return True
    return False
