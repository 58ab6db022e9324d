"""The Python examples and the docs. opencv_loop.py is tested with the live pipeline."""

import gzip
import io
import re
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from fastapi.testclient import TestClient
from PIL import Image
from support import compute_max_abs_error, needs_onnx_runtime, save_image

from i2i import Translator

ROOT = Path(__file__).parents[2]


def encode_png(image):
    Image.fromarray(image).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def test_service_translates_and_rejects_invalid_files(make_random_image, model_path, monkeypatch):
    monkeypatch.setenv("MODEL", str(model_path))
    client = TestClient(runpy.run_path(ROOT / "examples/service.py")["app"])
    image = make_random_image(21, 34)
    response = client.post("/translate", content=encode_png(image))
    assert np.array_equal(Image.open(io.BytesIO(response.content)), Translator(model_path)(image))
    corrupt = [b"", encode_png(image)[:200]]
    too_large = [encode_png(np.zeros((5001, 5000), bool)), bytes(30_000_001)]
    actual = [client.post("/translate", content=body).status_code for body in corrupt + too_large]
    assert actual == [400, 400, 413, 413]


@needs_onnx_runtime
def test_onnx_runtime_example_runs_without_i2i(tmp_path, make_random_image, model_path):
    image, script = make_random_image(21, 34), (ROOT / "examples/stock_onnxruntime.py").read_text()
    script_without_i2i = f"import sys; sys.modules['i2i'] = None\n{script}"
    paths = [model_path, save_image(tmp_path / "in.png", image), tmp_path / "out.png"]
    subprocess.run([sys.executable, "-c", script_without_i2i, *paths], check=True)
    assert compute_max_abs_error(Image.open(paths[2]), Translator(model_path)(image)) <= 1


def test_mnist_example_writes_disjoint_domains(tmp_path):
    digits = np.random.default_rng(0).integers(0, 256, (4, 28, 28), np.uint8)
    for split in ("train", "t10k"):
        images_file, labels_file = bytes(16) + digits.tobytes(), bytes(8 + len(digits))
        (tmp_path / f"{split}-images-idx3-ubyte.gz").write_bytes(gzip.compress(images_file))
        (tmp_path / f"{split}-labels-idx1-ubyte.gz").write_bytes(gzip.compress(labels_file))
    options = ["--morph", "invert", "--morph", "flip", "--count", "2"]
    command = [sys.executable, ROOT / "examples/mnist.py", tmp_path, tmp_path / "out", *options]
    subprocess.run(command, check=True)
    for split in ("train", "test"):
        for domain, expected in (("A", digits[:2]), ("B", 255 - digits[2:, :, ::-1])):
            paths = sorted((tmp_path / "out" / f"{split}{domain}").iterdir())
            assert np.array_equal([Image.open(path) for path in paths], expected)


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *ROOT.glob("docs/*.md")], ids=lambda p: p.name
)
def test_docs_links_resolve(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings]


def test_python_docs_code_blocks_run(capsys):
    for block in re.findall(
        r"```python\n(.*?)```", (ROOT / "docs/python.md").read_text(), re.DOTALL
    ):
        exec(block, {})
    assert capsys.readouterr().out.endswith(" (480, 640, 3)\n")
