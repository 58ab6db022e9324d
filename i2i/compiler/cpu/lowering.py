"""Fused groups to a list of steps: which kernels run, and which tensors they read and write."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from fractions import Fraction

import numpy as np

from i2i.compiler import graph as operators
from i2i.compiler.cpu.kernels import (
    RGB_LANES,
    ConcatKernel,
    ConvolutionKernel,
    ExtendKernel,
    Format,
    Instruction,
    Kernel,
    NormKernel,
    PointwiseKernel,
    ResizeKernel,
)
from i2i.compiler.cpu.packing import ChannelRanges, pack_constants, pack_convolution, pack_norm
from i2i.compiler.cpu.selection import select_convolution, select_span
from i2i.compiler.cpu.signature import Weights
from i2i.compiler.cpu.targets import Target
from i2i.compiler.fusion import FusedGroup, PointwiseGroup, partition_graph
from i2i.compiler.graph import ActivationFunction, Convolution, Graph, Node
from i2i.compiler.shapes import infer_shapes
from i2i.compiler.symbolic import round_up
from i2i.model.layers import FloatArray

DEFAULT_SIZE = (480, 640)
_EXACT_SIZE = 2**16  # no stride rounds it, so it gives each feature map's scale


@dataclass(frozen=True, eq=False)
class Tensor:
    """A feature map that kernels write and read."""

    format: Format
    node: Node  # has the same height and width
    scale: Fraction  # its rows per row of the image


@dataclass(frozen=True, eq=False)
class Step:
    kernel: Kernel
    sources: tuple[Tensor, ...]
    result: Tensor
    weights: Weights = Weights()  # noqa: RUF009 (immutable)
    norm: "Step | None" = None  # runs once `result` is complete


class Lowering:
    """Lowers one graph for any pixel type and image size, and packs each kernel's weights once."""

    def __init__(
        self,
        graph: Graph,
        target: Target,
        precision: str = "fp32",
        ranges: Mapping[Node, ChannelRanges] | None = None,
    ) -> None:
        """int8 needs `ranges`, by each group's `convolved` node."""
        self.graph, self.target, self._partition = graph, target, partition_graph(graph)
        self.groups = [group for group in self._partition if isinstance(group, FusedGroup)]
        self._precision, self._ranges = precision, ranges or {}
        # bfloat16 would be too coarse for a feature map whose mean is yet to be subtracted.
        self._dtype = "float32" if precision == "fp32" else "float16"
        self._shapes = infer_shapes(graph, _EXACT_SIZE, _EXACT_SIZE)
        self._packed: dict[tuple[Node, ConvolutionKernel], Weights] = {}

    def select_spans(self, height: int, width: int) -> tuple[int, ...]:
        """Return the only choice that depends on the image size. Any choice suits any size."""
        scales = (self._shapes[group.convolved].height / _EXACT_SIZE for group in self.groups)
        return tuple(
            select_span(group, round(height * width * scale**2), self.target)
            for group, scale in zip(self.groups, scales, strict=True)
        )

    def lower(
        self,
        dtype: str,
        spans: tuple[int, ...],
        on_probe: Callable[[FusedGroup, Step], None] | None = None,
    ) -> list[Step]:
        """Return steps from an image of `dtype` to its translation.

        With `on_probe`, extra steps store the inputs of each matrix product, for calibration.
        """
        image = self._create_tensor(Format(RGB_LANES, dtype), self.graph[0])
        tensors, steps = {image.node: image}, []
        group_spans = dict(zip(self.groups, spans, strict=True))
        for group in self._partition:
            if isinstance(group, Node):
                steps.append(self._lower_node(group, tuple(tensors[n] for n in group.inputs)))
            elif isinstance(group, PointwiseGroup):
                steps.append(self._lower_pointwise(group, tensors, image))
            else:
                if on_probe and group.dense_weights is not None:
                    steps.append(self._lower_probe(group, tensors[group.source]))
                    on_probe(group, steps[-1])
                steps += self._lower_group(group, group_spans[group], tensors, image)
            tensors[group if isinstance(group, Node) else group.output] = steps[-1].result
        return steps

    def _create_tensor(self, format_: Format, node: Node) -> Tensor:
        return Tensor(format_, node, Fraction(self._shapes[node].height, _EXACT_SIZE))

    def _lower_group(
        self, group: FusedGroup, span: int, tensors: Mapping[Node, Tensor], image: Tensor
    ) -> list[Step]:
        residual = tensors[group.residual] if group.residual else None
        steps = [self._lower_convolution(group, span, tensors[group.source], residual)]
        if group.concat:
            sources = (tensors[group.concat], steps[-1].result)
            nodes = (group.concat, group.convolved)
            steps.append(self._lower_concat(sources, nodes, group.activation))
        terms = [steps[-1].result]
        instructions: tuple[Instruction, ...] = ()
        if residual and len(steps[0].sources) == 1:
            terms.append(residual)
            instructions = (Instruction("add", (0, 1)),)
        if group.mask_image:
            terms.append(image)
        if group.is_last or len(terms) > 1:
            channels = min(term.format.channels for term in terms)
            result = image.format if group.is_last else Format(channels, self._dtype)
            is_masked = group.mask_image is not None
            kernel = PointwiseKernel(_get_formats(tuple(terms)), result, instructions, is_masked)
            steps.append(Step(kernel, tuple(terms), self._create_tensor(result, group.output)))
        return steps

    def _lower_concat(
        self, sources: tuple[Tensor, ...], nodes: tuple[Node, ...], activation: ActivationFunction
    ) -> Step:
        counts = tuple(self._shapes[node].channels for node in nodes)
        result = Format(round_up(sum(counts), self.target.channel_alignment), self._dtype)
        kernel = ConcatKernel(_get_formats(sources), counts, result, activation)
        return Step(kernel, sources, self._create_tensor(result, nodes[0]))

    def _lower_node(self, node: Node, sources: tuple[Tensor, ...]) -> Step:
        if isinstance(node, operators.Concat):
            return self._lower_concat(sources[::-1], node.inputs[::-1], "none")
        source = sources[0].format
        result = self._create_tensor(Format(source.channels, self._dtype), node)
        if isinstance(node, operators.Interpolate):
            return Step(ResizeKernel(source, result.format, node.sampling), sources, result)
        assert isinstance(node, operators.Extend)
        weights = pack_constants([node.scale, node.shift], RGB_LANES)
        return Step(ExtendKernel(source, result.format), sources, result, weights)

    def _lower_pointwise(
        self, group: PointwiseGroup, tensors: Mapping[Node, Tensor], image: Tensor
    ) -> Step:
        sources = tuple(tensors[node] for node in group.sources)
        result = Format(min(source.format.channels for source in sources), self._dtype)
        registers, instructions = [*group.sources, *group.nodes], []
        constants: list[FloatArray] = []
        for node in group.nodes:
            if isinstance(node, operators.Output):
                result = image.format
                continue
            operands = tuple(map(registers.index, node.inputs))
            match node:
                case operators.Affine():
                    instructions.append(Instruction("affine", operands))
                    constants += [node.scale, node.shift]
                case operators.Prelu():
                    instructions.append(Instruction("prelu", operands))
                    constants.append(node.slopes)
                case operators.Activate():
                    instructions.append(Instruction(node.function, operands))
                case operators.Add():
                    instructions.append(Instruction("add", operands))
                case operators.Arithmetic():
                    instructions.append(Instruction(node.operation, operands))
                    if node.operation == "divide":
                        constants.append(np.ones(self._shapes[node].channels, np.float32))
        kernel = PointwiseKernel(_get_formats(sources), result, tuple(instructions))
        weights = pack_constants(constants, result.channels)
        return Step(kernel, sources, self._create_tensor(result, group.output), weights)

    def _lower_convolution(
        self, group: FusedGroup, span: int, source: Tensor, residual: Tensor | None
    ) -> Step:
        kernel = select_convolution(group, source.format, self.target, self._precision, span)
        has_norm = group.gain is not None
        activation = "none" if group.concat else group.activation
        # The output kernel needs a mask's channel before the activation.
        is_deferred = has_norm or group.is_last
        dtype = "float32" if group.is_last else self._dtype
        result = Format(
            kernel.result.channels, dtype, has_norm, activation if is_deferred else "none"
        )
        kernel = replace(
            kernel,
            result=result,
            activation="none" if is_deferred else activation,
            has_bias_before_norm=group.convolution_bias is not None,
            has_slopes=group.slopes is not None,
        )
        sources: tuple[Tensor, ...] = (source,)
        node = group.convolved
        is_fusible = not is_deferred and group.phase_count == 1
        if is_fusible and residual and _has_same_layout(residual.format, result):
            kernel = replace(kernel, residual=residual.format)
            sources, node = (source, residual), group.output
        if (key := (group.convolved, kernel)) not in self._packed:
            ranges = self._ranges.get(group.convolved)
            self._packed[key] = pack_convolution(group, kernel, self.target, ranges)
        tensor, norm = self._create_tensor(result, node), None
        if has_norm:
            norm_kernel = NormKernel(
                result.channels, kernel.column_count, group.norm_epsilon, group.norm_group_size
            )
            norm = Step(norm_kernel, (), tensor, pack_norm(group, result.channels))
        return Step(kernel, sources, tensor, self._packed[key], norm)

    def _lower_probe(self, group: FusedGroup, source: Tensor) -> Step:
        if group.depthwise_weights is None:
            result = Format(source.format.channels)
            copy = PointwiseKernel((source.format,), result)
            return Step(copy, (source,), self._create_tensor(result, source.node))
        node = group.convolved
        while not (isinstance(node, Convolution) and node.depthwise):
            node = node.inputs[0]
        depthwise = replace(
            group,
            dense_weights=None,
            gain=None,
            bias=np.zeros(len(group.depthwise_weights), np.float32),
            shuffle=False,
            activation="none",
            convolved=node,
            output=node,
            precedes_output=False,
        )
        return self._lower_convolution(depthwise, 1, source, None)


def _get_formats(tensors: tuple[Tensor, ...]) -> tuple[Format, ...]:
    return tuple(tensor.format for tensor in tensors)


def _has_same_layout(first: Format, second: Format) -> bool:
    return (first.channels, first.dtype) == (second.channels, second.dtype)
