"""Planning a batch: the output path of each input file."""

import logging
import os
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from i2i.errors import I2IError
from i2i.filesystem import list_visible_files
from i2i.filesystem.manifest import MANIFEST_NAME
from i2i.images import FORMAT_NAMES, is_image_file
from i2i.images.file_formats import get_image_format
from i2i.pipelines.video import CONTAINER_BY_SUFFIX, CONTAINER_NAMES, get_container, is_video_file

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Job:
    input_path: Path
    output_path: Path


def is_single_file_run(input_paths: Sequence[Path], output_path: Path) -> bool:
    has_one_input_file = len(input_paths) == 1 and not input_paths[0].is_dir()
    return has_one_input_file and bool(output_path.suffix) and not output_path.is_dir()


def plan_jobs(
    input_paths: Sequence[Path], output_path: Path, format_names: Sequence[str] = ()
) -> list[Job]:
    """`format_names` are output suffixes: at most one for images and one for videos."""
    for path in input_paths:
        if not path.exists():
            raise I2IError(f"there is no file or directory {path}", "check the path")
    if is_single_file_run(input_paths, output_path):
        if format_names:
            raise I2IError(f"the suffix of {output_path} sets the format", "omit --format")
        check_suffix = get_container if is_video_file(input_paths[0]) else get_image_format
        check_suffix(output_path)
        return [Job(input_paths[0], output_path)]
    if output_path.is_file():
        raise I2IError(
            f"{output_path} is a file, but these inputs need a directory", "give another -o"
        )
    jobs = []
    for root, relative_path in _choose_relative_outputs(input_paths).items():
        for path in _list_media_files(root, output_path) if root.is_dir() else [root]:
            jobs.append(Job(path, output_path / relative_path / path.relative_to(root)))
    return _apply_formats(jobs, format_names)


def _choose_relative_outputs(input_paths: Sequence[Path]) -> dict[Path, Path]:
    """Each input keeps its name and, if names collide, the directories that distinguish them."""
    # Unlike Path.resolve, abspath does not follow links.
    by_absolute = {Path(os.path.abspath(path)): path for path in input_paths}  # noqa: PTH100
    if len(by_absolute) == 1 and input_paths[0].is_dir():
        return {input_paths[0]: Path()}
    if len({absolute.name.casefold() for absolute in by_absolute}) == len(by_absolute):
        return {path: Path(absolute.name) for absolute, path in by_absolute.items()}
    root = os.path.commonpath([absolute.parent for absolute in by_absolute])
    return {path: absolute.relative_to(root) for absolute, path in by_absolute.items()}


def _list_media_files(directory: Path, output_directory: Path) -> list[Path]:
    """The images and videos under `directory`, except earlier outputs in `output_directory`."""
    paths, real_output = list(list_visible_files(directory)), output_directory.resolve()
    if not directory.resolve().is_relative_to(real_output):
        parents = {path.parent for path in paths}
        excluded = {parent for parent in parents if parent.resolve().is_relative_to(real_output)}
        if excluded and not (output_directory / MANIFEST_NAME).exists():
            raise I2IError(
                f"{output_directory} contains inputs, which could be overwritten", "give another -o"
            )
        paths = [path for path in paths if path.parent not in excluded]
    if not (media_paths := list(filter(_is_media_file, paths))):
        raise I2IError(f"{directory} contains no images or videos", f"add {FORMAT_NAMES} files")
    if skipped := sorted(set(paths) - set(media_paths)):
        log.info("leaving out %d file(s) of other kinds, such as %s", len(skipped), skipped[0])
    return media_paths


def _is_media_file(path: Path) -> bool:
    if path.suffix.lower() in (".ts", ".mts") and path.is_file():  # MPEG-TS, or TypeScript
        with suppress(OSError), path.open("rb") as file:  # the job reports an unreadable file
            return not (header := file.read(4096)) or b"\0" in header
    return is_image_file(path) or is_video_file(path)


def _apply_formats(jobs: Sequence[Job], format_names: Sequence[str]) -> list[Job]:
    image_suffix = video_suffix = None
    for name in format_names:
        suffix = f".{name.lower().lstrip('.')}"
        if suffix in CONTAINER_BY_SUFFIX:
            video_suffix = suffix
        elif is_image_file(Path(f"image{suffix}")):
            image_suffix = suffix
        else:
            raise I2IError(
                f"there is no format {name!r}", f"use {FORMAT_NAMES}, or {CONTAINER_NAMES}"
            )

    def choose_suffix(path: Path) -> str:
        if is_video_file(path):
            is_writable = path.suffix.lower() in CONTAINER_BY_SUFFIX
            return video_suffix or (path.suffix if is_writable else ".mp4")
        return image_suffix or (path.suffix if is_image_file(path) else ".png")

    paths = [job.output_path.with_suffix(choose_suffix(job.output_path)) for job in jobs]
    use_counts = Counter(str(path).casefold() for path in paths)
    job_by_output: dict[Path, Job] = {}
    for job, path in zip(jobs, paths, strict=True):
        # Where a.jpg and a.png would both become a.webp, they become a.jpg.webp and a.png.webp.
        if path != job.output_path and use_counts[str(path).casefold()] > 1:
            path = Path(f"{job.output_path}{path.suffix}")
        if path in job_by_output:
            raise I2IError(f"two inputs would both be written to {path}", "rename one")
        job_by_output[path] = Job(job.input_path, path)
    return list(job_by_output.values())
