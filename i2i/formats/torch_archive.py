"""Reading the files of `torch.save` without torch. No code from a file runs.

Since torch 1.6 a file is a zip of `data.pkl` and one member for each storage. Before that it was
five pickles (magic number, version, system, contents, storage keys), followed by each storage as
an 8-byte element count and its data.
"""

import math
import zipfile
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from io import BytesIO
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from i2i.errors import ModelError, get_first_line
from i2i.formats.restricted_pickle import SCALAR_TYPES, Opaque, load_pickle, set_items

MAX_FILE_BYTES = 16 * 2**30
_MAX_DEPTH = 32
# Compression, shared storages and shared containers can all make contents larger than their file.
_MAX_EXPANSION = 16
_MIN_BUDGET_BYTES = 2**22

_ZIP_MAGIC = b"PK\x03\x04"
_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_BFLOAT16 = "torch.BFloat16Storage"
_DTYPES = {
    "torch.DoubleStorage": "<f8",
    "torch.FloatStorage": "<f4",
    "torch.HalfStorage": "<f2",
    _BFLOAT16: "<u2",
    "torch.LongStorage": "<i8",
    "torch.IntStorage": "<i4",
    "torch.ShortStorage": "<i2",
    "torch.CharStorage": "i1",
    "torch.ByteStorage": "u1",
    "torch.BoolStorage": "?",
}

type Array = NDArray[Any]


@dataclass(frozen=True)
class _Storage:
    key: str
    type_name: str
    view_offset: int = 0


@dataclass(frozen=True)
class _TensorView:
    storage: _Storage
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


def read_torch_archive(path: Path, convert_array: Callable[[Array], Any] = np.asarray) -> Any:
    """Return the saved object, with `convert_array` applied to each tensor's writable array.

    bfloat16 is widened to float32. Any object but a tensor, container or scalar becomes `Opaque`.
    """
    file_bytes = path.stat().st_size
    if file_bytes > MAX_FILE_BYTES:
        raise ModelError(f"{path} is over {MAX_FILE_BYTES >> 30} GiB", "save the generator alone")
    reader = _ArchiveReader(_MAX_EXPANSION * file_bytes + _MIN_BUDGET_BYTES, convert_array)
    with path.open("rb") as file:
        is_zip = file.read(len(_ZIP_MAGIC)) == _ZIP_MAGIC
    try:
        contents = reader.read_zip(path) if is_zip else reader.read_legacy(path.read_bytes())
        return reader.resolve_tensors(contents)
    except (
        ValueError,
        TypeError,
        LookupError,
        OverflowError,
        OSError,  # a corrupt zip offset is a failed seek
        EOFError,
        RuntimeError,  # zipfile's error for an encrypted or unsupported member
        zipfile.BadZipFile,
        zlib.error,
    ) as error:
        raise ModelError(
            f"{path} is truncated, corrupt or not a checkpoint ({get_first_line(error)[:80]})",
            "use an intact copy of a file from i2i-train or torch.save",
        ) from None


def _is_index_tuple(values: Any) -> bool:
    return isinstance(values, tuple) and all(type(value) is int and value >= 0 for value in values)


def _rebuild_tensor(storage: Any, offset: Any, shape: Any, strides: Any, *_: Any) -> Any:
    if isinstance(storage, Opaque):
        return storage
    if not (
        isinstance(storage, _Storage)
        and all(map(_is_index_tuple, ((offset, storage.view_offset), shape, strides)))
        and len(shape) == len(strides) <= _MAX_DEPTH
    ):
        raise ValueError("a tensor has an invalid storage, offset, shape or strides")
    return _TensorView(storage, storage.view_offset + offset, shape, strides)


class _ArchiveReader:
    """Charges all that it creates to one budget, so a small file cannot exhaust memory or time."""

    def __init__(self, budget_bytes: int, convert_array: Callable[[Array], Any]) -> None:
        self._budget_bytes, self._convert_array = budget_bytes, convert_array
        self._storage_types: dict[str, str] = {}
        self._storages: dict[str, Array] = {}

    def read_zip(self, path: Path) -> Any:
        with zipfile.ZipFile(path) as archive:
            members = {info.filename.partition("/")[2]: info for info in archive.infolist()}
            if len({info.header_offset for info in archive.infolist()}) < len(archive.infolist()):
                raise ValueError("two zip members overlap")
            # `torch.serialization.set_crc32_options(False)` writes zero for every checksum.
            has_checksums = any(info.CRC for info in members.values())

            def read_member(name: str) -> bytes:
                if (info := members.get(name)) is None:
                    raise ValueError(f"the zip member {name} is missing")
                if info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                    raise ValueError(f"the zip member {name} has an unsupported compression")
                self._charge_bytes(info.file_size + info.compress_size)
                if not has_checksums:
                    info.CRC = None  # type: ignore[assignment]
                with archive.open(info) as member:
                    return member.read(info.file_size)  # verifies the CRC

            if "byteorder" in members and read_member("byteorder") != b"little":
                raise ValueError("its byte order is not little-endian")
            contents = self._load_pickle(BytesIO(read_member("data.pkl")))
            for key in self._storage_types:
                self._add_storage(key, read_member(f"data/{key}"))
        return contents

    def read_legacy(self, data: bytes) -> Any:
        stream = BytesIO(data)
        if self._load_pickle(stream) != _LEGACY_MAGIC:
            raise ValueError("it lacks torch's magic number")
        _version, _system, contents, keys = (self._load_pickle(stream) for _ in range(4))
        for key in keys:
            if not isinstance(key, str):
                raise ValueError("a storage key is not a string")
            element_count = int.from_bytes(stream.read(8), "little")
            size_bytes = element_count * np.dtype(_DTYPES[self._storage_types[key]]).itemsize
            if size_bytes > len(data) - stream.tell():
                raise ValueError(f"storage {key} ends early")
            self._add_storage(key, stream.read(size_bytes))
        return contents

    def resolve_tensors(self, value: Any, depth: int = 0) -> Any:
        """Copy the containers, which also rejects cycles and exponentially shared ones."""
        self._charge_bytes(8 + (len(value) if isinstance(value, str | bytes) else 0))
        if isinstance(value, (*SCALAR_TYPES, Opaque)):
            return value
        if isinstance(value, _TensorView):
            return self._convert_array(self._view_array(value))
        if depth > _MAX_DEPTH:
            raise ValueError(f"its containers are nested over {_MAX_DEPTH} deep")
        if isinstance(value, dict):
            return dict(self.resolve_tensors(item, depth) for item in value.items())
        if isinstance(value, list | tuple):
            return type(value)(self.resolve_tensors(item, depth + 1) for item in value)
        return Opaque("torch.Storage")

    def _charge_bytes(self, size_bytes: int) -> None:
        self._budget_bytes -= size_bytes
        if self._budget_bytes < 0:
            raise ValueError(f"its contents are over {_MAX_EXPANSION} times the size of the file")

    def _load_pickle(self, stream: BytesIO) -> Any:
        def get_data(data: Any, *_: Any) -> Any:
            return data

        def build_dictionary(items: Any = ()) -> dict[Any, Any]:
            self._charge_bytes(64 * len(items))
            return set_items({}, items)

        functions: dict[str, Callable[..., Any]] = {
            "collections.OrderedDict": build_dictionary,
            "torch._utils._rebuild_tensor": _rebuild_tensor,
            "torch._utils._rebuild_tensor_v2": _rebuild_tensor,
            "torch._utils._rebuild_parameter": get_data,
            "torch.nn.parameter.Parameter": get_data,
            "torch.Size": get_data,
        }
        return load_pickle(stream, functions, self._register_storage)

    def _register_storage(self, identifier: Any) -> _Storage | Opaque:
        match identifier:
            case ("storage", Opaque(name), str(key), _, _, *view):
                type_name = name.replace("torch.cuda.", "torch.")  # before torch 0.4
                if type_name not in _DTYPES:
                    return Opaque(name)
                self._storage_types[key] = type_name
                return _Storage(key, type_name, view[0][1] if view and view[0] else 0)
            case ("module", Opaque() as module_class, *_):
                return module_class
        raise ValueError("a persistent ID is not a storage")

    def _add_storage(self, key: str, data: bytes) -> None:
        type_name = self._storage_types[key]
        array = np.frombuffer(data, _DTYPES[type_name])
        if type_name == _BFLOAT16:
            array = (array.astype(np.uint32) << 16).view(np.float32)
        self._storages[key] = array.copy()

    def _view_array(self, view: _TensorView) -> Array:
        storage, element_count = self._storages[view.storage.key], math.prod(view.shape)
        self._charge_bytes(element_count * storage.itemsize)
        axes = zip(view.shape, view.strides, strict=True)
        last_index = view.offset + sum((size - 1) * stride for size, stride in axes)
        if element_count and last_index >= len(storage):
            raise ValueError(f"a tensor of shape {view.shape} extends past its storage")
        # The strides are kept: an optimizer's state must have its parameter's memory format.
        strides = [stride * storage.itemsize for stride in view.strides]
        return np.lib.stride_tricks.as_strided(storage[view.offset :], view.shape, strides)
