"""`simplecache::`, `filecache::` and `blockcache::`."""

import gzip
import time
import zipfile

import fsspec
import pytest
import safetensors.numpy

import pthrs
from support import folders
from support.fixtures import assert_identical, assert_same
from support.remote import ARRAYS, MIB, NEGATED, noise, replace, write_shards
from support.servers import HttpServer

WHOLE = ["simplecache", "filecache"]
each_kind = pytest.mark.parametrize("kind", [*WHOLE, "blockcache"])


@pytest.fixture
def cached(tmp_path, kind):
    """Opens a URL through the cache."""

    def open_cached(url, **options):
        options["cache_storage"] = str(tmp_path / "cache")
        return pthrs.open(f"{kind}::{url}", storage_options={kind: options})

    return open_cached


@each_kind
def test_what_was_read_once_needs_no_server(server, url, cached):
    folders.copied("hub_bin", server.folder)
    with HttpServer(server.folder) as gone:
        urls = [f"{gone.url}/hub_bin{end}" for end in ("", "/", "/pytorch_model.bin.index.json")]
        assert_same(cached(f"{gone.url}/model").load(), ARRAYS)
        assert gone.bytes_sent < 3.8 * MIB
        gone.requests.clear()
        assert_same(cached(f"{gone.url}/model").load(), ARRAYS)
        assert not gone.requests
        folders.assert_is_model(cached(urls[0]).load())
    assert_same(cached(f"{gone.url}/model").load(), ARRAYS)
    for place in urls:
        folders.assert_is_model(cached(place).load())
    for name in ("other", "other/"):
        with pytest.raises(ConnectionError):
            cached(f"{gone.url}/{name}")


@each_kind
@pytest.mark.parametrize("how", ["dropped", "refused", "a page"])
def test_a_broken_download_leaves_nothing_wrong_behind(server, url, cached, how):
    def tamper(_, reply):
        if how == "a page":
            reply.become_page(200)
        elif reply.span.stop > 2 * MIB:
            reply.cut = max(2 * MIB - reply.span.start, 0)
            if how == "refused" and reply.span.start > MIB:
                reply.become_page(403)

    server.tamper = tamper
    with pytest.raises(pthrs.NotACheckpointError if how == "a page" else OSError):
        cached(url).load()
    assert not list((server.folder / "cache").rglob("*.part"))
    server.tamper = lambda *_: None
    assert_same(cached(url).load(), ARRAYS)


@each_kind
def test_a_file_that_changes_while_it_is_fetched_is_not_kept(server, url, cached):
    server.tamper = lambda _, reply: len(reply.span) > MIB // 2 and replace(server.folder / "model")
    with pytest.raises(pthrs.CorruptCheckpointError, match="changed after it was opened"):
        cached(url).load()
    server.tamper = lambda *_: None
    assert_same(cached(url).load(), NEGATED)


@each_kind
def test_a_cache_stores_no_credentials(server, url, cached):
    signed = url.replace("//", "//me:hunter2@") + "?token=hunter2"
    assert_same(cached(signed, same_names=True).load(), ARRAYS)
    for path in (server.folder / "cache").rglob("*"):
        assert "hunter2" not in path.name
        assert path.is_dir() or b"hunter2" not in path.read_bytes()


@each_kind
def test_without_a_folder_the_process_keeps_the_copy(server, url, kind):
    pthrs.load(f"{kind}::{url}")
    server.requests.clear()
    assert_same(pthrs.load(f"{kind}::{url}"), ARRAYS)
    assert not server.requests


@pytest.mark.parametrize("kind", WHOLE)
@pytest.mark.parametrize("first", ["fsspec", "pthrs"])
def test_shares_whole_files_with_fsspec(server, url, cached, kind, first):
    def with_fsspec():
        options = {"cache_storage": str(server.folder / "cache")}
        with fsspec.open(f"{kind}::{url}", **{kind: options}) as file:
            return safetensors.numpy.load(file.read())

    readers = [with_fsspec, lambda: cached(url).load()]
    for read in readers if first == "fsspec" else reversed(readers):
        server.requests.clear()
        assert_same(dict(sorted(read().items())), ARRAYS)
    assert not server.requests


@pytest.mark.parametrize("kind", ["filecache", "blockcache"])
@pytest.mark.parametrize("option", [{"check_files": True}, {"expiry_time": 3600}])
def test_a_copy_is_renewed_as_the_options_say(server, url, cached, option, monkeypatch):
    cached(url).load()
    replace(server.folder / "model")
    monkeypatch.setattr(time, "time", lambda now=time.time: now() + 7200)
    assert_same(cached(url).load(), ARRAYS)
    assert_same(cached(url, **option).load(), NEGATED)


@pytest.mark.parametrize("kind", ["blockcache"])
def test_blocks_are_fetched_as_needed_and_never_from_two_versions(server, cached):
    old, url = noise(8, MIB), f"{server.url}/model"
    safetensors.numpy.save_file(old, server.folder / "model")
    assert_identical(cached(url)["w04"], old["w04"])
    assert server.bytes_sent < 3.5 * MIB
    new = {name: -array for name, array in old.items()}
    safetensors.numpy.save_file(new, server.folder / "model")
    with pytest.raises(pthrs.CorruptCheckpointError, match=r"changed after.*open it again"):
        cached(url).load()
    assert_same(cached(url).load(), new)


@each_kind
def test_a_folder_is_never_completed_from_a_later_save(server, cached):
    write_shards(server.folder / "m", ARRAYS)
    server.tamper = lambda request, reply: "w2" in request.path and reply.become_page(403)
    with pytest.raises(PermissionError):
        cached(f"{server.url}/m/").load()
    server.tamper = lambda *_: None
    write_shards(server.folder / "m", NEGATED)
    with pytest.raises(pthrs.CorruptCheckpointError, match="changed after part of it was cached"):
        cached(f"{server.url}/m/").load()
    assert_same(cached(f"{server.url}/m/").load(), NEGATED)


@each_kind
def test_one_name_in_two_archives_is_two_files(server, cached, kind):
    for name, arrays in (("a", ARRAYS), ("b", NEGATED)):
        with zipfile.ZipFile(server.folder / name, "w") as archive:
            archive.writestr("model", folders.saved(arrays))
        assert_same(cached(f"zip://model::{server.url}/{name}").load(), arrays)
        assert_same(pthrs.load(f"zip://model::{kind}::{server.url}/{name}"), arrays)


@pytest.mark.parametrize("kind", WHOLE)
def test_keeps_the_name_and_inflates_if_asked(server, cached):
    (server.folder / "model.gz").write_bytes(gzip.compress(data := folders.saved(ARRAYS), 0))
    checkpoint = cached(f"{server.url}/model.gz", compression="infer", same_names=True)
    assert_same(checkpoint.load(), ARRAYS)
    assert (server.folder / "cache" / "model.gz").read_bytes() == data
