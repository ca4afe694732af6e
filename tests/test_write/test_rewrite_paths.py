"""`drop` and `root`, on pickles that Python's own unpickler reads back."""

import collections
import copy
import fnmatch
import pickle
import random
import zipfile
from argparse import Namespace

import numpy as np
import pytest

import pthrs
from pthrs._write.patterns import Patterns
from support import fixtures, forge
from support.fixtures import assert_same

Point = collections.namedtuple("Point", "x y")
ONE = np.ones(1, "f4")


class Settings(dict):
    pass


class Slotted:
    __slots__ = ("a", "b")


@pytest.fixture
def rewritten(tmp_path):
    def run(value, protocol=2, **keywords):
        pthrs.rewrite(pickle.dumps(value, protocol), tmp_path / "a.pt", overwrite=True, **keywords)
        with zipfile.ZipFile(tmp_path / "a.pt") as archive:
            return pickle.loads(archive.read("archive/data.pkl"))

    return run


def test_patterns_match_as_fnmatch_does_up_to_any_dot():
    rng = random.Random(0)
    for _ in range(3000):
        pattern = "".join(rng.choices("ab..**?[]!-", k=rng.randint(1, 6)))
        steps = "".join(rng.choices("aab.[]!", k=rng.randint(0, 6))).split(".")
        starts = (".".join(steps[: n + 1]) for n in range(len(steps)))
        wanted = any(fnmatch.fnmatchcase(start, pattern) for start in starts)
        assert Patterns([pattern], ()).cover(".".join(steps)) == wanted, (pattern, steps)


@pytest.mark.parametrize("protocol", [0, 2, 4])
@pytest.mark.parametrize(
    ("value", "drop", "wanted"),
    [
        ({"a": 1, 5: 2, None: 3}, ["5", "None"], {"a": 1}),
        ({"a.b.c": 1, "a.bc": 2, "a": {"b": 3, "x": 4}}, "a.b", {"a.bc": 2, "a": {"x": 4}}),
        ([1, (2, (3, 4, 5)), 6], ["1.1.1", "2"], [1, (2, (3, 5))]),
        ({"s": [{"m": 1, "v": 2}, {"m": 3}]}, "*.m", {"s": [{"v": 2}, {}]}),
        ({"a[0]": 1, "a0": 2}, "a[0]", {"a0": 2}),
        ({"a": {"b": 1}, "c": 2}, ["a", "a.b"], {"c": 2}),
        (collections.OrderedDict(a=1, b=2), "a", collections.OrderedDict(b=2)),
        (collections.Counter("aab"), "a", collections.Counter("b")),
        (collections.defaultdict(list, a=1, b=2), "a", collections.defaultdict(list, b=2)),
        (collections.deque([1, 2, 3], 5), "1", collections.deque([1, 3], 5)),
        (Settings(a=1, b=2), "a", Settings(b=2)),
        (Namespace(a=1, b=Namespace(c=2, d=3)), "b.c", Namespace(a=1, b=Namespace(d=3))),
        ((Point(1, 2),), "0.1", (Point(1, None),)),
    ],
)
def test_drop(backend, rewritten, protocol, value, drop, wanted):
    loaded = rewritten(value, protocol, drop=drop)
    assert (type(loaded), repr(loaded)) == (type(wanted), repr(wanted))


def test_drop_takes_slots_and_keeps_cycles(backend, rewritten):
    slotted = Slotted()
    value = slotted.a = {"x": 1, "pair": (slotted, 2, 3)}
    slotted.b = 5
    loaded = rewritten(value, drop=["pair.0.b", "pair.1", "x"])
    assert list(loaded) == ["pair"]
    assert loaded["pair"][1:] == (3,)
    assert loaded["pair"][0].a is loaded
    assert not hasattr(loaded["pair"][0], "b")


def test_a_pattern_does_not_come_round_a_cycle(rewritten):
    value = {"ema": {"bias": 1}, "model": {"bias": 2}}
    value["ema"]["owner"] = value
    loaded = rewritten(value, drop="ema*.bias")
    assert (list(loaded["ema"]), loaded["model"]) == (["owner"], {"bias": 2})


def test_what_a_dropped_value_shares_stays_whole(rewritten):
    shared = {"w": 1}
    assert rewritten({"ema": {"in": shared}, "net": shared}, drop="ema*") == {"net": shared}


def test_a_tensor_that_goes_under_another_name_too_is_warned_of(rewritten):
    shared = {"w": ONE, "x": 1}
    with pytest.warns(pthrs.CheckpointWarning, match=r"also removes 'b\.w'"):
        assert rewritten({"a": shared, "b": shared}, drop="a.w") == {"a": {"x": 1}, "b": {"x": 1}}


def test_paths_that_match_nothing_are_listed_with_near_ones(rewritten):
    value = {"optimizer_states": [], "state_dict": {"encoder.weight": 1}}
    with pytest.raises(
        KeyError,
        match=r"'optimiser' or 'state_dict.encodr'.*'optimizer_states'.*'state_dict.encoder'",
    ):
        rewritten(value, drop=["optimiser", "state_dict.encodr", "optimizer_states"])
    with pytest.raises(KeyError, match=r"nothing is under root 'statedict'.*'state_dict'"):
        rewritten(value, root="statedict")
    with pytest.warns(pthrs.CheckpointWarning, match=r"no tensor matches dtype's 'v'.*'w'"):
        rewritten({"w": ONE}, dtype={"v": "half"})


def test_a_part_of_a_sparse_tensor_cannot_go(tmp_path):
    with pytest.raises(ValueError, match="drop cannot take 'values'"):
        pthrs.rewrite(fixtures.path("sparse.pth"), tmp_path / "a.pt", drop="*.values")


def test_shared_and_deep_values_cost_no_more_than_their_nodes(backend, tmp_path):
    wide = {"x": 1, "y": 2}
    for _ in range(100):
        wide = (wide, wide)
    deep = forge.Raw(b"]" * 5000 + b"a" * 4999)
    pthrs.rewrite(forge.checkpoint({"wide": wide, "deep": deep}), tmp_path / "a.pt", drop="*.x")
    value = pthrs.load_object(tmp_path / "a.pt")["wide"]
    for _ in range(100):
        assert value[0] is value[1]
        value = value[0]
    assert value == {"y": 2}


def test_a_modules_paths_are_its_state_dicts_and_its_attributes(backend, tmp_path):
    head = forge.module({"weight": forge.tensor(ONE), "bias": forge.tensor(ONE + 1)})
    saved = forge.module(buffers={"mean": forge.tensor(ONE)}, children={"head": head}, cache=[1])
    source, out = forge.checkpoint({"model": saved}), tmp_path / "a.pt"
    pthrs.rewrite(source, out, root="model", drop=["head.weight", "cache", "mean"])
    assert_same(pthrs.load(out), {"head.bias": ONE + 1})
    assert "cache" not in pthrs.load_object(out)


def state_dict(*names):
    made = collections.OrderedDict((name, copy.copy(ONE)) for name in names)
    paths = (name.split(".") for name in names)
    modules = {".".join(path[:n]): None for path in paths for n in range(len(path))}
    made._metadata = collections.OrderedDict((name, {"of": name}) for name in modules)
    return made


def test_root(backend, rewritten):
    value = {"hparams": Namespace(lr=1), "state": state_dict("net.a.w", "net.b", "network.c")}
    assert rewritten(value, root="hparams") == Namespace(lr=1)
    assert rewritten(value, root="state.net.b") == ONE
    loaded = rewritten(value, root="state.net", drop="b", dtype={"a.*": "half"})
    assert_same(loaded, {"a.w": ONE.astype("f2")})
    assert loaded._metadata == {"": {"of": "net"}, "a": {"of": "net.a"}}
    assert rewritten({"a.x": 1, "a": {"y": 2}}, root="a") == {"x": 1, "y": 2}


def test_an_automatic_root_loses_the_wrappers(backend, rewritten):
    value = {"epoch": 1, "model": state_dict("module._orig_mod.a.w", "module._orig_mod.b")}
    loaded = rewritten(value, root="auto", dtype={"b": "half"})
    assert_same(loaded, {"a.w": ONE, "b": ONE.astype("f2")})
    assert loaded._metadata == {"": {"of": "module._orig_mod"}, "a": {"of": "module._orig_mod.a"}}
    assert list(rewritten({"module.a": ONE, "b": ONE}, root="auto")) == ["module.a", "b"]
