"""The models and sample images that ship in the package."""

from pathlib import Path

DEFAULT_MODEL = "cartoon"
SAMPLES_DIRECTORY = Path(__file__).parent / "samples"


def list_bundled_models() -> dict[str, Path]:
    return {path.stem: path for path in sorted(Path(__file__).parent.glob("*.onnx"))}


def list_sample_images() -> list[Path]:
    return sorted(SAMPLES_DIRECTORY.glob("*.jpg"))
