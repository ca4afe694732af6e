"""The pickle writer, read back by Python's own unpickler."""

import argparse
import collections
import pickle
import pickletools
import random

import pytest

import pthrs
from pthrs._graph.nodes import Dict, Global, OldText, Set
from pthrs._graph.pickler import dumps
from support.graphs import graph_of

#: From torch/_weights_only_unpickler.py.
RESTRICTED = {
    *("PROTO", "STOP", "GLOBAL", "NEWOBJ", "REDUCE", "BUILD", "APPEND", "APPENDS", "SETITEM"),
    *("SETITEMS", "MARK", "TUPLE", "TUPLE1", "TUPLE2", "TUPLE3", "NONE", "NEWFALSE", "NEWTRUE"),
    *("EMPTY_TUPLE", "EMPTY_LIST", "EMPTY_DICT", "EMPTY_SET", "BININT", "BININT1", "BININT2"),
    *("BINFLOAT", "BINUNICODE", "SHORT_BINSTRING", "BINPERSID", "BINGET", "LONG_BINGET", "BINPUT"),
    *("LONG_BINPUT", "LONG1"),
}


class Outer:
    class Inner:
        pass


class Keyworded:
    def __new__(cls, *, size):
        made = super().__new__(cls)
        made.made_with = size
        return made

    def __getnewargs_ex__(self):
        return (), {"size": 7}

    def __getstate__(self):
        return None


def set_value(target, state):
    target.value = state


class SetByCall:
    def __reduce__(self):
        return SetByCall, (), self.value, None, None, set_value


def opcodes(data):
    return {opcode.name for opcode, _, _ in pickletools.genops(data)}


def again(value, protocol, **keywords):
    graph = graph_of(pickle.dumps(value, protocol))
    return dumps(graph.root, effects=graph.effects, **keywords)


def shape(top):
    """A value's types, contents and sharing, as a flat list."""
    numbers, order, lines = {id(top): 0}, [top], []
    for value in order:
        if isinstance(value, argparse.Namespace):
            parts = [vars(value)]
        else:
            parts = [x for kv in value.items() for x in kv] if isinstance(value, dict) else value
        for part in parts:
            holds = isinstance(part, list | dict | argparse.Namespace | tuple) and part != ()
            if holds and id(part) not in numbers:
                numbers[id(part)] = len(order)
                order.append(part)
            lines.append((type(value), numbers[id(part)] if holds else repr(part)))
    return lines


def tangle(seed, kinds):
    rng = random.Random(seed)
    mutable = [rng.choice(kinds)() for _ in range(5)]
    values = [*mutable, 1, "a", None]
    for _ in range(4):
        values.append(tuple(rng.choices(values, k=rng.randint(1, 5))))
    for at in range(12):
        target, value = rng.choice(mutable), rng.choice(values)
        if isinstance(target, list):
            target.append(value)
        else:
            (target if isinstance(target, dict) else vars(target))[f"k{at}"] = value
    return values[-1]


@pytest.mark.parametrize("protocol", range(6))
def test_plain_values_keep_their_types_in_the_opcodes_of_weights_only(protocol):
    limits = [
        sign * (1 << bits) + d for bits in (8, 16, 31, 63, 71) for sign in (1, -1) for d in (-1, 0)
    ]
    value = [1, 1.0, True, 0, -0.0, False, None, *limits, "é\ud800\n", (), (1,), (1, 2, 3, 4)]
    value += [{"a": "a"}, {1}, set(), b"\x00\xff", bytearray(b"ab"), 2j, [[]] * 2]
    written = again(value, protocol)
    assert repr(pickle.loads(written)) == repr(value)
    assert opcodes(written) <= RESTRICTED
    assert written[:2] == b"\x80\x02"


def test_literals_that_no_source_of_protocol_2_has():
    nodes = [b"", 1 << 3000, Set([1], frozen=True), OldText(b"old"), OldText(b"x" * 300)]
    assert pickle.loads(dumps(nodes)) == [b"", 1 << 3000, frozenset([1]), "old", "x" * 300]
    assert b"_codecs\nencode" in dumps(b"")


@pytest.mark.parametrize("protocol", [0, 2, 4])
def test_identity_and_cycles_are_kept(backend, protocol):
    for seed in range(60):
        value = tangle(seed, [list, dict, collections.OrderedDict, argparse.Namespace])
        assert shape(pickle.loads(again(value, protocol))) == shape(value), seed


def test_a_plain_graph_closes_its_cycles_without_pop():
    popped = 0
    for seed in range(100):
        value = tangle(seed, [list, dict, collections.OrderedDict])
        popped += not opcodes(again(value, 2)) <= RESTRICTED
        written = again(value, 2, restricted=True)
        assert opcodes(written) <= RESTRICTED, seed
        assert shape(pickle.loads(written)) == shape(value), seed
    assert popped > 20


def test_a_set_may_hold_what_holds_it():
    member = Outer()
    member.group = {member}
    group = pickle.loads(again(member.group, 4))
    assert next(iter(group)).group is group


def test_nested_classes_keywords_and_state_setters(backend):
    by_call = SetByCall()
    by_call.value = [by_call]
    inner, keyworded, by_call = pickle.loads(again([Outer.Inner(), Keyworded(size=1), by_call], 4))
    assert type(inner) is Outer.Inner
    assert keyworded.made_with == 7
    assert by_call.value[0] is by_call


def test_a_name_cannot_add_opcodes():
    written = dumps(Global("os\nsystem\n(S'x'\ntR", "b"))
    assert opcodes(written) == {"PROTO", "BINUNICODE", "STACK_GLOBAL", "STOP"}


def test_depth_and_sharing_cost_no_more_than_their_nodes():
    deep, wide = [], ()
    for _ in range(50_000):
        deep, wide = Dict(["k", [deep]]), (wide, wide)
    assert len(dumps(deep)) < 50_000 * 14
    assert len(dumps(wide)) < 50_000 * 14


def test_cycles_that_would_take_quadratic_time_are_refused():
    top = tuple([] for _ in range(5000))
    for each in top:
        each.append(top)
    with pytest.raises(pthrs.UnsupportedError, match="cycles"):
        dumps(top)


def test_another_type_is_refused():
    with pytest.raises(TypeError, match="complex"):
        dumps(1 + 0j)


def test_empty_tuples_are_not_taken_for_cycles():
    """Each tensor's hooks are made from one."""
    value = [()] * 100_000
    assert pickle.loads(dumps(value)) == value
