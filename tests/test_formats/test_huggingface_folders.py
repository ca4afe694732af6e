"""Hugging Face folders: choosing the weights, and following an index."""

import codecs
import os
import pickle

import numpy as np
import pytest
import safetensors.numpy

import pthrs
from support import fixtures, folders, forge
from support.fixtures import assert_same
from support.folders import assert_is_model, saved, write_index

pytestmark = pytest.mark.usefixtures("backend")

A, B = np.arange(6, dtype="float32").reshape(2, 3), np.array([7, 8])
SECOND = "pytorch_model-00002-of-00002.bin"


def write_weights(folder, name, array):
    """A weights file or, given an index's name, the index and its shard."""
    if ".index." in name:
        shard = name.replace(".index", "-00001-of-00001").removesuffix(".json") + ".part"
        write_index(folder, {"w": shard}, name)
        name = shard
    data = safetensors.numpy.save({"w": array}) if "safetensors" in name else saved({"w": array})
    (folder / name).write_bytes(data)


@pytest.mark.parametrize("name", ["hub_bin", "hub_safetensors"])
def test_reads_a_folder_or_its_index(name):
    (index,) = (folders.FOLDER / name).glob("*.json")
    for source in (index.parent, index):
        with pthrs.open(source) as checkpoint:
            assert checkpoint.format == "huggingface"
            assert_same(checkpoint.load(), folders.model())
            assert_same(pthrs.load_object(source), folders.model())
            assert_is_model(dict(checkpoint.stream()))
            assert_is_model(pickle.loads(pickle.dumps(checkpoint)).load(mmap=True))
            checkpoint.verify()


def test_describes_the_shards():
    with pthrs.open(folders.FOLDER / "hub_bin") as checkpoint:
        assert checkpoint.tensors["copied"].pieces == (((0, 0), (2, 3), SECOND, None),)
        assert {"torch.BFloat16Storage", "torch.LongStorage"} <= checkpoint.globals
        assert not any(info.alias_of for info in checkpoint.tensors.values())
    with pthrs.open(folders.FOLDER / "hub_safetensors") as checkpoint:
        assert checkpoint.metadata == {"format": "pt"}


def test_follows_the_links_of_the_cache(tmp_path):
    blobs, snapshot = folders.copied("hub_bin", tmp_path), tmp_path / "snapshots" / "abc"
    snapshot.mkdir(parents=True)
    for number, file in enumerate(sorted(blobs.iterdir())):
        file.rename(blobs / str(number))
        (snapshot / file.name).symlink_to(f"../../hub_bin/{number}")
    assert_is_model(pthrs.load(snapshot))
    assert_is_model(pthrs.load(snapshot / "pytorch_model.bin.index.json"))


@pytest.mark.parametrize(
    ("chosen", "others"),
    [
        ("pytorch_model.bin", ["training_args.bin", "optimizer.pt"]),
        ("model.safetensors", ["pytorch_model.bin", "pytorch_model.bin.index.json"]),
        ("model.safetensors.index.json", ["pytorch_model.bin"]),
        ("diffusion_pytorch_model.safetensors", ["diffusion_pytorch_model.fp16.safetensors"]),
        ("diffusion_pytorch_model.fp16.safetensors", ["._diffusion_pytorch_model.safetensors"]),
        ("diffusion_pytorch_model.safetensors.index.fp16.json", ["tf_model.h5.index.json"]),
        ("adapter_model.bin", ["rng_state_0.pth"]),
        ("open_clip_pytorch_model.bin", ["training_args.bin", "scheduler.pt"]),
    ],
)
def test_chooses_the_weights(tmp_path, chosen, others):
    write_weights(tmp_path, chosen, A)
    for name in others:
        write_weights(tmp_path, name, B)
    with pthrs.open(tmp_path) as checkpoint:
        assert checkpoint.format == "huggingface"
        assert_same(checkpoint.load(), {"w": A})


@pytest.mark.parametrize(
    "names",
    [
        ("model.safetensors", "diffusion_pytorch_model.safetensors"),
        ("a.safetensors.index.json", "b.safetensors.index.json"),
        ("a.safetensors", "b.safetensors"),
        ("epoch1.pt", "epoch2.pt"),
    ],
)
def test_says_when_a_folder_is_ambiguous(tmp_path, names):
    for name in names:
        write_weights(tmp_path, name, A)
    with pytest.raises(pthrs.CheckpointError, match="ambiguous") as caught:
        pthrs.open(tmp_path)
    assert all(repr(name) in str(caught.value) for name in names)


def test_a_model_is_preferred_to_a_distributed_checkpoint_beside_it(tmp_path):
    write_weights(folder := folders.copied("dcp", tmp_path), "model.safetensors", A)
    with pytest.warns(pthrs.CheckpointWarning, match=r"left out the weights in '\.metadata'"):
        assert_same(pthrs.load(folder), {"w": A})
    assert_is_model(pthrs.load(folder, member=".metadata", root="auto"))


def test_points_to_the_subfolders_of_a_pipeline(tmp_path):
    for name in ("unet", "vae", "scheduler"):
        (tmp_path / name).mkdir()
    write_weights(tmp_path / "unet", "diffusion_pytorch_model.safetensors", A)
    write_weights(tmp_path / "vae", "diffusion_pytorch_model.bin", A)
    with pytest.raises(pthrs.NotACheckpointError, match=r"open one of 'unet/', 'vae/'$"):
        pthrs.open(tmp_path)


def test_one_shard_without_its_index_is_not_the_model(tmp_path):
    write_weights(tmp_path, "model-00001-of-00002.safetensors", A)
    with pytest.raises(pthrs.CorruptCheckpointError, match=r"index .* is missing"):
        pthrs.open(tmp_path)
    with pytest.raises(FileNotFoundError):
        pthrs.open(tmp_path / "model.safetensors.index.json")


@pytest.mark.parametrize("cause", ["missing", "truncated"])
def test_a_faulty_shard_is_named_and_spares_the_others(tmp_path, cause):
    shard = folders.copied("hub_bin", tmp_path) / SECOND
    shard.unlink() if cause == "missing" else shard.write_bytes(shard.read_bytes()[:900])
    with pthrs.open(shard.parent) as checkpoint:
        assert_same(checkpoint.load(names=["rows"]), {"rows": folders.model()["rows"]})
        for call in (checkpoint.load, checkpoint.verify):
            with pytest.raises(pthrs.CorruptCheckpointError, match=f"{SECOND}.*{cause}"):
                call()


def test_names_a_shard_that_is_a_git_lfs_pointer(tmp_path):
    folder = folders.copied("hub_bin", tmp_path)
    (folder / SECOND).write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(pthrs.NotACheckpointError, match=f"{SECOND}.*Git LFS"):
        pthrs.open(folder)


def test_an_index_and_a_shard_that_disagree_are_never_silent(tmp_path):
    (tmp_path / "one").write_bytes(saved({"a": A, "b": A}))
    (tmp_path / "two").write_bytes(saved({"b": B}))
    with pytest.warns(pthrs.CheckpointWarning, match="the index omits: 'b'"):
        assert_same(pthrs.load(write_index(tmp_path, {"a": "one"})), {"a": A, "b": A})
    with pytest.warns(pthrs.CheckpointWarning, match="ignored copies.*'b'"):
        assert_same(pthrs.load(write_index(tmp_path, {"a": "one", "b": "two"})), {"a": A, "b": B})
    with pytest.raises(pthrs.CorruptCheckpointError, match=r"'a'.*in 'two', which lacks it"):
        pthrs.load(write_index(tmp_path, {"a": "two", "b": "two"}))


def test_keeps_ties_and_entries_that_are_not_tensors(tmp_path):
    tied = forge.tensor(A)
    (tmp_path / "one").write_bytes(forge.checkpoint({"a": tied, "b": tied}))
    (tmp_path / "two").write_bytes(forge.checkpoint({"x.packed": (forge.tensor(B), 1), "n": 5}))
    index = write_index(tmp_path, {"a": "one", "x.packed": "two", "n": "two", "b": "./one"})
    loaded = pthrs.load(index)
    assert_same(loaded, {"a": A, "x.packed.0": B, "b": A})
    assert loaded["a"] is loaded["b"]
    expected = {"a": A, "x.packed": (B, 1), "n": 5, "b": A}
    np.testing.assert_equal(pthrs.load_object(index), expected)


@pytest.mark.parametrize("file", ["../x", "a/../../x", "..\\x", "C:x", "link/x", "ABSOLUTE"])
def test_an_index_cannot_name_a_file_outside(tmp_path, file):
    (tmp_path / "x").write_bytes(saved({"w": A}))
    (folder := tmp_path / "model").mkdir()
    (folder / "link").symlink_to(tmp_path)
    write_index(folder, {"w": file.replace("ABSOLUTE", str(tmp_path / "x"))})
    with pytest.raises(pthrs.CorruptCheckpointError, match="outside"):
        pthrs.open(folder)


@pytest.mark.parametrize("file", ["", "a\0b", "\ud800", "x" * 5000, "a/" * 3000, 5, None])
def test_refuses_names_that_no_file_has(tmp_path, file):
    with pytest.raises(pthrs.CorruptCheckpointError):
        pthrs.load(write_index(tmp_path, {"w": file}))


def test_reads_an_index_as_windows_saves_it(tmp_path):
    index = folders.copied("hub_bin", tmp_path) / "pytorch_model.bin.index.json"
    text = index.read_text().replace("\n", "\r\n")
    for data in (codecs.BOM_UTF8 + text.encode(), text.encode("utf-16")):
        index.write_bytes(data)
        assert_is_model(pthrs.load(index))


def test_limits_hold_across_shards(tmp_path):
    assert_is_model(pthrs.load(folders.FOLDER / "hub_bin", limits=pthrs.Limits(max_tensors=6)))
    with pytest.raises(pthrs.LimitError, match="max_tensors"):
        pthrs.open(folders.FOLDER / "hub_bin", limits=pthrs.Limits(max_tensors=5))
    for name in "abc":
        (tmp_path / name).write_bytes(forge.checkpoint({name: "x" * 4000}, deflate=True))
    with pytest.raises(pthrs.LimitError, match="max_bytes"):
        pthrs.open(
            write_index(tmp_path, {n: n for n in "abc"}), limits=pthrs.Limits(max_bytes=9000)
        )


def test_reads_more_shards_than_are_held_open(tmp_path):
    arrays = {f"w{n}": A + n for n in range(150)}
    for name, array in arrays.items():
        safetensors.numpy.save_file({name: array}, tmp_path / name)
    assert_same(pthrs.load(write_index(tmp_path, {name: name for name in arrays})), arrays)


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX")
@pytest.mark.parametrize("last", ["", "pytorch_model.bin"])
def test_a_path_that_climbs_out_of_a_link_means_what_it_does_to_the_system(tmp_path, last):
    for folder, array in (("real/model", A), ("model", B)):
        (tmp_path / folder).mkdir(parents=True)
        write_weights(tmp_path / folder, "pytorch_model.bin", array)
    (tmp_path / "real/deep").mkdir()
    (tmp_path / "link").symlink_to("real/deep")
    with pthrs.open(tmp_path / "link/../model" / last) as checkpoint:
        assert_same(checkpoint.load(), {"w": A})
        with pickle.loads(pickle.dumps(checkpoint)) as copy:
            assert_same(copy.load(), {"w": A})


def test_a_bad_crc_names_the_shard_to_fetch_again(tmp_path):
    write_index(tmp_path, {"w": SECOND})
    (tmp_path / SECOND).write_bytes(saved({"w": A}).replace(A.tobytes(), (A + 1).tobytes()))
    with pthrs.open(tmp_path) as checkpoint:
        for call in (checkpoint.load, checkpoint.verify):
            with pytest.raises(pthrs.CorruptCheckpointError, match=f"'w': file '{SECOND}'.*CRC"):
                call()


def test_the_components_of_a_nested_tensor_know_their_shard(tmp_path):
    (tmp_path / SECOND).write_bytes(fixtures.data("nested.pth"))
    write_index(tmp_path, dict.fromkeys(["strided", "jagged"], SECOND))
    with pthrs.open(tmp_path) as checkpoint:
        assert {piece.file for t in checkpoint.tensors.values() for piece in t.pieces} == {SECOND}
        assert_same(checkpoint.load(), fixtures.expected("nested.pth"))
