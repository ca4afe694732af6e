"""A read takes its own bytes from the ranks' files: no other rank's share, and no moments."""

from pathlib import Path

import numpy as np
import pytest

import pthrs
from support import forge, ranks, serving
from support.fixtures import assert_same

pytestmark = pytest.mark.usefixtures("backend")
#: Ranks end inside rows, and neither 3 nor 4 divides the number of rows.
MODEL = ranks.numbers(a=(2002, 1201), b=(1403, 2001))
SIZE, RANKS = sum(array.nbytes for array in MODEL.values()), 3


def zero(stage):
    """Each rank has twice as many moments as weights, on either side of them."""
    files = ranks.zero(stage, RANKS, [MODEL])
    for saved in map(files.get, map(ranks.optimizer_file, range(RANKS))):
        before, after = (forge.tensor(np.zeros(SIZE // RANKS, np.uint8)) for _ in range(2))
        saved["optimizer_state_dict"] = {"m": before, **saved["optimizer_state_dict"], "v": after}
    return files


def dtensors():
    files = ranks.dtensors(MODEL, (RANKS,))
    return files | {name.replace("model", "optim"): saved for name, saved in files.items()}


@pytest.fixture(scope="module", params=["zero2", "zero3", "dtensors"])
def folder(request, tmp_path_factory):
    files = dtensors() if request.param == "dtensors" else zero(int(request.param[-1]))
    return ranks.write(tmp_path_factory.mktemp(request.param), files)


@pytest.fixture(params=[pytest.param("disk", marks=serving.linux_only), "http"])
def watched(request, folder, server):
    """The source, and a function that gives the bytes read from it so far.

    Also how far a count may be off. Over HTTP, `open` keeps the two ends of each file, and a small
    gap is fetched in place of another request.
    """
    if request.param == "http":
        server.listings = True
        return f"{server.url}/{folder.name}/", lambda: server.bytes_sent, 500_000
    return folder, lambda: int(Path("/proc/self/io").read_text().split()[1]), 20_000


def test_moments_are_not_read(watched, tmp_path):
    source, count, slack = watched
    # Imports read files too.
    pthrs.convert(source, tmp_path / "first.safetensors")
    start = count()
    pthrs.open(source).close()
    opening = count() - start
    assert opening < SIZE // 10
    for read in (pthrs.load, lambda source: pthrs.convert(source, tmp_path / "m.safetensors")):
        start = count()
        read(source)
        assert abs(count() - start - opening - SIZE) < slack
    assert_same(pthrs.load(tmp_path / "m.safetensors"), MODEL)


@pytest.mark.parametrize("rank", range(4))
def test_a_rank_of_a_new_job_reads_only_its_slice(watched, rank):
    source, count, slack = watched
    index = {
        name: np.s_[rank * len(a) // 4 : (rank + 1) * len(a) // 4] for name, a in MODEL.items()
    }
    size = sum(MODEL[name][rows].nbytes for name, rows in index.items())
    pthrs.load(source, names="a")
    with pthrs.open(source) as checkpoint:
        start = count()
        own = checkpoint.load(index=index, verify=False)
        assert abs(count() - start - size) < slack
    assert_same(own, {name: MODEL[name][rows] for name, rows in index.items()})
