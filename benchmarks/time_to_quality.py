"""FID and KID of a run of shared-d, against training time.

python benchmarks/time_to_quality.py horse2zebra OUT 0 1 2 --minutes 10

Seeds already trained in OUT are only evaluated. The plot is OUT/time_to_quality.png.
"""

import shutil
import subprocess
import time
from pathlib import Path

import typer
from common import build_command, evaluate_models, print_header, print_row
from matplotlib.figure import Figure

from i2i.network.checkpoint import load_checkpoint

SNAPSHOT_COUNT = 8


def copy_latest_checkpoint(run_directory: Path) -> None:
    """Copy ckpt.pt to STEP.pt. Each checkpoint is followed by samples/STEP.jpg, which names it."""
    if sample_path := max(run_directory.glob("samples/[0-9]*.jpg"), default=None):
        snapshot_path = run_directory / f"{sample_path.stem}.pt"
        if not snapshot_path.exists():
            shutil.copy(run_directory / "ckpt.pt", snapshot_path)


def train_with_snapshots(
    data_directory: Path, run_directory: Path, seed: int, minutes: float
) -> None:
    options = ("--out", run_directory, "--seed", seed, "--minutes", minutes)
    with subprocess.Popen(
        build_command("train", data_directory, "--method=shared-d", *options)
    ) as process:
        while process.poll() is None:
            copy_latest_checkpoint(run_directory)
            time.sleep(1)
    copy_latest_checkpoint(run_directory)


def main(
    data_directory: Path,
    output_directory: Path,
    seeds: list[int],
    minutes: float = 15,
    score: bool = True,
) -> None:
    run_directories = {seed: output_directory / f"seed{seed}" for seed in seeds}
    for seed, run_directory in run_directories.items():
        if not run_directory.exists():
            train_with_snapshots(data_directory, run_directory, seed, minutes)
    if not score:
        return
    figure = Figure((9, 3.2), layout="constrained")
    kid_axes, fid_axes = figure.subplots(1, 2)
    target_minutes = [minutes * (index + 1) / SNAPSHOT_COUNT for index in range(SNAPSHOT_COUNT)]
    print_header("Seed", "Steps", *(f"{target:.1f} min" for target in target_minutes))
    for seed, run_directory in run_directories.items():
        snapshots = run_directory.glob("[0-9]*.pt")
        elapsed = {path: load_checkpoint(path)["seconds"] / 60 for path in snapshots}
        paths = [min(elapsed, key=lambda p: abs(elapsed[p] - target)) for target in target_minutes]
        _, *rows = evaluate_models(paths, data_directory, "--dino", "none")
        times = [elapsed[path] for path in paths]
        kid_axes.plot(times, [100 * row["kid"] for row in rows], marker=".", label=f"seed {seed}")
        fid_axes.plot(times, [row["fid"] for row in rows], marker=".")
        print_row(seed, int(paths[-1].stem), *(f"{row['fid']:.1f}" for row in rows))
    fid_axes.axhline(80, color="gray", linestyle=":")
    for axes, label in ((kid_axes, "KID x100"), (fid_axes, "FID")):
        axes.set(xlabel="minutes of training", ylabel=label, xlim=0, ylim=0)
    kid_axes.legend()
    figure.savefig(output_directory / "time_to_quality.png")


if __name__ == "__main__":
    typer.run(main)
