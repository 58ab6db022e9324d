"""Networks that map an image to the features that FID and KID compare."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from i2i.errors import ModelError, get_first_line
from i2i.evaluate.inception import Inception
from i2i.images import ImageArray
from i2i.images.sizing import Engine
from i2i.network.generator import convert_to_network_input
from i2i.network.pretrained import (
    ResNetFeatures,
    find_weights,
    normalize_for_imagenet,
    read_weights,
)

DEFAULT_INCEPTION = "timm/inception_v3.tv_in1k"
DEFAULT_DINO = "facebook/dinov2-small"
RANDOM_FEATURES = "random"

_BATCH_SIZE = 8
_DINO_INPUT_SIZE = 224


def _stack_batches(images: Iterable[ImageArray]) -> Iterator[ImageArray]:
    return map(np.stack, itertools.batched(images, _BATCH_SIZE))


def translate_in_batches(engine: Engine, images: Iterable[ImageArray]) -> ImageArray:
    return np.concatenate([engine(batch) for batch in _stack_batches(images)])


@dataclass(frozen=True)
class FeatureExtractor:
    name: str
    network: Callable[[Tensor], Tensor]
    device: torch.device
    weight_paths: tuple[Path, ...] = ()

    @torch.no_grad()
    def __call__(self, images: Iterable[ImageArray]) -> Tensor:
        batches = (torch.from_numpy(batch).to(self.device) for batch in _stack_batches(images))
        return torch.cat([self.network(convert_to_network_input(x)).float().cpu() for x in batches])


class _RandomFeatures(nn.Module):
    """Fixed random convolutions. They need no download, and measure color, texture and layout."""

    def __init__(self) -> None:
        super().__init__()
        rng = np.random.RandomState(0)  # NumPy guarantees that this stream never changes
        shapes = [(32, 3, 3, 3), (64, 32, 3, 3), (128, 64, 3, 3)]
        kernels = (rng.randn(*shape) * (2 / (9 * shape[1])) ** 0.5 for shape in shapes)
        self.kernels = nn.ParameterList(torch.tensor(kernel).float() for kernel in kernels)

    def forward(self, images: Tensor) -> Tensor:
        x = images * 2 - 1
        for kernel in self.kernels:
            x = F.conv2d(x, kernel, stride=2, padding=1).relu()
        return F.adaptive_avg_pool2d(x, 4).flatten(1)


def load_feature_extractor(source: str, device: torch.device) -> FeatureExtractor:
    """`source` is `random`, or the hub name or file of an Inception-v3 or a ResNet-18."""
    if source == RANDOM_FEATURES:
        return FeatureExtractor(source, _RandomFeatures().to(device), device)
    try:
        state = read_weights(path := find_weights(source))
        network = ResNetFeatures(state) if "conv1.weight" in state else Inception(state)
        network.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        network(torch.zeros(1, 3, 8, 8, device=device))
    except Exception as error:  # the hub and the two readers have unrelated exception types
        raise ModelError(
            f"cannot load features from {source} ({get_first_line(error)[:80]}); "
            f"give the weights file of an Inception-v3 or a ResNet-18, or '{RANDOM_FEATURES}'"
        ) from None
    if isinstance(network, ResNetFeatures):
        return FeatureExtractor(source, lambda x: network(x)[-1].mean((2, 3)), device, (path,))
    return FeatureExtractor(source, network, device, (path,))


def load_dino(source: str, device: torch.device) -> FeatureExtractor:
    """The extractor returns each image's class token, followed by its patch tokens."""
    from transformers import Dinov2Model, logging

    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        model, loading_info = Dinov2Model.from_pretrained(source, output_loading_info=True)
        if loading_info["missing_keys"]:
            raise ValueError("its keys are not DINOv2's")
    except Exception as error:
        raise ModelError(
            f"cannot load DINOv2 from {source} ({get_first_line(error)[:80]}); "
            "give --dino a directory saved by transformers, or 'none'"
        ) from None
    model.to(device)

    def extract_tokens(images: Tensor) -> Tensor:
        resized = F.interpolate(images, _DINO_INPUT_SIZE, mode="bicubic", antialias=True)
        result: Tensor = model(normalize_for_imagenet(resized)).last_hidden_state
        return result

    return FeatureExtractor(source, extract_tokens, device)
