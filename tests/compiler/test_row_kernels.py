"""The code of the kernels that run before and after the network."""

from dataclasses import replace

import pytest

pytest.importorskip("llvmlite")

from i2i.compiler.cpu.objects import compile_module
from i2i.compiler.cpu.row_kernels import trace_add_residual, trace_conversion, trace_resize
from i2i.compiler.cpu.targets import AVX2
from i2i.images.pixel_formats import PIXEL_LAYOUTS
from i2i.model.info import ModelInfo


def test_row_kernels_need_no_stack_probe_on_windows():
    """A frame over 4 KB calls __chkstk, which the JIT cannot resolve."""
    target = replace(AVX2, triple="x86_64-pc-windows-msvc-elf")
    modules = [
        trace_resize(target),
        trace_add_residual(ModelInfo(output_channels=1), target),
        trace_conversion(PIXEL_LAYOUTS["i420"], "from_rgb", target),
    ]
    assert not any(b"chkstk" in compile_module(module) for module in modules)
