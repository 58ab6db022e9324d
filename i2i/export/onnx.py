"""Exporting an ONNX file."""

from pathlib import Path

from i2i.errors import ModelError
from i2i.export.quantization import FP32, PrecisionOptions, build_quantized_model
from i2i.export.sources import ExportSource
from i2i.filesystem import atomic_write
from i2i.formats.models import OnnxModel, ThirdPartyModel
from i2i.formats.onnx_builder import PixelFormat, Upsampling, build_model
from i2i.formats.onnx_file import parse_model, record_conventions
from i2i.runtime.parity import check_fp32_export, open_reference


def build_checked_model(
    name: str,
    source: ExportSource,
    pixel_format: PixelFormat,
    upsampling: Upsampling,
    options: PrecisionOptions,
    constant_kernels: bool = False,
) -> tuple[OnnxModel, str]:
    """Return the model and a report of its parity with `source`. Raise if the check fails."""
    source.require_fp32(options.precision)
    if isinstance(graph := source.generator, ThirdPartyModel):
        if pixel_format != "float32":
            raise ModelError(f"{graph.name} keeps its own input and output", "omit --pixels")
        spec = graph.io_spec
        report = f"records the range {spec.input_range}:{spec.output_range} and the layout"
        return parse_model(name, record_conventions(graph, source.info)), f"{report} {spec.layout}"
    if options.precision != "fp32":
        return build_quantized_model(name, source, pixel_format, upsampling, options)
    model = build_model(
        name,
        graph,
        pixel_format,
        upsampling,
        info=source.info,
        constant_kernels=constant_kernels,
    )
    max_error = check_fp32_export(open_reference(model), source.reference)
    return model, f"matches its source within {max_error} of 255"


def export_onnx(
    source: ExportSource,
    output_path: Path,
    pixel_format: PixelFormat,
    upsampling: Upsampling,
    options: PrecisionOptions = FP32,
) -> str:
    """Write `output_path` if the model passes the parity check, and return the check's report."""
    model, report = build_checked_model(str(output_path), source, pixel_format, upsampling, options)
    with atomic_write(output_path, durable=True) as file:
        file.write(model.onnx_bytes)
    return report
