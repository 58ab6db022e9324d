"""Check an install with no extras, in the current directory."""

import json
import subprocess
from importlib.util import find_spec
from pathlib import Path

import numpy as np

import i2i

CHECKPOINT_PATH = Path(__file__).resolve().parents[1] / "tests/formats/2/ckpt.pt"

assert not find_spec("torch"), "torch was installed"
report = json.loads(subprocess.check_output(["i2i-run", "--sample", "-o", "painted", "--json"]))
assert (report["engine"], report["written"]) == ("fused", 3), report
subprocess.run(["i2i-export", "onnx", CHECKPOINT_PATH, "-o", "model.onnx"], check=True)
frame = np.zeros((9, 9, 3), np.uint8)
assert i2i.Translator("model.onnx").stream()(frame).shape == frame.shape
