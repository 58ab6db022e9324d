"""The schema of `ckpt.pt`, its migrations, and its generators. None of this needs torch."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, TypedDict, cast, get_origin

from i2i.errors import ModelError, get_first_line
from i2i.formats.info_record import derive_info, parse_info, serialize_info
from i2i.formats.records import parse_autoencoder_shape, parse_layers
from i2i.formats.restricted_pickle import Opaque
from i2i.formats.versions import check_format_version
from i2i.model.autoencoder import AutoencoderGenerator, AutoencoderShape
from i2i.model.direction import Direction
from i2i.model.folding import fold_autoencoder, fold_generator
from i2i.model.gray import get_image_channels, set_image_channels
from i2i.model.info import ModelInfo
from i2i.model.layers import Generator, Layer

FORMAT_VERSION = 2
_UNION_TYPES: dict[str, Any] = {"layers": list | dict, "seconds": int | float}

History = list[tuple[int, float, dict[str, float]]]  # step, seconds and named values


class Checkpoint(TypedDict):
    """Resumable training state. Tensors are torch's or NumPy's, as the reader chose."""

    i2i_checkpoint: int  # FORMAT_VERSION
    layers: list[dict[str, Any]] | dict[str, Any]  # a2b's layer records, or an autoencoder shape
    generators: dict[str, dict[str, Any]]  # EMA state dicts, by direction
    recipe: dict[str, Any]
    folders: list[str]
    step: int
    seconds: float
    method: dict[str, Any]
    optimisers: dict[str, dict[str, Any]]
    history: History
    info: dict[str, Any]  # from `serialize_info`, without what depends on the direction


def is_i2i_checkpoint(contents: Any) -> bool:
    return isinstance(contents, dict) and "i2i_checkpoint" in contents


def validate_checkpoint(path: Path, contents: Any) -> Checkpoint:
    """Return the contents of the file at `path`, migrated to the current version."""
    if not is_i2i_checkpoint(contents):
        raise ModelError(f"{path} is not an i2i checkpoint", "use a ckpt.pt from i2i-train")
    version = contents["i2i_checkpoint"]
    check_format_version(path, version, FORMAT_VERSION)
    reject_opaque_objects(str(path), contents)
    if isinstance(contents.get("recipe"), dict):
        for from_version in range(version, FORMAT_VERSION + 1):
            contents = _MIGRATIONS[from_version](contents)
        contents.setdefault("info", serialize_info(derive_info(contents["recipe"])))
    for key, annotation in Checkpoint.__annotations__.items():
        expected_type: Any = _UNION_TYPES.get(key) or get_origin(annotation) or annotation
        if not isinstance(contents.get(key), expected_type):
            raise ModelError(
                f"{path} is corrupt: {key!r} is missing or has the wrong type",
                "use an intact ckpt.pt from i2i-train",
            )
    parse_info(path, contents["info"])
    return cast(Checkpoint, contents)


def reject_opaque_objects(name: str, value: Any) -> None:
    if isinstance(value, Opaque):
        raise ModelError(
            f"{name} holds more than tensors and plain data ({value.name[:80]!r})",
            "use a ckpt.pt from i2i-train, or save the generator's state_dict()",
        )
    if isinstance(value, dict | list | tuple):
        for item in value.items() if isinstance(value, dict) else value:
            reject_opaque_objects(name, item)


def _migrate_version_1(contents: dict[str, Any]) -> dict[str, Any]:
    config = {"validation": 0, "optimiser": "adam", "momentum": 0.5, **contents["recipe"]}
    if str(config.get("method")) == "shared-d":
        config |= {"stages": 3, "pixel_head": True}
    return {**contents, "recipe": config, "history": []}


def _migrate_version_2(contents: dict[str, Any]) -> dict[str, Any]:
    """Early files of this version lack some of the autoencoders' settings."""
    if not isinstance(contents.get("layers"), dict):
        return contents
    defaults = {"arch": "compact", "leak_share": 1}
    if str(contents["recipe"].get("method")) == "interleaving-vae":
        defaults["cycle_prior"] = True
    return {**contents, "recipe": defaults | contents["recipe"]}


# A file goes through the migration of its version and all later ones. Each gives the settings that
# were added afterwards the values that reproduce the earlier behavior.
_MIGRATIONS = {1: _migrate_version_1, 2: _migrate_version_2}


def get_generator_state(checkpoint: Checkpoint, direction: str) -> Mapping[str, Any]:
    state = checkpoint["generators"].get(direction)
    if not isinstance(state, dict):
        raise ModelError(
            f"this {str(checkpoint['recipe'].get('method'))[:40]!r} run did not learn {direction}",
            "train again with the two directories swapped",
        )
    return state


def parse_structure(checkpoint: Checkpoint, direction: str) -> tuple[Layer, ...] | AutoencoderShape:
    if isinstance(records := checkpoint["layers"], dict):
        return parse_autoencoder_shape(records)
    layers = parse_layers(records)
    if direction == "a2b":
        return layers
    a_channels, b_channels = get_image_channels(layers)
    return set_image_channels(layers, b_channels, a_channels)


def get_checkpoint_info(checkpoint: Checkpoint, direction: str) -> ModelInfo:
    """Return the info of one generator, which `fold_checkpoint` must have accepted."""
    structure = parse_structure(checkpoint, direction)
    channels = (3, 3) if isinstance(structure, AutoencoderShape) else get_image_channels(structure)
    return replace(
        parse_info("the checkpoint", checkpoint["info"]),
        direction=Direction(direction, checkpoint["recipe"].get("swap") is True),
        input_channels=channels[0],
        output_channels=channels[1],
    )


def fold_checkpoint(checkpoint: Checkpoint, direction: str) -> Generator | AutoencoderGenerator:
    """Return the deployable weights. Memory use is bounded by the tensors that the file holds."""
    state = get_generator_state(checkpoint, direction)
    try:
        structure = parse_structure(checkpoint, direction)
        if isinstance(structure, AutoencoderShape):
            return fold_autoencoder(structure, state)
        return fold_generator(structure, state)
    except (TypeError, ValueError) as error:
        raise ModelError(
            f"the checkpoint's {direction} generator is corrupt ({get_first_line(error)[:80]})",
            "use another copy of it",
        ) from None
