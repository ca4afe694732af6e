"""What commit b2f4074 wrote and pickled still opens, and new pickles name only public paths."""

import inspect
import pickle
import pickletools

import numpy as np
import pytest

import pthrs
from support import fixtures

FOLDER = fixtures.FOLDER / "released"
ARRAYS = {"a": np.arange(600, dtype="float32").reshape(20, 30), "b": np.arange(3)}
OUTPUTS = {
    "flat.pt": {},
    "flat.safetensors": {},
    "split": {"policy": pthrs.MaxShardSize(2500, split=True)},
}
SELECT = ["names", "exclude", "rename"]
OPEN = ["root", "member", "variant", "limits", "backend", "storage_options"]
READ = ["dtype", "cast", "mmap", "verify", "errors", "threads", "progress"]
WRITE = ["format", "policy", "metadata", "overwrite"]


def unpickled(name):
    pytest.importorskip("numpy._core", reason="NumPy 1.26.0 cannot unpickle NumPy 2's arrays")
    return pickle.loads((FOLDER / name).read_bytes())


@pytest.mark.parametrize("name", OUTPUTS)
def test_its_files_open(backend, name):
    fixtures.assert_same(pthrs.load(FOLDER / name), ARRAYS)


def test_its_pickled_values():
    values = unpickled("values.pickle")
    assert values["limits"] == pthrs.Limits(max_depth=7)
    assert values["global"] == pthrs.Global("torch", "float16")
    fixtures.assert_same(values["module"].state_dict(), fixtures.expected("module.pth"))
    assert pthrs.SparseTensor in map(type, values["sparse"].values())
    assert values["sharded"] == pthrs.open(FOLDER / "split").tensors["a"]
    assert values["sharded"].pieces[0].file == "__0_0.distcp"
    assert values["quantized"].quantization.scheme == "per_channel_affine"
    assert values["functions"][0] is pthrs.load
    assert [values["writers"][0], values["writers"][1].func] == [pthrs.save, pthrs.convert]
    assert values["plan"] == [pthrs.ShardByDevice(), pthrs.Piece("a", (0,), (2,))]


def test_new_pickles_name_only_public_paths():
    data = pickle.dumps([unpickled("values.pickle"), pthrs.open(FOLDER / "split")])
    texts = {text for _, text, _ in pickletools.genops(data) if isinstance(text, str)}
    assert {text for text in texts if text.startswith("pthrs")} == {"pthrs"}
    assert (
        pickle.loads(data)[0]["sharded"].pieces == pthrs.open(FOLDER / "split").tensors["a"].pieces
    )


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
def test_every_keyword_shows_in_the_signature(function, keywords):
    parameters = inspect.signature(function).parameters.values()
    assert [p.name for p in parameters if p.kind is p.KEYWORD_ONLY] == keywords
    assert not [p for p in parameters if p.kind is p.VAR_KEYWORD]
