"""YUV4MPEG2 on a pipe: a header line, then each frame's marker line and planes.

Frames are read one at a time, with no probing, so a live source is not delayed.
"""

import itertools
import re
import select
from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction
from io import FileIO, RawIOBase

import av
import numpy as np

from i2i.errors import VideoError
from i2i.images import MAX_PIXELS
from i2i.pipelines.video.frames import (
    FULL_RANGE,
    LIMITED_RANGE,
    RgbConverter,
    VideoFrame,
    convert_from_frame,
    get_untagged_matrix,
    view_plane_rows,
)

_SIGNATURE = b"YUV4MPEG2 "
_MAX_LINE_BYTES = 1024
_MAX_EDGE = 32_768
_REMEDY = "write it with ffmpeg -f yuv4mpegpipe"
# FFmpeg's pixel format for each value of the header's C field.
_PIXEL_FORMATS = {
    **dict.fromkeys(("420", "420jpeg", "420mpeg2", "420paldv"), "yuv420p"),
    **{chroma: f"yuv{chroma}p" for chroma in ("411", "422", "444")},
    **{
        f"{chroma}p{bits}": f"yuv{chroma}p{bits}le"
        for chroma, bits in itertools.product((420, 422, 444), (9, 10, 12, 14, 16))
    },
    # With neutral chroma, because FFmpeg's gray formats ignore the range.
    **{f"mono{bits}": f"yuv420p{bits}le" for bits in (9, 10, 12, 16)},
    "mono": "yuv420p",
    "444alpha": "yuva444p",
}
_FIELD_ORDERS = {"p": None, "?": None, "t": "tff", "b": "bff"}
_RANGES = {"LIMITED": LIMITED_RANGE, "FULL": FULL_RANGE}


@dataclass(frozen=True)
class Y4mHeader:
    width: int
    height: int
    frame_rate: Fraction
    pixel_aspect: Fraction  # 0 if unknown
    chroma: str
    range_name: str | None
    field_order: str | None = None

    @property
    def pixel_format(self) -> str:
        return _PIXEL_FORMATS[self.chroma]

    @property
    def color_range(self) -> int:
        return _RANGES[self.range_name or ("FULL" if self.is_gray else "LIMITED")]

    @property
    def is_gray(self) -> bool:
        return self.chroma.startswith("mono")


def _parse_header(line: bytes) -> Y4mHeader:
    words = line.decode("ascii", "replace").split()[1:]
    fields = {"F": "0:0", "A": "0:0", "I": "p", "C": "420jpeg"}
    fields |= {word[0]: word[1:] for word in words if word[0] != "X"}
    extensions = dict(word.partition("=")[::2] for word in words if word[0] == "X")

    def get_field(key: str, pattern: str) -> str:
        if not re.fullmatch(pattern, value := fields.get(key, "")):
            raise VideoError(f"its header has {key}={value!a:.30}, which is not supported", _REMEDY)
        return value

    def parse_ratio(key: str) -> Fraction:
        numerator, denominator = map(int, get_field(key, r"\d{1,9}:\d{1,9}").split(":"))
        return Fraction(numerator, denominator) if denominator else Fraction(0)

    width, height = (int(get_field(key, r"[1-9]\d{0,9}")) for key in "WH")
    if width * height > MAX_PIXELS or max(width, height) > _MAX_EDGE:
        raise VideoError(
            f"its frames are {width}x{height}, which is over {MAX_PIXELS // 10**6} megapixels "
            f"or {_MAX_EDGE} pixels on an edge",
            "reduce its size",
        )
    range_name = extensions.get("XCOLORRANGE")
    return Y4mHeader(
        width,
        height,
        parse_ratio("F") or Fraction(25),
        parse_ratio("A"),
        get_field("C", "|".join(_PIXEL_FORMATS)),
        range_name if range_name in _RANGES else None,
        _FIELD_ORDERS[get_field("I", "[p?tb]")],
    )


def open_standard_stream(mode: str) -> FileIO:
    """Standard input for `mode` "r", and standard output for "w"."""
    file = FileIO("rw".index(mode), mode, closefd=False)
    if file.isatty():
        name = "input" if mode == "r" else "output"
        raise VideoError(f"standard {name} is a terminal", "connect it to a Y4M pipe or file")
    return file


class Y4mReader:
    """Reads the header at once. `file` is unbuffered, so a blocked read holds no lock at exit."""

    def __init__(self, file: RawIOBase) -> None:
        self._file, self._frame_count = file, 0
        if (signature := self._read_bytes(len(_SIGNATURE)).tobytes()) != _SIGNATURE:
            raise VideoError("it is not a Y4M stream" if signature else "it is empty", _REMEDY)
        self.header = _parse_header(_SIGNATURE + self._read_line())

    def read_frames(self, max_size: int | None = None) -> Iterator[VideoFrame]:
        """Each `pts` is the frame's index. An error is raised after every complete frame."""
        header, converter, error = self.header, None, None
        try:
            while frame := self._read_frame():
                converter = converter or RgbConverter(
                    frame,
                    header.pixel_aspect or Fraction(1),
                    max_size,
                    has_alpha=header.chroma == "444alpha",
                    field_order=header.field_order,
                )
                yield from converter.convert_frame(frame, Fraction(1))
        except VideoError as read_error:
            error = read_error
        if converter:
            yield from converter.flush()  # the deinterlacer holds a frame
        if error or not converter:
            raise error or VideoError("it has no frames", "check the command that writes it")

    def _read_frame(self) -> av.VideoFrame | None:
        if not (first_byte := self._read_bytes(1).tobytes()):
            return None
        if (first_byte + self._read_line()).split()[:1] != [b"FRAME"]:
            raise VideoError(f"it has no FRAME marker after {self._frame_count} frame(s)", _REMEDY)
        header = self.header
        frame = av.VideoFrame(header.width, header.height, header.pixel_format)
        bit_depth = frame.format.components[0].bits
        for index, rows in enumerate(view_plane_rows(frame)):
            if index and header.is_gray:
                rows.view("<u2" if bit_depth > 8 else "u1")[...] = 2 ** (bit_depth - 1)
            else:
                rows[...] = self._read_exactly(rows.size).reshape(rows.shape)
        frame.pts, frame.duration, frame.time_base = self._frame_count, 1, 1 / header.frame_rate
        frame.color_range = header.color_range
        self._frame_count += 1
        return frame

    def _read_line(self) -> bytes:
        line = b""
        while not line.endswith(b"\n"):
            if len(line) == _MAX_LINE_BYTES:
                raise VideoError(f"it has a header of over {_MAX_LINE_BYTES} bytes", _REMEDY)
            line += self._read_exactly(1).tobytes()
        return line

    def _read_exactly(self, byte_count: int) -> np.ndarray:
        if len(data := self._read_bytes(byte_count)) < byte_count:
            raise VideoError(
                f"it is truncated after {self._frame_count} frame(s)",
                "check the command that writes it",
            )
        return data

    def _read_bytes(self, byte_count: int) -> np.ndarray:
        """Fewer only at the end of the stream."""
        data, offset = np.empty(byte_count, np.uint8), 0
        while offset < byte_count and (count := self._file.readinto(data[offset:].data)) != 0:
            if count is None:  # another process made the pipe non-blocking
                select.select([self._file], [], [])
            offset += count or 0
        return data[:offset]


class Y4mWriter:
    """Writes progressive frames, each at once. They must have the size in `header`."""

    def __init__(self, file: RawIOBase, header: Y4mHeader) -> None:
        self._file, self._header = file, header
        rate, aspect = header.frame_rate, header.pixel_aspect
        words = [f"W{header.width}", f"H{header.height}", f"F{rate.numerator}:{rate.denominator}"]
        words += ["Ip", f"A{aspect.numerator}:{aspect.denominator if aspect else 0}"]
        words += [f"C{header.chroma}"]
        words += [f"XCOLORRANGE={header.range_name}"] if header.range_name else []
        self._write_bytes(_SIGNATURE + f"{' '.join(words)}\n".encode())

    def write_frame(self, frame: VideoFrame) -> None:
        header = self._header
        matrix = get_untagged_matrix(header.width, header.height)  # Y4M has no field for it
        image = convert_from_frame(frame, header.pixel_format, matrix, header.color_range)
        planes = view_plane_rows(image)[: 1 if header.is_gray else None]
        self._write_bytes(b"".join([b"FRAME\n", *(rows.tobytes() for rows in planes)]))

    def _write_bytes(self, data: bytes) -> None:
        remainder = memoryview(data)
        while remainder:
            if (count := self._file.write(remainder)) is None:  # a non-blocking pipe is full
                select.select([], [self._file], [])
            remainder = remainder[count or 0 :]
