"""Describing a model file or an exported directory, for `i2i-export info`. No code runs from it."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from i2i.errors import ModelError, get_first_line
from i2i.formats.info_record import parse_info, serialize_info
from i2i.formats.loading import check_default_direction, load_generator, load_model
from i2i.formats.locating import find_model, is_checkpoint
from i2i.formats.models import (
    GraphOnlyModel,
    Model,
    NativeLibraryModel,
    TensorRtModel,
    ThirdPartyModel,
)
from i2i.model.layers import Generator, Layer, count_conv_weights, count_macs_per_pixel

Description = dict[str, Any]  # the keys are those of --json

_MANIFEST_NAME = "i2i.json"
_MAX_MANIFEST_BYTES = 2**24
_LIBRARY_SUFFIXES = (".so", ".dylib", ".dll")
_LIBRARY_SYMBOL = b"i2i_library"
_LABELS = {"reason": "chosen because", "macs_per_pixel": "MACs per pixel", "seconds": "trained for"}
_UNITS = {"training_scale": " px on the short edge", "seconds": " s"}


def describe_model(
    source: str, direction: str = "a2b", pixel_range: str | None = None, layout: str | None = None
) -> Description:
    """`pixel_range` and `layout` apply to a third-party ONNX file."""
    if Path(source).is_dir():
        check_default_direction(source, direction)
        return _describe_directory(Path(source))
    if is_checkpoint(find_model(source)):
        return _describe_checkpoint(source, direction)
    check_default_direction(source, direction)
    try:
        return _describe_loaded_model(load_model(source, pixel_range, layout))
    except ModelError:
        if pixel_range:
            raise
    # A graph that declares no range loads with any. Every other error is raised again.
    return _describe_loaded_model(load_model(source, "0..1", layout)) | {"range": None}


def format_description(description: Mapping[str, Any]) -> str:
    lines = []
    for key, value in description.items():
        if value is None or value == "":
            text = "not recorded"
        elif isinstance(value, bool):
            text = "yes" if value else "no"
        elif isinstance(value, int):
            text = f"{value:,}{_UNITS.get(key, '')}"
        else:
            text = ", ".join(value) if isinstance(value, list) else str(value)
        # A file's own strings could hold terminal escape sequences.
        text = text if text.isprintable() else ascii(text)
        lines.append(f"{_LABELS.get(key, key.replace('_', ' ')):<16} {text}")
    return "\n".join(lines)


def _describe_directory(directory: Path) -> Description:
    if (path := directory / _MANIFEST_NAME).is_file():
        try:
            if path.stat().st_size > _MAX_MANIFEST_BYTES:
                raise ValueError(f"it is over {_MAX_MANIFEST_BYTES:,} bytes")
            record = json.loads(path.read_bytes()).get("info", {})
        except (AttributeError, ValueError, RecursionError) as error:
            cause = f"{path} is corrupt ({get_first_line(error)})"
            raise ModelError(cause, "export the site again") from None
        return {"format": "web site", **serialize_info(parse_info(path, record))}
    libraries = [path for path in directory.iterdir() if path.suffix in _LIBRARY_SUFFIXES]
    if len(libraries) != 1:
        cause = f"{directory} holds no exported site, and {len(libraries)} native libraries"
        raise ModelError(cause, "give a model file")
    return _describe_loaded_model(load_model(libraries[0]))


def _describe_checkpoint(source: str, direction: str) -> Description:
    loaded = load_generator(source, direction)
    layers = loaded.generator.layers if isinstance(loaded.generator, Generator) else ()
    fields = serialize_info(loaded.info) | _describe_layers(layers)
    if not (checkpoint := loaded.checkpoint):
        return {"format": "third-party checkpoint", **fields}
    seconds = checkpoint["seconds"]
    return {
        "format": "checkpoint",
        **fields,
        "generators": [name for name in ("a2b", "b2a") if name in checkpoint["generators"]],
        "steps": checkpoint["step"],
        "seconds": round(seconds) if 0 <= seconds < 2**53 else None,
    }


def _describe_loaded_model(model: Model) -> Description:
    fields = serialize_info(model.info)
    if isinstance(model, NativeLibraryModel):
        if _LIBRARY_SYMBOL not in model.path.read_bytes():
            raise ModelError(f"{model.name} is not an i2i library", "use i2i-export native")
        return {"format": "native library", **fields}
    fields |= {"precision": model.precision, **_describe_layers(model.layers)}
    if isinstance(model, TensorRtModel):
        fields |= {"built_for": str(model.plan.target), "sizes": str(model.plan.profile)}
        return {"format": "TensorRT engine", **fields}
    if isinstance(model, ThirdPartyModel):
        spec = model.io_spec
        fields |= {"range": f"{spec.input_range}:{spec.output_range}", "layout": spec.layout}
        return {"format": "third-party ONNX", **fields}
    if isinstance(model, GraphOnlyModel) and not model.layers:
        fields["note"] = f"it {model.description}"
    return {"format": "ONNX", **fields}


def _describe_layers(layers: tuple[Layer, ...]) -> Description:
    if not layers:
        return {}
    return {
        "layers": len(layers),
        "weights": count_conv_weights(layers),
        "macs_per_pixel": round(count_macs_per_pixel(layers)),
    }
