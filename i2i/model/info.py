"""What a model file records about its model, besides the weights."""

from dataclasses import dataclass
from typing import Literal, get_args

from i2i.model.direction import Direction

ModelKind = Literal["subject", "style", "tone", "paired", "unknown"]

MIN_SCALE, MAX_SCALE = 8, 2**18  # in pixels
MAX_TEXT_LENGTH = 2000


@dataclass(frozen=True, kw_only=True)
class ModelInfo:
    """None and the empty string mean that a value is not recorded."""

    kind: ModelKind = "unknown"
    training_scale: int | None = None  # the short edge in pixels at which it saw whole images
    direction: Direction | None = None
    method: str = ""
    preset: str = ""
    reason: str = ""  # why that method was chosen
    license: str = ""
    # 1 is gray. A deployed generator takes and returns RGB either way: see `model/gray.py`.
    input_channels: int = 3
    output_channels: int = 3

    def __post_init__(self) -> None:
        # Values come from files and are printed, so every field is validated.
        if self.kind not in (kinds := get_args(ModelKind)):
            raise ValueError(f"kind={self.kind!r:.40} is not one of {', '.join(kinds)}")
        scale = self.training_scale
        if scale is not None and not (type(scale) is int and MIN_SCALE <= scale <= MAX_SCALE):
            raise ValueError(f"training_scale={scale!r:.40} is not {MIN_SCALE} to {MAX_SCALE}")
        for name in ("method", "preset", "reason", "license"):
            if not is_valid_text(getattr(self, name)):
                raise ValueError(
                    f"{name} is not one line of at most {MAX_TEXT_LENGTH} printable characters"
                )
        for name in ("input_channels", "output_channels"):
            if type(count := getattr(self, name)) is not int or count not in (1, 3):
                raise ValueError(f"{name}={count!r:.40} is not 1 or 3")


def is_valid_text(value: object) -> bool:
    return isinstance(value, str) and len(value) <= MAX_TEXT_LENGTH and value.isprintable()
