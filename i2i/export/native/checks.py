"""Checking a native export against its source. Each check raises, or returns a report."""

from pathlib import Path

import numpy as np

from i2i.bundled import list_sample_images
from i2i.compiler.cpu.targets import Target, adapt_to_host
from i2i.export.sources import ExportSource
from i2i.images import read_image, resize_image
from i2i.images.sizing import Engine
from i2i.runtime.engines.fused.engine import FusedEngine
from i2i.runtime.engines.native import open_library, read_library_precision
from i2i.runtime.parity import check_fp32_export, check_quantized_export

_DEFAULT_MIN_PSNR_DB = {"fp16": 40.0, "bf16": 40.0, "int8": 30.0}
_CROP_SIZE = 256
_THREAD_COUNT = 2


def check_host_library(source: ExportSource, path: Path, min_psnr_db: float | None) -> str:
    engine, precision = open_library(path, _THREAD_COUNT), read_library_precision(path)
    if precision == "fp32":
        max_error = check_fp32_export(engine, source.reference)
        return f"here it runs in fp32, and matches its source within {max_error} of 255"
    psnr_db = _measure_psnr_db(engine, source, precision, min_psnr_db)
    return f"here it runs in {precision}, and reaches {psnr_db:.1f} dB"


def check_reduced_precision(source: ExportSource, target: Target, min_psnr_db: float | None) -> str:
    """Run the target's kernels in this process, emulated if the CPU lacks their instructions."""
    precision = target.precisions[-1]
    graph, host_target = source.build_graph(precision), adapt_to_host(target, precision)
    engine = FusedEngine(graph, _THREAD_COUNT, precision, host_target)
    psnr_db = _measure_psnr_db(engine, source, precision, min_psnr_db)
    return f"its {precision} kernels reach a PSNR of {psnr_db:.1f} dB against its source"


def _measure_psnr_db(
    engine: Engine, source: ExportSource, precision: str, min_psnr_db: float | None
) -> float:
    """int8 is calibrated on the bundled photos, so this takes other, mirrored crops of them."""
    photos = (read_image(path).rgb for path in list_sample_images())
    crops = (photo[len(photo) // 4 :, : photo.shape[1] // 4 : -1] for photo in photos)
    images = np.stack([resize_image(crop, _CROP_SIZE, _CROP_SIZE) for crop in crops])
    threshold_db = _DEFAULT_MIN_PSNR_DB[precision] if min_psnr_db is None else min_psnr_db
    return check_quantized_export(engine, source.reference, images, precision, threshold_db)
