"""`drop`, `rename` and `root`, on pickles that Python's own unpickler reads back."""

import collections
import copy
import json
import pickle
import random
import zipfile
from argparse import Namespace

import numpy as np
import pytest

import pthrs
from pthrs._cli import main
from support import fixtures, forge, generate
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
        ({"a": ONE, "a.b": 2, "ab": 3}, "a", {"a.b": 2, "ab": 3}),
        ({"a": {"b": 1}, "a.c": 2, "ab": 3}, "a", {"ab": 3}),
        ({"a": {"b": 1}, "c": 2}, "a.*", {"a": {}, "c": 2}),
        (np.array([{"a": 1, "b": 2}, 3]), "0.a", np.array([{"b": 2}, 3])),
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


def test_only_the_named_path_changes(backend, rewritten):
    shared = {"w": ONE, "x": 1}
    saved = {"a": [shared], "b": shared, "c": shared}
    loaded = rewritten(saved, drop=["a.0.w", "a.0.x"])
    assert loaded == {"a": [{}], "b": shared, "c": shared}
    assert loaded["b"] is loaded["c"]
    loaded = rewritten(saved, drop="*.w")
    assert loaded["a"][0] is loaded["b"] is loaded["c"]


def test_a_cycle_is_copied_for_the_path_that_changes_it(backend, rewritten):
    net = {"w": 1, "child": {"v": 2, "u": 3}}
    net["child"]["parent"] = net
    loaded = rewritten({"model": net, "ema": net}, drop=["ema.w", "ema.child.v"])
    model, ema = loaded.values()
    assert (list(model), list(model["child"])) == (["w", "child"], ["v", "u", "parent"])
    assert (list(ema), list(ema["child"])) == (["child"], ["u", "parent"])
    assert model["child"]["parent"] is model
    assert ema["child"]["parent"] is ema


def test_a_change_on_a_cycle_that_would_reach_another_name_is_refused(backend, tmp_path):
    child = forge.module({"weight": forge.tensor(ONE)})
    child.state["owner"] = saved = forge.module(children={"a": child, "b": child})
    source, out = forge.checkpoint(saved), tmp_path / "a.pt"
    with pytest.raises(pthrs.UnsupportedError, match=r"also remove 'b\.weight'"):
        pthrs.rewrite(source, out, drop="a.weight")
    pthrs.rewrite(source, out, drop="*.weight")
    loaded = pthrs.load_object(out)
    assert loaded.a.weight is None
    assert loaded.b.owner is loaded


def set_state(target, state):
    vars(target).update(state)


class SetApart:
    def __reduce__(self):
        return SetApart, (), vars(self), None, iter([("a", 1), ("b", 2)]), set_state

    def __setitem__(self, key, value):
        setattr(self, key, value)


def test_a_changed_object_still_gets_its_state_from_its_setter(backend, rewritten):
    saved = SetApart()
    saved.note = "kept"
    assert vars(rewritten([saved], drop="0.a")[0]) == {"b": 2, "note": "kept"}


def test_every_value_of_a_repeated_key_goes(backend, tmp_path):
    saved = forge.Pairs([("w", forge.tensor(ONE)), ("v", 1), ("w", forge.tensor(ONE + 1))])
    pthrs.rewrite(forge.checkpoint(saved), tmp_path / "a.pt", drop="w")
    assert pthrs.load_object(tmp_path / "a.pt") == {"v": 1}


def test_names_that_clash_are_dropped_apart(backend, rewritten):
    saved = {"a.b": ONE, "a": {"b": ONE + 1}}
    assert rewritten(saved, drop="a.b") == {"a": {"b": ONE + 1}}
    assert rewritten(saved, drop="a.b#2") == {"a.b": ONE, "a": {}}


def with_attributes(state):
    """A parameter that has these attributes."""
    args = (forge.tensor(-ONE), False, forge.Call("collections.OrderedDict"), state)
    return forge.Call("torch._utils._rebuild_parameter_with_state", args)


def generated(rng):
    """A structure of every kind of container, in which no two tensors have the same value."""
    count, made = iter(range(1, 10_000)), []

    def leaf():
        return forge.tensor(ONE * next(count)), None

    def module(state):
        tensors = {k: v for k, v in state.items() if "_rebuild" in getattr(v, "function", "")}
        return forge.module(tensors, children={k: state[k] for k in state if k not in tensors})

    def shared(state):
        made.append(state)
        return rng.choice(made)

    wrappers = [
        module,
        shared,
        lambda state: {"x": {"y": leaf()[0]}} | state,
        lambda state: forge.Call("m.C", state=state),
        lambda state: forge.Call("m.C", state=(None, state)),
        lambda state: forge.Call("m.C", tuple(state.values()), state=[leaf()[0]]),
        lambda state: forge.Call("collections.OrderedDict", entries=list(state.items())),
    ]
    saved, _ = generate.structure(rng, leaf, wrappers)
    return {"saved": saved, "last": with_attributes({"scale": leaf()[0]})}


def values_of(source, **keywords):
    return {name: array.item() for name, array in pthrs.load(source, **keywords).items()}


def test_every_name_that_load_gives_can_be_read_shown_and_dropped(backend, tmp_path, capsys):
    source, out = tmp_path / "source.pt", tmp_path / "out.pt"
    for seed in generate.seeds(12):
        source.write_bytes(forge.checkpoint(generated(random.Random(seed))))
        values = values_of(source)
        for name, value in values.items():
            assert values_of(source, names=name) == {name: value}
            assert main(["show", str(source), name, "--json"]) == 0
            assert json.loads(capsys.readouterr().out)["values"] == [value]

            pthrs.rewrite(source, out, drop=name, overwrite=True)
            gone = {name, "last.scale"} if name == "last" else {name}
            # Later items of a list move up, so the names that remain are known by their values.
            kept = [values[other] for other in values if other not in gone]
            left = pthrs.load(out).values() if kept else ()
            assert [array.item() for array in left] == kept, (seed, name)


@pytest.mark.parametrize("pattern", ["*.experts.3.*", "*.experts.?.w", "layers.1"])
def test_a_pattern_drops_what_it_excludes(backend, tmp_path, pattern):
    experts = {f"experts.{n}.{part}": forge.tensor(ONE) for n in range(12) for part in "wv"}
    source = forge.checkpoint({"layers": {"0": experts, "1": experts}})
    pthrs.rewrite(source, tmp_path / "a.pt", drop=pattern)
    assert list(pthrs.load(tmp_path / "a.pt")) == list(pthrs.load(source, exclude=pattern))


def test_paths_that_match_nothing_are_listed_with_near_ones(rewritten):
    value = {"optimizer_states": [], "state_dict": {"encoder.weight": 1}}
    with pytest.raises(
        KeyError,
        match=r"'optimiser' or 'state_dict.encodr'.*'optimizer_states'.*'state_dict.encoder'",
    ):
        rewritten(value, drop=["optimiser", "state_dict.encodr", "optimizer_states"])
    with pytest.raises(KeyError, match=r"nothing is under root 'statedict'.*'state_dict'"):
        rewritten(value, root="statedict")
    with pytest.raises(KeyError, match=r"no tensor matches dtype's 'v'.*'w'"):
        rewritten({"w": ONE}, dtype={"v": "half"})


PACKED = forge.Call("torch.ScriptObject", state=((forge.tensor(ONE), forge.tensor(ONE)), "class"))
SUBCLASS = forge.Name("m.T")
WRAPPER = forge.Call(
    "torch._tensor._rebuild_from_type_v2",
    (
        forge.Name("torch._utils._rebuild_wrapper_subclass"),
        SUBCLASS,
        (SUBCLASS,),
        {"scale": forge.tensor(ONE)},
    ),
)


@pytest.mark.parametrize(
    ("saved", "name"),
    [
        ({"w": PACKED}, "w.1"),
        ({"w": WRAPPER}, "w.scale"),
        ({"w": forge.Call("torch.ao.nn.quantized.Conv2d", state=(3, forge.tensor(ONE)))}, "w.1"),
        (forge.tensor(ONE), "tensor"),
    ],
)
def test_a_tensor_that_its_holder_needs_cannot_go(backend, tmp_path, saved, name):
    source = forge.checkpoint(saved)
    assert name in pthrs.load(source)
    with pytest.raises(pthrs.UnsupportedError, match=f"drop cannot take (out )?'{name}'"):
        pthrs.rewrite(source, tmp_path / "a.pt", drop=name)


def test_a_part_of_a_sparse_tensor_cannot_go(tmp_path):
    with pytest.raises(pthrs.UnsupportedError, match=r"take 'coo\.values' out of 'coo'"):
        pthrs.rewrite(fixtures.path("sparse.pth"), tmp_path / "a.pt", drop="*.values")


def test_only_a_glob_pays_for_the_paths_to_shared_values(backend, tmp_path):
    wide = {"x": 1, "y": 2}
    for _ in range(100):
        wide = (wide, wide)
    deep = forge.Raw(b"]" * 5000 + b"a" * 4999)
    source, out = forge.checkpoint({"wide": wide, "deep": deep, "x": 1}), tmp_path / "a.pt"
    with pytest.raises(pthrs.LimitError, match="paths to its shared values"):
        pthrs.rewrite(source, out, drop="*.x", limits=pthrs.Limits(max_objects=30_000))
    pthrs.rewrite(source, out, drop=["wide" + ".1" * 100 + ".x", "deep.*.0.0.0"])
    changed = other = pthrs.load_object(out)["wide"]
    for _ in range(100):
        changed, other = changed[1], other[0]
    assert (changed, other) == ({"y": 2}, {"x": 1, "y": 2})


def test_a_modules_paths_are_its_state_dicts_and_its_attributes(backend, tmp_path):
    head = forge.module({"weight": forge.tensor(ONE), "bias": forge.tensor(ONE + 1)})
    saved = forge.module(buffers={"mean": forge.tensor(ONE)}, children={"head": head}, cache=[1])
    source, out = forge.checkpoint({"model": saved}), tmp_path / "a.pt"
    pthrs.rewrite(source, out, root="model", drop=["head.weight", "cache", "mean"])
    assert_same(pthrs.load(out), {"head.bias": ONE + 1})
    loaded = pthrs.load_object(out)
    assert "cache" not in loaded
    assert loaded.mean is loaded.head.weight is None


def test_a_glob_leaves_a_module_what_it_needs_to_run(backend, tmp_path):
    head = forge.module({"weight": forge.tensor(ONE)}, training=True, _forward_hooks={0: "hook"})
    source, out = forge.checkpoint(forge.module(children={"head": head})), tmp_path / "a.pt"
    pthrs.rewrite(source, out, drop="head.*")
    head = pthrs.load_object(out).head
    assert (head.weight, head.training, head._forward_hooks) == (None, True, {0: "hook"})
    pthrs.rewrite(source, out, drop=["head._forward_hooks.0", "head.training"], overwrite=True)
    head = pthrs.load_object(out).head
    assert ("training" in head, head._forward_hooks) == (False, {})


def test_the_names_of_an_automatic_root_can_be_dropped(backend, tmp_path):
    inner = forge.module({"weight": forge.tensor(ONE), "bias": forge.tensor(ONE)})
    saved = forge.module(children={"head": forge.module(children={"_orig_mod": inner})})
    pthrs.rewrite(forge.checkpoint(saved), out := tmp_path / "a.pt", root="auto", drop="head.bias")
    assert list(pthrs.load(out, root="auto")) == ["head.weight"]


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


def test_rename_changes_keys_and_what_belongs_to_their_modules(backend, rewritten):
    state = state_dict("net.a.w", "net.b", "loss.w")
    state["net.a._extra_state"] = "extra"
    state._metadata["net.relu"] = {"of": "net.relu"}
    loaded = rewritten({"state": state, "same": state}, rename={"state.net.": "state."})
    assert list(loaded["same"]) == list(state)
    assert list(loaded["state"]) == ["a.w", "b", "loss.w", "a._extra_state"]
    versions = {path: version["of"] for path, version in loaded["state"]._metadata.items()}
    assert versions == {"": "net", "a": "net.a", "loss": "loss", "relu": "net.relu"}


def test_rename_changes_the_key_of_a_container_whose_tensors_all_move(backend, rewritten):
    saved = {"epoch": 1, "model": {"w": ONE, "in": [ONE], "note": 2}}
    assert rewritten(saved, rename={"model.": "net."}) == {"epoch": 1, "net": saved["model"]}


@pytest.mark.parametrize(
    ("rename", "message"),
    [
        ({"model.": ""}, "by changing one key"),
        ({"model.w": "net.w"}, r"only some of the tensors under 'model', and not 'model\.v'"),
        ({"model.w": "model.note"}, "both 'w' and 'note' the key 'note'"),
        ({"args.w": "args.x"}, "by changing one key"),
    ],
)
def test_rename_refuses_what_no_key_can_do(rewritten, rename, message):
    saved = {"model": {"w": ONE, "v": ONE, "note": 1}, "args": Namespace(w=ONE)}
    with pytest.raises((pthrs.UnsupportedError, ValueError), match=message):
        rewritten(saved, rename=rename)


def test_an_automatic_root_loses_the_wrappers(backend, rewritten):
    value = {"epoch": 1, "model": state_dict("module._orig_mod.a.w", "module._orig_mod.b")}
    loaded = rewritten(value, root="auto", dtype={"b": "half"})
    assert_same(loaded, {"a.w": ONE, "b": ONE.astype("f2")})
    assert loaded._metadata == {"": {"of": "module._orig_mod"}, "a": {"of": "module._orig_mod.a"}}
    assert list(rewritten({"module.a": ONE, "b": ONE}, root="auto")) == ["module.a", "b"]
