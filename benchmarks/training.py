"""Training speed through the real loop, and operators per step, beside another checkout.

git worktree add ../old 4e07c5b
python benchmarks/training.py horse2zebra --baseline ../old --device cuda

Each checkout trains in a separate process. They run in interleaved rounds.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, nullcontext
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import typer

WARMUP_STEP_COUNT = 5


def import_trainer():
    """Return the trainer class, its loop, and the name of its step method, in either checkout."""
    if find_spec("i2i.train.trainer"):
        from i2i.train.trainer import Trainer

        return Trainer, Trainer.train, "train_step"
    from i2i.train.loop import train  # 0.3.0
    from i2i.train.run import Run

    return Run, train, "advance"


def serve_rounds(data_directory: Path, device_name: str, settings: dict) -> None:
    """Print the operator count. Then, for each duration read, train and print steps per second."""
    import torch
    from torch.utils._python_dispatch import TorchDispatchMode

    from i2i.network.device import choose_device

    class OperatorCounter(TorchDispatchMode):
        count = 0

        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            self.count += not operator.is_view and "empty" not in operator.name()
            return operator(*args, **(kwargs or {}))

    def read_clock() -> float:
        if device.type != "cpu":
            torch.accelerator.synchronize()
        return time.perf_counter()

    def report_rounds():
        """The loop advances this once after each step."""
        yield from [False] * WARMUP_STEP_COUNT
        print(json.dumps(counter.count), flush=True)
        for line in sys.stdin:
            first_step, start_time = trainer.step, read_clock()
            while time.perf_counter() < start_time + float(line):
                yield False
            print(json.dumps((trainer.step - first_step) / (read_clock() - start_time)), flush=True)
        yield True

    def count_second_step(a, b):
        # The first step creates state, and later ones may be CUDA graph replays.
        with counter if trainer.step == 1 else nullcontext():
            return train_step(a, b)

    trainer_type, train, step_name = import_trainer()
    device, counter = choose_device(device_name), OperatorCounter()
    with tempfile.TemporaryDirectory() as directory:
        settings = {"method": "shared-d"} | settings | {"steps": 10**9, "validation": 0}
        trainer = trainer_type.start([data_directory], Path(directory), settings, device)
        train_step = getattr(trainer, step_name)
        setattr(trainer, step_name, count_second_step)
        train(trainer, report_rounds().__next__, 0 if device.type == "cpu" else 4)


def main(
    data_directory: Path,
    baseline: Annotated[Path | None, typer.Option("--baseline")] = None,
    device: Annotated[str, typer.Option("--device")] = "auto",
    settings: Annotated[list[str] | None, typer.Option("--set")] = None,
    round_count: Annotated[int, typer.Option("--rounds")] = 5,
    round_seconds: Annotated[float, typer.Option("--seconds")] = 4,
    is_worker: Annotated[bool, typer.Option("--worker", hidden=True)] = False,
) -> None:
    if is_worker:
        serve_rounds(
            data_directory, device, dict(setting.split("=", 1) for setting in settings or [])
        )
        return
    checkouts = {"this": Path(__file__).parents[1]} | ({"baseline": baseline} if baseline else {})
    with ExitStack() as stack:
        processes = {}
        for name, checkout in checkouts.items():
            paths = os.pathsep.join([str(checkout.resolve()), os.environ.get("PYTHONPATH", "")])
            process = subprocess.Popen(
                [sys.executable, *sys.argv, "--worker"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                env=os.environ | {"PYTHONPATH": paths},
                text=True,
            )
            processes[name] = stack.enter_context(process)
        operator_counts = {name: json.loads(p.stdout.readline()) for name, p in processes.items()}
        rates = {name: [] for name in processes}
        for _ in range(round_count):
            for name, process in processes.items():
                print(round_seconds, file=process.stdin, flush=True)
                rates[name].append(json.loads(process.stdout.readline()))
    medians = {name: statistics.median(values) for name, values in rates.items()}
    for name, rate in medians.items():
        speedup = rate / medians.get("baseline", rate)
        print(f"{name}: {operator_counts[name]} operators, {rate:.2f} steps/s, {speedup:.2f}x")


if __name__ == "__main__":
    typer.run(main)
