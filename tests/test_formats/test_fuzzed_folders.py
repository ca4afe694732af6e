"""Folders that fuzzing found, each reduced to its cause."""

import json

import numpy as np
import pytest
import safetensors.numpy

import pthrs
from support import folders, forge

pytestmark = pytest.mark.usefixtures("backend")


def one(value):
    return {"w": np.array([value], "f4")}


def indexed(index, shard, data):
    return {index: json.dumps({"weight_map": {"w": shard}}).encode(), shard: data}


def written(folder, files):
    for name, data in files.items():
        (folder / name).write_bytes(data)
    return folder


FP16 = indexed(
    "model.safetensors.index.fp16.json",
    "model.fp16-00001-of-00001.safetensors",
    safetensors.numpy.save(one(1)),
)


def test_a_lone_variant_may_be_sharded_in_two_formats(tmp_path):
    """A shard's number is no part of its variant's name."""
    shard = "pytorch_model.fp16-00001-of-00001.bin"
    other = indexed("pytorch_model.bin.index.fp16.json", shard, folders.saved(one(2)))
    assert pthrs.load(written(tmp_path, FP16 | other)) == one(1)


def test_one_shard_of_a_variant_in_an_archive_does_not_pass_for_the_model():
    archive = forge.tarred({"pytorch_model.fp16-00001-of-00002.bin": folders.saved(one(1))})
    with pytest.raises(pthrs.CorruptCheckpointError, match=r"index .* is missing"):
        pthrs.load(archive)


def test_of_two_variants_the_one_with_an_index_is_not_preferred(tmp_path):
    written(tmp_path, FP16 | {"model.ema.safetensors": safetensors.numpy.save(one(2))})
    with pytest.raises(pthrs.CheckpointError, match="choose one with variant="):
        pthrs.load(tmp_path)
    assert pthrs.load(tmp_path, variant="ema") == one(2)


def test_a_variant_beside_a_distributed_checkpoint_is_not_left_out_in_silence(tmp_path):
    folders.Distributed().tensor("w", (1,), [((0,), one(1)["w"])]).write(tmp_path)
    written(tmp_path, {"pytorch_model.ema.bin": folders.saved(one(2))})
    with pytest.warns(pthrs.CheckpointWarning, match=r"left out .*pytorch_model\.ema\.bin"):
        assert pthrs.load(tmp_path) == one(1)


@pytest.mark.parametrize("name", ["weights", "model_index.json"])
@pytest.mark.parametrize("pack", [forge.zipped, forge.tarred])
def test_an_archive_finds_weights_of_any_name_as_its_folder_does(tmp_path, name, pack):
    files = {name: safetensors.numpy.save(one(1)), "notes.txt": b"none"}
    assert pthrs.load(written(tmp_path, files)) == one(1)
    assert pthrs.load(pack(list(files.items()))) == one(1)
