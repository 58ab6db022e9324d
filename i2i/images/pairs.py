"""Paired data: two domains whose images correspond by index, and pixel by pixel."""

import logging
import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from i2i.errors import DataError
from i2i.images.arrays import ImageArray, resize_image
from i2i.images.dataset import Domain

log = logging.getLogger(__name__)

_ASPECT_RATIO_TOLERANCE = 0.02  # rounding in a resize stays below it
_MIN_DECODE_SIZE = 256  # a JPEG's reduced size is rounded, which must not exceed that tolerance

type ImagePair = tuple[ImageArray, ImageArray]


def _index_by_name(domain: Domain) -> dict[str, Path]:
    """A name is the path below the domain's root, without its suffix."""
    path_by_name: dict[str, Path] = {}
    for path in domain.paths:
        name = "" if path == domain.root else str(path.relative_to(domain.root).with_suffix(""))
        if (other := path_by_name.setdefault(name, path)) != path:
            raise DataError(f"{other} and {path} would pair with the same image", "remove one")
    return path_by_name


def match_by_name(domains: Sequence[Domain]) -> tuple[Domain, Domain]:
    """Keep the images whose names occur in both domains, in the same order."""
    source, target = domains
    if source.paths == target.paths:  # side-by-side pairs
        return source, target
    source_paths, target_paths = map(_index_by_name, domains)
    if not (names := [name for name in source_paths if name in target_paths]):
        raise DataError(
            f"no image in {source.root} has the name of one in {target.root}",
            "give the two images of a pair the same name, apart from the suffix",
        )
    return (
        replace(source, paths=tuple(source_paths[name] for name in names)),
        replace(target, paths=tuple(target_paths[name] for name in names)),
    )


def pair_domains(domains: Sequence[Domain]) -> tuple[Domain, Domain]:
    """Like `match_by_name`, with a warning about the images that it drops."""
    matched = match_by_name(domains)
    for before, after in zip(domains, matched, strict=True):
        if dropped := set(before.paths) - set(after.paths):
            log.warning(
                "skipped %d image(s) without a pair, such as %s", len(dropped), min(dropped)
            )
    return matched


def try_read_pair(domains: Sequence[Domain], index: int, min_size: int | None) -> ImagePair | None:
    """Return None, after a warning, if either file is unreadable or their aspect ratios differ.

    The target is resized to the source's size. `min_size` is as for `Domain.read_array`.
    """
    min_size = min_size and max(min_size, _MIN_DECODE_SIZE)
    source, target = (domain.try_read_array(index, min_size) for domain in domains)
    if source is None or target is None:
        return None
    aspect_ratios = (image.shape[1] / image.shape[0] for image in (source, target))
    if not math.isclose(*aspect_ratios, rel_tol=_ASPECT_RATIO_TOLERANCE):
        source_path, target_path = (domain.paths[index] for domain in domains)
        log.warning("skipped: %s and %s have different aspect ratios", source_path, target_path)
        domains[0].unreadable_paths.add(source_path)
        return None
    return source, resize_image(target, source.shape[1], source.shape[0])


def drop_unusable_pairs(domains: Sequence[Domain]) -> tuple[Domain, Domain]:
    """Read every pair. The domains that are returned can be iterated over independently."""
    read_pair(domains, 0, _MIN_DECODE_SIZE)  # raises if no pair is usable
    indices = {n for n in range(len(domains[0])) if not try_read_pair(domains, n, _MIN_DECODE_SIZE)}
    source, target = (domain.split(indices)[0] for domain in domains)
    return source, target


def read_pair(domains: Sequence[Domain], index: int, min_size: int | None) -> ImagePair:
    """Return pair `index`, or the next usable one."""
    pair_count = len(domains[0])
    for offset in range(pair_count):
        if pair := try_read_pair(domains, (index + offset) % pair_count, min_size):
            return pair
    raise DataError(f"no pair in {domains[0].root} can be used", "replace them")
