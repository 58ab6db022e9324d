"""i2i-eval."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option

from i2i.cli.common import (
    Device,
    Json,
    Layout,
    PixelRange,
    Version,
    limit_torch_threads,
    make_app,
    run_app,
)
from i2i.filesystem import check_outputs_are_not_inputs

app = make_app()

_GRID_COLUMN_COUNT = 8
COLUMNS = {  # by --json key: heading, scale and decimal places
    "fid": ("FID", 1, 1),
    "fid_test": ("FID, test only", 1, 1),
    "kid": ("KID x100", 100, 2),
    "dino_fid": ("DINO FID", 1, 0),
    "dino_kid": ("DINO KID", 1, 1),
    "ssim": ("SSIM", 1, 2),
    "change": ("change", 1, 1),
    "background_change": ("background", 1, 1),
    "target_psnr": ("target PSNR", 1, 1),
    "target_ssim": ("target SSIM", 1, 3),
    "pair_error": ("pair error", 1, 1),
}


@app.command(no_args_is_help=True)
def evaluate_models(
    model_name: Annotated[
        str, Argument(metavar="MODEL", help="An .onnx file, a checkpoint or a bundled name.")
    ],
    data_directories: Annotated[
        list[Path],
        Argument(metavar="DATA", help="A directory with testA/ and testB/, or two directories."),
    ],
    other_model_names: Annotated[
        list[str] | None, Option("--beside", metavar="MODEL", help="Another model to score.")
    ] = None,
    direction: Annotated[
        Literal["a2b", "b2a"] | None,
        Option("--direction", help="Which generator; by default a2b, or an ONNX file's record."),
    ] = None,
    is_paired: Annotated[
        bool, Option("--paired", help="Images of A and B that have the same name are pairs.")
    ] = False,
    features: Annotated[
        str | None,
        Option("--features", help="Replaces Inception-v3: a weights file, a hub name or 'random'."),
    ] = None,
    dino_name: Annotated[
        str | None, Option("--dino", help="DINOv2: a directory, a hub name or 'none'.")
    ] = None,
    grid_path: Annotated[
        Path | None, Option("--sheet", help="Write the first test images and translations here.")
    ] = None,
    pixel_range: PixelRange = None,
    layout: Layout = None,
    device_name: Device = "auto",
    as_json: Json = False,
    version: Version = False,
) -> None:
    """Score a model's translations of the test images, and the untranslated images as a baseline.

    \b
      i2i-eval run/ckpt.pt test_horses/ test_zebras/ --sheet first.jpg
      i2i-eval run/ckpt.pt data/ --beside other.pth --json
    """
    from i2i import Translator
    from i2i.evaluate import feature_extractors as extractors
    from i2i.evaluate.evaluator import EvaluationDataset, Evaluator, load_models
    from i2i.images.encode import write_image_grid
    from i2i.images.file_formats import get_image_format
    from i2i.network.device import choose_device

    names = [model_name, *(other_model_names or [])]
    models, dataset_direction = load_models(
        names, direction, len(data_directories), pixel_range, layout
    )
    limit_torch_threads()
    is_paired = is_paired or models[0].info.kind == "paired"
    dataset = EvaluationDataset(data_directories, dataset_direction, is_paired)
    device, dino_name = choose_device(device_name), dino_name or extractors.DEFAULT_DINO
    if grid_path:
        get_image_format(grid_path)  # rejects an unknown extension before the slow part
        check_outputs_are_not_inputs(dataset.paths, [grid_path])
    extractor = extractors.load_feature_extractor(features or extractors.DEFAULT_INCEPTION, device)
    dino = None if dino_name == "none" else extractors.load_dino(dino_name, device)
    evaluator = Evaluator(dataset, extractor, dino)
    baseline = evaluator.compute_scores(dataset.inputs) | evaluator.compute_target_scores(
        lambda x: x
    )
    results, grid_rows = [], [dataset.inputs[:_GRID_COLUMN_COUNT]]
    for model in models:
        translate = Translator(model)
        outputs = extractors.translate_in_batches(translate, dataset.inputs)
        scores = evaluator.compute_scores(outputs) | evaluator.compute_target_scores(translate)
        results.append({"model": model.name, **scores})
        grid_rows.append(outputs[:_GRID_COLUMN_COUNT].copy())
    if grid_path:
        target_rows = [dataset.targets[:_GRID_COLUMN_COUNT]] if dataset.pairs else []
        write_image_grid(grid_path, grid_rows + target_rows)

    protocol = {
        "direction": dataset_direction,
        "features": extractor.name,
        "dino": dino_name,
        "images": len(dataset.inputs),
        "references": evaluator.reference_count,
        "size": dataset.image_size,
    }
    if as_json:
        print(json.dumps({**results[0], **protocol, "baseline": baseline, "beside": results[1:]}))
    else:
        print(", ".join(f"{name} {value}" for name, value in protocol.items()))
        _print_table(["untranslated", *names], [baseline, *results])


def _print_table(names: Sequence[str], results: Sequence[Mapping[str, Any]]) -> None:
    keys = [key for key in COLUMNS if results[0][key] is not None]
    rows = [["", *(COLUMNS[key][0] for key in keys)]]
    for name, scores in zip(names, results, strict=True):
        rows.append([name, *(format_cell(scores, key) for key in keys)])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.rjust, row, widths)))


def format_cell(scores: Mapping[str, Any], key: str) -> str:
    _, scale, decimal_places = COLUMNS[key]
    values = (scores[name] for name in (key, f"{key}_spread") if name in scores)
    return " +-".join(f"{scale * value:.{decimal_places}f}" for value in values)


def main() -> None:
    run_app(app)
