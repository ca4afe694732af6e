"""Merge and open per-rank checkpoints, beside DeepSpeed's scripts and torch, on Linux.

    python benches/ranks.py --folder DIR [zero3] [dtensor] [open]
    python benches/ranks.py --folder DIR --size 10GB --runs 1 --alone zero3 dtensor

It needs torch and safetensors, and DeepSpeed for `zero3` unless `--alone`. Merging is timed as
whole commands, imports included, which take turns and read cached files; only pthrs syncs what it
writes. Opening is timed after the imports. Results are compared with the model before it was cut.
"""

import argparse
import importlib.util
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import measure

import pthrs

PARTS = ("zero3", "dtensor", "open")
TITLES = {"zero3": "ZeRO-3", "dtensor": "DTensor"}
WITH_TORCH = (sys.executable, Path(__file__).with_name("rank_files.py"))
RANKS, FEW, MANY = 4, 26, 256

OPEN = """
import statistics, sys, time, pthrs
times = []
for _ in range(int(sys.argv[2]) + 1):
    start = time.perf_counter()
    with pthrs.open(sys.argv[1]) as checkpoint:
        assert len(checkpoint) == 1000
        times.append(time.perf_counter() - start)
    del checkpoint
print(statistics.median(times[1:]))
"""


def run(*command):
    """A command's seconds, its peak resident bytes, and what it printed."""
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as errors:
        start = time.perf_counter()
        process = subprocess.Popen(list(map(str, command)), stdout=out, stderr=errors)
        _, process.returncode, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        out.seek(0), errors.seek(0)
        if process.returncode:
            sys.exit(f"{process.args} failed:\n{errors.read()}")
        return seconds, usage.ru_maxrss << 10, out.read()


def made(folder, *recipe):
    """The folder of this layout, number of ranks and model, written if it is not there yet."""
    path = folder / "-".join(map(str, recipe))
    if not path.exists():
        partial = path.with_suffix(".partial")
        partial.mkdir(parents=True, exist_ok=True)
        run(*WITH_TORCH, "make", partial, *recipe)
        partial.rename(path)
    return path


def pthrs_command(source, out):
    flags = ["--dtype", "bf16", "--max-shard-size", "5GB"]
    return [sys.executable, "-m", "pthrs", "convert", source, out, *flags]


def deepspeed_script(folder, name, *flags):
    """A copy, as DeepSpeed leaves one beside a checkpoint: its package has a `logging.py` there."""
    found = importlib.util.find_spec("deepspeed") or sys.exit("install DeepSpeed, or pass --alone")
    script = shutil.copy(Path(found.origin).parent / "utils" / name, folder)
    return lambda *paths: [sys.executable, script, *paths, "--safe_serialization", *flags]


def peers(folder, layout):
    if layout == "dtensor":
        return {"torch.load, cat, save_file": lambda *paths: [*WITH_TORCH, "merge", *paths]}
    return {
        "zero_to_fp32.py, to float32": deepspeed_script(folder, "zero_to_fp32.py"),
        "zero_to_torch.py, to bfloat16": deepspeed_script(
            folder, "zero_to_torch.py", "--dtype=bf16"
        ),
    }


def merging(folder, layout, size, runs, alone):
    source = made(folder, layout, RANKS, "large", size)
    cases = {"pthrs convert": pthrs_command} | ({} if alone else peers(folder, layout))
    results = {name: [] for name in cases}
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        outs = [Path(scratch, str(at)) for at in range(len(cases))]
        run(*pthrs_command(source, outs[0]))  # Fills the page cache with just the weights.
        for _ in range(runs):
            for (name, command), out in zip(cases.items(), outs, strict=True):
                shutil.rmtree(out, ignore_errors=True)
                os.sync()
                results[name].append(run(*command(source, out))[:2])
        run(*WITH_TORCH, "check", "large", size, *outs)

    print(
        f"\n{TITLES[layout]}: {size / 1e9:.2f} GB of float32 on {RANKS} ranks, median of {runs}\n"
    )
    print("| Command | Seconds | Range | Beside pthrs | Peak MiB |\n|---|--:|--:|--:|--:|")
    ours = statistics.median(seconds for seconds, _ in results["pthrs convert"])
    for name, found in results.items():
        times, peaks = zip(*found, strict=True)
        seconds = statistics.median(times)
        print(
            f"| {name} | {seconds:.2f} | {min(times):.2f} to {max(times):.2f} "
            f"| {seconds / ours:.1f} | {max(peaks) / 2**20:.0f} |",
            flush=True,
        )


def opening(folder, runs, alone):
    print(f"\nOpening 1,000 tensors a rank: pthrs's median of {runs}, and one run of torch\n")
    print(f"| Layout | Ranks | Seconds | Beside {FEW} ranks | Peak MiB | torch.load(mmap=True) |")
    print("|---|--:|--:|--:|--:|--:|")
    for layout, title in TITLES.items():
        seconds = {}
        for ranks in (FEW, MANY):
            source = made(folder, layout, ranks, "small", ranks)
            for path in source.rglob("*.pt"):
                measure.sequential_read(path)
            _, peak, printed = run(sys.executable, "-c", OPEN, source, runs)
            seconds[ranks], peer = float(printed), ""
            if ranks == MANY and not alone:
                theirs = float(run(*WITH_TORCH, "open_each", source)[2])
                peer = f"{theirs:.1f} s, {theirs / seconds[ranks]:.1f} times as long"
            print(
                f"| {title} | {ranks} | {seconds[ranks]:.3f} | {seconds[ranks] / seconds[FEW]:.1f} "
                f"| {peak / 2**20:.0f} | {peer} |",
                flush=True,
            )
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            run(*pthrs_command(source, Path(scratch, "out")))
            run(*WITH_TORCH, "check", "small", MANY, Path(scratch, "out"))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(PARTS)}; by default, all")
    parser.add_argument("--folder", type=Path, help="keeps the made files between runs")
    parser.add_argument("--size", default="1GB", help="of the weights that are merged")
    parser.add_argument("--runs", type=int, default=3, help="of each case; the median is shown")
    parser.add_argument("--alone", action="store_true", help="leave out the peers")
    parser.add_argument("--backend", choices=["rust", "python"])
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(PARTS):
        parser.error(f"no such part: {', '.join(unknown)}")
    if arguments.backend:
        os.environ["PTHRS_BACKEND"] = arguments.backend
    os.environ["DS_ACCELERATOR"] = "cpu"
    size = pthrs.MaxShardSize(arguments.size).size

    print(pthrs.build_info())
    with tempfile.TemporaryDirectory() as temporary:
        folder = arguments.folder or Path(temporary)
        for part in arguments.parts or PARTS:
            if part == "open":
                opening(folder, arguments.runs, arguments.alone)
            else:
                merging(folder, part, size, arguments.runs, arguments.alone)


if __name__ == "__main__":
    main()
