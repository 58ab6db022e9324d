"""The 1-GAN paper's data: MNIST as domain A, and other MNIST digits, morphed, as domain B.

python examples/mnist.py MNIST digits --morph invert --morph rotate
i2i-train digits --out run --method one-gan

MNIST is a directory that holds the dataset's .gz files.
"""

import gzip
from collections.abc import Callable, Sequence
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import numpy as np
import typer
from numpy.typing import NDArray
from PIL import Image, ImageOps

type Digits = NDArray[np.uint8]

# In order of application. Inversion is last, so that it covers the corners that a rotation adds.
MORPHS: dict[str, Callable[[Image.Image], Image.Image]] = {
    "stretch": lambda digit: digit.resize((28, 28), box=(4, 0, 24, 28)),
    "flip": ImageOps.mirror,
    "upend": ImageOps.flip,
    "turn": lambda digit: digit.rotate(90),
    "rotate": lambda digit: digit.rotate(15, Image.Resampling.BILINEAR),
    "invert": ImageOps.invert,
}
Morph = StrEnum("Morph", list(MORPHS))
MAX_TEST_COUNT = 1000


def read_split(mnist_directory: Path, split: str) -> tuple[Digits, NDArray[np.uint8]]:
    """Return the digits and the labels of `split`, which is "train" or "t10k"."""

    def read_idx_file(kind: str, header_bytes: int) -> NDArray[np.uint8]:
        data = gzip.decompress((mnist_directory / f"{split}-{kind}-ubyte.gz").read_bytes())
        return np.frombuffer(data, np.uint8, offset=header_bytes)

    return read_idx_file("images-idx3", 16).reshape(-1, 28, 28), read_idx_file("labels-idx1", 8)


def apply_morphs(digits: Digits, morph_names: Sequence[str]) -> Digits:
    for name, morph in MORPHS.items():
        if name in morph_names:
            digits = np.array([morph(Image.fromarray(digit)) for digit in digits])
    return digits


def write_dataset(
    mnist_directory: Path,
    output_directory: Path,
    morphs: Annotated[list[Morph], typer.Option("--morph", help="May be repeated.")] = ("invert",),
    train_count: Annotated[
        int, typer.Option("--count", min=1, help="Training digits per domain.")
    ] = 10_000,
) -> None:
    """Write trainA, trainB, testA and testB. No digit is in both domains, so no pair exists."""
    test_count = min(train_count, MAX_TEST_COUNT)
    for prefix, split, count in (("train", "train", train_count), ("test", "t10k", test_count)):
        digits, _ = read_split(mnist_directory, split)
        digits_a, digits_b = np.array_split(digits[: 2 * count], 2)
        for domain, domain_digits in (("A", digits_a), ("B", apply_morphs(digits_b, morphs))):
            directory = output_directory / f"{prefix}{domain}"
            directory.mkdir(parents=True)
            for index, digit in enumerate(domain_digits):
                Image.fromarray(digit).save(directory / f"{index:05d}.png")


if __name__ == "__main__":
    typer.run(write_dataset)
