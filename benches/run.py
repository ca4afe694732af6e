"""Time every function and command of pthrs beside its fastest peer, and print the worst first.

    python benches/run.py [--folder DIR] [WORD ...]

It needs Linux, PyTorch and `pip install ".[dtypes,remote,dask]" --group bench`. The remote rows
need `nginx` and SeaweedFS's `weed` on PATH. A row that cannot run is listed with its error.
"""

import argparse
import compileall
import gc
import json
import math
import os
import sys
import tempfile
import time
import warnings
from importlib.metadata import version
from pathlib import Path

from inputs import Workspace
from measure import Failure
from rows import inspecting, loading, models, remote, scaling, slicing, writing

import pthrs

GROUPS = [loading, slicing, models, writing, inspecting, remote, scaling]
PEERS = ["numpy", "torch", "safetensors", "ztensor"]
# For each kind of row, the heading of each of its figures.
COLUMNS = {
    "Race": {
        "ms": "ms",
        "peer": "Peer",
        "peer_ms": "Its ms",
        "ratio": "Times as fast",
        "target": "Target",
    },
    "Tenfold": {"ms": "Larger, ms", "time_growth": "Time, x", "memory_growth": "Memory, x"},
    "Peak": {"mib": "MiB beyond the result", "limit": "Limit"},
    "Failure": {"error": "Error"},
}


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("words", nargs="*", help="run the rows whose group or title holds one")
    parser.add_argument("--folder", type=Path, help="keep the inputs (8 GB) here between runs")
    parser.add_argument("--small", action="store_true", help="use inputs of a tenth the size")
    parser.add_argument("--seconds", type=float, default=0.5, help="least time to spend on a row")
    parser.add_argument("--list", action="store_true", help="print the rows' titles, and stop")
    parser.add_argument("--json", type=Path, help="also write the figures to this file")
    parser.add_argument("--against", type=Path, help="compare with the --json of an earlier run")
    parser.add_argument("--chart", type=Path, help="also draw the main rows into this file")
    return parser.parse_args()


def chosen_rows(words):
    return [
        row
        for group in GROUPS
        for row in group.ROWS
        if not words or any(word in f"{group.__name__} {row.title}" for word in words)
    ]


def measured(row, workspace):
    """Return a row's figures, or its error. `margin` is under 1 where it misses its target."""
    start = time.perf_counter()
    try:
        figures = {"kind": type(row).__name__, **row.measure(workspace)}
    except (Failure, OSError) as error:
        figures = {"kind": "Failure", "error": str(error).splitlines()[0], "margin": 0}
    print(f"{time.perf_counter() - start:5.1f} s  {row.title}", file=sys.stderr)
    return {"title": row.title, **figures}


def cell(value):
    if isinstance(value, float):
        return f"{value:.0f}" if value >= 100 else f"{value:.3g}"
    return "" if value is None else str(value)


def print_tables(measurements, earlier):
    """Print a table for each kind of row, from the furthest short of its target."""
    earlier_ms = {each["title"]: each["ms"] for each in earlier if "ms" in each}
    worst_first = sorted(measurements, key=lambda each: each["margin"] or math.inf)
    for kind, columns in COLUMNS.items():
        rows = [each for each in worst_first if each["kind"] == kind]
        if not rows:
            continue
        if earlier and "ms" in columns:
            columns = columns | {"speedup": "Times as fast as before"}
        print(f"\n| Work | {' | '.join(columns.values())} | |")
        print("|---" * (len(columns) + 2) + "|")
        for row in rows:
            if "ms" in row and row["title"] in earlier_ms:
                row = row | {"speedup": earlier_ms[row["title"]] / row["ms"]}
            cells = [cell(row.get(key)) for key in columns]
            verdict = "short" if row["margin"] and row["margin"] < 1 else ""
            print(f"| {row['title']} | {' | '.join(cells)} | {verdict} |")


def draw_chart(measurements, destination):
    import matplotlib.pyplot as plt

    charted = {row.title for row in chosen_rows([]) if getattr(row, "charted", False)}
    ratios = {
        f"{each['title']}\nbeside {each['peer']}": each["ratio"]
        for each in measurements
        if each["title"] in charted and "ratio" in each
    }
    plt.rcParams["svg.fonttype"] = "none"
    figure, axes = plt.subplots(figsize=(8, 0.5 * len(ratios) + 1), layout="constrained")
    bars = axes.barh(list(ratios), list(ratios.values()), color="#3a7ca5", log=True)
    axes.bar_label(bars, fmt="%.1f", padding=3)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xticks([1, 3, 10, 30, 100], ["1", "3", "10", "30", "100"])
    axes.set(xlabel="times as fast as the peer", xlim=(0.5, 2 * max(ratios.values())))
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(destination, metadata={"Date": None})


def main():
    arguments = parse_arguments()
    rows = chosen_rows(arguments.words)
    if arguments.list:
        print(*(row.title for row in rows), sep="\n")
        return
    earlier = json.loads(arguments.against.read_text()) if arguments.against else []

    os.environ.update(AWS_EC2_METADATA_DISABLED="true", HF_HUB_OFFLINE="1", DS_ACCELERATOR="cpu")
    os.environ["no_proxy"] = "127.0.0.1"
    warnings.simplefilter("ignore")
    compileall.compile_dir(Path(pthrs.__file__).parent, quiet=1)  # As installing does.
    # Otherwise each collection would spend 80 ms on the objects that importing torch made.
    gc.freeze()
    print(f"{pthrs.build_info()}; " + ", ".join(f"{name} {version(name)}" for name in PEERS))
    sys.stdout.flush()

    with tempfile.TemporaryDirectory() as scratch:
        folder = (arguments.folder or Path(scratch)).resolve()
        with Workspace(folder, 10 if arguments.small else 1, arguments.seconds) as workspace:
            measurements = [measured(row, workspace) for row in rows]
    print_tables(measurements, earlier)
    if arguments.json:
        arguments.json.write_text(json.dumps(measurements, indent=1))
    if arguments.chart:
        draw_chart(measurements, arguments.chart)


if __name__ == "__main__":
    main()
