"""The cost of each pixel format, in and out, relative to RGB: in Python and in the C library.

python benchmarks/pixel_formats.py [--model NAME] [--size 640x480]... [--threads N]

C is called through ctypes, with frames that are described once. Python allocates each result.
"""

import ctypes
import functools
import statistics
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import numpy as np
import typer
from common import build_command, print_header, print_row, read_sample_image
from timing import time_interleaved

from i2i import Translator
from i2i.bundled import DEFAULT_MODEL
from i2i.images.pixel_formats import FrameFormat
from i2i.runtime.conversions import convert_from_rgb

SIZES = ["640x480", "1280x720", "1920x1080"]
C_PIXEL_FORMATS = {"rgb": 0, "bgr": 1, "bgra": 3, "gray": 4, "nv12": 5, "i420": 7}


class Frame(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_int) for name in ("width", "height", "pixel_format")),
        ("planes", ctypes.c_void_p * 3),
        ("row_strides", ctypes.c_ssize_t * 3),
        *((name, ctypes.c_int) for name in ("yuv_matrix", "full_range")),
    )


def bind_c_call(library: ctypes.CDLL, planes: tuple, pixel_format: str) -> Callable[[], None]:
    buffers = (planes, [*map(np.empty_like, planes)])
    header = (*planes[0].shape[1::-1], C_PIXEL_FORMATS[pixel_format])
    frames = [Frame(*header, tuple(plane.ctypes.data for plane in arrays)) for arrays in buffers]

    def translate_frame(_buffers: tuple = buffers) -> None:  # the argument keeps them alive
        status = library.model_translate_frame(*map(ctypes.byref, frames), ctypes.c_float(1))
        assert status == 0, status

    return translate_frame


def bind_python_call(translate: Translator, planes: tuple, pixel_format: str) -> Callable:
    frame = planes if len(planes) > 1 else planes[0]
    return functools.partial(translate, frame, pixel_format=pixel_format)


def compare_formats(bind_call: Callable, size: tuple[int, int], round_count: int) -> list[str]:
    """Return RGB's latency, then each other format's median ratio to it within a round."""
    rgb, calls = read_sample_image(1, size), {}
    rgba = np.dstack([rgb, rgb[..., 0]])
    for name in C_PIXEL_FORMATS:
        planes = convert_from_rgb(rgb, FrameFormat(name), None, rgba if name == "bgra" else None)
        calls[name] = bind_call(planes, name)
    rounds = time_interleaved(calls, round_count, timeout_seconds=10)
    latencies_ms = {name: np.ravel(values)[1:] for name, values in rounds.items()}
    rgb_ms = latencies_ms.pop("rgb")
    ratios = (statistics.median(values / rgb_ms) for values in latencies_ms.values())
    return [f"{statistics.median(rgb_ms):.2f} ms", *(f"{ratio - 1:+.1%}" for ratio in ratios)]


def main(
    model: str = DEFAULT_MODEL,
    sizes: Annotated[list[str], typer.Option("--size")] = SIZES,
    threads: int | None = None,
    round_count: Annotated[int, typer.Option("--rounds")] = 60,
) -> None:
    translate = Translator(model, "fused", threads=threads)
    with tempfile.TemporaryDirectory() as directory:
        command = build_command("export", "native", model, "-o", directory)
        subprocess.run(command, check=True)
        library = ctypes.CDLL(str(Path(directory, "libmodel.so")))
    library.model_set_threads(translate.threads)
    binders = {
        "Python": functools.partial(bind_python_call, translate),
        "C": functools.partial(bind_c_call, library),
    }
    print_header(f"{model}, {translate.threads} thread(s)", "Size", *C_PIXEL_FORMATS)
    for interface, bind_call in binders.items():
        for size_name in sizes:
            width, height = map(int, size_name.split("x"))
            cells = compare_formats(bind_call, (width, height), round_count)
            print_row(interface, size_name, *cells)


if __name__ == "__main__":
    typer.run(main)
