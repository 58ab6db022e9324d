"""Run i2i-run --webcam on a 640x480, 30 FPS MJPEG stream that arrives through a named pipe.

python benchmarks/live.py SECONDS [i2i-run options]

Prints the command's report, and its RSS after each tenth of the run.
"""

import itertools
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import cv2
import numpy as np
import psutil
from common import build_command

from i2i.bundled import SAMPLES_DIRECTORY
from i2i.images import read_image, resize_image

FPS = 30
NOISE_STD = 2


def encode_noisy_pan() -> list[bytes]:
    """Return the JPEG frames of a pan to the right and back."""
    scene_bgr = resize_image(read_image(SAMPLES_DIRECTORY / "coffee.jpg").rgb, 780, 520)[..., ::-1]
    rng, jpegs = np.random.default_rng(0), []
    for left in range(0, 120, 2):
        frame = rng.normal(scene_bgr[:480, left : left + 640], NOISE_STD)
        jpegs.append(cv2.imencode(".jpg", frame.clip(0, 255).astype(np.uint8))[1].tobytes())
    return jpegs + jpegs[::-1]


def main(pipe_path: Path, duration_seconds: int, options: list[str]) -> None:
    jpegs, frame_count, rss_mb = itertools.cycle(encode_noisy_pan()), duration_seconds * FPS, []
    os.mkfifo(pipe_path)
    command = build_command("run", "--webcam", "--camera", pipe_path, "--json", *options)
    with subprocess.Popen(command) as process, pipe_path.open("wb", buffering=0) as pipe:
        deadline = time.perf_counter()
        for sent_count in range(1, frame_count + 1):
            pipe.write(next(jpegs))
            # Like a camera, it sends no burst of frames after a stall.
            deadline = max(deadline + 1 / FPS, time.perf_counter() - 1 / FPS)
            time.sleep(max(0, deadline - time.perf_counter()))
            if sent_count % (frame_count // 10) == 0:
                rss_mb.append(round(psutil.Process(process.pid).memory_info().rss / 1e6))
    print("MB:", *rss_mb)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        main(Path(temporary_directory, "camera"), int(sys.argv[1]), sys.argv[2:])
