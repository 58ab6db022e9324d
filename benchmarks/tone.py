"""Unpaired tasks whose true transform is known, for the tone tables of docs/results.md.

python benchmarks/tone.py write PHOTOS DATA night thermal stain fog negative faded
python benchmarks/tone.py score DATA/night RUN/ckpt.pt --split val

PHOTOS has trainA/ and testA/ of 256x256 photos, as photo2vangogh does. Each task gets trainA/ and
trainB/, made from disjoint photos, and the pairs valA/, valB/, testA/ and testB/.
"""

import random
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
import typer
from common import print_header, print_row
from PIL import Image

from i2i import Translator
from i2i.images import ImageArray, read_image
from i2i.images.encode import write_image_grid

VALIDATION_COUNT = 60
GRID_COLUMN_COUNT = 8
LUMA_WEIGHTS = np.array([0.299, 0.587, 0.114])

type Transform = Callable[[np.ndarray], np.ndarray]  # of HxWx3 RGB in [0, 1]

app = typer.Typer(help=__doc__)


def render_night(rgb: np.ndarray) -> np.ndarray:
    return rgb**1.6 * (0.25, 0.32, 0.55)


def render_thermal(rgb: np.ndarray) -> np.ndarray:
    """Gray: sky and water are cold and soil is warm, with an S-curve and a soft lens."""
    heat = 0.4 * rgb @ LUMA_WEIGHTS + 0.8 * (rgb[..., 0] - rgb[..., 2])
    gray = cv2.GaussianBlur(1 / (1 + np.exp(-6 * (heat - 0.2))), (0, 0), 0.7)
    return np.dstack([gray] * 3)


def render_stain(rgb: np.ndarray) -> np.ndarray:
    """Beer-Lambert absorption: the photo's three densities become a violet and two other dyes."""
    dyes = np.array([[0.35, 0.38, 0.12], [0.04, 0.55, 0.08], [0.05, 0.10, 0.30]])
    return 0.96 * np.exp(np.log(0.03 + 0.97 * rgb) @ dyes)


def render_fog(rgb: np.ndarray) -> np.ndarray:
    """The transmission rises from the top row to the bottom row, as if with less distance."""
    transmission = np.linspace(0.35, 0.6, len(rgb))[:, None, None]
    return transmission * rgb + (1 - transmission) * (0.78, 0.8, 0.84)


def normalize_levels(rgb: np.ndarray) -> np.ndarray:
    """Automatic white balance and contrast: each channel gets one mean and one deviation."""
    return (0.47 + 0.21 * (rgb - rgb.mean((0, 1))) / rgb.std((0, 1))).clip(0, 1)


def render_negative(rgb: np.ndarray) -> np.ndarray:
    """Color negative film: inverted, with a gamma for each layer and an orange base."""
    return (1 + 3 * normalize_levels(rgb)) ** (-0.9, -1.1, -1.3) * (0.95, 0.65, 0.45)


def render_faded(rgb: np.ndarray) -> np.ndarray:
    """An old print: weak dyes, a yellow base, dark corners and grain."""
    levels = normalize_levels(rgb)
    dyes = 0.6 * levels + 0.4 * levels.mean(2, keepdims=True)
    rows, columns = (np.linspace(-1, 1, size) ** 2 for size in rgb.shape[:2])
    vignette = 1 - 0.15 * np.add.outer(rows, columns)[..., None]
    grain = np.random.default_rng(zlib.crc32(rgb.tobytes())).normal(0, 0.02, rgb.shape)
    return vignette * ((0.5, 0.38, 0.25) + dyes * (0.42, 0.45, 0.35)) + grain


class Task(NamedTuple):
    render_target: Transform
    render_source: Transform = np.asarray


TASKS = {
    "night": Task(render_night),
    "thermal": Task(render_thermal),
    "stain": Task(render_stain),
    "fog": Task(render_fog),
    "negative": Task(normalize_levels, render_negative),
    "faded": Task(normalize_levels, render_faded),
}


def write_transformed_images(paths: list[Path], transform: Transform, directory: Path) -> None:
    directory.mkdir(parents=True, exist_ok=True)
    for path in paths:
        pixels = np.rint(255 * transform(read_image(path).rgb / 255).clip(0, 1)).astype(np.uint8)
        Image.fromarray(pixels).save(directory / f"{path.stem}.png", compress_level=1)


@app.command("write")
def write_tasks(photos_directory: Path, output_directory: Path, task_names: list[str]) -> None:
    """Write OUTPUT_DIRECTORY/TASK for each task."""
    paths, test_paths = (sorted((photos_directory / n).iterdir()) for n in ("trainA", "testA"))
    random.Random(0).shuffle(paths)
    validation_paths, paths = paths[:VALIDATION_COUNT], paths[VALIDATION_COUNT:]
    splits = {
        "train": (paths[::2], paths[1::2]),
        "val": (validation_paths, validation_paths),
        "test": (test_paths, test_paths),
    }
    for name in task_names:
        task, directory = TASKS[name], output_directory / name
        for split, (source_paths, target_paths) in splits.items():
            write_transformed_images(source_paths, task.render_source, directory / f"{split}A")
            write_transformed_images(target_paths, task.render_target, directory / f"{split}B")


def read_images(directory: Path) -> ImageArray:
    return np.stack([read_image(path).rgb for path in sorted(directory.iterdir())])


def compute_psnrs(outputs: np.ndarray, targets: ImageArray) -> np.ndarray:
    """Return the PSNR of each image, in dB."""
    errors = [
        np.square(x.astype(np.float32) - y).mean() for x, y in zip(outputs, targets, strict=True)
    ]
    return 10 * np.log10(255**2 / np.array(errors))


def fit_luma_curve(sources: ImageArray, targets: ImageArray) -> np.ndarray:
    """Return the least-squares prediction of `targets` from the luma of `sources` alone."""
    lumas = np.stack([cv2.cvtColor(source, cv2.COLOR_RGB2GRAY) for source in sources])
    sums = [np.bincount(lumas.ravel(), targets[..., channel].ravel()) for channel in range(3)]
    return (sums / np.bincount(lumas.ravel()).clip(1)).T.astype(np.float32)[lumas]


@app.command("score")
def score_models(
    task_directory: Path, model_paths: list[Path], split: str = "val", sheet: Path | None = None
) -> None:
    """Print each model's PSNR against the true transform. Two baselines are fitted to the pairs."""
    sources, targets = (read_images(task_directory / f"{split}{domain}") for domain in "AB")
    baselines = {
        "Input": sources,
        "Best constant color": np.broadcast_to(targets.mean((0, 1, 2)), targets.shape),
        "Best function of luma": fit_luma_curve(sources, targets),
    }
    translations = {}
    for path in model_paths:
        with Translator(path) as translate:
            translations[str(path)] = np.stack([translate(source) for source in sources])
    print_header(f"{task_directory.name}, {split}", "Mean PSNR", "Lowest PSNR")
    for name, outputs in (baselines | translations).items():
        psnrs = compute_psnrs(outputs, targets)
        print_row(name, f"{psnrs.mean():.1f}", f"{psnrs.min():.1f}")
    if sheet:
        rows = (sources, targets, *translations.values())
        write_image_grid(sheet, [row[:GRID_COLUMN_COUNT] for row in rows])


if __name__ == "__main__":
    app()
