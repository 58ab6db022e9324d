"""TensorRT 10.3 to 11, or TensorRT-RTX: building a plan from a graph, and loading one.

They report nearly every failure as a return value, with the reason only in their log.
"""

import functools
import hashlib
import importlib
import logging
import platform
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from i2i.cache import TENSORRT_CACHE
from i2i.errors import EngineError, get_first_line
from i2i.formats.image_io import Size
from i2i.formats.tensorrt_archive import Profile, TensorRtTarget
from i2i.runtime.engines.nvidia import format_install_command, has_driver, list_installed_tensorrts

if TYPE_CHECKING:
    from i2i.runtime.engines.nvidia.driver import Gpu

log = logging.getLogger(__name__)

RTX = "tensorrt_rtx"
_TURING_CAPABILITY = 75
_TURING, _AMPERE_AND_LATER = "any Turing GPU", "any RTX GPU from Ampere on"


def get_tensor_shape(size: Size) -> tuple[int, int, int, int]:
    return 1, size[1], size[0], 3


def _find_gpu() -> "Gpu | None":
    if not has_driver():
        return None
    from i2i.runtime.engines.nvidia.driver import get_gpu

    return get_gpu()


class TensorRtLibrary:
    def __init__(self, name: str) -> None:
        try:
            self._trt = trt = importlib.import_module(name)
        except (ImportError, OSError) as error:
            extra = name.replace("_", "-")
            raise EngineError(
                f"cannot load {extra} ({get_first_line(error)})", format_install_command(extra)
            ) from None
        if name != RTX and tuple(map(int, trt.__version__.split(".")[:2])) < (10, 3):
            raise EngineError(f"TensorRT {trt.__version__} is too old", "install 10.3 or later")
        self.name = name
        errors: list[str] = []

        class Logger(trt.ILogger):  # type: ignore[name-defined,misc]
            def log(self, severity: Any, message: str) -> None:
                log.debug("TensorRT: %s", message)
                if int(severity) <= int(trt.ILogger.Severity.ERROR):
                    errors.append(" ".join(message.split()))

        self._errors, self._logger = errors, Logger()

    def check_result(self, result: Any, action: str, remedy: str = "use another engine") -> Any:
        """Return `result`. If it is None or False, raise with the first logged error."""
        reason = self._errors[0] if self._errors else "it gave no reason"
        self._errors.clear()
        if result is None or result is False:
            raise EngineError(f"TensorRT could not {action} ({reason})", remedy)
        return result

    def _construct(self, trt_class: Any) -> Any:
        try:
            return trt_class(self._logger)
        except TypeError:  # how the bindings report a constructor that failed
            return self.check_result(None, "start", "check that its CUDA release suits the driver")

    @functools.cached_property
    def target(self) -> TensorRtTarget:
        device = _find_gpu()
        if self.name == RTX:  # it compiles for the GPU when a plan is loaded
            # A plan that also served Turing would be slower on the others, according to NVIDIA.
            is_turing = device and device.capability == _TURING_CAPABILITY
            gpu_name = _TURING if is_turing else _AMPERE_AND_LATER
        elif device:
            gpu_name = f"{device.name} (sm_{device.capability})"
        else:
            raise EngineError(
                "TensorRT builds only on the GPU that will run the engine, and finds none",
                f"build there, or {format_install_command('tensorrt-rtx')}",
            )
        system = f"{platform.system()} {platform.machine()}"
        return TensorRtTarget(self.name, self._trt.__version__, system, gpu_name)

    def build_plan(self, graph: bytes, profile: Profile) -> bytes:
        """`graph` takes and returns uint8 NHWC, and its types decide the precision."""
        trt, timings_key = self._trt, ("timings", self.target)
        builder = self._construct(trt.Builder)
        flag = trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED  # its number differs by release
        network = self.check_result(builder.create_network(1 << int(flag)), "start a network")
        parser = trt.OnnxParser(network, self._logger)  # owns the weights until the build ends
        if not parser.parse(graph):
            errors = (parser.get_error(index) for index in range(parser.num_errors))
            descriptions = (f"{p.node_operator()} {p.node_name()}: {p.desc()}" for p in errors)
            self._errors[:0] = (" ".join(text.split()) for text in descriptions)
            self.check_result(False, "parse the graph", "export it again, or use the cuda engine")

        config = self.check_result(builder.create_builder_config(), "start a build")
        config.clear_flag(trt.BuilderFlag.TF32)  # or fp32 would multiply with 10-bit mantissas
        if self.name == RTX:
            config.set_flag(trt.BuilderFlag.REQUIRE_USER_ALLOCATION)  # needed for stream capture
        if self.target.gpu == _TURING:
            config.num_compute_capabilities = 1
            self.check_result(
                config.set_compute_capability(trt.ComputeCapability.SM75, 0), "target Turing"
            )
        shapes = builder.create_optimization_profile()
        shapes.set_shape(network.get_input(0).name, *map(get_tensor_shape, profile.sizes))
        self.check_result(config.add_optimization_profile(shapes) >= 0, f"take the sizes {profile}")
        # RTX times nothing while it builds, and a timing cache would make it ask for a GPU.
        timings = None if self.name == RTX else self._attach_timings(config, timings_key)
        plan = self.check_result(
            builder.build_serialized_network(network, config),
            f"build an engine for {profile}",
            "try a smaller largest size, or use another engine",
        )
        if timings is not None:
            measured = self.check_result(config.get_timing_cache().serialize(), "save its timings")
            TENSORRT_CACHE.write(timings_key, bytes(measured))
        return bytes(plan)

    def _attach_timings(self, config: Any, key: object) -> Any:
        """Return the cache, which must live until the build ends. A corrupt one is replaced."""
        for saved in (TENSORRT_CACHE.read(key) or b"", b""):
            timings = config.create_timing_cache(saved)
            if timings is not None and config.set_timing_cache(timings, False):
                self._errors.clear()
                return timings
        return self.check_result(None, "start a timing cache")

    def load_plan(self, plan: bytes) -> "LoadedPlan":
        runtime = self._construct(self._trt.Runtime)
        engine = self.check_result(runtime.deserialize_cuda_engine(plan), "load the engine")
        settings, save_kernels = [], lambda: None
        if self.name == RTX:  # by default a CUDA graph would freeze its slow fallback kernels
            settings.append(
                self.check_result(engine.create_runtime_config(), "configure the engine")
            )
            eager = self._trt.DynamicShapesKernelSpecializationStrategy.EAGER
            settings[0].dynamic_shapes_kernel_specialization_strategy = eager
            save_kernels = self._attach_runtime_cache(settings[0], plan)
        context = self.check_result(
            engine.create_execution_context(*settings),
            "prepare the engine",
            "free some GPU memory, or export it with a smaller --max-size",
        )
        names = {engine.get_tensor_mode(name): name for name in map(engine.get_tensor_name, (0, 1))}
        source, result = names[self._trt.TensorIOMode.INPUT], names[self._trt.TensorIOMode.OUTPUT]
        # A plan writes as many bytes as its types say, whatever the size of the buffer.
        is_uint8 = all(
            engine.get_tensor_dtype(n) == self._trt.DataType.UINT8 for n in names.values()
        )
        self.check_result(is_uint8 and engine.num_io_tensors == 2, "find uint8 input and output")
        return LoadedPlan(context, source, result, save_kernels, (settings, engine, runtime))

    def _attach_runtime_cache(self, runtime_config: Any, plan: bytes) -> Callable[[], None]:
        """Reuse the kernels that earlier processes specialized. The result saves any new ones."""
        device = _find_gpu()
        key = ("kernels", hashlib.sha256(plan).hexdigest(), self.target, device and device.name)
        cache = self.check_result(runtime_config.create_runtime_cache(), "start a runtime cache")
        if saved := TENSORRT_CACHE.read(key):
            cache.deserialize(saved)  # it ignores a corrupt or outdated file
            self._errors.clear()
        self.check_result(runtime_config.set_runtime_cache(cache), "use its runtime cache")

        def save_kernels() -> None:
            contents = bytes(self.check_result(cache.serialize(), "save its runtime cache"))
            if len(TENSORRT_CACHE.read(key) or b"") != len(contents):
                TENSORRT_CACHE.write(key, contents)

        return save_kernels


@dataclass(frozen=True)
class LoadedPlan:
    context: Any
    source: str  # the tensors' names
    result: str
    save_kernels: Callable[[], None]  # call it after the first run at each size
    parents: object  # which must outlive the context


@functools.cache
def _load_library(name: str) -> TensorRtLibrary:
    return TensorRtLibrary(name)  # TensorRT keeps the first logger that it is given


def find_library(name: str | None = None) -> TensorRtLibrary:
    """Return the library `name`, or else the first installed one that can build here."""
    usable = sorted(list_installed_tensorrts(), key=lambda other: other != RTX and not has_driver())
    return _load_library(name or next(iter(usable), "tensorrt" if has_driver() else RTX))
