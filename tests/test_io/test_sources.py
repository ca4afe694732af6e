"""Paths, bytes and file objects."""

import array
import gzip
import io
import mmap
import os
import threading
import zipfile

import numpy as np
import pytest

import pthrs
from support import fixtures, forge
from support.fixtures import assert_identical, assert_same

pytestmark = pytest.mark.usefixtures("backend")
each_container = pytest.mark.parametrize("name", ["model.pth", "legacy.pth", "model.safetensors"])


class Watched:
    """A minimal seekable file object that notes its reads, and can be slow or fail."""

    def __init__(self, data, most=None):
        self._file, self._most = io.BytesIO(data), most
        self.seek, self.tell = self._file.seek, self._file.tell
        self.truncate = self._file.truncate
        self.reads, self.error = [], None

    def read(self, size):
        if self.error:
            raise self.error
        at, data = self.tell(), self._file.read(min(size, self._most or size))
        self.reads.append(range(at, at + len(data)))
        return data


class Unseekable:
    def __init__(self, data):
        self.read = io.BytesIO(data).read


@each_container
@pytest.mark.parametrize(
    "wrap",
    [
        bytes,
        bytearray,
        memoryview,
        io.BytesIO,
        Watched,
        Unseekable,
        pytest.param(lambda data: array.array("B", data), id="array"),
        pytest.param(lambda data: np.frombuffer(data, "u1").repeat(2)[::2], id="strided"),
        pytest.param(lambda data: Watched(data, most=7), id="short reads"),
        pytest.param(
            lambda data: gzip.GzipFile(fileobj=io.BytesIO(gzip.compress(data))), id="GzipFile"
        ),
    ],
)
def test_any_bytes_or_file_object(name, wrap):
    assert_same(pthrs.load(wrap(fixtures.data(name))), fixtures.expected(name))


def test_paths_as_text_and_with_any_name(tmp_path):
    path = tmp_path / "modèle 模型 #1?.pth"
    path.write_bytes(fixtures.data("tiny.pth"))
    with pthrs.open(str(path)) as checkpoint:
        assert checkpoint.source == str(path)
        assert_same(checkpoint.load(), fixtures.expected("tiny.pth"))


@each_container
@pytest.mark.parametrize("buffering", [0, -1])
def test_an_open_file_is_read_from_its_position_and_left_there(name, buffering, tmp_path):
    path = tmp_path / "prefixed"
    path.write_bytes(b"header" + fixtures.data(name))
    with path.open("rb", buffering=buffering) as file:
        file.read(6)
        assert_same(pthrs.load(file), fixtures.expected(name))
        assert file.tell() == 6


def test_a_wrapper_is_not_read_through_its_descriptor(tmp_path):
    (tmp_path / "a.zip").write_bytes(forge.zipped({"a": fixtures.data("tiny.pth")}, deflate=True))
    with zipfile.ZipFile(tmp_path / "a.zip") as archive, archive.open("a") as file:
        assert_same(pthrs.load(file), fixtures.expected("tiny.pth"))


def test_a_mapping_can_be_closed_afterwards():
    with (
        fixtures.path("tiny.pth").open("rb") as file,
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as mapping,
    ):
        loaded = pthrs.load(mapping)
    assert_same(loaded, fixtures.expected("tiny.pth"))


def test_results_do_not_alias_the_callers_bytes():
    data = bytearray(fixtures.data("model.pth"))
    loaded = pthrs.load(data)
    data[:] = bytes(len(data))
    assert_same(loaded, fixtures.expected("model.pth"))


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_a_named_pipe(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    writer = threading.Thread(
        target=pipe.write_bytes, args=[fixtures.data("model.pth")], daemon=True
    )
    writer.start()
    assert_same(pthrs.load(pipe), fixtures.expected("model.pth"))
    writer.join()


def test_a_file_object_left_at_its_end_says_to_rewind():
    file = io.BytesIO(fixtures.data("tiny.pth"))
    file.read()
    with pytest.raises(pthrs.NotACheckpointError, match=r"seek\(0\)"):
        pthrs.load(file)


@pytest.mark.parametrize(
    ("source", "said"), [(io.StringIO("x"), "text mode"), (3, "not int"), (None, "NoneType")]
)
def test_what_is_no_source_is_a_type_error(source, said):
    with pytest.raises(TypeError, match=said):
        pthrs.load(source)


def test_a_missing_file_is_the_systems_error(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"absent\.pth"):
        pthrs.load(tmp_path / "absent.pth")


@each_container
@pytest.mark.parametrize(
    "error", [OSError(5, "disk on fire"), RuntimeError("mine"), KeyboardInterrupt()], ids=repr
)
def test_a_file_objects_own_error_passes_through(name, error):
    file = Watched(fixtures.data(name))
    with pthrs.open(file) as checkpoint:
        file.error = error
        for call in (
            lambda: checkpoint.load(errors="skip", threads=2),
            checkpoint.verify,
            lambda: pthrs.open(file),
        ):
            if call == checkpoint.verify and name != "model.pth":
                continue  # with no checksums, there may be nothing to read
            with pytest.raises(type(error)) as caught:
                call()
            assert caught.value is error


@each_container
def test_a_file_object_cut_short_after_opening(name):
    file = Watched(fixtures.data(name))
    with pthrs.open(file) as checkpoint:
        file.truncate(len(fixtures.data(name)) // 2)
        with pytest.raises(pthrs.CorruptCheckpointError, match="truncated"):
            checkpoint.load()


@each_container
def test_a_file_cut_short_after_opening(name, tmp_path):
    (path := tmp_path / name).write_bytes(fixtures.data(name))
    with pthrs.open(path) as checkpoint:
        os.truncate(path, path.stat().st_size // 2)
        with pytest.raises(pthrs.CorruptCheckpointError, match="truncated"):
            checkpoint.load()


def test_a_file_rewritten_after_opening(tmp_path):
    (path := tmp_path / "a.pth").write_bytes(forge.legacy(forge.tensor([1.0])))
    with pthrs.open(path) as checkpoint:
        path.write_bytes(forge.legacy(forge.tensor([2.0])))
        os.utime(path, (1, 1))
        with pytest.raises(pthrs.CorruptCheckpointError, match="changed"):
            checkpoint.load()


@pytest.mark.parametrize("write", [forge.checkpoint, forge.legacy])
def test_one_tensor_costs_only_the_metadata_and_its_own_bytes(write):
    size, metadata = 1 << 20, 100_000  # a ZIP's end record may be anywhere in its last 64 KiB
    arrays = {f"w{n}": np.full(size, n + 1, "u1") for n in range(8)}
    data = write({name: forge.tensor(values) for name, values in arrays.items()})
    file = Watched(data)
    with pthrs.open(file) as checkpoint:
        assert len(checkpoint) == len(list(checkpoint.tensors.values())) == 8
        assert "w3" in checkpoint
        assert checkpoint.structure()["w3"].shape == (size,)
        assert sum(map(len, file.reads)) < metadata
        file.reads.clear()
        assert_identical(checkpoint.load(names=["w3"])["w3"], arrays["w3"])
    start = data.index(arrays["w3"].tobytes())
    assert min(read.start for read in file.reads) > start - 100
    assert max(read.stop for read in file.reads) < start + size + 100
    assert sum(map(len, file.reads)) < size + 8192


def test_without_positional_reads_nothing_relies_on_the_files_cursor(backend, monkeypatch):
    """As on Windows, where the engine's reads move the cursor at any moment."""
    monkeypatch.delattr(os, "preadv", raising=False)
    with pthrs.open(fixtures.path("model.pth")) as checkpoint:
        (source,) = checkpoint._context._adopted
        os.lseek(source.handle().number, 5, os.SEEK_SET)
        assert source.read(4099, 100) == fixtures.data("model.pth")[4099:4199]
        assert os.lseek(source.handle().number, 0, os.SEEK_CUR) == 5
        fixtures.assert_same(checkpoint.load(), fixtures.expected("model.pth"))
