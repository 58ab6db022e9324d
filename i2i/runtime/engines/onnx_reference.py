"""Our own graphs on the onnx package's NumPy evaluator, for a Python without ONNX Runtime."""

from typing import Any

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator
from onnx.reference.ops import op_conv

from i2i.errors import ModelError, get_first_line
from i2i.formats.image_io import get_fixed_size
from i2i.formats.models import OnnxModel
from i2i.images import ImageArray, from_planes, to_planes
from i2i.images.arrays import from_8_bits, to_8_bits
from i2i.images.sizing import Engine, wrap_with_resizing
from i2i.model.layers import list_output_scales
from i2i.resources import check_memory

# The evaluator's DequantizeLinear starts at this opset. Our operators mean the same in it.
_MIN_OPSET = 19
_IM2COL_COPY_COUNT = 3


class Conv(op_conv.Conv):
    """Accumulates fp32 in fp64. BLAS rounds equal columns differently, which norms amplify."""

    op_domain = ""

    def _run(self, *inputs: Any, **attributes: Any) -> tuple[Any]:
        x, *weights = inputs
        widened = x.astype(np.float64) if x.dtype == np.float32 else x
        (result,) = super()._run(widened, *weights, **attributes)  # type: ignore[no-untyped-call]
        return (result.astype(x.dtype),)


def create_engine(model: OnnxModel, thread_count: int, precision: str) -> Engine:
    def make_error(error: Exception) -> ModelError:
        cause = f"cannot evaluate {model.name} ({get_first_line(error)})"
        return ModelError(cause, "export it again")

    proto = onnx.load_model_from_string(model.onnx_bytes)
    for opset in proto.opset_import:
        opset.version = max(opset.version, _MIN_OPSET)
    try:
        evaluator = ReferenceEvaluator(proto, new_ops=[Conv])
        (graph_input,) = proto.graph.input
        fixed_size = get_fixed_size(proto.graph)
    except Exception as error:  # each operator raises its own types
        raise make_error(error) from None
    is_uint8 = graph_input.type.tensor_type.elem_type == onnx.TensorProto.UINT8
    im2col_floats_per_pixel = max(
        (
            layer.in_channels * (layer.kernel * scale) ** 2
            for layer, scale in zip(model.layers, list_output_scales(model.layers), strict=True)
        ),
        default=0,
    )

    def translate_image(image: ImageArray) -> ImageArray:
        feed = to_8_bits(image) if is_uint8 else to_planes(image)
        try:
            # Sigmoid and Selu evaluate both of their branches.
            with np.errstate(over="ignore", invalid="ignore"):
                outputs: Any = evaluator.run(None, {graph_input.name: feed})
            pixels = (from_8_bits if is_uint8 else from_planes)(outputs[0], image.dtype)
            return pixels.reshape(image.shape)
        except Exception as error:
            raise make_error(error) from None

    def translate_batch(batch: ImageArray) -> ImageArray:
        height, width = batch.shape[1:3]
        peak_bytes = 8 * _IM2COL_COPY_COUNT * im2col_floats_per_pixel * height * width
        check_memory(int(peak_bytes), height, width)
        results = np.empty(batch.shape, batch.dtype)
        for index in range(len(batch)):
            results[index] = translate_image(batch[index : index + 1])
        return results

    return wrap_with_resizing(translate_batch, *fixed_size) if fixed_size else translate_batch
