"""The cache of compiled kernels, across processes."""

import os
import subprocess
from dataclasses import replace

import pytest
from support import build_cli_command, needs_fused, run_cli, save_image

from i2i.compiler.cpu.kernels import ClearKernel
from i2i.compiler.cpu.objects import trace_kernel
from i2i.compiler.cpu.targets import AVX2
from i2i.formats.onnx_builder import build_model
from i2i.model.layers import Layer
from i2i.network.generator import GeneratorNetwork

pytestmark = needs_fused


@pytest.fixture
def translate(tmp_path, make_random_image):
    """Return a function that runs i2i-run on a new size and new weights, and returns its stderr."""
    sizes = iter(range(10, 100, 7))

    def run_translation(cache):
        generator = GeneratorNetwork([Layer(3, 3)]).fold_weights()
        (tmp_path / "m.onnx").write_bytes(build_model("m", generator).onnx_bytes)
        save_image(tmp_path / "in.png", make_random_image(next(sizes), next(sizes)))
        # With an empty PATH there is no C compiler or linker to depend on.
        env = {**os.environ, "I2I_CACHE_DIR": str(cache), "PATH": ""}
        arguments = ("in.png", "-o", "out.png", "-m", "m.onnx", "--engine", "fused")
        return run_cli("run", *arguments, cwd=tmp_path, env=env, check=True).stderr

    return run_translation


def test_kernels_compile_once_for_all_sizes_and_weights(translate, tmp_path):
    assert "compiling" in translate(tmp_path / "cache")
    assert "compiling" not in translate(tmp_path / "cache")


def test_corrupt_kernel_is_recompiled(translate, tmp_path):
    translate(tmp_path / "cache")
    kernel_path = next((tmp_path / "cache/kernels").iterdir())
    kernel_path.write_bytes(kernel_path.read_bytes()[:-100])
    assert "compiling 1 " in translate(tmp_path / "cache")


def test_concurrent_processes_share_empty_cache(translate, tmp_path):
    translate(tmp_path / "first")
    env = {**os.environ, "I2I_CACHE_DIR": str(tmp_path / "cache")}
    commands = [
        build_cli_command("run", "in.png", "-o", f"{index}.png", "-m", "m.onnx")
        for index in range(4)
    ]
    processes = [subprocess.Popen(command, cwd=tmp_path, env=env) for command in commands]
    assert [process.wait() for process in processes] == [0] * 4
    assert len({(tmp_path / f"{name}.png").read_bytes() for name in (*range(4), "out")}) == 1
    assert "compiling" not in translate(tmp_path / "cache")


def test_cache_key_depends_on_the_target():
    targets = [AVX2, replace(AVX2, extensions=()), replace(AVX2, triple="x86_64-w64-windows-gnu")]
    assert len({trace_kernel(ClearKernel(), target).symbol for target in targets}) == len(targets)


def test_unwritable_cache_only_warns(translate, tmp_path):
    (tmp_path / "file").touch()
    assert "cannot write to the cache" in translate(tmp_path / "file")
