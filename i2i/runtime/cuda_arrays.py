"""Translating CUDA arrays of any library through DLPack, with no copy to the host.

The caller's library allocates the result and reorders channels, so it also manages that memory.
"""

import ctypes
import math
from typing import Any, NamedTuple, Protocol, runtime_checkable

from i2i.errors import PictureError

type BatchShape = tuple[int, int, int]  # image count, height and width

_CUDA_DEVICE_TYPE = 2  # kDLCUDA
_UINT8 = (1, 8, 1)  # kDLUInt, bits and lanes
_REVERSED_CHANNELS = [2, 1, 0]


class CudaArray(Protocol):
    def __dlpack__(self, *, stream: Any = None) -> Any: ...
    def __dlpack_device__(self) -> tuple[Any, int]: ...


@runtime_checkable
class DeviceEngine(Protocol):
    @property
    def stream_handle(self) -> int:
        """The CUDA stream that must wait for the arrays' producer."""

    def translate_on_device(self, shape: BatchShape, source: int, result: int) -> None:
        """Translate contiguous uint8 NHWC between two device addresses, and wait for the result."""


class _DlTensor(ctypes.Structure):
    """dlpack.h's DLTensor, which starts the DLManagedTensor in a `dltensor` capsule."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_index", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("type_code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


_get_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _ArrayView(NamedTuple):
    capsule: object  # keeps the memory alive
    address: int
    shape: tuple[int, ...]
    is_contiguous: bool


def is_cuda_array(value: object) -> bool:
    get_device = getattr(value, "__dlpack_device__", None)
    return get_device is not None and get_device()[0] == _CUDA_DEVICE_TYPE


def _view_array(array: Any, name: str, stream_handle: int) -> _ArrayView:
    """This also makes the stream wait for the work that produces `array`."""
    if not is_cuda_array(array) or array.__dlpack_device__()[1] != 0:
        raise PictureError(f"{name} is not on the engine's GPU", "move it to CUDA device 0")
    capsule = array.__dlpack__(stream=stream_handle)
    tensor = _DlTensor.from_address(_get_capsule_pointer(capsule, b"dltensor"))
    shape = tuple(tensor.shape[: tensor.ndim])
    if (tensor.type_code, tensor.bits, tensor.lanes) != _UINT8:
        raise PictureError(f"{name} is a CUDA array of another type than uint8", "convert it")
    is_contiguous = not tensor.strides or all(
        size == 1 or tensor.strides[axis] == math.prod(shape[axis + 1 :])
        for axis, size in enumerate(shape)
    )
    return _ArrayView(capsule, (tensor.data or 0) + tensor.byte_offset, shape, is_contiguous)


def _copy_array(array: Any, reverse_channels: bool = False) -> Any:
    """Return a contiguous copy, by operations that torch, CuPy and JAX all have."""
    if not hasattr(array, "reshape"):
        raise PictureError(
            f"a {type(array).__name__} cannot be copied",
            "give a contiguous RGB image, and a separate contiguous array as out",
        )
    array = array[..., _REVERSED_CHANNELS] if reverse_channels else array
    return (array.reshape(-1) + 0).reshape(array.shape)


def translate_cuda_array(
    engine: DeviceEngine, image: Any, bgr: bool, out: Any, min_size: int
) -> Any:
    stream_handle = engine.stream_handle
    source = _view_array(image, "the image", stream_handle)
    shape = source.shape
    if len(shape) not in (3, 4) or shape[-1] != 3 or min(shape[-3:-1]) < min_size:
        raise PictureError(
            f"cannot translate a CUDA array of shape {shape}",
            f"give HxWx3 or NxHxWx3, with H and W of {min_size} or more",
        )
    target = None if out is None else _view_array(out, "out", stream_handle)
    if target and target.shape != shape:
        raise PictureError(
            f"out has shape {target.shape}, expected {shape}", "give a matching array"
        )
    if bgr or not source.is_contiguous:
        image = _copy_array(image, reverse_channels=bgr)
        source = _view_array(image, "the image", stream_handle)
    size_bytes, result = math.prod(shape), out
    # The engine may read the source again, so the two must not overlap.
    if (
        not target
        or bgr
        or not target.is_contiguous
        or abs(target.address - source.address) < size_bytes
    ):
        result = _copy_array(image)
        target = _view_array(result, "the result", stream_handle)
    if size_bytes:
        batch_shape = (math.prod(shape[:-3]), shape[-3], shape[-2])
        engine.translate_on_device(batch_shape, source.address, target.address)
    if bgr:
        result = _copy_array(result, reverse_channels=True)
    if out is not None and result is not out:
        out[...] = result
    return result if out is None else out
