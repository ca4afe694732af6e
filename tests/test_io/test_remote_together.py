"""Requests made side by side: that they are, within what bounds, and how they end."""

import itertools
import random
import threading
import time
import zipfile
from operator import call

import numpy as np
import pytest
import safetensors.numpy

import pthrs
from pthrs._io.remote import prefetch
from pthrs._io.remote.source import RemoteSource
from pthrs._read import options
from support import folders, forge, serving
from support.fixtures import assert_same
from support.remote import MIB, noise, write_shards

REQUEST, AHEAD = 64 << 10, MIB


@pytest.fixture
def small_requests(monkeypatch):
    monkeypatch.setattr(prefetch, "LARGEST_REQUEST", REQUEST)
    monkeypatch.setattr(prefetch, "MOST_AHEAD", AHEAD)
    monkeypatch.setattr(RemoteSource, "least_request", REQUEST // 4)


@pytest.fixture
def one(server, backend, small_requests):
    """The URL of a file with no CRCs and a tensor of 4 MiB, and what it holds."""
    safetensors.numpy.save_file(arrays := noise(1, 4 * MIB), server.folder / "one")
    return f"{server.url}/one", arrays


def is_data(reply):
    return reply.body is None and len(reply.span) > 1024


def in_step(count, chosen=is_data):
    """Answers the chosen requests only `count` at a time. Fewer break their connections."""
    barrier = threading.Barrier(count, timeout=10)
    return lambda request, reply: chosen(reply) and barrier.wait()


def fetching_threads():
    return [thread for thread in threading.enumerate() if thread.name == "pthrs-fetch"]


@pytest.mark.parametrize("threads", [2, None])
def test_one_tensor_comes_in_many_requests_at_once_even_on_one_core(
    server, one, monkeypatch, threads
):
    monkeypatch.setattr(options, "default_threads", lambda: 1)
    with pthrs.open(one[0]) as checkpoint:
        server.requests.clear()
        first = itertools.count()
        server.tamper = in_step(16, lambda reply: next(first) < 16)
        assert_same(checkpoint.load(threads=threads), one[1])
    assert max(length for _, length in server.requests) <= REQUEST
    assert server.bytes_sent <= 4 * MIB + 1
    assert not fetching_threads()


@pytest.mark.parametrize("format", ["safetensors", "torch"])
def test_each_step_is_taken_for_all_shards_at_once(server, backend, format):
    folder = write_shards(server.folder / "model", arrays := noise(16, MIB // 2))
    for name in arrays if format == "torch" else ():
        (folder / f"{name}.safetensors").write_bytes(serving.saved({name: arrays[name]}))
    wait = in_step(16, bool)
    server.tamper = lambda request, reply: "/w" in request.path and wait(request, reply)
    assert_same(pthrs.load(f"{server.url}/model/", threads=2), arrays)


def test_the_pieces_of_a_distributed_checkpoint_are_parsed_together(server, backend):
    whole = noise(1, 8 * MIB)["w00"].reshape(16, -1)
    pieces = [((row, 0), whole[row : row + 1]) for row in range(16)]
    folders.Distributed().tensor("w", whole.shape, pieces, "int64").write(server.folder)
    with pthrs.open(f"{server.url}/") as checkpoint:
        first = itertools.count()
        server.tamper = in_step(8, lambda reply: next(first) < 8)
        assert_same(checkpoint.load(threads=2), {"w": whole})


def test_one_thread_makes_one_request_at_a_time(server, one):
    with pthrs.open(one[0]) as checkpoint:
        seen = []
        server.tamper = lambda request, reply: seen.extend(fetching_threads())
        assert_same(checkpoint.load(threads=1), one[1])
    assert not seen


def test_a_slow_request_bounds_what_is_fetched_beyond_it(server, one):
    asked, meanwhile = [], []

    def tamper(request, reply):
        asked.append(len(reply.span))
        if 2 * REQUEST in reply.span:
            time.sleep(0.5)
            meanwhile.append(sum(asked))

    with pthrs.open(one[0]) as checkpoint:
        server.tamper = tamper
        assert_same(checkpoint.load(threads=2), one[1])
    assert AHEAD // 2 < meanwhile[0] <= AHEAD + 3 * REQUEST


@pytest.mark.parametrize("cause", ["refusal", "cancellation"])
def test_a_call_that_ends_does_not_wait_for_its_other_requests(server, one, cause):
    released, held, outwaited = threading.Event(), threading.Event(), []

    def tamper(request, reply):
        if reply.span.start > 1.5 * MIB:
            held.set()
            outwaited.append(not released.wait(20))
        elif MIB in reply.span and cause == "refusal":
            held.wait(10)
            reply.become_page(403)
        else:
            time.sleep(0.03)

    def progress(done, total):
        if done and cause == "cancellation":
            held.wait(10)
            raise PermissionError

    with pthrs.open(one[0]) as checkpoint:
        server.tamper = tamper
        with pytest.raises(PermissionError):
            checkpoint.load(threads=2, progress=progress)
        assert not fetching_threads()
        released.set()
        server.tamper = lambda request, reply: None
        assert_same(checkpoint.load(threads=2), one[1])
    assert held.is_set()
    assert not any(outwaited)


def test_a_server_that_allows_few_connections(server, one, monkeypatch):
    monkeypatch.setattr("pthrs._io.remote.http._PAUSES", (0.01, 0.02, 0.1))
    monkeypatch.setattr("pthrs._io.remote.http._BUSY_PAUSES", (0.01, 0.02, 0.1, 1))
    room, refused = threading.Semaphore(2), []

    def tamper(request, reply):
        if room.acquire(blocking=False):
            time.sleep(0.005)
            room.release()
        else:
            refused.append(reply.become_page(429))

    server.tamper = tamper
    assert_same(pthrs.load(one[0], threads=2), one[1])
    assert refused


@pytest.mark.parametrize("others", ["wait", "are refused"])
def test_a_server_that_sends_slowly_on_one_connection(server, small_requests, monkeypatch, others):
    monkeypatch.setattr("pthrs._io.remote.http._PAUSES", (0.01, 0.01, 0.3))
    monkeypatch.setattr("pthrs._io.remote.http._BUSY_PAUSES", (0.01, 0.01, 0.3, 0.3))
    safetensors.numpy.save_file(arrays := noise(1, 4 * REQUEST), server.folder / "one")
    first, done = itertools.count(), threading.Event()

    def trickle(write, data):
        for at in range(0, len(data), step := len(data) // 40 + 1):
            write(data[at : at + step])
            time.sleep(0.03)
        done.set()

    def tamper(request, reply):
        if not next(first):
            reply.body = (server.folder / "one").read_bytes()[reply.span.start : reply.span.stop]
            write = request.wfile.write
            request.wfile.write = lambda data: (trickle if data == reply.body else call)(
                write, data
            )
        elif not done.wait(10 if others == "wait" else 0):
            reply.become_page(503)

    options = {"timeout": 0.5}
    with pthrs.open(f"{server.url}/one", storage_options=options) as checkpoint:
        server.tamper = tamper
        assert_same(checkpoint.load(threads=2), arrays)


@pytest.fixture
def blocks(tmp_path):
    return {"blockcache": {"cache_storage": str(tmp_path / "cache")}}


def test_a_cache_of_blocks_keeps_an_archives_crc_checked(server, blocks):
    with zipfile.ZipFile(path := server.folder / "a.zip", "w") as archive:
        archive.writestr("model", safetensors.numpy.save(noise(1, 12 * MIB)))
    path.write_bytes(forge.flipped(path.read_bytes(), 7 * MIB))
    with pytest.raises(pthrs.CorruptCheckpointError, match="CRC"):
        pthrs.load(
            f"blockcache::zip://model::{server.url}/a.zip", storage_options=blocks, threads=2
        )


def test_a_cache_fetches_each_block_once(server, blocks):
    whole = noise(1, 6 * MIB)["w00"].reshape(16, -1)
    safetensors.numpy.save_file({"w": whole}, server.folder / "one")
    with pthrs.open(f"blockcache::{server.url}/one", storage_options=blocks) as checkpoint:
        assert np.array_equal(checkpoint.read("w", index=np.s_[:, :9], threads=2), whole[:, :9])
    assert server.bytes_sent < 6.5 * MIB


def test_damage_is_its_own_tensors(server, backend, small_requests):
    arrays = noise(5, MIB // 2)
    data = forge.flipped(serving.saved(arrays), arrays["w02"][40_000:40_004].tobytes())
    (server.folder / "model").write_bytes(data)
    with pytest.warns(pthrs.CheckpointWarning, match="w02"):
        loaded = pthrs.load(f"{server.url}/model", errors="skip", threads=2)
    assert_same(loaded, {name: array for name, array in arrays.items() if name != "w02"})


class InPieces(RemoteSource):
    """Bytes that arrive in chunks of odd sizes."""

    def __init__(self, data):
        super().__init__(len(data), None)
        self.data = data

    def _fetch(self, start, end):
        for at in range(start, end, 7001):
            yield self.data[at : min(at + 7001, end)]


@pytest.mark.parametrize("concurrent", [False, True])
@pytest.mark.parametrize("seed", range(10))
def test_a_range_reader_gives_the_right_bytes_in_any_order(small_requests, seed, concurrent):
    rng = random.Random(seed)
    files = [InPieces(np.random.default_rng([seed, n]).bytes(MIB)) for n in range(3)]
    ranges = []
    for file in range(3):
        cuts = sorted(rng.sample(range(MIB), 2 * rng.randrange(4)))
        ranges += [prefetch.Range(file, *span) for span in zip(cuts[::2], cuts[1::2], strict=True)]
    fed, file, offset = prefetch.range_reader(files, ranges, concurrent), 0, 0
    try:
        for _ in range(300):
            if rng.random() < 0.1:
                file, offset = rng.randrange(3), rng.randrange(MIB)
            offset = min(max(offset + rng.choice([0, 0, 0, -30_000, 50, 90_000]), 0), MIB)
            wanted = files[file].data[offset : offset + rng.choice([1, 30, 20_000, 200_000])]
            assert fed.read(file, offset, len(wanted)) == wanted
            offset += len(wanted)
    finally:
        fed.close()
    assert not fetching_threads()
