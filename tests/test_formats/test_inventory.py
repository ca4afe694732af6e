"""The sets of weights in a folder, and that every way of keeping the folder gives the same."""

import json
import os
import random
import subprocess
import sys
import warnings

import numpy as np
import pytest
import safetensors.numpy

import pthrs
from pthrs._formats.inventory import Inventory
from pthrs._formats.weight_sets import preferred, sets_in
from pthrs._io.folders import Entry, LocalFolder
from support import folders, forge
from support.folders import on_disk, under
from support.servers import HttpServer


def weights(name, number=0):
    """The files for a name, with one tensor that holds a number. An index has two shards."""
    if not name.endswith(".index.json"):
        save = safetensors.numpy.save if "safetensors" in name else folders.saved
        return {name: save({"w": np.array([number])})}
    base, _, suffix = name.removesuffix(".index.json").rpartition(".")
    save = safetensors.numpy.save if suffix == "safetensors" else folders.saved
    shards = {key: f"{base}-0000{n}-of-00002.{suffix}" for n, key in enumerate("wb", 1)}
    weight_map = {key: shard.rpartition("/")[2] for key, shard in shards.items()}
    files = {shard: save({key: np.array([number])}) for key, shard in shards.items()}
    return files | {name: json.dumps({"weight_map": weight_map}).encode()}


def folder_of(*names):
    return {k: v for number, name in enumerate(names) for k, v in weights(name, number).items()}


NAMES = [
    *("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin.index.json"),
    *("pytorch_model.bin", "model.fp16.safetensors", "adapter_model.safetensors"),
    *("diffusion_pytorch_model.bin", "lora.safetensors", "best.pt", "last.ckpt", "weights.th"),
    *("head.bin", "G.pth.tar", "optimizer.pt", "rng_state.pth", "._best.pt", "tf_model.h5"),
]
SUBFOLDERS = ["", "", "", "a/", "a/b/", "c/", "checkpoint-5/", "onnx/", ".cache/", "__MACOSX/"]
CLUTTER = {
    "config.json": b"{}",
    "model_index.json": b"{}",
    "data.pkl": forge.dumps([1]),
    "tokens.bin": b"no weights",
    "notes": b"no weights",
    "search.index.json": b"[]",
}


def outcome(source):
    """What a load gives or says, in a form that does not depend on how the folder is kept."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", pthrs.CheckpointWarning)
        try:
            with pthrs.open(source) as checkpoint:
                values = {name: array.tolist() for name, array in checkpoint.load().items()}
                warned = [str(w.message).removeprefix(checkpoint.source) for w in caught]
                return values, checkpoint.files if values else (), warned
        except pthrs.CheckpointError as error:
            return type(error), str(error).partition("member=:")[2]


@pytest.mark.parametrize("seed", range(40))
def test_a_folder_its_archives_and_its_urls_give_the_same(everywhere, seed):
    rng = random.Random(seed)
    names = {rng.choice(SUBFOLDERS) + name for name in rng.sample(NAMES, rng.randint(1, 4))}
    clutter = {rng.choice(SUBFOLDERS) + n: CLUTTER[n] for n in rng.sample(sorted(CLUTTER), 2)}
    entries = under(rng.choice(["", "run/"]), folder_of(*sorted(names)) | clutter)
    first, *others = map(outcome, everywhere(entries))
    assert all(other == first for other in others), sorted(entries)


def roles(entries, tmp_path):
    sets = Inventory(LocalFolder(str(on_disk(entries, tmp_path)))).sets()
    return {each.member: each.role for each in sets}


def test_the_roles_in_a_trainers_folder(tmp_path):
    expected = {
        "model.safetensors.index.json": "model",
        "pytorch_model.bin": "alternative",
        "adapter_model.bin": "adapter",
        "model.fp16.safetensors": "variant",
        "pytorch_model.fp16.bin": "alternative",
        "mm_projector.bin": "other",
        "optimizer.pt": "state",
        "tf_model.h5": "export",
        "2_Dense/model.safetensors": "component",
        "checkpoint-5/model.safetensors": "checkpoint",
        "checkpoint-5/optimizer.pt": "checkpoint",
        "global_step5/mp_rank_00_model_states.pt": "state",
        "original/consolidated.00.pth": "export",
        "vae/model.safetensors": "other",
    }
    modules = {"modules.json": b'[{"path": ""}, {"path": "2_Dense"}]', "tokens.bin": b"no weights"}
    hidden = folder_of("._model.safetensors", ".pthrs-1/model.safetensors")
    assert roles(folder_of(*expected) | modules | hidden, tmp_path) == expected


def test_the_roles_in_a_pipeline(tmp_path):
    expected = {
        "lora.safetensors": "other",
        "unet/diffusion_pytorch_model.safetensors": "component",
        "unet/diffusion_pytorch_model.fp16.safetensors": "variant",
        "spare/model.safetensors": "other",
    }
    index = {"model_index.json": b'{"_class_name": "P", "unet": ["diffusers", "UNet"]}'}
    assert roles(folder_of(*expected) | index, tmp_path) == expected


def test_a_set_has_its_shards_and_the_strays_of_its_stem(tmp_path):
    stray = "model-00003-of-00005.safetensors"
    entries = folder_of("model.safetensors.index.json", stray)
    del entries["model-00002-of-00002.safetensors"]
    inventory = Inventory(LocalFolder(str(on_disk(entries, tmp_path))))
    (only,) = inventory.sets()
    assert sorted(only.files) == sorted(entries)
    assert inventory.missing(only) == ["model-00002-of-00002.safetensors"]


def test_names_alone_show_what_a_folder_would_give():
    names = ["model.safetensors", "pytorch_model.bin", "tuned.safetensors"]
    for configured in (None, "tuned.safetensors"):
        (chosen,) = preferred(sets_in(names, configured))
        assert chosen.entries == (configured or "model.safetensors",)


@pytest.mark.filterwarnings("ignore:.*left out the weights")
@pytest.mark.parametrize("damage", ["missing", "truncated", "no index"])
def test_an_incomplete_sets_error_names_those_that_are_whole(everywhere, damage):
    entries = folder_of("model.safetensors.index.json", "old/best.pt", "cut.pt", "optimizer.pt")
    entries["cut.pt"] = entries["cut.pt"][:-9]
    shard = "model-00002-of-00002.safetensors"
    if damage == "truncated":
        entries[shard] = entries[shard][:-1]
    else:
        del entries[shard if damage == "missing" else "model.safetensors.index.json"]
    for source in everywhere(entries):
        with pytest.raises(pthrs.CorruptCheckpointError, match=r"that are whole: 'old/best.pt'$"):
            pthrs.load(source)


@pytest.mark.filterwarnings("ignore:.*left out the weights")
def test_a_distributed_checkpoint_that_lacks_a_file_names_the_whole_one(tmp_path):
    folder = on_disk(weights("best.pt"), folders.copied("dcp", tmp_path))
    next(folder.glob("*.distcp")).unlink()
    with pytest.raises(pthrs.CorruptCheckpointError, match=r"that are whole: 'best.pt'"):
        pthrs.load(folder)


@pytest.mark.parametrize("path", ["download?id=7", "models/", "models/?id=7"])
@pytest.mark.parametrize("member", [None, "rank*.pt"])
def test_a_server_that_answers_every_path_is_not_searched_for_ever(tmp_path, path, member):
    def answer(request, reply):
        reply.become_page(200)
        reply.body = b'{"error": "token expired"}'
        reply.headers["Content-Type"] = "application/json"

    with HttpServer(tmp_path) as server:
        server.tamper = answer
        with pytest.raises(pthrs.NotACheckpointError):
            pthrs.open(f"{server.url}/{path}", member=member)
        assert len(server.requests) < 40


@pytest.mark.skipif(os.name != "posix", reason="needs links and pipes")
def test_entries_tell_links_that_lead_out(tmp_path):
    on_disk({"blobs/1": b"12", "secret": b"123", "snapshots/a/sub/file": b"1"}, tmp_path)
    snapshot = tmp_path / "snapshots/a"
    links = {"blob": "../../blobs/1", "near": "sub/file", "out": "../../secret", "up": ".."}
    for name, target in (links | {"broken": "nowhere"}).items():
        (snapshot / name).symlink_to(target)
    os.mkfifo(snapshot / "pipe")
    assert LocalFolder(str(snapshot)).entries() == [
        Entry("blob", "file", 2),
        Entry("broken", "broken link"),
        Entry("near", "file", 1),
        Entry("out", "file", 3, leads_out=True),
        Entry("pipe", "special"),
        Entry("up", "folder link", leads_out=True),
        Entry("sub/file", "file", 1),
    ]


@pytest.mark.skipif(os.name != "posix", reason="needs a limit on descriptors")
def test_more_sets_can_be_open_than_descriptors(tmp_path):
    on_disk(folder_of(*(f"{n:03}/model.safetensors" for n in range(300))), tmp_path)
    script = """
import resource, sys
resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
import pthrs
opened = [pthrs.open(sys.argv[1], member=name) for name in pthrs.members(sys.argv[1])]
assert [int(checkpoint["w"][0]) for checkpoint in opened] == list(range(300))
"""
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True)
