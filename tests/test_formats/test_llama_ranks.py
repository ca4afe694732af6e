"""Meta's `consolidated.NN.pth`, forged."""

import numpy as np
import pytest

import pthrs
from support import forge, ranks
from support.fixtures import assert_same

pytestmark = pytest.mark.usefixtures("backend")


def file(rank):
    return f"consolidated.{rank:02}.pth"


def refuses(folder, files, match, **options):
    with pytest.raises(pthrs.CorruptCheckpointError, match=match):
        pthrs.open(ranks.write(folder, files, **options))


@pytest.mark.parametrize(("count", "kv_heads", "axis"), [(2, 4, 1), (4, 2, 0), (4, 1, 1)])
def test_names_decide_how_weights_are_joined(tmp_path, count, kv_heads, axis):
    model, files = ranks.llama(count, kv_heads, axis)
    with pthrs.open(ranks.write(tmp_path, files)) as checkpoint:
        assert checkpoint.format == "llama"
        assert_same(checkpoint.load(), model)


@pytest.mark.parametrize(("count", "gone"), [(2, 0), (2, 1), (4, 1), (4, 3)])
def test_dim_shows_a_missing_rank(tmp_path, count, gone):
    del (files := ranks.llama(count)[1])[file(gone)]
    refuses(tmp_path, files, f"rank {gone} is missing.*{file(gone)}")


@pytest.mark.parametrize(
    ("params", "cause"),
    [
        (None, "missing"),
        (b"{}", "no valid dim"),
        (b'{"dim": true, "n_heads": 4}', "no valid dim"),
        (b'{"dim": 16, "n_heads": 4}', "no rank's part"),
        (b'{"dim": 8, "n_heads": 4, "n_kv_heads": 2}', "does not fit"),
    ],
)
def test_the_params_must_be_the_models(tmp_path, params, cause):
    del (files := ranks.llama(2)[1])["params.json"]
    files |= {"params.json": params} if params else {}
    refuses(tmp_path, files, f"params.json.*{cause}|{cause}.*params.json")


@pytest.mark.parametrize("named", [True, False])
def test_a_repeated_rank_is_named(tmp_path, named):
    files = ranks.contents(ranks.llama(2)[1], named)
    refuses(tmp_path, files | {file(1): files[file(0)]}, f"{file(1)}.*repeated|repeated.*{file(1)}")


@pytest.mark.parametrize("rank", [1, 2])
def test_a_rank_of_another_cut_is_named(tmp_path, rank):
    files = ranks.llama(2)[1] | {file(rank): ranks.llama(4)[1][file(rank)]}
    refuses(tmp_path, files, f"{file(rank)}.*another run")


@pytest.mark.parametrize(
    ("name", "shape"), [("vision.proj", (2, 2)), ("output.bias", (6,)), ("output.scale", (6,))]
)
def test_a_weight_of_no_known_rule_is_refused(tmp_path, name, shape):
    model, files = ranks.llama(2)
    for rank in range(2):
        files[file(rank)][name] = forge.tensor(np.zeros(shape, np.float32))
    with pytest.raises(pthrs.UnsupportedError, match=f"{name}.*{file(0)}.*how"):
        pthrs.load(ranks.write(tmp_path, files))
    assert_same(pthrs.load(tmp_path, exclude=name), model)


def test_only_a_part_warns_when_opened_alone(tmp_path):
    (warned,) = ranks.loaded(ranks.write(tmp_path / "a", ranks.llama(2)[1]) / file(1))[1]
    assert "one rank's part" in warned
    assert warned.endswith(repr(str(tmp_path / "a")))
    assert ranks.loaded(ranks.write(tmp_path / "b", ranks.llama(1)[1]) / file(0))[1] == []


@pytest.mark.parametrize("name", ["output.weight", "tok_embeddings.weight"])
def test_a_matrix_that_every_rank_holds_whole_is_not_doubled(tmp_path, name):
    model, files = ranks.llama(2)
    files[file(0)][name] = files[file(1)][name] = forge.tensor(model.pop(name))
    with pytest.raises(pthrs.UnsupportedError, match=f"{name}.*every rank holds the same"):
        pthrs.load(ranks.write(tmp_path, files))
    assert_same(pthrs.load(tmp_path, exclude=name), model)


def test_a_rank_saved_again_under_anothers_name_does_not_load(tmp_path):
    files = ranks.llama(2)[1]
    with pytest.raises(pthrs.UnsupportedError, match="a rank is repeated"):
        pthrs.load(ranks.write(tmp_path, files | {file(1): files[file(0)]}))


def test_the_structure_has_the_values_that_are_no_tensors(tmp_path):
    model, files = ranks.llama(2)
    files[file(0)]["step"] = 5
    assert_same(pthrs.load(ranks.write(tmp_path, files)), model)
    np.testing.assert_equal(pthrs.load_object(tmp_path), model | {"step": 5})
