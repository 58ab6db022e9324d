"""The validation of layer records, which come from files."""

import re
from dataclasses import fields

import pytest

from i2i.formats.records import parse_layers, serialize_layers
from i2i.model.layers import Layer


def make_record(in_channels=3, out_channels=3, **fields):
    return {"in_channels": in_channels, "out_channels": out_channels, **fields}


@pytest.mark.parametrize(
    ("records", "expected"),
    [
        ([], "there are 0 layers, expected 1 to 256"),
        ([make_record(kernel=10)], "kernel=10, expected 1 to 9"),
        ([make_record(norm=1)], "norm=1, expected a bool"),
        ([make_record(padding="wrap")], "padding='wrap', expected zeros or replicate or reflect"),
        ([make_record(groups=3)], "the unknown key 'groups'"),
        ([make_record(upsample=True)], "replicate padding"),
        ([make_record(shuffle=True)], "shuffle needs norm=False"),
        ([make_record(3, 24), make_record(48, 3)], "layers[1].in_channels is 48, expected 24"),
        ([make_record(transposed=True)], "layers[0] has scale 2"),
        ([make_record(3, 8, add=0), make_record(8, 3)], "layers[0].add is 0"),
        ([make_record(join=1)], "layers[0].join is 1"),
        ([make_record(mask=True), make_record()], "layers[0] has a mask"),
        ([make_record(stride=2)], "are (3, 0.5), expected (3, 1.0)"),
    ],
)
def test_parse_layers_names_invalid_field(records, expected):
    with pytest.raises(ValueError, match=re.escape(expected)):
        parse_layers(records)


def test_serialize_layers_stores_every_field():
    (record,) = serialize_layers([Layer(3, 3)])
    assert len(record) == len(fields(Layer))
