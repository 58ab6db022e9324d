"""`ModelInfo` in each kind of file, and what is derived for older files."""

import json
from dataclasses import replace
from pathlib import Path

import onnx
import pytest
import torch

from i2i.errors import ModelError
from i2i.formats.info_record import (
    derive_info,
    encode_embedded_info,
    find_embedded_info,
    parse_info,
    serialize_info,
)
from i2i.formats.loading import load_model
from i2i.formats.models import GeneratorModel
from i2i.formats.onnx_file import parse_model, replace_info
from i2i.model.direction import Direction
from i2i.model.info import ModelInfo

RELEASED = Path(__file__).parent / "0.3.0"
INFO = ModelInfo(
    kind="subject",
    training_scale=200,
    direction=Direction("b2a", swap=True),
    method="shared-d",
    preset="subject",
    reason='the domains differ in one "subject"',
    license="© Zoë, CC BY 4.0",
)


def test_info_survives_json():
    expected = replace(INFO, input_channels=1)
    assert parse_info("m", json.dumps(serialize_info(expected))) == expected


def test_info_ignores_keys_of_later_releases():
    assert parse_info("m", {**serialize_info(INFO), "author": "x"}) == INFO


@pytest.mark.parametrize(
    "record",
    [
        *("{", "[]", "[" * 100_000, b"\xff", None),
        *({"kind": kind} for kind in ("photo", None, [])),
        *({"training_scale": scale} for scale in (0, -256, 256.0, True, "256", 2**40)),
        *({"license": text} for text in (None, 1, "a\nb", "\x1b[2J", "\ud800", "x" * 2001)),
        *({"output_channels": count} for count in (2, True, 3.0)),
        {"direction": "c2d"},
        {"direction": "a2b", "swap": 1},
    ],
    ids=lambda record: ascii(record)[:30],
)
def test_info_rejects_invalid_record(record):
    with pytest.raises(ModelError, match=r"model info in m\.onnx is corrupt"):
        parse_info("m.onnx", record)


def test_replace_info_keeps_graph_and_generator():
    original = (RELEASED / "shared-d/ckpt.onnx").read_bytes()
    assert parse_model("m", original).info == ModelInfo()
    actual = parse_model("m", replace_info(replace_info(original, ModelInfo(kind="tone")), INFO))
    assert isinstance(actual, GeneratorModel) and actual.info == INFO
    onnx.checker.check_model(proto := onnx.load_model_from_string(actual.onnx_bytes))
    assert proto.graph == onnx.load_model_from_string(original).graph


def test_onnx_file_with_only_direction_keys_keeps_direction():
    proto = onnx.load(RELEASED / "shared-d/ckpt.onnx")
    proto.metadata_props.add(key="i2i.direction", value="b2a")
    proto.metadata_props.add(key="i2i.swap", value="true")
    actual = parse_model("m", proto.SerializeToString()).info
    assert actual == ModelInfo(direction=Direction("b2a", swap=True))


def test_checkpoint_info_is_validated_and_gets_direction(tmp_path):
    contents = torch.load(RELEASED / "shared-d/ckpt.pt")
    torch.save(contents | {"info": serialize_info(INFO)}, path := tmp_path / "ckpt.pt")
    assert load_model(path).info == replace(INFO, direction=Direction("a2b", swap=False))
    torch.save(contents | {"info": {"kind": "photo"}}, path)
    with pytest.raises(ModelError, match="kind='photo'"):
        load_model(path)


def test_released_checkpoint_info_is_derived_from_recipe():
    recipe = torch.load(path := RELEASED / "cyclegan/ckpt.pt")["recipe"]
    assert load_model(path).info == ModelInfo(
        training_scale=round(recipe["size"] * recipe["max_zoom"]),
        direction=Direction("a2b", swap=False),
        method="cyclegan",
        preset=recipe["preset"],
    )


@pytest.mark.parametrize(
    ("changes", "kind", "scale"),
    [
        ({"preset": "subject"}, "subject", 256),
        ({"preset": "style", "min_zoom": 2.5}, "style", 320),
        ({"preset": "default"}, "unknown", 256),
        ({"preset": "subject", "method": "distill"}, "unknown", 256),
        ({"preset": [], "size": "128"}, "unknown", None),
        ({"max_zoom": float("nan")}, "unknown", None),
    ],
)
def test_derive_info_claims_only_what_recipe_implies(changes, kind, scale):
    actual = derive_info(
        {"method": "shared-d", "size": 128, "min_zoom": 1, "max_zoom": 2} | changes
    )
    assert (actual.kind, actual.training_scale) == (kind, scale)


def test_embedded_info_is_found_among_other_bytes():
    assert find_embedded_info("m", b"\x7fELF" + encode_embedded_info(INFO) + b"\1\0") == INFO
    assert load_model(RELEASED / "shared-d/libmodel.so").info == ModelInfo()
