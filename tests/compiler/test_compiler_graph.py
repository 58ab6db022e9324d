"""The operator graph and its passes, against the layer records."""

import random

import numpy as np
import pytest
from random_models import make_random_generator, make_random_layers

from i2i.compiler.fusion import fuse_operators
from i2i.compiler.graph import build_graph
from i2i.compiler.liveness import assign_buffers
from i2i.compiler.shapes import infer_shapes


@pytest.mark.parametrize("seed", range(24))
def test_fusion_gives_one_group_per_layer_with_its_shape(seed):
    generator = make_random_generator(make_random_layers(seed), seed)
    graph = build_graph(generator)
    groups, sizes = fuse_operators(graph), [(37, 22)]
    shapes = infer_shapes(graph, *sizes[0])
    layer_inputs = [group.source for group in groups]
    for group, layer, tensors in zip(groups, generator.layers, generator.weights, strict=True):
        assert group.residual is (None if layer.add is None else layer_inputs[layer.add])
        assert group.concat is (None if layer.join is None else layer_inputs[layer.join])
        assert (group.activation, group.signed) == (layer.activation, layer.signed)
        assert (group.gain is not None, group.mask_image is not None) == (layer.norm, layer.mask)
        assert group.dense_weights is tensors.get("conv")
        assert group.depthwise_weights is tensors.get("depthwise")
        uncropped = tuple(int(np.ceil(size * layer.scale)) for size in sizes[-1])
        assert shapes[group.convolved] == (*uncropped, layer.out_channels + layer.mask)
        crop_index = layer.add if layer.join is None else layer.join
        sizes.append(uncropped if crop_index is None else sizes[crop_index])
        assert shapes[group.output][:2] == (sizes[0] if group.is_last else sizes[-1])
    assert [group.is_last for group in groups] == [False] * 4 + [True]


@pytest.mark.parametrize("seed", range(20))
def test_assign_buffers_never_overwrites_a_live_value(seed):
    rng = random.Random(seed)
    steps = [(rng.sample(range(-1, value), min(2, value + 1)), [value]) for value in range(12)]
    buffers, contents = assign_buffers(steps), {}
    for reads, (value,) in steps:
        contents[buffers[value]] = value
        assert all(contents[buffers[read]] == read for read in reads if read >= 0)


def test_assign_buffers_alternates_two_buffers_along_a_chain():
    assert assign_buffers([([value - 1], [value]) for value in range(4)]) == {
        0: 0,
        1: 1,
        2: 0,
        3: 1,
    }
