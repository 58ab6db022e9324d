"""The stored form of layers and autoencoder shapes. The keys here are the file format."""

from collections.abc import Iterable, Mapping
from typing import Any

from i2i.model.autoencoder import AutoencoderShape
from i2i.model.layers import Layer, check_layers

Record = dict[str, Any]

# Each table maps stored keys to attributes. A key that an older file lacks takes its default.
_LAYER_ATTRIBUTES = {
    key: key
    for key in (
        *("in_channels", "out_channels", "signed", "upsample", "padding", "kernel", "stride"),
        *("dilation", "separable", "depthwise", "transposed", "dirac", "norm", "dropout", "join"),
        *("activation", "shuffle", "add", "mask"),
    )
}
_AUTOENCODER_ATTRIBUTES = {
    "size": "size",
    "width": "width",
    "code": "latent_size",
    "variational": "variational",
    "mapped": "has_mapper",
    "arch": "arch",
}


def _serialize_record(value: object, attributes: Mapping[str, str]) -> Record:
    return {key: getattr(value, attribute) for key, attribute in attributes.items()}


def _parse_record(record: object, attributes: Mapping[str, str]) -> dict[str, Any]:
    if not isinstance(record, dict):
        raise ValueError(f"a record is a {type(record).__name__}, expected a dict")
    if unknown_keys := record.keys() - attributes.keys():
        raise ValueError(f"a record has the unknown key {unknown_keys.pop()!r}")
    return {attributes[key]: value for key, value in record.items()}


def serialize_layers(layers: Iterable[Layer]) -> list[Record]:
    return [_serialize_record(layer, _LAYER_ATTRIBUTES) for layer in layers]


def parse_layers(records: Iterable[object]) -> tuple[Layer, ...]:
    layers = tuple(Layer(**_parse_record(record, _LAYER_ATTRIBUTES)) for record in records)
    check_layers(layers)
    return layers


def serialize_autoencoder_shape(shape: AutoencoderShape) -> Record:
    return _serialize_record(shape, _AUTOENCODER_ATTRIBUTES)


def parse_autoencoder_shape(record: Record) -> AutoencoderShape:
    return AutoencoderShape(**_parse_record(record, _AUTOENCODER_ATTRIBUTES))
