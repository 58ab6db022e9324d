"""Tests that need a real GPU. `python benchmarks/gpu.py` runs these, then its benchmark."""

import multiprocessing
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest
import torch
from support import build_cli_command, make_random_network
from training_support import CONFIGURATIONS, get_configuration_id, make_small_config

from i2i import PictureError, Translator
from i2i.bundled import SAMPLES_DIRECTORY
from i2i.compiler.triton.packing import PackedConvolution
from i2i.export.quantization import FP32, PrecisionOptions
from i2i.export.tensorrt import BuildOptions, export_tensorrt
from i2i.formats.loading import load_model
from i2i.formats.onnx_builder import build_model
from i2i.model.architectures import ARCHITECTURES
from i2i.model.layers import Generator, Layer
from i2i.network.checkpoint import load_checkpoint
from i2i.network.operations import instance_norm, pad_image
from i2i.runtime.engines import nvidia
from i2i.runtime.engines.base import EngineUnavailableError
from i2i.runtime.parity import (
    compute_psnr_db,
    is_ill_conditioned,
    make_probe_frames,
    open_reference,
)
from i2i.train import data as training_data
from i2i.train.cuda_graph import CudaGraphRecorder, GraphedStep
from i2i.train.data import CropSampler, generate_batches
from i2i.train.trainer import Trainer

pytestmark = pytest.mark.skipif(
    not nvidia.has_driver(),
    reason="needs an NVIDIA GPU, and a run of its own: pytest tests/test_on_gpu.py",
)
needs_torch_cuda = pytest.mark.skipif(not torch.version.cuda, reason="needs a CUDA build of torch")

DEVICE, CPU = torch.device("cuda:0"), torch.device("cpu")
GPU_ENGINES = ["tensorrt", "triton", "cuda"]
MIN_PSNR_DB = {"fp32": 45, "fp16": 40, "int8": 25}


@needs_torch_cuda
@pytest.mark.parametrize("config", CONFIGURATIONS, ids=get_configuration_id)
def test_graph_replay_matches_eager_step(config, tmp_path, data, features_path):
    """Atomic sums differ from run to run, so both runs start each step from the same weights."""
    config = make_small_config(config, features_path) | {"steps": 12}
    graphed, eager = (Trainer.start([data], tmp_path, config, DEVICE) for _ in range(2))
    eager.graphed_step, replay_count = None, 0
    initial = [weight.clone() for weight in graphed.ema_generators["a2b"].parameters()]
    with closing(generate_batches(CropSampler(eager.domains, eager.config), 0, DEVICE)) as batches:
        for _ in range(12):
            eager.method.load_state_dict(graphed.method.state_dict())
            batch = next(batches)
            actual, expected = graphed.train_step(*batch), eager.train_step(*batch)
            torch.testing.assert_close(actual, expected, rtol=0.03, atol=0.03)
            replay_count += graphed.graphed_step.is_captured
    assert replay_count >= 4
    assert not all(map(torch.equal, initial, graphed.ema_generators["a2b"].parameters()))


@needs_torch_cuda
@pytest.mark.parametrize("devices", [(CPU, DEVICE), (DEVICE, CPU), (DEVICE, DEVICE)], ids=str)
def test_run_resumes_on_another_device(devices, tmp_path, data, features_path, caplog):
    config = {"method": "shared-d", "width": 20, "steps": 12}
    run = Trainer.start([data], tmp_path, make_small_config(config, features_path), devices[0])
    run.train(lambda: run.step == 6)
    Trainer.resume(tmp_path, [], {}, devices[1]).train()
    state = load_checkpoint(tmp_path / "ckpt.pt")["optimisers"]["discriminator"]["state"]
    assert {float(entry["step"]) for entry in state.values()} == {12}
    assert "cannot" not in caplog.text


@needs_torch_cuda
def test_streamed_batches_equal_resident_batches(tmp_path, data, monkeypatch):
    run = Trainer.start([data], tmp_path, {"method": "one-gan", "poor_light": 0.5}, DEVICE)
    batches = []
    for max_bytes in (0, 10**9):
        monkeypatch.setattr(training_data, "MAX_RESIDENT_BYTES", max_bytes)
        with closing(
            generate_batches(CropSampler(run.domains, run.config), 5, DEVICE, 1)
        ) as stream:
            batches.append([next(stream), next(stream)])
    torch.testing.assert_close(*batches)


@needs_torch_cuda
def test_failed_capture_falls_back_to_eager_steps(caplog):
    graphed_step, x = GraphedStep(CudaGraphRecorder(DEVICE)), torch.ones(4, device=DEVICE)

    def step(a, b):
        return {"loss": (a + 0 * torch.rand_like(a)).sum() + b.sum().item()}

    actual = [graphed_step(step, x, n * x, ())["loss"].item() for n in range(5)]
    assert actual == [4, 8, 12, 16, 20] and "cannot capture" in caplog.text


@needs_torch_cuda
def test_torchrun_captures_nccl_collectives(tmp_path, data):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "1"]
    launcher += ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0"]
    options = ("--out", tmp_path, "--preset", "paper", "--width", 4, "--steps", 12)
    result = subprocess.run(
        [
            *launcher,
            "--local-addr",
            "127.0.0.1",
            "--no-python",
            *build_cli_command("train", data, *options),
        ],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"},
        capture_output=True,
        text=True,
        timeout=150,
    )
    assert result.returncode == 0 and "cannot" not in result.stderr, result.stderr


@needs_torch_cuda
@pytest.mark.parametrize("padding", ["reflect", "replicate"])
def test_padding_and_fused_norm_match_cpu(padding):
    torch.manual_seed(0)
    x, gradient = torch.randn(3, 72, 60, 41).bfloat16(), torch.randn(3, 72, 63, 44).bfloat16()
    gain, bias, results = torch.randn(72), torch.randn(72), []
    for source in (x.to(DEVICE, memory_format=torch.channels_last), x.float()):
        inputs = [
            t.to(source.device).requires_grad_() for t in (source, gain.clone(), bias.clone())
        ]
        y = instance_norm(pad_image(inputs[0], 1, 2, padding), *inputs[1:], 0.2)
        results.append([y, *torch.autograd.grad(y, inputs, gradient.to(y))])
    for actual, expected in zip(*results, strict=True):
        assert (actual.float().cpu() - expected).norm() < 0.01 * expected.norm()


def assert_matches_cpu(translate, model, precision, sizes):
    """Compare with fp32 on the CPU, in a batch of four and alone."""
    reference, min_psnr_db = open_reference(model), MIN_PSNR_DB[precision]
    for size in sizes:
        frames = make_probe_frames(size)
        batch = np.stack([*frames.values(), frames["a photo"][::-1]])
        expected = reference(batch)
        for index, actual in [*enumerate(translate(batch)), (1, translate(batch[1]))]:
            is_close = compute_psnr_db(actual, expected[index]) >= min_psnr_db
            assert is_close or is_ill_conditioned(reference, batch[index], min_psnr_db), size


def open_translator(model, engine, precision="auto"):
    try:
        return Translator(model, engine, precision)
    except EngineUnavailableError as error:
        pytest.skip(str(error))


@pytest.mark.parametrize("precision", ["fp16", "fp32"])
@pytest.mark.parametrize("engine", GPU_ENGINES)
def test_default_model_matches_cpu(engine, precision):
    model, sizes = load_model("vangogh"), [(256, 256), (1280, 720), (321, 182)]
    assert_matches_cpu(open_translator(model, engine, precision), model, precision, sizes)


@pytest.mark.parametrize("engine", GPU_ENGINES)
@pytest.mark.parametrize("name", ["compact", "resnet", "unet", "horse2zebra"])
def test_other_architectures_match_cpu_in_fp16(name, engine):
    if name in ARCHITECTURES:
        model = build_model(
            name, make_random_network(ARCHITECTURES[name].layers(16)).fold_weights()
        )
    else:
        model = load_model(name)
    assert_matches_cpu(open_translator(model, engine, "fp16"), model, "fp16", [(101, 75)])


def test_every_tile_config_matches_cpu(monkeypatch):
    layers = [
        Layer(3, 136, stride=2, activation="selu"),
        Layer(136, 136, norm=False, add=1),
        Layer(136, 136, separable=True, upsample=True, kernel=4, padding="replicate"),
        Layer(136, 3, norm=False, add=0, mask=True),
    ]
    model, list_configs = (
        build_model("m", make_random_network(layers).fold_weights()),
        PackedConvolution.list_configs,
    )
    for index in range(4):
        monkeypatch.setattr(
            PackedConvolution,
            "list_configs",
            lambda self, n=index: list_configs(self)[: n + 1][-1:],
        )
        assert_matches_cpu(open_translator(model, "triton", "fp16"), model, "fp16", [(321, 182)])


def test_fp16_overflow_is_recomputed_in_fp32(make_random_image, caplog):
    from i2i.runtime.engines.nvidia.triton_engine import TritonEngine

    layers = (
        Layer(3, 8, kernel=1, norm=False, activation="relu"),
        Layer(8, 3, kernel=1, norm=False),
    )
    weights = tuple(
        {
            "conv": np.full(layer.weight_shapes["conv"], value, "f"),
            "bias": np.zeros(layer.out_channels, "f"),
        }
        for layer, value in zip(layers, (4e4, 2**-20), strict=True)
    )
    generator, batch = Generator(layers, weights), make_random_image(1, 40, 50)
    engine, reference = TritonEngine(generator, "fp16"), open_reference(build_model("m", generator))
    assert compute_psnr_db(engine(batch // 4), reference(batch // 4)) > 45 and not caplog.text
    assert compute_psnr_db(engine(batch), reference(batch)) > 45 and "overflowed" in caplog.text


def test_auto_picks_gpu_and_fp16(caplog):
    caplog.set_level("INFO", "i2i")
    translate = open_translator("vangogh", "auto")
    assert (translate.engine in GPU_ENGINES, translate.precision) == (True, "fp16")
    assert "runs in fp16" in caplog.text


@pytest.mark.parametrize("engine", GPU_ENGINES)
@pytest.mark.parametrize("library", ["torch", "cupy", "jax.numpy"])
def test_cuda_arrays_match_host_arrays(engine, library, make_random_image, monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    namespace, translate = pytest.importorskip(library), open_translator("vangogh", engine)
    batch = make_random_image(3, 37, 50)
    array = namespace.asarray(batch, **({"device": DEVICE} if library == "torch" else {}))

    def assert_equal(actual, expected):
        assert type(actual) is type(array) and actual.__dlpack_device__()[0] == 2
        np.testing.assert_array_equal(actual.tolist(), expected)

    assert_equal(translate(array), translate(batch))
    assert_equal(translate(array[1, :, ::2], bgr=True), translate(batch[1, :, ::2], bgr=True))
    assert_equal(array, batch)
    with pytest.raises(PictureError, match="uint8"):
        translate(array / 255)
    if library != "jax.numpy":  # its arrays are immutable
        assert translate(array, out=array) is array
        assert_equal(array, translate(batch))


@needs_torch_cuda
def test_cuda_array_is_read_after_its_producer_finishes(make_random_image):
    translate, image = open_translator("vangogh", "triton"), make_random_image(64, 64)
    source = torch.from_numpy(image).to(DEVICE)
    translate(source)
    with torch.cuda.stream(torch.cuda.Stream()):
        frame = torch.zeros_like(source)
        torch.cuda._sleep(10**8)
        actual = translate(frame.copy_(source)).cpu()
    np.testing.assert_array_equal(actual, translate(image))


def test_results_stay_valid_across_threads_close_and_fork(make_random_image):
    translate, images = open_translator("vangogh", "triton"), make_random_image(80, 64, 48)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(translate, images))
    expected = np.stack([translate(image).copy() for image in images])
    child = multiprocessing.get_context("fork").Process(
        target=np.testing.assert_array_equal, args=(results, expected)
    )
    child.start()
    child.join()
    translate.close()
    np.testing.assert_array_equal(results, expected)
    assert child.exitcode == 0


@pytest.mark.parametrize("precision", ["fp32", "int8"])
def test_exported_engine_is_checked_and_runs(precision, tmp_path):
    if not nvidia.list_installed_tensorrts():
        pytest.skip("needs tensorrt")
    min_psnr_db = MIN_PSNR_DB[precision]
    precision_options = (
        FP32 if precision == "fp32" else PrecisionOptions(precision, SAMPLES_DIRECTORY, min_psnr_db)
    )
    build, path = (
        BuildOptions(precision_options, sizes=((64, 64), None, (640, 480))),
        tmp_path / "m.engine",
    )
    assert export_tensorrt("vangogh", "a2b", path, build)[1] >= min_psnr_db
    assert_matches_cpu(Translator(path), load_model("vangogh"), precision, [(256, 256)])
