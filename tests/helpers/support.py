"""Helpers that several test files share."""

import subprocess
import sys
import time
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

from i2i.network.generator import GeneratorNetwork

# The default widths, and widths that fill no vector.
ARCHITECTURE_WIDTHS = [
    ("edge", 24),
    ("edge", 5),
    ("compact", 64),
    ("compact", 7),
    ("unet", 3),
    ("edge-deep", 6),
]

needs_fused = pytest.mark.skipif(
    not find_spec("llvmlite"), reason="no fused engine on this platform"
)
needs_onnx_runtime = pytest.mark.skipif(not find_spec("onnxruntime"), reason="no ONNX Runtime")
GRAPH_ENGINE = "onnxruntime" if find_spec("onnxruntime") else "numpy"
ENGINES = [pytest.param("fused", marks=needs_fused), GRAPH_ENGINE]


def build_cli_command(name, *arguments):
    return [str(Path(sys.executable).with_name(f"i2i-{name}")), *map(str, arguments)]


def run_cli(name, *arguments, check=False, **options):
    result = subprocess.run(
        build_cli_command(name, *arguments), capture_output=True, text=True, timeout=300, **options
    )
    assert not check or result.returncode == 0, result.stderr
    return result


def run_cli_without(packages, name, *arguments):
    """Run a command as if these packages were not installed."""
    script = (
        f"import sys; sys.modules.update(dict.fromkeys({packages!r}))\n"
        f"from i2i.cli.{name} import main; main()"
    )
    command = [sys.executable, "-c", script, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=300)


def assert_cli_error(result, cause):
    """Assert exit status 1 and one line on stderr, of the form `error: cause; remedy`."""
    lines = [line for line in result.stderr.splitlines() if not line.startswith("compiling")]
    assert result.returncode == 1, result.stderr
    assert len(lines) == 1, result.stderr
    assert lines[0].startswith("error: ") and cause in lines[0] and "; " in lines[0]


def compute_max_abs_error(first, second):
    first, second = np.asarray(first), np.asarray(second)
    assert first.shape == second.shape
    return np.abs(first.astype(float) - second).max()


def save_image(path, pixels, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path, **options)
    return path


def write_domains(directory, a, b):
    for name, images in (("trainA", a), ("trainB", b)):
        for index, image in enumerate(images):
            save_image(directory / name / f"{index}.png", image)
    return directory


def make_random_network(layers, seed=0):
    """Perturb the initial weights, so that every weight, gain and bias affects the result."""
    torch.manual_seed(seed)
    network = GeneratorNetwork(layers).eval().requires_grad_(False)
    for name, weight in network.named_parameters():
        if name.endswith("weight"):
            weight += torch.randn_like(weight) * 0.5 / weight[0].numel() ** 0.5
        else:
            weight += torch.randn_like(weight) * 0.1
    for name, weight in network.blocks[-1].named_parameters():
        if name.startswith(("conv", "gain")):
            weight *= 0.15  # or the clamp would hide most errors
    return network


def translate_with_torch(network, pixels):
    """Translate HxWx3 `pixels`, and return unrounded values in [0, 255]."""
    planes = torch.tensor(pixels).permute(2, 0, 1)[None] / 255
    return network(planes)[0].permute(1, 2, 0).detach().numpy() * 255


class _BasicBlock(nn.Module):
    def __init__(self, in_channels, out_channels):
        super().__init__()
        stride = out_channels // in_channels
        self.conv1 = nn.Conv2d(in_channels, out_channels, 3, stride, 1, bias=False)
        self.conv2 = nn.Conv2d(out_channels, out_channels, 3, 1, 1, bias=False)
        self.bn1, self.bn2 = nn.BatchNorm2d(out_channels), nn.BatchNorm2d(out_channels)
        projection = [
            nn.Conv2d(in_channels, out_channels, 1, 2, bias=False),
            nn.BatchNorm2d(out_channels),
        ]
        self.downsample = nn.Sequential(*(projection if stride == 2 else []))

    def forward(self, x):
        return (self.bn2(self.conv2(self.bn1(self.conv1(x)).relu())) + self.downsample(x)).relu()


def make_random_resnet():
    """ResNet-18 without its classifier, from torch's own layers and with torchvision's keys."""
    torch.manual_seed(0)
    resnet = nn.Sequential()
    resnet.conv1, resnet.bn1 = nn.Conv2d(3, 64, 7, 2, 3, bias=False), nn.BatchNorm2d(64)
    resnet.relu, resnet.maxpool = nn.ReLU(), nn.MaxPool2d(3, 2, 1)
    for stage, (in_channels, out_channels) in enumerate(
        [(64, 64), (64, 128), (128, 256), (256, 512)], 1
    ):
        blocks = nn.Sequential(
            _BasicBlock(in_channels, out_channels), _BasicBlock(out_channels, out_channels)
        )
        resnet.add_module(f"layer{stage}", blocks)
    with torch.no_grad():
        for _ in range(20):  # accumulates running statistics
            resnet(torch.randn(2, 3, 64, 64))
    return resnet.eval()


def wait_until(condition):
    deadline = time.monotonic() + 180  # a first run compiles kernels, perhaps on a busy machine
    while not (value := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return value
