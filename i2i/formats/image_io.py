"""The image tensors at the two ends of an ONNX graph: their size, layout and value range."""

import logging
from dataclasses import dataclass
from typing import TYPE_CHECKING

from i2i.errors import ModelError

if TYPE_CHECKING:
    from onnx import GraphProto

log = logging.getLogger(__name__)

PIXEL_RANGES = {"0..1": (0, 1), "-1..1": (-1, 1), "0..255": (0, 255)}
LAYOUTS = ("nchw", "nhwc", "nchw-bgr", "nhwc-bgr")
_CHANNEL_AXES = {"nchw": 1, "nhwc": 3}
_UINT8 = 2  # onnx.TensorProto.UINT8
_RANGE_PRESERVING_OPERATORS = ("Identity", "Transpose", "Cast")

Size = tuple[int, int]  # width and height


def format_size(size: Size) -> str:
    return "{}x{}".format(*size)


@dataclass(frozen=True)
class ImageIoSpec:
    input_range: str = "0..1"
    output_range: str = "0..1"
    layout: str = "nchw"


def get_fixed_size(graph: "GraphProto") -> Size | None:
    """Return the input size of one of our graphs. Only an autoencoder's is fixed."""
    input_type = graph.input[0].type.tensor_type
    shape = [axis.dim_value for axis in input_type.shape.dim]  # 0 where dynamic
    height, width = shape[1:3] if input_type.elem_type == _UINT8 else shape[2:]
    return (width, height) if width and height else None


def select_output(name: str, graph: "GraphProto", output_name: str) -> None:
    """Remove every output of `graph` but `output_name`, or but its only image if that is empty."""
    outputs = list(graph.output)
    # An output with no declared shape may be an image too.
    images = [output for output in outputs if len(output.type.tensor_type.shape.dim) in (0, 4)]
    selected = candidates = images or outputs
    if output_name:
        selected = [output for output in outputs if output.name == output_name]
    if len(selected) != 1:
        file_name = name.removesuffix(f":{output_name}")
        cause = f"has no output {output_name!r}" if output_name else f"has {len(selected)} outputs"
        choices = " or ".join(repr(f"{file_name}:{output.name}") for output in candidates[:8])
        raise ModelError(f"{file_name} {cause}", f"choose the image with {choices}")
    graph.output.sort(key=lambda output: output.name != selected[0].name)
    del graph.output[1:]


def infer_image_io_spec(
    name: str, graph: "GraphProto", pixel_range: str | None, layout: str | None
) -> ImageIoSpec:
    """Infer the arguments that are None, or raise: a wrong guess would corrupt every image."""
    weight_names = {tensor.name for tensor in graph.initializer}  # old files list these as inputs
    inputs = [value.type.tensor_type for value in graph.input if value.name not in weight_names]
    if len(inputs) != 1 or len(inputs[0].shape.dim) != 4:
        raise ModelError(f"{name} does not take one batch of images", "use a model that does")
    layout = _resolve_layout(name, [axis.dim_value for axis in inputs[0].shape.dim], layout)
    if pixel_range is None:
        if inputs[0].elem_type == graph.output[0].type.tensor_type.elem_type == _UINT8:
            pixel_range = "0..255"
        elif inputs[0].elem_type != _UINT8 and _find_last_operator(graph) == "Tanh":
            pixel_range = "-1..1"
            log.info("%s ends in tanh, so its pixel range is assumed to be -1..1", name)
    input_range, _, output_range = (pixel_range or "").partition(":")
    spec = ImageIoSpec(input_range, output_range or input_range, layout)
    if not {spec.input_range, spec.output_range} <= PIXEL_RANGES.keys():
        raise ModelError(
            f"there is no range {pixel_range!r}" if input_range else f"{name} declares no range",
            f"give --range {' or '.join(PIXEL_RANGES)}, as its author specifies",
        )
    return spec


def _resolve_layout(name: str, shape: list[int], layout: str | None) -> str:
    """`shape` has 0 for a dynamic axis."""
    possible = [order for order, axis in _CHANNEL_AXES.items() if shape[axis] in (0, 3)]
    likely = [order for order, axis in _CHANNEL_AXES.items() if shape[axis] == 3] or possible
    if not possible:
        raise ModelError(
            f"{name} takes {min(shape[1], shape[3])} channel(s), not RGB",
            "use a model that maps an RGB image to another of the same size",
        )
    if layout is None and len(likely) == 1:
        layout = likely[0]
    choices = [choice for choice in LAYOUTS if choice.removesuffix("-bgr") in possible]
    if layout not in choices:
        cause = f"cannot take the layout {layout!r}" if layout else "has an ambiguous layout"
        raise ModelError(f"{name} {cause}", f"give --layout {' or '.join(choices)}")
    return layout


def _find_last_operator(graph: "GraphProto") -> str:
    tensor_name = graph.output[0].name
    for node in reversed(graph.node):
        if tensor_name in node.output:
            if node.op_type not in _RANGE_PRESERVING_OPERATORS or not node.input:
                return str(node.op_type)
            tensor_name = node.input[0]
    return ""
