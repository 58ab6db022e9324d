"""The CPU's peak rate of fp32 multiply-adds, on accumulators that never leave the registers."""

import numpy as np
from timing import time_call_ms

from i2i.compiler.cpu.codegen import ir
from i2i.compiler.cpu.codegen.task import KERNEL_PARAMETERS, Task
from i2i.compiler.cpu.jit import load_functions
from i2i.compiler.cpu.objects import PLACEHOLDER_SYMBOL, name_module
from i2i.compiler.cpu.signature import Call, flatten_record
from i2i.compiler.cpu.targets import detect_host_target
from i2i.runtime.engines.fused.thread_pool import ThreadPool

ITERATION_COUNT = 2_000_000


def measure_peak_gmacs(thread_count: int) -> float:
    target, module = detect_host_target(), ir.Module()
    vector_count, vector_bytes = target.register_count * 3 // 4, 4 * target.lanes
    with ir.define_function(module, PLACEHOLDER_SYMBOL, *KERNEL_PARAMETERS) as parameters:
        task = Task(target, *parameters)
        addresses = [task.allocate(vector_bytes) for _ in range(vector_count)]
        accumulators = [ir.Variable(ir.load(a, ir.F32 * target.lanes)) for a in addresses]
        for _ in ir.loop(0, ITERATION_COUNT):
            for accumulator in accumulators:
                accumulator.value = ir.multiply_add(accumulator.value, 0.75, 0.3)
        for address, accumulator in zip(addresses, accumulators, strict=True):
            ir.store(address, accumulator.value)
    traced = name_module(module, target)
    (function,) = load_functions([traced], [traced.symbol], target)
    workspace = np.zeros((thread_count, task.workspace_bytes), np.uint8)
    call = Call(function, thread_count)._replace(
        workspace=workspace.ctypes.data, workspace_stride=task.workspace_bytes
    )
    pool, calls = ThreadPool(target, thread_count), np.array([[*flatten_record(call)]], np.int64)

    mac_count = thread_count * vector_count * target.lanes * ITERATION_COUNT
    best_ms = min(time_call_ms(lambda: pool.run(calls)) for _ in range(20))
    return mac_count / best_ms / 1e6
