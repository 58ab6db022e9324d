"""i2i-run. The applications themselves are in i2i.pipelines."""

import atexit
import gc
import json
import re
import signal
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, cast

from typer import Argument, Exit, Option

from i2i.bundled import DEFAULT_MODEL, list_bundled_models, list_sample_images
from i2i.cli import common
from i2i.errors import I2IError
from i2i.pipelines.options import LiveOptions, RunOptions
from i2i.pipelines.video import STANDARD_STREAM
from i2i.signals import handle_stop_signals, watch_stop_signals

if TYPE_CHECKING:
    from i2i import Translator
    from i2i.pipelines.live.application import LiveReport
    from i2i.runtime.scaling import Scale

app = common.make_app()

_MODEL_HELP = (
    f"An .onnx file, a ckpt.pt, {' or '.join(list_bundled_models())}. Default: {DEFAULT_MODEL}."
)
_ENGINE_HELP = "auto, or an engine that i2i-bench --list shows."
_PRECISION_HELP = "fp32, fp16, bf16, int8 or auto: fp16 on a GPU where it is accurate."
_QUALITY_HELP = "Of lossy formats. 100 is lossless where the format allows."
_SCALE_HELP = "The short edge at which the model sees a larger image. auto: a subject model's own."
_LIVE_OPTIONS = (
    "--size, --fps, --fixed-size, --frames, --no-window, --serve, --virtual-camera, --reconnect, "
    "--record-input and a second --model"
)


@app.command(no_args_is_help=True)
def translate_inputs(
    input_paths: Annotated[
        list[Path] | None,
        Argument(metavar="INPUT", help="Images, videos, directories, or - for Y4M."),
    ] = None,
    output_path: Annotated[
        Path | None, Option("--out", "-o", help="A directory, or a file for one input or a camera.")
    ] = None,
    overwrite: common.Overwrite = False,
    use_samples: Annotated[bool, Option("--sample", help="Translate the bundled photos.")] = False,
    model_names: Annotated[
        list[str] | None, Option("--model", "-m", metavar="MODEL", help=_MODEL_HELP)
    ] = None,
    strength: Annotated[
        float, Option("--strength", help="Blend from the input (0) to the translation (1).")
    ] = 1.0,
    stroke_size: Annotated[
        float, Option("--stroke-size", metavar="X", help="Enlarge what the model draws: 0.5 to 16.")
    ] = 1.0,
    scale_text: Annotated[
        str,
        Option("--scale", metavar="auto|full|PX", callback=common.to_lowercase, help=_SCALE_HELP),
    ] = "auto",
    use_temporal_filter: Annotated[
        bool, Option("--steady/--no-steady", help="Filter the flicker out of video.")
    ] = True,
    use_every_frame: Annotated[
        bool, Option("--every-frame", help="Run the model even on frames that motion predicts.")
    ] = False,
    format_names: Annotated[
        list[str] | None,
        Option("--format", metavar="SUFFIX", help="Of a directory's outputs: png, mp4..."),
    ] = None,
    quality: Annotated[
        int | None, Option("--quality", min=1, max=100, metavar="Q", help=_QUALITY_HELP)
    ] = None,
    max_size: Annotated[
        int | None, Option("--max-size", min=1, metavar="PX", help="Downscale to this longer edge.")
    ] = None,
    use_webcam: Annotated[bool, Option("--webcam", help="Translate a camera, live.")] = False,
    camera_address: Annotated[
        str | None,
        Option("--camera", metavar="INDEX|DEVICE|URL|FILE|-", help="Default: camera 0."),
    ] = None,
    list_cameras: Annotated[bool, Option("--list-cameras", help="List cameras and exit.")] = False,
    size: Annotated[
        str | None, Option("--size", metavar="WxH", help="The frame size to request from a camera.")
    ] = None,
    fps: Annotated[
        int | None,
        Option("--fps", min=1, max=500, metavar="N", help="The frame rate to request and sustain."),
    ] = None,
    is_fixed_size: Annotated[
        bool, Option("--fixed-size", help="Under load, drop frames and keep the resolution.")
    ] = False,
    max_frame_count: Annotated[
        int | None, Option("--frames", min=1, metavar="N", help="Stop after this many frames.")
    ] = None,
    hide_window: Annotated[bool, Option("--no-window", help="Show no preview.")] = False,
    server_address: Annotated[
        str | None, Option("--serve", metavar="[HOST:]PORT", help="Serve the frames as a web page.")
    ] = None,
    use_virtual_camera: Annotated[
        bool, Option("--virtual-camera", help="Send the frames to a virtual camera.")
    ] = False,
    input_recording_path: Annotated[
        Path | None,
        Option("--record-input", metavar="OUT", help="Record the camera's untranslated frames."),
    ] = None,
    reconnect_seconds: Annotated[
        int, Option("--reconnect", min=0, metavar="SECONDS", help="The timeout for a lost camera.")
    ] = LiveOptions.reconnect_seconds,
    engine: Annotated[
        str, Option("--engine", callback=common.to_lowercase, help=_ENGINE_HELP)
    ] = "auto",
    precision: Annotated[
        str, Option("--precision", callback=common.to_lowercase, help=_PRECISION_HELP)
    ] = "auto",
    thread_count: common.Threads = None,
    pixel_range: common.PixelRange = None,
    layout: common.Layout = None,
    as_json: common.Json = False,
    version: common.Version = False,
) -> None:
    """Translate images, videos, directories or a live camera.

    \b
      i2i-run --sample -o painted/
      i2i-run photos/ -o out/ -m run/ckpt.onnx
      i2i-run clip.mov -o painted.mp4 --max-size 1280
      ffmpeg -i clip.mov -f yuv4mpegpipe - | i2i-run - -o - | ffplay -
      i2i-run --webcam
    """
    from i2i.runtime.frame_processor import check_strength
    from i2i.runtime.scaling import check_scaling

    check_strength(strength)
    scale = cast("Scale", int(scale_text[:20]) if scale_text.isdecimal() else scale_text)
    check_scaling(scale, stroke_size)
    options = RunOptions(
        model_names=model_names or [DEFAULT_MODEL],
        engine=engine,
        precision=precision,
        thread_count=thread_count,
        pixel_range=pixel_range,
        layout=layout,
        strength=strength,
        use_temporal_filter=use_temporal_filter,
        quality=quality,
        overwrite=overwrite,
        scale=scale,
        stroke_size=stroke_size,
        can_skip_frames=not use_every_frame,
    )
    live_options = LiveOptions(
        camera_address=camera_address or "0",
        size=common.parse_size(size) if size else None,
        fps=fps,
        is_fixed_size=is_fixed_size,
        max_frame_count=max_frame_count,
        show_window=not hide_window,
        server_address=server_address,
        use_virtual_camera=use_virtual_camera,
        reconnect_seconds=reconnect_seconds,
        input_recording_path=input_recording_path,
    )
    input_paths = [*(input_paths or []), *(list_sample_images() if use_samples else [])]
    _reject_urls([*input_paths, output_path, input_recording_path])
    if list_cameras:
        _print_cameras(as_json)
    elif use_webcam or camera_address is not None:
        if input_paths or format_names or max_size:
            raise I2IError("inputs, --format and --max-size are for files", "omit them or --webcam")
        from i2i.pipelines.live.application import run_live

        live_report = run_live(options, live_options, output_path, watch_stop_signals())
        if as_json:
            _print_live_json(live_report)
        if live_report.error:
            raise live_report.error
    elif live_options != LiveOptions() or len(options.model_names) > 1:
        raise I2IError(f"{_LIVE_OPTIONS} need a camera", "add --webcam, or omit them")
    elif not input_paths:
        raise I2IError("the input is missing", "give images, videos, --sample or --webcam")
    elif not output_path:
        raise I2IError("the output is missing", "add -o OUT, a directory or, for one input, a file")
    elif STANDARD_STREAM in (*input_paths, output_path):
        if input_paths != [STANDARD_STREAM]:
            raise I2IError(
                "a Y4M stream on standard input ('-') must be the only input, "
                "and is the only one that can go to standard output",
                "use ffmpeg -i INPUT -f yuv4mpegpipe - | i2i-run - -o -, or give -o a path",
            )
        if format_names or as_json:
            raise I2IError("--format and --json do not apply to standard input", "omit them")
        from i2i.pipelines.video.pipe import run_pipe

        run_pipe(options, output_path, max_size, _unwind_on_stop_signals())
    else:
        from i2i.pipelines.batch.application import run_batch

        signals = _unwind_on_stop_signals()
        report = run_batch(options, input_paths, output_path, format_names or [], max_size, signals)
        # The interpreter's last collections take up to 0.1 s. Without them, Triton reports leaks.
        if report.translator.engine == "fused":
            atexit.register(gc.freeze)
        if as_json:
            counts = {"written": report.written_count, "reused": report.reused_count}
            _print_json(report.translator, {**counts, "failed": [*map(str, report.failed_paths)]})
        if report.failed_paths:
            raise Exit(1)


def _reject_urls(paths: list[Path | None]) -> None:
    """As a path, a URL's password would appear in messages and in the names of directories."""
    for path in paths:
        has_scheme = path and re.match(r"[a-zA-Z][a-zA-Z\d+.-]+:/", path.as_posix())
        if path and has_scheme and not Path(path.parts[0]).is_dir():
            raise I2IError(
                f"inputs and outputs are paths, not {path.parts[0]}// URLs",
                "read a stream with --camera URL, or pipe it through FFmpeg with i2i-run - -o -",
            )


def _unwind_on_stop_signals() -> AbstractContextManager[None]:
    """Every stop signal unwinds the stack, as Ctrl-C does, and so deletes temporary files."""
    return handle_stop_signals(signal.default_int_handler)


def _print_json(translator: "Translator", results: dict[str, object]) -> None:
    print(json.dumps({"model": translator.model.name, "engine": translator.engine, **results}))


def _print_live_json(report: "LiveReport") -> None:
    statistics, frame = report.statistics, report.statistics.last_frame
    results: dict[str, object] = {
        "frames": statistics.frame_count,
        "dropped": statistics.dropped_count,
        "fps": statistics.fps,
        "latency_p50_ms": statistics.compute_latency_ms(50),
        "latency_p95_ms": statistics.compute_latency_ms(95),
        "width": frame.rgb.shape[1],
        "height": frame.rgb.shape[0],
        "working_width": frame.working_size[0],
        "working_height": frame.working_size[1],
    }
    _print_json(report.translator, results)


def _print_cameras(as_json: bool) -> None:
    from i2i.pipelines.live.sources import list_cameras

    if as_json:
        rows = [
            {"index": index, "name": name, "width": width, "height": height, "fps": fps}
            for index, name, (width, height, fps) in list_cameras()
        ]
        print(json.dumps({"cameras": rows}))
    else:
        lines = [f"{index}: {name}, {mode}" for index, name, mode in list_cameras()]
        print("\n".join(lines) or "no camera found")


def main() -> None:
    common.run_app(app)
