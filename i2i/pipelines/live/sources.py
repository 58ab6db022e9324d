"""Opening a camera, a stream or a file through OpenCV, or Y4M on standard input."""

import logging
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import NamedTuple, Self, cast

import av

from i2i.errors import CameraError, VideoError
from i2i.pipelines.video.frames import VideoFrame, get_wide_color_space
from i2i.pipelines.video.reader import VideoReader
from i2i.pipelines.video.y4m import Y4mReader, open_standard_stream
from i2i.runtime.opencv import cv2

log = logging.getLogger(__name__)

_ASSUMED_FPS = 30  # for sources that report no rate, or an implausible one
_TIMEOUT_MS = 5000
_PROBED_INDEX_COUNT = 10


def redact_address(address: str) -> str:
    """A URL's user, path and query can all hold secrets, so messages show only its host."""
    scheme, separator, rest = address.partition("://")
    if not separator:
        return "..." if "?" in address else address.rpartition("@")[2]
    user, _, host = rest.rpartition("@")
    if re.search("[/?#]", user):
        return f"{scheme}://..."  # the host is ambiguous
    return f"{scheme}://{re.split(r'[/?#;\s]', host)[0]}"


class CameraMode(NamedTuple):
    width: int
    height: int
    fps: float

    @classmethod
    def from_capture(cls, capture: cv2.VideoCapture) -> Self:
        size = (capture.get(cv2.CAP_PROP_FRAME_WIDTH), capture.get(cv2.CAP_PROP_FRAME_HEIGHT))
        fps = capture.get(cv2.CAP_PROP_FPS)
        return cls(int(size[0]), int(size[1]), fps if 0.1 <= fps <= 500 else _ASSUMED_FPS)

    def __str__(self) -> str:
        return f"{self.width}x{self.height} at {self.fps:.4g} FPS"


@dataclass(frozen=True, repr=False)
class CameraSource:
    address: str  # an index, a device path, a URL, a file, or - for standard input
    size: tuple[int, int] | None = None  # requested from a device, like `fps`
    fps: float | None = None

    def __post_init__(self) -> None:
        if " ! " in self.address and not self.is_local_file:
            raise CameraError(  # without the address, which may hold a password
                "--camera is a GStreamer pipeline, which OpenCV's wheel cannot open",
                "run gst-launch-1.0 -q PIPELINE ! videoconvert ! y4menc ! fdsink "
                "| i2i-run --camera -",
            )

    def __str__(self) -> str:
        return redact_address(self.address)

    @property
    def is_device(self) -> bool:
        return self.address.isdecimal() or (not self.is_url and Path(self.address).is_char_device())

    @property
    def is_url(self) -> bool:
        return "://" in self.address

    @property
    def is_local_file(self) -> bool:
        return not self.is_url and Path(self.address).is_file()

    def open(self) -> cv2.VideoCapture | None:
        try:
            return self._open_capture()
        except cv2.error:  # some backends raise while a device is being plugged in
            return None

    def _open_capture(self) -> cv2.VideoCapture | None:
        if self.address == "-":
            return cast(cv2.VideoCapture, _Y4mCapture())
        if self.is_url:
            settings = [cv2.CAP_PROP_OPEN_TIMEOUT_MSEC, _TIMEOUT_MS]
            settings += [cv2.CAP_PROP_READ_TIMEOUT_MSEC, _TIMEOUT_MS]
            capture = cv2.VideoCapture(self.address, cv2.CAP_FFMPEG, settings)
        elif self.address.isdecimal():
            capture = cv2.VideoCapture(int(self.address[:9]))  # must fit a C int
        else:
            backend = cv2.CAP_V4L2 if self.is_device else cv2.CAP_FFMPEG
            capture = cv2.VideoCapture(self.address, backend)
        if not capture.isOpened():
            return None
        if self.is_device:
            self._request_mode(capture)
        elif self.is_local_file and _has_wide_color(path := Path(self.address)):
            return cast(cv2.VideoCapture, _WideColorCapture(path, capture))
        return capture

    def _request_mode(self, capture: cv2.VideoCapture) -> None:
        # Without compression, USB bandwidth allows only a few large frames per second.
        capture.set(cv2.CAP_PROP_FOURCC, cv2.VideoWriter.fourcc(*"MJPG"))
        if self.size:
            capture.set(cv2.CAP_PROP_FRAME_WIDTH, self.size[0])
            capture.set(cv2.CAP_PROP_FRAME_HEIGHT, self.size[1])
        if self.fps:
            capture.set(cv2.CAP_PROP_FPS, self.fps)

    def is_satisfied_by(self, mode: CameraMode) -> bool:
        has_requested_rate = not self.fps or abs(mode.fps - self.fps) < 0.5
        return has_requested_rate and self.size in (None, (mode.width, mode.height))


def list_cameras() -> Iterator[tuple[int, str, CameraMode]]:
    """Index, name and default mode of each camera that opens."""
    names = dict.fromkeys(range(_PROBED_INDEX_COUNT), "camera")
    if sys.platform == "linux":
        for path in Path("/sys/class/video4linux").glob("video*/name"):
            names[int(path.parent.name.removeprefix("video"))] = path.read_text().strip()
    for index, name in sorted(names.items()):
        if capture := CameraSource(str(index)).open():
            yield index, name, CameraMode.from_capture(capture)
            capture.release()


def _has_wide_color(path: Path) -> bool:
    """False for a file that only OpenCV can read."""
    try:
        with VideoReader(path, None) as reader:
            return any(map(get_wide_color_space, islice(reader.container.decode(reader.video), 1)))
    except (VideoError, av.FFmpegError):
        return False


class _WideColorCapture:
    """A `cv2.VideoCapture` for HDR and wide-gamut files, whose samples OpenCV reads as sRGB."""

    def __init__(self, path: Path, capture: cv2.VideoCapture) -> None:
        self._reader, self._capture, self._position_ms = VideoReader(path, None), capture, 0.0
        items = self._reader.read_items()
        self._frames = (item for item in items if isinstance(item, VideoFrame))

    def get(self, property_id: int) -> float:
        is_position = property_id == cv2.CAP_PROP_POS_MSEC
        return self._position_ms if is_position else self._capture.get(property_id)

    def read(self) -> tuple[bool, cv2.typing.MatLike | None]:
        try:
            frame = next(self._frames)
        except (StopIteration, VideoError, av.FFmpegError):
            return False, None
        self._position_ms = float(1000 * frame.pts * self._reader.time_base)
        return True, cv2.cvtColor(frame.rgb, cv2.COLOR_RGB2BGR)

    def release(self) -> None:
        self._frames.close()
        self._reader.container.close()
        self._capture.release()


class _Y4mCapture:
    """A `cv2.VideoCapture` for cameras that only another program, such as GStreamer, can open."""

    def __init__(self) -> None:
        try:
            reader = Y4mReader(open_standard_stream("r"))
        except VideoError as error:
            raise CameraError(f"cannot open camera -: {error.cause}", error.remedy) from None
        self._header, self._frames = reader.header, reader.read_frames()

    def get(self, property_id: int) -> float:
        properties = {
            cv2.CAP_PROP_FRAME_WIDTH: self._header.width,
            cv2.CAP_PROP_FRAME_HEIGHT: self._header.height,
            cv2.CAP_PROP_FPS: float(self._header.frame_rate),
        }
        return properties.get(property_id, 0)

    def read(self) -> tuple[bool, cv2.typing.MatLike | None]:
        try:
            return True, cv2.cvtColor(next(self._frames).rgb, cv2.COLOR_RGB2BGR)
        except VideoError as error:
            log.warning("camera - ended: %s", error.cause)
        except StopIteration:
            pass
        return False, None

    def release(self) -> None:
        pass
