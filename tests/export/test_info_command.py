"""`i2i-export info` on each kind of model file, and the options that record info in an export."""

import json
import shutil
from pathlib import Path

import onnx
import pytest
import third_party
import torch
from cli_runner import call_cli
from support import assert_cli_error, make_random_network

from i2i.formats.info_record import encode_embedded_info, serialize_info
from i2i.formats.loading import load_model
from i2i.formats.onnx_builder import build_model
from i2i.formats.tensorrt_archive import Profile, TensorRtPlan, TensorRtTarget, write_engine_file
from i2i.model.direction import Direction
from i2i.model.info import ModelInfo
from i2i.model.layers import Layer

RELEASED = Path(__file__).parents[1] / "formats/0.3.0"
INFO = ModelInfo(
    kind="subject",
    training_scale=16,
    direction=Direction("b2a", swap=True),
    method="shared-d",
    preset="subject",
    reason="only the subjects differ",
    license="CC BY 4.0",
)


def read_description(*arguments):
    return json.loads(call_cli("export", "info", *arguments, "--json", check=True).stdout)


@pytest.fixture
def onnx_path(tmp_path):
    generator = make_random_network([Layer(3, 3, norm=False, add=0)]).fold_weights()
    (path := tmp_path / "m.onnx").write_bytes(build_model("m", generator, info=INFO).onnx_bytes)
    return path


def test_info_prints_every_field(onnx_path):
    lines = call_cli("export", "info", onnx_path, check=True).stdout.splitlines()
    actual = {line[:16].strip(): line[17:] for line in lines}
    assert actual == {
        **{"format": "ONNX", "kind": "subject", "training scale": "16 px on the short edge"},
        **{"method": "shared-d", "preset": "subject", "chosen because": INFO.reason},
        **{"license": "CC BY 4.0", "input channels": "3", "output channels": "3"},
        **{"direction": "b2a", "swap": "yes", "precision": "fp32"},
        **{"layers": "1", "weights": "81", "MACs per pixel": "81"},
    }


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("shared-d/ckpt.pt", {"format": "checkpoint", "steps": 20, "generators": ["a2b", "b2a"]}),
        ("sinkhorn/ckpt.pt", {"format": "checkpoint", "method": "sinkhorn"}),
        ("shared-d/ckpt.onnx", {"format": "ONNX", "kind": "unknown", "training_scale": None}),
        ("shared-d/ckpt.int8.onnx", {"format": "ONNX", "precision": "int8"}),
        ("shared-d/libmodel.so", {"format": "native library", "license": ""}),
        ("shared-d", {"format": "native library"}),
    ],
)
def test_info_describes_released_files(name, expected):
    assert read_description(RELEASED / name).items() >= expected.items()


def test_info_describes_engine_file_library_and_site(onnx_path, tmp_path):
    target = TensorRtTarget("tensorrt", "11", "linux", "gpu\x1b[2J")
    plan = TensorRtPlan(target, Profile((1, 1), (8, 8), (9, 9)), "fp32", b"plan")
    write_engine_file(tmp_path / "m.engine", onnx_path.read_bytes(), plan)
    (tmp_path / "m.dll").write_bytes(b"MZ i2i_library" + encode_embedded_info(INFO))
    (tmp_path / "i2i.json").write_text(json.dumps({"info": serialize_info(INFO)}))
    for name in ("m.engine", "m.dll", "."):
        assert read_description(tmp_path / name).items() >= serialize_info(INFO).items()
    text = call_cli("export", "info", tmp_path / "m.engine").stdout
    assert "1x1 to 9x9" in text and "\x1b" not in text


def test_info_describes_third_party_files(tmp_path):
    network = third_party.build_resnet(channels=(1, 3))
    torch.save(network.state_dict(), tmp_path / "G.pth")
    expected = {"format": "third-party checkpoint", "input_channels": 1, "output_channels": 3}
    assert read_description(tmp_path / "G.pth").items() >= expected.items()
    header = '<ir_version: 8, opset_import: ["": 17]> g (float[1,3,h,w] x) => (float[1,3,h,w] y)'
    onnx.save(onnx.parser.parse_model(header + " {y = Relu(x)}"), path := tmp_path / "m.onnx")
    expected = {"format": "third-party ONNX", "range": None, "layout": "nchw"}
    assert read_description(path).items() >= expected.items()
    assert read_description(path, "--range", "0..255")["range"] == "0..255:0..255"


@pytest.mark.parametrize(
    ("name", "contents", "cause"),
    [
        ("m.onnx", b"", "truncated"),
        ("m.so", b"\x7fELF", "not an i2i library"),
        ("m.so", b"i2i_library" + encode_embedded_info(INFO)[:-9], "model info"),
        ("i2i.json", b"[]", "corrupt"),
        ("i2i.json", b'{"info": {"kind": 1}}', "kind=1"),
        ("notes.txt", b"", "no exported site"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_info_rejects_invalid_file(name, contents, cause, tmp_path):
    (path := tmp_path / name).write_bytes(contents)
    assert_cli_error(call_cli("export", "info", path if name == "m.onnx" else tmp_path), cause)


@pytest.mark.parametrize("options", [(), ("--precision", "fp16", "--pixels", "uint8")])
def test_export_keeps_info_and_applies_changes(options, onnx_path, tmp_path):
    arguments = (onnx_path, "-o", tmp_path / "new.onnx", *options, "--license", "© Zoë")
    call_cli("export", "onnx", *arguments, "--training-scale", 24, check=True)
    actual = serialize_info(load_model(tmp_path / "new.onnx").info)
    assert actual == serialize_info(INFO) | {"license": "© Zoë", "training_scale": 24}


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (("--kind", "subject"), "needs its training scale"),
        (("--training-scale", 0), "training_scale=0"),
        (("--license", "a\nb"), "license is not one line"),
    ],
)
def test_export_rejects_invalid_info(options, cause, tmp_path):
    source = shutil.copy(RELEASED / "shared-d/ckpt.onnx", tmp_path)
    result = call_cli("export", "onnx", source, "-o", tmp_path / "new.onnx", *options)
    assert_cli_error(result, cause)
    assert not (tmp_path / "new.onnx").exists()
