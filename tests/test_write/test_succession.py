"""An overwrite deletes nothing unread in silence, and leaves a folder that loads as the new."""

import json
import os
import warnings

import numpy as np
import pytest
import safetensors.numpy

import pthrs
from support import folders, forge
from support.writing import contents

SHARDS = {"policy": pthrs.MaxShardSize("1MB"), "overwrite": True}
NEW = {"new": np.ones(2, np.float32)}
SHARD, INDEX = "model-00001-of-00001.safetensors", "model.safetensors.index.json"
DIFFUSERS = "diffusion_pytorch_model"

pytestmark = pytest.mark.filterwarnings("ignore:.*left out the weights")


def fill(folder, *names):
    """Each file holds one tensor of its own name, and an index lists the files after it."""
    for at, name in enumerate(names):
        if name.endswith(".json"):
            data = json.dumps({"weight_map": {n: n for n in names[at + 1 :]}}).encode()
        else:
            save = safetensors.numpy.save if name.endswith(".safetensors") else folders.saved
            data = save({name: np.zeros(2, np.float32)})
        (folder / name).write_bytes(data)
    return contents(folder)


def warned(folder, match, call):
    """Made an error, the warning leaves all as it was. Otherwise the call goes through."""
    before = contents(folder)
    with pytest.raises(pthrs.CheckpointWarning, match=match):
        call()
    assert contents(folder) == before
    with warnings.catch_warnings(action="ignore"):
        call()
    assert contents(folder) != before


@pytest.mark.parametrize(
    ("names", "member", "unread"),
    [
        (("model.safetensors", INDEX, SHARD, "vision.safetensors"), None, "vision"),
        (("model.safetensors", "ema.pt"), "ema.pt", "model.safetensors"),
        ((INDEX, SHARD, "b.safetensors"), SHARD, "b.safetensors"),
        (("model.safetensors", "__0_0.distcp", ".metadata"), None, "distcp"),
    ],
)
def test_another_checkpoint_is_not_deleted_unread(tmp_path, names, member, unread):
    before = fill(tmp_path, *names)
    with pytest.raises(ValueError, match=f"not read.*{unread}"):
        pthrs.convert(tmp_path, tmp_path, member=member, **SHARDS)
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    ("names", "source"),
    [
        (("model.safetensors", "pytorch_model.bin"), ""),
        ((INDEX, SHARD, "b.safetensors"), SHARD),
        (("model.fp16.safetensors", "model.safetensors"), "model.fp16.safetensors"),
    ],
)
def test_other_unread_weights_are_warned_of(tmp_path, names, source):
    fill(tmp_path, *names)
    source = tmp_path / source
    warned(tmp_path, f"not read.*{names[-1]}", lambda: pthrs.convert(source, tmp_path, **SHARDS))


@pytest.mark.parametrize("keywords", [{}, {"names": ["new"]}])
def test_the_rest_of_a_bundle_is_warned_of(tmp_path, keywords):
    path = tmp_path / "x.pt"
    path.write_bytes(forge.tarred(dict.fromkeys(("a.pt", "b.pt"), folders.saved(NEW))))
    keywords = {"member": "a.pt", "overwrite": True, **keywords}
    warned(tmp_path, "in the archive", lambda: pthrs.convert(path, path, **keywords))


def test_a_url_or_a_file_object_is_known_for_the_destination(tmp_path):
    path = tmp_path / "l.ckpt"
    path.write_bytes(forge.checkpoint({"epoch": 3, "w": forge.tensor(NEW["new"])}))
    with (
        path.open("rb") as file,
        path.open("rb") as other,
        open(os.open(path, os.O_RDONLY), "rb") as nameless,
        pthrs.open(other) as opened,
    ):
        for source in (path.as_uri(), file, nameless, opened):
            with pytest.raises(pthrs.CheckpointWarning, match="'epoch'"):
                pthrs.convert(source, path, overwrite=True)


@pytest.mark.parametrize("source", ["index", "file", "url"])
def test_the_stem_stays_however_the_folders_weights_are_given(tmp_path, source):
    index, shard = (name.replace("model", DIFFUSERS) for name in (INDEX, SHARD))
    names = [f"{DIFFUSERS}.bin"] if source == "file" else [index, shard]
    fill(tmp_path, *names)
    sources = {"url": tmp_path.as_uri()}
    pthrs.convert(sources.get(source, tmp_path / names[0]), tmp_path, rename=str.upper, **SHARDS)
    assert contents(tmp_path).keys() == {index, shard}
    assert list(pthrs.load(tmp_path)) == [names[-1].upper()]


@pytest.mark.parametrize("format", ["dcp", "torch", "safetensors"])
@pytest.mark.parametrize("old", [f"{DIFFUSERS}.safetensors", "adapter_model.bin"])
def test_another_source_does_not_take_a_stems_place(tmp_path, old, format):
    before = fill(tmp_path, old)
    with warnings.catch_warnings(record=True, action="always") as caught:
        pthrs.save(NEW, f"{tmp_path}/", format=format, overwrite=True)
    assert contents(tmp_path)[old] == before[old]
    assert any(old in str(w.message) for w in caught) or list(pthrs.load(tmp_path)) == ["new"]


@pytest.mark.parametrize("keywords", [{}, {"format": "dcp"}])
def test_what_stays_in_the_way_is_warned_of(tmp_path, keywords):
    fill(tmp_path, f"{DIFFUSERS}.bin")
    warned(tmp_path, f"holds '{DIFFUSERS}", lambda: pthrs.save(NEW, f"{tmp_path}/", **keywords))
    assert f"{DIFFUSERS}.bin" in contents(tmp_path)


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("name", ["w.safetensors", "model.safetensors"])
def test_configured_weights_are_replaced_with_a_warning(tmp_path, name, in_place):
    fill(tmp_path, name)
    (tmp_path / "config.json").write_text(json.dumps({"transformers_weights": name}))
    source = tmp_path if in_place else folders.saved(NEW)
    keywords = {"rename": lambda _: "new", **SHARDS}
    warned(tmp_path, "transformers_weights", lambda: pthrs.convert(source, tmp_path, **keywords))
    assert contents(tmp_path).keys() == {"config.json", INDEX, SHARD}
    assert list(pthrs.load(tmp_path)) == ["new"]
