"""`pthrs show`."""

import math

import numpy as np
import pytest

import pthrs
from support import cli, fixtures, forge

LAST = fixtures.path("last.ckpt")


def test_the_structure(backend):
    lines = cli.run("show", LAST, "--depth", "2").out.splitlines()
    assert lines[:3] == ["dict of 4", "├─ epoch: 3", "├─ state_dict: dict of 6"]
    assert lines[-2:] == ["└─ args: argparse.Namespace", "   └─ lr: 0.001"]
    assert "│  ├─ state: dict of 2 ..." in lines
    data = cli.run("show", LAST, "--json").json
    assert data["args"] == {"$type": "object", "$class": "argparse.Namespace", "lr": 0.001}
    assert data["optimizer"]["param_groups"][0]["betas"] == [0.9, 0.999]
    assert data["state_dict"]["embed.weight"]["shape"] == [64, 16]


def test_a_part_by_its_path():
    assert cli.run("show", LAST, "epoch").out == "3\n"
    assert cli.run("show", LAST, "optimizer.param_groups.0.betas").out == "(0.9, 0.999)\n"
    assert cli.run("show", LAST, "lr", "--root", "auto").status == 2
    layer = cli.run("show", LAST, "layers.1", "--root", "auto", "--json").json
    assert sorted(layer) == ["bias", "weight"]
    cli.run("show", LAST, "args.rate").assert_error("'args.rate'", "'args' holds 'lr'")


def test_a_module_shows_its_parts_under_their_names(tmp_path):
    inner = forge.module({"w": forge.tensor([1.0])}, _forward_hooks={}, eps=0.5)
    path = cli.saved(tmp_path / "module.pth", forge.module(children={"norm": inner}))
    assert cli.run("show", path, "norm").out.splitlines() == [
        "models.Net",
        "├─ eps: 0.5",
        "└─ w: tensor float64 [1]",
    ]


@pytest.mark.parametrize("name", fixtures.NAMES)
def test_every_sample_shows(name, backend):
    text, data = (cli.run("show", fixtures.path(name), *flags) for flags in ([], ["--json"]))
    assert (text.status, data.status) == (0, 0)
    assert text.out.strip()
    assert data.json


def odd_keys():
    weight = {"w": forge.tensor([1.0])}
    return {(1, 2): weight, b"\xff": weight, "k" * 300: weight, "a.b": weight, "a": {"b": weight}}


def wrapped():
    layer = forge.module({"w": forge.tensor([1.0])})
    return {"model": forge.module(children={"module": forge.module(children={"fc": layer})})}


@pytest.mark.parametrize(("value", "root"), [(odd_keys(), ""), (wrapped(), "auto")])
def test_every_name_that_load_gives_shows_and_so_do_its_parents(value, root, tmp_path):
    path = cli.saved(tmp_path / "model.pth", value)
    for name, array in pthrs.load(path, root=root).items():
        shown = cli.run("show", path, name, "--root", root, "--json").json
        assert shown["values"] == array.tolist()
        parent = cli.run("show", path, name.rpartition(".")[0], "--root", root)
        assert "tensor float64 [1]" in parent.out, name


def test_values_that_json_lacks(tmp_path):
    huge, pair = 1 << 20_000, forge.Call("builtins.complex", (1.0, math.inf))
    value = [math.nan, -math.inf, b"\0\xff", huge, pair, {3, 1}, forge.Name("os.system")]
    keys = {1: "a", "1": "b", "$type": "c", (1, "x"): "d", None: "e", huge: "f"}
    path = cli.saved(tmp_path / "odd.pth", [*value, keys])
    assert cli.run("show", path, "--json").json == [
        "NaN",
        "-Infinity",
        {"$type": "bytes", "hex": "00ff"},
        {"$type": "int", "hex": hex(huge)},
        {"real": 1.0, "imag": "Infinity"},
        [1, 3],
        {"$type": "global", "name": "os.system"},
        {"1": "a", "1#1": "b", "$$type": "c", "(1, 'x')": "d", "None": "e"}
        | {"<integer of 20001 bits>": "f"},
    ]
    assert "├─ 3: an integer of 20,001 bits" in cli.run("show", path).out


def test_items(tmp_path):
    path = cli.saved(tmp_path / "list.pth", list(range(50)))
    assert cli.run("show", path).out.splitlines()[-2:] == ["├─ 19: 19", "└─ ... 30 more items"]
    assert cli.run("show", path, "--json").json == list(range(50))
    assert cli.run("show", path, "--json", "--items", "2").json == [0, 1, {"$omitted": 48}]


def test_a_cycle_is_cut_and_ordinary_sharing_is_not(tmp_path, backend):
    shared = [1, 2]
    value = {"a": shared, "b": shared}
    value["self"] = value
    path = cli.saved(tmp_path / "cycle.pth", value)
    assert cli.run("show", path, "--json").json == {
        "a": [1, 2],
        "b": [1, 2],
        "self": {"$repeated": 3},
    }
    assert cli.run("show", path).out.endswith("└─ self: dict of 3 (shown above)\n")


def doubling():
    value = []
    for _ in range(90):
        value = [value, value]
    return value


def sharing_state():
    state = dict.fromkeys(map(str, range(700)))
    return [forge.Call("a.B", state=state) for _ in range(700)]


def repeated(literal):
    """A list of many references to one value."""
    return forge.Raw(b"](" + forge.dumps(literal)[2:-1] + b"q\1" + b"h\1" * 3000 + b"e")


@pytest.mark.parametrize(
    "value",
    [
        doubling(),
        sharing_state(),
        forge.Raw(b"]" * 100_000 + b"a" * 99_999),
        repeated("x" * 100_000),
        repeated(1 << 400_000),
    ],
    ids=["doubling", "state", "deep", "text", "integer"],
)
@pytest.mark.parametrize("flags", [["--depth", "100", "--items", "9999"], ["--json"]])
def test_the_output_is_bounded(value, flags, tmp_path):
    result = cli.run("show", cli.saved(tmp_path / "big.pth", value), *flags)
    assert result.status == 0
    assert 100 < len(result.out) < 3_000_000


@pytest.mark.parametrize(
    ("text", "index"),
    [("...", ...), ("0, :8", np.s_[0, :8]), ("[-1,-1]", (-1, -1)), ("..., ::-3", np.s_[..., ::-3])],
)
def test_values_are_torchs(text, index, backend):
    shown = cli.run("show", LAST, "state_dict.embed.weight", "--index", text, "--json").json
    assert shown["values"] == fixtures.expected("model.pth")["embed.weight"][index].tolist()


def test_values_as_text_and_json(tmp_path):
    path = cli.saved_arrays(tmp_path / "v.pth", f=[0.1, np.nan, -np.inf], i=[2**63 - 1], z=1 - 2j)
    assert cli.run("show", path, "f").words == ["f: float64 [3]", "[ 0.1 nan -inf]"]
    values = [cli.run("show", path, name, "--json").json["values"] for name in "fiz"]
    assert values == [[0.1, "NaN", "-Infinity"], [2**63 - 1], {"real": 1.0, "imag": -2.0}]


def test_a_huge_tensor_shows_a_corner(tmp_path):
    storage = forge.Storage(np.array([7], np.int8))
    tensors = {"full": (1 << 20, 2, 1 << 20), "empty": (1 << 40, 0, 1)}
    views = {name: forge.view(storage, 0, shape, (0, 0, 0)) for name, shape in tensors.items()}
    path = cli.saved(tmp_path / "huge.pth", views)
    text = cli.run("show", path, "full").out
    assert "This is [:5, :2, :6]" in text
    assert text.count("7") == 5 * 2 * 6 + text.count("1048576")
    assert cli.run("show", path, "empty", "--json").json["values"] == []


@pytest.mark.parametrize(
    ("args", "words"),
    [
        (["epoch", "--index", "0"], "name of a tensor"),
        (["state_dict.embed.weight", "--index", "64"], "out of bounds"),
        (["state_dict.embed.weight", "--index", "1:2:3:4"], "such as"),
        (["state_dict.embed.weight", "--index", "print(1)"], "such as"),
        (["--depth", "101"], "the most is 100"),
    ],
)
def test_errors(args, words):
    cli.run("show", LAST, *args).assert_error(words)
