"""The timing and reporting code that the benchmarks share."""

import importlib
import json
from pathlib import Path

import pytest

BENCHMARKS_DIRECTORY = Path(__file__).parents[2] / "benchmarks"


@pytest.fixture
def import_benchmark(monkeypatch):
    pytest.importorskip("resource", reason="the benchmarks need a Unix system")
    monkeypatch.syspath_prepend(BENCHMARKS_DIRECTORY)
    return importlib.import_module


@pytest.mark.parametrize(
    ("options", "expected_calls"),
    [({}, "ababababab"), ({"timeout_seconds": 0}, "ababab")],
    ids=["all_rounds", "timeout"],
)
def test_time_interleaved_alternates_candidates(import_benchmark, options, expected_calls):
    calls = []
    candidates = {"a": lambda: calls.append("a"), "b": lambda: calls.append("b")}
    rounds = import_benchmark("timing").time_interleaved(candidates, 5, **options)
    assert "".join(calls) == expected_calls
    assert [len(latencies) for latencies in rounds["a"]] == [1] * expected_calls.count("a")


def test_race_writes_latest_cells_as_csv(import_benchmark, monkeypatch, tmp_path):
    race = import_benchmark("race")
    monkeypatch.setattr(race, "MALLOC_ENVIRONMENT", {})
    key = {"model": "vangogh", "size": "64x48", "batch": 1, "threads": 2, "avx2": False}
    fp32 = {"fused": {"Translator": 2.0}, "OpenVINO": {"fused": 12.0, "unfused": 8.0}}
    int8 = {"fused": {"Translator": 1.0}, "ONNX Runtime": {"fused": 150.0}}
    cells = [
        key | {"times": times, "gmacs": 0.1, "peak_gmacs": 100}
        for times in ({"fp32": int8}, {"fp32": fp32, "int8": int8})
    ]
    results_path, csv_path = tmp_path / "race.jsonl", tmp_path / "race.csv"
    results_path.write_text("".join(f"{json.dumps(cell)}\n" for cell in cells))
    race.main(results_path, ["vangogh"], ["64x48"], [1], [2], csv_path=csv_path)
    assert csv_path.read_text().splitlines() == [
        "model,size,batch,threads,avx2,precision,fused_ms,torch_compile_ms,ncnn_ms,mnn_ms,"
        "onnxruntime_ms,openvino_ms,speedup,speedup_over_fp32,peak_fraction",
        "vangogh,64x48,1,2,False,fp32,2.00,,,,,8.00,4.00,,0.50",
        "vangogh,64x48,1,2,False,int8,1.00,,,,150,,150.00,8.00,",
    ]
