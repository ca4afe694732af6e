"""Which set of ranks' files a folder gives: the same on disk, in an archive and at a URL."""

import pytest

import pthrs
from support import folders, ranks
from support.fixtures import assert_same
from support.folders import under

pytestmark = pytest.mark.usefixtures("backend")

A = ranks.numbers(w=(5, 4))
B = {"w": -A["w"]}


def zero(model, stage=3):
    return ranks.contents(ranks.zero(stage, 2, [model]))


def verl(model, what="model"):
    files = ranks.dtensors(model, (2,))
    return ranks.contents({name.replace("model", what): saved for name, saved in files.items()})


def gives(sources, model, *warned_of, **keywords):
    for source in sources:
        arrays, warned = ranks.loaded(source, **keywords)
        assert_same(arrays, model)
        assert len(warned) == bool(warned_of), warned
        assert all(name in warned[0] for name in warned_of)


SAVES = under("global_step9/", zero(A)) | under("global_step10/", zero(B))
VERL = verl(A) | verl(B, "optim") | verl(B, "extra_state")


@pytest.mark.parametrize("stage", [2, 3])
def test_a_tag_is_read(everywhere, stage):
    gives(everywhere(zero(A, stage), unlisted=True), A)


def test_latest_chooses_the_tag(everywhere):
    files = SAVES | {"latest": b"global_step9\n", "zero_to_fp32.py": b"import torch"}
    gives(everywhere(files, unlisted=True), A)


def test_latest_may_lie_in_a_subfolder(everywhere):
    gives(everywhere(under("run/", SAVES | {"latest": b"global_step9"})), A)


def test_member_overrules_latest(everywhere):
    sources = everywhere(SAVES | {"latest": b"gone"}, unlisted=True)
    gives(sources, B, member="global_step10")


@pytest.mark.parametrize(
    ("latest", "cause"),
    [({}, "subfolders"), ({"latest": b"../a"}, "subfolders"), ({"latest": b"gone"}, "'gone/'")],
)
def test_no_tag_is_guessed(everywhere, latest, cause):
    for source in everywhere(SAVES | latest):
        with pytest.raises(pthrs.CheckpointError, match=cause):
            pthrs.open(source)


def test_verls_model_is_the_default(everywhere):
    gives(everywhere(VERL), A)


def test_a_pattern_picks_another_set(everywhere):
    gives(everywhere(under("actor/", VERL)), B, member="actor/optim_*")


def test_a_pattern_counts_ranks_where_there_is_no_listing(everywhere):
    gives(everywhere(VERL, unlisted=True), B, member="optim_world_size_2_rank_*.pt")


def test_a_pattern_must_name_one_set(tmp_path):
    with pytest.raises(pthrs.CheckpointError, match="several sets"):
        pthrs.open(ranks.write(tmp_path, VERL), member="*.pt")
    with pytest.raises(KeyError, match="no member"):
        pthrs.open(tmp_path, member="critic_*")


def test_other_weights_beside_the_ranks_are_warned_of(everywhere):
    files = VERL | verl(B, "ema") | {"huggingface/pytorch_model.bin": folders.saved(B)}
    gives(everywhere(files), A, "ema_world_size_2_rank_0.pt", "huggingface/")


def test_llamas_ranks_are_read(everywhere):
    model, files = ranks.llama(4)
    gives(everywhere(ranks.contents(files), unlisted=True), model)


def test_a_librarys_model_comes_before_ranks(everywhere):
    files = SAVES | {"latest": b"global_step10", "pytorch_model.bin": folders.saved(A)}
    gives(everywhere(files), A)


@pytest.mark.parametrize(
    "name", ["consolidated.00.pth", "mp_rank_00_model_states.pt", "mp_rank_00/model_optim_rng.pt"]
)
def test_a_lone_file_is_read_as_any_other(tmp_path, name):
    with pthrs.open(ranks.write(tmp_path, {name: folders.saved(A)})) as checkpoint:
        assert_same(checkpoint.load(), A)
        assert (checkpoint.format, checkpoint.files) == ("huggingface", (name,))


def test_megatron_is_refused_with_its_files(everywhere):
    names = [f"iter_0000100/mp_rank_0{rank}/model_optim_rng.pt" for rank in range(2)]
    for source in everywhere(dict.fromkeys(names, folders.saved(A))):
        with pytest.raises(pthrs.UnsupportedError, match=f"Megatron.*{names[0]}.*{names[1]}"):
            pthrs.open(source)
