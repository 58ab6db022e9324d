"""A fused group's weights as `convolve` reads them, and the tile configurations that suit it."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from i2i.compiler.fusion import FusedGroup

_MIN_BLOCK = 16  # of a tensor-core product
_MAX_DENSIFIED_CHANNELS = 4  # up to here all taps fit in a block or two of a dense product


@dataclass(frozen=True, eq=False)
class Buffer:
    """Device memory: constant `values`, or scratch memory that other buffers may share."""

    dtype: np.dtype[Any]
    size: int
    values: NDArray[Any] | None = None

    @classmethod
    def from_array(cls, values: NDArray[Any], dtype: Any = np.float32) -> "Buffer":
        with np.errstate(over="ignore"):  # the kernels detect the infinities
            return cls(np.dtype(dtype), values.size, np.ascontiguousarray(values, dtype))

    @property
    def size_bytes(self) -> int:
        return self.size * self.dtype.itemsize


class TileConfig(NamedTuple):
    tile_height: int
    tile_width: int
    block_columns: int
    block_inputs: int
    warp_count: int
    stage_count: int


TILE_CONFIGS = {
    ("fp16", "dense"): [
        TileConfig(8, 16, 64, 64, 4, 3),
        TileConfig(8, 8, 128, 64, 4, 4),
        TileConfig(8, 16, 128, 64, 8, 3),
        TileConfig(8, 16, 64, 64, 4, 1),  # unpipelined loads go through L1, which taps share
    ],
    ("fp16", "separable"): [
        TileConfig(8, 8, 128, 32, 4, 1),
        TileConfig(8, 8, 256, 64, 8, 1),
        TileConfig(8, 8, 128, 64, 4, 1),
        TileConfig(8, 16, 128, 32, 8, 1),
    ],
    # An fp32 product takes three TF32 passes, and their registers.
    ("fp32", "dense"): [TileConfig(8, 8, 64, 32, 4, 2)],
    ("fp32", "separable"): [TileConfig(8, 8, 64, 32, 4, 1)],
}


def round_up_to_power_of_two(value: int) -> int:
    return 1 << (value - 1).bit_length()


class PackedConvolution:
    def __init__(self, group: FusedGroup, dtype: np.dtype[Any]) -> None:
        self.group, self._precision = group, f"fp{8 * dtype.itemsize}"
        taps = None if group.depthwise_weights is None else group.fold_depthwise_weights()
        if taps is not None and group.dense_weights is None:
            identity = np.eye(taps.shape[1], dtype=np.float32)[:, :, None, None]
            group = replace(group, dense_weights=identity)
        matrices = group.fold_dense_weights()  # [phase, output, input, y, x]
        _, self.channels, self.input_channels, _, self.kernel_size = matrices.shape
        if taps is not None:
            self.kernel_size = taps.shape[-1]
            if self.input_channels <= _MAX_DENSIFIED_CHANNELS:
                matrices, taps = matrices * taps[:, None], None

        self.is_separable = taps is not None
        shares_inputs = not (group.transposed or (group.upsample and self.is_separable))
        self.column_phase_count = group.phase_count if shares_inputs else 1
        self.grid_phase_count = group.phase_count // self.column_phase_count
        self.column_count = self.column_phase_count * self.channels
        axes = (3, 4, 2, 0, 1) if shares_inputs else (0, 3, 4, 2, 1)
        self.weights = self.depthwise_weights = Buffer.from_array(matrices.transpose(axes), dtype)
        if taps is not None:
            self.depthwise_weights = Buffer.from_array(taps.transpose(0, 2, 3, 1), dtype)
        if group.gain is None:
            shape = (self.column_phase_count, self.channels)
            self.parameters = Buffer.from_array(np.broadcast_to(group.fold_bias(), shape))
        else:
            self.parameters = Buffer.from_array(np.stack([group.gain, group.bias]))

    def list_configs(self) -> list[TileConfig]:
        """The first is used untuned, and fits the 99 KiB of shared memory of every Ampere GPU."""
        configs = TILE_CONFIGS[self._precision, "separable" if self.is_separable else "dense"]
        depth = self.input_channels * (1 if self.is_separable else self.kernel_size**2)
        max_columns, max_inputs = (
            max(_MIN_BLOCK, round_up_to_power_of_two(size)) for size in (self.column_count, depth)
        )
        clamped = (
            config._replace(
                block_columns=min(config.block_columns, max_columns),
                block_inputs=min(config.block_inputs, max_inputs),
            )
            for config in configs
        )
        return list(dict.fromkeys(clamped))
