"""Folders that `torch.distributed.checkpoint` writes."""

import pickle
import random
import warnings

import numpy as np
import pytest

import pthrs
from pthrs._formats import dcp
from pthrs._formats.shards import Shards
from support import folders, forge
from support.fixtures import assert_identical, assert_same
from support.folders import Distributed, assert_is_model

pytestmark = pytest.mark.usefixtures("backend")

SAMPLE = folders.FOLDER / "dcp"
W = np.arange(24, dtype="float32").reshape(6, 4)
HALVES = [((0, 0), W[:3]), ((3, 0), W[3:])]


@pytest.mark.parametrize("name", ["dcp", "dcp_per_rank"])
def test_reads_what_two_ranks_wrote(name):
    with pthrs.open(folders.FOLDER / name, root="auto") as checkpoint:
        assert (checkpoint.format, checkpoint.root) == ("dcp", "model")
        assert_same(checkpoint.load(), folders.model())
        assert_is_model(dict(checkpoint.stream()))
        assert_is_model(pickle.loads(pickle.dumps(checkpoint)).load(mmap=True))
        assert checkpoint.structure()["epoch"] == 3
        assert checkpoint.tensors["rows"].pieces == (
            ((0, 0), (4, 4), "__0_0.distcp", 0),
            ((4, 0), (3, 4), "__1_0.distcp", 1),
        )
        checkpoint.verify()


def test_nests_items_as_the_planner_says():
    expected = {
        "model": folders.model(),
        "optimizer": {"groups": [{"lr": 0.5, "betas": (0.9, 0.99)}, {"step": 4}]},
        "pair": ([1, 2], "text", [3]),
        "seeds": [0, 1, 2],
        "epoch": 3,
    }
    np.testing.assert_equal(pthrs.load_object(SAMPLE), expected)
    with pthrs.open(SAMPLE) as checkpoint:
        assert list(checkpoint)[6:] == ["optimizer.groups.1.step", "pair.0", "pair.2", "seeds"]
        assert checkpoint.structure()["pair"][2] == checkpoint.tensors["pair.2"]
    assert_same(pthrs.load(SAMPLE, root="optimizer.groups"), {"1.step": np.array(4)})


def test_globals_include_those_of_every_piece(tmp_path):
    hooked = forge.Call(
        "torch._utils._rebuild_parameter", (forge.tensor(W), False, forge.Call("x.y"))
    )
    Distributed().tensor("w", (6, 4), [((0, 0), W, hooked)]).value("v", forge.Name("a.b")).write(
        tmp_path
    )
    with pthrs.open(tmp_path) as checkpoint:
        assert {
            "x.y",
            "a.b",
            "torch.distributed.checkpoint.metadata.Metadata",
        } <= checkpoint.globals


def test_items_keep_their_own_tensors_and_cycles(tmp_path):
    loop = [forge.tensor(W)]
    loop.append((loop, (forge.Call("a.B", state={"t": forge.tensor(W + 1)}),)))
    Distributed().value("one", loop).value("two", {"tensor": forge.tensor(-W)}).write(tmp_path)
    assert_same(pthrs.load(tmp_path), {"one.0": W, "one.1.1.0.t": W + 1, "two.tensor": -W})
    loaded = pthrs.load_object(tmp_path)
    assert loaded["one"][1][0] is loaded["one"]
    found = loaded["one"][0], loaded["one"][1][1][0].t, loaded["two"]["tensor"]
    np.testing.assert_equal(found, (W, W + 1, -W))


def test_an_automatic_root_follows_paths_and_not_dots(tmp_path):
    Distributed().tensor("model.w", (6, 4), HALVES).write(tmp_path)
    assert list(pthrs.load(tmp_path, root="auto")) == ["model.w"]
    inner = {"model": {"w": forge.tensor(W)}, "step": forge.tensor(1)}
    Distributed().value("state_dict", inner).write(tmp_path)
    with pthrs.open(tmp_path, root="auto") as checkpoint:
        assert checkpoint.root == "state_dict.model"
        assert_same(checkpoint.load(), {"w": W})
        assert checkpoint.structure()["state_dict"]["model"]["w"].name == "w"


def test_slices_across_pieces_match_numpy(tmp_path):
    rng, whole = random.Random(0), np.arange(7 * 5 * 3, dtype="float32").reshape(7, 5, 3)
    pieces = [((r, c, 0), whole[r : r + 3, c : c + 2]) for r in (6, 0, 3) for c in (0, 2, 4)]
    with pthrs.open(Distributed().tensor("w", whole.shape, pieces).write(tmp_path)) as checkpoint:
        for _ in range(100):
            index = tuple(
                rng.choice(
                    [rng.randrange(n), slice(rng.randrange(n), None, rng.choice([1, 2, -2]))]
                )
                for n in whole.shape
            )
            out = np.empty(whole[index].shape, "float64")
            checkpoint.read("w", index=index, out=out)
            assert_identical(out, np.asarray(whole[index], "float64"))


def test_only_the_pieces_needed_are_parsed(tmp_path):
    folder = Distributed().tensor("w", (6, 4), HALVES)
    folder.data = folder.data[:-300] + bytes(300)
    with pthrs.open(folder.write(tmp_path)) as checkpoint:
        assert_identical(checkpoint.read("w", index=np.s_[:3]), W[:3])
        for call in (checkpoint.load, checkpoint.verify):
            with pytest.raises(pthrs.CorruptCheckpointError, match=r"'w'.*__0_0\.distcp"):
                call()


@pytest.mark.parametrize(
    ("second", "message"),
    [
        (((4, 0), W[4:]), r"gap at element \[3, 0\]"),
        (((2, 0), W[2:]), r"overlap at element \[2, 0\], in '__0_0.distcp'"),
        (((0, 0), W[:3]), "twice"),
        (((3, 0), W[2:]), "outside"),
        (((3, 0), W[3:], forge.tensor(W[3:].T)), r"float32\[4, 3\], but .* float32\[3, 4\]"),
        (((3, 0), W[3:], forge.tensor(W[3:].astype("int32"))), "is int32"),
        (((3, 0), W[3:], [1, 2]), "not one tensor"),
    ],
)
def test_refuses_pieces_that_do_not_fit(tmp_path, second, message):
    Distributed().tensor("w", (6, 4), [HALVES[0], second]).write(tmp_path)
    with pytest.raises(pthrs.CorruptCheckpointError, match=message):
        pthrs.load(tmp_path)


@pytest.mark.parametrize(
    ("field", "value", "message"),
    [
        ("relative_path", "../__0_0.distcp", "outside"),
        ("relative_path", "__7_0.distcp", "'__7_0.distcp' is missing"),
        ("length", 10**6, "'__0_0.distcp' is truncated"),
        ("offset", 5, "overlap at byte 5"),
        ("offset", -1, "no valid offset"),
        ("transform_descriptors", ["stream.rot13/1"], "extension 'stream.rot13/1'"),
        ("transform_descriptors", ["stream.zstd/1", "aes"], "extension 'stream.zstd/1, aes'"),
    ],
)
def test_refuses_a_place_that_cannot_be_read(tmp_path, field, value, message):
    folder = Distributed().tensor("w", (6, 4), HALVES)
    folder.places[1][1][field] = value
    with pytest.raises(pthrs.CheckpointError, match=message):
        pthrs.load(folder.write(tmp_path))


def test_a_damaged_piece_fails_its_crc(tmp_path):
    folder = Distributed().tensor("w", (6, 4), HALVES)
    folder.data = forge.flipped(folder.data, W[3:].tobytes())
    with pytest.raises(pthrs.CorruptCheckpointError, match=r"'w'.*__0_0.distcp.*CRC"):
        pthrs.load(folder.write(tmp_path))


def test_a_dtype_left_out_comes_from_the_pieces(tmp_path):
    assert_same(
        pthrs.load(Distributed().tensor("w", (6, 4), HALVES, None).write(tmp_path)), {"w": W}
    )


def test_a_quantized_tensor_keeps_its_scale(tmp_path):
    numbers = np.array([1, 2, 5], "int8")
    scheme = (forge.Name("torch.per_tensor_affine"), 0.5, 1)
    args = (forge.Storage(numbers, "qint8"), 0, (3,), (1,), scheme, False, {})
    stored = forge.Call("torch._utils._rebuild_qtensor", args)
    Distributed().tensor("q", (3,), [((0,), numbers, stored)], "qint8").write(tmp_path)
    assert pthrs.load(tmp_path)["q"].tolist() == [0, 0.5, 2]


@pytest.mark.parametrize(
    ("name", "file"),
    [("dcp", ".metadata"), ("dcp_per_rank", "__0.metadata"), ("dcp_per_rank", "__1.metadata")],
)
def test_names_the_metadata_that_is_missing(tmp_path, name, file):
    (folders.copied(name, tmp_path) / file).unlink()
    with pytest.raises(pthrs.CorruptCheckpointError, match=f"'{file}' is missing"):
        pthrs.open(tmp_path / name)


def test_refuses_the_metadata_of_two_saves(tmp_path):
    folder = Distributed().tensor("w", (6, 4), HALVES)
    folder.write(tmp_path, "__0.metadata")
    with pytest.raises(pthrs.CorruptCheckpointError, match="ambiguous"):
        pthrs.open(folder.write(tmp_path))


@pytest.mark.parametrize("crc", [True, False])
def test_ranks_that_disagree_are_not_silent(tmp_path, crc):
    for rank in range(2):
        folder = Distributed(f"__{rank}_0.distcp").value("seed", rank, crc=crc)
        folder.tensor("same", (6, 4), [((0, 0), W)], crc=crc)
        folder.tensor("own", (6, 4), [((0, 0), W + rank)], crc=crc)
        folder.write(tmp_path, f"__{rank}.metadata")
    with pytest.warns(pthrs.CheckpointWarning, match="different values of 'seed';"):
        checkpoint = pthrs.open(tmp_path)
    assert_identical(checkpoint["same"], W)
    with pytest.raises(pthrs.CorruptCheckpointError, match=r"'own'.*different values"):
        checkpoint["own"]


def test_limits_hold_across_items(tmp_path):
    pthrs.open(SAMPLE, limits=pthrs.Limits(max_tensors=10))
    with pytest.raises(pthrs.LimitError, match="max_tensors"):
        pthrs.open(SAMPLE, limits=pthrs.Limits(max_tensors=9))
    Distributed().value(f"a.{10**15}", 1, "a", 10**15).write(tmp_path)
    with pytest.raises(pthrs.LimitError, match="max_objects"):
        pthrs.load_object(tmp_path)
    Distributed().value(".".join("a" * 2000), 1, *"a" * 2000).write(tmp_path)
    with pytest.raises(pthrs.LimitError, match="max_depth"):
        pthrs.open(tmp_path)


def test_refuses_paths_that_clash(tmp_path):
    Distributed().value("a", 1).value("a.b", 2, "a", "b").write(tmp_path)
    with pytest.raises(pthrs.CorruptCheckpointError, match="planner_data"):
        pthrs.open(tmp_path)


@pytest.mark.filterwarnings("ignore::pthrs.CheckpointWarning")
def test_damaged_metadata_raises_only_checkpoint_errors(tmp_path):
    file, rng = folders.copied("dcp", tmp_path) / ".metadata", random.Random(0)
    data, refused = file.read_bytes(), 0
    for _ in range(200):
        file.write_bytes(forge.flipped(data, rng.randrange(len(data)), rng.randrange(8)))
        try:
            pthrs.load_object(file.parent)
        except pthrs.CheckpointError:
            refused += 1
    assert refused > 50


def in_rows(count=8, **zip_options):
    """A tensor, and a folder in which its rows are archives that differ only in their data."""
    whole = np.arange(count * 4, dtype="float32").reshape(count, 4) + 0.5
    rows = [((row, 0), whole[row : row + 1]) for row in range(count)]
    return whole, Distributed().tensor("w", whole.shape, rows, **zip_options)


@pytest.mark.parametrize("crc", [True, False])
def test_pieces_that_are_alike_are_parsed_once(tmp_path, monkeypatch, crc):
    whole, folder = in_rows(50, crc=crc)
    parsed, parse = [], Shards.parse
    monkeypatch.setattr(Shards, "parse", lambda *args: parsed.append(args[1]) or parse(*args))
    with pthrs.open(folder.write(tmp_path)) as checkpoint:
        assert_identical(checkpoint.read("w", index=np.s_[7:12]), whole[7:12])
        assert_identical(checkpoint["w"], whole)
        checkpoint.verify()
    assert parsed == [".metadata", "__0_0.distcp"]


def test_damage_to_a_piece_is_judged_as_if_it_were_alone(tmp_path):
    whole, folder = in_rows(4)
    sound, length = folder.data, len(folder.data) // 4

    def outcome(source, index):
        try:
            with pthrs.open(source) as checkpoint:
                return next(iter(checkpoint.load().values()))[index].tolist()
        except (pthrs.CheckpointError, StopIteration):
            return None

    refused = 0
    for at in range(length, 2 * length, 5):
        folder.data = forge.flipped(sound, at, at % 8)
        found = outcome(folder.write(tmp_path), 1)
        assert found in (None, whole[1].tolist()), at
        with warnings.catch_warnings(action="ignore"):
            assert found == outcome(folder.data[length : 2 * length], 0), at
        refused += found is None
    assert refused > 30


def test_two_tensors_may_share_their_pieces(tmp_path):
    whole, folder = in_rows(3)
    folder.items["tied"] = folder.items["w"]
    folder.places += [(index | {"fqn": "tied"}, place) for index, place in folder.places]
    assert_same(pthrs.load(folder.write(tmp_path)), {"w": whole, "tied": whole})


def test_a_tensor_with_no_elements_needs_no_piece(tmp_path):
    Distributed().tensor("none", (0, 4), []).write(tmp_path)
    assert_same(pthrs.load(tmp_path), {"none": W[:0]})


def test_the_default_limit_grows_with_the_metadata(tmp_path, monkeypatch):
    whole, folder = in_rows(40)
    limits = pthrs.Limits(max_objects=1000)
    with pytest.raises(pthrs.LimitError, match="max_objects"):
        pthrs.open(folder.write(tmp_path), limits=limits)
    monkeypatch.setattr(dcp, "_DEFAULT_MAX_OBJECTS", limits.max_objects)
    assert_same(pthrs.load(tmp_path, limits=limits), {"w": whole})


def test_megatrons_common_state_is_in_the_structure(everywhere, tmp_path_factory):
    folder = Distributed().tensor("w", (6, 4), HALVES).value("optimizer.m", 1, "optimizer", "m")
    files = folder.write(tmp_path_factory.mktemp("megatron")).iterdir()
    common = {"iteration": 5, "optimizer": {"lr": 0.5, "scale": forge.tensor(W[0])}}
    entries = {file.name: file.read_bytes() for file in files}
    expected = {"w": W, "optimizer": {"m": 1, "lr": 0.5, "scale": W[0]}, "iteration": 5}
    for source in everywhere(entries | {"common.pt": forge.checkpoint(common)}, unlisted=True):
        np.testing.assert_equal(pthrs.load_object(source), expected)
        assert_same(pthrs.load(source), {"w": W, "optimizer.scale": W[0]})
