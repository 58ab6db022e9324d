"""A generator as a list of kernel launches for one batch shape."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from i2i.compiler.fusion import fuse_operators
from i2i.compiler.graph import Node, build_graph
from i2i.compiler.liveness import assign_buffers
from i2i.compiler.shapes import Shape, infer_shapes
from i2i.compiler.triton.packing import (
    Buffer,
    PackedConvolution,
    TileConfig,
    round_up_to_power_of_two,
)
from i2i.errors import PictureError
from i2i.model.layers import Generator

MERGE_RECORD_COUNT = 256  # that one program of `merge_moments` reduces
_MERGE_CHANNEL_COUNT = 8
_FINISH_VALUE_COUNT = 2048  # in one program
_MAX_PIXEL_COUNT = 2**30
_MAX_ROW_VALUE_COUNT = 2**23  # `convolve` reaches up to 256 rows away with 32-bit offsets
_ALIGNMENT_BYTES = 256
_DTYPES: dict[str, np.dtype[Any]] = {"fp16": np.dtype(np.float16), "fp32": np.dtype(np.float32)}
_POINTER_TYPES = {"uint8": "*u8", "int32": "*i32", "float16": "*fp16", "float32": "*fp32"}


@dataclass(frozen=True)
class KernelSpec:
    """Everything that goes into compiling one kernel."""

    name: str
    argument_types: tuple[tuple[str, str], ...]  # by parameter name, in Triton's notation
    constants: tuple[tuple[str, Any], ...]
    warp_count: int
    stage_count: int


@dataclass(frozen=True)
class Launch:
    kernel: KernelSpec
    grid: tuple[int, int, int]
    arguments: dict[str, Buffer | int]
    outputs: tuple[Buffer, ...]


@dataclass(frozen=True)
class TritonProgram:
    """The caller provides the memory of `image`, `translation` and `overflow_flag`."""

    image: Buffer
    translation: Buffer
    overflow_flag: Buffer
    launches: list[Launch] = field(default_factory=list)

    def plan_memory(self) -> tuple[dict[Buffer, int], int]:
        """Return the offset of each scratch buffer in one arena, and its size, in bytes."""
        steps = [
            (
                [value for value in launch.arguments.values() if isinstance(value, Buffer)],
                [buffer for buffer in launch.outputs if buffer is not self.translation],
            )
            for launch in self.launches
        ]
        slots = assign_buffers(steps)
        sizes = [0] * (1 + max(slots.values(), default=0))
        for buffer, slot in slots.items():
            size = math.ceil(buffer.size_bytes / _ALIGNMENT_BYTES) * _ALIGNMENT_BYTES
            sizes[slot] = max(sizes[slot], size)
        return {buffer: sum(sizes[:slot]) for buffer, slot in slots.items()}, sum(sizes)


class _FeatureMap(NamedTuple):
    buffer: Buffer
    shape: Shape


class TritonLowering:
    """Holds the packed weights, which serve every batch shape."""

    def __init__(self, generator: Generator, precision: str, dependent_launch: bool) -> None:
        self.graph, self.dtype = build_graph(generator), _DTYPES[precision]
        self.convolutions = [PackedConvolution(g, self.dtype) for g in fuse_operators(self.graph)]
        self.dependent_launch = dependent_launch

    def lower(
        self, batch_shape: tuple[int, int, int], configs: Sequence[TileConfig] | None = None
    ) -> TritonProgram:
        """`batch_shape` is (image count, height, width). `configs` has one entry for each layer."""
        builder = _ProgramBuilder(self, *batch_shape)
        configs = configs or [convolution.list_configs()[0] for convolution in self.convolutions]
        for convolution, config in zip(self.convolutions, configs, strict=True):
            builder.add_group(convolution, config)
        return builder.program


class _ProgramBuilder:
    def __init__(self, lowering: TritonLowering, image_count: int, height: int, width: int) -> None:
        self._lowering, self._image_count = lowering, image_count
        self._is_half = lowering.dtype == np.float16
        self._shapes = infer_shapes(lowering.graph, height, width)
        self._image_size = f"{width}x{height}"
        ends = (lowering.graph[0], lowering.graph[-1])
        self._maps: dict[Node, _FeatureMap] = {
            node: self._allocate_map(self._shapes[node], np.dtype(np.uint8)) for node in ends
        }
        image, translation = (self._maps[node].buffer for node in ends)
        self.program = TritonProgram(image, translation, Buffer(np.dtype(np.int32), 1))

    def add_group(self, convolution: PackedConvolution, config: TileConfig) -> None:
        group, dtype = convolution.group, self._lowering.dtype
        if not group.is_last:
            self._maps[group.output] = self._allocate_map(self._shapes[group.output], dtype)
        output = self._maps[group.output]
        residual = self._maps[group.residual] if group.residual else None
        epilogue = {
            "ACTIVATION": group.activation,
            "RESIDUAL": residual is not None,
            "BLEND": group.mask_image is not None,
        }
        if group.gain is None and group.concat is None:
            self._add_convolve(convolution, config, output, residual, epilogue)
            return
        shape = self._shapes[group.convolved]
        is_in_place = shape == output.shape and not group.is_last
        convolved = output if is_in_place else self._allocate_map(shape, dtype)
        no_epilogue = {"ACTIVATION": "none", "RESIDUAL": False, "BLEND": False}
        affine = self._add_convolve(convolution, config, convolved, None, no_epilogue)
        channel_offset = 0
        if group.concat:
            self._add_finish(self._maps[group.concat], None, output, None, 0, epilogue)
            channel_offset = self._shapes[group.concat].channels
        self._add_finish(convolved, affine, output, residual, channel_offset, epilogue)

    def _allocate_map(self, shape: Shape, dtype: np.dtype[Any]) -> _FeatureMap:
        pixel_count = self._image_count * shape.height * shape.width
        if pixel_count > _MAX_PIXEL_COUNT or shape.width * shape.channels > _MAX_ROW_VALUE_COUNT:
            raise PictureError(
                f"a {self._image_size} image is too large for the triton engine's 32-bit indices",
                "reduce its size",
            )
        return _FeatureMap(Buffer(dtype, pixel_count * shape.channels), shape)

    def _allocate_floats(self, count_per_image: int) -> Buffer:
        return Buffer(np.dtype(np.float32), self._image_count * count_per_image)

    def _add_launch(
        self,
        name: str,
        grid: tuple[int, int],
        parameters: dict[str, Any],
        outputs: tuple[Buffer, ...],
        warp_count: int = 8,
        stage_count: int = 1,
    ) -> None:
        """Upper-case `parameters` are compile-time constants, as in the kernels' signatures."""
        parameters["DEPENDENT_LAUNCH"] = self._lowering.dependent_launch
        constants = tuple(item for item in parameters.items() if item[0].isupper())
        arguments = {key: value for key, value in parameters.items() if not key.isupper()}
        types = tuple(
            (key, _POINTER_TYPES[value.dtype.name] if isinstance(value, Buffer) else "i32")
            for key, value in arguments.items()
        )
        kernel = KernelSpec(name, types, constants, warp_count, stage_count)
        self.program.launches.append(Launch(kernel, (*grid, self._image_count), arguments, outputs))

    def _get_map_parameters(
        self, source: _FeatureMap, output: _FeatureMap, residual: _FeatureMap | None
    ) -> dict[str, Any]:
        """Return what `convolve` and `finish` have in common. Unread pointers repeat another."""
        residual = residual or output
        return {
            "source": source.buffer,
            "residual": residual.buffer,
            "image": self.program.image,
            "output": output.buffer,
            "overflow_flag": self.program.overflow_flag,
            "height": source.shape.height,
            "width": source.shape.width,
            "residual_height": residual.shape.height,
            "residual_width": residual.shape.width,
            "output_height": output.shape.height,
            "output_width": output.shape.width,
        }

    def _add_convolve(
        self,
        convolution: PackedConvolution,
        config: TileConfig,
        output: _FeatureMap,
        residual: _FeatureMap | None,
        epilogue: dict[str, Any],
    ) -> Buffer | None:
        """Return the buffer of the norm's scales and shifts, if the group has a norm."""
        group, source = convolution.group, self._maps[convolution.group.source]
        tile_count = math.ceil(source.shape.height / (group.stride * config.tile_height))
        tile_count *= math.ceil(source.shape.width / (group.stride * config.tile_width))
        block_count = math.ceil(convolution.column_count / config.block_columns)
        record_count, has_norm = tile_count * group.phase_count, group.gain is not None
        moments = self._allocate_floats(record_count * 3 * convolution.channels)
        parameters = {
            **self._get_map_parameters(source, output, residual),
            **epilogue,
            "depthwise_weights": convolution.depthwise_weights,
            "weights": convolution.weights,
            "bias": convolution.parameters,
            "moments": moments if has_norm else convolution.parameters,
            "INPUT_CHANNELS": convolution.input_channels,
            "CHANNELS": convolution.channels,
            "SIGNED": group.signed,
            "PADDING": group.padding,
            "PAD_BEFORE": group.pads[0],
            "KERNEL_SIZE": convolution.kernel_size,
            "STRIDE": group.stride,
            "DILATION": group.dilation,
            "SEPARABLE": convolution.is_separable,
            "TRANSPOSED": group.transposed,
            "COLUMN_PHASES": convolution.column_phase_count,
            "GRID_PHASES": convolution.grid_phase_count,
            "NORM": has_norm,
            "CHECK_OVERFLOW": self._is_half,
            "TILE_HEIGHT": config.tile_height,
            "TILE_WIDTH": config.tile_width,
            "BLOCK_COLUMNS": config.block_columns,
            "BLOCK_INPUTS": config.block_inputs,
        }
        grid = (tile_count * convolution.grid_phase_count * block_count, 1)
        outputs = (output.buffer, moments) if has_norm else (output.buffer,)
        self._add_launch(
            "convolve", grid, parameters, outputs, config.warp_count, config.stage_count
        )
        return self._add_merges(convolution, moments, record_count) if has_norm else None

    def _add_merges(
        self, convolution: PackedConvolution, moments: Buffer, record_count: int
    ) -> Buffer:
        channels, merged_count = convolution.channels, math.ceil(record_count / MERGE_RECORD_COUNT)
        is_final = merged_count == 1
        merged = self._allocate_floats(merged_count * (2 if is_final else 3) * channels)
        parameters = {
            "moments": moments,
            "parameters": convolution.parameters,
            "merged": merged,
            "overflow_flag": self.program.overflow_flag,
            "record_count": record_count,
            "CHANNELS": channels,
            "FINAL": is_final,
            "CHECK_OVERFLOW": self._is_half,
            "BLOCK_RECORDS": MERGE_RECORD_COUNT,
            "BLOCK_CHANNELS": _MERGE_CHANNEL_COUNT,
        }
        grid = (merged_count, math.ceil(channels / _MERGE_CHANNEL_COUNT))
        self._add_launch("merge_moments", grid, parameters, (merged,), warp_count=4)
        return merged if is_final else self._add_merges(convolution, merged, merged_count)

    def _add_finish(
        self,
        source: _FeatureMap,
        affine: Buffer | None,
        output: _FeatureMap,
        residual: _FeatureMap | None,
        channel_offset: int,
        epilogue: dict[str, Any],
    ) -> None:
        channels = source.shape.channels
        block_channels = min(round_up_to_power_of_two(channels), 256)
        block_pixels = _FINISH_VALUE_COUNT // max(block_channels, 8)
        parameters = {
            **self._get_map_parameters(source, output, residual),
            **epilogue,
            "affine": affine or source.buffer,
            "CHANNELS": channels,
            "OUTPUT_CHANNELS": output.shape.channels,
            "CHANNEL_OFFSET": channel_offset,
            "NORM": affine is not None,
            "CHECK_OVERFLOW": self._is_half and output.buffer is self.program.translation,
            "BLOCK_PIXELS": block_pixels,
            "BLOCK_CHANNELS": block_channels,
        }
        block_count = output.shape.height * math.ceil(output.shape.width / block_pixels)
        grid = (block_count, math.ceil(channels / block_channels))
        self._add_launch("finish", grid, parameters, (output.buffer,), warp_count=4)
