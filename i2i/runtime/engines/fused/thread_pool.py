"""Threads for the compiled scheduler. They stay in native code, so they never need the GIL."""

import ctypes
import os
import sys
import threading
import weakref
from ctypes import CFUNCTYPE, c_int, c_int64, c_void_p

import numpy as np
from numpy.typing import NDArray

from i2i.compiler.cpu.codegen.scheduler import POOL_BYTES
from i2i.compiler.cpu.jit import load_scheduler
from i2i.compiler.cpu.packing import allocate_aligned
from i2i.compiler.cpu.targets import Target

# CPython's locks are portable semaphores, in its stable ABI, that work without the GIL.
_allocate_lock = CFUNCTYPE(c_void_p)(("PyThread_allocate_lock", ctypes.pythonapi))
_free_lock = CFUNCTYPE(None, c_void_p)(("PyThread_free_lock", ctypes.pythonapi))
_acquire_lock = CFUNCTYPE(c_int, c_void_p, c_int)(("PyThread_acquire_lock", ctypes.pythonapi))
_release_lock = CFUNCTYPE(None, c_void_p)(("PyThread_release_lock", ctypes.pythonapi))
if sys.platform == "win32":
    _yield_thread = ctypes.windll.kernel32.SwitchToThread
else:
    _yield_thread = ctypes.CDLL(None).sched_yield


class _SharedState:
    """What the workers use. The last thread that refers to it frees it."""

    def __init__(self, target: Target, thread_count: int) -> None:
        initialize, work, run, stop = load_scheduler(target)
        self._work, self._stop = (CFUNCTYPE(None, c_void_p)(address) for address in (work, stop))
        self.run = CFUNCTYPE(None, c_void_p, c_void_p, c_void_p)(run)
        self._process_id = os.getpid()
        self._memory = allocate_aligned(POOL_BYTES)
        self._memory[:] = 0
        self.address = self._memory.ctypes.data
        self._locks = (c_void_p * thread_count)(*(_allocate_lock() for _ in range(thread_count)))
        for lock in self._locks:
            _acquire_lock(lock, 1)
            weakref.finalize(self, _free_lock, lock).atexit = False
        CFUNCTYPE(None, c_void_p, c_int64, *[c_void_p] * 4)(initialize)(
            self.address, thread_count, self._locks, _acquire_lock, _release_lock, _yield_thread
        )

    def run_worker(self) -> None:
        self._work(self.address)

    def stop(self) -> None:
        if os.getpid() == self._process_id:  # a forked child has no workers
            self._stop(self.address)


class ThreadPool:
    """The caller is one of the `thread_count` threads. The others exit when this is collected."""

    def __init__(self, target: Target, thread_count: int) -> None:
        self._state = _SharedState(target, thread_count)
        # At exit, a daemon thread may be in the middle of a call.
        weakref.finalize(self, self._state.stop).atexit = False
        for _ in range(thread_count - 1):
            threading.Thread(target=self._state.run_worker, name="i2i-fused", daemon=True).start()

    def run(self, calls: NDArray[np.int64]) -> None:
        """Run a C-contiguous table of calls. Only one thread may do so at a time."""
        address = calls.ctypes.data
        self._state.run(self._state.address, address, address + calls.nbytes)
