"""`model.onnx`: a standard graph, with the layer records that it was built from as metadata.

A digest ties the two together. If another tool edits the graph, the records are ignored.
"""

import functools
import hashlib
import json
import runpy
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import numpy as np
from google.protobuf.message import DecodeError

from i2i.errors import ModelError, get_first_line
from i2i.formats.image_io import infer_image_io_spec, select_output
from i2i.formats.info_record import parse_info, serialize_info
from i2i.formats.models import GeneratorModel, GraphOnlyModel, OnnxModel, ThirdPartyModel
from i2i.formats.records import parse_layers, serialize_layers
from i2i.formats.versions import check_format_version
from i2i.model.direction import Direction
from i2i.model.info import ModelInfo
from i2i.model.layers import FloatArray, Generator, Layer

if TYPE_CHECKING:
    from onnx import ModelProto

# Version 1 has fewer fields in its layer records. Version 3 added fp16 and int8, and only such
# files claim it, so that earlier releases can open the others.
FORMAT_VERSION = 3
PRODUCER = "i2i"
INTACT_FILE_REMEDY = "use an intact .onnx file from i2i-export"
_FLOAT16 = 10  # onnx.TensorProto.FLOAT16
_INT8_OPERATORS = {"DequantizeLinear", "QLinearConv", "ConvInteger"}


def get_weight_name(layer_index: int, name: str) -> str:
    return f"layer{layer_index}.{name}"


@functools.cache
def _load_model_schema() -> type["ModelProto"]:
    """Importing the whole onnx package would double the start-up time."""
    package = find_spec("onnx")
    if not (package and package.origin):
        raise ModelError("the onnx package is missing", "reinstall i2i-edge")
    schema = runpy.run_path(str(Path(package.origin).with_name("onnx_ml_pb2.py")))
    return cast(type["ModelProto"], schema["ModelProto"])


def compute_digest(proto: "ModelProto", records_json: str) -> str:
    digest = hashlib.sha256(records_json.encode())
    for part in (proto.graph, *proto.opset_import, *proto.functions):
        digest.update(part.SerializeToString(deterministic=True))
    return digest.hexdigest()


def _detect_precision(proto: "ModelProto") -> str:
    if any(node.op_type in _INT8_OPERATORS for node in proto.graph.node):
        return "int8"
    has_fp16 = any(tensor.data_type == _FLOAT16 for tensor in proto.graph.initializer)
    return "fp16" if has_fp16 else "fp32"


def write_metadata(
    proto: "ModelProto", layers: Sequence[Layer], info: ModelInfo | None = None
) -> None:
    """The graph must be final, because the digest covers it."""
    records_json = json.dumps(serialize_layers(layers))
    version = 2 if _detect_precision(proto) == "fp32" else FORMAT_VERSION
    del proto.metadata_props[:]
    proto.metadata_props.add(key="i2i.format", value=str(version))
    proto.metadata_props.add(key="i2i.layers", value=records_json)
    proto.metadata_props.add(key="i2i.sha256", value=compute_digest(proto, records_json))
    _write_info(proto, info or ModelInfo())


def replace_info(onnx_bytes: bytes, info: ModelInfo) -> bytes:
    """Return the file with another `info`. The graph and its digest do not change."""
    proto = _load_model_schema().FromString(onnx_bytes)
    _write_info(proto, info)
    data: bytes = proto.SerializeToString()
    return data


def record_conventions(model: ThirdPartyModel, info: ModelInfo) -> bytes:
    """Return the model's own graph, with its pixel range, its layout and `info` as metadata."""
    proto, spec = _load_model_schema().FromString(model.onnx_bytes), model.io_spec
    metadata = {entry.key: entry.value for entry in proto.metadata_props}
    metadata["i2i.range"] = f"{spec.input_range}:{spec.output_range}"
    metadata["i2i.layout"] = spec.layout
    del proto.metadata_props[:]
    for key, value in metadata.items():
        proto.metadata_props.add(key=key, value=value)
    _write_info(proto, info)
    data: bytes = proto.SerializeToString()
    return data


def _write_info(proto: "ModelProto", info: ModelInfo) -> None:
    for entry in [entry for entry in proto.metadata_props if entry.key == "i2i.info"]:
        proto.metadata_props.remove(entry)
    proto.metadata_props.add(key="i2i.info", value=json.dumps(serialize_info(info)))
    # The digest ends the file, so that a truncation anywhere is detected.
    proto.metadata_props.sort(key=lambda entry: entry.key == "i2i.sha256")


def _read_info(name: str, metadata: Mapping[str, str]) -> ModelInfo:
    if "i2i.info" in metadata:
        return parse_info(name, metadata["i2i.info"])
    if "i2i.direction" in metadata:  # early files of 0.4.0 record nothing else
        swap = json.loads(metadata["i2i.swap"])
        return ModelInfo(direction=Direction(metadata["i2i.direction"], swap))
    return ModelInfo()


def parse_model(
    name: str,
    data: bytes,
    pixel_range: str | None = None,
    layout: str | None = None,
    output_name: str = "",
) -> OnnxModel:
    """The optional arguments apply to third-party files, and override what an export recorded."""
    try:
        proto = _load_model_schema().FromString(data)
    except DecodeError:
        raise ModelError(
            f"{name} is truncated or is not an ONNX file", INTACT_FILE_REMEDY
        ) from None
    metadata = {entry.key: entry.value for entry in proto.metadata_props}
    if {"i2i.format", "i2i.layers", "i2i.sha256"} <= metadata.keys():
        try:
            return _parse_i2i_model(name, data, proto, metadata)
        except (AttributeError, KeyError, TypeError, ValueError, RecursionError) as error:
            cause = f"{name} is corrupt ({get_first_line(error)})"
            raise ModelError(cause, INTACT_FILE_REMEDY) from None
    if proto.producer_name == PRODUCER or not (proto.graph.output and proto.opset_import):
        raise ModelError(f"{name} is truncated or is not an i2i model", INTACT_FILE_REMEDY)
    select_output(name, proto.graph, output_name)
    pixel_range = pixel_range or metadata.get("i2i.range")
    layout = layout or metadata.get("i2i.layout")
    return ThirdPartyModel(
        name=name,
        io_spec=infer_image_io_spec(name, proto.graph, pixel_range, layout),
        precision=_detect_precision(proto),
        info=parse_info(name, metadata["i2i.info"]) if "i2i.info" in metadata else ModelInfo(),
        onnx_bytes=proto.SerializeToString(),
    )


def _parse_i2i_model(
    name: str, data: bytes, proto: "ModelProto", metadata: Mapping[str, str]
) -> OnnxModel:
    check_format_version(name, int(metadata["i2i.format"]), FORMAT_VERSION)
    precision, records_json = _detect_precision(proto), metadata["i2i.layers"]
    fields: dict[str, Any] = {"name": name, "onnx_bytes": data, "precision": precision}
    fields["info"] = _read_info(name, metadata)
    if metadata["i2i.sha256"] != compute_digest(proto, records_json):
        return GraphOnlyModel(**fields, description="was edited or corrupted after export")
    if records_json == "[]":
        return GraphOnlyModel(**fields, description="has dense layers")
    layers = parse_layers(json.loads(records_json))
    if precision != "fp32":
        return GraphOnlyModel(**fields, layers=layers, description=f"holds {precision} weights")
    return GeneratorModel(**fields, layers=layers, generator=_extract_generator(proto, layers))


def _extract_generator(proto: "ModelProto", layers: tuple[Layer, ...]) -> Generator:
    tensors = {tensor.name: tensor for tensor in proto.graph.initializer}

    def read_weight(layer_index: int, name: str) -> FloatArray:
        tensor = tensors[get_weight_name(layer_index, name)]
        return np.frombuffer(tensor.raw_data, np.float32).reshape(tensor.dims)

    weights = (
        {name: read_weight(index, name) for name in layer.weight_shapes}
        for index, layer in enumerate(layers)
    )
    return Generator(layers, tuple(weights))


def inline_external_data(onnx_bytes: bytes, path: Path) -> bytes:
    """torch's exporter keeps weights in a second file. onnx reads only those beside `path`."""
    import onnx

    proto = onnx.load_model_from_string(onnx_bytes)
    try:
        onnx.load_external_data_for_model(proto, str(path.absolute().parent))
        data: bytes = proto.SerializeToString()
    except (onnx.checker.ValidationError, TypeError, ValueError) as error:
        cause = f"cannot load the weights of {path} ({get_first_line(error)})"
        raise ModelError(cause, "keep its data file beside it") from None
    return data
