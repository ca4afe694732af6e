"""Files that are not in the page cache, of which large ones may be read directly."""

import os

import numpy as np
import pytest

import pthrs
from support import serving
from support.remote import MIB, noise

pytestmark = serving.linux_only

SMALL = {"first": np.arange(9), **noise(3, 5 * MIB + 8)}
SMALL |= {f"s{n}": np.arange(n, n + 9000) for n in range(20)}


def evicted(path):
    with open(path, "rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    return path


def test_a_large_file_gives_its_values_and_its_damage(tmp_path):
    pytest.importorskip("pthrs._native", exc_type=ImportError)
    arrays = SMALL | {"huge": np.arange(32 * MIB + 5), "last": np.arange(MIB // 7)}
    path = serving.written(tmp_path, serving.saved(arrays))
    try:
        loaded = pthrs.load(evicted(path), backend="rust", threads=2)
        assert all(np.array_equal(loaded.pop(name), own) for name, own in arrays.items())
        used = {name: np.ones_like(own) for name, own in arrays.items()}
        with pthrs.open(evicted(path), backend="rust") as checkpoint:
            checkpoint.load(out=used, threads=2)
        assert all(np.array_equal(used.pop(name), own) for name, own in arrays.items())
        with open(path, "r+b") as file:
            os.pwrite(file.fileno(), b"damage", 30 * MIB)
        with pytest.raises(pthrs.CorruptCheckpointError, match=r"'huge'.*CRC"):
            pthrs.load(evicted(path), backend="rust", threads=2)
        with pthrs.open(path, backend="rust") as checkpoint:
            os.truncate(path, 150 * MIB + 1)
            evicted(path)
            with pytest.raises(pthrs.CorruptCheckpointError):
                checkpoint.load(threads=2, verify=False)
    finally:
        path.unlink()
