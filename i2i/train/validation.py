"""Inspecting the generators during training: validation scores, and grids of sample images."""

import functools
import logging
import statistics
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from i2i.errors import ModelError
from i2i.evaluate.feature_extractors import (
    DEFAULT_INCEPTION,
    FeatureExtractor,
    load_feature_extractor,
    translate_in_batches,
)
from i2i.evaluate.pair_metrics import compute_psnr
from i2i.formats.checkpoint import History
from i2i.images import ImageArray, from_planes, resize_image, to_planes
from i2i.images.arrays import to_8_bits
from i2i.images.dataset import Domain
from i2i.images.encode import write_image_grid
from i2i.images.pairs import ImagePair, read_pair
from i2i.network.checkpoint import Network
from i2i.network.device import autocast_bf16
from i2i.network.engine import wrap_network_as_engine
from i2i.network.generator import GeneratorNetwork, convert_to_network_input
from i2i.train.config import TrainingConfig, ValidationMetric
from i2i.train.methods.base import A, B, Method

log = logging.getLogger(__name__)

KID_KEY = "validation/kid"  # the mean over the directions, which selects best.pt
_SOURCE_AND_TARGET = {"a2b": (A, B), "b2a": (B, A)}
_REFERENCE_COUNT = 100
_MAX_VALIDATION_SIZE = 512
_MAX_WINDOW_SIZE = 384
_SAMPLE_COUNT = 6
_MIN_WARNING_STEP = 100  # a new generator's output may be uniformly gray
_COLLAPSE_STD_FRACTION = 0.1  # of the standard deviation between the inputs
_INVERSION_CORRELATION = -0.3  # between the brightness of inputs and outputs


class Validator:
    """Scores the generators on the validation set."""

    metric: ClassVar[ValidationMetric]
    is_higher_better: ClassVar[bool]

    def compute_scores(self) -> dict[str, float]:
        """Return the scores by their history keys, of which `validation/METRIC` selects best.pt."""
        raise NotImplementedError

    def report_score(self, step: int, scores: Mapping[str, float], history: History) -> bool:
        """Log the score, and return whether it is better than every one in `history`."""
        key, select_best = f"validation/{self.metric}", max if self.is_higher_better else min
        earlier = [metrics[key] for _, _, metrics in history if key in metrics]
        best = select_best([*earlier, scores[key]])
        is_best = best not in earlier
        note = "the best so far" if is_best else f"the best is {best:.4f}"
        log.info("step %d: validation %s %.4f; %s", step, self.metric.upper(), scores[key], note)
        return is_best


class PsnrValidator(Validator):
    """Computes the mean PSNR of translated validation images against their targets."""

    metric, is_higher_better = "psnr", True

    def __init__(self, generator: Network, pairs: Sequence[Domain], image_size: int) -> None:
        self._generator = generator
        self._windows = [_read_pair_window(pairs, n, image_size) for n in range(len(pairs[A]))]

    @torch.no_grad()
    def compute_scores(self) -> dict[str, float]:
        device, scores = next(self._generator.parameters()).device, []
        for window in self._windows:
            source, target = (torch.from_numpy(to_planes(image[None])) for image in window)
            scores.append(compute_psnr(self._generator(source.to(device)).cpu(), target))
        return {"validation/psnr": statistics.fmean(scores)}


def _read_pair_window(pairs: Sequence[Domain], index: int, image_size: int) -> ImagePair:
    """Return the same central square of both images, at the training scale and their bit depth."""
    source, target = read_pair(pairs, index, image_size)
    size = min(image_size, _MAX_WINDOW_SIZE)
    edge = max(1, round(min(source.shape[:2]) * size / image_size))
    top, left = ((length - edge) // 2 for length in source.shape[:2])
    source, target = (image[top : top + edge, left : left + edge] for image in (source, target))
    return resize_image(source.copy(), size, size), resize_image(target.copy(), size, size)


class KidValidator(Validator):
    """Computes the KID between translated validation images and real training images."""

    metric, is_higher_better = "kid", False

    def __init__(
        self,
        generators: Mapping[str, Network],
        training_domains: Sequence[Domain],
        validation_domains: Sequence[Domain],
        image_size: int,
        extractor: FeatureExtractor,
    ) -> None:
        self._generators, self._extractor = generators, extractor
        self._sources, self._targets = validation_domains, training_domains
        self._image_size = min(image_size, _MAX_VALIDATION_SIZE)

    def _extract_features(self, images: Iterable[ImageArray]) -> Tensor:
        with autocast_bf16(self._extractor.device):
            return self._extractor(images)

    @functools.cached_property
    def _inputs_and_references(self) -> dict[str, tuple[list[ImageArray], Tensor]]:
        """For each direction, the validation images and the features of real target images."""
        result, size = {}, self._image_size
        for direction in self._generators:
            source, target = _SOURCE_AND_TARGET[direction]
            inputs = list(self._sources[source].read_center_crops(size))
            real = list(self._targets[target].subsample(_REFERENCE_COUNT).read_center_crops(size))
            if min(len(inputs), len(real)) >= 2:
                result[direction] = (inputs, self._extract_features(real))
        return result

    def compute_scores(self) -> dict[str, float]:
        from i2i.evaluate.metrics import compute_kid  # torchmetrics is slow to import

        scores = {}
        for direction, (inputs, real_features) in self._inputs_and_references.items():
            engine = wrap_network_as_engine(self._generators[direction])
            fake_features = self._extract_features(translate_in_batches(engine, inputs))
            scores[f"{KID_KEY}_{direction}"] = compute_kid(fake_features, real_features).value
        return {KID_KEY: statistics.fmean(scores.values()), **scores} if scores else {}


def make_validator(
    generators: Mapping[str, Network],
    training_domains: Sequence[Domain],
    validation_domains: Sequence[Domain],
    image_size: int,
    config: TrainingConfig,
    device: torch.device,
) -> Validator | None:
    """Return None without a validation set, or if the default feature extractor is unavailable."""
    if not any(validation_domains):
        return None
    if config.validation_metric == "psnr":
        return PsnrValidator(generators["a2b"], validation_domains, image_size)
    try:
        extractor = load_feature_extractor(source := config.validation_features, device)
    except ModelError:
        if source != DEFAULT_INCEPTION:
            raise
        log.warning("cannot load %s, so this run is not validated and writes no best.pt", source)
        return None
    return KidValidator(generators, training_domains, validation_domains, image_size, extractor)


def diagnose_translations(
    inputs: ImageArray, outputs: ImageArray, is_seed_dependent: bool
) -> str | None:
    """Return a warning if `outputs` show mode collapse or inverted brightness.

    Unless `is_seed_dependent`, an inversion follows from the data, and is no fault.
    """
    if outputs.std(0).mean() < _COLLAPSE_STD_FRACTION * inputs.std(0).mean():
        return (
            "outputs nearly one image for all inputs; try a lower learning rate or another --seed"
        )
    if not is_seed_dependent:
        return None
    before, after = (x.mean(3) - x.mean((1, 2, 3))[:, None, None] for x in (inputs, outputs))
    if (before * after).mean() < _INVERSION_CORRELATION * before.std() * after.std():
        return "inverts brightness; if that is not the task, try another --seed"
    return None


class SampleGridWriter:
    """Translates the same few training images at every save."""

    def __init__(
        self,
        generators: Mapping[str, Network],
        domains: Sequence[Domain],
        image_size: int,
        config: TrainingConfig,
    ) -> None:
        def read_samples(domain_index: int) -> ImageArray:
            domain = domains[domain_index]
            indices = (n * len(domain) // _SAMPLE_COUNT for n in range(_SAMPLE_COUNT))
            if config.is_paired:
                pairs = (_read_pair_window(domains, index, image_size) for index in indices)
                return np.stack([to_8_bits(pair[domain_index]) for pair in pairs])
            return np.stack([domain.read_center_crop(index, image_size) for index in indices])

        self._generators, self._logged_warnings = generators, set[tuple[str, str]]()
        self._inputs = {name: read_samples(_SOURCE_AND_TARGET[name][0]) for name in generators}
        self._has_fixed_targets = config.is_paired or not config.needs_target_crops
        self._target_rows = [read_samples(B)] if self._has_fixed_targets else []

    @torch.no_grad()
    def write_grid(self, path: Path, step: int, method: Method) -> None:
        """For each direction, the rows are inputs, translations, then any mask and heat map."""
        rows = []
        for direction, inputs in self._inputs.items():
            generator = self._generators[direction]
            outputs = wrap_network_as_engine(generator)(inputs)
            x = convert_to_network_input(torch.from_numpy(inputs)).to(next(method.parameters()))
            maps = [method.compute_heat_map(x) if direction == "a2b" else None]
            if isinstance(generator, GeneratorNetwork) and generator.layers[-1].mask:
                maps.insert(0, generator.run_layers(x).mask)
            gray_rows = (gray.expand_as(x).cpu().numpy() for gray in maps if gray is not None)
            rows += [inputs, outputs, *map(from_planes, gray_rows)]
            warning = diagnose_translations(inputs, outputs, not self._has_fixed_targets)
            if (
                warning
                and step >= _MIN_WARNING_STEP
                and (direction, warning) not in self._logged_warnings
            ):
                self._logged_warnings.add((direction, warning))
                log.warning("warning: at step %d the %s generator %s", step, direction, warning)
        write_image_grid(path, rows + self._target_rows)
