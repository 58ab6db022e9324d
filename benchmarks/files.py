"""Time i2i-run on files, from process start to exit: python benchmarks/files.py [FILTER]

FILTER selects the workloads whose names contain it. The bound is the CPU time of decoding,
translating and encoding in sequence, divided by the core count. It excludes start-up.
"""

import itertools
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from fractions import Fraction
from functools import partial
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from common import build_command, print_header, print_row, read_sample_image

from i2i import Translator
from i2i.bundled import list_sample_images
from i2i.images import DecodedImage, read_image, write_image
from i2i.pipelines.processor import choose_patch_margin
from i2i.pipelines.video import is_video_file
from i2i.pipelines.video.frames import ColorMetadata, VideoFrame
from i2i.pipelines.video.reader import VideoReader
from i2i.pipelines.video.writer import write_video
from i2i.runtime.frame_processor import FrameProcessor
from i2i.runtime.translator import get_default_thread_count

# A child's peak RSS starts from its parent's, so a small process launches the command.
LAUNCHER_SCRIPT = """import os, subprocess, sys, time
start = time.perf_counter()
_, status, usage = os.wait4(subprocess.Popen(sys.argv[1:], stderr=subprocess.DEVNULL).pid, 0)
print(time.perf_counter() - start, usage.ru_maxrss * 1024 / 1e6)
sys.exit(bool(status))"""


def write_photos(
    sizes: list[tuple[int, int]], directory: Path, suffixes: tuple[str, ...] = (".jpg",)
) -> None:
    for index, (size, suffix) in enumerate(zip(sizes, itertools.cycle(suffixes))):
        write_image(directory / f"{index}{suffix}", DecodedImage(read_sample_image(index, size)))


def write_panning_clip(frame_count: int, directory: Path) -> None:
    scene = read_sample_image(1, (1600, 900))
    offsets = (abs(index % 600 - 300) for index in range(frame_count))
    crops = (scene[90:810, left : left + 1280].copy() for left in offsets)
    frames = (VideoFrame(crop, index, 1, ColorMetadata()) for index, crop in enumerate(crops))
    write_video(directory / "clip.mp4", frames, Fraction(30))


class Workload(NamedTuple):
    write_input: Callable[[Path], None]
    repeat_count: int = 1
    has_warm_cache: bool = True


MIXED_SIZES = np.random.default_rng(0).integers(200, 1400, (500, 2)).tolist()
MIXED_SUFFIXES = (".jpg", ".jpg", ".jpg", ".png", ".jpg", ".jpg", ".webp")
WORKLOADS = {
    "One 640x480 JPEG, no kernels cached": Workload(
        partial(write_photos, [(640, 480)]), 3, has_warm_cache=False
    ),
    "One 640x480 JPEG": Workload(partial(write_photos, [(640, 480)]), 5),
    "One 12-megapixel JPEG": Workload(partial(write_photos, [(4032, 3024)]), 3),
    "One 108-megapixel JPEG": Workload(partial(write_photos, [(12000, 9000)])),
    "500 JPEG, PNG and WebP photos, 200 to 1400 px a side": Workload(
        partial(write_photos, MIXED_SIZES, suffixes=MIXED_SUFFIXES)
    ),
    "720p H.264, 2 s": Workload(partial(write_panning_clip, 60)),
    "720p H.264, 20 s": Workload(partial(write_panning_clip, 600)),
}


def measure_command(
    input_path: Path, cache_directory: Path, output_directory: Path
) -> tuple[float, float]:
    """Return the wall time of i2i-run in seconds, and its peak RSS in MB."""
    shutil.rmtree(output_directory, ignore_errors=True)
    command = build_command("run", input_path, "-o", output_directory)
    output = subprocess.check_output(
        [sys.executable, "-c", LAUNCHER_SCRIPT, *command],
        env=os.environ | {"I2I_CACHE_DIR": str(cache_directory)},
    )
    seconds, peak_mb = map(float, output.split())
    return seconds, peak_mb


def measure_bound_seconds(input_directory: Path, output_directory: Path) -> float:
    translator = Translator(threads=1)
    margin = choose_patch_margin(translator)
    processor = FrameProcessor(translator, can_skip_frames=True, patch_margin=margin)
    cv2.setNumThreads(1)
    start = time.process_time()
    for path in input_directory.iterdir():
        output_path = output_directory / path.name
        if not is_video_file(path):
            write_image(output_path, DecodedImage(processor(read_image(path).rgb)))
            continue
        translate = processor.start_clip()
        with VideoReader(path, None) as reader:
            frames = (
                VideoFrame(translate(frame.rgb), index, 1, frame.color_metadata)
                for index, frame in enumerate(reader.read_items())
            )
            write_video(output_path, frames, reader.frame_rate)
    return (time.process_time() - start) / get_default_thread_count()


def main(directory: Path, name_filter: str) -> None:
    output_directory, warm_cache = directory / "output", directory / "cache"
    measure_command(list_sample_images()[0], warm_cache, output_directory)
    print_header("Workload", "Seconds", "Bound", "Peak MB")
    for name, workload in WORKLOADS.items():
        if name_filter not in name:
            continue
        workload.write_input(input_directory := Path(tempfile.mkdtemp(dir=directory)))
        measurements = []
        for _ in range(workload.repeat_count):
            cache = warm_cache if workload.has_warm_cache else Path(tempfile.mkdtemp(dir=directory))
            measurements.append(measure_command(input_directory, cache, output_directory))
        seconds, peak_mb = map(statistics.median, zip(*measurements, strict=True))
        bound_seconds = measure_bound_seconds(input_directory, output_directory)
        print_row(name, f"{seconds:.2f}", f"{bound_seconds:.2f}", f"{peak_mb:.0f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        main(Path(temporary_directory), " ".join(sys.argv[1:]))
