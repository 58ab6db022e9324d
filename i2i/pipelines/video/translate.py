"""Translating a video file. Decoding, inference and encoding run concurrently."""

import itertools
import logging
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import av

from i2i.errors import I2IError, VideoError
from i2i.filesystem import atomic_path
from i2i.images import DecodedImage
from i2i.pipelines.video import get_container
from i2i.pipelines.video.frames import VideoFrame
from i2i.pipelines.video.reader import VideoReader
from i2i.pipelines.video.tracks import (
    Track,
    add_track,
    copy_file_metadata,
    copy_stream_metadata,
    is_bitmap_subtitle,
)
from i2i.pipelines.video.writer import VideoEncoder, open_output
from i2i.runtime.frame_processor import FrameProcessor

log = logging.getLogger(__name__)

_Items = Generator[VideoFrame | av.Packet, None, None]
_PREFETCH_COUNT = 4


def translate_video(
    input_path: Path,
    output_path: Path,
    processor: FrameProcessor,
    max_size: int | None = None,
    quality: int | None = None,
    on_progress: Callable[[float], None] = lambda fraction: None,
) -> None:
    try:
        with VideoReader(input_path, max_size) as reader:
            decoded = _prefetch_in_thread(reader.read_items())
            translated = _prefetch_in_thread(translate_frames(decoded, processor))
            with closing(decoded), closing(translated):
                _write_items(reader, translated, output_path, quality, on_progress)
    except I2IError as error:
        raise VideoError(f"cannot translate {input_path}: {error.cause}", error.remedy) from None
    except (av.FFmpegError, OSError) as error:
        raise VideoError(
            f"cannot translate {input_path} to {output_path}: {error.strerror}",
            "check that it is a complete video, and that the disk has free space",
        ) from None


def _prefetch_in_thread(items: _Items) -> _Items:
    """Yield `items`, which another thread produces up to `_PREFETCH_COUNT` in advance."""
    executor = ThreadPoolExecutor(1)
    try:
        futures = deque(executor.submit(next, items, None) for _ in range(_PREFETCH_COUNT))
        while (item := futures.popleft().result()) is not None:
            futures.append(executor.submit(next, items, None))
            yield item
    finally:
        executor.shutdown(cancel_futures=True)
        items.close()


def translate_frames(items: Iterable[Any], processor: FrameProcessor) -> _Items:
    """Items other than frames pass through."""
    translate = processor.start_clip()
    for item in items:
        if isinstance(item, VideoFrame):
            image = DecodedImage(item.rgb, item.alpha).fill_transparent_pixels()
            item = replace(item, rgb=translate(image.rgb))
        yield item


def _write_items(
    reader: VideoReader,
    items: _Items,
    output_path: Path,
    quality: int | None,
    on_progress: Callable[[float], None],
) -> None:
    leading_packets = []
    while not isinstance(first_frame := next(items), VideoFrame):
        leading_packets.append(first_frame)
    options = {"movflags": "+faststart"} if get_container(output_path) in ("mp4", "mov") else {}
    with atomic_path(output_path) as partial_path, open_output(partial_path, options) as output:
        encoder = VideoEncoder(output, first_frame, reader.frame_rate, reader.time_base, quality)
        copy_file_metadata(reader.container, output)
        copy_stream_metadata(reader.video, encoder.stream)
        tracks, omissions = _add_tracks(reader, output)
        for item in itertools.chain(leading_packets, [first_frame], items):
            if isinstance(item, VideoFrame):
                encoder.write_frame(item)
                if reader.duration_seconds:
                    seconds = (item.pts - first_frame.pts) * reader.time_base
                    on_progress(min(1, seconds / reader.duration_seconds))
            elif track := tracks.get(item.stream.index):
                track.write_packet(item)
        encoder.flush()
        for track in tracks.values():
            track.flush()
    if omissions:
        log.warning("%s leaves out %s", output_path, ", ".join(omissions))


def _add_tracks(reader: VideoReader, output: Any) -> tuple[dict[int, Track], list[str]]:
    """The tracks by source stream index, and a description of each stream that is left out."""
    tracks, omissions = {}, []
    location_indices = reader.find_location_streams()
    for stream in reader.container.streams:
        if stream is reader.video or _is_written_by_muxer(stream):
            continue
        description = f"{stream.type} stream {stream.index}"
        if stream.index in location_indices:
            omissions.append(f"{description} (it contains a location)")
        elif track := add_track(stream, output):
            tracks[stream.index] = track
            if is_bitmap_subtitle(stream):
                log.warning(
                    "%s has bitmaps, which are copied unchecked for a location", description
                )
        else:
            omissions.append(description)
    return tracks, omissions


def _is_written_by_muxer(stream: Any) -> bool:
    """MP4 stores chapters and the timecode as data streams, and both are copied as metadata."""
    is_chapter_list = stream.type == "data" and stream.name == "bin_data"
    is_timecode = stream.type == "data" and "timecode" in stream.metadata
    return is_timecode or (is_chapter_list and bool(stream.container.chapters()))
