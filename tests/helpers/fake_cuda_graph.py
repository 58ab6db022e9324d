"""A CUDA graph's rules on the CPU: recorded operators replay with their Python arguments frozen."""

import traceback

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

aten = torch.ops.aten
_HOST_READS = {"item", "tolist", "numpy", "cpu", "__bool__", "__int__", "__float__", "__index__"}
_SYNCHRONIZING_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_UPLOADS = {"tensor", "as_tensor", "new_tensor", "from_numpy"}
_FACTORIES = {"rand", "randn", "randint", "randperm", "zeros", "ones", "full", "arange", "empty"}


class HostAccessError(RuntimeError):
    pass


def _raise_host_access(name):
    raise HostAccessError(f"{name} in\n{''.join(traceback.format_stack(limit=8))}")


class _PythonGuard(TorchFunctionMode):
    """On the CPU these calls dispatch no operator. On a GPU they copy to or from the host."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        if name in _HOST_READS | _UPLOADS or (name in _FACTORIES and "device" not in kwargs):
            _raise_host_access(name)
        return function(*args, **kwargs)


class OperatorRecorder(TorchDispatchMode):
    """Records each operator, and raises on any whose result or shape the host would wait for."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        is_synchronizing = bool(_SYNCHRONIZING_TAGS & set(operator.tags))
        if operator in (aten.index.Tensor, aten.index_put_.default, aten.index_put.default):
            is_synchronizing = any(i is not None and i.dtype == torch.bool for i in args[1])
            is_synchronizing &= not (len(args) > 2 and args[2].ndim == 0)  # a masked fill
        if is_synchronizing:
            _raise_host_access(operator)
        result = operator(*args, **(kwargs or {}))
        # The aliases keep each result's memory, and leave autograd free to reuse the result.
        aliases = tree_map_only(torch.Tensor, torch.Tensor.detach, (args, kwargs or {}, result))
        self.calls.append((operator, *aliases))
        return result

    @torch.no_grad()
    def replay(self):
        for operator, args, kwargs, recorded in self.calls:
            if operator.is_view or torch.Tag.inplace_view in operator.tags:
                continue
            result = operator(*args, **kwargs)
            if not operator._schema.is_mutable:
                for destination, source in zip(
                    tree_leaves(recorded), tree_leaves(result), strict=True
                ):
                    if isinstance(destination, torch.Tensor):
                        destination.copy_(source)


class CpuGraphRecorder:
    """Recording has to run the step, so the replay that directly follows it is skipped."""

    def __init__(self):
        self.capture_count = 0

    def run(self, function):
        function()

    def capture(self, function):
        with _PythonGuard(), OperatorRecorder() as recorder:
            function()
        self.capture_count += 1
        replays = iter([lambda: None])
        return lambda: next(replays, recorder.replay)()
