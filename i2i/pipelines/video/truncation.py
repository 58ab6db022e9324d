"""Detecting a truncated video. FFmpeg usually just ends early, without an error."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import av

from i2i.errors import VideoError

_MAX_MISSING_SECONDS = 1  # how far short of its declared duration a complete file may end
_HEADER_BYTES = 2**16
_EBML_SEGMENT = bytes.fromhex("18538067")
_ASF_FILE_PROPERTIES = bytes.fromhex("a1dcab8c47a9cf118ee400c00c205365")
_ASF_BROADCAST_FLAG = 1
_UNKNOWN_32_BIT_SIZE = 2**32 - 1


def check_file_size(path: Path, container: av.container.InputContainer) -> None:
    """Reject a file that is shorter than its headers declare, before any frame is translated."""
    format_name, actual_bytes = container.format.name.split(",")[0], path.stat().st_size
    with path.open("rb") as file:
        if format_name == "flv":
            text = container.metadata.get("filesize", "")
            declared_bytes = int(text) if text.isdecimal() else 0
        elif format_name in _SIZE_READERS:
            declared_bytes = _SIZE_READERS[format_name](file)
        else:
            return
    if actual_bytes < declared_bytes:
        raise VideoError(
            f"it is truncated, and stops at byte {actual_bytes:,} of {declared_bytes:,}",
            "copy it again",
        )


def demux_to_declared_end(container: av.container.InputContainer) -> Iterator[av.Packet]:
    """The packets. Raises at a partial one, or if they end before the declared duration."""
    format_name = container.format.name.split(",")[0]
    has_packet_sizes = format_name in ("mov", "matroska", "avi", "flv")
    declares_duration = format_name in ("mov", "matroska")
    duration, end_seconds, is_partial = (container.duration or 0) / av.time_base, 0.0, False
    end_offset = 0
    for packet in container.demux():
        if is_partial := has_packet_sizes and packet.is_corrupt:
            break
        if packet.pts is not None:
            packet_end = (packet.pts + (packet.duration or 0)) * packet.time_base
            end_seconds = max(end_seconds, float(packet_end))
        if packet.size:
            end_offset = (packet.pos or 0) + packet.size
        yield packet
    if format_name == "yuv4mpegpipe":  # its demuxer drops a partial frame
        is_partial = end_offset < container.size
    if is_partial or (declares_duration and end_seconds < duration - _MAX_MISSING_SECONDS):
        raise VideoError(f"it is truncated, and stops at {end_seconds:.1f} s", "copy it again")


# Each reader returns the size that the file must have at least, or 0 if it declares none.


def _read_mp4_size(file: BinaryIO) -> int:
    """The end of the last media box. Cameras append data that is no box."""
    declared_bytes = offset = 0
    while len(header := file.read(16)) == 16:
        box_bytes = int.from_bytes(header[:4])
        if (box_bytes := int.from_bytes(header[8:]) if box_bytes == 1 else box_bytes) < 8:
            break
        offset += box_bytes
        if header[4:8] == b"mdat":
            declared_bytes = offset
        file.seek(min(offset, os.fstat(file.fileno()).st_size))
    return declared_bytes


def _read_avi_size(file: BinaryIO) -> int:
    """The end of the last RIFF chunk: a file above 1 GiB has several."""
    offset = 0
    while (header := file.read(8))[:4] == b"RIFF":
        if (chunk_bytes := int.from_bytes(header[4:], "little")) == _UNKNOWN_32_BIT_SIZE:
            break
        offset += 8 + chunk_bytes
        file.seek(offset)
    return offset


def _read_matroska_size(file: BinaryIO) -> int:
    header = file.read(_HEADER_BYTES)
    start = header.find(_EBML_SEGMENT) + len(_EBML_SEGMENT)
    if not len(_EBML_SEGMENT) <= start < len(header):
        return 0
    length = 9 - header[start].bit_length()  # of the variable-length integer
    mask = 2 ** (7 * length) - 1
    segment_bytes = int.from_bytes(header[start : start + length]) & mask
    return 0 if segment_bytes == mask else start + length + segment_bytes


def _read_asf_size(file: BinaryIO) -> int:
    fields = file.read(_HEADER_BYTES).partition(_ASF_FILE_PROPERTIES)[2]
    is_broadcast = int.from_bytes(fields[72:76], "little") & _ASF_BROADCAST_FLAG
    return 0 if is_broadcast else int.from_bytes(fields[24:32], "little")


_SIZE_READERS = {
    "mov": _read_mp4_size,
    "avi": _read_avi_size,
    "matroska": _read_matroska_size,
    "asf": _read_asf_size,
}
