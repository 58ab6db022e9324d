"""The fused engine's thread pool."""

import ctypes
import gc
import threading
import time

import numpy as np
import psutil
import pytest

from i2i.compiler.cpu.signature import MAX_TASK_COUNT, Call, flatten_record
from i2i.compiler.cpu.targets import detect_host_target
from i2i.runtime.engines.fused.thread_pool import ThreadPool

KernelFunction = ctypes.CFUNCTYPE(None, ctypes.c_void_p, *[ctypes.c_int64] * 3)


def run_tasks(pool, task_counts, function):
    """`function` takes the call's index, the task, the thread and `is_continuation`."""

    @KernelFunction
    def run_kernel(address, *arguments):
        function((address - table.ctypes.data) // table.strides[0], *arguments)

    address = ctypes.cast(run_kernel, ctypes.c_void_p).value
    table = np.array([flatten_record(Call(address, count)) for count in task_counts], np.int64)
    pool.run(table)


@pytest.mark.parametrize("thread_count", [1, 2, 7])
def test_pool_runs_each_task_once_and_calls_in_order(thread_count):
    pool, rng = ThreadPool(detect_host_target(), thread_count), np.random.default_rng(0)
    for task_counts in [[MAX_TASK_COUNT], *rng.integers(1, 20, (40, 6)).tolist()]:
        log = []
        run_tasks(pool, task_counts, lambda *entry, log=log: log.append(entry))
        expected = [(call, task) for call, count in enumerate(task_counts) for task in range(count)]
        assert sorted(entry[:2] for entry in log) == expected
        assert [entry[0] for entry in log] == [call for call, _ in expected]
        previous = {}
        for call, task, thread, is_continuation in log:
            assert is_continuation == (previous.get(thread) == (call, task - 1))
            previous[thread] = (call, task)


def test_other_threads_steal_the_tasks_of_a_stalled_thread():
    finished, others_are_done = [], threading.Event()

    def run_task(_, task, *__):
        if task == 0:
            others_are_done.wait(60)
        finished.append(task)
        if len(finished) == 15:
            others_are_done.set()

    run_tasks(ThreadPool(detect_host_target(), 2), [16], run_task)
    assert finished[-1] == 0


def test_workers_sleep_when_idle_and_exit_with_the_pool():
    threads_before = set(threading.enumerate())
    pool = ThreadPool(detect_host_target(), 4)
    workers = set(threading.enumerate()) - threads_before
    assert len(workers) == 3
    run_tasks(pool, [8], lambda *_: None)
    time.sleep(0.5)
    identifiers = {worker.native_id for worker in workers}
    times = [thread for thread in psutil.Process().threads() if thread.id in identifiers]
    assert sum(thread.user_time + thread.system_time for thread in times) < 0.1
    del pool
    gc.collect()
    for worker in workers:
        worker.join(60)
        assert not worker.is_alive()
