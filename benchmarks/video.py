"""Time i2i-run on 720p H.264 against another version, with the temporal filter on.

    python benchmarks/video.py OLD_VENV/bin/i2i-run CLIP

Both run the same model file on the same engine; 0.3.0 has its fused engine up to Python 3.13.
The time is from process start to exit. `--encoder` measures the encoder's quality instead, as the
PSNR of each version's output against its own lossless output.
"""

import itertools
import json
import os
import statistics
import subprocess
import tempfile
from collections.abc import Iterator
from fractions import Fraction
from functools import partial
from pathlib import Path

import av
import numpy as np
import typer
from common import build_command, print_header, print_row
from timing import time_interleaved

from i2i.formats.locating import find_model
from i2i.images import resize_image
from i2i.pipelines.video.frames import ColorMetadata, VideoFrame
from i2i.pipelines.video.reader import VideoReader
from i2i.pipelines.video.writer import write_video


def read_frames(path: Path) -> Iterator[VideoFrame]:
    with VideoReader(path, None) as reader:
        yield from (item for item in reader.read_items() if isinstance(item, VideoFrame))


def write_720p_clip(source_path: Path, start: int, frame_count: int, path: Path) -> None:
    frames = (
        VideoFrame(resize_image(frame.rgb, 1280, 720), index, 1, ColorMetadata())
        for index, frame in enumerate(
            itertools.islice(read_frames(source_path), start, start + frame_count)
        )
    )
    write_video(path, frames, Fraction(25))


def run_command(command: list[str], input_path: Path, output_path: Path, *options: str) -> None:
    environment = os.environ.copy()
    if command[0] != build_command("run")[0]:
        environment.pop("PYTHONPATH", None)  # it would import this checkout
    arguments = [*command, input_path, "-o", output_path, "--json", *options]
    output = subprocess.check_output(arguments, env=environment, stderr=subprocess.DEVNULL)
    if (engine := json.loads(output)["engine"]) != "fused":
        raise SystemExit(f"{command[0]} runs on the {engine} engine, expected fused")


def compute_psnr_db(path: Path, lossless_path: Path) -> tuple[float, float]:
    """Of luma, which is the encoder's error alone, and of RGB, which includes the subsampling."""
    errors = []
    with av.open(path) as container:
        frames = zip(
            container.decode(video=0), *map(read_frames, (path, lossless_path)), strict=True
        )
        for encoded, actual, expected in frames:
            luma = 16 + expected.rgb @ np.float32([0.2126, 0.7152, 0.0722]) * (219 / 255)
            pairs = ((encoded.to_ndarray()[:720], luma), (actual.rgb, expected.rgb))
            errors.append(
                [np.square(np.subtract(*pair, dtype=np.float32)).mean() for pair in pairs]
            )
    return tuple(10 * np.log10(255**2 / np.mean(errors, 0)))


def main(
    baseline_command: Path,
    clip_path: Path,
    model: str = "vangogh",
    start: int = 0,
    frames: int = 120,
    rounds: int = 3,
    encoder: bool = False,
) -> None:
    model_options = ["-m", str(find_model(model))]
    commands = {
        "Baseline": [str(baseline_command), *model_options],
        "This version": build_command("run", *model_options),
        "With --every-frame": build_command("run", *model_options, "--every-frame"),
    }
    with tempfile.TemporaryDirectory() as directory:
        input_path, output_path, lossless_path = (Path(directory, f"{n}.mp4") for n in range(3))
        write_720p_clip(clip_path, start, 2, input_path)
        for command in commands.values():  # compiles the kernels
            run_command(command, input_path, output_path)
        write_720p_clip(clip_path, start, frames, input_path)
        if encoder:
            print_header("Version", "Luma PSNR dB", "RGB PSNR dB", "MB")
            for name, command in list(commands.items())[:2]:
                run_command(command, input_path, output_path)
                run_command(command, input_path, lossless_path, "--quality", "100")
                scores = (f"{db:.2f}" for db in compute_psnr_db(output_path, lossless_path))
                print_row(name, *scores, f"{output_path.stat().st_size / 1e6:.2f}")
            return
        candidates = {
            name: partial(run_command, command, input_path, output_path)
            for name, command in commands.items()
        }
        timings = time_interleaved(candidates, rounds)
    seconds = {name: statistics.median(ms for (ms,) in timings[name]) / 1000 for name in commands}
    print_header("Version", "Seconds", "Speed-up")
    for name, value in seconds.items():
        print_row(name, f"{value:.2f}", f"{seconds['Baseline'] / value:.2f}x")


if __name__ == "__main__":
    typer.run(main)
