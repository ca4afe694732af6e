"""A tensor whose finite values would become infinite stays as stored. NumPy says which would."""

import re
import warnings
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from multiprocessing import get_context

import ml_dtypes
import numpy as np
import pytest

import pthrs
from pthrs._read import reader
from pthrs._write import copying
from support import forge, serving
from support.fixtures import assert_identical
from support.writing import OUTPUTS, contents, forged

pytestmark = pytest.mark.usefixtures("backend")


def named(write, source, destination, **keywords):
    """The tensors that the call warns of, which must be just those that it did not convert."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        warnings.filterwarnings("ignore", ".*does not fit in a shard")
        write(source, destination, **keywords)
    assert [warning.category for warning in caught] in ([], [pthrs.CheckpointWarning])
    texts = (str(warning.message).partition("will stay as stored")[0] for warning in caught)
    names = {name for text in texts for name in re.findall(r" '([^']*)'", text)}

    before = source if isinstance(source, dict) else pthrs.load(source, dtype="stored")
    after = pthrs.load(destination, dtype="stored")
    for name, array in before.items():
        stays = name in names or (array.dtype.kind in "iu" and "cast" not in keywords)
        assert_identical(after[name], array if stays else array.astype(keywords["dtype"]))
    return names


@pytest.mark.parametrize(
    ("stored", "dtype", "edge"),
    [
        ("float32", "float16", 65520),
        ("float64", "float16", 65520),
        ("float32", "bfloat16", (2 - 2**-8) * 2.0**127),
        ("float64", "float32", (2 - 2**-24) * 2.0**127),
    ],
)
def test_just_the_values_that_round_to_infinity(tmp_path, stored, dtype, edge):
    edge = np.array([edge], stored)
    tensors = {
        "below": np.nextafter(edge, 0 * edge),
        "odd": np.uint8([0, 0x7C, 0x80]),
        "at": edge,
        "mask": np.array([-np.inf, np.inf, np.nan, 1], stored),
        "bits": np.uint16([0x7C00, 0x7F80, 0, 0x7F80]),
        "negative": np.array([[1, -edge[0]]], stored),
        "both": np.array([np.inf, edge[0]], stored),
    }
    with np.errstate(all="ignore"):
        grown = {n: np.isinf(a.astype(dtype)) & np.isfinite(a) for n, a in tensors.items()}
    wanted = {name for name, new in grown.items() if new.any()}
    assert wanted == {"at", "negative", "both"}
    source = forged(tmp_path / "in.pt", tensors)
    for name in ("a.pt", "a.safetensors"):
        keywords = {"dtype": dtype, "overwrite": True}
        assert named(pthrs.save, tensors, tmp_path / name, **keywords) == wanted
        assert named(pthrs.convert, source, tmp_path / name, **keywords) == wanted


@pytest.mark.parametrize("kind", OUTPUTS)
def test_in_any_chunk_of_any_shard(tmp_path, monkeypatch, kind):
    monkeypatch.setattr(copying, "CHUNK_BYTES", 1024)
    monkeypatch.setattr(reader, "ROUND_BYTES", 2048)
    tensors = {f"w{at}": np.ones((40, 50), np.float32) for at in range(5)}
    tensors["w0"][0, 0], tensors["w2"][21, 7], tensors["w4"][-1, -1] = 1e5, -1e5, 1e5
    tensors["w3"][20] = -np.inf
    (name, keywords), source = OUTPUTS[kind], forged(tmp_path / "in.pt", tensors, deflate=True)
    keywords, wanted = {"dtype": "float16", "overwrite": True, **keywords}, {"w0", "w2", "w4"}
    assert named(pthrs.save, tensors, tmp_path / name, **keywords) == wanted
    with ThreadPoolExecutor(2) as pool:
        for each in (None, pool):
            assert (
                named(pthrs.convert, source, tmp_path / name, executor=each, **keywords) == wanted
            )


def test_on_other_processes(tmp_path):
    tensors = {"a": np.ones(4000, np.float32), "b": np.full(4000, 1e5, np.float32)}
    keywords = {"dtype": "float16", **OUTPUTS["safetensors shards"][1]}
    source = forged(tmp_path / "in.pt", tensors)
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        assert named(pthrs.convert, source, tmp_path / "out", executor=pool, **keywords) == {"b"}


def test_bfloat16_integers_and_tied_names(tmp_path):
    large = np.array([1e5], ml_dtypes.bfloat16)
    assert named(pthrs.save, {"a": large, "b": large}, tmp_path / "a.pt", dtype="f2") == {"a", "b"}
    tied = forge.tensor(large.view(np.uint16), "bfloat16")
    source = forge.checkpoint({"a": tied, "b": tied, "i": forge.tensor([70_000])})
    keywords = {"dtype": "float16", "overwrite": True}
    assert named(pthrs.convert, source, tmp_path / "a.pt", **keywords) == {"a", "b"}
    assert named(pthrs.convert, source, tmp_path / "a.pt", cast="all", **keywords) == set("abi")


@pytest.mark.parametrize("write", [pthrs.convert, pthrs.rewrite])
def test_a_pattern_for_the_tensor_itself_converts_as_torch_does(tmp_path, write):
    source = serving.saved({"bn.running_var": np.array([1e5, 1], np.float32)})
    (path,) = write(source, tmp_path / "a.pt", dtype={"*.running_var": "fp16"})
    assert_identical(pthrs.load(path)["bn.running_var"], np.array([np.inf, 1], np.float16))


def test_made_an_error_it_leaves_nothing(tmp_path):
    tensors = {"a": np.array([1e5])}
    with pytest.raises(pthrs.CheckpointWarning):
        pthrs.save(tensors, tmp_path / "a.pt", dtype="float16")
    with pytest.raises(pthrs.CheckpointWarning):
        pthrs.convert(serving.saved(tensors), tmp_path / "a.pt", dtype="float16")
    assert contents(tmp_path) == {}
