"""`model.engine`: a zip of a TensorRT plan, what it was built for, and the graph it came from.

The plan is checked against the graph on loading, and rebuilt from it on another GPU.
"""

import json
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from i2i.errors import ModelError, get_first_line
from i2i.filesystem import atomic_write
from i2i.formats.image_io import Size, format_size
from i2i.formats.versions import check_format_version

ENGINE_SUFFIX = ".engine"
_FORMAT_VERSION = 1
_RECORD_MEMBER, _PLAN_MEMBER, _GRAPH_MEMBER = "built-for.json", "model.plan", "model.onnx"
_PROFILE_KEYS = ("smallest", "usual", "largest")
_MAX_DIMENSION = 16384


@dataclass(frozen=True)
class Profile:
    """The range of sizes that a plan takes, and the size that it is optimized for."""

    min_size: Size
    opt_size: Size
    max_size: Size

    def __post_init__(self) -> None:
        dimensions = zip(*self.sizes, strict=True)
        if not all(1 <= low <= opt <= high <= _MAX_DIMENSION for low, opt, high in dimensions):
            raise ModelError(
                f"cannot build for the sizes {', '.join(map(format_size, self.sizes))}",
                f"give --min-size <= --size <= --max-size, with dimensions up to {_MAX_DIMENSION}",
            )

    @property
    def sizes(self) -> tuple[Size, Size, Size]:
        return self.min_size, self.opt_size, self.max_size

    def clamp_size(self, size: Size) -> Size:
        width, height = map(min, map(max, size, self.min_size), self.max_size)
        return width, height

    def __str__(self) -> str:
        return f"{format_size(self.min_size)} to {format_size(self.max_size)}"


@dataclass(frozen=True)
class TensorRtTarget:
    """A plan loads only where all of these fields match."""

    library: str  # the module name
    version: str
    system: str
    gpu: str

    def __str__(self) -> str:
        return f"{self.library} {self.version} on {self.gpu}, {self.system}"


@dataclass(frozen=True)
class TensorRtPlan:
    target: TensorRtTarget
    profile: Profile
    precision: str
    data: bytes


def _serialize_record(plan: TensorRtPlan) -> dict[str, Any]:
    return {
        "format": _FORMAT_VERSION,
        "target": {
            "library": plan.target.library,
            "version": plan.target.version,
            "system": plan.target.system,
            "gpu": plan.target.gpu,
        },
        "profile": dict(zip(_PROFILE_KEYS, plan.profile.sizes, strict=True)),
        "precision": plan.precision,
    }


def _parse_record(record: dict[str, Any], data: bytes) -> TensorRtPlan:
    target = (record["target"][key] for key in ("library", "version", "system", "gpu"))
    sizes = (record["profile"][key] for key in _PROFILE_KEYS)
    profile = Profile(*((int(width), int(height)) for width, height in sizes))
    return TensorRtPlan(TensorRtTarget(*target), profile, record["precision"], data)


def write_engine_file(path: Path, onnx_bytes: bytes, plan: TensorRtPlan) -> None:
    with atomic_write(path, durable=True) as file, zipfile.ZipFile(file, "w") as archive:
        archive.writestr(_RECORD_MEMBER, json.dumps(_serialize_record(plan), indent=2))
        archive.writestr(_PLAN_MEMBER, plan.data)
        archive.writestr(_GRAPH_MEMBER, onnx_bytes)


def read_engine_file(path: Path, max_bytes: int) -> tuple[bytes, TensorRtPlan]:
    """Return the ONNX graph and the plan."""
    try:
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > max_bytes:
                raise ValueError(f"its members are too large: over {max_bytes:,} bytes")
            for member in archive.infolist():
                # zipfile inflates a member beyond its declared size, and we never compress one.
                if member.compress_type or member.compress_size != member.file_size:
                    raise ValueError("a member is compressed")
            record = json.loads(archive.read(_RECORD_MEMBER))
            check_format_version(path, record["format"], _FORMAT_VERSION)
            return archive.read(_GRAPH_MEMBER), _parse_record(record, archive.read(_PLAN_MEMBER))
    except (ModelError, PermissionError):
        raise
    except Exception as error:  # zipfile and its codecs raise a dozen types
        raise ModelError(
            f"{path} is corrupt or is not an i2i engine file ({get_first_line(error)})",
            "make one with i2i-export tensorrt",
        ) from None
