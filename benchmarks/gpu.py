"""The GPU tests, then fp16 inference against torch.compile and every installed GPU engine.

python benchmarks/gpu.py --out gpu-results.json

Each cell is timed in interleaved rounds, from uint8 to uint8, in host and in device memory.
"""

import functools
import json
import multiprocessing
import platform
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from importlib.metadata import distributions
from pathlib import Path
from typing import Annotated

import numpy as np
import torch
import typer
from timing import bind_image, time_interleaved
from torch_baseline import TorchBaseline

from i2i import EngineError, Translator
from i2i.cli.common import parse_size
from i2i.filesystem import atomic_write
from i2i.formats.loading import load_model
from i2i.formats.onnx_builder import build_model
from i2i.model.architectures import ARCHITECTURES
from i2i.network.generator import GeneratorNetwork
from i2i.resources import count_usable_cpus
from i2i.runtime.engines.nvidia import has_driver
from i2i.runtime.parity import compute_psnr_db, make_probe_frames, open_reference

MODELS = ("cartoon", "compact")
ENGINES = ("triton", "tensorrt", "cuda")
PACKAGES = ("torch", "triton", "tensorrt", "onnxruntime", "cuda-bindings", "i2i")
ROUND_COUNT, ROUND_SECONDS = 9, 0.02


@functools.cache
def get_model(name: str):
    if name not in ARCHITECTURES:
        return load_model(name)
    torch.manual_seed(0)
    architecture = ARCHITECTURES[name]
    return build_model(
        name, GeneratorNetwork(architecture.layers(architecture.default_width)).fold_weights()
    )


class CompiledBaseline:
    """torch.compile with frozen, channels-last weights and tuned cuDNN, in one CUDA graph."""

    @torch.no_grad()
    def __init__(self, model_name: str, size: tuple[int, int], group_norm: bool) -> None:
        torch.backends.cudnn.benchmark = True
        torch.compiler.reset()
        self._network = TorchBaseline(get_model(model_name).generator, size[::-1], group_norm)
        self._network.to("cuda", torch.half, memory_format=torch.channels_last)

        def translate(image):
            result = self._network(image[None].permute(0, 3, 1, 2).half() / 255)
            return (result[0].permute(1, 2, 0).float() * 255 + 0.5).byte().contiguous()

        # A cached tuning result could come from a busy GPU, in `warm_compile_caches`.
        options = {"freezing": True, "autotune_local_cache": False}
        self._compiled = torch.compile(translate, dynamic=False, options=options)
        self._source = torch.zeros(*size[::-1], 3, dtype=torch.uint8, device="cuda")
        for _ in range(3):
            self._compiled(self._source)
        self._graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self._graph):
            self._result = self._compiled(self._source)

    def __call__(self, image):
        """As in our engines, a host result is a new pinned array, written by the GPU."""
        if isinstance(image, torch.Tensor):
            self._source.copy_(image)
            self._graph.replay()
            result = self._result.clone()
        else:
            result = torch.empty(image.shape, dtype=torch.uint8, pin_memory=True)
            result.numpy()[...] = image
            self._source.copy_(result, non_blocking=True)
            self._graph.replay()
            result = result.copy_(self._result, non_blocking=True).numpy()
        torch.cuda.synchronize()
        return result


def list_baselines(model_name: str) -> dict[str, bool]:
    """Map each baseline's name to `group_norm`. Either module may compile to faster code."""
    has_norm = any(layer.norm for layer in get_model(model_name).layers)
    return {"torch.compile": False} | ({"torch.compile, GroupNorm": True} if has_norm else {})


def compile_baseline(arguments: tuple) -> None:
    CompiledBaseline(*arguments)


def warm_compile_caches(cells: list[tuple]) -> None:
    """Compiling takes most of the time, and needs only CPUs, so it is done in parallel first."""
    jobs = [
        (*cell, group_norm) for cell in cells for group_norm in list_baselines(cell[0]).values()
    ]
    with ProcessPoolExecutor(count_usable_cpus(), multiprocessing.get_context("spawn")) as pool:
        list(pool.map(compile_baseline, jobs))


def measure_median_ms(candidates: dict, image) -> dict[str, float]:
    calls = bind_image(candidates, image)
    rounds = time_interleaved(calls, ROUND_COUNT, ROUND_SECONDS, max_warmup_count=1)
    return {name: float(np.median(np.concatenate(rounds[name]))) for name in candidates}


@functools.cache
def open_translators(model_name: str) -> dict[str, Translator]:
    translators = {}
    for engine in ENGINES:
        try:
            translators[engine] = Translator(get_model(model_name), engine, "fp16", scale="full")
        except EngineError as error:
            print(f"not timed: {error}")
    return translators


def benchmark_cell(model_name: str, size: tuple[int, int]) -> list[dict]:
    image = make_probe_frames(size)["a photo"].copy()
    (expected,) = open_reference(get_model(model_name))(image[None])
    baselines = list_baselines(model_name)
    candidates = {
        name: CompiledBaseline(model_name, size, group_norm)
        for name, group_norm in baselines.items()
    }
    candidates |= open_translators(model_name)
    psnrs_db = {
        name: compute_psnr_db(translate(image), expected) for name, translate in candidates.items()
    }
    host_ms = measure_median_ms(candidates, image)
    device_ms = measure_median_ms(candidates, torch.from_numpy(image).cuda())
    return [
        {
            "model": model_name,
            "size": "{}x{}".format(*size),
            "candidate": name,
            "host_ms": host_ms[name],
            "device_ms": device_ms[name],
            "host_speedup": min(map(host_ms.get, baselines)) / host_ms[name],
            "device_speedup": min(map(device_ms.get, baselines)) / device_ms[name],
            "psnr_db": min(psnrs_db[name], 99),
        }
        for name in candidates
    ]


def describe_machine() -> dict:
    query = "nvidia-smi --query-gpu=name,driver_version,memory.total --format=csv,noheader"
    versions = {d.name: d.version for d in distributions() if d.name.startswith(PACKAGES)}
    gpus = subprocess.getoutput(query).splitlines()
    return {"gpus": gpus, "system": platform.platform(), "packages": versions}


def run_gpu_tests() -> int:
    worker_count = min(8, count_usable_cpus())
    arguments = f"-m pytest -n {worker_count} --dist worksteal tests/test_on_gpu.py".split()
    return subprocess.call([sys.executable, *arguments], cwd=Path(__file__).parents[1])


def main(
    output_path: Annotated[Path, typer.Option("--out")] = Path("gpu-results.json"),
    models: Annotated[list[str], typer.Option("--model")] = MODELS,
    sizes: Annotated[list[str], typer.Option("--size")] = ("256x256", "1280x720"),
    run_tests: Annotated[bool, typer.Option("--tests/--no-tests")] = True,
) -> None:
    """--model is an architecture, a bundled name or a file. It and --size may be repeated."""
    if not has_driver():
        sys.exit("error: no NVIDIA GPU was found; run this benchmark on a machine that has one")
    results = {
        "machine": describe_machine(),
        "tests_exit_status": run_gpu_tests() if run_tests else None,
        "inference": [],
    }
    cells = [(model, parse_size(size)) for model in models for size in sizes]
    warm_compile_caches(cells)
    for cell in cells:
        for row in benchmark_cell(*cell):
            print(*(f"{k}={round(v, 3) if isinstance(v, float) else v}" for k, v in row.items()))
            results["inference"].append(row)
        with atomic_write(output_path) as file:
            file.write(json.dumps(results, indent=2).encode())
    sys.exit(results["tests_exit_status"])


if __name__ == "__main__":
    typer.run(main)
