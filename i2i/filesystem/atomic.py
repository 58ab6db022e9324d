"""Writing a file so that it is complete or absent, and a failed write always raises."""

import functools
import io
import os
import re
import secrets
import socket
import time
import zlib
from collections.abc import Buffer, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import psutil

from i2i.filesystem.overwrite import approve_replacement

_PARTIAL_NAME = re.compile(r"\.partial-([0-9a-f]{8})([0-9a-f]{8})[0-9a-f]{16}(\.[^.]*)?")
_HOST_ID = f"{zlib.crc32(os.fsencode(socket.gethostname())):08x}"
_MAX_PARTIAL_AGE_SECONDS = 24 * 3600  # a process on another host cannot be looked up


def remove_partial_files(directory: Path) -> None:
    """Delete the temporary files of killed processes, but not those of running ones."""
    for path in directory.glob(".partial-*"):
        if match := _PARTIAL_NAME.fullmatch(path.name):
            with suppress(OSError, OverflowError):  # another process may delete it first
                is_orphan = match[1] == _HOST_ID and not psutil.pid_exists(int(match[2], 16))
                if is_orphan or time.time() - path.stat().st_mtime > _MAX_PARTIAL_AGE_SECONDS:
                    path.unlink()


_remove_partial_files_once = functools.cache(remove_partial_files)


@contextmanager
def atomic_path(path: Path) -> Iterator[Path]:
    """Yield a hidden temporary path, and rename it to `path` if the block raises nothing."""
    path.parent.mkdir(parents=True, exist_ok=True)
    _remove_partial_files_once(path.parent)
    # Not tempfile: the result would inherit its owner-only permissions.
    partial_path = path.with_name(
        f".partial-{_HOST_ID}{os.getpid():08x}{secrets.token_hex(8)}{path.suffix}"
    )
    try:
        yield partial_path
        approve_replacement(path, partial_path)
        partial_path.replace(path)
    except OSError as error:
        if error.errno and error.filename in (None, partial_path, str(partial_path)):
            raise OSError(error.errno, error.strerror, str(path)) from None
        raise
    finally:
        with suppress(OSError):  # on a read-only file system, this would hide the first error
            partial_path.unlink()


class _CheckedFile(io.FileIO):
    """Keeps the first write error, which a library may swallow or report as another type."""

    write_error: OSError | None = None

    def write(self, data: Buffer, /) -> int:
        try:
            return super().write(data)
        except OSError as error:
            self.write_error = self.write_error or error
            raise


class _DescriptorlessFile(io.BufferedRandom):
    """Pillow's encoders write to the descriptor if there is one, and ignore a short write."""

    def fileno(self) -> int:
        raise io.UnsupportedOperation("fileno")


@contextmanager
def atomic_write(path: Path, *, durable: bool = False) -> Iterator[BinaryIO]:
    """Like `atomic_path`, for an open file. Any failed write raises an OSError that names `path`.

    `durable` syncs before the rename, so that a power failure cannot lose both versions.
    """
    with atomic_path(path) as partial_path:
        raw_file = _CheckedFile(str(partial_path), "xb+")
        try:
            with _DescriptorlessFile(raw_file) as file:
                yield file
                if durable:
                    file.flush()
                    os.fsync(raw_file.fileno())
        finally:
            if raw_file.write_error:
                raise raw_file.write_error


def write_files(contents: Mapping[Path, bytes]) -> None:
    """Write every file before renaming any, so that a full disk cannot mix two versions."""
    with ExitStack() as stack:
        for path, data in contents.items():
            stack.enter_context(atomic_path(path)).write_bytes(data)
