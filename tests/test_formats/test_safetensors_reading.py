"""safetensors headers, sound and not."""

import json

import numpy as np
import pytest
import safetensors.numpy

import pthrs
from support import fixtures, folders
from support.fixtures import assert_same

pytestmark = pytest.mark.usefixtures("backend")


def file_of(header, data=b"abcd", length=0):
    text = (header if isinstance(header, str) else json.dumps(header)).ljust(length).encode()
    return len(text).to_bytes(8, "little") + text + data


def entry(begin=0, end=4, dtype="U8", shape=None):
    return {
        "dtype": dtype,
        "shape": [end - begin] if shape is None else shape,
        "data_offsets": [begin, end],
    }


def test_what_the_library_writes():
    arrays = {code: np.arange(6).reshape(2, 3).astype(code) for code in "?bBhHiIqQefd"}
    data = safetensors.numpy.save(arrays, metadata={"note": "é"})
    with pthrs.open(data) as checkpoint:
        assert checkpoint.metadata == {"note": "é"}
        assert checkpoint.globals == set()
        assert_same(checkpoint.load(names=list(arrays)), arrays)
    assert_same(
        pthrs.load_object(fixtures.path("model.safetensors")),
        fixtures.expected("model.safetensors"),
    )


@pytest.mark.parametrize("length", [0x280, 0x8B1F, 0x4B50, 0x128, 0x163], ids=hex)
def test_a_header_length_that_looks_like_another_format(length):
    assert pthrs.load(file_of({"a": entry()}, length=length))["a"].tobytes() == b"abcd"


def test_float4_counts_pairs_as_torch_does():
    assert pthrs.load(file_of({"a": entry(dtype="F4", shape=[2, 4])}))["a"].shape == (2, 2)


@pytest.mark.parametrize(
    ("header", "said"),
    [
        ({"a": entry(0, 3), "b": entry(2, 4)}, "overlaps"),
        ({"a": entry(0, 1), "b": entry(2, 4)}, "gap"),
        ({"a": entry(0, 1 << 60)}, "truncated"),
        ({"a": entry(4, 0)}, "data_offsets"),
        ({"a": None}, "data_offsets"),
        ({"a": entry(shape=[5])}, "do not fit"),
        ({"a": entry(shape=[-2, -2])}, "shape"),
        ({"a": entry(shape=[1 << 62] * 2)}, "impossibly large"),
        ({"a": entry(dtype=[])}, "dtype"),
        ({"a": entry(), "__metadata__": [1]}, "metadata"),
        ('{"a": 1, "a": 2}', "ambiguous"),
        ('{"a": ', "JSON"),
        pytest.param('{"a": ' + "[" * 200_000, "JSON", id="deep"),
    ],
)
def test_a_damaged_header(header, said):
    with pytest.raises(pthrs.CorruptCheckpointError, match=said):
        pthrs.load(file_of(header))


@pytest.mark.parametrize(
    ("data", "said", "metadata"),
    [
        (file_of(json.dumps({"a": entry()}) + " \0\0"), "NUL", {}),
        (file_of({"a": entry()}, b"abcdef"), "follow its data", {}),
        (
            file_of({"a": entry(), "__metadata__": {"n": 1, "s": "x", "o": {"k": [None]}}}),
            "not text",
            {"n": "1", "s": "x", "o": '{"k": [null]}'},
        ),
    ],
    ids=["padding", "trailing bytes", "metadata"],
)
def test_harmless_lapses_are_read_with_one_warning(data, said, metadata, tmp_path):
    with pytest.raises(safetensors.SafetensorError):
        safetensors.numpy.load(data)
    (tmp_path / "one").write_bytes(data)
    (tmp_path / "two").write_bytes(data.replace(b'"a"', b'"b"'))
    for source in (data, folders.write_index(tmp_path, {"a": "one", "b": "two"})):
        with pytest.warns(pthrs.CheckpointWarning, match=f"itself refuses.*{said}") as caught:
            checkpoint = pthrs.open(source)
        with checkpoint:
            assert (checkpoint["a"].tobytes(), checkpoint.metadata) == (b"abcd", metadata)
        assert len(caught) == 1


def test_an_unknown_dtype_affects_only_its_tensor():
    with pthrs.open(file_of({"a": entry(0, 3, "F6_E2M3", [4]), "b": entry(3, 4)})) as checkpoint:
        assert checkpoint["b"].tobytes() == b"d"
        with pytest.raises(pthrs.UnsupportedError, match="F6_E2M3"):
            checkpoint["a"]


@pytest.mark.parametrize(
    "text",
    [
        '{"a":{"dtype":"U8","shape":[4],"data_offsets":[0,4],"note":[NaN]}}',
        '{"a":{"shape":[4],"data_offsets":[-0,4],"dtype":"\\u00558"},"__metadata__":null}',
        '{"\\u0061" : {"dtype":"U8","shape":[4],"data_offsets":[0,4]}\r\n}\t',
    ],
)
def test_unusual_but_sound_json(text):
    assert pthrs.load(file_of(text))["a"].tobytes() == b"abcd"


@pytest.mark.parametrize(
    "text",
    [
        '{"a":{"dtype":"U8","shape":[0],"data_offsets":[0,0]},"\\u0061":{"dtype":"U8","shape":[4],"data_offsets":[0,4]}}',
        '{"a":{"dtype":"U8","dtype":"I8","shape":[4],"data_offsets":[0,4]}}',
        '{"__metadata__":{"k":"1","k":"2"},"a":{"dtype":"U8","shape":[4],"data_offsets":[0,4]}}',
    ],
)
def test_a_key_repeated_among_sound_entries_is_ambiguous(text):
    with pytest.raises(pthrs.CorruptCheckpointError, match="ambiguous"):
        pthrs.load(file_of(text))
