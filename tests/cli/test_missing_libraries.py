"""Python 3.15 has no ONNX Runtime, and a bare server lacks OpenCV's window libraries."""

import io
from pathlib import Path

import av
import numpy as np
import onnx
import pytest
import reference
from PIL import Image
from support import assert_cli_error, compute_max_abs_error, run_cli, run_cli_without

from i2i.formats.loading import load_model
from i2i.formats.onnx_builder import build_model
from i2i.runtime.engines.onnx_reference import create_engine

FORMATS = Path(__file__).parents[1] / "formats"


def run_without_onnx_runtime(*arguments):
    return run_cli_without(["onnxruntime"], *arguments)


@pytest.mark.parametrize("pixel_format", ["float32", "uint8"])
def test_numpy_engine_matches_the_reference(network, pixel_format, make_random_image):
    model = build_model("m", network.fold_weights(), pixel_format)
    batch, engine = make_random_image(2, 13, 18), create_engine(model, 1, "fp32")
    for actual, pixels in zip(engine(batch), batch, strict=True):
        assert compute_max_abs_error(actual, reference.translate(model.generator, pixels)) < 0.6


@pytest.mark.parametrize("name", ["2-coded", "2-plain", "3-fp16", "3-int8"])
def test_run_takes_graph_only_files_without_onnx_runtime(name, tmp_path):
    pair = np.asarray(Image.open(FORMATS / name / "before_and_after.png"))
    pixels, expected = np.hsplit(pair, 2)
    Image.fromarray(pixels).save(source := tmp_path / "in.png")
    arguments = (source, "-o", tmp_path / "out.png", "-m", FORMATS / name / "model.onnx")
    assert "on the numpy engine" in run_without_onnx_runtime("run", *arguments).stderr
    tolerance = 3 if name == "3-int8" else 1  # ties in int8 round either way
    assert compute_max_abs_error(Image.open(tmp_path / "out.png"), expected) <= tolerance


@pytest.mark.parametrize(("precision", "expected"), [("fp32", "within"), ("fp16", "PSNR")])
def test_export_is_checked_without_onnx_runtime(precision, expected, tmp_path):
    arguments = (FORMATS / "2/ckpt.pt", "-o", tmp_path / "m.onnx", "--precision", precision)
    result = run_without_onnx_runtime("export", "onnx", *arguments)
    assert result.returncode == 0 and expected in result.stderr, result.stderr
    assert load_model(tmp_path / "m.onnx").precision == precision


def test_features_that_need_onnx_runtime_name_it_in_their_error(tmp_path):
    header = '<ir_version: 8, opset_import: ["": 17]> g (float[1,3,h,w] x) => (float[1,3,h,w] y)'
    onnx.save(
        onnx.parser.parse_model(header + " {y = Erf(x)}"),
        model_path := tmp_path / "third_party.onnx",
    )
    for arguments in (
        ("run", "--sample", "-o", tmp_path / "out", "-m", model_path, "--range", "0..1"),
        ("run", "--sample", "-o", tmp_path / "out", "--engine", "onnxruntime"),
        ("export", "onnx", "vangogh", "-o", tmp_path / "m.onnx", "--precision", "int8"),
    ):
        assert_cli_error(run_without_onnx_runtime(*arguments), "needs ONNX Runtime")


def test_run_translates_images_and_video_without_opencv(tmp_path):
    clip = io.BytesIO()
    with av.open(clip, "w", "matroska") as container:
        stream = container.add_stream("ffv1", 5, width=64, height=48)
        for value in (0, 100, 200):
            frame = av.VideoFrame.from_ndarray(np.full((48, 64, 3), value, np.uint8))
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    for name in ("a.mkv", "b.mkv"):
        (tmp_path / name).write_bytes(clip.getvalue())
    arguments = ("--sample", tmp_path / "a.mkv", tmp_path / "b.mkv", "-o", tmp_path / "out")
    result = run_cli_without(["cv2"], "run", *arguments)
    assert result.returncode == 0 and result.stderr.count("without the temporal filter") == 1, (
        result.stderr
    )
    assert len(list((tmp_path / "out").glob("*.jpg"))) == 3
    with av.open(next((tmp_path / "out").glob("a.*"))) as container:
        assert len(list(container.decode(video=0))) == 3
    assert "done before" not in run_cli("run", *arguments, check=True).stderr  # now with OpenCV
