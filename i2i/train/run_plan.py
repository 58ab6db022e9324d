"""From a user's paths and settings, or from a checkpoint, to everything that defines a run."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from i2i.errors import TrainingError
from i2i.formats.checkpoint import Checkpoint, fold_checkpoint
from i2i.formats.loading import load_model
from i2i.formats.records import parse_layers
from i2i.images.dataset import Domain, find_domains
from i2i.images.pairs import pair_domains
from i2i.model.info import MAX_SCALE, ModelInfo, ModelKind
from i2i.network.generator import GeneratorNetwork
from i2i.train.config import LENGTH_SETTINGS, MIN_CROP_SIZE, ConvolutionalConfig, TrainingConfig
from i2i.train.data import select_cropped_domains
from i2i.train.fine_tuning import check_architecture_is_default, load_initial_generators
from i2i.train.inspection import count_channels, has_high_bit_depth
from i2i.train.methods import make_config
from i2i.train.methods.base import A, B
from i2i.train.methods.tone import ToneConfig
from i2i.train.selection import choose_method, choose_paired_preset
from i2i.train.video_domain import open_domain

_MAX_VALIDATION_IMAGES = 64  # of each domain; more would slow the run
_KINDS: dict[str, ModelKind] = {  # by the name of a method or a preset
    name: name for name in ("subject", "style", "tone", "paired")
}


@dataclass(frozen=True)
class RunPlan:
    data_paths: Sequence[Path]
    domains: Sequence[Domain]  # A and B, after any swap
    config: TrainingConfig
    reason: str = ""  # for the method, unless the user chose it
    initial_generators: Mapping[str, GeneratorNetwork] = field(default_factory=dict)

    def split_domains(self) -> tuple[tuple[Domain, ...], tuple[Domain, ...]]:
        """Return the training sets and the validation sets. A score needs two images of B."""
        config, selections = self.config, []
        for domain in self.domains:
            count = min(int(len(domain) * config.validation_fraction), _MAX_VALIDATION_IMAGES)
            selections.append(domain.sample_indices_by_name(count if count >= 2 else 0))
        if config.is_paired:
            selections[B] = selections[A]
        if not (config.needs_target_crops and selections[B]):
            selections = [set(), set()]
        training, validation = zip(*map(Domain.split, self.domains, selections), strict=True)
        return training, validation

    def measure_training_scale(self) -> int:
        """Return the short edge of a typical image, as it is resized before cropping."""
        min_size, max_size = self.config.short_edge_range
        domains = select_cropped_domains(self.domains, self.config)
        if self.config.is_paired:  # the targets are resized to their sources
            domains = domains[:1]
        return max(min_size, min(domain.get_typical_size(max_size) for domain in domains))

    def make_model_info(self) -> ModelInfo:
        config = self.config
        return ModelInfo(
            kind=config.kind or _KINDS.get(config.method) or _KINDS.get(config.preset, "unknown"),
            training_scale=min(self.measure_training_scale(), MAX_SCALE),
            method=config.method,
            preset=config.preset,
            reason=self.reason,
            license=config.license,
        )


def plan_new_run(
    data_paths: Sequence[Path], overrides: Mapping[str, Any], is_paired: bool = False
) -> RunPlan:
    """`is_paired` selects the method `paired`, and leaves only its preset to the data."""
    if is_paired and (method := overrides.get("method", "paired")) != "paired":
        raise TrainingError(f"method={method} cannot use pairs", "omit --method or --paired")
    is_explicit = bool(overrides.keys() & {"method", "preset"})
    settings = {**overrides, "method": "paired"} if is_paired else dict(overrides)
    # Reading the data is slow, so whatever settings can be checked without it come first.
    config = make_config(settings if is_explicit else {"swap": settings.get("swap", False)})
    domains, reason = find_domains(data_paths, "train", config.swap, open_domain), ""
    if is_paired or config.is_paired:
        domains = pair_domains(domains)
    if not is_explicit:
        if is_paired:
            choice = choose_paired_preset(domains, "--paired was given")
        else:
            choice = choose_method(domains, settings)
        chosen = {"method": choice.method, "preset": choice.preset, "kind": choice.kind}
        settings = chosen | settings
        config, reason = make_config(settings), choice.reason
        if config.is_paired and not is_paired:
            domains = pair_domains(domains)
    config = make_config(_derive_settings(domains, config) | _inherit_info(config) | settings)
    generators = {}
    if isinstance(config, ConvolutionalConfig) and config.init:
        check_architecture_is_default(settings)
        generators = load_initial_generators(config)
        config = config.replace_layers(generators["a2b"].layers)
    return RunPlan(data_paths, domains, config, reason, generators)


def _derive_settings(domains: Sequence[Domain], config: TrainingConfig) -> dict[str, Any]:
    """Return the defaults that depend on the data."""
    cropped = select_cropped_domains(domains, config)
    # Enlarging small images would train at the wrong scale.
    size = max(domain.get_typical_size(config.size) for domain in cropped)
    settings: dict[str, Any] = {"size": max(size, MIN_CROP_SIZE)}
    if any(map(has_high_bit_depth, cropped)):
        settings["mixed_precision"] = False
    if isinstance(config, ConvolutionalConfig):
        channels = [count_channels(domain) for domain in cropped]
        if len(channels) == 1:  # a gray reference need not mean a gray result
            channels.append(3)
        if channels[A] == channels[B] or not config.mask:  # a mask blends in the input's channels
            settings |= {"input_channels": channels[A], "output_channels": channels[B]}
    elif isinstance(config, ToneConfig):
        settings["input_channels"], settings["output_channels"] = map(count_channels, domains)
    return settings


def _inherit_info(config: TrainingConfig) -> dict[str, Any]:
    """A student is the same kind of model as its teacher, and derived weights keep a license."""
    settings, stored = dict[str, Any](), config.model_dump()
    for name in ("init", "teacher"):
        if stored.get(name):
            # The range only keeps a third-party file from failing here.
            info = load_model(stored[name], "0..1", stored.get(f"{name}_layout") or None).info
            settings |= {"license": info.license} if info.license else {}
            settings |= {"kind": info.kind} if name == "teacher" else {}
    return settings


def plan_resumed_run(checkpoint: Checkpoint, overrides: Mapping[str, Any]) -> RunPlan:
    """`checkpoint` holds absolute paths. The model that the run fine-tunes is not read again."""
    cleared = {"steps": None, "minutes": None} if overrides.keys() & LENGTH_SETTINGS else {}
    config = make_config({**checkpoint["recipe"], **cleared, **overrides})
    if isinstance(config, ConvolutionalConfig) and config.init:
        fold_checkpoint(checkpoint, "a2b")  # checks the records, before they can request memory
        config = config.replace_layers(parse_layers(checkpoint["layers"]))
    data_paths = list(map(Path, checkpoint["folders"]))
    domains = find_domains(data_paths, "train", config.swap, open_domain)
    if config.is_paired:
        domains = pair_domains(domains)
    return RunPlan(data_paths, domains, config, checkpoint["info"].get("reason", ""))
