"""ONNX files in fp16 and int8, and what a precision means to each engine."""

import re
from dataclasses import replace

import numpy as np
import onnx
import pytest
import reference
from onnx.reference import ReferenceEvaluator
from support import (
    GRAPH_ENGINE,
    assert_cli_error,
    make_random_network,
    needs_onnx_runtime,
    run_cli,
    save_image,
)

from i2i import EngineError, ModelError, Translator
from i2i.bundled import list_sample_images
from i2i.errors import DataError
from i2i.export import quantization
from i2i.export.onnx import export_onnx
from i2i.export.quantization import PrecisionOptions
from i2i.export.sources import load_source
from i2i.formats.loading import load_model
from i2i.formats.onnx_builder import build_model
from i2i.images import read_image, resize_image
from i2i.model.architectures import build_resnet


def compute_psnr_db(actual, expected):
    return 10 * np.log10(255**2 / np.mean((np.asarray(actual, float) - expected) ** 2))


@pytest.fixture(scope="module")
def photo():
    return resize_image(read_image(list_sample_images()[1]).rgb, 61, 42)


@pytest.fixture(scope="module")
def calibration_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("calibration")
    for index, path in enumerate(list_sample_images()):
        for column_step in (1, -1):
            image = read_image(path).rgb[::2, :: 2 * column_step]
            save_image(directory / f"{column_step}-{index}.png", image)
    return directory


@pytest.fixture(scope="module", params=["fp16", pytest.param("int8", marks=needs_onnx_runtime)])
def quantized_export(request, tmp_path_factory, calibration_directory):
    directory, precision = tmp_path_factory.mktemp("export"), request.param
    options = ("--precision", precision, "--calibrate", calibration_directory)
    stderr = run_cli("export", "onnx", "vangogh", *options, cwd=directory, check=True).stderr
    return directory / f"vangogh.{precision}.onnx", precision, stderr


def test_quantized_export_is_smaller_valid_and_accurate(quantized_export, photo):
    path, precision, stderr = quantized_export
    onnx.checker.check_model(path, full_check=True)
    assert path.stat().st_size < 0.65 * len(load_model("vangogh").onnx_bytes)
    min_psnr_db = {"fp16": 40, "int8": 38}[precision]  # min-max calibration would give 37
    assert float(re.search(r"([\d.]+) dB", stderr)[1]) > min_psnr_db
    assert len(stderr.splitlines()) == 2
    expected = reference.translate(load_model("vangogh").generator, photo)
    assert compute_psnr_db(Translator(path, precision=precision)(photo), expected) > min_psnr_db


def test_quantized_file_runs_only_in_its_precision(quantized_export, caplog):
    path, precision, _ = quantized_export
    assert Translator(path).engine == GRAPH_ENGINE
    assert f"runs in {precision}" in caplog.text
    with pytest.raises(EngineError, match=f"holds {precision} weights"):
        Translator(path, precision="int8" if precision == "fp16" else "fp16")
    with pytest.raises(ModelError, match="start from its checkpoint"):
        load_source(str(path))


def test_format_version_is_3_only_for_quantized_files(quantized_export, model_path):
    paths = (quantized_export[0], model_path)
    assert [onnx.load(path).metadata_props[0].value for path in paths] == ["3", "2"]


@pytest.mark.parametrize("precision", ["fp16", "bf16", "int8"])
def test_graph_engine_rejects_fp32_file_in_lower_precision(precision):
    subject = "" if precision == "bf16" else "an fp32 file "  # it runs no file in bf16
    with pytest.raises(EngineError, match=f"does not run {subject}in {precision}"):
        Translator(engine=GRAPH_ENGINE, precision=precision)


def test_fp16_without_gpu_reports_missing_gpu():
    with pytest.raises(EngineError, match=r"fp16 .* needs an NVIDIA GPU"):
        Translator(precision="fp16")


def test_fp16_graph_is_accurate_in_true_fp16_arithmetic(photo):
    """ONNX Runtime widens fp16 on x86, so this uses ONNX's reference evaluator."""
    generator = load_model("vangogh").generator
    model = build_model("m", generator, "uint8", "fused", half=True, constant_kernels=True)
    batch = np.stack([photo, np.zeros_like(photo), np.full_like(photo, 255)])[:, :21, :30]
    (outputs,) = ReferenceEvaluator(model.onnx_bytes).run(None, {"picture": batch})
    for image, actual in zip(batch, outputs, strict=True):
        assert compute_psnr_db(actual, reference.translate(generator, image)) > 40


def test_fp16_graph_keeps_norms_in_fp32(network):
    model = build_model("m", network.fold_weights(), half=True)
    graph = onnx.shape_inference.infer_shapes(model.onnx_bytes, strict_mode=True).graph
    types = {value.name: value.type.tensor_type.elem_type for value in graph.value_info}
    conv_types = {types.get(node.input[0]) for node in graph.node if node.op_type == "Conv"}
    norm_types = {types.get(node.input[0]) for node in graph.node if "Norm" in node.op_type}
    assert (conv_types, norm_types) == ({onnx.TensorProto.FLOAT16}, {onnx.TensorProto.FLOAT})


@pytest.mark.parametrize("half", [False, True])
def test_constant_kernels_match_reference(network, half, make_random_image):
    generator, image = network.fold_weights(), make_random_image(17, 10)
    model = build_model("m", generator, "uint8", "fused", half=half, constant_kernels=True)
    assert b"MatMul" not in model.onnx_bytes and b"Resize" not in model.onnx_bytes
    actual = Translator(model, GRAPH_ENGINE)(image)
    assert compute_psnr_db(actual, reference.translate(generator, image)) > (45 if half else 55)


def test_fp16_model_pads_images_below_min_size(make_random_image):
    generator = make_random_network(build_resnet(2, size=64)).fold_weights()
    model = build_model("m", generator, half=True)
    assert Translator(model)(make_random_image(1, 2)).shape == (1, 2, 3)


@needs_onnx_runtime
def test_int8_validation_excludes_calibration_images(calibration_directory, tmp_path, monkeypatch):
    source, calibrated, validated = load_source("vangogh"), set(), set()
    quantize_to_int8 = quantization._quantize_to_int8

    def record_calibration(proto, layers, images, size):
        calibrated.update(image.tobytes() for image in images)
        return quantize_to_int8(proto, layers, images, size)

    def record_validation(batch):
        validated.update(image.tobytes() for image in batch)
        return source.reference(batch)

    monkeypatch.setattr(quantization, "_quantize_to_int8", record_calibration)
    recording_source = replace(source, reference=record_validation)
    options = PrecisionOptions("int8", calibration_directory)
    export_onnx(recording_source, tmp_path / "m.onnx", "uint8", "auto", options)
    # Two validation images, and two flat frames with and without dither.
    assert (len(calibrated), len(validated)) == (4, 2 + 4) and not calibrated & validated


@needs_onnx_runtime
def test_int8_export_writes_nothing_below_min_psnr(tmp_path):
    """A flat calibration image sets ranges that the validation photo overflows."""
    save_image(tmp_path / "in" / "0.png", read_image(list_sample_images()[0]).rgb)
    save_image(tmp_path / "in" / "1.png", np.full((8, 8, 3), 128, np.uint8))
    options = ("--precision", "int8", "--calibrate", "in")
    assert_cli_error(run_cli("export", "onnx", "vangogh", *options, cwd=tmp_path), "below 30")
    assert [path.name for path in tmp_path.iterdir()] == ["in"]


@pytest.mark.parametrize(
    ("image_count", "cause"), [(None, "--calibrate"), (0, "no readable images"), (1, "at least 2")]
)
@needs_onnx_runtime
def test_int8_export_requires_two_images(tmp_path, make_random_image, image_count, cause):
    for index in range(image_count or 0):
        save_image(tmp_path / f"{index}.png", make_random_image(9, 9))
    options = PrecisionOptions("int8", None if image_count is None else tmp_path)
    with pytest.raises(DataError, match=cause):
        export_onnx(load_source("vangogh"), tmp_path / "m.onnx", "float32", "auto", options)
