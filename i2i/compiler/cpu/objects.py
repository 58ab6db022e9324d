"""From kernel specifications to object code, which is cached on disk by a digest of its IR."""

import functools
import hashlib
import logging
from collections.abc import Collection
from typing import Any, NamedTuple

from llvmlite import binding as llvm

from i2i.cache import KERNEL_CACHE
from i2i.compiler.cpu.codegen import ir
from i2i.compiler.cpu.codegen.elementwise import generate_concat, generate_pointwise
from i2i.compiler.cpu.codegen.moments import generate_clear, generate_norm
from i2i.compiler.cpu.codegen.resampling import generate_extend, generate_resize
from i2i.compiler.cpu.codegen.rows import generate_rows
from i2i.compiler.cpu.codegen.scheduler import generate_scheduler
from i2i.compiler.cpu.codegen.task import KERNEL_PARAMETERS, Task
from i2i.compiler.cpu.codegen.tiles import generate_tiles
from i2i.compiler.cpu.kernels import (
    ClearKernel,
    ConcatKernel,
    ConvolutionKernel,
    ExtendKernel,
    Kernel,
    NormKernel,
    PointwiseKernel,
    ResizeKernel,
)
from i2i.compiler.cpu.targets import Target

log = logging.getLogger(__name__)

PLACEHOLDER_SYMBOL = "SYMBOL"
_OPTIMIZATION_LEVEL = 2
# Kernels are already vectorized and unrolled. The full pipeline only doubles the compile time.
_PASSES = ("sroa", "instruction_combine", "simplify_cfg", "loop_rotate", "simplify_cfg")


class TracedModule(NamedTuple):
    symbol: str  # a kernel's name, or the prefix of the scheduler's function names
    source: str
    target: Target
    workspace_bytes: int = 0


def name_module(module: ir.Module, target: Target, workspace_bytes: int = 0) -> TracedModule:
    source = str(module)
    compiler = (target.triple, target.cpu, target.features, llvm.llvm_version_info)
    key = repr((source, compiler, _OPTIMIZATION_LEVEL, _PASSES)).encode()
    symbol = "i2i_" + hashlib.sha256(key).hexdigest()[:32]
    return TracedModule(symbol, source.replace(PLACEHOLDER_SYMBOL, symbol), target, workspace_bytes)


@functools.lru_cache(maxsize=256)
def trace_kernel(kernel: Kernel, target: Target) -> TracedModule:
    module = ir.Module(target.is_wasm)
    with ir.define_function(module, PLACEHOLDER_SYMBOL, *KERNEL_PARAMETERS) as parameters:
        task = Task(target, *parameters)
        match kernel:
            case ConvolutionKernel(method="tiled"):
                generate_tiles(task, kernel)
            case ConvolutionKernel():
                generate_rows(task, kernel)
            case NormKernel():
                generate_norm(task, kernel)
            case ClearKernel():
                generate_clear(task, kernel)
            case PointwiseKernel():
                generate_pointwise(task, kernel)
            case ExtendKernel():
                generate_extend(task, kernel)
            case ResizeKernel():
                generate_resize(task, kernel)
            case ConcatKernel():
                generate_concat(task, kernel)
    return name_module(module, target, task.workspace_bytes)


@functools.cache
def trace_scheduler(target: Target) -> TracedModule:
    return name_module(generate_scheduler(target, PLACEHOLDER_SYMBOL), target)


def create_target_machine(target: Target) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    relocation = "static" if target.is_wasm else "pic"
    return llvm.Target.from_triple(target.triple).create_target_machine(
        target.cpu, target.features, _OPTIMIZATION_LEVEL, reloc=relocation, codemodel="small"
    )


def optimize_module(traced: TracedModule, machine: Any) -> Any:
    module = llvm.parse_assembly(traced.source)
    module.triple, module.data_layout = traced.target.triple, str(machine.target_data)
    module.verify()
    manager = llvm.create_new_module_pass_manager()
    for name in _PASSES:
        getattr(manager, f"add_{name}_pass")()
    manager.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
    return module


def compile_module(traced: TracedModule) -> bytes:
    machine = create_target_machine(traced.target)
    return bytes(machine.emit_object(optimize_module(traced, machine)))


def get_object_code(modules: Collection[TracedModule], quiet: bool = False) -> dict[str, bytes]:
    """Return the object code of `modules` by symbol, compiling those that are not cached."""
    cached = {module.symbol: KERNEL_CACHE.read(module.symbol) for module in modules}
    objects = {symbol: code for symbol, code in cached.items() if code}
    missing = {module.symbol: module for module in modules if module.symbol not in objects}
    if missing and not quiet:
        log.info("compiling %d kernel(s); later runs load them from the cache", len(missing))
    for symbol, module in missing.items():
        objects[symbol] = compile_module(module)
        KERNEL_CACHE.write(symbol, objects[symbol])
    return objects
