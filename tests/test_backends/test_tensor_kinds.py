"""Tensors other than today's plain ones, in forms that the samples do not have."""

import pickle

import ml_dtypes
import numpy as np
import pytest

import pthrs
from support import fixtures, forge
from support.fixtures import assert_identical, assert_same
from support.forge import Call, Name, Storage

pytestmark = pytest.mark.usefixtures("backend")

VALUES = np.array([[1, 2, 3], [4, 5, 6]], "f4")
BASE = (Storage(VALUES), 0, (2, 3), (3, 1))
PLAIN = forge.view(*BASE)
OLD = Call("torch.FloatTensor", state=BASE)
FLOAT32 = Name("torch.float32")


def utility(name, *args):
    return Call(f"torch._utils._rebuild_{name}", args)


def numpy_array(code, payload, module="numpy.core.multiarray", shape=(2, 3)):
    dtype = Call("numpy.dtype", (code, 0, 1), (3, "<", None, None, None, -1, -1, 0))
    return Call(
        f"{module}._reconstruct",
        (Name("numpy.ndarray"), (0,), "b"),
        (1, shape, dtype, False, payload),
    )


FORMS = {
    "first rebuild function": utility("tensor", *BASE),
    "class with state": OLD,
    "cuda class with state": Call("torch.cuda.FloatTensor", state=BASE),
    "class with a list": Call("torch.FloatTensor", (VALUES.tolist(),)),
    "storage with a list": utility(
        "tensor", Call("torch.FloatStorage", (VALUES.ravel().tolist(),)), *BASE[1:]
    ),
    "variable with state": Call(
        "torch.autograd.variable.Variable", state=(OLD, None, None, True, False)
    ),
    "parameter with state": Call(
        "torch.nn.parameter.Parameter", state=(OLD, PLAIN, None, True, False)
    ),
    "variable of a tensor": Call("torch.autograd.variable.Variable", (OLD,), (True, False, {})),
    "parameter of a tensor": Call("torch.nn.parameter.Parameter", (PLAIN, True)),
    "first subclass function": Call(
        "torch.tensor._rebuild_from_type", (Name(PLAIN.function), Name("m.Sub"), PLAIN.args, {})
    ),
    "TPU, from a tensor": utility("device_tensor_from_cpu_tensor", PLAIN, FLOAT32, "xla:0", False),
    "TPU, from an array": utility(
        "device_tensor_from_numpy", numpy_array("f4", VALUES.tobytes()), FLOAT32, "xla:0", False
    ),
    "TPU, cast": utility(
        "xla_tensor", numpy_array("f8", VALUES.astype("f8").tobytes()), FLOAT32, "xla:0", False
    ),
    "NumPy 1": numpy_array("f4", VALUES.tobytes()),
    "NumPy 1.16.0": numpy_array("f4", VALUES.tobytes(), "numpy.core._multiarray_umath"),
    "NumPy 2": numpy_array("f4", VALUES.tobytes(), "numpy._core.multiarray"),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("python2", [False, True], ids=["Python 3", "Python 2"])
def test_every_form_gives_the_same_tensor(form, python2):
    assert_same(pthrs.load(forge.legacy({"w": FORMS[form]}, python2=python2)), {"w": VALUES})


def test_a_tpu_tensor_has_its_declared_dtype():
    array = numpy_array("f4", VALUES.tobytes())
    data = forge.checkpoint(utility("xla_tensor", array, Name("torch.bfloat16"), "xla:0", False))
    assert_identical(pthrs.load(data, dtype="stored")["tensor"], VALUES.astype(ml_dtypes.bfloat16))


@pytest.mark.parametrize(
    ("layout", "expected"),
    [
        ((99, (0, 3), (3, 1)), VALUES[:0]),
        ((1, (1, 2), (1 << 62, 1)), VALUES[:1, 1:]),
        ((5, (2, 2), (0, 0)), np.full((2, 2), 6, "f4")),
        ((0, (1,) * 32, (1,) * 32), np.ones((1,) * 32, "f4")),
    ],
    ids=["empty past the end", "any stride on length 1", "no strides", "many axes"],
)
def test_views_at_the_edges(layout, expected):
    assert_identical(
        pthrs.load(forge.checkpoint(forge.view(Storage(VALUES), *layout)))["tensor"], expected
    )


def test_one_untyped_storage_serves_two_dtypes():
    raw = np.arange(8, dtype="u1")
    storage = Storage(raw, "untyped")
    views = {
        name: utility("tensor_v3", storage, 1, (1,), (1,), False, {}, Name(f"torch.{name}"))
        for name in ("uint16", "uint32")
    }
    assert_same(pthrs.load(forge.checkpoint(views)), {name: raw.view(name)[1:2] for name in views})


@pytest.mark.parametrize("protocol", range(6))
def test_numpy_arrays_under_every_protocol(protocol):
    grid = np.arange(24).reshape(2, 3, 4)
    arrays = {code: grid.astype(code) for code in ("?", "i1", ">u2", "f2", ">f8", ">c8", "c16")}
    arrays |= {
        "fortran": grid.T,
        "permuted": grid.transpose(1, 2, 0),
        "stepped": grid[:, ::-2],
        "empty": grid[:0],
    }
    arrays["read-only"] = np.frombuffer(b"abc", "u1")
    expected = {name: array.astype(array.dtype.name) for name, array in arrays.items()}
    arrays["bfloat16"], expected["bfloat16"] = grid.astype(ml_dtypes.bfloat16), grid.astype("f4")
    others = {
        "text": np.array(["a"]),
        "dates": np.zeros(1, "M8[s]"),
        "records": np.zeros(1, "i4,f4"),
        "scalar": np.float64(1),
    }
    assert_same(pthrs.load(pickle.dumps(arrays | others, protocol)), expected)


def test_an_object_array_is_named_by_row_major_positions():
    objects = np.empty((2, 3), object, order="F")
    objects[0, 2] = VALUES
    assert_same(pthrs.load(pickle.dumps(objects)), {"0.2": VALUES})


def test_types_that_dill_fetches_by_name():
    def dill_call(name, *args):
        return Call(Call("dill._dill._load_type", (name,)), args)

    saved = [
        numpy_array("f4", dill_call("bytes"), shape=(0,)),
        dill_call("set", [1]),
        dill_call("complex", 0.0, 1.0),
    ]
    array, *others = pthrs.load_object(forge.checkpoint(saved))
    assert_identical(array, np.empty(0, "f4"))
    assert others == [{1}, 1j]


def test_stored_gives_a_quantized_tensors_integers():
    with pthrs.open(fixtures.path("quantized.pth")) as checkpoint:
        for name in ("qint8", "quint8", "qint32", "quint4x2", "quint2x4", "view"):
            scheme, scale, zero_point, axis = checkpoint.tensors[name].quantization
            assert (scheme, zero_point, axis) == ("per_tensor_affine", 2, None)
            wanted = np.rint(fixtures.expected("quantized.pth")[name] / scale) + zero_point
            integers = checkpoint.read(name, dtype="stored")
            assert integers.dtype.kind in "iu"
            assert np.array_equal(integers, wanted)
        assert checkpoint.tensors["columns"].quantization.axis == 1
        assert checkpoint.tensors["quint4x2"].nbytes == 8


def test_quantized_tensors_take_a_dtype():
    expected = {
        name: array.astype("f2") for name, array in fixtures.expected("quantized.pth").items()
    }
    assert_same(pthrs.load(fixtures.path("quantized.pth"), dtype="float16"), expected)


def test_channel_parameters_as_lists():
    scheme = (Name("torch.per_channel_affine"), [0.5, 2.0], [1, 0], 0)
    saved = utility("qtensor", Storage(VALUES.astype("i1"), "qint8"), *BASE[1:], scheme, False, {})
    assert pthrs.load(forge.checkpoint(saved))["tensor"].tolist() == [[0, 0.5, 1], [8, 10, 12]]


def test_meta_and_uninitialized_tensors_are_left_out_with_one_warning():
    with pytest.warns(pthrs.CheckpointWarning, match="'meta', 'lazy'") as caught:
        assert_same(pthrs.load(fixtures.path("meta.pth")), fixtures.expected("meta.pth"))
    assert len(caught) == 1
    with pthrs.open(fixtures.path("meta.pth")) as checkpoint:
        info = checkpoint.tensors["meta"]
        assert (info.shape, info.device) == ((2, 3), "meta")
        assert "meta tensor" in info.problem
        assert "uninitialized" in checkpoint.tensors["lazy"].problem
        with pytest.raises(pthrs.UnsupportedError, match="without values"):
            checkpoint["meta"]


def test_a_storage_on_the_meta_device_has_no_values():
    data = forge.checkpoint(
        {"meta": forge.view(Storage(VALUES[:0], device="meta", count=6), *BASE[1:]), "w": PLAIN}
    )
    with pytest.warns(pthrs.CheckpointWarning, match="left out .*is a meta tensor"):
        assert_same(pthrs.load(data), {"w": VALUES})


def test_a_dtensor_gives_its_local_part_and_warns():
    kind = Name("torch.distributed.tensor.DTensor")
    wrapper = (kind, FLOAT32, (4, 3), (3, 1), 0, None, None, False)
    state = (
        None,
        {"_local_tensor": PLAIN, "_spec": Call("m.Spec", state={"mesh": forge.tensor([0, 1])})},
    )
    saved = Call(
        "torch._tensor._rebuild_from_type_v2",
        (Name("torch._utils._rebuild_wrapper_subclass"), kind, wrapper, state),
    )
    with pytest.warns(pthrs.CheckpointWarning, match="one rank's part"):
        assert_same(pthrs.load(forge.checkpoint({"w": saved})), {"w._local_tensor": VALUES})


def nested(sizes, strides, offsets):
    return utility(
        "nested_tensor",
        forge.tensor(VALUES.ravel()),
        *(forge.tensor(np.array(part, "i8")) for part in (sizes, strides, offsets)),
    )


def test_nested_tensors_alone_of_scalars_and_of_nothing():
    assert_same(
        pthrs.load(forge.checkpoint(nested([[2], [3]], [[2], [1]], [0, 3]))),
        {"0": VALUES[0, ::2], "1": VALUES[1]},
    )
    data = forge.checkpoint(
        {"scalars": nested([[], []], [[], []], [0, 5]), "none": nested(1, 1, [])}
    )
    assert pthrs.load_object(data) == {"scalars": [1, 6], "none": []}


def test_a_jagged_tensor_with_holes():
    fields = {
        "values": PLAIN,
        "offsets": forge.tensor([0, 2, 3]),
        "lengths": forge.tensor([1, 1]),
        "_ragged_idx": 2,
    }
    saved = Call("torch.nested._internal.nested_tensor._rebuild_njt", (fields,))
    assert_same(pthrs.load(forge.checkpoint(saved)), {"0": VALUES[:, :1], "1": VALUES[:, 2:]})


QUANTIZED = (Name("torch.per_tensor_affine"), 1.0, 0)


@pytest.mark.parametrize(
    ("saved", "said"),
    [
        (forge.view(*BASE, {"future": True}), "metadata"),
        (utility("tensor_v3", *BASE, False, {}, Name("torch.float3")), "float3"),
        (
            utility(
                "tensor",
                forge.Persistent(("storage", Name("torch.OddStorage"), "0", "cpu", 1)),
                *BASE[1:],
            ),
            "OddStorage",
        ),
        (utility("sparse_tensor", Name("torch.sparse_new"), ()), "sparse_new"),
        (
            utility(
                "qtensor",
                Storage(VALUES.astype("i1"), "qint8"),
                *BASE[1:],
                (Name("torch.odd"), 1.0, 0),
            ),
            "odd",
        ),
        (
            utility("qtensor", Storage(VALUES.astype("u1"), "quint4x2"), 1, (2,), (1,), QUANTIZED),
            "quint4x2",
        ),
        (forge.view(BASE[0], 0, (1,) * 65, (1,) * 65), "65 axes"),
        (numpy_array("f16", bytes(96)), "f16"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_unknown_is_refused_not_guessed(saved, said):
    with pthrs.open(forge.checkpoint({"odd": saved, "w": PLAIN})) as checkpoint:
        assert said in checkpoint.tensors["odd"].problem
        assert_identical(checkpoint["w"], VALUES)
        with pytest.raises(pthrs.UnsupportedError, match=f"'odd'.*{said}"):
            checkpoint.load()
