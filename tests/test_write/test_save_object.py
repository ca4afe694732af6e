"""`save_object`, without torch."""

import collections
import copy
import enum
import gc
import os
import pathlib
import pickle
import subprocess
import sys
import weakref
import zipfile
from argparse import Namespace

import ml_dtypes
import numpy as np
import pytest

import pthrs
from pthrs._write import memory
from support import fixtures, forge
from support.fixtures import assert_identical, assert_same
from support.forge import Call
from support.writing import arrays, contents

PROGRAMS = ["exported.pt2", "frozen.pt", "package.pt", "script.pt"]
#: Those with tensors that no array can stand for.
REFUSED = {"quantized.pth": "without its scale", "nested.pth": "nested tensor"}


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
@pytest.mark.parametrize("name", sorted(set(fixtures.COMPLETE) - set(PROGRAMS) - set(REFUSED)))
def test_it_takes_all_that_load_object_gives(backend, out, name):
    saved = pthrs.load_object(fixtures.path(name))
    assert pthrs.save_object(saved, out) == [out]
    assert repr(pthrs.load_object(out)) == repr(saved)
    loaded, wanted = pthrs.load(out), fixtures.expected(name)
    assert_same(loaded, {key: wanted[key] for key in wanted if key in loaded})


@pytest.mark.parametrize("dtype", [None, "stored"])
@pytest.mark.parametrize("name", REFUSED)
def test_what_an_array_cannot_stand_for_is_refused(backend, out, name, dtype):
    saved = pthrs.load_object(fixtures.path(name), dtype=dtype)
    with pytest.raises(pthrs.UnsupportedError, match=f"{REFUSED[name]}.*pthrs.rewrite"):
        pthrs.save_object(saved, out)
    assert not contents(out.parent)


def test_quantized_tensors_that_were_loaded_as_floats_are_saved_so(backend, out):
    pthrs.save_object(pthrs.load_object(fixtures.path("quantized.pth"), dtype="float32"), out)
    assert_same(pthrs.load(out), fixtures.expected("quantized.pth"))


def stored_dtypes(path):
    with pthrs.open(path) as checkpoint:
        return {name: info.dtype for name, info in checkpoint.tensors.items()}


@pytest.mark.parametrize("dtype", [None, "stored"])
def test_every_dtype_is_saved_as_it_was(backend, out, dtype):
    if dtype and not hasattr(ml_dtypes, "complex32"):
        pytest.skip("this ml_dtypes has no complex32")
    source = fixtures.path("dtypes.pth")
    pthrs.save_object(pthrs.load_object(source, dtype=dtype), out)
    assert stored_dtypes(out) == stored_dtypes(source)
    assert_same(pthrs.load(out), pthrs.load(source))


@pytest.mark.parametrize("name", ["bfloat16", "float8_e4m3fn", "float8_e5m2", "float8_e8m0fnu"])
def test_a_widened_array_keeps_its_dtype_while_that_holds_it(backend, tmp_path, out, name):
    values = np.array([[0.5, 2], [4, 1]], getattr(ml_dtypes, name))
    names = "kept", "exact", "inexact", "replaced", "asked"
    (source,) = pthrs.save({key: values.copy() for key in names}, tmp_path / "source.pt")
    saved = pthrs.load_object(source, dtype={"asked": "float32"})
    saved["exact"] *= 2
    saved["inexact"][1, 1] = 1.001
    saved["replaced"] = saved["replaced"].copy()
    pthrs.save_object(saved, out)
    assert list(stored_dtypes(out).values()) == [name, name, "float32", "float32", "float32"]
    assert_same(pthrs.load(out), saved)


def containers():
    ordered = collections.OrderedDict(b=1, a=2)
    ordered._metadata = collections.OrderedDict({"": {"version": 2}})
    objects = np.array([[None, "a"], [1, 2.5]], object)
    mappings = [ordered, collections.defaultdict(list, a=[1]), collections.Counter("aab")]
    return [*mappings, collections.deque([1, 2], 3), objects, np.arange(3, dtype="u4")]


@pytest.mark.parametrize("duplicate", [lambda value: value, copy.deepcopy], ids=["same", "copy"])
def test_containers_are_saved_as_their_classes(backend, out, duplicate):
    saved = pthrs.load_object(pickle.dumps([containers()[:-1], Namespace(held=containers())]))
    assert repr(saved[0][:4]) == "[{'b': 1, 'a': 2}, {'a': [1]}, {'a': 2, 'b': 1}, [1, 2]]"
    pthrs.save_object(duplicate(saved), out)
    bare, holder = unpickled(out)
    assert repr(bare) == repr(containers()[:-1])
    assert repr(holder.held) == repr(containers())
    assert bare[0]._metadata == holder.held[0]._metadata == containers()[0]._metadata


def test_a_pickle_of_what_was_loaded_has_plain_containers_but_an_object_remembers(backend, out):
    saved = pthrs.load_object(pickle.dumps([containers(), Namespace(held=containers())]))
    assert b"pthrs" not in pickle.dumps(saved[0])
    bare, holder = pickle.loads(pickle.dumps(saved))
    assert list(map(type, bare)) == [dict, dict, dict, list, list, np.ndarray]
    pthrs.save_object(holder, out)
    assert repr(unpickled(out).held) == repr(containers())


def test_numpys_arrays_stay_numpys(backend, out):
    source = [np.arange(3, dtype="u4"), np.array([1.5, 2], ml_dtypes.bfloat16)]
    pthrs.save_object(pthrs.load_object(pickle.dumps(source)), out)
    for loaded, wanted in zip(unpickled(out), source, strict=True):
        assert_identical(loaded, wanted)


def test_attributes_that_lead_back_to_their_tensor_are_refused_and_do_not_leak(backend, out):
    attributes = {}
    args = forge.tensor([1.0]), True, {}, attributes
    parameter = Call("torch._utils._rebuild_parameter_with_state", args)
    attributes["owner"] = owner = [parameter]
    saved = pthrs.load_object(forge.checkpoint(owner))
    with pytest.raises(pthrs.UnsupportedError, match="lead back"):
        pthrs.save_object(saved, out)
    array = weakref.ref(saved[0])
    del saved
    gc.collect()
    assert array() is None


def test_long_plain_data_keeps_what_it_shares(backend, out):
    tags = ["a"]
    history = [{"step": at, "loss": at / 3, "tags": tags, 5: (None, [at])} for at in range(40)]
    early = []
    value = [early, [early] * 40, history, history[7], tags, np.ones(2), "step", history]
    pthrs.save_object(value, out)
    loaded = pthrs.load_object(out)
    assert repr(loaded) == repr(value)
    assert loaded[1][39] is loaded[0]
    assert loaded[2][7] is loaded[3]
    assert loaded[2][0]["tags"] is loaded[2][39]["tags"] is loaded[4]
    assert loaded[2] is loaded[7]


def test_the_same_value_gives_the_same_bytes_in_another_process(tmp_path):
    program = "import sys, pthrs; pthrs.save_object([set('abcdefgh'), [{}] * 40], sys.argv[1])"
    for seed in "12":
        environment = os.environ | {"PYTHONHASHSEED": seed}
        command = [sys.executable, "-c", program, tmp_path / f"{seed}.pt"]
        subprocess.run(command, env=environment, check=True)
    assert (tmp_path / "1.pt").read_bytes() == (tmp_path / "2.pt").read_bytes()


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
    monkeypatch.setattr(memory, "COPY_BYTES", 101)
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


def test_tensors_that_are_alike_keep_their_own_values(backend, out):
    value = {f"{at}": np.full((2, 1 + at % 2), at, ["f4", "u2", "i4"][at % 3]) for at in range(30)}
    pthrs.save_object(value, out)
    assert_same(pthrs.load(out), value)


def test_dtype_by_pattern_and_overflow(backend, out):
    value = {"model": {"w": np.array([1e9, 0.1], "f4")}, "step": np.array(1001, "f4")}
    pthrs.save_object(value, out, dtype={"model.*": "bf16"})
    wanted = {"model.w": value["model"]["w"].astype(ml_dtypes.bfloat16), "step": value["step"]}
    assert_same(pthrs.load(out, dtype="stored"), wanted)
    with pytest.warns(pthrs.CheckpointWarning, match=r"out\.pt: .*'model\.w' will stay as stored"):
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
