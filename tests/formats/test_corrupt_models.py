"""Corrupt checkpoints and model files are rejected in one line, in bounded memory."""

import os
import subprocess
import sys
from pathlib import Path

import onnx
import pytest
import third_party
import torch
from support import make_random_network

from i2i import ModelError, Translator
from i2i.formats.onnx_builder import build_model
from i2i.formats.records import serialize_layers
from i2i.formats.tensorrt_archive import Profile, TensorRtPlan, TensorRtTarget, write_engine_file
from i2i.model.architectures import build_edge
from i2i.model.autoencoder import AutoencoderShape
from i2i.model.direction import Direction
from i2i.model.info import ModelInfo
from i2i.model.layers import Layer
from i2i.network.autoencoder import AutoencoderNetwork
from i2i.network.checkpoint import build_ema_generator, load_checkpoint, serialize_structure

needs_memory_cap = pytest.mark.skipif(sys.platform != "linux", reason="it needs RLIMIT_AS")


def save_minimal_checkpoint(path, layers, state):
    contents = {"i2i_checkpoint": 2, "layers": layers, "generators": {"a2b": state}}
    contents |= {"recipe": {"method": "shared-d"}, "folders": [], "step": 1, "seconds": 1.0}
    torch.save(contents | {"method": {}, "optimisers": {}, "history": []}, path)
    return path


def write_fuzz_seeds(directory):
    network = make_random_network(build_edge(4))
    autoencoder = AutoencoderNetwork.from_shape(AutoencoderShape(8, 2, 2, arch="plain"))
    for name, module in (("edge.pt", network), ("autoencoder.pt", autoencoder)):
        save_minimal_checkpoint(directory / name, serialize_structure(module), module.state_dict())
    resnet = third_party.build_resnet(
        norm="batch", blocks=1, blur=(True, True), mobile=True, width=1
    )
    torch.save(resnet.state_dict(), directory / "resnet.pth", _use_new_zipfile_serialization=False)
    torch.save(
        {"G": third_party.build_unet(levels=3, width=1).state_dict()}, directory / "unet.pth"
    )
    info = ModelInfo(kind="subject", training_scale=256, direction=Direction("a2b", True))
    graph = build_model("m", network.fold_weights(), info=info).onnx_bytes
    (directory / "ours.onnx").write_bytes(graph)
    header = '<ir_version: 8, opset_import: ["": 17]> g (float[1,3,h,w] x) => (float[1,3,h,w] y)'
    proto = onnx.parser.parse_model(header + " <float k = {2}> {z = Mul(x, k) y = Tanh(z)}")
    onnx.save(proto, directory / "theirs.onnx")
    profile = Profile((1, 1), (8, 8), (9, 9))
    target = TensorRtTarget("tensorrt", "11", "linux", "gpu")
    write_engine_file(directory / "m.engine", graph, TensorRtPlan(target, profile, "fp32", b"plan"))
    return sorted(directory.iterdir())


def run_python(*arguments):
    environment = {**os.environ, "OPENBLAS_NUM_THREADS": "1"}  # each thread reserves address space
    command = [sys.executable, *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300, env=environment)
    assert result.returncode == 0, result.stderr
    return result.stdout


@needs_memory_cap
def test_fuzzed_files_load_or_raise_model_error(tmp_path):
    fuzzer = Path(__file__).parents[1] / "helpers" / "fuzz_models.py"
    rejected_count = int(run_python(fuzzer, 0, 1400, *write_fuzz_seeds(tmp_path)))
    assert 700 < rejected_count < 1400


@needs_memory_cap
def test_layer_records_are_checked_before_their_weights_are_allocated(tmp_path):
    layers = [Layer(3, 2048), *[Layer(2048, 2048, kernel=9, dirac=True)] * 254, Layer(2048, 3)]
    path = save_minimal_checkpoint(tmp_path / "huge.pt", serialize_layers(layers), {})
    script = f"""
import resource, psutil, pytest, i2i
from pathlib import Path
from i2i.network.checkpoint import build_ema_generator, load_checkpoint
cap_bytes = psutil.Process().memory_info().vms + 2**29
resource.setrlimit(resource.RLIMIT_AS, (cap_bytes, cap_bytes))
path = Path({str(path)!r})
for load in (i2i.Translator, lambda path: build_ema_generator(load_checkpoint(path), "a2b")):
    with pytest.raises(i2i.ModelError, match="blocks.0.conv.weight is missing"):
        load(path)
"""
    run_python("-c", script)


@pytest.mark.parametrize(
    ("version", "cause"),
    [(3, "newer i2i"), (0, "version 0, expected 1 to 2"), ("2", "version '2'")],
)
def test_checkpoint_with_unknown_version_is_rejected(version, cause, tmp_path):
    torch.save({"i2i_checkpoint": version}, path := tmp_path / "a.pt")
    with pytest.raises(ModelError, match=cause):
        load_checkpoint(path)


def test_flipped_weight_bit_is_rejected_by_both_loaders(tmp_path):
    network = make_random_network(build_edge(4))
    path = save_minimal_checkpoint(
        tmp_path / "a.pt", serialize_structure(network), network.state_dict()
    )
    build_ema_generator(load_checkpoint(path), "a2b")
    data = bytearray(path.read_bytes())
    data[data.index(network.blocks[3].bias.numpy().tobytes()) + 3] ^= 0x80
    path.write_bytes(data)
    for load in (Translator, load_checkpoint):
        with pytest.raises(ModelError, match="CRC"):
            load(path)
