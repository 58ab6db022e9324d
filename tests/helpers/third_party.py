"""Third-party generators, written in plain torch with the same state-dict keys as theirs."""

from collections import OrderedDict

import torch
import torch.nn.functional as F
from torch import nn


def make_torch_0_3_instance_norm(channels):
    """It stored running statistics, which nothing used, and had no batch counter."""
    norm = nn.InstanceNorm2d(channels, track_running_stats=True)
    norm.num_batches_tracked = None
    return norm


NORMS = {
    "instance": nn.InstanceNorm2d,
    "stale": make_torch_0_3_instance_norm,
    "tracked": lambda channels: nn.InstanceNorm2d(channels, track_running_stats=True),
    "batch": nn.BatchNorm2d,
    "none": lambda channels: nn.Identity(),
}


class NamedSequential(nn.Module):
    """One nn.Sequential under a given name, and the function that merges its input and output."""

    def __init__(self, name, modules, merge=lambda x, y: y):
        super().__init__()
        self.add_module(name, nn.Sequential(*modules))
        self.merge = merge

    def forward(self, x):
        return self.merge(x, next(self.children())(x))


class Blur(nn.Module):
    """CUT's antialiased downsampling or upsampling."""

    def __init__(self, channels, up):
        super().__init__()
        taps = torch.tensor([1.0, 3, 3, 1]) / 4 if up else torch.tensor([1.0, 2, 1]) / 4
        self.register_buffer("filt", taps.outer(taps).repeat(channels, 1, 1, 1))
        self.up = up

    def forward(self, x):
        x, groups = F.pad(x, [1] * 4, "replicate" if self.up else "reflect"), len(self.filt)
        if self.up:
            return F.conv_transpose2d(x, self.filt, None, 2, 2, groups=groups)[..., 1:-1, 1:-1]
        return F.conv2d(x, self.filt, stride=2, groups=groups)


def build_resnet(
    norm="instance",
    blocks=2,
    dropout=False,
    blur=(False, False),
    mobile=False,
    width=6,
    channels=(3, 3),
):
    make_norm, bias = NORMS[norm], norm in ("instance", "stale", "tracked")

    def make_block_conv(in_channels, out_channels):
        if not mobile:
            return nn.Conv2d(in_channels, out_channels, 3, bias=bias)
        depthwise = nn.Conv2d(in_channels, in_channels, 3, groups=in_channels)
        return NamedSequential(
            "conv",
            [depthwise, nn.InstanceNorm2d(in_channels), nn.Conv2d(in_channels, out_channels, 1)],
        )

    model = [nn.ReflectionPad2d(3), nn.Conv2d(channels[0], width, 7, bias=bias)]
    model += [make_norm(width), nn.ReLU()]
    for stage_width in (width, 2 * width):
        model += [
            nn.Conv2d(stage_width, 2 * stage_width, 3, 1 if blur[0] else 2, 1, bias=bias),
            make_norm(2 * stage_width),
        ]
        model += [nn.ReLU(), *[Blur(2 * stage_width, up=False)] * blur[0]]
    for index in range(blocks):
        outer, inner = 4 * width, 4 * width - (2 * index if mobile else 0)
        block = [nn.ReflectionPad2d(1), make_block_conv(outer, inner), make_norm(inner), nn.ReLU()]
        block += [nn.Dropout(0)] * (dropout or mobile)
        block += [nn.ReflectionPad2d(1), make_block_conv(inner, outer), make_norm(outer)]
        model.append(NamedSequential("conv_block", block, torch.add))
    for stage_width in (2 * width, width):
        if blur[1]:
            model += [
                Blur(2 * stage_width, up=True),
                nn.Conv2d(2 * stage_width, stage_width, 3, 1, 1, bias=bias),
            ]
        else:
            model.append(nn.ConvTranspose2d(2 * stage_width, stage_width, 3, 2, 1, 1, bias=bias))
        model += [make_norm(stage_width), nn.ReLU()]
    model += [nn.ReflectionPad2d(3), nn.Conv2d(width, channels[1], 7), nn.Tanh()]
    return NamedSequential("model", model)


def build_unet(norm="batch", levels=5, dropout=False, width=4, channels=3):
    make_norm, bias = NORMS[norm], norm in ("instance", "stale", "tracked")
    widths = [channels, *(width * min(2**level, 8) for level in range(levels))]
    inner = None
    for level in reversed(range(levels)):
        outer_channels, inner_channels = widths[level : level + 2]
        down = nn.Conv2d(outer_channels, inner_channels, 4, 2, 1, bias=bias)
        up = nn.ConvTranspose2d(
            inner_channels * (2 if inner else 1), outer_channels, 4, 2, 1, bias=bias or not level
        )
        if level == 0:
            outermost = NamedSequential("model", [down, inner, nn.ReLU(True), up, nn.Tanh()])
            return nn.Sequential(OrderedDict(model=outermost))
        middle = [make_norm(inner_channels), inner] if inner else []
        modules = [
            nn.LeakyReLU(0.2, True),
            down,
            *middle,
            nn.ReLU(True),
            up,
            make_norm(outer_channels),
        ]
        modules += [nn.Dropout(0)] * dropout
        inner = NamedSequential("model", modules, lambda x, y: torch.cat([x, y], 1))


def build_randomized(build_network, **options):
    """Perturb the weights, and set running statistics that differ from any image's."""
    torch.manual_seed(0)
    network = build_network(**options).requires_grad_(False)
    for name, tensor in network.state_dict().items():
        if name.endswith("running_mean"):
            tensor.uniform_(-0.3, 0.3)
        elif name.endswith("running_var"):
            tensor.uniform_(0.3, 1)
        elif tensor.ndim == 1:
            tensor += torch.randn_like(tensor) * 0.2
        elif name.endswith("weight"):
            tensor *= 2
    return network


def translate(network, pixels):
    """As their own test scripts do: one image in [-1, 1], in the network's current mode."""
    planes = torch.tensor(pixels).permute(2, 0, 1)[None] / 127.5 - 1
    return (network(planes)[0].permute(1, 2, 0).numpy() + 1) * 127.5
