"""The training methods by name, and how a user's settings become a config."""

import difflib
from collections.abc import Iterable, Mapping
from typing import Any

from pydantic import ValidationError

from i2i.errors import TrainingError
from i2i.model.architectures import ARCHITECTURES
from i2i.train.config import TrainingConfig
from i2i.train.methods.base import Method
from i2i.train.methods.cyclegan import CycleGan
from i2i.train.methods.distill import Distill
from i2i.train.methods.one_gan import OneGan
from i2i.train.methods.paired import Paired
from i2i.train.methods.shared_d import SharedD
from i2i.train.methods.sinkhorn import Sinkhorn
from i2i.train.methods.style import Style
from i2i.train.methods.tone import Tone
from i2i.train.methods.vae import AlignedVae, InterleavingVae, SequentialVae

DEFAULT_METHOD = "shared-d"
METHODS: dict[str, type[Method]] = {
    "shared-d": SharedD,
    "style": Style,
    "paired": Paired,
    "tone": Tone,
    "one-gan": OneGan,
    "cyclegan": CycleGan,
    "distill": Distill,
    "sequential-vae": SequentialVae,
    "interleaving-vae": InterleavingVae,
    "aligned-vae": AlignedVae,
    "sinkhorn": Sinkhorn,
}


def check_setting_names(names: Iterable[str]) -> None:
    """Raise if a name belongs to no method."""
    known = {
        name for method in METHODS.values() for name in method.config_type.list_setting_names()
    }
    if unknown := sorted(set(names) - known):
        close_names = difflib.get_close_matches(unknown[0], sorted(known))
        remedy = (
            f"did you mean {' or '.join(close_names)}?" if close_names else "see docs/settings.md"
        )
        raise TrainingError(f"invalid setting {unknown[0]}, which no method has", remedy)


def make_config(overrides: Mapping[str, Any]) -> TrainingConfig:
    """Apply the preset, and then `overrides`, to the method's defaults."""
    name = str(overrides.get("method", DEFAULT_METHOD))
    preset = str(overrides.get("preset", "default"))
    if name not in METHODS:
        raise TrainingError(f"there is no method {name!r}; choose from {', '.join(METHODS)}")
    config_type, presets = METHODS[name].config_type, METHODS[name].presets
    if preset not in presets:
        raise TrainingError(f"{name} has no preset {preset!r}; choose from {', '.join(presets)}")
    settings = dict(presets[preset], method=name)
    preset_arch = settings.get("arch", config_type.model_fields["arch"].default)
    if (arch := str(overrides.get("arch"))) in ARCHITECTURES and arch != preset_arch:
        settings["width"] = ARCHITECTURES[arch].default_width
    if "epochs" in overrides or "minutes" in overrides:
        settings["steps"] = None
    try:
        return config_type.model_validate({**settings, **overrides})
    except ValidationError as error:
        details = error.errors()[0]
        message = details["msg"].removeprefix("Value error, ").replace("Input should", "it must")
        if details["type"] == "extra_forbidden":
            message = f"{name} has only {', '.join(config_type.list_setting_names())}"
        if details["loc"]:
            value = text if (text := str(details["input"])).isprintable() else repr(text)
            message = f"invalid setting {details['loc'][0]}={value}; {message}"
        raise TrainingError(message) from None
