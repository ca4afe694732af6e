"""Ways to take a figure: time, peak memory, and the machine's own limits."""

import gc
import json
import mmap
import multiprocessing
import os
import shutil
import statistics
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import numpy as np

BLOCK, PLAIN_BLOCK = 2 << 20, 8 << 20

SCRIPT = """
import gc, json, os, subprocess, sys, time
source, out = sys.argv[1:]
{setup}

def sync(*paths):
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        os.fsync(descriptor)
        os.close(descriptor)

gc.collect()  # Importing torch leaves a pass of 80 ms due, which would fall on whatever came next.
start = time.perf_counter()
{statement}
seconds = time.perf_counter() - start
with open("/proc/self/status") as file:
    peak = int(file.read().partition("VmHWM:")[2].split()[0]) << 10
print(json.dumps([seconds, peak]))
"""
SYNC = "; sync(out + '/a', out)"


def seconds(work, repeats, before=None):
    """The median of runs made back to back. Freeing a result is not timed."""
    times = []
    for _ in range(repeats):
        gc.collect()
        if before:
            before()
        start = time.perf_counter()
        result = work()
        times.append(time.perf_counter() - start)
        del result
    return statistics.median(times)


def warm_seconds(work, repeats):
    """After two runs that fill the page cache. What is quick is run more often."""
    work()
    return seconds(work, repeats if seconds(work, 1) > 0.05 else 5 * repeats)


def huge_pages(path):
    """Fresh memory with room for a file."""
    size = -(-os.path.getsize(path) // PLAIN_BLOCK) * PLAIN_BLOCK
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    memory.madvise(mmap.MADV_HUGEPAGE)
    return memory


def plain_read(path, memory=None, threads=None, flags=0):
    """The file's bytes in huge pages, read by every core with no parsing and no checking."""
    view = memoryview(huge_pages(path) if memory is None else memory)
    threads = threads or len(os.sched_getaffinity(0))
    starts, descriptor = iter(range(0, len(view), PLAIN_BLOCK)), os.open(path, os.O_RDONLY | flags)

    def copy(_):
        return sum(os.preadv(descriptor, [view[at : at + PLAIN_BLOCK]], at) for at in starts)

    try:
        with ThreadPoolExecutor(threads) as pool:
            assert sum(pool.map(copy, range(threads))) == os.path.getsize(path)
    finally:
        os.close(descriptor)
    return view


def sequential_read(path):
    """Every byte, in order, through one small buffer."""
    buffer = bytearray(BLOCK)
    with open(path, "rb", buffering=0) as file:
        while file.readinto(buffer):
            pass


def evict(*paths):
    """Drop files, or the files in folders, from the page cache."""
    for path in map(Path, paths):
        for each in path.iterdir() if path.is_dir() else [path]:
            with open(each, "rb") as file:
                os.fsync(file.fileno())
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def in_new_process(code):
    """The number that some code prints."""
    return float(subprocess.check_output([sys.executable, "-c", code], text=True))


def growth(statement, counter="VmHWM", table="status", setup=""):
    """How much a statement raises one of Linux's counters, in a process that has just started."""
    return in_new_process(
        f"import pthrs\n{setup}\n"
        "def count():\n"
        f"    with open('/proc/self/{table}') as file:\n"
        f"        line = next(line for line in file if line.startswith('{counter}:'))\n"
        "    return int(line.split()[1]) * (1024 if 'kB' in line else 1)\n"
        "pthrs.build_info()\n"
        f"before = count()\n{statement}\nprint(count() - before)"
    )


def run_once(case, source, out):
    """The seconds of a statement after its setup, and the peak bytes of their new process."""
    sequential_read(source)
    out.mkdir()
    os.sync()
    script = SCRIPT.format(setup=case[0], statement=case[1])
    try:
        return json.loads(subprocess.check_output([sys.executable, "-c", script, source, out]))
    finally:
        shutil.rmtree(out)


def import_seconds(repeats):
    """What `import pthrs` takes once NumPy is imported."""
    code = (
        "import time, numpy; t = time.perf_counter(); import pthrs; print(time.perf_counter() - t)"
    )
    return statistics.median(in_new_process(code) for _ in range(repeats))


def command_seconds(arguments, repeats):
    return seconds(lambda: subprocess.check_output([sys.executable, *arguments]), repeats)


def timed(work, repeats):
    """In a process of its own, so that no contender inherits memory that another has touched."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(warm_seconds, work, repeats).result()


_entered = []


def _enter(work):
    _entered.append(work)


def _take_turn():
    return _entered[0]()


def in_turns(works, rounds):
    """What each work returns, by round. Each has a process of its own, and they take turns, so
    that a slow spell of the machine falls on them all.
    """
    spawn = multiprocessing.get_context("spawn")
    with ExitStack() as stack:
        processes = [
            stack.enter_context(ProcessPoolExecutor(1, spawn, _enter, (work,))) for work in works
        ]
        results = [[each.submit(_take_turn).result() for each in processes] for _ in range(rounds)]
    return np.array(results).swapaxes(0, 1)


def compared(label, own, other):
    """Table cells for two sets of times, with the median and middle half of their ratios."""
    low, middle, high = np.percentile(other / own, [25, 50, 75])
    times = [f"{np.median(each) * 1e3:.0f}" for each in (own, other)]
    return f"{times[0]} | {label} | {times[1]} | {middle:.2f} | {low:.2f} to {high:.2f}"


def check_same(ours, theirs):
    if isinstance(ours, int):
        assert ours == theirs
        return
    assert ours.keys() == theirs.keys()
    for name, array in ours.items():
        array, other = np.asarray(array), np.asarray(theirs[name])
        assert array.dtype == other.dtype, name
        assert np.array_equal(array.view(f"u{array.itemsize}"), other.view(f"u{array.itemsize}")), (
            name
        )
