"""Links and sparse members in a TAR. `tarfile` is the reference for the sparse ones."""

import io
import tarfile

import numpy as np
import pytest
import safetensors.numpy

import pthrs
from support import fixtures
from support.fixtures import assert_same

pytestmark = pytest.mark.usefixtures("backend")

HARD, SOFT = tarfile.LNKTYPE, tarfile.SYMTYPE
TINY = fixtures.data("tiny.pth")
ARRAYS = {"w": np.repeat(np.arange(60) % 2 * np.arange(60), 128)}
FILE = safetensors.numpy.save(ARRAYS)
RUNS = [(at, min(512, len(FILE) - at)) for at in range(0, len(FILE), 512) if any(FILE[at:][:512])]


def member(name, data=b"", format=tarfile.PAX_FORMAT, **fields):
    info = tarfile.TarInfo(name)
    info.size = len(data)
    for field, value in fields.items():
        setattr(info, field, value)
    return info.tobuf(format) + data + bytes(-len(data) % 512)


def link(name, kind, target, format=tarfile.PAX_FORMAT):
    return member(name, format=format, type=kind, linkname=target)


def tar(*members):
    return b"".join(members) + bytes(1024)


@pytest.mark.parametrize("format", [tarfile.PAX_FORMAT, tarfile.GNU_FORMAT])
@pytest.mark.parametrize("kind", [HARD, SOFT])
def test_a_link_is_read_as_its_target(kind, format):
    blob = "blobs/" + "long" * 40
    target = f"./{blob}" if kind == HARD else f"../{blob}"
    data = tar(member(blob, FILE), link("snapshot/model.safetensors", kind, target, format))
    assert_same(pthrs.load(data), ARRAYS)


def test_other_names_for_one_checkpoint_need_no_choice():
    links = link("a.pt", HARD, "a.pt"), link("b.pt", HARD, "a.pt"), link("c.pt", SOFT, "b.pt")
    data = tar(member("a.pt", TINY), *links, link("logs", SOFT, "/elsewhere"))
    assert pthrs.members(data) == ["a.pt", "b.pt", "c.pt"]
    for name in (None, "c.pt"):
        assert_same(pthrs.load(data, member=name), fixtures.expected("tiny.pth"))


@pytest.mark.parametrize("target", ["../outside.pt", "model.pt", "/outside.pt"])
def test_a_link_to_no_member_says_so(target):
    with pytest.raises(pthrs.UnsupportedError, match=rf"'model\.pt' is a link to '{target}'"):
        pthrs.load(tar(member("outside.pt.txt", b"x"), link("model.pt", SOFT, target)))


def pax(fields):
    lines = [f" GNU.sparse.{key}={value}\n" for key, value in fields]
    sizes = [len(line) + len(str(len(line) + len(str(len(line))))) for line in lines]
    text = "".join(f"{size}{line}" for size, line in zip(sizes, lines, strict=True))
    return member("extension", text.encode(), type=tarfile.XHDTYPE)


def sparse(format, runs=RUNS, size=None):
    size, name = size or len(FILE), "model.safetensors"
    data, numbers = b"".join(FILE[at:][:n] for at, n in runs), [n for run in runs for n in run]
    if format == "0.0":
        pairs = zip(["offset", "numbytes"] * len(runs), numbers, strict=True)
        return pax([("size", size), *pairs]) + member(name, data)
    if format == "0.1":
        fields = ("size", size), ("name", name), ("map", ",".join(map(str, numbers)))
        return pax(fields) + member("GNUSparseFile.1/x", data)
    if format == "1.0":
        lines = "".join(f"{n}\n" for n in (len(runs), *numbers)).encode()
        fields = ("major", 1), ("minor", 0), ("name", name), ("realsize", size)
        return pax(fields) + member("GNUSparseFile.1/x", lines + bytes(-len(lines) % 512) + data)
    whole = bytearray(member(name, data, tarfile.GNU_FORMAT, type=tarfile.GNUTYPE_SPARSE))
    pairs = b"".join(b"%011o\0" % n for n in numbers)
    more = [pairs[at : at + 504].ljust(504, b"\0") for at in range(96, len(pairs), 504)]
    whole[386:495] = pairs[:96].ljust(96, b"\0") + bytes([bool(more)]) + b"%011o\0" % size
    whole[148:156] = b"%06o\0 " % (sum(whole[:148]) + 256 + sum(whole[156:512]))
    whole[512:512] = (b"\1" + bytes(7)).join(more) + bytes(8 * bool(more))
    return bytes(whole)


FORMATS = pytest.mark.parametrize("format", ["gnu", "0.0", "0.1", "1.0"])


@FORMATS
def test_a_sparse_member(format):
    data = tar(sparse(format), member("after", TINY))
    with tarfile.open(fileobj=io.BytesIO(data)) as archive:
        assert archive.extractfile("model.safetensors").read() == FILE
    assert len(data) - len(TINY) < len(FILE)
    with pthrs.open(data, member="model.safetensors") as checkpoint:
        assert_same(checkpoint.load(), ARRAYS)
        part = np.s_[200:3001:7]
        fixtures.assert_identical(checkpoint.read("w", index=part), ARRAYS["w"][part])
    assert_same(pthrs.load(data, member="after"), fixtures.expected("tiny.pth"))


@FORMATS
def test_a_sparse_map_is_not_trusted(format):
    for runs in (RUNS[::-1], [*RUNS, (len(FILE) - 1, 9)], [RUNS[0], *RUNS]):
        with pytest.raises(pthrs.CorruptCheckpointError, match="damaged"):
            pthrs.load(tar(sparse(format, runs)))
    with pytest.raises(pthrs.LimitError, match="max_bytes"):
        pthrs.load(tar(sparse(format, size=1 << 32)))
