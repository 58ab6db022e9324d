"""How much memory an image's feature maps may take."""

import os
from collections.abc import Sequence

from i2i.compiler.cpu.kernels import ConvolutionKernel
from i2i.compiler.cpu.lowering import Step
from i2i.compiler.cpu.memory_plan import MAX_UNSTREAMED_BYTES
from i2i.errors import EngineError
from i2i.resources import get_available_memory_bytes

BUDGET_VARIABLE = "I2I_MEMORY_MB"
# Below this ratio, batching evicts more feature-map bytes from the cache than it saves in weights.
_MIN_WEIGHT_TO_FEATURE_RATIO = 3


def get_budget_bytes(steps: Sequence[Step], held_bytes: int) -> int:
    """`held_bytes` are already allocated, and can be reused."""
    if text := os.environ.get(BUDGET_VARIABLE):
        if not text.isdecimal():
            raise EngineError(
                f"{BUDGET_VARIABLE} is {text!r}", "set it to a number of MiB, such as 500"
            )
        return int(text) * 2**20
    budget = (get_available_memory_bytes() + held_bytes) // 2
    return budget if any(step.norm for step in steps) else min(budget, MAX_UNSTREAMED_BYTES)


def is_within_budget(steps: Sequence[Step], byte_count: int, held_bytes: int) -> bool:
    is_held = byte_count <= held_bytes and not os.environ.get(BUDGET_VARIABLE)
    return is_held or byte_count <= get_budget_bytes(
        steps, held_bytes
    )  # querying the system is slow


def choose_batch_size(
    steps: Sequence[Step], image_count: int, image_bytes: int, held_bytes: int
) -> int:
    """Return how many images, of `image_bytes` each, share one fetch of the large weights."""
    weight_bytes = sum(
        step.weights.dense.nbytes
        for step in steps
        if isinstance(step.kernel, ConvolutionKernel) and step.kernel.streams_weights
    )
    count = min(image_count, weight_bytes // (_MIN_WEIGHT_TO_FEATURE_RATIO * image_bytes))
    return count if count > 1 and is_within_budget(steps, count * image_bytes, held_bytes) else 1
