"""Third-party ONNX graphs on the fused engine, against ONNX Runtime and OpenVINO.

python benchmarks/imported.py speed --file ingame_style.onnx --range 0..255
python benchmarks/imported.py exports --file ingame_style.onnx --range 0..255
python benchmarks/imported.py random

The built-in graphs have the shapes of fast-neural-style and AnimeGANv2, with random weights.
"""

import os

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import functools
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated

import numpy as np
import onnx
import onnxruntime as ort
import typer
from common import build_command, print_header, print_row, read_sample_image
from timing import time_interleaved
from typer import Option

from i2i import Translator
from i2i.cli.common import parse_size
from i2i.formats.image_io import PIXEL_RANGES
from i2i.formats.loading import load_model
from i2i.formats.models import ThirdPartyModel
from i2i.formats.onnx_file import parse_model
from i2i.images import ImageArray
from i2i.runtime.engines.fused.engine import FusedEngine
from i2i.runtime.importing import import_model

sys.path.append(str(Path(__file__).parents[1] / "tests" / "helpers"))

# The network, and its opset.
GRAPHS = ("style:9", "style:11", "style:17", "anime:11", "anime:17", "anime-nhwc:13")
GraphNames = Annotated[
    list[str] | None, Option("--graph", help="style, anime or anime-nhwc, then :OPSET; or none.")
]
Files = Annotated[list[Path] | None, Option("--file")]
PixelRange = Annotated[str | None, Option("--range", help="Of each --file.")]

app = typer.Typer()


def load_models(
    names: list[str] | None, paths: list[Path] | None, pixel_range: str | None
) -> Iterator[tuple[str, ThirdPartyModel]]:
    for path in paths or ():
        yield path.name, load_model(path, pixel_range)
    for name in [name for name in names or GRAPHS if name != "none"]:
        from style_networks import AnimeGan, build_fast_neural_style, export_network

        network, opset = name.split(":")
        is_style, is_nhwc = network == "style", network == "anime-nhwc"
        build_anime = functools.partial(AnimeGan, like_tensorflow=is_nhwc)
        data = export_network(
            build_fast_neural_style if is_style else build_anime, int(opset), None, is_nhwc
        )
        yield name, parse_model(name, data, "0..255" if is_style else "-1..1")


def convert_to_feed(model: ThirdPartyModel, image: ImageArray) -> np.ndarray:
    low, high = PIXEL_RANGES[model.io_spec.input_range]
    pixels = image[None, ..., ::-1] if model.io_spec.layout.endswith("bgr") else image[None]
    pixels = pixels if model.io_spec.layout.startswith("nhwc") else pixels.transpose(0, 3, 1, 2)
    return np.ascontiguousarray(pixels / 255 * (high - low) + low, np.float32)


def convert_to_image(model: ThirdPartyModel, output: np.ndarray) -> ImageArray:
    low, high = PIXEL_RANGES[model.io_spec.output_range]
    pixels = output[0] if model.io_spec.layout.startswith("nhwc") else output[0].transpose(1, 2, 0)
    pixels = pixels[..., ::-1] if model.io_spec.layout.endswith("bgr") else pixels
    return np.round((pixels - low) / (high - low) * 255).clip(0, 255).astype(np.uint8)


def declare_shape(model: ThirdPartyModel, shape: tuple[int, ...]) -> tuple[str, bytes]:
    """Return the input's name, and the graph for one `shape`, which both baselines prefer."""
    proto = onnx.load_from_string(model.onnx_bytes)
    weight_names = {tensor.name for tensor in proto.graph.initializer}
    (source,) = (value for value in proto.graph.input if value.name not in weight_names)
    del proto.graph.input[:], proto.graph.value_info[:]
    proto.ir_version = max(proto.ir_version, 4)  # weights that are inputs too cannot be folded
    proto.graph.input.append(onnx.helper.make_tensor_value_info(source.name, 1, shape))
    proto.graph.output[0].type.tensor_type.ClearField("shape")
    return source.name, proto.SerializeToString()


def open_onnx_runtime(model: ThirdPartyModel, feed: np.ndarray, thread_count: int) -> Callable:
    input_name, graph = declare_shape(model, feed.shape)
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = thread_count, 3
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = ort.InferenceSession(graph, options)
    return lambda: session.run(None, {input_name: feed})[0]


def open_openvino(model: ThirdPartyModel, feed: np.ndarray, thread_count: int) -> Callable:
    import openvino as ov

    core = ov.Core()
    settings = {
        "INFERENCE_PRECISION_HINT": "f32",
        "INFERENCE_NUM_THREADS": thread_count,
        "PERFORMANCE_HINT": "LATENCY",
    }
    graph = core.read_model(declare_shape(model, feed.shape)[1])
    request = core.compile_model(graph, "CPU", settings).create_infer_request()
    return lambda: request.infer([feed], share_inputs=True, share_outputs=True)[0]


def compute_max_difference(first: ImageArray, second: ImageArray) -> int:
    return int(np.abs(first.astype(int) - second).max())


@app.command()
def speed(
    names: GraphNames = None,
    paths: Files = None,
    pixel_range: PixelRange = None,
    size: str = "640x480",
    thread_count: Annotated[int, Option("--threads")] = 2,
    round_count: Annotated[int, Option("--rounds")] = 7,
) -> None:
    """Medians of interleaved calls. Only the fused engine's include converting 8-bit pixels."""
    image = read_sample_image(1, parse_size(size))
    print_header("Graph", "Fused, ms", "ONNX Runtime", "OpenVINO", "Speedup", "Max difference")
    for name, model in load_models(names, paths, pixel_range):
        feed = convert_to_feed(model, image)
        translator = Translator(model, "fused", threads=thread_count, scale="full")
        candidates = {
            "fused": functools.partial(translator, image),
            "onnxruntime": open_onnx_runtime(model, feed, thread_count),
            "openvino": open_openvino(model, feed, thread_count),
        }
        actual, expected, _ = (function() for function in candidates.values())
        difference = compute_max_difference(actual, convert_to_image(model, expected))
        rounds = time_interleaved(candidates, round_count, pause_seconds=0.03)
        fused_ms, *baselines_ms = (statistics.median(np.ravel(rounds[key])) for key in candidates)
        latencies = (f"{latency_ms:.1f}" for latency_ms in (fused_ms, *baselines_ms))
        print_row(name, *latencies, f"{min(baselines_ms) / fused_ms:.2f}", difference)


@app.command()
def exports(names: GraphNames = None, paths: Files = None, pixel_range: PixelRange = None) -> None:
    """Run i2i-export native and web, each of which checks its result against ONNX Runtime."""
    print_header("Graph", "Format", "Report")
    for name, model in load_models(names, paths, pixel_range):
        spec = model.io_spec
        with tempfile.TemporaryDirectory() as directory:
            Path(directory, "model.onnx").write_bytes(model.onnx_bytes)
            for format_name in ("native", "web"):
                arguments = ("model.onnx", "--range", f"{spec.input_range}:{spec.output_range}")
                command = build_command("export", format_name, *arguments)
                result = subprocess.run(command, cwd=directory, capture_output=True, text=True)
                lines = [line for line in result.stderr.splitlines() if "next:" not in line]
                print_row(name, format_name, lines[-1])


@app.command("random")
def compare_random_graphs(first_seed: int = 100, count: int = 100) -> None:
    """Count seeded random graphs by their largest difference from ONNX Runtime."""
    from random_graphs import make_random_graph

    differences = []
    for seed in range(first_seed, first_seed + count):
        model = parse_model(f"graph {seed}", *make_random_graph(seed))
        image = read_sample_image(seed, (320, 240))
        expected = open_onnx_runtime(model, convert_to_feed(model, image), 1)()
        # A Translator would reject the graphs whose random weights overshoot the pixel range.
        (actual,) = FusedEngine(import_model(model).graph, 2, "fp32")(image[None])
        differences.append(compute_max_difference(actual, convert_to_image(model, expected)))
    print_header("Max difference", "Graphs")
    for difference in sorted({*differences}):
        print_row(difference, differences.count(difference))


if __name__ == "__main__":
    app()
