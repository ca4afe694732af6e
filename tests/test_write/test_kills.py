"""Between any two steps of an overwrite, a folder is the old model, the new one, or none."""

import contextlib
import errno
import itertools
import json
import os
import shutil

import pytest
import safetensors.numpy

import pthrs
from support import folders
from support.writing import OUTPUTS, arrays, before_each_step, contents, generation, written

NEW = {kind: OUTPUTS[kind][1] for kind in ("torch shards", "safetensors shards", "dcp")}
NEW["one file"] = {"format": "torch"}


def by_pthrs(kind):
    return lambda folder: pthrs.save(arrays(1), folder, **NEW[kind])


def indexed(folder, seed, file, index):
    safetensors.numpy.save_file(arrays(seed), folder / file)
    (folder / index).write_text(json.dumps({"weight_map": dict.fromkeys(arrays(), file)}))


def before_stale_ones(folder):
    """Seed 0 is behind the favourite, and must never show."""
    safetensors.numpy.save_file(arrays(1), folder / "model.safetensors")
    indexed(folder, 0, "model-00001-of-00001.safetensors", "model.safetensors.index.json")
    (folder / "pytorch_model.bin").write_bytes(folders.saved(arrays(0)))


def diffusers(folder):
    stem = "diffusion_pytorch_model"
    indexed(folder, 1, f"{stem}-00001-of-00001.safetensors", f"{stem}.safetensors.index.json")


def per_rank(folder):
    pthrs.save(arrays(1), folder, format="dcp")
    (folder / ".metadata").rename(folder / "__0.metadata")


def saved_offsets(folder):
    pieces = {name: ([0] * a.ndim, a) for name, a in arrays(1).items() if a.ndim}
    folders.write_pieces(folder / "shard-00001-model-00001-of-00001.safetensors", **pieces)
    path = folder / "shard-00002-model-00001-of-00001.safetensors"
    info = {"DCP_SHARDING_INFO": json.dumps({"scalar": {"saved_offsets": []}})}
    safetensors.numpy.save_file({"scalar": arrays(1)["scalar"]}, path, info)


def named(name):
    return lambda folder: (folder / name).write_bytes(folders.saved(arrays(1)))


OLD = {
    **{kind: by_pthrs(kind) for kind in list(NEW)[:3]},
    **{make.__name__: make for make in (before_stale_ones, diffusers, per_rank, saved_offsets)},
    **{name: named(name) for name in ("last.ckpt", "adapter_model.bin", "pytorch_model.fp16.bin")},
}


def overwrite_in_place(folder, new):
    """With seed 1's tensors in reverse order, which tells the new from the old."""
    keywords = {"names": sorted(arrays(), reverse=True), "overwrite": True, **NEW[new]}
    # In place, the stale ones would be weights that were not read.
    source = folders.saved(arrays(1)) if (folder / "model.safetensors").exists() else folder
    return pthrs.convert(source, f"{folder}/", **keywords)


def is_new(folder):
    loaded = pthrs.load(folder)
    assert generation(folder, names=list(arrays())) == 1
    return list(loaded) == sorted(arrays(), reverse=True)


@pytest.mark.filterwarnings("ignore:.*(left out the weights|shard-00001)")
@pytest.mark.parametrize("new", NEW)
@pytest.mark.parametrize("old", OLD)
def test_from_any_form_to_any_other(tmp_path, monkeypatch, old, new):
    if old == "adapter_model.bin" and "shards" in new:
        pytest.skip("PEFT reads no shards")
    OLD[old](tmp_path)
    seen = []

    def look():
        try:
            seen.append(is_new(tmp_path))
        except pthrs.CheckpointError:
            # Until the old files are gone, they hide a distributed checkpoint or rival it.
            assert new == "dcp" != old

    before_each_step(monkeypatch, look)
    paths = overwrite_in_place(tmp_path, new)
    assert seen == sorted(seen)
    assert (seen[0], is_new(tmp_path)) == (False, True)
    assert contents(tmp_path) == written(paths)


@pytest.mark.filterwarnings("ignore:.*(left out the weights)")
@pytest.mark.parametrize(
    ("old", "new"),
    [("torch shards", "dcp"), ("dcp", "safetensors shards"), ("diffusers", "torch shards")],
)
def test_running_the_call_again_tidies_up(tmp_path, monkeypatch, old, new):
    folder, copy = tmp_path / "a/out", tmp_path / "b/out"
    folder.mkdir(parents=True)
    OLD[old](folder)

    def again():
        shutil.copytree(folder, copy)
        paths = overwrite_in_place(copy, new)
        assert is_new(copy)
        assert contents(copy) == written(paths)
        shutil.rmtree(copy)

    before_each_step(monkeypatch, again)
    overwrite_in_place(folder, new)


def pipeline(folder, seed, **keywords):
    """Two models, each with a config that says which seed it is of, and a tokenizer that does."""
    for part in ("text_encoder", "vae"):
        pthrs.save(arrays(seed), f"{folder}/{part}/", **keywords)
        (folder / part / "config.json").write_text(json.dumps({"seed": seed, "dtype": "float64"}))
    (folder / "tokenizer.txt").write_text(str(seed))
    return folder


def loadable(folder):
    """What a loader finds: for each model that has an entry file, its seed and dtype."""
    found = set()
    for part in folder.glob("[!.]*/"):
        if any((part / name).exists() for name in ENTRIES):
            config = json.loads((part / "config.json").read_text())
            loaded = pthrs.load(part)
            assert int(loaded["scalar"]) == config["seed"]
            assert int((folder / "tokenizer.txt").read_text()) == config["seed"]
            assert loaded["cube"].dtype == config["dtype"] or config["dtype"] == "float64"
            found.add((config["seed"], str(loaded["cube"].dtype)))
    assert len(found) <= 1
    return found.pop() if found else None


ENTRIES = ("model.safetensors", "model.safetensors.index.json")
SHARDS = OUTPUTS["safetensors shards"][1]


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize(("old", "new"), [({}, SHARDS), (SHARDS, {})], ids=["shard", "join"])
def test_a_model_folder_is_never_a_mixture_and_a_rerun_mends_it(
    tmp_path, monkeypatch, old, new, in_place
):
    folder = pipeline(tmp_path / "a/out", 1, **old)
    source = None if in_place else pipeline(tmp_path / "source", 2)
    final = (1 if in_place else 2, "float32")
    seen, states = [], set()

    def rewrite(destination):
        pthrs.rewrite(source or destination, destination, dtype="fp32", overwrite=True, **new)

    def look_and_mend_a_copy():
        seen.append(loadable(folder))
        state = frozenset(name for name in contents(folder) if "journal" in name or name[0] != ".")
        if state not in states:
            states.add(state)
            copy = shutil.copytree(folder, tmp_path / "b/out")
            rewrite(copy)
            assert loadable(copy) == final
            assert not list(copy.rglob(".*"))
            shutil.rmtree(copy)

    before_each_step(monkeypatch, look_and_mend_a_copy)
    rewrite(folder)
    assert list(dict.fromkeys(seen)) == [(1, "float64"), None, final]


def test_a_full_disk_at_any_step_leaves_the_old_folder_or_the_new(tmp_path):
    source, outcomes = pipeline(tmp_path / "source", 2), []
    original = pipeline(tmp_path / "original", 1, **SHARDS)
    for failing in itertools.count():
        folder, steps = shutil.copytree(original, tmp_path / str(failing)), itertools.count()

        def fail(steps=steps, failing=failing):
            if next(steps) == failing:
                raise OSError(errno.ENOSPC, "No space left on device")

        with pytest.MonkeyPatch.context() as patch, contextlib.suppress(OSError):
            before_each_step(patch, fail)
            pthrs.rewrite(source, folder, overwrite=True)
        outcomes.append(loadable(folder)[0])
        visible = {name: data for name, data in contents(folder).items() if name[0] != "."}
        assert visible == contents(original if outcomes[-1] == 1 else source)
        if next(steps) <= failing:
            break
    assert set(outcomes) == {1, 2}


def test_what_was_saved_after_a_kill_is_not_undone(tmp_path, monkeypatch):
    folder, killed = pipeline(tmp_path / "out", 1), tmp_path / "killed"

    def copy_once_a_config_is_gone():
        if not ((folder / "vae/config.json").exists() or killed.exists()):
            shutil.copytree(folder, killed)

    before_each_step(monkeypatch, copy_once_a_config_is_gone)
    pthrs.rewrite(pipeline(tmp_path / "source", 2), folder, overwrite=True)
    monkeypatch.undo()
    (killed / "vae/config.json").write_text("mine")
    with pytest.raises(OSError, match=r"interrupted.*\.pthrs-staging"):
        pthrs.rewrite(killed, killed, overwrite=True)
    assert (killed / "vae/config.json").read_text() == "mine"


@pytest.mark.parametrize("target", ["../outside", "link/outside"])
def test_a_strangers_journal_moves_nothing_outside_its_folder(tmp_path, target):
    folder = pipeline(tmp_path / "upload", 1)
    (folder / "link").symlink_to(tmp_path)
    (staging := folder / ".pthrs-staging-x").mkdir()
    (staging / "file").mkdir()
    switch, move = [".pthrs-staging-x/gone", "x", None, None], [".pthrs-staging-x/file", target, []]
    (staging / "journal").write_text(json.dumps([[], [switch, move]]))
    with pytest.raises(OSError, match="interrupted"):
        pthrs.rewrite(folder, folder, overwrite=True)
    assert not (tmp_path / "outside").exists()


def test_without_hard_links_there_is_no_model_for_a_moment(tmp_path, monkeypatch):
    def refuse(*_):
        raise PermissionError(errno.EPERM, "Operation not permitted")

    def look():
        has_index = (tmp_path / "model.safetensors.index.json").exists()
        seen.append(is_new(tmp_path) if has_index else None)

    seen = []
    OLD["safetensors shards"](tmp_path)
    monkeypatch.setattr(os, "link", refuse)
    before_each_step(monkeypatch, look)
    assert written(overwrite_in_place(tmp_path, "safetensors shards")) == contents(tmp_path)
    assert list(dict.fromkeys(seen)) == [False, None, True]


def test_a_mount_that_cannot_rename_is_found_before_anything_is_written(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(os, "rename", refuse)
    monkeypatch.setattr(os, "fsync", lambda _: pytest.fail("it has begun"))
    with pytest.raises(OSError, match="cannot rename"):
        pthrs.save(arrays(), tmp_path / "a.pt")
    assert contents(tmp_path) == {}
