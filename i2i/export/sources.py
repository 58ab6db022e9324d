"""What can be exported: a checkpoint, an ONNX file or a bundled name."""

from dataclasses import dataclass, field
from importlib.util import find_spec

from i2i.compiler.graph import Graph, build_graph
from i2i.errors import ModelError
from i2i.export.third_party import rebuild_graph, wrap_graph
from i2i.formats.loading import load_network
from i2i.formats.models import OnnxModel, ThirdPartyModel
from i2i.formats.onnx_builder import build_model
from i2i.images.sizing import Engine, SizeRule
from i2i.model.autoencoder import AutoencoderGenerator
from i2i.model.info import ModelInfo
from i2i.model.layers import Generator, get_min_image_size
from i2i.resources import count_usable_cpus
from i2i.runtime.engines.base import has_onnx_runtime
from i2i.runtime.engines.registry import open_engine
from i2i.runtime.engines.third_party import probe_third_party_model
from i2i.runtime.importing import import_model, try_import_model
from i2i.runtime.parity import open_reference
from i2i.runtime.translator import Translator


@dataclass(frozen=True)
class ExportSource:
    generator: Generator | AutoencoderGenerator | ThirdPartyModel
    reference: Engine  # runs the unconverted source; every export must match it
    info: ModelInfo = field(default_factory=ModelInfo)

    @property
    def min_size(self) -> int:
        """The graph of `build_graph` needs a smaller height or width to be edge-padded."""
        generator = self.generator
        return get_min_image_size(generator.layers) if isinstance(generator, Generator) else 1

    @property
    def web_size_rule(self) -> SizeRule:
        """The sizes that the model of `build_web_model` accepts."""
        if isinstance(self.generator, AutoencoderGenerator):
            return SizeRule(fixed_size=(self.generator.shape.size,) * 2)
        if not isinstance(self.generator, ThirdPartyModel):
            return SizeRule(self.min_size)
        if imported := try_import_model(self.generator):
            return imported.size_rule
        from i2i.runtime.engines.onnx_runtime import OnnxRuntimeEngine

        _, rule = probe_third_party_model(self.generator, lambda graph: OnnxRuntimeEngine(graph, 1))
        return rule

    def build_graph(self, precision: str = "fp32") -> Graph:
        """Return the compiler's graph. Raise ModelError if it has no kernels in `precision`."""
        if isinstance(self.generator, ThirdPartyModel):
            self.require_fp32(precision)
            return import_model(self.generator, "use i2i-export onnx or web").graph
        if not isinstance(self.generator, Generator):
            raise ModelError(
                "a model with dense layers has no fused kernels", "use i2i-export onnx"
            )
        return build_graph(self.generator)

    def require_fp32(self, precision: str) -> None:
        """Raise if this is a third-party graph, whose feature maps could overflow `precision`."""
        if isinstance(self.generator, ThirdPartyModel) and precision != "fp32":
            cause = f"{self.generator.name} {self.generator.description}"
            raise ModelError(f"{cause}, so it is not converted to {precision}", "use fp32")

    def build_web_model(self, name: str) -> OnnxModel:
        """Return a graph for WebGPU, from `picture` to `translation`: float32 NCHW in [0, 1]."""
        if isinstance(model := self.generator, ThirdPartyModel):
            imported = try_import_model(model)
            return rebuild_graph(model, imported.primitive_graph) if imported else wrap_graph(model)
        # WebGPU lacks Selu.
        return build_model(name, model, info=self.info, selu_as_elu=True)


def load_source(
    name: str, direction: str = "a2b", pixel_range: str | None = None, layout: str | None = None
) -> ExportSource:
    """`pixel_range` and `layout` apply to a third-party ONNX file."""
    loaded = load_network(name, direction, pixel_range, layout)
    if isinstance(loaded, ThirdPartyModel):
        return ExportSource(loaded, _open_third_party_reference(loaded), loaded.info)
    reference: Engine
    if loaded.stored_graph:
        reference = open_reference(loaded.stored_graph)
    elif find_spec("torch") or not isinstance(loaded.generator, Generator):
        from i2i.network.checkpoint import build_network
        from i2i.network.engine import wrap_network_as_engine

        reference = wrap_network_as_engine(build_network(loaded))
    else:
        # Without its info, the model runs at the size that it is given, as an export does.
        reference = Translator(build_model(name, loaded.generator), "fused")
    return ExportSource(loaded.generator, reference, loaded.info)


def _open_third_party_reference(model: ThirdPartyModel) -> Engine:
    """Opening any engine checks the pixel range, and opening the fused one checks the import."""
    imported = try_import_model(model) if has_onnx_runtime() else None
    if has_onnx_runtime() and not (imported and imported.constant_size):
        return open_reference(model)
    fused = open_engine("fused", model, count_usable_cpus(), "fp32").translate
    if not imported:
        return fused
    # ONNX Runtime would resize each image for the file's own graph, whereas an export does not.
    rebuilt = rebuild_graph(model, imported.primitive_graph)
    return imported.size_rule.wrap_engine(open_reference(rebuilt))
