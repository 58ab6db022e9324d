"""The ONNX importer, and the kernels of imported graphs with guard pages."""

import itertools
import random

import numpy as np
import onnx
import pytest
import torch
from guard_pages import GuardedRunner
from random_graphs import GraphBuilder, make_random_graph
from support import compute_max_abs_error, needs_onnx_runtime

from i2i.compiler import graph as operators
from i2i.compiler.cpu.kernels import ConvolutionKernel
from i2i.compiler.cpu.streaming import enumerate_streamed_schedules
from i2i.compiler.cpu.targets import AVX2, AVX512, NEON, adapt_to_host
from i2i.compiler.validation import UnsupportedGraphError, validate_graph
from i2i.errors import ModelError
from i2i.export.third_party import rebuild_graph, wrap_graph
from i2i.formats.onnx_file import parse_model
from i2i.network.imported import ImportedNetwork
from i2i.runtime.importing import import_model, try_import_model

ONES = np.ones((3, 3, 3, 3))


def make_batch(*shape):
    return np.random.default_rng(0).integers(0, 256, (*shape, 3), np.uint8)


def run_onnx_runtime(model, imported, batch):
    from i2i.runtime.engines.onnx_runtime import OnnxRuntimeEngine

    return imported.size_rule.wrap_engine(OnnxRuntimeEngine(model, 1))(batch)


def run_torch(imported, batch):
    planes = torch.tensor(batch).permute(0, 3, 1, 2) / np.iinfo(batch.dtype).max
    output = ImportedNetwork(imported.primitive_graph)(planes)
    return output.permute(0, 2, 3, 1).numpy() * 255


def parse_graph(builder, output, **options):
    return parse_model("graph", builder.serialize(output, **options), "0..1")


@needs_onnx_runtime
@pytest.mark.parametrize("seed", range(30))
def test_import_matches_onnx_runtime(seed):
    model, batch = parse_model("graph", *make_random_graph(seed)), make_batch(1, 41, 38)
    imported = import_model(model)
    expected = run_onnx_runtime(model, imported, batch)
    assert expected.std() > 3
    assert compute_max_abs_error(run_torch(imported, batch), expected) < 0.6
    for graph in (rebuild_graph(model, imported.primitive_graph), wrap_graph(model)):
        assert compute_max_abs_error(run_onnx_runtime(graph, imported, batch), expected) <= 1


@pytest.mark.parametrize("seed", range(6))
def test_imported_kernels_match_torch_and_stream(seed):
    imported = import_model(parse_model("graph", *make_random_graph(seed)))
    runner = GuardedRunner(imported.graph, adapt_to_host([AVX2, AVX512, NEON][seed % 3]))
    for batch in (make_batch(1, 1, 1), make_batch(2, 7, 45), make_batch(1, 150, 13)):
        actual = runner.run(batch)
        assert compute_max_abs_error(actual, run_torch(imported, batch)) < 0.6
    *_, smallest_schedule = enumerate_streamed_schedules(runner.lower(batch))
    assert np.array_equal(runner.run(batch, smallest_schedule), actual)


@needs_onnx_runtime
@pytest.mark.parametrize(
    ("coordinates", "rounding"),
    list(
        itertools.product(
            ["half_pixel", "asymmetric", "align_corners", "tf_half_pixel_for_nn"],
            [None, "floor", "ceil", "round_prefer_floor", "round_prefer_ceil"],
        )
    ),
)
def test_resize_kernel_matches_onnx_runtime(coordinates, rounding):
    builder, x = GraphBuilder(opset=11), "x"
    modes = {"coordinate_transformation_mode": coordinates, "nearest_mode": rounding}
    for factor in (0.25, 0.5, 2.0, 4.0):
        scales, mode = [1, 1, factor, factor], "nearest" if rounding else "linear"
        x = builder.emit("Resize", x, np.empty(0), scales, mode=mode, **modes)
    model, batch = parse_graph(builder, x), make_batch(1, 203, 45)
    imported = import_model(model)
    runner = GuardedRunner(imported.graph)
    actual = runner.run(batch)
    assert compute_max_abs_error(actual, run_onnx_runtime(model, imported, batch)) <= 1
    *_, smallest_schedule = enumerate_streamed_schedules(runner.lower(batch))
    assert np.array_equal(runner.run(batch, smallest_schedule), actual)


def build_large_kernel_graph(size, channel_count):
    builder, x = GraphBuilder(), "x"
    ones, pads = np.ones(channel_count), [0, 0, *[size // 2] * 2, 0, 0, *[(size - 1) // 2] * 2]
    x = builder.emit("Pad", x, pads, mode="reflect")
    x = builder.emit("Conv", x, builder.sample_weights(channel_count, 3, size, size) * 255)
    for _ in range(3):  # each multiplies the rounding errors of a flat map by 316
        x = builder.emit("InstanceNormalization", x, ones, ones / 2)
    x = builder.emit("AveragePool", x, kernel_shape=[2, 2], strides=[2, 2])
    x = builder.emit("Pad", builder.emit("Resize", x, "", [1, 1, 2.0, 2.0]), pads, mode="edge")
    x = builder.emit("Conv", x, builder.sample_weights(3, channel_count, size, size))
    return import_model(parse_graph(builder, builder.emit("Sigmoid", x)))


@pytest.mark.parametrize(("size", "channel_count"), [(5, 6), (8, 17), (9, 72)])
def test_large_kernels_merge_phases_and_keep_flat_images_flat(size, channel_count):
    imported, batch = build_large_kernel_graph(size, channel_count), make_batch(1, 37, 51)
    runner = GuardedRunner(imported.graph)
    kernels = [step.kernel for step in runner.lower(batch)]
    assert sum(isinstance(k, ConvolutionKernel) and k.window.merges_phases for k in kernels) == 2
    assert compute_max_abs_error(runner.run(batch), run_torch(imported, batch)) < 0.6
    assert np.ptp(runner.run(np.full_like(batch, 201)), (1, 2)).max() <= 1


def test_folded_nearest_upsampling_keeps_flat_images_flat():
    builder, ones = GraphBuilder(), np.ones(8)
    x = builder.emit("Conv", "x", builder.sample_weights(8, 3, 1, 1) * 255, strides=[2, 2])
    x = builder.emit("Resize", x, "", [1, 1, 2.0, 2.0])
    x = builder.emit("Pad", x, [0, 0, 1, 1] * 2, mode="reflect")
    x = builder.emit("Conv", x, builder.sample_weights(8, 8, 3, 3))
    for _ in range(2):
        x = builder.emit("InstanceNormalization", x, ones, ones / 2)
    x = builder.emit("Sigmoid", builder.emit("Conv", x, builder.sample_weights(3, 8, 1, 1)))
    imported, batch = import_model(parse_graph(builder, x)), make_batch(1, 37, 51)
    assert not any(isinstance(node, operators.Interpolate) for node in imported.graph)
    runner = GuardedRunner(imported.graph)
    assert compute_max_abs_error(runner.run(batch), run_torch(imported, batch)) < 0.6
    assert np.ptp(runner.run(np.full_like(batch, 201)), (1, 2)).max() <= 1


@needs_onnx_runtime
def test_import_handles_channel_operators_and_old_pixel_shuffle():
    builder = GraphBuilder(opset=13)
    x = builder.emit(
        "Conv", "x", builder.sample_weights(14, 3, 4, 4), strides=[2, 2], auto_pad="SAME_LOWER"
    )
    x = builder.emit("Reshape", builder.emit("Slice", x, [1], [-1], [1]), [-1, 3, 2, 2, 20, 24])
    x = builder.emit(
        "Reshape", builder.emit("Transpose", x, perm=[0, 1, 4, 2, 5, 3]), [1, 3, 40, 48]
    )
    builder.nodes.append(onnx.helper.make_node("Split", [x], ["r", "g", "b"], axis=1))
    x = builder.emit("Concat", "g", builder.emit("Gather", "x", [-1], axis=1), "r", axis=1)
    model = parse_graph(builder, builder.emit("Sigmoid", x), shape=(1, 3, 40, 48))
    imported, batch = import_model(model), make_batch(1, 40, 48)
    assert imported.constant_size == (48, 40)
    expected = run_onnx_runtime(model, imported, batch)
    assert compute_max_abs_error(GuardedRunner(imported.graph).run(batch), expected) <= 1


def emit_biased_deviation(emit):
    deviation = emit("Sub", "x", emit("ReduceMean", "x", axes=[2, 3]))
    variance = emit("ReduceMean", emit("Mul", deviation, deviation), axes=[2, 3])
    return emit("Div", deviation, emit("Add", emit("Sqrt", variance), 1e-5))


UNSUPPORTED_GRAPHS = {
    "'MaxPool'": lambda emit: emit("MaxPool", "x", kernel_shape=[1, 1]),
    "'Conv' with padding that does not keep": lambda emit: emit("Conv", "x", ONES),
    "'Conv' with weights of shape": lambda emit: emit("Conv", "x", np.ones((3, 4, 1, 1))),
    "'Conv' with weights that are not constant": lambda emit: emit("Conv", "x", "x"),
    "'Conv' with invalid operands": lambda emit: emit("Conv", "x", ONES, [1.0], pads=[1] * 4),
    "the dilation 9": lambda emit: emit("Conv", "x", ONES, pads=[9] * 4, dilations=[9, 9]),
    "not finite": lambda emit: emit("Div", "x", 0.0),
    "'Pad' with a value other than 0": lambda emit: emit("Pad", "x", [0, 0, 1, 1] * 2, 0.5),
    "'Relu' with a padded input": lambda emit: emit("Relu", emit("Pad", "x", [0, 0, 1, 1] * 2)),
    "'Resize' with a factor": lambda emit: emit("Resize", "x", "", [1, 1, 3.0, 3.0]),
    "'cubic'": lambda emit: emit("Resize", "x", "", [1, 1, 0.5, 0.5], mode="cubic"),
    "'Slice' with an axis other": lambda emit: emit("Slice", "x", [0], [100_000], [2]),
    "'Sqrt' with a mean that is not part": emit_biased_deviation,
    "'Add' with inputs in different layouts": lambda emit: emit(
        "Add", "x", emit("Transpose", "x", perm=[0, 1, 3, 2])
    ),
    "depends on the image size": lambda emit: emit(
        "Div", "x", emit("Cast", emit("Gather", emit("Shape", "x"), 2), to=1)
    ),
    "too much memory": lambda emit: emit("Add", "x", emit("ConstantOfShape", [2**20, 2**20])),
    "larger than the image": lambda emit: emit(
        "Resize", emit("Resize", "x", "", [1, 1, 2.0**20, 2.0**20]), "", [1, 1, 2.0**-20, 2.0**-20]
    ),
    "epsilon 0": lambda emit: emit("InstanceNormalization", "x", *ONES[0, 0, :2], epsilon=0.0),
}


@pytest.mark.parametrize("cause", UNSUPPORTED_GRAPHS)
def test_import_names_what_it_does_not_support(cause):
    builder = GraphBuilder(opset=13)
    with pytest.raises(ModelError, match=cause):
        import_model(parse_graph(builder, UNSUPPORTED_GRAPHS[cause](builder.emit)))


@pytest.mark.parametrize(
    ("pads", "weight_shape", "stride", "cause"),
    [
        ((1, 0), (3, 3, 3, 3), 1, "the pads"),
        ((1, 1), (3, 4, 3, 3), 1, "weights of shape"),
        ((1, 1), (3, 3, 3, 3), 2, "the stride 2"),  # the size need not be even
        ((1, 1), (4, 3, 3, 3), 1, "an output that is not"),
    ],
)
def test_validate_graph_rejects_what_kernels_would_overrun(pads, weight_shape, stride, cause):
    image, ones = operators.Input(()), np.ones(3, np.float32)
    x = operators.Pad((operators.Extend((image,), 32, 1, ones, ones),), "zeros", *pads)
    x = operators.Convolution((x,), np.ones(weight_shape, np.float32), stride)
    with pytest.raises(UnsupportedGraphError, match=cause):
        validate_graph(operators.sort_graph(operators.Output((x, image))))


def mutate_graph(data, rng):
    proto, values = onnx.load_from_string(data), [-(2**40), -2, -1, 0, 1, 2, 3, 5, 2**40]
    node, tensor = rng.choice(proto.graph.node), rng.choice(proto.graph.initializer)
    match rng.randrange(5):
        case 0:
            node.input[rng.randrange(len(node.input))] = rng.choice(proto.graph.node).output[0]
        case 1:
            node.op_type = rng.choice(proto.graph.node).op_type
        case 2:
            tensor.dims[:] = rng.sample([*tensor.dims], len(tensor.dims))[rng.randrange(2) :]
        case 3:
            array = onnx.numpy_helper.to_array(tensor).copy()
            array.ravel()[rng.randrange(max(array.size, 1)) :][:1] = rng.choice(values)
            tensor.raw_data = array.tobytes()
        case 4:
            attribute = rng.choice([a for node in proto.graph.node for a in node.attribute])
            attribute.i = attribute.f = rng.choice(values)
            attribute.ints[:] = [rng.choice([n, n, *values]) for n in attribute.ints]
    return proto.SerializeToString()


@pytest.mark.filterwarnings("error")  # a warning would be a second line for the user
def test_import_of_mutated_graph_is_rejected_or_consistent():
    """torch checks every shape, so it fails on a graph that validation should have rejected."""
    originals, accepted_count = [make_random_graph(seed) for seed in range(10)], 0
    for index in range(150):
        data, *conventions = originals[index % len(originals)]
        model = parse_model("graph", mutate_graph(data, random.Random(index)), *conventions)
        if imported := try_import_model(model):
            assert run_torch(imported, make_batch(1, 3, 37)).shape == (1, 3, 37, 3)
            accepted_count += 1
    assert 20 < accepted_count < 135
