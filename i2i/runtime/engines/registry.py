"""The table of engines, from which `auto`, i2i-bench and the error messages derive."""

import functools
import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from importlib import import_module

from i2i.errors import EngineError, I2IError, get_first_line
from i2i.formats.models import (
    PRECISIONS,
    GeneratorModel,
    GraphOnlyModel,
    Model,
    NativeLibraryModel,
    OnnxModel,
    TensorRtModel,
    ThirdPartyModel,
    resolve_precision,
    unwrap_graph,
)
from i2i.images import ImageArray
from i2i.images.sizing import Engine, wrap_with_padding
from i2i.model.layers import get_min_image_size
from i2i.runtime.cuda_arrays import DeviceEngine
from i2i.runtime.engines import nvidia
from i2i.runtime.engines.base import (
    EngineSpec,
    EngineUnavailableError,
    ModelTypeError,
    UnsupportedPrecisionError,
    has_onnx_runtime,
    require_llvmlite,
    require_onnx_runtime,
)
from i2i.runtime.engines.nvidia.ranking import choose_fastest
from i2i.runtime.parity import PROBE_SIZES, check_engine, open_reference

log = logging.getLogger(__name__)

_make_gpu_spec = functools.partial(
    EngineSpec, is_gpu=True, converted_precisions=("fp16",), bit_depths=(8,)
)
_SPECS = (  # `auto` times the GPU engines, and tries the others in this order
    _make_gpu_spec(
        name="tensorrt",
        module="nvidia.tensorrt_engine",
        model_types=(GeneratorModel, GraphOnlyModel, TensorRtModel),
        precisions=("fp32", "fp16", "int8"),
        check_available=nvidia.require_tensorrt,
    ),
    _make_gpu_spec(
        name="triton",
        module="nvidia.triton_engine",
        model_types=(GeneratorModel,),
        precisions=("fp32", "fp16"),
        check_available=nvidia.require_triton,
    ),
    _make_gpu_spec(
        name="cuda",
        module="nvidia.cuda_engine",
        model_types=(OnnxModel,),
        precisions=("fp32", "fp16"),  # the CUDA provider would only emulate int8, in floats
        check_available=nvidia.require_cuda_provider,
    ),
    EngineSpec(
        name="fused",
        module="fused.engine",
        model_types=(GeneratorModel, ThirdPartyModel),
        precisions=PRECISIONS,  # the engine itself checks the CPU's instruction set
        converted_precisions=PRECISIONS,
        check_available=require_llvmlite,
    ),
    EngineSpec(
        name="onnxruntime",
        module="onnx_runtime",
        model_types=(OnnxModel,),
        precisions=("fp32", "fp16", "int8"),
        check_available=require_onnx_runtime,
    ),
    EngineSpec(
        name="numpy",
        module="onnx_reference",
        model_types=(GeneratorModel, GraphOnlyModel),  # it is too slow for arbitrary operators
        precisions=("fp32", "fp16", "int8"),
    ),
    EngineSpec(
        name="native",
        module="native",
        model_types=(NativeLibraryModel,),
        precisions=PRECISIONS,
        bit_depths=(8,),
        is_automatic=False,  # loading a library runs its code
    ),
)
ENGINES = {spec.name: spec for spec in _SPECS if spec.name != "numpy" or not has_onnx_runtime()}


@dataclass(frozen=True)
class OpenedEngine:
    name: str
    precision: str
    translate: Engine
    device_engine: DeviceEngine | None = None  # if it can take CUDA arrays
    min_size: int = 1  # of `device_engine`'s images; `translate` pads smaller ones
    bit_depths: tuple[int, ...] = (8, 16)  # see `EngineSpec`


def list_automatic_engines() -> list[EngineSpec]:
    return [spec for spec in ENGINES.values() if spec.is_automatic]


def open_engine(name: str, model: Model, thread_count: int, precision: str) -> OpenedEngine:
    """A named engine runs or raises. `auto` takes the fastest that can run, and logs why.

    The precision `auto` is the file's own, except that a GPU uses fp16 where that is accurate.
    """
    if isinstance(model, NativeLibraryModel) and name != "native":
        raise EngineError(f"{model.name} holds code", "if you trust it, choose the native engine")
    if name not in ("auto", *ENGINES):
        raise EngineError(f"there is no engine {name!r}", f"choose from auto, {', '.join(ENGINES)}")
    requested = "fp32" if precision == "auto" else precision
    resolved = resolve_precision(model, requested)
    can_use_fp16 = precision == "auto" and isinstance(model, GeneratorModel)
    precisions = ("fp16", resolved) if can_use_fp16 else (resolved,)
    if name == "auto" and isinstance(model, TensorRtModel):
        name = "tensorrt"
    if name == "auto":
        opened = _open_fastest(list_automatic_engines(), model, thread_count, precisions)
    else:
        opened = _open_with_fallback(ENGINES[name], model, thread_count, precisions)
    if resolved != requested:
        log.warning("%s holds %s weights, so it runs in %s", model.name, resolved, resolved)
    elif opened.precision != resolved:
        log.info(
            "the %s engine runs in fp16, which passed its accuracy check; "
            "set the precision to fp32 to avoid that",
            opened.name,
        )
    translate = opened.translate
    if name == "auto" and resolved == "fp32" and 16 not in opened.bit_depths:
        translate = _wrap_with_16_bit_fallback(translate, model, thread_count)
    if (min_size := get_min_image_size(model.layers)) > 1:
        translate = wrap_with_padding(translate, min_size)
    return replace(opened, translate=translate, min_size=min_size)


def _check_support(spec: EngineSpec, model: Model, precision: str) -> None:
    subject, is_supported_type = f"the {spec.name} engine", isinstance(model, spec.model_types)
    if precision not in spec.precisions:
        raise UnsupportedPrecisionError(
            f"{subject} does not run in {precision}", f"use {' or '.join(spec.precisions)}"
        )
    can_convert = (
        isinstance(unwrap_graph(model), GeneratorModel) and precision in spec.converted_precisions
    )
    if is_supported_type and precision != model.precision and not can_convert:
        alternative = f", or a file from i2i-export onnx --precision {precision}"
        raise UnsupportedPrecisionError(
            f"{subject} does not run an {model.precision} file in {precision}",
            "use fp32" + ("" if isinstance(model, ThirdPartyModel) else alternative),
        )
    spec.check_available(subject if precision == "fp32" else f"{precision} on {subject}")
    if not is_supported_type:
        raise _make_model_type_error(subject, model)


def _make_model_type_error(subject: str, model: Model) -> EngineError:
    """The remedy names the engines that run `model` here, or else how to install one."""
    cause = f"{model.name} {model.description}, so {subject} cannot run it"
    names, error = [], ModelTypeError(cause, "use another model")
    for spec in list_automatic_engines():
        if isinstance(model, spec.model_types) and model.precision in spec.precisions:
            try:
                spec.check_available(f"the {spec.name} engine")
                names.append(spec.name)
            except EngineError as missing:
                error = ModelTypeError(f"{cause}, and {missing.cause}", missing.remedy)
    return ModelTypeError(cause, f"use the {' or '.join(names)} engine") if names else error


def _create_engine(spec: EngineSpec, model: Model, thread_count: int, precision: str) -> Engine:
    if not isinstance(model, spec.model_types):
        model = unwrap_graph(model)
    _check_support(spec, model, precision)
    try:
        module = import_module(f"{__package__}.{spec.module}")
        engine: Engine = module.create_engine(model, thread_count, precision)
        if spec.is_gpu:  # results depend on the GPU and its libraries, so each must match the CPU
            sizes: Sequence[tuple[int, int]] = PROBE_SIZES
            if isinstance(model, TensorRtModel):
                sizes = [model.plan.profile.clamp_size(size) for size in sizes]
            check_engine(spec.name, engine, open_reference(model, thread_count), precision, sizes)
    except Exception as error:
        if isinstance(error, EngineError) or not spec.is_gpu:
            raise
        # `auto` recovers from an EngineError: here a full GPU, or a GPU library's own exception.
        if isinstance(error, I2IError):
            raise EngineError(error.cause, error.remedy) from None
        cause = f"the {spec.name} engine could not start ({get_first_line(error)})"
        raise EngineError(cause, "use another engine") from error
    return engine


def _open_with_fallback(
    spec: EngineSpec, model: Model, thread_count: int, precisions: Sequence[str]
) -> OpenedEngine:
    """A GPU engine uses the first of `precisions` in which it opens, and any other the last."""
    precision, *fallbacks = precisions if spec.is_gpu else precisions[-1:]
    try:
        engine = _create_engine(spec, model, thread_count, precision)
    except EngineError as error:
        if not fallbacks or isinstance(error, EngineUnavailableError):
            raise
        message = str(error)  # the traceback would keep the failed engine's memory in use
    else:
        device_engine = engine if isinstance(engine, DeviceEngine) else None
        return OpenedEngine(spec.name, precision, engine, device_engine, bit_depths=spec.bit_depths)
    opened = _open_with_fallback(spec, model, thread_count, fallbacks)
    log.info("not using %s: %s", precision, message)
    return opened


def _open_fastest(
    specs: Sequence[EngineSpec], model: Model, thread_count: int, precisions: Sequence[str]
) -> OpenedEngine:
    errors: list[EngineError] = []

    def try_open(name: str) -> OpenedEngine | None:
        try:
            return _open_with_fallback(ENGINES[name], model, thread_count, precisions)
        except EngineError as error:
            # A copy, because the traceback would keep the failed engine's memory in use.
            errors.append(type(error)(error.cause, error.remedy))
            return None

    assert isinstance(model, OnnxModel)
    gpu_names = [spec.name for spec in specs if spec.is_gpu]
    cpu_engines = (try_open(spec.name) for spec in specs if not spec.is_gpu)
    opened = choose_fastest(gpu_names, try_open, model, precisions)
    opened = opened or next(filter(None, cpu_engines), None)
    failures = [
        error
        for error in errors
        if not isinstance(error, EngineUnavailableError | UnsupportedPrecisionError)
    ]
    if not opened:  # report the engine that came closest to running
        unavailable = [error for error in errors if isinstance(error, EngineUnavailableError)]
        failures.sort(key=lambda error: not isinstance(error, ModelTypeError))
        raise (failures[-1:] or unavailable or errors[-1:])[0]
    for failure in failures:
        log.info("skipping an engine: %s", failure)
    return opened


def _wrap_with_16_bit_fallback(engine: Engine, model: Model, thread_count: int) -> Engine:
    """Send 16-bit images, which `engine` would round, to another that is opened on first use."""
    specs = [spec for spec in list_automatic_engines() if 16 in spec.bit_depths]
    get_fallback = functools.cache(lambda: _open_fastest(specs, model, thread_count, ("fp32",)))

    def translate(batch: ImageArray) -> ImageArray:
        return (engine if batch.itemsize == 1 else get_fallback().translate)(batch)

    return translate
