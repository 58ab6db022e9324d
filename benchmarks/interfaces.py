"""Time each interface, up to ten times a typical input: python benchmarks/interfaces.py [PART]...

The parts are start, export, evaluate, python, native, soak and browser; by default, all. files.py
and live.py time directories, video and cameras. Hub models and the web runtime are cached first.
"""

import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import psutil
from common import build_command, print_header, print_row, read_sample_image
from PIL import Image
from timing import compare_cpu_latency, time_call_ms

from i2i import Translator
from i2i.formats.onnx_builder import build_model
from i2i.images import DecodedImage, write_image
from i2i.model.architectures import ARCHITECTURES
from i2i.model.layers import Generator

TESTS_DIRECTORY = Path(__file__).parents[1] / "tests"
SIZES = [(161, 121), (640, 480), (2023, 1519)]
SIZE_NAMES = [f"{width}x{height}" for width, height in SIZES]
EXPORT_FORMATS = ["onnx", "web", "native"]
SOAK_MAX_SIZE = 100  # every width and height up to this, so 10,000 images


def measure_median_ms(function: Callable[[], object], repeat_count: int) -> float:
    return statistics.median(time_call_ms(function) for _ in range(repeat_count))


def run_command(command: list[str]) -> None:
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode:
        sys.exit(result.stderr)


def time_command(command: list[str], repeat_count: int = 1) -> str:
    """Return the median wall time in seconds, formatted as a table cell."""
    return f"{measure_median_ms(partial(run_command, command), repeat_count) / 1000:.2f}"


def benchmark_startup(directory: Path) -> None:
    first_frame = "import i2i, numpy; i2i.Translator()(numpy.zeros((480, 640, 3), 'uint8'))"
    empty_directory = f"tempfile.mkdtemp(dir={str(directory)!r})"
    use_empty_cache = f"import os, tempfile; os.environ['I2I_CACHE_DIR'] = {empty_directory}"
    scripts = {
        "Python alone": "pass",
        "`import i2i`": "import i2i",
        "`from i2i import Translator`": "from i2i import Translator",
        "To the first 640x480 frame": first_frame,
        "To the first 640x480 frame, with no kernels cached": f"{use_empty_cache}; {first_frame}",
    }
    Translator()  # fills the kernel cache
    print_header("From launch to exit", "Seconds")
    for name, script in scripts.items():
        print_row(name, time_command([sys.executable, "-c", script], 5))
    for name in ("run", "export", "bench", "eval", "train"):
        print_row(f"`i2i-{name} --help`", time_command(build_command(name, "--help"), 3))


def write_random_model(path: Path, architecture: str, width: int) -> Path:
    layers, rng = ARCHITECTURES[architecture].layers(width), np.random.default_rng(0)
    weights = tuple(
        {
            name: rng.standard_normal(shape, np.float32) / np.float32(np.prod(shape[1:]) ** 0.5)
            for name, shape in layer.weight_shapes.items()
        }
        for layer in layers
    )
    path.write_bytes(build_model(path.name, Generator(layers, weights)).onnx_bytes)
    return path


def benchmark_export(directory: Path) -> None:
    sources = {
        "A tiny checkpoint": TESTS_DIRECTORY / "formats/2/ckpt.pt",
        "`cartoon`, 0.9 MB": "vangogh",
        "`horse2zebra`, 2.9 MB": "horse2zebra",
        "`resnet` 32, 11 MB": write_random_model(directory / "resnet.onnx", "resnet", 32),
    }
    run_command(build_command("export", "web", "cartoon", "-o", directory / "site"))
    print_header("Seconds to export", *EXPORT_FORMATS)
    for name, source in sources.items():
        commands = (
            build_command("export", format_name, source, "-o", directory / f"out.{format_name}")
            for format_name in EXPORT_FORMATS
        )
        print_row(name, *map(time_command, commands))


def benchmark_evaluation(directory: Path) -> None:
    rng = np.random.default_rng(0)

    def time_evaluation(image_count: int, *options: str) -> str:
        data_directory = Path(tempfile.mkdtemp(dir=directory))
        for index in range(2 * image_count):
            top, left = rng.integers(0, 64, 2)
            crop = DecodedImage(read_sample_image(index)[top:, left:][:256, :256])
            write_image(data_directory / ("testA", "testB")[index % 2] / f"{index}.jpg", crop)
        return time_command(build_command("eval", "cartoon", data_directory, *options))

    time_evaluation(3)  # downloads the feature extractors
    print_header("`i2i-eval`, images per domain", "Seconds")
    for image_count in (10, 100):
        print_row(image_count, time_evaluation(image_count))
    options = "--features random --dino none"
    print_row(f"1,000, with `{options}`", time_evaluation(1000, *options.split()))


def benchmark_python_api(_: Path) -> None:
    translator = Translator()
    stream = translator.stream()
    call_factories = {  # each returns a call, and the number of images that it translates
        "Array": lambda rgb: (partial(translator, rgb), 1),
        "Mirrored view": lambda rgb: (partial(translator, rgb[:, ::-1]), 1),
        "BGR into a buffer": lambda rgb: (partial(translator, rgb, bgr=True, out=rgb.copy()), 1),
        "PIL image": lambda rgb: (partial(translator, Image.fromarray(rgb)), 1),
        "Batch of 4": lambda rgb: (partial(translator, np.stack([rgb] * 4)), 4),
        "Stream": lambda rgb: (partial(stream, rgb), 1),
    }
    print_header("Python, ms per image", *SIZE_NAMES)
    for name, make_call in call_factories.items():
        cells = []
        for size in SIZES:
            call, image_count = make_call(read_sample_image(1, size))
            call()  # warm-up
            latency_ms = measure_median_ms(call, 3 if size == SIZES[-1] else 15)
            cells.append(f"{latency_ms / image_count:.1f}")
        print_row(name, *cells)


def benchmark_native_library(directory: Path) -> None:
    """The C function is called through ctypes, interleaved with the Python call."""
    run_command(build_command("export", "native", "cartoon", "-o", directory))
    translators = {
        "Python": Translator(),
        "C library": Translator(directory / "libmodel.so", "native"),
    }
    columns = [compare_cpu_latency(translators, read_sample_image(1, size), 9) for size in SIZES]
    print_header("Interleaved, ms per image", *SIZE_NAMES)
    for name in translators:
        print_row(name, *(f"{latencies_ms[name]:.2f}" for latencies_ms in columns))


def run_soak_test(_: Path) -> None:
    """Eight threads share a translator. Every tenth image is checked against the other engine."""
    sizes = np.random.default_rng(0).permutation(np.argwhere(np.ones((SOAK_MAX_SIZE,) * 2)) + 1)
    scene = read_sample_image(1)[100:, 200:]
    images = [scene[:height, :width] for height, width in sizes]
    print_header("10,000 sizes on 8 threads", "Seconds", "Max error", "MB after each fifth")
    for engine, reference_engine in (("fused", "onnxruntime"), ("onnxruntime", "fused")):
        with Translator(engine=reference_engine) as reference:
            expected = {i: reference(images[i]).astype(int) for i in range(0, len(images), 10)}
        with Translator(engine=engine) as translator, ThreadPoolExecutor(8) as pool:
            max_error, rss_mb, start = 0, [], time.perf_counter()
            for indices in np.split(np.arange(len(images)), 5):
                results = pool.map(translator, (images[index] for index in indices))
                for index, actual in zip(indices, results, strict=True):
                    if index in expected:
                        max_error = max(max_error, np.abs(expected[index] - actual).max())
                rss_mb.append(f"{psutil.Process().memory_info().rss / 1e6:.0f}")
            print_row(engine, f"{time.perf_counter() - start:.1f}", max_error, ", ".join(rss_mb))


# Returns the time to load, then the median latency at each size, in ms.
BROWSER_TIMING_SCRIPT = """async (sizes) => {
    const { openTranslator } = await import("./translator.js");
    let start = performance.now();
    const { translate } = await openTranslator("wasm");
    const results = [performance.now() - start];
    for (const [width, height] of sizes) {
        const image = new ImageData(width, height), latencies = [];
        image.data.forEach((_, index) => (image.data[index] = (index * index) % 251));
        while (latencies.length < 3) {
            start = performance.now();
            await translate(image);
            latencies.push(performance.now() - start);
        }
        results.push(latencies.sort((a, b) => a - b)[1]);
    }
    return results;
}"""


def benchmark_browser(directory: Path) -> None:
    sys.path.append(str(TESTS_DIRECTORY / "helpers"))
    from browser import launch_chromium, serve_directory

    site_directory = directory / "site"
    run_command(build_command("export", "web", "cartoon", "-o", site_directory))
    (site_directory / "blank.html").touch()
    with (
        launch_chromium("--use-fake-device-for-media-stream") as browser,
        serve_directory(site_directory) as url,
    ):
        page = browser.new_page(permissions=["camera"])
        page.goto(f"{url}blank.html")
        times_ms = page.evaluate(BROWSER_TIMING_SCRIPT, SIZES)
        page.goto(url)
        page.click("#camera")
        page.locator("#timing", has_text="FPS").wait_for()
        page.wait_for_timeout(3000)
        print_header("Chromium, ms", "Loading", *SIZE_NAMES, "Simulated camera")
        print_row(page.inner_text("#engine"), *map(round, times_ms), page.inner_text("#timing"))


BENCHMARKS = {
    "start": benchmark_startup,
    "export": benchmark_export,
    "evaluate": benchmark_evaluation,
    "python": benchmark_python_api,
    "native": benchmark_native_library,
    "soak": run_soak_test,
    "browser": benchmark_browser,
}

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        for name in sys.argv[1:] or BENCHMARKS:
            BENCHMARKS[name](Path(temporary_directory))
