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

import numpy as np

BLOCK = 2 << 20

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


def plain_copy(path, threads=2):
    """The file's bytes in fresh huge pages, with no parsing and no checking."""
    size = -(-os.path.getsize(path) // BLOCK) * BLOCK
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    memory.madvise(mmap.MADV_HUGEPAGE)
    view, starts = memoryview(memory), iter(range(0, size, 2 * BLOCK))

    def copy(descriptor):
        for start in starts:
            os.preadv(descriptor, [view[start : start + 2 * BLOCK]], start)

    with open(path, "rb") as file, ThreadPoolExecutor(threads) as pool:
        list(pool.map(copy, [file.fileno()] * threads))
    return memory


def sequential_read(path):
    """Every byte, in order, through one small buffer."""
    buffer = bytearray(BLOCK)
    with open(path, "rb", buffering=0) as file:
        while file.readinto(buffer):
            pass


def evict(path):
    """Drop a file from the page cache."""
    with open(path, "rb") as file:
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


def check_same(ours, theirs):
    if isinstance(ours, int):
        assert ours == theirs
        return
    assert ours.keys() == theirs.keys()
    for name, array in ours.items():
        other = np.asarray(theirs[name])
        assert array.dtype == other.dtype, name
        assert np.array_equal(array.view(f"u{array.itemsize}"), other.view(f"u{array.itemsize}")), (
            name
        )
