"""The paired tasks of docs/results.md: removing haze and noise, and facades from their labels.

python benchmarks/paired.py haze PHOTOS OUT --options "--steps 2000"
python benchmarks/paired.py facades FACADES OUT --options "--steps 900"

PHOTOS has trainA/ and testA/, as photo2vangogh does. A run already finished in OUT is only
evaluated. OUT/TASK.jpg shows the first test inputs, their translations and their targets.
"""

from pathlib import Path

import numpy as np
import typer
from common import evaluate_models, print_header, print_row, train_to_completion
from PIL import Image

from i2i.evaluate.pair_metrics import score_pairs
from i2i.images import ImageArray, read_image
from i2i.images.dataset import find_domains
from i2i.images.pairs import pair_domains, read_pair
from i2i.network.checkpoint import load_checkpoint

TRANSMISSION, AIRLIGHT, NOISE_STD = 0.6, (0.8, 0.82, 0.86), 8 / 255
PAIR_COUNTS = {"train": 200, "test": 100}

type Scores = dict[str, tuple[float, float]]  # PSNR and SSIM, by row

app = typer.Typer(help=__doc__)


def write_hazy_pairs(photos_directory: Path, data_directory: Path) -> None:
    rng = np.random.default_rng(0)
    for split, count in PAIR_COUNTS.items():
        for path in sorted((photos_directory / f"{split}A").iterdir())[:count]:
            clean = read_image(path).rgb
            hazy = TRANSMISSION * clean / 255 + (1 - TRANSMISSION) * np.array(AIRLIGHT)
            noisy = np.rint(255 * rng.normal(hazy, NOISE_STD).clip(0, 1)).astype(np.uint8)
            for domain, pixels in (("A", noisy), ("B", clean)):
                (directory := data_directory / f"{split}{domain}").mkdir(
                    parents=True, exist_ok=True
                )
                Image.fromarray(pixels).save(directory / f"{path.stem}.png", compress_level=1)


def score_affine_fit(data_directory: Path) -> tuple[float, float]:
    """The 3x4 color matrix is fitted to the test pairs themselves, which favors this baseline."""
    pairs = pair_domains(find_domains([data_directory], "test"))

    def append_ones(pixels: ImageArray) -> np.ndarray:
        return np.concatenate([pixels, np.ones((*pixels.shape[:-1], 1))], -1)

    gram, moments = np.zeros((4, 4)), np.zeros((4, 3))
    for index in range(len(pairs[0])):
        source, target = (image.reshape(-1, 3) for image in read_pair(pairs, index, None))
        gram += append_ones(source).T @ append_ones(source)
        moments += append_ones(source).T @ target
    matrix = np.linalg.solve(gram, moments)
    return score_pairs(
        pairs, lambda x: np.rint(append_ones(x) @ matrix).clip(0, 255).astype(x.dtype)
    )


def run_task(name: str, data_directory: Path, output_directory: Path, options: str) -> Scores:
    checkpoint_path = train_to_completion(data_directory, output_directory / name, options)
    grid_path = output_directory / f"{name}.jpg"
    eval_options = (
        "--features",
        "random",
        "--dino",
        "none",
        "--sheet",
        grid_path,
    )  # no FID is shown
    rows = evaluate_models([checkpoint_path], data_directory, *eval_options)
    checkpoint = load_checkpoint(checkpoint_path)
    print(f"{checkpoint['step']} steps in {checkpoint['seconds']:.0f} s")
    scores = ((row["target_psnr"], row["target_ssim"]) for row in rows)
    return dict(zip(("Input", "Model"), scores, strict=True))


def print_scores(title: str, scores: Scores) -> None:
    print_header(title, "PSNR", "SSIM")
    for name, (psnr_db, ssim) in scores.items():
        print_row(name, f"{psnr_db:.1f}", f"{ssim:.3f}")


@app.command("haze")
def run_haze(photos_directory: Path, output_directory: Path, options: str = "--minutes 5") -> None:
    data_directory = output_directory / "haze-data"
    if not data_directory.exists():
        write_hazy_pairs(photos_directory, data_directory)
    scores = run_task("haze", data_directory, output_directory, f"--paired {options}")
    print_scores("Haze", scores | {"Affine fit": score_affine_fit(data_directory)})


@app.command("facades")
def run_facades(data_directory: Path, output_directory: Path, options: str = "--minutes 5") -> None:
    print_scores(
        "Facades", run_task("facades", data_directory, output_directory, f"--swap {options}")
    )


if __name__ == "__main__":
    app()
