"""Checkpoints over HTTP: what they cost, and servers that misbehave."""

import gc
import json
import multiprocessing
import os
import pickle
import random
import shutil
import struct
import threading
import traceback
import zipfile

import numpy as np
import pytest
import safetensors.numpy

import pthrs
from support import fixtures, folders, forge
from support.fixtures import assert_identical, assert_same
from support.remote import ARRAYS, MIB, replace
from support.servers import LOOPBACK, HttpServer, free_ports

pytestmark = pytest.mark.usefixtures("backend")


def test_reads_every_kind_of_file(server):
    for name in fixtures.COMPLETE:
        shutil.copy(fixtures.path(name), server.folder)
        assert_same(pthrs.load(f"{server.url}/{name}"), fixtures.expected(name))


def test_slices_streams_and_conversions_match(server):
    stored = forge.Storage(ARRAYS["w1"].ravel())
    tensors = {"w": forge.tensor(ARRAYS["w0"]), "t": forge.view(stored, 0, (500, 600), (1, 500))}
    tensors["tail"] = forge.view(stored, 200_000, (10, 100), (90, 1))
    wanted = {"w": ARRAYS["w0"], "t": ARRAYS["w1"].T}
    wanted["tail"] = ARRAYS["w1"].ravel()[200_000 + 90 * np.arange(10)[:, None] + np.arange(100)]
    files = forge.containers(tensors) | {"deflated": forge.checkpoint(tensors, deflate=True)}
    rng = random.Random(0)
    for name, data in files.items():
        (server.folder / name).write_bytes(data)
        with pthrs.open(f"{server.url}/{name}") as checkpoint:
            assert_same(checkpoint.load(mmap=True), wanted)
            assert_same(dict(checkpoint.stream()), wanted)
            checkpoint.verify()
            for key in list(wanted) * 6:
                steps = [rng.choice([1, 3, -1, 200]) for _ in range(2)]
                index = tuple(slice(rng.randrange(500), None, step) for step in steps)
                assert_identical(checkpoint.read(key, index=index), wanted[key][index])
        pthrs.convert(f"{server.url}/{name}", server.folder / f"{name}.safetensors")
        np.testing.assert_equal(
            safetensors.numpy.load_file(server.folder / f"{name}.safetensors"), wanted
        )


class Sparse:
    """A file in which large writes of zeros become holes."""

    def __init__(self, file):
        self.tell, self.seek, self.flush, self._file = file.tell, file.seek, file.flush, file

    def write(self, data):
        self.seek(len(data), os.SEEK_CUR) if data is ZEROS else self._file.write(data)
        return len(data)


ZEROS = bytes(MIB)
MARK = np.arange(MIB // 4, dtype="float32")
# 1 GiB in all. Each tensor is zeros, but for its last mebibyte.
MEBIBYTES = {"small": 1, "large": 255} | {f"layers.{n}.weight": 16 for n in range(48)}
BIASES = {f"layers.{n}.bias": 0 for n in range(2000)}


@pytest.fixture(scope="module")
def gigabyte(tmp_path_factory):
    folder, sizes = tmp_path_factory.mktemp("gigabyte"), MEBIBYTES | BIASES

    def write(file, size):
        for data in [ZEROS] * (size - 1) + [MARK.tobytes() if size else b""]:
            file.write(data)

    counts = {name: size * len(MARK) for name, size in sizes.items()}
    state = {
        k: forge.view(forge.Storage(MARK[:0], count=n), 0, (n,), (1,)) for k, n in counts.items()
    }
    with (folder / "zip").open("wb") as file, zipfile.ZipFile(Sparse(file), "w") as archive:
        for name, data in forge.records(state).items():
            with archive.open(name, "w") as entry:
                key = name.removeprefix("archive/data/")
                write(entry, list(sizes.values())[int(key)]) if key.isdigit() else entry.write(data)

    header, at = {}, 0
    for name, count in counts.items():
        header[name] = {
            "dtype": "F32",
            "shape": [count],
            "data_offsets": [at, at := at + 4 * count],
        }
    with (folder / "safetensors").open("wb") as file:
        text = json.dumps(header).encode()
        file.write(struct.pack("<Q", len(text)) + text)
        for size in sizes.values():
            write(Sparse(file), size)
    yield folder
    shutil.rmtree(folder)


@pytest.mark.parametrize("file", ["zip", "safetensors"])
@pytest.mark.parametrize("name", ["small", "large", "layers.20.weight"])
@pytest.mark.parametrize("threads", [1, 2])
def test_one_tensor_of_a_gigabyte_costs_little_more_than_itself(gigabyte, file, name, threads):
    with HttpServer(gigabyte) as server:
        array = pthrs.load(f"{server.url}/{file}", names=[name], threads=threads)[name]
    assert array.nbytes == MEBIBYTES[name] * MIB
    assert_identical(array[-len(MARK) :], MARK)
    assert not array[: -len(MARK)].any()
    parts = {"small": 1, "large": 32, "layers.20.weight": 8}[name] if threads > 1 else 1
    assert len(server.requests) <= {"zip": 6, "safetensors": 3}[file] + parts
    assert server.bytes_sent <= array.nbytes + MIB


@pytest.mark.parametrize("file", ["zip", "safetensors"])
def test_listing_and_slicing_fetch_only_what_they_need(gigabyte, file):
    with HttpServer(gigabyte) as server, pthrs.open(f"{server.url}/{file}") as checkpoint:
        assert sum(info.nbytes for info in checkpoint.tensors.values()) == 1024 * MIB
        assert len(server.requests) <= 5
        assert_identical(checkpoint.read("large", index=np.s_[-100:]), MARK[-100:])
        assert checkpoint.read("large", index=np.s_[:: 8 * MIB]).shape == (8,)
        assert server.bytes_sent <= MIB


def test_neighbours_share_a_request(server):
    arrays = {f"w{n}": np.full(1000, n) for n in range(500)}
    for name, data in forge.containers({k: forge.tensor(a) for k, a in arrays.items()}).items():
        (server.folder / name).write_bytes(data)
        server.requests.clear()
        assert_same(pthrs.load(f"{server.url}/{name}"), arrays)
        assert len(server.requests) <= 8


def test_distant_tensors_are_fetched_at_once(server, url):
    both = threading.Barrier(2, timeout=20)
    with pthrs.open(url) as checkpoint:
        server.tamper = lambda _, reply: len(reply.span) > MIB and both.wait()
        loaded = checkpoint.load(names=["w0", "w2"], threads=2)
    assert_same(loaded, {name: ARRAYS[name] for name in loaded})


def test_progress_is_reported_and_can_stop_the_call(url):
    calls = []
    pthrs.load(url, progress=lambda *counts: calls.append((*counts, threading.get_ident())))
    assert calls[-1] == (3_600_000, 3_600_000, threading.get_ident())
    with pytest.raises(ZeroDivisionError):
        pthrs.load(url, progress=lambda done, total: done and 1 / 0)


@pytest.mark.parametrize("from_the_start", [True, False])
def test_a_server_that_ignores_ranges(server, url, from_the_start):
    server.ranges = not from_the_start
    with pthrs.open(url) as checkpoint:
        server.ranges = False
        assert_identical(checkpoint["w1"], ARRAYS["w1"])
    assert not from_the_start or len(server.requests) == 1


@pytest.mark.parametrize("how", ["short", "early", "unknown size"])
def test_a_server_that_sends_another_range(server, url, how):
    def tamper(_, reply):
        if reply.status == 206:
            start, stop = reply.span.start, reply.span.stop
            reply.span = range(start // 2, stop) if how == "early" else reply.span[:200_000]
            size = "*" if how == "unknown size" else reply.headers["Content-Range"].split("/")[1]
            reply.headers["Content-Range"] = f"bytes {reply.span.start}-{reply.span[-1]}/{size}"

    server.tamper = tamper
    assert_same(pthrs.load(url), ARRAYS)


def test_dropped_connections_are_resumed(server, url):
    server.tamper = lambda _, reply: setattr(reply, "cut", 150_000)
    assert_same(pthrs.load(url), ARRAYS)
    assert len(server.requests) > 20


@pytest.mark.parametrize("ranges", [True, False])
def test_connections_that_always_drop_are_an_error(server, url, ranges):
    server.ranges, server.tamper = ranges, lambda _, reply: setattr(reply, "cut", 0)
    with pytest.raises(ConnectionError, match="/model: the connection failed"):
        pthrs.load(url, errors="skip")


def test_a_passing_failure_is_tried_again(server, url):
    server.tamper = lambda _, reply: len(server.requests) % 2 or reply.become_page(503)
    assert_same(pthrs.load(url, threads=1), ARRAYS)


@pytest.mark.parametrize(
    ("status", "kind"),
    [
        (403, PermissionError),
        (404, FileNotFoundError),
        (500, OSError),
        (400, OSError),
        (200, OSError),
    ],
)
def test_an_error_page_is_never_data(server, url, status, kind):
    with pthrs.open(url) as checkpoint:
        server.tamper = lambda _, reply: reply.become_page(status)
        with pytest.raises(kind, match=f"/model: .*status {status}|no such file"):
            checkpoint.load()
    with pytest.raises(pthrs.NotACheckpointError if status == 200 else kind, match="/model: "):
        pthrs.open(url)


def test_says_what_an_empty_file_or_a_page_is(server):
    for content, what in ((b"", "empty"), (b"<html>Sign in</html>", "HTML")):
        (server.folder / "model").write_bytes(content)
        with pytest.raises(pthrs.NotACheckpointError, match=what):
            pthrs.open(f"{server.url}/model")


@pytest.mark.parametrize("when", ["between requests", "during the last answer", "to a shorter one"])
def test_a_file_that_changes_is_an_error(server, url, when):
    with pthrs.open(url) as checkpoint:
        if when == "between requests":
            replace(server.folder / "model")
        elif when == "to a shorter one":
            os.truncate(server.folder / "model", 1000)
        else:
            server.tamper = lambda *_: replace(server.folder / "model")
        with pytest.raises(pthrs.CorruptCheckpointError, match="changed after it was opened"):
            checkpoint["w1"]


def test_a_silent_server_times_out(server, url):
    done = threading.Event()
    server.tamper = lambda *_: done.wait(20)
    with pytest.raises(TimeoutError, match="/model: the server did not answer"):
        pthrs.open(url, storage_options={"timeout": 0.05})
    done.set()


def test_a_closed_checkpoint_makes_no_request(server, url):
    checkpoint = pthrs.open(url)
    checkpoint.close()
    with pytest.raises(ValueError, match="closed"):
        checkpoint["w1"]
    assert len(server.requests) == 1


@pytest.mark.parametrize("listings", [True, False])
@pytest.mark.parametrize("name", folders.FORMATS)
def test_reads_folders(server, name, listings):
    folders.copied(name, server.folder)
    server.listings = listings
    for place in (f"{server.url}/{name}/", f"{server.url}/{name}"):
        if name == "saved_offsets" and not listings:
            with pytest.raises(FileNotFoundError):
                pthrs.open(place)
            continue
        with pthrs.open(place, root="auto") as checkpoint:
            assert checkpoint.format == folders.FORMATS[name]
            folders.assert_is_model(checkpoint.load())


@pytest.mark.parametrize("status", [200, 403])
def test_reads_a_folder_where_absent_files_are_not_404(server, status):
    folders.copied("hub_bin", server.folder)
    server.tamper = lambda _, reply: reply.status == 404 and reply.become_page(status)
    folders.assert_is_model(pthrs.load(f"{server.url}/hub_bin/"))


def test_an_index_names_files_and_not_urls(server):
    (server.folder / "sub").mkdir()
    name = "%2e%2e/a b?#.bin"
    (server.folder / "a b").write_bytes(folders.saved({"w": ARRAYS["w1"]}))
    folders.write_index(server.folder / "sub", {"w": name})
    url = f"{server.url}/sub/pytorch_model.bin.index.json"
    with pytest.raises(pthrs.CorruptCheckpointError, match=r"a b\?#\.bin' is missing"):
        pthrs.load(url)
    (server.folder / "sub" / "%2e%2e").mkdir()
    (server.folder / "a b").rename(server.folder / "sub" / name)
    assert_same(pthrs.load(url), {"w": ARRAYS["w1"]})


def test_credentials_reach_every_shard_and_are_not_shown(server):
    folders.copied("hub_bin", server.folder)
    seen = set()
    server.tamper = lambda request, _: seen.add(
        (request.headers["Authorization"], request.headers["X-Key"], request.path.split("?")[1])
    )
    url = server.url.replace("//", "//me:hunter2@") + "/hub_bin/?token=s3cret"
    with pthrs.open(url, storage_options={"headers": {"X-Key": "k"}}) as checkpoint:
        folders.assert_is_model(checkpoint.load())
    assert seen == {("Basic bWU6aHVudGVyMg==", "k", "token=s3cret")}
    assert checkpoint.source == f"{server.url}/hub_bin/"
    assert "hunter2" not in repr(checkpoint)


@pytest.mark.parametrize("fault", [403, 404, 500, 200, "loop", "garbled", "refused", "invalid"])
def test_credentials_stay_out_of_errors(server, url, fault):
    def tamper(request, reply):
        reply.become_page(fault if isinstance(fault, int) else 302)
        reply.headers["Location"] = f"{url}?signature=other-s3cret"
        if fault == "garbled":
            request.wfile.write(f"nonsense {request.path}\r\n\r\n".encode())

    server.tamper = tamper
    port = free_ports(1)[0] if fault == "refused" else server.server_port
    password = "hunter2/hunter2" if fault == "invalid" else "hunter2"
    with pytest.raises((OSError, ValueError), match=f"{port}/model") as caught:
        pthrs.load(f"http://me:{password}@{LOOPBACK}:{port}/model?token=s3cret")
    error = caught.value
    while error is not None:
        shown = "".join(traceback.format_exception_only(error)) + repr(error)
        assert "hunter2" not in shown
        assert "s3cret" not in shown
        error = error.__cause__ or error.__context__


def test_pickles_as_a_reference(url):
    with pthrs.open(url) as checkpoint:
        data = pickle.dumps(checkpoint)
    assert len(data) < 500
    assert_same(pickle.loads(data).load(), ARRAYS)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_child_and_parent_both_read_after_a_fork(url):
    held = [pthrs.open(url, storage_options={"skip_instance_cache": True})]

    def read_and_drop():
        assert_same(held.pop().load(), ARRAYS)
        gc.collect()

    child = multiprocessing.get_context("fork").Process(target=read_and_drop, daemon=True)
    child.start()
    child.join(30)
    assert child.exitcode == 0
    read_and_drop()
