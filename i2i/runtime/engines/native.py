"""A library from `i2i-export native`. It runs the fused kernels without llvmlite."""

import ctypes
import functools
import struct
import sys
import tempfile
from pathlib import Path

import numpy as np

from i2i.errors import EngineError, ModelError, PictureError, get_first_line
from i2i.formats.models import NativeLibraryModel
from i2i.formats.versions import check_format_version
from i2i.images import ImageArray
from i2i.images.arrays import from_8_bits, to_8_bits
from i2i.images.sizing import Engine, wrap_with_padding

LIBRARY_VERSION = 2
_MFD_CLOEXEC = 1
_UNSUPPORTED_CPU_STATUS = 3


class _LibraryDescriptor(ctypes.Structure):
    _fields_ = (
        ("version", ctypes.c_int32),
        ("min_size", ctypes.c_int32),
        ("translate", ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_void_p] * 2, *[ctypes.c_int] * 2)),
        ("set_threads", ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int)),
        ("get_precision", ctypes.CFUNCTYPE(ctypes.c_char_p)),  # from version 2
    )


def _check_elf_size(data: bytes) -> None:
    """Linux maps a truncated library without an error, and raises SIGBUS on the first access."""
    if data.startswith(b"\x7fELF\x02\x01"):  # 64 bits, little-endian
        segment_table, section_table = struct.unpack_from("<2Q", data, 32)
        entry_bytes, segment_count, section_bytes, section_count = struct.unpack_from(
            "<4H", data, 54
        )
        ends = [section_table + section_bytes * section_count]
        for index in range(segment_count):
            offset = segment_table + index * entry_bytes
            ends.append(sum(struct.unpack_from("<8xQ16xQ", data, offset)))  # p_offset + p_filesz
        if len(data) < max(ends):
            raise ValueError(f"it is truncated at byte {len(data):,} of {max(ends):,}")


@functools.cache  # a library is never unloaded, so equal bytes are loaded once
def _load_library(data: bytes) -> ctypes.CDLL:
    """Load a private copy. The loader caches by path, and would return a replaced library."""
    _check_elf_size(data)
    if sys.platform == "linux":  # this works on a read-only or noexec file system too
        # Portable builds of Python lack os.memfd_create. It stays open, to keep the path unique.
        descriptor = ctypes.CDLL(None).memfd_create(b"i2i-library", _MFD_CLOEXEC)
        path = Path(f"/proc/self/fd/{descriptor}")
        path.write_bytes(data)
        return ctypes.CDLL(str(path))
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as directory:
        path = Path(directory, "i2i-library.bin")
        path.write_bytes(data)
        return ctypes.CDLL(str(path))


def create_engine(model: NativeLibraryModel, thread_count: int, precision: str) -> Engine:
    return open_library(model.path, thread_count)


def _load_descriptor(path: Path) -> _LibraryDescriptor:
    try:
        library = _LibraryDescriptor.in_dll(_load_library(path.read_bytes()), "i2i_library")
    except (OSError, ValueError, OverflowError, struct.error) as error:
        raise ModelError(
            f"cannot load {path} ({get_first_line(error)})",
            "use a library from i2i-export native, with this machine as its --target",
        ) from None
    check_format_version(path, library.version, LIBRARY_VERSION)
    return library


def read_library_precision(path: Path) -> str:
    """Return the precision in which the library runs on this CPU. This runs its code."""
    library = _load_descriptor(path)
    name: bytes | None = library.get_precision() if library.version >= 2 else None
    return name.decode() if name else "fp32"


def open_library(path: Path, thread_count: int) -> Engine:
    library = _load_descriptor(path)
    library.set_threads(thread_count)

    def translate_batch(batch: ImageArray) -> ImageArray:
        images, (height, width) = np.ascontiguousarray(to_8_bits(batch)), batch.shape[1:3]
        results = np.empty_like(images)
        for image, result in zip(images, results, strict=True):
            status = library.translate(image.ctypes.data, result.ctypes.data, width, height)
            if status == _UNSUPPORTED_CPU_STATUS:
                raise EngineError(f"{path} needs a CPU with AVX2", "use the .onnx file")
            if status:
                raise PictureError(
                    f"a {width}x{height} image is too large for {path}", "reduce its size"
                )
        return from_8_bits(results, batch.dtype)

    return wrap_with_padding(translate_batch, min_size=library.min_size)
