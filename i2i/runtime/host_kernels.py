"""Loading a generated function that is generic IR, and so runs on any CPU."""

import ctypes
import sys
from collections.abc import Callable
from dataclasses import replace
from importlib.util import find_spec

from i2i.compiler.cpu.codegen.ir import Module
from i2i.errors import EngineError


def load_host_kernel(generate: Callable[[str], Module]) -> Callable[..., None]:
    """`generate` takes the symbol. The result takes ctypes values, and releases the GIL."""
    if not find_spec("llvmlite"):
        raise EngineError("generated kernels need llvmlite", "reinstall i2i-edge")
    from llvmlite import binding as llvm

    from i2i.compiler.cpu.jit import load_functions
    from i2i.compiler.cpu.objects import PLACEHOLDER_SYMBOL, name_module
    from i2i.compiler.cpu.targets import AVX2, detect_host_target

    try:
        target = detect_host_target()
    except EngineError:  # a CPU without AVX2
        triple = llvm.get_process_triple() + ("-elf" if sys.platform == "win32" else "")
        target = replace(AVX2, triple=triple, cpu="generic", portable=True)
    module = name_module(generate(PLACEHOLDER_SYMBOL), target)
    (address,) = load_functions([module], [module.symbol], target, quiet=True)
    return ctypes.CFUNCTYPE(None)(address)
