"""`--direction` names one generator in eval and export alike, and its scores follow the data."""

import json

import numpy as np
import pytest
import torch
from cli_runner import call_cli
from support import save_image

from i2i import ModelError
from i2i.evaluate.evaluator import load_models
from i2i.export.onnx import export_onnx
from i2i.export.quantization import PrecisionOptions
from i2i.export.sources import load_source
from i2i.formats.loading import load_model


@pytest.fixture(scope="module")
def swapped_path(checkpoint, tmp_path_factory):
    contents = torch.load(checkpoint)
    contents["recipe"]["swap"] = True
    torch.save(contents, path := tmp_path_factory.mktemp("swapped") / "ckpt.pt")
    return str(path)


def export_direction(source, direction, path, precision="fp32"):
    export_onnx(
        load_source(str(source), direction), path, "float32", "auto", PrecisionOptions(precision)
    )
    return str(path)


@pytest.mark.parametrize(
    ("swap", "direction", "expected"),
    [(False, "a2b", "a2b"), (False, "b2a", "b2a"), (True, "a2b", "b2a"), (True, "b2a", "a2b")],
)
def test_eval_and_export_select_the_same_generator(
    swap, direction, expected, checkpoint, swapped_path, tmp_path
):
    source = swapped_path if swap else str(checkpoint)
    exported = export_direction(source, direction, tmp_path / "m.onnx")
    (from_checkpoint, from_file), actual = load_models([source, exported], direction, 1)
    assert actual == expected and from_checkpoint.onnx_bytes == from_file.onnx_bytes
    assert load_models([exported], None, 1)[1] == expected
    assert load_models([exported], direction, 2)[1] == expected


def test_direction_survives_a_second_export(swapped_path, tmp_path):
    first = export_direction(swapped_path, "a2b", tmp_path / "m.onnx")
    second = export_direction(first, "a2b", tmp_path / "m.fp16.onnx", "fp16")
    assert load_models([second], None, 1)[1] == "b2a"


def test_beside_checkpoint_follows_the_first_model(checkpoint, swapped_path):
    (_, actual), _ = load_models([swapped_path, str(checkpoint)], None, 1)
    assert actual.onnx_bytes == load_model(checkpoint, direction="b2a").onnx_bytes


def test_eval_rejects_a_file_of_the_other_direction(checkpoint, tmp_path):
    exported = export_direction(checkpoint, "b2a", tmp_path / "m.onnx")
    for direction, directory_count in (("a2b", 1), (None, 2)):
        with pytest.raises(ModelError, match="give --direction b2a"):
            load_models([exported], direction, directory_count)
    with pytest.raises(ModelError, match="opposite direction"):
        load_models([str(checkpoint), exported], None, 1)


def test_model_without_a_recorded_direction_follows_the_option(model_path):
    assert [load_models([str(model_path)], d, 1)[1] for d in (None, "b2a")] == ["a2b", "b2a"]


def test_eval_translates_domain_b_with_the_export_of_a_swapped_run(swapped_path, tmp_path):
    for domain, image_count in (("testA", 3), ("testB", 5)):
        for index in range(image_count):
            save_image(
                tmp_path / domain / f"{index}.png", np.full((32, 32, 3), 40 * index, np.uint8)
            )
    exported = export_direction(swapped_path, "a2b", tmp_path / "m.onnx")
    options = ("--features", "random", "--dino", "none", "--json")
    scores = json.loads(call_cli("eval", exported, tmp_path, *options, check=True).stdout)
    assert (scores["direction"], scores["images"], scores["references"]) == ("b2a", 5, 3)
