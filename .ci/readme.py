"""Run the README's shell and Python blocks in a temporary directory of small inputs."""

import re
import subprocess
import sys
import tempfile
from pathlib import Path

import av
from PIL import Image

from i2i.bundled import list_sample_images

ROOT = Path(__file__).resolve().parents[1]
IMAGE_DIRECTORIES = ("photos", "paintings", "horses", "zebras", "test_horses", "test_zebras")
# .ci/run has installed and tested, a server never ends, and there is no GPU.
EXCLUDED = re.compile(r"-m venv|activate|pip install|pytest|serve\.py|cuda|tensorrt|triton")
REPLACEMENTS = {
    r"\.venv/bin/": "",
    r"--minutes \d+": "--steps 2",
    r"--webcam": "--webcam --camera clip.mov --frames 3",
}
PYTHON_INPUTS = "import numpy; rgb = frame = numpy.zeros((48, 64, 3), 'uint8')\n"


def write_inputs(directory: Path) -> None:
    photos = [Image.open(path).resize((96, 64)) for path in list_sample_images()]
    for name in IMAGE_DIRECTORIES:
        (directory / name).mkdir()
        for index, photo in enumerate(photos):
            # Equal names in two directories would make the images pairs.
            photo.save(directory / name / f"{name}{index}.jpg")
    photos[0].save(directory / "painting.jpg")
    with av.open(directory / "clip.mov", "w") as container:
        stream = container.add_stream("libx264", 5, width=96, height=64)
        for index in range(50):
            container.mux(stream.encode(av.VideoFrame.from_image(photos[index % len(photos)])))
        container.mux(stream.encode())
    (directory / "examples").symlink_to(ROOT / "examples")


def extract_commands(block: str) -> list[str]:
    lines = re.sub(r"\s*# .*", "", block.replace("\\\n", " "))
    for pattern, replacement in REPLACEMENTS.items():
        lines = re.sub(pattern, replacement, lines)
    return [line for line in re.split(r"\n| && ", lines) if line and not EXCLUDED.search(line)]


def main(directory: Path) -> None:
    write_inputs(directory)
    blocks = re.findall(r"```(sh|python)\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    lines = [line for kind, block in blocks if kind == "sh" for line in extract_commands(block)]
    assert any(line.startswith("i2i-train") for line in lines), "the README's form has changed"
    for line in lines:
        print(f"$ {line}", flush=True)
        subprocess.run(line, shell=True, cwd=directory, check=True)
    for kind, block in blocks:
        if kind == "python":
            subprocess.run([sys.executable, "-c", PYTHON_INPUTS + block], cwd=directory, check=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        main(Path(name))
