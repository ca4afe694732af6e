"""Inputs that fuzzing found, each reduced to its cause."""

import warnings

import numpy as np
import pytest

import pthrs
from support import forge
from support.fixtures import assert_identical
from support.forge import Call, Name
from support.graphs import graph_of

pytestmark = pytest.mark.usefixtures("backend")

MOST_AXES = 64 if np.lib.NumpyVersion(np.__version__) >= "2.0.0" else 32


def sparse(layout, shape, *parts):
    data = (*map(forge.tensor, parts), shape)
    saved = Call("torch._utils._rebuild_sparse_tensor", (Name(f"torch.sparse_{layout}"), data))
    return pthrs.load_object(forge.checkpoint(saved))


@pytest.mark.parametrize("axes", [31, 32, MOST_AXES - 1])
@pytest.mark.parametrize("layout", ["coo", "csr", "csc", "bsr", "bsc"])
def test_a_sparse_tensor_with_many_axes_is_densified(layout, axes):
    """`np.add.at` crashes the process on more than 32 axes."""
    inner = (1,) * (axes - 3)
    indices = [[[1], [1]]] if layout == "coo" else [[0, 0, 1], [1]]
    values = np.full((1, *[1, 1] * layout.startswith("b"), *inner), 7.0)
    dense = sparse(layout, (2, 2, *inner), *indices, values).to_dense()
    assert_identical(dense, np.array([0, 0, 0, 7.0]).reshape(2, 2, *inner))


def test_a_sparse_tensor_with_an_index_for_every_axis_is_densified():
    shape = (1,) * MOST_AXES
    dense = sparse("coo", shape, np.zeros((MOST_AXES, 2), "i8"), [3.0, 4.0]).to_dense()
    assert_identical(dense, np.full(shape, 7.0))


@pytest.mark.parametrize("layout", ["csr", "csc", "bsr", "bsc"])
def test_batches_of_compressed_matrices_are_densified_as_by_torch(torch, layout):
    dense = torch.arange(1.0, 2 * 3 * 4 * 6 * 2 + 1).reshape(2, 3, 4, 6, 2)
    dense[0, :, :2, :3] = dense[1, :, 2:, :3] = 0
    by_row = layout.endswith("r")
    block = (2, 3) if layout.startswith("b") else None
    with warnings.catch_warnings(action="ignore"):
        saved = dense.to_sparse(
            layout=getattr(torch, f"sparse_{layout}"), blocksize=block, dense_dim=1
        )
    names = ("crow_indices", "col_indices") if by_row else ("ccol_indices", "row_indices")
    parts = [getattr(saved, name)().numpy() for name in (*names, "values")]
    assert_identical(sparse(layout, tuple(dense.shape), *parts).to_dense(), dense.numpy())


def test_duplicates_that_add_up_to_nan_do_so_without_a_warning():
    assert np.isnan(sparse("coo", (1,), [[0, 0]], [np.inf, -np.inf]).to_dense()).all()


def test_complex32_with_the_most_axes_is_widened():
    shape = (1,) * MOST_AXES
    storage = forge.Storage(np.array([1.5, -2], "f2"), "complex32")
    loaded = pthrs.load(forge.checkpoint(forge.view(storage, 0, shape, shape)))
    assert_identical(loaded["tensor"], np.full(shape, 1.5 - 2j, "c8"))


@pytest.mark.parametrize("stride", [(1 << 63) - 1, -1 << 63])
def test_an_empty_tensor_with_a_huge_stride_is_sliced(stride):
    saved = forge.view(forge.Storage(np.zeros(1, "f4")), 0, (0, 3), (1, stride))
    with pthrs.open(forge.checkpoint(saved)) as checkpoint:
        assert_identical(checkpoint.read("tensor", index=np.s_[:, ::2]), np.empty((0, 2), "f4"))


def test_a_dense_shape_that_numpy_refuses_is_a_checkpoint_error():
    parts = forge.tensor(np.zeros((2, 0), "i8")), forge.tensor(np.zeros(0)), (1 << 62, 1 << 62)
    saved = Call("torch._utils._rebuild_sparse_tensor", (Name("torch.sparse_coo"), parts))
    loaded = pthrs.load_object(forge.checkpoint(saved), limits=pthrs.Limits(max_bytes=1 << 200))
    with pytest.raises(pthrs.UnsupportedError, match="NumPy cannot"):
        loaded.to_dense()


@pytest.mark.parametrize("order", [("cast", "crc"), ("crc", "cast")])
def test_of_two_faults_found_by_reading_the_first_tensors_is_raised(order):
    values = np.array([1.5, -2.5], "f4")
    cast = (forge.tensor([0.5]), Name("torch.int8"), "xla:0", False)
    tensors = {
        "cast": Call("torch._utils._rebuild_device_tensor_from_numpy", cast),
        "crc": forge.tensor(values),
    }
    data = forge.checkpoint({name: tensors[name] for name in order})
    kind = pthrs.UnsupportedError if order[0] == "cast" else pthrs.CorruptCheckpointError
    with pytest.raises(kind, match=f"tensor '{order[0]}'"):
        pthrs.load(forge.flipped(data, values.tobytes()))


def test_a_storage_embedded_in_a_pickle_keeps_the_device_meta():
    embedded = forge.legacy(forge.Storage(np.arange(2, dtype="f4"), device="meta"))
    saved = forge.dumps({"w": Call("torch.storage._load_from_bytes", (embedded,))})
    with pthrs.open(saved) as checkpoint:
        assert checkpoint.tensors["w"].device == "meta"


def test_of_two_faults_the_one_made_first_gives_the_error_its_class():
    packed = forge.Storage(np.zeros(8, "u1"), "quint4x2")
    scheme = (Name("torch.per_tensor_affine"), 0.5, 0)
    unsupported = Call("torch._utils._rebuild_qtensor", (packed, 1, (2,), (1,), scheme, False, {}))
    corrupt = Call("torch._utils._rebuild_tensor_v2")
    # It is made among the hooks, which are dropped, and comes second in the saved list.
    first = Call("torch._utils._rebuild_parameter", (forge.tensor([1]), False, [unsupported]))
    data = forge.checkpoint([first, corrupt, unsupported])
    with pytest.raises(pthrs.UnsupportedError), pthrs.open(data) as checkpoint:
        checkpoint.verify()
    with pytest.raises(pthrs.UnsupportedError):
        pthrs.load_object(data)


@pytest.mark.parametrize("metadata", [b"0", b"false", b'""', b"[]"])
def test_safetensors_metadata_that_is_empty_but_no_mapping_is_a_lapse(metadata):
    header = b'{"__metadata__":%s}' % metadata
    with pytest.warns(pthrs.CheckpointWarning, match="metadata is not a mapping"):
        checkpoint = pthrs.open(len(header).to_bytes(8, "little") + header)
    with checkpoint:
        assert checkpoint.metadata == {}


@pytest.mark.parametrize("kind", ["storage", "tensor", "sparse"])
def test_an_old_style_object_made_of_a_tensor_keeps_the_call_that_makes_it(kind):
    dense = forge.tensor(np.ones(1))
    coo = Name("torch.sparse_coo"), (forge.tensor(np.zeros((1, 1), "i8")), dense, (2,))
    part = {
        "storage": forge.Storage(np.ones(1)),
        "tensor": dense,
        "sparse": Call("torch._utils._rebuild_sparse_tensor", coo),
    }[kind]
    saved = Call("copy_reg._reconstructor", (Name("m.Own"), Name("m.Base"), part))
    root = graph_of(forge.checkpoint(saved)).root
    (argument,) = root.meaning.args
    assert argument is root.args[2]
