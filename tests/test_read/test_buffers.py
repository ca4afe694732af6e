"""`out`: reading into the caller's memory."""

import random
import sys
from array import array as Array
from itertools import combinations, starmap

import ml_dtypes
import numpy as np
import pytest

import pthrs
from support import fixtures, forge, serving
from support.fixtures import assert_identical

FLOATS = ["float16", "float32", "float64", ml_dtypes.bfloat16]
TARGETS = {"f": [*FLOATS, "complex64"], "c": ["complex64", "complex128"]}


@pytest.fixture
def model(backend):
    with pthrs.open(fixtures.path("model.pth")) as checkpoint:
        yield checkpoint


@pytest.mark.parametrize("sample", ["dtypes.pth", "views.pth", "quantized.pth", "conj_neg.pth"])
def test_any_layout_and_dtype_of_buffer_gets_torchs_values(backend, sample):
    rng, stored = random.Random(sample), fixtures.stored_dtypes(sample)
    with pthrs.open(fixtures.path(sample)) as checkpoint:
        for name, whole in list(fixtures.expected(sample).items()) * 25:
            index = serving.random_index(rng, whole.shape)
            wanted = serving.indexed(whole, index)
            if not stored[name].startswith(("bits", "float4")):
                others = TARGETS.get(whole.dtype.kind, ["int16", "int64", *FLOATS])
                wanted = wanted.astype(rng.choice([whole.dtype, *others]))
            out = serving.Fenced(rng, wanted.shape, wanted.dtype)
            assert checkpoint.read(name, index=index, out=out.array) is out.array
            assert_identical(out.array, wanted, (name, index))
            out.assert_nothing_else_written()


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("index", [..., np.s_[2:9], np.s_[::-3], 4])
def test_a_row_major_buffer_is_filled_and_its_neighbours_are_not(model, index, dtype):
    whole = fixtures.expected("model.pth")["layers.0.bias"]
    wanted = np.asarray(serving.indexed(whole, index)).astype(dtype)
    memory = np.full(wanted.size + 2, 7, dtype)
    out = memory[1:-1].reshape(wanted.shape)
    assert model.read("layers.0.bias", index=index, out=out) is out
    assert_identical(out, wanted)
    assert memory[0] == memory[-1] == 7


def test_stored_values_are_not_converted_for_a_buffer(model):
    with pytest.raises(TypeError, match="cannot hold the bits"):
        model.read("layers.0.bias", dtype="stored", out=np.empty(16, "float64"))


def test_parts_of_one_fused_buffer(model):
    wanted, fused = fixtures.expected("model.pth"), np.zeros((16, 24), "f4")
    out = {"layers.1.weight": fused[:, 16:], "layers.0.weight": fused[:, :16]}
    loaded = model.load(out=out, index={"layers.1.weight": np.s_[:, 8:]}, rename=str.upper)
    assert [(name, id(got)) for name, got in loaded.items()] == [
        (name.upper(), id(given)) for name, given in out.items()
    ]
    assert_identical(
        fused, np.hstack([wanted["layers.0.weight"], wanted["layers.1.weight"][:, 8:]])
    )


def test_names_without_a_buffer_get_new_arrays(model):
    out = np.zeros(16, "f4")
    loaded = model.load(names="*", out={"layers.0.bias": out}, mmap=True)
    fixtures.assert_same(loaded, fixtures.expected("model.pth"))
    assert loaded["layers.0.bias"] is out


@pytest.mark.parametrize("shared", [False, True])
def test_tied_weights_fill_one_buffer_or_two(model, shared):
    first, second = np.zeros((2, 64, 16), "f4")
    out = {"embed.weight": first, "lm_head.weight": first[:] if shared else second}
    model.load(out=out)
    for buffer in out.values():
        assert_identical(buffer, fixtures.expected("model.pth")["embed.weight"])


@pytest.mark.parametrize(
    "second", [np.s_[:16], np.s_[15:31], np.s_[30::-2], np.s_[15::-1]], ids=str
)
def test_overlapping_buffers_are_refused_before_any_write(model, second):
    memory = np.zeros(32, "f4")
    with pytest.raises(ValueError, match=r"'layers\..\.bias' overlaps"):
        model.load(out={"layers.0.bias": memory[:16], "layers.1.bias": memory[second]})
    assert not memory.any()


def test_any_writable_buffer_will_do(model):
    out = Array("d", bytes(128))
    assert model.read("layers.0.bias", out=out) is out
    assert out.tolist() == fixtures.expected("model.pth")["layers.0.bias"].tolist()


@pytest.mark.parametrize(
    ("out", "error", "words"),
    [
        (np.zeros(15, "f4"), ValueError, r"shape \(15,\)"),
        (np.zeros((1, 16), "f4"), ValueError, "shape"),
        (np.frombuffer(bytes(64), "f4"), ValueError, "read-only"),
        (np.ndarray(16, "f4", bytearray(64), 0, 0), ValueError, "share memory"),
        (np.ndarray(16, "f4", bytearray(64), 0, 2), ValueError, "share memory"),
        (np.zeros(16, "i4"), TypeError, "cannot be converted"),
        (np.zeros(16, ml_dtypes.float8_e5m2), TypeError, "cannot be converted"),
        (np.zeros(16, np.dtype("f4").newbyteorder()), TypeError, "no tensor"),
        (np.zeros(16, object), TypeError, "no tensor"),
        ([0.0] * 16, TypeError, "not list"),
    ],
)
def test_an_unfit_buffer_is_refused(model, out, error, words):
    with pytest.raises(error, match=words):
        model.read("layers.0.bias", out=out)


def test_stored_bits_need_no_ml_dtypes(model, monkeypatch):
    monkeypatch.setitem(sys.modules, "ml_dtypes", None)
    bits = model.read("layers.0.weight", out=np.zeros((16, 16), "u2"), dtype="stored")
    wanted = fixtures.expected("model.pth")["layers.0.weight"]
    assert_identical((bits.astype("u4") << 16).view("f4"), wanted)
    with pytest.raises(TypeError, match="cannot hold the bits"):
        model.read("layers.0.weight", out=np.zeros((16, 16), "f2"), dtype="stored")


@pytest.mark.parametrize(("value", "dtype"), [(128, "i1"), (-1, "u8"), (2, "bool")])
def test_integers_that_do_not_fit_are_not_wrapped_round(backend, value, dtype):
    checkpoint = pthrs.open(forge.checkpoint({"n": forge.tensor([1, value])}))
    with checkpoint, pytest.raises(pthrs.UnsupportedError, match=r"'n'.*do not all fit"):
        checkpoint.read("n", out=np.zeros(2, dtype))


def test_columns_of_a_fused_buffer_are_not_compared_in_pairs(backend, monkeypatch):
    columns = {f"c{at}": np.full((4, 2), at, "float32") for at in range(200)}
    fused = np.empty((4, 400), "float32")
    out = {name: fused[:, 2 * at : 2 * at + 2] for at, name in enumerate(columns)}
    compared, shares_memory = [], np.shares_memory
    monkeypatch.setattr(np, "shares_memory", lambda *two: compared.append(1) or shares_memory(*two))
    with pthrs.open(serving.saved(columns)) as checkpoint:
        checkpoint.load(out=out)
    assert len(compared) <= len(columns)
    assert_identical(fused, np.hstack(list(columns.values())))


def test_buffers_are_refused_exactly_when_numpy_says_that_they_overlap(backend):
    rng, memory, refused = random.Random(0), np.empty(200, "float32"), 0
    with pthrs.open(serving.saved(serving.weights(3, (3, 2)))) as source:
        for _ in range(400):
            out = {}
            for name in source:
                start, width = rng.randrange(40), rng.choice([8, 8, 8, 16, 12, 2])
                step = rng.choice([1, 3]) if width > 3 else 1
                rows = memory[start : start + 3 * width].reshape(3, width)[:, : 2 * step : step]
                out[name] = rows[:: rng.choice([1, -1]), :: rng.choice([1, -1])]
            if any(starmap(np.shares_memory, combinations(out.values(), 2))):
                refused += 1
                with pytest.raises(ValueError, match="overlaps"):
                    source.load(out=out)
            else:
                assert list(source.load(out=out)) == list(out)
    assert 50 < refused < 350


@pytest.mark.parametrize("shape", [(), (3,), (70, 50)])
def test_one_buffer_takes_repeated_weights_unless_any_bit_differs(backend, monkeypatch, shape):
    monkeypatch.setattr("pthrs._read.buffers._ELEMENTS_COMPARED_AT_ONCE", 100)
    monkeypatch.setattr("pthrs._read.reader.ROUND_BYTES", 2000)
    same, other = np.zeros(shape, "float32"), np.zeros(shape, "float32")
    other[(-1,) * len(shape)] = -0.0
    out = np.ones(shape, "float32")
    with pthrs.open(serving.saved({"a": same, "b": same.copy(), "c": other})) as checkpoint:
        with pytest.raises(ValueError, match=r"'a' overlaps out for 'c'.*untie them"):
            checkpoint.load(out=dict.fromkeys("abc", out))
        assert out.all()
        assert list(checkpoint.load(out=dict.fromkeys("ab", out))) == ["a", "b"]
    assert_identical(out, same)


def test_a_name_that_is_not_saved_needs_a_buffer_that_another_fills(backend):
    wanted, out = serving.weights(1, (2, 2)), np.zeros((2, 2), "float32")
    with pthrs.open(serving.saved(wanted)) as checkpoint:
        for stranger in (out.copy(), out.T, out.view("int32")):
            with pytest.raises(KeyError, match="head"):
                checkpoint.load(out={"head": stranger, "w0": out})
        assert list(checkpoint.load(out={"head": out[...], "w0": out})) == ["w0"]
    assert_identical(out, wanted["w0"])


def test_a_buffer_that_names_leaves_out_is_refused_unless_excluded(model):
    out = {"layers.0.bias": np.zeros(16, "f4"), "layers.1.bias": np.zeros(16, "f4")}
    with pytest.raises(ValueError, match=r"does not select: 'layers\.1\.bias'"):
        model.load(names=["layers.0.bias"], out=out)
    assert not out["layers.0.bias"].any()
    assert list(model.load(out=out, exclude="layers.1.*")) == ["layers.0.bias"]


def test_a_buffer_for_a_tensor_without_values_is_refused(backend):
    with pthrs.open(fixtures.path("meta.pth")) as checkpoint:
        name, info = next(entry for entry in checkpoint.tensors.items() if entry[1].problem)
        with pytest.raises(pthrs.UnsupportedError, match="meta"):
            checkpoint.load(out={name: np.zeros(info.shape, "f4")})


def test_a_buffer_inside_the_source_is_refused(backend):
    wanted = serving.weights(2, (64,))
    data = serving.saved(wanted)
    memory = bytearray(data + bytes(256))
    with pthrs.open(memoryview(memory)[: len(data)]) as checkpoint:
        inside = np.frombuffer(memory, "f4", 64, data.index(wanted["w1"].tobytes()))
        with pytest.raises(ValueError, match="overlaps the checkpoint's own bytes"):
            checkpoint.load(names="*", out={"w0": inside})
        with pytest.raises(ValueError, match="overlaps the checkpoint's own bytes"):
            checkpoint.read("w0", out=inside)
        assert memory.startswith(data)
        beside = np.frombuffer(memory, "f4", 64, len(data))
        assert_identical(checkpoint.read("w0", out=beside), wanted["w0"])
