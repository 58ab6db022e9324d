"""The photo tables of docs/results.md.

python benchmarks/results.py DATA OUT horse2zebra apple2orange ablations long full facades

DATA holds the datasets. Runs already finished in OUT are only evaluated. Each table comes with
OUT/TABLE-DIRECTION.jpg: the first test images, then each run's translations of them.
"""

from dataclasses import dataclass
from pathlib import Path

import typer
from common import evaluate_models, print_header, print_row, train_to_completion

from i2i.cli.eval import COLUMNS, format_cell
from i2i.network.checkpoint import load_checkpoint


@dataclass(frozen=True)
class Experiment:
    dataset: str
    runs: dict[str, str]  # i2i-train's options, by run name
    directions: tuple[str, ...] = ("a2b", "b2a")
    columns: tuple[str, ...] = ("fid", "fid_test", "kid", "ssim")


EQUAL_TIME_RUNS = {
    "default": "--method shared-d --minutes 4",
    "paper": "--preset paper --minutes 4",
    "cyclegan": "--method cyclegan --minutes 4",
}
SMALL_OPTIONS = "--width 16 --size 64 --set critic_width=32 --set min_zoom=2.25"
ABLATION_PRESETS = ("paper", "four-terms", "no-pool", "no-stage-1", "no-stage-2")
FACADES_OPTIONS = "--method one-gan --size 64 --steps 1200 --set batch=4"
EXPERIMENTS = {
    "horse2zebra": Experiment("horse2zebra", EQUAL_TIME_RUNS),
    "apple2orange": Experiment("apple2orange", EQUAL_TIME_RUNS),
    "ablations": Experiment(
        "horse2zebra",
        {name: f"--preset {name} {SMALL_OPTIONS} --steps 5000" for name in ABLATION_PRESETS},
        ("a2b",),
    ),
    "long": Experiment("horse2zebra", {"paper": f"--preset paper {SMALL_OPTIONS} --steps 25000"}),
    "full": Experiment("horse2zebra", {"paper": "--preset paper --steps 2500"}),
    "facades": Experiment(
        "facades", {"one-gan": FACADES_OPTIONS}, ("a2b",), ("fid", "kid", "pair_error")
    ),
}


def run_experiment(title: str, datasets_directory: Path, output_directory: Path) -> None:
    experiment = EXPERIMENTS[title]
    data_directory = datasets_directory / experiment.dataset
    checkpoint_paths, row_labels = [], [("Untranslated", "", "")]
    for name, options in experiment.runs.items():
        path = train_to_completion(data_directory, output_directory / f"{title}-{name}", options)
        checkpoint_paths.append(path)
        checkpoint = load_checkpoint(path)
        row_labels.append((f"`{name}`", checkpoint["step"], f"{checkpoint['seconds'] / 60:.1f}"))
    print_header(title, "Run", "Steps", "Minutes", *(COLUMNS[key][0] for key in experiment.columns))
    for direction in experiment.directions:
        grid_path = output_directory / f"{title}-{direction}.jpg"
        options = ("--direction", direction, "--dino", "none", "--sheet", grid_path)
        rows = evaluate_models(checkpoint_paths, data_directory, *options)
        for labels, scores in zip(row_labels, rows, strict=True):
            print_row(direction, *labels, *(format_cell(scores, key) for key in experiment.columns))


def main(datasets_directory: Path, output_directory: Path, titles: list[str]) -> None:
    for title in titles:
        run_experiment(title, datasets_directory, output_directory)


if __name__ == "__main__":
    typer.run(main)
