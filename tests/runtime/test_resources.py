"""A container's limits, from a fake cgroup file system."""

import os
import threading
import time
from functools import partial
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import torch
from PIL import Image
from support import GRAPH_ENGINE

from i2i import PictureError, Translator, resources
from i2i.cli.common import limit_torch_threads
from i2i.pipelines.batch.jobs import Job
from i2i.pipelines.batch.worker import BatchWorker
from i2i.runtime.frame_processor import FrameProcessor

MB = 10**6
V2_700_MB_FREE = {
    "memory.max": 1000 * MB,
    "memory.current": 900 * MB,
    "memory.stat": f"anon {250 * MB}\nfile {650 * MB}\nshmem {50 * MB}\n"
    f"inactive_file {400 * MB}\nactive_file {200 * MB}",
}
V1_700_MB_FREE = {
    "memory/memory.limit_in_bytes": 1000 * MB,
    "memory/memory.usage_in_bytes": 900 * MB,
    "memory/memory.stat": f"inactive_file 0\nactive_file 0\n"
    f"total_inactive_file {400 * MB}\ntotal_active_file {200 * MB}",
}
V1_GROUPS = "5:memory:/docker/a\n4:cpuset:/\n3:cpu,cpuacct:/docker/a\n0::/"


@pytest.fixture
def write_cgroup_files(tmp_path, monkeypatch):
    """Simulate a host with 64 CPUs and 50 GB free."""
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    host = SimpleNamespace(total=64_000 * MB, available=50_000 * MB)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: host)
    monkeypatch.setattr(resources, "_MEMBERSHIP_PATH", tmp_path / "membership")
    monkeypatch.setattr(resources, "_CGROUP_ROOT", tmp_path)

    def write_files(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    return write_files


@pytest.mark.parametrize(
    ("files", "expected_cpu_count", "expected_mb"),
    [
        pytest.param({}, 64, 50_000, id="no cgroups"),
        pytest.param(
            {"membership": "0::/", "cpu.max": "max 100000", "memory.max": "max"},
            64,
            50_000,
            id="v2 without limits",
        ),
        pytest.param(
            {"membership": "0::/", "cpu.max": "150000 100000", **V2_700_MB_FREE},
            2,
            700,
            id="v2 container",
        ),
        pytest.param(
            {
                "membership": "0::/edge.slice/a:b.service",
                "edge.slice/a:b.service/cpu.max": "800000 100000",
                "edge.slice/a:b.service/memory.max": "max",
                "edge.slice/cpu.max": "10000 100000",
                **{f"edge.slice/{name}": text for name, text in V2_700_MB_FREE.items()},
            },
            1,
            700,
            id="v2 service in a tighter slice",
        ),
        pytest.param(
            {
                "membership": V1_GROUPS,
                "cpu/cpu.cfs_quota_us": -1,
                "cpu/cpu.cfs_period_us": 100000,
                **V1_700_MB_FREE,
                "memory/memory.limit_in_bytes": 2**63 - 4096,
            },
            64,
            50_000,
            id="v1 without limits",
        ),
        pytest.param(
            {
                "membership": V1_GROUPS,
                "cpu/cpu.cfs_quota_us": 150000,
                "cpu/cpu.cfs_period_us": 50000,
                **V1_700_MB_FREE,
            },
            3,
            700,
            id="v1 container, whose own group is mounted as the root",
        ),
    ],
)
def test_tightest_limit_applies_and_page_cache_is_available(
    write_cgroup_files, files, expected_cpu_count, expected_mb
):
    write_cgroup_files(files)
    assert resources.count_usable_cpus() == expected_cpu_count
    assert resources.get_available_memory_bytes() == expected_mb * MB


def test_translator_obeys_cgroup_limits(write_cgroup_files):
    write_cgroup_files({"membership": "0::/", "cpu.max": "300000 100000", **V2_700_MB_FREE})
    translate = Translator(engine=GRAPH_ENGINE)
    assert translate.threads == 3
    with pytest.raises(PictureError, match=r"0\.7 GB is free"):
        translate(np.zeros((4000, 4000, 3), np.uint8))


def test_batch_continues_after_image_too_large_to_decode(write_cgroup_files, tmp_path):
    write_cgroup_files({"membership": "0::/", **V2_700_MB_FREE, "memory.max": 700 * MB})
    jobs = [Job(tmp_path / f"{size}.png", tmp_path / f"out/{size}.png") for size in (9000, 9)]
    for job in jobs:
        Image.new("1", (int(job.input_path.stem),) * 2).save(job.input_path)
    large, small = BatchWorker(FrameProcessor(lambda rgb: rgb)).run_jobs(jobs, thread_count=1)
    assert "9000.png: a 9000x9000 image needs 0.6 GB" in large.error and not small.error


@pytest.mark.parametrize(("size", "expected_concurrency"), [(9, 4), (2500, 2), (4500, 1)])
def test_batch_limits_concurrent_images_to_memory_budget(
    write_cgroup_files, tmp_path, size, expected_concurrency
):
    write_cgroup_files({"membership": "0::/", **V2_700_MB_FREE})
    jobs = [Job(tmp_path / f"{index}.png", tmp_path / f"out/{index}.bmp") for index in range(4)]
    for job in jobs:
        Image.new("1", (size, size)).save(job.input_path)
    barrier, active_jobs, active_counts = threading.Barrier(expected_concurrency), [], []

    def translate(rgb):
        active_jobs.append(None)
        barrier.wait(60)
        time.sleep(0.2)  # so that any other admitted job starts
        active_counts.append(len(active_jobs))
        active_jobs.pop()
        return rgb[:1, :1]

    assert not any(
        result.error
        for result in BatchWorker(FrameProcessor(translate)).run_jobs(jobs, thread_count=3)
    )
    assert max(active_counts) == expected_concurrency


def test_torch_threads_obey_quota_unless_set_by_user(write_cgroup_files, monkeypatch, request):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    write_cgroup_files({"membership": "0::/", "cpu.max": "100000 100000"})
    torch.set_num_threads(2)
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    limit_torch_threads()
    assert torch.get_num_threads() == 2
    monkeypatch.delenv("OMP_NUM_THREADS")
    limit_torch_threads()
    assert torch.get_num_threads() == 1
