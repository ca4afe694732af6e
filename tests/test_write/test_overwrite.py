"""An overwrite deletes nothing that it did not name, and leaves a folder that loads as the new."""

import json
import os
import shutil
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


def refused(folder, match, call):
    before = contents(folder)
    with pytest.raises(pthrs.UnsupportedError, match=match):
        call()
    assert contents(folder) == before


@pytest.mark.parametrize(
    ("names", "source", "keywords", "unread"),
    [
        (("model.safetensors", INDEX, SHARD), "", {}, "index.json"),
        (("model.safetensors", "ema.pt"), "", {"member": "ema.pt"}, "model.safetensors"),
        ((INDEX, SHARD, "b.safetensors"), "", {"member": SHARD}, "b.safetensors"),
        ((INDEX, SHARD, "b.safetensors"), SHARD, {}, "b.safetensors"),
        (("model.safetensors", "pytorch_model.bin"), "", {"format": "torch"}, "pytorch_model.bin"),
        (("model.safetensors", "pytorch_model.bin"), "pytorch_model.bin", {}, "model.safetensors"),
    ],
)
def test_weights_that_were_not_read_are_not_lost(tmp_path, names, source, keywords, unread):
    fill(tmp_path, *names)

    def call():
        pthrs.convert(tmp_path / source, tmp_path, **keywords, **SHARDS)

    refused(tmp_path, f"(not read.*{unread}|{unread}.*not read)", call)


@pytest.mark.parametrize("write", [pthrs.convert, pthrs.rewrite])
@pytest.mark.parametrize("others", [["pytorch_model.bin"], ["__0_0.distcp", ".metadata"]])
def test_weights_that_are_not_in_the_way_stay(tmp_path, write, others):
    before = fill(tmp_path, "model.safetensors", *others)
    with warnings.catch_warnings(action="ignore"):
        write(tmp_path, f"{tmp_path}/", dtype="fp16", overwrite=True)
    assert {name: contents(tmp_path)[name] for name in others}.items() <= before.items()
    assert pthrs.load(tmp_path)["model.safetensors"].dtype == np.float16


@pytest.mark.parametrize("write", [pthrs.convert, pthrs.rewrite])
def test_an_archive_is_not_replaced_by_one_of_its_checkpoints(tmp_path, write):
    path = tmp_path / "x.pt"
    path.write_bytes(forge.tarred(dict.fromkeys(("a.pt", "b.pt"), folders.saved(NEW))))
    refused(tmp_path, "the archive", lambda: write(path, path, member="a.pt", overwrite=True))


@pytest.mark.parametrize("write", [pthrs.convert, pthrs.rewrite])
def test_one_shard_is_not_replaced_by_the_whole(tmp_path, write):
    fill(tmp_path, INDEX, SHARD, "b.safetensors")
    refused(tmp_path, "one part", lambda: write(tmp_path, tmp_path / SHARD, overwrite=True))


MOMENTS = {"state": {0: {"exp_avg": forge.tensor(NEW["new"])}}, "param_groups": [{"lr": 0.1}]}


@pytest.mark.parametrize("write", [pthrs.convert, pthrs.rewrite])
@pytest.mark.parametrize("destination", ["", "pytorch_model.bin"])
@pytest.mark.parametrize(
    ("name", "saved"),
    [
        ("optimizer.pt", MOMENTS),
        ("adam.pt", MOMENTS),
        ("rng_state.pth", {"cpu": forge.tensor([1])}),
    ],
)
def test_a_trainers_state_never_replaces_the_model(tmp_path, write, destination, name, saved):
    fill(tmp_path, "pytorch_model.bin")
    (tmp_path / name).write_bytes(forge.checkpoint(saved))

    def call():
        write(tmp_path / name, f"{tmp_path}/{destination}", overwrite=True)

    refused(tmp_path, "trainer's state", call)


def test_a_model_does_not_replace_a_training_runs_distributed_checkpoint(tmp_path):
    before = contents(shutil.copytree(folders.FOLDER / "dcp", tmp_path / "run"))
    pthrs.save(NEW, f"{tmp_path}/run/", overwrite=True)
    assert contents(tmp_path / "run").items() > before.items()
    assert list(pthrs.load(tmp_path / "run")) == ["new"]


@pytest.mark.parametrize("write", [pthrs.convert, pthrs.rewrite])
@pytest.mark.parametrize("destination", ["", "model.safetensors"])
def test_a_save_that_arrives_during_a_call_in_place_survives(tmp_path, write, destination):
    fill(tmp_path, "model.safetensors")

    def save_newer(done, total):
        if done == total:
            pthrs.save(NEW, tmp_path / "model.safetensors", overwrite=True)

    with pytest.raises(OSError, match="changed while"):
        write(tmp_path, f"{tmp_path}/{destination}", overwrite=True, progress=save_newer)
    assert list(pthrs.load(tmp_path)) == ["new"]
    assert list(contents(tmp_path)) == ["model.safetensors"]


def test_a_save_that_arrives_after_the_source_was_opened_survives(tmp_path):
    fill(tmp_path, "a.safetensors")
    path = tmp_path / "a.safetensors"
    with pthrs.open(path) as checkpoint:
        pthrs.save(NEW, path, overwrite=True)
        with pytest.raises(OSError, match="changed while"):
            pthrs.convert(checkpoint, path, overwrite=True)
    assert list(pthrs.load(path)) == ["new"]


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
            with pytest.raises(pthrs.UnsupportedError, match="'epoch'"):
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


@pytest.mark.parametrize("format", ["torch", "safetensors"])
def test_another_source_does_not_take_an_adapters_place(tmp_path, format):
    before = fill(tmp_path, "adapter_model.bin")
    pthrs.save(NEW, f"{tmp_path}/", format=format, overwrite=True)
    assert contents(tmp_path).items() > before.items()
    assert list(pthrs.load(tmp_path)) == ["new"]


@pytest.mark.parametrize("keywords", [{}, {"format": "dcp"}, {"overwrite": True}])
def test_a_folder_that_would_not_load_as_the_output_is_refused(tmp_path, keywords):
    fill(tmp_path, f"{DIFFUSERS}.bin")
    refused(tmp_path, f"holds '{DIFFUSERS}", lambda: pthrs.save(NEW, f"{tmp_path}/", **keywords))


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("name", ["w.safetensors", "model.safetensors"])
def test_a_config_stops_naming_weights_that_are_replaced(tmp_path, name, in_place):
    fill(tmp_path, name)
    (tmp_path / "config.json").write_text(json.dumps({"transformers_weights": name}))
    source = tmp_path if in_place else folders.saved(NEW)
    with pytest.raises(FileExistsError):
        pthrs.convert(source, tmp_path, policy=SHARDS["policy"])
    pthrs.convert(source, tmp_path, rename=lambda _: "new", **SHARDS)
    assert contents(tmp_path).keys() == {"config.json", INDEX, SHARD}
    assert json.loads((tmp_path / "config.json").read_text()) == {"transformers_weights": None}
    assert list(pthrs.load(tmp_path)) == ["new"]


@pytest.mark.parametrize("write", [pthrs.convert, pthrs.rewrite])
@pytest.mark.parametrize("saved", [{"lr": 0.5}, {"model": {"w": forge.tensor([1])}, **MOMENTS}])
@pytest.mark.parametrize("where", ["run", "."])
def test_a_training_checkpoint_replaces_a_model_only_through_root(tmp_path, write, saved, where):
    (run := tmp_path / "run").mkdir()
    fill(run, "model.safetensors")
    (run / "config.json").write_text("{}")
    (source := tmp_path / where / "last.ckpt").write_bytes(forge.checkpoint(saved))
    refused(run, "weights alone.*root=", lambda: write(source, f"{run}/", overwrite=True))
    if "model" in saved:
        write(source, f"{run}/", root="model", overwrite=True)
        assert list(pthrs.load(run)) == ["w"]
