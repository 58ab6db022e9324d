"""Loading object code into this process. LLVM's in-memory linker needs no C toolchain."""

import functools
import os
import threading
from collections.abc import Collection
from typing import Any

from llvmlite import binding as llvm

from i2i.compiler.cpu.codegen.scheduler import FUNCTION_NAMES
from i2i.compiler.cpu.kernels import Kernel
from i2i.compiler.cpu.memory_plan import Linkage
from i2i.compiler.cpu.objects import (
    TracedModule,
    create_target_machine,
    get_object_code,
    trace_kernel,
    trace_scheduler,
)
from i2i.compiler.cpu.targets import Target
from i2i.errors import EngineError, get_first_line

_loaded_symbols: set[tuple[str, Target]] = set()
_lock = threading.Lock()

if hasattr(os, "register_at_fork"):  # a child must not inherit LLVM in the middle of a compilation
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
    )


@functools.cache
def _get_execution_engine(target: Target) -> Any:
    """It is never freed, because threads may be running its code."""
    try:
        llvm.check_jit_execution()
    except OSError as error:
        raise EngineError(
            f"this system forbids executable memory ({get_first_line(error)})",
            "use the onnxruntime engine, or a library from i2i-export native",
        ) from None
    machine = create_target_machine(target)
    module = llvm.parse_assembly("")
    module.triple = target.triple
    # llvmlite's memory manager keeps AArch64 sections within range of their relocations.
    return llvm.create_mcjit_compiler(module, machine, use_lmm=True)


def load_functions(
    modules: Collection[TracedModule], names: Collection[str], target: Target, quiet: bool = False
) -> list[int]:
    with _lock:
        engine = _get_execution_engine(target)
        missing = [module for module in modules if (module.symbol, target) not in _loaded_symbols]
        for symbol, code in get_object_code(missing, quiet).items():
            engine.add_object_file(llvm.ObjectFileRef.from_data(code))
            engine.finalize_object()
            _loaded_symbols.add((symbol, target))
        return [engine.get_function_address(name) for name in names]


def load_kernels(kernels: Collection[Kernel], target: Target) -> Linkage:
    modules = [trace_kernel(kernel, target) for kernel in kernels]
    symbols = [module.symbol for module in modules]
    addresses = load_functions([*modules, trace_scheduler(target)], symbols, target)
    return Linkage(
        dict(zip(kernels, addresses, strict=True)),
        lambda array: array.ctypes.data,
        max(module.workspace_bytes for module in modules),
    )


def load_scheduler(target: Target) -> list[int]:
    """Return the addresses of the scheduler's `FUNCTION_NAMES`."""
    module = trace_scheduler(target)
    return load_functions([module], [module.symbol + name for name in FUNCTION_NAMES], target)
