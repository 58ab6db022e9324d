"""The disk cache: checksummed entries, with least-recently-used eviction in each subdirectory."""

import functools
import hashlib
import logging
import os
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import platformdirs

from i2i.filesystem import atomic_write

log = logging.getLogger(__name__)

CACHE_VARIABLE = "I2I_CACHE_DIR"
_CHECKSUM_BYTES = 32
# Eviction deletes only such files, because I2I_CACHE_DIR may name a directory that holds others.
_ENTRY_NAME = re.compile(r"[0-9a-f]{32}\.i2i")


def get_cache_directory() -> Path:
    return Path(os.environ.get(CACHE_VARIABLE) or platformdirs.user_cache_dir("i2i"))


@dataclass(frozen=True)
class DiskCache:
    """A subdirectory that processes share. A key is any value with a stable `repr`."""

    name: str
    max_bytes: int

    def get_path(self, key: object) -> Path:
        digest = hashlib.sha256(ascii(key).encode()).hexdigest()[:32]
        return get_cache_directory() / self.name / f"{digest}.i2i"

    def read(self, key: object) -> bytes | None:
        """Return None if the entry is missing or corrupt: corrupt native code would crash."""
        path = self.get_path(key)
        with suppress(OSError), path.open("rb") as file:
            checksum, data = file.read(_CHECKSUM_BYTES), file.read()
            if hashlib.sha256(data).digest() == checksum:
                with suppress(OSError):  # a read-only cache is still usable
                    os.utime(path)
                return data
        return None

    def write(self, key: object, data: bytes) -> None:
        """A failure is only a warning, because the caller can compute `data` again."""
        path = self.get_path(key)
        try:
            with atomic_write(path) as file:
                file.writelines((hashlib.sha256(data).digest(), data))
            self._evict_entries(newest_path=path)
        except OSError as error:
            _warn_once(path.parent, error.strerror)

    def _evict_entries(self, newest_path: Path) -> None:
        entries = []
        for path in newest_path.parent.iterdir():
            if _ENTRY_NAME.fullmatch(path.name):
                with suppress(FileNotFoundError):  # another process evicted it
                    status = path.stat()
                    entries.append((status.st_mtime_ns, status.st_size, path))
        total_bytes = 0
        for _, size_bytes, path in sorted(entries, reverse=True):
            total_bytes += size_bytes
            if total_bytes > self.max_bytes and path != newest_path:
                path.unlink(missing_ok=True)


@functools.cache
def _warn_once(directory: Path, reason: str | None) -> None:
    log.warning("cannot write to the cache %s (%s); set %s", directory, reason, CACHE_VARIABLE)


KERNEL_CACHE = DiskCache("kernels", 128 * 2**20)
REFERENCE_CACHE = DiskCache("references", 32 * 2**20)
TENSORRT_CACHE = DiskCache("tensorrt", 4 * 2**30)
GPU_MEASUREMENT_CACHE = DiskCache("gpu", 2**20)
FEATURE_CACHE = DiskCache("features", 2 * 2**30)
WEB_RUNTIME_CACHE = DiskCache("web", 128 * 2**20)
