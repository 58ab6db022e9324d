"""Loading anything that a user can name as a model: a file of any format, or a bundled name."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from i2i.errors import ModelError
from i2i.formats.info_record import find_embedded_info
from i2i.formats.locating import find_model, is_checkpoint, parse_source
from i2i.formats.models import (
    GeneratorModel,
    GraphOnlyModel,
    Model,
    NativeLibraryModel,
    OnnxModel,
    TensorRtModel,
    ThirdPartyModel,
    unwrap_graph,
)
from i2i.formats.onnx_file import INTACT_FILE_REMEDY, inline_external_data, parse_model
from i2i.formats.tensorrt_archive import ENGINE_SUFFIX, read_engine_file
from i2i.model.autoencoder import AutoencoderGenerator
from i2i.model.info import ModelInfo
from i2i.model.layers import Generator

# What only checkpoints need is imported on use, to keep it out of an ONNX file's start-up time.
if TYPE_CHECKING:
    from i2i.formats.checkpoint import Checkpoint

MAX_FILE_BYTES = 2**30
_ANY_RANGE = "0..1"  # keeps a third-party file from failing with a less helpful error


@dataclass(frozen=True)
class LoadedGenerator:
    """The result of one read of a file, which a training run may replace at any time."""

    generator: Generator | AutoencoderGenerator
    info: ModelInfo
    checkpoint: "Checkpoint | None" = None  # if i2i-train wrote the file
    stored_graph: GeneratorModel | None = None  # if i2i-export wrote the file

    def to_model(self, name: str) -> OnnxModel:
        from i2i.formats.onnx_builder import build_model

        return build_model(name, self.generator, info=self.info)


def load_model(
    source: str | Path,
    pixel_range: str | None = None,
    layout: str | None = None,
    direction: str = "a2b",
) -> Model:
    """Return a model that an engine can run. A checkpoint is converted to ONNX in memory.

    `pixel_range` and `layout` apply to a third-party ONNX file, and `direction` to our checkpoints.
    """
    name, (path, selectors) = str(source), parse_source(source)
    model: Model
    if is_checkpoint(path):
        return _read_checkpoint(path, selectors, direction).to_model(name)
    if path.stat().st_size > MAX_FILE_BYTES:
        raise ModelError(f"{name} is over {MAX_FILE_BYTES // 2**30} GiB", INTACT_FILE_REMEDY)
    if path.suffix.lower() in (".so", ".dylib", ".dll"):
        info = find_embedded_info(name, path.read_bytes())
        model = NativeLibraryModel(name=name, path=path.resolve(), info=info)
    elif path.suffix.lower() == ENGINE_SUFFIX:
        model = _read_tensorrt_model(name, path)
    else:
        model = parse_model(name, path.read_bytes(), pixel_range, layout, ":".join(selectors))
        if isinstance(model, ThirdPartyModel):
            return replace(model, onnx_bytes=inline_external_data(model.onnx_bytes, path))
    _reject_selectors(path, selectors)
    return model


def load_network(
    source: str | Path,
    direction: str = "a2b",
    pixel_range: str | None = None,
    layout: str | None = None,
) -> LoadedGenerator | ThirdPartyModel:
    """Return what can be exported or be a teacher. Raise for our graphs without a generator."""
    loaded: LoadedGenerator | ThirdPartyModel
    if is_checkpoint(find_model(source)):
        loaded = _read_checkpoint(*parse_source(source), direction)
        if loaded.checkpoint:
            return loaded
    elif isinstance(model := unwrap_graph(load_model(source, pixel_range, layout)), GeneratorModel):
        loaded = LoadedGenerator(model.generator, model.info, stored_graph=model)
    elif isinstance(model, ThirdPartyModel):
        loaded = model
    else:
        raise _make_no_generator_error(model)
    check_default_direction(source, direction)
    return loaded


def load_generator(source: str | Path, direction: str = "a2b") -> LoadedGenerator:
    """Return the layers and weights of a model. Raise if it has only a graph."""
    if isinstance(loaded := load_network(source, direction, _ANY_RANGE), ThirdPartyModel):
        raise _make_no_generator_error(loaded)
    return loaded


def load_stored_graph(source: str | Path) -> GeneratorModel | GraphOnlyModel:
    """Return the graph in a file that i2i-export wrote."""
    model = unwrap_graph(load_model(source, _ANY_RANGE))
    if not isinstance(model, GeneratorModel | GraphOnlyModel):
        raise _make_no_generator_error(model)
    return model


def _make_no_generator_error(model: Model) -> ModelError:
    remedy = "start from its checkpoint"
    if isinstance(model, ThirdPartyModel):
        remedy = "distill it first, with i2i-train --method distill --teacher"
    return ModelError(f"{model.name} {model.description}", remedy)


def check_default_direction(source: str | Path, direction: str) -> None:
    if direction != "a2b":
        raise ModelError(f"{source} holds one direction only", "give the other one's file instead")


def _reject_selectors(path: Path, selectors: Sequence[str]) -> None:
    if selectors:
        raise ModelError(f"{path} takes no selector", f"remove ':{':'.join(selectors)}'")


def _read_tensorrt_model(name: str, path: Path) -> TensorRtModel:
    onnx_bytes, plan = read_engine_file(path, MAX_FILE_BYTES)
    graph = parse_model(name, onnx_bytes)
    if not isinstance(graph, GeneratorModel | GraphOnlyModel):
        raise ModelError(f"the graph in {name} {graph.description}", "use i2i-export tensorrt")
    return TensorRtModel(
        name=name,
        graph=graph,
        plan=plan,
        precision=graph.precision,
        layers=graph.layers,
        info=graph.info,
    )


def _read_checkpoint(path: Path, selectors: Sequence[str], direction: str) -> LoadedGenerator:
    from i2i.formats.checkpoint import (
        fold_checkpoint,
        get_checkpoint_info,
        is_i2i_checkpoint,
        validate_checkpoint,
    )
    from i2i.formats.importers import import_generator
    from i2i.formats.torch_archive import read_torch_archive

    contents = read_torch_archive(path)
    if not is_i2i_checkpoint(contents):
        return LoadedGenerator(*import_generator(str(path), contents, selectors))
    _reject_selectors(path, selectors)
    checkpoint = validate_checkpoint(path, contents)
    generator = fold_checkpoint(checkpoint, direction)
    return LoadedGenerator(generator, get_checkpoint_info(checkpoint, direction), checkpoint)
