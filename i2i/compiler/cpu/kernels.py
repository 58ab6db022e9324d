"""Kernel specifications. They fix channels and geometry, but never image sizes or weights."""

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from i2i.compiler.cpu.winograd import TileTransform, Window, create_tile_transform
from i2i.compiler.graph import ActivationFunction, BinaryOperation
from i2i.compiler.sampling import Sampling
from i2i.model.layers import NORM_EPSILON, Padding

type Method = Literal["direct", "depthwise", "separable", "tiled"]

OPERAND_BYTES = {"fp32": 4, "bf16": 2, "fp16": 2, "int8": 1}
# The input channels that one lane of a multiply-accumulate instruction consumes: a "word".
WORD_CHANNELS = {"fp32": 1, "bf16": 2, "fp16": 1, "int8": 4}
RGB_LANES = 4  # an RGB pixel is processed as a vector of this many channels
_SHARED_PANEL_COLUMNS = 16
_MAX_CACHED_WEIGHT_BYTES = 2**21


@dataclass(frozen=True)
class Format:
    """A feature map in memory, as [rows, columns, channels].

    An instance norm needs statistics of the whole feature map, so the producer defers it and the
    activation after it, and each consumer applies them as it loads.
    """

    channels: int  # including the padding, whose values are finite and meet zero weights
    dtype: str = "float32"  # an unsigned type is an image, which stores only 3 channels
    deferred_norm: bool = False
    deferred_activation: ActivationFunction = "none"

    @property
    def is_image(self) -> bool:
        return self.dtype.startswith("uint")

    @property
    def element_bytes(self) -> int:
        return np.dtype(self.dtype).itemsize

    @property
    def pixel_bytes(self) -> int:
        return (3 if self.is_image else self.channels) * self.element_bytes


@dataclass(frozen=True)
class Gemm:
    """A matrix product, and its register tile of `pixel_count` x `vector_count` accumulators."""

    precision: str
    input_channels: int
    lanes: int
    vector_count: int
    pixel_count: int
    # With 3 or 4 outputs, a vector holds input channels, and there is one vector per output.
    narrow: bool = False

    @property
    def block_columns(self) -> int:
        return RGB_LANES if self.narrow else self.vector_count * self.lanes

    @property
    def panel_columns(self) -> int:
        """The outputs whose weights are contiguous. AVX2 and AVX-512 then share their weights."""
        if self.narrow:
            return self.vector_count
        is_shared = self.block_columns % _SHARED_PANEL_COLUMNS == 0
        return _SHARED_PANEL_COLUMNS if is_shared else self.block_columns

    @property
    def step_channels(self) -> int:
        """The input channels that one step of the reduction consumes."""
        return WORD_CHANNELS[self.precision] * (self.lanes if self.narrow else 1)

    @property
    def step_count(self) -> int:
        return math.ceil(self.input_channels / self.step_channels)

    @property
    def step_bytes(self) -> int:
        return self.step_channels * OPERAND_BYTES[self.precision]


@dataclass(frozen=True)
class ConvolutionKernel:
    """A convolution, then either its bias, activation and residual, or the moments for its norm.

    `tiled` works on blocks of tiles, through a `TileTransform`. The other methods work on rows.
    """

    method: Method
    source: Format
    result: Format
    gemm: Gemm  # of `depthwise`, only the register tile
    window: Window
    padding: Padding
    signed: bool
    # 4 if the output columns are [2, 2, result.channels]: a 2x2 block of result pixels.
    phase_count: int
    has_phase_inputs: bool  # whether each phase multiplies inputs of its own
    activation: ActivationFunction = "none"
    residual: Format | None = None
    span: int = 1  # of a `tiled` kernel's transform
    has_bias_before_norm: bool = False
    has_slopes: bool = False  # a PReLU follows the bias. Its slopes are the weights' `gain`

    @property
    def column_count(self) -> int:
        return self.phase_count * self.result.channels

    @property
    def phase_scale(self) -> int:
        return math.isqrt(self.phase_count)

    @property
    def transform(self) -> TileTransform:
        return create_tile_transform(self.window, self.span)

    @property
    def tile_shape(self) -> tuple[int, int]:
        """The rows and columns of `result` that are written together."""
        if self.method == "tiled":
            size = self.transform.output_size * self.phase_scale
            return size, size
        return self.phase_scale, self.gemm.pixel_count * self.phase_scale

    @property
    def tiled_weight_bytes(self) -> int:
        point_bytes = self.gemm.step_count * self.gemm.step_bytes * self.column_count
        return point_bytes * self.transform.point_count**2

    @property
    def streams_weights(self) -> bool:
        """Whether the weights are far larger than the L2 cache, so many tiles share each fetch."""
        return self.method == "tiled" and self.tiled_weight_bytes > _MAX_CACHED_WEIGHT_BYTES

    @property
    def min_task_tiles(self) -> int:
        """With fewer, a `tiled` kernel waits for its weights. Tasks then split the columns."""
        return 48 if self.streams_weights else 12


@dataclass(frozen=True)
class NormKernel:
    """Reduces a convolution's moments to the scale and shift that consumers apply."""

    channels: int
    column_count: int  # of the convolution: `channels` for each phase
    epsilon: float = NORM_EPSILON
    group_size: int = 1


@dataclass(frozen=True)
class ClearKernel:
    """Zeroes the moments, before the first convolution accumulates them."""


class Instruction(NamedTuple):
    """`operands` index the kernel's sources, followed by the results of its instructions.

    Constants by channel are consecutive rows of the weights' `bias`: a scale and a shift for
    "affine", slopes for "prelu", and for "divide" a mask that is zero in the padding channels.
    """

    operation: ActivationFunction | BinaryOperation | Literal["add", "affine", "prelu"]
    operands: tuple[int, ...]


@dataclass(frozen=True)
class PointwiseKernel:
    """Stores the last instruction's result, or else its first source, as a map or as the image."""

    sources: tuple[Format, ...]
    result: Format
    instructions: tuple[Instruction, ...] = ()
    # The last source is then the image, and the first one's fourth channel blends it in.
    masked: bool = False


@dataclass(frozen=True)
class ConcatKernel:
    sources: tuple[Format, ...]
    channel_counts: tuple[int, ...]  # of each source, without padding
    result: Format
    activation: ActivationFunction


@dataclass(frozen=True)
class ExtendKernel:
    """Converts the image to a larger feature map. The weights' `bias` is [scale, shift]."""

    source: Format
    result: Format


@dataclass(frozen=True)
class ResizeKernel:
    source: Format
    result: Format
    sampling: Sampling


type RowKernel = PointwiseKernel | ConcatKernel | ExtendKernel | ResizeKernel
type Kernel = ConvolutionKernel | NormKernel | ClearKernel | RowKernel


def get_tile_shape(kernel: Kernel) -> tuple[int, int]:
    return kernel.tile_shape if isinstance(kernel, ConvolutionKernel) else (1, 1)
