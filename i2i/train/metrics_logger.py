"""Reporting losses and validation scores: to TensorBoard, as a plot, and in a progress bar."""

import math
import statistics
import time
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path

from tensorboard.compat.proto.event_pb2 import Event  # type: ignore[import-untyped]
from tensorboard.summary.writer.record_writer import RecordWriter  # type: ignore[import-untyped]
from tqdm import tqdm

from i2i.filesystem import atomic_write
from i2i.formats.checkpoint import History

STEPS_PER_ENTRY = 20
_PLOT_COLUMN_COUNT = 3
_BAR_FORMAT = "{percentage:3.0f}%|{bar}| {desc}"


class MetricsLogger:
    """Writes TensorBoard events. Each `log_*` method returns the history entries that it wrote."""

    def __init__(self, log_directory: Path, last_saved_step: int) -> None:
        self._pending_losses: dict[str, list[float]] = defaultdict(list)
        log_directory.mkdir(exist_ok=True)
        # Not SummaryWriter: a failed write ends its thread with a traceback, and blocks the caller.
        self._file = (log_directory / f"events.out.tfevents.{time.time_ns()}").open("xb")
        self._record_writer = RecordWriter(self._file)
        self._write_event(file_version="brain.Event:2")
        # A killed run logged steps that it had not saved. This tells TensorBoard to drop them.
        self._write_event(step=last_saved_step + 1, session_log={"status": "START"})

    def _write_event(self, **fields: object) -> None:
        self._record_writer.write(Event(wall_time=time.time(), **fields).SerializeToString())
        self._file.flush()

    def log_losses(self, step: int, seconds: float, losses: Mapping[str, float]) -> History:
        for name, loss in losses.items():
            self._pending_losses[f"loss/{name}"].append(loss)
        return self.log_scores(step, seconds, {}) if step % STEPS_PER_ENTRY == 0 else []

    def log_scores(self, step: int, seconds: float, scores: Mapping[str, float]) -> History:
        """Write `scores`, and the mean of each loss since the previous entry."""
        means = {name: statistics.fmean(values) for name, values in self._pending_losses.items()}
        self._pending_losses.clear()
        if not (metrics := {**means, **scores}):
            return []
        values = [{"tag": name, "simple_value": value} for name, value in metrics.items()]
        self._write_event(step=step, summary={"value": values})
        return [(step, seconds, metrics)]

    def close(self) -> None:
        self._file.close()


def plot_history(path: Path, history: History) -> None:
    from matplotlib.figure import Figure

    series = defaultdict(list)
    for step, _, metrics in history:
        for name, value in metrics.items():
            series[name].append((step, value))
    row_count = max(1, math.ceil(len(series) / _PLOT_COLUMN_COUNT))
    figure = Figure((12, 2.6 * row_count), dpi=80)
    figure.subplots_adjust(0.06, 0.2 / row_count, 0.98, 1 - 0.15 / row_count, 0.25, 0.45)
    for index, (name, points) in enumerate(series.items(), 1):
        axes = figure.add_subplot(row_count, _PLOT_COLUMN_COUNT, index, title=name, xlabel="step")
        axes.plot(*zip(*points, strict=True), marker="." if len(points) < 50 else None)
    with atomic_write(path) as file:
        figure.savefig(file, format="png")


class TrainingProgressBar(tqdm):  # type: ignore[type-arg]
    def __init__(self, progress: float, disable: bool) -> None:
        super().__init__(
            total=1, initial=min(progress, 1), bar_format=_BAR_FORMAT, miniters=0, disable=disable
        )
        self._smoothed: dict[str, float] = {}

    def show_progress(
        self, step: int, seconds: float, progress: float, step_losses: Iterable[Mapping[str, float]]
    ) -> None:
        for losses in step_losses:
            for name, loss in losses.items():
                self._smoothed[name] = 0.95 * self._smoothed.get(name, loss) + 0.05 * loss
        remaining = tqdm.format_interval(seconds * max(0, 1 / progress - 1))
        summary = ", ".join(f"{name} {loss:.3g}" for name, loss in self._smoothed.items())
        self.set_description_str(f"step {step}, {remaining} left; {summary}", refresh=False)
        self.update(min(progress, 1) - self.n)
