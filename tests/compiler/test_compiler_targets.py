"""Every kind of kernel compiles for every target, to the expected instructions."""

import re
from dataclasses import replace

import numpy as np
import pytest
from random_models import make_random_generator

from i2i.compiler.cpu.kernels import ConvolutionKernel
from i2i.compiler.cpu.lowering import DEFAULT_SIZE, Lowering
from i2i.compiler.cpu.memory_plan import list_kernels
from i2i.compiler.cpu.objects import (
    create_target_machine,
    optimize_module,
    trace_kernel,
    trace_scheduler,
)
from i2i.compiler.cpu.packing import ChannelRanges
from i2i.compiler.cpu.targets import AVX2, AVX512, NEON
from i2i.compiler.fusion import fuse_operators
from i2i.compiler.graph import build_graph
from i2i.compiler.shapes import infer_shapes
from i2i.model.layers import Layer

EVERY_KERNEL = [
    Layer(3, 48, stride=2, signed=True, padding="reflect", norm=False, activation="leaky"),
    Layer(48, 48, norm=False, add=1),
    Layer(48, 48, depthwise=True, add=2),
    Layer(48, 1024, separable=True, stride=2, activation="selu"),
    Layer(1024, 256, dilation=2, activation="relu"),
    Layer(256, 16, transposed=True, join=1),
    Layer(64, 64, separable=True, upsample=True, padding="replicate", norm=False),
    Layer(64, 3, separable=True, norm=False, activation="tanh", mask=True),
]
WINDOWS_JIT, MACOS = "x86_64-pc-windows-msvc-elf", "arm64-apple-macosx11.0.0"
VECTOR_SPILL = r"vmov\w+\s+%[yz]mm\d+, .*\(%r[sb]p\)|st[rp]\s+q.*\[sp"
CASES = [  # with the multiply-accumulate instruction of the inner loop
    (AVX2, "fp32", r"vfmadd\d+ps.*ymm"),
    (AVX2, "int8", r"\{vex\}\s+vpdpbusd.*ymm"),
    (AVX512, "fp32", r"vfmadd\d+ps.*zmm"),
    (AVX512, "bf16", r"vdpbf16ps.*zmm"),
    (AVX512, "int8", r"vpdpbusd.*zmm"),
    (NEON, "fp32", r"fmla.*\.s\[\d\]"),
    (NEON, "fp16", r"fmla.*\.h\[\d\]"),
    (NEON, "int8", r"sdot.*\.4b\[\d\]"),
    (replace(AVX2, triple=WINDOWS_JIT), "fp32", r"vfmadd\d+ps.*ymm"),
    (replace(AVX512, triple=WINDOWS_JIT), "int8", r"vpdpbusd.*zmm"),
    (replace(NEON, triple=MACOS), "fp16", r"fmla\.8h.*\[\d\]"),
]


def lower_kernels(target, precision):
    graph = build_graph(make_random_generator(EVERY_KERNEL))
    shapes, ranges = infer_shapes(graph, 1, 1), {}
    for group in fuse_operators(graph):
        ones = np.ones(shapes[group.source].channels, np.float32)
        ranges[group.convolved] = ChannelRanges(-ones, ones, 0 * ones)
    lowering = Lowering(graph, target, precision, ranges)
    return list_kernels(lowering.lower("uint8", lowering.select_spans(*DEFAULT_SIZE)))


def compile_to_assembly(traced):
    machine = create_target_machine(traced.target)
    return machine.emit_assembly(optimize_module(traced, machine))


@pytest.mark.parametrize(
    ("target", "precision", "instruction"),
    CASES,
    ids=[f"{target.name}-{target.triple}-{precision}" for target, precision, _ in CASES],
)
def test_kernels_compile_without_library_calls_or_spills(target, precision, instruction):
    kernels = lower_kernels(target, precision)
    assert len({(type(kernel), getattr(kernel, "method", "")) for kernel in kernels}) == 8
    assert "pool_run" in compile_to_assembly(trace_scheduler(target))
    for kernel in kernels:
        assembly = compile_to_assembly(trace_kernel(kernel, target))
        assert not re.search(r"^\s+(callq?|bl)\s", assembly, re.MULTILINE), kernel
        if not isinstance(kernel, ConvolutionKernel) or kernel.gemm.precision != precision:
            continue
        pattern = r"fmla|vfmadd|vdpbf16ps" if kernel.gemm.narrow else instruction
        if kernel.method != "depthwise" and not kernel.source.is_image:
            blocks = re.split(r"\n\.?LBB", assembly)
            inner_loop = max(blocks, key=lambda block: len(re.findall(pattern, block)))
            accumulator_count = kernel.gemm.vector_count * kernel.gemm.pixel_count
            assert len(re.findall(pattern, inner_loop)) >= accumulator_count, kernel
            assert not re.search(VECTOR_SPILL, inner_loop), kernel
