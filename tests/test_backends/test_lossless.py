"""The lossless graph has every call as it was saved, and is the same on both backends."""

import collections
import copyreg
import pickle
import random

import numpy as np
import pytest

import pthrs
from pthrs._graph import nodes
from pthrs._graph.nodes import Call, Dict, Global, meaning
from support import fixtures, forge, generate
from support.graphs import graph_of, transcript

VALUES = np.arange(6, dtype="f4")
BACKENDS = ("python", "rust")


def raw(code):
    return graph_of(forge.checkpoint(forge.Raw(code)))


@pytest.mark.parametrize(
    ("code", "opcode", "entries", "keywords"),
    [
        (b"cm\nC\nK\1\x85R", pickle.REDUCE, [], 0),
        (b"cm\nC\nK\1\x85\x81", pickle.NEWOBJ, [], 0),
        (b"cm\nC\nK\1\x85}K\2K\3s\x92K\4K\5s", pickle.NEWOBJ_EX, [2, 3, 4, 5], 2),
        (b"(K\1im\nC\n", pickle.OBJ, [], 0),
        (b"(cm\nC\nK\1o", pickle.OBJ, [], 0),
    ],
)
def test_a_call_keeps_its_opcode(backend, code, opcode, entries, keywords):
    call = raw(code).root
    assert (call.function, call.args, call.opcode) == (Global("m", "C"), (1,), opcode[0])
    assert (call.entries, call.keywords) == (entries, keywords)


@pytest.mark.parametrize(
    ("builds", "states"), [(b"", []), (b"Nb", [None]), (b"K\1bNbK\2b", [1, None, 2])]
)
def test_every_build_is_kept(backend, builds, states):
    assert raw(b"cm\nC\n)R" + builds).root.states == states


class WithSetter:
    def __reduce__(self):
        return WithSetter, (), "state", None, None, setattr


@pytest.mark.parametrize("protocol", range(2, 6))
def test_a_state_setter_is_an_effect(backend, protocol):
    graph = graph_of(pickle.dumps([WithSetter()], protocol))
    (effect,) = graph.effects
    assert (effect.function.name, effect.args) == ("setattr", (graph.root[0], "state"))
    assert graph.protocol == protocol


def test_a_known_call_is_kept_beside_its_meaning(backend):
    saved = collections.OrderedDict(a=[1])
    saved._metadata = "version"
    call = graph_of(pickle.dumps(saved, 2)).root
    assert (str(call.function), call.entries) == ("collections.OrderedDict", ["a", [1]])
    assert call.state.entries == ["_metadata", "version"]
    assert type(call.meaning) is Dict
    assert call.meaning.entries[1] is call.entries[1]


class Listed(list):
    pass


def test_a_constructor_is_not_altered_by_its_meaning(backend):
    call = graph_of(forge.checkpoint(forge.Raw(pickle.dumps(Listed([7]), 1)[:-1]))).root
    assert (call.function.name, call.items) == (copyreg._reconstructor.__name__, [])
    assert (call.args[0].name, call.args[1].name, call.args[2]) == ("Listed", "list", [7])
    assert (call.meaning.function.name, call.meaning.items) == ("Listed", [7])


def test_a_wrapper_subclass_keeps_its_arguments(backend):
    wrapper, kind = forge.Name("torch._utils._rebuild_wrapper_subclass"), forge.Name("m.Wrapper")
    saved = forge.Call("torch._tensor._rebuild_from_type_v2", (wrapper, kind, (kind, 3), "state"))
    call = graph_of(forge.checkpoint(saved)).root
    assert (call.args[2], call.states) == ((Global("m", "Wrapper"), 3), [])
    assert (call.meaning.function, call.meaning.states) == (Global("m", "Wrapper"), ["state"])


@pytest.mark.parametrize("container", [forge.checkpoint, forge.legacy])
def test_views_lead_to_their_storage(backend, container):
    shared = forge.Storage(VALUES, device="cuda:1")
    first, second = forge.view(shared, 0, (2,), (1,)), forge.view(shared, 3, (2,), (2,))
    parameter = forge.Call("torch._utils._rebuild_parameter", (second, True, {}))
    with pthrs.open(container([first, parameter, forge.tensor(VALUES)])) as checkpoint:
        table = checkpoint._catalogue.table
    graph = graph_of(container([first, parameter, forge.tensor(VALUES)]))
    slots = list(map(graph.slot, graph.root))
    assert slots == table.columns().slots.tolist()
    assert graph.root[1].args[1] is True
    stored = graph.root[1].args[0].args[0]
    assert (stored.opcode, stored.function) == (nodes.PERSISTENT, None)
    storage = graph.tensors.tensor(slot := graph.slot(stored))
    assert (storage.dtype, storage.shape, storage.device) == ("float32", (6,), "cuda:1")
    assert graph.storages[[*slots, slot]].tolist() == [False, False, False, True]
    assert (graph.tensors.record[slots] == graph.tensors.record[slot]).tolist() == [1, 1, 0]


def test_a_tars_tensors_lead_to_their_storage(backend):
    tensors = {2: (1, 0, (2,), (1,)), 3: (1, 4, (2,), (1,))}
    saved = list(map(forge.Persistent, "231"))
    graph = graph_of(forge.torch_tar(saved, {1: forge.Storage(VALUES, device="cuda:0")}, tensors))
    slots = list(map(graph.slot, graph.root))
    assert graph.storages[slots].tolist() == [False, False, True]
    assert len(set(graph.tensors.record[slots].tolist())) == 1
    assert graph.tensors.offset[slots].tolist() == [0, 16, 0]
    assert graph.tensors.size[slots].tolist() == [24] * 3
    assert graph.tensors.tensor(slots[1]).device == "cuda:0"


def test_an_array_keeps_its_bytes_and_has_a_slot(backend):
    graph = graph_of(pickle.dumps(VALUES, 2))
    assert meaning(graph.root.state[4]) == VALUES.tobytes()
    assert graph.tensors.tensor(graph.slot(graph.root)).shape == (6,)


def test_identity_and_cycles_are_kept(backend):
    ring = collections.OrderedDict()
    ring["self"] = ring
    root = graph_of(pickle.dumps([ring, ring], 2)).root
    assert type(root[0]) is Call
    assert root[0] is root[1] is root[0].entries[1]


def test_a_format_without_a_pickle_has_bare_tensors(backend):
    graph, expected = (f("model.safetensors") for f in (fixtures.path, fixtures.expected))
    entries = (graph := graph_of(graph)).root.entries
    shapes = [graph.tensors.tensor(graph.slot(leaf)).shape for leaf in entries[1::2]]
    assert dict(zip(entries[::2], shapes, strict=True)) == {n: a.shape for n, a in expected.items()}


@pytest.fixture
def agree(request):
    def outcome(data, backend):
        try:
            return transcript(data, backend=backend)
        except pthrs.CheckpointError as error:
            return type(error)

    def check(data, case):
        first, *others = (
            outcome(data, backend) for backend in request.config.option.backend or BACKENDS
        )
        assert all(other == first for other in others), case
        return first

    return check


@pytest.mark.parametrize("name", fixtures.NAMES)
def test_the_backends_agree_on_the_samples(agree, name):
    assert isinstance(agree(fixtures.data(name), name), list)


@pytest.mark.parametrize("name", ["legacy_module.pth", "legacy_protocol1.pth", "plain.pkl"])
def test_the_backends_agree_after_random_damage(agree, name):
    sound = 0
    for seed in generate.seeds(60):
        rng, data = random.Random(seed), bytearray(fixtures.data(name))
        data[rng.randrange(len(data))] = rng.choice(b"R\x81b0N)}]\x88K\x00")
        sound += isinstance(agree(data, seed), list)
    assert sound
