"""`rewrite` of a model folder: which files it rewrites, copies and leaves out."""

import argparse
import gzip
import json
import os
import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor

import fsspec
import ml_dtypes  # noqa: F401 (safetensors.numpy needs it to read bfloat16)
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import pthrs
from support import fixtures, folders, forge, serving
from support.model_folders import CONFIG, HALVED, PIPELINE, TENSORS, built, dtypes, files, sharded
from support.writing import contents

SHARDS = pthrs.MaxShardSize(1500)
warns = pytest.warns


@pytest.fixture
def old(tmp_path):
    return built(tmp_path / "old", PIPELINE)


@pytest.fixture
def new(tmp_path):
    return tmp_path / "new"


def assert_halved_pipeline(new):
    assert dtypes(new) == dict.fromkeys(HALVED, {"float16"})  # noqa: RUF024
    for path in HALVED:
        for name, array in load_file(new / path).items():
            np.testing.assert_array_equal(array, TENSORS[name].astype(np.float16))
    assert (new / "text_encoder/config.json").read_text() == CONFIG.replace("float32", "float16")
    for path in ("model_index.json", "unet/config.json", "tokenizer/merges.txt"):
        assert (new / path).read_text() == PIPELINE[path]
    assert len(files(new)) == len(files(PIPELINE))


def test_every_part_is_rewritten_and_the_rest_is_copied(old, new, backend):
    before = contents(old)
    paths = pthrs.rewrite(old, new, dtype="fp16", format="safetensors")
    assert_halved_pipeline(new)
    assert sorted(paths) == [new / path for path in files(new)]
    assert (new / "empty").is_dir()
    assert contents(old) == before


def test_in_place(old):
    stamp = (old / "model_index.json").stat().st_ino
    with pytest.raises(FileExistsError, match="overwrite=True"):
        pthrs.rewrite(old, old, dtype="fp16")
    pthrs.rewrite(old, old, dtype="fp16", format="safetensors", overwrite=True)
    assert_halved_pipeline(old)
    assert (old / "model_index.json").stat().st_ino == stamp


@pytest.mark.parametrize("kind", ["zip", "gztar", "url"])
def test_from_an_archive_or_a_url(kind, old, new, tmp_path):
    if kind == "url":
        fsspec.filesystem("memory").put(str(old), source := f"memory://{tmp_path.name}", True)
    else:
        source = shutil.make_archive(tmp_path / "packed", kind, tmp_path, "old")
    pthrs.rewrite(source, new, dtype="fp16", format="safetensors")
    assert_halved_pipeline(new)
    pthrs.rewrite(source, tmp_path / "unet", member="unet" if kind == "url" else "old/unet")
    assert files(tmp_path / "unet") == ["config.json", "diffusion_pytorch_model.bin"]


def test_with_an_executor(old, new):
    with ThreadPoolExecutor(2) as pool:
        pthrs.rewrite(old, new, dtype="fp16", format="safetensors", executor=pool)
    assert_halved_pipeline(new)


def test_progress_is_one_count_of_all_the_files(old, new):
    calls = []
    paths = pthrs.rewrite(old, new, progress=lambda *call: calls.append(call))
    others = sum(path.stat().st_size for path in paths if path.suffix in (".json", ".txt"))
    total = others + len(HALVED) * sum(array.nbytes for array in TENSORS.values())
    assert (calls[0], calls[-1]) == ((0, total), (total, total))
    assert calls == sorted(set(calls))
    assert len(calls) > 4


def test_max_bytes_is_for_the_whole_folder(old, new):
    total = sum(path.stat().st_size for path in pthrs.rewrite(old, new))
    with pytest.raises(pthrs.LimitError, match="max_bytes"):
        pthrs.rewrite(old, new, limits=pthrs.Limits(max_bytes=total - 1), overwrite=True)


def test_each_keeps_its_format_by_default(old, new):
    pthrs.rewrite(old, new)
    assert files(new) == files(old)


def test_a_member_is_a_model_folder_of_its_own(old, new):
    pthrs.rewrite(old, new, member="unet", format="safetensors")
    assert files(new) == ["config.json", "diffusion_pytorch_model.safetensors"]


def test_a_destination_that_names_a_file_gets_the_weights_alone(old, tmp_path):
    assert pthrs.rewrite(old / "vae", tmp_path / "vae.pt") == [tmp_path / "vae.pt"]


def test_shards_stay_as_they_were(tmp_path, new):
    old = built(tmp_path / "old", sharded("pytorch_model", "bin", total_parameters=9, note="n"))
    pthrs.rewrite(old, new, format="safetensors", dtype="fp16")
    index = json.loads((new / "model.safetensors.index.json").read_text())
    first, second = (f"model-0000{n}-of-00002.safetensors" for n in (1, 2))
    assert index["weight_map"] == {"a.weight": first, "a.bias": second, "b.weight": second}
    assert sorted(load_file(new / second)) == ["a.bias", "b.weight"]
    size = sum(array.size * 2 for array in TENSORS.values())
    assert index["metadata"] == {"total_parameters": 9, "note": "n", "total_size": size}


def test_a_policy_shards_under_each_stem_and_joins_again(old):
    pthrs.rewrite(old, old, policy=SHARDS, format="safetensors", overwrite=True)
    assert files(old / "unet") == [
        "config.json",
        "diffusion_pytorch_model-00001-of-00002.safetensors",
        "diffusion_pytorch_model-00002-of-00002.safetensors",
        "diffusion_pytorch_model.safetensors.index.json",
    ]
    pthrs.rewrite(old, old, policy=pthrs.MaxShardSize("1GB"), dtype="fp16", overwrite=True)
    assert_halved_pipeline(old)


@pytest.mark.parametrize(
    "layout",
    [
        {"adapter_model.safetensors": TENSORS},
        {"modules.json": "[]", "2_Dense/config.json": "{}", "2_Dense/model.safetensors": TENSORS},
        {"diffusion_pytorch_model.bin": TENSORS},
    ],
)
def test_what_loads_only_from_one_file_is_not_sharded(layout, tmp_path, new):
    with warns(pthrs.CheckpointWarning, match="stays one file"):
        pthrs.rewrite(built(tmp_path / "old", layout), new, policy=SHARDS)
    assert files(new) == files(layout)


@pytest.mark.parametrize(
    "keywords", [{"format": "dcp"}, {"policy": pthrs.MaxShardSize(9, split=True)}]
)
def test_a_distributed_checkpoint_is_refused(keywords, old, new):
    with pytest.raises(ValueError, match="its library would not load"):
        pthrs.rewrite(old, new, **keywords)


def test_a_second_format_is_neither_copied_nor_lost(tmp_path, new):
    stale = sharded("pytorch_model", "bin")
    old = built(tmp_path / "old", {"model.safetensors": {"new": np.ones(1)}} | stale)
    with warns(pthrs.CheckpointWarning, match=r"left out 'pytorch_model.bin.index.json'"):
        pthrs.rewrite(old, new, format="torch")
    pthrs.rewrite(old, old, format="torch", drop="pytorch_model*", overwrite=True)
    for folder in (old, new):
        assert files(folder) == ["pytorch_model.bin"]
        assert list(pthrs.load(folder)) == ["new"]


def test_an_index_and_each_shard_keep_their_own_metadata(tmp_path, new):
    old = built(tmp_path / "old", layout := sharded("model", "safetensors"))
    *shards, index = layout
    for number, name in enumerate(shards):
        save_file(layout[name], old / name, {"format": "pt", "part": str(number)})
    (old / index).write_text(json.dumps({"licence": "MIT", **json.loads(layout[index])}))
    pthrs.rewrite(old, new, dtype="fp16")
    assert json.loads((new / index).read_text())["licence"] == "MIT"
    assert [pthrs.open(new / name).metadata["part"] for name in shards] == ["0", "1"]


def test_merged_ranks_keep_the_files_beside_them(tmp_path, new):
    source = fixtures.FOLDER / "ranks/llama3"
    pthrs.rewrite(source, new)
    assert files(new) == ["consolidated.00.pth", "params.json"]
    fixtures.assert_same(pthrs.load(new), pthrs.load(source))


def test_deepspeeds_files_are_kept_for_their_optimizer(tmp_path, new):
    old = built(
        shutil.copytree(fixtures.FOLDER / "ranks/zero2_bf16", tmp_path / "old"), {"a.json": "1"}
    )
    pthrs.rewrite(old, new, format="safetensors")
    assert files(new) == sorted([*files(old), "model.safetensors"])
    np.testing.assert_equal(load_file(new / "model.safetensors"), pthrs.load(old))


@pytest.mark.parametrize("in_place", [False, True])
def test_a_folder_may_have_more_parts_than_the_process_has_descriptors(tmp_path, new, in_place):
    old = built(tmp_path / "old", {f"{n}/model.safetensors": {"w": np.ones(1)} for n in range(70)})
    script = """
        import resource
        resource.setrlimit(resource.RLIMIT_NOFILE, (48, 48))
        pthrs.rewrite(sys.argv[1], sys.argv[2], dtype="fp16", overwrite=True)
    """
    serving.run(script, old, new := old if in_place else new)
    assert list(dtypes(new).values()) == [{"float16"}] * 70


def test_a_link_out_of_the_folder_is_not_copied_through(old, new, tmp_path):
    (tmp_path / "private.txt").write_text("made-up private text")
    (old / "unet/LICENSE").symlink_to(tmp_path / "private.txt")
    with pytest.raises(pthrs.UnsupportedError, match=r"'unet/LICENSE'.*drop=.*cp -"):
        pthrs.rewrite(old, new)
    assert not new.exists()
    pthrs.rewrite(old, new, drop="unet/LICENSE")
    assert files(new) == files(PIPELINE)


VARIANTS = {
    "a/config.json": CONFIG,
    **{f"a/model{tag}.safetensors": TENSORS for tag in ("", ".fp32", ".ema")},
    "b/model.safetensors": TENSORS,
}


def test_variants_are_rewritten_alike_but_a_name_keeps_its_precision(tmp_path, new):
    pthrs.rewrite(built(tmp_path / "old", VARIANTS), new, dtype="fp16", drop="a.bias")
    assert [path for path, own in dtypes(new).items() if own != {"float16"}] == [
        "a/model.fp32.safetensors"
    ]
    assert not any("a.bias" in load_file(path) for path in new.rglob("*.safetensors"))


def test_a_variant_that_is_asked_for(tmp_path, new):
    old = built(tmp_path / "old", VARIANTS)
    with pytest.raises(KeyError, match=r"no variant 'emma'.*'ema'"):
        pthrs.rewrite(old, new, variant="emma")
    pthrs.rewrite(old, new, variant="fp32", dtype="fp16")
    assert dtypes(new) == {
        "a/model.fp32.safetensors": {"float16"},
        "b/model.safetensors": {"float16"},
    }
    assert "float16" in (new / "a/config.json").read_text()
    pthrs.rewrite(old, old, variant="ema", dtype="fp16", overwrite=True)
    assert files(old) == files(VARIANTS)
    assert dtypes(old)["a/model.safetensors"] == {"float32"}
    assert (old / "a/config.json").read_text() == CONFIG


def test_patterns_need_match_only_somewhere(tmp_path, new):
    layout = {"a/model.safetensors": TENSORS, "b/model.safetensors": {"c": np.ones(2, "f4")}}
    old = built(tmp_path / "old", layout)
    pthrs.rewrite(old, new, drop="a", dtype={"c": "fp16"})
    assert list(load_file(new / "a/model.safetensors")) == ["b.weight"]
    assert dtypes(new) == {"a/model.safetensors": {"float32"}, "b/model.safetensors": {"float16"}}
    with pytest.raises(KeyError, match=r"'a\.bais'.*'a\.bias'"):
        pthrs.rewrite(old, tmp_path / "other", drop=["c", "a.bais"])
    with pytest.raises(ValueError, match="leaves none of its tensors"):
        pthrs.rewrite(old, tmp_path / "other", drop="c")


def test_a_dtype_pattern_may_start_with_a_subfolder(old, new):
    pthrs.rewrite(
        old, new, format="safetensors", dtype={"vae/*": "stored", "unet/a.*": "fp32", "*": "fp16"}
    )
    assert list(dtypes(new).values()) == [{"float16"}, {"float16", "float32"}, {"float32"}]


TRAINER = {
    f"{below}{name}": content
    for below in ("", "checkpoint-5/")
    for name, content in {
        "model.safetensors": TENSORS,
        "optimizer.pt": TENSORS,
        "rng_state.pth": TENSORS,
    }.items()
}


@pytest.mark.parametrize("in_place", [False, True])
def test_a_trainers_state_and_earlier_checkpoints_stay_as_they_are(in_place, tmp_path, new):
    before = contents(old := built(tmp_path / "old", TRAINER))
    pthrs.rewrite(old, new := old if in_place else new, dtype="fp16", overwrite=True)
    changed = [path for path, data in contents(new).items() if data != before[path]]
    assert changed == ["model.safetensors"]


def test_plain_covers_every_pickle(tmp_path, new):
    arguments = forge.checkpoint(forge.Call("argparse.Namespace", state={"lr": 0.5}))
    paths = ["training_args.bin", "checkpoint-5/training_args.bin", "extra/settings"]
    old = built(tmp_path / "old", TRAINER | dict.fromkeys(paths, arguments))
    with warns(pthrs.CheckpointWarning, match="argparse.Namespace"):
        pthrs.rewrite(old, new, plain=True)
    assert files(new) == files(old)
    assert [pthrs.load_object(new / path) for path in paths] == [{"lr": 0.5}] * 3
    assert pthrs.check(new).ok


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize(
    ("drop", "gone"),
    [
        ("optimizer.pt", ["optimizer.pt"]),
        ("*.pt", ["checkpoint-5/optimizer.pt", "optimizer.pt"]),
        ("./*.pt", ["checkpoint-5/optimizer.pt", "optimizer.pt"]),
        ("checkpoint-*/", ["checkpoint-5", *(path for path in files(TRAINER) if "/" in path)]),
    ],
)
def test_files_can_be_dropped(drop, gone, in_place, tmp_path, new):
    before = contents(old := built(tmp_path / "old", TRAINER))
    pthrs.rewrite(old, new := old if in_place else new, drop=drop, overwrite=True)
    assert [path for path in before if not (new / path).exists()] == gone


def test_a_pattern_that_matches_tensors_takes_no_file(tmp_path):
    old = built(tmp_path / "old", layout := TRAINER | {"bias_report.txt": ""})
    pthrs.rewrite(old, old, drop="*bias*", overwrite=True)
    assert "a.bias" not in load_file(old / "model.safetensors")
    with pytest.raises(ValueError, match="leaves none of its weights"):
        pthrs.rewrite(old, old, drop="*.safetensors", overwrite=True)
    assert files(old) == files(layout)


def test_other_checkpoints_are_copied_with_a_warning(old, new):
    built(old, {"all-in-one.ckpt": TENSORS, "tokenizer/table.bin": "not weights"})
    with warns(pthrs.CheckpointWarning, match=r": 'all-in-one.ckpt' will stay unchanged"):
        pthrs.rewrite(old, new, dtype="fp16")
    assert (new / "all-in-one.ckpt").read_bytes() == folders.saved(TENSORS)


def test_a_folders_only_checkpoint_keeps_its_name_and_its_neighbours(tmp_path, new):
    old = built(tmp_path / "old", layout := {"params.json": "{}", "net.safetensors": TENSORS})
    pthrs.rewrite(old, new, dtype="fp16")
    assert (files(new), dtypes(new)) == (files(layout), {"net.safetensors": {"float16"}})


def test_a_cache_of_links_becomes_files_and_is_never_written_through(old, new, tmp_path):
    blobs = tmp_path / "blobs"
    blobs.mkdir()
    (tmp_path / "snapshots").mkdir()
    old = old.rename(tmp_path / "snapshots/0123abc")
    for number, path in enumerate(files(old)):
        (old / path).rename(blobs / str(number))
        (old / path).symlink_to(os.path.relpath(blobs / str(number), (old / path).parent))
    before = contents(blobs)
    for place in (new, old):
        pthrs.rewrite(old, place, dtype="fp16", format="safetensors", overwrite=True)
        assert_halved_pipeline(place)
    assert not any(path.is_symlink() for path in new.rglob("*"))
    assert contents(blobs) == before


def test_links_to_folders_stay_links(old, new, tmp_path):
    (old / "vae").rename(tmp_path / "shared")
    (old / "vae").symlink_to("../shared")
    (old / "unet/latest").symlink_to(old / "text_encoder")
    with warns(pthrs.CheckpointWarning, match=": 'vae' will stay links"):
        pthrs.rewrite(old, new := new / "deeper", dtype="fp16")
    assert (new / "vae").resolve() == tmp_path / "shared"
    assert (new / "unet/latest").resolve() == new / "text_encoder"


def test_what_is_not_copied_is_named(old, new):
    built(old, {".git/HEAD": "", ".gitattributes": ""})
    (old / "broken").symlink_to("nowhere")
    os.mkfifo(old / "pipe")
    with warns(pthrs.CheckpointWarning, match=r"left out '.git', 'broken', 'pipe'"):
        pthrs.rewrite(old, new)
    assert files(new) == [".gitattributes", *files(PIPELINE)]


def test_a_broken_link_to_weights_is_an_error(old, new):
    (old / "unet/diffusion_pytorch_model.safetensors").symlink_to("nowhere")
    with pytest.raises(pthrs.CheckpointError, match=r"diffusion_pytorch_model.safetensors"):
        pthrs.rewrite(old, new)


def test_permissions_are_kept(old, new):
    modes = {"model_index.json": 0o755, "text_encoder/config.json": 0o640, HALVED[2]: 0o600}
    for path, mode in modes.items():
        (old / path).chmod(mode)
    pthrs.rewrite(old, new, dtype="fp16")
    assert {path: (new / path).stat().st_mode & 0o777 for path in modes} == modes


def test_a_run_with_only_checkpoints_has_each_rewritten(tmp_path):
    steps = ("checkpoint-2", "checkpoint-4")
    layout = {f"{step}/model.safetensors": TENSORS for step in steps}
    layout |= {f"{step}/config.json": CONFIG for step in steps}
    layout |= {f"{step}/optimizer.pt": TENSORS for step in steps}
    pthrs.rewrite(built(tmp_path / "run", layout), tmp_path / "new", dtype="fp16")
    for step in steps:
        weights = load_file(tmp_path / "new" / step / "model.safetensors")
        np.testing.assert_equal(weights, {name: a.astype("f2") for name, a in TENSORS.items()})
        optimizer = f"{step}/optimizer.pt"
        assert contents(tmp_path / "new")[optimizer] == contents(tmp_path / "run")[optimizer]


def test_plain_covers_pickles_that_are_no_weights(tmp_path, new):
    pickled = pickle.dumps(argparse.Namespace(lr=0.5))
    paths = ["settings.pkl", "scaler.joblib", ".hidden"]
    old = built(tmp_path / "old", {"model.safetensors": TENSORS} | dict.fromkeys(paths, pickled))
    (old / "log.pkl.gz").write_bytes(gzip.compress(pickled))
    with warns(pthrs.CheckpointWarning, match="argparse.Namespace"):
        with pytest.raises(pthrs.UnsupportedError, match=r"log\.pkl\.gz.*drop="):
            pthrs.rewrite(old, new, plain=True)
        pthrs.rewrite(old, new, plain=True, drop="log.pkl.gz")
    assert [pickle.loads((new / path).read_bytes()) for path in paths] == [{"lr": 0.5}] * 3


@pytest.mark.parametrize("write", [pthrs.convert, pthrs.rewrite])
@pytest.mark.parametrize("subfolder", ["", "inner/"])
def test_a_shards_other_values_are_not_lost_in_place(tmp_path, write, subfolder):
    shard = "pytorch_model-00001-of-00001.bin"
    layout = {
        shard: forge.checkpoint({"w": forge.tensor([1]), "_extra_state": {"amax": 7.5}}),
        "pytorch_model.bin.index.json": json.dumps({"weight_map": {"w": shard}}),
    }
    folder = built(tmp_path / "old" / subfolder, layout)
    with pytest.raises(pthrs.UnsupportedError, match=r"would lose.*_extra_state"):
        write(folder, f"{folder}/", overwrite=True)
    shutil.make_archive(tmp_path / "old", "zip", tmp_path / "old")
    for source in ("old", "old.zip"):
        with warns(pthrs.CheckpointWarning, match="no place for.*_extra_state"):
            pthrs.rewrite(tmp_path / source, f"{tmp_path}/new/", overwrite=True)


def test_a_destination_that_holds_the_sources_only_weights_is_refused(tmp_path):
    built(tmp_path, {"inner/model.safetensors": TENSORS})
    with pytest.raises(pthrs.UnsupportedError, match="weights are in the destination"):
        pthrs.rewrite(tmp_path, tmp_path / "inner", overwrite=True)


def test_an_archives_shards_keep_their_metadata(tmp_path, new):
    pthrs.save(TENSORS, tmp_path / "old", policy=pthrs.MaxShardSize(1400), metadata={"by": "me"})
    pthrs.rewrite(shutil.make_archive(tmp_path / "old", "zip", tmp_path / "old"), new)
    assert contents(new) == contents(tmp_path / "old")
