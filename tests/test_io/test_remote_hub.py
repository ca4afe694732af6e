"""`hf://`, with the real client and a hub of our own."""

import multiprocessing
import pickle
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest
import safetensors.numpy

import pthrs
from support import folders
from support.fixtures import assert_identical, assert_same
from support.remote import ARRAYS, MIB, NEGATED, noise, write_shards
from support.servers import LOOPBACK, HubServer


@pytest.fixture
def hub(external, tmp_path, monkeypatch):
    """The client knows of no other hub, and of no token of the user's."""
    with HubServer(tmp_path) as hub:
        settings = {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path / "home"), "no_proxy": LOOPBACK}
        for name, value in (settings | {"HF_HUB_DISABLE_TELEMETRY": "1"}).items():
            monkeypatch.setenv(name, value)
        constants = external.module("huggingface_hub.constants")
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        template = hub.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        hub.options = {"endpoint": hub.url, "token": "dummy-token"}
        hub.open = lambda path: pthrs.open(f"hf://org/{path}", storage_options=hub.options)
        yield hub
        external.module("huggingface_hub").close_session()


def calls(hub):
    return [path for path, _ in hub.requests if path.startswith("/api/")]


@pytest.mark.usefixtures("backend")
def test_each_byte_is_fetched_once(hub):
    arrays = noise(3, 9 * MIB)
    (hub.commit() / "pytorch_model.bin").write_bytes(folders.saved(arrays))
    assert_same(hub.open("model").load(), arrays)
    assert hub.bytes_sent < 27.5 * MIB


@pytest.mark.usefixtures("backend")
def test_many_shards_take_few_calls(hub):
    arrays, tokens = noise(20, 100_000), set()
    write_shards(hub.commit(), arrays)
    hub.tamper = lambda request, _: tokens.add(request.headers["Authorization"])
    assert_same(hub.open("model").load(threads=4), arrays)
    assert len(calls(hub)) <= 4
    assert tokens == {"Bearer dummy-token"}


def test_a_file_is_resolved_once(hub):
    arrays = noise(3, 4 * MIB)
    safetensors.numpy.save_file(arrays, hub.commit() / "model.safetensors")
    assert_same(hub.open("model").load(), arrays)
    assert sum("/resolve/" in path for path, _ in hub.requests) == 1


@pytest.mark.parametrize("fault", ["ignores ranges", "drops a connection"])
def test_reads_from_a_faulty_mirror(hub, fault):
    arrays = noise(3, 4 * MIB)
    safetensors.numpy.save_file(arrays, hub.commit() / "model.safetensors")
    if fault == "ignores ranges":
        hub.ranges = False
    else:
        hub.tamper = lambda _, reply: reply.span and setattr(reply, "cut", MIB)
    assert_same(hub.open("model").load(), arrays)


def test_a_push_does_not_reach_an_open_checkpoint(hub, tmp_path):
    write_shards(hub.commit(), ARRAYS)
    checkpoint = hub.open("model")
    pickled = pickle.dumps(checkpoint)
    write_shards(hub.commit(), NEGATED)
    assert_same(checkpoint.load(), ARRAYS)
    assert_same(hub.open("model").load(), NEGATED)
    with pytest.raises(pthrs.CorruptCheckpointError, match="changed after it was pickled"):
        pickle.loads(pickled)


def test_other_processes_read_the_same_commit(hub, tmp_path):
    write_shards(hub.commit(), ARRAYS)

    class Pool(ProcessPoolExecutor):
        def submit(self, *task):
            write_shards(hub.commit(), NEGATED)
            return super().submit(*task)

    with Pool(1, multiprocessing.get_context("spawn")) as pool:
        out = tmp_path / "out.safetensors"
        pthrs.convert("hf://org/model", out, storage_options=hub.options, executor=pool)
    np.testing.assert_equal(safetensors.numpy.load_file(out), ARRAYS)


def test_revisions_subfolders_and_files(hub):
    write_shards(first := hub.commit("refs/pr/1"), NEGATED)
    write_shards(hub.commit() / "a b", ARRAYS)
    for path in ("model/a b", "model@main/a b/", "model/a b/model.safetensors.index.json"):
        assert_same(hub.open(path).load(), ARRAYS)
    for path in ("model@refs/pr/1", f"model@{first.name}"):
        assert_same(hub.open(path).load(), NEGATED)
    assert_identical(hub.open("model/a b/w1.safetensors")["w1"], ARRAYS["w1"])
    for path in ("absent", "model@absent", "model/absent"):
        with pytest.raises(FileNotFoundError, match=path):
            hub.open(path)


def test_a_cached_model_needs_no_hub(hub, tmp_path):
    write_shards(hub.commit(), ARRAYS)
    options = {"hf": hub.options, "cache_storage": str(tmp_path / "cache")}
    for _ in range(2):
        assert_same(pthrs.load("simplecache::hf://org/model", storage_options=options), ARRAYS)
        hub.tamper = lambda _, reply: reply.become_page(502)
