"""Real engines, from TensorRT-RTX, which parses and builds with no GPU."""

import json
import zipfile

import onnx
import pytest
from export_support import AUTOENCODER_DIRECTORY, write_random_model
from support import assert_cli_error, run_cli, run_cli_without

from i2i import EngineError, ModelError, Translator
from i2i.bundled import SAMPLES_DIRECTORY
from i2i.export import quantization
from i2i.export.quantization import FP32, PrecisionOptions
from i2i.export.tensorrt import BuildOptions, export_tensorrt
from i2i.formats.loading import load_model
from i2i.formats.onnx_builder import build_model
from i2i.model.architectures import ARCHITECTURES

trt = pytest.importorskip("tensorrt_rtx", reason="tensorrt-rtx is not installed")


def make_precision_options(precision):
    """Random weights have no quality to preserve, so there is no PSNR threshold."""
    if precision == "fp32":
        return FP32
    return PrecisionOptions(precision, SAMPLES_DIRECTORY, min_psnr_db=0)


@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8"])
@pytest.mark.parametrize("architecture", [*ARCHITECTURES, "autoencoder"])
def test_export_builds_every_architecture_in_every_precision(
    architecture, precision, tmp_path, monkeypatch
):
    monkeypatch.setattr(quantization, "_CROP_SIZE", 48)
    monkeypatch.setattr("i2i.runtime.parity.EXPORT_SIZES", [(47, 64)])
    source, output_path = AUTOENCODER_DIRECTORY / "ckpt.pt", tmp_path / "m.engine"
    if architecture != "autoencoder":
        source = write_random_model(tmp_path / "m.onnx", ARCHITECTURES[architecture].layers(4))
    options = BuildOptions(make_precision_options(precision))
    plan, psnr_db = export_tensorrt(str(source), "a2b", output_path, options)
    model = load_model(output_path)
    assert model.plan == plan and psnr_db is None
    assert plan.precision == model.precision == precision
    assert plan.data[1:4] == b"trt" and len(plan.data) > 10_000
    graph = onnx.load_from_string(model.graph.onnx_bytes).graph
    # The upsampling is fused, with constant kernels.
    assert not {node.op_type for node in graph.node} & {"Resize", "MatMul"}


@pytest.fixture(scope="module")
def engine_path(tmp_path_factory):
    directory = tmp_path_factory.mktemp("engine")
    sizes = ("--min-size", "32x16", "--size", "1920x1080")
    arguments = ("export", "tensorrt", "vangogh", "--precision", "fp16", *sizes, "-o", directory)
    result = run_cli_without(["torch"], *arguments)
    assert result.returncode == 0 and "has no GPU" in result.stderr, result.stderr
    return directory / "vangogh.fp16.engine"


def test_engine_file_records_target_and_profile(engine_path):
    record = json.loads(zipfile.ZipFile(engine_path).read("built-for.json"))
    assert record["precision"] == "fp16"
    assert record["target"]["library"] == "tensorrt_rtx"
    assert record["target"]["version"] == trt.__version__
    expected = {"smallest": [32, 16], "usual": [1920, 1080], "largest": [1920, 1280]}
    assert record["profile"] == expected


def test_engine_file_does_not_fall_back_to_cpu(engine_path):
    with pytest.raises(EngineError, match="needs an NVIDIA GPU"):
        Translator(engine_path)


def test_load_model_rejects_corrupt_file_and_raw_plan(engine_path, tmp_path):
    intact, raw_plan = engine_path.read_bytes(), load_model(engine_path).plan.data
    bit_flipped = intact[:9000] + bytes([intact[9000] ^ 1]) + intact[9001:]
    for contents in (b"", intact[:-100], bit_flipped, raw_plan):
        (tmp_path / "m.engine").write_bytes(contents)
        with pytest.raises(ModelError, match="corrupt or is not an i2i engine"):
            load_model(tmp_path / "m.engine")


def test_export_error_quotes_onnx_parser(model_path, tmp_path):
    proto = onnx.load(model_path)
    next(node for node in proto.graph.node if node.op_type == "Relu").op_type = "UnknownOperator"
    onnx.save(proto, tmp_path / "m.onnx")
    result = run_cli("export", "tensorrt", "m.onnx", cwd=tmp_path)
    assert result.returncode == 1 and not (tmp_path / "m.engine").exists()
    last_line = result.stderr.splitlines()[-1]
    assert all(word in last_line for word in ("error:", "UnknownOperator", "Plugin"))


def test_export_keeps_precision_of_fp16_source(model_path, tmp_path):
    source, generator = tmp_path / "m.onnx", load_model(model_path).generator
    source.write_bytes(build_model("m", generator, half=True, constant_kernels=True).onnx_bytes)
    plan, _ = export_tensorrt(str(source), "a2b", tmp_path / "m.engine", BuildOptions(FP32))
    assert plan.precision == "fp16"


def test_export_rejects_size_above_max_size(tmp_path):
    options = BuildOptions(FP32, sizes=(None, (640, 480), (320, 240)))
    with pytest.raises(ModelError, match="--min-size <= --size"):
        export_tensorrt("vangogh", "a2b", tmp_path / "m.engine", options)


def test_export_without_tensorrt_names_extra(tmp_path):
    result = run_cli_without(
        ["tensorrt", "tensorrt_rtx"], "export", "tensorrt", "vangogh", "-o", tmp_path
    )
    assert_cli_error(result, '".[tensorrt-rtx]"')
