"""Tensors as Dask arrays, on threads and on a cluster of processes."""

import os
import pickle

import numpy as np
import pytest
import safetensors.numpy

import pthrs
from support import fixtures, folders, forge
from support.fixtures import assert_identical
from support.servers import HttpServer

W = np.arange(400_000, dtype="float32").reshape(800, 500)


@pytest.fixture(autouse=True)
def dask(external):
    external.module("dask.array")
    dask = external.module("dask")
    with dask.config.set({"array.chunk-size": "200 kB"}):
        yield dask


@pytest.fixture
def path(tmp_path):
    safetensors.numpy.save_file({"w": W}, tmp_path / "model")
    return tmp_path / "model"


@pytest.mark.parametrize("name", ["dtypes.pth", "views.pth", "quantized.pth"])
def test_gives_what_load_gives_even_once_closed(backend, name):
    with pthrs.open(fixtures.path(name)) as checkpoint:
        arrays = {key: checkpoint.to_dask(key) for key in checkpoint}
    for key, wanted in fixtures.expected(name).items():
        assert (arrays[key].shape, arrays[key].dtype) == (wanted.shape, wanted.dtype)
        assert_identical(np.asarray(arrays[key].compute()), wanted, key)


def test_each_chunk_reads_only_its_slice(backend, path):
    with HttpServer(path.parent) as server, pthrs.open(f"{server.url}/model") as checkpoint:
        server.requests.clear()
        array = checkpoint.to_dask("w")
        assert array.chunksize == (100, 500)
        assert not server.requests
        assert_identical(array.blocks[5].compute(), W[500:600])
        assert 200_000 <= server.bytes_sent < 201_000


def test_chunks_follow_the_stored_order(backend):
    data = forge.checkpoint({"t": forge.view(forge.Storage(W.ravel()), 0, (500, 800), (1, 500))})
    array = pthrs.open(data).to_dask("t")
    assert array.chunksize == (500, 100)
    assert_identical(array[::-3, None, 90:410].compute(), W.T[::-3, None, 90:410])


def test_refuses_at_once_what_cannot_be_read(backend):
    vast = forge.view(forge.Storage(W[0]), 0, (1 << 25, 1 << 25), (0, 0))
    beyond = forge.view(forge.Storage(W[0]), 0, (501,), (1,))
    checkpoint = pthrs.open(forge.checkpoint({"vast": vast, "beyond": beyond}))
    failures = {"vast": pthrs.LimitError, "beyond": pthrs.CorruptCheckpointError, "x": KeyError}
    for name, kind in failures.items():
        with pytest.raises(kind):
            checkpoint.to_dask(name)


def test_chunks_never_come_from_a_replacement(backend, path):
    sent = pickle.dumps(pthrs.open(path).to_dask("w"))
    safetensors.numpy.save_file({"w": -W}, path)
    os.utime(path, (1, 1))
    with pytest.raises(pthrs.CorruptCheckpointError, match="changed"):
        pickle.loads(sent).compute()
    assert_identical(pickle.loads(pickle.dumps(pthrs.open(path).to_dask("w"))).compute(), -W)


def test_workers_read_files_folders_and_urls(backend, client, path):
    with HttpServer(path.parent) as server:
        for source in (path, f"{server.url}/model"):
            array = pthrs.open(source, backend=backend).to_dask("w")
            assert len(pickle.dumps(array)) < 10_000
            assert_identical(client.compute(array).result(), W)
    array = pthrs.open(folders.FOLDER / "dcp", backend=backend).to_dask("model.columns")
    assert_identical(client.compute(array).result(), folders.model()["columns"])


def test_a_worker_killed_midway_loses_nothing(backend, client, path):
    mark = path.with_name("killed")

    def die_once(chunk):
        if chunk[0, 0] == W[400, 0] and not mark.exists():
            mark.write_text(str(os.getpid()))
            os.kill(os.getpid(), 9)
        return chunk

    array = pthrs.open(path, backend=backend).to_dask("w").map_blocks(die_once, meta=W[:0])
    assert_identical(client.compute(array).result(timeout=60), W)
    assert int(mark.read_text()) != os.getpid()
