"""What i2i-export does, as functions. Each imports its exporter on use, and returns its output."""

import logging
from dataclasses import replace
from os import PathLike, fspath
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, get_args

from i2i.errors import ModelError

if TYPE_CHECKING:
    from i2i.export.sources import ExportSource
    from i2i.formats.onnx_builder import PixelFormat, Upsampling
    from i2i.model.info import ModelKind

log = logging.getLogger(__name__)

type PathArgument = str | PathLike[str]
DirectionName = Literal["a2b", "b2a"]
TensorRtName = Literal["tensorrt", "tensorrt-rtx"]
PlatformName = Literal[
    "linux-x86_64",
    "linux-arm64",
    "android-arm64",
    "ios-arm64",
    "ios-simulator-arm64",
    "macos-arm64",
    "windows-x86_64",
]


def to_onnx(
    source: PathArgument,
    output: PathArgument | None = None,
    *,
    direction: DirectionName = "a2b",
    precision: str = "fp32",
    calibration_directory: PathArgument | None = None,
    min_psnr_db: float | None = None,
    pixel_format: "PixelFormat" = "float32",
    upsampling: "Upsampling" = "auto",
    license: str | None = None,
    kind: "ModelKind | None" = None,
    training_scale: int | None = None,
    pixel_range: str | None = None,
    layout: str | None = None,
    overwrite: bool = False,
) -> Path:
    """Write an ONNX file, by default beside `source`."""
    from i2i.export.onnx import export_onnx
    from i2i.export.outputs import guard_output_file
    from i2i.export.quantization import PrecisionOptions
    from i2i.formats.onnx_builder import PixelFormat, Upsampling

    _check_choice("pixel_format", pixel_format, PixelFormat)
    _check_choice("upsampling", upsampling, Upsampling)
    _check_choice("direction", direction, DirectionName)
    source, variants = fspath(source), (direction, precision, pixel_format)
    options = PrecisionOptions(precision, _to_path(calibration_directory), min_psnr_db)
    changes = {"license": license, "kind": kind, "training_scale": training_scale}
    with guard_output_file(source, _to_path(output), variants, ".onnx", overwrite) as path:
        export_source = _load_source(source, direction, pixel_range, layout, changes)
        report = export_onnx(export_source, path, pixel_format, upsampling, options)
    log.info("wrote %s, which %s", path, report)
    return path


def to_tensorrt(
    source: PathArgument,
    output: PathArgument | None = None,
    *,
    direction: DirectionName = "a2b",
    precision: str = "fp32",
    calibration_directory: PathArgument | None = None,
    min_psnr_db: float | None = None,
    min_size: tuple[int, int] | None = None,
    size: tuple[int, int] | None = None,
    max_size: tuple[int, int] | None = None,
    upsampling: "Upsampling" = "fused",
    library: TensorRtName | None = None,
    license: str | None = None,
    kind: "ModelKind | None" = None,
    training_scale: int | None = None,
    overwrite: bool = False,
) -> Path:
    """Write a TensorRT engine file, tuned for `size`. Each size is (width, height)."""
    from i2i.export.outputs import guard_output_file
    from i2i.export.quantization import PrecisionOptions
    from i2i.export.tensorrt import BuildOptions, export_tensorrt
    from i2i.formats.onnx_builder import Upsampling
    from i2i.formats.tensorrt_archive import ENGINE_SUFFIX

    _check_choice("upsampling", upsampling, Upsampling)
    _check_choice("direction", direction, DirectionName)
    if library:
        _check_choice("library", library, TensorRtName)
    source, variants = fspath(source), (direction, precision)
    precision_options = PrecisionOptions(precision, _to_path(calibration_directory), min_psnr_db)
    sizes, module_name = (min_size, size, max_size), library and library.replace("-", "_")
    changes = {"license": license, "kind": kind, "training_scale": training_scale}
    options = BuildOptions(precision_options, upsampling, sizes, module_name, changes)
    with guard_output_file(source, _to_path(output), variants, ENGINE_SUFFIX, overwrite) as path:
        plan, psnr_db = export_tensorrt(source, direction, path, options)
    report = "this machine has no GPU, so it will be checked when it loads"
    if psnr_db is not None:
        report = f"on this GPU it reaches a PSNR of {psnr_db:.1f} dB or more"
    log.info("wrote %s, in %s; %s", path, plan.precision, report)
    return path


def to_native(
    source: PathArgument,
    output: PathArgument | None = None,
    *,
    direction: DirectionName = "a2b",
    precision: str = "fp32",
    min_psnr_db: float | None = None,
    name: str = "model",
    target: PlatformName | None = None,
    license: str | None = None,
    kind: "ModelKind | None" = None,
    training_scale: int | None = None,
    pixel_range: str | None = None,
    layout: str | None = None,
    overwrite: bool = False,
) -> Path:
    """Write a directory with a C library for `target`, by default for this machine."""
    from i2i.runtime.engines.base import require_llvmlite

    require_llvmlite("building a library", "export on another machine, with --target")
    from i2i.export.native.library import export_native, list_library_files
    from i2i.export.native.platforms import get_platform
    from i2i.export.outputs import guard_output_directory

    _check_choice("direction", direction, DirectionName)
    if target:
        _check_choice("target", target, PlatformName)
    source, output, platform = fspath(source), _to_path(output), get_platform(target)
    files = list_library_files(name, platform)
    label = "native" if platform.is_host else platform.name
    label += "" if precision == "fp32" else f"-{precision}"
    changes = {"license": license, "kind": kind, "training_scale": training_scale}
    with guard_output_directory(source, output, direction, label, files, overwrite) as directory:
        export_source = _load_source(source, direction, pixel_range, layout, changes)
        report = export_native(export_source, directory, name, platform, precision, min_psnr_db)
    log.info("wrote %s in %s; %s", ", ".join(files), directory, report)
    return directory


def to_web(
    source: PathArgument,
    output: PathArgument | None = None,
    *,
    direction: DirectionName = "a2b",
    webgpu: bool = True,
    runtime_path: PathArgument | None = None,
    license: str | None = None,
    kind: "ModelKind | None" = None,
    training_scale: int | None = None,
    pixel_range: str | None = None,
    layout: str | None = None,
    overwrite: bool = False,
) -> Path:
    """Write a static site. `webgpu` takes onnxruntime-web from `runtime_path`, or else from npm."""
    from i2i.export.outputs import get_export_title, guard_output_directory
    from i2i.export.web.site import SITE_FILES, export_web

    _check_choice("direction", direction, DirectionName)
    source, output, tarball_path = fspath(source), _to_path(output), _to_path(runtime_path)
    title = get_export_title(source, [direction])
    changes = {"license": license, "kind": kind, "training_scale": training_scale}
    with guard_output_directory(source, output, direction, "web", SITE_FILES, overwrite) as site:
        export_source = _load_source(source, direction, pixel_range, layout, changes)
        max_error = export_web(export_source, title, site, tarball_path, has_webgpu=webgpu)
    if max_error is None:
        log.info("wrote %s", site)
    else:
        log.info("wrote %s, whose model matches its source within %d of 255", site, max_error)
    return site


def _to_path(path: PathArgument | None) -> Path | None:
    return None if path is None else Path(path)


def _check_choice(name: str, value: str, literal_type: Any) -> None:
    if value not in (choices := get_args(literal_type)):
        raise ModelError(f"{name}={value!r} is invalid", f"use {' or '.join(choices)}")


def _load_source(
    name: str, direction: str, pixel_range: str | None, layout: str | None, changes: dict[str, Any]
) -> "ExportSource":
    from i2i.export.sources import load_source
    from i2i.formats.info_record import update_info

    source = load_source(name, direction, pixel_range, layout)
    return replace(source, info=update_info(source.info, changes))
