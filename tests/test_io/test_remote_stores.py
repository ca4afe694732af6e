"""Checkpoints on fsspec's other file systems: in memory, and on a real S3 server."""

import pickle
import sys
import uuid

import fsspec
import numpy as np
import pytest
import safetensors.numpy
from fsspec.implementations.memory import MemoryFileSystem

import pthrs
from pthrs._io.remote.urls import redacted
from support import fixtures, folders, forge
from support.fixtures import assert_identical, assert_same
from support.servers import Bucket

pytestmark = pytest.mark.usefixtures("backend")

W = np.arange(500_000, dtype="float32")


class Place:
    """A new folder on a file system."""

    def __init__(self, root, options):
        self.url, self.options = f"{root}/{uuid.uuid4().hex}", options
        # An instance of its own, as another writer would have.
        self.system = fsspec.core.url_to_fs(root, skip_instance_cache=True, **options)[0]

    def put(self, name, data):
        self.system.pipe_file(f"{self.url}/{name}", data)

    def open(self, name, **keywords):
        return pthrs.open(f"{self.url}/{name}", storage_options=self.options, **keywords)


@pytest.fixture(params=["memory", pytest.param("s3", marks=pytest.mark.external)])
def place(request):
    options = request.getfixturevalue("s3_options") if request.param == "s3" else {}
    return Place(f"{request.param}://models", options)


def test_reads_files_and_slices(place):
    place.put("last.ckpt", fixtures.data("last.ckpt"))
    place.put("large", folders.saved({"w": W}))
    assert_same(place.open("last.ckpt").load(), fixtures.expected("last.ckpt"))
    checkpoint = pickle.loads(pickle.dumps(place.open("large")))
    assert_identical(checkpoint["w"], W)
    assert_identical(checkpoint.read("w", index=np.s_[7::100_000]), W[7::100_000])


@pytest.mark.parametrize("name", folders.FORMATS)
def test_reads_folders(place, name):
    files = list((folders.FOLDER / name).iterdir())
    for file in files:
        place.put(f"m/{file.name}", file.read_bytes())
    for path in ["m", "m/", *(f"m/{file.name}" for file in files if file.suffix == ".json")]:
        folders.assert_is_model(place.open(path, root="auto").load())


def test_names_what_is_missing(place):
    place.put("m/model.safetensors.index.json", b'{"weight_map": {"w": "gone"}}')
    with pytest.raises(pthrs.CorruptCheckpointError, match="'gone' is missing"):
        place.open("m").load()
    with pytest.raises(FileNotFoundError, match="/absent: "):
        place.open("absent")


@pytest.mark.parametrize("other", [-W, W[:9]], ids=["same size", "shorter"])
def test_a_file_that_is_replaced_is_an_error_until_opened_again(place, other):
    place.put("m/model.safetensors", safetensors.numpy.save({"a": W, "w": W}))
    checkpoint = place.open("m")
    place.put("m/model.safetensors", safetensors.numpy.save({"a": other, "w": other}))
    with pytest.raises(pthrs.CorruptCheckpointError, match="changed after it was opened"):
        checkpoint["w"]
    assert_identical(place.open("m")["w"], other)


def test_an_empty_object_does_not_hide_the_folder_of_its_name(external, tmp_path, monkeypatch):
    external.module("s3fs")
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    objects = {"m": b"", "m/": b"", "m/model.safetensors": safetensors.numpy.save({"w": W})}
    with Bucket(tmp_path, objects | {"empty": b""}) as bucket:
        for url in ("s3://models/m", "s3://models/m/"):
            assert_same(pthrs.load(url, storage_options=bucket.options), {"w": W})
        options = {"s3": bucket.options}
        assert_same(pthrs.load("simplecache::s3://models/m", storage_options=options), {"w": W})
        with pytest.raises(pthrs.NotACheckpointError, match="it is empty"):
            pthrs.open("s3://models/empty", storage_options=bucket.options)


def test_a_wrong_secret_is_refused_and_not_shown(s3_options):
    Place("s3://models", s3_options).system.pipe_file("models/private", folders.saved({"w": W}))
    with pytest.raises(PermissionError, match="s3://models/private") as caught:
        pthrs.open("s3://models/private", storage_options=s3_options | {"secret": "hunter2"})
    assert "hunter2" not in str(caught.value)


def test_a_file_system_that_ignores_ranges_is_an_error(monkeypatch):
    place = Place("memory://models", {})
    place.put("model", data := folders.saved({"w": W}))
    monkeypatch.setattr(MemoryFileSystem, "cat_file", lambda *_, **__: data)
    with pytest.raises(OSError, match=f"but got {len(data)}"):
        place.open("model")


def test_file_urls_and_chained_urls(tmp_path):
    (tmp_path / "all.zip").write_bytes(forge.zipped({"in/model.pt": folders.saved({"w": W})}))
    assert_same(pthrs.load(f"zip://in/model.pt::{(tmp_path / 'all.zip').as_uri()}"), {"w": W})
    mapped = pthrs.load(fixtures.path("model.pth").as_uri(), mmap=True)
    assert_same(mapped, fixtures.expected("model.pth"))
    assert not all(array.flags.writeable for array in mapped.values())


def test_says_what_a_url_needs(monkeypatch):
    with pytest.raises(ValueError, match=r"nonesuch://host/model: .*not known"):
        pthrs.open("nonesuch://me:hunter2@host/model")
    monkeypatch.setitem(sys.modules, "fsspec", None)
    with pytest.raises(ModuleNotFoundError, match=r"\[remote\]"):
        pthrs.open("memory://model")


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("https://me:pw@host:8/a?sig=1#x", "https://host:8/a"),
        ("https://me:pa/s?w@rd@host/a?b=c@d", "https://host/a"),
        ("https://token@host/a?b=c@d", "https://host/a"),
        ("https://[::1]:8/a@b", "https://[::1]:8/a@b"),
        ("hf://org/model@main/a", "hf://org/model@main/a"),
        ("zip://a::sftp://me:pw@host/b.zip", "zip://a::sftp://host/b.zip"),
        ("simplecache::s3://key:secret@bucket/\x1b", "simplecache::s3://bucket/\\x1b"),
    ],
)
def test_a_url_is_shown_without_its_credentials(url, shown):
    assert redacted(url) == shown
