"""Compiling a kernel to a cubin. This needs no GPU, and Triton caches the result on disk."""

from dataclasses import dataclass

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from i2i.compiler.triton import kernels
from i2i.compiler.triton.lowering import KernelSpec
from i2i.errors import EngineError

_WARP_SIZE = 32
SCRATCH_POINTER_COUNT = 2  # Triton appends them to every kernel's parameters; ours use neither


@dataclass(frozen=True)
class KernelBinary:
    cubin: bytes
    ptx: str
    symbol: str
    parameter_names: tuple[str, ...]
    thread_count: int
    shared_bytes: int


def get_compiler_version() -> str:
    """This changes with Triton and with the source of `convolve`."""
    return f"{triton.__version__} {kernels.convolve.cache_key}"


def compile_kernel(kernel: KernelSpec, capability: int) -> KernelBinary:
    function, types = getattr(kernels, kernel.name), dict(kernel.argument_types)
    signature = {name: types.get(name, "constexpr") for name in function.arg_names}
    alignments = {
        (index,): [["tt.divisibility", 16]]
        for index, argument_type in enumerate(signature.values())
        if argument_type.startswith("*")
    }
    compiled = triton.compile(
        ASTSource(function, signature, dict(kernel.constants), alignments),
        GPUTarget("cuda", capability, _WARP_SIZE),
        {
            "num_warps": kernel.warp_count,
            "num_stages": kernel.stage_count,
            "enable_fp_fusion": True,
        },
    )
    metadata = compiled.metadata
    if metadata.global_scratch_size or metadata.profile_scratch_size:
        raise EngineError("Triton is instrumenting its kernels", "turn its profiler off")
    return KernelBinary(
        compiled.asm["cubin"],
        compiled.asm["ptx"],
        metadata.name,
        tuple(name for name in signature if name in types),
        _WARP_SIZE * metadata.num_warps,
        metadata.shared,
    )
