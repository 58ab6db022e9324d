"""The cuda engine: its guard against the real GPU wheel, and its binding on the CPU provider."""

import os
import subprocess
import sys

import pytest
import reference
from fake_nvidia import (
    HAS_REAL_DRIVER,
    FakeDriver,
    fake_driver_presence,
    get_side_package_directory,
    upload_to_fake_gpu,
)
from support import assert_cli_error, compute_max_abs_error

from i2i import EngineError, Translator
from i2i.formats.loading import load_model

ort = pytest.importorskip("onnxruntime")
cuda_engine = pytest.importorskip("i2i.runtime.engines.nvidia.cuda_engine")

FAKE_DRIVER_SCRIPT = """
import types, onnxruntime
from i2i.runtime.engines import nvidia
assert "CUDAExecutionProvider" in onnxruntime.get_available_providers()
nvidia.ctypes = types.SimpleNamespace(CDLL=str)  # a driver, with no GPU behind it
from i2i.cli.run import main; main()
"""


@pytest.mark.skipif(HAS_REAL_DRIVER, reason="needs a machine without a GPU")
def test_gpu_wheel_never_falls_back_to_cpu(tmp_path):
    paths = [get_side_package_directory("onnxruntime-gpu"), os.environ.get("PYTHONPATH", "")]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths), "CUDA_VISIBLE_DEVICES": "0"}
    command = [
        sys.executable,
        "-c",
        FAKE_DRIVER_SCRIPT,
        "--sample",
        "-o",
        "out",
        "--engine",
        "cuda",
        "--json",
    ]
    result = subprocess.run(command, env=environment, cwd=tmp_path, capture_output=True, text=True)
    assert_cli_error(result, "ONNX Runtime cannot use the GPU")
    assert not result.stdout and not (tmp_path / "out").exists()


@pytest.mark.skipif(cuda_engine.PROVIDER in ort.get_available_providers(), reason="the GPU wheel")
@pytest.mark.parametrize(("has_both_wheels", "cause"), [(False, "needs"), (True, "hides")])
def test_cpu_wheel_error_gives_reinstall_command(monkeypatch, tmp_path, has_both_wheels, cause):
    fake_driver_presence(monkeypatch)
    if has_both_wheels:
        (tmp_path / "onnxruntime_gpu-1.0.dist-info").mkdir()
        monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(EngineError, match=f"{cause} onnxruntime-gpu; run pip uninstall"):
        Translator(engine="cuda")


@pytest.fixture
def cpu_as_gpu(monkeypatch):
    """Real sessions and bindings, with only the device's name changed."""
    fake_driver_presence(monkeypatch)
    monkeypatch.setattr(cuda_engine, "PROVIDER", "CPUExecutionProvider")
    monkeypatch.setattr(cuda_engine, "_DEVICE", "cpu")


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_bound_buffers_follow_changing_images_and_sizes(
    cpu_as_gpu, model_path, make_random_image, precision
):
    translate, generator = (
        Translator(model_path, "cuda", precision),
        load_model(model_path).generator,
    )
    images = [make_random_image(*size) for size in [(9, 14), (9, 14), (30, 7), (9, 14)]]
    for pixels, result in zip(images, list(map(translate, images)), strict=True):
        assert compute_max_abs_error(result, reference.translate(generator, pixels)) < 1


def test_cuda_arrays_are_bound_in_place(cpu_as_gpu, model_path, make_random_image):
    translate, batch = Translator(model_path, "cuda"), make_random_image(3, 9, 14)
    actual = translate(upload_to_fake_gpu(FakeDriver(), batch))
    assert compute_max_abs_error(actual.values, translate(batch)) == 0


def test_operators_assigned_to_cpu_are_listed(model_path):
    options = ort.SessionOptions()
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    session = ort.InferenceSession(model_path, options, providers=["CPUExecutionProvider"])
    assert "InstanceNormalization" in cuda_engine._list_cpu_operators(session)
