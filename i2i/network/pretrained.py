"""Pretrained ImageNet weights: loading them, and the frozen networks that training uses."""

import functools
import logging
from collections.abc import Callable, Mapping
from pathlib import Path

import torch
import torch.nn.functional as F
from huggingface_hub import hf_hub_download, try_to_load_from_cache
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_weights

from i2i.errors import TrainingError, get_first_line
from i2i.formats.torch_archive import read_torch_archive
from i2i.network.winograd import WeightCache, can_use_winograd, convolve_winograd

log = logging.getLogger(__name__)

StateDict = Mapping[str, Tensor]

DEFAULT_RESNET = "timm/resnet18.a1_in1k"
DEFAULT_VGG = "timm/vgg16.tv_in1k"
STAGE_CHANNELS = (64, 128, 256, 512)  # of both networks
_VGG_STAGES = ((0, 2), (5, 7), (10, 12, 14), (17,))  # the indices of the convolutions' keys
_IMAGENET_MEAN, _IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def find_weights(source: str) -> Path:
    """`source` is a weights file, or the name of a model on the Hugging Face hub."""
    if Path(source).is_file():
        return Path(source)
    # The cached copy comes first, so that a resumed run keeps the weights that it started with.
    cached_path = try_to_load_from_cache(source, "model.safetensors")
    if isinstance(cached_path, str):
        return Path(cached_path)
    log.info("downloading %s, once", source)
    return Path(hf_hub_download(source, "model.safetensors"))


def read_weights(path: Path) -> StateDict:
    if path.suffix == ".safetensors":
        return load_file(path)
    state: StateDict = read_torch_archive(path, torch.from_numpy)
    return state


@functools.cache
def _get_imagenet_statistics(device: torch.device) -> Tensor:
    return torch.tensor((_IMAGENET_MEAN, _IMAGENET_STD), device=device)[..., None, None]


def normalize_for_imagenet(images: Tensor) -> Tensor:
    """`images` is NCHW in [0, 1]."""
    mean, std = _get_imagenet_statistics(images.device).unbind()
    return (images - mean) / std


class FrozenConv(nn.Module):
    """A convolution with any batch norm folded in. It is not trained, and has no saved state."""

    def __init__(
        self, state: StateDict, conv_key: str, norm_key: str | None = None, epsilon: float = 1e-5
    ) -> None:
        super().__init__()
        weight = state[f"{conv_key}.weight"].float()
        if norm_key is None:
            bias = state[f"{conv_key}.bias"].float()
        else:
            mean, variance, gain, shift = (
                state[f"{norm_key}.{name}"].float()
                for name in ("running_mean", "running_var", "weight", "bias")
            )
            weight, bias = fuse_conv_bn_weights(weight, None, mean, variance, epsilon, gain, shift)
        self.weight = nn.Buffer(weight.detach(), persistent=False)
        self.bias = nn.Buffer(bias.detach(), persistent=False)
        self._weight_cache: WeightCache = {}

    def forward(self, x: Tensor, stride: int = 1, padded: bool = True) -> Tensor:
        padding = [size // 2 if padded else 0 for size in self.weight.shape[2:]]
        if torch.is_autocast_enabled(x.device.type) and self.weight.dtype == torch.float32:
            self.to(torch.get_autocast_dtype(x.device.type))  # or every call would cast the weights
        if stride == 1 and can_use_winograd(x, self.weight, padding[0]):
            return convolve_winograd(x, self.weight, self.bias, padding[0], self._weight_cache)
        return F.conv2d(x, self.weight, self.bias, stride, padding)


class _ResidualBlock(nn.Module):
    def __init__(self, state: StateDict, prefix: str) -> None:
        super().__init__()
        self.first = FrozenConv(state, f"{prefix}.conv1", f"{prefix}.bn1")
        self.second = FrozenConv(state, f"{prefix}.conv2", f"{prefix}.bn2")
        self.downsample = None
        if f"{prefix}.downsample.0.weight" in state:
            self.downsample = FrozenConv(state, f"{prefix}.downsample.0", f"{prefix}.downsample.1")

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.second(self.first(x, 2 if self.downsample else 1).relu_())
        return y.add_(self.downsample(x, 2) if self.downsample else x).relu_()


class ResNetFeatures(nn.Module):
    """Returns each stage's output. It takes timm's or torchvision's keys, and imports neither."""

    def __init__(self, state: StateDict, stage_count: int = len(STAGE_CHANNELS)) -> None:
        super().__init__()
        self.stem = FrozenConv(state, "conv1", "bn1")
        self.stages = nn.ModuleList(
            nn.Sequential(*(_ResidualBlock(state, f"layer{stage}.{block}") for block in (0, 1)))
            for stage in range(1, stage_count + 1)
        )
        channels = tuple(output.shape[1] for output in self(torch.zeros(1, 3, 8, 8)))
        if channels != (expected := STAGE_CHANNELS[:stage_count]):
            raise ValueError(f"stage channels are {channels}, expected {expected}")

    def forward(self, images: Tensor) -> list[Tensor]:
        x = F.max_pool2d(self.stem(normalize_for_imagenet(images), 2), 3, 2, 1).relu()
        return [x := stage(x) for stage in self.stages]


class VggFeatures(nn.Module):
    """Returns VGG-16's relu1_2, relu2_2, relu3_3 and relu4_1, from timm's or torchvision's keys."""

    def __init__(self, state: StateDict) -> None:
        super().__init__()
        self.stages = nn.ModuleList(
            nn.Sequential(
                *(
                    module
                    for index in indices
                    for module in (FrozenConv(state, f"features.{index}"), nn.ReLU(inplace=True))
                )
            )
            for indices in _VGG_STAGES
        )
        self(torch.zeros(1, 3, 8, 8))  # raises if the weights' shapes do not chain

    def forward(self, images: Tensor, stage_count: int = len(_VGG_STAGES)) -> list[Tensor]:
        features = [self.stages[0](normalize_for_imagenet(images))]
        for index in range(1, stage_count):
            features.append(self.stages[index](F.max_pool2d(features[-1], 2)))
        return features


def _load_network[T](build: Callable[[StateDict], T], name: str, source: str, remedy: str) -> T:
    try:
        return build(read_weights(find_weights(source)))
    except Exception as error:  # the hub and the two readers have unrelated exception types
        cause = f"cannot load {name} features from {source} ({get_first_line(error)[:80]})"
        raise TrainingError(cause, f"give --features a {name} weights file{remedy}") from None


def load_resnet(source: str, stage_count: int = len(STAGE_CHANNELS)) -> ResNetFeatures:
    build = functools.partial(ResNetFeatures, stage_count=stage_count)
    return _load_network(build, "ResNet-18", source, ", or 'none' to train without")


def load_vgg(source: str) -> VggFeatures:
    return _load_network(VggFeatures, "VGG-16", source, "")
