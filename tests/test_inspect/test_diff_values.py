"""`diff` of what was saved beside the tensors."""

import argparse
import copy
import enum
import functools
import math
import operator
import pickle
import random

import numpy as np
import pytest
import safetensors.numpy

import pthrs
from support import cli, fixtures, forge

pytestmark = pytest.mark.usefixtures("backend")

W = np.ones(2, "float32")


class Mode(enum.Enum):
    MIN, MAX, MEAN = range(3)


class Other(argparse.Namespace):
    pass


def pickled(value):
    return pickle.dumps({"w": W, **value})


def differences(old, new, **keywords):
    result = pthrs.diff(pickled(old), pickled(new), values=True, **keywords)
    assert result.same == (not result.values)
    return [(each.name, each.change, each.old, each.new) for each in result.values]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (3, 4),
        (1, 1.0),
        (1, True),
        (None, "None"),
        ("a" * 500, "a" * 499 + "b"),
        (b"a", "a"),
        (2**4000, 2**4000 + 1),
        ((0.9, 0.999), (0.9, 0.99)),
        ([1], (1,)),
        ([1], [1, 1]),
        ({1, "a"}, {True, "a"}),
        ({}, []),
        (1j, 2j),
    ],
    ids=lambda value: type(value).__name__,
)
def test_simple_values(old, new):
    assert differences({"x": old}, {"x": new}, atol=10) == [("x", "changed", old, new)]
    assert differences({"x": old}, {"x": old}) == []


def test_what_is_the_same():
    old = {"a": math.nan, "b": [math.nan], "c": np.float32(0.5), "d": {*Mode, (1, 2)}, "e": {0, 8}}
    new = {"e": {8, 0}, "d": {(1, 2), *reversed(Mode)}, "c": 0.5, "b": [math.nan], "a": math.nan}
    assert differences(old, new) == []


def test_objects_classes_and_keys():
    long = "k" * 300
    old = {
        "args": argparse.Namespace(lr=0.1, mode=Mode.MIN, act=abs, gone=None),
        "by": {(1, 2): 1, Mode.MIN: 2, long + "a": 3},
        "optimizer": [{"step": W}],
    }
    new = {
        "args": Other(lr=0.2, mode=Mode.MAX, act=max, fresh=[]),
        "by": {(1, 2): 5, Mode.MAX: 2, long + "b": 3},
        "optimizer": [{"step": W}],
    }
    assert differences(old, new) == [
        ("args.__class__", "changed", "argparse.Namespace", f"{__name__}.Other"),
        ("args.lr", "changed", 0.1, 0.2),
        ("args.mode.0", "changed", 0, 1),
        ("args.act", "changed", pthrs.Global("builtins", "abs"), pthrs.Global("builtins", "max")),
        ("args.gone", "removed", None, None),
        ("by.(1, 2)", "changed", 1, 5),
        ("by.1.__key__.0", "changed", 0, 1),
        (f"by.{long}a", "removed", 3, None),
        ("args.fresh", "added", None, []),
        (f"by.{long}b", "added", None, 3),
    ]


def test_names_that_clash_are_all_compared():
    old, new = ({"a.b": first, "a": {"b": 0}} for first in (1, 2))
    assert differences(old, new) == [("a.b", "changed", 1, 2)]
    assert differences(old, old | {"a": {"b": 7}}) == [("a.b#2", "changed", 0, 7)]


def test_a_modules_values_are_named_as_its_tensors_are():
    old, new = (
        forge.checkpoint(forge.module(children={"fc": forge.module({"w": forge.tensor(W)}, p=p)}))
        for p in (0.1, 0.5)
    )
    assert [each.name for each in pthrs.diff(old, new, values=True).values] == ["fc.p"]


def test_tensors_that_load_leaves_out_are_compared_too():
    def model(mask):
        return forge.checkpoint(forge.module({"w": forge.tensor(W)}, mask=forge.tensor(mask)))

    assert list(pthrs.load(model(W))) == ["w"]
    assert pthrs.diff(model(W), model(W)).same
    (changed,) = pthrs.diff(model(W), model(3 * W)).changed
    assert (changed.name, changed.max_difference) == ("mask", 2)


@pytest.mark.filterwarnings("ignore:.*further saves")
def test_files_with_further_saves_are_not_called_the_same():
    old, new = (pickled({}) + pickled({"epoch": epoch}) for epoch in (1, 2))
    with pytest.raises(pthrs.UnsupportedError, match="values=False"):
        pthrs.diff(old, new)
    assert pthrs.diff(old, new, values=False).same


def test_any_one_change_is_found_under_its_name():
    rng = random.Random(0)

    def tree(depth, path, leaves):
        if not depth or rng.random() < 0.2:
            leaves.append(path)
            return rng.choice([rng.random(), rng.randrange(9), "text", None])
        made = {
            key: tree(depth - 1, (*path, key), leaves) for key in rng.sample([1, 2, "a", "b"], 3)
        }
        return made

    for _ in range(40):
        old = {"t": tree(4, ("t",), leaves := [])}
        *steps, last = path = rng.choice(leaves)
        parent = functools.reduce(operator.getitem, steps, new := copy.deepcopy(old))
        before, parent[last] = parent[last], -1
        assert differences(old, new) == [(".".join(map(str, path)), "changed", before, -1)]


def test_selection_covers_values_and_a_shared_one_has_every_name():
    old, new = (dict.fromkeys("ab", {"lr": lr}) | {"epoch": 1} for lr in (1, 2))  # noqa: RUF024
    assert differences(old, new, exclude="a.*") == [("b.lr", "changed", 1, 2)]
    assert differences(old, new, names=["epoch", "w"]) == []
    with pytest.raises(KeyError, match="nearest names are 'epoch'"):
        differences(old, new, names="epohc")


def test_cycles():
    def config(lr, parent_is_top=True):
        top = {"model": {"lr": lr}}
        top["model"]["parent"] = top if parent_is_top else top["model"]
        return {"config": top}

    assert differences(config(1), config(1)) == []
    assert differences(config(1), config(2)) == [("config.model.lr", "changed", 1, 2)]
    assert [found[0] for found in differences(config(1), config(1, False))] == [
        "config.model.parent"
    ]


def test_values_that_all_refer_to_one_another_are_walked_once():
    nodes = [[] for _ in range(30)]
    for node in nodes:
        node += nodes
    assert differences({"x": nodes}, {"x": nodes}) == []


def doubled(leaf):
    return functools.reduce(lambda value, _: [value, value], range(60), leaf)


@pytest.mark.parametrize(
    "data",
    [
        pickle.dumps(doubled([[]])),
        pickle.dumps(doubled([0] * 40_000)),
        pickle.dumps(doubled({"k" * 90_000: 1})),
        b"\x80\x02" + b"]" * 40_000 + b"a" * 39_999 + b".",
    ],
    ids=["doubling", "long lists", "long keys", "deep"],
)
def test_a_structure_that_multiplies_meets_a_limit(data):
    with pytest.raises(pthrs.LimitError, match="max_memory"):
        pthrs.diff(data, data, values=True, limits=pthrs.Limits(max_memory=30 << 20))


def test_nesting_deeper_than_pythons_stack():
    old, new = (b"\x80\x02" + b"]" * 3000 + b"K%c" % n + b"a" * 3000 + b"." for n in (1, 2))
    with pytest.warns(pthrs.CheckpointWarning, match="no tensors"):
        (found,) = pthrs.diff(old, new, values=True).values
    assert (found.name, found.old, found.new) == (".".join("0" * 2999), [1], [2])


def test_values_are_compared_by_default_where_both_sides_have_them():
    old, new = (pickled({"model": {"w": W}, "epoch": epoch}) for epoch in (1, 2))
    assert [each.name for each in pthrs.diff(old, new).values] == ["epoch"]
    assert [each.name for each in pthrs.diff(old, new, exclude="w").values] == ["epoch"]
    narrowing = {"values": False}, {"names": "w"}, {"root": "model"}, {"exclude": "epoch"}
    for keywords in narrowing:
        assert pthrs.diff(old, new, **keywords).same
    with pthrs.open(old, root="model") as one, pthrs.open(new, root="model") as other:
        assert pthrs.diff(one, other).same


@pytest.mark.parametrize("bare", [pickled({}), safetensors.numpy.save({"w": W}, {"format": "pt"})])
def test_values_on_one_side_alone_are_compared_only_on_request(bare):
    full = pickled({"epoch": 1})
    assert pthrs.diff(full, bare).same
    assert pthrs.diff(bare, full).same
    assert not pthrs.diff(full, bare, values=True).same


def test_safetensors_metadata():
    old, new = (safetensors.numpy.save({"w": W}, {"step": step}) for step in "12")
    assert pthrs.diff(old, new).same
    assert [each.name for each in pthrs.diff(old, new, values=True).values] == ["__metadata__.step"]


def test_values_are_named_from_the_top_whatever_the_root():
    pair = fixtures.path("last.ckpt"), fixtures.path("model.pth")
    result = pthrs.diff(*pair, root="auto", values=True, names=["epoch", "args.*", "embed.*"])
    assert [each.name for each in result.values] == ["epoch", "args.__class__", "args.lr"]


def test_the_command(tmp_path):
    old, new = tmp_path / "old.pkl", tmp_path / "new.pkl"
    old.write_bytes(pickled({"epoch": 3, "ids": list(range(9)), "\x1b[2J": {b"a"}, "z": {}}))
    new.write_bytes(pickled({"epoch": 4, "ids": (math.inf,), "name": "\x07"}))
    for flags in (["--no-values"], ["--names", "w"], ["--old-root", "auto"]):
        assert cli.run("diff", old, new, *flags) == (0, "No differences, 1 unchanged\n", "")
    result = cli.run("diff", old, new)
    assert result == cli.run("diff", old, new, "--values")
    assert result.status == 1
    assert result.words[1:] == [
        "~ epoch 3 -> 4",
        "~ ids [0, 1, 2, 3, 4, 5, ...] -> (inf)",
        r"- \x1b[2J {b'a'}",
        "- z {}",
        r"+ name '\x07'",
        "",
        "0 added, 0 removed, 0 changed, 1 unchanged; 5 differences beside the tensors",
    ]
    assert cli.run("diff", old, new, "--values", "--json").json["values"][1:3] == [
        {"name": "ids", "change": "changed", "old": list(range(9)), "new": ["Infinity"]},
        {
            "name": "\x1b[2J",
            "change": "removed",
            "old": [{"$type": "bytes", "hex": "61"}],
            "new": None,
        },
    ]
