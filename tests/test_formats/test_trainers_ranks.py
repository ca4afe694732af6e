"""What DeepSpeed and PyTorch saved rank by rank gives the model as it was before they cut it."""

import shutil

import pytest

import pthrs
from support import trainers
from support.fixtures import assert_same
from support.trainers import SAMPLES

pytestmark = pytest.mark.usefixtures("backend")
every_sample = pytest.mark.parametrize("sample", SAMPLES.values(), ids=SAMPLES)


def test_every_saved_folder_is_tested():
    saved = {path.relative_to(trainers.FOLDER).parts[0] for path in trainers.FOLDER.rglob("*.pt*")}
    assert saved == {*SAMPLES, "zero3_no_frozen"}


@every_sample
def test_the_ranks_give_the_models_state_dict(sample):
    with sample.open() as checkpoint:
        assert checkpoint.format == sample.format
        assert_same(checkpoint.load(verify=True), sample.expected())
        checkpoint.verify()


@every_sample
def test_without_any_one_file_it_is_an_error(sample, tmp_path):
    folder = shutil.copytree(sample.path, tmp_path / "copy")
    files = [file for file in folder.rglob("*.pt*") if not file.name.startswith(("optim", "extra"))]
    assert len(files) > 1
    for file in files:
        file.rename(tmp_path / "aside")
        with pytest.raises(pthrs.CorruptCheckpointError, match="missing"):
            pthrs.open(folder, **sample.keywords)
        (tmp_path / "aside").rename(file)


@pytest.mark.parametrize("name", ["zero1", "zero2_bf16", "zero3", "zero3_bf16"])
def test_zero_keeps_ties_and_the_dtypes_of_masters_and_buffers(name):
    with SAMPLES[name].open() as checkpoint:
        tensors = checkpoint.tensors
        assert tensors["head.weight"].alias_of == "embed.weight"
        dtypes = [tensors[key].dtype for key in ("conv.weight", "norm.count", "norm.mask")]
    assert dtypes == ["float32", "int64", "bool"]


def test_frozen_weights_that_deepspeed_was_told_to_exclude_are_not_made_up():
    with pytest.warns(pthrs.CheckpointWarning, match="unused.nothing"):
        loaded = pthrs.load(trainers.FOLDER / "zero3_no_frozen")
    model = trainers.values("mixed")
    assert_same(loaded, {k: v for k, v in model.items() if not k.startswith(("frozen", "unused"))})


def test_a_pattern_gives_the_optimizers_moments():
    loaded = pthrs.load(SAMPLES["fsdp2"].path, member="optim_*")
    assert_same(loaded, trainers.values("moments"))


def test_values_beside_the_tensors_are_the_first_ranks():
    sample = SAMPLES["sharded_tensor"]
    saved = pthrs.load_object(sample.path, member=sample.keywords["member"])
    assert_same(saved.pop("model"), sample.expected())
    assert saved == {"step": 900, "rank": 0}


@pytest.mark.parametrize(
    ("name", "file"),
    [
        ("zero1", "global_step1/zero_pp_rank_1_mp_rank_00_optim_states.pt"),
        ("zero3", "global_step1/zero_pp_rank_0_mp_rank_00_model_states.pt"),
        ("zero3_bf16", "global_step1/bf16_zero_pp_rank_2_mp_rank_00_optim_states.pt"),
        ("fsdp2_tp", "model_world_size_6_rank_0.pt"),
        ("sharded_tensor", "rank1.pt"),
        ("llama2", "consolidated.00.pth"),
        ("llama3", "consolidated.03.pth"),
    ],
)
def test_one_file_warns_that_it_is_a_part(name, file):
    path = SAMPLES[name].path / file
    with pytest.warns(pthrs.CheckpointWarning, match="rank") as caught:
        pthrs.load(path)
    messages = [str(warning.message).replace(str(path), "") for warning in caught]
    assert any(path.parent.name in message for message in messages), messages
