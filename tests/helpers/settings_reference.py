"""Generates docs/settings.md from the config classes. Run this file to update it."""

import json
from pathlib import Path

from i2i.train.methods import METHODS

REFERENCE_PATH = Path(__file__).parents[2] / "docs" / "settings.md"
REGENERATE_COMMAND = "python tests/helpers/settings_reference.py"
_INTRODUCTION = f"""\
# Training settings

Give a setting to `i2i-train` as `--set NAME=VALUE`, or as `NAME = VALUE` in a `--config` file.
A run starts from its method's defaults, then applies the preset, the file and the options, in that
order. A preset's cell is empty where it keeps the default. [Methods](methods.md) gives the reasons
for the values.

This page is generated from the config classes by `{REGENERATE_COMMAND}`.
"""


def get_description(config_type, field_name):
    """A subclass that only changes a field's default inherits its description."""
    fields = (getattr(base, "model_fields", {}).get(field_name) for base in config_type.__mro__)
    return next((field.description for field in fields if field and field.description), None)


def format_value(value):
    if value is None or value == "":
        return "unset"
    if isinstance(value, str):
        return f"`{value}`"
    return json.dumps(value) if isinstance(value, bool) else f"{value:g}"


def format_row(*cells):
    return f"| {' | '.join(cells)} |"


def format_method(name):
    config_type, presets = METHODS[name].config_type, dict(METHODS[name].presets)
    defaults = {field.alias: field.default for field in config_type.model_fields.values()}
    resolved = {preset: defaults | changes for preset, changes in presets.items()}
    defaults = resolved.pop("default")

    # A preset that differs from `paper` in one setting is an ablation, and needs no column.
    ablations = []
    for preset in [preset for preset in resolved if "paper" in resolved]:
        changes = resolved[preset].items() - resolved["paper"].items()
        if len(changes) == 1:
            ((setting, value),) = changes
            ablations.append(f"- `{preset}` is `paper` with `{setting}` {format_value(value)}.")
            del resolved[preset]

    headings = ["Setting", "Default", *(f"`{preset}`" for preset in resolved), "Meaning"]
    lines = [f"## {name}", "", format_row(*headings), "|---" * len(headings) + "|"]
    for field_name, field in config_type.model_fields.items():
        if (setting := field.alias) not in ("method", "preset"):
            default = defaults[setting]
            values = (settings[setting] for settings in resolved.values())
            cells = ("" if value == default else format_value(value) for value in values)
            description = get_description(config_type, field_name)
            lines.append(format_row(f"`{setting}`", format_value(default), *cells, description))
    if ablations:
        lines += ["", "The other presets are the paper's ablations:", "", *ablations]
    return "\n".join(lines) + "\n"


def generate_reference():
    contents = ", ".join(f"[`{name}`](#{name})" for name in METHODS)
    return "\n".join([_INTRODUCTION, f"Methods: {contents}.\n", *map(format_method, METHODS)])


if __name__ == "__main__":
    REFERENCE_PATH.write_text(generate_reference(), "utf-8")
