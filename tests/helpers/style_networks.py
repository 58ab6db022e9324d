"""Networks shaped like published style models, with random weights, and their ONNX exports."""

import io
import warnings

import torch
import torch.nn.functional as F
from torch import nn


def _convolve(in_channels, out_channels, size, stride=1, *, pads=None, **options):
    pad = nn.ReflectionPad2d(pads or size // 2)
    return [pad, nn.Conv2d(in_channels, out_channels, size, stride, **options)]


class _Residual(nn.Sequential):
    def forward(self, x):
        return super().forward(x) + x


def build_fast_neural_style(width=32, block_count=5):
    """Johnson et al.'s network with nearest upsampling. Its range is 0..255."""

    def build_block(in_channels, out_channels, size=3, stride=1):
        norm = nn.InstanceNorm2d(out_channels, affine=True)
        return [*_convolve(in_channels, out_channels, size, stride), norm, nn.ReLU()]

    wide = 4 * width
    network = nn.Sequential(
        *build_block(3, width, 9),
        *build_block(width, 2 * width, stride=2),
        *build_block(2 * width, wide, stride=2),
        *(
            _Residual(*build_block(wide, wide), *build_block(wide, wide)[:-1])
            for _ in range(block_count)
        ),
        nn.Upsample(scale_factor=2),
        *build_block(wide, 2 * width),
        nn.Upsample(scale_factor=2),
        *build_block(2 * width, width),
        *_convolve(width, 3, 9),
    )
    with torch.no_grad():
        network[-1].weight *= 100
        network[-1].bias += 128
    return network


class _LayerNorm(nn.Module):
    """In primitives, as TensorFlow spells it."""

    def __init__(self, channel_count):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(channel_count, 1, 1))
        self.bias = nn.Parameter(torch.zeros(channel_count, 1, 1))

    def forward(self, x):
        mean = x.mean((1, 2, 3), keepdim=True)
        deviation = x - mean
        variance = (deviation * deviation).mean((1, 2, 3), keepdim=True)
        scale = (variance + 1e-12).sqrt().reciprocal() * self.weight
        return x * scale + (self.bias - mean * scale)


class AnimeGan(nn.Module):
    """AnimeGANv2's generator. Its range is -1..1.

    `like_tensorflow` takes NHWC, spells out the norms, and does not align corners.
    """

    def __init__(self, width=32, block_count=4, like_tensorflow=False):
        super().__init__()
        self._like_tensorflow = like_tensorflow

        def build_norm(channel_count):
            return _LayerNorm(channel_count) if like_tensorflow else nn.GroupNorm(1, channel_count)

        def build_block(in_channels, out_channels, size=3, stride=1, groups=1):
            pads = (0, 1, 0, 1) if stride == 2 else None
            options = {"pads": pads, "groups": groups, "bias": groups > 1}
            layers = _convolve(in_channels, out_channels, size, stride, **options)
            return [*layers[size == 1 :], build_norm(out_channels), nn.LeakyReLU(0.2)]

        def build_inverted_block(in_channels, out_channels):
            hidden = 2 * in_channels
            return (_Residual if in_channels == out_channels else nn.Sequential)(
                *build_block(in_channels, hidden, 1),
                *build_block(hidden, hidden, groups=hidden),
                *build_block(hidden, out_channels, 1)[:-1],
            )

        medium, wide, widest = 2 * width, 4 * width, 8 * width
        self.encoder = nn.Sequential(
            *build_block(3, width, 7),
            *build_block(width, medium, stride=2),
            *build_block(medium, medium),
        )
        self.bottleneck = nn.Sequential(
            *build_block(medium, wide, stride=2),
            *build_block(wide, wide),
            *build_block(wide, wide),
            *(build_inverted_block(widest if n else wide, widest) for n in range(block_count)),
            *build_block(widest, wide),
        )
        self.middle = nn.Sequential(*build_block(wide, wide), *build_block(wide, wide))
        self.decoder = nn.Sequential(
            *build_block(wide, medium),
            *build_block(medium, medium),
            *build_block(medium, width, 7),
            nn.Conv2d(width, 3, 1, bias=False),
            nn.Tanh(),
        )

    def forward(self, image):
        def resize_like(x, other):
            align_corners = not self._like_tensorflow
            return F.interpolate(x, other.shape[2:], mode="bilinear", align_corners=align_corners)

        image = image.permute(0, 3, 1, 2) if self._like_tensorflow else image
        encoded = self.encoder(image)
        x = self.middle(resize_like(self.bottleneck(encoded), encoded))
        x = self.decoder(resize_like(x, image))
        return x.permute(0, 2, 3, 1) if self._like_tensorflow else x


def create_network(build_network):
    torch.manual_seed(0)
    network = build_network().eval().requires_grad_(False)
    for parameter in network.parameters():
        if parameter.squeeze().ndim == 1:  # so that gains and biases affect the result
            parameter += torch.randn_like(parameter) * 0.1
    return network


def export_network(build_network, opset, size=None, channels_last=False):
    """Return the ONNX file of a seeded network. `size` is a fixed (height, width), or None."""
    network, file = create_network(build_network), io.BytesIO()
    image = torch.zeros(1, 3, *(size or (32, 32)))
    image = image.permute(0, 2, 3, 1) if channels_last else image
    axes = dict(enumerate(("height", "width"), 1 if channels_last else 2))
    with warnings.catch_warnings(action="ignore"):  # only this exporter writes old opsets
        torch.onnx.export(
            network,
            (image,),
            file,
            dynamo=False,
            opset_version=opset,
            input_names=["image"],
            dynamic_axes=None if size else {"image": axes},
        )
    return file.getvalue()
