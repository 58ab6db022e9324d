"""Kernels and the scheduler as one WebAssembly module. It needs no linker.

An object file is a valid module already. Without global data or library calls it imports only
`env.__linear_memory`, `env.__indirect_function_table` and `env.__stack_pointer`.
"""

from collections.abc import Iterator, Sequence
from io import BytesIO

from i2i.compiler.cpu.codegen import ir
from i2i.compiler.cpu.kernels import Kernel
from i2i.compiler.cpu.objects import get_object_code, name_module, trace_kernel, trace_scheduler
from i2i.compiler.cpu.targets import Target

MAX_PAGE_COUNT = 2**16  # 4 GiB
_HEADER_BYTES = 8
_CUSTOM_SECTION, _IMPORT_SECTION = 0, 2
# The import's name and kind, then its limits: (flags, minimum pages[, maximum pages]).
_MEMORY_IMPORT = b"__linear_memory\x02"
_PRIVATE_LIMITS, _SHARED_FLAGS = b"\x00\x00", b"\x03"


def compile_wasm_module(kernels: Sequence[Kernel], target: Target) -> bytes:
    """Return a module that exports `kernel_INDEX` for each of `kernels`, and the scheduler."""
    parts = [(trace_scheduler(target), "")]
    parts += [(trace_kernel(kernel, target), f"kernel_{n}") for n, kernel in enumerate(kernels)]
    merged = ir.Module()
    for traced, name in parts:
        for line in traced.source.replace(traced.symbol, name).splitlines():
            if line.startswith("declare"):
                merged.declarations[line] = line
            else:
                merged.functions.append(line)
    (object_code,) = get_object_code([name_module(merged, target)], quiet=True).values()
    return _convert_object(object_code)


def _convert_object(object_code: bytes) -> bytes:
    """Drop the relocations, and declare the memory as shared, as a linker would."""
    module = object_code[:_HEADER_BYTES]
    for section_id, payload in _read_sections(object_code):
        if section_id == _IMPORT_SECTION:
            private = _MEMORY_IMPORT + _PRIVATE_LIMITS
            assert private in payload, "the kernels have global data"
            limits = _SHARED_FLAGS + _encode_leb128(0) + _encode_leb128(MAX_PAGE_COUNT)
            payload = payload.replace(private, _MEMORY_IMPORT + limits)
        if section_id != _CUSTOM_SECTION:
            module += bytes([section_id]) + _encode_leb128(len(payload)) + payload
    return module


def _read_sections(module: bytes) -> Iterator[tuple[int, bytes]]:
    stream = BytesIO(module[_HEADER_BYTES:])
    while section_id := stream.read(1):
        yield section_id[0], stream.read(_read_leb128(stream))


def _read_leb128(stream: BytesIO) -> int:
    (byte,) = stream.read(1)
    return byte if byte < 128 else byte - 128 + 128 * _read_leb128(stream)


def _encode_leb128(value: int) -> bytes:
    rest, low_bits = divmod(value, 128)
    return bytes([low_bits + 128]) + _encode_leb128(rest) if rest else bytes([low_bits])
