"""Random indices, buffers and tensors, and ways to watch a read, for the tests of serving."""

import gc
import io
import math
import os
import subprocess
import sys
import textwrap
import threading
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest

from support import forge

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc or needs Linux calls")

#: Ways to store the same value, each a function that gives the file's bytes.
CONTAINERS = {
    "aligned": lambda value: forge.checkpoint(value, align=64),
    "misaligned": lambda value: misaligned(value),
    "deflated": lambda value: forge.checkpoint(value, deflate=True),
    "big_endian": lambda value: forge.checkpoint(value, byteorder="big", align=64),
    "legacy": forge.legacy,
}


def misaligned(value):
    """A bundle whose checkpoint has every storage one byte past a multiple of 64."""
    inner = forge.checkpoint(value, align=64)
    return forge.zipped({"m" * 32 + ".pt": inner})


def random_index(rng, shape):
    """A basic index: integers, slices of any step and reach, new axes and an ellipsis."""

    def item(length):
        if length and rng.random() < 0.2:
            return rng.randrange(-length, length)
        ends = [rng.choice([None, rng.randint(-length - 1, length + 1)]) for _ in range(2)]
        return slice(*ends, rng.choice([None, None, 1, 2, 3, -1, -2, length + 1]))

    items = [item(length) for length in shape]
    first = rng.randint(0, len(items))
    if rng.random() < 0.3:
        items[first : rng.randint(first, len(items))] = [...]
    elif rng.random() < 0.3:
        del items[first:]
    while rng.random() < 0.2:
        items.insert(rng.randint(0, len(items)), None)
    return items[0] if len(items) == 1 and items[0] is not None else tuple(items)


def indexed(array, index):
    """As `array[index]`, but always an array."""
    return np.asarray(array[index])


class Fenced:
    """A permuted, stepped, reversed or unaligned buffer, inside memory that must not change."""

    def __init__(self, rng, shape, dtype):
        dtype = np.dtype(dtype)
        order = rng.sample(range(len(shape)), len(shape))
        steps = [rng.choice([1, 1, 1, 2, -1]) for _ in shape]
        outer = [shape[axis] * abs(steps[axis]) + 1 for axis in order]
        skipped = rng.choice([0, 0, 1, 3])
        self._memory = np.full(skipped + math.prod(outer) * dtype.itemsize + 16, 0xA5, np.uint8)
        whole = np.ndarray(outer, dtype, self._memory, skipped).transpose(np.argsort(order))
        stepped = whole[(*(slice(None, None, step) for step in steps), ...)]
        self.array = stepped[(*map(slice, shape), ...)]

    def assert_nothing_else_written(self):
        size = self.array.itemsize
        self.array.view(f"V{size}")[...] = b"\xa5" * size
        assert (self._memory == 0xA5).all()


def random_view(rng, numbers):
    """A view of a storage of these numbers, as the forge's tensor and as NumPy sees it."""
    shape = [rng.choice([1, 2, 3, 5, 17, 70]) for _ in range(rng.randint(0, 4))]
    strides, step = [0] * len(shape), 1
    for axis in rng.sample(range(len(shape)), len(shape)):
        strides[axis] = rng.choice([step, step, step, step * 2, step + 1500, step // 2, 0])
        step = max(step, strides[axis] * shape[axis])
    reach = 1 + sum((n - 1) * stride for n, stride in zip(shape, strides, strict=True))
    if reach > len(numbers) or math.prod(shape) > len(numbers):
        return random_view(rng, numbers)
    offset = rng.randint(0, min(len(numbers) - reach, 9))
    held = numbers[: offset + reach]
    size = held.itemsize
    wanted = np.ndarray(shape, held.dtype, held, offset * size, [s * size for s in strides])
    return forge.view(forge.Storage(held), offset, shape, strides), wanted


def weights(count, shape, dtype="float32"):
    """Arrays by name, no two of which have the same bytes."""
    size = math.prod(shape)
    numbers = np.arange(1, count * size + 1).astype(dtype).reshape(count, *shape)
    return {f"w{n}": numbers[n] for n in range(count)}


def saved(arrays, container="aligned"):
    return CONTAINERS[container]({name: forge.tensor(array) for name, array in arrays.items()})


def written(folder, data):
    """The path of a new file, dated in the past so that any change to it changes its time."""
    path = folder / "model.pth"
    path.write_bytes(data)
    os.utime(path, (0, 0))
    return path


class WatchedFile(io.BytesIO):
    """Notes each read and its thread, and calls `hook` first."""

    def __init__(self, data):
        super().__init__(data)
        self.sizes, self.threads, self.hook = [], set(), None

    def read(self, size=-1):
        if self.hook:
            self.hook()
        data = super().read(size)
        self.sizes.append(len(data))
        self.threads.add(threading.get_ident())
        return data

    def taken(self):
        """The bytes read since the last time."""
        total, self.sizes = sum(self.sizes), []
        return total


@contextmanager
def no_collector():
    """Inside, only reference counts free anything."""
    gc.collect()
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def mappings(path):
    """The address ranges at which this process has mapped a file."""
    lines = Path("/proc/self/maps").read_text().splitlines()
    spans = (line.split()[0].split("-") for line in lines if line.endswith(str(path)))
    return [range(int(low, 16), int(high, 16)) for low, high in spans]


def is_mapped(address, path):
    return any(address in span for span in mappings(path))


_PRELUDE = """
import os, sys, threading
import numpy as np
import pthrs

def status(field):
    with open("/proc/self/status") as file:
        return int(file.read().partition(field + ":")[2].split()[0]) << 10
"""


def run(script, *arguments):
    """Run a script in a new interpreter, where it must succeed in silence on stderr."""
    command = [sys.executable, "-c", _PRELUDE + textwrap.dedent(script), *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stderr) == (0, ""), done.stderr
    return done.stdout
