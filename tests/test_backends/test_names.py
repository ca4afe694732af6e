"""The rules that turn a saved structure into dotted names."""

import random

import numpy as np
import pytest

import pthrs
from support import forge
from support.forge import Call, Pairs, module

pytestmark = pytest.mark.usefixtures("backend")

A, B, C, D = (forge.tensor(n) for n in range(4))


def named(saved, **keywords):
    """Each name, with the letter of its tensor."""
    loaded = pthrs.load(forge.checkpoint(saved), **keywords)
    return " ".join(f"{name}={'ABCD'[int(array)]}" for name, array in loaded.items())


def script_object(*state):
    return Call("torch.ScriptObject", state=state)


SHARED = {"w": A}
CASES = {
    "alone": (A, "tensor=A"),
    "saved order": ({"z": A, "a": {"y": B, "b": C}, "m": D}, "z=A a.y=B a.b=C m=D"),
    "positions": ([None, A, (B, [C])], "1=A 2.0=B 2.1.0=C"),
    "deque": (Call("collections.deque", ((), 3), items=[A, B]), "0=A 1=B"),
    "numbers as keys": ({-3: A, 2**70: B, 0.5: C, 1e22: D}, f"-3=A {2**70}=B 0.5=C 1e+22=D"),
    "whole floats": ({2.0: A, 1e16: B, 1e-5: C, -0.0: D}, "2.0=A 1e+16=B 1e-05=C -0.0=D"),
    "odd floats": ({float("inf"): A, float("nan"): B, 0.0001: C}, "inf=A nan=B 0.0001=C"),
    "constants as keys": ({True: A, False: B, None: C}, "True=A False=B None=C"),
    "bytes as keys": ({"é".encode(): A, b"\xff": B}, "é=A \ufffd=B"),
    "surrogate": ({"\ud800": A}, "\ud800=A"),
    "empty keys": ({"": A, "a": {"": B}}, "=A a.=B"),
    "other keys": (Pairs([("x", 0), ((1, 2), A), (D, B), (forge.Name("m.C"), C)]), "1=A 2=B 3=C"),
    "a repeated key": (Pairs([("a", A), (1, B), ("a", C), (1.0, D)]), "a=C 1=D"),
    "sets are not entered": ({"s": Call("builtins.set", ([A],)), "w": B}, "w=B"),
    "every path": ({"a": SHARED, "b": SHARED}, "a.w=A b.w=A"),
    "same name, same tensor": ({"a.b": A, "a": {"b": A}}, "a.b=A"),
    "same name, other tensors": (Pairs([(1, A), ("1", B), (b"1", C)]), "1=A 1#2=B 1#3=C"),
    "a number that is taken": ({"1#2": C, 1: A, "1": B}, "1#2=C 1=A 1#3=B"),
    "object": (Call("m.C", (A,), {"s": D}, items=[B], entries=[("k", C)]), "0=A 1=B k=C s=D"),
    "slots": (Call("m.C", state=({"a": A}, {"b": B})), "a=A b=B"),
    "only slots": (Call("m.C", state=(None, {"b": B})), "b=B"),
    "state by position": (Call("m.C", state=(A, 1, {"b": B})), "0=A 2.b=B"),
    "state as a list": (Call("m.C", (A,), state=[B]), "0=A 0#2=B"),
    "other state": (Call("m.C", state=A), "state=A"),
    "call of a call": (Call(Call("m.factory"), (A,)), "0=A"),
    "dict subclass, protocol 1": (
        Call(
            "copy_reg._reconstructor", (forge.Name("m.C"), forge.Name("__builtin__.dict"), {"a": A})
        ),
        "a=A",
    ),
    "module": (
        module(
            {"p": B, "absent": None},
            {"b": C, "t": D},
            {"child": module({"w": A}), "no": None},
            cache=D,
            _non_persistent_buffers_set={"t"},
        ),
        "p=B b=C child.w=A",
    ),
    "packed weights": (
        module({"p": A}, children={"c": module({"w": D})}, packed=script_object((B, C), "class")),
        "p=A packed.0=B packed.1=C c.w=D",
    ),
    "script object": ({"s": script_object(A, B)}, "s=A"),
    "compiled": (
        Call("torch._dynamo.eval_frame.OptimizedModule", (module({"w": A}), B)),
        "_orig_mod.w=A",
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_rule(case):
    saved, names = CASES[case]
    assert named(saved) == names


def test_python_2s_strings_and_ordered_dicts():
    saved = Call("collections.OrderedDict", ([["é", A], ["b", {"c": B}]],))
    assert list(pthrs.load(forge.legacy(saved, python2=True))) == ["é", "b.c"]


def test_a_value_on_a_cycle_is_walked_once():
    parent, child = {"w": A}, {"w": B, "shared": SHARED}
    parent["child"], child["parent"] = child, parent
    assert (
        named({"p": parent, "c": child, "s": SHARED})
        == "p.w=A p.child.w=B p.child.shared.w=A s.w=A"
    )


def test_a_back_reference_outside_the_steps_makes_no_cycle():
    child = module({"w": A})
    parent = module(children={"a": child, "b": child})
    child.state["owner"] = parent
    assert named(parent) == "a.w=A b.w=A"


def names_by_the_rule(root):
    """The rule for cycles, followed to the letter on a graph of lists."""

    def reaches(value, goal, seen):
        for item in value:
            if item is goal:
                return True
            if isinstance(item, list) and id(item) not in seen:
                seen.add(id(item))
                if reaches(item, goal, seen):
                    return True
        return False

    def walk(value, path, walked):
        if not isinstance(value, list):
            yield ".".join(path)
        elif id(value) not in walked or not reaches(value, value, set()):
            walked.add(id(value))
            for position, item in enumerate(value):
                yield from walk(item, [*path, str(position)], walked)

    return list(walk(root, [], set()))


def test_random_graphs_follow_the_rule_for_cycles():
    rng = random.Random(0)
    for _ in range(500):
        nodes = [[] for _ in range(rng.randint(1, 7))]
        for node in nodes:
            node += rng.choices([*nodes, A, A], k=rng.randint(0, 3))
        with pthrs.open(forge.checkpoint(nodes[0])) as checkpoint:
            assert list(checkpoint) == names_by_the_rule(nodes[0])


def test_a_root_is_whole_steps():
    saved = {"net": {"a": A, "b": {"c": B}}, "network": {"a": C}, "net.d": D}
    assert named(saved, root="net") == "a=A b.c=B d=D"
    assert named(saved, root="net.b") == "c=B"
    for root in ("ne", "net.a"):
        with pytest.raises(KeyError, match=rf"under root '{root}'"):
            named(saved, root=root)


@pytest.mark.parametrize(
    ("saved", "root", "names"),
    [
        ({"w": A, "b": B}, None, "w=A b=B"),
        (A, None, "tensor=A"),
        ({"optimizer": {"m": B}, "state_dict": {"w": A}}, "state_dict", "w=A"),
        ({"model": {"net": module({"w": A})}, "other": B}, "model.net", "w=A"),
        ({"state_dict": {"epoch": 1}, "model": None, "ema": {"w": A}}, "ema", "w=A"),
        ({"model": A, "params": [B]}, None, "model=A params.0=B"),
        ({"model.a": A, "model.b": B}, None, "model.a=A model.b=B"),
        (module(children={"model": module({"w": A})}), None, "model.w=A"),
        ({"module._orig_mod.module.a": A, "module.module.b._orig_mod.c": B}, None, "a=A b.c=B"),
        ({"module.a": A, "b": B}, None, "module.a=A b=B"),
        ({"a": A, "_orig_mod.a": B}, None, "a=A a#2=B"),
        ({"app": {"model": {"w": A}, "optim": {"m": B}}, "step": 1}, "app.model", "w=A"),
        ({"run": {"state": {"net": module({"w": A})}}}, "run.state.net", "w=A"),
        ({"encoder": {"a": {"w": A}}}, None, "encoder.a.w=A"),
        ({"app": {"model": {"w": A}}, "head": B}, None, "app.model.w=A head=B"),
        ({"app.model.w": A, "app.head.w": B}, None, "app.model.w=A app.head.w=B"),
        ({"model": {"enc": {"net": {"w": A}, "head": B}}}, "model", "enc.net.w=A enc.head=B"),
        ({"model": {"w": A}, "schema": [B], "ema_decay": B, "emails": [B]}, "model", "w=A"),
    ],
)
def test_the_automatic_root(saved, root, names):
    assert named(saved, root="auto") == names
    with pthrs.open(forge.checkpoint(saved), root="auto") as checkpoint:
        assert checkpoint.root == root


def test_the_automatic_root_warns_of_rivals():
    with pytest.warns(pthrs.CheckpointWarning, match="chose 'params_ema'.*'params'"):
        assert named({"params": {"w": A}, "params_ema": {"w": B}}, root="auto") == "w=B"


@pytest.mark.parametrize(
    "path",
    [
        "model_ema",
        "ema_state_dict",
        "G_ema",
        "EMAModel",
        "modelEma",
        "ema0",
        "swa_model",
        "averaged_model",
        "model_avg",
        "shadow_params",
        "callbacks.EMA",
    ],
)
def test_the_automatic_root_tells_of_an_averaged_copy(path):
    beside = [B]
    for key in reversed(path.split(".")):
        beside = {key: beside}
    with pytest.warns(pthrs.CheckpointWarning, match=rf"chose 'app\.model'.*'app\.{path}'"):
        assert named({"app": {"model": {"w": A}} | beside}, root="auto") == "w=A"


def test_a_child_that_a_module_keeps_as_bytes_is_told_of():
    code = {"forward": ("torchscript", forge.checkpoint({"buffer": B}))}
    saved = module(children={"tp": module({"w": A}, __codegen__=code, cache=[B, b"x" * 99])})
    with pytest.warns(pthrs.CheckpointWarning, match=r"bytes.*'tp\.__codegen__\.forward\.1';"):
        assert named(saved) == "tp.w=A"


def test_aliases_are_named_within_the_root():
    with pthrs.open(forge.checkpoint({"x": A, "m": {"a": A, "b": A}}), root="m") as checkpoint:
        assert [info.alias_of for info in checkpoint.tensors.values()] == [None, "a"]
        assert np.array_equal(checkpoint["b"], 0)
