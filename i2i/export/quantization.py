"""Graphs in fp16 and int8 that both ONNX Runtime and TensorRT accept."""

import logging
import tempfile
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from i2i.bundled import list_sample_images
from i2i.errors import DataError, ModelError
from i2i.export.sources import ExportSource
from i2i.filesystem import list_visible_files
from i2i.formats.models import OnnxModel, ThirdPartyModel, check_precision
from i2i.formats.onnx_builder import (
    INPUT_NAME,
    OPSET,
    OnnxGraphOptions,
    PixelFormat,
    Upsampling,
    build_proto,
    drop_unused_tensors,
    finalize_proto,
    list_layers,
)
from i2i.formats.onnx_file import PRODUCER
from i2i.images import ImageArray, is_image_file, resize_image, to_planes
from i2i.images.dataset import Domain
from i2i.model.autoencoder import AutoencoderGenerator
from i2i.model.gray import LUMA_LAYER
from i2i.model.layers import Layer
from i2i.runtime.engines.base import require_onnx_runtime
from i2i.runtime.parity import check_quantized_export, open_reference

_DEFAULT_MIN_PSNR_DB = {"fp16": 40.0, "int8": 30.0}
_CROP_SIZE = 256
_MAX_IMAGE_COUNT = 64
_VALIDATION_STRIDE = 4  # in int8, every fourth image is excluded from calibration


@dataclass(frozen=True)
class PrecisionOptions:
    precision: str
    calibration_directory: Path | None = None  # of images typical of the model's inputs
    min_psnr_db: float | None = None

    def __post_init__(self) -> None:
        check_precision(self.precision)
        if self.precision not in ("fp32", *_DEFAULT_MIN_PSNR_DB):
            raise ModelError(f"cannot export a graph in {self.precision}", "use fp32, fp16 or int8")
        has_options = self.calibration_directory or self.min_psnr_db is not None
        if self.precision == "fp32" and has_options:
            cause = "--calibrate and --min-psnr do not apply to fp32"
            raise ModelError(cause, "add --precision fp16 or int8")


FP32 = PrecisionOptions("fp32")


def build_quantized_model(
    name: str,
    source: ExportSource,
    pixel_format: PixelFormat,
    upsampling: Upsampling,
    options: PrecisionOptions,
) -> tuple[OnnxModel, str]:
    """Return the fp16 or int8 model and a report of its PSNR. Raise if that is too low."""
    generator, precision = source.generator, options.precision
    assert not isinstance(generator, ThirdPartyModel)
    directory = options.calibration_directory
    if precision == "int8":
        require_onnx_runtime("quantizing a graph to int8")
        if not directory:
            raise DataError("int8 needs calibration images", "give --calibrate DIR")
    images = _read_crops(directory)
    graph_options = OnnxGraphOptions(upsampling, half=precision == "fp16", constant_kernels=True)
    proto = build_proto(generator, graph_options)
    if precision == "int8":
        if len(images) < 2:
            cause = f"{directory} has 1 image, and int8 needs at least 2: to calibrate and to check"
            raise DataError(cause, "add a few dozen")
        is_validation = np.arange(len(images)) % _VALIDATION_STRIDE == 0
        size = generator.shape.size if isinstance(generator, AutoencoderGenerator) else _CROP_SIZE
        proto = _quantize_to_int8(proto, list_layers(generator), images[~is_validation], size)
        images = images[is_validation]
    model = finalize_proto(name, proto, list_layers(generator), pixel_format, source.info)

    min_psnr_db = (
        _DEFAULT_MIN_PSNR_DB[precision] if options.min_psnr_db is None else options.min_psnr_db
    )
    engine = open_reference(model)
    psnr_db = check_quantized_export(engine, source.reference, images, precision, min_psnr_db)
    return model, (
        f"reaches a PSNR of {psnr_db:.1f} dB against its source, "
        f"on {len(images)} image(s) not used for calibration"
    )


def _read_crops(directory: Path | None) -> ImageArray:
    """Return center crops of the images in `directory`, or of the bundled samples."""
    if directory and not directory.is_dir():
        raise DataError(f"there is no directory {directory}", "give --calibrate one with images")
    paths = (
        filter(is_image_file, list_visible_files(directory)) if directory else list_sample_images()
    )
    domain = Domain(directory or Path(), tuple(paths)).subsample(_MAX_IMAGE_COUNT)
    if not (crops := list(domain.read_center_crops(_CROP_SIZE))):
        raise DataError(f"{directory} contains no readable images", "add a few dozen")
    return np.stack(crops)


def _quantize_to_int8(
    proto: onnx.ModelProto, layers: Sequence[Layer], images: ImageArray, size: int
) -> onnx.ModelProto:
    """Insert symmetric Q/DQ around the convolutions, with float biases, as TensorRT requires."""
    drop_unused_tensors(proto)
    nodes, convolution_types = proto.graph.node, ["Conv", "ConvTranspose"]
    # The first and last convolutions stay in fp32: their rounding errors are the most visible.
    # A gray model's luma layer comes before or after those.
    start, end = (2 if LUMA_LAYER in ends else 1 for ends in (layers[:1], layers[-1:]))
    selected = [node for node in nodes if node.op_type in convolution_types][start:-end]
    # A ReLU shares its range with the convolution before it, so the feature map is rounded once.
    outputs = {node.output[0] for node in selected}
    selected += [node for node in nodes if node.op_type == "Relu" and node.input[0] in outputs]
    quantized = quantize_static(
        proto,
        (resize_image(image, size, size) for image in images),
        op_types_to_quantize=[*convolution_types, "Relu"],
        nodes_to_exclude=[node.name for node in nodes if node not in selected],
        extra_options={
            "ActivationSymmetric": True,
            "QuantizeBias": False,
            # The mean of the per-image ranges: clipping outliers costs less than a coarse scale.
            "CalibMovingAverage": True,
        },
    )
    quantized.producer_name = PRODUCER
    del quantized.opset_import[:]  # the quantizer adds every domain that ONNX Runtime knows
    quantized.opset_import.append(onnx.helper.make_opsetid("", OPSET))
    return quantized


def quantize_static(
    proto: onnx.ModelProto, images: Iterable[ImageArray], **options: Any
) -> onnx.ModelProto:
    """Run ONNX Runtime's `quantize_static` with `options` and per-channel weight scales."""
    from onnxruntime import quantization

    feeds = ({INPUT_NAME: to_planes(image[None])} for image in images)

    class FeedReader(quantization.CalibrationDataReader):  # type: ignore[misc]
        def get_next(self) -> object:
            return next(feeds, None)

    # The quantizer recommends, on the root logger, preprocessing that our graphs do not need.
    logging.root.addFilter(drop_record := lambda _: False)
    try:
        with tempfile.TemporaryDirectory() as directory:
            onnx.save(proto, path := Path(directory, "model.onnx"))
            quantization.quantize_static(path, path, FeedReader(), per_channel=True, **options)
            return onnx.load(path)
    finally:
        logging.root.removeFilter(drop_record)
