"""The JIT in each precision that this CPU has. It is small, because .ci/aarch64 emulates it."""

import os

import numpy as np
import pytest
import reference
from guard_pages import GuardedRunner
from random_models import make_random_generator

from i2i import EngineError, Translator
from i2i.compiler.cpu.targets import detect_host_target
from i2i.formats.onnx_builder import build_model
from i2i.model.layers import Layer
from i2i.runtime.engines.fused import calibration

LAYERS = [
    Layer(3, 16, stride=2, signed=True, padding="reflect", activation="selu"),
    Layer(16, 16, norm=False, activation="relu", add=1),
    Layer(16, 24, separable=True, stride=2, norm=False, activation="leaky"),
    Layer(24, 16, kernel=4, transposed=True, norm=False, join=1),
    Layer(32, 3, kernel=4, transposed=True, norm=False, activation="tanh"),
]
MAX_ERRORS = {"fp32": 0.6, "bf16": 1.5, "fp16": 1.5, "int8": 8}
IMAGE = np.random.default_rng(0).integers(0, 256, (37, 50, 3), np.uint8)


def test_detected_precisions_are_those_that_the_engine_accepts():
    precisions = detect_host_target().precisions
    assert precisions == tuple(os.environ.get("EXPECTED_PRECISIONS", "").split() or precisions)
    model = build_model("test", make_random_generator(LAYERS))
    for precision in MAX_ERRORS.keys() - precisions:
        with pytest.raises(EngineError, match=precision):
            Translator(model, "fused", precision)


def test_auto_selects_the_fused_engine_and_matches_reference():
    model = build_model("test", make_random_generator(LAYERS))
    translator = Translator(model, threads=3)
    assert translator.engine == "fused"
    assert np.abs(translator(IMAGE) - reference.translate(model.generator, IMAGE)).max() < 0.6


@pytest.mark.parametrize("precision", detect_host_target().precisions)
def test_kernels_match_reference(precision, monkeypatch):
    monkeypatch.setattr(calibration, "generate_images", lambda: [np.resize(IMAGE, (256, 256, 3))])
    generator = make_random_generator(LAYERS)
    actual = GuardedRunner(generator, precision=precision).run(IMAGE[None])[0]
    assert np.abs(actual - reference.translate(generator, IMAGE)).max() < MAX_ERRORS[precision]
