import json
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest
import tomlkit
import torch
from cli_runner import call_cli
from PIL import Image
from support import (
    GRAPH_ENGINE,
    assert_cli_error,
    compute_max_abs_error,
    run_cli_without,
    write_domains,
)
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from training_support import (
    CONFIGURATIONS,
    SMALL_SETTINGS,
    get_configuration_id,
    make_small_config,
)

from i2i import Translator
from i2i.errors import TrainingError
from i2i.export.onnx import export_onnx
from i2i.export.sources import load_source
from i2i.network.checkpoint import load_checkpoint
from i2i.network.engine import wrap_network_as_engine
from i2i.train import validation
from i2i.train.config import read_settings
from i2i.train.trainer import Trainer

CPU = torch.device("cpu")

# i2i-train, with a signal during one step. As from a terminal, the workers receive it too.
SIGNAL_SCRIPT = """
import os
from i2i.cli.train import main
from i2i.train.trainer import Trainer

def train_step(trainer, a, b, train_step=Trainer.train_step):
    if trainer.step + 1 == {step}:
        os.killpg(0, {signal_number})
    return train_step(trainer, a, b)

Trainer.train_step = train_step
main()
"""
KILL_WHILE_SAVING_SCRIPT = """
import os, torch
from i2i.cli.train import main
from i2i.train import trainer

torch.save = lambda _, file: (file.write(b"half"), file.flush(), os.kill(os.getpid(), 9))
trainer.SAVE_INTERVAL_SECONDS = 0
main()
"""


@pytest.fixture
def skip_plots(monkeypatch):
    """A plot takes longer than these short runs."""
    monkeypatch.setattr("i2i.train.trainer.plot_history", lambda path, history: None)


def start_small_run(data_directory, run_directory, **overrides):
    settings = {**SMALL_SETTINGS, "features": "none", **overrides}
    return Trainer.start([data_directory], run_directory, settings, CPU)


def assert_checkpoints_equal(actual_directory, expected_directory):
    actual = load_checkpoint(actual_directory / "ckpt.pt")
    expected = load_checkpoint(expected_directory / "ckpt.pt")
    for key in ("step", "generators", "method"):
        torch.testing.assert_close(actual[key], expected[key], rtol=0, atol=0)


def test_default_run_writes_checkpoint_sample_grid_and_plot(checkpoint):
    contents = torch.load(checkpoint)
    assert set(contents) == {
        *("i2i_checkpoint", "layers", "generators", "recipe", "folders"),
        *("step", "seconds", "method", "optimisers", "history", "info"),
    }
    settings = contents["recipe"]
    assert (contents["step"], settings["method"], settings["arch"]) == (8, "shared-d", "edge")
    assert settings["size"] == 40  # small images are not enlarged
    assert Image.open(checkpoint.parent / "samples/0000008.jpg").size == (6 * 40, 4 * 40)
    assert np.asarray(Image.open(checkpoint.parent / "losses.png")).std() > 10
    assert set(json.loads((checkpoint.parent / ".paths.json").read_text())) == {"data", "settings"}


@pytest.mark.usefixtures("skip_plots")
@pytest.mark.parametrize("config", CONFIGURATIONS, ids=get_configuration_id)
def test_method_resumes_exactly_and_exports(
    tmp_path, data, features_path, config, make_random_image
):
    settings = {**make_small_config(config, features_path), "steps": 4}
    Trainer.start([data], tmp_path / "uninterrupted", settings, CPU).train()
    interrupted = Trainer.start([data], tmp_path / "resumed", settings, CPU)
    initial_weights = [weight.clone() for weight in interrupted.ema_generators["a2b"].parameters()]
    interrupted.train(lambda: interrupted.step == 2)
    torch.manual_seed(99)
    resumed = Trainer.resume(tmp_path / "resumed", [], {}, CPU)
    resumed.train()
    assert_checkpoints_equal(tmp_path / "resumed", tmp_path / "uninterrupted")
    assert not all(map(torch.equal, initial_weights, resumed.ema_generators["a2b"].parameters()))

    direction, generator = list(resumed.ema_generators.items())[-1]
    source = load_source(str(resumed.checkpointer.latest_path), direction)
    export_onnx(source, model_path := tmp_path / "model.onnx", "float32", "auto")
    images = make_random_image(2, 32, 32)
    actual = Translator(model_path, GRAPH_ENGINE)(images)
    assert compute_max_abs_error(actual, wrap_network_as_engine(generator)(images)) <= 1


@pytest.mark.usefixtures("skip_plots")
def test_run_resumes_exactly_after_signals_and_kill_while_saving(tmp_path, data):
    options = ("--features", "none", "--width", 4, "--steps", 12, "--set", "batch=1")
    call_cli("train", data, "--out", tmp_path / "uninterrupted", *options, check=True)
    directory = tmp_path / "resumed"
    start = (data / "trainA", data / "trainB", "--out", directory, *options, "--workers", 1)
    for signal_number, step, arguments in [
        (signal.SIGINT, 4, start),
        (signal.SIGHUP, 6, ("--resume", directory)),
        (signal.SIGTERM, 8, ("--resume", directory)),
    ]:
        script = SIGNAL_SCRIPT.format(signal_number=int(signal_number), step=step)
        command = [sys.executable, "-c", script, *map(str, arguments)]
        result = subprocess.run(command, capture_output=True, text=True, start_new_session=True)
        assert result.returncode == 130 and f"saved step {step}; " in result.stderr, result.stderr
        assert "--resume" in result.stderr and "Traceback" not in result.stderr
    command = [sys.executable, "-c", KILL_WHILE_SAVING_SCRIPT, "--resume", directory]
    assert subprocess.run(command).returncode == -signal.SIGKILL
    assert list(directory.glob(".partial*"))
    call_cli("train", "--resume", directory, check=True)
    assert_checkpoints_equal(directory, tmp_path / "uninterrupted")
    assert not list(directory.glob(".partial*"))


@pytest.mark.usefixtures("skip_plots")
def test_validation_uses_separate_images_and_selects_best_checkpoint(
    tmp_path, make_random_image, monkeypatch
):
    monkeypatch.setattr("i2i.train.trainer.MIN_VALIDATION_INTERVAL_STEPS", 1)
    write_domains(tmp_path, make_random_image(30, 32, 32), make_random_image(30, 32, 32) // 2)
    directory = tmp_path / "run"
    trainer = start_small_run(tmp_path, directory, steps=24, generator_rate=0.1, judge="random")
    for validation_set, training_set in zip(
        trainer.validation_domains, trainer.domains, strict=True
    ):
        assert (len(validation_set), len(training_set)) == (3, 27)
        assert len({*validation_set.paths, *training_set.paths}) == 30
    trainer.train(lambda: trainer.step == 10)
    trainer = Trainer.resume(directory, [], {}, CPU)
    trainer.train()
    key = "validation/kid"
    scores = {step: metrics[key] for step, _, metrics in trainer.history if key in metrics}
    assert list(scores) == list(range(3, 25, 3))
    assert load_checkpoint(directory / "best.pt")["step"] == min(scores, key=scores.get) < 24
    events = EventAccumulator(str(directory / "logs")).Reload()
    assert {event.step: event.value for event in events.Scalars(key)} == pytest.approx(scores)
    assert events.Scalars("loss/critic")[-1].step == 24


@pytest.mark.usefixtures("skip_plots")
def test_run_without_inception_writes_no_best_checkpoint(
    tmp_path, make_random_image, monkeypatch, caplog
):
    monkeypatch.setattr("i2i.evaluate.feature_extractors.find_weights", lambda _: tmp_path / "none")
    write_domains(tmp_path, make_random_image(20, 32, 32), make_random_image(20, 32, 32))
    start_small_run(tmp_path, tmp_path / "run", steps=2).train()
    assert [path.name for path in (tmp_path / "run").glob("*.pt")] == ["ckpt.pt"]
    assert "not validated" in caplog.text


@pytest.mark.usefixtures("skip_plots")
def test_second_run_in_same_directory_is_rejected(tmp_path, data):
    first, second = (start_small_run(data, tmp_path, steps=2, seed=seed) for seed in (1, 2))

    def assert_second_run_fails():
        with pytest.raises(TrainingError, match="another i2i-train"):
            second.train()
        return False

    first.train(assert_second_run_fails)
    assert_second_run_fails()  # the lock is free, but the checkpoint is new
    assert load_checkpoint(tmp_path / "ckpt.pt")["recipe"]["seed"] == 1


def test_checkpoint_holds_no_directory_and_resumes_when_given_them(
    checkpoint, data, features_path, tmp_path
):
    assert str(data.parent).encode() not in checkpoint.read_bytes()
    shutil.copy(checkpoint, tmp_path)
    with pytest.raises(TrainingError, match="give DATA"):
        Trainer.resume(tmp_path, [], {}, CPU)
    assert Trainer.resume(tmp_path, [data], {"features": str(features_path)}, CPU).progress == 1
    (tmp_path / ".paths.json").write_text("{}")
    with pytest.raises(TrainingError, match=r"paths\.json is corrupt"):
        Trainer.resume(tmp_path, [data], {}, CPU)


@pytest.mark.usefixtures("skip_plots")
def test_history_does_not_depend_on_loss_read_interval(tmp_path, data, monkeypatch):
    monkeypatch.setattr("i2i.train.metrics_logger.STEPS_PER_ENTRY", 4)
    histories = []
    for seconds in (0, 1000):
        monkeypatch.setattr("i2i.train.trainer.READ_INTERVAL_SECONDS", seconds)
        trainer = start_small_run(data, tmp_path / str(seconds), steps=9)
        trainer.train()
        histories.append({step: metrics for step, _, metrics in trainer.history})
    assert histories[0] == histories[1] and list(histories[0]) == [4, 8, 9]


@pytest.mark.usefixtures("skip_plots")
def test_config_file_sets_run_and_resolved_settings_reproduce_it(tmp_path, data):
    text = 'method = "one-gan"\r\nwidth = 4\r\nbatch = 2\r\nminutes = 9\r\nsimilarity_weight = 1'
    (config_path := tmp_path / "my.toml").write_text(text, "utf-8-sig")
    arguments = ("train", data, "--config", config_path, "--out")
    call_cli(*arguments, tmp_path / "first", "--steps", 3, check=True)
    resolved_path = tmp_path / "first/recipe.toml"
    stored = load_checkpoint(tmp_path / "first/ckpt.pt")["recipe"]
    assert tomlkit.parse(resolved_path.read_text()).items() <= stored.items()
    assert (stored["width"], stored["steps"], stored["minutes"]) == (4, 3, None)
    Trainer.start([data], tmp_path / "second", read_settings(resolved_path), CPU).train()
    assert_checkpoints_equal(tmp_path / "second", tmp_path / "first")
    assert Image.open(tmp_path / "first/samples/0000003.jpg").height == 3 * 40  # with a heat map
    config_path.write_text("width: 4")
    assert_cli_error(call_cli(*arguments, tmp_path / "third"), "line 1")


@pytest.mark.parametrize(
    ("engine", "expected"),
    [
        (lambda x: 255 - x // 2, "inverts brightness"),
        (lambda x: x[:1].repeat(len(x), 0), "one image"),
        (lambda x: x[..., ::-1] // 2 + 100, None),
    ],
)
def test_sample_grid_warns_once_about_collapse_or_inversion(
    engine, expected, tmp_path, data, monkeypatch, caplog
):
    monkeypatch.setattr(validation, "wrap_network_as_engine", lambda generator: engine)
    trainer = Trainer.start([data], tmp_path, {**SMALL_SETTINGS, "method": "one-gan"}, CPU)
    writer = validation.SampleGridWriter(
        trainer.ema_generators, trainer.domains, 32, trainer.config
    )
    for step in (100, 101):
        writer.write_grid(tmp_path / "grid.jpg", step, trainer.method)
    assert [expected in message for message in caplog.messages] == ([True] if expected else [])


@pytest.mark.usefixtures("skip_plots")
def test_divergence_keeps_last_finite_checkpoint(tmp_path, data):
    trainer = start_small_run(data, tmp_path, steps=9)
    trainer.train(lambda: trainer.step == 2)
    trainer.method.a_to_b.blocks[0].bias.data.fill_(torch.nan)
    with pytest.raises(TrainingError, match="diverged"):
        trainer.train()
    assert load_checkpoint(tmp_path / "ckpt.pt")["step"] == 2


def test_train_command_reports_invalid_arguments_in_one_line(tmp_path, data, checkpoint):
    def assert_train_fails(*arguments, cause):
        assert_cli_error(call_cli("train", *arguments), cause)

    directory = tmp_path / "run"
    shutil.copytree(data / "trainA", tmp_path / "trainA")
    assert_train_fails(tmp_path, "--out", directory, cause="no directory")
    (tmp_path / "trainB").mkdir()
    assert_train_fails(tmp_path, "--out", directory, cause="contains no images")
    assert_train_fails(data, cause="--out is missing")
    assert_train_fails(data, "--out", data / "trainA/run", cause="inside the training data")
    assert_train_fails(data, "--out", checkpoint.parent, cause="already holds a run")
    assert_train_fails(data, "--out", directory, "--steps", 1, "--minutes", 1, cause="only one")
    assert_train_fails("--resume", directory, cause="no checkpoint")
    assert_train_fails("--resume", checkpoint.parent, "--width", 4, cause="cannot change width")
    assert_cli_error(run_cli_without(["torch"], "train", data, "--out", directory), "'train' extra")
    assert not directory.exists()


@pytest.mark.parametrize("name", ["best.pt", "losses.png", "recipe.toml", "samples/0000008.jpg"])
def test_new_run_overwrites_no_file(tmp_path, data, name):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("a user's file")
    with pytest.raises(TrainingError, match="would overwrite"):
        Trainer.start([data], tmp_path, {"method": "one-gan"}, CPU)


def test_offline_error_suggests_weights_file(tmp_path, data, monkeypatch):
    # The hub reads its environment variables on import, which may precede the tests' setup.
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    result = call_cli("train", data, "--out", tmp_path)
    download_line, error_line = result.stderr.splitlines()
    assert result.returncode == 1 and download_line.startswith("downloading")
    assert error_line.startswith("error: ") and "; give --features" in error_line
