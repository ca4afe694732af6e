"""The rest of the file: `load_object`, `structure()`, and the inert values in them."""

import argparse
import copy
import pickle

import numpy as np
import pytest

import pthrs
from support import fixtures, forge
from support.fixtures import assert_identical, assert_same
from support.forge import Call, Name

pytestmark = pytest.mark.usefixtures("backend")


def loaded(saved, **keywords):
    return pthrs.load_object(forge.checkpoint(saved), **keywords)


def test_a_training_checkpoint():
    saved = pthrs.load_object(fixtures.path("last.ckpt"))
    assert saved["epoch"] == 3
    assert saved["optimizer"]["param_groups"][0]["betas"] == (0.9, 0.999)
    assert saved["args"].lr == saved["args"]["lr"] == 0.001
    assert repr(saved["args"]) == "<argparse.Namespace(lr=0.001)>"
    assert_same(saved["state_dict"], fixtures.expected("model.pth"))
    assert saved["state_dict"]["lm_head.weight"] is saved["state_dict"]["embed.weight"]


def test_load_object_takes_the_reading_keywords_only():
    assert loaded([forge.tensor([1.0])], dtype="float16")[0].dtype == np.float16
    for keyword in ("root", "names"):
        with pytest.raises(TypeError, match=keyword):
            loaded([], **{keyword: "a"})


def test_dtype_converts_only_weights_that_fit():
    moments = {"step": forge.tensor(1001.0), "exp_avg_sq": forge.tensor([1e-12])}
    optimizer = {"state": {0: moments}, "param_groups": []}
    saved = {"w": forge.tensor([0.5]), "large": forge.tensor([1e9]), "optimizer": optimizer}
    with pytest.warns(pthrs.CheckpointWarning, match="leaves 'large' as stored"):
        found = loaded(saved, dtype="float16")
    assert (found["w"].dtype, found["large"].tolist()) == (np.float16, [1e9])
    state = found["optimizer"]["state"][0]
    assert (state["step"].dtype, state["exp_avg_sq"].tolist()) == (np.float64, [1e-12])
    assert loaded(saved, dtype={"large": "float16"})["large"].tolist() == [np.inf]


def test_plain_data_keeps_its_types_and_what_it_shares():
    shared, deep = [1], 7
    for _ in range(20):
        deep = [{"k": deep}]
    ring = [0.5]
    ring.append({"ring": ring})
    row = {"a": (1, [2.5, None]), 3: True, -1: "é", "shared": shared, "pair": (0.9, 1 << 70)}
    saved = [[row, {"shared": shared}, {"b": [(), {}]}], deep, ring, (row,)]
    found = pthrs.load_object(pickle.dumps(saved))
    assert repr(found) == repr(saved)
    assert found[0][0]["shared"] is found[0][1]["shared"]
    assert found[2][1]["ring"] is found[2]
    assert found[3][0] is found[0][0]


def test_structure_describes_the_tensors():
    with pthrs.open(fixtures.path("last.ckpt")) as checkpoint:
        saved = checkpoint.structure()
        assert saved["epoch"] == 3
        assert (
            saved["state_dict"]["layers.0.bias"] == checkpoint.tensors["state_dict.layers.0.bias"]
        )
        assert checkpoint.metadata == {}
        assert checkpoint.globals == {
            "argparse.Namespace",
            "collections.OrderedDict",
            "torch.BFloat16Storage",
            "torch.FloatStorage",
            "torch._utils._rebuild_tensor_v2",
        }


def test_every_field_of_a_description():
    with pthrs.open(fixtures.path("views.pth")) as checkpoint:
        info = checkpoint.tensors["stepped"]
    assert (info.name, info.shape, info.strides, info.dtype) == (
        "stepped",
        (2, 2),
        (12, 3),
        "float32",
    )
    assert (info.numel, info.nbytes, info.device, info.entry) == (4, 16, "cpu", "views/data/0")
    assert (info.alias_of, info.pieces, info.quantization, info.problem) == (None, (), None, None)
    assert pickle.loads(pickle.dumps(info)) == info
    with pthrs.open(fixtures.path("model.pth")) as checkpoint:
        assert checkpoint.tensors["lm_head.weight"].alias_of == "embed.weight"
        assert checkpoint.tensors["layers.0.weight"].nbytes == 16 * 16 * 2


@pytest.mark.parametrize("name", ["module.pth", "legacy_module.pth"])
def test_a_whole_module(name):
    model = pthrs.load_object(fixtures.path(name))
    assert model.type_name == "torch.nn.modules.container.Sequential"
    assert_same(model.state_dict(), fixtures.expected(name))
    assert model["1"] is model["3"]
    assert model["0"].first.in_features == 3
    assert model["0"].first.weight is model["0"].last.weight
    assert model["0"].cache.shape == model["0"].scratch.shape == (3,)


def test_torchscript_constants_are_in_the_structure():
    model = pthrs.load_object(fixtures.path("frozen.pt"))
    assert_identical(model["CONSTANTS"]["c0"], fixtures.expected("frozen.pt")["CONSTANTS.c0"])


def test_the_parts_of_an_object():
    found = loaded(Call("m.C", (1,), {"a": 4, "args": 5}, items=[2], entries=[("k", 3)]))
    assert (found.type_name, found.args, found.list_items) == ("m.C", (1,), [2])
    assert (found.dict_items, found.state) == ({"k": 3}, {"a": 4, "args": 5})
    assert (found[0], found[1], found.k, found.a, found["args"]) == (1, 2, 3, 4, 5)
    assert "a" in found
    assert "a" in dir(found)
    assert not hasattr(found, "b")
    with pytest.raises(KeyError):
        found["b"]
    with pytest.raises(TypeError, match="not a module"):
        found.state_dict()


def test_a_file_cannot_answer_for_pythons_protocols():
    found = loaded(Call("m.C", state={"__array_interface__": {"data": (8, False)}}))
    assert not hasattr(found, "__array_interface__")
    assert found["__array_interface__"] == {"data": (8, False)}


@pytest.mark.parametrize(
    "duplicate",
    [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))],
    ids=["deepcopy", "pickle"],
)
def test_inert_values_can_be_copied(duplicate):
    found = duplicate(loaded(Call("m.C", state={"kind": Name("m.D")})))
    assert found.kind == pthrs.Global("m", "D")
    sparse = pthrs.load_object(fixtures.path("sparse.pth"))
    assert_identical(duplicate(sparse["csr"]).to_dense(), sparse["dense"])


def test_an_objects_repr_is_short_and_safe_to_print():
    ring = Call(
        "m.\x1b[2J",
        ((1,),),
        {"\x1b": "\x1b" * 999, "big": 10**9999, "w": forge.tensor([1.0]), "many": [0] * 999},
    )
    ring.state["self"] = ring
    text = repr(loaded(ring))
    assert text.isprintable()
    assert len(text) < 3000
    assert "((1,), " in text
    assert "w=array(float64[1])" in text


@pytest.mark.parametrize("protocol", [2, 5])
def test_numpy_scalars_are_values(protocol):
    saved = [np.float32(0.1), np.int64(-3), np.bool_(True), np.complex64(1j), np.uint8(200)]
    found = pthrs.load_object(
        pickle.dumps(argparse.Namespace(best=saved, name=np.str_("é")), protocol)
    )
    assert repr(found.best) == repr(saved)
    assert found.name == "é"


def test_python_2s_strings_are_text_where_they_can_be():
    text = forge.Raw(b"X\2\0\0\0\xc3\xbf")
    data = forge.legacy(
        ["é", b"\xff", Call("__builtin__.bytearray", (text, "latin-1"))], python2=True
    )
    assert pthrs.load_object(data) == ["é", b"\xff", bytearray(b"\xff")]


def test_a_tensor_as_a_key_is_kept():
    ((key, value),) = loaded(forge.Pairs([(forge.tensor([7]), "state")])).items()
    assert (key[0].tolist(), value) == ([7], "state")


@pytest.mark.parametrize("layout", ["coo", "csr", "csc", "bsr", "bsc"])
def test_sparse_tensors_densify_on_request(layout):
    saved = pthrs.load_object(fixtures.path("sparse.pth"))
    assert (saved[layout].layout, saved[layout].shape) == (f"sparse_{layout}", (4, 4))
    assert_identical(saved[layout].values, fixtures.expected("sparse.pth")[f"{layout}.values"])
    assert_identical(saved[layout].to_dense(), fixtures.expected("sparse.pth")["dense"])
    with (
        pthrs.open(fixtures.path("sparse.pth")) as checkpoint,
        pytest.raises(TypeError, match="not read"),
    ):
        checkpoint.structure()[layout].to_dense()


def sparse(layout, shape, *parts):
    data = (*map(forge.tensor, parts), shape)
    return loaded(
        Call("torch._utils._rebuild_sparse_tensor", (Name(f"torch.sparse_{layout}"), data))
    )


def test_duplicate_indices_add_up():
    assert sparse("coo", (3,), [[2, 0, 2]], [1.0, 5.0, 2.0]).to_dense().tolist() == [5, 0, 3]


@pytest.mark.parametrize(
    "arguments",
    [
        ("coo", (3,), [[3]], [1.0]),
        ("coo", (3,), [[-1]], [1.0]),
        ("coo", (3,), [[0.0]], [1.0]),
        ("coo", (3,), [[0, 1]], [1.0]),
        ("coo", (), [[0]], [1.0]),
        ("csr", (2, 2), [0, 2, 1], [0], [1.0]),
        ("csr", (2, 2), [0, 1], [0], [1.0]),
        ("csr", (2, 2), [0, 1, 1], [2], [1.0]),
        ("csc", (2,), [0, 1, 1], [0], [1.0]),
        ("bsr", (3, 3), [0, 1], [0], np.ones((1, 2, 2))),
    ],
)
def test_a_malformed_sparse_tensor_is_not_densified(arguments):
    with pytest.raises(pthrs.CorruptCheckpointError, match="sparse tensor is malformed"):
        sparse(*arguments).to_dense()


def test_densifying_is_within_the_limits():
    with pytest.raises(pthrs.LimitError, match="max_bytes"):
        sparse("coo", (1 << 40,), [[0]], [1.0]).to_dense()
