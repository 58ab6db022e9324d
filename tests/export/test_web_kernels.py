"""The WebAssembly kernels in Node.js, against the NumPy reference."""

import json
import shutil

import numpy as np
import pytest
import reference
from random_graphs import make_random_graph
from random_models import make_random_generator, make_random_layers
from support import compute_max_abs_error, needs_onnx_runtime

from i2i.export.sources import load_source
from i2i.export.web import file_names
from i2i.export.web.node_engine import open_node_engine
from i2i.model.architectures import ARCHITECTURES
from i2i.model.layers import get_min_image_size

pytest.importorskip("llvmlite")
from i2i.compiler.graph import build_graph
from i2i.export.web.kernels import compile_kernel_files

NODE = shutil.which("node")
pytestmark = pytest.mark.skipif(not NODE, reason="needs Node.js")


def assert_matches_reference(generator, files, size):
    shape = (*np.maximum(size, get_min_image_size(generator.layers)), 3)
    image = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
    with open_node_engine(NODE, files) as engine:
        (actual,) = engine(image[None])
    expected = reference.translate(generator, image)
    assert np.abs(actual - expected).max() < reference.MAX_ROUNDING_ERROR


@pytest.mark.parametrize("seed", range(4))
def test_kernels_match_reference_with_and_without_relaxed_simd(seed):
    generator = make_random_generator(make_random_layers(seed))
    files = compile_kernel_files(build_graph(generator))
    assert_matches_reference(generator, files, (33, 47))
    assert_matches_reference(
        generator, files | {file_names.RELAXED_MODULE: files[file_names.MODULE]}, (5, 290)
    )


@pytest.mark.parametrize("has_norms", [False, True])
def test_kernels_stream_image_beyond_budget(has_norms):
    generator = make_random_generator(ARCHITECTURES["edge"].layers(8, norms=has_norms))
    files = compile_kernel_files(build_graph(generator))
    program = json.loads(files[file_names.PROGRAM]) | {"budgetBytes": 1}
    program["wholePlan"]["calls"] = []  # so that it fails if it is chosen
    assert_matches_reference(
        generator, files | {file_names.PROGRAM: json.dumps(program).encode()}, (701, 90)
    )


@needs_onnx_runtime
@pytest.mark.parametrize("seed", range(3))
def test_kernels_of_imported_graph_match_onnx_reference(tmp_path, make_random_image, seed):
    onnx_bytes, pixel_range, layout = make_random_graph(seed)
    (path := tmp_path / "graph.onnx").write_bytes(onnx_bytes)
    source, batch = load_source(str(path), "a2b", pixel_range, layout), make_random_image(1, 37, 50)
    with open_node_engine(NODE, compile_kernel_files(source.build_graph())) as engine:
        assert compute_max_abs_error(engine(batch), source.reference(batch)) <= 1


def test_weight_file_holds_filters_not_their_winograd_transforms():
    generator = make_random_generator(ARCHITECTURES["edge"].layers(24, norms=False))
    files = compile_kernel_files(build_graph(generator))
    filter_bytes = sum(array.nbytes for tensors in generator.weights for array in tensors.values())
    assert len(files[file_names.WEIGHTS]) < 1.2 * filter_bytes
