"""Replaying a training step from a CUDA graph, which launches all of its kernels in one call."""

import functools
import logging
from collections.abc import Callable, Hashable
from contextlib import suppress
from typing import Protocol

import torch
from torch import Tensor

from i2i.errors import get_first_line
from i2i.train.methods.base import Losses

log = logging.getLogger(__name__)

# These are real steps. They create the optimizers' state, compile kernels and tune cuDNN.
WARMUP_STEP_COUNT = 2

type StepFunction = Callable[[Tensor, Tensor], Losses]


class GraphRecorder(Protocol):
    def run(self, function: Callable[[], None]) -> None:
        """Run `function` eagerly, in the conditions of a capture."""

    def capture(self, function: Callable[[], None]) -> Callable[[], None]:
        """Record the device work of `function` without running it. The result replays it."""


class CudaGraphRecorder:
    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device)  # the default stream cannot be captured

    def run(self, function: Callable[[], None]) -> None:
        cudnn, current = torch.backends.cudnn, torch.cuda.current_stream()
        was_benchmarking, cudnn.benchmark = cudnn.benchmark, True
        self._stream.wait_stream(current)
        try:
            with torch.cuda.stream(self._stream):
                function()
        finally:
            cudnn.benchmark = was_benchmarking
        current.wait_stream(self._stream)

    def capture(self, function: Callable[[], None]) -> Callable[[], None]:
        torch.cuda.synchronize()
        torch.cuda.empty_cache()  # a graph allocates from a private pool
        graph = torch.cuda.CUDAGraph()
        try:
            self.run(functools.partial(_record_graph, graph, function))
        except RuntimeError:
            # A failed capture leaves torch's random generator in capture mode until the next one.
            self.run(functools.partial(_record_graph, torch.cuda.CUDAGraph(), _launch_kernel))
            raise
        return graph.replay


def _launch_kernel() -> None:
    torch.zeros((), device="cuda")


def _record_graph(graph: torch.cuda.CUDAGraph, function: Callable[[], None]) -> None:
    graph.capture_begin(capture_error_mode="thread_local")  # data loading threads call CUDA too
    try:
        function()
    except BaseException:
        with suppress(RuntimeError):  # it would hide the cause
            graph.capture_end()
        raise
    graph.capture_end()


class GraphedStep:
    """Runs steps eagerly at the start of each phase, then captures one and replays it.

    Within a phase, a step must launch the same work whatever its tensors hold.
    """

    def __init__(self, recorder: GraphRecorder) -> None:
        self._recorder, self._can_capture = recorder, True
        self.reset()

    def reset(self) -> None:
        """Free the graph and its memory."""
        self._phase: Hashable = None
        self._replay: Callable[[], None] | None = None
        self._eager_step_count = 0

    @property
    def is_captured(self) -> bool:
        return self._replay is not None

    def __call__(self, step: StepFunction, a: Tensor, b: Tensor, phase: Hashable) -> Losses:
        if phase != self._phase:
            self.reset()
            self._phase, self._inputs = phase, (torch.empty_like(a), torch.empty_like(b))
        torch._foreach_copy_(self._inputs, (a, b))

        def run_step() -> None:
            losses = step(*self._inputs)
            self._names, self._losses = list(losses), torch.stack(list(losses.values())).detach()

        if self._can_capture and not self._replay and self._eager_step_count >= WARMUP_STEP_COUNT:
            try:
                self._replay = self._recorder.capture(run_step)
            except RuntimeError as error:
                self._can_capture = False
                log.warning(
                    "cannot capture the training step in a CUDA graph (%s), so it runs eagerly, "
                    "which is several times slower",
                    get_first_line(error),
                )
        if self._replay:
            self._replay()
        else:
            self._recorder.run(run_step)
            self._eager_step_count += 1
        return dict(zip(self._names, self._losses.clone(), strict=True))
