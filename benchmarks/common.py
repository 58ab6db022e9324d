"""What the benchmarks share: test images, the i2i commands and Markdown output."""

import json
import subprocess
import sys
from pathlib import Path

from i2i.bundled import list_sample_images
from i2i.images import ImageArray, read_image, resize_image


def read_sample_image(index: int, size: tuple[int, int] | None = None) -> ImageArray:
    """Return a bundled photo, resized to `size` (width, height). `index` wraps around."""
    paths = list_sample_images()
    image = read_image(paths[index % len(paths)]).rgb
    return resize_image(image, *size) if size else image


def build_command(name: str, *arguments: object) -> list[str]:
    return [str(Path(sys.executable).with_name(f"i2i-{name}")), *map(str, arguments)]


def train_to_completion(data_directory: Path, run_directory: Path, options: str) -> Path:
    """Run i2i-train, resuming if `run_directory` has a checkpoint. Return the checkpoint's path."""
    checkpoint_path = run_directory / "ckpt.pt"
    if checkpoint_path.exists():
        arguments = ["--resume", run_directory]
    else:
        arguments = [data_directory, "--out", run_directory, *options.split()]
    subprocess.run(build_command("train", *arguments), check=True)
    return checkpoint_path


def evaluate_models(model_paths: list[Path], data_directory: Path, *options: object) -> list[dict]:
    """Run i2i-eval. Return the scores of the untranslated images, then those of each model."""
    beside_options = [part for path in model_paths[1:] for part in ("--beside", path)]
    arguments = (model_paths[0], data_directory, *beside_options, *options, "--json")
    scores = json.loads(subprocess.check_output(build_command("eval", *arguments)))
    return [scores["baseline"], scores, *scores["beside"]]


def print_row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_header(*headings: object) -> None:
    print()
    print_row(*headings)
    print("|---" * len(headings) + "|")
