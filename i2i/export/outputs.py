"""Where an export is written: default names, and the overwrite policy applied to them."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from i2i.errors import ModelError
from i2i.filesystem import check_named_output, guard_outputs
from i2i.formats.locating import find_model, get_model_title

_DEFAULT_VARIANTS = ("a2b", "fp32", "float32")


def get_export_title(source: str, variants: Iterable[str]) -> str:
    """Each direction, precision or pixel format in `variants` gets a distinct default name."""
    suffixes = [variant for variant in variants if variant not in _DEFAULT_VARIANTS]
    return ".".join([get_model_title(source), *suffixes])


@contextmanager
def guard_output_file(
    source: str, output: Path | None, variants: Iterable[str], suffix: str, overwrite: bool
) -> Iterator[Path]:
    """Yield the file to write. `output` is that file, its directory, or None for the source's."""
    input_paths = [find_model(source)]
    if output and not output.is_dir():
        check_named_output(output, input_paths, overwrite=overwrite)
        if output.suffix.lower() != suffix:
            remedy = f"give -o a name that ends in {suffix}"
            raise ModelError(f"cannot write this format to {output}", remedy)
        yield output
        return
    path = (output or Path(source).parent) / (get_export_title(source, variants) + suffix)
    with guard_outputs(path.parent, [path], input_paths, overwrite=overwrite):
        yield path


@contextmanager
def guard_output_directory(
    source: str,
    output: Path | None,
    direction: str,
    label: str,
    file_names: Iterable[str],
    overwrite: bool,
) -> Iterator[Path]:
    """Yield the directory for `file_names`: `output`, or TITLE-`label` beside the source."""
    input_paths = [find_model(source)]
    directory = output or Path(source).with_name(f"{get_export_title(source, [direction])}-{label}")
    if directory.is_file():
        raise ModelError(f"{directory} is a file", "give -o a directory")
    output_paths = [directory / name for name in file_names]
    with guard_outputs(directory, output_paths, input_paths, overwrite=overwrite):
        yield directory
