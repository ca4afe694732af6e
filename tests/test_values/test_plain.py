"""`load_object(plain=True)`: what each kind of value becomes, and that the warning says so."""

import argparse
import pickle
import warnings

import numpy as np
import pytest

import pthrs
from support import fixtures, forge, kinds
from support.fixtures import assert_same
from support.forge import Call, Name, Raw

pytestmark = pytest.mark.usefixtures("backend")


def plain(source, **keywords):
    """The value, and the one warning if there is any."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        value = pthrs.load_object(source, plain=True, **keywords)
    assert len(caught) <= 1, [str(warning.message) for warning in caught]
    return value, "".join(str(warning.message) for warning in caught)


def forged(saved, **keywords):
    return plain(forge.checkpoint(saved), **keywords)


@pytest.mark.parametrize("protocol", range(6))
def test_each_kind_of_value(protocol):
    for value, expected, word in kinds.changed():
        if protocol < 2 and isinstance(value, kinds.Slotted | kinds.SetByFunction):
            continue  # Python cannot save the one, nor load the other
        (found,), warning = plain(pickle.dumps([value], protocol))
        assert repr(found) == repr(expected)
        assert word in warning, value


@pytest.mark.parametrize("protocol", [2, 5])
def test_what_is_plain_already_brings_no_warning(protocol):
    found, warning = plain(pickle.dumps(kinds.unchanged(), protocol))
    assert (found, warning) == (kinds.unchanged(), "")
    assert list(map(type, found)) == list(map(type, kinds.unchanged()))


def test_one_warning_lists_every_type():
    saved = [Call(f"models.Class{at}", state={"a": at}) for at in range(30)]
    _, warning = forged([*saved, Call("models.Bad\x1b[2J")])
    assert all(f"'models.Class{at}'" in warning for at in range(30))
    assert "\x1b" not in warning


def test_a_training_checkpoint():
    saved, warning = plain(fixtures.path("last.ckpt"))
    assert saved["args"] == {"lr": 0.001}
    assert_same(saved["state_dict"], fixtures.expected("model.pth"))
    assert saved["state_dict"]["lm_head.weight"] is saved["state_dict"]["embed.weight"]
    assert warning.endswith("last.ckpt: plain changed 'argparse.Namespace' to dict")


def test_a_module_is_its_state_dict():
    weight, mean = forge.tensor([1.0]), forge.tensor([2.0])
    child = forge.module(
        {"weight": weight, "bias": None},
        {"mean": mean, "cache": forge.tensor([3.0])},
        _non_persistent_buffers_set={"cache"},
    )
    top = forge.module(children={"a": child, "none": None, "b": child}, rate=0.1)
    child.state["_modules"]["parent"] = top
    (found, again), warning = forged([top, top], dtype={"*.mean": "float16"})
    one, two = np.array([1.0]), np.array([2], np.float16)
    assert_same(found, {"a.weight": one, "a.mean": two, "b.weight": one, "b.mean": two})
    assert found is again
    assert "'models.Net' to its state dict, without its other attributes" in warning
    assert "left out the tensors '0.a.cache'" in warning


def test_a_module_is_not_made_plain_in_place(tmp_path):
    module = forge.module({"weight": forge.tensor([1.0])}, table={"a": forge.tensor([2.0])})
    path = tmp_path / "module.pt"
    path.write_bytes(data := forge.checkpoint(module))
    with pytest.raises(pthrs.UnsupportedError, match=r"'table\.a'.*another path"):
        pthrs.rewrite(path, path, plain=True, overwrite=True)
    assert path.read_bytes() == data


@pytest.mark.parametrize("protocol", [2, 5])
def test_numpy_records_and_text_keep_their_values(protocol):
    fields = [("id", ">i4"), ("name", "U3"), ("at", [("xy", "f8", (2,))])]
    records = np.array([(1, "é", ([0.5, 1],)), (2, "dog", ([2, 3],))], fields)
    mixed = np.array([(1, None)], [("id", "i4"), ("any", "O")])
    text = np.array([["cat", "dog"], ["a", ""]])
    found, _ = plain(pickle.dumps([records, records[1], mixed, text, text.T], protocol))
    assert found == [
        {"id": [1, 2], "name": ["é", "dog"], "at": {"xy": [[0.5, 1], [2, 3]]}},
        {"id": 2, "name": "dog", "at": {"xy": [2, 3]}},
        mixed.tolist(),
        text.tolist(),
        text.T.tolist(),
    ]


def test_arrays_and_their_names_stay():
    array = np.arange(3.0)
    masked = np.ma.array(array, mask=[0, 1, 0])
    data = pickle.dumps(argparse.Namespace(pair=kinds.Pair(array, 1), masked=masked))
    found, _ = plain(data)
    by_name = {"pair.0": found["pair"][0]} | {f"masked.{k}": v for k, v in found["masked"].items()}
    assert_same(by_name, pthrs.load(data))


def test_what_only_torch_has_is_text():
    device, size = Call("torch.device", ("cuda", 1)), Call("torch.Size", ((2, 3),))
    layout = Call("torch.serialization._get_layout", ("torch.strided",))
    found, _ = forged([device, Name("torch.bfloat16"), layout, size])
    assert found == ["cuda:1", "torch.bfloat16", "torch.strided", (2, 3)]


def test_omegaconf_nodes():
    def node(kind, parent, **state):
        metadata = Call("omegaconf.base.Metadata", state={"ref_type": Name("typing.Any")})
        return Call(f"omegaconf.{kind}", state={"_metadata": metadata, "_parent": parent, **state})

    top = node("dictconfig.DictConfig", None, _content={})
    sizes = node("listconfig.ListConfig", top, _content=[])
    sizes.state["_content"] += [node("nodes.AnyNode", sizes, _val=v) for v in (None, "${a}")]
    top.state["_content"] |= {"b": sizes, "c": node("dictconfig.DictConfig", top, _content="???")}
    assert forged(top)[0] == {"b": [None, "${a}"], "c": "???"}


def test_identity_and_cycles_are_kept():
    settings = kinds.Settings([], None)
    settings.mode = kinds.Pair(settings, settings.rate)
    found, _ = plain(pickle.dumps(settings))
    assert found["mode"][0] is found
    assert found["mode"][1] is found["rate"]


def test_python_2_strings_are_text_and_no_change():
    found, warning = plain(forge.legacy({"a": ["b", b"\xff"]}, python2=True))
    assert (found, warning) == ({"a": ["b", b"\xff"]}, "")


def test_a_discarded_call_is_named():
    discarded = Raw(b"cos\ngetcwd\n)R0K\x01")
    assert forged([discarded]) == (
        [1],
        "<bytes>: plain left out a call of 'os.getcwd' whose result is unused",
    )


@pytest.mark.parametrize(
    "call",
    [
        Call("datetime.date", (b"\0\0\0\0",)),
        Call("datetime.datetime", (b"short", None)),
        Call("pathlib.PosixPath", ("a", 1)),
        Call("builtins.range", (1, 2)),
        Call("builtins.complex", ("1", "2")),
        Call("torch.device", (1, 2)),
        Call("numpy._core.multiarray.scalar", (1, b"")),
    ],
    ids=lambda call: call.function,
)
def test_a_known_class_in_an_unknown_form_keeps_what_it_saved(call):
    assert forged([call])[0] == [dict(enumerate(call.args))]


@pytest.mark.parametrize("wrap", [b"\x85", b"\x85R"], ids=["tuples", "calls"])
def test_deep_nesting_takes_no_recursion(wrap):
    depth = 20_000
    functions = b"cm\nEnum\nq\x00" + b"h\x00" * depth
    found, _ = plain(b"\x80\x02" + functions + b"K\x07" + wrap * depth + b".")
    while type(found) is tuple:
        (found,) = found
    assert found == 7


def test_a_value_that_is_only_itself_is_refused():
    node = Call("omegaconf.nodes.AnyNode", state={"_metadata": None, "_parent": None})
    node.state["_val"] = (node,)
    with pytest.raises(pthrs.UnsupportedError, match="cannot be made plain"):
        forged(node)


def shared_modules():
    module = forge.module()
    for _ in range(40):
        module = forge.module(children={"a": module, "b": module})
    return module


def shared_key():
    key = ()
    for _ in range(8):
        key = (key, key)
    return [forge.Pairs([(key, None)]) for _ in range(1000)]


def shared_path():
    parts = ("a" * 50_000,)
    return [Call("pathlib.PosixPath", parts) for _ in range(500)]


@pytest.mark.parametrize("saved", [shared_modules, shared_key, shared_path])
def test_what_sharing_multiplies_is_limited(saved):
    data, limits = forge.checkpoint(saved()), pthrs.Limits(max_memory=4 << 20)
    pthrs.load_object(data, limits=limits)
    with pytest.raises(pthrs.LimitError, match="max_memory"):
        plain(data, limits=limits)


def test_plain_is_on_or_off():
    with pytest.raises(ValueError, match="plain"):
        pthrs.load_object(forge.checkpoint([]), plain="no")


def test_records_that_sharing_multiplies_are_limited():
    dtype = Call("numpy.dtype", ("u1", False, True), (3, "|", None, None, None, -1, -1, 0))
    names = tuple("abcdefghijkl")
    for _ in range(7):
        state = (3, "|", None, names, dict.fromkeys(names, (dtype, 0)), 1, 1, 16)
        dtype = Call("numpy.dtype", ("V1", False, True), state)
    with pytest.raises(pthrs.LimitError, match="max_memory"):
        forged(dtype, limits=pthrs.Limits(max_memory=4 << 20))
