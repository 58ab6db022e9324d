"""Choosing a method and a preset from the data, when the user gives neither."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from i2i.errors import DataError, TrainingError
from i2i.images.dataset import Domain
from i2i.images.pairs import match_by_name
from i2i.model.info import ModelKind
from i2i.train.domain_difference import classify_domain_difference
from i2i.train.inspection import measure_alignment
from i2i.train.methods import DEFAULT_METHOD, make_config
from i2i.train.methods.base import A

_MAX_REFERENCE_COUNT = 19
_MIN_CONTENT_RATIO = 2  # of A's image count to B's, for more than one reference
_MIN_ALIGNMENT = 0.3
_MIN_MATCHED_FRACTION = 0.9  # of the smaller domain
_METHOD_AND_PRESET_BY_KIND = {
    "tone": ("tone", "default"),
    "style": (DEFAULT_METHOD, "style"),
    "subject": (DEFAULT_METHOD, "repaint"),
}


class MethodChoice(NamedTuple):
    method: str
    preset: str
    kind: ModelKind
    reason: str


def choose_paired_preset(pairs: Sequence[Domain], evidence: str) -> MethodChoice:
    alignment, _ = measure_alignment(pairs)
    reason = f"{evidence}, and A's edges explain {alignment:.0%} of B's"
    if alignment >= _MIN_ALIGNMENT:
        return MethodChoice("paired", "default", "paired", f"{reason}, so B is A corrected")
    return MethodChoice("paired", "synthesis", "paired", f"{reason}, so detail must be generated")


def _find_aligned_pairs(domains: Sequence[Domain]) -> tuple[Domain, Domain] | None:
    """Names such as 001.jpg often match by coincidence, so the pixels must agree too."""
    try:
        pairs = match_by_name(domains)
    except DataError:
        return None
    if len(pairs[A]) < max(2, _MIN_MATCHED_FRACTION * min(map(len, domains))):
        return None
    matched, mismatched = measure_alignment(pairs)
    return pairs if matched >= max(_MIN_ALIGNMENT, 2 * mismatched) else None


def _choose_from_data(domains: Sequence[Domain]) -> MethodChoice:
    if domains[A].half_index is not None:
        return choose_paired_preset(domains, "the images are side-by-side pairs")
    if pairs := _find_aligned_pairs(domains):
        return choose_paired_preset(pairs, "images of the same name show the same scene")
    content_count, reference_count = map(len, domains)
    if reference_count <= min(_MAX_REFERENCE_COUNT, max(1, content_count / _MIN_CONTENT_RATIO)):
        reason = f"B has {reference_count} image(s), too few for a discriminator"
        return MethodChoice("style", "default", "style", reason)
    kind, evidence = classify_domain_difference(domains)
    method, preset = _METHOD_AND_PRESET_BY_KIND.get(kind, (DEFAULT_METHOD, "default"))
    return MethodChoice(method, preset, kind, f"the images are unpaired, and {evidence}")


def _accepts_settings(choice: MethodChoice, settings: Mapping[str, Any]) -> bool:
    try:
        make_config({"method": choice.method, "preset": choice.preset, **settings})
    except TrainingError:
        return False
    return True


def choose_method(domains: Sequence[Domain], settings: Mapping[str, Any]) -> MethodChoice:
    """If only the default method accepts the user's `settings`, they were meant for it."""
    choice = _choose_from_data(domains)
    reason = f"{choice.method} ({choice.preset}) suits the data, but not the given settings"
    default = MethodChoice(DEFAULT_METHOD, "default", "unknown", reason)
    if _accepts_settings(default, settings) and not _accepts_settings(choice, settings):
        return default
    return choice
