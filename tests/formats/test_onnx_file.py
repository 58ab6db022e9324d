"""Writing and parsing our ONNX files."""

import json

import numpy as np
import onnx
import pytest
import reference
from cli_runner import call_cli
from support import GRAPH_ENGINE, assert_cli_error, compute_max_abs_error, needs_fused

from i2i import EngineError, ModelError, Translator
from i2i.bundled import list_bundled_models
from i2i.formats.loading import load_model
from i2i.formats.models import GeneratorModel, GraphOnlyModel
from i2i.formats.onnx_builder import build_model
from i2i.formats.onnx_file import parse_model
from i2i.formats.records import serialize_layers
from i2i.model.direction import Direction
from i2i.model.info import ModelInfo


def test_model_runs_on_stock_onnx_runtime(network, make_random_image):
    onnxruntime = pytest.importorskip("onnxruntime")
    model = build_model("test", network.fold_weights())
    proto = onnx.load_model_from_string(model.onnx_bytes)
    onnx.checker.check_model(proto, full_check=True)
    assert {node.domain for node in proto.graph.node} == {""}
    batch = make_random_image(3, 13, 18)
    planes = (batch / 255).astype(np.float32).transpose(0, 3, 1, 2)
    (results,) = onnxruntime.InferenceSession(model.onnx_bytes).run(None, {"picture": planes})
    for actual, pixels in zip(255 * results.transpose(0, 2, 3, 1), batch, strict=True):
        assert compute_max_abs_error(actual, reference.translate(model.generator, pixels)) < 0.1


def test_generator_round_trips_through_onnx(network):
    generator = network.fold_weights()
    actual = build_model("test", generator).generator
    assert actual.layers == generator.layers
    np.testing.assert_equal(actual.weights, generator.weights)


def test_selu_as_elu_matches_reference(network, make_random_image):
    model = build_model("test", network.fold_weights(), selu_as_elu=True)
    pixels = make_random_image(13, 18)
    assert b"Selu" not in model.onnx_bytes
    expected = reference.translate(model.generator, pixels)
    assert compute_max_abs_error(Translator(model, GRAPH_ENGINE)(pixels), expected) < 0.6


def test_bundled_models_are_small_and_have_cards():
    styles = {"cartoon", "starry-night", "udnie", "vangogh", "wave"}
    expected = dict.fromkeys(styles, "style") | dict.fromkeys(
        ["apple2orange", "horse2zebra"], "subject"
    )
    assert {name: load_model(name).info.kind for name in list_bundled_models()} == expected
    assert sum(path.stat().st_size for path in list_bundled_models().values()) < 12_000_000
    for path in list_bundled_models().values():
        assert "i2i-train" in path.with_suffix(".md").read_text()


def test_metadata_has_the_documented_keys():
    generator = load_model("vangogh").generator
    model = build_model("test", generator, info=ModelInfo(direction=Direction("b2a", swap=True)))
    proto = onnx.load_model_from_string(model.onnx_bytes)
    actual = {entry.key: entry.value for entry in proto.metadata_props}
    assert actual.pop("i2i.layers") and actual.pop("i2i.sha256")
    assert json.loads(actual.pop("i2i.info")).items() >= {"direction": "b2a", "swap": True}.items()
    assert actual == {"i2i.format": "2"}
    assert (proto.graph.input[0].name, proto.graph.output[0].name) == ("picture", "translation")


def change_weight(proto):
    bias = next(tensor for tensor in proto.graph.initializer if tensor.name == "layer13.bias")
    bias.raw_data = np.full(12, 0.3, np.float32).tobytes()


def change_node(proto):
    next(node for node in proto.graph.node if node.op_type == "Relu").op_type = "Abs"


@needs_fused
@pytest.mark.parametrize("edit", [change_weight, change_node])
def test_edited_graph_runs_on_graph_engine(model_path, tmp_path, make_random_image, edit):
    proto = onnx.load(model_path)
    edit(proto)
    onnx.save(proto, edited := tmp_path / "edited.onnx")
    translate, pixels = Translator(edited), make_random_image(20, 20)
    assert translate.engine == GRAPH_ENGINE
    assert compute_max_abs_error(translate(pixels), Translator(model_path)(pixels)) > 10
    with pytest.raises(EngineError, match="edited"):
        Translator(edited, "fused")


def serialize_with_metadata(path, **changes):
    proto = onnx.load(path)
    metadata = {entry.key: entry.value for entry in proto.metadata_props}
    onnx.helper.set_model_props(proto, metadata | changes)
    return proto.SerializeToString()


def test_edited_records_are_ignored(model_path):
    records = serialize_layers(load_model(model_path).layers)
    records = [record | {"activation": "selu"} for record in records]
    data = serialize_with_metadata(model_path, **{"i2i.layers": json.dumps(records)})
    assert isinstance(parse_model("m", data), GraphOnlyModel)


def test_unrelated_metadata_keeps_generator(model_path):
    data = serialize_with_metadata(model_path, author="someone")
    assert isinstance(parse_model("m", data), GeneratorModel)


def test_newer_format_version_is_rejected(model_path):
    with pytest.raises(ModelError, match="upgrade"):
        parse_model("m", serialize_with_metadata(model_path, **{"i2i.format": "4"}))


def test_truncated_file_is_rejected_at_any_length(model_path):
    data = model_path.read_bytes()
    random_lengths = np.random.default_rng(0).integers(len(data), size=50)
    for length in [*range(20), *random_lengths, *range(len(data) - 200, len(data))]:
        with pytest.raises(ModelError, match="truncated"):
            parse_model("m", data[:length])


@pytest.mark.parametrize(
    ("name", "contents", "cause"),
    [
        ("absent.onnx", None, "no model file"),
        ("text.onnx", b"version https://git-lfs.github.com/spec/v1\n", "not an ONNX file"),
        ("empty.onnx", onnx.ModelProto(ir_version=8).SerializeToString(), "not an i2i model"),
        ("truncated.pt", b"PK\x03\x04", "truncated"),
    ],
)
def test_invalid_model_is_reported_in_one_line(tmp_path, name, contents, cause):
    if contents:
        (tmp_path / name).write_bytes(contents)
    assert_cli_error(call_cli("run", "--sample", "-o", "out", "-m", name, cwd=tmp_path), cause)
    assert not (tmp_path / "out").exists()
