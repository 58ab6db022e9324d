"""PSNR of the fused engine's reduced precisions against its fp32, on a directory of images.

python benchmarks/precision.py horse2zebra/testA horse2zebra run/ckpt.pt

Instructions that this CPU lacks are emulated, which is slow.
"""

from pathlib import Path

import numpy as np
import typer
from common import print_header, print_row

from i2i.compiler.cpu.targets import AVX512, NEON, adapt_to_host
from i2i.filesystem import list_visible_files
from i2i.formats.loading import load_model
from i2i.images import is_image_file, read_image
from i2i.runtime.engines.fused.engine import FusedEngine
from i2i.runtime.parity import compute_psnr_db
from i2i.runtime.translator import get_default_thread_count

TARGETS = {"bf16": AVX512, "fp16": NEON, "int8": AVX512}


def main(directory: Path, models: list[str], image_count: int = 50) -> None:
    paths = [*filter(is_image_file, list_visible_files(directory))][:image_count]
    batches = [read_image(path).rgb[np.newaxis] for path in paths]
    headings = (f"{precision}, {subset}" for precision in TARGETS for subset in ("all", "worst"))
    print_header("Model", *headings)
    thread_count = get_default_thread_count()
    for name in models:
        generator, psnrs_db = load_model(name).generator, []
        reference = FusedEngine(generator, thread_count, "fp32")
        expected = [reference(batch).ravel() for batch in batches]
        for precision, target in TARGETS.items():
            engine = FusedEngine(
                generator, thread_count, precision, adapt_to_host(target, precision)
            )
            actual = [engine(batch).ravel() for batch in batches]
            psnrs_db.append(compute_psnr_db(np.concatenate(actual), np.concatenate(expected)))
            psnrs_db.append(min(map(compute_psnr_db, actual, expected)))
        print_row(name, *(f"{psnr_db:.1f}" for psnr_db in psnrs_db))


if __name__ == "__main__":
    typer.run(main)
