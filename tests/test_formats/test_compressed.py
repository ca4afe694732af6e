"""Files under bzip2 and xz, as under gzip, and distributed checkpoints under zstd."""

import bz2
import gzip
import lzma
import subprocess
import sys
import tracemalloc
import zlib

import numpy as np
import pytest

import pthrs
from support import fixtures, folders, forge, serving
from support.fixtures import assert_same

try:
    from compression import zstd
except ImportError:
    from backports import zstd

pytestmark = pytest.mark.usefixtures("backend")

MIB = 1 << 20
W = np.arange(24, dtype="float32").reshape(6, 4)


@pytest.fixture(params=["bzip2", "xz"])
def compress(request):
    return bz2.compress if request.param == "bzip2" else lambda data: lzma.compress(data, preset=0)


@pytest.mark.parametrize("name", ["model.pth", "legacy.pth", "model.safetensors", "plain.pkl"])
def test_any_format(compress, name):
    data = fixtures.data(name)
    assert_same(pthrs.load(compress(data)), fixtures.expected(name))
    bundle = forge.tarred({"a": compress(data)})
    assert_same(pthrs.load(compress(bundle), member="a"), fixtures.expected(name))


def test_several_streams(compress):
    data = fixtures.data("model.pth")
    padding = b"" if compress is bz2.compress else bytes(8)
    parts = [compress(data[at : at + 2999]) for at in range(0, len(data), 2999)]
    assert len(parts) > 1
    assert_same(pthrs.load(padding.join(parts)), fixtures.expected("model.pth"))


def test_damage(compress):
    data = compress(fixtures.data("legacy.pth"))
    with pytest.raises(pthrs.CorruptCheckpointError, match="truncated"):
        pthrs.load(data[:-1])
    with pytest.raises(pthrs.CorruptCheckpointError, match="damaged"):
        pthrs.load(forge.flipped(data, len(data) // 2))


def test_a_bomb_is_measured_without_being_kept(compress):
    data = compress(bytes(20 * MIB))
    tracemalloc.start()
    try:
        with pytest.raises(pthrs.LimitError, match="max_bytes"):
            pthrs.open(data, limits=pthrs.Limits(max_bytes=18 * MIB))
        assert tracemalloc.get_traced_memory()[1] < 10 * MIB
    finally:
        tracemalloc.stop()


def test_the_dictionary_of_xz_is_bounded():
    data = bytearray(lzma.compress(fixtures.data("tiny.pth"), preset=0))
    data[16] = 38  # The block's header asks for 2 GiB, and has a CRC.
    data[20:24] = zlib.crc32(data[12:20]).to_bytes(4, "little")
    with pytest.raises(pthrs.LimitError, match=r"dictionary.*max_memory"):
        pthrs.load(data)


@serving.linux_only
def test_a_temporary_file_that_cannot_grow_names_tmpdir(tmp_path, monkeypatch):
    (path := tmp_path / "model.gz").write_bytes(gzip.compress(bytes(MIB)) * 20)
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    code = (
        "import resource, sys, pthrs\n"
        "resource.setrlimit(resource.RLIMIT_FSIZE, (29999, 29999))\n"
        "pthrs.open(sys.argv[1])"
    )
    said = subprocess.run([sys.executable, "-c", code, path], capture_output=True, text=True).stderr
    assert said.splitlines()[-1].startswith("OSError: [Errno 27] File too large")
    assert "set TMPDIR" in said.splitlines()[-1]
    assert said.endswith(f"{str(tmp_path)!r}\n")


class Zstd(folders.Distributed):
    def _store(self, data, **index):
        super()._store(zstd.compress(data), **index)
        self.places[-1][1]["transform_descriptors"] = ["stream.zstd/1"]


def test_a_damaged_frame_spares_the_other_tensors(tmp_path):
    saved = Zstd().tensor("a", W.shape, [((0, 0), W)]).value("step", 3)
    saved.tensor("b", W.shape, [((0, 0), W[:3]), ((3, 0), W[3:])])
    with pthrs.open(saved.write(tmp_path)) as checkpoint:
        assert_same(checkpoint.load(), {"a": W, "b": W})
        assert checkpoint.structure()["step"] == 3
    saved.places[0][1]["length"] -= 5
    with pthrs.open(saved.write(tmp_path)) as checkpoint:
        assert_same(checkpoint.load(names="b"), {"b": W})
        with pytest.raises(pthrs.CorruptCheckpointError, match=r"distcp.*zstd stream is truncated"):
            checkpoint["a"]


def test_zstd_is_held_to_the_limits(tmp_path):
    Zstd().value("zeros", bytes(4 * MIB)).write(tmp_path)
    with pytest.raises(pthrs.LimitError, match="max_bytes"):
        pthrs.open(tmp_path, limits=pthrs.Limits(max_bytes=MIB))


def test_zstd_says_what_to_install(tmp_path, monkeypatch):
    Zstd().tensor("a", W.shape, [((0, 0), W)]).write(tmp_path)
    monkeypatch.setitem(sys.modules, zstd.__name__, None)
    with pytest.raises(pthrs.UnsupportedError, match=r"pip install backports\.zstd"):
        pthrs.load(tmp_path)


@pytest.mark.filterwarnings("ignore::UserWarning:torch")
def test_what_torch_compresses(torch, external, tmp_path):
    external.module("zstandard")
    dcp = external.module("torch.distributed.checkpoint")
    extension = external.module("torch.distributed.checkpoint._extension").ZStandard()
    state = {"w": torch.randn(700, 900), "b": torch.arange(5), "step": 7}
    dcp.save(state, storage_writer=dcp.FileSystemWriter(tmp_path, _extensions=[extension]))
    np.testing.assert_equal(
        pthrs.load_object(tmp_path), state | {name: state[name].numpy() for name in "wb"}
    )
