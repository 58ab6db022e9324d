"""i2i-train."""

import shlex
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from i2i.cli.common import (
    Device,
    Version,
    limit_torch_threads,
    log,
    make_app,
    run_app,
    to_lowercase,
)
from i2i.errors import TrainingError

app = make_app()


@app.command(no_args_is_help=True)
def run_training(
    data_paths: Annotated[
        list[Path] | None,
        Argument(
            metavar="DATA",
            help="A directory with trainA/ and trainB/, or two directories, images or videos.",
        ),
    ] = None,
    output_directory: Annotated[
        Path | None, Option("--out", "-o", help="Directory for ckpt.pt and sample grids.")
    ] = None,
    resume_directory: Annotated[
        Path | None, Option("--resume", help="Continue the run in this directory.")
    ] = None,
    method: Annotated[
        str | None,
        Option(
            "--method",
            help="shared-d, style, paired, tone, one-gan, cyclegan, distill, sequential-vae, "
            "interleaving-vae, aligned-vae or sinkhorn.",
            callback=to_lowercase,
        ),
    ] = None,
    preset: Annotated[
        str | None,
        Option(
            "--preset",
            help="default, subject, repaint, style, synthesis, paper or an ablation.",
            callback=to_lowercase,
        ),
    ] = None,
    is_paired: Annotated[
        bool, Option("--paired", help="Images of A and B that have the same name are pairs.")
    ] = False,
    swap: Annotated[bool, Option("--swap", help="Learn from B to A.")] = False,
    architecture: Annotated[
        str | None,
        Option(
            "--arch",
            help="edge, edge-deep, compact, resnet or unet. GAN-free models: plain or compact.",
            callback=to_lowercase,
        ),
    ] = None,
    width: Annotated[int | None, Option("--width", help="The generator's base channels.")] = None,
    crop_size: Annotated[int | None, Option("--size", help="Training crop size in pixels.")] = None,
    step_count: Annotated[int | None, Option("--steps", help="Total length in steps.")] = None,
    minutes: Annotated[float | None, Option("--minutes", help="Total length in minutes.")] = None,
    seed: Annotated[int | None, Option("--seed", help="Seed for weights and data order.")] = None,
    features: Annotated[
        str | None,
        Option("--features", help="ResNet-18, or VGG-16 for style: a file, hub name or 'none'."),
    ] = None,
    teacher: Annotated[
        str | None,
        Option("--teacher", help="For distill: a checkpoint, an .onnx file or a bundled name."),
    ] = None,
    initial_model: Annotated[
        str | None,
        Option("--init", metavar="MODEL", help="Fine-tune a checkpoint, .onnx or bundled model."),
    ] = None,
    license_text: Annotated[
        str | None, Option("--license", metavar="TEXT", help="Stored in the model and its exports.")
    ] = None,
    config_path: Annotated[
        Path | None, Option("--config", help="A TOML file of settings, which options override.")
    ] = None,
    assignments: Annotated[
        list[str] | None, Option("--set", metavar="NAME=VALUE", help="Any other setting.")
    ] = None,
    device_name: Device = "auto",
    worker_count: Annotated[
        int | None,
        Option(
            "--workers", min=0, max=64, metavar="N", help="Loader processes: 4 on a GPU, else 0."
        ),
    ] = None,
    version: Version = False,
) -> None:
    """Train a generator that translates images of domain A to domain B.

    Without --method or --preset, they are chosen from the data.

    \b
      i2i-train horses/ zebras/ --out run --minutes 15
      i2i-train clip.mp4 painting.jpg --out run --minutes 10
      i2i-train hazy/ clear/ --paired --out run --minutes 5
      i2i-train --resume run --minutes 30
    """
    from i2i.train import resume_training, train_model
    from i2i.train.methods import check_setting_names

    options = {
        "method": method,
        "preset": preset,
        "arch": architecture,
        "width": width,
        "size": crop_size,
        "steps": step_count,
        "minutes": minutes,
        "seed": seed,
        "features": features,
        "teacher": teacher,
        "init": initial_model,
        "swap": swap or None,
        "license": license_text,
    }
    settings: dict[str, Any] = dict(text.partition("=")[::2] for text in assignments or [])
    check_setting_names(settings)  # the functions below have other keywords too
    settings |= {name: value for name, value in options.items() if value is not None}
    keywords = {
        "config": config_path,
        "device": device_name,
        "worker_count": worker_count,
        **settings,
    }
    limit_torch_threads()
    if resume_directory:
        if is_paired or output_directory not in (None, resume_directory):
            option = "--paired" if is_paired else "--out"
            raise TrainingError(f"a resumed run cannot change {option}", "omit it")
        result = resume_training(resume_directory, *(data_paths or []), **keywords)
    elif data_paths and output_directory:
        result = train_model(
            *data_paths, output_directory=output_directory, paired=is_paired, **keywords
        )
    else:
        raise TrainingError("DATA or --out is missing", "give both, or --resume RUN")
    log.info("done; next: i2i-export onnx %s", shlex.quote(str(result.checkpoint_path)))


def main() -> None:
    run_app(app)


if __name__ == "__main__":  # for torchrun -m
    main()
