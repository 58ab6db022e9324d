"""Video files, through PyAV. This module does not import it, so image runs start faster."""

from pathlib import Path

from i2i.errors import VideoError

# FFmpeg's names for the containers that can be written.
CONTAINER_BY_SUFFIX = {
    ".mp4": "mp4",
    ".m4v": "mp4",
    ".mov": "mov",
    ".mkv": "matroska",
    ".webm": "webm",
}
_READ_ONLY_SUFFIXES = (
    *(".avi", ".3gp", ".3g2", ".qt", ".f4v", ".flv", ".wmv", ".asf", ".ogv", ".y4m"),
    *(".ts", ".mts", ".m2ts", ".m2t", ".mpg", ".mpeg", ".m2v", ".vob"),
)
STANDARD_STREAM = Path("-")
CONTAINER_NAMES = ".mp4, .mov, .mkv or .webm"


def is_video_file(path: Path) -> bool:
    return path.suffix.lower() in (*CONTAINER_BY_SUFFIX, *_READ_ONLY_SUFFIXES)


def get_container(path: Path) -> str:
    if path.suffix.lower() not in CONTAINER_BY_SUFFIX:
        raise VideoError(f"cannot write {path}: it has no video suffix", f"use {CONTAINER_NAMES}")
    return CONTAINER_BY_SUFFIX[path.suffix.lower()]
