"""A file that is only one rank's part says so, with advice that gives the whole."""

import ast
import re

import pytest

import pthrs
from support import folders, ranks
from support.fixtures import assert_same

pytestmark = pytest.mark.usefixtures("backend")

MODEL = ranks.numbers(w=(5, 4))


def named(template):
    files = ranks.dtensors(MODEL, (2,)).values()
    return {template.format(rank): saved for rank, saved in enumerate(files)}


@pytest.mark.parametrize("by_member", [False, True])
@pytest.mark.parametrize(
    "template", ["optim_world_size_2_rank_{}.pt", "rank{}_step900.pt", "run[3]-{}.pt"]
)
def test_following_the_advice_gives_the_whole(tmp_path, template, by_member):
    ranks.write(tmp_path / "save", named(template))
    file = f"save/{template.format(1)}"
    (warned,) = (
        ranks.loaded(tmp_path, member=file) if by_member else ranks.loaded(tmp_path / file)
    )[1]
    advice = re.search("open their folder ('.*') with member=('.*')$", warned)
    folder, member = map(ast.literal_eval, advice.groups())
    assert_same(pthrs.load(folder, member=member), MODEL)


@pytest.mark.parametrize(
    "names",
    [
        ["consolidated.00.pth", "consolidated.01.pth"],
        ["mp_rank_00/model_optim_rng.pt", "mp_rank_01/model_optim_rng.pt"],
        ["mp_rank_00_model_states.pt", "zero_pp_rank_0_mp_rank_01_optim_states.pt"],
    ],
)
def test_the_files_beside_it_show_that_it_is_a_part(tmp_path, names):
    ranks.write(tmp_path, {names[0]: folders.saved(MODEL)})
    assert ranks.loaded(tmp_path / names[0])[1] == []
    ranks.write(tmp_path, {names[1]: folders.saved(MODEL)})
    (warned,) = ranks.loaded(tmp_path / names[0])[1]
    assert "one rank's part" in warned
