"""An adapter from a torch generator to the engine interface."""

import torch

from i2i.images import ImageArray, from_planes, to_planes
from i2i.images.sizing import Engine, wrap_with_resizing
from i2i.network.autoencoder import AutoencoderNetwork
from i2i.network.checkpoint import Network


def wrap_network_as_engine(network: Network) -> Engine:
    @torch.no_grad()
    def translate_batch(batch: ImageArray) -> ImageArray:
        planes = torch.from_numpy(to_planes(batch)).to(next(network.parameters()).device)
        return from_planes(network(planes).cpu().numpy())

    if isinstance(network, AutoencoderNetwork):
        return wrap_with_resizing(translate_batch, network.shape.size, network.shape.size)
    return translate_batch
