"""All that works on a folder of shards works on a trainer's folder of ranks."""

import os
import pickle
import random
import shutil
import zipfile

import numpy as np
import pytest
import safetensors.numpy

import pthrs
from pthrs._io.sources import BufferSource
from support import cli, forge, serving
from support.fixtures import assert_identical, assert_same
from support.serving import indexed, random_index
from support.trainers import SAMPLES

pytestmark = pytest.mark.usefixtures("backend")


@pytest.fixture(params=["zero2_bf16", "zero3", "fsdp2_tp", "sharded_tensor", "llama2"])
def sample(request):
    return SAMPLES[request.param]


def test_ls(sample):
    listed = cli.run("ls", sample.path, *sample.flags, "--json").json
    assert listed["format"] == sample.format
    shapes = {name: list(array.shape) for name, array in sample.expected().items()}
    assert {tensor["name"]: tensor["shape"] for tensor in listed["tensors"]} == shapes


def test_no_rank_s_parsed_pickle_stays_in_memory(sample):
    """Columns hold one only as a source in memory, and a job may have thousands of ranks."""
    with pthrs.open(sample.path, **sample.keywords) as checkpoint:
        sources = checkpoint._catalogue.table.columns().tensors.sources
    assert sources
    assert not any(isinstance(source, BufferSource) for source in sources)


def test_show_and_stats(sample):
    name, array = max(sample.expected().items(), key=lambda item: item[1].size)
    shown = cli.run("show", sample.path, name, *sample.flags, "--json").json
    assert_identical(np.array(shown["values"], array.dtype), array)
    (found,) = cli.run("stats", sample.path, "--names", name, *sample.flags, "--json").json[
        "tensors"
    ]
    assert (found["min"], found["max"]) == (array.min(), array.max())


def test_check_finds_a_damaged_rank_and_a_missing_one(sample, tmp_path):
    folder = shutil.copytree(sample.path, tmp_path / "copy")
    flags = [flag for flag in sample.flags if not flag.startswith("--root")]

    def problems():
        # A ShardedTensor's pickle calls getattr, which no pattern accepts.
        allow = "--allow=*", "--allow=__builtin__.getattr"
        result = cli.run("check", folder, *flags, *allow, "--json")
        (found,) = result.json["results"]
        assert result.status == bool(found["problems"])
        return str(found["problems"])

    assert problems() == "[]"
    *_, last = sorted(folder.rglob("*.pt*"))
    largest = max(pthrs.open(last.read_bytes()).tensors.values(), key=lambda t: t.nbytes)
    with zipfile.ZipFile(last) as archive:
        stored = archive.read(largest.entry)
    last.write_bytes(forge.flipped(last.read_bytes(), stored))
    assert last.name in problems()
    last.unlink()
    assert "missing" in problems()


@pytest.mark.parametrize("packing", [None, "zip", "tar"])
@pytest.mark.parametrize("by_member", [False, True])
def test_check_finds_a_missing_rank_in_a_subfolder_or_an_archive(
    sample, tmp_path, packing, by_member
):
    folder = shutil.copytree(sample.path, tmp_path / "upload" / "run")
    (folder.parent / "model.safetensors").write_bytes(safetensors.numpy.save({"w": np.ones(2)}))
    pattern = sample.keywords.get("member")
    member = f"run/{pattern}" if pattern else "run" if by_member else None

    def problems():
        source = folder.parent
        source = shutil.make_archive(tmp_path / "packed", packing, source) if packing else source
        return [problem.text for problem in pthrs.check(source, member=member).problems]

    assert problems() == []
    max(folder.rglob("*.pt*")).unlink()
    (problem,) = problems()
    assert "missing" in problem


def test_a_pattern_for_unrelated_checkpoints_only_confines_a_check(tmp_path):
    for name, size in (("a.pt", 2), ("b.pt", 3)):
        pthrs.save({name: np.ones(size)}, tmp_path / name)
    assert pthrs.check(tmp_path, member="*.pt").ok


def test_diff(sample, tmp_path):
    model, whole = sample.expected(), tmp_path / "whole.safetensors"
    name = max(model, key=lambda name: model[name].size)
    model[name].flat[-1] += 1
    safetensors.numpy.save_file(model, whole)
    flags = [flag.replace("--", "--old-") for flag in sample.flags]
    found = cli.run("diff", sample.path, whole, *flags, "--ignore-dtype", "--json").json
    assert [(tensor["name"], tensor["differing"]) for tensor in found["changed"]] == [(name, 1)]
    assert (found["added"], found["removed"], found["unchanged"]) == ([], [], len(model) - 1)


@pytest.mark.parametrize("mmap", [False, True])
def test_lookups_streams_and_slices(sample, mmap):
    rng, model = random.Random(sample.folder), sample.expected()
    with sample.open() as checkpoint:
        assert_same(dict(checkpoint), model)
        sample.assert_is_model(dict(checkpoint.stream(mmap=mmap)))
        for _ in range(20):
            index = {name: random_index(rng, array.shape) for name, array in model.items()}
            parts = {name: indexed(array, index[name]) for name, array in model.items()}
            assert_same(checkpoint.load(index=index, mmap=mmap), parts)


def test_buffers_of_any_strides_are_filled_and_nothing_else(sample):
    rng, model = random.Random(sample.folder), sample.expected()
    wide = {k: v.astype("float64") if v.dtype.kind == "f" else v for k, v in model.items()}
    out = {name: serving.Fenced(rng, array.shape, array.dtype) for name, array in wide.items()}
    buffers = {name: fenced.array for name, fenced in out.items()}
    with sample.open() as checkpoint:
        checkpoint.load(out=buffers)
    assert_same(buffers, wide)
    for fenced in out.values():
        fenced.assert_nothing_else_written()


def test_archives_and_urls(sample, everywhere):
    for source in everywhere(sample.entries()):
        assert_same(pthrs.load(source, **sample.keywords), sample.expected())


def test_a_checkpoint_pickles_as_a_reference(sample, everywhere, tmp_path):
    for at, source in enumerate(everywhere(sample.entries())):
        if isinstance(source, bytes):
            (tmp_path / ".archive").write_bytes(source)
            source = tmp_path / ".archive"
        with pthrs.open(source, **sample.keywords) as checkpoint:
            sent = pickle.dumps(checkpoint)
        assert len(sent) < 3000, at
        with pickle.loads(sent) as checkpoint:
            assert_same(checkpoint.load(), sample.expected())


def test_a_pickle_never_reads_a_replaced_rank(sample, tmp_path):
    folder = shutil.copytree(sample.path, tmp_path / "copy")
    with pthrs.open(folder, **sample.keywords) as checkpoint:
        sent, last = pickle.dumps(checkpoint), folder / checkpoint.files[-1]
    os.utime(last, (1, 1))
    with pytest.raises(pthrs.CorruptCheckpointError, match="changed"):
        pickle.loads(sent).load()


def test_the_convert_command_writes_what_safetensors_reads(sample, tmp_path):
    flags = [*sample.flags, "--dtype=float32", "--max-shard-size=1kB"]
    result = cli.run("convert", sample.path, tmp_path, *flags)
    assert (result.status, result.err) == (0, "")
    shards = map(safetensors.numpy.load_file, tmp_path.glob("*.safetensors"))
    sample.assert_is_model({name: array for shard in shards for name, array in shard.items()})


@pytest.mark.parametrize("policy", [pthrs.MaxShardSize(2000, split=True), pthrs.ShardByDevice()])
def test_convert_cuts_anew(sample, tmp_path, policy):
    pthrs.convert(sample.path, tmp_path, policy=policy, **sample.keywords)
    sample.assert_is_model(pthrs.load(tmp_path))


@pytest.mark.parametrize("name", ["whole.pt", "whole.safetensors"])
def test_rewrite(sample, tmp_path, name):
    pthrs.rewrite(sample.path, tmp_path / name, **sample.keywords)
    sample.assert_is_model(pthrs.load(tmp_path / name))


def test_torch_reads_what_is_rewritten_and_gets_the_stored_dtypes(sample, tmp_path, torch):
    import pthrs.torch

    pthrs.rewrite(sample.path, tmp_path / "whole.pt", **sample.keywords)
    rewritten = torch.load(tmp_path / "whole.pt", weights_only=True)
    torch.testing.assert_close(
        pthrs.torch.load(sample.path, **sample.keywords), rewritten, rtol=0, atol=0
    )
    widened = {k: v.float() if v.is_floating_point() else v for k, v in rewritten.items()}
    assert_same({name: tensor.numpy() for name, tensor in widened.items()}, sample.expected())


def test_a_dask_cluster_reads_and_converts(sample, backend, client, external, tmp_path):
    external.module("dask.array")
    keywords = {"backend": backend, **sample.keywords}
    with (
        external.module("dask").config.set({"array.chunk-size": "40 B"}),
        pthrs.open(sample.path, **keywords) as checkpoint,
    ):
        arrays = {name: checkpoint.to_dask(name) for name in checkpoint}
    assert max(array.npartitions for array in arrays.values()) > 1
    computed = map(np.asarray, client.compute(list(arrays.values()), sync=True))
    assert_same(dict(zip(arrays, computed, strict=True)), sample.expected())

    policy, executor = pthrs.MaxShardSize(500), client.get_executor()
    assert (
        len(pthrs.convert(sample.path, tmp_path, policy=policy, executor=executor, **keywords)) > 2
    )
    sample.assert_is_model(pthrs.load(tmp_path))
