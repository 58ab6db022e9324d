"""Result arrays that the GPU copies into directly, which saves one pass over each frame."""

import mmap
import sys
import weakref
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

from i2i.errors import EngineError
from i2i.runtime.engines.nvidia.driver import CudaResource, call_driver

MAX_PINNED_BYTES = 2**28  # pinned pages cannot be swapped, and callers may keep their results
_MAX_BLOCK_COUNT = 64


class _Block:
    """Ordinary memory that is pinned in place, so it outlives CUDA and is valid after a fork."""

    def __init__(self, size_bytes: int) -> None:
        if sys.platform == "win32":
            self.memory = mmap.mmap(-1, size_bytes)
        else:
            self.memory = mmap.mmap(-1, size_bytes, mmap.MAP_PRIVATE)
        address = np.frombuffer(self.memory, np.uint8).ctypes.data
        call_driver("cuMemHostRegister", address, size_bytes, 0)
        self._registration = CudaResource(address, "cuMemHostUnregister", owner=self.memory)
        self._array: weakref.ref[NDArray[np.uint8]] | None = None

    @property
    def is_free(self) -> bool:
        return self._array is None or self._array() is None

    def lend_array(self) -> NDArray[np.uint8]:
        """Every view of the result has it as its base, so it lives as long as any of them."""
        array = np.frombuffer(self.memory, np.uint8)
        self._array = weakref.ref(array)
        return array


class HostArrayPool:
    def __init__(self) -> None:
        self._blocks: list[_Block] = []

    def allocate(self, size_bytes: int) -> NDArray[np.uint8]:
        """Return an array for the caller to keep. Past the pool's limits it is not pinned."""
        for block in self._blocks:
            if block.is_free and len(block.memory) == size_bytes:
                return block.lend_array()
        self._blocks = [block for block in self._blocks if not block.is_free]
        pinned_bytes = size_bytes + sum(len(block.memory) for block in self._blocks)
        if pinned_bytes <= MAX_PINNED_BYTES and len(self._blocks) < _MAX_BLOCK_COUNT:
            with suppress(EngineError):  # some Jetson boards cannot pin existing memory
                self._blocks.append(_Block(size_bytes))
                return self._blocks[-1].lend_array()
        return np.empty(size_bytes, np.uint8)
