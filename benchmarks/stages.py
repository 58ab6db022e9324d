"""The CPU time of each stage of translating a video: python benchmarks/stages.py CLIP [FRAMES]

The stages run one after the other, so each time is that of all its threads.
"""

import itertools
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from fractions import Fraction
from pathlib import Path

import av
import cv2
from common import print_header, print_row

from i2i import Translator
from i2i.pipelines.video.frames import RgbConverter
from i2i.pipelines.video.writer import write_video
from i2i.runtime.temporal_filter import TemporalFilter


def main(path: Path, max_frame_count: int) -> None:
    seconds = {}

    def run_stage[Result](name: str, function: Callable[[], Result]) -> Result:
        start = time.process_time()
        result = function()
        seconds[name] = time.process_time() - start
        return result

    def convert_frames() -> list:
        return [item for frame in decoded for item in converter.convert_frame(frame, Fraction(1))]

    cv2.setNumThreads(1)
    with av.open(path) as container:
        frames = itertools.islice(container.decode(video=0), max_frame_count)
        decoded = run_stage("Decoding", lambda: list(frames))
    converter = RgbConverter(decoded[0], Fraction(1), None, has_alpha=False)
    translator, temporal_filter = Translator(threads=1), TemporalFilter()
    (first_frame,) = converter.convert_frame(decoded[0], Fraction(1))  # loads the kernels
    temporal_filter(first_frame.rgb, translator(first_frame.rgb))
    inputs = [frame.rgb for frame in run_stage("To RGB", convert_frames)]
    translated = run_stage("Model", lambda: list(map(translator, inputs)))
    filtered = run_stage("Temporal filter", lambda: list(map(temporal_filter, inputs, translated)))
    outputs = (replace(first_frame, rgb=rgb, pts=index) for index, rgb in enumerate(filtered))
    with tempfile.TemporaryDirectory() as directory:
        output_path = Path(directory, "out.mp4")
        run_stage("Encoding", lambda: write_video(output_path, outputs, Fraction(25)))
    print_header("CPU ms a frame", *seconds)
    print_row(path.name, *(f"{1000 * value / len(inputs):.1f}" for value in seconds.values()))


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]) if sys.argv[2:] else 25)
