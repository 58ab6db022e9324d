"""Building and writing the header and the libraries."""

import re
import tempfile
from functools import partial
from pathlib import Path
from string import Template

from i2i.compiler.cpu.codegen.scheduler import MAX_THREAD_COUNT, POOL_BYTES
from i2i.compiler.cpu.codegen.working_size import TAP_GROUP_SIZE, count_workspace_bytes
from i2i.compiler.cpu.memory_plan import MAX_UNSTREAMED_BYTES, Invocation
from i2i.compiler.cpu.objects import get_object_code, trace_scheduler
from i2i.compiler.cpu.row_kernels import trace_add_residual, trace_blend, trace_resize
from i2i.compiler.cpu.signature import CALL_WORD_COUNT, MAX_TASK_COUNT
from i2i.compiler.cpu.targets import ISA_VARIABLE, Target, detect_host_target
from i2i.errors import I2IError, ModelError
from i2i.export.native.checks import check_host_library, check_reduced_precision
from i2i.export.native.platforms import Platform
from i2i.export.native.tables import TableBuilder, format_expression
from i2i.export.sources import ExportSource
from i2i.filesystem import write_files
from i2i.formats.info_record import encode_embedded_info
from i2i.formats.models import check_precision
from i2i.model.info import MAX_SCALE, MIN_SCALE
from i2i.runtime.engines.fused.calibration import measure_ranges
from i2i.runtime.engines.native import LIBRARY_VERSION
from i2i.runtime.scaling import MAX_STROKE_SIZE, MIN_STROKE_SIZE, Scaling
from i2i.runtime.translator import get_default_thread_count

_MAX_IMAGE_SIZE = 65535
# Streaming a model with norms is several times slower, so it starts later.
_MAX_UNSTREAMED_BYTES_WITH_NORMS = 2**31
_COMPILER_FLAGS = ("-O1", "-g0", "-fPIC", "-ffreestanding", "-fno-stack-protector")
_TEMPLATE_DIRECTORY = Path(__file__).with_name("templates")


def list_library_files(name: str, platform: Platform) -> list[str]:
    """Return the names of the header, the static library and, if it has one, the shared library."""
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]{0,63}", name):
        remedy = "use a letter, then up to 63 letters, digits and underscores"
        raise I2IError(f"--name {name!r} is not a valid C function prefix", remedy)
    shared_names = [platform.shared_name_format.format(name)] if platform.shared_name_format else []
    return [f"{name}.h", f"lib{name}.a", *shared_names]


def export_native(
    source: ExportSource,
    output_directory: Path,
    name: str,
    platform: Platform,
    precision: str = "fp32",
    min_psnr_db: float | None = None,
) -> str:
    """Return a report of the checks against `source`."""
    check_precision(precision)
    if precision == "fp32" and min_psnr_db is not None:
        raise ModelError("--min-psnr does not apply to fp32", "add --precision fp16, bf16 or int8")
    file_names, targets = list_library_files(name, platform), platform.list_targets(precision)
    platform.check_tools()
    reports = []
    if precision != "fp32":
        reports.append(check_reduced_precision(source, targets[0], min_psnr_db))
    # Windows cannot delete a library that has been loaded.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as temporary_directory:
        directory = Path(temporary_directory)
        object_names = _write_sources(directory, name, source, targets)
        _build_libraries(directory, name, platform, object_names)
        if platform.is_host:
            reports.append(check_host_library(source, directory / file_names[-1], min_psnr_db))
        else:
            reports.append("the library cannot run on this machine, so it is unchecked")
        built_paths = [directory / file_name for file_name in file_names]
        write_files({output_directory / path.name: path.read_bytes() for path in built_paths})
    return "; ".join(reports)


def _write_sources(
    directory: Path, name: str, source: ExportSource, targets: list[Target]
) -> list[str]:
    """Write the C sources, weights and kernels. Return the names of the object files."""
    precision, baseline = targets[0].precisions[-1], targets[-1]
    graph, ranges = source.build_graph(precision), None
    if precision == "int8":
        ranges = measure_ranges(graph, detect_host_target(), get_default_thread_count())
    tables, scheduler = TableBuilder(), trace_scheduler(baseline)
    fields: dict[str, object] = {
        "variant_tables": tables.format_variants(graph, targets, ranges),
        "conversion_tables": tables.format_conversion_tables(baseline),
        "blend_kernel": tables.add_kernel(trace_blend(baseline)),
        "resize_kernel": tables.add_kernel(trace_resize(baseline)),
        "add_residual_kernel": tables.add_kernel(trace_add_residual(source.info, baseline)),
    }
    memory_bytes = _MAX_UNSTREAMED_BYTES_WITH_NORMS if tables.has_norms else MAX_UNSTREAMED_BYTES
    fields |= {
        "name": name,
        "NAME": name.upper(),
        "min_size": source.min_size,
        "max_size": _MAX_IMAGE_SIZE,
        "default_scale": Scaling(source.info).max_short_edge or 0,
        "min_scale": MIN_SCALE,
        "max_scale": MAX_SCALE,
        "min_stroke_size": MIN_STROKE_SIZE,
        "max_stroke_size": MAX_STROKE_SIZE,
        "default_memory_mib": memory_bytes >> 20,
        "max_threads": MAX_THREAD_COUNT,
        "max_tasks": MAX_TASK_COUNT,
        "isa_variable": ISA_VARIABLE,
        "version": LIBRARY_VERSION,
        "call_word_count": CALL_WORD_COUNT,
        "invocation_fields": ", ".join(Invocation._fields),
        "max_register_count": tables.max_register_count,
        "tap_group_size": TAP_GROUP_SIZE,
        "resampling_workspace_bytes": format_expression(
            count_workspace_bytes, "source.width", "result.width"
        ),
        "pool_bytes": POOL_BYTES,
        "scheduler": scheduler.symbol,
        "kernel_symbols": ", ".join(tables.kernels),
    }
    for path in _TEMPLATE_DIRECTORY.glob("*.[ch]"):
        # The other files' names have a hyphen, so `name` cannot collide with them.
        file_name = name + path.suffix if path.stem == "model" else path.name
        text = Template(path.read_text("utf-8")).substitute(fields)
        (directory / file_name).write_text(text, "utf-8")
    exports = f"{{ global: {name}_*; i2i_library; local: *; }};"
    (directory / "exports.map").write_text(exports, "utf-8")
    (directory / "weights.bin").write_bytes(tables.weights.data + encode_embedded_info(source.info))
    objects = get_object_code([scheduler, *tables.kernels.values()])
    for symbol, code in objects.items():
        (directory / f"{symbol}.o").write_bytes(code)
    return [f"{symbol}.o" for symbol in objects]


def _build_libraries(directory: Path, name: str, platform: Platform, objects: list[str]) -> None:
    run_tool = partial(platform.run_tool, directory)
    _, static_name, *shared_names = list_library_files(name, platform)
    run_tool("cc", "-c", *_COMPILER_FLAGS, f"{name}.c", "-o", "static.o")
    run_tool("ar", "rcs", static_name, "static.o", *objects)
    for shared_name in shared_names:
        run_tool("cc", "-c", *_COMPILER_FLAGS, "-DSHARED", f"{name}.c", "-o", "shared.o")
        for library in platform.stub_libraries:
            (directory / "empty-stub.c").touch()
            run_tool("cc", "-c", "empty-stub.c", "-o", "empty.o")
            run_tool("ld.lld", "-shared", "-soname", library, "empty.o", "-o", library)
        tool, *flags = platform.link_command.format(shared_name).split()
        run_tool(tool, "shared.o", *objects, *platform.stub_libraries, *flags, "-o", shared_name)
