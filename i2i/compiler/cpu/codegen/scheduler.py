"""The thread pool's scheduler, which Python and the C library share.

The pool runs a table of calls in order. Each thread claims the current call's tasks, starting with
its own share so that its rows stay in its cache, and then steals the others. The thread that
finishes a call's last task publishes the next call. No thread waits for another to arrive, so the
caller can finish alone.

    void pool_initialize(pool, thread_count, locks, acquire, release, yield)
    void pool_work(pool)             for each thread but the caller; returns after pool_stop
    void pool_run(pool, calls, end)  one caller at a time
    void pool_stop(pool)

`pool` is `POOL_BYTES` of zeros. `locks` holds a semaphore per thread, whose count is 0, for
`acquire(lock, 1)` and `release(lock)`. Each release is matched by an acquire before the next one.
"""

from i2i.compiler.cpu.codegen import ir
from i2i.compiler.cpu.codegen.ir import I32, I64, POINTER, VOID, Operand, Value, Variable
from i2i.compiler.cpu.codegen.task import load_call
from i2i.compiler.cpu.signature import CALL_WORD_COUNT, MAX_TASK_COUNT
from i2i.compiler.cpu.targets import Target

MAX_THREAD_COUNT = 256
FUNCTION_NAMES = ("pool_initialize", "pool_work", "pool_run", "pool_stop")
WASM_LOCK_FUNCTION_NAMES = ("acquire", "release", "yield")

# Byte offsets in the pool. Fields that different threads write are in different cache lines.
_STATE = 0  # the call's sequence number * _SEQUENCE_UNIT + its task count, which is 0 when idle
_CALL, _END = 8, 16
_REMAINING_TASKS = 128
_THREAD_COUNT, _LOCKS, _ACQUIRE, _RELEASE, _YIELD, _STARTED_WORKERS = range(256, 304, 8)
_IS_SLEEPING = 384  # by thread
_CLAIMS = _IS_SLEEPING + 8 * MAX_THREAD_COUNT  # by task: the last state that claimed it
POOL_BYTES = _CLAIMS + 8 * MAX_TASK_COUNT

_SEQUENCE_UNIT = 2 * MAX_TASK_COUNT
_STOPPED = -_SEQUENCE_UNIT
# Waking a thread takes tens of microseconds, so it first spins for about as long. It then sleeps,
# which frees its core for a thread that was preempted in the middle of a task.
_SPIN_COUNT = 4000
_WASM_SPIN_COUNT = 64_000  # it has no pause instruction, so an iteration is shorter
_SPINS_PER_YIELD = 128  # the thread that it waits for may be on the same core


def _call_lock_function(pool: Value, field: int, thread: Operand, *arguments: Value) -> None:
    lock = ir.load(ir.load(pool + _LOCKS, POINTER) + 8 * thread, POINTER)
    ir.call(ir.load(pool + field, POINTER), VOID, lock, *arguments)


def _publish_state(pool: Value, state: Operand) -> None:
    ir.atomic_update("xchg", pool + _STATE, state)
    is_idle = ir.to_value(state, I64) > 0
    is_idle &= (ir.to_value(state, I64) % _SEQUENCE_UNIT).equals(0)
    for thread in ir.loop(0, ir.select(is_idle, 1, ir.load(pool + _THREAD_COUNT, I64))):
        flag = pool + _IS_SLEEPING + 8 * thread
        with ir.when(ir.atomic_load(flag) > 0), ir.when(ir.atomic_update("xchg", flag, 0) > 0):
            _call_lock_function(pool, _RELEASE, thread)


def _publish_call(pool: Value, previous_state: Value, address: Value) -> None:
    task_count = Variable(0)
    with ir.when(~address.equals(ir.load(pool + _END, POINTER))):
        task_count.value = load_call(address).task_count
    ir.store(pool + _CALL, address)
    ir.store(pool + _REMAINING_TASKS, task_count.value)
    _publish_state(pool, (previous_state // _SEQUENCE_UNIT + 1) * _SEQUENCE_UNIT + task_count.value)


def _run_tasks(pool: Value, thread: Operand, state: Value) -> None:
    """`state` may be stale. All of its tasks are then claimed, so no freed call is ever read."""
    task_count, previous_task = state % _SEQUENCE_UNIT, Variable(-2)
    first_task = task_count * thread // ir.load(pool + _THREAD_COUNT, I64)
    own_count = task_count * (thread + 1) // ir.load(pool + _THREAD_COUNT, I64) - first_task
    for index in ir.loop(0, task_count):
        # Stealing goes backwards, to meet the owner as late as possible.
        offset = ir.select(index < own_count, index, task_count - 1 - (index - own_count))
        task = (first_task + offset) % task_count
        claim = pool + _CLAIMS + 8 * task
        with (
            ir.when(ir.atomic_load(claim) < state),
            ir.when(ir.atomic_update("max", claim, state) < state),
        ):
            address = ir.load(pool + _CALL, POINTER)
            is_continuation = task.equals(previous_task.value + 1).convert(I64, signed=False)
            kernel = load_call(address).function.convert(POINTER)
            ir.call(kernel, VOID, address, task, ir.to_value(thread, I64), is_continuation)
            previous_task.value = task
            with ir.when(ir.atomic_update("sub", pool + _REMAINING_TASKS, 1).equals(1)):
                _publish_call(pool, state, address + 8 * CALL_WORD_COUNT)


def _wait_for_change(target: Target, pool: Value, thread: Operand, state: Value) -> None:
    """May return early."""
    spin_count, max_spin_count = Variable(0), _WASM_SPIN_COUNT if target.is_wasm else _SPIN_COUNT
    with ir.Loop() as spinning:
        spinning.exit_if(~ir.atomic_load(pool + _STATE).equals(state))
        spinning.exit_if(spin_count.value >= max_spin_count)
        spin_count.value += 1
        with ir.when((spin_count.value % _SPINS_PER_YIELD).equals(0)):
            ir.call(ir.load(pool + _YIELD, POINTER), VOID)
        if target.is_arm:
            ir.call("llvm.aarch64.isb", VOID, ir.to_value(15, I32))
        elif not target.is_wasm:
            ir.call("llvm.x86.sse2.pause", VOID)
    with ir.when(spin_count.value >= max_spin_count):
        flag, must_acquire = pool + _IS_SLEEPING + 8 * thread, Variable(True, ir.BOOL)
        ir.atomic_update("xchg", flag, 1)
        with ir.when(~ir.atomic_load(pool + _STATE).equals(state)):
            must_acquire.value = ir.atomic_update("xchg", flag, 0).equals(0)
        with ir.when(must_acquire.value):
            _call_lock_function(pool, _ACQUIRE, thread, ir.to_value(1, I32))


def _generate_wasm_semaphore(module: ir.Module, prefix: str) -> None:
    """WebAssembly has no system library. A lock is the address of an i64 count."""
    acquire, release, yield_ = (prefix + name for name in WASM_LOCK_FUNCTION_NAMES)
    with ir.define_function(module, acquire, POINTER, I32) as (lock, _), ir.Loop() as waiting:
        waiting.exit_if(ir.atomic_update("xchg", lock, 0) > 0)
        expected, no_timeout = ir.to_value(0, I64), ir.to_value(-1, I64)
        ir.call("llvm.wasm.memory.atomic.wait64", I32, lock, expected, no_timeout)
    with ir.define_function(module, release, POINTER) as (lock,):
        ir.atomic_update("xchg", lock, 1)
        ir.call("llvm.wasm.memory.atomic.notify", I32, lock, ir.to_value(1, I32))
    with ir.define_function(module, yield_):
        pass


def generate_scheduler(target: Target, prefix: str) -> ir.Module:
    module = ir.Module(target.is_wasm)
    initialize, work, run, stop = (prefix + name for name in FUNCTION_NAMES)
    with ir.define_function(module, initialize, POINTER, I64, *[POINTER] * 4) as (pool, *values):
        for field, value in zip(
            (_THREAD_COUNT, _LOCKS, _ACQUIRE, _RELEASE, _YIELD), values, strict=True
        ):
            ir.store(pool + field, value)
    with ir.define_function(module, work, POINTER) as (pool,):
        thread = ir.atomic_update("add", pool + _STARTED_WORKERS, 1) + 1
        with ir.Loop() as working:
            state = ir.atomic_load(pool + _STATE)
            working.exit_if(state.equals(_STOPPED))
            _run_tasks(pool, thread, state)
            _wait_for_change(target, pool, thread, state)
    with ir.define_function(module, run, POINTER, POINTER, POINTER) as (pool, calls, end):
        ir.store(pool + _END, end)
        _publish_call(pool, ir.atomic_load(pool + _STATE), calls)
        with ir.Loop() as running:
            state = ir.atomic_load(pool + _STATE)
            running.exit_if((state % _SEQUENCE_UNIT).equals(0))
            _run_tasks(pool, 0, state)
            _wait_for_change(target, pool, 0, state)
    with ir.define_function(module, stop, POINTER) as (pool,):
        _publish_state(pool, _STOPPED)
    if target.is_wasm:
        _generate_wasm_semaphore(module, prefix)
    return module
