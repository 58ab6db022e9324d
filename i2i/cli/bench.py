"""i2i-bench."""

import json
from typing import TYPE_CHECKING, Annotated

from typer import Option

from i2i.bundled import DEFAULT_MODEL
from i2i.cli.common import (
    Json,
    Layout,
    PixelRange,
    Precision,
    Threads,
    Version,
    log,
    make_app,
    parse_size,
    run_app,
    to_lowercase,
)
from i2i.errors import EngineError

if TYPE_CHECKING:
    from i2i.formats.models import Model
    from i2i.runtime.benchmark import Measurement

app = make_app()

_ROW_FORMAT = "{:<12} {:>10} {:>10} {:>8} {:>10} {:>12}"


@app.command()
def benchmark_engines(
    model_name: Annotated[
        str, Option("--model", "-m", help="An .onnx file, a ckpt.pt or a bundled name.")
    ] = DEFAULT_MODEL,
    size: Annotated[str, Option("--size", metavar="WxH", help="The image size.")] = "640x480",
    engine: Annotated[
        str | None, Option("--engine", help="Time only this engine.", callback=to_lowercase)
    ] = None,
    list_only: Annotated[
        bool, Option("--list", help="Only list the usable engines, and how to enable the others.")
    ] = False,
    precision: Precision = "fp32",
    thread_count: Threads = None,
    pixel_range: PixelRange = None,
    layout: Layout = None,
    seconds: Annotated[
        float, Option("--seconds", min=0, max=3600, help="Time spent on each engine.")
    ] = 2,
    as_json: Json = False,
    version: Version = False,
) -> None:
    """Measure latency, FPS, peak memory and start-up time of each engine that can run here.

    \b
      i2i-bench -m run/ckpt.onnx --size 1280x720
      i2i-bench --list --precision fp16
    """
    from i2i.formats.loading import load_model
    from i2i.formats.models import check_precision, resolve_precision
    from i2i.runtime.benchmark import measure_engine
    from i2i.runtime.engines.base import EngineUnavailableError, UnsupportedPrecisionError
    from i2i.runtime.engines.registry import list_automatic_engines
    from i2i.runtime.translator import get_default_thread_count

    check_precision(precision)
    width, height = parse_size(size)
    model = load_model(model_name, pixel_range, layout)
    precision = resolve_precision(model, precision)
    thread_count = thread_count or get_default_thread_count()
    names = [engine] if engine else [spec.name for spec in list_automatic_engines()]
    if list_only:
        _print_availability(model, names, precision, as_json)
        return
    results, errors = [], {}
    for name in names:
        try:
            results.append(
                measure_engine(model, name, precision, (width, height), thread_count, seconds)
            )
        except EngineError as error:
            if engine:
                raise
            errors[name] = str(error)
            if not isinstance(error, EngineUnavailableError | UnsupportedPrecisionError):
                log.info("not timed: %s", error)
    if not results:
        raise EngineError(
            f"no engine here runs {model_name} in {precision}", "add --list to see why"
        )
    if as_json:
        report = {"model": model_name, "width": width, "height": height, "precision": precision}
        rows = [_serialize_measurement(result) for result in results]
        print(
            json.dumps({**report, "threads": thread_count, "engines": rows, "unavailable": errors})
        )
        return
    setting = f"{width}x{height}, {precision}, {thread_count} thread(s)"
    print(f"{model_name} at {setting}; uint8 in, uint8 out")
    print(_ROW_FORMAT.format("engine", "median ms", "p95 ms", "FPS", "peak MB", "start-up ms"))
    for result in results:
        timings = map("{:.1f}".format, (result.latency_p50_ms, result.latency_p95_ms, result.fps))
        costs = (round(result.peak_memory_mb), round(result.startup_ms))
        print(_ROW_FORMAT.format(result.engine, *timings, *costs))


def _serialize_measurement(result: "Measurement") -> dict[str, object]:
    return {
        "engine": result.engine,
        "latency_p50_ms": result.latency_p50_ms,
        "latency_p95_ms": result.latency_p95_ms,
        "fps": result.fps,
        "peak_memory_mb": result.peak_memory_mb,
        "startup_ms": result.startup_ms,
        "calls": result.call_count,
    }


def _print_availability(model: "Model", names: list[str], precision: str, as_json: bool) -> None:
    """Each engine is opened, because only that shows that it works."""
    from i2i import Translator

    errors = {}
    for name in names:
        try:
            Translator(model, name, precision).close()
        except EngineError as error:
            errors[name] = str(error)
    if as_json:
        usable = [name for name in names if name not in errors]
        print(json.dumps({"usable": usable, "unavailable": errors}))
        return
    for name in names:
        print(f"{name:<12} {'no: ' + errors[name] if name in errors else 'yes'}")


def main() -> None:
    run_app(app)
