"""The parity check of engines and exports."""

import numpy as np
import pytest
import third_party
import torch

from i2i import EngineError, ModelError
from i2i.export.onnx import export_onnx
from i2i.export.quantization import PrecisionOptions
from i2i.export.sources import load_source
from i2i.formats.loading import load_model
from i2i.runtime.parity import (
    PROBE_SIZES,
    check_engine,
    check_fp32_export,
    check_quantized_export,
    compute_psnr_db,
    open_reference,
)


@pytest.fixture(scope="module")
def mobile_network():
    """Its instance norms have no shift, so a flat frame leaves them only rounding errors."""
    return third_party.build_randomized(third_party.build_resnet, mobile=True, blocks=4, width=8)


@pytest.fixture(scope="module")
def mobile_path(mobile_network, tmp_path_factory):
    torch.save(mobile_network.state_dict(), path := tmp_path_factory.mktemp("mobile") / "G.pth")
    return str(path)


def test_check_accepts_a_correct_engine_on_an_ill_conditioned_model(mobile_network, mobile_path):
    def translate_in_torch(batch):
        outputs = (third_party.translate(mobile_network, image) for image in batch)
        return np.stack([image + 0.5 for image in outputs]).astype("u1")

    reference, black = open_reference(load_model(mobile_path)), np.zeros((1, 64, 96, 3), np.uint8)
    assert compute_psnr_db(translate_in_torch(black), reference(black)) < 30
    assert check_engine("torch", translate_in_torch, reference, "fp32", PROBE_SIZES[:1]) > 60


def test_fp16_export_accepts_an_ill_conditioned_model(mobile_path, tmp_path):
    export_onnx(
        load_source(mobile_path), tmp_path / "m.onnx", "float32", "auto", PrecisionOptions("fp16")
    )
    assert load_model(tmp_path / "m.onnx").precision == "fp16"


def test_check_rejects_a_wrong_engine_on_an_ill_conditioned_model(mobile_path):
    reference = open_reference(load_model(mobile_path))
    with pytest.raises(EngineError, match="a photo"):
        check_engine("wrong", lambda batch: reference(batch) ^ 4, reference, "fp32", PROBE_SIZES)


@pytest.mark.parametrize(("value", "label"), [(0, "black"), (255, "white")])
def test_check_rejects_an_error_on_a_flat_frame_where_the_model_is_stable(value, label):
    reference = open_reference(load_model("vangogh"))

    def translate_with_fault(batch):
        is_affected = (batch == value).all((1, 2, 3), keepdims=True)
        return reference(batch) ^ np.uint8(4) * is_affected

    with pytest.raises(EngineError, match=f"a {label} frame"):
        check_engine("wrong", translate_with_fault, reference, "fp16", PROBE_SIZES)


def test_fp32_export_check_allows_one_level_only():
    assert check_fp32_export(lambda batch: batch ^ 1, np.copy) == 1
    with pytest.raises(ModelError, match="photos of 256x256: it differs by 2 levels"):
        check_fp32_export(lambda batch: batch ^ 2, np.copy)


def test_quantized_export_check_applies_threshold_to_images_and_flat_frames(make_random_image):
    def corrupt_flat_frames(batch):
        return batch ^ np.uint8(8) * (np.ptp(batch, (1, 2, 3), keepdims=True) == 0)

    images = make_random_image(2, 8, 12)
    actual = check_quantized_export(lambda batch: batch ^ 1, np.copy, images, "fp16", 40)
    assert actual == pytest.approx(20 * np.log10(255))
    for engine, label in ((lambda batch: batch ^ 8, "images"), (corrupt_flat_frames, "frames")):
        with pytest.raises(ModelError, match=f"{label} of 12x8: its PSNR is 30.1 dB, below 40"):
            check_quantized_export(engine, np.copy, images, "fp16", 40)
