"""Two processes on loopback, started by torchrun."""

import json
import subprocess
import sys

import pytest
from support import build_cli_command

from i2i.network.checkpoint import load_checkpoint

# i2i-train, which then writes digests of this rank's last batch and its state.
REPORTING_SCRIPT = """
import atexit, hashlib, json, os, pathlib
from i2i.cli.train import main
from i2i.train.methods import one_gan
from i2i.train.trainer import Trainer

rank, report = int(os.environ["RANK"]), {"gates": []}
train_step, compute_critic_loss = Trainer.train_step, one_gan.compute_critic_loss

def hash_tensors(*tensors):
    return hashlib.sha256(b"".join(t.contiguous().numpy().tobytes() for t in tensors)).hexdigest()

def train_and_report(trainer, a, b):
    # Alone, rank 0 would always open the gate and rank 1 never. The mean's sign alternates.
    offset = (-100, 300 if trainer.step % 2 else 10)[rank]
    one_gan.compute_critic_loss = lambda *arguments: compute_critic_loss(*arguments) + offset
    losses = train_step(trainer, a, b)
    report["gates"].append(float(losses.get("gate", -1)))
    report["images"] = hash_tensors(a, b)
    report["state"] = hash_tensors(*trainer.method.state_dict().values())
    return losses

Trainer.train_step = train_and_report

@atexit.register
def write_report():
    report["threads"] = [t.read_text() for t in pathlib.Path("/proc/self/task").glob("*/comm")]
    pathlib.Path(f"rank{rank}.json").write_text(json.dumps(report))

main()
"""


def run_torchrun(directory, *arguments):
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    command += ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0"]
    command += ["--local-addr", "127.0.0.1", *map(str, arguments)]
    result = subprocess.run(command, cwd=directory, capture_output=True, text=True, timeout=240)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize(
    ("options", "expected_gates"),
    [
        (("--method", "one-gan"), [1, 0, 1, 0]),
        (("--preset", "paper", "--set", "critic_width=4"), [-1] * 4),
    ],
)
def test_ranks_train_on_different_images_and_keep_equal_state(
    tmp_path, data, options, expected_gates, monkeypatch
):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    (tmp_path / "report.py").write_text(REPORTING_SCRIPT)
    run_torchrun(tmp_path, "report.py", data, "--out", "run", "--width", 4, "--steps", 4, *options)
    first, second = (json.loads((tmp_path / f"rank{rank}.json").read_text()) for rank in (0, 1))
    assert first["images"] != second["images"]
    assert first["state"] == second["state"]
    assert first["gates"] == second["gates"] == expected_gates
    assert "gloo" not in str(first["threads"] + second["threads"])  # they would abort the exit
    assert [path.name for path in (tmp_path / "run").glob("*.pt")] == ["ckpt.pt"]
    assert len(list((tmp_path / "run/logs").iterdir())) == 1
    if "one-gan" in options:
        # The documented command, with a length on which the ranks' clocks would disagree.
        seconds = load_checkpoint(tmp_path / "run/ckpt.pt")["seconds"] + 1
        command = build_cli_command("train", "--resume", "run", "--minutes", seconds / 60)
        run_torchrun(tmp_path, "--no-python", *command)
        assert load_checkpoint(tmp_path / "run/ckpt.pt")["seconds"] > seconds - 1e-9
