"""Small files that ask for a great deal."""

import gzip
import json
import pickle
import struct
import sys
import tracemalloc
import zlib
from contextlib import contextmanager

import numpy as np
import pytest

import pthrs
from pthrs import Limits
from support import fixtures, forge
from support.forge import Call, Raw, Storage

pytestmark = pytest.mark.usefixtures("backend")

W = forge.tensor([1.0])
MIB = 1 << 20
CONTAINERS = {
    "zip": forge.checkpoint,
    "deflated": lambda saved: forge.checkpoint(saved, deflate=True),
    "legacy": forge.legacy,
    "gzip": lambda saved: gzip.compress(forge.legacy(saved)),
    "bundle": lambda saved: forge.tarred({"a": forge.checkpoint(saved)}),
    "pt2": lambda saved: forge.zipped({"serialized_state_dict.pt": forge.checkpoint(saved)}),
}


@pytest.fixture(params=CONTAINERS)
def write(request):
    return CONTAINERS[request.param]


@contextmanager
def refused(field, within=16 * MIB):
    """Expect a refusal that comes before Python or NumPy allocates much."""
    tracemalloc.start()
    try:
        with pytest.raises(pthrs.LimitError, match=rf"Limits\({field}="):
            yield
        assert tracemalloc.get_traced_memory()[1] < within
    finally:
        tracemalloc.stop()


def doubling(leaf, levels):
    for _ in range(levels):
        leaf = [leaf, leaf]
    return leaf


def deep(levels):
    """Opcodes that wrap the value before them in tuples."""
    return Call("m.C", (W, Raw(b"\x85" * levels + b"N")))


def test_a_view_of_terabytes(write):
    data = write({"huge": forge.view(Storage(np.ones(1)), 0, (1 << 20, 1 << 20), (0, 0)), "w": W})
    for load in (
        pthrs.load,
        pthrs.load_object,
        lambda data: pthrs.load(data, errors="skip", mmap=True),
    ):
        with refused("max_bytes"):
            load(data)
    with pthrs.open(data) as checkpoint:
        assert checkpoint.tensors["huge"].nbytes == 8 << 40
        assert checkpoint["w"].tolist() == [1.0]


def test_many_views_that_are_each_within_the_limit():
    storage = Storage(np.ones(100))
    with refused("max_bytes"):
        pthrs.load(forge.checkpoint([forge.view(storage, n, (1 << 26,), (0,)) for n in range(100)]))


def test_an_allocation_that_fails_is_an_exception():
    data = forge.checkpoint(forge.view(Storage(np.ones(1)), 0, (1 << 57,), (0,)))
    with pytest.raises(MemoryError):
        pthrs.load(data, limits=Limits(max_bytes=1 << 70))


def test_names_that_double_at_each_level(write):
    with refused("max_tensors"):
        pthrs.open(write(doubling(W, 100)))


def test_long_names_that_double(write):
    with refused("max_bytes"):
        pthrs.open(write({"x" * 100_000: doubling(W, 20)}))


def test_doubling_without_tensors_costs_nothing():
    data = forge.checkpoint({"empty": doubling(None, 100), "w": W})
    assert list(pthrs.load(data)) == ["w"]
    one, other = pthrs.load_object(data)["empty"]
    assert one is other


def test_a_key_that_doubles_is_not_hashed():
    key = ()
    for _ in range(100):
        key = (key, key)
    assert [
        a.tolist() for a in pthrs.load_object(forge.checkpoint(forge.Pairs([(key, W)]))).values()
    ] == [[1.0]]


def test_depth_is_counted_in_steps(write):
    (name,) = pthrs.load(write(deep(999)))
    assert name.split(".") == ["0"] * 1000
    with refused("max_depth"):
        pthrs.open(write(deep(1000)))
    assert len(pthrs.load(write(deep(5000)), limits=Limits(max_depth=5001))) == 1


@pytest.mark.parametrize(
    "nest",
    [
        lambda n: b"N" + b"\x85" * n,
        lambda n: b"]" * (n + 1) + b"a" * n,
        lambda n: b"}N" * n + b"N" + b"s" * n,
        lambda n: b"(" * n + b"\x91" * n,
        lambda n: b"cm\nC\nq\xff" + b"h\xff" * n + b")R" + b"\x85R" * n,
        lambda n: b"cm\nC\n" + b")R" * n,
    ],
    ids=["tuples", "lists", "dicts", "frozensets", "arguments", "callables"],
)
def test_deep_nesting_without_tensors_is_harmless(nest):
    data = forge.checkpoint({"w": W, "deep": Raw(nest(30_000))})
    assert list(pthrs.load(data)) == ["w"]
    assert list(pthrs.load_object(data)) == ["w", "deep"]


@pytest.mark.parametrize("put", [b"r\xff\xff\xff\xff", b"p%d\n" % (1 << 62)])
def test_a_huge_memo_index_costs_nothing(write, put):
    assert list(pthrs.load(write({"w": W, "n": Raw(b"N" + put)}))) == ["w"]


def test_opcodes_are_counted(write):
    data = write({"w": W, "n": Raw(b"N" + b"N0" * 1000)})
    with refused("max_objects"):
        pthrs.open(data, limits=Limits(max_objects=2000))
    assert list(pthrs.load(data, limits=Limits(max_objects=3000))) == ["w"]


def test_copies_of_one_list_are_counted():
    items = [None] * 1000
    with refused("max_objects"):
        pthrs.open(
            forge.checkpoint([Call("builtins.list", (items,)) for _ in range(1000)]),
            limits=Limits(max_objects=100_000),
        )


@pytest.mark.parametrize(
    "name",
    [
        "model.pth",
        "legacy.pth",
        "plain.pkl",
        "script.pt",
        "exported.pt2",
        "package.pt",
        "nested.pth",
        "model.safetensors",
    ],
)
def test_max_tensors_is_exact_in_every_format(name):
    count = len(fixtures.expected(name))
    assert len(pthrs.load(fixtures.path(name), limits=Limits(max_tensors=count))) == count
    with refused("max_tensors"):
        pthrs.open(fixtures.path(name), limits=Limits(max_tensors=count - 1))


def test_max_bytes_counts_the_result_not_the_file():
    data, limits = forge.checkpoint(forge.tensor(np.ones(1000, "f2"))), Limits(max_bytes=4000)
    assert pthrs.load(data, dtype="float32", limits=limits)["tensor"].nbytes == 4000
    with refused("max_bytes"):
        pthrs.load(data, dtype="float64", limits=limits)


def test_limits_apply_to_torchs_tar():
    data = forge.torch_tar(
        [forge.Persistent("2")] * 2, {1: Storage(np.ones(1))}, {2: (1, 0, (1 << 40,), (0,))}
    )
    with refused("max_bytes"):
        pthrs.load(data)
    with refused("max_tensors"):
        pthrs.open(data, limits=Limits(max_tensors=1))


def test_a_nested_tensor_with_expanded_components():
    def expanded(*shape):
        return forge.view(Storage(np.zeros(1, "i8")), 0, shape, (0,) * len(shape))

    def nested(count):
        layout = (expanded(count, 64), expanded(count, 64), expanded(count))
        return forge.checkpoint(Call("torch._utils._rebuild_nested_tensor", (W, *layout)))

    with refused("max_tensors"):
        pthrs.open(nested(1 << 40))
    with pytest.raises(pthrs.CorruptCheckpointError, match="nested"):
        pthrs.load(nested(1 << 20))


BOMBS = {
    "storage": lambda zeros: forge.checkpoint(
        forge.view(Storage(zeros), 0, (1,), (1,)), deflate=True
    ),
    "pickle": lambda zeros: forge.checkpoint(zeros.tobytes(), deflate=True),
    "member": lambda zeros: forge.zipped({"a": forge.legacy(forge.tensor(zeros))}, deflate=True),
    "gzip": lambda zeros: gzip.compress(forge.legacy(forge.tensor(zeros))),
    "pt2 config": lambda zeros: forge.zipped(
        {
            "archive_format": b"pt2",
            "models/m.json": b"",
            "data/weights/m_weights_config.json": zeros.tobytes(),
        },
        deflate=True,
    ),
}


@pytest.mark.parametrize("bomb", BOMBS)
def test_inflated_data_is_counted(bomb):
    data = BOMBS[bomb](np.zeros(12 * MIB, "u1"))
    with refused("max_bytes", within=8 * MIB):
        pthrs.load(data, limits=Limits(max_bytes=MIB))


def test_a_gzip_bomb_is_measured_without_being_kept():
    data = gzip.compress(bytes(16 * MIB)) * 1000
    with refused("max_bytes", within=8 * MIB):
        pthrs.open(data, limits=Limits(max_bytes=64 * MIB))


def test_a_deflate_stream_longer_than_it_declares():
    zeros = bytes(4 * MIB)
    data = forge.zipped(forge.records(W) | {"archive/data/0": zeros}, deflate=True)
    packed = len(zlib.compress(zeros, wbits=-15))
    data = data.replace(struct.pack("<II", packed, len(zeros)), struct.pack("<II", packed, 8))
    with pytest.raises(pthrs.CorruptCheckpointError, match="8 bytes"):
        pthrs.load(data)


@pytest.mark.parametrize(
    ("function", "args"),
    [
        ("builtins.bytearray", (bytes(10_000),)),
        ("builtins.bytearray", ("x" * 10_000 + "模", "latin-1")),
        ("numpy.core.multiarray.scalar", (Call("numpy.dtype", ("U1",), (3, "<")), bytes(10_000))),
    ],
    ids=["bytes", "text", "NumPy text"],
)
def test_one_payload_given_to_many_calls_is_counted_each_time(function, args):
    data = forge.checkpoint([Call(function, args) for _ in range(200)])
    with refused("max_bytes"):
        pthrs.load_object(data, limits=Limits(max_bytes=MIB))


def test_a_long_name_repeated_for_each_nested_component():
    layout = [forge.tensor(np.zeros(shape, "i8")) for shape in [(2000, 1), (2000, 1), 2000]]
    saved = {"x" * 100_000: Call("torch._utils._rebuild_nested_tensor", (W, *layout))}
    with refused("max_bytes"):
        pthrs.open(forge.checkpoint(saved), limits=Limits(max_bytes=MIB))


def export_of(inner, names):
    """A `.pt2` archive in which many weights are the same nested checkpoint."""
    config = {str(n): {"path_name": "w", "use_pickle": True} for n in range(names)}
    entries = {"archive_format": b"pt2", "models/m.json": b"", "data/weights/w": inner}
    for kind, given in (("weights", config), ("constants", {})):
        entries[f"data/{kind}/m_{kind}_config.json"] = json.dumps({"config": given}).encode()
    return forge.zipped(entries, deflate=True)


def test_a_long_name_repeated_for_each_weight_of_an_export():
    with refused("max_bytes"):
        pthrs.open(
            export_of(forge.checkpoint({"x" * 100_000: W}), 2000), limits=Limits(max_bytes=MIB)
        )


def test_a_damaged_part_of_an_export_is_unpacked_once():
    data = export_of(forge.checkpoint(bytes(100_000))[:-1], 100)
    with pthrs.open(data, limits=Limits(max_bytes=MIB)) as checkpoint:
        assert ["truncated" in info.problem for info in checkpoint.tensors.values()] == [True] * 100


def test_keys_that_collide_in_pythons_hash():
    keys = [n * sys.hash_info.modulus for n in range(20_000)]
    data = forge.checkpoint(forge.Pairs([(key, W) for key in keys]))
    limits = Limits(max_objects=1_000_000)
    with pthrs.open(data, limits=limits) as checkpoint:
        assert list(checkpoint) == list(map(str, keys))
        with pytest.raises(pthrs.LimitError, match="max_objects"):
            checkpoint.structure()


def test_many_tensors_that_collide_in_one_name():
    def splits(steps):
        """Every way to spread `a.a.a…` over nested keys."""
        if not steps:
            return Call("torch.nn.parameter.UninitializedParameter")
        return {".".join("a" * taken): splits(steps - taken) for taken in range(1, steps + 1)}

    name = ".".join("a" * 14)
    with pthrs.open(forge.checkpoint(splits(14))) as checkpoint:
        assert list(checkpoint) == [name, *(f"{name}#{n}" for n in range(2, 2**13 + 1))]


def test_limits_are_checked_and_can_be_pickled():
    assert pickle.loads(pickle.dumps(Limits(max_depth=np.int64(5)))) == Limits(max_depth=5)
    with pytest.raises(ValueError, match="max_depth"):
        Limits(max_depth=-1)
    with pytest.raises(TypeError, match="max_bytes"):
        Limits(max_bytes=1e9)
