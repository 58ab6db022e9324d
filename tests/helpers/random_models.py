"""Layer lists and random weights for the engine tests. It needs no torch."""

import random

import numpy as np
from reference import ACTIVATIONS

from i2i.model.layers import Generator, Layer


def make_random_generator(layers, seed=0):
    """Every weight, gain and bias affects the result, and few output pixels are clamped."""
    rng, weights = np.random.default_rng(seed), []
    for layer in layers:
        tensors = {}
        for name, shape in layer.weight_shapes.items():
            values = rng.standard_normal(shape, np.float32)
            if len(shape) == 4:
                fan_in = values.size / layer.conv_channels / (4 if layer.transposed else 1)
                tensors[name] = values / (fan_in if name == "conv" else layer.kernel**2) ** 0.5
            else:
                tensors[name] = values * 0.1 + (name == "gain")
        weights.append(tensors)
    for name in weights[-1].keys() & {"conv", "gain"}:
        weights[-1][name] *= 0.15
    return Generator(tuple(layers), tuple(weights))


def make_random_layers(seed):
    rng = random.Random(seed)

    def make_layer(in_channels, out_channels, **fixed):
        kinds = [{}, {"separable": True}]
        if in_channels == out_channels and not fixed.keys() & {"shuffle", "mask"}:
            kinds += [{"depthwise": True}] * 2
        fields = {
            "signed": rng.random() < 0.2,
            "kernel": rng.choice([1, 2, 3, 3, 3, 5]),
            "dilation": rng.choice([1, 1, 2]),
            "padding": rng.choice(["zeros", "replicate", "reflect"]),
            "norm": rng.random() < 0.7,
            "activation": rng.choice(list(ACTIVATIONS)),
            **({} if "transposed" in fixed else rng.choice(kinds)),
        }
        return Layer(in_channels, out_channels, **{**fields, **fixed})

    widths = [1, 3, 6, 12, 17, 32, 40, 80]
    outer = rng.choice(widths)
    inner = rng.choice([outer, rng.choice(widths)])
    plain = {"kernel": rng.choice([3, 4]), "dilation": 1}
    enlargement = [
        {**plain, "upsample": True, "padding": "replicate"},
        {**plain, "transposed": True, "padding": "zeros"},
        {"shuffle": True, "norm": False},
    ][seed % 3]
    skip = rng.choice([{}, {"add": 1}] + [{"join": 1}] * (0 if "shuffle" in enlargement else 2))
    last = rng.choice([{"add": 0, "activation": "none"}, {"activation": "tanh"}])
    return [
        make_layer(3, outer),
        make_layer(outer, inner, stride=2),
        make_layer(inner, inner, add=rng.choice([None, 2])),
        make_layer(inner, outer, **skip, **enlargement),
        make_layer(outer * (2 if "join" in skip else 1), 3, mask=rng.random() < 0.4, **last),
    ]


# Wide enough for Winograd with a stride, and for weights that are gathered for or streamed.
HEAVY_LAYERS = [
    Layer(3, 64, stride=2, activation="relu"),
    Layer(64, 128, kernel=4, stride=2, padding="reflect", activation="leaky"),
    Layer(128, 400, stride=2, norm=False, activation="relu"),
    Layer(400, 720, stride=2, activation="relu"),
    Layer(720, 384, transposed=True, activation="relu"),
    Layer(384, 128, norm=False, upsample=True, padding="replicate", add=2),
    Layer(128, 64, kernel=4, transposed=True, join=1, activation="relu"),
    Layer(128, 3, kernel=4, transposed=True, norm=False, activation="tanh"),
]
