"""i2i-export. Each command maps its options to a function of `i2i.export`."""

import json
import shlex
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from i2i.cli.common import (
    Json,
    Layout,
    Overwrite,
    PixelRange,
    Precision,
    Version,
    log,
    make_app,
    parse_size,
    run_app,
)
from i2i.errors import ModelError
from i2i.export import api

SourceName = Annotated[str, Argument(help="A ckpt.pt, an .onnx file or a bundled name.")]
OutputFile = Annotated[
    Path | None, Option("--out", "-o", help="Default: ckpt.onnx or ckpt.engine, beside ckpt.pt.")
]
OutputDirectory = Annotated[
    Path | None, Option("--out", "-o", help="A directory. Default: ckpt-FORMAT, beside ckpt.pt.")
]
DirectionName = Annotated[api.DirectionName, Option("--direction", help="Which generator.")]
UpsamplingName = Annotated[
    Literal["auto", "fused", "unfused"],
    Option("--upsampling", help="fused folds it into a convolution; auto suits ONNX Runtime."),
]
CalibrationDirectory = Annotated[
    Path | None,
    Option(
        "--calibrate", metavar="DIR", help="Typical inputs: required for int8, checked in fp16."
    ),
]
MinPsnr = Annotated[
    float | None, Option("--min-psnr", min=0, metavar="DB", help="Default: 40 in fp16, 30 in int8.")
]
License = Annotated[
    str | None, Option("--license", metavar="TEXT", help="Record this as the model's license.")
]
KindName = Annotated[
    Literal["subject", "style", "tone", "paired", "unknown"] | None,
    Option("--kind", help="Record this kind. A subject model runs at its training scale."),
]
TrainingScale = Annotated[
    int | None,
    Option("--training-scale", metavar="PX", help="Record the short edge that it was trained at."),
]

app = make_app()


@app.callback(no_args_is_help=True)
def handle_global_options(version: Version = False) -> None:
    """Export a checkpoint for deployment. The export is checked against its source first."""


@app.command("onnx", no_args_is_help=True)
def run_onnx_export(
    source: SourceName,
    output: OutputFile = None,
    direction: DirectionName = "a2b",
    precision: Precision = "fp32",
    calibration_directory: CalibrationDirectory = None,
    min_psnr_db: MinPsnr = None,
    pixel_format: Annotated[
        Literal["float32", "uint8"],
        Option("--pixels", help="float32 is NCHW in [0, 1]; uint8 is NHWC."),
    ] = "float32",
    upsampling: UpsamplingName = "auto",
    license_text: License = None,
    kind: KindName = None,
    training_scale: TrainingScale = None,
    pixel_range: PixelRange = None,
    layout: Layout = None,
    overwrite: Overwrite = False,
) -> None:
    """Write a standard, self-describing ONNX file with dynamic batch and image sizes.

    \b
      i2i-export onnx run/ckpt.pt
      i2i-export onnx run/ckpt.pt --direction b2a -o back.onnx
      i2i-export onnx run/ckpt.pt --precision int8 --calibrate photos/
    """
    path = api.to_onnx(
        source,
        output,
        direction=direction,
        precision=precision,
        calibration_directory=calibration_directory,
        min_psnr_db=min_psnr_db,
        pixel_format=pixel_format,
        upsampling=upsampling,
        license=license_text,
        kind=kind,
        training_scale=training_scale,
        pixel_range=pixel_range,
        layout=layout,
        overwrite=overwrite,
    )
    _log_run_command(path)


@app.command("tensorrt", no_args_is_help=True)
def run_tensorrt_export(
    source: SourceName,
    output: OutputFile = None,
    direction: DirectionName = "a2b",
    precision: Precision = "fp32",
    calibration_directory: CalibrationDirectory = None,
    min_psnr_db: MinPsnr = None,
    min_size: Annotated[
        str | None, Option("--min-size", metavar="WxH", help="Default: the model's minimum.")
    ] = None,
    opt_size: Annotated[
        str | None, Option("--size", metavar="WxH", help="The size to tune for. Default: 640x480.")
    ] = None,
    max_size: Annotated[
        str | None, Option("--max-size", metavar="WxH", help="Default: 1280x1280.")
    ] = None,
    upsampling: UpsamplingName = "fused",
    library: Annotated[
        api.TensorRtName | None,
        Option("--library", help="Default: the first that can build on this machine."),
    ] = None,
    license_text: License = None,
    kind: KindName = None,
    training_scale: TrainingScale = None,
    overwrite: Overwrite = False,
) -> None:
    """Build a TensorRT engine with uint8 input and output, for a range of image sizes.

    \b
      i2i-export tensorrt run/ckpt.pt --precision fp16 --size 1280x720
    """
    sizes = [parse_size(text) if text else None for text in (min_size, opt_size, max_size)]
    path = api.to_tensorrt(
        source,
        output,
        direction=direction,
        precision=precision,
        calibration_directory=calibration_directory,
        min_psnr_db=min_psnr_db,
        min_size=sizes[0],
        size=sizes[1],
        max_size=sizes[2],
        upsampling=upsampling,
        library=library,
        license=license_text,
        kind=kind,
        training_scale=training_scale,
        overwrite=overwrite,
    )
    _log_run_command(path)


@app.command("native", no_args_is_help=True)
def run_native_export(
    source: SourceName,
    output: OutputDirectory = None,
    direction: DirectionName = "a2b",
    precision: Precision = "fp32",
    min_psnr_db: Annotated[
        float | None,
        Option("--min-psnr", min=0, metavar="DB", help="Default: 40 in 16 bits, 30 in int8."),
    ] = None,
    name: Annotated[str, Option("--name", help="The prefix of the files and functions.")] = "model",
    platform_name: Annotated[
        api.PlatformName | None,
        Option("--target", help="Where it will run. Default: this machine."),
    ] = None,
    license_text: License = None,
    kind: KindName = None,
    training_scale: TrainingScale = None,
    pixel_range: PixelRange = None,
    layout: Layout = None,
    overwrite: Overwrite = False,
) -> None:
    """Compile a C library that contains the weights. It needs no Python and no other runtime.

    \b
      i2i-export native run/ckpt.pt -o native
      i2i-export native vangogh -o board --target linux-arm64 --name paint
      i2i-export native vangogh -o phone --target android-arm64 --precision int8
    """
    api.to_native(
        source,
        output,
        direction=direction,
        precision=precision,
        min_psnr_db=min_psnr_db,
        name=name,
        target=platform_name,
        license=license_text,
        kind=kind,
        training_scale=training_scale,
        pixel_range=pixel_range,
        layout=layout,
        overwrite=overwrite,
    )


@app.command("web", no_args_is_help=True)
def run_web_export(
    source: SourceName,
    output: OutputDirectory = None,
    direction: DirectionName = "a2b",
    precision: Precision = "fp32",
    tarball_path: Annotated[
        Path | None,
        Option(
            "--runtime",
            envvar="I2I_WEB_RUNTIME",
            metavar="TGZ",
            help="The tarball of onnxruntime-web. Default: fetch it with npm.",
        ),
    ] = None,
    license_text: License = None,
    kind: KindName = None,
    training_scale: TrainingScale = None,
    pixel_range: PixelRange = None,
    layout: Layout = None,
    has_webgpu: Annotated[
        bool,
        Option("--webgpu/--no-webgpu", help="Include WebGPU's 29 MB runtime, which needs npm."),
    ] = True,
    overwrite: Overwrite = False,
) -> None:
    """Write a static site that translates in the browser.

    \b
      i2i-export web run/ckpt.pt -o site
      python site/serve.py
    """
    if precision != "fp32":
        raise ModelError(f"the browser does not run in {precision}", "use --precision fp32")
    site = api.to_web(
        source,
        output,
        direction=direction,
        webgpu=has_webgpu,
        runtime_path=tarball_path,
        license=license_text,
        kind=kind,
        training_scale=training_scale,
        pixel_range=pixel_range,
        layout=layout,
        overwrite=overwrite,
    )
    log.info("next: python %s", shlex.quote(str(site / "serve.py")))


@app.command("info", no_args_is_help=True)
def print_model_info(
    source: Annotated[
        str, Argument(metavar="MODEL", help="Any model file, exported directory or bundled name.")
    ],
    direction: DirectionName = "a2b",
    pixel_range: PixelRange = None,
    layout: Layout = None,
    as_json: Json = False,
) -> None:
    """Print a model's kind, training scale, direction, method, license and size.

    \b
      i2i-export info horse2zebra
      i2i-export info run/ckpt.pt --direction b2a --json
    """
    from i2i.export.description import describe_model, format_description

    description = describe_model(source, direction, pixel_range, layout)
    print(json.dumps(description) if as_json else format_description(description))


def _log_run_command(model_path: Path) -> None:
    log.info("next: i2i-run photos/ -o out/ -m %s", shlex.quote(str(model_path)))


def main() -> None:
    run_app(app)
