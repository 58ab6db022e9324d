"""Finding generators' state dicts inside whatever a training script saved."""

import itertools
from typing import Any

import numpy as np
from numpy.typing import NDArray

type StateDict = dict[str, NDArray[Any]]

_WRAPPER_MODULES = ("module", "_orig_mod")  # DataParallel and torch.compile
_PROFILER_BUFFERS = ("total_ops", "total_params")  # thop
_MAX_KEY_LENGTH = 1000
_MAX_GENERATORS = 32
_RESNET_STEM, _UNET_STEM = "model.1.weight", "model.model.0.weight"


def flatten_tensors(contents: Any, prefix: str = "") -> StateDict:
    """Return the tensors of nested containers under dotted keys, without wrappers' names."""
    if isinstance(contents, np.ndarray):
        parts = [part for part in prefix.split(".") if part and part not in _WRAPPER_MODULES]
        return {".".join(parts): contents} if parts and parts[-1] not in _PROFILER_BUFFERS else {}
    if isinstance(contents, list | tuple):
        contents = dict(enumerate(contents))
    tensors: StateDict = {}
    if isinstance(contents, dict):
        for key, value in contents.items():
            if isinstance(key, str | int) and len(path := f"{prefix}.{key}") <= _MAX_KEY_LENGTH:
                tensors |= flatten_tensors(value, path) if path.isprintable() else {}
    return tensors


def find_generators(tensors: StateDict) -> dict[str, StateDict]:
    """Return each generator's state dict, by its key prefix."""
    prefixes = (prefix for key in tensors if (prefix := _find_prefix(key, tensors)) is not None)
    return {
        prefix.removesuffix("."): {
            key.removeprefix(prefix): tensor
            for key, tensor in tensors.items()
            if key.startswith(prefix)
        }
        for prefix in itertools.islice(prefixes, _MAX_GENERATORS)
    }


def _find_prefix(key: str, tensors: StateDict) -> str | None:
    """Return None unless `key` is the first convolution of a generator."""
    if f".{key}".endswith(f".{_RESNET_STEM}") and tensors[key].shape[2:] == (7, 7):
        return key.removesuffix(_RESNET_STEM)
    prefix = key.removesuffix(_UNET_STEM)
    return prefix if prefix != key and f"{prefix}model.model.1.model.1.weight" in tensors else None
