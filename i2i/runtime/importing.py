"""From a third-party model to the compiler's graph."""

import onnx

from i2i.compiler.importer.interpreter import ImportedGraph, PixelConvention, import_graph
from i2i.compiler.validation import UnsupportedGraphError
from i2i.errors import ModelError
from i2i.formats.image_io import PIXEL_RANGES
from i2i.formats.models import ThirdPartyModel


def import_model(model: ThirdPartyModel, remedy: str = "") -> ImportedGraph:
    """Raise a ModelError with `remedy` if the graph has something that the compiler lacks."""
    spec = model.io_spec
    layout, _, channel_order = spec.layout.partition("-")
    ranges = (PIXEL_RANGES[spec.input_range], PIXEL_RANGES[spec.output_range])
    try:
        if model.precision != "fp32":
            raise UnsupportedGraphError(f"{model.precision} weights")
        proto = onnx.load_model_from_string(model.onnx_bytes)
        return import_graph(proto, PixelConvention(*ranges, layout, channel_order == "bgr"))
    except UnsupportedGraphError as error:
        raise ModelError(f"{model.name} cannot be compiled, as it has {error}", remedy) from None


def try_import_model(model: ThirdPartyModel) -> ImportedGraph | None:
    try:
        return import_model(model)
    except ModelError:
        return None
