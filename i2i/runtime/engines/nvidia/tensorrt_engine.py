"""Running a TensorRT plan: the one in an engine file, or one built on demand and cached."""

import functools
import hashlib
import logging
import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from i2i.cache import TENSORRT_CACHE
from i2i.errors import EngineError, ModelError, PictureError
from i2i.formats.image_io import Size, format_size
from i2i.formats.models import OnnxModel, TensorRtModel
from i2i.formats.tensorrt_archive import Profile, TensorRtPlan
from i2i.images.sizing import Engine, wrap_with_resizing
from i2i.runtime.cuda_arrays import BatchShape
from i2i.runtime.engines.nvidia import list_installed_tensorrts
from i2i.runtime.engines.nvidia.driver import CudaStream, get_gpu
from i2i.runtime.engines.nvidia.graphs import build_gpu_graph, choose_profile, get_model_size
from i2i.runtime.engines.nvidia.pipeline import Enqueue, GpuPipeline
from i2i.runtime.engines.nvidia.tensorrt_library import (
    RTX,
    LoadedPlan,
    TensorRtLibrary,
    find_library,
    get_tensor_shape,
)

log = logging.getLogger(__name__)

_PROFILE_SIZE_MULTIPLE = 640  # rounding a rebuilt profile's size up limits the rebuild count


def create_engine(model: OnnxModel | TensorRtModel, thread_count: int, precision: str) -> Engine:
    graph = model.graph if isinstance(model, TensorRtModel) else model
    with get_gpu().activate_context():
        if isinstance(model, TensorRtModel) and model.plan.precision == precision:
            engine = _create_from_plan(graph, model.plan)
        else:
            engine = _create_from_graph(build_gpu_graph(graph, precision, "fused"))
    return wrap_with_resizing(engine, *size) if (size := get_model_size(graph)) else engine


def _create_from_graph(graph: OnnxModel) -> "TensorRtEngine":
    library, initial = find_library(), choose_profile(graph)

    def extend_profile(size: Size) -> tuple[Profile, LoadedPlan]:
        if initial.clamp_size(size) == size:  # after a larger one has failed
            return initial, _load_or_build_plan(library, graph, initial)
        width, height = (
            math.ceil(length / _PROFILE_SIZE_MULTIPLE) * _PROFILE_SIZE_MULTIPLE
            for length in map(max, size, initial.max_size)
        )
        try:
            profile = replace(initial, opt_size=(width, height), max_size=(width, height))
            return profile, _load_or_build_plan(library, graph, profile)
        except (EngineError, ModelError) as error:
            raise PictureError(
                f"there is no engine for a {format_size(size)} image: {error.cause}",
                "reduce the image size, or use another engine",
            ) from None

    return TensorRtEngine(
        library, initial, _load_or_build_plan(library, graph, initial), extend_profile
    )


def _create_from_plan(model: OnnxModel, plan: TensorRtPlan) -> "TensorRtEngine":
    module_name = plan.target.library
    library = find_library(module_name if module_name in list_installed_tensorrts() else None)
    try:
        if library.target != plan.target:
            raise EngineError(f"it was built for {plan.target}, and this is {library.target}")
        loaded = library.load_plan(plan.data)
    except EngineError as error:
        log.warning("%s needs rebuilding: %s", model.name, error.cause)
        loaded = _load_or_build_plan(library, model, plan.profile)
    return TensorRtEngine(library, plan.profile, loaded)


def _load_or_build_plan(library: TensorRtLibrary, graph: OnnxModel, profile: Profile) -> LoadedPlan:
    key = ("plan", hashlib.sha256(graph.onnx_bytes).hexdigest(), library.target, profile)
    if plan := TENSORRT_CACHE.read(key):
        with suppress(EngineError):  # TensorRT rejected it
            return library.load_plan(plan)
    log.warning("building a TensorRT engine for %s; this can take minutes, once", profile)
    plan = library.build_plan(graph.onnx_bytes, profile)
    TENSORRT_CACHE.write(key, plan)
    return library.load_plan(plan)


class TensorRtEngine(GpuPipeline):
    """A size outside `profile` is passed to `extend_profile`, or rejected if that is None."""

    def __init__(
        self,
        library: TensorRtLibrary,
        profile: Profile,
        loaded: LoadedPlan,
        extend_profile: Callable[[Size], tuple[Profile, LoadedPlan]] | None = None,
    ) -> None:
        super().__init__()
        self._library, self._profile, self._extend_profile = library, profile, extend_profile
        self._loaded: LoadedPlan | None = loaded

    def can_capture(self, stream: CudaStream) -> bool:
        """Only TensorRT-RTX can be asked. With the others a capture is tried."""
        if self._library.name != RTX or not self._loaded:
            return True
        return bool(self._loaded.context.is_stream_capturable(int(stream.handle)))

    def bind(self, batch_shape: BatchShape, source: int, result: int) -> Enqueue:
        size = (batch_shape[2], batch_shape[1])
        if not self._loaded or self._profile.clamp_size(size) != size:
            if not self._extend_profile:
                raise PictureError(
                    f"this engine file takes {self._profile}, not {format_size(size)}",
                    "resize the image, or export the file again with --min-size and --max-size",
                )
            self._loaded = None  # free its working memory first
            self._profile, self._loaded = self._extend_profile(size)
        loaded, check_result = self._loaded, self._library.check_result
        context, shape = loaded.context, get_tensor_shape(size)
        check_result(context.set_input_shape(loaded.source, shape), f"take {format_size(size)}")
        check_result(tuple(context.get_tensor_shape(loaded.result)) == shape, "keep the image size")
        check_result(context.set_tensor_address(loaded.source, source), "bind its input")
        check_result(context.set_tensor_address(loaded.result, result), "bind its output")
        save_kernels_once = functools.cache(loaded.save_kernels)

        def enqueue_inference(stream: CudaStream) -> None:
            check_result(loaded.context.execute_async_v3(int(stream.handle)), "run the engine")
            save_kernels_once()

        return enqueue_inference
