"""Files that end early: `errors="skip"` gives each whole tensor, and never part of one."""

import random
import warnings

import numpy as np
import pytest
import safetensors.numpy

import pthrs
from support import fixtures, folders, forge
from support.fixtures import assert_same

pytestmark = pytest.mark.usefixtures("backend")

ARRAYS = {
    name: np.random.default_rng(seed).integers(1, 1 << 30, size=size, dtype="int32")
    for seed, (name, size) in enumerate({"a": 5, "b": 9, "c": 3}.items())
}
SAVED = {name: forge.tensor(array) for name, array in ARRAYS.items()}


def skipping(source, **keywords):
    """The tensors that are recovered, and the text of the warnings."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", pthrs.CheckpointWarning)
        loaded = pthrs.load(source, errors="skip", **keywords)
    return loaded, " ".join(str(warning.message) for warning in caught)


def whole_in(data, arrays=ARRAYS):
    return {name: array for name, array in arrays.items() if array.tobytes() in data}


def written_by_pthrs(tmp_path):
    pthrs.save(ARRAYS, tmp_path / "model.pt")
    return (tmp_path / "model.pt").read_bytes()


WRITERS = {
    "zip": written_by_pthrs,
    "zipped again": lambda _: forge.checkpoint(SAVED),
    "legacy": lambda _: forge.legacy(SAVED),
    "safetensors": lambda _: safetensors.numpy.save(ARRAYS),
}


@pytest.mark.parametrize("format", WRITERS)
def test_each_cut_gives_exactly_the_tensors_before_it(format, tmp_path):
    data = WRITERS[format](tmp_path)
    ends = [data.index(array.tobytes()) + array.nbytes for array in ARRAYS.values()]
    cuts = {end + step for end in ends for step in (-5, -1, 0, 1, 15, 16, 24, 50)} | {len(data) - 1}
    for cut in sorted(cut for cut in cuts if cut < len(data)):
        loaded, warned = skipping(data[:cut])
        assert_same(loaded, whole_in(data[:cut]))
        assert all((repr(name) in warned) != (name in loaded) for name in ARRAYS)
        with pytest.raises(pthrs.CorruptCheckpointError, match=r'truncated.*errors="skip"'):
            pthrs.load(data[:cut])


@pytest.mark.parametrize("format", WRITERS)
def test_a_cut_in_what_describes_the_tensors_promises_nothing(format, tmp_path):
    data = WRITERS[format](tmp_path)[:60]
    for errors in ("raise", "skip"):
        with pytest.raises(pthrs.CorruptCheckpointError, match="truncated") as caught:
            pthrs.load(data, errors=errors)
        assert "skip" not in str(caught.value)


@pytest.mark.parametrize(
    "name", ["model.pth", "legacy.pth", "views.pth", "quantized.pth", "nested.pth", "script.pt"]
)
def test_whatever_is_recovered_of_torchs_files_has_torchs_values(name):
    data = fixtures.data(name)
    expected = fixtures.expected(name)
    recovered = set()
    for cut in [*random.Random(0).sample(range(len(data)), 25), len(data) - 1]:
        try:
            loaded, _ = skipping(data[:cut])
        except pthrs.CheckpointError:
            continue
        assert_same(loaded, {key: expected[key] for key in loaded})
        recovered.update(loaded)
    assert recovered


def test_views_of_a_storage_that_is_cut():
    flat = np.arange(1, 31, dtype="float32")
    views = {"first": flat[:10], "second": flat[10:20], "third": flat[20:]}
    storage = forge.Storage(flat, None)
    saved = {name: forge.view(storage, 10 * at, (10,), (1,)) for at, name in enumerate(views)}
    for data in (forge.checkpoint(saved), forge.legacy(saved)):
        cut = data[: data.index(views["third"].tobytes()) + 3]
        assert_same(skipping(cut)[0], whole_in(cut, views))


def test_zeros_in_place_of_a_zips_end_are_not_values():
    data = fixtures.data("model.pth")
    expected = fixtures.expected("model.pth")
    for cut in random.Random(0).sample(range(len(data) // 2, len(data) - 22), 10):
        try:
            loaded, _ = skipping(data[:cut].ljust(len(data), b"\0"))
        except pthrs.CorruptCheckpointError:
            continue
        assert_same(loaded, {name: expected[name] for name in loaded})


def test_the_crcs_that_are_left_are_still_checked(tmp_path):
    data = forge.flipped(written_by_pthrs(tmp_path), ARRAYS["a"].tobytes())
    loaded, warned = skipping(data[:-30])
    assert list(loaded) == ["b", "c"]
    assert "CRC" in warned


def test_concatenated_zips_stay_refused():
    with pytest.raises(pthrs.CorruptCheckpointError, match="ambiguous"):
        pthrs.load(2 * fixtures.data("tiny.pth"), errors="skip")


def test_a_shard_that_is_cut_spares_its_whole_tensors(tmp_path):
    data = safetensors.numpy.save(ARRAYS)[:-1]
    (tmp_path / "shard").write_bytes(data)
    folders.write_index(tmp_path, dict.fromkeys(ARRAYS, "shard"))
    assert_same(skipping(tmp_path, mmap=True)[0], whole_in(data))


@pytest.mark.parametrize("format", ["zip", "legacy"])
def test_the_rest_can_be_read_as_an_object(format, tmp_path):
    data = WRITERS[format](tmp_path)
    data = data[: data.index(ARRAYS["c"].tobytes()) + 2]
    (path := tmp_path / "cut.pt").write_bytes(data)
    with pytest.warns(pthrs.CheckpointWarning, match="'c'"):
        saved = pthrs.load_object(path, errors="skip")
    assert_same({name: saved[name] for name in "ab"}, whole_in(data))
    assert not isinstance(saved.get("c"), np.ndarray)
