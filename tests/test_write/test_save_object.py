"""`save_object`, without torch."""

import collections
import enum
import pathlib
import pickle
import zipfile
from argparse import Namespace

import ml_dtypes
import numpy as np
import pytest

import pthrs
from pthrs._write import layout
from support import fixtures
from support.fixtures import assert_identical, assert_same
from support.writing import arrays, contents

PROGRAMS = ["exported.pt2", "frozen.pt", "package.pt", "script.pt"]


class Colour(enum.Enum):
    RED = 1


class Outer:
    class Inner:
        pass


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.pt"


def unpickled(path):
    with zipfile.ZipFile(path) as archive:
        return pickle.loads(archive.read("archive/data.pkl"))


@pytest.mark.filterwarnings("ignore:.*attributes of tensors")
@pytest.mark.parametrize("name", sorted(set(fixtures.COMPLETE) - set(PROGRAMS)))
def test_it_takes_all_that_load_object_gives(backend, out, name):
    saved = pthrs.load_object(fixtures.path(name))
    assert pthrs.save_object(saved, out) == [out]
    assert repr(pthrs.load_object(out)) == repr(saved)
    loaded, wanted = pthrs.load(out), fixtures.expected(name)
    assert_same(loaded, {key: wanted[key] for key in wanted if key in loaded})


def test_tensors_without_values(out):
    with pytest.warns(pthrs.CheckpointWarning, match="meta"):
        pthrs.save_object(pthrs.load_object(fixtures.path("meta.pth")), out)
    described = [pthrs.open(path).tensors.values() for path in (out, fixtures.path("meta.pth"))]
    one, other = ([(t.name, t.shape, t.dtype, t.problem) for t in each] for each in described)
    assert one == other
    with pytest.raises(TypeError, match=r"'w' has no values.*load_object"):
        pthrs.save_object(pthrs.open(fixtures.path("tiny.pth")).structure(), out, overwrite=True)


@pytest.mark.parametrize("dtype", [None, "float64"])
def test_arrays_of_any_layout_become_tensors(backend, out, monkeypatch, dtype):
    monkeypatch.setattr(layout, "CHUNK_BYTES", 100)
    cube = arrays()["cube"]
    odd = {"t": cube.T, "back": cube[::-2], "swapped": cube.astype(">f8"), "tied": cube[...]}
    pthrs.save_object({"a": arrays(), "b": [odd], "cube": cube}, out, dtype=dtype)
    wanted = {f"a.{n}": a for n, a in arrays().items()} | {f"b.0.{n}": a for n, a in odd.items()}
    wanted = {n: a.astype(a.dtype.name) for n, a in {**wanted, "cube": cube}.items()}
    wanted |= {n: a.astype(dtype) for n, a in wanted.items() if dtype and a.dtype.kind == "f"}
    assert_same(pthrs.load(out), wanted)
    with pthrs.open(out) as checkpoint:
        assert checkpoint.tensors["cube"].alias_of == "b.0.tied"
        assert not any("numpy" in name for name in checkpoint.globals)


def test_dtype_by_pattern_and_overflow(backend, out):
    value = {"model": {"w": np.array([1e9, 0.1], "f4")}, "step": np.array(1001, "f4")}
    pthrs.save_object(value, out, dtype={"model.*": "bf16"})
    wanted = {"model.w": value["model"]["w"].astype(ml_dtypes.bfloat16), "step": value["step"]}
    assert_same(pthrs.load(out, dtype="stored"), wanted)
    with pytest.warns(pthrs.CheckpointWarning, match=r"out\.pt: .*infinite in 'model\.w'"):
        pthrs.save_object(value, out, dtype="float16", overwrite=True)


def test_live_objects_are_pickled_as_usual(out):
    value = [
        *(Namespace(a=1), Colour.RED, pathlib.PurePosixPath("a"), range(3), 1j, np.float32(2)),
        *(collections.deque([1], 2), collections.defaultdict(int, a=1), frozenset([(1, 2)])),
        *(Outer.Inner, len, type(None), ..., np.array(["text"]), np.dtype("f2")),
        *(np.ma.masked_array([1, 2], [0, 1]), Namespace(weights=np.ones(2))),
    ]
    pthrs.save_object(value, out)
    assert repr(unpickled(out)) == repr(value)


def test_inert_values_become_what_they_stand_for(out):
    made = pthrs.Object("argparse.Namespace", state={"kind": pthrs.Global("builtins", "int")})
    made.state["own"] = made
    pthrs.save_object([made, pthrs.Object("pathlib.PurePosixPath", ("a",))], out)
    space, path = unpickled(out)
    assert (space.kind, path) == (int, pathlib.PurePosixPath("a"))
    assert space.own is space


def test_an_edited_object_keeps_its_arrays_and_containers_kinds(backend, out):
    source = Namespace(array=np.arange(3.0), order=collections.OrderedDict(a=1), lr=1)
    saved = pthrs.load_object(pickle.dumps(source))
    saved.state["lr"] = 2
    pthrs.save_object(saved, out)
    loaded = unpickled(out)
    assert (loaded.lr, type(loaded.order)) == (2, collections.OrderedDict)
    assert_identical(loaded.array, source.array)


def test_depth_needs_no_recursion(out):
    deep = 7
    for _ in range(3000):
        deep = ((Namespace(inner=[deep]),),)
    pthrs.save_object(deep, out)
    loaded = pthrs.load_object(out)
    for _ in range(3000):
        loaded = loaded[0][0].inner[0]
    assert loaded == 7


def test_what_cannot_be_saved_leaves_no_file(out):
    with pytest.raises((pickle.PicklingError, AttributeError), match="lambda"):
        pthrs.save_object({"f": lambda: 0}, out)
    with pytest.raises(TypeError, match="open checkpoint"):
        pthrs.save_object(pthrs.open(fixtures.path("tiny.pth")), out)
    with pytest.raises(ValueError, match="only torch files"):
        pthrs.save_object({}, out.with_suffix(".safetensors"))
    assert not contents(out.parent)
    pthrs.save_object(1, out)
    with pytest.raises(FileExistsError):
        pthrs.save_object(2, out)
