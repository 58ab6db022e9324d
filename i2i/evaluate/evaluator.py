"""The evaluation protocol, which docs/evaluation.md describes."""

import io
import logging
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from i2i.cache import FEATURE_CACHE
from i2i.errors import DataError, ModelError
from i2i.evaluate.feature_extractors import FeatureExtractor
from i2i.evaluate.metrics import (
    compute_fid,
    compute_kid,
    compute_mean_abs_error,
    compute_mean_ssim,
    find_background,
)
from i2i.evaluate.pair_metrics import score_pairs
from i2i.filesystem.manifest import get_file_version
from i2i.formats.loading import load_model
from i2i.formats.models import Model
from i2i.images import ImageArray
from i2i.images.dataset import Domain, find_domains, has_split
from i2i.images.pairs import drop_unusable_pairs, pair_domains
from i2i.images.sizing import Engine

log = logging.getLogger(__name__)

_MIN_IMAGE_SIZE, _MAX_IMAGE_SIZE = 16, 256
_MAX_TEST_IMAGES, _MAX_TRAINING_IMAGES = 1000, 2000  # of each domain

Scores = dict[str, float | None]  # the names are --json keys


def load_models(
    names: Sequence[str],
    direction: str | None,
    directory_count: int,
    pixel_range: str | None = None,
    layout: str | None = None,
) -> tuple[list[Model], str]:
    """Also return the direction between the dataset's domains, which the first model decides.

    `direction` names a generator of the first model's run, whose `swap` setting may reverse it.
    A model that records no direction is taken to translate as `direction` says.
    """
    first = load_model(names[0], pixel_range, layout, direction or "a2b")
    dataset_direction = direction or "a2b"
    if recorded := first.info.direction:
        # Two directories could be in training order, or already be this model's source and target.
        expected_name = direction or ("a2b" if directory_count > 1 else recorded.name)
        if recorded.name != expected_name:
            raise ModelError(
                f"{first.name} holds its run's {recorded.name} generator; give --direction "
                f"{recorded.name}, with the data in the same order as for training"
            )
        dataset_direction = recorded.dataset_direction

    def load_matching_model(name: str) -> Model:
        for candidate in ("a2b", "b2a"):
            model = load_model(name, pixel_range, layout, candidate)
            if (
                not model.info.direction
                or model.info.direction.dataset_direction == dataset_direction
            ):
                return model
        raise ModelError(
            f"{name} translates in the opposite direction to {first.name}; "
            "export its run's other --direction, or evaluate it separately"
        )

    return [first, *map(load_matching_model, names[1:])], dataset_direction


class EvaluationDataset:
    """The source domain's test images, and the target images that serve as references."""

    def __init__(
        self, data_directories: Sequence[Path], direction: str, is_paired: bool = False
    ) -> None:
        """`is_paired` matches two directories by name. Side-by-side pairs do not need it."""
        swap = direction == "b2a"
        test_domains = find_domains(data_directories, "test", swap)
        is_paired = is_paired or test_domains[0].half_index is not None
        matched = pair_domains(test_domains) if is_paired else test_domains
        source, target = (domain.subsample(_MAX_TEST_IMAGES) for domain in matched)
        if is_paired:
            source, target = drop_unusable_pairs((source, target))
        self.pairs = (source, target) if is_paired else None
        typical_size = min(domain.get_typical_size(_MAX_IMAGE_SIZE) for domain in (source, target))
        self.image_size = max(_MIN_IMAGE_SIZE, typical_size)
        self.inputs = np.array(list(source.read_center_crops(self.image_size)))
        self.targets = np.array(list(target.read_center_crops(self.image_size)))
        if min(len(self.inputs), len(self.targets)) < 2:
            raise DataError(
                f"the test set has {len(self.inputs)} source and {len(self.targets)} target "
                "images; give at least 2 of each"
            )
        self.reference_domains = [target]  # the test images, then any training images
        if has_split(data_directories, "train"):
            _, training_target = find_domains(data_directories, "train", swap)
            self.reference_domains.append(training_target.subsample(_MAX_TRAINING_IMAGES))
        domains = (*test_domains, *self.reference_domains)
        self.paths = {path for domain in domains for path in domain.paths}


class Evaluator:
    def __init__(
        self, dataset: EvaluationDataset, extractor: FeatureExtractor, dino: FeatureExtractor | None
    ) -> None:
        self._dataset, self._extractor, self._dino = dataset, extractor, dino
        features = [
            _load_features(extractor, domain, dataset.image_size)
            for domain in dataset.reference_domains
        ]
        self._test_features, self._real_features = features[0], torch.cat(features)
        self.reference_count = len(self._real_features)
        if dino:
            self._real_class_tokens = dino(dataset.targets)[:, 0]
            self._input_tokens = dino(dataset.inputs)
            self._background = find_background(self._input_tokens[:, 1:])

    def compute_scores(self, outputs: ImageArray) -> Scores:
        """`outputs` holds the translations of the dataset's inputs."""
        inputs, fake_features = self._dataset.inputs, self._extractor(outputs)
        estimates = {
            "fid": compute_fid(fake_features, self._real_features),
            "kid": compute_kid(fake_features, self._real_features),
            "fid_test": compute_fid(fake_features, self._test_features),
        }
        scores: Scores = dict.fromkeys(("dino_fid", "dino_kid", "background_change", "pair_error"))
        if self._dino:
            tokens = self._input_tokens if outputs is inputs else self._dino(outputs)
            estimates["dino_fid"] = compute_fid(tokens[:, 0], self._real_class_tokens)
            estimates["dino_kid"] = compute_kid(tokens[:, 0], self._real_class_tokens)
            scores["background_change"] = compute_mean_abs_error(inputs, outputs, self._background)
        if self._dataset.pairs:
            scores["pair_error"] = compute_mean_abs_error(self._dataset.targets, outputs)
        for name, (value, std) in estimates.items():
            scores |= {name: value, f"{name}_spread": std}
        scores["ssim"] = compute_mean_ssim(inputs, outputs)
        scores["change"] = compute_mean_abs_error(inputs, outputs)
        return scores

    def compute_target_scores(self, engine: Engine) -> Scores:
        """These use whole images, because resizing would change their noise and blur."""
        pairs = self._dataset.pairs
        psnr_db, ssim = score_pairs(pairs, engine) if pairs else (None, None)
        return {"target_psnr": psnr_db, "target_ssim": ssim}


def _load_features(extractor: FeatureExtractor, domain: Domain, image_size: int) -> Tensor:
    """Extracting real images' features takes most of the time, so they are cached on disk."""
    paths = (*extractor.weight_paths, *domain.paths)
    fingerprints = sorted((str(path.resolve()), *get_file_version(path)) for path in paths)
    key = (version("i2i-edge"), extractor.name, image_size, domain.half_index, fingerprints)
    if data := FEATURE_CACHE.read(key):
        return torch.from_numpy(np.load(io.BytesIO(data)))
    log.info("reading %d images in %s", len(domain), domain.root)
    domain.read_array(0, image_size)  # raises if no image can be read
    features = extractor(domain.read_center_crops(image_size))
    np.save(buffer := io.BytesIO(), features.numpy())
    FEATURE_CACHE.write(key, buffer.getvalue())
    return features
