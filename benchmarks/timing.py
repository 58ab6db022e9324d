"""Timing candidates in interleaved rounds, so that machine noise affects them all equally."""

import functools
import math
import resource
import statistics
import time
from collections.abc import Callable, Mapping

from i2i.images import ImageArray

MIN_ROUND_COUNT = 3
MAX_WARM_PAGE_FAULTS = 1000  # a call with more is still growing the heap


def time_call_ms(function: Callable[[], object]) -> float:
    start = time.perf_counter()
    function()
    return 1000 * (time.perf_counter() - start)


def count_page_faults() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt


def time_round(
    function: Callable[[], object], round_seconds: float, max_warmup_count: int
) -> list[float]:
    """Return the latencies, in ms, of the calls that start within `round_seconds`: at least one.

    Warm-up calls repeat while the heap grows. The last one counts only if no other call fits.
    """
    deadline, last_warmup_ms, latencies_ms = time.perf_counter() + round_seconds, [], []
    for _ in range(max_warmup_count):
        initial_fault_count = count_page_faults()
        last_warmup_ms = [time_call_ms(function)]
        if count_page_faults() - initial_fault_count < MAX_WARM_PAGE_FAULTS:
            break
    while time.perf_counter() < deadline:
        latencies_ms.append(time_call_ms(function))
    return latencies_ms or last_warmup_ms or [time_call_ms(function)]


def time_interleaved[Key](
    candidates: Mapping[Key, Callable[[], object]],
    round_count: int,
    round_seconds: float = 0,
    max_warmup_count: int = 0,
    pause_seconds: float = 0,
    timeout_seconds: float = math.inf,
) -> dict[Key, list[list[float]]]:
    """Return each candidate's latencies in ms, as one list per round.

    `pause_seconds` lets the previous candidate's threads stop spinning. No round starts after
    `timeout_seconds`, once MIN_ROUND_COUNT have run.
    """
    rounds, deadline = {key: [] for key in candidates}, time.perf_counter() + timeout_seconds
    for round_index in range(round_count):
        if round_index >= MIN_ROUND_COUNT and time.perf_counter() > deadline:
            break
        for key, function in candidates.items():
            if pause_seconds:
                time.sleep(pause_seconds)
            rounds[key].append(time_round(function, round_seconds, max_warmup_count))
    return rounds


def bind_image[Key](translators: Mapping[Key, Callable], image: object) -> dict[Key, Callable]:
    return {key: functools.partial(translate, image) for key, translate in translators.items()}


def compare_cpu_latency[Key](
    translators: Mapping[Key, Callable], image: ImageArray, round_count: int
) -> dict[Key, float]:
    """Return each translator's latency on `image`, in ms: the median of its rounds' medians."""
    rounds = time_interleaved(
        bind_image(translators, image),
        round_count,
        round_seconds=0.1,
        max_warmup_count=6,
        pause_seconds=0.03,
        timeout_seconds=12,
    )
    return {key: statistics.median(map(statistics.median, rounds[key])) for key in translators}
