"""`pthrs.check`, `stats` and `diff` as functions. The commands' tests check their arithmetic."""

import dataclasses
import io
import math
import pickle
import subprocess
import sys
import typing

import numpy as np
import pytest

import pthrs
from support import cli, fixtures, forge, uploads

MODEL, LAST = fixtures.path("model.pth"), fixtures.path("last.ckpt")
VALUES = fixtures.expected("model.pth")


def saved(**arrays):
    return forge.checkpoint({name: forge.tensor(array) for name, array in arrays.items()})


def test_check_takes_sources_one_by_one_or_together(backend, tmp_path):
    absent = tmp_path / "absent.pt"
    result = pthrs.check(MODEL, LAST, absent)
    assert result == pthrs.check([MODEL, LAST, absent]) == pthrs.check(iter([MODEL, LAST]), absent)
    assert [(each.source, each.ok) for each in result.results] == [
        (str(MODEL), True),
        (str(LAST), False),
        (str(absent), False),
    ]
    assert not result
    (refused,) = result.refused
    assert (refused.name, refused.verdict) == ("argparse.Namespace", "unknown")
    assert refused.places == (f"{LAST} > last/data.pkl",)
    assert [problem.place for problem in result.problems] == [str(absent)]
    (shared,) = (found for found in result.globals if found.name == "collections.OrderedDict")
    assert [place.partition(" > ")[0] for place in shared.places] == [str(MODEL), str(LAST)]
    assert pthrs.check(io.BytesIO(fixtures.data("model.pth")))


@pytest.mark.parametrize("source", [LAST, fixtures.data("last.ckpt")], ids=["path", "bytes"])
def test_check_takes_an_open_checkpoint_and_leaves_it_open(source):
    with pthrs.open(source, root="auto") as checkpoint:
        assert pthrs.check(checkpoint) == pthrs.check(source)
        assert checkpoint.load().keys() == VALUES.keys()


def test_check_sees_all_of_the_folder_that_a_checkpoint_was_opened_from(tmp_path):
    (tmp_path / "model.safetensors").write_bytes(fixtures.data("model.safetensors"))
    (tmp_path / "extra.pkl").write_bytes(uploads.PAYLOAD)
    with pthrs.open(tmp_path) as checkpoint:
        assert [found.name for found in pthrs.check(checkpoint).refused] == ["os.system"]


def test_one_pattern_is_not_taken_for_its_characters():
    assert pthrs.check(LAST, allow="argparse.*").ok
    assert not pthrs.check(LAST, allow="other.*").ok
    assert pthrs.check(LAST, LAST, allow=iter(["argparse.*"])).ok
    assert [found.verdict for found in pthrs.check(uploads.PAYLOAD, allow="*").refused] == [
        "dangerous"
    ]


@pytest.mark.parametrize("sources", [(), ([],)])
def test_checking_nothing_is_not_a_pass(sources):
    with pytest.raises(ValueError, match="at least one source"):
        pthrs.check(*sources)


def test_stats_are_in_saved_order(backend):
    seen = []
    names = ["lm_head.*", "*.bias"]
    result = pthrs.stats(LAST, root="auto", names=names, progress=lambda *pair: seen.append(pair))
    assert [each.name for each in result.tensors] == [
        *("layers.0.bias", "layers.1.bias"),
        "lm_head.weight",
    ]
    for each in result.tensors:
        array = VALUES[each.name]
        assert (each.min, each.max, each.shape) == (array.min(), array.max(), array.shape)
        assert list(each.counts) == np.histogram(array, each.edges)[0].tolist()
    assert result.finite
    assert seen[-1] == (sum(VALUES[each.name].nbytes for each in result.tensors),) * 2


def test_stats_name_what_is_not_finite():
    result = pthrs.stats(saved(a=[1.0], b=[complex(math.nan, math.nan)], c=[-math.inf]))
    assert (result.with_nan, result.with_inf, result.finite) == (("b",), ("c",), False)


@pytest.mark.parametrize(
    ("value", "statuses"), [(1.0, [0, 0, 0]), (math.nan, [1, 0, 1]), (-math.inf, [0, 1, 1])]
)
def test_the_stats_command_can_fail(tmp_path, value, statuses):
    path = cli.saved_arrays(tmp_path / "m.pt", w=[0.0, value])
    runs = [cli.run("stats", path, "--fail-on", kind) for kind in ("nan", "inf", "nonfinite")]
    assert [run.status for run in runs] == statuses
    assert cli.run("stats", path) == (0, runs[0].out, "")


def test_diff(backend):
    result = pthrs.diff(saved(a=[1.0, 2.0], b=[1], c=[0]), saved(a=[1.0, 2.5], c=[0], d=[[1]]))
    assert [(each.name, each.shape) for each in result.added] == [("d", (1, 1))]
    assert [each.name for each in result.removed] == ["b"]
    (changed,) = result.changed
    assert (changed.name, changed.changes, changed.differing) == ("a", ("values",), 1)
    assert (result.max_difference, result.unchanged, result.same) == (0.5, 1, False)
    assert result
    assert not pthrs.diff(saved(a=[2.0]), saved(a=[2.5]), atol=np.float32(0.5))


def test_an_open_checkpoint_keeps_its_root_and_stays_open(backend):
    with pthrs.open(LAST, root="state_dict") as checkpoint:
        assert pthrs.diff(checkpoint, MODEL).same
        assert len(pthrs.stats(checkpoint).tensors) == len(checkpoint.load())
        with pytest.raises(TypeError, match="open already; pass 'member'"):
            pthrs.stats(checkpoint, member="a.pt")


@pytest.mark.parametrize(
    ("keyword", "value", "error"),
    [
        ("atol", -1, ValueError),
        ("rtol", math.nan, ValueError),
        ("atol", "1e-3", TypeError),
        ("values", "no", ValueError),
    ],
)
def test_a_bad_keyword_of_diff(keyword, value, error):
    with pytest.raises(error, match=keyword):
        pthrs.diff(MODEL, MODEL, **{keyword: value})


def test_results_are_frozen_and_pickle_by_public_paths():
    code = f"""
import pickle, sys, pthrs
old, new = {str(LAST)!r}, {saved(**{"embed.weight": [1]})!r}
results = pthrs.check(old, "absent"), pthrs.stats(old), pthrs.diff(old, new, values=True)
sys.stdout.buffer.write(pickle.dumps(results))
"""
    pickled = subprocess.check_output([sys.executable, "-c", code])
    assert b"pthrs._" not in pickled
    results = pickle.loads(pickled)
    assert results[:2] == (pthrs.check(LAST, "absent"), pthrs.stats(LAST))
    assert results[2].values[0] == pthrs.DiffResult.Value(
        name="epoch", change="removed", old=3, new=None
    )
    for result in (*results, results[0].results[0]):
        field = next(iter(typing.get_type_hints(type(result))))
        with pytest.raises(dataclasses.FrozenInstanceError):
            setattr(result, field, None)
