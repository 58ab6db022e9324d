"""The stored form of `ModelInfo`, which every kind of model file shares."""

import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from i2i.errors import ModelError, get_first_line
from i2i.model.direction import Direction
from i2i.model.info import MAX_SCALE, MIN_SCALE, ModelInfo, ModelKind, is_valid_text

_PLAIN_KEYS = (
    *("kind", "training_scale", "method", "preset", "reason", "license"),
    *("input_channels", "output_channels"),
)
_BINARY_MARKER = b"\0i2i.info\0"
_SHARED_D_KINDS: dict[str, ModelKind] = {"subject": "subject", "style": "style"}  # by preset


def serialize_info(info: ModelInfo) -> dict[str, Any]:
    direction = info.direction
    return {
        **{key: getattr(info, key) for key in _PLAIN_KEYS},
        "direction": direction.name if direction else None,
        "swap": direction.swap if direction else None,
    }


def parse_info(name: object, record: object) -> ModelInfo:
    """`record` is a dict or its JSON, from the file `name`. A later release may add keys."""
    try:
        record = json.loads(record) if isinstance(record, str | bytes) else record
        if not isinstance(record, dict):
            raise ValueError(f"it is a {type(record).__name__}, expected a dict")
        fields = {key: record[key] for key in _PLAIN_KEYS if key in record}
        if record.get("direction") is not None:
            fields["direction"] = Direction(record["direction"], record.get("swap", False))
        return ModelInfo(**fields)
    except (TypeError, ValueError, RecursionError) as error:
        cause = f"the model info in {name} is corrupt ({get_first_line(error)[:100]})"
        raise ModelError(cause, "use an intact copy of the file") from None


def update_info(info: ModelInfo, changes: Mapping[str, Any]) -> ModelInfo:
    """Apply a user's `changes`, by field name. A value of None leaves its field as it is."""
    try:
        info = replace(info, **{key: value for key, value in changes.items() if value is not None})
    except ValueError as error:
        raise ModelError(str(error), "give another value") from None
    if changes.get("kind") == "subject" and not info.training_scale:
        raise ModelError("a subject model needs its training scale", "add --training-scale PX")
    return info


def derive_info(recipe: Mapping[str, Any]) -> ModelInfo:
    """Return what a run's stored settings imply, for a checkpoint that has no info of its own.

    The training scale is an upper bound: smaller images than that were not enlarged to it.
    """
    method, preset = (
        recipe[key] if is_valid_text(recipe.get(key)) else "" for key in ("method", "preset")
    )
    size, *zooms = (recipe.get(key, 0) for key in ("size", "min_zoom", "max_zoom"))
    scale = None
    if all(type(value) in (int, float) and 1 <= value <= MAX_SCALE for value in (size, *zooms)):
        scale = round(size * max(zooms))
    return ModelInfo(
        kind=_SHARED_D_KINDS.get(preset, "unknown") if method == "shared-d" else "unknown",
        training_scale=scale if scale and MIN_SCALE <= scale <= MAX_SCALE else None,
        method=method,
        preset=preset,
    )


def encode_embedded_info(info: ModelInfo) -> bytes:
    """Return bytes for a native library's read-only data, where `find_embedded_info` finds them."""
    return _BINARY_MARKER + json.dumps(serialize_info(info)).encode() + b"\0"


def find_embedded_info(name: object, library_bytes: bytes) -> ModelInfo:
    """This does not load the library, so it works for any target and runs none of its code."""
    _, marker, rest = library_bytes.rpartition(_BINARY_MARKER)
    return parse_info(name, rest.partition(b"\0")[0]) if marker else ModelInfo()
