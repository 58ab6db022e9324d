"""Pairs that teach a generator a slow filter: the training data of the bundled `cartoon` model.

python examples/cartoon_pairs.py photos pairs
i2i-train pairs/noisy pairs/cartoon --paired --out run

The filter lifts shadows, smooths along contours and draws outlines, after Winnemöller et al.,
"Real-Time Video Abstraction" (2006), and Kang et al., "Coherent Line Drawing" (2007).
"""

from pathlib import Path

import cv2
import numpy as np
import typer
from numpy.typing import NDArray
from PIL import Image, ImageOps

type FloatImage = NDArray[np.float32]

IMAGE_SIZE = 256
LUMA_WEIGHTS = np.float32([0.299, 0.587, 0.114])


def blur_image(image: FloatImage, sigma: float) -> FloatImage:
    return cv2.GaussianBlur(image, (0, 0), sigma)


def lift_shadows(image: FloatImage) -> FloatImage:
    """The gain is local, because a generator without norms cannot measure the whole image."""
    peaks = blur_image(cv2.dilate(image.max(2), np.ones((9, 9))), 7)
    gains = (0.8 / (peaks + 0.05)) ** 0.8
    return (image * gains.clip(1, 2.6)[..., None]).clip(0, 1)


def estimate_contour_angles(image: FloatImage) -> FloatImage:
    """Return the direction of least change, from the smoothed structure tensor."""
    dy, dx = np.gradient(blur_image(image, 1), axis=(0, 1))
    xx, xy, yy = (blur_image(product.sum(2), 3) for product in (dx * dx, dx * dy, dy * dy))
    return np.arctan2(2 * xy, xx - yy) / 2 + np.float32(np.pi / 2)


def smooth_along_contours(image: FloatImage, angles: FloatImage, radius: int) -> FloatImage:
    y, x = np.indices(angles.shape, np.float32)
    cosines, sines = np.cos(angles), np.sin(angles)
    distances = range(-radius, radius + 1)
    samples = [
        cv2.remap(image, x + d * cosines, y + d * sines, cv2.INTER_LINEAR, None, cv2.BORDER_REFLECT)
        for d in distances
    ]
    weights = np.exp(-2 * (np.float32(distances) / radius) ** 2)
    return np.tensordot(weights / weights.sum(), samples, 1)


def draw_cartoon(image: FloatImage) -> FloatImage:
    """`image` is RGB in [0, 1]."""
    image = lift_shadows(image)
    angles, colors = estimate_contour_angles(image), image
    for _ in range(3):
        colors = cv2.bilateralFilter(smooth_along_contours(colors, angles, 3), 9, 0.16, 3)
    luma = colors @ LUMA_WEIGHTS
    colors = luma[..., None] + 1.2 * (colors - luma[..., None])
    colors += 0.8 * (luma - blur_image(luma, 4))[..., None]

    # Only strong edges are outlined, so that wrinkles and sensor noise are not.
    luma = (image @ LUMA_WEIGHTS + luma) / 2
    ridges = smooth_along_contours(blur_image(luma, 2) - blur_image(luma, 1), angles, 4)
    ink = np.tanh((ridges / (blur_image(luma, 4) + 0.3) - 0.012).clip(0) / 0.022)
    return (colors * (1 - 0.75 * ink[..., None])).clip(0, 1)


def augment_photo(photo: Image.Image, rng: np.random.Generator) -> FloatImage:
    """Enlarge, recolor and dim, so that landscapes also cover faces and rooms."""
    size = round(IMAGE_SIZE * rng.uniform(1, 2.5))
    top, left = rng.integers(size - IMAGE_SIZE + 1, size=2)
    pixels = np.float32(ImageOps.fit(photo.convert("RGB"), (size, size))) / 255
    pixels = pixels[top : top + IMAGE_SIZE, left : left + IMAGE_SIZE]
    pixels = pixels[..., rng.permutation(3)] if rng.random() < 0.5 else pixels
    exposure = 1.2 * 0.2 ** (rng.random() ** 2)
    return (pixels * np.float32(exposure * rng.uniform(0.9, 1.1, 3))).clip(0, 1)


def write_pairs(photo_directory: Path, output_directory: Path) -> None:
    rng = np.random.default_rng(0)
    for name in ("noisy", "cartoon"):
        (output_directory / name).mkdir(parents=True)
    for path in sorted(photo_directory.glob("*.jpg")):
        with Image.open(path) as photo:
            clean = augment_photo(photo, rng)
        noisy = clean + rng.normal(0, rng.uniform(0, 4 / 255), clean.shape)
        for name, image in (("noisy", noisy), ("cartoon", draw_cartoon(clean))):
            pixels = (255 * image).round().clip(0, 255).astype(np.uint8)
            output_path = output_directory / name / f"{path.stem}.png"
            Image.fromarray(pixels).save(output_path, compress_level=1)


if __name__ == "__main__":
    typer.run(write_pairs)
