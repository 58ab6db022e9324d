"""Inception-v3's pooled features, from the state dict of timm, torchvision or pytorch-fid.

Those packages all import torchvision, which requires the exact torch build it was compiled for.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from i2i.network.pretrained import FrozenConv, StateDict

_INPUT_SIZE = 299
_BLOCKS = ("5b", "5c", "5d", "6a", "6b", "6c", "6d", "6e", "7a", "7b", "7c")
_DOWNSAMPLING_BLOCKS = ("6a", "7a")
_BRANCHES = ("1x1", "5x5", "3x3", "7x7", "3x3dbl", "7x7dbl", "7x7x3")  # in the order of channels
_AUXILIARY_CLASSIFIER = "AuxLogits."  # torchvision keeps it, but only training uses it
_TENSORFLOW_CLASS_COUNT = 1008  # identifies the 2015 TensorFlow weights, whose pooling differs


class Inception(nn.Module):
    """Maps NCHW images in [0, 1] to 2048 features each."""

    def __init__(self, state: StateDict) -> None:
        super().__init__()
        names = sorted(
            key.removesuffix(".conv.weight")
            for key in state
            if key.endswith(".conv.weight") and not key.startswith(_AUXILIARY_CLASSIFIER)
        )
        self.convs = nn.ModuleDict(
            {n.replace(".", " "): FrozenConv(state, f"{n}.conv", f"{n}.bn", 1e-3) for n in names}
        )
        self._is_tensorflow = len(state.get("fc.bias", ())) == _TENSORFLOW_CLASS_COUNT

    def forward(self, images: Tensor) -> Tensor:
        x = F.interpolate(images * 2 - 1, _INPUT_SIZE, mode="bilinear", antialias=True)
        x = self._run_conv("Conv2d_1a_3x3", x, stride=2, padded=False)
        x = self._run_conv("Conv2d_2b_3x3", self._run_conv("Conv2d_2a_3x3", x, padded=False))
        x = self._run_conv("Conv2d_3b_1x1", F.max_pool2d(x, 3, 2))
        x = F.max_pool2d(self._run_conv("Conv2d_4a_3x3", x, padded=False), 3, 2)
        for block in _BLOCKS:
            outputs = [y for branch in _BRANCHES for y in self._run_branch(block, branch, x)]
            x = torch.cat([*outputs, self._run_pool(block, x)], 1)
        return x.float().mean((2, 3))

    def _run_conv(self, name: str, x: Tensor, stride: int = 1, padded: bool = True) -> Tensor:
        return F.relu(self.convs[name](x, stride, padded), inplace=True)

    def _run_branch(self, block: str, branch: str, x: Tensor) -> list[Tensor]:
        """Return the branch's outputs: none if `block` lacks it, and two if it ends in a fork."""
        chain = [name for name in self.convs if name.split("_")[1] == f"{block} branch{branch}"]
        final_names = [name for name in chain if name.endswith(("a", "b"))] or chain[-1:]
        for name in chain[: -len(final_names)]:
            x = self._run_conv(name, x)
        stride = 2 if block in _DOWNSAMPLING_BLOCKS else 1
        return [self._run_conv(name, x, stride, padded=stride == 1) for name in final_names]

    def _run_pool(self, block: str, x: Tensor) -> Tensor:
        if block in _DOWNSAMPLING_BLOCKS:
            return F.max_pool2d(x, 3, 2)
        if self._is_tensorflow and block == _BLOCKS[-1]:
            x = F.max_pool2d(x, 3, 1, 1)
        else:
            x = F.avg_pool2d(x, 3, 1, 1, count_include_pad=not self._is_tensorflow)
        return self._run_conv(f"Mixed_{block} branch_pool", x)
