"""Time and memory from 1 to 24 megapixels: python benchmarks/scale.py vangogh horse2zebra:1000

A number after the model is a memory budget, as in I2I_MEMORY_MB. Sizes run in interleaved rounds.
Memory is the first call's peak allocation, including its result. The last column is the maximum
error, on a half-dark image, against a run that keeps every feature map whole.
"""

import os
import tracemalloc
from functools import partial
from typing import Annotated

import numpy as np
import typer
from common import print_header, print_row, read_sample_image
from timing import time_interleaved

from i2i import Translator
from i2i.runtime.engines.fused.budget import BUDGET_VARIABLE

SIZES = [(1225, 817), (3000, 2000), (6000, 4000)]
UNLIMITED_BUDGET_MB = str(2**30)


def open_translator(model: str, budget_mb: str) -> Translator:
    os.environ[BUDGET_VARIABLE] = budget_mb
    return Translator(model, "fused", scale="full")


def benchmark_model(
    model: str, budget_mb: str, images: dict[float, np.ndarray], round_count: int
) -> None:
    """The keys of `images` are megapixels, in increasing order."""
    candidates = {}
    for megapixels, image in images.items():
        candidates[megapixels] = partial(open_translator(model, budget_mb), image)
        tracemalloc.start()
        actual = candidates[megapixels]()
        _, peak_bytes = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    expected = open_translator(model, UNLIMITED_BUDGET_MB)(image)  # the largest image
    max_error = np.abs(expected.astype(np.int16) - actual).max()
    rounds = time_interleaved(candidates, round_count)
    rates = (f"{np.median(rounds[megapixels]) / megapixels:.1f}" for megapixels in images)
    print_row(f"`{model}`", budget_mb or "Default", *rates, round(peak_bytes / 1e6), max_error)


def main(models: list[str], round_count: Annotated[int, typer.Option("--rounds")] = 5) -> None:
    images = {size[0] * size[1] / 1e6: read_sample_image(0, size).copy() for size in SIZES}
    for image in images.values():
        image[: len(image) // 2] //= 16
    headings = (f"{megapixels:.0f} MP, ms/MP" for megapixels in images)
    print_header("Model", "Budget, MB", *headings, f"{max(images):.0f} MP, MB", "Max error")
    for argument in models:
        model, _, budget_mb = argument.partition(":")
        benchmark_model(model, budget_mb, images, round_count)


if __name__ == "__main__":
    typer.run(main)
