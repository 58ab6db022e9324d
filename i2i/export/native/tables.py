"""The generated parts of the C source: tables of kernels, weights, plans and pixel formats."""

import hashlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from numpy.typing import NDArray

from i2i.compiler.cpu.lowering import DEFAULT_SIZE, Lowering
from i2i.compiler.cpu.memory_plan import Linkage, list_kernels
from i2i.compiler.cpu.objects import TracedModule, trace_kernel
from i2i.compiler.cpu.packing import ChannelRanges
from i2i.compiler.cpu.row_kernels import trace_conversion
from i2i.compiler.cpu.streaming import enumerate_streamed_schedules, schedule_whole
from i2i.compiler.cpu.targets import CACHE_LINE_BYTES, Target
from i2i.compiler.graph import Graph, Node
from i2i.compiler.shapes import Size
from i2i.compiler.symbolic import Symbol
from i2i.export.plan_programs import PlanProgram, build_plan_program
from i2i.images.pixel_formats import PIXEL_LAYOUTS, PixelLayout, get_color_matrices

# In the order of model.h's enumerations.
_LAYOUTS = (
    *(
        PIXEL_LAYOUTS[name]
        for name in ("rgb", "bgr", "rgba", "bgra", "gray", "nv12", "nv21", "i420")
    ),
    PixelLayout(("rgb",), "float32"),
)
_YUV_MATRICES = ("bt601", "bt709")


class WeightBlob:
    """The contents of weights.bin. Equal arrays are stored once."""

    def __init__(self) -> None:
        self.data = bytearray()
        self._offsets: dict[bytes, int] = {}
        # By id, as plans locate each array many times. The reference keeps the id unique.
        self._located: dict[int, tuple[NDArray[Any], str]] = {}

    def locate_array(self, array: NDArray[Any]) -> str:
        """Add `array`, and return a constant C expression for its address."""
        if id(array) not in self._located:
            digest = hashlib.sha256(array.data).digest()
            if digest not in self._offsets:
                self._offsets[digest] = len(self.data)
                self.data += array.tobytes() + bytes(-array.nbytes % CACHE_LINE_BYTES)
            self._located[id(array)] = array, f"ADDRESS(weights + {self._offsets[digest]})"
        return self._located[id(array)][1]


class TableBuilder:
    """Formats tables as C, and collects the kernels and the weights that they refer to."""

    def __init__(self) -> None:
        self.weights = WeightBlob()
        self.kernels: dict[str, TracedModule] = {}  # by symbol
        self.max_register_count = 0
        self.has_norms = False

    def add_kernel(self, module: TracedModule) -> str:
        self.kernels[module.symbol] = module
        return module.symbol

    def format_conversion_tables(self, target: Target) -> str:
        layouts = [
            (
                self.add_kernel(trace_conversion(layout, "to_rgb", target)),
                self.add_kernel(trace_conversion(layout, "from_rgb", target)),
                int(layout.has_alpha),
                map(layout.get_pixel_bytes, range(len(layout.planes))),
            )
            for layout in _LAYOUTS
        ]
        matrices = [
            [[m.ravel().tolist() for m in get_color_matrices(name, full)] for full in (False, True)]
            for name in _YUV_MATRICES
        ]
        return (
            f"static const PixelLayout pixel_layouts[] = {_format_initializer(layouts)};\n"
            f"static const float color_matrices[][2][2][12] = {_format_initializer(matrices)};"
        )

    def format_variants(
        self, graph: Graph, targets: Iterable[Target], ranges: Mapping[Node, ChannelRanges] | None
    ) -> str:
        """Each target runs in the precision of its one extension, or without one in fp32."""
        variants = []
        for target in targets:
            precision = target.precisions[-1]
            lowering = Lowering(graph, target, precision, ranges if precision == "int8" else None)
            plans = [*map(self._format_plan, self._build_programs(lowering))]
            features = (target.name, *(feature for _, feature in target.extensions))
            mask = " | ".join(f"CPU_{feature.upper()}" for feature in features)
            variants.append((mask, f'"{precision}"', _format_array("Plan", plans), len(plans)))
        return f"static const Variant variants[] = {_format_initializer(variants)};"

    def _build_programs(self, lowering: Lowering) -> list[PlanProgram]:
        steps = lowering.lower("uint8", lowering.select_spans(*DEFAULT_SIZE))
        self.has_norms |= any(step.norm for step in steps)
        traced = {kernel: trace_kernel(kernel, lowering.target) for kernel in list_kernels(steps)}
        linkage = Linkage(
            {kernel: f"ADDRESS({self.add_kernel(module)})" for kernel, module in traced.items()},
            self.weights.locate_array,
            max(module.workspace_bytes for module in traced.values()),
        )
        schedules = (schedule_whole(steps), *enumerate_streamed_schedules(steps))
        return [build_plan_program(lowering.graph, passes, linkage) for passes in schedules]

    def _format_plan(self, program: PlanProgram) -> tuple[object, ...]:
        self.max_register_count = max(self.max_register_count, program.register_count)
        return (
            _format_array("int64_t", program.constants),
            len(program.constants),
            f"(const void *){self.weights.locate_array(program.instructions)}",
            len(program.instructions),
            f"(const void *){self.weights.locate_array(program.calls)}",
        )


def format_expression(function: Callable[..., Size], *argument_names: str) -> str:
    """Return the C for `function`, which may only add and multiply its integer arguments."""

    def format_operation(operator: str, left: Size, right: Size) -> Symbol:
        return Symbol(f"({left} {operator} {right})", format_operation)

    return str(function(*(Symbol(name, format_operation) for name in argument_names)))


def _format_array(element_type: str, items: Iterable[object]) -> str:
    return f"(const {element_type}[]){_format_initializer(items)}"


def _format_initializer(value: object) -> str:
    if isinstance(value, str) or not isinstance(value, Iterable):
        return str(value)
    return "{" + ", ".join(map(_format_initializer, value)) + "}"
