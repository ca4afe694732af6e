"""A folder's URL gives what the folder gives."""

import json
import shutil
import warnings
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import numpy as np
import pytest
import safetensors.numpy

import pthrs
from support import folders
from support.fixtures import assert_same
from support.remote import ARRAYS, MIB, write_shards
from support.servers import HttpServer, ftp_server

#: Each file holds its own position here.
FILES = [
    "both/model.safetensors",
    "both/model.fp16.safetensors",
    "both/pytorch_model.bf16.bin",
    "both/my weights.pt",
    "lone/model.fp16.safetensors",
    "sharded/model.fp16-00001-of-00001.safetensors",
    "pipeline/lora.safetensors",
    "pipeline/unet/diffusion_pytorch_model.safetensors",
    "pipeline/unet/diffusion_pytorch_model.fp16.safetensors",
    "pipeline/vae/diffusion_pytorch_model.bin",
    "configured/model.safetensors",
    "configured/ema.safetensors",
]
TEXTS = {
    "sharded/model.safetensors.index.fp16.json": {
        "weight_map": {"w": "model.fp16-00001-of-00001.safetensors"}
    },
    "pipeline/model_index.json": {},
    "configured/config.json": {"transformers_weights": "ema.safetensors"},
}
CHOICES = [
    ("both", {}, 0),
    ("both", {"variant": "fp16"}, 1),
    ("both", {"variant": "bf16"}, 2),
    ("both", {"member": "my weights.pt"}, 3),
    ("lone", {}, 4),
    ("sharded", {}, 5),
    ("sharded", {"variant": "fp16"}, 5),
    ("pipeline", {"member": "lora.safetensors"}, 6),
    ("pipeline", {"member": "unet"}, 7),
    ("pipeline", {"member": "unet", "variant": "fp16"}, 8),
    ("pipeline", {"member": "vae"}, 9),
    ("configured", {}, 11),
]


@pytest.fixture(scope="module")
def ways(tmp_path_factory):
    """How to reach a subfolder of one tree, each as a pattern for its name."""
    top = tmp_path_factory.mktemp("ways")
    contents = {name: json.dumps(value).encode() for name, value in TEXTS.items()}
    for number, name in enumerate(FILES):
        save = safetensors.numpy.save if name.endswith(".safetensors") else folders.saved
        contents[name] = save({"w": np.array([number])})
    for name, data in contents.items():
        (top / "m" / name).parent.mkdir(parents=True, exist_ok=True)
        (top / "m" / name).write_bytes(data)
    write_shards(top / "m" / "large", ARRAYS)
    for kind in ("zip", "tar"):
        shutil.make_archive(top / "all", kind, top, "m")
    with HttpServer(top) as listing, HttpServer(top) as bare, ftp_server(top) as ftp:
        listing.listings = True
        with HttpServer(top) as bucket:
            bucket.tamper = lambda _, reply: reply.status == 404 and reply.become_page(403)
            yield {
                "path": f"{top}/m/{{}}",
                "links": f"{listing.url}/m/{{}}/",
                "links, no slash": f"{listing.url}/m/{{}}",
                "unlisted": f"{bare.url}/m/{{}}/",
                "unlisted, no slash": f"{bare.url}/m/{{}}",
                "unlisted, refusing": f"{bucket.url}/m/{{}}",
                "unlisted, simplecache": f"simplecache::{bare.url}/m/{{}}",
                "blockcache": f"blockcache::{listing.url}/m/{{}}",
                "ftp": f"{ftp}/m/{{}}",
                "zip": f"zip://m/{{}}::{bare.url}/all.zip",
                "tar": f"tar://m/{{}}::{bare.url}/all.tar",
            }


@pytest.mark.parametrize(("name", "keywords", "number"), CHOICES)
def test_every_url_chooses_the_same_weights(ways, name, keywords, number):
    outcomes = {}
    for way, pattern in ways.items():
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", pthrs.CheckpointWarning)
            with pthrs.open(pattern.format(name), **keywords) as checkpoint:
                assert checkpoint["w"] == number, way
        outcomes[way] = checkpoint.files, len(caught)
        if not way.startswith("unlisted"):
            assert outcomes[way] == outcomes["path"], way
        assert checkpoint.files == outcomes["path"][0], way


def test_every_url_says_what_is_wrong(ways):
    for way, pattern in ways.items():
        with pytest.raises(KeyError, match="variant 'int8'"):
            pthrs.open(pattern.format("both"), variant="int8")
        if not way.startswith("unlisted"):
            with pytest.raises(pthrs.NotACheckpointError, match=r"member=.*'unet/', 'vae/'"):
                pthrs.open(pattern.format("pipeline"))


def test_other_processes_open_every_url(ways, tmp_path):
    policy = pthrs.MaxShardSize(2 * MIB)
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        for way, pattern in ways.items():
            pthrs.convert(pattern.format("large"), tmp_path / way, policy=policy, executor=pool)
            files = sorted((tmp_path / way).glob("*.safetensors"))
            loaded = [item for file in files for item in safetensors.numpy.load_file(file).items()]
            assert_same(dict(loaded), ARRAYS)
