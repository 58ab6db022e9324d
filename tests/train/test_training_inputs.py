"""What a run can start from: single images, videos and existing models."""

from typing import ClassVar

import av
import numpy as np
import pytest
import torch
from cli_runner import call_cli
from support import assert_cli_error, make_random_network, save_image

from i2i.errors import TrainingError
from i2i.formats.onnx_builder import build_model
from i2i.model.architectures import ARCHITECTURES
from i2i.network.checkpoint import build_ema_generator, load_checkpoint
from i2i.train import video_domain
from i2i.train.config import ConvolutionalConfig, read_settings
from i2i.train.data import CropSampler, StreamedCrops, load_resident_crops
from i2i.train.methods import METHODS
from i2i.train.methods.base import B, Method
from i2i.train.optimizers import make_optimizer, step_optimizer
from i2i.train.trainer import Trainer

CPU = torch.device("cpu")


class MeanColorConfig(ConvolutionalConfig):
    @property
    def needs_target_crops(self):
        return False


class MeanColor(Method):
    """Learns the mean value of domain B's first image."""

    config_type = MeanColorConfig
    presets: ClassVar = {"default": {"width": 4, "batch": 2}}

    def __init__(self, config):
        super().__init__()
        self.config, self.generator = config, config.make_generator()

    def get_generators(self):
        return {"a2b": self.generator}

    def make_optimizers(self):
        return {"generators": make_optimizer(self.config, 1e-3, self.generator)}

    def prepare(self, domains):
        self.target = float(domains[B].read_array(0, 8).mean()) / 255

    def step(self, a, b, optimizers, progress):
        loss = (self.generator(a) - self.target).abs().mean()
        step_optimizer(optimizers["generators"], loss)
        return {"color": loss}


@pytest.fixture(autouse=True)
def register_method(monkeypatch):
    monkeypatch.setitem(METHODS, "mean-color", MeanColor)
    monkeypatch.setattr("i2i.train.trainer.plot_history", lambda path, history: None)


def write_video(path, values, codec="ffv1", pixel_format="bgr0"):
    with av.open(path, "w") as container:
        stream = container.add_stream(codec, 25, width=48, height=32, pix_fmt=pixel_format)
        stream.codec_context.gop_size = 5
        for value in values:
            frame = av.VideoFrame.from_ndarray(np.full((32, 48, 3), value, np.uint8))
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def test_one_reference_image_sets_no_size_epoch_or_validation(tmp_path, make_random_image):
    for index in range(30):
        save_image(tmp_path / f"content/{index}.png", make_random_image(32, 40))
    style_path = save_image(tmp_path / "content/style.png", np.full((200, 300, 3), 51, np.uint8))
    settings = {"method": "mean-color", "epochs": 0.2}
    trainer = Trainer.start([tmp_path / "content", style_path], tmp_path / "run", settings, CPU)
    assert list(map(len, trainer.domains + trainer.validation_domains)) == [30, 1, 0, 0]
    assert (trainer.config.size, trainer.method.target) == (32, 0.2)
    sampler = CropSampler(trainer.domains, trainer.config)
    crops = StreamedCrops(sampler)[0]
    assert crops.shape == (1, 2, 32, 32, 3)
    torch.testing.assert_close(load_resident_crops(sampler, CPU, 10**6)[0], crops)
    trainer.train()
    resumed = Trainer.resume(tmp_path / "run", [], {}, CPU)
    assert (resumed.step, resumed.method.target) == (3, 0.2)


def test_video_domain_holds_evenly_spaced_frames(tmp_path, monkeypatch):
    monkeypatch.setattr(video_domain, "MAX_FRAME_COUNT", 8)
    domain = video_domain.open_domain(write_video(tmp_path / "clip.mkv", range(0, 210, 10)))
    actual = [domain.read_array(index, 32) for index in range(len(domain))]
    expected = [np.full((32, 48, 3), value) for value in range(0, 210, 40)]
    np.testing.assert_allclose(actual, expected, atol=1)


def test_long_video_gives_only_keyframes(tmp_path, monkeypatch):
    monkeypatch.setattr(video_domain, "_MAX_FULL_DECODE_SECONDS", 0.1)
    path = write_video(tmp_path / "clip.mp4", range(100, 115), "mpeg4", "yuv420p")
    domain = video_domain.open_domain(path)
    actual = [domain.read_array(index, 32).mean() for index in range(len(domain))]
    with av.open(path) as container:
        expected = [100 + n for n, frame in enumerate(container.decode(video=0)) if frame.key_frame]
    assert len(expected) < 8 and actual == pytest.approx(expected, abs=2)


def test_train_command_takes_video_and_reports_unreadable_files(tmp_path, data):
    video_path, style_path = write_video(tmp_path / "clip.mkv", range(5)), data / "trainB/0.png"
    options = ("--method", "mean-color", "--steps", 1, "--out", tmp_path / "run")
    for name, cause in [("a.mp4", "cannot read"), ("a.txt", "no image suffix")]:
        (tmp_path / name).write_text("neither a video nor an image")
        assert_cli_error(call_cli("train", tmp_path / name, style_path, *options), cause)
    call_cli("train", video_path, style_path, *options, check=True)
    assert load_checkpoint(tmp_path / "run/ckpt.pt")["folders"] == ["clip.mkv", "0.png"]


@pytest.mark.parametrize("method", ["shared-d", "one-gan", "cyclegan"])
def test_init_starts_from_model_and_resumes_without_it(method, tmp_path, data):
    network = make_random_network(ARCHITECTURES["edge-deep"].layers(3))
    model_path = tmp_path / "initial.onnx"
    model_path.write_bytes(build_model("initial", network.fold_weights()).onnx_bytes)
    settings = {"method": method, "init": str(model_path), "steps": 2, "size": 32, "batch": 1}
    settings |= {"critic_width": 4} | ({"features": "none"} if method == "shared-d" else {})
    with pytest.raises(TrainingError, match="width cannot change"):
        Trainer.start([data], tmp_path / "run", {**settings, "width": 5}, CPU)
    trainer, images = (
        Trainer.start([data], tmp_path / "run", settings, CPU),
        torch.rand(1, 3, 32, 32),
    )
    torch.testing.assert_close(trainer.ema_generators["a2b"](images), network(images))
    trainer.train(lambda: True)
    repeated = Trainer.start([data], tmp_path, read_settings(tmp_path / "run/recipe.toml"), CPU)
    repeated.train()
    model_path.unlink()
    resumed = Trainer.resume(tmp_path / "run", [], {}, CPU)
    resumed.train()
    actual, expected = resumed.method.state_dict(), repeated.method.state_dict()
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    assert str(tmp_path).encode() not in (tmp_path / "run/ckpt.pt").read_bytes()


def test_init_takes_both_generators_of_checkpoint(tmp_path, data, checkpoint):
    settings = {"method": "cyclegan", "init": str(checkpoint), "init_direction": "b2a"}
    trainer = Trainer.start([data], tmp_path, settings, CPU)
    for direction, generator in trainer.method.get_generators().items():
        expected = build_ema_generator(load_checkpoint(checkpoint), direction[::-1])
        torch.testing.assert_close(generator.state_dict(), expected.state_dict())
