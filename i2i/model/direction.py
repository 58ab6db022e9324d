"""Which of a training run's generators a model is."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Direction:
    name: str  # the value of --direction: "a2b" is the run's primary generator
    swap: bool  # the run's `swap` setting, which makes the dataset's B the run's A

    def __post_init__(self) -> None:
        if self.name not in ("a2b", "b2a") or not isinstance(self.swap, bool):
            raise ValueError(f"direction={self.name!r} or swap={self.swap!r} is invalid")

    @property
    def dataset_direction(self) -> str:
        """The same direction, between the domains as the dataset names them."""
        return self.name[::-1] if self.swap else self.name
