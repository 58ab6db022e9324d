"""Writing a static site that translates in the browser."""

import hashlib
import json
import logging
import shutil
from pathlib import Path
from typing import Any

from i2i.bundled import SAMPLES_DIRECTORY
from i2i.errors import EngineError, ModelError
from i2i.export.sources import ExportSource
from i2i.export.web import file_names
from i2i.export.web.node_engine import open_node_engine
from i2i.export.web.runtime_package import RUNTIME_FILES, read_runtime_files
from i2i.filesystem import write_files
from i2i.formats.info_record import serialize_info
from i2i.images.sizing import SizeRule, wrap_with_padding
from i2i.runtime.engines.base import require_llvmlite
from i2i.runtime.parity import check_fp32_export, open_reference

log = logging.getLogger(__name__)

_STATIC_PATHS = {
    **{path.name: path for path in Path(__file__).with_name("page").iterdir() if path.is_file()},
    "sample.jpg": SAMPLES_DIRECTORY / "astronaut.jpg",
}
SITE_FILES = (*file_names.GENERATED_FILES, *RUNTIME_FILES, *_STATIC_PATHS)


def export_web(
    source: ExportSource,
    title: str,
    output_directory: Path,
    tarball_path: Path | None,
    *,
    has_webgpu: bool = True,
) -> int | None:
    """Write the site if it matches `source`. Return the maximum absolute error of its checks."""
    manifest = {
        "title": title,
        "info": serialize_info(source.info),
        "hasWebGpu": has_webgpu,
        **_serialize_size_rule(source.web_size_rule),
    }
    kernel_files = _compile_kernels(source)
    ort_backends = (["webgpu"] if has_webgpu else []) + ([] if kernel_files else ["wasm"])
    files, errors = dict(kernel_files), []
    if ort_backends:
        model = source.build_web_model(title)
        files |= {file_names.ONNX_MODEL: model.onnx_bytes}
        files |= read_runtime_files(ort_backends, tarball_path)
        engine = source.web_size_rule.wrap_engine(open_reference(model))
        errors.append(check_fp32_export(engine, source.reference))
    if kernel_files:
        digest = hashlib.sha256(b"".join(kernel_files.values())).hexdigest()
        manifest |= {"kernelVersion": digest[:16], "kernelMinSize": source.min_size}
        errors += _check_kernels(source, kernel_files)
    files |= {name: path.read_bytes() for name, path in _STATIC_PATHS.items()}
    files[file_names.MANIFEST] = json.dumps(manifest).encode()
    write_files({output_directory / name: data for name, data in files.items()})
    for name in set(SITE_FILES) - files.keys():  # or an earlier export's weights would be published
        (output_directory / name).unlink(missing_ok=True)
    return max(errors, default=None)


def _serialize_size_rule(rule: SizeRule) -> dict[str, Any]:
    if rule.fixed_size:
        return {"fixedSide": rule.fixed_size[0], "fixedHeight": rule.fixed_size[1]}
    return {"smallestSide": rule.min_size, "sizeMultiple": rule.multiple}


def _compile_kernels(source: ExportSource) -> dict[str, bytes]:
    """Return no files if the model cannot be compiled."""
    try:
        require_llvmlite("compiling")
        graph = source.build_graph()
    except (EngineError, ModelError) as error:
        log.info("the site will run on onnxruntime-web, because %s", error.cause)
        return {}
    from i2i.export.web.kernels import compile_kernel_files

    return compile_kernel_files(graph)


def _check_kernels(source: ExportSource, files: dict[str, bytes]) -> list[int]:
    """Return the maximum absolute error, unless nothing on this machine runs WebAssembly."""
    if not (node_path := shutil.which("node")):
        log.warning("the WebAssembly kernels are unchecked, because Node.js is not installed")
        return []
    with open_node_engine(node_path, files) as engine:
        return [check_fp32_export(wrap_with_padding(engine, source.min_size), source.reference)]
