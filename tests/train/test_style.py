from contextlib import closing

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from torch import nn
from training_support import write_random_vgg

from i2i.errors import TrainingError
from i2i.network.engine import wrap_network_as_engine
from i2i.network.pretrained import load_vgg
from i2i.train.data import CropSampler, generate_batches
from i2i.train.methods.style import compute_gram_matrix, compute_shading_loss, shift_images
from i2i.train.trainer import Trainer

CPU = torch.device("cpu")
SIZE = 24
RED, BLUE = np.array([170, 110, 70]), np.array([70, 110, 170])


@pytest.fixture(scope="module")
def vgg_path(tmp_path_factory):
    return write_random_vgg(tmp_path_factory.mktemp("vgg") / "vgg16.pth")


def make_textures(seed, count, color):
    noise = torch.from_numpy(np.random.default_rng(seed).uniform(-45, 45, (count, 1, 4, 4)))
    brightness = F.interpolate(noise, SIZE, mode="bilinear")[:, 0].numpy()
    return (brightness[..., None] + color).astype(np.uint8)


def test_vgg_features_match_torchvision_layout(vgg_path):
    modules, in_channels = [], 3
    for channels in (64, 64, None, 128, 128, None, 256, 256, 256, None, 512):
        if channels:
            modules += [nn.Conv2d(in_channels, channels, 3, padding=1), nn.ReLU()]
            in_channels = channels
        else:
            modules.append(nn.MaxPool2d(2))
    reference = nn.ModuleDict({"features": nn.Sequential(*modules)})
    reference.load_state_dict(torch.load(vgg_path))
    images = torch.rand(1, 3, 24, 17, generator=torch.Generator().manual_seed(0))
    mean, std = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    for actual, end in zip(load_vgg(str(vgg_path))(images), (4, 9, 16, 19), strict=True):
        expected = reference["features"][:end]((images - mean) / std)
        torch.testing.assert_close(actual, expected, atol=1e-3, rtol=0)


def test_load_vgg_rejects_resnet_weights(features_path):
    with pytest.raises(TrainingError, match="cannot load VGG-16 features"):
        load_vgg(str(features_path))


def test_gram_distance_has_value_and_gradient_of_its_definition():
    torch.manual_seed(0)
    features, target = torch.randn(2, 5, 3, 4, requires_grad=True), torch.randn(5, 5)
    definition = torch.einsum("nchw,ndhw->cd", features, features) / (2 * 3 * 4)
    actual, expected = (
        (gram - target - target.T).norm() for gram in (compute_gram_matrix(features), definition)
    )
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(*(torch.autograd.grad(x, features) for x in (actual, expected)))


@pytest.mark.parametrize(("y", "x"), [(0, 0), (-4, 3), (2, -1)])
def test_shift_images_matches_reflection_padding(y, x):
    images = torch.rand(2, 3, 7, 9)
    expected = F.pad(images, [4] * 4, "reflect")[..., 4 - y :, 4 - x :][..., :7, :9]
    assert torch.equal(shift_images(images, torch.tensor([y, x])), expected)


def test_shading_loss_ignores_contrast_and_penalizes_inversion():
    images = torch.rand(2, 1, 4, 4).round().kron(torch.ones(1, 3, 8, 8))
    assert compute_shading_loss(0.5 * images + 0.5, images) == pytest.approx(0, abs=0.02)
    assert compute_shading_loss(1 - images, images) == pytest.approx(2, abs=0.02)


def test_style_takes_palette_and_keeps_shading(tmp_path, vgg_path):
    (tmp_path / "content").mkdir()
    for index, image in enumerate(make_textures(0, 8, RED)):
        Image.fromarray(image).save(tmp_path / "content" / f"{index}.png")
    Image.fromarray(make_textures(1, 1, BLUE)[0]).save(tmp_path / "style.png")
    settings = {"method": "style", "features": str(vgg_path), "width": 4}
    settings |= {"size": SIZE, "min_zoom": 1, "style_size": 32, "steps": 40, "rate": 0.01}
    data = [tmp_path / "content", tmp_path / "style.png"]
    trainer = Trainer.start(data, tmp_path / "run", settings | {"batch": 1}, CPU)
    with closing(generate_batches(CropSampler(trainer.domains, trainer.config), 0, CPU)) as batches:
        while trainer.progress < 1:
            trainer.train_step(*next(batches))
    inputs = make_textures(2, 8, RED)
    outputs = wrap_network_as_engine(trainer.ema_generators["a2b"])(inputs)
    actual_color = outputs.mean((0, 1, 2))
    assert np.abs(actual_color - BLUE).max() < 35, actual_color
    assert np.corrcoef(inputs.mean(3).ravel(), outputs.mean(3).ravel())[0, 1] > 0.3
