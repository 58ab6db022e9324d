"""Random landscapes, from which tests make unpaired domains with a known transform."""

import cv2
import numpy as np

SCENE_SIZE = 32


def make_scenes(count, seed, size=SCENE_SIZE):
    """Return [image, row, column, RGB] in [0, 1]: a smooth blue sky above rougher warm ground."""
    rng, scenes = np.random.default_rng(seed), []

    def make_noise(cell_count, channel_count):
        noise = rng.normal(size=(cell_count, cell_count, channel_count))
        return np.atleast_3d(cv2.resize(noise, (size, size), interpolation=cv2.INTER_CUBIC))

    for _ in range(count):
        is_sky = np.linspace(0, 1, size)[:, None, None] < rng.uniform(0.3, 0.6)
        sky = (0.45, 0.6, 0.75) + 0.08 * make_noise(3, 1)
        ground = (0.45, 0.4, 0.25) + 0.12 * make_noise(12, 1)
        scenes.append(np.where(is_sky, sky, ground) + 0.04 * make_noise(3, 3))
    return np.clip(scenes, 0, 1)


def write_scenes(directory, scenes, dtype=np.uint8):
    """Scenes with one channel are written as gray files."""
    directory.mkdir(parents=True)
    for index, scene in enumerate(scenes):
        pixels = np.rint(np.clip(scene, 0, 1) * np.iinfo(dtype).max).astype(dtype)
        cv2.imwrite(str(directory / f"{directory.name}{index}.png"), pixels[..., ::-1].copy())
    return directory


def render_night(scenes):
    return scenes**1.6 * (0.25, 0.32, 0.55)


def render_thermal(scenes):
    """The sky is bright but cold, so no curve of the luma gives this."""
    return 1 / (1 + np.exp(-5 * (scenes[..., :1] - scenes[..., 2:])))
