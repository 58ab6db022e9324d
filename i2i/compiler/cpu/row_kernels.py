"""Tracing the kernels that run before and after the network: conversions, strength and resizing."""

import itertools
from collections.abc import Callable
from typing import Any, Literal

from i2i.compiler.cpu.codegen import conversions, ir, working_size
from i2i.compiler.cpu.codegen.pixel_rows import ROW_KERNEL_PARAMETERS, RowTask
from i2i.compiler.cpu.objects import PLACEHOLDER_SYMBOL, TracedModule, name_module
from i2i.compiler.cpu.signature import unflatten_record
from i2i.compiler.cpu.targets import Target
from i2i.images.pixel_formats import PixelLayout
from i2i.model.info import ModelInfo

type ConversionDirection = Literal["to_rgb", "from_rgb"]


def trace_conversion(
    layout: PixelLayout, direction: ConversionDirection, target: Target
) -> TracedModule:
    generators = {"to_rgb": conversions.generate_to_rgb, "from_rgb": conversions.generate_from_rgb}
    return _trace_function(target, conversions.ConversionArguments(), generators[direction], layout)


def trace_blend(target: Target) -> TracedModule:
    return _trace_function(target, conversions.ConversionArguments(), conversions.generate_blend)


def trace_resize(target: Target) -> TracedModule:
    return _trace_function(target, working_size.ResamplingArguments(), working_size.generate_resize)


def trace_add_residual(info: ModelInfo, target: Target) -> TracedModule:
    record = working_size.ResamplingArguments()
    return _trace_function(target, record, working_size.generate_add_residual, info)


def _trace_function(
    target: Target, record: tuple[Any, ...], generate: Callable[..., None], *options: object
) -> TracedModule:
    module = ir.Module()
    with ir.define_function(module, PLACEHOLDER_SYMBOL, *ROW_KERNEL_PARAMETERS) as (address, *task):
        words = (ir.load(address + 8 * index, ir.I64) for index in itertools.count())
        generate(unflatten_record(record, words), RowTask(*task), *options)
    return name_module(module, target)
