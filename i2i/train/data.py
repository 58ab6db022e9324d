"""Batches of random crops that depend only on the seed, the step and the rank.

A dataset that fits stays on the accelerator and is cropped there. Any other is streamed from disk.
"""

import itertools
import logging
import signal
from collections.abc import Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from i2i.images import ImageArray, resize_image
from i2i.images.arrays import get_max_value
from i2i.images.dataset import Domain
from i2i.images.pairs import ImagePair, read_pair
from i2i.network.device import get_free_memory_bytes, upload_array
from i2i.resources import count_usable_cpus
from i2i.train.config import TrainingConfig

log = logging.getLogger(__name__)

CACHE_BYTES = 2**30  # of decoded images, in each process that streams
MAX_RESIDENT_BYTES = 2**32
_MAX_ASPECT_RATIO = 16  # a longer image is cropped before it is enlarged
_SIZE_SAMPLE_COUNT = 8


class CropParameters(NamedTuple):
    """The random draws of one step. Each array is indexed by [domain, image in the batch]."""

    image_indices: NDArray[np.int64]
    positions: NDArray[np.float64]  # the top and left offsets, as fractions of their ranges
    flips: NDArray[np.bool_]
    lighting: NDArray[np.float32]  # the contrast, then the gain of each channel


def _compute_offsets(positions: NDArray[Any], shapes: NDArray[Any], size: Any) -> NDArray[np.int64]:
    offsets: NDArray[np.int64] = (positions * (shapes - size + 1)).astype(np.int64)
    return offsets


def select_cropped_domains(domains: Sequence[Domain], config: TrainingConfig) -> Sequence[Domain]:
    return domains if config.needs_target_crops else domains[:1]


class CropSampler:
    """Reads images at the training scale, and draws each step's crop parameters."""

    def __init__(self, domains: Sequence[Domain], config: TrainingConfig, rank: int = 0) -> None:
        self.domains = select_cropped_domains(domains, config)
        self.config, self._rank = config, rank
        self._last_pair: tuple[int, ImagePair] | None = None

    def sample_parameters(self, step: int) -> CropParameters:
        config = self.config
        rng = np.random.default_rng([config.seed, step, self._rank])
        shape = (len(self.domains), config.crops_per_domain)
        image_indices = rng.integers([[len(domain)] for domain in self.domains], size=shape)
        positions = rng.random((*shape, 2))
        flips = (rng.random(shape) < 0.5) & config.flip
        lighting = np.ones((*shape, 4), np.float32)
        if config.low_light_probability:
            # Both domains are dimmed, or the discriminator would use exposure to classify them.
            is_dimmed = rng.random(shape) < config.low_light_probability
            contrast = 2 ** rng.uniform(-1.5, 0, (*shape, 1))
            exposure = 2 ** rng.uniform(-2, 0.3, (*shape, 1))
            gains = exposure * rng.uniform(0.85, 1.15, (*shape, 3))
            lighting[is_dimmed] = np.concatenate([contrast, gains], -1)[is_dimmed]
        if config.is_paired:
            for draws in (image_indices, positions, flips, lighting):
                draws[1] = draws[0]
        return CropParameters(image_indices, positions, flips, lighting)

    def _read_pair(self, index: int, min_size: int) -> ImagePair:
        """Both images are decoded together, and requested one after the other."""
        if not (last_pair := self._last_pair) or last_pair[0] != index:
            last_pair = self._last_pair = index, read_pair(self.domains, index, min_size)
        return last_pair[1]

    def read_image(self, domain_index: int, image_index: int) -> ImageArray:
        """Return the image at the training scale, unless it is too elongated to enlarge whole."""
        min_size, max_size = self.config.short_edge_range
        if self.config.is_paired:
            image = self._read_pair(image_index, max(min_size, max_size))[domain_index]
        else:
            image = self.domains[domain_index].read_array(image_index, max(min_size, max_size))
        short_edge, long_edge = sorted(image.shape[:2])
        scale = max(min_size, min(max_size, short_edge)) / short_edge
        if scale > 1 and long_edge > _MAX_ASPECT_RATIO * short_edge:
            return image
        return resize_image(image, round(image.shape[1] * scale), round(image.shape[0] * scale))

    def get_window_size(self, image: ImageArray) -> int:
        """Return the edge of the square of `image`, from `read_image`, that becomes one crop."""
        scale = max(1, self.config.short_edge_range[0] / min(image.shape[:2]))
        return max(1, round(self.config.size / scale))

    def apply_lighting(self, crops: Tensor, parameters: CropParameters) -> Tensor:
        """`crops` is [domain, image, height, width, RGB] in [0, 1]."""
        if not self.config.low_light_probability:
            return crops
        lighting = upload_array(parameters.lighting, crops.device)[:, :, None, None]
        means = crops.mean((2, 3), keepdim=True)
        return (torch.lerp(means, crops, lighting[..., :1]) * lighting[..., 1:]).clamp(0, 1)


class StreamedCrops(Dataset[Tensor]):
    """Item n is step n's crops, as [domain, image, height, width, RGB] in [0, 1]."""

    def __init__(self, sampler: CropSampler) -> None:
        self._sampler = sampler
        self._cache: dict[tuple[int, int], ImageArray] = {}
        self._free_bytes = CACHE_BYTES

    def __getitem__(self, step: int) -> Tensor:
        parameters, size = self._sampler.sample_parameters(step), self._sampler.config.size
        crops = np.empty((*parameters.flips.shape, size, size, 3), np.float32)
        for (crop_index, domain_index), image_index in np.ndenumerate(parameters.image_indices.T):
            index = domain_index, crop_index
            image = self._get_image(domain_index, int(image_index))
            window, shape = self._sampler.get_window_size(image), np.array(image.shape[:2])
            top, left = _compute_offsets(parameters.positions[index], shape, window)
            crop = resize_image(image[top : top + window, left : left + window], size, size)
            crops[index] = crop[:, ::-1] if parameters.flips[index] else crop
            crops[index] /= get_max_value(image)
        return self._sampler.apply_lighting(torch.from_numpy(crops), parameters)

    def _get_image(self, domain_index: int, image_index: int) -> ImageArray:
        if (image := self._cache.get((domain_index, image_index))) is None:
            image = self._sampler.read_image(domain_index, image_index)
            if image.nbytes <= self._free_bytes:
                self._cache[domain_index, image_index] = image
                self._free_bytes -= image.nbytes
        return image


class ResidentCrops:
    """The same crops as `StreamedCrops`, gathered from one flat [pixel, RGB] tensor on a device."""

    def __init__(
        self, sampler: CropSampler, images: list[ImageArray], device: torch.device
    ) -> None:
        self._sampler = sampler
        self._max_value = max(map(get_max_value, images))
        self._shapes = np.array([image.shape[:2] for image in images])
        self._pixel_offsets = np.cumulative_sum(self._shapes.prod(1), include_initial=True)
        self._domain_offsets = np.array([[0], [len(sampler.domains[0])]])[: len(sampler.domains)]
        # torch cannot index uint16, so 16-bit values are stored as int16.
        dtype = np.uint8 if self._max_value == 255 else np.uint16
        pixels = np.empty((self._pixel_offsets[-1], 3), dtype)
        destinations = np.split(pixels, self._pixel_offsets[1:-1])
        for image, destination in zip(images, destinations, strict=True):
            scale = dtype(self._max_value // get_max_value(image))
            np.multiply(image.reshape(-1, 3), scale, destination)
        self._pixels = torch.from_numpy(pixels if dtype is np.uint8 else pixels.view(np.int16))
        self._pixels = self._pixels.to(device)

    def __getitem__(self, step: int) -> Tensor:
        parameters, size = self._sampler.sample_parameters(step), self._sampler.config.size
        indices = self._domain_offsets + parameters.image_indices
        shapes, coordinates = self._shapes[indices], np.arange(size)
        offsets = _compute_offsets(parameters.positions, shapes, size)
        rows = (
            self._pixel_offsets[indices, None] + (offsets[..., :1] + coordinates) * shapes[..., 1:]
        )
        columns = np.where(parameters.flips[..., None], coordinates[::-1], coordinates)
        axes = upload_array(np.stack([rows, offsets[..., 1:] + columns]), self._pixels.device)
        crops = self._pixels[axes[0][..., :, None] + axes[1][..., None, :]]
        if crops.dtype == torch.int16:
            crops = crops.int() & 0xFFFF
        return self._sampler.apply_lighting(crops / self._max_value, parameters)


def load_resident_crops(
    sampler: CropSampler, device: torch.device, max_bytes: int
) -> ResidentCrops | None:
    """Return None if the decoded images need over `max_bytes`, or one was left unscaled."""
    keys = [(index, n) for index, domain in enumerate(sampler.domains) for n in range(len(domain))]
    sample = [sampler.read_image(*key) for key in keys[:: max(1, len(keys) // _SIZE_SAMPLE_COUNT)]]
    if len(keys) * np.mean([image.nbytes for image in sample]) > max_bytes:
        return None
    images, value_count, item_bytes = [], 0, 1
    # Few threads, because each holds a full-size image while it decodes.
    with ThreadPoolExecutor(min(count_usable_cpus(), 8)) as executor:
        for image in executor.map(lambda key: sampler.read_image(*key), keys):
            images.append(image)
            value_count, item_bytes = value_count + image.size, max(item_bytes, image.itemsize)
            is_unscaled = min(image.shape[:2]) < sampler.config.short_edge_range[0]
            if is_unscaled or value_count * item_bytes > max_bytes:
                executor.shutdown(cancel_futures=True)
                return None
    return ResidentCrops(sampler, images, device)


def _ignore_signals(_: Any) -> None:
    """A terminal signals the whole process group, but workers must outlive the final save."""
    for name in ("SIGINT", "SIGTERM", "SIGHUP"):
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), signal.SIG_IGN)


def generate_batches(
    sampler: CropSampler, first_step: int, device: torch.device, worker_count: int = 0
) -> Generator[tuple[Tensor, Tensor], None, None]:
    """Yield each step's (A, B) as channels-last NCHW. Closing the generator ends its workers."""
    steps, resident = itertools.count(first_step), None
    if device.type != "cpu":
        max_bytes = min(MAX_RESIDENT_BYTES, get_free_memory_bytes(device) // 4)
        resident = load_resident_crops(sampler, device, max_bytes)
        if resident is None:
            log.info("the images do not fit on %s, so they are streamed from disk", device)
    loader = DataLoader(
        StreamedCrops(sampler),
        batch_size=None,
        sampler=steps,
        num_workers=worker_count,
        multiprocessing_context="spawn" if worker_count else None,  # fork is unsafe beside threads
        worker_init_fn=_ignore_signals,
        pin_memory=device.type == "cuda",
    )
    for crops in loader if resident is None else map(resident.__getitem__, steps):
        batches = crops.to(device, non_blocking=device.type == "cuda").permute(0, 1, 4, 2, 3)
        yield batches[0], batches[-1]
