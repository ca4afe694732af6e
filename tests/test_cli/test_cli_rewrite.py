"""`pthrs rewrite`."""

import shutil
import subprocess

import numpy as np
import pytest

import pthrs
from support import cli, fixtures
from support.model_folders import PIPELINE, built, dtypes, files

LAST = fixtures.path("last.ckpt")


def test_drop_dtype_and_plain(tmp_path, backend):
    flags = "--drop optimizer --drop *.bias --dtype fp16 --dtype *.layers.0.*=fp32 --plain --json"
    result = cli.run("rewrite", LAST, out := tmp_path / "out.ckpt", *flags.split())
    assert result.json == {"files": [{"path": str(out), "nbytes": out.stat().st_size}]}
    assert result.err.startswith("pthrs: warning: ")
    assert "argparse.Namespace" in result.err
    saved, expected = pthrs.load_object(out), fixtures.expected("model.pth")
    weights = saved.pop("state_dict")
    assert saved == {"epoch": 3, "args": {"lr": 0.001}}
    assert list(weights) == [name for name in expected if name.endswith(".weight")]
    for name, array in weights.items():
        dtype = np.float32 if name == "layers.0.weight" else np.float16
        fixtures.assert_identical(array, expected[name].astype(dtype))


def test_a_root_as_shards(tmp_path):
    flags = "--root", "state_dict", "--max-shard-size", "6kB"
    assert cli.run("rewrite", LAST, tmp_path / "out", *flags).words[-1].startswith("Wrote 3 files")
    fixtures.assert_same(pthrs.load(tmp_path / "out"), fixtures.expected("model.pth"))


def test_in_place(tmp_path):
    path = shutil.copy(LAST, tmp_path)
    cli.run("rewrite", path, path, "--drop", "optimizer").assert_error("--overwrite")
    assert cli.run("rewrite", path, path, "--drop", "optimizer", "--overwrite").err == ""
    assert list(pthrs.load_object(path)) == ["epoch", "state_dict", "args"]


def test_from_standard_input(tmp_path):
    command = [*cli.COMMAND, "rewrite", "-", tmp_path / "out", "--drop", "args"]
    subprocess.run(command, input=LAST.read_bytes(), check=True, capture_output=True)
    assert list(pthrs.load_object(tmp_path / "out")) == ["epoch", "state_dict", "optimizer"]


def test_a_model_folder(tmp_path):
    old, new = built(tmp_path / "old", PIPELINE), tmp_path / "new"
    flags = "--format", "safetensors", "--dtype", "fp16", "--dtype", "vae/*=stored", "--json"
    listed = [file["path"] for file in cli.run("rewrite", old, new, *flags).json["files"]]
    assert sorted(listed) == [str(new / path) for path in files(new)]
    assert list(dtypes(new).values()) == [{"float16"}, {"float16"}, {"float32"}]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("out.ckpt --drop optimiser", ["'optimiser'", "'optimizer'"]),
        ("out.safetensors", ["--drop or --root", "`pthrs convert`"]),
        ("out.ckpt --dtype int3", ["invalid choice"]),
        ("-", ["standard output"]),
    ],
)
def test_errors_speak_of_flags(arguments, words, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cli.run("rewrite", LAST, *arguments.split()).assert_error(*words)
    assert files(tmp_path) == []
