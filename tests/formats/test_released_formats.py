"""Files written by each release must open, translate as they did, and resume."""

import json
import platform
import shutil
import sys
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from PIL import Image
from support import ENGINES, compute_max_abs_error

from i2i import Translator
from i2i.formats.loading import load_generator, load_model
from i2i.formats.models import GeneratorModel
from i2i.formats.records import serialize_autoencoder_shape, serialize_layers
from i2i.formats.tensorrt_archive import write_engine_file
from i2i.formats.torch_archive import read_torch_archive
from i2i.train.methods import METHODS
from i2i.train.trainer import Trainer

FIXTURES = Path(__file__).parent
RELEASE = FIXTURES / "0.3.0"
CHECKPOINTS = sorted(FIXTURES.rglob("ckpt.pt"))


def get_fixture_id(path):
    return str(path.relative_to(FIXTURES))


def read_image_pair(path):
    """Return an input image, and the translation that the release made with the model `path`."""
    if path.is_relative_to(RELEASE):
        paths = (RELEASE / "input.png", f"{path}.expected.png")
        return [np.asarray(Image.open(image_path)) for image_path in paths]
    return np.hsplit(np.asarray(Image.open(path.with_name("before_and_after.png"))), 2)


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize(
    "path", [*CHECKPOINTS, *sorted(FIXTURES.rglob("*.onnx"))], ids=get_fixture_id
)
def test_released_model_translates_as_before(path, engine):
    (image, expected), model = read_image_pair(path), load_model(path)
    assert compute_max_abs_error(image, expected) > 3
    is_graph_only = model.precision != "fp32" or "dense layers" in model.description
    assert isinstance(model, GeneratorModel) != is_graph_only
    actual = Translator(model, "auto" if is_graph_only and engine == "fused" else engine)(image)
    # An int8 graph rounds each feature map, and CPUs differ in how they round a tie.
    assert compute_max_abs_error(actual, expected) <= (3 if model.precision == "int8" else 1)


@pytest.mark.skipif(
    (sys.platform, platform.machine()) != ("linux", "x86_64"), reason="built for Linux on x86-64"
)
def test_released_library_translates_as_before():
    image, expected = read_image_pair(path := RELEASE / "shared-d/libmodel.so")
    assert compute_max_abs_error(Translator(path, "native")(image), expected) <= 1


@pytest.mark.parametrize("path", CHECKPOINTS, ids=get_fixture_id)
def test_released_checkpoint_resumes(path, tmp_path, data):
    shutil.copy(path, tmp_path)
    saved = read_torch_archive(path)
    overrides = {"steps": saved["step"] + 1}
    if "teacher" in saved["recipe"]:
        overrides["teacher"] = str(RELEASE / "shared-d/ckpt.onnx")
    trainer = Trainer.resume(tmp_path, [data], overrides, torch.device("cpu"))
    assert trainer.step == saved["step"] > 0
    for name, optimizer in trainer.optimizers.items():
        assert len(optimizer.state) == len(saved["optimisers"][name]["state"]) > 0
    trainer.train()
    assert trainer.step == saved["step"] + 1


def test_fixtures_cover_every_released_method():
    actual = {read_torch_archive(path)["recipe"]["method"] for path in RELEASE.glob("*/ckpt.pt")}
    assert len(actual) == 8 and actual <= METHODS.keys()


def test_layer_records_serialize_as_released():
    path = RELEASE / "shared-d/ckpt.onnx"
    expected = {entry.key: entry.value for entry in onnx.load(path).metadata_props}["i2i.layers"]
    assert json.dumps(serialize_layers(load_model(path).layers)) == expected


def test_autoencoder_shape_serializes_as_released():
    loaded = load_generator(RELEASE / "aligned-vae/ckpt.pt")
    assert serialize_autoencoder_shape(loaded.generator.shape) == loaded.checkpoint["layers"]


def test_engine_file_serializes_as_released(tmp_path):
    model = load_model(released_path := FIXTURES / "3-fp16/model.engine")
    write_engine_file(tmp_path / "m.engine", model.graph.onnx_bytes, model.plan)
    with (
        zipfile.ZipFile(tmp_path / "m.engine") as actual,
        zipfile.ZipFile(released_path) as expected,
    ):
        assert actual.namelist() == expected.namelist()
        assert all(actual.read(name) == expected.read(name) for name in expected.namelist())
