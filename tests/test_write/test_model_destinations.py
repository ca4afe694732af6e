"""`rewrite` of a model folder: it appears whole, and harms nothing that is there."""

import errno
import os
import zipfile

import pytest

import pthrs
from support import folders
from support.model_folders import CONFIG, PIPELINE, TENSORS, built, dtypes, files, sharded
from support.writing import before_each_step, contents

SHARDS = pthrs.MaxShardSize(800)


@pytest.fixture
def old(tmp_path):
    return built(tmp_path / "old", PIPELINE)


def test_a_new_folder_appears_at_once(old, tmp_path, monkeypatch):
    new, seen = tmp_path / "a/new", []
    before_each_step(monkeypatch, lambda: seen.append(files(new) if new.exists() else None))
    pthrs.rewrite(old, new, policy=SHARDS, dtype="fp16", format="safetensors")
    assert {names and tuple(names) for names in seen} == {None, tuple(files(new))}


@pytest.mark.parametrize("in_place", [False, True])
def test_damage_in_the_last_part_changes_nothing(in_place, old, tmp_path):
    data = folders.saved(TENSORS).replace(TENSORS["a.bias"].tobytes(), bytes(64))
    before = contents(built(tmp_path, {"old/zoo/pytorch_model.bin": data}))
    new = old if in_place else tmp_path / "new"
    with pytest.raises(pthrs.CorruptCheckpointError, match=r"zoo.*CRC"):
        pthrs.rewrite(old, new, dtype="fp16", overwrite=True)
    assert contents(tmp_path) == before
    with pytest.warns(pthrs.CheckpointWarning, match=r"a.bias"):
        pthrs.rewrite(old, new, errors="skip", format="safetensors", overwrite=True)
    assert list(pthrs.load(new / "zoo")) == ["a.weight", "b.weight"]


def test_a_full_disk_names_the_file_and_leaves_nothing(old, tmp_path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space") as caught:
        pthrs.rewrite(old, tmp_path / "new", dtype="fp16")
    assert caught.value.filename == str(tmp_path / "new/text_encoder/config.json")
    assert os.listdir(tmp_path) == ["old"]


def test_a_destination_inside_the_source_is_not_part_of_it(old):
    for _ in range(2):
        pthrs.rewrite(old, old / "half", dtype="fp16", overwrite=True)
        assert files(old / "half") == files(PIPELINE)
    assert dtypes(old / "vae") == {"diffusion_pytorch_model.safetensors": {"float32"}}


def test_a_source_inside_the_destination(tmp_path):
    built(tmp_path / "best", layout := {"config.json": CONFIG, "model.safetensors": TENSORS})
    pthrs.rewrite(tmp_path / "best", tmp_path, dtype="fp16")
    assert files(tmp_path) == [*(f"best/{name}" for name in layout), *layout]


@pytest.mark.parametrize("there", ["tokenizer/merges.txt", "text_encoder/model.safetensors"])
def test_nothing_is_replaced_unasked(there, old, tmp_path):
    before = contents(new := built(tmp_path / "new", {there: "earlier"}))
    with pytest.raises(FileExistsError, match="overwrite=True"):
        pthrs.rewrite(old, new)
    assert contents(new) == before


def test_overwriting_removes_the_earlier_weights_and_nothing_else(old, tmp_path):
    earlier = {f"text_encoder/{n}": c for n, c in sharded("model", "safetensors").items()}
    kept = {"notes.txt": "", "text_encoder/.metadata": ""}
    new = built(tmp_path / "new", earlier | kept)
    pthrs.rewrite(old, new, overwrite=True)
    assert files(new) == files(PIPELINE | kept)


@pytest.mark.parametrize("stranger", ["model.fp16.safetensors", "adapter_model.safetensors"])
def test_no_weights_of_the_earlier_model_are_left_under_the_new_config(stranger, old, tmp_path):
    before = contents(new := built(tmp_path / "new", {f"text_encoder/{stranger}": TENSORS}))
    with pytest.raises(pthrs.UnsupportedError, match=f"also holds 'text_encoder/{stranger}'"):
        pthrs.rewrite(old, new, overwrite=True)
    assert contents(new) == before


@pytest.mark.parametrize("obstacle", ["file", "link", "folder"])
def test_an_obstacle_is_found_before_anything_changes(obstacle, old, tmp_path):
    layouts = {"file": {"vae": ""}, "link": {"x/": None}, "folder": {"unet/config.json/": None}}
    new = built(tmp_path / "new", layouts[obstacle])
    if obstacle == "link":
        (new / "vae").symlink_to(old / "vae")
    before = contents(tmp_path)
    with pytest.raises((FileExistsError, IsADirectoryError), match=r"vae|config.json"):
        pthrs.rewrite(old, new, dtype="fp16", overwrite=True)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("name", ["../out.txt", "a/../../out.txt", "..\\out.txt", "d/" * 200 + "x"])
def test_an_archive_cannot_write_outside_the_destination(name, tmp_path):
    with zipfile.ZipFile(source := tmp_path / "model.zip", "w") as archive:
        archive.writestr("pytorch_model.bin", folders.saved(TENSORS))
        archive.writestr(name, "text")
    with pytest.raises(pthrs.CheckpointError, match=r"outside|nested"):
        pthrs.rewrite(source, tmp_path / "new")
    assert files(tmp_path) == ["model.zip"]
