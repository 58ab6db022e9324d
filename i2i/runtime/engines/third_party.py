"""A third-party ONNX model: probing its output range and the image sizes that it takes."""

import itertools
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import onnx
from numpy.typing import NDArray

from i2i.compiler.importer.interpreter import MIN_IMAGE_SIZE
from i2i.errors import EngineError, ModelError
from i2i.formats.image_io import PIXEL_RANGES, Size
from i2i.formats.models import ThirdPartyModel
from i2i.images.sizing import SizeRule
from i2i.runtime.importing import try_import_model
from i2i.runtime.parity import read_sample_photo

if TYPE_CHECKING:
    from i2i.runtime.engines.onnx_runtime import OnnxRuntimeEngine

_PROBE_SIZE = (256, 256)
_MIN_PROBE_LENGTH = 128
_SIZE_MULTIPLES = [2**power for power in range(9)]


def probe_third_party_model(
    model: ThirdPartyModel, load_graph: Callable[[ThirdPartyModel], "OnnxRuntimeEngine"]
) -> tuple["OnnxRuntimeEngine", SizeRule]:
    """Return an engine for `model`, and the image sizes that it takes."""
    engine = load_graph(model)
    width, height = engine.fixed_size or _PROBE_SIZE
    check_output_range(model, engine.run_graph(read_sample_photo((width, height))[None]))
    rules = [
        SizeRule(max(MIN_IMAGE_SIZE, 2 * multiple), multiple)
        for multiple in _SIZE_MULTIPLES
        if width % multiple == height % multiple == 0  # it has just taken that size
    ]
    if imported := try_import_model(model):  # so that every engine pads an image in the same way
        rules.insert(0, imported.size_rule)
    # Exporters fix the size by default, though most of these networks take any.
    with suppress(ModelError):
        dynamic_engine = load_graph(make_size_dynamic(model)) if engine.fixed_size else engine
        for rule in rules:
            with suppress(EngineError, ModelError):
                photo = read_sample_photo(_choose_probe_size(rule, (width, height)))
                dynamic_engine.run_graph(photo[None])
                return dynamic_engine, rule
    return engine, SizeRule(fixed_size=engine.fixed_size)


def _choose_probe_size(rule: SizeRule, known_size: Size) -> Size:
    """Return odd multiples, which fail on a network that needs a larger multiple.

    They are small, because attention takes memory that is quadratic in the pixel count.
    """
    first_count = max(_MIN_PROBE_LENGTH, rule.min_size) // rule.multiple | 1
    lengths = (count * rule.multiple for count in itertools.count(first_count, 2))
    width, height = itertools.islice((n for n in lengths if n not in known_size), 2)
    return width, height


def check_output_range(model: ThirdPartyModel, output: NDArray[Any]) -> None:
    """`output` is the graph's for a photo."""
    low, high = PIXEL_RANGES[model.io_spec.output_range]
    p5, p95 = np.percentile(output.astype(np.float32), (5, 95))
    margin = (high - low) / 4
    if not (low - margin <= p5 and high / 100 <= p95 - low and p95 <= high + margin):
        raise ModelError(
            f"{model.name} maps a photo to values from {p5:.3g} to {p95:.3g}, which does "
            f"not fit {model.io_spec.output_range}",
            "give another --range",
        )


def make_size_dynamic(model: ThirdPartyModel) -> ThirdPartyModel:
    proto = onnx.load_model_from_string(model.onnx_bytes)
    weight_names = {tensor.name for tensor in proto.graph.initializer}
    height_axis = model.io_spec.layout.index("h")
    del proto.graph.value_info[:]
    for value in proto.graph.output:
        value.type.tensor_type.ClearField("shape")
    for value in proto.graph.input:
        if value.name not in weight_names:
            axes = value.type.tensor_type.shape.dim
            axes[height_axis].dim_param, axes[height_axis + 1].dim_param = "height", "width"
    return replace(model, onnx_bytes=proto.SerializeToString())
