"""The tensorrt engine on fakes, and the fake TensorRT against the real bindings."""

import enum
import inspect
import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import reference
from fake_nvidia import FakeDriver, FakeTensorRt, get_side_package_directory, upload_to_fake_gpu
from PIL import Image
from support import GRAPH_ENGINE, compute_max_abs_error, make_random_network

from i2i import EngineError, PictureError, Translator
from i2i.export.quantization import FP32, PrecisionOptions
from i2i.export.tensorrt import BuildOptions, export_tensorrt
from i2i.formats.loading import load_model
from i2i.formats.onnx_builder import build_model
from i2i.formats.onnx_file import parse_model
from i2i.formats.tensorrt_archive import Profile, TensorRtPlan, TensorRtTarget
from i2i.model.architectures import build_edge
from i2i.runtime.engines import nvidia, registry
from i2i.runtime.engines.nvidia import driver as cuda_driver
from i2i.runtime.engines.nvidia import host_memory, ranking, tensorrt_library

SIZES = ((20, 20), (40, 30), (100, 80))


@pytest.fixture
def gpu(monkeypatch):
    yield FakeDriver().install(monkeypatch)
    cuda_driver.get_gpu.cache_clear()


@pytest.fixture
def trt(gpu, monkeypatch, tmp_path):
    fake = FakeTensorRt(gpu)
    monkeypatch.setitem(sys.modules, "tensorrt", fake.module)
    for absent in ("triton", "tensorrt_rtx"):
        monkeypatch.setitem(sys.modules, absent, None)
    specs = {name: spec for name, spec in registry.ENGINES.items() if name != "cuda"}
    monkeypatch.setattr(registry, "ENGINES", specs)
    monkeypatch.setenv("I2I_CACHE_DIR", str(tmp_path / "cache"))
    reset_process_state()
    yield fake
    reset_process_state()


def reset_process_state():
    tensorrt_library._load_library.cache_clear()
    cuda_driver.get_gpu.cache_clear()


@pytest.fixture(scope="module")
def small_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("small") / "small.onnx"
    path.write_bytes(
        build_model("small", make_random_network(build_edge(4)).fold_weights()).onnx_bytes
    )
    return path


def assert_matches_reference(translate, path, batch):
    generator = load_model(path).generator
    for pixels, result in zip(batch, translate(batch), strict=True):
        assert compute_max_abs_error(result, reference.translate(generator, pixels)) < 1


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_batches_of_changing_sizes_match_reference(trt, small_path, make_random_image, precision):
    translate = Translator(small_path, precision=precision)
    assert translate.engine == "tensorrt"
    for shape in [(1, 9, 14), (5, 9, 14), (2, 1, 1), (0, 4, 4), (3, 9, 14)]:
        assert_matches_reference(translate, small_path, make_random_image(*shape))
    entries = [path.read_bytes() for path in Path(os.environ["I2I_CACHE_DIR"]).glob("tensorrt/*")]
    (graph,) = (data.partition(b"]]\n")[2] for data in entries if b"]]\n" in data)
    assert parse_model("cached", graph).precision == precision


def test_shape_is_captured_once_and_batch_synchronizes_once(
    trt, gpu, small_path, make_random_image
):
    translate = Translator(small_path, "tensorrt")
    gpu.calls.clear()
    translate(make_random_image(4, 8, 8))
    assert (gpu.calls.count("cuGraphInstantiate"), gpu.calls.count("cuGraphLaunch")) == (1, 3)
    gpu.calls.clear()
    translate(make_random_image(4, 8, 8))
    assert not {"cuMemAlloc", "cuMemHostRegister", "cuGraphInstantiate"} & set(gpu.calls)
    assert gpu.calls.count("cuStreamSynchronize") == 1


@pytest.mark.parametrize(
    "function", ["cuStreamEndCapture", "cuGraphInstantiate", "cuMemHostRegister"]
)
def test_engine_runs_without_graph_or_pinned_memory(
    trt, gpu, small_path, make_random_image, function
):
    gpu.failing = {function: "CUDA_ERROR_NOT_SUPPORTED"}
    assert_matches_reference(
        Translator(small_path, "tensorrt", "fp32"), small_path, make_random_image(3, 9, 14)
    )


def test_kept_results_are_never_reused_and_pin_limited_memory(
    trt, gpu, small_path, make_random_image, monkeypatch
):
    translate, images = Translator(small_path, "tensorrt"), make_random_image(6, 9, 9)
    monkeypatch.setattr(host_memory, "MAX_PINNED_BYTES", 4 * images[0].nbytes)
    expected = [translate(image)[::-1, 2:].copy() for image in images]
    views = [translate(image)[::-1, 2:] for image in images]
    assert len(gpu.registered) == 4
    translate.close()
    np.testing.assert_array_equal(views, expected)


@pytest.mark.parametrize("bgr", [False, True])
@pytest.mark.parametrize("index", [..., 1, np.s_[::-1, :, ::2], np.s_[:0]], ids=str)
@pytest.mark.parametrize("out_kind", [None, "separate", "input"])
def test_cuda_array_is_translated_without_host_copy(
    trt, gpu, small_path, make_random_image, bgr, index, out_kind
):
    translate, batch = Translator(small_path, "tensorrt"), make_random_image(2, 9, 14)
    expected, array = translate(batch[index], bgr=bgr), upload_to_fake_gpu(gpu, batch)[index]
    out = {"separate": upload_to_fake_gpu(gpu, batch[index] * 0), "input": array}.get(out_kind)
    gpu.completed.clear()
    actual = translate(array, bgr=bgr, out=out)
    np.testing.assert_array_equal(actual.values, expected)
    assert not {"upload", "download"} & set(gpu.completed) and all(array.stream_handles)
    assert actual is out or out is None
    assert out is array or np.array_equal(array.values, batch[index])


def test_unsuitable_cuda_arrays_are_rejected(trt, gpu, small_path, make_random_image):
    translate, image = Translator(small_path, "tensorrt"), make_random_image(9, 9)
    array = upload_to_fake_gpu(gpu, image)
    for source, out, cause in [
        (upload_to_fake_gpu(gpu, image / 255), None, "another type than uint8"),
        (array[..., :2], None, r"shape \(9, 9, 2\)"),
        (upload_to_fake_gpu(gpu, image, device_index=1), None, "not on the engine's GPU"),
        (array, image, "out is not on the engine's GPU"),
        (array, array[1:], "out has shape"),
    ]:
        with pytest.raises(PictureError, match=cause):
            translate(source, out=out)
    with pytest.raises(PictureError, match="cannot take a CUDA array"):
        Translator(small_path, GRAPH_ENGINE)(array)


def test_auto_precision_is_fp16_only_where_check_passes(trt, small_path, caplog):
    caplog.set_level("INFO")
    assert Translator(small_path).precision == "fp16" and "runs in fp16" in caplog.text
    assert Translator(small_path, precision="fp32").precision == "fp32"
    corrupted_calls = iter(range(2))  # the black frame and the photo of the first check
    trt.corrupt_result = lambda image, result: (
        result if next(corrupted_calls, None) is None else result ^ 16
    )
    translate = Translator(small_path)
    assert (translate.engine, translate.precision) == ("tensorrt", "fp32")
    assert "not using fp16: the tensorrt engine failed its check" in caplog.text


def test_auto_picks_fastest_gpu_engine_and_caches_choice(
    trt, small_path, identity_path, monkeypatch
):
    opened, latencies = [], {"tensorrt": 2.0, "triton": 1.0}

    def create_fake_engine(spec, *_):
        opened.append(spec.name)
        return lambda: latencies[spec.name]

    monkeypatch.setattr(registry, "_create_engine", create_fake_engine)
    monkeypatch.setattr(ranking, "measure_latency_seconds", lambda engine: engine())
    assert [Translator(small_path).engine for _ in range(2)] == ["triton", "triton"]
    assert opened == ["tensorrt", "triton", "triton"]
    latencies["tensorrt"] = 0.5
    assert Translator(identity_path).engine == "tensorrt"


@pytest.fixture
def rtx(trt, gpu, monkeypatch):
    fake = FakeTensorRt(gpu, "tensorrt_rtx")
    monkeypatch.setitem(sys.modules, "tensorrt", None)
    monkeypatch.setitem(sys.modules, "tensorrt_rtx", fake.module)
    return fake


@pytest.mark.parametrize("is_capturable", [True, False])
def test_rtx_captures_only_capturable_context(
    rtx, gpu, small_path, make_random_image, is_capturable
):
    rtx.is_capturable = is_capturable
    assert_matches_reference(
        Translator(small_path, "tensorrt", "fp32"), small_path, make_random_image(3, 9, 14)
    )
    assert ("cuGraphLaunch" in gpu.calls) == is_capturable


def test_rtx_reuses_specialized_kernels_across_processes(rtx, small_path, make_random_image):
    counts = []
    for width in (9, 9, 10):
        reset_process_state()
        Translator(small_path, "tensorrt")(make_random_image(9, width))
        counts.append(rtx.specialization_count)
    assert counts == [3, 3, 4]  # the check on loading has two sizes


def test_rtx_plan_for_ampere_is_rebuilt_on_turing(
    rtx, gpu, small_path, make_random_image, tmp_path, caplog
):
    export_tensorrt(
        str(small_path), "a2b", path := tmp_path / "m.engine", BuildOptions(FP32, sizes=SIZES)
    )
    gpu.capability = (7, 5)
    reset_process_state()
    assert_matches_reference(Translator(path), small_path, make_random_image(1, 30, 30))
    assert "any RTX GPU from Ampere on" in caplog.text and "any Turing GPU" in caplog.text


def test_capture_survives_garbage_collection_of_memory(gpu):
    with cuda_driver.get_gpu().activate_context():
        garbage = [cuda_driver.DeviceMemory(8)]
        cuda_driver.CudaStream().capture(lambda stream: garbage.clear())
    assert not gpu.memory


def test_engine_is_thread_safe_and_preserves_uint16(trt, small_path, make_random_image):
    translate, images = (
        Translator(small_path, "tensorrt"),
        [make_random_image(9, 9 + n % 2) for n in range(8)],
    )
    with ThreadPoolExecutor(3) as pool:
        for pixels, result in zip(images, list(pool.map(translate, images)), strict=True):
            actual = translate(pixels * np.uint16(257))
            assert actual.dtype == np.uint16 and np.array_equal(actual, result * np.uint16(257))


def test_close_frees_all_gpu_resources(trt, gpu, small_path):
    with Translator(small_path, "tensorrt"):
        assert gpu.registered
    assert not gpu.memory and not gpu.registered and not gpu.objects


def test_engines_are_cached_by_model_precision_version_and_gpu(trt, gpu, small_path, identity_path):
    def count_builds(*arguments):
        reset_process_state()
        previous_count = len(trt.builds)
        Translator(*arguments)
        return len(trt.builds) - previous_count

    assert [count_builds(small_path), count_builds(small_path)] == [1, 0]
    assert count_builds(small_path, "tensorrt", "fp32") == count_builds(identity_path) == 1
    assert trt.received_timing_caches == [b"", b"timings", b"timings"]
    gpu.name = "Another GPU"
    assert count_builds(small_path) == 1 and trt.received_timing_caches[-1] == b""
    trt.module.__version__ = "11.0.0"
    assert [count_builds(small_path), count_builds(small_path)] == [1, 0]
    for path in Path(os.environ["I2I_CACHE_DIR"], "tensorrt").iterdir():
        path.write_bytes(b"corrupt")
    assert [count_builds(small_path), count_builds(small_path)] == [1, 0]


def test_image_beyond_profile_builds_larger_plan(trt, small_path, make_random_image):
    translate = Translator(small_path, "tensorrt")
    for width in (1281, 1900, 5):
        assert_matches_reference(translate, small_path, make_random_image(1, 3, width))
    assert [shapes[2] for shapes in trt.builds] == [(1, 1280, 1280, 3), (1, 1280, 1920, 3)]


@pytest.mark.parametrize("width", [2000, 20000])
def test_failed_build_rejects_only_that_image(trt, small_path, make_random_image, width):
    translate, trt.failing = Translator(small_path, "tensorrt"), {"build_serialized_network"}
    with pytest.raises(PictureError, match=f"no engine for a {width}x1 image"):
        translate(make_random_image(1, width))
    assert_matches_reference(translate, small_path, make_random_image(1, 9, 9))


def test_fixed_size_model_resizes_input_and_output(trt, make_random_image):
    path, pixels = (
        Path(__file__).parents[1] / "formats/2-coded/model.onnx",
        make_random_image(21, 50),
    )
    expected = Translator(path, GRAPH_ENGINE)(pixels)
    assert compute_max_abs_error(Translator(path, "tensorrt")(pixels), expected) <= 1


@pytest.fixture
def engine_path(trt, small_path, tmp_path):
    _, psnr = export_tensorrt(
        str(small_path), "a2b", tmp_path / "m.engine", BuildOptions(FP32, sizes=SIZES)
    )
    assert psnr > 45
    return tmp_path / "m.engine"


def test_archive_runs_only_sizes_in_its_profile(trt, engine_path, small_path, make_random_image):
    translate = Translator(engine_path)
    for height, width in [(19, 30), (30, 101)]:
        with pytest.raises(PictureError, match=f"takes 20x20 to 100x80, not {width}x{height}"):
            translate(make_random_image(height, width))
    assert_matches_reference(translate, small_path, make_random_image(2, 80, 20))
    assert len(trt.builds) == 1


@pytest.mark.parametrize("change", ["gpu", "version"])
def test_archive_for_another_target_is_rebuilt(
    trt, gpu, engine_path, small_path, make_random_image, caplog, change
):
    setattr(*((gpu, "name", "Orin") if change == "gpu" else (trt.module, "__version__", "11.1")))
    reset_process_state()
    assert_matches_reference(Translator(engine_path), small_path, make_random_image(1, 30, 30))
    assert "built for tensorrt 10.3.0 on Fake GPU" in caplog.text
    assert trt.builds[1] == trt.builds[0]


def test_archive_of_format_1_loads_all_fields(trt):
    """Its plan is a placeholder. A real one takes megabytes, and serves one TensorRT release."""
    path = Path(__file__).parents[1] / "formats/3-fp16/model.engine"
    target = TensorRtTarget("tensorrt_rtx", "1.7.1.116", "Linux x86_64", "any RTX GPU")
    profile = Profile((2, 1), (48, 40), (64, 56))
    assert load_model(path).plan == TensorRtPlan(target, profile, "fp16", b"not a plan")
    before, after = np.hsplit(np.asarray(Image.open(path.with_name("before_and_after.png"))), 2)
    assert (
        compute_max_abs_error(Translator(path)(before), after)
        <= 1
        < compute_max_abs_error(before, after)
    )
    assert trt.builds == [((1, 1, 2, 3), (1, 40, 48, 3), (1, 56, 64, 3))]


def test_export_rejects_parity_failure_at_max_size(trt, small_path, tmp_path):
    trt.corrupt_result = lambda image, result: (
        result ^ 16 * (image.shape[2] == 100 and np.ptp(image) > 0)
    )
    build = BuildOptions(PrecisionOptions("fp16"), sizes=SIZES)
    with pytest.raises(EngineError, match="a photo of 100x80"):
        export_tensorrt(str(small_path), "a2b", tmp_path / "m.engine", build)
    assert not (tmp_path / "m.engine").exists()


def test_auto_skips_engine_that_fails_parity_check(trt, small_path, caplog, monkeypatch):
    trt.corrupt_result = lambda image, result: result ^ 16 if np.ptp(image) else result
    with pytest.raises(EngineError, match=r"failed its check .* a photo"):
        Translator(small_path, precision="fp16")
    caplog.set_level("INFO")
    monkeypatch.delitem(registry.ENGINES, "fused")  # it would compile for seconds
    assert Translator(small_path).engine == GRAPH_ENGINE
    assert "skipping an engine: the tensorrt engine failed its check" in caplog.text


def test_auto_preserves_16_bits_when_gpu_is_present(trt, identity_path):
    translate = Translator(identity_path)
    pixels = np.random.default_rng(0).integers(0, 65536, (21, 34, 3), np.uint16)
    assert translate.engine == "tensorrt"
    assert np.array_equal(translate(pixels), pixels)


def test_tensorrt_failures_raise_with_logged_reason(trt, small_path, tmp_path):
    fallible = {
        name
        for kind in vars(trt.module).values()
        if inspect.isclass(kind)
        for name, method in vars(kind).items()
        if hasattr(method, "__wrapped__") and name[0] != "_"
    }
    assert len(fallible) == 15
    for name in sorted(fallible):
        os.environ["I2I_CACHE_DIR"], trt.failing = str(tmp_path / name), {name}
        with pytest.raises(EngineError, match=rf"TensorRT could not .*\({name} went wrong\); "):
            Translator(small_path, "tensorrt")


def test_cuda_error_statuses_raise(trt, gpu, small_path):
    translate = Translator(small_path, "tensorrt")
    used = {name for name in gpu.calls if not re.search("Free|Destroy|Pop|Push|egister", name)}
    used -= {"cuStreamBeginCapture", "cuStreamEndCapture", "cuGraphInstantiate"}  # optional
    translate.close()
    assert len(used) >= 10
    for name in sorted(used):
        gpu.failing = {name: "CUDA_ERROR_UNKNOWN"}
        reset_process_state()
        with pytest.raises(EngineError, match=f"{name} failed with CUDA_ERROR_UNKNOWN"):
            Translator(small_path, "tensorrt")


def test_engine_recovers_from_out_of_memory(trt, gpu, small_path, make_random_image):
    translate, gpu.memory_limit = Translator(small_path, "tensorrt"), 500_000
    with pytest.raises(PictureError, match="300x400 image does not fit"):
        translate(make_random_image(400, 300))
    assert_matches_reference(translate, small_path, make_random_image(2, 9, 9))


def test_missing_packages_error_names_extra(gpu, monkeypatch):
    monkeypatch.setattr(nvidia, "find_spec", lambda name: None)
    for engine, remedy in (("tensorrt", r"\.\[tensorrt\]"), ("triton", r"\.\[gpu\]")):
        with pytest.raises(EngineError, match=remedy):
            Translator(engine=engine)


DESCRIBE_BINDINGS_SCRIPT = """
import importlib, json, sys
trt = importlib.import_module(sys.argv[1])
classes = {**vars(trt), "Severity": trt.ILogger.Severity}
print(json.dumps({
    name: {member: str(getattr(kind, member).__doc__) for member in dir(kind)}
    for name, kind in classes.items() if isinstance(kind, type)
}))
"""
# Used on paths that the fake does not take, but real RTX builds do.
ALSO_USED = {
    "OnnxParser": ["get_error"],
    "ParserError": ["desc", "node_name", "node_operator"],
    "ILogger": ["log"],
    "ITensor": ["name"],
}
RTX_ONLY = {"IRuntimeConfig": ["dynamic_shapes_kernel_specialization_strategy"]}


def list_overload_parameters(documentation, count):
    """For each overload that can be called with `count` arguments, those arguments' names."""
    for parameters in re.findall(r"\(self: [\w.]+(.*)\) ->", documentation):
        declarations = re.split(r", (?=\w+: )", parameters)[1:]
        if sum(" = " not in parameter for parameter in declarations) <= count <= len(declarations):
            yield [parameter.partition(":")[0] for parameter in declarations[:count]]


@pytest.mark.parametrize("release", ["tensorrt-10", "tensorrt-11", "tensorrt_rtx"])
def test_fake_tensorrt_matches_real_signatures(release):
    if rtx := release == "tensorrt_rtx":
        module, environment = pytest.importorskip(release).__name__, None
    else:
        module, environment = (
            "tensorrt_bindings",
            os.environ
            | {"PYTHONPATH": get_side_package_directory(release), "PYENV_VERSION": "3.12"},
        )
    command = [
        "python3.12" if release == "tensorrt-10" else sys.executable,
        "-c",
        DESCRIBE_BINDINGS_SCRIPT,
        module,
    ]
    real = json.loads(subprocess.check_output(command, env=environment))
    module = FakeTensorRt(None, "tensorrt_rtx" if rtx else "tensorrt").module
    for name, kind in {**vars(module), "Severity": module.ILogger.Severity}.items():
        if not inspect.isclass(kind):
            continue
        inherited = {k: v for base in kind.__mro__[-2::-1] for k, v in vars(base).items()}
        members = kind.__members__ if issubclass(kind, enum.Enum) else inherited
        for member, value in members.items():
            if member[0] == "_" and member != "__init__":
                continue
            assert member in real[name], (name, member)
            if inspect.isfunction(value) and (member[0] != "_" or name[0] != "I"):
                expected = list(inspect.signature(value).parameters)[1:]
                assert expected in list(
                    list_overload_parameters(real[name][member], len(expected))
                ), (name, member)
    for name, members in [*ALSO_USED.items(), *(RTX_ONLY.items() if rtx else ())]:
        assert set(members) <= real[name].keys(), name
