"""File system access: listing, atomic writes and the overwrite policy of every command."""

from i2i.filesystem.atomic import atomic_path, atomic_write, remove_partial_files, write_files
from i2i.filesystem.overwrite import (
    RECORDING_TAG,
    check_named_output,
    check_new_outputs,
    check_outputs_are_not_inputs,
    guard_outputs,
)
from i2i.filesystem.paths import (
    check_regular_file,
    list_visible_files,
)

__all__ = [
    "RECORDING_TAG",
    "atomic_path",
    "atomic_write",
    "check_named_output",
    "check_new_outputs",
    "check_outputs_are_not_inputs",
    "check_regular_file",
    "guard_outputs",
    "list_visible_files",
    "remove_partial_files",
    "write_files",
]
