"""Writing to a store's URL, and to a file object."""

import io
import json
import os

import fsspec
import numpy as np
import pytest

import pthrs
from support import fixtures, forge
from support.fixtures import assert_same
from support.model_folders import PIPELINE, built
from support.servers import HttpServer
from support.writing import OUTPUTS, arrays, contents, generation, written

SHARDS = OUTPUTS["safetensors shards"][1]


class Store:
    """A folder in an fsspec file system."""

    def __init__(self, url, options):
        self.url, self.options = url, {"storage_options": options}
        self.system, self.path = fsspec.core.url_to_fs(url, **options)

    def contents(self):
        self.system.invalidate_cache()
        # The server lists a folder that has been emptied as a file.
        paths = [path for path in self.system.find(self.path) if path.rstrip("/") != self.path]
        return {path[len(self.path) + 1 :]: self.system.cat_file(path) for path in paths}


@pytest.fixture(params=["memory", pytest.param("s3", marks=pytest.mark.external)])
def store(request):
    name = os.urandom(4).hex()
    if request.param == "memory":
        return Store(f"memory://{name}", {})
    return Store(f"s3://models/{name}", request.getfixturevalue("s3_options"))


def only_files(folder):
    return {name: data for name, data in contents(folder).items() if data is not None}


@pytest.mark.parametrize("kind", OUTPUTS)
def test_it_gets_the_same_bytes_as_a_disk(store, tmp_path, kind):
    name, keywords = OUTPUTS[kind]
    paths = pthrs.save(arrays(), tmp_path / name, **keywords)
    urls = pthrs.save(arrays(), f"{store.url}/{name}", **keywords, **store.options)
    assert urls == [f"{store.url}/{path.relative_to(tmp_path).as_posix()}" for path in paths]
    assert store.contents() == only_files(tmp_path)


@pytest.mark.parametrize(("old", "new"), [("torch shards", "safetensors shards"), ("dcp", "split")])
def test_overwriting_replaces_the_weights_alone(store, tmp_path, old, new):
    store.system.pipe_file(f"{store.path}/notes.txt", b"mine")
    pthrs.save(arrays(1), store.url, **OUTPUTS[old][1], **store.options)
    keywords = {**OUTPUTS[new][1], **store.options}
    with pytest.raises(FileExistsError, match="overwrite=True"):
        pthrs.save(arrays(2), store.url, **keywords)
    pthrs.save(arrays(2), store.url, overwrite=True, **keywords)
    wanted = written(pthrs.save(arrays(2), tmp_path, **OUTPUTS[new][1]))
    assert store.contents() == {"notes.txt": b"mine", **wanted}


@pytest.mark.parametrize("earlier", [False, True])
@pytest.mark.parametrize("kind", ["torch", "safetensors shards"])
def test_a_failure_leaves_what_was_there(store, kind, earlier):
    name, keywords = OUTPUTS[kind]
    keywords = {"overwrite": True, **keywords, **store.options}
    if earlier:
        pthrs.save(arrays(1), f"{store.url}/{name}", **keywords)
    before = store.contents()
    source = forge.checkpoint({name: forge.tensor(array) for name, array in arrays().items()})

    def fail_near_the_end(done, total):
        if done > 0.9 * total:
            raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        pthrs.convert(source, f"{store.url}/{name}", progress=fail_near_the_end, **keywords)
    assert store.contents() == before


def test_a_model_folder_is_rewritten_into_it_and_in_place(store, tmp_path):
    source = built(tmp_path / "old", PIPELINE)
    pthrs.rewrite(source, store.url, **store.options)
    pthrs.rewrite(store.url, store.url, dtype="fp16", overwrite=True, **store.options)
    pthrs.rewrite(source, tmp_path / "new", dtype="fp16")
    assert store.contents() == only_files(tmp_path / "new")
    assert json.loads(store.contents()["text_encoder/config.json"])["dtype"] == "float16"


def test_a_training_checkpoint_is_not_stripped_in_place(store):
    store.system.pipe_file(f"{store.path}/last.ckpt", fixtures.data("last.ckpt"))
    url = f"{store.url}/last.ckpt"
    with pytest.raises(pthrs.UnsupportedError, match="'epoch'"):
        pthrs.convert(url, url, overwrite=True, **store.options)


def test_a_cluster_converts_from_a_store_to_a_store(client, s3_options, monkeypatch):
    store = Store(f"s3://models/{os.urandom(4).hex()}", s3_options)
    (source,) = pthrs.save(arrays(3), f"{store.url}/in.pt", **store.options)
    # No folder is made here for the workers to see.
    monkeypatch.setattr(os, "mkdir", None)
    out = f"{store.url}/out/"
    pthrs.convert(source, out, executor=client.get_executor(), **SHARDS, **store.options)
    monkeypatch.undo()
    assert generation(out, **store.options) == 3


def test_one_servers_options_do_not_reach_another_kind(tmp_path, monkeypatch):
    seen, url_to_fs = [], fsspec.core.url_to_fs
    monkeypatch.setattr(fsspec.core, "url_to_fs", lambda url, **o: seen.append(o) or url_to_fs(url))
    pthrs.save(arrays(), tmp_path / "a.pt")
    options = {"headers": {"Authorization": "made-up"}, "memory": {"marker": 1}}
    with HttpServer(tmp_path) as server:
        destination = f"memory://{os.urandom(4).hex()}/a.pt"
        pthrs.convert(f"{server.url}/a.pt", destination, storage_options=options)
    assert seen[-1] == {"marker": 1}


def test_a_file_url_is_a_path(tmp_path):
    assert pthrs.save(arrays(), (tmp_path / "a.pt").as_uri()) == [tmp_path / "a.pt"]


class Pipe(io.RawIOBase):
    """It cannot seek, and takes a few bytes at a time."""

    def __init__(self):
        self.data = bytearray()

    def write(self, data):
        self.data += data[:100]
        return min(len(data), 100)


@pytest.mark.parametrize("format", ["torch", "safetensors"])
def test_a_file_object_gets_the_same_bytes_as_a_path(tmp_path, format):
    (path,) = pthrs.save(arrays(), tmp_path / "a", format=format)
    assert pthrs.save(arrays(), pipe := Pipe(), format=format) == []
    pthrs.convert(path, buffer := io.BytesIO(), format=format)
    pthrs.save_object(arrays(), other := io.BytesIO())
    assert pipe.data == path.read_bytes()
    assert_same(pthrs.load(buffer.getvalue(), names=list(arrays())), arrays())
    assert_same(pthrs.load(other.getvalue()), arrays())


def test_a_file_object_starts_again_only_if_it_can_seek():
    tensors = {"small": np.ones(2, "f4"), "large": np.full(2, 1e6, "f4")}
    with pytest.raises(pthrs.UnsupportedError, match="cannot seek"):
        pthrs.save(tensors, Pipe(), format="torch", dtype="fp16")
    (buffer := io.BytesIO()).write(b"mine")
    with pytest.warns(pthrs.CheckpointWarning, match="'large' will stay as stored"):
        pthrs.save(tensors, buffer, format="torch", dtype="fp16")
    assert buffer.getvalue()[:4] == b"mine"
    assert_same(pthrs.load(buffer.getvalue()[4:]), {**tensors, "small": np.ones(2, "f2")})


@pytest.mark.parametrize(
    ("destination", "keywords", "error", "message"),
    [
        (io.BytesIO(), {}, ValueError, "format="),
        (io.BytesIO(), SHARDS, ValueError, "holds one file"),
        (io.StringIO(), {"format": "torch"}, TypeError, "text mode"),
        (3, {"format": "torch"}, TypeError, "destination must be"),
    ],
)
def test_what_a_file_object_cannot_be(destination, keywords, error, message):
    with pytest.raises(error, match=message):
        pthrs.save(arrays(), destination, **keywords)
