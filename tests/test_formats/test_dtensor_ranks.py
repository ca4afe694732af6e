"""Files of DTensors and ShardedTensors, forged: rare layouts, and those that must be refused."""

import gzip
import pickle
import subprocess
import sys

import numpy as np
import pytest

import pthrs
from support import forge, ranks
from support.fixtures import assert_same
from support.ranks import chunk, dtensor, placement, shard, verl_file

pytestmark = pytest.mark.usefixtures("backend")

MODEL = ranks.numbers(w=(5, 4), v=(8, 2))
W, PLAIN = MODEL["w"], {"steps": np.array([3, 4])}
ROWS = [(0, 3, 0), (3, 5, 1)]


def refuses(folder, files, match, member=None, **options):
    with pytest.raises(pthrs.CorruptCheckpointError, match=match):
        pthrs.open(ranks.write(folder, files, **options), member=member)


def renamed(files):
    return {f"part{rank}.pt": saved for rank, saved in enumerate(files.values())}


def sharded(rows=ROWS, count=2):
    return {
        verl_file(count, rank): {"w": ranks.sharded_tensor(W, rank, count, rows)}
        for rank in range(count)
    }


@pytest.mark.parametrize(
    ("sizes", "dims"), [((12,), (0,)), ((2, 3), (None, 0)), ((2, 2), (0, 0)), ((3, 2), (1, 0))]
)
def test_the_meshes_of_earlier_releases_are_read(tmp_path, sizes, dims):
    arrays, warned = ranks.loaded(ranks.write(tmp_path, ranks.dtensors(MODEL, sizes, dims, PLAIN)))
    assert_same(arrays, PLAIN | MODEL)
    assert warned == []


def test_nesting_and_other_values_are_the_first_ranks(tmp_path):
    files = {
        file: {"model": {"w": own["w"]}, "more": (forge.Call("a.B", state={"v": own["v"]}), rank)}
        for rank, (file, own) in enumerate(ranks.dtensors(MODEL, (2,)).items())
    }
    whole = pthrs.load_object(ranks.write(tmp_path, files))
    assert_same(whole["model"] | {"v": whole["more"][0].v}, MODEL)
    assert whole["more"][1] == 0
    assert_same(pthrs.load(tmp_path, root="auto"), {"w": W})
    assert list(pthrs.load(tmp_path)) == ["model.w", "more.0.v"]


def test_coordinates_and_not_names_place_the_parts(tmp_path):
    files = list(ranks.dtensors(MODEL, (3,), declared=True).values())
    ranks.write(tmp_path, {"a.pt": files[2], "b.pt": files[0], "c.pt": files[1]})
    with pthrs.open(tmp_path, member="*.pt") as checkpoint:
        assert_same(checkpoint.load(), MODEL)
        pieces = checkpoint.tensors["w"].pieces
        assert [piece[2:] for piece in pieces] == [("b.pt", 0), ("c.pt", 1), ("a.pt", 2)]


@pytest.mark.parametrize(
    ("how", "spec"),
    [
        ([placement("_StridedShard", dim=0, split_factor=2), shard(0)], {}),
        ([shard(0), shard(0)], {"shard_order": (forge.Call("a.Entry", (0, (1, 0))),)}),
    ],
)
def test_the_later_axis_may_cut_first(tmp_path, how, spec):
    files = {}
    for rank, (first, second) in enumerate(np.ndindex(2, 2)):
        local = chunk(chunk(W, 2, second), 2, first)
        own = dtensor(local, W.shape, how, (2, 2), (first, second), **spec)
        files[verl_file(4, rank)] = {"w": own}
    assert_same(pthrs.load(ranks.write(tmp_path, files)), {"w": W})


@pytest.mark.parametrize(
    ("how", "cause"),
    [
        (placement("Partial", reduce_op="sum"), "Partial"),
        (placement("_StridedShard", dim=0, split_factor=2), "separate runs"),
        (placement("RaggedShard"), "unknown"),
    ],
)
def test_a_placement_that_cannot_be_joined_costs_only_its_tensor(tmp_path, how, cause):
    files = ranks.dtensors(MODEL, (2,))
    for rank, saved in enumerate(files.values()):
        saved["v"] = dtensor(MODEL["v"][:4], (8, 2), [how], (2,), (rank,))
    with pthrs.open(ranks.write(tmp_path, files)) as checkpoint:
        assert_same(checkpoint.load(names="w"), {"w": W})
        with pytest.raises(pthrs.UnsupportedError, match=f"'v'.*{verl_file(2, 0)}.*{cause}"):
            checkpoint.load()


@pytest.mark.parametrize("rank", range(3))
def test_a_missing_rank_is_named(tmp_path, rank):
    files = ranks.dtensors(MODEL, (3,))
    others = renamed(files)
    del files[verl_file(3, rank)], others[f"part{rank}.pt"]
    refuses(tmp_path / "a", files, f"rank {rank} is missing.*{verl_file(3, rank)}")
    refuses(tmp_path / "b", others, rf"rank is missing.*\[{rank}\] in the mesh \[3\]", "part*")


def test_one_file_left_of_two_is_not_taken_for_the_model(tmp_path):
    files = ranks.dtensors(MODEL, (2,))
    del files[verl_file(2, 1)]
    refuses(tmp_path, files, "rank 1 is missing")


@pytest.mark.parametrize("declared", [True, False])
def test_a_repeated_rank_is_named(tmp_path, declared):
    files = ranks.dtensors(MODEL, (2,), declared=declared)
    twice = renamed(files) | {"part2.pt": files[verl_file(2, 1)]}
    refuses(tmp_path / "a", twice, "repeated.*part1.pt.*part2.pt", "part*")
    files[verl_file(2, 1)] = files[verl_file(2, 0)]
    refuses(tmp_path / "b", files, f"{verl_file(2, 1)}.*repeated|repeated.*{verl_file(2, 1)}")


def test_two_runs_in_one_folder_are_told_apart(tmp_path):
    files = ranks.dtensors(MODEL, (2,)) | ranks.dtensors({"w": -W}, (3,))
    refuses(tmp_path, files, f"{verl_file(2, 0)}.*{verl_file(3, 0)}.*different numbers of ranks")
    assert_same(pthrs.load(tmp_path, member="model_world_size_3_*"), {"w": -W})


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("w", dtensor(W[3:], (6, 4), [shard(0)], (2,), (1,)), r"of shape \[6, 4\]"),
        ("w", dtensor(W[:, 2:], (5, 4), [shard(1)], (2,), (1,)), "cut otherwise"),
        ("w", dtensor(W[3:], (5, 4), [shard(0)], (3,), (1,)), "cut otherwise"),
        ("w", forge.tensor(W), "'w'"),
        ("v", dtensor(MODEL["v"][4:], (9, 2), [shard(0)], (2,), (1,)), r"of shape \[9, 2\]"),
        ("v", dtensor(W[:3, :2], (8, 2), [shard(0)], (2,), (1,)), r"shape \[3, 2\].*\[4, 2\]"),
        ("v", dtensor(np.ones((4, 2), "e"), (8, 2), [shard(0)], (2,), (1,)), "float16"),
        ("v", None, "lacks"),
        ("steps", None, "lacks"),
        ("steps", forge.tensor([1, 2, 3]), r"shape \[3\]"),
        ("extra", forge.tensor([1]), "has 'extra'"),
    ],
)
def test_a_rank_of_another_run_is_named(tmp_path, name, value, cause):
    files = ranks.dtensors(MODEL, (2,), plain=PLAIN)
    files[verl_file(2, 1)][name] = value
    refuses(tmp_path, files, f"{verl_file(2, 1)}.*another run.*{cause}")


def test_a_damaged_rank_is_named(tmp_path):
    files = ranks.contents(ranks.dtensors(MODEL, (4,)))
    for rank in (2, 3):
        files[verl_file(4, rank)] = files[verl_file(4, rank)][:-30]
    refuses(tmp_path, files, f"{verl_file(4, 2)}.*truncated")


@pytest.mark.parametrize("rows", [ROWS, [(0, 5, 1)], [(3, 5, 0), (1, 3, 1), (0, 1, 0), (5, 5, 2)]])
def test_a_rank_may_have_any_number_of_shards(tmp_path, rows):
    assert_same(pthrs.load(ranks.write(tmp_path, sharded(rows, 3))), {"w": W})


@pytest.mark.parametrize(("rows", "cause"), [(ROWS[:1], "gap"), ([(0, 4, 0), ROWS[1]], "overlap")])
def test_shards_must_tile_their_tensor(tmp_path, rows, cause):
    with pytest.raises(pthrs.CorruptCheckpointError, match=f"{verl_file(2, 0)}.*{cause}"):
        pthrs.load(ranks.write(tmp_path, sharded(rows)))


def test_shards_on_a_missing_or_foreign_rank_are_an_error(tmp_path):
    refuses(tmp_path / "a", {"part0.pt": sharded()[verl_file(2, 0)]}, "rank 1 is missing", "p*")
    files = sharded() | {verl_file(2, 1): sharded([(0, 2, 0), (2, 5, 1)])[verl_file(2, 1)]}
    refuses(tmp_path / "b", files, f"{verl_file(2, 1)}.*another run")


@pytest.mark.parametrize("files", [sharded(), ranks.dtensors(MODEL, (2,))])
def test_one_ranks_file_warns_and_names_the_folder(tmp_path, files):
    (warned,) = ranks.loaded(ranks.write(tmp_path / "actor", files) / verl_file(2, 1))[1]
    assert warned.endswith(f"open their folder {str(tmp_path / 'actor')!r}")
    (warned,) = ranks.loaded(tmp_path, member=f"actor/{verl_file(2, 1)}")[1]
    assert warned.endswith(f"open their folder {str(tmp_path)!r} with member='actor'")


def test_compressed_ranks_reach_another_process(tmp_path):
    files = ranks.contents(ranks.dtensors(MODEL, (8,)))
    ranks.write(tmp_path, {name: gzip.compress(data) for name, data in files.items()})
    with pthrs.open(tmp_path) as checkpoint, pickle.loads(pickle.dumps(checkpoint)) as again:
        assert_same(again.load(), MODEL)
        held = [
            [source.read(0, source.size) for source in c._catalogue.unpacked]
            for c in (checkpoint, again)
        ]
    assert held[0] == held[1] == list(files.values())


@pytest.mark.skipif(sys.platform == "win32", reason="needs resource limits")
def test_more_ranks_than_may_be_open_at_once(tmp_path):
    model = ranks.numbers(w=(100, 2))
    script = (
        "import resource, sys, pthrs; resource.setrlimit(resource.RLIMIT_NOFILE, (40, 40)); "
        "pthrs.convert(*sys.argv[1:])"
    )
    paths = ranks.write(tmp_path / "in", ranks.dtensors(model, (100,))), tmp_path / "out.pt"
    subprocess.run([sys.executable, "-c", script, *paths], check=True)
    assert_same(pthrs.load(paths[1]), model)


def test_plain_views_of_other_parts_of_one_buffer_are_warned_of(tmp_path):
    files = ranks.dtensors(MODEL, (2,))
    for rank, saved in enumerate(files.values()):
        storage = forge.Storage(np.arange(4, dtype=np.float32))
        saved["expert"] = forge.view(storage, 2 * rank, (2,), (1,))
        saved["copy"] = forge.view(storage, 1, (2,), (1,))
    (warned,) = ranks.loaded(ranks.write(tmp_path, files))[1]
    assert "different values of 'expert', which" in warned


def test_a_rank_must_have_every_tensor_of_one_shape(tmp_path):
    files = ranks.dtensors({"w": W, "twin": -W}, (2,))
    del files[verl_file(2, 1)]["twin"]
    refuses(tmp_path, files, f"{verl_file(2, 1)}.*lacks the tensor 'twin'")
