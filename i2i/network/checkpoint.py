"""Saving `ckpt.pt`, and loading it as torch tensors and modules."""

from pathlib import Path
from typing import Any

import torch

from i2i.errors import ModelError
from i2i.filesystem import atomic_write
from i2i.formats.checkpoint import (
    Checkpoint,
    fold_checkpoint,
    get_generator_state,
    parse_structure,
    validate_checkpoint,
)
from i2i.formats.loading import LoadedGenerator
from i2i.formats.records import serialize_autoencoder_shape, serialize_layers
from i2i.formats.torch_archive import read_torch_archive
from i2i.model.autoencoder import AutoencoderShape
from i2i.model.layers import Generator
from i2i.network.autoencoder import AutoencoderNetwork
from i2i.network.generator import GeneratorNetwork, build_generator_network

Network = GeneratorNetwork | AutoencoderNetwork


def serialize_structure(network: Network) -> list[dict[str, Any]] | dict[str, Any]:
    if isinstance(network, AutoencoderNetwork):
        return serialize_autoencoder_shape(network.shape)
    return serialize_layers(network.layers)


def save_checkpoint(path: Path, checkpoint: Checkpoint) -> None:
    with atomic_write(path, durable=True) as file:
        torch.save(checkpoint, file)


def load_checkpoint(path: Path) -> Checkpoint:
    if not path.is_file():
        raise ModelError(f"there is no checkpoint at {path}; i2i-train writes one as RUN/ckpt.pt")
    return validate_checkpoint(path, read_torch_archive(path, torch.from_numpy))


def build_network(loaded: LoadedGenerator) -> Network:
    """Return a frozen torch module."""
    if loaded.checkpoint and loaded.info.direction:
        return build_ema_generator(loaded.checkpoint, loaded.info.direction.name)
    assert isinstance(loaded.generator, Generator)
    channels = (loaded.info.input_channels, loaded.info.output_channels)
    try:
        return build_generator_network(loaded.generator, *channels)
    except ValueError as error:
        cause = f"the model's layers cannot have the recorded {channels} channels ({error})"
        raise ModelError(cause, "use an intact copy of the file") from None


def build_ema_generator(checkpoint: Checkpoint, direction: str) -> Network:
    # Layer records can request any amount of memory, so they are checked against the tensors first.
    fold_checkpoint(checkpoint, direction)
    structure = parse_structure(checkpoint, direction)
    network: Network
    if isinstance(structure, AutoencoderShape):
        network = AutoencoderNetwork.from_shape(structure)
    else:
        network = GeneratorNetwork(structure)
    state = get_generator_state(checkpoint, direction)
    network.load_state_dict({key: torch.as_tensor(tensor) for key, tensor in state.items()})
    return network.eval().requires_grad_(False)
