"""What earlier releases wrote and pickled still opens, and new pickles name only public paths."""

import inspect
import pickle
import pickletools
import warnings

import numpy as np
import pytest

import pthrs
from support import fixtures

FOLDER = fixtures.FOLDER / "released"
RELEASES = ["b2f4074", "4a4c1b1"]
ARRAYS = {"a": np.arange(600, dtype="float32").reshape(20, 30), "b": np.arange(3)}
SELECT = ["names", "exclude", "rename"]
OPEN = ["root", "member", "variant", "limits", "backend", "storage_options"]
READ = ["dtype", "cast", "mmap", "verify", "errors", "threads", "progress"]
WRITE = ["format", "policy", "metadata", "overwrite"]


def unpickled(release):
    pytest.importorskip("numpy._core", reason="NumPy 1.26.0 cannot unpickle NumPy 2's arrays")
    return pickle.loads((FOLDER / release / "values.pickle").read_bytes())


@pytest.mark.parametrize("release", RELEASES)
@pytest.mark.parametrize("name", ["flat.pt", "flat.safetensors", "split"])
def test_flat_files_open(backend, release, name):
    fixtures.assert_same(pthrs.load(FOLDER / release / name), ARRAYS)


def test_folders_and_structures_open(backend):
    folder = FOLDER / "4a4c1b1"
    fixtures.assert_same(pthrs.load(folder / "indexed"), ARRAYS)
    fixtures.assert_same(pthrs.load(folder / "module.pt"), fixtures.expected("module.pth"))
    saved = pthrs.load_object(folder / "object.pt")
    fixtures.assert_same(saved["model"], ARRAYS)
    assert saved["epoch"] == 3


@pytest.mark.parametrize("release", RELEASES)
def test_pickled_descriptions_and_plans(release):
    values = unpickled(release)
    assert values["limits"].max_depth == 7
    assert values["sharded"] == pthrs.open(FOLDER / release / "split").tensors["a"]
    assert values["sharded"].pieces[0].file == "__0_0.distcp"
    assert values["quantized"].quantization.scheme == "per_channel_affine"
    assert pthrs.load in values["functions"]
    assert values["plan"] == [pthrs.ShardByDevice(), pthrs.Piece("a", (0,), (2,))]


def test_pickles_that_name_private_paths():
    values = unpickled("b2f4074")
    assert values["limits"] == pthrs.Limits(max_depth=7)
    assert values["global"] == pthrs.Global("torch", "float16")
    fixtures.assert_same(values["module"].state_dict(), fixtures.expected("module.pth"))
    assert pthrs.SparseTensor in map(type, values["sparse"].values())
    assert [values["writers"][0], values["writers"][1].func] == [pthrs.save, pthrs.convert]


def test_pickled_objects():
    values = unpickled("4a4c1b1")
    objects = values["objects"]
    fixtures.assert_same(objects["module.pth"].state_dict(), fixtures.expected("module.pth"))
    assert objects["last.ckpt"]["args"].lr == values["plain"]["args"]["lr"]
    assert list(values["structure"].state_dict()) == list(fixtures.expected("module.pth"))
    sparse = pthrs.load_object(fixtures.path("sparse.pth"))
    for key, tensor in objects["sparse.pth"].items():
        if isinstance(tensor, pthrs.SparseTensor):
            fixtures.assert_identical(tensor.to_dense(), sparse[key].to_dense())


@pytest.mark.parametrize("name", ["module.pth", "legacy_module.pth", "last.ckpt", "sparse.pth"])
def test_pickled_objects_can_still_be_saved(tmp_path, name):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", pthrs.CheckpointWarning)
        pthrs.save_object(unpickled("4a4c1b1")["objects"][name], tmp_path / "again.pt")
    fixtures.assert_same(pthrs.load(tmp_path / "again.pt"), fixtures.expected(name))


def test_pickled_results_and_errors():
    values = unpickled("4a4c1b1")
    check, stats, diff = values["check"], values["stats"], values["diff"]
    assert not check.ok
    assert [each.name for each in check.refused] == ["argparse.Namespace"]
    assert check.problems[0].text
    assert (stats.finite, stats.tensors[0].mean) == (True, 299.5)
    assert (diff.same, diff.changed[0].differing, diff.values[0].new) == (False, 600, 4)
    # Each of these reads every field, those that were added later included.
    assert all(repr(result) and result == result for result in (check, stats, diff))
    assert type(values["errors"][0]) is pthrs.NotACheckpointError
    assert values["writer"].keywords["policy"] == pthrs.MaxShardSize("2GB")


@pytest.mark.parametrize("release", RELEASES)
def test_new_pickles_name_only_public_paths(release):
    split = pthrs.open(FOLDER / release / "split")
    data = pickle.dumps([unpickled(release), split])
    texts = {text for _, text, _ in pickletools.genops(data) if isinstance(text, str)}
    assert {text for text in texts if text.startswith("pthrs")} == {"pthrs"}
    assert pickle.loads(data)[0]["sharded"].pieces == split.tensors["a"].pieces


@pytest.mark.parametrize(
    ("function", "keywords"),
    [
        (pthrs.load, SELECT + OPEN + READ),
        (pthrs.load_object, ["plain", *OPEN[1:], *READ]),
        (pthrs.save_object, ["dtype", "overwrite"]),
        (pthrs.rewrite, ["drop", "plain", *OPEN, *READ[:2], *READ[3:], *WRITE, "executor"]),
        (pthrs.open, OPEN),
        (pthrs.Checkpoint, OPEN),
        (pthrs.Checkpoint.read, ["index", "out", *READ]),
        (pthrs.Checkpoint.load, [*SELECT, "index", "out", *READ]),
        (pthrs.Checkpoint.stream, SELECT + READ),
        (pthrs.save, ["dtype", *WRITE]),
        (pthrs.convert, [*SELECT, *OPEN, *READ[:2], *READ[3:], *WRITE, "executor"]),
    ],
)
def test_every_released_keyword_shows_in_the_signature(function, keywords):
    parameters = inspect.signature(function).parameters.values()
    assert {p.name for p in parameters if p.kind is p.KEYWORD_ONLY} >= set(keywords)
    assert not [p for p in parameters if p.kind is p.VAR_KEYWORD]
