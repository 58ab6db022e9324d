"""Runs in a process of its own, because Triton chooses its interpreter as it is imported."""

import ctypes
import logging.handlers
import os
import pickle
import subprocess
import sys
import tempfile

import numpy as np
import pytest


def start_worker(interpret, cache_directory):
    os.environ.update(TRITON_INTERPRET=str(int(interpret)), TRITON_CACHE_DIR=cache_directory)
    if interpret:
        _interpret_on_fake_driver()


def call_function(function, *arguments):
    try:
        return function(*arguments)
    except Exception as error:  # Triton's errors cannot be unpickled
        raise RuntimeError(repr(error)) from error


def _interpret_on_fake_driver():
    import triton.language as tl
    from fake_nvidia import FakeDriver
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    from i2i.compiler.triton import compilation, kernels

    patch = pytest.MonkeyPatch()
    driver = FakeDriver().install(patch)
    driver.is_in_use = False  # the training kernels address torch's memory instead
    np.seterr(all="ignore")  # masked lanes and overflow tests compute infinities

    def interpret_kernel(image, grid, values, types):
        kernel, names = pickle.loads(image)
        type_names = [dict(kernel.argument_types)[name] for name in names]
        expected = [ctypes.c_void_p if name[0] == "*" else ctypes.c_int for name in type_names]
        assert list(types) == [*expected, ctypes.c_void_p, ctypes.c_void_p]
        arguments = []
        for value, name in zip(values, type_names, strict=False):
            dtype = tl.str_to_ty(name, None)
            array = np.array([value], np.uint64 if name[0] == "*" else np.int32)
            arguments.append(tl.tensor(TensorHandle(array, dtype), dtype))
        with pytest.MonkeyPatch.context() as scope:
            scope.setattr(driver, "is_in_use", True)
            getattr(kernels, kernel.name)[grid](*arguments, **dict(kernel.constants))

    def add_bounds_check(access, mask_index):
        def access_with_check(self, pointers, *rest, **options):
            touched = pointers.data[np.broadcast_to(rest[mask_index].data, pointers.data.shape)]
            if touched.size and driver.is_in_use:
                driver.get_view(touched.min(), int(touched.max() - touched.min()) + 1)
            return access(self, pointers, *rest, **options)

        return access_with_check

    def serialize_kernel(kernel, capability):
        names = tuple(n for n in getattr(kernels, kernel.name).arg_names if not n.isupper())
        return compilation.KernelBinary(pickle.dumps((kernel, names)), "", kernel.name, names, 1, 0)

    for name, index in (("create_masked_load", 0), ("create_masked_store", 1)):
        patch.setattr(
            InterpreterBuilder, name, add_bounds_check(getattr(InterpreterBuilder, name), index)
        )
    driver.interpret = interpret_kernel
    patch.setattr(compilation, "compile_kernel", serialize_kernel)
    patch.setattr(compilation, "get_compiler_version", lambda: "interpreter")


def translate_batches(generator, precision, batches, overrides=()):
    """Return the results and the log. `overrides` holds (dotted name, value) pairs."""
    from i2i.runtime.engines.nvidia.triton_engine import TritonEngine

    handler, logger = logging.handlers.BufferingHandler(100), logging.getLogger("i2i")
    logger.setLevel(logging.INFO)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(logger, "handlers", [handler])
        for name, value in overrides:
            patch.setattr(name, value)
        engine = TritonEngine(generator, precision)
        return [engine(batch) for batch in batches], [r.getMessage() for r in handler.buffer]


def open_by_name(model):
    from i2i import Translator
    from i2i.runtime.engines import registry

    assert registry.PROBE_SIZES
    registry.PROBE_SIZES = [(9, 7)]  # the interpreter is slow
    translator = Translator(model, "triton")
    return translator.engine, translator.precision, "torch" in sys.modules


def compute_norm_with_gradients(x, gain, bias, negative_slope, gradient):
    import torch

    from i2i.network.norm_kernels import FusedInstanceNorm

    inputs = [torch.tensor(array, requires_grad=True) for array in (x, gain, bias)]
    result = FusedInstanceNorm.apply(*inputs, negative_slope)
    gradients = torch.autograd.grad(result, inputs, torch.tensor(gradient))
    return [tensor.detach().numpy() for tensor in (result, *gradients)]


def compile_kernels(kernel_specs, capability):
    """Return each kernel's binary, and cuobjdump's report of its resources."""
    import triton

    from i2i.compiler.triton.compilation import compile_kernel

    results = []
    for kernel in kernel_specs:
        binary = compile_kernel(kernel, capability)
        with tempfile.NamedTemporaryFile() as file:
            file.write(binary.cubin)
            file.flush()
            command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
            results.append((vars(binary), subprocess.check_output(command, text=True)))
    return results
