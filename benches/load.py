"""pthrs beside torch, safetensors and ztensor, in one run, on Linux.

    python benches/load.py [--folder DIR] [--chart docs/performance.svg] [WORD ...]

Words choose the measurements whose titles hold them. Every peer's values are compared with ours.
"""

import argparse
import compileall
import os
import tempfile
from functools import cache, partial
from importlib.metadata import version
from pathlib import Path

import files
import measure
import numpy as np
import safetensors.numpy
import torch
import ztensor
import ztensor.numpy
from measure import check_same, timed

import pthrs
import pthrs.torch

MIB = 1 << 20


def torch_load(path, then=None, **options):
    loaded = torch.load(path, **options)
    return loaded if then is None else {name: then(tensor) for name, tensor in loaded.items()}


def mapped(then):
    return partial(torch_load, then=then, mmap=True)


def count(opener, path):
    with opener(path) as opened:
        return len(opened)


WIDEN = partial(pthrs.load, dtype="float32")
SAFETENSORS = "safetensors.numpy.load_file"
# The work, its file, how pthrs does it, and how each peer does.
RACES = [
    (
        "Large float16, copied",
        "float16",
        pthrs.load,
        {
            "torch.load": torch_load,
            "torch.load(mmap=True), clone()": mapped(torch.clone),
            SAFETENSORS: safetensors.numpy.load_file,
        },
    ),
    ("Large, as torch tensors", "float16", pthrs.torch.load, {"torch.load": torch_load}),
    (
        "Large bfloat16 to float32",
        "bfloat16",
        WIDEN,
        {
            "torch.load, float()": partial(torch_load, then=torch.Tensor.float),
            "torch.load(mmap=True), float()": mapped(torch.Tensor.float),
        },
    ),
    (
        "Large float16 to float32",
        "float16",
        WIDEN,
        {"torch.load(mmap=True), float()": mapped(torch.Tensor.float)},
    ),
    (
        "Many, copied",
        "many",
        pthrs.load,
        {"torch.load": torch_load, SAFETENSORS: safetensors.numpy.load_file},
    ),
    (
        "Many, open and len",
        "many",
        partial(count, pthrs.open),
        {"ztensor.open": partial(count, ztensor.open)},
    ),
    (
        "Large, mapped",
        "float16",
        partial(pthrs.load, mmap=True),
        {"ztensor.numpy.load_file": ztensor.numpy.load_file},
    ),
    (
        "Transposed float32",
        "transposed",
        pthrs.load,
        {"torch.load(mmap=True), contiguous()": mapped(torch.Tensor.contiguous)},
    ),
]


def race(file, repeats, title, stem, ours, peers):
    path = file(f"{stem}.pt")
    own = timed(partial(ours, path), repeats)
    for label, peer in peers.items():
        source = file(f"{stem}.safetensors") if label == SAFETENSORS else path
        check_same(ours(path), peer(source))
        other = timed(partial(peer, source), repeats)
        print(
            f"| {title} | {own * 1e3:.3g} | {label} | {other * 1e3:.4g} | {other / own:.2f} |",
            flush=True,
        )
        yield f"{title}\nbeside {label}", other / own


@cache
def buffers(path):
    """Memory for every tensor, which a process makes once and so has touched when it is timed."""
    with pthrs.open(path) as opened:
        return {name: np.empty(info.shape, info.dtype) for name, info in opened.tensors.items()}


touched = cache(measure.huge_pages)


def load_out(path):
    with pthrs.open(path) as opened:
        return opened.load(out=buffers(path))


def read_into_touched(path, **options):
    return measure.plain_read(path, touched(path), **options)


def stream_kept(path):
    with pthrs.open(path) as opened:
        return dict(opened.stream())


DIRECTLY = {"threads": 8, "flags": os.O_DIRECT}
DIRECT = "Plain read with O_DIRECT, 8 threads", partial(measure.plain_read, **DIRECTLY)
# The work, its file, how pthrs does it, and what that stands beside. The cold ones start uncached.
LIMITS = [
    ("Large, warm", "float16.pt", pthrs.load, "Plain read", measure.plain_read),
    (
        "Large, warm, into out",
        "float16.pt",
        load_out,
        "Plain read into touched memory",
        read_into_touched,
    ),
    ("Large, cold", "float16.pt", pthrs.load, *DIRECT),
    (
        "Large, cold, into out",
        "float16.pt",
        load_out,
        "Plain read with O_DIRECT into touched memory",
        partial(read_into_touched, **DIRECTLY),
    ),
    ("Large, cold, streamed", "float16.pt", stream_kept, *DIRECT),
    ("Large, cold, 20 shards", "float16.shards", pthrs.load, *DIRECT),
]


def limit(file, repeats, title, name, ours, label, peer):
    """The differences are small beside the noise, so it takes many rounds, after two to settle."""
    path, whole = file(name), file("float16.pt")
    check_same(ours(path), torch_load(whole, mmap=True))
    buffers.cache_clear()
    before = partial(measure.evict, path, whole) if "cold" in title else None
    works = partial(ours, path), partial(peer, whole)
    turns = [partial(measure.seconds, work, 1, before) for work in works]
    own, other = measure.in_turns(turns, 2 + 15 * repeats)[:, 2:]
    print(f"| {title} | {measure.compared(label, own, other)} |", flush=True)


def load_halves(path):
    with pthrs.open(path) as opened:
        rows = {name: np.s_[: info.shape[0] // 2] for name, info in opened.tensors.items()}
        return opened.load(index=rows)


def half_rows(file, repeats):
    path = file("float16.pt")
    halves = partial(load_halves, path)
    check_same(
        halves(), {name: t[: len(t) // 2] for name, t in torch_load(path, mmap=True).items()}
    )
    return (
        f"{timed(halves, repeats) / timed(partial(pthrs.load, path), repeats):.0%} of a full load"
    )


def tenfold(stems, file, repeats):
    paths = [file(f"{stem}.pt") for stem in stems]
    small, large = (timed(partial(pthrs.load, path), repeats) for path in paths)
    less, more = (measure.growth(f"pthrs.load({path!r})") for path in paths)
    return f"time x{large / small:.1f}, memory x{more / less:.1f}"


def memory(file, repeats):
    extras = []
    for stem, factor in (("float16", 1), ("bfloat16", 2)):
        path = file(f"{stem}.pt")
        extra = measure.growth(f"pthrs.load({path!r})") - factor * os.path.getsize(path)
        extras.append(f"{extra / MIB:.1f} MiB ({stem})")
    return f"the result plus {', '.join(extras)}"


def streaming(file, repeats):
    path = file("float16.pt")
    peak = measure.growth(f"for _ in pthrs.open({path!r}).stream(): pass")
    return (
        f"{peak / MIB:.0f} MiB; the largest tensor is {files.WORDS * files.WIDTH * 2 / MIB:.0f} MiB"
    )


def one_tensor(file, repeats):
    statement = f"pthrs.load({file('float16.pt')!r}, names=['head.weight'])"
    extra = measure.growth(statement, "rchar", "io") - files.WORDS * files.WIDTH * 2
    return f"{extra / 1024:.0f} KiB read beyond the tensor"


def listing(file, repeats):
    ls = measure.command_seconds(["-m", "pthrs", "ls", file("float16.pt")], repeats)
    numpy = measure.command_seconds(["-c", "import numpy"], repeats)
    return f"{(ls - numpy) * 1e3:.0f} ms more than importing NumPy"


FIGURES = {
    "Half the rows of every tensor": half_rows,
    "Ten times the tensors": partial(tenfold, ("many", "very_many")),
    "Ten times the bytes": partial(tenfold, ("bytes", "more_bytes")),
    "Peak memory of a load": memory,
    "Peak memory of a stream": streaming,
    "One tensor": one_tensor,
    "import pthrs": lambda file, repeats: f"{measure.import_seconds(repeats) * 1e3:.1f} ms",
    "pthrs ls": listing,
}


def draw(ratios, destination):
    import matplotlib.pyplot as plt

    plt.rcParams["svg.fonttype"] = "none"
    figure, axes = plt.subplots(figsize=(8, 0.5 * len(ratios) + 1), layout="constrained")
    bars = axes.barh(list(ratios), list(ratios.values()), color="#3a7ca5", log=True)
    axes.bar_label(bars, fmt="%.1f", padding=3)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xlabel="times as fast as the peer", xlim=(0.5, 2 * max(ratios.values())))
    axes.set_xticks([1, 3, 10, 30, 100], ["1", "3", "10", "30", "100"])
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(destination, metadata={"Date": None})


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("words", nargs="*")
    parser.add_argument("--folder", type=Path, help="keep the files (7 GB) here between runs")
    parser.add_argument("--repeats", type=int, default=7)
    parser.add_argument("--chart", help="also draw the ratios into this file")
    args = parser.parse_args()

    def wanted(title):
        return not args.words or any(word in title for word in args.words)

    compileall.compile_dir(Path(pthrs.__file__).parent, quiet=1)  # as installing does
    peers = ", ".join(
        f"{name} {version(name)}" for name in ("torch", "safetensors", "ztensor", "numpy")
    )
    print(f"{pthrs.build_info()}; {peers}\n")
    with tempfile.TemporaryDirectory() as scratch:
        file = partial(files.path, args.folder or Path(scratch))
        print("| Work | pthrs, ms | Peer | Peer, ms | Times as fast |\n|---|--:|---|--:|--:|")
        ratios = dict(
            row for entry in RACES if wanted(entry[0]) for row in race(file, args.repeats, *entry)
        )
        print("\n| Work | pthrs, ms | Beside | Its ms | Times as fast | Middle half |")
        print("|---|--:|---|--:|--:|--:|")
        for entry in LIMITS:
            if wanted(entry[0]):
                limit(file, args.repeats, *entry)
        print("\n| Measure | Result |\n|---|---|")
        for title in filter(wanted, FIGURES):
            print(f"| {title} | {FIGURES[title](file, args.repeats)} |", flush=True)
    if args.chart:
        draw(ratios, args.chart)


if __name__ == "__main__":
    main()
