import os
import tempfile

import numpy as np
import pytest
import torch
from cli_runner import call_cli
from support import (
    ARCHITECTURE_WIDTHS,
    make_random_network,
    make_random_resnet,
    write_domains,
)

from i2i.formats.onnx_builder import build_model
from i2i.model.architectures import ARCHITECTURES


def pytest_configure(config):
    """Isolate the tests and their child processes from the network, display and user's caches."""
    cache_root = tempfile.TemporaryDirectory()
    config.add_cleanup(cache_root.cleanup)
    if not hasattr(config, "workerinput"):  # workers inherit it, and so share their kernels
        os.environ["I2I_CACHE_DIR"] = f"{cache_root.name}/i2i"
    os.environ["HF_HOME"] = f"{cache_root.name}/hub"
    os.environ["HF_HUB_OFFLINE"] = os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    os.environ["OMP_NUM_THREADS"] = "1"  # seeded runs depend on the thread count
    torch.set_num_threads(1)
    # CUDA reads this once in a process, so the tests that need a GPU run apart from the rest.
    if not all("test_on_gpu.py" in argument for argument in config.args):
        os.environ["CUDA_VISIBLE_DEVICES"] = "-1"
    for name in (
        "DISPLAY",
        "WAYLAND_DISPLAY",
        "QT_QPA_PLATFORM",
        "HF_HUB_CACHE",
        "I2I_MAX_ISA",
        "I2I_MEMORY_MB",
    ):
        os.environ.pop(name, None)


@pytest.fixture(scope="session", params=ARCHITECTURE_WIDTHS, ids=lambda pair: f"{pair[0]}{pair[1]}")
def network(request):
    name, width = request.param
    return make_random_network(ARCHITECTURES[name].layers(width))


@pytest.fixture(scope="session")
def model_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("model") / "model.onnx"
    generator = make_random_network(ARCHITECTURES["edge"].layers(24)).fold_weights()
    path.write_bytes(build_model("model", generator).onnx_bytes)
    return path


@pytest.fixture(scope="session")
def identity_path(tmp_path_factory):
    """A model whose last layer adds zero to the input image."""
    network = make_random_network(ARCHITECTURES["edge"].layers(24))
    for weight in network.blocks[-1].parameters():
        weight.zero_()
    path = tmp_path_factory.mktemp("model") / "identity.onnx"
    path.write_bytes(build_model("identity", network.fold_weights()).onnx_bytes)
    return path


@pytest.fixture(scope="session")
def features_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("features") / "resnet18.pth"
    torch.save(make_random_resnet().state_dict(), path)
    return path


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    a, b = np.random.default_rng(0).integers(0, 256, (2, 5, 40, 48, 3), np.uint8)
    return write_domains(tmp_path_factory.mktemp("data"), a, b)


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory, data, features_path):
    out = tmp_path_factory.mktemp("run")
    call_cli("train", data, "--out", out, "--steps", 8, "--features", features_path, check=True)
    return out / "ckpt.pt"


@pytest.fixture
def make_random_image():
    random = np.random.default_rng(0)
    return lambda *size: random.integers(0, 256, (*size, 3), np.uint8)
