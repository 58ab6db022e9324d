"""From the `FILE[:SELECTOR...]` or bundled name that a user gives to a file."""

import re
from pathlib import Path

from i2i.bundled import list_bundled_models
from i2i.errors import ModelError
from i2i.formats.tensorrt_archive import ENGINE_SUFFIX

_CHECKPOINT_MAGICS = (b"PK\x03\x04", b"\x80")  # a zip, and a binary pickle


def parse_source(source: str | Path) -> tuple[Path, tuple[str, ...]]:
    """Return the path and the selectors. An existing file takes precedence over a bundled name."""
    bundled_paths, parts = list_bundled_models(), str(source).split(":")
    for part_count in range(len(parts), 0, -1):  # a path may itself contain colons
        name = ":".join(parts[:part_count])
        if path := Path(name) if Path(name).is_file() else bundled_paths.get(name.lower()):
            return path, tuple(parts[part_count:])
    raise ModelError(
        f"there is no model file {source}",
        f"give an .onnx file, a ckpt.pt or {' or '.join(bundled_paths)}",
    )


def find_model(source: str | Path) -> Path:
    return parse_source(source)[0]


def get_model_title(source: str | Path) -> str:
    """Return a file stem that differs for each selection from one file."""
    path, selectors = parse_source(source)
    return ".".join([path.stem, *(re.sub(r"[^\w.-]", "_", selector) for selector in selectors)])


def is_checkpoint(path: Path) -> bool:
    if path.suffix.lower() == ENGINE_SUFFIX:  # also a zip
        return False
    with path.open("rb") as file:
        has_magic = file.read(4).startswith(_CHECKPOINT_MAGICS)
    return has_magic or path.suffix.lower() in (".pt", ".pth", ".ckpt")
