"""Opening a third-party model on the fused engine, and checking the import."""

import functools
import hashlib
from dataclasses import replace

import numpy as np

from i2i.cache import REFERENCE_CACHE
from i2i.compiler import graph as operators
from i2i.compiler.importer.interpreter import ImportedGraph
from i2i.compiler.symbolic import round_up
from i2i.errors import EngineError, ModelError
from i2i.formats.image_io import PIXEL_RANGES
from i2i.formats.models import ThirdPartyModel
from i2i.images import ImageArray
from i2i.images.arrays import from_8_bits
from i2i.runtime.engines.base import ONNX_RUNTIME_REMEDY, has_onnx_runtime
from i2i.runtime.engines.fused.engine import FusedEngine
from i2i.runtime.engines.third_party import check_output_range, make_size_dynamic
from i2i.runtime.importing import import_model
from i2i.runtime.parity import check_parity, read_sample_photo

_PROBE_SIZE = (124, 92)
# It has room around every pixel range, and 16 bits resolve it to 0.014.
_WIDE_RANGE = (-320, 576)


def open_imported_model(model: ThirdPartyModel, thread_count: int) -> FusedEngine:
    remedy = "the onnxruntime engine runs it"
    try:
        imported = import_model(model, remedy)
    except ModelError as error:
        if has_onnx_runtime():
            raise EngineError(error.cause, remedy) from None
        raise EngineError(f"{error.cause}, so it needs ONNX Runtime", ONNX_RUNTIME_REMEDY) from None
    engine, rule = FusedEngine(imported.graph, thread_count, "fp32"), imported.size_rule
    width, height = (max(round_up(size, rule.multiple), rule.min_size) for size in _PROBE_SIZE)
    if has_onnx_runtime():
        photo = read_sample_photo(imported.constant_size or (width, height))[None]
        graph = model if imported.constant_size else make_size_dynamic(model)
        reference = functools.partial(_run_reference, graph, thread_count)
        mismatch = EngineError(f"the import of {model.name} failed its check", remedy)
        check_parity(engine, reference, [{"a photo": photo}], mismatch, max_difference=1)
    else:
        _check_range_without_reference(model, imported, read_sample_photo((width, height))[None])
    return engine


def _run_reference(model: ThirdPartyModel, thread_count: int, photo: ImageArray) -> ImageArray:
    """Check the range too. The result is cached, so that later starts need not load the runtime."""
    digests = [hashlib.sha256(data).hexdigest() for data in (model.onnx_bytes, photo.tobytes())]
    key = (*digests, photo.shape, model.io_spec)
    if data := REFERENCE_CACHE.read(key):
        return np.frombuffer(data, photo.dtype).reshape(photo.shape)
    from i2i.runtime.engines.onnx_runtime import OnnxRuntimeEngine

    reference = OnnxRuntimeEngine(model, thread_count)
    output = reference.run_graph(photo)
    check_output_range(model, output)
    pixels = reference.convert_output(output, photo.dtype)
    REFERENCE_CACHE.write(key, pixels.tobytes())
    return pixels


def _check_range_without_reference(
    model: ThirdPartyModel, imported: ImportedGraph, photo: ImageArray
) -> None:
    """The engine clamps its output, so this runs a graph that first maps a wide range to [0, 1]."""
    (low, high), (wide_low, wide_high) = PIXEL_RANGES[model.io_spec.output_range], _WIDE_RANGE
    *nodes, output = imported.graph
    scale, shift = (
        np.full(3, value / (wide_high - wide_low), np.float32)
        for value in (high - low, low - wide_low)
    )
    narrowed = operators.Affine(output.inputs[:1], scale, shift)
    graph = [*nodes, narrowed, replace(output, inputs=(narrowed, nodes[0]))]
    pixels = FusedEngine(graph, 1, "fp32")(from_8_bits(photo, np.dtype(np.uint16)))
    check_output_range(model, pixels / 65535 * (wide_high - wide_low) + wide_low)
