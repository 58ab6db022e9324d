"""The overwrite policy. A command applies one of three checks before it writes anything.

- `check_named_output`: the user named this file, so it is replaced unless it is a recording.
- `guard_outputs`: the command chose the names, so only unchanged earlier outputs are replaced.
- `check_new_outputs`: a camera's output replaces nothing, since it may be the previous one's.

`overwrite` lifts these rules. An input is never replaced.
"""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from i2i.errors import I2IError
from i2i.filesystem.manifest import OutputManifest

RECORDING_TAG = "Recorded live by i2i-run"  # the container's comment, in the file's header
_HEADER_BYTES = 2**14

# The paths inside a `guard_outputs` block, each with its manifest and its `overwrite`.
_guarded_paths: dict[Path, tuple[OutputManifest, bool]] = {}


def check_outputs_are_not_inputs(input_paths: Iterable[Path], output_paths: Iterable[Path]) -> None:
    """Reject what no option allows. Inodes are compared, so links to an input are caught too."""

    def get_inode(path: Path) -> tuple[int, int]:
        status = path.stat()
        return status.st_dev, status.st_ino

    input_inodes = {get_inode(path) for path in input_paths if path.exists()}
    for path in output_paths:
        if path.parts[:1] == ("-",):
            raise I2IError("cannot write to standard output ('-')", "give -o a path")
        if not (real_path := _resolve_parent(path)).exists():
            continue
        if get_inode(real_path) in input_inodes:
            raise I2IError(f"writing {path} would overwrite an input", "give another -o")
        if not real_path.is_file():
            raise I2IError(f"{path} exists and is not a regular file", "give another -o")


def check_named_output(path: Path, input_paths: Iterable[Path], *, overwrite: bool) -> None:
    check_outputs_are_not_inputs(input_paths, [path])
    if not overwrite and (real_path := _resolve_parent(path)).exists():
        with real_path.open("rb") as file:
            if RECORDING_TAG.encode() in file.read(_HEADER_BYTES):
                raise _make_conflict_error([path], "is a recording")


def check_new_outputs(
    output_paths: Sequence[Path], input_paths: Iterable[Path], *, overwrite: bool
) -> None:
    check_outputs_are_not_inputs(input_paths, output_paths)
    existing_paths = [path for path in output_paths if os.path.lexists(_resolve_parent(path))]
    if existing_paths and not overwrite:
        raise _make_conflict_error(existing_paths, "exists, and a recording replaces no file")


@contextmanager
def guard_outputs(
    directory: Path, output_paths: Sequence[Path], input_paths: Iterable[Path], *, overwrite: bool
) -> Iterator[OutputManifest]:
    """Check `output_paths` against the manifest of `directory`, which contains them.

    Inside the block, each atomic write to one of them is checked again and added to the manifest.
    """
    check_outputs_are_not_inputs(input_paths, output_paths)
    manifest = OutputManifest(directory.resolve())
    if not overwrite:
        _check_unchanged_outputs(output_paths, manifest)
    guards = dict.fromkeys(output_paths, (manifest, overwrite))
    _guarded_paths.update(guards)
    try:
        yield manifest
    finally:
        for path in guards:
            del _guarded_paths[path]


def approve_replacement(path: Path, partial_path: Path) -> None:
    """Called just before the rename: the user may have saved a file at `path` during a long run."""
    if path in _guarded_paths:
        manifest, overwrite = _guarded_paths[path]
        if not overwrite:
            _check_unchanged_outputs([path], manifest)
        manifest.add_output(path, partial_path)


def _check_unchanged_outputs(paths: Iterable[Path], manifest: OutputManifest) -> None:
    def is_replaceable(path: Path) -> bool:
        return not os.path.lexists(path) or manifest.is_unchanged_output(path)

    if conflicts := [path for path in paths if not is_replaceable(_resolve_parent(path))]:
        raise _make_conflict_error(conflicts, "exists and is not an unchanged output of i2i")


def _resolve_parent(path: Path) -> Path:
    """`new/../a.jpg` names an existing file as soon as `new` has been created."""
    return path.parent.resolve() / path.name if ".." in path.parts else path


def _make_conflict_error(paths: Sequence[Path], reason: str) -> I2IError:
    others = f" (and {len(paths) - 1} more)" if len(paths) > 1 else ""
    return I2IError(f"{paths[0]}{others} {reason}", "choose another output, or add --overwrite")
