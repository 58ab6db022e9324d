"""Runs the fused kernels with an inaccessible page on each side of every buffer.

An out-of-bounds access crashes the process. Scratch memory starts as NaN, so a read of
uninitialized memory changes the result.
"""

import ctypes
import mmap
import sys
from unittest import mock

import numpy as np

from i2i.compiler.cpu import memory_plan
from i2i.compiler.cpu.jit import load_kernels
from i2i.compiler.cpu.lowering import Lowering
from i2i.compiler.cpu.signature import flatten_record
from i2i.compiler.cpu.streaming import schedule_whole
from i2i.compiler.cpu.targets import detect_host_target
from i2i.compiler.graph import build_graph
from i2i.compiler.symbolic import round_up
from i2i.runtime.engines.fused.calibration import measure_ranges
from i2i.runtime.engines.fused.thread_pool import ThreadPool


def protect_page(address):
    page = (ctypes.c_void_p(address), ctypes.c_size_t(mmap.PAGESIZE))
    if sys.platform == "win32":
        assert ctypes.windll.kernel32.VirtualProtect(*page, 1, ctypes.byref(ctypes.c_ulong()))
    else:
        assert ctypes.CDLL(None).mprotect(*page, 0) == 0


def allocate_guarded(byte_count, touches_end):
    """Return bytes that touch the guard page after them, or else the one before them."""
    padded_count = round_up(byte_count, mmap.PAGESIZE)
    memory = np.frombuffer(mmap.mmap(-1, padded_count + 2 * mmap.PAGESIZE), np.uint8)
    memory[:] = 0xFF
    protect_page(memory.ctypes.data)
    protect_page(memory.ctypes.data + mmap.PAGESIZE + padded_count)
    return memory[mmap.PAGESIZE + (padded_count - byte_count if touches_end else 0) :][:byte_count]


def assign_separate_buffers(accesses):
    values = (value for _, writes in accesses for value in writes)
    return {value: index for index, value in enumerate(values)}


class GuardedRunner:
    def __init__(self, network, target=None, precision="fp32", thread_count=2):
        self._target, self._thread_count = target or detect_host_target(), thread_count
        graph = network if isinstance(network, list) else build_graph(network)
        ranges = measure_ranges(graph, detect_host_target(), 1) if precision == "int8" else None
        self._lowering = Lowering(graph, self._target, precision, ranges)
        self._pool = ThreadPool(self._target, thread_count)

    def lower(self, batch):
        spans = self._lowering.select_spans(*batch.shape[1:3])
        return self._lowering.lower(batch.dtype.name, spans)

    def run(self, batch, passes=None):
        passes = passes or schedule_whole(self.lower(batch))
        first, second = (
            self._run_once(batch, passes, touches_end) for touches_end in (True, False)
        )
        assert np.array_equal(first, second)
        return first

    def _run_once(self, batch, passes, touches_end):
        buffers, addresses = [], {}

        def allocate(byte_count):
            buffers.append(allocate_guarded(byte_count, touches_end))
            return buffers[-1].ctypes.data

        def copy_array(array):
            if id(array) not in addresses:
                addresses[id(array)] = allocate(array.nbytes)
                buffers[-1][:] = array.ravel().view(np.uint8)
            return addresses[id(array)]

        steps = [stage.step for pass_ in passes for stage in pass_.stages]
        linkage = load_kernels(memory_plan.list_kernels(steps), self._target)
        images = (copy_array(batch), allocate(batch.nbytes))
        output = buffers[-1]
        invocation = memory_plan.Invocation(*batch.shape[:3], self._thread_count, *images, 0)
        with (
            mock.patch.object(memory_plan.MemoryPlan, "allocate", staticmethod(allocate)),
            mock.patch.object(memory_plan, "assign_buffers", assign_separate_buffers),
        ):
            linkage = linkage._replace(locate_array=copy_array)
            plan = memory_plan.MemoryPlan(self._lowering.graph, passes, invocation, linkage)
        self._pool.run(np.array([flatten_record(call) for call in plan.build_calls()], np.int64))
        return output.view(batch.dtype).reshape(batch.shape).copy()
