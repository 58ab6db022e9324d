import torch
from torch import nn

from i2i.evaluate.inception import Inception


def make_conv_state(name, in_channels, kernel_size):
    module = nn.ModuleDict(
        {"conv": nn.Conv2d(in_channels, 4, kernel_size), "bn": nn.BatchNorm2d(4)}
    )
    nn.init.ones_(module.bn.bias)  # keeps the ReLUs active
    return module.state_dict(prefix=f"{name}.")


def make_narrow_inception_state():
    """Inception-v3's stem and blocks, with one 4-channel convolution in each branch."""
    state, channels = {}, 3
    for name in ("1a_3x3", "2a_3x3", "2b_3x3", "3b_1x1", "4a_3x3"):
        state |= make_conv_state(f"Conv2d_{name}", channels, int(name[-1]))
        channels = 4
    for block in ["5b", "5c", "5d", "6a", "6b", "6c", "6d", "6e", "7a", "7b", "7c"]:
        state |= make_conv_state(f"Mixed_{block}.branch3x3", channels, 3)
        if block.endswith("a"):  # its pooling branch has no convolution
            channels += 4
        else:
            state |= make_conv_state(f"Mixed_{block}.branch_pool", channels, 1)
            channels = 8
    return state


def test_inception_ignores_torchvisions_auxiliary_classifier():
    torch.manual_seed(0)
    state, images = make_narrow_inception_state(), torch.rand(1, 3, 16, 16)
    expected = Inception(state)(images)
    actual = Inception(state | make_conv_state("AuxLogits.conv0", 8, 1))(images)
    assert expected.std() > 0 and torch.equal(actual, expected)
