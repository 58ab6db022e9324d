"""The instruction sets that kernels are compiled for."""

import os
import platform
import sys
from dataclasses import dataclass, replace

from llvmlite import binding as llvm

from i2i.errors import EngineError

ISA_VARIABLE = "I2I_MAX_ISA"
CACHE_LINE_BYTES = 64


@dataclass(frozen=True)
class Target:
    name: str
    triple: str
    cpu: str  # LLVM's name for the baseline of the instruction set
    lanes: int  # floats per vector register
    register_count: int
    register_tiles: tuple[tuple[int, int], ...]  # (vectors, pixels) of accumulators, best first
    channel_alignment: int  # channel counts are padded to a multiple of this
    extensions: tuple[tuple[str, str], ...]  # (reduced precision, the LLVM feature that it needs)
    # Expands reduced-precision instructions into generic IR, which any host can run.
    portable: bool = False
    base_features: tuple[str, ...] = ()  # LLVM features that `cpu` does not imply

    @property
    def is_arm(self) -> bool:
        return self.triple.startswith(("aarch64", "arm64"))

    @property
    def is_wasm(self) -> bool:
        return self.triple.startswith("wasm")

    @property
    def has_signed_int8_inputs(self) -> bool:
        """Arm's `sdot` multiplies signed bytes, and x86's `vpdpbusd` unsigned by signed ones."""
        return self.name == "neon"

    @property
    def precisions(self) -> tuple[str, ...]:
        return ("fp32", *dict(self.extensions))

    @property
    def features(self) -> str:
        names = (*self.base_features, *(name for _, name in self.extensions))
        return "" if self.portable else ",".join(f"+{name}" for name in names)


_X86, _ARM = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"
AVX2 = Target(
    name="avx2",
    triple=_X86,
    cpu="x86-64-v3",
    lanes=8,
    register_count=16,
    register_tiles=((3, 4), (2, 6), (1, 8)),
    channel_alignment=8,
    extensions=(("int8", "avxvnni"),),
)
AVX512 = Target(
    name="avx512",
    triple=_X86,
    cpu="x86-64-v4",
    lanes=16,
    register_count=32,
    register_tiles=((3, 8), (4, 6), (2, 8), (1, 8)),
    channel_alignment=16,
    extensions=(("bf16", "avx512bf16"), ("int8", "avx512vnni")),
)
NEON = Target(
    name="neon",
    triple=_ARM,
    cpu="generic",
    lanes=4,
    register_count=32,
    register_tiles=((4, 5), (3, 6), (2, 8), (1, 8)),  # each pixel's inputs take a register too
    channel_alignment=4,
    extensions=(("fp16", "fullfp16"), ("int8", "dotprod")),
)
WASM = Target(
    name="wasm",
    triple="wasm32-unknown-unknown",
    cpu="mvp",
    lanes=4,
    register_count=15,  # what V8 allocates on x86-64
    register_tiles=((2, 4), (1, 8)),
    channel_alignment=4,
    extensions=(),
    base_features=("simd128", "atomics", "mutable-globals", "nontrapping-fptoint", "sign-ext"),
)
# With fused multiply-adds, where the browser has them. Its weights and plans are those of WASM.
WASM_RELAXED = replace(WASM, base_features=(*WASM.base_features, "relaxed-simd"))

_AVX2_FEATURES = {"avx2", "fma", "f16c", "bmi", "bmi2", "lzcnt", "movbe"}
_AVX512_FEATURES = {"avx512f", "avx512cd", "avx512bw", "avx512dq", "avx512vl"}


def detect_host_target() -> Target:
    """Return the widest instruction set that this CPU has and `I2I_MAX_ISA` allows."""
    limit = os.environ.get(ISA_VARIABLE) or AVX512.name
    if limit not in (AVX512.name, AVX2.name):
        raise EngineError(f"{ISA_VARIABLE} is {limit!r}", "set it to avx512 or avx2")
    if platform.machine().lower() in ("aarch64", "arm64"):
        target, features = NEON, _detect_arm_features()
    else:
        features = {name for name, present in llvm.get_host_cpu_features().items() if present}
        if not features >= _AVX2_FEATURES:
            raise EngineError(
                "the fused engine needs a CPU with AVX2 or NEON", "use the onnxruntime engine"
            )
        target = AVX512 if limit == AVX512.name and features >= _AVX512_FEATURES else AVX2
    # LLVM's in-memory linker is reliable on Windows only for ELF objects.
    triple = llvm.get_process_triple() + ("-elf" if sys.platform == "win32" else "")
    extensions = tuple(pair for pair in target.extensions if pair[1] in features)
    return replace(target, triple=triple, extensions=extensions)


def adapt_to_host(target: Target, precision: str = "fp32") -> Target:
    """Return the host if it runs `target` in `precision`, or else an emulation of `target`.

    An emulation has the vectors, tiles and weights of `target`, in the host's instructions.
    """
    host = detect_host_target()
    if host.name == target.name and precision in host.precisions:
        return host
    return replace(target, triple=host.triple, cpu=host.cpu, portable=True)


def _detect_arm_features() -> set[str]:
    """LLVM's list can be empty on AArch64, whereas NumPy asks the operating system."""
    from numpy._core._multiarray_umath import __cpu_features__  # type: ignore[import-not-found]

    names = {"ASIMDDP": "dotprod", "ASIMDHP": "fullfp16"}
    return {llvm_name for name, llvm_name in names.items() if __cpu_features__[name]}
