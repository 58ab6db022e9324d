"""Latency while another process spins on one core: python benchmarks/busy_core.py vangogh

The thread counts run in interleaved rounds. The process is pinned to two cores, so it needs Linux.
"""

import itertools
import os
import subprocess
import sys
from typing import Annotated

import numpy as np
import typer
from common import print_header, print_row
from timing import bind_image, time_interleaved

from i2i import Translator
from i2i.cli.common import parse_size

ROUND_SECONDS = 0.3
THREAD_COUNTS = {"1 thread": 1, "2 threads": 2}


def benchmark_model(model: str, size: str, round_count: int) -> None:
    width, height = parse_size(size)
    translators = {
        n: Translator(model, "fused", threads=n, scale="full") for n in THREAD_COUNTS.values()
    }
    candidates = bind_image(translators, np.zeros((height, width, 3), np.uint8))
    for translate in candidates.values():
        translate()  # warm-up
    cells = []
    for rounds in time_interleaved(candidates, round_count, ROUND_SECONDS).values():
        latencies_ms = np.concatenate(rounds)
        cells += [f"{latencies_ms.mean():.1f}", f"{np.percentile(latencies_ms, 95):.1f}"]
    print_row(f"`{model}`", size, *cells)


def main(
    models: list[str],
    sizes: Annotated[list[str], typer.Option("--size")] = ("256x256", "640x480"),
    round_count: Annotated[int, typer.Option("--rounds")] = 7,
) -> None:
    cores = sorted(os.sched_getaffinity(0))[:2]
    os.sched_setaffinity(0, cores)
    columns = itertools.product(THREAD_COUNTS, ("mean", "p95"))
    print_header("Model", "Size", *(f"{threads}, {statistic} ms" for threads, statistic in columns))
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy_process:
        try:
            os.sched_setaffinity(busy_process.pid, cores[1:])
            for model, size in itertools.product(models, sizes):
                benchmark_model(model, size, round_count)
        finally:
            busy_process.kill()


if __name__ == "__main__":
    typer.run(main)
