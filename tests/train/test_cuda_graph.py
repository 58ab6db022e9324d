"""Every method's step under a CUDA graph's rules, emulated on the CPU."""

from contextlib import closing

import pytest
import torch
from fake_cuda_graph import CpuGraphRecorder, HostAccessError
from training_support import CONFIGURATIONS, get_configuration_id, make_small_config

from i2i.network import winograd
from i2i.train.cuda_graph import GraphedStep
from i2i.train.data import CropSampler, generate_batches
from i2i.train.methods import METHODS
from i2i.train.trainer import Trainer

CPU = torch.device("cpu")
STEP_COUNT = 10


def run_steps(data, directory, config, recorder=None):
    """Return each step's losses, and the final state."""
    trainer = Trainer.start([data], directory, {**config, "steps": STEP_COUNT}, CPU)
    trainer.graphed_step = recorder and GraphedStep(recorder)
    sampler = CropSampler(trainer.domains, trainer.config)
    with closing(generate_batches(sampler, 0, CPU)) as batches:
        losses = [trainer.train_step(*next(batches)) for _ in range(STEP_COUNT)]
    return losses, trainer.method.state_dict()


@pytest.mark.parametrize("config", CONFIGURATIONS, ids=get_configuration_id)
def test_step_reads_nothing_on_host_and_replays_exactly(
    config, tmp_path, data, features_path, caplog, monkeypatch
):
    # CUDA has no Winograd kernels, and the recorder cannot see them.
    monkeypatch.setattr(winograd, "_get_parallel_function", lambda: None)
    config, recorder = make_small_config(config, features_path), CpuGraphRecorder()
    if "leak_share" in METHODS[config["method"]].config_type.list_setting_names():
        # Two phases that are each long enough to replay.
        config |= {"leak_share": 0.5, "cycle_start": 0.5}
    actual = run_steps(data, tmp_path, config, recorder)
    assert "cannot capture" not in caplog.text and recorder.capture_count >= 1
    torch.testing.assert_close(actual, run_steps(data, tmp_path, config), rtol=0, atol=0)


@pytest.mark.parametrize(
    "access",
    [
        lambda x: x.sum().item(),
        lambda x: bool(x.sum() > 0),
        lambda x: x.tolist(),
        lambda x: x[x > 0],
        lambda x: x.nonzero(),
        lambda x: x.add(x, alpha=x.sum()),
        lambda x: x + torch.tensor([1.0, 2.0]),
        lambda x: x + torch.rand(2).to(x.device),
    ],
)
def test_recorder_detects_host_access(access):
    x = torch.ones(2)
    with pytest.raises(HostAccessError):
        CpuGraphRecorder().capture(lambda: access(x))


def test_graphed_step_freezes_python_values_until_phase_changes():
    graphed_step, x = GraphedStep(CpuGraphRecorder()), torch.ones(())
    actual = [
        graphed_step(lambda a, b, n=n: {"sum": a + b + n}, x * n, x, n >= 5)["sum"].item()
        for n in range(6)
    ]
    assert actual == [1, 3, 5, 3 + 1 + 2, 4 + 1 + 2, 11]


def test_graphed_step_warns_once_and_runs_eagerly_if_capture_fails(caplog):
    graphed_step, x = GraphedStep(CpuGraphRecorder()), torch.ones(())
    actual = [
        graphed_step(lambda a, b: {"sum": a + b.item()}, x, x * n, n >= 4)["sum"].item()
        for n in range(8)
    ]
    assert actual == list(range(1, 9))
    assert caplog.text.count("cannot capture the training step") == 1
