"""The parity check: comparing an engine or an export with a reference that rounds differently."""

import math
from collections.abc import Iterable, Mapping

import numpy as np

from i2i.bundled import list_sample_images
from i2i.errors import EngineError, I2IError, ModelError
from i2i.formats.image_io import Size
from i2i.formats.models import Model, OnnxModel, unwrap_graph
from i2i.images import ImageArray, read_image, resize_image
from i2i.images.sizing import Engine
from i2i.resources import count_usable_cpus
from i2i.runtime.engines.base import has_onnx_runtime

# A flat frame that rounds the other way is off by one everywhere, which is 48 dB. Two runtimes
# that round one int8 graph differently each add their own noise to the fp32 result.
ENGINE_MIN_PSNR_DB = {"fp32": 45.0, "fp16": 40.0, "int8": 25.0}
PROBE_SIZES = ((96, 64), (53, 75))
# Even, odd in each way that two halvings can distinguish, and small.
EXPORT_SIZES = ((256, 256), (321, 182), (47, 64))
# Changing this fraction of 8-bit values by one is an RMS error of 2**-11: fp16's rounding unit.
_DITHER_FRACTION = 1 / 64

# Labeled batches of one image size. They run in one call, and each is compared separately.
Probe = Mapping[str, ImageArray]


def check_parity(
    candidate: Engine,
    reference: Engine,
    probes: Iterable[Probe],
    error: I2IError,
    *,
    min_psnr_db: float = 0,
    max_difference: int = 255,
    skip_ill_conditioned: bool = False,
) -> tuple[float, int]:
    """Return the lowest PSNR and the largest difference, or raise `error` with the measurement.

    `skip_ill_conditioned` is for batches of one frame.
    """
    lowest_db, largest_difference = math.inf, 0
    for probe in probes:
        outputs = iter(candidate(np.concatenate(list(probe.values()))))
        for label, batch in probe.items():
            actual = np.stack([next(outputs) for _ in batch])
            # One image at a time bounds the memory that a torch reference needs.
            expected = np.concatenate([reference(image[None]) for image in batch])
            cause = f"{error.cause} on {label} of {batch.shape[2]}x{batch.shape[1]}: "
            if (difference := int(np.abs(actual.astype("i2") - expected).max())) > max_difference:
                cause += f"it differs by {difference} levels, above {max_difference}"
                raise type(error)(cause, error.remedy)
            if (psnr_db := compute_psnr_db(actual, expected)) >= min_psnr_db:
                lowest_db = min(lowest_db, psnr_db)
                largest_difference = max(largest_difference, difference)
            elif not (
                skip_ill_conditioned and is_ill_conditioned(reference, batch[0], min_psnr_db)
            ):
                cause += f"its PSNR is {psnr_db:.1f} dB, below {min_psnr_db:g}"
                raise type(error)(cause, error.remedy)
    return lowest_db, largest_difference


def check_engine(
    name: str, engine: Engine, reference: Engine, precision: str, sizes: Iterable[Size]
) -> float:
    """Return the lowest PSNR of the probe frames."""
    probes = (
        {label: frame[None] for label, frame in make_probe_frames(size).items()} for size in sizes
    )
    error = EngineError(
        f"the {name} engine failed its check in {precision}",
        "use another engine or precision, and please report this",
    )
    threshold_db = ENGINE_MIN_PSNR_DB[precision]
    psnr_db, _ = check_parity(
        engine, reference, probes, error, min_psnr_db=threshold_db, skip_ill_conditioned=True
    )
    return psnr_db


def check_fp32_export(engine: Engine, reference: Engine) -> int:
    """Return the largest difference. Two correct engines may round a value to either side."""
    photos = [read_image(path).rgb for path in list_sample_images()]
    probes = (
        {"photos": np.stack([resize_image(photo, *size) for photo in photos])}
        for size in EXPORT_SIZES
    )
    error = ModelError(
        "the export was not written, because it failed its check",
        "please report this, with the source file",
    )
    _, difference = check_parity(engine, reference, probes, error, max_difference=1)
    return difference


def check_quantized_export(
    engine: Engine, reference: Engine, images: ImageArray, precision: str, min_psnr_db: float
) -> float:
    """Return the PSNR on `images`. Flat frames of their size must reach `min_psnr_db` too."""
    error = ModelError(
        f"the export was not written, because it failed its check in {precision}",
        "use a higher precision, or lower --min-psnr",
    )
    probe = {"validation images": images}
    psnr_db, _ = check_parity(engine, reference, [probe], error, min_psnr_db=min_psnr_db)
    flat_frames = [
        frame
        for frame in make_probe_frames((images.shape[2], images.shape[1])).values()
        if not np.ptp(frame) and not is_ill_conditioned(reference, frame, min_psnr_db)
    ]
    if flat_frames:
        probe = {"flat frames": np.stack(flat_frames)}
        check_parity(engine, reference, [probe], error, min_psnr_db=min_psnr_db)
    return psnr_db


def open_reference(model: Model, thread_count: int | None = None) -> Engine:
    """Run the model's graph on an ONNX implementation that shares no code with our engines."""
    if has_onnx_runtime():
        from i2i.runtime.engines.onnx_runtime import create_engine
    else:
        from i2i.runtime.engines.onnx_reference import create_engine
    graph = unwrap_graph(model)
    assert isinstance(graph, OnnxModel)
    return create_engine(graph, thread_count or count_usable_cpus(), graph.precision)


def compute_psnr_db(first: ImageArray, second: ImageArray) -> float:
    """Both arrays hold 8-bit values."""
    error = float(np.mean(np.square(first.astype(np.float32) - second), dtype=np.float64))
    return 10 * math.log10(255**2 / error) if error else math.inf


def read_sample_photo(size: Size) -> ImageArray:
    return resize_image(read_image(list_sample_images()[0]).rgb, *size)


def make_probe_frames(size: Size) -> dict[str, ImageArray]:
    """Flat frames have no variance, which exposes a norm's rounding errors."""
    photo = read_sample_photo(size)
    black, white = np.zeros_like(photo), np.full_like(photo, 255)
    return {"a black frame": black, "a photo": photo, "a white frame": white}


def is_ill_conditioned(reference: Engine, frame: ImageArray, threshold_db: float) -> bool:
    """Whether `frame` is flat, and rounding-sized noise takes the reference below `threshold_db`.

    An instance norm multiplies the rounding errors of a constant feature map by 316, so after a few
    of them no output is more correct than another. A photo is never exempt, so each check can fail.
    """
    if np.ptp(frame):
        return False
    dither = np.random.default_rng(0).random(frame.shape) < _DITHER_FRACTION
    exact, perturbed = reference(np.stack([frame, frame ^ dither]))
    return compute_psnr_db(exact, perturbed) < threshold_db
