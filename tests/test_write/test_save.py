"""`save`: what it writes, read by zipfile, safetensors and pthrs, and what it refuses."""

import json
import struct
import zipfile

import ml_dtypes
import numpy as np
import pytest
import safetensors
import safetensors.numpy

import pthrs
from pthrs._write import copying, zip
from support.fixtures import assert_identical, assert_same
from support.writing import OUTPUTS, arrays, contents, written

pytestmark = pytest.mark.usefixtures("backend")


@pytest.mark.parametrize("kind", OUTPUTS)
def test_values_come_back_and_every_path_is_returned(tmp_path, kind):
    name, keywords = OUTPUTS[kind]
    paths = pthrs.save(arrays(), tmp_path / name, **keywords)
    assert_same(pthrs.load(tmp_path / name), arrays())
    assert sorted(paths) == sorted(path for path in tmp_path.rglob("*") if path.is_file())


@pytest.mark.parametrize("kind", OUTPUTS)
def test_no_tensors(tmp_path, kind):
    name, keywords = OUTPUTS[kind]
    pthrs.save({}, tmp_path / name, **keywords)
    assert len(pthrs.open(tmp_path / name)) == 0


@pytest.mark.parametrize("wide", [zip.ZIP64_FROM, 100])
def test_zip_records_are_aligned_and_have_real_crcs(tmp_path, monkeypatch, wide):
    monkeypatch.setattr(zip, "ZIP64_FROM", wide)
    (path,) = pthrs.save(arrays(), tmp_path / "a.pt")
    data = path.read_bytes()
    with zipfile.ZipFile(path) as archive:
        assert archive.testzip() is None
        for key, array in enumerate(arrays().values()):
            assert archive.read(f"archive/data/{key}") == array.tobytes()
        for record in archive.infolist():
            lengths = struct.unpack_from("<HH", data, record.header_offset + 26)
            assert (record.header_offset + 30 + sum(lengths)) % 64 == 0
    assert_same(pthrs.load(path), arrays())


def test_safetensors_reads_it_and_finds_each_tensor_aligned(tmp_path):
    (path,) = pthrs.save(arrays(), tmp_path / "a.safetensors", metadata={"by": "é\n"})
    with safetensors.safe_open(path, "np") as file:
        assert file.metadata() == {"format": "pt", "by": "é\n"}
        for name, array in arrays().items():
            assert_identical(file.get_tensor(name), array)
    data = path.read_bytes()
    start = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(data[8:start])
    for name, array in arrays().items():
        assert (start + header[name]["data_offsets"][0]) % array.itemsize == 0


def test_hugging_face_index(tmp_path):
    *shards, index = pthrs.save(arrays(), tmp_path, policy=pthrs.MaxShardSize(9000))
    assert [path.name for path in shards] == [f"model-0000{n}-of-00003.safetensors" for n in "123"]
    assert index.name == "model.safetensors.index.json"
    assert json.loads(index.read_text()) == {
        "metadata": {"total_size": sum(array.nbytes for array in arrays().values())},
        "weight_map": {n: path.name for path in shards for n in safetensors.numpy.load_file(path)},
    }


@pytest.mark.parametrize("chunk", [16, 100, 1 << 20])
def test_any_memory_layout(tmp_path, monkeypatch, chunk):
    monkeypatch.setattr(copying, "CHUNK_BYTES", chunk)
    base = np.arange(120, dtype=np.float32).reshape(4, 5, 6)
    tensors = {
        "transposed": base.transpose(2, 0, 1),
        "backwards": base[::-1, ::2, ::-3],
        "broadcast": np.broadcast_to(base[0, 0], (3, 6)),
        "big-endian": base.astype(">i4"),
        "complex": (base + 1j).astype(">c8"),
        "scalar": np.float64(2.5),
    }
    loaded = safetensors.numpy.load_file(pthrs.save(tensors, tmp_path / "a.safetensors")[0])
    for name, array in tensors.items():
        assert_identical(loaded[name], np.asarray(array, array.dtype.newbyteorder("=")), name)


@pytest.mark.parametrize("dtype", [np.float16, np.float64, ml_dtypes.bfloat16])
def test_dtype_converts_only_real_floats(tmp_path, dtype):
    values = np.random.default_rng(0).standard_normal(100).astype(np.float32)
    small = values.astype(ml_dtypes.float8_e4m3fn)
    others = {"i": np.arange(3), "c": values.astype(np.complex64)}
    pthrs.save({"f": values.astype(">f4"), "8": small, **others}, tmp_path / "a.pt", dtype=dtype)
    wanted = {"f": values.astype(dtype), "8": small.astype(np.float32).astype(dtype), **others}
    assert_same(pthrs.load(tmp_path / "a.pt", dtype="stored"), wanted)


def test_tied_arrays_are_stored_once_in_a_torch_file_and_twice_in_safetensors(tmp_path):
    weight = np.arange(10_000, dtype=np.float32).reshape(100, 100)
    tensors = {"a": weight, "b": weight[:], "t": weight.T, "i": weight.view(np.int32)}
    for name, copies in (("a.pt", 3), ("a.safetensors", 4)):
        (path,) = pthrs.save(tensors, tmp_path / name)
        assert path.stat().st_size // weight.nbytes == copies
        assert_same(pthrs.load(path), tensors)


def test_the_bytes_depend_on_neither_the_path_nor_the_order_of_metadata(tmp_path):
    first = pthrs.save(arrays(), tmp_path / "a.pt") + pthrs.save(
        arrays(), tmp_path / "a.safetensors", metadata={"x": "1", "y": "2"}
    )
    second = pthrs.save(arrays(), tmp_path / "é.BIN") + pthrs.save(
        arrays(), tmp_path / "b", format="safetensors", metadata={"y": "2", "x": "1"}
    )
    assert list(written(first).values()) == list(written(second).values())


@pytest.mark.parametrize("kind", OUTPUTS)
def test_names_never_become_paths(tmp_path, kind):
    name, keywords = OUTPUTS[kind]
    names = ["../../up", "/abs", "a\\b", "", "\0\n\"'", "名前😀", "a", "a.b"]
    tensors = {name: np.full(2, n) for n, name in enumerate(names)}
    (tmp_path / "x/y").mkdir(parents=True)
    paths = pthrs.save(tensors, tmp_path / "x/y" / name, **keywords)
    assert_same(pthrs.load(tmp_path / "x/y" / name), tensors)
    assert {path for path in tmp_path.rglob("*") if path.is_file()} == set(paths)


@pytest.mark.parametrize(
    ("name", "dtype", "kind", "message"),
    [
        ("__metadata__", "f4", "safetensors", "reserves"),
        ("\ud800", "f4", "safetensors", "Unicode"),
        ("\ud83d\ude00", "f4", "torch shards", "Unicode"),
        ("z", "c16", "safetensors shards", "no complex128"),
    ],
)
def test_what_a_format_cannot_hold(tmp_path, name, dtype, kind, message):
    tensors, (file, keywords) = {name: np.ones(2, dtype)}, OUTPUTS[kind]
    with pytest.raises(pthrs.UnsupportedError, match=message):
        pthrs.save(tensors, tmp_path / file, **keywords)
    assert contents(tmp_path) == {}
    assert_same(pthrs.load(pthrs.save(tensors, tmp_path / "a.pt")[0]), tensors)


@pytest.mark.parametrize(
    ("tensors", "name", "keywords", "error", "message"),
    [
        ([np.ones(1)], "a.pt", {}, TypeError, "must map"),
        ({1: np.ones(1)}, "a.pt", {}, TypeError, "must be a str"),
        ({"a": {"b": np.ones(1)}}, "a.pt", {}, TypeError, "flat mapping"),
        ({"a": np.ma.masked_all(2)}, "a.pt", {}, TypeError, "plain array"),
        ({"a": np.array(["text"])}, "a.pt", {}, TypeError, "PyTorch lacks"),
        ({}, "a.txt", {}, ValueError, "suffix"),
        ({}, "a", {"format": "npz"}, ValueError, "format must be"),
        ({}, "a", {"policy": "5GB"}, TypeError, "MaxShardSize"),
        ({}, "a", {"policy": pthrs.ShardByDevice}, TypeError, "callable such as"),
        ({}, "a.pt", {"dtype": "int8"}, ValueError, "dtype"),
        ({}, "a.pt", {"names": "*"}, TypeError, "names"),
        ({}, "a.pt", {"metadata": {"a": "b"}}, ValueError, "only safetensors"),
        ({}, "a.safetensors", {"metadata": {"a": 1}}, TypeError, "str to str"),
        ({}, "a.safetensors", {"metadata": {"a": "\udc00"}}, pthrs.UnsupportedError, "Unicode"),
        ({}, "absent/a.pt", {}, FileNotFoundError, "'a.pt' in.*absent"),
        ({}, ".", {"format": "torch"}, IsADirectoryError, "policy"),
        ({}, "", {"format": "dcp"}, ValueError, "empty"),
        ({}, "http://127.0.0.1/a.pt", {}, ValueError, "cannot write there"),
    ],
)
def test_bad_calls_write_nothing(tmp_path, monkeypatch, tensors, name, keywords, error, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(error, match=message):
        pthrs.save(tensors, name, **keywords)
    assert contents(tmp_path) == {}
