"""Locking a run's directory, and saving and loading its checkpoints.

People share checkpoints, and absolute paths reveal a user's directories. So a checkpoint holds only
the last component of each path, and `.paths.json` beside it holds the whole paths.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path, PurePath
from typing import Any

import filelock

from i2i.errors import TrainingError, get_first_line
from i2i.filesystem import atomic_write
from i2i.filesystem.manifest import get_file_version
from i2i.formats.checkpoint import Checkpoint
from i2i.network.checkpoint import load_checkpoint, save_checkpoint
from i2i.train.config import PATH_SETTINGS


def _select_absolute_paths(settings: Mapping[str, Any]) -> dict[str, str]:
    """The other values of `PATH_SETTINGS` are hub names or bundled names."""
    values = {name: settings[name] for name in PATH_SETTINGS if name in settings}
    return {name: value for name, value in values.items() if PurePath(value).is_absolute()}


class Checkpointer:
    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.latest_path, self.best_path = directory / "ckpt.pt", directory / "best.pt"
        self._paths_file = directory / ".paths.json"
        self._fingerprint: tuple[int, int] | None = None  # when this process last read or wrote

    def _read_fingerprint(self) -> tuple[int, int] | None:
        return get_file_version(self.latest_path) if self.latest_path.exists() else None

    @contextmanager
    def lock_directory(self) -> Iterator[None]:
        """The operating system releases the lock when the process ends, however it ends."""
        error = TrainingError(
            f"another i2i-train is writing to {self.directory}; wait for it, or give another --out"
        )
        self.directory.mkdir(parents=True, exist_ok=True)
        try:
            lock = filelock.FileLock(self.directory / ".lock").acquire(blocking=False)
        except filelock.Timeout:
            raise error from None
        with lock:
            # Another run may have saved and exited while this one was starting.
            if self._read_fingerprint() != self._fingerprint:
                raise error
            yield

    def save(self, checkpoint: Checkpoint, is_best: bool) -> None:
        """`checkpoint` holds absolute paths, which are moved to `.paths.json`."""
        directories, paths = checkpoint["folders"], _select_absolute_paths(checkpoint["recipe"])
        with atomic_write(self._paths_file, durable=True) as file:
            file.write(json.dumps({"data": directories, "settings": paths}, indent=2).encode())
        checkpoint = checkpoint.copy()
        checkpoint["folders"] = [PurePath(directory).name for directory in directories]
        file_names = {name: PurePath(path).name for name, path in paths.items()}
        checkpoint["recipe"] = checkpoint["recipe"] | file_names
        if is_best:
            save_checkpoint(self.best_path, checkpoint)
        save_checkpoint(self.latest_path, checkpoint)
        self._fingerprint = self._read_fingerprint()

    def load(self, data_paths: Sequence[Path]) -> Checkpoint:
        """Return the latest checkpoint, with absolute paths. `data_paths` overrides them."""
        self._fingerprint = self._read_fingerprint()
        checkpoint = load_checkpoint(self.latest_path)
        # Checkpoints from before 0.4.0 hold the absolute paths themselves.
        directories = [path for path in map(Path, checkpoint["folders"]) if path.is_absolute()]
        if self._paths_file.exists():
            try:
                record = json.loads(self._paths_file.read_bytes())
                directories = list(map(Path, record["data"])) or directories
                checkpoint["recipe"] |= _select_absolute_paths(record["settings"])
            except (ValueError, TypeError, KeyError) as error:
                raise TrainingError(
                    f"{self._paths_file} is corrupt ({get_first_line(error)}); "
                    "delete it, and give DATA with --resume"
                ) from None
        if not (data_paths or directories):
            raise TrainingError(
                f"{self.directory} does not record the location of "
                f"{' and '.join(checkpoint['folders'])}; give DATA with --resume"
            )
        checkpoint["folders"] = list(map(str, data_paths or directories))
        return checkpoint
