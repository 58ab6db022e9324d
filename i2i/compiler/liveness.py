"""Liveness: values whose live ranges do not overlap share a buffer."""

import itertools
from collections.abc import Hashable, Iterable, Sequence


def assign_buffers[T: Hashable](steps: Sequence[tuple[Iterable[T], Iterable[T]]]) -> dict[T, int]:
    """Map each written value to a buffer index, given each step's (reads, writes) in order.

    A value is live from the first step that writes it to the last that uses it, so a step never
    writes to a buffer that it reads another value from. Values that no step writes get no buffer.
    """
    accesses = [(tuple(reads), tuple(writes)) for reads, writes in steps]
    last_use = {
        value: index for index, (reads, writes) in enumerate(accesses) for value in reads + writes
    }
    buffers: dict[T, int] = {}
    for index, (_, writes) in enumerate(accesses):
        for value in writes:
            live = {buffer for other, buffer in buffers.items() if last_use[other] >= index}
            buffers.setdefault(value, next(n for n in itertools.count() if n not in live))
    return buffers
