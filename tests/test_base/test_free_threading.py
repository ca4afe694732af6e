"""What threads share, raced. `scripts/test-free-threaded` runs it where there is no GIL."""

import sys
import sysconfig
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import pthrs
from pthrs import _backends
from pthrs._base.limits import Budget
from pthrs._io.sources import BufferSource
from pthrs._read.context import Context
from support import fixtures, serving

THREADS = 4
WEIGHTS = serving.weights(200, (4, 4))


def together(work):
    """What each thread gets from the work, which all of them start at once."""
    barrier = threading.Barrier(THREADS)

    def run(number):
        barrier.wait()
        return work(number)

    with ThreadPoolExecutor(THREADS) as pool:
        return list(pool.map(run, range(THREADS)))


@pytest.mark.skipif(not sysconfig.get_config_var("Py_GIL_DISABLED"), reason="this build has a GIL")
def test_the_gil_stays_off(backend):
    script = """
        pthrs.load(sys.argv[1])
        print(pthrs.build_info()["backend"], sys._is_gil_enabled())
    """
    assert serving.run(script, fixtures.FOLDER / "model.pth") == f"{backend} False\n"
    assert not sys._is_gil_enabled()


def test_a_limit_counts_what_every_thread_spends():
    """The files of a folder are parsed side by side, under one set of limits."""
    count, source = 20_000, BufferSource(b"x")
    steps = Budget("max_objects", THREADS * count, "the steps")
    limits = pthrs.Limits(max_bytes=THREADS * count)
    context = Context("", _backends.choose(None), limits)

    def spend(_):
        for _ in range(count):
            steps.spend(1)
            context.charge(1)
            context.adopt(source)

    together(spend)
    assert context.size == THREADS * count
    for one_more in (steps.spend, context.charge):
        with pytest.raises(pthrs.LimitError):
            one_more(1)


def test_lookups_that_read_ahead_give_each_thread_its_own_array(backend):
    with pthrs.open(serving.saved(WEIGHTS)) as checkpoint:
        results = together(lambda _: [{n: checkpoint[n] for n in WEIGHTS} for _ in range(3)])
    loads = [load for result in results for load in result]
    for load in loads:
        fixtures.assert_same(load, WEIGHTS)
    addresses = [array.ctypes.data for load in loads for array in load.values()]
    assert len(set(addresses)) == len(addresses)


FIRST_USES = [
    lambda checkpoint: checkpoint.load(),
    lambda checkpoint: {name: checkpoint[name] for name in checkpoint},
    lambda checkpoint: dict(checkpoint.stream(mmap=True)),
    lambda checkpoint: {
        name: checkpoint.read(name, out=np.empty(info.shape, info.dtype))
        for name, info in checkpoint.structure().items()
    },
]


def test_threads_race_to_make_what_is_made_on_first_use(backend, tmp_path):
    weights = serving.weights(12, (4, 4))
    path = serving.written(tmp_path, serving.saved(weights))
    for _ in range(10):
        with pthrs.open(path) as checkpoint:
            for loaded in together(lambda number: FIRST_USES[number](checkpoint)):
                fixtures.assert_same(loaded, weights)
