"""An exported site in Chromium, against onnxruntime-web: python benchmarks/web.py [MODEL]

Ours is timed through `translate`, from ImageData to ImageData. onnxruntime-web's time is that of
`session.run` alone, without converting pixels. The exit status is 1 if a target is missed.
"""

import base64
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import numpy as np
from common import build_command, print_header, print_row, read_sample_image

from i2i import Translator
from i2i.bundled import DEFAULT_MODEL
from i2i.export.web import file_names
from i2i.export.web.runtime_package import read_runtime_files
from i2i.filesystem import write_files

sys.path.append(str(Path(__file__).parents[1] / "tests" / "helpers"))
from browser import launch_chromium, serve_directory, serve_like_nginx

SIZE = (640, 480)
THREAD_COUNTS = (1, 2)
ROUND_COUNT = 5
MIN_SPEEDUP, MAX_ERROR, MAX_FIRST_VISIT_BYTES = 3, 2, 1_500_000

# Each script defines `window.run`, which translates the image once.
KERNEL_SCRIPT = """async ([text, width, height, threads]) => {
    const { openTranslator } = await import("./translator.js");
    const translator = await openTranslator("wasm", { threads });
    const image = new ImageData(new Uint8ClampedArray(Uint8Array.fromBase64(text)), width);
    window.run = async () => {
        window.result = await translator.translate(image, { scale: "full" });
    };
    return translator.threads;
}"""
ORT_SCRIPT = """async ([text, width, height, threads]) => {
    const ort = await import("./ort.wasm.bundle.min.js");
    ort.env.wasm.numThreads = threads;
    const session = await ort.InferenceSession.create("model.onnx", { logSeverityLevel: 3 });
    const rgba = Uint8Array.fromBase64(text), area = width * height;
    const planes = new Float32Array(3 * area)
        .map((_, n) => rgba[4 * (n % area) + Math.floor(n / area)] / 255);
    const picture = new ort.Tensor("float32", planes, [1, 3, height, width]);
    window.run = async () => void (await session.run({ picture }));
    return ort.env.wasm.numThreads;
}"""

# Returns the mean latency in ms of at least one call and 300 ms, after a warm-up call.
ROUND_SCRIPT = """async () => {
    await run();
    const start = performance.now();
    let callCount = 0;
    for (; performance.now() - start < 300; callCount++) await run();
    return (performance.now() - start) / callCount;
}"""


def measure_first_visit_bytes(browser, site_directory: Path) -> int:
    """Add up the files that a host serves, uncompressed, until the sample is translated."""
    requested_paths = []
    with serve_like_nginx(site_directory, requested_paths) as url, browser.new_page() as page:
        page.goto(f"{url}index.html")
        page.click("#sample")
        page.locator("#save:enabled").wait_for()
    return sum(path.stat().st_size for path in requested_paths)


def main(directory: Path, model: str = DEFAULT_MODEL) -> bool:
    site, plain_site = directory / "site", directory / "plain"
    subprocess.run(build_command("export", "web", model, "-o", site), check=True)
    tarball = os.environ.get("I2I_WEB_RUNTIME")
    ort_files = read_runtime_files(["wasm"], tarball and Path(tarball))
    write_files({site / name: data for name, data in {**ort_files, "blank.html": b""}.items()})
    shutil.copytree(site, plain_site)  # what a browser without relaxed SIMD runs
    shutil.copy(site / file_names.MODULE, plain_site / file_names.RELAXED_MODULE)
    image = read_sample_image(1, SIZE)
    expected = Translator(model, scale="full")(image)
    text = base64.b64encode(np.dstack([image, np.full(SIZE[::-1], 255, np.uint8)])).decode()

    with ExitStack() as stack:
        browser = stack.enter_context(launch_chromium())
        url, plain_url = (stack.enter_context(serve_directory(path)) for path in (site, plain_site))
        candidates = {
            "ours": (url, KERNEL_SCRIPT),
            "plain": (plain_url, KERNEL_SCRIPT),
            "ort": (url, ORT_SCRIPT),
        }
        speedups, errors = [], []
        print_header(
            "Threads",
            "i2i, ms",
            "Without relaxed SIMD",
            "onnxruntime-web",
            "Speedup",
            "Largest error",
        )
        for thread_count in THREAD_COUNTS:
            pages = {name: browser.new_page() for name in candidates}
            for name, (base_url, script) in candidates.items():
                pages[name].goto(f"{base_url}blank.html")
                assert pages[name].evaluate(script, [text, *SIZE, thread_count]) == thread_count
            rounds = [
                {name: page.evaluate(ROUND_SCRIPT) for name, page in pages.items()}
                for _ in range(1 + ROUND_COUNT)
            ][1:]  # the browser optimizes the code during the first round
            times_ms = {name: statistics.median(times[name] for times in rounds) for name in pages}
            text_result = pages["ours"].evaluate("new Uint8Array(result.data).toBase64()")
            actual = np.frombuffer(base64.b64decode(text_result), np.uint8).reshape(*SIZE[::-1], 4)
            errors.append(np.abs(actual[..., :3].astype(int) - expected).max())
            speedups.append(times_ms["ort"] / times_ms["ours"])
            print_row(
                thread_count, *map(round, times_ms.values()), f"{speedups[-1]:.1f}", errors[-1]
            )
            for page in pages.values():
                page.close()
        visit_bytes = measure_first_visit_bytes(browser, site)
    print(f"\nA first visit, with the sample: {visit_bytes / 1e6:.2f} MB, uncompressed")
    return (
        min(speedups) >= MIN_SPEEDUP
        and max(errors) <= MAX_ERROR
        and visit_bytes < MAX_FIRST_VISIT_BYTES
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        sys.exit(0 if main(Path(temporary_directory), *sys.argv[1:2]) else "a target was missed")
