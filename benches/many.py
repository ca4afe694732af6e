"""Every way of reading 20,000 small tensors, each beside a peer, in one run, on Linux.

    python benches/many.py [--folder DIR] [--tenfold] [WORD ...]

Words choose the rows whose titles hold them. Every peer's values are compared with ours.
"""

import argparse
import os
import tempfile
from functools import partial
from pathlib import Path

import files
import measure
import numpy as np
import safetensors.numpy
import safetensors.torch
import torch
from safetensors import safe_open

import pthrs
import pthrs.torch

load_file = safetensors.numpy.load_file


def load_each_shard(folder):
    shards = map(load_file, Path(folder).glob("*.safetensors"))
    return {name: array for shard in shards for name, array in shard.items()}


def halves(path):
    with pthrs.open(path) as checkpoint:
        return checkpoint.load(index=dict.fromkeys(checkpoint, np.s_[:8]))


def halves_in_turn(path):
    with pthrs.open(path) as checkpoint:
        return {name: checkpoint.read(name, index=np.s_[:8]) for name in checkpoint}


def get_slices(path):
    with safe_open(path, "np") as file:
        return {name: file.get_slice(name)[:8] for name in file.keys()}  # noqa: SIM118


class Into:
    """Loads into buffers that the first call, which is not timed, allocates."""

    out = None

    def __call__(self, path):
        with pthrs.open(path) as checkpoint:
            self.out = self.out or {name: np.zeros((16, 16), "float32") for name in checkpoint}
            return checkpoint.load(out=self.out)


def by_name(path, order=iter):
    with pthrs.open(path) as checkpoint:
        return {name: checkpoint[name] for name in order(list(checkpoint))}


def get_tensors(path, order=iter):
    with safe_open(path, "np") as file:
        return {name: file.get_tensor(name) for name in order(file.keys())}


def streamed(path):
    with pthrs.open(path) as checkpoint:
        return dict(checkpoint.stream())


def convert(path, name="out.safetensors", **keywords):
    return pthrs.convert(path, Path(path).with_name(name), overwrite=True, **keywords)


def load_and_save(path):
    out = Path(path).with_name("theirs.safetensors")
    safetensors.numpy.save_file(load_file(path), out)
    return [out]


NUMPY = "load_file", load_file, ".safetensors"
SLICES = "get_slice on each", get_slices, ".safetensors"
TORCH = "safetensors.torch.load_file", safetensors.torch.load_file, ".safetensors"
SAVING = "load_file, save_file", load_and_save, ".safetensors"
SHARDS = partial(convert, name="out", policy=pthrs.MaxShardSize("1MB"))
# Ours and the end of its file's name; then the peer's label, the peer, and the end of its file's.
RACES = {
    "load of a safetensors file": (pthrs.load, ".safetensors", *NUMPY),
    "load of a folder of 20 shards": (
        pthrs.load,
        ".shards",
        "load_file on each",
        load_each_shard,
        ".shards",
    ),
    "Half of each tensor's rows, by index": (halves, ".safetensors", *SLICES),
    "load(out=...)": (Into(), ".safetensors", *NUMPY),
    "checkpoint[name] for each name": (
        by_name,
        ".safetensors",
        "get_tensor on each",
        get_tensors,
        ".safetensors",
    ),
    "stream()": (streamed, ".safetensors", *NUMPY),
    "load_object of a torch file": (pthrs.load_object, ".pt", "torch.load", torch.load, ".pt"),
    "pthrs.torch.load of a torch file": (pthrs.torch.load, ".pt", *TORCH),
    "pthrs.torch.load, bfloat16": (
        pthrs.torch.load,
        "_bfloat16.pt",
        *TORCH[:2],
        "_bfloat16.safetensors",
    ),
    "convert of a torch file to safetensors": (convert, ".pt", *SAVING),
    "convert to shards, by a policy": (SHARDS, ".pt", *SAVING),
    "convert to a torch file": (partial(convert, name="out.pt"), ".pt", *SAVING),
    "checkpoint[name] for each, backwards": (
        partial(by_name, order=reversed),
        ".safetensors",
        "get_tensor on each",
        partial(get_tensors, order=reversed),
        ".safetensors",
    ),
    "read(name, index=...) for each name": (halves_in_turn, ".safetensors", *SLICES),
}


def as_arrays(result):
    """What a contender gave, or what the files that it wrote hold, read without pthrs."""
    if isinstance(result, list):
        loaders = {".pt": torch.load, ".safetensors": load_file, ".json": lambda _: {}}
        result = {name: t for path in result for name, t in loaders[path.suffix](path).items()}
    return {name: t.float().numpy() if torch.is_tensor(t) else t for name, t in result.items()}


def race(file, repeats, title):
    ours, own_end, label, peer, end = RACES[title]
    works = partial(ours, file(f"many{own_end}")), partial(peer, file(f"many{end}"))
    own, other = (measure.timed(work, repeats) for work in works)
    measure.check_same(*(as_arrays(work()) for work in works))
    return f"| {title} | {own * 1e3:.0f} | {label} | {other * 1e3:.0f} | {other / own:.2f} |"


def tenfold(file, repeats, title):
    ours, end, *_ = RACES[title]
    paths = file(f"many{end}"), file(f"very_many{end}")
    small, large = (measure.timed(partial(ours, path), repeats) for path in paths)
    setup = f"import sys; sys.path[0] = {os.path.dirname(os.path.abspath(__file__))!r}; import many"
    less, more = (measure.growth(f"many.RACES[{title!r}][0]({p!r})", setup=setup) for p in paths)
    return f"| {title} | x{large / small:.1f} | x{more / less:.1f} | {more / (1 << 20):.0f} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("words", nargs="*")
    parser.add_argument("--folder", type=Path, help="keep the files here between runs")
    parser.add_argument("--repeats", type=int, default=15)
    parser.add_argument("--tenfold", action="store_true", help="compare with 200,000 tensors")
    args = parser.parse_args()
    print(pthrs.build_info(), "\n")
    if args.tenfold:
        print("| Work | Time | Memory | MiB at 200,000 |\n|---|--:|--:|--:|")
    else:
        print("| Work | pthrs, ms | Peer | Peer, ms | Times as fast |\n|---|--:|---|--:|--:|")
    with tempfile.TemporaryDirectory() as scratch:
        file = partial(files.path, args.folder or Path(scratch))
        for title in RACES:
            if not args.words or any(word in title for word in args.words):
                print((tenfold if args.tenfold else race)(file, args.repeats, title), flush=True)


if __name__ == "__main__":
    main()
