"""The files of a web export, and the download of onnxruntime-web."""

import json
import os
import shutil
from functools import partial
from pathlib import Path

import pytest
from browser import serve_like_nginx
from cli_runner import call_cli
from export_support import run_export
from support import assert_cli_error, needs_fused, run_cli, run_cli_without

from i2i.export.web.runtime_package import PACKAGE

TARBALL = os.environ.get("I2I_WEB_RUNTIME")

needs_tarball = pytest.mark.skipif(
    not TARBALL, reason=f"needs I2I_WEB_RUNTIME, the file from `npm pack {PACKAGE}`"
)


def test_export_keeps_existing_user_files(tmp_path):
    (tmp_path / "index.html").write_text("user content")
    assert_cli_error(run_cli("export", "web", "vangogh", "-o", tmp_path), "--overwrite")
    result = run_cli("export", "web", "vangogh", "-o", tmp_path / "index.html")
    assert_cli_error(result, "is a file")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["user content"]


@needs_tarball
def test_export_rejects_modified_tarball(tmp_path):
    data = bytearray(Path(TARBALL).read_bytes())
    data[4] ^= 1  # gzip's timestamp, so the archive still opens
    (modified_path := tmp_path / "modified.tgz").write_bytes(data)
    result = run_cli(
        "export", "web", "vangogh", "-o", tmp_path / "site", "--runtime", modified_path
    )
    assert_cli_error(result, "is not the tarball")
    assert not (tmp_path / "site").exists()


def test_export_rejects_source_inside_output_site(tmp_path, identity_path):
    source = shutil.copy(identity_path, tmp_path / "model.onnx")
    assert_cli_error(call_cli("export", "web", source, "-o", tmp_path), "overwrite an input")


@needs_fused
@needs_tarball
def test_export_without_webgpu_removes_earlier_model_and_needs_no_node(tmp_path, monkeypatch):
    run_export("web", "vangogh", "-o", tmp_path)
    manifest = json.loads((tmp_path / "i2i.json").read_text())
    assert manifest.items() >= {"title": "vangogh", "smallestSide": 1}.items()
    assert (tmp_path / "model.onnx").exists()
    monkeypatch.delenv("I2I_WEB_RUNTIME")
    monkeypatch.setenv("PATH", "")
    result = call_cli("export", "web", "vangogh", "-o", tmp_path, "--no-webgpu", check=True)
    assert "kernels are unchecked" in result.stderr
    assert "matches" not in result.stderr
    assert not [*tmp_path.glob("ort*"), *tmp_path.glob("*.onnx")]


@needs_tarball
def test_export_without_llvmlite_ships_onnxruntime_web(tmp_path):
    result = run_cli_without(["llvmlite"], "export", "web", "vangogh", "-o", tmp_path)
    assert result.returncode == 0, result.stderr
    assert "kernelVersion" not in json.loads((tmp_path / "i2i.json").read_text())
    assert (tmp_path / "ort.wasm.bundle.min.js").exists()


@needs_fused
@pytest.mark.skipif(not shutil.which("node"), reason="needs Node.js")
def test_export_rejects_kernels_that_differ_from_source(tmp_path, monkeypatch):
    from i2i.export.web import kernels

    compile_files = kernels.compile_kernel_files

    def compile_with_zero_weights(graph):
        files = compile_files(graph)
        return files | {"weights.bin": bytes(len(files["weights.bin"]))}

    monkeypatch.setattr(kernels, "compile_kernel_files", compile_with_zero_weights)
    result = call_cli("export", "web", "vangogh", "-o", tmp_path / "site", "--no-webgpu")
    assert_cli_error(result, "failed its check")
    assert not (tmp_path / "site").exists()


@needs_tarball
@pytest.mark.skipif(not shutil.which("npm"), reason="needs npm")
def test_export_fetches_runtime_once_from_configured_registry(tmp_path):
    name, version = PACKAGE.split("@")
    (registry := tmp_path / "registry").mkdir()
    shutil.copy(TARBALL, registry / "runtime.tgz")
    env = {key: value for key, value in os.environ.items() if key != "I2I_WEB_RUNTIME"}
    env |= {"I2I_CACHE_DIR": str(tmp_path / "cache"), "npm_config_cache": str(tmp_path / "npm")}
    env |= {"npm_config_update_notifier": "false", "npm_config_noproxy": "127.0.0.1"}
    run_web_export = partial(run_cli, "export", "web", "vangogh", cwd=tmp_path)
    env_without_npm = env | {"PATH": ""}
    assert_cli_error(run_web_export(env=env_without_npm), "needs npm")
    with serve_like_nginx(registry) as base_url:
        env["npm_config_registry"] = base_url
        assert "E404); check npm's registry" in run_web_export(env=env).stderr
        release = {"name": name, "version": version, "dist": {"tarball": f"{base_url}runtime.tgz"}}
        (registry / name).write_text(json.dumps({"name": name, "versions": {version: release}}))
        run_web_export(env=env, check=True)
    (tmp_path / "vangogh-web" / "page.js").unlink()
    run_web_export(env=env_without_npm, check=True)
    assert (tmp_path / "vangogh-web" / "page.js").exists()
