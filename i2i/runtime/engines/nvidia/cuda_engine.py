"""The cuda engine: ONNX Runtime's CUDA provider, with no fallback to the CPU."""

import contextlib
import io
import logging
import math
import threading
from importlib.metadata import distributions
from typing import Any

import numpy as np
import onnxruntime as ort
from numpy.typing import NDArray

from i2i.errors import EngineError, get_first_line
from i2i.formats.models import OnnxModel, ThirdPartyModel
from i2i.images.sizing import Engine
from i2i.resources import check_memory
from i2i.runtime.cuda_arrays import BatchShape
from i2i.runtime.engines.base import EngineUnavailableError
from i2i.runtime.engines.nvidia.graphs import build_gpu_graph
from i2i.runtime.engines.onnx_runtime import OnnxRuntimeEngine

log = logging.getLogger(__name__)

PROVIDER, _DEVICE = "CUDAExecutionProvider", "cuda"
_OPTIONS = {
    "use_tf32": "0",  # or fp32 would multiply with 10-bit mantissas
    "cudnn_conv_algo_search": "HEURISTIC",  # the exhaustive one runs again for each size
}
# Both wheels write the same directory, so both must be uninstalled first.
_REINSTALL_COMMAND = (
    'pip uninstall -y onnxruntime onnxruntime-gpu && pip install "onnxruntime-gpu[cuda,cudnn]"'
)


def require_gpu_wheel() -> None:
    if PROVIDER in ort.get_available_providers():
        return
    if any(distributions(name="onnxruntime-gpu")):
        raise EngineError(
            "the CPU's onnxruntime hides onnxruntime-gpu", f"run {_REINSTALL_COMMAND}"
        )
    raise EngineUnavailableError(
        "the cuda engine needs onnxruntime-gpu", f"run {_REINSTALL_COMMAND}"
    )


def create_engine(model: OnnxModel, thread_count: int, precision: str) -> Engine:
    with contextlib.redirect_stdout(io.StringIO()):  # it prints, and --json owns stdout
        ort.preload_dlls()  # finds a CUDA that pip installed
    if isinstance(model, ThirdPartyModel):
        return CudaEngine.open(model, thread_count)
    return DeviceCudaEngine.open(build_gpu_graph(model, precision, "auto"), thread_count)


class CudaEngine(OnnxRuntimeEngine):
    def __init__(self, model: OnnxModel, thread_count: int) -> None:
        super().__init__(model, thread_count)
        self._lock = threading.Lock()  # calls share the bound buffers
        self._shape: tuple[int, ...] = ()

    def _create_session(
        self, model: OnnxModel, options: ort.SessionOptions
    ) -> ort.InferenceSession:
        options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        ort.set_default_logger_severity(4)
        try:
            session = ort.InferenceSession(
                model.onnx_bytes, options, providers=[(PROVIDER, _OPTIONS)], enable_fallback=0
            )
        except Exception as error:  # its exceptions share no base
            raise _make_provider_error(get_first_line(error)) from None
        finally:
            ort.set_default_logger_severity(2)
        # When CUDA does not load, ONNX Runtime logs that and continues on the CPU.
        if session.get_providers()[0] != PROVIDER:
            raise _make_provider_error("it could not load CUDA, and would have run on the CPU")
        session.disable_fallback()  # or a failed run would be repeated on the CPU
        if operators := ", ".join(_list_cpu_operators(session)):
            log.warning("the cuda engine runs %s of %s on the CPU", operators, model.name)
        return session

    def _check_memory(self, height: int, width: int) -> None:
        check_memory(3 * 4 * 3 * height * width, height, width)  # feature maps are on the GPU

    def _run_session(self, batch: NDArray[Any]) -> NDArray[Any]:
        with self._lock:
            if batch.shape != self._shape:
                self._shape = ()
                self._source = ort.OrtValue.ortvalue_from_shape_and_type(
                    batch.shape, batch.dtype.type, _DEVICE, 0
                )
                self._binding = self._session.io_binding()
                self._binding.bind_ortvalue_input(self._input.name, self._source)
                # The first run allocates the output, and later ones reuse it.
                self._binding.bind_output(self._session.get_outputs()[0].name, _DEVICE, 0)
                self._shape = batch.shape
            self._source.update_inplace(batch)
            self._binding.synchronize_inputs()
            self._session.run_with_iobinding(self._binding)
            return np.asarray(self._binding.copy_outputs_to_cpu()[0])


class DeviceCudaEngine(CudaEngine):
    """For our own graphs, which take and return uint8 NHWC and so can read CUDA arrays in place."""

    stream_handle = 1  # DLPack's name for the default stream. `synchronize_inputs` waits for it

    def translate_on_device(self, shape: BatchShape, source: int, result: int) -> None:
        image_shape, binding = (1, *shape[1:], 3), self._session.io_binding()
        output_name, image_bytes = self._session.get_outputs()[0].name, math.prod(image_shape)
        for offset in range(0, shape[0] * image_bytes, image_bytes):
            binding.bind_input(self._input.name, _DEVICE, 0, np.uint8, image_shape, source + offset)
            binding.bind_output(output_name, _DEVICE, 0, np.uint8, image_shape, result + offset)
            binding.synchronize_inputs()
            try:
                self._session.run_with_iobinding(binding)
            except Exception as error:  # its exceptions share no base
                raise EngineError(
                    f"ONNX Runtime failed on {self._name} ({get_first_line(error)})",
                    "reduce the image size, or use another engine",
                ) from None
        binding.synchronize_outputs()


def _make_provider_error(reason: str) -> EngineError:
    return EngineError(
        f"ONNX Runtime cannot use the GPU ({reason})",
        'check that nvidia-smi lists it, and run pip install "onnxruntime-gpu[cuda,cudnn]"',
    )


def _list_cpu_operators(session: ort.InferenceSession) -> list[str]:
    """ONNX Runtime assigns a node to the CPU if the provider lacks its operator."""
    parts = (p for p in session.get_provider_graph_assignment_info() if p.ep_name != PROVIDER)
    return sorted({node.op_type for part in parts for node in part.get_nodes()} - {"Shape"})
