"""A video as training data: evenly spaced frames, which stay in memory as JPEG."""

import io
import logging
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from PIL import Image

from i2i.errors import DataError, I2IError, get_first_line
from i2i.images import ImageArray
from i2i.images.dataset import Domain, scan_domain
from i2i.pipelines.video import is_video_file

log = logging.getLogger(__name__)

MAX_FRAME_COUNT = 512
_MAX_FRAME_SIZE = 1280
_MAX_FULL_DECODE_SECONDS = 600  # of a longer video, only the keyframes are decoded


@dataclass(frozen=True)
class VideoDomain(Domain):
    """`root` is the video file, and each path is `root / FRAME_INDEX`."""

    jpeg_by_path: Mapping[Path, bytes] = field(default_factory=dict, repr=False, compare=False)

    def _read_file(self, path: Path, min_size: int | None, keep_bit_depth: bool) -> ImageArray:
        image = Image.open(io.BytesIO(self.jpeg_by_path[path]))
        if min_size:
            image.draft("RGB", (min_size, min_size))
        return np.asarray(image)


def open_domain(path: Path) -> Domain:
    """`path` is a directory of images, one image or a video."""
    if not (path.is_file() and is_video_file(path)):
        return scan_domain(path)
    import av

    try:
        frames = _sample_frames(path)
    except I2IError as error:
        raise DataError(f"cannot read {path}: {error.cause}", error.remedy) from None
    except av.FFmpegError as error:
        reason = error.strerror or get_first_line(error)
        raise DataError(f"cannot read {path} ({reason})", "copy or save it again") from None
    log.info("took %d frames of %s", len(frames), path)
    root = path.resolve()
    jpeg_by_path = {root / str(index): data for index, data in frames.items()}
    return VideoDomain(root, tuple(jpeg_by_path), jpeg_by_path=jpeg_by_path)


def _sample_frames(path: Path) -> dict[int, bytes]:
    """The stride doubles whenever there are too many, because a file's frame count may be wrong."""
    from i2i.pipelines.video.frames import VideoFrame
    from i2i.pipelines.video.reader import VideoReader

    jpeg_by_index, stride = dict[int, bytes](), 1
    with VideoReader(path, _MAX_FRAME_SIZE) as reader:
        if reader.duration_seconds > _MAX_FULL_DECODE_SECONDS:
            reader.video.codec_context.skip_frame = "NONKEY"
        frames = (item for item in reader.read_items() if isinstance(item, VideoFrame))
        for index, frame in enumerate(frames):
            if index % stride == 0:
                buffer = io.BytesIO()
                Image.fromarray(frame.rgb).save(buffer, "JPEG", quality=95, subsampling="4:4:4")
                jpeg_by_index[index] = buffer.getvalue()
            if len(jpeg_by_index) > MAX_FRAME_COUNT:
                stride *= 2
                jpeg_by_index = {n: data for n, data in jpeg_by_index.items() if n % stride == 0}
    return jpeg_by_index
