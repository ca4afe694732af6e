"""`threads`: how many a call uses, and how it lives with the program's own."""

import os
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import pthrs
from pthrs._base import threads as _threads
from pthrs._formats import resolve
from pthrs._io.sources import Source, Tuning
from support import fixtures, forge, serving

WEIGHTS = serving.weights(12, (256, 512))
DATA = serving.saved(WEIGHTS)


def v1(folder, quota):
    return {f"{folder}/cpu.cfs_quota_us": f"{quota}\n", f"{folder}/cpu.cfs_period_us": "100000\n"}


@pytest.mark.parametrize(
    ("groups", "files", "cores"),
    [
        ("0::/", {"cpu.max": "200000 100000\n"}, 2),
        ("0::/", {"cpu.max": "250000 100000\n"}, 3),
        ("0::/", {"cpu.max": "1000 100000\n"}, 1),
        ("0::/", {"cpu.max": "max 100000\n"}, None),
        ("0::/", {"cpu.max": "5 0\n"}, None),
        ("0::/a/b", {"a/cpu.max": "300000 100000", "a/b/cpu.max": "800000 100000"}, 3),
        ("0::/my job", {"my job/cpu.max": "400000 100000"}, 4),
        ("5:memory:/m\n4:cpu,cpuacct:/j", v1("cpu", -1) | v1("cpu/j", 150000), 2),
        ("4:cpu,cpuacct:/docker/unseen", v1("cpu,cpuacct", 300000), 3),
        ("4:cpuset:/j\n0::/", v1("cpu/j", 100000), None),
        ("", {}, None),
    ],
)
def test_the_quota_is_the_tightest_of_the_cgroups(tmp_path, groups, files, cores):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | {"proc/self/cgroup": groups + "\n"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert _threads.cgroup_quota(str(tmp_path)) == cores


@pytest.mark.parametrize(
    ("affinity", "quota", "threads"), [(3, None, 3), (8, 2, 2), (2, 8, 2), (200, None, 16)]
)
def test_the_default_is_the_least_of_affinity_quota_and_cap(monkeypatch, affinity, quota, threads):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(affinity)), raising=False)
    monkeypatch.setattr(_threads, "cgroup_quota", lambda _: quota)
    assert _threads.default_threads() == threads


class Meeting(Source):
    """Bytes whose first reads wait a moment for company, so that every thread there is shows."""

    tuning = Tuning(block=600_000)

    def __init__(self, data):
        self.size, self._data, self.threads = len(data), data, None

    def read_into(self, offset, buffer):
        if self.threads is not None and threading.get_ident() not in self.threads:
            self.threads.add(threading.get_ident())
            time.sleep(0.2)
        buffer[:] = self._data[offset : offset + len(buffer)]


def threads_in_a_load(monkeypatch, **keywords):
    """A file object would not do: whatever is asked for, it is read by one thread."""
    source = Meeting(DATA)
    monkeypatch.setattr(resolve, "from_file_object", lambda _: (source, 0))
    with pthrs.open(serving.WatchedFile(b"")) as checkpoint:
        source.threads = set()
        fixtures.assert_same(checkpoint.load(**keywords), WEIGHTS)
    assert threading.get_ident() in source.threads
    return len(source.threads)


@serving.linux_only
@pytest.mark.parametrize("cores", [1, 2])
def test_a_process_reads_on_as_many_threads_as_it_has_cores(backend, monkeypatch, cores):
    allowed = os.sched_getaffinity(0)
    monkeypatch.setattr(_threads, "cgroup_quota", lambda _: None)
    os.sched_setaffinity(0, sorted(allowed)[:cores])
    try:
        assert threads_in_a_load(monkeypatch) == min(cores, len(allowed))
    finally:
        os.sched_setaffinity(0, allowed)


@pytest.mark.parametrize(("threads", "used"), [(1, 1), (2, 2), (5, 5), (10**30, len(WEIGHTS))])
def test_a_load_uses_the_threads_asked_for_and_leaves_none(backend, monkeypatch, threads, used):
    before = set(threading.enumerate())
    assert threads_in_a_load(monkeypatch, threads=threads) == used
    assert {t for t in threading.enumerate() if t.name.startswith("pthrs")} <= before


def test_a_file_object_is_read_by_one_thread(backend):
    fixtures.assert_same(pthrs.load(file := serving.WatchedFile(DATA), threads=4), WEIGHTS)
    assert file.threads == {threading.get_ident()}


@pytest.mark.parametrize(
    ("threads", "error"), [(0, ValueError), (-1, ValueError), (1.5, TypeError)]
)
def test_a_bad_count_is_refused(threads, error):
    with pytest.raises(error):
        pthrs.load(DATA, threads=threads)


def test_a_process_that_can_start_no_thread_still_reads(backend, monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    with pthrs.open(DATA) as checkpoint:
        fixtures.assert_same(checkpoint.load(threads=4), WEIGHTS)
        fixtures.assert_same(dict(checkpoint.stream()), WEIGHTS)


def test_a_load_works_while_the_interpreter_exits(backend, tmp_path):
    script = """
        import atexit
        checkpoint = pthrs.open(sys.argv[1])
        atexit.register(lambda: print(len(checkpoint.load(threads=2))))
    """
    assert serving.run(script, serving.written(tmp_path, DATA)) == "12\n"


def read_at_random(checkpoint, seed):
    rng = random.Random(seed)
    for _ in range(10):
        name, index = rng.choice(list(WEIGHTS)), serving.random_index(rng, (256, 512))
        part = checkpoint.read(name, index=index, mmap=rng.random() < 0.3)
        fixtures.assert_identical(part, serving.indexed(WEIGHTS[name], index))
    fixtures.assert_same(dict(checkpoint.stream() if seed % 2 else checkpoint.load()), WEIGHTS)


@pytest.fixture(params=["path", "bytes", "file object"])
def source(request, tmp_path):
    if request.param == "path":
        return serving.written(tmp_path, DATA)
    return DATA if request.param == "bytes" else serving.WatchedFile(DATA)


def test_many_threads_share_one_checkpoint(backend, source):
    with pthrs.open(source) as checkpoint, ThreadPoolExecutor(8) as pool:
        for future in [pool.submit(read_at_random, checkpoint, seed) for seed in range(8)]:
            future.result()


def test_reads_under_way_at_close_give_right_values_or_say_that_it_closed(backend, source):
    checkpoint, started = pthrs.open(source), threading.Semaphore(0)

    def read_until_closed(seed):
        while True:
            try:
                read_at_random(checkpoint, seed)
            finally:
                started.release()

    with ThreadPoolExecutor(4) as pool:
        futures = [pool.submit(read_until_closed, seed) for seed in range(4)]
        started.acquire()
        checkpoint.close()
        # A descriptor closed under a reader would now be this other file's.
        with open(__file__, "rb"):
            errors = [repr(future.exception()) for future in futures]
    assert errors == ["ValueError('the checkpoint is closed')"] * 4


def test_python_threads_run_during_a_load(backend, tmp_path):
    """A thread sees the buffer part filled, though the interpreter never forces a switch."""
    script = """
        checkpoint, seen = pthrs.open(sys.argv[1]), threading.Event()
        out = np.zeros(checkpoint.tensors["ones"].shape, "f4")

        def watch():
            while not seen.wait(0.0005):
                if out[:: len(out) // 64].any() and not out[:: len(out) // 64].all():
                    seen.set()

        sys.setswitchinterval(1000)
        threading.Thread(target=watch, daemon=True).start()
        for attempt in range(50):
            if not seen.is_set():
                memoryview(out)[:] = memoryview(bytes(out.nbytes)).cast("f")
                checkpoint.read("ones", out=out, threads=1)
        print(seen.is_set())
    """
    ones = forge.tensor(np.ones(8 << 20, "f2"))
    assert (
        serving.run(script, serving.written(tmp_path, forge.checkpoint({"ones": ones}))) == "True\n"
    )


@pytest.mark.parametrize("count", [1, 4])
def test_parallel_map_keeps_the_order_and_raises_the_earliest_error(count):
    assert _threads.parallel_map(abs, range(-50, 0), count, "pthrs-test") == [*range(50, 0, -1)]
    with pytest.raises(ValueError, match="'x'"):
        _threads.parallel_map(int, ["1", "x", "2", "y", "z"], count, "pthrs-test")
    assert "pthrs-test" not in [thread.name for thread in threading.enumerate()]
