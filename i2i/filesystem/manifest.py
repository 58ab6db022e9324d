"""The record, in an output directory, of the files that i2i wrote there."""

import hashlib
import threading
from pathlib import Path

MANIFEST_NAME = ".i2i-done"


def get_file_version(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns


def _compute_digest(*fields: str | int) -> bytes:
    return hashlib.sha256(repr(fields).encode()).hexdigest()[:32].encode()


class OutputManifest:
    """A set of digests, one a line, so that it reveals no path and tolerates a torn append.

    An output's digest covers its name, size and modification time, and survives a move of the
    directory. A completion's digest also covers the job's fingerprint and the output's path.
    """

    def __init__(self, directory: Path) -> None:
        self._path = directory / MANIFEST_NAME
        self._digests = set(self._path.read_bytes().split() if self._path.is_file() else ())
        self._lock = threading.Lock()

    def is_unchanged_output(self, path: Path) -> bool:
        return path.exists() and self._digest_output(path, path) in self._digests

    def add_output(self, path: Path, partial_path: Path) -> None:
        """Called before the rename, so that a kill cannot leave an output that is not listed."""
        self._append(self._digest_output(path, partial_path))

    def is_complete(self, fingerprint: str, path: Path) -> bool:
        return path.exists() and self._digest_completion(fingerprint, path) in self._digests

    def add_completion(self, fingerprint: str, path: Path) -> None:
        self._append(self._digest_completion(fingerprint, path))

    @staticmethod
    def _digest_output(path: Path, content_path: Path) -> bytes:
        return _compute_digest(path.name, *get_file_version(content_path))

    @staticmethod
    def _digest_completion(fingerprint: str, path: Path) -> bytes:
        return _compute_digest(fingerprint, str(path.resolve()), *get_file_version(path))

    def _append(self, digest: bytes) -> None:
        with self._lock, self._path.open("ab") as file:
            file.write(b"\n" + digest)
            self._digests.add(digest)
