"""Converting a checkpoint onto itself: the names that stay, and the refusal to lose anything."""

import json
import shutil

import numpy as np
import pytest
import safetensors.numpy

import pthrs
from support import fixtures, folders, forge
from support.fixtures import assert_same
from support.writing import OUTPUTS, arrays, contents, written

pytestmark = pytest.mark.usefixtures("backend")

SHARDS = OUTPUTS["safetensors shards"][1]
ONES = forge.tensor(np.ones(2, np.float32))


def assert_holds_arrays(*paths):
    loaded = {name: a for path in paths for name, a in safetensors.numpy.load_file(path).items()}
    assert_same(dict(sorted(loaded.items())), dict(sorted(arrays().items())))


def test_a_diffusers_folder_keeps_its_stem(tmp_path):
    (tmp_path / "diffusion_pytorch_model.bin").write_bytes(folders.saved(arrays()))
    for _ in range(2):
        *shards, index = pthrs.convert(tmp_path, tmp_path, overwrite=True, **SHARDS)
        assert index.name == "diffusion_pytorch_model.safetensors.index.json"
        names = {f"diffusion_pytorch_model-0000{n}-of-00003.safetensors" for n in (1, 2, 3)}
        assert set(json.loads(index.read_text())["weight_map"].values()) == names
        assert contents(tmp_path).keys() == {*names, index.name}
        assert_holds_arrays(*shards)
    pthrs.convert(tmp_path, f"{tmp_path}/", overwrite=True)
    assert list(contents(tmp_path)) == ["diffusion_pytorch_model.safetensors"]
    assert_holds_arrays(*tmp_path.iterdir())


def test_an_adapter_stays_in_the_one_file_that_peft_reads(tmp_path):
    (tmp_path / "adapter_model.bin").write_bytes(folders.saved(arrays()))
    with pytest.raises(FileExistsError):
        pthrs.convert(tmp_path, tmp_path, policy=pthrs.MaxShardSize("1GB"))
    paths = pthrs.convert(tmp_path, tmp_path, policy=pthrs.MaxShardSize("1GB"), overwrite=True)
    assert list(tmp_path.iterdir()) == paths == [tmp_path / "adapter_model.safetensors"]
    assert_holds_arrays(*paths)
    with pytest.raises(pthrs.UnsupportedError, match=r"PEFT .* one file"):
        pthrs.convert(tmp_path, tmp_path, overwrite=True, **SHARDS)
    assert_holds_arrays(*paths)


@pytest.mark.parametrize(
    ("keywords", "read", "index"),
    [
        ({"variant": "fp16"}, "model.fp16.safetensors", "model.safetensors.index.fp16.json"),
        ({"member": "model.fp16.safetensors"}, "model.fp16.safetensors", "model.*.fp16.json"),
        ({}, "model.safetensors", "model.safetensors.index.json"),
    ],
)
def test_only_the_variant_that_was_read_is_replaced(tmp_path, keywords, read, index):
    safetensors.numpy.save_file(arrays(1), tmp_path / "model.safetensors")
    safetensors.numpy.save_file(arrays(1), tmp_path / "model.fp16.safetensors")
    safetensors.numpy.save_file(arrays(), tmp_path / read)
    others = {name: data for name, data in contents(tmp_path).items() if name != read}
    paths = pthrs.convert(tmp_path, tmp_path, overwrite=True, **keywords, **SHARDS)
    assert paths[-1].match(index)
    assert paths[0].match(read.replace(".safe", "-00001-of-0000?.safe"))
    assert contents(tmp_path) == others | written(paths)
    assert_holds_arrays(*paths[:-1])


def test_a_component_of_a_pipeline_keeps_its_stem(tmp_path):
    for part in ("unet", "vae"):
        (tmp_path / part).mkdir()
        (tmp_path / part / "diffusion_pytorch_model.bin").write_bytes(folders.saved(arrays()))
    pthrs.convert(tmp_path, f"{tmp_path}/unet/", member="unet", overwrite=True)
    assert sorted(path.suffix for path in tmp_path.glob("*/*")) == [".bin", ".safetensors"]
    assert_holds_arrays(tmp_path / "unet/diffusion_pytorch_model.safetensors")


def test_another_folder_gets_the_usual_names(tmp_path):
    (tmp_path / "adapter_model.bin").write_bytes(folders.saved(arrays()))
    paths = pthrs.convert(tmp_path, tmp_path / "out", **SHARDS)
    assert paths[-1].name == "model.safetensors.index.json"


TRAINING = forge.checkpoint(
    {"epoch": 3, "model": {"w": ONES}, "moments": [ONES], "loop": {"w": ONES, "at": [(0.5,)]}}
)


@pytest.mark.parametrize(
    ("data", "keywords", "lost"),
    [
        (TRAINING, {}, "under 'epoch', 'loop',"),
        (TRAINING, {"exclude": "moments.*"}, "under 'epoch', 'loop',"),
        (TRAINING, {"root": "auto"}, "under 'epoch', 'moments', 'loop',"),
        (TRAINING, {"root": "loop"}, "under 'loop.at',"),
        (fixtures.data("module.pth"), {}, "class and settings"),
        (fixtures.data("script.pt"), {}, "its code"),
        (safetensors.numpy.save({"a": np.ones(1)}, {"by": "me"}), {}, r"metadata \('by'\)"),
        (forge.tarred({"a.pt": forge.checkpoint(ONES), "notes": b"1"}), {}, "the archive"),
    ],
    ids=["all", "exclude", "auto", "root", "module", "script", "metadata", "archive"],
)
def test_a_loss_is_refused_before_anything_is_written(tmp_path, data, keywords, lost):
    (path := tmp_path / "a.pt").write_bytes(data)
    keywords = {"overwrite": True, "progress": lambda *_: pytest.fail("it has begun"), **keywords}
    with pytest.raises(pthrs.UnsupportedError, match=f"{lost}.* another path"):
        pthrs.convert(path, path, **keywords)
    assert contents(tmp_path) == {"a.pt": data}


@pytest.mark.parametrize(
    ("data", "keywords"),
    [
        (TRAINING, {"root": "model"}),
        (TRAINING, {"names": "model.*"}),
        (fixtures.data("model.pth"), {}),
        (fixtures.data("model.pth"), {"root": "auto", "exclude": "embed.*"}),
        (fixtures.data("model.safetensors"), {"format": "safetensors"}),
        (forge.checkpoint(ONES), {}),
    ],
    ids=["root", "names", "state dict", "exclude", "safetensors", "tensor"],
)
def test_it_goes_ahead_if_nothing_goes_unasked(tmp_path, data, keywords):
    (path := tmp_path / "a.pt").write_bytes(data)
    wanted = pthrs.load(path, **{key: keywords[key] for key in keywords.keys() - {"format"}})
    pthrs.convert(path, path, overwrite=True, **keywords)
    assert_same(pthrs.load(path), wanted)


def test_every_way_to_replace_the_source_is_noticed(tmp_path):
    path, link = tmp_path / "pytorch_model.bin", tmp_path / "link"
    link.symlink_to(path)
    path.write_bytes(TRAINING)
    with pthrs.open(path) as opened:
        for source, destination in [
            (link, path),
            (opened, path),
            (path, f"{tmp_path}/"),
            (tmp_path, f"{tmp_path}/"),
            (tmp_path, path),
        ]:
            with pytest.raises(pthrs.UnsupportedError, match="'epoch'"):
                pthrs.convert(source, destination, overwrite=True)
    pthrs.convert(path, link, format="torch", overwrite=True)
    assert path.read_bytes() == TRAINING


def test_a_distributed_checkpoint_keeps_its_nesting_and_is_not_stripped_in_place(tmp_path):
    folder = shutil.copytree(folders.FOLDER / "dcp", tmp_path / "dcp")
    with pytest.raises(pthrs.UnsupportedError, match="under 'optimizer', 'pair', 'epoch',"):
        pthrs.convert(folder, folder, overwrite=True, **OUTPUTS["split"][1])
    pthrs.convert(folder, tmp_path / "out", **OUTPUTS["split"][1])
    saved = pthrs.load_object(tmp_path / "out")
    folders.assert_is_model(saved["model"])
    assert saved["optimizer"] == {"groups": {"1": {"step": 4}}}


@pytest.mark.parametrize(
    ("rename", "keys"),
    [
        ({"model.rows": "model.a.b"}, {"model": ["a.b", "copied"]}),
        ({"model.rows": "rows"}, {"model": ["copied"], "rows": None}),
        ({"model.rows": "model"}, {"model": None, "model.copied": None}),
    ],
)
def test_renaming_keeps_as_much_nesting_as_the_new_names_allow(tmp_path, rename, keys):
    names = ["model.rows", "model.copied"]
    pthrs.convert(folders.FOLDER / "dcp", tmp_path, format="dcp", names=names, rename=rename)
    saved = pthrs.load_object(tmp_path)
    assert {k: list(v) if isinstance(v, dict) else None for k, v in saved.items()} == keys
