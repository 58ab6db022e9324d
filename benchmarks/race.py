"""Benchmark the fused engine against baseline runtimes: same weights, precision and thread count.

pip install -e ".[peers]"
python benchmarks/race.py race.jsonl --csv race.csv --chart race.png
python benchmarks/race.py race.jsonl --model gan_compression.pth --size 256x256 --precision int8

Without filters it runs the whole grid, which takes many hours on two cores. Each cell is appended
to the results file when it ends, and is not run again. Candidates run from uint8 to uint8 in
interleaved rounds, and each runtime is ranked by its fastest variant. Every fp32 output must be
within 1 of the fused engine's.
"""

import itertools
import json
import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path
from typing import Annotated

import numpy as np
import typer
from common import read_sample_image
from runtime_report import CELL_KEYS, draw_chart, print_tables, sort_cells, write_csv
from timing import compare_cpu_latency
from typer import Option

from i2i.cache import get_cache_directory
from i2i.cli.common import parse_size

MODELS = ["vangogh", "edge:24", "edge-deep:24", "compact:16", "compact:64", "resnet:64", "unet:64"]
SIZES = ["128x128", "256x256", "517x333", "640x480", "1280x720"]
# By default glibc unmaps large blocks after each call, and the page faults slow torch and ncnn.
MALLOC_ENVIRONMENT = dict.fromkeys(("MALLOC_MMAP_THRESHOLD_", "MALLOC_TRIM_THRESHOLD_"), str(2**32))
# ONNX Runtime, ncnn and MNN have no such setting, so they keep their widest vectors.
AVX2_ENVIRONMENT = {
    "I2I_MAX_ISA": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "ATEN_CPU_CAPABILITY": "avx2",
    # Inductor would reuse AVX-512 code from its default cache.
    "TORCHINDUCTOR_CACHE_DIR": str(get_cache_directory() / "inductor-avx2"),
}


def build_generator(model: str, image_size: int):
    """`model` is ARCH:WIDTH, for random weights, or a source that i2i-export accepts."""
    import torch

    from i2i.export.sources import load_source
    from i2i.model.architectures import ARCHITECTURES
    from i2i.network.generator import GeneratorNetwork

    name, _, width = model.partition(":")
    if name not in ARCHITECTURES:
        return load_source(model).generator
    torch.manual_seed(0)
    architecture = ARCHITECTURES[name]
    # The depth is the one that training would choose for `image_size`.
    options = {"size": image_size} if "size" in architecture.options else {}
    network = GeneratorNetwork(architecture.layers(int(width), **options))
    network.blocks[-1].conv.weight.data *= 5  # so that an error in any layer shows in the output
    return network.fold_weights()


def benchmark_cell(
    model: str,
    size: str,
    batch_size: int,
    thread_count: int,
    precisions: list[str],
    round_count: int,
) -> dict:
    """Return the median ms by precision, runtime and variant, with the work and the peak rate."""
    from baselines import RUNTIMES, BenchmarkCase
    from peak_throughput import measure_peak_gmacs

    from i2i.model.layers import count_macs_per_pixel

    width, height = parse_size(size)
    generator = build_generator(model, min(width, height))
    batch = np.stack([read_sample_image(0, (width, height))] * batch_size)
    candidates = {}
    for precision in precisions:
        case = BenchmarkCase(generator, batch_size, (height, width), thread_count, precision)
        for runtime, build_variants in RUNTIMES.items():
            for variant, translate in build_variants(case):
                candidates[precision, runtime, variant] = translate

    expected = candidates["fp32", "fused", "Translator"](batch)
    for (precision, runtime, variant), translate in candidates.items():
        max_error = np.abs(translate(batch).astype(int) - expected).max()
        if precision == "fp32" and max_error > 1:
            sys.exit(f"{runtime} ({variant}) differs from the fused engine by {max_error} of 255")

    times = {precision: {} for precision in precisions}
    latencies_ms = compare_cpu_latency(candidates, batch, round_count)
    for (precision, runtime, variant), latency_ms in latencies_ms.items():
        times[precision].setdefault(runtime, {})[variant] = latency_ms
    gmacs = count_macs_per_pixel(generator.layers) * batch_size * height * width / 1e9
    return {"times": times, "gmacs": gmacs, "peak_gmacs": measure_peak_gmacs(thread_count)}


def main(
    results_path: Path,
    models: Annotated[list[str], Option("--model", help="ARCH:WIDTH, a file or a name.")] = MODELS,
    sizes: Annotated[list[str], Option("--size")] = SIZES,
    batch_sizes: Annotated[list[int], Option("--batch")] = (1, 8),
    thread_counts: Annotated[list[int], Option("--threads")] = (2, 1),
    extra_precisions: Annotated[list[str], Option("--precision", help="bf16 or int8.")] = (),
    avx2: Annotated[bool, Option("--avx2", help="Limit the runtimes that allow it.")] = False,
    round_count: Annotated[int, Option("--rounds")] = 11,
    chart_path: Annotated[Path | None, Option("--chart")] = None,
    csv_path: Annotated[Path | None, Option("--csv", help="A row per cell and precision.")] = None,
) -> None:
    """Run the cells that the results file lacks, then print all of its cells as Markdown."""
    os.environ.update(MALLOC_ENVIRONMENT | (AVX2_ENVIRONMENT if avx2 else {}))
    results_path.touch()
    cells = [json.loads(line) for line in results_path.read_text().splitlines()]
    precisions = ["fp32", *extra_precisions]
    grid = itertools.product(thread_counts, batch_sizes, models, sizes)
    for thread_count, batch_size, model, size in grid:
        values = (Path(model).stem, size, batch_size, thread_count, avx2)
        key = dict(zip(CELL_KEYS, values, strict=True))
        earlier_cells = (cell for cell in cells if key.items() <= cell.items())
        if any(cell["times"].keys() >= {*precisions} for cell in earlier_cells):
            continue
        # A new process reads the environment, and frees the baselines' memory when it exits.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
            arguments = (model, size, batch_size, thread_count, precisions, round_count)
            try:
                cells.append(key | executor.submit(benchmark_cell, *arguments).result())
            except BrokenProcessPool:
                print(f"skipped {key}: its process died, perhaps out of memory", file=sys.stderr)
                continue
        with results_path.open("a") as file:
            print(json.dumps(cells[-1]), file=file)
    cells = sort_cells(cells)
    print_tables(cells)
    if csv_path:
        write_csv(cells, csv_path)
    if chart_path:
        draw_chart(cells, chart_path)


if __name__ == "__main__":
    typer.run(main)
