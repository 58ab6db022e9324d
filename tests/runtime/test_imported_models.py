"""Third-party ONNX files on the fused engine, as exports and as teachers."""

import functools
import logging

import numpy as np
import pytest
import torch
from cli_runner import call_cli
from random_graphs import GraphBuilder
from style_networks import AnimeGan, build_fast_neural_style, create_network, export_network
from support import (
    assert_cli_error,
    compute_max_abs_error,
    needs_fused,
    needs_onnx_runtime,
    save_image,
)

from i2i import EngineError, ModelError, Translator
from i2i.compiler.importer import spatial
from i2i.export.sources import load_source
from i2i.runtime.engines.fused import imported
from i2i.runtime.parity import check_fp32_export, open_reference, read_sample_photo

pytestmark = needs_fused
build_style = functools.partial(build_fast_neural_style, 2, 1)
build_anime = functools.partial(AnimeGan, 2, 2)


@pytest.fixture(scope="module")
def style_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("style") / "theirs.onnx"
    path.write_bytes(export_network(build_style, 9, (32, 32)))
    return path


def save_graph(path, emit_nodes, **options):
    builder = GraphBuilder(opset=13)
    path.write_bytes(builder.serialize(emit_nodes(builder.emit), **options))
    return path


def emit_max_pool(emit):
    return emit("MaxPool", "x", kernel_shape=[3, 3], pads=[1] * 4)


def emit_resizes_to_constant_sizes(emit):
    x = emit("Resize", "x", "", "", [1, 3, 20, 24], mode="linear")
    return emit("Resize", x, "", "", [1, 3, 40, 48], mode="linear")


@pytest.mark.parametrize(
    ("build_network", "pixel_range", "options"),
    [
        (build_style, (0, 255), {"opset": 9, "size": (32, 32)}),
        (build_style, (0, 255), {"opset": 17}),
        (build_anime, (-1, 1), {"opset": 11, "size": (32, 40)}),
        (
            functools.partial(build_anime, like_tensorflow=True),
            (-1, 1),
            {"opset": 18, "channels_last": True},
        ),
    ],
)
def test_fused_engine_matches_source_network_at_any_size(
    build_network, pixel_range, options, tmp_path
):
    (path := tmp_path / "theirs.onnx").write_bytes(export_network(build_network, **options))
    (low, high), photo = pixel_range, read_sample_photo((61, 46))
    translator = Translator(path, pixel_range=f"{low}..{high}")
    feed = torch.tensor(np.pad(photo, [(0, 2), (0, 3), (0, 0)], "edge"))[None] / 255
    axes = (1, 1) if "channels_last" in options else (3, 1)
    output = create_network(build_network)(feed.movedim(*axes) * (high - low) + low)
    expected = (output.movedim(*axes[::-1])[0, :46, :61].clamp(low, high) - low) / (high - low)
    assert translator.engine == "fused"
    assert compute_max_abs_error(translator(photo), expected * 255) < 0.6


@needs_onnx_runtime
def test_run_falls_back_with_one_line_that_names_operator(tmp_path, make_random_image):
    path = save_graph(tmp_path / "m.onnx", emit_max_pool)
    image_path = save_image(tmp_path / "in.png", make_random_image(40, 40))
    arguments = ("run", image_path, "-o", tmp_path / "out.png", "-m", path, "--range", "0..1")
    assert_cli_error(call_cli(*arguments, "--engine", "fused"), "the operator 'MaxPool'")
    assert call_cli(*arguments, check=True).stderr.count("MaxPool") == 1


@needs_onnx_runtime
def test_wrong_import_fails_its_check_and_falls_back(tmp_path, monkeypatch, caplog):
    path = save_graph(tmp_path / "m.onnx", emit_resizes_to_constant_sizes, shape=(1, 3, 40, 48))
    assert Translator(path, pixel_range="0..1").engine == "fused"
    monkeypatch.setattr(spatial, "_read_sampling", lambda _: spatial.Sampling("asymmetric", None))
    with caplog.at_level(logging.INFO, "i2i"):
        assert Translator(path, pixel_range="0..1").engine == "onnxruntime"
    assert "failed its check" in caplog.text


def test_fused_engine_checks_range_without_onnx_runtime(style_path, tmp_path, monkeypatch):
    monkeypatch.setattr(imported, "has_onnx_runtime", lambda: False)
    assert Translator(style_path, pixel_range="0..255").engine == "fused"
    with pytest.raises(ModelError, match=r"to 1\d\d, which does not fit 0\.\.1"):
        Translator(style_path, pixel_range="0..1")
    identity_path = save_graph(tmp_path / "identity.onnx", lambda emit: emit("Identity", "x"))
    with pytest.raises(ModelError, match=r"does not fit 0\.\.255"):
        Translator(identity_path, pixel_range="0..1:0..255")
    with pytest.raises(EngineError, match=r"'MaxPool'.*pip install onnxruntime"):
        Translator(save_graph(tmp_path / "m.onnx", emit_max_pool), "fused", pixel_range="0..1")


def test_onnx_export_records_range_and_layout(style_path, tmp_path):
    photo, path = read_sample_photo((48, 40)), tmp_path / "ours.onnx"
    arguments = ("export", "onnx", style_path, "-o", path)
    assert_cli_error(call_cli(*arguments), "declares no range")
    arguments += ("--range", "0..255", "--layout", "nchw-bgr")
    assert_cli_error(call_cli(*arguments, "--precision", "fp16"), "not converted to fp16")
    call_cli(*arguments, "--license", "MIT", check=True)
    translator = Translator(path)
    expected = Translator(style_path, pixel_range="0..255")(photo, bgr=True)
    assert (translator.engine, translator.model.info.license) == ("fused", "MIT")
    assert compute_max_abs_error(translator(photo), expected) <= 1


def test_native_export_matches_fused_engine(tmp_path):
    path = save_graph(tmp_path / "m.onnx", emit_resizes_to_constant_sizes, shape=(1, 3, 40, 48))
    call_cli("export", "native", path, "-o", tmp_path / "c", "--range", "-1..1", check=True)
    (library_path,) = (
        p for p in (tmp_path / "c").iterdir() if p.suffix in (".so", ".dylib", ".dll")
    )
    library, fused = Translator(library_path, "native"), Translator(path, pixel_range="-1..1")
    for photo in map(read_sample_photo, [(1, 1), (75, 53)]):
        assert np.array_equal(library(photo), fused(photo))


@needs_onnx_runtime
@pytest.mark.parametrize(
    "emit_nodes",
    [
        emit_max_pool,
        emit_resizes_to_constant_sizes,
        lambda emit: emit("Mul", "x", np.linspace(0, 1, 48)),  # it takes one size only
    ],
)
def test_web_model_matches_source(emit_nodes, tmp_path):
    path = save_graph(tmp_path / "m.onnx", emit_nodes, shape=(1, 3, 40, 48))
    source = load_source(str(path), pixel_range="-1..1", layout="nchw-bgr")
    engine = source.web_size_rule.wrap_engine(open_reference(source.build_web_model("m")))
    assert check_fp32_export(engine, source.reference) <= 1


def test_distill_takes_third_party_teacher(style_path, data, tmp_path):
    arguments = ("train", data, "--method", "distill", "--teacher", style_path, "--steps", 2)
    arguments += ("--features", "none", "--width", 4, "--size", 32, "--out", tmp_path / "run")
    result = call_cli(*arguments)
    assert result.returncode == 1 and "--set teacher_range=0..1" in result.stderr
    call_cli(*arguments, "--set", "teacher_range=0..255", check=True)
    assert Translator(tmp_path / "run" / "ckpt.pt").model.info.method == "distill"
