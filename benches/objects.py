"""Time loading, saving and shrinking a training checkpoint beside torch, and measure peak memory.

    python benches/objects.py --size 1GB
    python benches/objects.py --size 10GB --runs 1 --only rewrite --skip torch

The checkpoint has a float32 transformer and Adam's state. Each run is a new process that finds the
file cached and syncs what it writes. Imports are not timed, but count towards the peak. The cases
take turns, so that a disk's moods fall on all alike. Linux only.
"""

import argparse
import os
import statistics
import tempfile
from pathlib import Path

import numpy as np
import torch
from measure import SYNC, run_once

import pthrs

WIDTH, MOST_WORDS = 768, 65_536
#: A weight and its two moments.
BYTES_PER_PARAMETER = 12

LOADED = "import torch; state = torch.load(source)"
SHRINK = """state = torch.load(source)
del state["optimizer"]
for name, tensor in state["model"].items():
    state["model"][name] = tensor.bfloat16()
torch.save(state, out + "/a")"""

#: For each work, each case's setup and statement. The first is the peer.
WORKS = {
    "load": {
        "torch.load": ("import torch", "state = torch.load(source)"),
        "pthrs.torch.load_object": (
            "from pthrs.torch import load_object",
            "state = load_object(source)",
        ),
        "plain two-thread copy": (
            f"sys.path.append({str(Path(__file__).parent)!r}); from measure import plain_read",
            "data = plain_read(source, threads=2)",
        ),
    },
    "save": {
        "torch.save, sync": (LOADED, "torch.save(state, out + '/a')" + SYNC),
        "pthrs.torch.save_object": (
            f"{LOADED}; from pthrs.torch import save_object",
            "save_object(state, out + '/a.pt')",
        ),
        "plain write, sync": (
            "from pathlib import Path; data = Path(source).read_bytes()",
            "Path(out, 'a').write_bytes(data)" + SYNC,
        ),
    },
    "rewrite": {
        "torch.load, edit, torch.save, sync": ("import torch", SHRINK + SYNC),
        "pthrs.rewrite": (
            "from pthrs import rewrite",
            "rewrite(source, out + '/a.pt', drop='optimizer', dtype='bfloat16')",
        ),
    },
}


def transformer(parameters):
    """Without values. A quarter or less is its embedding."""

    def layer():
        return torch.nn.TransformerEncoderLayer(WIDTH, 12, 4 * WIDTH, device="meta")

    each = sum(weight.numel() for weight in layer().parameters())
    count = -(-(parameters - min(parameters // 4, MOST_WORDS * WIDTH)) // each)
    count -= count * each > parameters
    words = max(1, (parameters - count * each) // WIDTH)
    embedding = torch.nn.Embedding(words, WIDTH, device="meta")
    return torch.nn.Sequential(embedding, *(layer() for _ in range(count)))


def make_source(path, size):
    """Each storage is another window on one array, so that making the file takes little memory."""
    model, rng = transformer(size // BYTES_PER_PARAMETER), np.random.default_rng(0)
    slack = 1 << 16
    pool = rng.standard_normal(slack + max(map(torch.numel, model.parameters())), np.float32)

    def like(weight):
        return torch.from_numpy(pool[rng.integers(slack) :][: weight.numel()].reshape(weight.shape))

    weights, optimizer = model.state_dict(), torch.optim.Adam(model.parameters()).state_dict()
    for at, (name, weight) in enumerate(weights.items()):
        weights[name] = like(weight)
        moments = {"exp_avg": like(weight), "exp_avg_sq": like(weight)}
        optimizer["state"][at] = {"step": torch.tensor(1000.0), **moments}
    torch.save({"epoch": 3, "model": weights, "optimizer": optimizer}, path)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--size", default="1GB", help="of the source; needs twice that on disk")
    parser.add_argument("--runs", type=int, default=5, help="of each case; the median is shown")
    parser.add_argument("--folder", help="where to write; by default, the temporary folder")
    parser.add_argument("--backend", choices=["rust", "python"])
    parser.add_argument("--only", action="append", choices=list(WORKS), help="by default, all")
    parser.add_argument(
        "--skip", action="append", default=[], help="leave out the cases that start with this"
    )
    arguments = parser.parse_args()
    if arguments.backend:
        os.environ["PTHRS_BACKEND"] = arguments.backend
    results = {
        (work, name): []
        for work in arguments.only or WORKS
        for name in WORKS[work]
        if not name.startswith(tuple(arguments.skip))
    }
    with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
        source = Path(folder, "source.pt")
        make_source(source, pthrs.MaxShardSize(arguments.size).size)
        size = source.stat().st_size
        for _ in range(arguments.runs):
            for (work, name), runs in results.items():
                runs.append(run_once(WORKS[work][name], source, Path(folder, "out")))

    print(f"{size / 1e9:.2f} GB, median of {arguments.runs}; {pthrs.build_info()}\n")
    print("| Case | Seconds | Range | Speed beside torch | Peak MiB |")
    print("|---|--:|--:|--:|--:|")
    medians = {key: statistics.median(run[0] for run in runs) for key, runs in results.items()}
    for (work, name), runs in results.items():
        times, peaks = zip(*runs, strict=True)
        seconds, peer = medians[work, name], medians.get((work, next(iter(WORKS[work]))))
        print(
            f"| {name} | {seconds:.3f} | {min(times):.3f} to {max(times):.3f} "
            f"| {f'{peer / seconds:.2f}x' if peer else ''} | {max(peaks) / 2**20:.0f} |"
        )


if __name__ == "__main__":
    main()
