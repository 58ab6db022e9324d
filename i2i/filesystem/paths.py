"""Finding files and directories."""

import os
import stat
from collections.abc import Iterator
from pathlib import Path

from i2i.errors import I2IError


def check_regular_file(path: Path) -> None:
    """Opening a FIFO would block until it has a writer, and a device may never end."""
    if not stat.S_ISREG(path.stat().st_mode):
        raise I2IError("it is not a regular file", "copy its content to one")


def list_visible_files(directory: Path) -> Iterator[Path]:
    """Every file under `directory` that is not hidden, in sorted order. Links are followed."""

    def raise_error(error: OSError) -> None:
        raise error  # by default, os.walk silently skips a directory that it cannot list

    def is_link_cycle(child: Path) -> bool:
        target = child.resolve()
        ancestors = (path for path in child.parents if path.is_relative_to(directory))
        return any(path.resolve().is_relative_to(target) for path in ancestors)

    for parent, children, names in os.walk(directory, onerror=raise_error, followlinks=True):
        children[:] = sorted(
            name for name in children if name[0] != "." and not is_link_cycle(Path(parent, name))
        )
        yield from (Path(parent, name) for name in sorted(names) if name[0] != ".")
