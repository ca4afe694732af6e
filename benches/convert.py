"""Time `pthrs.convert` beside `cp` and beside torch with safetensors, and measure peak memory.

    python benches/convert.py --size 1GB
    python benches/convert.py --size 10GB --runs 1 --skip torch

Each run is a new process that reads a cached bfloat16 checkpoint and syncs what it writes. Imports
are not timed. The cases take turns, so that a disk's moods fall on all alike. Linux only.
"""

import argparse
import importlib.util
import os
import statistics
import sys
import tempfile
from pathlib import Path

import ml_dtypes
import numpy as np
from measure import SYNC, run_once

import pthrs

WIDTH = 4096
COPY = "cp --reflink=never, sync"


def cases(size):
    """Each case's imports and statement."""

    def convert(name, keywords=""):
        return "from pthrs import MaxShardSize, convert", (
            f"convert(source, out + '/{name}', {keywords})"
        )

    shard = size // 3
    return {
        COPY: (
            "",
            "subprocess.run(['cp', '--reflink=never', source, out + '/a'], check=True)" + SYNC,
        ),
        "pthrs to safetensors": convert("a.safetensors"),
        "pthrs to a torch file": convert("a.pt"),
        "pthrs to shards": convert("a", f"policy=MaxShardSize({shard})"),
        "pthrs to split shards": convert("a", f"policy=MaxShardSize({shard}, split=True)"),
        "pthrs widening to float32": convert("a.safetensors", "dtype='float32'"),
        "torch.load, save_file, sync": (
            "import torch; from safetensors.torch import save_file",
            "save_file(torch.load(source, weights_only=True), out + '/a')" + SYNC,
        ),
    }


def make_source(path, size):
    """A quarter in one embedding, the rest in matrices of up to 32 MiB with their biases."""
    rng = np.random.default_rng(0)
    rows = max(16, size // (2 * WIDTH))

    def tensor(*shape):
        # Each repeats a row of its own, so that making the file takes no memory either.
        row = rng.standard_normal(WIDTH, np.float32).astype(ml_dtypes.bfloat16)
        return np.broadcast_to(row, shape)

    tensors = {"embed.weight": tensor(rows // 4, WIDTH)}
    step = min(WIDTH, rows // 4)
    for layer, start in enumerate(range(rows // 4, rows, step)):
        tensors[f"layers.{layer}.weight"] = tensor(min(step, rows - start), WIDTH)
        tensors[f"layers.{layer}.bias"] = tensor(WIDTH)
    pthrs.save(tensors, path)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--size", default="1GB", help="of the source; needs 3 times that on disk")
    parser.add_argument("--runs", type=int, default=5, help="of each case; the median is shown")
    parser.add_argument("--folder", help="where to write; by default, the temporary folder")
    parser.add_argument("--backend", choices=["rust", "python"])
    parser.add_argument(
        "--skip", action="append", default=[], help="leave out the cases that start with this"
    )
    arguments = parser.parse_args()
    if arguments.backend:
        os.environ["PTHRS_BACKEND"] = arguments.backend
    if not all(map(importlib.util.find_spec, ("torch", "safetensors"))):
        print("torch or safetensors is not installed, so that case is left out", file=sys.stderr)
        arguments.skip.append("torch")
    size = pthrs.MaxShardSize(arguments.size).size
    chosen = {
        name: case
        for name, case in cases(size).items()
        if name == COPY or not name.startswith(tuple(arguments.skip))
    }

    results = {name: [] for name in chosen}
    with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
        source = Path(folder, "source.pt")
        make_source(source, size)
        size = source.stat().st_size
        for _ in range(arguments.runs):
            for name, case in chosen.items():
                results[name].append(run_once(case, source, Path(folder, "out")))

    print(f"{size / 1e9:.2f} GB of bfloat16, median of {arguments.runs}; {pthrs.build_info()}\n")
    print("| Case | Seconds | Range | Source GB/s | Speed beside cp | Peak MiB |")
    print("|---|--:|--:|--:|--:|--:|")
    copying = statistics.median(seconds for seconds, _ in results[COPY])
    for name, runs in results.items():
        times, peaks = zip(*runs, strict=True)
        seconds = statistics.median(times)
        peak = "" if name == COPY else f"{max(peaks) / 2**20:.0f}"
        print(
            f"| {name} | {seconds:.2f} | {min(times):.2f} to {max(times):.2f} "
            f"| {size / seconds / 1e9:.2f} | {copying / seconds:.0%} | {peak} |"
        )


if __name__ == "__main__":
    main()
