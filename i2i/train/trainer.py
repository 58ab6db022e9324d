"""The state of a training run, and the one training loop. It does not depend on the method."""

import copy
import functools
import logging
import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, nullcontext
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn
from tqdm.contrib.logging import logging_redirect_tqdm

from i2i.errors import TrainingError
from i2i.formats.checkpoint import FORMAT_VERSION, Checkpoint, History
from i2i.formats.info_record import serialize_info
from i2i.network.checkpoint import serialize_structure
from i2i.network.device import force_fp32, seed_device
from i2i.train import distributed
from i2i.train.checkpointer import Checkpointer
from i2i.train.config import (
    write_settings,
)
from i2i.train.cuda_graph import CudaGraphRecorder, GraphedStep
from i2i.train.data import CropSampler, generate_batches, select_cropped_domains
from i2i.train.methods import METHODS
from i2i.train.methods.base import Losses
from i2i.train.metrics_logger import MetricsLogger, TrainingProgressBar, plot_history
from i2i.train.optimizers import load_optimizer_state, scale_learning_rate
from i2i.train.run_plan import RunPlan, plan_new_run, plan_resumed_run
from i2i.train.validation import SampleGridWriter, Validator, make_validator

log = logging.getLogger(__name__)

SAVE_INTERVAL_SECONDS = 60
READ_INTERVAL_SECONDS = 1  # reading a loss makes the host wait for the device
MAX_VALIDATION_COUNT = 8  # in a whole run, the last at its end
MIN_VALIDATION_INTERVAL_STEPS = 1000  # one validation costs as much as 50 to 100 steps
_PLOT_NAME, _SETTINGS_NAME, _SAMPLES_NAME = "losses.png", "recipe.toml", "samples"


class _PendingLosses(NamedTuple):
    step: int
    seconds: float
    losses: Losses


class _Reporters(NamedTuple):
    """Only rank 0 has these."""

    samples: SampleGridWriter
    validator: Validator | None
    metrics: MetricsLogger


def _list_weights(networks: Mapping[str, nn.Module]) -> list[Tensor]:
    return [weight for network in networks.values() for weight in network.parameters()]


class Trainer:
    def __init__(self, plan: RunPlan, checkpointer: Checkpointer, device: torch.device) -> None:
        config, directory = plan.config, checkpointer.directory
        self.checkpointer, self.config, self.device = checkpointer, config, device
        self._data_paths = [path.resolve() for path in plan.data_paths]
        if any(directory.resolve().is_relative_to(domain.root) for domain in plan.domains):
            raise TrainingError(f"{directory} is inside the training data; give another --out")
        self.domains, self.validation_domains = plan.split_domains()
        self.model_info = plan.make_model_info()

        self.step, self.elapsed_seconds = 0, 0.0
        self.history: History = []
        torch.manual_seed(config.seed)
        self.method = METHODS[config.method](config)
        self.method.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.optimizers = self.method.make_optimizers()
        generators = self.method.get_generators()
        for direction in generators.keys() & plan.initial_generators:
            generators[direction].load_state_dict(plan.initial_generators[direction].state_dict())
        self.method.prepare(self.domains)
        self.ema_generators = {name: copy.deepcopy(g).eval() for name, g in generators.items()}
        self._weights, self._ema_weights = map(_list_weights, (generators, self.ema_generators))
        is_cuda = device.type == "cuda"
        self.graphed_step = GraphedStep(CudaGraphRecorder(device)) if is_cuda else None

    @classmethod
    def start(
        cls,
        data_paths: Sequence[Path],
        directory: Path,
        overrides: Mapping[str, Any],
        device: torch.device,
        is_paired: bool = False,
    ) -> Self:
        checkpointer = Checkpointer(directory)
        if checkpointer.latest_path.exists():
            raise TrainingError(
                f"{directory} already holds a run; give --resume {directory}, or another --out"
            )
        if directory == Path("-"):
            raise TrainingError("cannot write a run to standard output; give --out a directory")
        output_paths = [checkpointer.best_path, directory / _PLOT_NAME, directory / _SETTINGS_NAME]
        for path in (*output_paths, *directory.glob(f"{_SAMPLES_NAME}/[0-9]*.jpg")):
            if path.exists():
                raise TrainingError(f"the run would overwrite {path}; give another --out")
        return cls(plan_new_run(data_paths, overrides, is_paired), checkpointer, device)

    @classmethod
    def resume(
        cls,
        directory: Path,
        data_paths: Sequence[Path],
        overrides: Mapping[str, Any],
        device: torch.device,
    ) -> Self:
        """`data_paths` is empty unless they moved. `overrides` gives a length, or paths."""
        checkpointer = Checkpointer(directory)
        checkpoint = checkpointer.load(data_paths)
        trainer = cls(plan_resumed_run(checkpoint, overrides), checkpointer, device)
        trainer._load_checkpoint(checkpoint)
        return trainer

    @property
    def directory(self) -> Path:
        return self.checkpointer.directory

    @property
    def sample_grid_path(self) -> Path:
        return self.directory / _SAMPLES_NAME / f"{self.step:07d}.jpg"

    @property
    def progress(self) -> float:
        """0 at the start, and 1 or more at the end."""
        config = self.config
        if config.minutes:
            return self.elapsed_seconds / (60 * config.minutes)
        images_per_step = config.batch_size * distributed.get_world_size()
        image_count = max(map(len, select_cropped_domains(self.domains, config)))
        steps_per_epoch = image_count / images_per_step
        return self.step / (config.steps or math.ceil(config.epochs * steps_per_epoch))

    def train_step(self, a: Tensor, b: Tensor) -> Losses:
        """Enqueue one step and return its losses, without waiting for the device."""
        progress, decay_fraction = self.progress, self.config.decay_fraction
        factor = min(1.0, (1 - progress) / decay_fraction) if decay_fraction else 1.0
        for optimizer in self.optimizers.values():
            scale_learning_rate(optimizer, factor)
        # Reseeding at each step makes saved random state unnecessary, on any device or world size.
        seeds = np.random.SeedSequence([self.config.seed, self.step, distributed.get_rank(), 1])
        seed_device(self.device, int(seeds.generate_state(1)[0]))
        step = functools.partial(self.method.step, optimizers=self.optimizers, progress=progress)
        with nullcontext() if self.config.mixed_precision else force_fp32():
            if self.graphed_step:
                phase = [progress >= boundary for boundary in self.method.phase_boundaries]
                losses = self.graphed_step(step, a, b, tuple(phase))
            else:
                losses = {name: loss.detach() for name, loss in step(a, b).items()}
        self.step += 1
        # The EMA's window starts short, so that the initial weights decay quickly.
        weight = max(1 - self.config.ema_decay, 10 / (9 + self.step))
        with torch.no_grad():
            torch._foreach_lerp_(self._ema_weights, self._weights, weight)
        return losses

    def train(self, should_stop: Callable[[], bool] = lambda: False, worker_count: int = 0) -> None:
        """Step until the run is complete or `should_stop` returns True, then save it."""
        rank = distributed.get_rank()
        with ExitStack() as stack:
            reporters = stack.enter_context(self._open_reporters()) if rank == 0 else None
            self._log_summary()
            if self.graphed_step:  # NCCL cannot shut down while a graph refers to it
                stack.callback(self.graphed_step.reset)
            sampler = CropSampler(self.domains, self.config, rank)
            batches = generate_batches(sampler, self.step, self.device, worker_count)
            stack.enter_context(closing(batches))
            progress_bar = stack.enter_context(TrainingProgressBar(self.progress, rank != 0))
            stack.enter_context(logging_redirect_tqdm())
            self._run_loop(batches, should_stop, reporters, progress_bar)

    def _run_loop(
        self,
        batches: Iterator[tuple[Tensor, Tensor]],
        should_stop: Callable[[], bool],
        reporters: _Reporters | None,
        progress_bar: TrainingProgressBar,
    ) -> None:
        start_time, pending = time.monotonic() - self.elapsed_seconds, list[_PendingLosses]()
        last_save_seconds = last_read_seconds = self.elapsed_seconds
        last_validation_step, is_finished = self.step, self.progress >= 1
        while not is_finished:
            previous_progress = self.progress
            losses = self.train_step(*next(batches))
            # Ranks must agree on the time and on stopping, or one would block in a collective.
            status = torch.tensor(
                [time.monotonic() - start_time, should_stop()], dtype=torch.double
            )
            seconds, stop_fraction = distributed.all_reduce_mean(status).tolist()
            self.elapsed_seconds = seconds
            pending.append(_PendingLosses(self.step, seconds, losses))

            is_finished = self.progress >= 1 or stop_fraction > 0
            should_validate = self._is_validation_due(previous_progress, last_validation_step)
            is_save_due = seconds - last_save_seconds >= SAVE_INTERVAL_SECONDS
            should_save = is_finished or should_validate or is_save_due
            if should_save or seconds - last_read_seconds >= READ_INTERVAL_SECONDS:
                step_losses = _read_losses(pending)
                if should_save or not all(math.isfinite(sum(v.values())) for v in step_losses):
                    self._check_weights_are_finite()
                progress_bar.show_progress(self.step, seconds, self.progress, step_losses)
                if reporters:
                    for entry, values in zip(pending, step_losses, strict=True):
                        self.history += reporters.metrics.log_losses(*entry[:2], values)
                pending, last_read_seconds = [], seconds
            if should_save:
                last_save_seconds = seconds
                if reporters:
                    self._save_outputs(reporters, should_validate)
            if should_validate:
                last_validation_step = self.step

    def _is_validation_due(self, previous_progress: float, last_validation_step: int) -> bool:
        """At the end, and at even fractions of the run that are not close to another validation."""
        progress = self.progress
        return progress >= 1 or (
            int(progress * MAX_VALIDATION_COUNT) > int(previous_progress * MAX_VALIDATION_COUNT)
            and self.step - last_validation_step >= MIN_VALIDATION_INTERVAL_STEPS
            and self.step * (1 / progress - 1) >= MIN_VALIDATION_INTERVAL_STEPS / 2
        )

    @contextmanager
    def _open_reporters(self) -> Iterator[_Reporters]:
        generators, size = self.ema_generators, self.model_info.training_scale
        assert size  # sample grids and validation use images at the scale of the training crops
        with self.checkpointer.lock_directory():
            samples = SampleGridWriter(generators, self.domains, size, self.config)
            sets = self.domains, self.validation_domains
            validator = make_validator(generators, *sets, size, self.config, self.device)
            with closing(MetricsLogger(self.directory / "logs", self.step)) as metrics:
                yield _Reporters(samples, validator, metrics)

    def _log_summary(self) -> None:
        if (info := self.model_info).reason and self.step == 0:
            log.info("chose --method %s --preset %s: %s", info.method, info.preset, info.reason)
        weight_count = sum(weight.numel() for weight in self.ema_generators["a2b"].parameters())
        log.info(
            "%s (%s) on %d x %s: a generator of %s weights; %d px crops of %d and %d images, "
            "with %d and %d more for validation",
            *(self.config.method, self.config.preset),
            *(distributed.get_world_size(), self.device.type),
            *(f"{weight_count:,}", self.config.size),
            *map(len, self.domains + self.validation_domains),
        )

    def _check_weights_are_finite(self) -> None:
        if not torch.stack([weight.isfinite().all() for weight in self.method.parameters()]).all():
            path = self.checkpointer.latest_path
            note = f" ({path} holds the last finite state)" if path.exists() else ""
            raise TrainingError(
                f"training diverged by step {self.step}; restart with a lower learning rate{note}"
            )

    def _save_outputs(self, reporters: _Reporters, should_validate: bool) -> None:
        samples, validator, metrics = reporters
        scores = validator.compute_scores() if should_validate and validator else {}
        is_best = bool(
            validator and scores and validator.report_score(self.step, scores, self.history)
        )
        self.history += metrics.log_scores(self.step, self.elapsed_seconds, scores)
        self.checkpointer.save(self._make_checkpoint(), is_best)
        write_settings(self.directory / _SETTINGS_NAME, self.config)
        samples.write_grid(self.sample_grid_path, self.step, self.method)
        plot_history(self.directory / _PLOT_NAME, self.history)

    def _make_checkpoint(self) -> Checkpoint:
        """Module attribute names are state-dict keys, and optimizer state is in parameter order."""
        return {
            "i2i_checkpoint": FORMAT_VERSION,
            "layers": serialize_structure(self.ema_generators["a2b"]),
            "generators": {name: ema.state_dict() for name, ema in self.ema_generators.items()},
            "recipe": self.config.model_dump(),
            "folders": list(map(str, self._data_paths)),
            "step": self.step,
            "seconds": self.elapsed_seconds,
            "method": self.method.state_dict(),
            "optimisers": {name: value.state_dict() for name, value in self.optimizers.items()},
            "history": self.history,
            "info": serialize_info(self.model_info),
        }

    def _load_checkpoint(self, checkpoint: Checkpoint) -> None:
        self.step, self.elapsed_seconds = checkpoint["step"], checkpoint["seconds"]
        self.history = checkpoint["history"]
        self.method.load_state_dict(checkpoint["method"])
        for name, optimizer in self.optimizers.items():
            load_optimizer_state(optimizer, checkpoint["optimisers"][name])
        for direction, generator in self.ema_generators.items():
            generator.load_state_dict(checkpoint["generators"][direction])


def _read_losses(pending: list[_PendingLosses]) -> list[dict[str, float]]:
    """Return each step's losses, averaged over the ranks, with one copy from the device."""
    stacked = torch.stack([loss for entry in pending for loss in entry.losses.values()])
    values = iter(distributed.all_reduce_mean(stacked).tolist())
    return [{name: next(values) for name in entry.losses} for entry in pending]
