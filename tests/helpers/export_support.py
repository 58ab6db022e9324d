"""Helpers of the export tests."""

from pathlib import Path

from support import make_random_network

from i2i.cli.export import app
from i2i.formats.onnx_builder import build_model

AUTOENCODER_DIRECTORY = Path(__file__).parents[1] / "formats" / "2-coded"


def run_export(*arguments):
    """Run i2i-export in this process. An error is raised, not printed."""
    assert not app([*map(str, arguments)], standalone_mode=False)


def write_random_model(path, layers):
    generator = make_random_network(layers).fold_weights()
    path.write_bytes(build_model(path.stem, generator).onnx_bytes)
    return path
