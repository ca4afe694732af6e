"""Files that are something else: the error says what."""

import bz2
import gzip
import io
import lzma
import zlib

import numpy as np
import pytest

import pthrs
from support import forge

pytestmark = pytest.mark.usefixtures("backend")

JOBLIB = forge.dumps(["x" * 2000, forge.Call("joblib.numpy_pickle.NumpyArrayWrapper")])


def saved_by(save):
    file = io.BytesIO()
    save(file, np.arange(3))
    return file.getvalue()


@pytest.mark.parametrize(
    ("data", "said"),
    [
        (b"", "empty"),
        (gzip.compress(b""), "empty"),
        (bytes(1), "all zeros"),
        (bytes(10240), "all zeros"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "Git LFS pointer"),
        (b"\n<!DOCTYPE html><html></html>", "HTML"),
        ("<html><body>Sign in</body></html>".encode("utf-16"), "HTML"),
        ("Access denied".encode("utf-16"), "text.*Access denied"),
        (b"\xef\xbb\xbfNot found", "text.*'Not found'"),
        (b"A\0\0\0B\0\0\0", "no format"),
        (gzip.compress(b"<html></html>"), "HTML"),
        (b"Entry not found", "text.*Entry not found"),
        (b'{"error": "Invalid credentials"}', "text.*Invalid credentials"),
        (b"<?xml version='1.0'?><Error>AccessDenied</Error>", "text"),
        (b"curl: (22) the server said no\nand more\n", "text"),
        (b"(404) no such file", "text"),
        (b"class,count\ncat,1\ndog,2\n", "text"),
        (b"cannot open step1\nretrying step1\n", "text"),
        ("文件不存在".encode(), "text"),
        (b"GGUF\3\0\0\0" + bytes(40), "GGUF"),
        (b"\x89HDF\r\n\x1a\n" + bytes(40), "HDF5"),
        (saved_by(np.savez), "npz"),
        (saved_by(np.savez_compressed), "npz"),
        (saved_by(np.save), r"\.npy"),
        (b"\4\0\0\0\1\0\0\0\3\0\0\0V 1", "Lua Torch"),
        (b"$\0\0\0PTMF" + bytes(40), "PyTorch Mobile"),
        (b"\x1c\0\0\0ET12" + bytes(40), "ExecuTorch"),
        (b"\x08\x08\x12\x07pytorch\x1a\x052.1.0", "ONNX"),
        (gzip.compress(bz2.compress(b"x")), "compressed twice.*bzip2"),
        (lzma.compress(b"<html></html>"), "HTML"),
        (b"BZh, said the server", "text"),
        (gzip.compress(b"X\n\0\0\0\3\0\4\3\0"), "RDS"),
        (bz2.compress(b"RDX2\nX\n\0\0\0\2\0\3\6\0"), "RData"),
        (b"A\n3\n262912\n197888\n", "RDS"),
        (JOBLIB, "joblib"),
        (JOBLIB[:-1] + b"\3\xff\xff\xff" + bytes(8) + b".", "joblib"),
        (zlib.compress(JOBLIB), "joblib"),
        (forge.zipped({"notes.txt": b"hi"}), r"ZIP with no data\.pkl.*notes\.txt"),
        (forge.zipped({}), "ZIP.*empty"),
        (forge.tarred({"notes.txt": b"hi"}), r"TAR.*notes\.txt"),
        (forge.dumps({"w": forge.tensor([1.0])}), r"data\.pkl"),
        (bytes(range(255, 0, -1)), "ff fe fd"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_error_says_what_it_is(data, said, tmp_path):
    (path := tmp_path / "model.pth").write_bytes(data)
    with pytest.raises(pthrs.NotACheckpointError, match=rf"model\.pth: .*{said}"):
        pthrs.load(path)


def test_the_first_torchscript_format_is_unsupported():
    data = forge.zipped({"m/version": b"1\n", "m/model.json": b"{}", "m/tensors/0": bytes(4)})
    with pytest.raises(pthrs.UnsupportedError, match=r"model\.json"):
        pthrs.load(data)


def test_a_file_with_no_tensors_warns():
    data = forge.checkpoint({"epoch": 1})
    with pytest.warns(pthrs.CheckpointWarning, match="no tensors"):
        assert pthrs.load(data) == {}
    assert pthrs.load_object(data) == {"epoch": 1}
