"""Which weights a folder gives: the same on disk, in an archive and at a URL."""

import json
import pickle
import warnings

import numpy as np
import pytest
import safetensors.numpy

import pthrs
from support import cli, fixtures, folders, forge
from support.fixtures import assert_same
from support.folders import on_disk, under

pytestmark = pytest.mark.usefixtures("backend")

A, B = {"w": np.arange(6, dtype="float32")}, {"w": np.array([7, 8])}
TRAINER = ["training_args.bin", "optimizer.pt", "scheduler.pt", "rng_state_1.pth", "config.json"]


def content(name, arrays):
    """The files that a name stands for: an index comes with its shard."""
    if ".index." in name:
        folder, slash, own = name.rpartition("/")
        shard = own.replace(".index", "-00001-of-00001").removesuffix(".json") + ".part"
        index = json.dumps({"weight_map": {"w": shard}}).encode()
        return {name: index} | content(folder + slash + shard, arrays)
    if name.endswith(".json"):
        return {name: b"{}"}
    if name.endswith(".pkl"):
        return {name: forge.dumps([1])}
    return {name: safetensors.numpy.save(arrays) if "safet" in name else folders.saved(arrays)}


def files(chosen, *others):
    """`A` in the chosen file, and `B` in the others."""
    return {k: v for name in others for k, v in content(name, B).items()} | content(chosen, A)


def loaded(source, **keywords):
    """The tensors, the files chosen, and the warnings' text."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", pthrs.CheckpointWarning)
        with pthrs.open(source, **keywords) as checkpoint:
            return checkpoint.load(), checkpoint.files, [str(w.message) for w in caught]


@pytest.mark.parametrize(
    ("chosen", "others"),
    [
        ("model.safetensors", [*TRAINER, "checkpoint-5/model.safetensors", ".pthrs-1.bin"]),
        ("pytorch_model.bin", [*TRAINER, "pytorch_model_fsdp.bin", "original/a.safetensors"]),
        ("model.safetensors", ["pytorch_model.bin.index.json", "model.fp16.safetensors"]),
        ("model.safetensors.index.json", ["pytorch_model.bin", "1_Pooling/config.json"]),
        ("model.safetensors", ["data.pkl", "set/data.pkl"]),
        ("diffusion_pytorch_model.fp16.safetensors", ["diffusion_pytorch_model.fp16.bin"]),
        ("model.safetensors.index.fp16.json", ["pytorch_model.fp16-00001-of-00001.bin"]),
        ("model.safetensors", ["model.non_ema.safetensors", "pytorch_model.bf16.bin"]),
        ("model.safetensors", ["rust_model.ot", "tf_model.h5", "original/consolidated.00.pth"]),
        ("model.safetensors", ["onnx/a.bin", "openvino/openvino_model.bin", "coreml/a/weight.bin"]),
        ("model.safetensors", ["random_states_0.pkl", "sampler_1.bin", "state/optimizer.pt"]),
        ("model.fp16.safetensors", [*TRAINER, "sampler.bin", "checkpoint-5/model.safetensors"]),
        ("adapter_model.bin", TRAINER),
    ],
)
def test_the_names_of_a_library_are_chosen_in_silence(everywhere, chosen, others):
    for source in everywhere(files(chosen, *others), unlisted=True):
        arrays, read, warned = loaded(source)
        assert_same(arrays, A)
        assert (read, warned) == (tuple(content(chosen, A)), [])


@pytest.mark.parametrize(
    ("chosen", "others"),
    [
        ("run/checkpoint-5/model.safetensors", ["__MACOSX/run/a.bin", "data.pkl"]),
        ("lora.safetensors", [*TRAINER, "data.pkl"]),
        ("best.pt", ["._best.pt", "@eaDir/best.pt", "policy.optimizer.pth", "sampler.bin"]),
        ("best.pt", ["optimizer.pt"]),
        ("best.pt", [".cache/x.pt", "a/.b/c/x.pt", "optimizer/0.pt"]),
        ("run/best.pth.tar", ["run/optimizer.pth.tar"]),
        ("weights", ["optimizer.pt", "config.json"]),
    ],
)
def test_lone_weights_may_have_any_name_and_place(everywhere, chosen, others):
    for source in everywhere(files(chosen, *others)):
        arrays, read, warned = loaded(source)
        assert_same(arrays, A)
        assert (read, warned) == ((chosen,), [])


@pytest.mark.parametrize(
    ("chosen", "other", "named"),
    [
        ("model.safetensors.index.json", "mtp.safetensors", None),
        ("model.safetensors", "model.safetensors.index.json", None),
        ("diffusion_pytorch_model.bin.index.json", "diffusion_pytorch_model.bin", None),
        ("model.safetensors", "adapter_model.safetensors", None),
        ("model.safetensors", "mm_projector.bin", None),
        ("pytorch_model.bin", "2_Dense/pytorch_model.bin", "2_Dense/"),
        ("model.safetensors", "2_Asym/query/model.safetensors", "2_Asym/query/"),
        ("vae/model.safetensors", "norm_stats.pt", None),
        ("a/model.safetensors", "b/c/model.safetensors", "b/c/"),
        ("model.safetensors.index.json", "model.mtp.safetensors", None),
        ("model.safetensors", "model.ckpt", None),
        ("model.safetensors", "sampler_head.safetensors", None),
        ("model.safetensors", "vae/model.pt", None),
        ("model.safetensors", "speech/encoder/weights.bin", None),
        ("model.safetensors", "head.weights", None),
        ("a/model.safetensors", "b/c/d/head", None),
        ("a/model.safetensors", "head", None),
    ],
)
def test_weights_left_out_are_named_and_can_be_asked_for(everywhere, chosen, other, named):
    unrelated = {"vocabulary.bin": b"no weights"} if chosen.startswith("model") else {}
    unrelated |= {"notes": b"no weights", "data/a.pkl": forge.dumps([1])}
    for source in everywhere(files(chosen, other) | unrelated):
        arrays, _, (warning,) = loaded(source)
        assert_same(arrays, A)
        assert f"weights in {named or other!r}; pass one as member=" in warning
        assert_same(pthrs.load(source, member=named or other), B)


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("G.pth", "D.weights"),
        ("G.pth", "D.pth.tar"),
        ("a.pt", "b.safetensors"),
        ("a.safetensors", "b/c.pt"),
        ("a.safetensors.index.json", "b.bin"),
        ("norm_stats.pt", "lightning_logs/version_0/checkpoints/epoch=3.ckpt"),
        ("lora.safetensors", "checkpoint-5/lora.safetensors"),
        ("final.safetensors", "checkpoint-1/model.safetensors"),
    ],
)
def test_a_rival_at_any_depth_is_an_error_that_lists_the_sets(everywhere, one, other):
    for source in everywhere(files(one, other) | {"data/tokens.bin": b"no weights"}):
        with pytest.raises(pthrs.CheckpointError, match=r"2 checkpoints.*member=") as caught:
            pthrs.open(source)
        assert repr(one) in str(caught.value)
        assert repr(other) in str(caught.value)
        assert sorted(pthrs.members(source)) == sorted([one, other])
        assert_same(pthrs.load(source, member=one), A)
        assert_same(pthrs.load(source, member=other), B)


@pytest.mark.parametrize("model", ["model.ckpt", "model.pt", "best.pth.tar"])
@pytest.mark.parametrize("variant", ["vae", "ema"])
def test_a_variant_does_not_pass_for_the_checkpoint_beside_it(tmp_path, model, variant):
    entries = files(model, other := f"model.{variant}.safetensors")
    for source in (on_disk(entries, tmp_path), forge.zipped(entries)):
        with pytest.raises(pthrs.CheckpointError, match=f"ambiguous.*{other}"):
            pthrs.open(source)
    with pytest.warns(pthrs.CheckpointWarning, match=f"weights in '{model}';"):
        assert_same(pthrs.load(tmp_path, variant=variant), B)


def test_a_pth_tar_makes_its_subfolder_a_rival(everywhere):
    for source in everywhere(files("a/G.pth", "b/D.pth.tar")):
        with pytest.raises(pthrs.CheckpointError, match=r"member=.*'b/"):
            pthrs.open(source)


@pytest.mark.parametrize("chosen", ["model.safetensors", "vae/model.safetensors"])
@pytest.mark.parametrize("linked", ["model.safetensors", "deeper/weights.bin"])
def test_links_that_lead_to_other_weights_are_named(tmp_path, chosen, linked):
    folder = on_disk(files(chosen), tmp_path / "model")
    targets = {
        "unet": on_disk(content(linked, B), tmp_path / "other"),
        "data": on_disk({"tokens.bin": b"no weights"}, tmp_path / "data"),
        "latest": on_disk(content(linked, B), tmp_path / "checkpoint-5"),
        "same": (folder / chosen).parent,
        "alias": folder / chosen,
        "up": tmp_path,
        "loop": folder / "loop",
    }
    for name, target in targets.items():
        (folder / name).symlink_to(target, target_is_directory=True)
    arrays, _, (warning,) = loaded(folder)
    assert_same(arrays, A)
    assert warning.endswith("the weights behind 'unet'; open a link to a folder by its own path")
    assert_same(pthrs.load(folder / "unet"), B)


def test_a_shard_that_the_index_omits_is_noticed_with_no_listing(everywhere, tmp_path):
    first, second = (f"model-0000{n}-of-00002.safetensors" for n in (1, 2))
    index = {"model.safetensors.index.json": json.dumps({"weight_map": {"w": first}}).encode()}
    sources = everywhere(files(first, second) | index, unlisted=True)
    for source in (*sources, tmp_path / "model.safetensors.index.json"):
        with pytest.warns(pthrs.CheckpointWarning, match=f"weights in '{second}';"):
            assert_same(pthrs.load(source), A)


def test_a_config_may_name_the_weights(everywhere):
    config = {"config.json": b'{"transformers_weights": "new.safetensors"}'}
    for source in everywhere(files("new.safetensors", "model.safetensors") | config):
        with pytest.warns(pthrs.CheckpointWarning, match="weights in 'model.safetensors'"):
            assert_same(pthrs.load(source), A)


@pytest.mark.parametrize(
    ("chosen", "plain"),
    [
        ("model.ema.safetensors", "model.safetensors"),
        ("pytorch_model.bin.index.ema.json", "model.safetensors"),
        ("diffusion_pytorch_model.safetensors.ema.index.json", "diffusion_pytorch_model.bin"),
    ],
)
def test_a_variant(everywhere, chosen, plain):
    for source in everywhere(files(chosen, plain), unlisted=True):
        assert_same(pthrs.load(source, variant="ema"), A)
        assert_same(pthrs.load_object(source), B)
        with pytest.raises(KeyError, match="no variant 'bf16'"):
            pthrs.load(source, variant="bf16")


def test_a_variant_is_never_ignored(tmp_path):
    on_disk(files("model.fp16.safetensors", "model.bf16.safetensors"), tmp_path)
    with pytest.raises(pthrs.CheckpointError, match=r"variant=.*bf16.*fp16"):
        pthrs.open(tmp_path)
    with pytest.raises(KeyError, match=r"no variant 'fp15'.*'fp16'"):
        pthrs.open(tmp_path, variant="fp15")
    assert_same(pthrs.load(tmp_path / "model.fp16.safetensors", variant="fp16"), A)
    for source in (tmp_path / "model.bf16.safetensors", folders.FOLDER / "dcp"):
        with pytest.raises(KeyError, match="no variant 'fp16'"):
            pthrs.open(source, variant="fp16")
    with pytest.raises(TypeError, match="variant must be a str"):
        pthrs.open(tmp_path, variant=16)


def test_a_pipeline_lists_its_components(everywhere):
    unet, vae = "unet/diffusion_pytorch_model.fp16.safetensors", "vae/diffusion_pytorch_model.bin"
    entries = files(unet, unet.replace(".fp16", ""), vae, "lora.safetensors", "model_index.json")
    for source in everywhere(entries):
        with pytest.raises(pthrs.NotACheckpointError, match=r"member=.*'unet/', 'vae/'$"):
            pthrs.open(source)
        with pytest.raises(KeyError, match="no member 'unte'"):
            pthrs.open(source, member="unte")
    for source in everywhere(entries, unlisted=True):
        assert loaded(source, member="unet", variant="fp16")[1:] == ((unet,), [])
        assert_same(pthrs.load(source, member=unet), A)
        assert_same(pthrs.load(source, member="vae/"), B)


@pytest.mark.parametrize("member", ["../outside", "ABSOLUTE", "", "a\0"])
def test_a_member_is_inside_the_folder(tmp_path, member):
    on_disk(files("outside", "model/model.safetensors"), tmp_path)
    with pytest.raises(KeyError, match="no member"):
        pthrs.open(tmp_path / "model", member=member.replace("ABSOLUTE", f"{tmp_path}/outside"))


def test_a_search_that_is_cut_short_chooses_nothing(tmp_path):
    entries = {f"{n}/notes": b"" for n in range(300)}
    entries |= files("0/model.safetensors", "z/model.safetensors")
    with pytest.raises(pthrs.NotACheckpointError, match="subfolders"):
        pthrs.open(forge.zipped(entries))


@pytest.mark.parametrize("name", folders.FORMATS)
def test_an_archive_of_any_folder(name, tmp_path):
    entries = {file.name: file.read_bytes() for file in (folders.FOLDER / name).iterdir()}
    packed = {"model_config.yaml": b"a: 1"} | under("model_weights/", entries)
    for data in (forge.tarred(packed), forge.zipped(packed), forge.zipped(packed, deflate=True)):
        (path := tmp_path / "model.nemo").write_bytes(data)
        with pthrs.open(path, root="auto") as checkpoint:
            assert checkpoint.format == folders.FORMATS[name]
            assert sorted(checkpoint.files) == sorted(under("model_weights/", entries))
            folders.assert_is_model(checkpoint.load(mmap=True))
            checkpoint.verify()
            with pickle.loads(pickle.dumps(checkpoint)) as copy:
                folders.assert_is_model(dict(copy.stream()))


@pytest.mark.parametrize("deflate", [False, True])
def test_the_crc_of_a_zip_guards_each_safetensors_shard(deflate):
    index = json.dumps({"weight_map": {"w": "one", "b": "two"}}).encode()
    noise = np.random.default_rng(0).integers(256, size=4000, dtype="u1")
    shards = {"one": safetensors.numpy.save(A), "two": safetensors.numpy.save({"b": noise})}
    data = forge.zipped(shards | {"model.safetensors.index.json": index}, deflate=deflate)
    with pthrs.open(forge.flipped(data, len(data) // 2)) as checkpoint:
        assert_same(checkpoint.load(names="w"), A)
        with pytest.raises(pthrs.CorruptCheckpointError, match="'two'"):
            checkpoint.load()


def test_an_archives_torch_file_keeps_its_format():
    with pthrs.open(forge.zipped(files("pytorch_model.bin", "config.json"))) as checkpoint:
        assert checkpoint.format == "zip"


def test_the_members_of_an_unzipped_package(tmp_path):
    entries = {"p/.data/extern_modules": b"", "p/.data/version": b"6\n"}
    on_disk(entries | {f"p/m/{n}.pkl": forge.dumps(n) for n in range(2)}, tmp_path)
    assert pthrs.load_object(tmp_path, member="m/1.pkl") == 1


def test_the_commands_show_and_take_the_choice(tmp_path):
    on_disk(files("model.safetensors.index.fp16.json", "model.safetensors"), tmp_path)
    assert cli.run("ls", tmp_path).words[-1] == "read from model.safetensors"
    listed = cli.run("ls", tmp_path, "--variant", "fp16")
    assert listed.words[-1] == "read from model.safetensors.index.fp16.json and 1 more file"
    assert cli.run("ls", tmp_path, "--json").json["files"] == ["model.safetensors"]
    assert cli.run("ls", fixtures.path("tiny.pth"), "--json").json["files"] == []
    assert cli.run("diff", tmp_path, tmp_path, "--variant", "fp16").status == 0
    assert cli.run("diff", tmp_path, tmp_path, "--new-variant", "fp16").status == 1


@pytest.mark.parametrize(("first", "is_advised"), [(0, True), (1, False)])
def test_files_numbered_from_zero_may_be_ranks(tmp_path, first, is_advised):
    for number in (first, first + 1):
        pthrs.save({"w": np.ones(2)}, tmp_path / f"part{number}.pt")
    with pytest.raises(pthrs.CheckpointError, match="ambiguous") as raised:
        pthrs.load(tmp_path)
    assert ("member='part*.pt'" in str(raised.value)) == is_advised
