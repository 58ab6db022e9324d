"""Data parallelism under torchrun. In a single process these functions do nothing.

Methods take several backward passes per step, some of second order, which DistributedDataParallel
does not support. So gradients are averaged explicitly.
"""

import importlib
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch import Tensor


@contextmanager
def join_process_group(device: torch.device) -> Iterator[None]:
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if "TORCHELASTIC_RUN_ID" in os.environ:
        # Optimizers import this. Any later, its default arguments would keep the group's threads
        # alive until Python exits, and one that is still busy then aborts the process.
        importlib.import_module("torch.distributed.nn")
        dist.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo")
    try:
        yield
    finally:
        if _is_distributed():
            dist.destroy_process_group()


def _is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


def get_rank() -> int:
    return dist.get_rank() if _is_distributed() else 0


def get_world_size() -> int:
    return dist.get_world_size() if _is_distributed() else 1


def all_reduce_mean(tensor: Tensor) -> Tensor:
    """Any value that affects control flow must pass through this, so that the ranks agree."""
    if not _is_distributed():
        return tensor
    total = tensor.detach().clone()
    dist.all_reduce(total)
    return total / get_world_size()


def all_reduce_mean_in_place(tensors: Sequence[Tensor]) -> None:
    if _is_distributed():
        means = all_reduce_mean(torch.cat([tensor.flatten() for tensor in tensors]))
        for tensor, mean in zip(tensors, means.split([t.numel() for t in tensors]), strict=True):
            tensor.copy_(mean.view(tensor.shape))


def all_gather_batch(batch: Tensor) -> Tensor:
    """Concatenate every rank's `batch`, in rank order. All must have the same shape."""
    if not _is_distributed():
        return batch
    batch = batch.contiguous()
    batches = [torch.empty_like(batch) for _ in range(get_world_size())]
    dist.all_gather(batches, batch)
    return torch.cat(batches)
