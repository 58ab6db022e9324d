"""Compiled kernels as an engine, run by Node.js with the site's own runner, to check an export."""

import subprocess
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from i2i.errors import I2IError
from i2i.images import ImageArray
from i2i.images.sizing import Engine

_SCRIPTS = (
    Path(__file__).with_name("node-engine.js"),
    Path(__file__).parent / "page/kernel-runner.js",
)


@contextmanager
def open_node_engine(node_path: str, kernel_files: Mapping[str, bytes]) -> Iterator[Engine]:
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        files = {**kernel_files, **{path.name: path.read_bytes() for path in _SCRIPTS}}
        for name, data in {**files, "package.json": b'{"type": "module"}'}.items():
            (directory / name).write_bytes(data)

        def translate(batch: ImageArray) -> ImageArray:
            rgba = np.pad(batch, [(0, 0), (0, 0), (0, 0), (0, 1)])
            command = [node_path, _SCRIPTS[0].name, str(batch.shape[2]), str(batch.shape[1])]
            result = subprocess.run(
                command, input=rgba.tobytes(), capture_output=True, cwd=directory
            )
            if result.returncode:
                reason = result.stderr.decode(errors="replace").strip().rpartition("\n")[2]
                raise I2IError(f"Node.js cannot check the export ({reason})", "update Node.js")
            return np.frombuffer(result.stdout, np.uint8).reshape(rgba.shape)[..., :3].copy()

        yield translate
