"""i2i-bench."""

import json

import pytest
import typer
from cli_runner import call_cli
from support import GRAPH_ENGINE, assert_cli_error, needs_fused

from i2i.cli.bench import app


def test_bench_keeps_its_option_names():
    parameters = typer.main.get_command(app).params
    actual = {option for parameter in parameters for option in parameter.opts}
    expected = "--model -m --size --engine --list --precision --threads --range --layout --seconds"
    assert actual - {"--install-completion", "--show-completion"} == {
        *expected.split(),
        "--json",
        "--version",
    }


@needs_fused
def test_bench_reports_every_usable_engine():
    report = json.loads(
        call_cli("bench", "--size", "48x32", "--seconds", 0, "--json", check=True).stdout
    )
    assert " ".join(report) == "model width height precision threads engines unavailable"
    assert (report["width"], report["height"]) == (48, 32)
    assert [row["engine"] for row in report["engines"]] == ["fused", GRAPH_ENGINE]
    for row in report["engines"]:
        assert (
            " ".join(row)
            == "engine latency_p50_ms latency_p95_ms fps peak_memory_mb startup_ms calls"
        )
        assert 0 < row["latency_p50_ms"] <= row["latency_p95_ms"]
        assert row["fps"] > 0 and row["peak_memory_mb"] > 10 and row["startup_ms"] > 0


def test_bench_list_gives_cause_and_remedy():
    report = json.loads(call_cli("bench", "--list", "--json", check=True).stdout)
    assert report.keys() == {"usable", "unavailable"}
    assert GRAPH_ENGINE in report["usable"]
    for engine in ("tensorrt", "triton", "cuda"):
        assert "needs an NVIDIA GPU, and none is found; install" in report["unavailable"][engine]


def test_bench_rejects_unsupported_precision():
    assert_cli_error(
        call_cli("bench", "--precision", "fp16"), "no engine here runs cartoon in fp16"
    )


def test_bench_times_only_named_engine():
    table = call_cli("bench", "--size", "8x8", "--seconds", 0, "--engine", GRAPH_ENGINE, check=True)
    assert [line.split()[0] for line in table.stdout.splitlines()[1:]] == ["engine", GRAPH_ENGINE]


@pytest.mark.parametrize("size", ["640", "0x5", "99999x99999"])
def test_bench_rejects_invalid_size(size):
    assert_cli_error(call_cli("bench", "--size", size), size)
