"""The C library, from C on x86-64 and on emulated arm64, and from Python."""

import io
import os
import platform
import resource
import shutil
import struct
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import reference
from cli_runner import call_cli
from export_support import run_export, write_random_model
from PIL import Image
from random_models import make_random_layers
from reference import MAX_ROUNDING_ERROR
from support import (
    assert_cli_error,
    compute_max_abs_error,
    needs_fused,
    run_cli,
    run_cli_without,
    save_image,
)

from i2i import EngineError, ModelError, Translator
from i2i.compiler.cpu.targets import detect_host_target
from i2i.formats.loading import load_model
from i2i.model.architectures import build_compact
from i2i.model.layers import Layer
from i2i.runtime.parity import compute_psnr_db, read_sample_photo

EXAMPLE_DIRECTORY = Path(__file__).parents[2] / "examples" / "c"
ARM_SYSROOT = "/usr/aarch64-linux-gnu"
QEMU_ARM64 = ("qemu-aarch64", "-L", ARM_SYSROOT)
FRAME_CLIENT_PATH = Path(__file__).with_name("frame_client.c")
# The middle layer has enough channels for a reduced precision.
WIDE_LAYERS = [Layer(3, 16, kernel=1), Layer(16, 16, kernel=1), Layer(16, 3, kernel=1, add=0)]
SMALL_LAYERS = [Layer(3, 8, stride=2), Layer(8, 3, upsample=True, padding="replicate", add=0)]


def require_programs(*programs):
    missing = [program for program in programs if not shutil.which(program)]
    return pytest.mark.skipif(bool(missing), reason=f"needs {', '.join(missing)}")


needs_slow_tests = pytest.mark.skipif(
    not os.environ.get("SLOW_TESTS"), reason="Zig first builds MinGW for a minute; set SLOW_TESTS=1"
)
pytestmark = [needs_fused, require_programs("cc", "ar")]


def run_program(*command, **options):
    return subprocess.run([*map(str, command)], check=True, capture_output=True, **options).stdout


def encode_ppm(image):
    Image.fromarray(image).save(ppm := io.BytesIO(), "PPM")
    return ppm.getvalue()


def translate_with_program(command, image):
    return np.asarray(Image.open(io.BytesIO(run_program(*command, input=encode_ppm(image)))))


def build_arm64_program(source, library):
    directory, program = library.parent, library.with_name(source.stem)
    zig = (sys.executable, "-m", "ziglang", "cc", "-O1", "-target", "aarch64-linux-gnu.2.27")
    run_program(*zig, source, f"-I{directory}", library, f"-Wl,-rpath,{directory}", "-o", program)
    return program


@pytest.fixture(scope="module")
def library_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("native")
    run_cli("export", "native", "cartoon", "-o", directory, check=True)
    return directory


@pytest.fixture(scope="module")
def example_program(library_directory):
    if not shutil.which("cmake"):
        pytest.skip("needs cmake")
    build_directory, define = library_directory / "build", f"-DMODEL_DIR={library_directory}"
    run_program("cmake", "-S", EXAMPLE_DIRECTORY, "-B", build_directory, define)
    run_program("cmake", "--build", build_directory)
    return build_directory / "translate"


@pytest.mark.parametrize("isa", ["avx512", "avx2"])
def test_c_example_matches_fused_engine(example_program, isa, make_random_image, monkeypatch):
    translator = Translator(engine="fused")
    monkeypatch.setenv("I2I_MAX_ISA", isa)
    for size in [(1, 1), (33, 47), (257, 130), (4001, 1203)]:  # the last one streams
        image = make_random_image(*size)
        actual = translate_with_program([example_program], image)
        assert compute_max_abs_error(actual, translator(image)) <= 1


def test_nv12_example_matches_python(example_program):
    frames = np.random.default_rng(0).integers(0, 256, (2, 36, 40), np.uint8)
    program = example_program.with_name("filter_nv12")
    actual = np.frombuffer(run_program(program, 40, 24, 1, input=frames.tobytes()), np.uint8)
    translator = Translator("cartoon")
    expected = [translator(frame, pixel_format="nv12", yuv_matrix="bt709") for frame in frames]
    assert compute_max_abs_error(actual.reshape(frames.shape), expected) <= 1


def test_library_is_small_and_needs_only_libc(library_directory):
    for name in ("libmodel.so", "libmodel.a"):
        assert (library_directory / name).stat().st_size < 9e6
    dependencies = run_program("ldd", library_directory / "libmodel.so").decode()
    assert all(
        line.split()[0].startswith(("linux-vdso", "/lib", "libc.", "libm.", "libpthread", "libdl"))
        for line in dependencies.splitlines()
    )


def test_library_returns_out_of_memory_status(example_program):
    def limit_address_space():
        resource.setrlimit(resource.RLIMIT_AS, (2**27, 2**27))

    wide_ppm = encode_ppm(np.zeros((100, 60000, 3), np.uint8))
    result = subprocess.run(
        [example_program], input=wide_ppm, capture_output=True, preexec_fn=limit_address_space
    )
    assert result.returncode == 2 and not result.stdout


@require_programs("qemu-x86_64")
def test_library_returns_unsupported_cpu_status_without_avx2(example_program, make_random_image):
    command = ["qemu-x86_64", "-cpu", "Nehalem", example_program]
    ppm = encode_ppm(make_random_image(4, 4))
    assert subprocess.run(command, input=ppm, capture_output=True).returncode == 3


@require_programs("valgrind")
def test_library_is_thread_safe_and_leak_free(tmp_path):
    source = write_random_model(tmp_path / "m.onnx", SMALL_LAYERS)
    run_export("native", source, "-o", tmp_path, "--name", "paint")
    client_source, program = Path(__file__).with_name("concurrent_client.c"), tmp_path / "client"
    link_options = (tmp_path / "libpaint.so", f"-Wl,-rpath,{tmp_path}", "-lpthread")
    run_program("cc", client_source, f"-I{tmp_path}", *link_options, "-o", program)
    valgrind_options = ("--leak-check=full", "--errors-for-leak-kinds=all", "--error-exitcode=9")
    assert run_program("valgrind", *valgrind_options, program) == run_program(program) == b"ok\n"


ARM_TEST_LAYERS = {
    "compact": build_compact(6),
    "heavy": [
        Layer(3, 64, stride=2, kernel=7, padding="reflect", activation="relu"),
        Layer(64, 64, kernel=4, stride=2, activation="leaky"),
        Layer(64, 64, kernel=4, transposed=True, join=1, activation="relu"),
        Layer(128, 3, kernel=4, transposed=True, norm=False, activation="tanh"),
    ],
    "random": make_random_layers(4),
    "vangogh": None,
}


@require_programs("qemu-aarch64")
@pytest.mark.skipif(not Path(ARM_SYSROOT).exists(), reason="needs libc6-arm64-cross")
@pytest.mark.parametrize("name", ARM_TEST_LAYERS)
def test_arm64_library_matches_reference_under_qemu(name, tmp_path, make_random_image):
    layers = ARM_TEST_LAYERS[name]
    source = write_random_model(tmp_path / "m.onnx", layers) if layers else name
    run_export("native", source, "-o", tmp_path, "--target", "linux-arm64")
    library = tmp_path / ("libmodel.a" if name == "random" else "libmodel.so")
    program = build_arm64_program(EXAMPLE_DIRECTORY / "translate.c", library)
    generator = load_model(source).generator
    for size in [(13, 11), (45, 67)]:
        image = make_random_image(*size)
        actual = translate_with_program([*QEMU_ARM64, program], image)
        expected = reference.translate(generator, image)
        assert compute_max_abs_error(actual, expected) < MAX_ROUNDING_ERROR


@pytest.mark.parametrize(
    ("target", "shared_name", "magic", "expected_string"),
    [
        ("android-arm64", "libmodel.so", b"\x7fELF", b"libc.so"),
        ("macos-arm64", "libmodel.dylib", b"\xcf\xfa\xed\xfe\x0c", b"@rpath/libmodel.dylib"),
        pytest.param("windows-x86_64", "model.dll", b"MZ", b"KERNEL32.dll", marks=needs_slow_tests),
    ],
)
def test_export_links_for_other_platforms(target, shared_name, magic, expected_string, tmp_path):
    source = write_random_model(tmp_path / "m.onnx", SMALL_LAYERS)
    run_export("native", source, "-o", tmp_path, "--target", target)
    data = (tmp_path / shared_name).read_bytes()
    assert data.startswith(magic) and expected_string in data and b"model_translate" in data
    assert (tmp_path / "libmodel.a").read_bytes().startswith(b"!<arch>")


@pytest.mark.parametrize(("target", "platform_id"), [("ios-arm64", 2), ("ios-simulator-arm64", 7)])
def test_ios_export_is_a_static_library_for_that_platform(target, platform_id, tmp_path):
    """Xcode rejects an archive in which any object has another platform in LC_BUILD_VERSION."""
    source = write_random_model(tmp_path / "m.onnx", SMALL_LAYERS)
    run_export("native", source, "-o", tmp_path / "ios", "--target", target)
    assert {path.name for path in tmp_path.glob("ios/[!.]*")} == {"model.h", "libmodel.a"}
    archive = (tmp_path / "ios/libmodel.a").read_bytes()
    assert b"__.SYMDEF" in archive[:100] and b"_model_translate_frame" in archive
    object_count = archive.count(struct.pack("<2I", 0xFEEDFACF, 0x0100000C))  # Mach-O, arm64
    assert archive.count(struct.pack("<4I", 0x32, 24, platform_id, 15 << 16)) == object_count > 1


@require_programs("qemu-aarch64")
@pytest.mark.skipif(not Path(ARM_SYSROOT).exists(), reason="needs libc6-arm64-cross")
@pytest.mark.parametrize(("precision", "min_psnr_db"), [("fp16", 45), ("int8", 33)])
def test_reduced_precision_runs_on_cpus_with_its_instructions(precision, min_psnr_db, tmp_path):
    source = write_random_model(tmp_path / "m.onnx", WIDE_LAYERS)
    run_export(
        "native", source, "-o", tmp_path, "--target", "linux-arm64", "--precision", precision
    )
    program = build_arm64_program(EXAMPLE_DIRECTORY / "translate.c", tmp_path / "libmodel.a")
    image = read_sample_photo((67, 45))[:, ::-1]
    expected = reference.translate(load_model(source).generator, image)
    fallback, reduced = (
        translate_with_program([*QEMU_ARM64, "-cpu", cpu, program], image)
        for cpu in ("cortex-a72", "cortex-a76")
    )
    assert compute_max_abs_error(fallback, expected) < MAX_ROUNDING_ERROR
    assert compute_psnr_db(reduced, expected) > min_psnr_db
    assert not np.array_equal(reduced, fallback)
    if precision == "fp16":  # the row kernels are the same in every precision
        client = build_arm64_program(FRAME_CLIENT_PATH, tmp_path / "libmodel.a")
        assert run_program(*QEMU_ARM64, "-cpu", "cortex-a76", client) == b"fp16\n"


@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs x86-64")
def test_reduced_precision_export_checks_its_psnr(tmp_path):
    source = write_random_model(tmp_path / "m.onnx", WIDE_LAYERS)
    arguments = ("export", "native", source, "--precision", "bf16")
    assert_cli_error(call_cli(*arguments, "--min-psnr", 200), "failed its check in bf16")
    assert not list(tmp_path.glob("*/lib*"))
    assert "bf16 kernels reach a PSNR" in call_cli(*arguments, check=True).stderr
    translator = Translator(tmp_path / "m-native-bf16/libmodel.so", "native")
    assert translator.precision == ("bf16" if "bf16" in detect_host_target().precisions else "fp32")


def test_native_engine_runs_renamed_library_without_llvmlite(
    library_directory, tmp_path, make_random_image
):
    library = shutil.copy(library_directory / "libmodel.so", tmp_path / "other.so")
    batch = make_random_image(2, 31, 45)
    translator, expected = Translator(library, "native"), Translator()(batch)
    assert compute_max_abs_error(translator(batch), expected) <= 1
    assert compute_max_abs_error(translator(batch.astype(np.uint16) * 257) / 257, expected) <= 1
    arguments = (save_image(tmp_path / "in.png", batch[0]), "-o", tmp_path / "out.png")
    result = run_cli_without(["llvmlite"], "run", *arguments, "-m", library, "--engine", "native")
    assert result.returncode == 0, result.stderr
    assert compute_max_abs_error(Image.open(tmp_path / "out.png"), expected[0]) <= 1


def test_library_loads_only_with_explicit_native_engine(library_directory, tmp_path):
    library = shutil.copy(library_directory / "libmodel.so", tmp_path / "untrusted.so")
    mapping_count = Path("/proc/self/maps").read_text().count("i2i-library")
    with pytest.raises(EngineError, match="holds code"):
        Translator(library)
    assert Path("/proc/self/maps").read_text().count("i2i-library") == mapping_count
    (tmp_path / "corrupt.so").write_bytes(b"no library")
    with pytest.raises(ModelError, match="cannot load"):
        Translator(tmp_path / "corrupt.so", "native")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--name", "my model"], "not a valid C function prefix"),
        (["--precision", "bf16", "--target", "linux-arm64"], "no bf16 kernels"),
        (["--min-psnr", "20"], "does not apply to fp32"),
        ([], "--overwrite"),
    ],
)
def test_export_writes_nothing_for_invalid_arguments(options, cause, tmp_path):
    (tmp_path / "model.h").write_text("the user's header")
    options = [*options, "--overwrite"] if options else []
    assert_cli_error(call_cli("export", "native", "vangogh", "-o", tmp_path, *options), cause)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["the user's header"]
