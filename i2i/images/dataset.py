"""A dataset on disk: the images of domains A and B, for training or for testing."""

import logging
import statistics
import zlib
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal, Self

import numpy as np
from PIL import Image, ImageOps

from i2i.errors import DataError, PictureError
from i2i.filesystem import list_visible_files
from i2i.images.arrays import ImageArray
from i2i.images.decode import read_image
from i2i.images.file_formats import FORMAT_NAMES, is_image_file

log = logging.getLogger(__name__)

# A narrower image is more likely a single photo, which halving would silently corrupt.
_MIN_PAIR_ASPECT_RATIO = 1.9


@dataclass(frozen=True)
class Domain:
    """Image files, decoded on demand. An unreadable file is logged once and skipped."""

    root: Path  # the directory of the images, or the only file
    paths: tuple[Path, ...]
    half_index: int | None = None  # in side-by-side pairs: 0 is the left half, 1 the right
    unreadable_paths: set[Path] = field(default_factory=set, compare=False)

    def __len__(self) -> int:
        return len(self.paths)

    def _read_file(
        self, path: Path, min_size: int | None, keep_bit_depth: bool
    ) -> ImageArray | None:
        if path in self.unreadable_paths:
            return None
        try:
            image = read_image(path, min_size=min_size, keep_bit_depth=keep_bit_depth)
            rgb = image.composite_on_white()  # the colors under transparent pixels are arbitrary
            return rgb if self.half_index is None else _crop_half(rgb, self.half_index, path)
        except PictureError as error:
            log.warning("skipped: %s", error)
            self.unreadable_paths.add(path)
            return None

    def try_read_array(self, index: int, min_size: int | None) -> ImageArray | None:
        """Like `read_array`, but None if that image is unreadable."""
        return self._read_file(self.paths[index], min_size, keep_bit_depth=True)

    def read_array(self, index: int, min_size: int, *, keep_bit_depth: bool = True) -> ImageArray:
        """Image `index`, or the next readable one, as HxWx3: uint16 if it has more than 8 bits.

        A JPEG may be decoded at a reduced scale, down to a shorter edge of `min_size`.
        """
        for offset in range(len(self)):
            path = self.paths[(index + offset) % len(self)]
            if (rgb := self._read_file(path, min_size, keep_bit_depth)) is not None:
                return rgb
        raise DataError(f"no image in {self.root} can be read", "replace them")

    def read_center_crop(self, index: int, size: int) -> ImageArray:
        """The largest central square of image `index`, resized to `size`, as uint8."""
        return _crop_center(self.read_array(index, size, keep_bit_depth=False), size)

    def read_center_crops(self, size: int) -> Iterator[ImageArray]:
        """Like `read_center_crop`, for each readable image."""
        for path in self.paths:
            if (rgb := self._read_file(path, size, keep_bit_depth=False)) is not None:
                yield _crop_center(rgb, size)

    def subsample(self, count: int) -> Self:
        """Up to `count` images, at evenly spaced indices."""
        indices = np.linspace(0, len(self), min(count, len(self)), endpoint=False, dtype=int)
        return replace(self, paths=tuple(self.paths[index] for index in indices))

    def sample_indices_by_name(self, count: int) -> set[int]:
        """The indices of `count` images, selected by a hash of their names and not by a seed."""
        hashes = [zlib.crc32(bytes(path.relative_to(self.root))) for path in self.paths]
        return set(sorted(range(len(self)), key=hashes.__getitem__)[:count])

    def split(self, indices: Collection[int]) -> tuple[Self, Self]:
        """The remainder, and the images at `indices`."""
        remainder = tuple(path for index, path in enumerate(self.paths) if index not in indices)
        selected = tuple(self.paths[index] for index in sorted(indices))
        return replace(self, paths=remainder), replace(self, paths=selected)

    def get_typical_size(self, max_size: int) -> int:
        """The median shorter edge of about nine images, limited to `max_size`."""
        indices = range(0, len(self), max(1, len(self) // 9))
        sizes = [min(self.read_array(index, max_size).shape[:2]) for index in indices]
        return int(min(max_size, statistics.median_high(sizes)))


def _crop_center(rgb: ImageArray, size: int) -> ImageArray:
    return np.asarray(ImageOps.fit(Image.fromarray(rgb), (size, size)))


def _crop_half(rgb: ImageArray, half_index: int, path: Path) -> ImageArray:
    height, width = rgb.shape[:2]
    if width < _MIN_PAIR_ASPECT_RATIO * height:
        raise PictureError(
            f"{path} is not twice as wide as high, so it is not a side-by-side pair",
            "put single images in trainA/ and trainB/",
        )
    return rgb[:, half_index * (width // 2) : (half_index + 1) * (width // 2)]


def scan_domain(path: Path, half_index: int | None = None) -> Domain:
    """`path` is a directory of images, or one image."""
    root = path.resolve()
    if path.is_file():
        if not is_image_file(path):
            raise DataError(f"{path} has no image suffix", f"give a {FORMAT_NAMES} file")
        return Domain(root, (root,), half_index)
    if not (paths := tuple(filter(is_image_file, list_visible_files(root)))):
        raise DataError(f"{root} contains no images", f"add {FORMAT_NAMES} files")
    return Domain(root, paths, half_index)


def has_split(directories: Sequence[Path], split: str) -> bool:
    names = (split, f"{split}A", f"{split}B")
    return len(directories) == 1 and any((directories[0] / name).is_dir() for name in names)


def find_domains(
    paths: Sequence[Path],
    split: Literal["train", "test"],
    swap: bool = False,
    open_domain: Callable[[Path], Domain] = scan_domain,
) -> tuple[Domain, Domain]:
    """From two paths, or a directory with SPLITA and SPLITB or with side-by-side pairs in SPLIT."""
    remedy = (
        f"give one directory that contains {split}A/ and {split}B/ (or side-by-side pairs in "
        f"{split}/), or two directories of images"
    )
    order = (1, 0) if swap else (0, 1)
    if len(paths) == 1:
        root = paths[0]
        if (root / split).is_dir() and not (root / f"{split}A").exists():
            return scan_domain(root / split, order[0]), scan_domain(root / split, order[1])
        paths = [root / f"{split}A", root / f"{split}B"]
    if len(paths) != 2:
        raise DataError(f"got {len(paths)} directories", remedy)
    for path in paths:
        if not (path.is_dir() or path.is_file()):
            raise DataError(f"there is no directory or file {path}", remedy)
    first, second = (open_domain(paths[index]) for index in order)
    return _exclude_nested(first, second), _exclude_nested(second, first)


def _exclude_nested(domain: Domain, other: Domain) -> Domain:
    """Drop the images of `other` if its root, or a link to it, is inside that of `domain`."""
    if domain.root.is_relative_to(other.root):
        return domain
    directories = {path.parent for path in domain.paths}
    nested = {path for path in directories if path.resolve().is_relative_to(other.root)}
    paths = tuple(path for path in domain.paths if path.parent not in nested and path != other.root)
    if not paths:
        raise DataError(
            f"{domain.root} has no images outside {other.root}",
            "give two separate directories",
        )
    return replace(domain, paths=paths)
