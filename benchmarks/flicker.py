"""How much flicker the temporal filter removes: python benchmarks/flicker.py [CLIP...]

Flicker is the mean absolute difference, in 8-bit values, between a frame and the motion-compensated
previous frame. Synthetic clips have known motion; for files it is Farneback's optical flow, which
the filter does not use. Detail is the mean gradient, as a fraction of the unfiltered output's.
The filter runs as for a camera, and as for a file, where it may skip the model on some pixels.
"""

import itertools
import sys
from collections.abc import Iterator
from pathlib import Path

import cv2
import numpy as np
from common import print_header, print_row

from i2i import Translator
from i2i.bundled import SAMPLES_DIRECTORY
from i2i.images import ImageArray, read_image, resize_image
from i2i.pipelines.processor import choose_patch_margin
from i2i.pipelines.video.frames import VideoFrame
from i2i.pipelines.video.reader import VideoReader
from i2i.runtime.temporal_filter import TemporalFilter

FRAME_COUNT = 60
NOISE_STD = 2
type Clip = Iterator[tuple[ImageArray, np.ndarray]]  # frames, each with its backward flow


def generate_noisy_pan(step_x: int, step_y: int) -> Clip:
    scene = resize_image(read_image(SAMPLES_DIRECTORY / "coffee.jpg").rgb, 960, 640)
    rng, flow = np.random.default_rng(0), np.full((480, 640, 2), (step_x, step_y), np.float32)
    for index in range(FRAME_COUNT):
        crop = scene[index * step_y :, index * step_x :][:480, :640]
        yield np.rint(rng.normal(crop, NOISE_STD)).clip(0, 255).astype(np.uint8), flow


def read_clip(path: Path) -> Clip:
    with VideoReader(path, None) as reader:
        frames = (item.rgb for item in reader.read_items() if isinstance(item, VideoFrame))
        for previous, current in itertools.islice(itertools.pairwise(frames), FRAME_COUNT):
            gray_pair = (cv2.cvtColor(frame, cv2.COLOR_RGB2GRAY) for frame in (current, previous))
            yield current, cv2.calcOpticalFlowFarneback(*gray_pair, None, 0.5, 3, 15, 3, 5, 1.2, 0)


def compute_flicker(current: np.ndarray, previous: np.ndarray, flow: np.ndarray) -> float:
    warped = cv2.remap(previous, flow, None, cv2.INTER_CUBIC | cv2.WARP_RELATIVE_MAP)
    return np.abs(current - warped)[8:-8, 8:-8].mean()


def measure_clip(clip: Clip) -> list[str]:
    translator, live_filter = Translator(), TemporalFilter()
    file_filter = TemporalFilter(can_skip_frames=True, patch_margin=choose_patch_margin(translator))
    flickers, details, work_fractions, previous = [], [], [], None

    def translate_region(rgb: ImageArray) -> ImageArray:
        work_fractions.append(rgb.size / frame.size)
        return translated if rgb is frame else translator(rgb)

    for frame, flow in clip:
        translated = translator(frame)
        filtered = live_filter(frame, translated), file_filter.filter_frame(frame, translate_region)
        current = np.float32([translated, *filtered])
        if previous is not None:
            flickers.append(
                [compute_flicker(*pair, flow) for pair in zip(current, previous, strict=True)]
            )
            details.append([np.abs(np.diff(image, axis=1)).mean() for image in current])
        previous = current
    flicker, detail = np.mean(flickers, 0), np.mean(details, 0)
    return [
        f"{flicker[0]:.1f}",
        *(f"{values[index] / values[0]:.0%}" for index in (1, 2) for values in (flicker, detail)),
        f"{sum(work_fractions) / (len(flickers) + 1):.0%}",
    ]


def main(paths: list[Path]) -> None:
    clips = {
        "Still, noisy": generate_noisy_pan(0, 0),
        "Panning 3 px a frame, noisy": generate_noisy_pan(3, 1),
        **{path.name: read_clip(path) for path in paths},
    }
    print_header(
        "Clip",
        "Unfiltered flicker",
        "Camera: flicker left",
        "Detail left",
        "File: flicker left",
        "Detail left",
        "Model's work",
    )
    for name, clip in clips.items():
        print_row(name, *measure_clip(clip))


if __name__ == "__main__":
    main([*map(Path, sys.argv[1:])])
