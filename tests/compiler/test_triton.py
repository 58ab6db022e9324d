"""The Triton kernels in Triton's interpreter, with bounds checks, and compiled for real GPUs."""

import contextlib
import multiprocessing
import re
from concurrent.futures import ProcessPoolExecutor
from importlib.util import find_spec

import numpy as np
import pytest
import reference
import torch
import triton_worker
from random_models import make_random_layers
from reference import MAX_ROUNDING_ERROR
from support import make_random_network

from i2i import PictureError
from i2i.compiler.triton.lowering import TritonLowering
from i2i.formats.loading import load_model
from i2i.formats.onnx_builder import build_model
from i2i.model.architectures import ARCHITECTURES, build_compact
from i2i.model.layers import Generator, Layer
from i2i.runtime.parity import make_probe_frames

pytestmark = pytest.mark.skipif(not find_spec("triton"), reason="Triton has wheels for Linux only")

SEEDS = [0, 1, 2, 3, 4, 5, 19, 20]
ENGINE_MODULE = "i2i.runtime.engines.nvidia.triton_engine"


@contextlib.contextmanager
def open_worker(interpret, cache_directory):
    context, arguments = multiprocessing.get_context("spawn"), (interpret, str(cache_directory))
    with ProcessPoolExecutor(1, context, triton_worker.start_worker, arguments) as pool:
        yield lambda *call: pool.submit(triton_worker.call_function, *call).result()


@pytest.fixture(scope="module")
def interpreter(tmp_path_factory):
    with open_worker(True, tmp_path_factory.mktemp("triton")) as call:
        yield call


def compute_errors(interpreter, generator, precision, *batches, overrides=()):
    """Return all 8-bit differences from the reference, and the engine's log."""
    results, messages = interpreter(
        triton_worker.translate_batches, generator, precision, batches, overrides
    )
    errors = [
        np.abs(actual - reference.translate(generator, image)).ravel()
        for batch, result in zip(batches, results, strict=True)
        for image, actual in zip(batch, result, strict=True)
    ]
    return np.concatenate(errors), messages


@pytest.mark.parametrize("seed", SEEDS)
def test_random_layers_match_reference(interpreter, seed, make_random_image):
    generator = make_random_network(make_random_layers(seed), seed).fold_weights()
    errors, _ = compute_errors(
        interpreter, generator, "fp32", make_random_image(1, 7 + seed % 3, 19)
    )
    assert errors.max() < MAX_ROUNDING_ERROR


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_architecture_matches_reference(interpreter, name, make_random_image):
    options = {"size": 16} if "size" in ARCHITECTURES[name].options else {}
    generator = make_random_network(ARCHITECTURES[name].layers(3, **options)).fold_weights()
    errors, _ = compute_errors(interpreter, generator, "fp32", make_random_image(1, 7, 13))
    assert errors.max() < MAX_ROUNDING_ERROR


def test_batches_of_changing_shapes_match_reference(interpreter, make_random_image):
    """With 2 images in a chunk, a batch of 5 replays a graph and ends with a short chunk."""
    layers = [Layer(3, 70, kernel=1, activation="selu"), Layer(70, 3, norm=False, add=0, mask=True)]
    batches = make_random_image(5, 9, 5), make_random_image(1, 1, 1), make_random_image(1, 5, 17)
    overrides = [(f"{ENGINE_MODULE}._BATCH_PIXEL_COUNT", 2 * 9 * 5)]
    generator = make_random_network(layers).fold_weights()
    errors, _ = compute_errors(interpreter, generator, "fp32", *batches, overrides=overrides)
    assert errors.max() < MAX_ROUNDING_ERROR


def test_moments_merge_over_several_levels(interpreter, make_random_image):
    generator = make_random_network([Layer(3, 3, kernel=1)]).fold_weights()
    batch = (
        make_random_image(2, 75, 2) // 5 + np.linspace(0, 200, 75).astype(np.uint8)[:, None, None]
    )
    overrides = [("i2i.compiler.triton.lowering.MERGE_RECORD_COUNT", 2)]
    errors, _ = compute_errors(interpreter, generator, "fp32", batch, overrides=overrides)
    assert errors.max() < MAX_ROUNDING_ERROR


def test_fp16_keeps_40_db_on_photo_and_flat_frames(interpreter):
    batch = np.stack(list(make_probe_frames((13, 8)).values()))
    errors, messages = compute_errors(interpreter, load_model("vangogh").generator, "fp16", batch)
    assert np.sqrt(np.mean(errors.reshape(3, -1) ** 2, 1)).max() < 255 / 100 and not messages


@pytest.mark.parametrize("norm", [False, True])
def test_fp16_overflow_is_recomputed_in_fp32(interpreter, make_random_image, norm):
    """Dark images stay in range. Bright ones overflow, which the ReLU and the clamp would hide."""
    layers = (
        Layer(3, 3, kernel=1, norm=norm, activation="relu"),
        Layer(3, 3, kernel=1, norm=False),
    )
    identity, zeros = np.eye(3, dtype=np.float32)[..., None, None], np.zeros(3, np.float32)
    first = {"conv": np.full_like(identity, 4e4), "bias": zeros}
    first |= {"gain": zeros + 1} if norm else {}
    second = {"conv": identity * (0.3 if norm else 2**-17), "bias": zeros}
    generator, image = Generator(layers, (first, second)), make_random_image(1, 5, 9)
    errors, messages = compute_errors(interpreter, generator, "fp16", image // 4)
    assert errors.max() < 1 and not messages
    errors, messages = compute_errors(interpreter, generator, "fp16", image, image)
    assert errors.max() < MAX_ROUNDING_ERROR and [
        "overflowed fp16" in text for text in messages
    ] == [True]


def test_tiles_are_timed_once_and_then_read_from_cache(interpreter, make_random_image):
    generator = make_random_network([Layer(3, 3, kernel=1, norm=False)]).fold_weights()
    overrides = [(f"{ENGINE_MODULE}.MIN_TUNED_PIXEL_COUNT", 1)]
    overrides += [("i2i.runtime.engines.nvidia.driver._TIMED_REPEAT_COUNT", 1)]
    for expected in ([True], []):
        errors, messages = compute_errors(
            interpreter, generator, "fp16", make_random_image(1, 9, 17), overrides=overrides
        )
        assert errors.max() < 1 and ["tuning" in text for text in messages] == expected


def test_engine_opens_in_fp16_by_default_without_torch(tmp_path):
    model = build_model("model", make_random_network([Layer(3, 3, kernel=1)]).fold_weights())
    with open_worker(True, tmp_path) as call:
        assert call(triton_worker.open_by_name, model) == ("triton", "fp16", False)


@pytest.mark.parametrize(
    ("shape", "negative_slope"), [((2, 70, 9, 15), 0.2), ((1, 3, 1, 1), 1), ((2, 40, 47, 47), 0)]
)
def test_fused_training_norm_matches_torch(interpreter, shape, negative_slope):
    torch.manual_seed(0)
    x, gradient, (gain, bias) = torch.randn(shape) + 3, torch.randn(shape), torch.randn(2, shape[1])
    arrays = (x.numpy(), gain.numpy(), bias.numpy(), negative_slope, gradient.numpy())
    actual = interpreter(triton_worker.compute_norm_with_gradients, *arrays)
    inputs = x, gain, bias = [tensor.double().requires_grad_() for tensor in (x, gain, bias)]
    variance, mean = torch.var_mean(x, (2, 3), correction=0, keepdim=True)
    result = (x - mean) / (variance + 1e-5).sqrt() * gain[:, None, None] + bias[:, None, None]
    result = torch.nn.functional.leaky_relu(result, negative_slope)
    expected = (result, *torch.autograd.grad(result, inputs, gradient.double()))
    for actual_array, expected_tensor in zip(actual, expected, strict=True):
        np.testing.assert_allclose(actual_array, expected_tensor.detach(), rtol=1e-4, atol=1e-4)


def test_compact_generator_reuses_memory():
    program = TritonLowering(
        make_random_network(build_compact(64)).fold_weights(), "fp16", False
    ).lower((1, 720, 1280))
    largest_map_bytes = 720 * 1280 * 128 * 2
    assert program.plan_memory()[1] < 2 * largest_map_bytes


@pytest.mark.parametrize("size", [(46341, 46341), (1, 40_000_000)])
def test_image_beyond_32_bit_indices_is_rejected(size):
    lowering = TritonLowering(make_random_network(build_compact(64)).fold_weights(), "fp16", False)
    assert lowering.lower((1, 12500, 20000)).launches  # as large as a file may be
    with pytest.raises(PictureError, match="too large for the triton engine"):
        lowering.lower((1, *size))


@pytest.mark.parametrize(("capability", "precision"), [(80, "fp16"), (90, "fp16"), (80, "fp32")])
def test_kernels_compile_with_vector_loads_and_no_spills(tmp_path, capability, precision):
    layers = [
        Layer(3, 48, signed=True, stride=2, padding="reflect", norm=False, activation="relu"),
        Layer(48, 256, activation="selu"),
        Layer(256, 256, separable=True, upsample=True, kernel=4, padding="replicate"),
        Layer(256, 3, norm=False, add=0, mask=True),
    ]
    lowering = TritonLowering(
        make_random_network(layers).fold_weights(), precision, capability >= 90
    )
    kernels = list({launch.kernel for launch in lowering.lower((1, 8, 8)).launches})
    assert {kernel.name for kernel in kernels} == {"convolve", "merge_moments", "finish"}
    with open_worker(False, tmp_path) as call:
        results = call(triton_worker.compile_kernels, kernels, capability)
    for kernel, (binary, resources) in zip(kernels, results, strict=True):
        ptx, constants = binary["ptx"], dict(kernel.constants)
        assert binary["cubin"].startswith(b"\x7fELF") and f"sm_{capability}" in ptx
        assert binary["shared_bytes"] <= 99 * 1024
        assert "STACK:0 " in resources or precision == "fp32", (kernel, resources)
        assert ("mma" in ptx) == (kernel.name == "convolve")
        if kernel.name == "convolve" and constants["INPUT_CHANNELS"] > 3:
            assert not re.search(r"ld\.global\.b16", ptx) or constants["CHANNELS"] % 8
            copy = r"ld\.global\.v4" if constants["SEPARABLE"] else r"cp\.async\.cg.* 0x10"
            assert re.search(copy, ptx)
        else:
            assert re.search(r"ld\.global\.v4", ptx)
        # What the launch passes: the arguments, then two scratch pointers.
        entry = re.search(rf"\.entry {binary['symbol']}\((.*?)\)", ptx, re.DOTALL)[1]
        types = map(dict(kernel.argument_types).get, binary["parameter_names"])
        expected = ["64" if name[0] == "*" else "32" for name in types]
        assert re.findall(r"\.param \.\w(\d+)", entry) == [*expected, "64", "64"]
