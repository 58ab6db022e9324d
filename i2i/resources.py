"""The CPUs and memory that this process may use, which in a container are less than the host's."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

from i2i.errors import PictureError

_MEMBERSHIP_PATH, _CGROUP_ROOT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
_PAGE_CACHE_KEYS = ("active_file", "inactive_file")
_MAX_UNCHECKED_BYTES = 2**28  # querying the system takes longer than translating a small frame


def count_usable_cpus() -> int:
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    counts = [allowed or 1]
    for group, is_v2 in _list_cgroups("cpu"):
        with suppress(OSError, ValueError):  # without a quota the file is missing, "max" or -1
            names = ["cpu.max"] if is_v2 else ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
            quota, period = map(int, " ".join((group / name).read_text() for name in names).split())
            if quota > 0:
                counts.append(math.ceil(quota / period))
    return min(counts)


def get_available_memory_bytes() -> int:
    """The page cache counts as available, because the kernel drops it before an OOM kill."""
    host = psutil.virtual_memory()
    free = [host.available]
    for group, is_v2 in _list_cgroups("memory"):
        limit_file, used_file, prefix = (
            ("memory.max", "memory.current", "")
            if is_v2
            else ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_")
        )
        with suppress(OSError, ValueError):  # without a limit the file is missing, "max" or huge
            if (limit := int((group / limit_file).read_text())) < host.total:
                stats = dict(map(str.split, (group / "memory.stat").read_text().splitlines()))
                cached = sum(int(stats.get(prefix + key, 0)) for key in _PAGE_CACHE_KEYS)
                free.append(limit - int((group / used_file).read_text()) + cached)
    return max(0, min(free))


def _list_cgroups(controller: str) -> Iterator[tuple[Path, bool]]:
    """Yield (directory, is_v2) for this process's cgroup and its ancestors. All limits apply."""
    with suppress(OSError):
        for line in _MEMBERSHIP_PATH.read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            if (is_v2 := not controllers) or controller in controllers.split(","):
                group = Path(name.lstrip("/"))
                root = _CGROUP_ROOT if is_v2 else _CGROUP_ROOT / controller
                yield from ((root / path, is_v2) for path in (group, *group.parents))


def check_memory(required_bytes: int, height: int, width: int) -> None:
    if required_bytes <= _MAX_UNCHECKED_BYTES:
        return
    if required_bytes > (free_bytes := get_available_memory_bytes()):
        raise PictureError(
            f"a {width}x{height} image needs {required_bytes / 1e9:.1f} GB of memory with this "
            f"model, and {free_bytes / 1e9:.1f} GB is free",
            "reduce the image size",
        )
