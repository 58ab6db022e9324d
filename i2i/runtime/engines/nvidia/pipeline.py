"""Moving batches through the GPU: one stream, and one CUDA graph for the current shape.

The host only enqueues, so it copies one chunk of a batch while the GPU computes the previous one.
"""

import logging
import math
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress

import numpy as np

from i2i.errors import EngineError, PictureError
from i2i.images import ImageArray
from i2i.images.arrays import from_8_bits, to_8_bits
from i2i.resources import check_memory
from i2i.runtime.cuda_arrays import BatchShape
from i2i.runtime.engines.nvidia.driver import (
    CudaResource,
    CudaStream,
    DeviceMemory,
    GpuOutOfMemoryError,
    get_gpu,
)
from i2i.runtime.engines.nvidia.host_memory import HostArrayPool

log = logging.getLogger(__name__)

type Enqueue = Callable[[CudaStream], None]  # puts the computation of one chunk on a stream

UPLOAD_PIECE_BYTES = 2**20  # the GPU fetches one piece while the host stages the next


class _ShapeBinding:
    """A graph's addresses are fixed, so every chunk passes through `source` and `result`."""

    def __init__(self, pipeline: "GpuPipeline", shape: BatchShape) -> None:
        self.shape, self.size_bytes = shape, 3 * math.prod(shape)
        self.source, self.result = DeviceMemory(self.size_bytes), DeviceMemory(self.size_bytes)
        self._enqueue = pipeline.bind(shape, self.source.address, self.result.address)
        self._run_count = 0
        self._graph: CudaResource | None = None

    def enqueue_chunk(self, pipeline: "GpuPipeline") -> None:
        stream = pipeline.stream
        # The first run is eager: TensorRT needs that, and the shape may never come again.
        if self._run_count == 1 and pipeline.can_capture(stream):
            stream.synchronize()
            try:
                self._graph = stream.capture(self._enqueue)
            except EngineError as error:
                log.info("running without a CUDA graph: %s", error)
        if self._graph:
            stream.enqueue_call("cuGraphLaunch", self._graph.handle)
        else:
            self._enqueue(stream)
        self._run_count += 1


class GpuPipeline(ABC):
    """Transfers and graph capture. A subclass translates 8-bit images in device memory."""

    def __init__(self) -> None:
        self._lock, self._host_arrays = threading.Lock(), HostArrayPool()
        self._binding: _ShapeBinding | None = None
        with get_gpu().activate_context():
            self.stream = CudaStream()

    @abstractmethod
    def bind(self, shape: BatchShape, source: int, result: int, /) -> Enqueue:
        """Prepare for chunks of `shape` at these addresses. This ends the previous binding."""

    def get_max_batch_size(self, height: int, width: int) -> int:
        return 1

    def can_capture(self, stream: CudaStream) -> bool:
        return True

    def recover_from_overflow(self) -> bool:
        """Return True if the last results are invalid, and a new binding would compute them."""
        return False

    @property
    def stream_handle(self) -> int:
        return int(self.stream.handle)

    def __call__(self, batch: ImageArray) -> ImageArray:
        if not batch.size:
            return batch.copy()
        images = np.ascontiguousarray(to_8_bits(batch)).reshape(-1)
        with self._lock, get_gpu().activate_context():
            if not self._binding or self._binding.shape[1:] != batch.shape[1:3]:
                check_memory(images.size, *batch.shape[1:3])
            results = self._host_arrays.allocate(images.size)
            address = results.ctypes.data

            def upload_chunk(destination: int, offset: int, size_bytes: int) -> None:
                """The results' memory is pinned, so it stages the images too."""
                for start in range(offset, offset + size_bytes, UPLOAD_PIECE_BYTES):
                    end = min(start + UPLOAD_PIECE_BYTES, offset + size_bytes)
                    results[start:end] = images[start:end]
                    self.stream.enqueue_copy(
                        destination + start - offset, address + start, end - start
                    )

            self._translate(batch.shape[:3], upload_chunk, address)
        return from_8_bits(results.reshape(batch.shape), batch.dtype)

    def translate_on_device(self, shape: BatchShape, source: int, result: int) -> None:
        def upload_chunk(destination: int, offset: int, size_bytes: int) -> None:
            self.stream.enqueue_copy(destination, source + offset, size_bytes)

        with self._lock, get_gpu().activate_context():
            self._translate(shape, upload_chunk, result)

    def _translate(
        self, shape: BatchShape, upload: Callable[[int, int, int], None], result: int
    ) -> None:
        """`upload` takes a device address, an offset into the batch and a size in bytes."""
        image_count, height, width = shape
        chunk_count = math.ceil(image_count / self.get_max_batch_size(height, width))
        chunk_shape = (math.ceil(image_count / chunk_count), height, width)
        batch_bytes = 3 * math.prod(shape)
        try:
            if not self._binding or self._binding.shape != chunk_shape:
                self._binding = None  # free the old memory first
                self._binding = _ShapeBinding(self, chunk_shape)
            # A short last chunk is filled up by the images of the chunk before it.
            for offset in range(0, batch_bytes, self._binding.size_bytes):
                size_bytes = min(self._binding.size_bytes, batch_bytes - offset)
                upload(self._binding.source.address, offset, size_bytes)
                self._binding.enqueue_chunk(self)
                self.stream.enqueue_copy(result + offset, self._binding.result.address, size_bytes)
            self.stream.synchronize()
        except BaseException as error:
            with suppress(EngineError):  # copies may be in flight to memory that will be freed
                self.stream.synchronize()
            self._binding = None
            if isinstance(error, GpuOutOfMemoryError):
                raise PictureError(
                    f"a {width}x{height} image does not fit in the GPU's free memory",
                    "reduce its size, or use fp16",
                ) from None
            raise
        if self.recover_from_overflow():
            self._binding = None
            self._translate(shape, upload, result)
