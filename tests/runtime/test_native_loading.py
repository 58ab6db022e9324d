"""Loading a native library. A small fake in C has the same interface, and adds a constant."""

import json
import shutil
import subprocess

import numpy as np
import pytest
from cli_runner import call_cli
from PIL import Image
from support import save_image

from i2i import Translator
from i2i.errors import ModelError

pytestmark = pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")

SOURCE = """
static int translate(const unsigned char *in, unsigned char *out, int width, int height) {
    for (int i = 0; i < 3 * width * height; i++) out[i] = in[i] + OFFSET;
    return 0;
}
static int set_threads(int count) { return 0; }
struct { int version, min_size; void *translate, *set_threads; }
    i2i_library = {1, 1, translate, set_threads};
"""
IMAGE = np.zeros((4, 6, 3), np.uint8)


def build_library(path, offset):
    command = ["cc", "-shared", "-fPIC", f"-DOFFSET={offset}", "-xc", "-", "-o", path]
    subprocess.run(command, input=SOURCE, text=True, check=True)
    return path


def test_replaced_library_runs_its_new_code(tmp_path):
    path = tmp_path / "model.so"
    first = Translator(build_library(path, 1), "native")
    path.write_bytes(build_library(tmp_path / "new.so", 2).read_bytes())  # in place, as cp does
    assert (Translator(path, "native")(IMAGE) == 2).all() and (first(IMAGE) == 1).all()


def test_rerun_with_another_library_translates_again(tmp_path):
    save_image(tmp_path / "in/a.png", IMAGE)
    for offset, expected_count in ((1, 1), (1, 0), (2, 1)):
        options = ("-m", build_library(tmp_path / "model.so", offset), "--engine", "Native")
        result = call_cli("run", "in", "-o", "out", "--json", *options, cwd=tmp_path, check=True)
        assert json.loads(result.stdout)["written"] == expected_count
        assert np.array_equal(Image.open(tmp_path / "out/a.png"), IMAGE + offset)


def test_truncated_library_is_rejected_at_any_length(tmp_path):
    path = build_library(tmp_path / "model.so", 1)
    data = path.read_bytes()
    for size in [0, 20, 64, *range(100, len(data), 499), len(data) - 1]:
        path.write_bytes(data[:size])
        with pytest.raises(ModelError, match="cannot load"):
            Translator(path, "native")
