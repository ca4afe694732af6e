"""No finite value becomes infinite, unless a pattern of `dtype` names its tensor."""

import ml_dtypes
import numpy as np
import pytest

import pthrs
from support import forge, serving
from support.fixtures import assert_identical

pytestmark = pytest.mark.usefixtures("backend")

LARGE = np.array([[1, 2], [1e5, 4]], "f4")
DATA = serving.saved({"fine": np.ones(3, "f4"), "bn.var": LARGE})


def too_large():
    return pytest.raises(pthrs.UnsupportedError, match="too large for")


@pytest.mark.parametrize(
    "read",
    [
        lambda c: c.load(dtype="float16"),
        lambda c: c.load(dtype={"*": "float16"}),
        lambda c: c.load(dtype={"bn": "float16"}),
        lambda c: c.load(dtype={"bn.*": "float16"}),
        lambda c: c.load(out={"bn.var": np.empty((2, 2), "f2")}),
        lambda c: c.read("bn.var", dtype="float16"),
        lambda c: c.read("bn.var", index=np.s_[::-1, 0], dtype="float16"),
        lambda c: c.read("bn.var", out=np.empty((2, 2), "f2").T),
        lambda c: list(c.stream(dtype="float16")),
    ],
)
def test_every_way_of_reading_refuses_and_names_the_tensor(read):
    with (
        pthrs.open(DATA) as checkpoint,
        pytest.raises(pthrs.UnsupportedError, match=r"'bn\.var'.*too large for float16"),
    ):
        read(checkpoint)


@pytest.mark.parametrize("pattern", ["bn.var", "*.var"])
def test_a_pattern_that_names_the_last_step_converts_as_torch_does(pattern):
    wanted = np.array([[1, 2], [np.inf, 4]], "f2")
    dtype = {pattern: "float16"}
    with pthrs.open(DATA) as checkpoint:
        assert_identical(checkpoint.load(dtype=dtype)["bn.var"], wanted)
        assert_identical(checkpoint.read("bn.var", dtype=dtype), wanted)
        assert_identical(dict(checkpoint.stream(dtype=dtype))["bn.var"], wanted)


def test_it_can_be_skipped():
    with pytest.warns(pthrs.CheckpointWarning, match=r"'bn\.var'.*too large"):
        assert list(pthrs.load(DATA, dtype="float16", errors="skip")) == ["fine"]


@pytest.mark.parametrize("byteorder", ["little", "big"])
@pytest.mark.parametrize(
    ("stored", "target", "least"),
    [
        ("f4", "float16", 65520),
        ("f8", "float16", 65520),
        ("i4", "float16", 65520),
        ("u2", "float16", 65520),
        ("f4", "bfloat16", 2.0**128 - 2.0**119),
        ("f8", "bfloat16", 2.0**128 - 2.0**119),
        ("f8", "float32", 2.0**128 - 2.0**103),
    ],
)
def test_the_least_value_that_rounds_to_infinity_is_the_first_refused(
    stored, target, least, byteorder
):
    def load(value):
        values = np.zeros(3000, stored)
        if values.dtype.kind == "f":
            values[[5, 2400, 2401]] = np.inf, -np.inf, np.nan
        values[2500] = value
        data = forge.checkpoint(forge.tensor(values), byteorder=byteorder)
        return pthrs.load(data, dtype=target, cast="all")["tensor"][2500]

    least = np.dtype(stored).type(least)
    below = np.nextafter(least, least.dtype.type(0)) if least.dtype.kind == "f" else least - 1
    assert load(below) == ml_dtypes.finfo(target).max
    for value in [least] if stored == "u2" else [least, -least]:
        with too_large():
            load(value)


def test_only_the_elements_asked_for_count():
    with pthrs.open(DATA) as checkpoint:
        for index in (np.s_[:, 1], np.s_[0], np.s_[::-1, 1:]):
            wanted = LARGE[index].astype("f2")
            assert_identical(checkpoint.read("bn.var", index=index, dtype="float16"), wanted)


def test_it_is_found_anywhere_in_a_large_tensor_among_others():
    weights = {f"w{n}": np.ones((1200, 1024), "f4") for n in range(3)}
    weights["w1"][1100, 7] = -1e6
    with pytest.warns(pthrs.CheckpointWarning, match="skipped 1.*'w1'"):
        loaded = pthrs.load(serving.saved(weights), dtype="float16", errors="skip", threads=3)
    assert list(loaded) == ["w0", "w2"]


def test_computed_values_count_too():
    negated = forge.view(forge.Storage(LARGE.ravel()), 0, (4,), (1,), {"neg": True})
    with too_large():
        pthrs.load(forge.checkpoint(negated), dtype="float16")
    data = serving.saved({"z": np.array([complex(np.inf, 1e300)])})
    with pthrs.open(data) as checkpoint, too_large():
        checkpoint.read("z", out=np.empty(1, "c8"))
