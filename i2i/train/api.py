"""What i2i-train does, as functions."""

import logging
import shlex
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from os import PathLike, fspath
from pathlib import Path
from typing import TYPE_CHECKING, Any

from i2i.errors import TrainingError
from i2i.signals import watch_stop_signals

if TYPE_CHECKING:
    import torch

    from i2i.formats.checkpoint import History
    from i2i.model.info import ModelInfo
    from i2i.train.trainer import Trainer

log = logging.getLogger(__name__)

type PathArgument = str | PathLike[str]

_GPU_WORKER_COUNT = 4


@dataclass(frozen=True)
class TrainingResult:
    checkpoint_path: Path
    sample_grid_path: Path
    step: int
    info: "ModelInfo"
    history: "History" = field(repr=False)


def train_model(
    *data: PathArgument,
    output_directory: PathArgument,
    paired: bool = False,
    config: PathArgument | None = None,
    device: str = "auto",
    worker_count: int | None = None,
    **settings: Any,
) -> TrainingResult:
    """Train a generator from A to B. `data` is one dataset directory, or the paths of A and B.

    `settings` has the names of `--set`, and overrides the TOML file `config`. On a stop signal the
    run is saved, and then KeyboardInterrupt is raised.
    """
    from i2i.train.trainer import Trainer

    paths, overrides = list(map(Path, data)), _merge_settings(config, settings)
    return _run_trainer(
        lambda device: Trainer.start(paths, Path(output_directory), overrides, device, paired),
        device,
        worker_count,
    )


def resume_training(
    run_directory: PathArgument,
    *data: PathArgument,
    config: PathArgument | None = None,
    device: str = "auto",
    worker_count: int | None = None,
    **settings: Any,
) -> TrainingResult:
    """Continue a run. Give `data` only if it moved; `settings` can change the length and paths."""
    from i2i.train.config import LENGTH_SETTINGS, PATH_SETTINGS
    from i2i.train.trainer import Trainer

    paths, overrides = list(map(Path, data)), _merge_settings(config, settings)
    if names := sorted(overrides.keys() - {*LENGTH_SETTINGS, *PATH_SETTINGS}):
        raise TrainingError(
            f"a resumed run cannot change {', '.join(names)}",
            "give only --steps, --minutes or paths that moved",
        )
    return _run_trainer(
        lambda device: Trainer.resume(Path(run_directory), paths, overrides, device),
        device,
        worker_count,
    )


def _merge_settings(config: PathArgument | None, settings: Mapping[str, Any]) -> dict[str, Any]:
    from i2i.train.config import LENGTH_SETTINGS, read_settings

    overrides = {
        name: fspath(value) if isinstance(value, PathLike) else value
        for name, value in settings.items()
        if value is not None
    }
    if config:
        ignored = LENGTH_SETTINGS if overrides.keys() & LENGTH_SETTINGS else ()
        stored = read_settings(Path(config))
        overrides = {name: stored[name] for name in stored if name not in ignored} | overrides
    if len(lengths := sorted(overrides.keys() & LENGTH_SETTINGS)) > 1:
        raise TrainingError(f"{' and '.join(lengths)} each set the run's length", "give only one")
    return overrides


def _run_trainer(
    make_trainer: Callable[["torch.device"], "Trainer"], device_name: str, worker_count: int | None
) -> TrainingResult:
    from i2i.network.device import choose_device
    from i2i.train import distributed

    device = choose_device(device_name)
    if worker_count is None:
        worker_count = 0 if device.type == "cpu" else _GPU_WORKER_COUNT
    with distributed.join_process_group(device):
        if distributed.get_rank() != 0:
            logging.getLogger("i2i").setLevel(logging.WARNING)
        trainer = make_trainer(device)
        if trainer.progress >= 1:
            log.info("complete at step %d; a larger --steps or --minutes extends it", trainer.step)
        else:
            with watch_stop_signals() as should_stop:
                trainer.train(should_stop, worker_count)
    if trainer.progress < 1:
        directory = shlex.quote(str(trainer.directory))
        log.info("saved step %d; continue with: i2i-train --resume %s", trainer.step, directory)
        raise KeyboardInterrupt
    return TrainingResult(
        trainer.checkpointer.latest_path,
        trainer.sample_grid_path,
        trainer.step,
        trainer.model_info,
        trainer.history,
    )
