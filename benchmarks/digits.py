"""The 1-GAN paper's five models on morphed MNIST.

python benchmarks/digits.py MNIST OUT invert

Runs already finished in OUT are only evaluated. OUT/MORPH.png shows the first test digits, then
each model's translations of them.
"""

import runpy
from pathlib import Path
from types import SimpleNamespace
from typing import Annotated

import numpy as np
import torch
import torch.nn.functional as F
import typer
from common import print_header, print_row, train_to_completion
from torch import Tensor, nn

from i2i.images import from_planes
from i2i.images.encode import write_image_grid
from i2i.train.trainer import Trainer

mnist = SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[1] / "examples" / "mnist.py")))

TRAIN_OPTIONS = {
    "one-gan": "--steps 1500",
    "sequential-vae": "",
    "interleaving-vae": "",
    "aligned-vae": "",
    "sinkhorn": "",
}
HEADINGS = (
    *("Morph", "Model", "In the target domain", "Blur allowed", "Same digit", "Commonest digit"),
    *("Error", "Cycle error", "Steps", "Seconds"),
)
REJECT_CLASS = 10
CONFIDENCE_THRESHOLD = 0.9
POSITIVE_COUNT, NEGATIVE_COUNT = 64, 16  # per batch; the latter for each kind of negative
GRID_COLUMN_COUNT = 16


def to_tensor(digits: np.ndarray) -> Tensor:
    return torch.tensor(digits)[:, None] / 255


def blur_randomly(images: Tensor) -> Tensor:
    """Blend each image, by a random weight, with its Gaussian blur of sigma 1."""
    taps = torch.tensor([1, 4, 6, 4, 1]) / 16
    blurred = F.conv2d(F.pad(images, [2] * 4, "replicate"), torch.outer(taps, taps)[None, None])
    return images.lerp(blurred, torch.rand(len(images), 1, 1, 1))


def train_classifier(source: Tensor, target: Tensor, labels: Tensor, allow_blur: bool) -> nn.Module:
    """Learn to label `target` digits, and to reject `source` digits, blends and spliced halves.

    Without `allow_blur`, it detects a blend by its gray values, and so rejects any blur.
    """
    torch.manual_seed(0)
    classifier = nn.Sequential(
        *(nn.Conv2d(1, 16, 5, 2, 2), nn.ReLU(), nn.Conv2d(16, 32, 5, 2, 2), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(32 * 7 * 7, 128), nn.ReLU(), nn.Linear(128, REJECT_CLASS + 1)),
    )
    optimizer = torch.optim.Adam(classifier.parameters(), 2e-3)
    counts = [POSITIVE_COUNT, NEGATIVE_COUNT, NEGATIVE_COUNT]
    for _ in range(1000):
        positives, first, second = torch.randint(len(target), (sum(counts),)).split(counts)
        blended = (target[first] + target[second]) / 2
        spliced = torch.cat([target[first, :, 14:], target[second, :, :14]], 2)
        batch = torch.cat([target[positives], source[first], blended, spliced])
        batch_labels = F.pad(labels[positives], (0, 3 * NEGATIVE_COUNT), value=REJECT_CLASS)
        optimizer.zero_grad()
        logits = classifier(blur_randomly(batch) if allow_blur else batch)
        F.cross_entropy(logits, batch_labels).backward()
        optimizer.step()
    return classifier.requires_grad_(False)


def score_digits(classifiers: list[nn.Module], images: Tensor, labels: Tensor) -> list[str]:
    """Return four percentages. The last reveals mode collapse, which the others would miss."""
    gray = images.mean(1, keepdim=True)
    (strict_confidence, predicted), (blur_confidence, _) = (
        classifier(gray).softmax(1)[:, :REJECT_CLASS].max(1) for classifier in classifiers
    )
    masks = (
        strict_confidence > CONFIDENCE_THRESHOLD,
        blur_confidence > CONFIDENCE_THRESHOLD,
        predicted == labels,
        predicted == predicted.mode().values,
    )
    return [f"{mask.float().mean():.0%}" for mask in masks]


def benchmark_morph(
    mnist_directory: Path, output_directory: Path, morph: str, methods: list[str]
) -> None:
    morph_names, data_directory = morph.split("+"), output_directory / morph
    if not data_directory.exists():
        mnist.write_dataset(mnist_directory, data_directory, [*map(mnist.Morph, morph_names)])

    digits, labels = (array[-20_000:] for array in mnist.read_split(mnist_directory, "train"))
    source, target = to_tensor(digits), to_tensor(mnist.apply_morphs(digits, morph_names))
    classifiers = [
        train_classifier(source, target, torch.tensor(labels).long(), allow_blur)
        for allow_blur in (False, True)
    ]

    digits, labels = (array[:1000] for array in mnist.read_split(mnist_directory, "t10k"))
    inputs, labels = to_tensor(digits).expand(-1, 3, -1, -1), torch.tensor(labels)
    expected = to_tensor(mnist.apply_morphs(digits, morph_names))
    spliced = torch.cat([expected[..., :14], expected.roll(1, 0)[..., 14:]], 3)
    for name, images in (("The true morph", expected), ("Halves of two digits", spliced)):
        print_row(morph, name, *score_digits(classifiers, images, labels), *[""] * 4)

    grid_rows = [inputs]
    for method in methods:
        run_directory = output_directory / f"{morph}-{method}"
        options = f"--method {method} {TRAIN_OPTIONS[method]}"
        train_to_completion(data_directory, run_directory, options)
        trainer = Trainer.resume(run_directory, [data_directory], {}, torch.device("cpu"))
        with torch.no_grad():
            translated = trainer.ema_generators["a2b"](inputs)
            reconstructed = (trainer.ema_generators.get("b2a") or trainer.method.b_to_a)(translated)
        grid_rows.append(translated)
        differences = (translated - expected, reconstructed - inputs)
        errors = (f"{255 * difference.abs().mean():.1f}" for difference in differences)
        scores = score_digits(classifiers, translated, labels)
        duration = (trainer.step, round(trainer.elapsed_seconds))
        print_row(morph, f"`{method}`", *scores, *errors, *duration)
    grid = [from_planes(row[:GRID_COLUMN_COUNT].numpy()) for row in grid_rows]
    write_image_grid(output_directory / f"{morph}.png", grid)


def main(
    mnist_directory: Path,
    output_directory: Path,
    morphs: list[str],
    methods: Annotated[list[str], typer.Option("--method")] = tuple(TRAIN_OPTIONS),
) -> None:
    print_header(*HEADINGS)
    for morph in morphs:
        benchmark_morph(mnist_directory, output_directory, morph, methods)


if __name__ == "__main__":
    typer.run(main)
