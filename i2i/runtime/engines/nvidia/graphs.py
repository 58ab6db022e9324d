"""A model's graph for a GPU engine, and its TensorRT optimization profile."""

from dataclasses import replace

import onnx

from i2i.formats.image_io import Size, get_fixed_size
from i2i.formats.models import GeneratorModel, OnnxModel
from i2i.formats.onnx_builder import Upsampling, build_model, convert_io_to_uint8
from i2i.formats.tensorrt_archive import Profile
from i2i.model.layers import get_min_image_size

_DEFAULT_OPT_SIZE = (640, 480)
_DEFAULT_MAX_SIZE = (1280, 1280)  # TensorRT reserves working memory for it


def build_gpu_graph(model: OnnxModel, precision: str, upsampling: Upsampling) -> OnnxModel:
    """uint8 input and output need a quarter of the transfer, and no conversion on the CPU."""
    if isinstance(model, GeneratorModel):
        half = precision == "fp16"
        return build_model(
            model.name, model.generator, "uint8", upsampling, half=half, constant_kernels=True
        )
    proto = onnx.load_model_from_string(model.onnx_bytes)
    convert_io_to_uint8(proto)
    return replace(model, onnx_bytes=proto.SerializeToString())


def get_model_size(model: OnnxModel) -> Size | None:
    """Return the one input size of a GAN-free model, or None if the size is dynamic."""
    return get_fixed_size(onnx.load_model_from_string(model.onnx_bytes).graph)


def choose_profile(
    graph: OnnxModel,
    min_size: Size | None = None,
    opt_size: Size | None = None,
    max_size: Size | None = None,
) -> Profile:
    """The default sizes are adjusted to be consistent with those that are given."""
    if size := get_model_size(graph):
        return Profile(size, size, size)
    model_min_size = (get_min_image_size(graph.layers),) * 2
    min_size = _get_bounding_size(model_min_size, min_size)
    max_size = max_size or _get_bounding_size(_DEFAULT_MAX_SIZE, min_size, opt_size)
    opt_size = opt_size or Profile(min_size, max_size, max_size).clamp_size(_DEFAULT_OPT_SIZE)
    return Profile(min_size, opt_size, max_size)


def _get_bounding_size(*sizes: Size | None) -> Size:
    width, height = map(max, zip(*filter(None, sizes), strict=True))
    return width, height
