"""The signature of every kernel: `void kernel(const Call *, task, thread, is_continuation)`.

A `Call` is a struct of 64-bit integers. The memory plan fills in the records below, and the code
generator loads them, so both sides refer to each argument by name. Strides are in bytes.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

MAX_TASK_COUNT = 1024
MAX_SOURCE_COUNT = 3
MOMENT_BYTES = 32  # per output column: the sum and the sum of squares, each as two float64


class FeatureMapArguments(NamedTuple):
    address: Any = 0
    image_stride: Any = 0
    row_stride: Any = 0
    row_mask: Any = 0  # row & row_mask is the row's index in a ring buffer; otherwise -1
    height: Any = 0
    width: Any = 0
    affine: Any = 0  # float32 [images, 2, channels]: the scale and shift of a deferred norm


class Weights(NamedTuple):
    """A kernel's constants, as arrays or as their addresses."""

    dense: Any = None
    depthwise: Any = None
    bias: Any = None
    gain: Any = None
    input_quantization: Any = None  # float32 [2, channels]: 1 / step, and the zero point
    accumulator_offsets: Any = None
    output_scales: Any = None


class Call(NamedTuple):
    function: Any = 0
    task_count: Any = 1
    column_group_count: Any = 1  # tasks split the output columns too, into this many groups
    thread_count: Any = 1
    image_count: Any = 1
    first_row: Any = 0  # of `result`; a multiple of the kernel's tile height
    end_row: Any = 0
    workspace: Any = 0  # [threads, workspace_stride]
    workspace_stride: Any = 0
    moments: Any = 0  # [threads, images, moments_stride]; null if the norm is already known
    moments_stride: Any = 0
    sources: tuple[FeatureMapArguments, ...] = (FeatureMapArguments(),) * MAX_SOURCE_COUNT
    result: FeatureMapArguments = FeatureMapArguments()
    weights: Weights = Weights(*[0] * len(Weights._fields))


def flatten_record(record: tuple[Any, ...]) -> list[Any]:
    words = []
    for field in record:
        if isinstance(field, tuple):
            words += flatten_record(field)
        else:
            words.append(field)
    return words


def unflatten_record(template: tuple[Any, ...], words: Iterator[Any]) -> Any:
    fields = [
        unflatten_record(field, words) if isinstance(field, tuple) else next(words)
        for field in template
    ]
    return getattr(template, "_make", tuple)(fields)


CALL_WORD_COUNT = len(flatten_record(Call()))
