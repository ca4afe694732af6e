"""`pthrs convert`."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file

from support import cli, fixtures, forge

MODEL = fixtures.path("model.pth")


def test_root_selection_dtype_and_metadata(tmp_path, backend):
    out = tmp_path / "out.safetensors"
    flags = ["--root", "auto", "--names", "layers.*", "--exclude", "*.bias", "--dtype", "float16"]
    result = cli.run(
        "convert", fixtures.path("last.ckpt"), out, *flags, "--metadata", "a=b=c", "--json"
    )
    assert result.json == {"files": [{"path": str(out), "nbytes": out.stat().st_size}]}
    written, expected = load_file(out), fixtures.expected("model.pth")
    assert sorted(written) == ["layers.0.weight", "layers.1.weight"]
    for name, array in written.items():
        fixtures.assert_identical(array, expected[name].astype(np.float16))
    with safe_open(out, "numpy") as file:
        assert file.metadata()["a"] == "b=c"


def test_variant(tmp_path):
    cli.saved_arrays(tmp_path / "pytorch_model.bin", w=[1])
    cli.saved_arrays(tmp_path / "pytorch_model.fp16.bin", w=[2])
    cli.run("convert", tmp_path, tmp_path / "out.safetensors", "--variant", "fp16")
    assert load_file(tmp_path / "out.safetensors")["w"] == [2]


def test_format_and_cast(tmp_path):
    source, out = cli.saved_arrays(tmp_path / "in.pth", i=[1, 2]), tmp_path / "out.bin"
    cli.run(
        "convert", source, out, "--format", "safetensors", "--dtype", "float32", "--cast", "all"
    )
    fixtures.assert_identical(load_file(out)["i"], np.float32([1, 2]))


@pytest.mark.parametrize(
    ("flags", "index"),
    [
        (["--max-shard-size", "5kB"], "model.safetensors.index.json"),
        (["--max-shard-size", "4KiB", "--split"], ".metadata"),
    ],
)
def test_shards(flags, index, tmp_path, backend):
    result = cli.run("convert", MODEL, tmp_path / "out", *flags, "--json")
    sizes = {Path(file["path"]).name: file["nbytes"] for file in result.json["files"]}
    assert sizes == {path.name: path.stat().st_size for path in (tmp_path / "out").iterdir()}
    del sizes[index]
    assert len(sizes) > 1
    assert max(sizes.values()) <= 5000
    assert cli.run("diff", MODEL, tmp_path / "out").status == 0


def test_shards_by_device(tmp_path):
    tensors = {name: forge.tensor([1.0], device=f"cuda:{at % 2}") for at, name in enumerate("abc")}
    cli.run(
        "convert", cli.saved(tmp_path / "in.pth", tensors), tmp_path / "out", "--shard-by-device"
    )
    files = json.loads((tmp_path / "out/model.safetensors.index.json").read_text())["weight_map"]
    assert files["a"] == files["c"] != files["b"]


def test_nothing_is_overwritten_unasked(tmp_path):
    out = tmp_path / "out.pth"
    out.write_bytes(b"precious")
    cli.run("convert", MODEL, out).assert_error("--overwrite")
    assert out.read_bytes() == b"precious"
    assert cli.run("convert", MODEL, out, "--overwrite").words[-1].startswith("Wrote 1 file")
    assert cli.run("diff", MODEL, out).status == 0


@pytest.mark.parametrize(
    ("flags", "name"), [([], "model.safetensors"), (["--format", "torch"], "pytorch_model.bin")]
)
def test_a_final_slash_makes_a_folder_of_one_file(tmp_path, flags, name):
    assert cli.run("convert", MODEL, f"{tmp_path}/new/", *flags).status == 0
    assert [path.name for path in (tmp_path / "new").iterdir()] == [name]
    assert cli.run("diff", MODEL, tmp_path / "new" / name).status == 0
    cli.run("convert", MODEL, f"{tmp_path}/new/", *flags).assert_error("--overwrite")
    cli.run("convert", MODEL, tmp_path / "new", *flags).assert_error("/", "--max-shard-size")


def test_a_training_checkpoint_is_not_stripped_in_place(tmp_path):
    source = shutil.copy(fixtures.path("last.ckpt"), tmp_path)
    cli.run("convert", source, source, "--overwrite").assert_error("'epoch'", "rewrite")
    assert Path(source).read_bytes() == fixtures.data("last.ckpt")


def test_rename_and_like(tmp_path):
    base, out = tmp_path / "base", tmp_path / "out"
    assert cli.run("convert", MODEL, f"{base}/", "--rename", "embed.=tokens.").status == 0
    assert "tokens.weight" in load_file(base / "model.safetensors")
    (base / "config.json").write_text("{}")
    line = ["convert", fixtures.path("last.ckpt"), out, "--like", base]
    cli.run(*line).assert_error("'tokens.weight'", "--rename")
    assert cli.run(*line, "--root", "auto", "--rename", "embed.=tokens.").status == 0
    assert cli.run("diff", base, out).status == 0


def test_skipping(tmp_path):
    line = ["convert", fixtures.path("meta.pth"), tmp_path / "out.safetensors"]
    cli.run(*line).assert_error("--errors skip")
    result = cli.run(*line, "--errors", "skip")
    assert (result.status, result.err.startswith("pthrs: warning: ")) == (0, True)
    assert load_file(line[-1]).keys() == fixtures.expected("meta.pth").keys()


@pytest.mark.parametrize(
    ("args", "words"),
    [
        (["out", "--split"], "--max-shard-size"),
        (["out", "--max-shard-size", "big"], "5GB"),
        (["out", "--max-shard-size", "1GB", "--shard-by-device"], "not allowed"),
        (["out.pth", "--metadata", "a"], "KEY=VALUE"),
        (["out.xyz"], "--format"),
        (["-", "--format", "torch"], "standard output"),
    ],
)
def test_errors_write_nothing(args, words, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cli.run("convert", MODEL, *args).assert_error(words)
    assert not list(tmp_path.iterdir())
