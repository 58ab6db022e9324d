"""What derives from the table of engines."""

import sys
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import pytest
from support import GRAPH_ENGINE

from i2i import EngineError, Translator
from i2i.formats.models import GeneratorModel
from i2i.runtime.engines import registry
from i2i.runtime.engines.base import EngineSpec, EngineUnavailableError

FP16_PATH = Path(__file__).parents[1] / "formats/3-fp16/model.onnx"
INVERT_SPEC = EngineSpec(
    name="invert",
    module="invert",
    model_types=(GeneratorModel,),
    precisions=("fp32",),
    bit_depths=(8,),
)


@pytest.fixture
def register_engine(monkeypatch):
    """Return a function that lists a spec first. Its module inverts images."""
    module = SimpleNamespace(create_engine=lambda *_: lambda batch: ~batch, __spec__=None)
    monkeypatch.setitem(sys.modules, "i2i.runtime.engines.invert", module)
    return lambda spec: monkeypatch.setattr(
        registry, "ENGINES", {spec.name: spec, **registry.ENGINES}
    )


@pytest.mark.parametrize("name", registry.ENGINES)
def test_spec_names_existing_module(name):
    assert find_spec(f"i2i.runtime.engines.{registry.ENGINES[name].module}")


def test_auto_uses_new_engine_for_its_bit_depths(register_engine, make_random_image):
    image, translate_before = make_random_image(8, 9), Translator()
    register_engine(INVERT_SPEC)
    translate = Translator()
    assert translate.engine == "invert" and (translate(image) == ~image).all()
    image_16_bit = image.astype("u2") * 257
    assert (translate(image_16_bit) == translate_before(image_16_bit)).all()


def test_auto_skips_unavailable_engine(register_engine):
    def require_device(subject):
        raise EngineUnavailableError(f"{subject} needs a device", "connect one")

    register_engine(replace(INVERT_SPEC, check_available=require_device))
    assert Translator().engine != "invert"
    with pytest.raises(EngineError, match="the invert engine needs a device; connect one"):
        Translator(engine="invert")


@pytest.mark.parametrize(
    ("arguments", "expected_cause", "expected_remedy"),
    [
        (("vangogh", "abacus"), "there is no engine 'abacus'", "choose from auto, invert, "),
        (("vangogh", "invert", "int8"), "the invert engine does not run in int8", "use fp32"),
        (
            ("vangogh", GRAPH_ENGINE, "fp16"),
            "does not run an fp32 file in fp16",
            "--precision fp16",
        ),
        ((FP16_PATH, "fused"), "holds fp16 weights, so the fused engine cannot", GRAPH_ENGINE),
        (("vangogh", "native"), "so the native engine cannot run it", "use the invert or "),
    ],
)
def test_errors_derive_from_specs(register_engine, arguments, expected_cause, expected_remedy):
    register_engine(INVERT_SPEC)
    with pytest.raises(EngineError) as caught:
        Translator(*arguments)
    assert expected_cause in caught.value.cause and expected_remedy in caught.value.remedy
