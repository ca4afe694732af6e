"""File systems that share a cursor or a connection: archives, FTP, and any that is unknown."""

import io
import pickle
import tarfile
import threading
import zipfile
from concurrent.futures import ThreadPoolExecutor

import fsspec
import numpy as np
import pytest
import safetensors.numpy
from fsspec.implementations.memory import MemoryFileSystem
from fsspec.spec import AbstractBufferedFile

import pthrs
from support import folders
from support.fixtures import assert_identical, assert_same
from support.remote import ARRAYS, MIB, NEGATED, noise, replace, write_shards
from support.servers import ftp_server

SHARDED = noise(8, MIB)
KINDS = ["zip", "deflated.zip", "tar", "tar.gz"]


def pack(folder, kind, files):
    """Gives the protocol that reads it, and its name."""
    path = folder / f"all.{kind}"
    if kind.endswith("zip"):
        method = zipfile.ZIP_STORED if kind == "zip" else zipfile.ZIP_DEFLATED
        with zipfile.ZipFile(path, "w", method, compresslevel=0) as archive:
            for name, data in files.items():
                archive.writestr(name, data)
        return "zip", path.name
    options = {"mode": "w"} if kind == "tar" else {"mode": "w:gz", "compresslevel": 0}
    with tarfile.open(path, **options) as archive:
        for name, data in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return "tar", path.name


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    folder = write_shards(tmp_path_factory.mktemp("shards"), SHARDED)
    return {f"m/{file.name}": file.read_bytes() for file in folder.iterdir()}


@pytest.mark.usefixtures("backend")
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("behind", ["http", "file", "memory", "dir"])
def test_threads_get_the_right_weights_from_an_archive(server, shards, kind, behind):
    protocol, name = pack(server.folder, kind, shards)
    path = server.folder / name
    url = f"{protocol}://m::{server.url}/{name}"
    if behind == "file":
        url = f"{protocol}://m::{path.as_uri()}"
    elif behind == "dir":
        url = f"dir://m::{protocol}://::{server.url}/{name}"
    elif behind == "memory":
        MemoryFileSystem().pipe_file(f"/chains/{name}", path.read_bytes())
        url = f"{protocol}://m::memory://chains/{name}"
    with ThreadPoolExecutor(2) as pool:
        for loaded in pool.map(lambda _: pthrs.load(url, threads=4), range(2)):
            assert_same(loaded, SHARDED)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("save", [folders.saved, safetensors.numpy.save])
def test_an_archive_is_fetched_once(server, kind, save):
    arrays = noise(5, 4 * MIB)
    protocol, name = pack(server.folder, kind, {"model": save(arrays)})
    assert_same(pthrs.load(f"{protocol}://model::{server.url}/{name}"), arrays)
    assert server.bytes_sent < 21 * MIB


@pytest.mark.parametrize("kind", ["zip", "tar"])
def test_one_tensor_of_a_stored_member_costs_little_more_than_itself(server, kind):
    _, name = pack(server.folder, kind, {"other": bytes(MIB), "a b": folders.saved(SHARDED)})
    seen, options = set(), {"http": {"headers": {"X-Key": "k"}}}
    server.tamper = lambda request, _: seen.add(request.headers["X-Key"])
    with pthrs.open(f"{kind}://a b::{server.url}/{name}", storage_options=options) as checkpoint:
        assert_identical(checkpoint["w05"], SHARDED["w05"])
        assert server.bytes_sent < 1.5 * MIB
        assert_same(pickle.loads(pickle.dumps(checkpoint)).load(), SHARDED)
    assert seen == {"k"}


@pytest.mark.usefixtures("backend")
@pytest.mark.parametrize("kind", ["zip", "deflated.zip"])
def test_a_member_that_fails_the_zips_crc_is_an_error(tmp_path, kind):
    _, name = pack(tmp_path, kind, {"model": safetensors.numpy.save(noise(5, 4 * MIB))})
    data = bytearray((tmp_path / name).read_bytes())
    data[len(data) // 2] ^= 1
    (tmp_path / name).write_bytes(data)
    with pytest.raises((pthrs.CorruptCheckpointError, OSError), match="CRC"):
        pthrs.load(f"zip://model::{tmp_path / name}")


@pytest.mark.parametrize("kind", ["zip", "tar"])
def test_an_archive_that_is_replaced_is_an_error(server, kind):
    _, name = pack(server.folder, kind, {"model": safetensors.numpy.save(ARRAYS)})
    with pthrs.open(f"{kind}://model::{server.url}/{name}") as checkpoint:
        pack(server.folder, kind, {"model": safetensors.numpy.save(NEGATED)})
        with pytest.raises(pthrs.CorruptCheckpointError, match="changed after it was opened"):
            checkpoint["w1"]


@pytest.mark.parametrize("kind", ["deflated.zip", "tar.gz"])
def test_inflating_an_archive_is_limited(tmp_path, kind):
    protocol, name = pack(tmp_path, kind, {"model": folders.saved(ARRAYS)})
    with pytest.raises(pthrs.LimitError, match="inflated data would exceed max_bytes"):
        pthrs.open(f"{protocol}://model::{tmp_path / name}", limits=pthrs.Limits(max_bytes=MIB))


def test_archives_within_archives_and_absent_members(server):
    _, inner = pack(server.folder, "tar", {"model": folders.saved(ARRAYS)})
    _, outer = pack(server.folder, "zip", {"in": (server.folder / inner).read_bytes()})
    assert_same(pthrs.load(f"tar://model::zip://in::{server.url}/{outer}"), ARRAYS)
    for url in (f"zip://absent::{server.url}/{outer}", f"zip://in::{server.url}/absent"):
        with pytest.raises(FileNotFoundError, match="absent"):
            pthrs.open(url)


@pytest.mark.usefixtures("backend")
def test_reads_over_ftp(tmp_path):
    write_shards(tmp_path / "m", SHARDED)
    _, name = pack(tmp_path, "tar", {"model": folders.saved(ARRAYS)})
    with ftp_server(tmp_path) as url:
        assert_same(pthrs.load(f"tar://model::{url}/{name}", threads=4), ARRAYS)
        with pthrs.open(f"{url}/m") as checkpoint, ThreadPoolExecutor(4) as pool:
            assert_same(checkpoint.load(threads=4), SHARDED)
            assert_same(
                dict(zip(SHARDED, pool.map(checkpoint.read, SHARDED), strict=True)), SHARDED
            )
            assert "hunter2" not in checkpoint.source


def test_a_file_that_is_replaced_on_an_ftp_server_is_an_error(tmp_path):
    safetensors.numpy.save_file(ARRAYS, tmp_path / "model")
    with ftp_server(tmp_path) as url, pthrs.open(f"{url}/model") as checkpoint:
        replace(tmp_path / "model")
        with pytest.raises(pthrs.CorruptCheckpointError, match="changed after it was opened"):
            checkpoint["w1"]


class Unknown(MemoryFileSystem):
    """A file system from elsewhere, which reads ahead and notes whether two calls overlap."""

    protocol, cachable = "unknown", False
    cat_file = fsspec.AbstractFileSystem.cat_file
    busy, overlapped, sent = threading.Lock(), threading.Event(), []

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("unknown://"))

    def _open(self, path, mode="rb", **_):
        return self.File(self, path)

    class File(AbstractBufferedFile):
        def _fetch_range(self, start, end):
            if Unknown.busy.acquire(blocking=False):
                Unknown.overlapped.wait(0.002)
                Unknown.busy.release()
            else:
                Unknown.overlapped.set()
            Unknown.sent.append(end - start)
            return MemoryFileSystem().cat_file(self.path, start, end)


@pytest.mark.usefixtures("backend")
@pytest.mark.parametrize(
    "url", ["unknown://unknown/m", "dir://m::unknown://unknown", "blockcache::unknown://unknown/m"]
)
def test_an_unknown_file_system_is_used_by_one_thread_at_a_time(shards, url):
    fsspec.register_implementation("unknown", Unknown, clobber=True)
    for name, data in shards.items():
        MemoryFileSystem().pipe_file(f"/unknown/{name}", data)
    with ThreadPoolExecutor(2) as pool:
        for loaded in pool.map(lambda _: pthrs.load(url, threads=4), range(2)):
            assert_same(loaded, SHARDED)
    assert not Unknown.overlapped.is_set()


def test_an_unknown_file_system_does_not_read_ahead_in_vain():
    fsspec.register_implementation("unknown", Unknown, clobber=True)
    MemoryFileSystem().pipe_file("/unknown/model", folders.saved(SHARDED))
    Unknown.sent.clear()
    assert_same(pthrs.load("unknown://unknown/model"), SHARDED)
    assert sum(Unknown.sent) < 8.5 * MIB


def test_file_urls_are_decoded_unless_the_file_has_that_very_name(tmp_path):
    for name, value in (("a b é", 1), ("c%20d", 2)):
        (tmp_path / name).mkdir()
        pack(tmp_path / name, "zip", {"m": (data := folders.saved({"w": np.array([value])}))})
        (tmp_path / name / "pytorch_model.bin").write_bytes(data)
        # Hidden, or the folder would warn of it as other weights.
        (tmp_path / name / "all.zip").rename(tmp_path / name / ".all.zip")
        encoded = (tmp_path / name).as_uri()
        for url in (encoded, f"file://{tmp_path / name}", encoded.replace("//", "//localhost")):
            for form in ("{}", "{}/pytorch_model.bin", "zip://m::{}/.all.zip"):
                assert pthrs.load(form.format(url))["w"] == value
