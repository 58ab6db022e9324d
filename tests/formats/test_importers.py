"""Importing third-party checkpoints."""

import argparse
import os
from pathlib import Path

import numpy as np
import pytest
import third_party
import torch
from cli_runner import call_cli
from PIL import Image
from support import (
    ENGINES,
    GRAPH_ENGINE,
    assert_cli_error,
    compute_max_abs_error,
    save_image,
)
from torch import nn

from i2i import ModelError, Translator
from i2i.formats.loading import load_generator, load_model
from i2i.formats.locating import get_model_title
from i2i.formats.torch_archive import read_torch_archive

# The definition, its options, the selector that the file needs, and whether it runs in eval mode.
LAYOUTS = {
    "cyclegan": (third_party.build_resnet, {"blocks": 9}, "", False),
    "old cyclegan": (third_party.build_resnet, {"blocks": 6, "norm": "stale"}, "", False),
    "pix2pix resnet": (
        third_party.build_resnet,
        {"norm": "batch", "dropout": True},
        ":train",
        False,
    ),
    "pix2pix resnet, eval": (
        third_party.build_resnet,
        {"norm": "batch", "dropout": True},
        ":eval",
        True,
    ),
    "tracked instance norm, eval": (third_party.build_resnet, {"norm": "tracked"}, ":eval", True),
    "resnet with no norms": (third_party.build_resnet, {"norm": "none"}, "", False),
    "cut": (third_party.build_resnet, {"blur": (True, True)}, "", False),
    "cut, blurring down only": (third_party.build_resnet, {"blur": (True, False)}, "", False),
    "cut, blurring up only": (third_party.build_resnet, {"blur": (False, True)}, "", False),
    "mobile": (third_party.build_resnet, {"mobile": True, "blocks": 3}, "", True),
    "mobile with batch norm": (
        third_party.build_resnet,
        {"mobile": True, "norm": "batch"},
        "",
        True,
    ),
    "mobile with no norms": (third_party.build_resnet, {"mobile": True, "norm": "none"}, "", True),
    "pix2pix unet": (third_party.build_unet, {"dropout": True}, ":train", False),
    "pix2pix unet, eval": (third_party.build_unet, {}, ":eval", True),
    "cyclegan unet": (third_party.build_unet, {"norm": "instance"}, "", False),
    "unet with no norms": (third_party.build_unet, {"norm": "none"}, "", False),
}


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_import_matches_the_original_network(layout, engine, tmp_path, make_random_image):
    make_network, options, selector, is_eval = LAYOUTS[layout]
    network = third_party.build_randomized(make_network, **options).train(not is_eval)
    pixels = make_random_image(64, 96)
    torch.save(network.state_dict(), path := tmp_path / "latest_net_G.pth")
    translate = Translator(f"{path}{selector}", engine)
    expected = third_party.translate(network, pixels)
    assert expected.std() > 15
    assert compute_max_abs_error(translate(pixels), expected) < 0.6
    for size in [(1, 1), (3, 5), (37, 50)]:
        assert translate(make_random_image(*size)).shape == (*size, 3)


@pytest.mark.parametrize(
    ("make_network", "norm"),
    [
        (third_party.build_resnet, "batch"),
        (third_party.build_resnet, "tracked"),
        (third_party.build_unet, "batch"),
    ],
)
def test_import_asks_for_the_mode_of_running_statistics(make_network, norm, tmp_path):
    torch.save(
        third_party.build_randomized(make_network, norm=norm).state_dict(),
        path := tmp_path / "G.pth",
    )
    with pytest.raises(ModelError, match=r"G\.pth:eval .* or .*G\.pth:train"):
        load_model(path)


@pytest.mark.parametrize(
    ("make_network", "channels"),
    [
        (third_party.build_resnet, (1, 1)),
        (third_party.build_resnet, (1, 3)),
        (third_party.build_unet, 1),
    ],
)
def test_gray_generator_takes_luma_and_returns_rgb(
    make_network, channels, tmp_path, make_random_image
):
    network = third_party.build_randomized(make_network, norm="instance", channels=channels)
    torch.save(network.state_dict(), path := tmp_path / "G.pth")
    pixels = make_random_image(64, 96)
    luma = (pixels @ [[0.299], [0.587], [0.114]]).astype(np.float32)
    expected = np.broadcast_to(third_party.translate(network, luma), pixels.shape)
    assert compute_max_abs_error(Translator(path, GRAPH_ENGINE)(pixels), expected) < 0.6


def add_prefix(prefix, state):
    return {prefix + key: tensor for key, tensor in state.items()}


def make_discriminator_state():
    layers = nn.Sequential(nn.Conv2d(3, 8, 4), nn.LeakyReLU(), nn.Conv2d(8, 1, 4))
    return add_prefix("model.", layers.state_dict())


CONTAINERS = {
    "nested": lambda state: {"epoch": 3, "state_dict": state},
    "nested under model": lambda state: {"model": state, "best": torch.tensor(1.0)},
    "beside objects": lambda state: {"G": state, "args": argparse.Namespace(lr=np.float64(1))},
    "beside a discriminator": lambda state: {"G": state, "D": make_discriminator_state()},
    "in a list": lambda state: [state, 3],
    "compiled": lambda state: add_prefix("_orig_mod.", state),
    "compiled and parallel": lambda state: add_prefix("module._orig_mod.", state),
    "lightning": lambda state: {"state_dict": add_prefix("generator.", state)},
    "parameters": lambda state: {key: nn.Parameter(tensor) for key, tensor in state.items()},
    "profiled": lambda state: {
        **state,
        **dict.fromkeys(("total_ops", "model.total_params"), torch.zeros(1, dtype=torch.float64)),
    },
}


@pytest.mark.parametrize("make_network", [third_party.build_resnet, third_party.build_unet])
@pytest.mark.parametrize("container", CONTAINERS)
def test_import_finds_the_state_dict_in_its_container(container, make_network, tmp_path):
    state = third_party.build_randomized(make_network, norm="instance").state_dict()
    torch.save(state, bare_path := tmp_path / "bare.pth")
    expected = load_model(bare_path).onnx_bytes
    for name, is_zip in (("G.pth.tar", True), ("weights", False)):
        contents = CONTAINERS[container](state)
        torch.save(contents, tmp_path / name, _use_new_zipfile_serialization=is_zip)
        assert load_model(tmp_path / name).onnx_bytes == expected


def test_several_generators_need_a_selector(tmp_path, make_random_image):
    networks = {
        "G_A": third_party.build_randomized(third_party.build_resnet),
        "G_B": third_party.build_randomized(third_party.build_resnet, norm="batch").eval(),
    }
    path, pixels = tmp_path / "both.pt", make_random_image(32, 32)
    torch.save({key: network.state_dict() for key, network in networks.items()}, path)
    for source in (path, f"{path}:G_C"):
        with pytest.raises(ModelError, match=r"both\.pt:G_A or .*both\.pt:G_B$"):
            load_model(source)
    for key, selector in (("G_A", "G_A"), ("G_B", "G_B:eval")):
        actual = Translator(f"{path}:{selector}", GRAPH_ENGINE)(pixels)
        assert compute_max_abs_error(actual, third_party.translate(networks[key], pixels)) < 0.6
    assert get_model_title(f"{path}:G_B:eval") == "both.G_B.eval"


def test_our_models_reject_selectors(model_path):
    for source in (Path(__file__).parent / "2/ckpt.pt", model_path, "vangogh"):
        with pytest.raises(ModelError, match="takes no selector"):
            load_model(f"{source}:eval")


def test_legacy_half_precision_file_exports_and_runs(tmp_path, make_random_image):
    network = third_party.build_randomized(third_party.build_resnet, norm="batch").half().eval()
    pixels = make_random_image(40, 52)
    state = add_prefix("module.", network.state_dict())
    torch.save(state, tmp_path / "G_A.pth", _use_new_zipfile_serialization=False)
    call_cli("export", "onnx", "G_A.pth:eval", "-o", "G_A.onnx", cwd=tmp_path, check=True)
    source = save_image(tmp_path / "in.png", pixels)
    call_cli("run", source, "-o", "out.png", "-m", "G_A.onnx", cwd=tmp_path, check=True)
    expected = third_party.translate(network.float(), pixels)
    assert compute_max_abs_error(Image.open(tmp_path / "out.png"), expected) < 0.6


@pytest.mark.skipif("GAN_COMPRESSION" not in os.environ, reason="GAN_COMPRESSION names no file")
def test_published_gan_compression_checkpoint_matches_its_network(make_random_image):
    path, pixels = Path(os.environ["GAN_COMPRESSION"]), make_random_image(64, 80)
    network = third_party.build_resnet(mobile=True, blocks=9).requires_grad_(False)
    for key, tensor in read_torch_archive(path, torch.from_numpy).items():
        network.get_parameter(key).data = tensor  # its widths were searched, layer by layer
    for module in network.modules():
        if isinstance(module, nn.Conv2d) and module.groups > 1:
            module.groups = len(module.weight)
        elif isinstance(module, nn.InstanceNorm2d):
            module.forward = torch.nn.functional.instance_norm
    assert (
        compute_max_abs_error(Translator(path)(pixels), third_party.translate(network, pixels))
        < 0.6
    )


def make_edited_state(key, tensor):
    state = third_party.build_randomized(third_party.build_resnet).state_dict()
    return {name: value for name, value in {**state, key: tensor}.items() if value is not None}


@pytest.mark.parametrize(
    ("state", "cause"),
    [
        (make_discriminator_state(), "discriminator"),
        (make_edited_state("attention.weight", torch.ones(3)), "attention.weight is unexpected"),
        (make_edited_state("model.4.weight", None), "layout is unknown"),
        (third_party.build_resnet(channels=(1, 2)).state_dict(), r"1 channel\(s\) to 2"),
        (make_edited_state("model.1.weight", torch.ones(6)), "not an i2i checkpoint"),
        (make_edited_state("model.1.weight", torch.full((6, 3, 7, 7), torch.nan)), "not finite"),
        ({}, "not an i2i checkpoint"),
        ([torch.ones(3)], "not an i2i checkpoint"),
    ],
)
def test_unknown_contents_are_rejected(state, cause, tmp_path):
    torch.save(state, path := tmp_path / "net.pth")
    with pytest.raises(ModelError, match=cause) as caught:
        load_generator(path)
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize("is_zip", [True, False])
def test_pickled_module_is_rejected_in_one_line(is_zip, tmp_path):
    path = tmp_path / "net.pth"
    torch.save(nn.Conv2d(3, 3, 1), path, _use_new_zipfile_serialization=is_zip)
    assert_cli_error(call_cli("export", "onnx", path), "more than tensors")
