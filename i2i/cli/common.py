"""What the commands share: start-up, one-line errors and Ctrl-C."""

import logging
import os
import re
import sys
import warnings
from typing import Annotated

import typer

from i2i.errors import I2IError, get_first_line

log = logging.getLogger("i2i")

INTERRUPTED_EXIT_STATUS = 130
_TRAIN_PACKAGES = (
    *("filelock", "geomloss", "huggingface_hub", "matplotlib", "pydantic", "safetensors"),
    *("tensorboard", "tomlkit", "torch", "torchmetrics", "transformers"),
)
_EXTRA_BY_PACKAGE = dict.fromkeys(_TRAIN_PACKAGES, "train") | {"pyvirtualcam": "virtual-camera"}


def _print_version(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        print(version("i2i-edge"))
        raise typer.Exit


def to_lowercase(value: str | None) -> str | None:
    """The callback of a keyword option that is typed `str`. Choices ignore case already."""
    return value and value.lower()


Version = Annotated[
    bool,
    typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version."),
]
Precision = Annotated[
    str,
    typer.Option("--precision", callback=to_lowercase, help="fp32, fp16, bf16 or int8."),
]
Threads = Annotated[
    int | None,
    typer.Option("--threads", min=1, metavar="N", help="Default: one for each CPU, up to 16."),
]
PixelRange = Annotated[
    str | None,
    typer.Option("--range", help="Of a third-party ONNX file: 0..1, -1..1, 0..255 or IN:OUT."),
]
Layout = Annotated[
    str | None,
    typer.Option(
        "--layout",
        callback=to_lowercase,
        help="Of a third-party ONNX file: nchw, nhwc, nhwc-bgr...",
    ),
]
Device = Annotated[
    str, typer.Option("--device", callback=to_lowercase, help="auto, cpu, cuda, cuda:N or mps.")
]
Overwrite = Annotated[
    bool, typer.Option("--overwrite", help="Replace existing files. An input is never replaced.")
]
Json = Annotated[bool, typer.Option("--json", help="Print the results as one JSON object.")]


def parse_size(text: str) -> tuple[int, int]:
    from i2i.images import MAX_PIXELS

    match = re.fullmatch(r"(\d{1,9})\s*[xX\N{MULTIPLICATION SIGN}]\s*(\d{1,9})", text.strip())
    width, height = map(int, match.groups()) if match else (0, 0)
    if not 0 < width * height <= MAX_PIXELS:
        raise I2IError(f"size {text!r} is invalid", "give width and height, such as 640x480")
    return width, height


def limit_torch_threads() -> None:
    """Torch starts a thread for each of the host's cores, even in a container."""
    import torch

    from i2i.resources import count_usable_cpus

    cpu_count = count_usable_cpus()
    if "OMP_NUM_THREADS" not in os.environ and torch.get_num_threads() > cpu_count:
        torch.set_num_threads(cpu_count)


def make_app() -> typer.Typer:
    return typer.Typer(
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"], "token_normalize_func": str.lower},
    )


def run_app(app: typer.Typer) -> None:
    """Run a command. An error that the user can fix ends in one line and exit status 1."""
    from PIL import Image

    from i2i.runtime.telemetry import disable_telemetry

    Image.MAX_IMAGE_PIXELS = None  # the reader has its own, higher limit
    warnings.filterwarnings("ignore", module=r"PIL\.")  # about metadata; they name no file
    logging.basicConfig(format="%(message)s")
    logging.getLogger("tifffile").setLevel(logging.CRITICAL)  # it repeats our errors
    log.setLevel(logging.INFO)
    try:
        with disable_telemetry():
            app()
    except I2IError as error:
        sys.exit(f"error: {error}")
    except OSError as error:
        sys.exit(
            f"error: {get_first_line(error)}; check the path, its permissions and the free space"
        )
    except MemoryError:
        sys.exit("error: out of memory; use a smaller image size, batch size or model")
    except ModuleNotFoundError as error:
        if not (extra := _EXTRA_BY_PACKAGE.get(error.name or "")):
            raise
        sys.exit(
            f"error: this needs {error.name}; install the '{extra}' extra, "
            f'with pip install ".[{extra}]" in the i2i checkout'
        )
