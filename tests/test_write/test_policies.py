"""Sharding policies, and the check on every plan."""

import math
import warnings

import numpy as np
import pytest

import pthrs
from pthrs import MaxShardSize, Piece
from support import forge
from support.fixtures import assert_same
from support.writing import arrays, contents, policy, whole


def infos(**shapes):
    return [
        pthrs.TensorInfo(name=name, shape=shape, dtype="uint8", strides=())
        for name, shape in shapes.items()
    ]


def elements(piece):
    return math.prod(piece.shape)


def random_tensors(rng):
    def tensor():
        shape = rng.choice([0, 1, 1, 2, 3, 5, 8, 13], rng.integers(0, 4))
        dtype = np.dtype(rng.choice(["u1", "f2", "i4", "f8", "c8"]))
        return np.frombuffer(rng.bytes(math.prod(shape) * dtype.itemsize), dtype).reshape(shape)

    tensors = {str(n) + 'é"' * rng.integers(20): tensor() for n in range(rng.integers(1, 9))}
    return tensors | {"tied": next(iter(tensors.values()))}


@pytest.mark.parametrize(
    ("size", "nbytes"),
    [
        (7, 7),
        (np.int64(7), 7),
        (2e9, 2 * 10**9),
        ("1000", 1000),
        ("5GB", 5 * 10**9),
        ("512 MiB", 512 << 20),
        (" 1.5kib ", 1536),
        ("0.1G", 10**8),
        ("3 B", 3),
        ("2TB", 2 * 10**12),
    ],
)
def test_sizes(size, nbytes):
    assert MaxShardSize(size).size == nbytes
    assert str(nbytes) in MaxShardSize(size).description


@pytest.mark.parametrize("size", [0, -1, "", "GB", "5 bananas", "-1GB", "0.1", 1.5, True, None])
def test_bad_sizes(size):
    with pytest.raises((TypeError, ValueError), match="size must be"):
        MaxShardSize(size)


def test_whole_tensors_go_in_order_and_a_large_one_alone():
    with pytest.warns(pthrs.CheckpointWarning, match="'big'"):
        plan = MaxShardSize(10)(infos(a=(4,), b=(6,), c=(1,), big=(11,), d=(0,), e=(9,)), elements)
    assert [[p.name for p in shard] for shard in plan] == [["a", "b"], ["c"], ["big"], ["d", "e"]]


@pytest.mark.parametrize(
    ("shapes", "size", "wanted"),
    [
        # Rows would take three pieces, and columns take two.
        ({"a": (3, 10)}, 15, [[(3, 5)], [(3, 5)]]),
        ({"a": (4, 4)}, 8, [[(2, 4)], [(2, 4)]]),
        ({"a": (4,), "b": (6, 2)}, 10, [[(4,), (3, 2)], [(3, 2)]]),
        # Neither a row nor a column fits.
        ({"a": (5, 6)}, 4, [[(1, 4)], [(1, 2), (1, 2)], [(1, 4)]] * 2 + [[(1, 4)], [(1, 2)]]),
    ],
)
def test_splitting_fills_shards_with_the_fewest_pieces(shapes, size, wanted):
    plan = MaxShardSize(size, split=True)(infos(**shapes), elements)
    assert [[piece.shape for piece in shard] for shard in plan] == wanted


def test_every_element_lands_in_exactly_one_piece():
    rng = np.random.default_rng(0)
    for _ in range(150):
        shapes = {str(n): tuple(rng.integers(0, 8, rng.integers(5)).tolist()) for n in range(3)}
        header, room = int(rng.integers(5)), int(rng.integers(1, 200))
        cost = lambda piece: header + elements(piece)  # noqa: B023, E731
        counts = {name: np.zeros(shape, int) for name, shape in shapes.items()}
        for shard in MaxShardSize(header + room, split=True)(infos(**shapes), cost):
            assert sum(map(cost, shard)) <= header + room
            for name, offsets, shape in shard:
                counts[name][tuple(map(slice, offsets, np.add(offsets, shape)))] += 1
        assert all((count == 1).all() for count in counts.values())


@pytest.mark.parametrize("format", ["torch", "safetensors", "dcp", "split"])
def test_no_file_exceeds_its_cap(tmp_path, backend, format):
    rng = np.random.default_rng(1)
    for case in range(25):
        tensors, size = random_tensors(rng), int(rng.integers(1200, 6000))
        keywords = {"policy": MaxShardSize(size), "format": format}
        if format == "split":
            keywords = {"policy": MaxShardSize(size, split=True)}
        elif format == "safetensors":
            keywords["metadata"] = {"note": "é" * rng.integers(300)}
        with warnings.catch_warnings(record=True, action="always") as caught:
            *shards, _ = pthrs.save(tensors, tmp_path / str(case), **keywords)
        with pthrs.open(tmp_path / str(case)) as checkpoint:
            assert_same(checkpoint.load(), tensors)
            files = {n: {piece.file for piece in t.pieces} for n, t in checkpoint.tensors.items()}
        for shard in (shard for shard in shards if shard.stat().st_size > size):
            assert format != "split"
            (name,) = (name for name in files if shard.name in files[name])
            assert repr(name) in str(caught[0].message)


@pytest.mark.parametrize("format", ["torch", "safetensors", "dcp", None])
def test_cost_bounds_the_file_of_any_pieces(tmp_path, format):
    rng, costs = np.random.default_rng(2), []

    @policy
    def in_threes(tensors, cost):
        shards = [[whole(t) for t in tensors[at : at + 3]] for at in range(0, len(tensors), 3)]
        costs[:] = [sum(map(cost, shard)) for shard in shards]
        return shards

    for case in range(15):
        folder = tmp_path / str(case)
        *shards, _ = pthrs.save(random_tensors(rng), folder, policy=in_threes, format=format)
        for shard, cost in zip(shards, costs, strict=True):
            assert shard.stat().st_size <= cost


def test_split_shards_are_full(tmp_path):
    tensors = {str(n): np.ones((300, 70 + n), np.float32) for n in range(5)}
    *shards, _, _ = pthrs.save(tensors, tmp_path, policy=MaxShardSize("50kB", split=True))
    assert all(48_500 < shard.stat().st_size <= 50_000 for shard in shards)
    assert len(shards) == 8


def test_an_element_that_cannot_fit_gets_its_own_file(tmp_path):
    tensors = {"a": np.arange(6).reshape(2, 3)}
    with pytest.warns(pthrs.CheckpointWarning, match=r"one element.*'a'"):
        paths = pthrs.save(tensors, tmp_path, policy=MaxShardSize(10, split=True))
    assert len(paths) == 6 + 1
    assert_same(pthrs.load(tmp_path), tensors)


def test_a_size_in_the_wrong_unit_is_refused():
    with pytest.raises(ValueError, match="1,000,000,000 files"):
        MaxShardSize(5, split=True)(infos(a=(5 * 10**9,)), elements)


def test_tied_weights_take_the_room_of_one_in_a_torch_shard(tmp_path):
    weight = np.ones(1000)
    paths = pthrs.save(
        dict.fromkeys("ab", weight), tmp_path, format="torch", policy=MaxShardSize(12e3)
    )
    assert len(paths) == 1 + 1
    assert pthrs.open(tmp_path).tensors["b"].alias_of == "a"


def test_shard_by_device(tmp_path, backend):
    devices = {"a": "cuda:10", "b": "cpu", "c": "cuda:2", "d": "cuda:10"}
    source = forge.checkpoint({n: forge.tensor([1.0], device=d) for n, d in devices.items()})
    *shards, index = pthrs.convert(source, tmp_path, policy=pthrs.ShardByDevice())
    assert [list(pthrs.open(shard)) for shard in shards] == [["b"], ["c"], ["a", "d"]]
    assert index.name == "model.safetensors.index.json"


def test_shard_by_device_keeps_each_ranks_pieces(tmp_path, backend):
    pthrs.save(arrays(), tmp_path / "a", policy=MaxShardSize(3000, split=True))
    pthrs.convert(tmp_path / "a", tmp_path / "b", policy=pthrs.ShardByDevice())
    before, after = (pthrs.open(tmp_path / name) for name in "ab")
    assert all(before.tensors[name].pieces == after.tensors[name].pieces for name in before)
    assert_same(after.load(), arrays())


def test_a_users_policy_sees_the_tensors_as_written_and_may_split(tmp_path, backend):
    values, seen = np.arange(12.0).reshape(3, 4), []

    @policy
    def columns(tensors, cost):
        seen.extend((tensor.name, tensor.dtype, tensor.nbytes) for tensor in tensors)
        spans = [(2, 2), (4, 0), (0, 2)]
        return ([Piece("W", [0, np.int64(start)], [3, length])] for start, length in spans)

    source = forge.checkpoint({"w": forge.tensor(values)})
    paths = pthrs.convert(source, tmp_path / "a", policy=columns, rename=str.upper, dtype="float16")
    assert seen == [("W", "float16", 24)]
    assert [path.name for path in paths] == ["__0_0.distcp", "__1_0.distcp", ".metadata"]
    assert_same(pthrs.load(tmp_path / "a"), {"W": values.astype(np.float16)})
    for format in ("torch", "safetensors"):
        with pytest.raises(ValueError, match=r"splits 'W'.*dcp"):
            pthrs.save({"W": values}, tmp_path / "b", policy=columns, format=format)


TOP, BOTTOM = Piece("a", (0, 0), (2, 4)), Piece("a", (2, 0), (2, 4))


@pytest.mark.parametrize(
    ("plan", "error", "message"),
    [
        ([], ValueError, "leaves out 'a'"),
        ([[TOP]], ValueError, r"'a'.*gap at element \[2, 0\]"),
        ([[TOP], [TOP]], ValueError, "overlap"),
        ([[TOP, BOTTOM], [Piece("a", (3, 3), (1, 1))]], ValueError, r"overlap at element \[3, 3\]"),
        ([[TOP, Piece("a", (2, 0), (3, 4))]], ValueError, "outside"),
        ([[TOP, Piece("a", (4, 0), (-2, 4))]], ValueError, "outside"),
        ([[Piece("a", (0,), (16,))]], ValueError, "outside"),
        ([[TOP, BOTTOM, Piece("b", (), ())]], ValueError, "no tensor 'b'"),
        ([[Piece("a", (0, 0), (4.0, 4))]], TypeError, "integers"),
        ([["a"]], TypeError, "not a pthrs.Piece"),
        ([TOP, BOTTOM], TypeError, "each a list"),
        (None, TypeError, "each a list"),
    ],
)
def test_a_bad_plan_writes_nothing(tmp_path, plan, error, message):
    with pytest.raises(error, match=f"'for a test'.*{message}"):
        pthrs.save({"a": np.ones((4, 4))}, tmp_path / "out", policy=policy(lambda *_: plan))
    assert contents(tmp_path) == {}
