"""Every bundled model in the runtimes of docs/phones.md, through their examples."""

import runpy
import shutil
import subprocess
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from support import compute_max_abs_error, save_image

from i2i import Translator
from i2i.bundled import list_bundled_models
from i2i.runtime.parity import read_sample_photo

EXAMPLES_DIRECTORY = Path(__file__).parents[2] / "examples"

pytestmark = pytest.mark.parametrize("name", list_bundled_models())


def run_example(file_name, model_path, image, directory):
    paths = (model_path, save_image(directory / "in.png", image), directory / "out.png")
    runpy.run_path(EXAMPLES_DIRECTORY / file_name)["main"](*map(str, paths))
    return np.asarray(Image.open(paths[2]))


def test_opencv_matches_translator_at_any_size(name, tmp_path):
    translate = Translator(name, scale="full")
    for image in map(read_sample_photo, [(96, 64), (75, 53)]):
        actual = run_example("stock_opencv.py", list_bundled_models()[name], image, tmp_path)
        assert compute_max_abs_error(actual, translate(image)) <= 1


@pytest.mark.skipif(not (find_spec("ncnn") and find_spec("pnnx")), reason="needs ncnn and pnnx")
def test_ncnn_matches_translator_on_padded_images(name, tmp_path):
    shutil.copy(list_bundled_models()[name], tmp_path / "model.onnx")
    # The package's own command would first import torch.
    converter = Path(find_spec("pnnx").origin).with_name("pnnx")
    command = [converter, "model.onnx", "inputshape=[1,3,256,256]", "fp16=0"]
    subprocess.run(command, cwd=tmp_path, check=True, capture_output=True)
    translate, image = Translator(name, scale="full"), read_sample_photo((75, 45))
    padded = np.pad(image, [(0, 3), (0, 5), (0, 0)], "edge")
    actual = run_example("stock_ncnn.py", tmp_path / "model", image, tmp_path)
    assert compute_max_abs_error(actual, translate(padded)[:-3, :-5]) <= 1
