"""The settings that the methods share, and their TOML form. Each method's config adds its own.

A field's docstring is its description in docs/settings.md. A subclass that only changes a default
inherits the description.
"""

from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import tomlkit
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PositiveFloat,
    PositiveInt,
    PrivateAttr,
    model_validator,
)
from tomlkit.exceptions import TOMLKitError

from i2i.errors import TrainingError, get_first_line
from i2i.evaluate.feature_extractors import DEFAULT_INCEPTION
from i2i.filesystem import atomic_write
from i2i.model.architectures import ARCHITECTURES
from i2i.model.gray import get_image_channels, set_image_channels
from i2i.model.info import MAX_TEXT_LENGTH, ModelKind, is_valid_text
from i2i.model.layers import MAX_CHANNELS, Layer, check_layers
from i2i.network.generator import ConvolutionWeights, GeneratorNetwork

MIN_CROP_SIZE = 24  # below this a PatchGAN has no output
LENGTH_SETTINGS = ("minutes", "steps", "epochs")  # the first that is set ends the run
PATH_SETTINGS = ("features", "teacher", "judge", "init")
_MAX_FILE_BYTES = 2**16

# The fields that have another name in --set, TOML files, presets and checkpoints.
_PUBLIC_NAMES = {
    "batch_size": "batch",
    "bidirectional": "both_ways",
    "color_weight": "colour_weight",
    "critic_learning_rate": "critic_rate",
    "decay_fraction": "decay_share",
    "ema_decay": "average",
    "generator_learning_rate": "generator_rate",
    "latent_size": "code",
    "leak_fraction": "leak_share",
    "learning_rate": "rate",
    "low_light_probability": "poor_light",
    "optimizer": "optimiser",
    "pool_probability": "pool_share",
    "validation_features": "judge",
    "validation_fraction": "validation",
}


def _make_path_absolute(source: str) -> str:
    """`source` is a hub name, a bundled name or a path, which may end in `:SELECTOR`."""
    is_file = any(Path(source.rsplit(":", count)[0]).is_file() for count in range(3))
    return str(Path(source).absolute()) if is_file else source


def _check_text(text: str) -> str:
    if not is_valid_text(text):
        raise ValueError(f"it must be one line of at most {MAX_TEXT_LENGTH} printable characters")
    return text


ValidationMetric = Literal["kid", "psnr"]
ChannelCount = Annotated[Literal[1, 3], BeforeValidator(lambda x: {"1": 1, "3": 3}.get(str(x), x))]
CropSize = Annotated[int, Field(ge=MIN_CROP_SIZE, le=4096)]
OptimizerName = Literal["adam", "muon", "rmsprop", "adadelta"]
UnitInterval = Annotated[float, Field(ge=0, le=1)]
Momentum = Annotated[float, Field(ge=0, lt=1)]
Width = Annotated[int, Field(ge=1, le=MAX_CHANNELS // 4)]
Zoom = Annotated[float, Field(ge=1, le=64)]
PathOrName = Annotated[str, AfterValidator(_make_path_absolute)]


class TrainingConfig(BaseModel):
    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        alias_generator=lambda name: _PUBLIC_NAMES.get(name, name),
        serialize_by_alias=True,
        use_attribute_docstrings=True,
    )

    method: str
    """The training method."""
    preset: str = "default"
    """A named set of changes to the method's defaults."""
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    """Seeds the initial weights, the crops and every other random draw."""
    width: Width = 24
    """Output channels of the generator's first layer."""
    ema_decay: UnitInterval = 0.998
    """Decay of the generators' exponential moving average (EMA), which is what is exported."""
    optimizer: OptimizerName = "adam"
    """`adam`, `muon`, `rmsprop`, or `adadelta` with Nesterov momentum."""
    momentum: Momentum = 0.5
    """Muon's momentum, and Adam's first beta."""
    swap: bool = False
    """Exchange domains A and B."""
    size: CropSize = 128
    """Edge of a training crop in pixels. Unless given, it shrinks to fit smaller images."""
    min_zoom: Zoom = 1
    """Before cropping, an image's short edge is enlarged to at least this multiple of `size`."""
    max_zoom: Zoom = 2
    """Before cropping, an image's short edge is reduced to at most this multiple of `size`."""
    flip: bool = True
    """Mirror half of the crops horizontally."""
    low_light_probability: UnitInterval = 0
    """Probability that a crop's exposure and contrast are reduced."""
    batch_size: PositiveInt = 4
    """Images of each domain per step, in each process."""
    validation_fraction: Annotated[float, Field(ge=0, le=0.5)] = 0.1
    """Fraction of each domain, up to 64 images, that forms the validation set."""
    validation_features: PathOrName = DEFAULT_INCEPTION
    """The validation's feature extractor: a hub name, a weights file or `random`."""
    minutes: PositiveFloat | None = None
    """Length of the run in minutes. It takes precedence over `steps` and `epochs`."""
    steps: PositiveInt | None = None
    """Length of the run in steps. It takes precedence over `epochs`."""
    epochs: PositiveFloat = 200
    """Length of the run in passes over the larger domain."""
    decay_fraction: UnitInterval = 0.5
    """Final fraction of the run, over which the learning rates fall linearly to zero."""
    mixed_precision: bool = True
    """Use bf16 where the hardware has it. Unless given, it is off for 16-bit images."""
    kind: ModelKind | None = None
    """`subject`, `style`, `tone`, `paired` or `unknown`. If unset, it follows from the method."""
    license: Annotated[str, AfterValidator(_check_text)] = ""
    """The model's license, which every export stores. If unset, that of `init` or `teacher`."""

    @classmethod
    def list_setting_names(cls) -> list[str]:
        return [str(field.alias) for field in cls.model_fields.values()]

    @property
    def short_edge_range(self) -> tuple[int, int]:
        return round(self.size * self.min_zoom), round(self.size * self.max_zoom)

    @property
    def crops_per_domain(self) -> int:
        """The number of crops of each domain that one step takes."""
        return self.batch_size

    @property
    def needs_target_crops(self) -> bool:
        """If not, domain B reaches the method only through `Method.prepare`."""
        return True

    @property
    def is_paired(self) -> bool:
        """If so, crop n of B shows the same region of the same pair as crop n of A."""
        return False

    @property
    def validation_metric(self) -> ValidationMetric:
        return "kid"


class ConvolutionalConfig(TrainingConfig):
    """For methods whose generators are layer records, and accept images of any size."""

    arch: str = "edge"
    """`edge`, `edge-deep`, `compact`, `resnet` or `unet`. Changing it resets `width`."""
    dropout: bool = False
    """Apply dropout in training. For `resnet` and `unet`."""
    skips: bool = False
    """Add U-Net skip connections. For `compact`, `edge` and `edge-deep`."""
    norms: bool = True
    """Use instance norms. Only `edge` and `edge-deep` can omit them."""
    additive: bool = True
    """Add the last layer's output to the input image. Only `edge` and `edge-deep` do."""
    mask: bool = False
    """Also predict a per-pixel mask, which blends the input with the generator's output."""
    input_channels: ChannelCount = 3
    """3, or 1 for gray. Unless given, it is 1 if the images of A are gray."""
    output_channels: ChannelCount = 3
    """The same, for the images of B."""
    init_std: PositiveFloat | None = None
    """Standard deviation of the initial kernels. If unset, it depends on each kernel's fan-in."""
    init: PathOrName = ""
    """A model to fine-tune. Its layers replace `arch` and the settings that go with it."""
    init_direction: Literal["a2b", "b2a"] = "a2b"
    """Which generator of that model's checkpoint becomes this run's generator from A to B."""

    _layers: tuple[Layer, ...] | None = PrivateAttr(None)

    @model_validator(mode="after")
    def _check_architecture(self) -> Self:
        if self.arch not in ARCHITECTURES:
            raise ValueError(f"arch={self.arch} is unknown; choose from {', '.join(ARCHITECTURES)}")
        for option in ("dropout", "skips", "norms"):
            supported = [name for name, arch in ARCHITECTURES.items() if option in arch.options]
            value, classes = getattr(self, option), (ConvolutionalConfig, type(self))
            defaults = [config_type.model_fields[option].default for config_type in classes]
            if value not in defaults and self.arch not in supported:
                raise ValueError(
                    f"{option}={value} does not apply to arch={self.arch}; "
                    f"use --arch {' or '.join(supported)}"
                )
        if self.mask and self.input_channels != self.output_channels:
            raise ValueError("mask=True blends from the input; set input_channels=output_channels")
        try:
            check_layers(self.layers)
        except ValueError as error:
            raise ValueError(f"width={self.width} is too large ({error}); reduce it") from None
        return self

    @property
    def layers(self) -> tuple[Layer, ...]:
        if self._layers:
            return self._layers
        architecture = ARCHITECTURES[self.arch]
        options = {name: getattr(self, name) for name in architecture.options}
        *body, last = architecture.layers(self.width, **options)
        last = replace(last, mask=self.mask, add=last.add if self.additive else None)
        return set_image_channels((*body, last), self.input_channels, self.output_channels)

    def replace_layers(self, layers: tuple[Layer, ...]) -> Self:
        """Return a copy whose generators have the layers of the model that it fine-tunes."""
        config = self.model_copy()
        config._layers = layers
        return config

    def make_generator(self, direction: str = "a2b") -> GeneratorNetwork:
        layers = self.layers
        if direction == "b2a":
            layers = set_image_channels(layers, *reversed(get_image_channels(layers)))
        generator = GeneratorNetwork(layers)
        for module in generator.modules():
            if self.init_std and isinstance(module, ConvolutionWeights):
                module.weight.data.normal_(std=self.init_std)
        return generator


def read_settings(path: Path) -> dict[str, Any]:
    if path.stat().st_size > _MAX_FILE_BYTES:
        raise TrainingError(
            f"{path} is larger than {_MAX_FILE_BYTES // 1024} KiB; give --config a TOML file"
        )
    try:
        return tomlkit.parse(path.read_text("utf-8-sig")).unwrap()
    except (TOMLKitError, UnicodeError, RecursionError) as error:
        raise TrainingError(
            f"cannot read {path} ({get_first_line(error)}); write it as TOML, in UTF-8"
        ) from None


def write_settings(path: Path, config: TrainingConfig) -> None:
    """Write every setting, in a form that --config accepts."""
    settings = config.model_dump(exclude_none=True)
    for overridden in [name for name in LENGTH_SETTINGS if name in settings][1:]:
        del settings[overridden]
    with atomic_write(path) as file:
        file.write(tomlkit.dumps(settings).encode(errors="backslashreplace"))
