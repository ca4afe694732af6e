"""Between any two steps of an overwrite, the folder opens as the old weights or the new."""

import errno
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
    """It prefers an index to a file."""
    stem = "diffusion_pytorch_model"
    indexed(folder, 1, f"{stem}-00001-of-00001.safetensors", f"{stem}.safetensors.index.json")
    safetensors.numpy.save_file(arrays(0), folder / f"{stem}.safetensors")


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

# As a source, a folder with a rival to its weights is refused.
STARTS = {
    "before_stale_ones": "model.safetensors",
    "diffusers": "diffusion_pytorch_model.safetensors.index.json",
}


def overwrite_in_place(folder, new, start=""):
    """With seed 1's tensors in reverse order, which tells the new from the old."""
    keywords = {"names": sorted(arrays(), reverse=True), "overwrite": True, **NEW[new]}
    return pthrs.convert(folder / start, f"{folder}/", **keywords)


def is_new(folder):
    loaded = pthrs.load(folder)
    assert generation(folder, names=list(arrays())) == 1
    return list(loaded) == sorted(arrays(), reverse=True)


@pytest.mark.filterwarnings("ignore:.*(left out the weights|PEFT|were not read)")
@pytest.mark.parametrize("new", NEW)
@pytest.mark.parametrize("old", OLD)
def test_from_any_form_to_any_other(tmp_path, monkeypatch, old, new):
    OLD[old](tmp_path)
    seen = []
    before_each_step(monkeypatch, lambda: seen.append(is_new(tmp_path)))
    paths = overwrite_in_place(tmp_path, new, STARTS.get(old, ""))
    assert seen == sorted(seen)
    assert (seen[0], is_new(tmp_path)) == (False, True)
    assert contents(tmp_path) == written(paths)


@pytest.mark.filterwarnings("ignore:.*(left out the weights|were not read)")
@pytest.mark.parametrize(
    ("old", "new"),
    [("torch shards", "dcp"), ("dcp", "safetensors shards"), ("diffusers", "torch shards")],
)
def test_running_the_call_again_tidies_up(tmp_path, monkeypatch, old, new):
    folder, copy = tmp_path / "a/out", tmp_path / "b/out"
    folder.mkdir(parents=True)
    OLD[old](folder)
    (folder / "diffusion_pytorch_model.safetensors").unlink(missing_ok=True)

    def again():
        shutil.copytree(folder, copy)
        paths = overwrite_in_place(copy, new)
        assert is_new(copy)
        assert contents(copy) == written(paths)
        shutil.rmtree(copy)

    before_each_step(monkeypatch, again)
    overwrite_in_place(folder, new)


@pytest.mark.filterwarnings("ignore:.*left out the weights")
def test_without_hard_links(tmp_path, monkeypatch):
    def refuse(*_):
        raise PermissionError(errno.EPERM, "Operation not permitted")

    OLD["safetensors shards"](tmp_path)
    monkeypatch.setattr(os, "link", refuse)
    before_each_step(monkeypatch, lambda: is_new(tmp_path))
    assert written(overwrite_in_place(tmp_path, "safetensors shards")) == contents(tmp_path)
    assert is_new(tmp_path)
