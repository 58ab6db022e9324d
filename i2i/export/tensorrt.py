"""Exporting a TensorRT engine file."""

import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from i2i.errors import ModelError
from i2i.export.onnx import build_checked_model
from i2i.export.quantization import PrecisionOptions
from i2i.export.sources import load_source
from i2i.formats.image_io import Size
from i2i.formats.info_record import update_info
from i2i.formats.loading import check_default_direction, load_stored_graph
from i2i.formats.locating import find_model, is_checkpoint
from i2i.formats.models import GraphOnlyModel, OnnxModel, resolve_precision
from i2i.formats.onnx_builder import Upsampling
from i2i.formats.onnx_file import replace_info
from i2i.formats.tensorrt_archive import TensorRtPlan, write_engine_file
from i2i.images.sizing import Engine
from i2i.runtime.engines import nvidia
from i2i.runtime.engines.nvidia.graphs import build_gpu_graph, choose_profile
from i2i.runtime.engines.nvidia.tensorrt_library import TensorRtLibrary, find_library
from i2i.runtime.parity import PROBE_SIZES, check_engine, open_reference

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class BuildOptions:
    precision_options: PrecisionOptions
    upsampling: Upsampling = "fused"
    sizes: Sequence[Size | None] = (None, None, None)  # the profile's min, opt and max
    module_name: str | None = None  # tensorrt or tensorrt_rtx
    info_changes: Mapping[str, Any] = field(default_factory=dict)  # for `update_info`


def export_tensorrt(
    source_name: str, direction: str, output_path: Path, options: BuildOptions
) -> tuple[TensorRtPlan, float | None]:
    """Return the plan, and its lowest PSNR on this machine's GPU if there is one."""
    library = find_library(options.module_name)
    if nvidia.has_driver():
        nvidia.require_packages("tensorrt", library, "tensorrt")
    target = library.target
    graph, reference = _prepare_graph(source_name, direction, options)
    profile = choose_profile(graph, *options.sizes)
    info = update_info(graph.info, options.info_changes)
    if info.kind == "subject" and min(profile.min_size) > (info.training_scale or math.inf):
        log.warning("--min-size is above this model's training scale, so run it with --scale full")
    log.info("building for %s with %s", profile, target)
    plan = TensorRtPlan(
        target, profile, graph.precision, library.build_plan(graph.onnx_bytes, profile)
    )
    psnr_db = None
    if nvidia.has_driver():
        psnr_db = _check_on_gpu(library, plan, reference or open_reference(graph))
    write_engine_file(output_path, replace_info(graph.onnx_bytes, info), plan)
    return plan, psnr_db


def _prepare_graph(
    name: str, direction: str, options: BuildOptions
) -> tuple[OnnxModel, Engine | None]:
    """Return the graph and its reference. A file with no generator is built as is, with None."""
    upsampling, precision_options = options.upsampling, options.precision_options
    if not is_checkpoint(find_model(name)):
        check_default_direction(name, direction)
        if isinstance(model := load_stored_graph(name), GraphOnlyModel):
            if resolve_precision(model, precision_options.precision) != model.precision:
                raise ModelError(f"{name} {model.description}", "start from its checkpoint")
            return build_gpu_graph(model, model.precision, upsampling), None
    source = load_source(name, direction)
    graph, report = build_checked_model(
        name, source, "uint8", upsampling, precision_options, constant_kernels=True
    )
    log.info("the graph %s", report)
    return graph, source.reference


def _check_on_gpu(library: TensorRtLibrary, plan: TensorRtPlan, reference: Engine) -> float:
    from i2i.runtime.engines.nvidia.driver import get_gpu
    from i2i.runtime.engines.nvidia.tensorrt_engine import TensorRtEngine

    profile = plan.profile
    with get_gpu().activate_context():
        engine = TensorRtEngine(library, profile, library.load_plan(plan.data))
    sizes = [*map(profile.clamp_size, PROBE_SIZES), profile.opt_size, profile.max_size]
    return check_engine("tensorrt", engine, reference, plan.precision, dict.fromkeys(sizes))
