"""The model's own graph, on ONNX Runtime's CPU provider."""

import logging
from typing import Any

import numpy as np
import onnxruntime as ort
from numpy.typing import NDArray

from i2i.errors import EngineError, ModelError, get_first_line
from i2i.formats.image_io import PIXEL_RANGES, ImageIoSpec, Size, format_size
from i2i.formats.models import OnnxModel, ThirdPartyModel
from i2i.images import ImageArray, from_planes, to_planes
from i2i.images.arrays import from_8_bits, to_8_bits
from i2i.images.sizing import Engine, wrap_with_resizing
from i2i.model.layers import list_output_scales
from i2i.resources import check_memory

log = logging.getLogger(__name__)

# Peak memory over the largest feature map: copies, padding and the arena's slack.
_PEAK_MEMORY_FACTOR = 5
_DEFAULT_SEVERITY, _ERROR_SEVERITY = 2, 3
_DTYPES = {"tensor(uint8)": np.uint8, "tensor(float16)": np.float16, "tensor(double)": np.float64}


def create_engine(model: OnnxModel, thread_count: int, precision: str) -> Engine:
    return OnnxRuntimeEngine.open(model, thread_count)


class OnnxRuntimeEngine:
    @classmethod
    def open(cls, model: OnnxModel, thread_count: int) -> Engine:
        """Return an engine for images of any size."""
        if isinstance(model, ThirdPartyModel):
            from i2i.runtime.engines.third_party import probe_third_party_model

            engine, rule = probe_third_party_model(model, lambda graph: cls(graph, thread_count))
            return engine.wrap_for_fixed_size() if rule.fixed_size else rule.wrap_engine(engine)
        return cls(model, thread_count).wrap_for_fixed_size()

    def __init__(self, model: OnnxModel, thread_count: int) -> None:
        options = ort.SessionOptions()
        options.intra_op_num_threads = thread_count
        options.log_severity_level = 4  # failures reach the caller as exceptions
        # Spinning threads would occupy a core between a camera's frames.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        # Without this, int8 accumulators saturate on x86 CPUs that lack VNNI.
        options.add_session_config_entry("session.x64quantprecision", "1")
        try:
            self._session = self._create_session(model, options)
            (self._input,) = self._session.get_inputs()
        except EngineError:
            raise
        except Exception as error:  # its exceptions share no base class
            cause = f"ONNX Runtime cannot load {model.name} ({get_first_line(error)})"
            raise ModelError(cause, "export it again") from None
        self._name = model.name
        self._dtype: Any = _DTYPES.get(self._input.type, np.float32)
        if isinstance(model, ThirdPartyModel):
            self._io_spec = model.io_spec
        elif self._dtype is np.uint8:
            self._io_spec = ImageIoSpec("0..255", "0..255", "nhwc")
        else:
            self._io_spec = ImageIoSpec()
        self._is_channels_last = self._io_spec.layout.startswith("nhwc")
        self._channel_order = slice(None, None, -1 if self._io_spec.layout.endswith("bgr") else 1)
        floats_per_pixel = (
            max(layer.out_channels, layer.in_channels if layer.upsample else 0) * scale**2
            for layer, scale in zip(model.layers, list_output_scales(model.layers), strict=True)
        )
        self._peak_bytes_per_pixel = 4 * _PEAK_MEMORY_FACTOR * max([3, *floats_per_pixel])

    def _create_session(
        self, model: OnnxModel, options: ort.SessionOptions
    ) -> ort.InferenceSession:
        ort.set_default_logger_severity(_ERROR_SEVERITY)  # operators warn of deprecated attributes
        try:
            providers = ["CPUExecutionProvider"]
            return ort.InferenceSession(model.onnx_bytes, options, providers=providers)
        finally:
            ort.set_default_logger_severity(_DEFAULT_SEVERITY)

    def _run_session(self, feed: NDArray[Any]) -> NDArray[Any]:
        return np.asarray(self._session.run(None, {self._input.name: feed})[0])

    def _check_memory(self, height: int, width: int) -> None:
        check_memory(int(self._peak_bytes_per_pixel * height * width), height, width)

    @property
    def fixed_size(self) -> Size | None:
        height, width = self._input.shape[1:3] if self._is_channels_last else self._input.shape[2:]
        return (width, height) if isinstance(height, int) and isinstance(width, int) else None

    def wrap_for_fixed_size(self) -> Engine:
        if not (size := self.fixed_size):
            return self
        log.info("%s works at %s, so images are resized and back", self._name, format_size(size))
        return wrap_with_resizing(self, *size)

    def __call__(self, batch: ImageArray) -> ImageArray:
        self._check_memory(*batch.shape[1:3])
        results = np.empty(batch.shape, batch.dtype)
        for index in range(len(batch)):  # on a CPU, a whole batch only takes more memory
            output = self.run_graph(batch[index : index + 1])
            results[index] = self.convert_output(output, batch.dtype)
        return results

    def run_graph(self, pixels: ImageArray) -> NDArray[Any]:
        """Return the output for a batch of one image, as NCHW in the graph's range and dtype."""
        pixels = pixels[..., self._channel_order]
        if self._dtype is np.uint8:
            planes: NDArray[Any] = to_8_bits(pixels).transpose(0, 3, 1, 2)
        else:
            planes, (low, high) = to_planes(pixels), PIXEL_RANGES[self._io_spec.input_range]
            planes = planes if (low, high) == (0, 1) else planes * (high - low) + low
        feed = planes.transpose(0, 2, 3, 1) if self._is_channels_last else planes
        try:
            output = self._run_session(np.ascontiguousarray(feed, self._dtype))
        except Exception as error:
            raise EngineError(
                f"ONNX Runtime failed on {self._name} ({get_first_line(error)})",
                "export it again, or reduce the image size",
            ) from None
        if output.shape != feed.shape:
            raise ModelError(
                f"{self._name} changes the image's shape from {feed.shape} to {output.shape}",
                "use a model that preserves it",
            )
        return output.transpose(0, 3, 1, 2) if self._is_channels_last else output

    def convert_output(self, output: NDArray[Any], dtype: np.dtype[Any]) -> ImageArray:
        output = output[:, self._channel_order]
        if output.dtype == np.uint8:
            return from_8_bits(output.transpose(0, 2, 3, 1), dtype)
        low, high = PIXEL_RANGES[self._io_spec.output_range]
        planes: NDArray[Any] = np.asarray(output, np.float32)
        planes = planes if (low, high) == (0, 1) else (planes - low) / (high - low)
        return from_planes(planes, dtype)
