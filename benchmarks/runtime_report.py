"""The cells of race.py as Markdown tables, a CSV file and a chart."""

import csv
import math
import sys
from pathlib import Path

from common import print_header, print_row

from i2i.cli.common import parse_size

CELL_KEYS = ("model", "size", "batch", "threads", "avx2")
CSV_COLUMNS = {
    "fused": "fused_ms",
    "torch.compile": "torch_compile_ms",
    "ncnn": "ncnn_ms",
    "MNN": "mnn_ms",
    "ONNX Runtime": "onnxruntime_ms",
    "OpenVINO": "openvino_ms",
}
RUNTIME_NAMES = tuple(CSV_COLUMNS)


def get_best_latencies_ms(cell: dict, precision: str) -> dict[str, float]:
    """Return the latency of each runtime's fastest variant."""
    return {name: min(variants.values()) for name, variants in cell["times"][precision].items()}


def compute_speedup(cell: dict, precision: str = "fp32", baseline_precision: str = "fp32") -> float:
    baselines_ms = get_best_latencies_ms(cell, baseline_precision)
    del baselines_ms["fused"]
    return min(baselines_ms.values()) / get_best_latencies_ms(cell, precision)["fused"]


def compute_peak_fraction(cell: dict, cells: list[dict]) -> float:
    """Return the fused engine's fp32 multiply-add rate as a fraction of the CPU's peak."""
    peak_gmacs = max(  # noise can only lower a measured peak
        other["peak_gmacs"]
        for other in cells
        if (other["threads"], other["avx2"]) == (cell["threads"], cell["avx2"])
    )
    return 1000 * cell["gmacs"] / get_best_latencies_ms(cell, "fp32")["fused"] / peak_gmacs


def count_pixels(size: str) -> int:
    return math.prod(parse_size(size))


def list_models(cells: list[dict]) -> list[str]:
    return list(dict.fromkeys(cell["model"] for cell in cells))


def sort_cells(cells: list[dict]) -> list[dict]:
    """Of cells with the same CELL_KEYS, only the last is kept."""
    models = list_models(cells)

    def get_sort_key(cell: dict) -> tuple:
        settings = (cell["avx2"], -cell["threads"], cell["batch"])
        return models.index(cell["model"]), *settings, count_pixels(cell["size"]), cell["size"]

    return sorted({get_sort_key(cell): cell for cell in cells}.values(), key=get_sort_key)


def describe_case(cell: dict) -> str:
    """Return the size, and each setting that is not the default."""
    notes = {
        f"batch {cell['batch']}": cell["batch"] > 1,
        "AVX2": cell["avx2"],
        "1 thread": cell["threads"] == 1,
    }
    return ", ".join([cell["size"], *(note for note, applies in notes.items() if applies)])


def format_latencies(cell: dict, precision: str) -> list[str]:
    """Return one string per runtime, with at least three digits. It is empty if not timed."""
    texts = dict.fromkeys(RUNTIME_NAMES, "")
    for name, latency_ms in get_best_latencies_ms(cell, precision).items():
        decimal_count = 2 if latency_ms < 10 else 1 if latency_ms < 100 else 0
        texts[name] = f"{latency_ms:.{decimal_count}f}"
    return list(texts.values())


def print_tables(cells: list[dict]) -> None:
    print_header("Model", "Case", *RUNTIME_NAMES, "Speed-up", "Of peak")
    for cell in cells:
        ratios = (f"{compute_speedup(cell):.2f}x", f"{compute_peak_fraction(cell, cells):.0%}")
        print_row(cell["model"], describe_case(cell), *format_latencies(cell, "fp32"), *ratios)
    print_header("Model", "Case", "Precision", *RUNTIME_NAMES, "Speed-up", "Over fp32 baselines")
    for cell in cells:
        for precision in (name for name in cell["times"] if name != "fp32"):
            speedups = (f"{compute_speedup(cell, precision, p):.2f}x" for p in (precision, "fp32"))
            latencies = format_latencies(cell, precision)
            print_row(cell["model"], describe_case(cell), precision, *latencies, *speedups)


def write_csv(cells: list[dict], path: Path) -> None:
    """Write one row per cell and precision. A value that was not measured is empty."""
    with path.open("w", newline="") as file:
        ratio_columns = ("speedup", "speedup_over_fp32", "peak_fraction")
        columns = [*CELL_KEYS, "precision", *CSV_COLUMNS.values(), *ratio_columns]
        writer = csv.DictWriter(file, columns, lineterminator="\n")
        writer.writeheader()
        for cell in cells:
            for precision in cell["times"]:
                row = {key: cell[key] for key in CELL_KEYS} | {"precision": precision}
                row |= zip(CSV_COLUMNS.values(), format_latencies(cell, precision), strict=True)
                row["speedup"] = f"{compute_speedup(cell, precision, precision):.2f}"
                if precision == "fp32":
                    row["peak_fraction"] = f"{compute_peak_fraction(cell, cells):.2f}"
                else:
                    row["speedup_over_fp32"] = f"{compute_speedup(cell, precision):.2f}"
                writer.writerow(row)


def draw_chart(cells: list[dict], path: Path) -> None:
    """Plot the fp32 speed-ups of the cells with default settings."""
    from matplotlib import colormaps
    from matplotlib.figure import Figure

    cells = [cell for cell in cells if describe_case(cell) == cell["size"]]
    if not cells:
        sys.exit("error: no cell has the settings that --chart plots; use --batch 1 --threads 2")
    models, sizes = list_models(cells), sorted({cell["size"] for cell in cells}, key=count_pixels)
    figure = Figure((9, 3.4), layout="constrained")
    axes, bar_width = figure.subplots(), 0.8 / len(sizes)
    for index, size in enumerate(sizes):
        series = [cell for cell in cells if cell["size"] == size]
        offset = (index - (len(sizes) - 1) / 2) * bar_width
        positions = [models.index(cell["model"]) + offset for cell in series]
        color = colormaps["Blues"]((index + 2) / (len(sizes) + 1))
        axes.bar(positions, [*map(compute_speedup, series)], bar_width, label=size, color=color)
    for speedup, style in ((1, "-"), (1.5, ":"), (2, ":")):
        axes.axhline(speedup, color="gray", linewidth=0.7, linestyle=style)
    axes.set_xticks(range(len(models)), models)
    axes.set_ylabel("Speed-up over the fastest baseline")
    figure.legend(loc="outside upper center", ncols=len(sizes), frameon=False)
    figure.savefig(path, dpi=100)
