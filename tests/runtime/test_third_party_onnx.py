"""Running third-party ONNX files."""

import numpy as np
import onnx
import pytest
import third_party
import torch
from cli_runner import call_cli
from onnx import TensorProto, helper, numpy_helper
from PIL import Image
from support import assert_cli_error, compute_max_abs_error, needs_onnx_runtime, save_image

from i2i import EngineError, ModelError, Translator

pytestmark = [needs_onnx_runtime, pytest.mark.filterwarnings("ignore")]  # torch's exporter warns


def export_with_torch(network, path, size=64):
    network.eval()
    torch.onnx.export(network, (torch.zeros(1, 3, size, size),), path, dynamo=False)
    return path


def save_graph(path, nodes, shape, element_type=TensorProto.FLOAT, **constants):
    value_infos = [[helper.make_tensor_value_info(name, element_type, shape)] for name in "xy"]
    tensors = [numpy_helper.from_array(value, name) for name, value in constants.items()]
    graph = helper.make_graph(nodes, "test", *value_infos, tensors)
    onnx.save(
        helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)]), path
    )
    return path


def save_scaling_graph(path, shape, factors, element_type=TensorProto.FLOAT):
    factors = np.array(factors, helper.tensor_dtype_to_np_dtype(element_type))
    return save_graph(path, [helper.make_node("Mul", "xk", "y")], shape, element_type, k=factors)


@pytest.mark.parametrize(
    ("build_network", "multiple"), [(third_party.build_resnet, 4), (third_party.build_unet, 32)]
)
def test_fixed_size_export_with_tanh_runs_at_any_size(
    build_network, multiple, tmp_path, make_random_image
):
    network = third_party.build_randomized(build_network, norm="instance")
    translate = Translator(export_with_torch(network, tmp_path / "theirs.onnx"))
    pixels = make_random_image(96, 128)
    assert compute_max_abs_error(translate(pixels), third_party.translate(network, pixels)) < 0.6
    cropped = pixels[: 97 - multiple, :127]
    padded = np.pad(cropped, [(0, multiple - 1), (0, 1), (0, 0)], "edge")
    expected = third_party.translate(network, padded)[: len(cropped), :127]
    assert compute_max_abs_error(translate(cropped), expected) < 0.6
    assert translate(make_random_image(1, 2)).shape == (1, 2, 3)


def test_external_weights_load_relative_to_model(tmp_path, make_random_image):
    network = third_party.build_randomized(third_party.build_resnet)
    pixels = make_random_image(40, 48)
    proto = onnx.load(export_with_torch(network, path := tmp_path / "theirs.onnx"))
    onnx.save(proto, path, save_as_external_data=True, location="theirs.onnx.data")
    assert (
        compute_max_abs_error(Translator(path)(pixels), third_party.translate(network, pixels))
        < 0.6
    )
    (tmp_path / "theirs.onnx.data").unlink()
    with pytest.raises(ModelError, match="data file"):
        Translator(path)


@pytest.mark.parametrize("element_type", [TensorProto.FLOAT, TensorProto.FLOAT16])
@pytest.mark.parametrize(("pixel_range", "offset"), [("0..1", 0), ("0..255", 0), ("-1..1", 63.75)])
@pytest.mark.parametrize("layout", ["nchw", "nhwc", "nhwc-bgr"])
def test_engine_converts_range_and_layout(
    layout, pixel_range, offset, element_type, tmp_path, make_random_image
):
    """The graph halves its first channel."""
    is_planar = layout == "nchw"
    shape = ["n", 3, "h", "w"] if is_planar else ["n", "h", "w", 3]
    factors = np.reshape([0.5, 1, 1], (3, 1, 1) if is_planar else 3)
    path = save_scaling_graph(tmp_path / "m.onnx", shape, factors, element_type)
    pixels = make_random_image(33, 41)
    layout_argument = layout if "bgr" in layout else None
    expected, channel = pixels.astype(float), 2 if layout_argument else 0
    expected[..., channel] = expected[..., channel] / 2 + offset
    actual = Translator(path, pixel_range=pixel_range, layout=layout_argument)(pixels)
    assert compute_max_abs_error(actual, expected) < 0.6


def test_uint8_graph_needs_no_range(tmp_path, make_random_image):
    nodes, pixels = [helper.make_node("Identity", "x", "y")], make_random_image(35, 40)
    path = save_graph(tmp_path / "m.onnx", nodes, [1, "h", "w", 3], TensorProto.UINT8)
    assert np.array_equal(Translator(path)(pixels), pixels)


def test_fixed_size_graph_gets_resized_images(tmp_path):
    gradient = np.linspace(0, 1, 48)[:, None] * np.ones(64)
    path = save_scaling_graph(tmp_path / "m.onnx", [1, 3, 48, 64], gradient)
    actual = Translator(path, pixel_range="0..1")(np.full((96, 100, 3), 200, np.uint8))
    assert compute_max_abs_error(actual[:, 7, 0], np.linspace(0, 200, 96)) <= 3


def test_run_requires_valid_range(tmp_path, make_random_image):
    path = save_scaling_graph(tmp_path / "m.onnx", [1, 3, "h", "w"], 255)
    pixels = make_random_image(40, 40)
    out = tmp_path / "out.png"
    arguments = ("run", save_image(tmp_path / "in.png", pixels), "-o", out, "-m", path)
    assert_cli_error(call_cli(*arguments), "declares no range")
    assert_cli_error(call_cli(*arguments, "--range", "-1..1"), "does not fit -1..1")
    assert not out.exists()
    call_cli(*arguments, "--range", "0..1:0..255", check=True)
    assert np.array_equal(Image.open(out), pixels)


@pytest.mark.parametrize(
    ("shape", "options", "cause"),
    [
        ([1, 1, 224, 224], {}, "1 channel"),
        ([1, 100], {}, "batch of images"),
        (["n", "c", "h", "w"], {}, "has an ambiguous layout"),
        ([1, 3, 8, 8], {"layout": "nhwc"}, "cannot take the layout"),
        ([1, 3, 8, 8], {"pixel_range": "0-1"}, "no range"),
        ([1, 3, 8, 8], {"pixel_range": "0..1:0..255"}, "does not fit 0..255"),
    ],
)
def test_unsupported_graph_is_rejected_with_cause(shape, options, cause, tmp_path):
    with pytest.raises(ModelError, match=cause):
        Translator(
            save_scaling_graph(tmp_path / "m.onnx", shape, 1), **{"pixel_range": "0..1", **options}
        )


def test_upscaling_model_is_rejected(tmp_path):
    path = export_with_torch(torch.nn.Upsample(scale_factor=2), tmp_path / "m.onnx")
    with pytest.raises(ModelError, match="changes the image's shape"):
        Translator(path, pixel_range="0..1")
    with pytest.raises(EngineError, match="cannot be compiled"):
        Translator(path, "fused", pixel_range="0..1")


def save_two_output_graph(path, second_node, second_shape):
    """The output `half:0` halves the input, and `second_node` computes `other`."""
    shape = [1, 3, "h", "w"]
    graph_input, *outputs = (
        helper.make_tensor_value_info(name, TensorProto.FLOAT, dimensions)
        for name, dimensions in (("x", shape), ("other", second_shape), ("half:0", shape))
    )
    nodes = [helper.make_node("Mul", "xk", ["half:0"]), second_node]
    factor = numpy_helper.from_array(np.array(0.5, np.float32), "k")
    graph = helper.make_graph(nodes, "two", [graph_input], outputs, [factor])
    opsets = [helper.make_opsetid("", 17)]
    onnx.save(helper.make_model(graph, ir_version=8, opset_imports=opsets), path)
    return path


def test_two_image_outputs_need_a_selector(tmp_path, make_random_image):
    identity, pixels = helper.make_node("Identity", "x", ["other"]), make_random_image(40, 40)
    path = save_two_output_graph(tmp_path / "m.onnx", identity, [1, 3, "h", "w"])
    for source in (path, f"{path}:absent"):
        with pytest.raises(ModelError, match=r"m\.onnx:other' or '.*m\.onnx:half:0'"):
            Translator(source, pixel_range="0..1")
    for selector, expected in (("other", pixels), ("half:0", pixels / 2)):
        actual = Translator(f"{path}:{selector}", pixel_range="0..1")(pixels)
        assert compute_max_abs_error(actual, expected) < 0.6


def test_only_image_output_is_selected_among_others(tmp_path, make_random_image):
    flatten, pixels = helper.make_node("Flatten", "x", ["other"]), make_random_image(40, 40)
    path = save_two_output_graph(tmp_path / "m.onnx", flatten, [1, "n"])
    assert compute_max_abs_error(Translator(path, pixel_range="0..1")(pixels), pixels / 2) < 0.6
