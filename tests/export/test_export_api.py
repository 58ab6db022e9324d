import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import GRAPH_ENGINE, compute_max_abs_error

from i2i import ModelError, Translator
from i2i.export import to_onnx
from i2i.formats.loading import load_model
from i2i.train import train_model


def test_trained_model_exports_from_python(tmp_path, data, make_random_image, monkeypatch):
    monkeypatch.setattr("i2i.train.trainer.plot_history", lambda path, history: None)
    settings = {"features": "none", "width": 4, "steps": 2}
    with ThreadPoolExecutor() as executor:  # only the main thread can set signal handlers
        settings |= {"output_directory": str(tmp_path), "paired": True}
        run = executor.submit(train_model, str(data), **settings).result()
    path = to_onnx(run.checkpoint_path, license="MIT")
    info = load_model(path).info
    assert (path, info.method, info.license) == (tmp_path / "ckpt.onnx", "paired", "MIT")
    image = make_random_image(32, 32)
    actual, expected = (Translator(x, GRAPH_ENGINE)(image) for x in (path, run.checkpoint_path))
    assert compute_max_abs_error(actual, expected) <= 1


@pytest.mark.parametrize("name", ["direction", "precision", "pixel_format", "upsampling", "kind"])
def test_to_onnx_rejects_invalid_choice(name, tmp_path, model_path):
    with pytest.raises(ModelError, match="other"):
        to_onnx(model_path, tmp_path / "model.onnx", **{name: "other"})
    assert not list(tmp_path.iterdir())


def test_api_import_loads_no_large_library():
    script = "import sys, i2i.train, i2i.export; print({'torch', 'numpy'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"
