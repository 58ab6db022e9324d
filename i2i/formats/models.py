"""The kinds of model that `load_model` returns. Each engine declares which of them it runs."""

import hashlib
from dataclasses import dataclass, field
from pathlib import Path

from i2i.errors import EngineError, ModelError
from i2i.formats.image_io import ImageIoSpec
from i2i.formats.tensorrt_archive import TensorRtPlan
from i2i.model.info import ModelInfo
from i2i.model.layers import Generator, Layer

PRECISIONS = ("fp32", "fp16", "bf16", "int8")


@dataclass(frozen=True, kw_only=True)
class Model:
    name: str
    description: str  # follows `name` in an error message
    precision: str = "fp32"  # of the stored weights
    layers: tuple[Layer, ...] = ()  # empty without valid layer records
    info: ModelInfo = field(default_factory=ModelInfo)


@dataclass(frozen=True, kw_only=True)
class OnnxModel(Model):
    onnx_bytes: bytes = field(repr=False)


@dataclass(frozen=True, kw_only=True)
class GeneratorModel(OnnxModel):
    """Our fp32 graph, with the layers and weights that a compiler needs."""

    generator: Generator
    description: str = "is an ONNX model"


@dataclass(frozen=True, kw_only=True)
class GraphOnlyModel(OnnxModel):
    """Our graph without a generator: fp16, int8, an autoencoder, or edited after export."""


@dataclass(frozen=True, kw_only=True)
class ThirdPartyModel(OnnxModel):
    io_spec: ImageIoSpec
    description: str = "comes from another tool"


@dataclass(frozen=True, kw_only=True)
class TensorRtModel(Model):
    graph: GeneratorModel | GraphOnlyModel
    plan: TensorRtPlan
    description: str = "is a TensorRT engine file"


@dataclass(frozen=True, kw_only=True)
class NativeLibraryModel(Model):
    path: Path
    description: str = "is a native library"


def unwrap_graph(model: Model) -> Model:
    """Return the graph inside a TensorRT engine file, or any other model unchanged."""
    return model.graph if isinstance(model, TensorRtModel) else model


def check_precision(precision: str) -> None:
    if precision not in PRECISIONS:
        raise ModelError(f"there is no precision {precision!r}", f"use {', '.join(PRECISIONS)}")


def resolve_precision(model: Model, requested: str) -> str:
    """An fp16 or int8 file cannot be made more exact, so for it fp32 means "as stored"."""
    if model.precision != "fp32" and requested not in ("fp32", model.precision):
        raise EngineError(
            f"{model.name} holds {model.precision} weights, so it cannot run in {requested}",
            "omit the precision, or use an fp32 file",
        )
    return model.precision if requested == "fp32" else requested


def describe_identity(model: Model) -> dict[str, object]:
    """Return what determines the model's output, under the keys that `.i2i-done` hashes."""
    model = unwrap_graph(model)
    if isinstance(model, NativeLibraryModel):
        data = model.path.read_bytes()
    else:
        assert isinstance(model, OnnxModel)
        data = model.onnx_bytes
    spec = model.io_spec if isinstance(model, ThirdPartyModel) else None
    return {
        "model": hashlib.sha256(data).hexdigest(),
        "convention": spec and (spec.input_range, spec.output_range, spec.layout),
    }
