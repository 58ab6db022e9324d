"""Translating a Y4M stream from standard input. No frame is dropped: a slow model slows the writer.

There is one thread. The programs on both sides already run concurrently, and a signal or a closed
pipe then has no blocked thread to wait for.
"""

import itertools
import logging
from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import replace
from io import RawIOBase
from pathlib import Path

import av

from i2i.errors import I2IError, VideoError
from i2i.filesystem import check_named_output
from i2i.formats.locating import find_model
from i2i.pipelines.options import RunOptions
from i2i.pipelines.processor import create_processor
from i2i.pipelines.video import STANDARD_STREAM, get_container
from i2i.pipelines.video.frames import VideoFrame
from i2i.pipelines.video.translate import translate_frames
from i2i.pipelines.video.writer import write_video
from i2i.pipelines.video.y4m import Y4mHeader, Y4mReader, Y4mWriter, open_standard_stream
from i2i.runtime.frame_processor import FrameProcessor

log = logging.getLogger(__name__)


def run_pipe(
    options: RunOptions,
    output_path: Path,
    max_size: int | None,
    signal_handlers: AbstractContextManager[None],
) -> None:
    (model_name,) = options.model_names
    source = open_standard_stream("r")
    if output_path == STANDARD_STREAM:
        output: RawIOBase | Path = open_standard_stream("w")
    else:
        get_container(output := output_path)
        check_named_output(output_path, [find_model(model_name)], overwrite=options.overwrite)
    translator = options.open_translator(options.load_model(model_name))
    processor = create_processor(options, translator)
    is_gray_model = translator.model.info.output_channels == 1
    with signal_handlers:
        count = translate_y4m(source, output, processor, max_size, options.quality, is_gray_model)
    log.info("wrote %d frame(s) to %s, with %s", count, output_path, translator)


def translate_y4m(
    source: RawIOBase,
    output: RawIOBase | Path,
    processor: FrameProcessor,
    max_size: int | None = None,
    quality: int | None = None,
    is_gray_model: bool = False,
) -> int:
    """Write Y4M in the input's format to a stream, or a video to a path. Return the frame count."""
    frame_count = 0

    def count_frames(frames: Iterator[VideoFrame]) -> Iterator[VideoFrame]:
        nonlocal frame_count
        for frame in frames:
            yield frame
            frame_count += 1

    try:
        reader = Y4mReader(source)
        header = reader.header
        frames = count_frames(translate_frames(reader.read_frames(max_size), processor))
        if isinstance(output, Path):
            write_video(output, frames, header.frame_rate, quality)
        elif header.is_gray and not is_gray_model:  # the translation has color
            _write_y4m(output, replace(header, chroma="420jpeg", range_name="LIMITED"), frames)
        else:
            _write_y4m(output, header, frames)
    except I2IError as error:
        raise VideoError(f"cannot translate standard input: {error.cause}", error.remedy) from None
    except BrokenPipeError:
        raise VideoError(
            f"standard output was closed after {frame_count} frame(s)",
            "check the command that reads it",
        ) from None
    except (av.FFmpegError, OSError) as error:
        raise VideoError(
            f"cannot translate standard input after {frame_count} frame(s): {error.strerror}",
            "check the pipe, and that the disk has free space",
        ) from None
    return frame_count


def _write_y4m(file: RawIOBase, header: Y4mHeader, frames: Iterator[VideoFrame]) -> None:
    first_frame = next(frames)
    height, width, _ = first_frame.rgb.shape
    writer = Y4mWriter(file, replace(header, width=width, height=height))
    for frame in itertools.chain([first_frame], frames):
        writer.write_frame(frame)
