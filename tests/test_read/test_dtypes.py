"""`dtype` and `cast`, against exact arithmetic and ml_dtypes."""

import bisect
import math
import random
import sys
from fractions import Fraction
from functools import cache

import ml_dtypes
import numpy as np
import pytest

import pthrs
from support import fixtures, forge
from support.fixtures import assert_identical, assert_same

pytestmark = pytest.mark.usefixtures("backend")

FLOAT8 = [f"float8_{kind}" for kind in ("e4m3fn", "e5m2", "e4m3fnuz", "e5m2fnuz", "e8m0fnu")]
FRACTION_BITS = {"float16": 10, "bfloat16": 7}
HALVES = np.arange(1 << 16, dtype="u2")
each_half = pytest.mark.parametrize("half", FRACTION_BITS)


def converted(array, stored=None, dtype=None, **keywords):
    """The tensor is named in `dtype`, so that it may overflow as it does in torch."""
    data = forge.checkpoint(forge.tensor(array, stored))
    return pthrs.load(data, dtype={"tensor": dtype}, **keywords)["tensor"]


@cache
def ladder(half):
    """The exact value of each positive code, and for infinity's the next that would have come."""
    bits = FRACTION_BITS[half]
    bias = (1 << 14 - bits) - 1
    codes = (divmod(code, 1 << bits) for code in range(((2 * bias + 1) << bits) + 1))
    return [
        math.ldexp(low + (min(high, 1) << bits), max(high, 1) - bias - bits) for high, low in codes
    ]


def nearest(value, half):
    """The code of an int or float, rounded once to nearest even."""
    steps = ladder(half)
    code = min(bisect.bisect_left(steps, abs(value)), len(steps) - 1)
    if code:  # The midpoint is exact, and so is Python's comparison of an int with it.
        middle = (steps[code - 1] + steps[code]) / 2
        code -= abs(value) < middle or (abs(value) == middle and code % 2 == 1)
    return code | (math.copysign(1, value) < 0) << 15


@each_half
@pytest.mark.parametrize("wide", ["float32", "float64"])
def test_every_half_widens_exactly(half, wide):
    loaded, finite = converted(HALVES, half, dtype=wide).reshape(2, -1), len(ladder(half)) - 1
    positive = np.array([*ladder(half)[:finite], math.inf], wide)
    assert_identical(loaded[:, : finite + 1], np.stack([positive, -positive]))
    assert np.isnan(loaded[:, finite + 1 :]).all()
    assert np.array_equal(np.signbit(loaded).ravel(), HALVES >> 15)


def test_nans_keep_their_payloads_and_only_float16_quiets_them():
    assert_identical(converted(HALVES, "bfloat16").view("u4"), HALVES.astype("u4") << 16)
    nans = converted(np.array([0x7C01, 0xFE00], "u2"), "float16", dtype="float32")
    assert nans.view("u4").tolist() == [0x7FC02000, 0xFFC00000]


@pytest.mark.parametrize("name", FLOAT8)
@pytest.mark.parametrize("dtype", [None, "float64", "float16", "bfloat16"])
def test_every_float8(name, dtype):
    codes = np.arange(256, dtype="u1")
    loaded = converted(codes, name, dtype=dtype)
    with np.errstate(all="ignore"):
        wanted = codes.view(getattr(ml_dtypes, name)).astype("f4").astype(dtype or "f4")
    numbers = ~np.isnan(wanted)
    assert np.isnan(loaded[~numbers]).all()
    assert_identical(loaded[numbers], wanted[numbers])


@each_half
@pytest.mark.parametrize("wide", ["float32", "float64"])
def test_narrowing_rounds_once_around_every_midpoint(half, wide):
    steps = np.array(ladder(half))
    middles = ((steps[:-1] + steps[1:]) / 2).astype(wide)
    below = np.arange(len(middles), dtype="u2")
    values = np.stack(
        [np.nextafter(middles, 0), middles, np.nextafter(middles, np.inf), steps[:-1].astype(wide)]
    )
    codes = np.stack([below, below + below % 2, below + 1, below])
    loaded = converted(np.stack([values, -values]), dtype=half)
    assert loaded.dtype.name == half
    assert_identical(loaded.view("u2"), np.stack([codes, codes | 0x8000]))


@each_half
def test_narrowing_the_extremes(half):
    values = [math.inf, -math.inf, 1e300, -1e300, 1e-300, -5e-324]
    assert converted(values, dtype=half).view("u2").tolist() == [nearest(v, half) for v in values]


@pytest.mark.parametrize(("stored", "half"), [("float16", "bfloat16"), ("bfloat16", "float16")])
def test_one_half_to_the_other(stored, half):
    values = ladder(stored)[:-1]
    loaded = converted(HALVES[: len(values)], stored, dtype=half)
    assert loaded.view("u2").tolist() == [nearest(value, half) for value in values]


@each_half
@pytest.mark.parametrize(
    "nans",
    [
        np.array([0x7F800001, 0xFF800001, 0x7FFFFFFF, 0xFFFFFFFF], "u4").view("f4"),
        np.array([0x7FF << 52 | 1, 0xFFF << 52 | 1, 2**63 - 1, 2**64 - 1], "u8").view("f8"),
    ],
    ids=["float32", "float64"],
)
def test_a_narrowed_nan_is_quiet_and_keeps_its_sign(half, nans):
    quiet = {"float16": 0x7E00, "bfloat16": 0x7FC0}[half]
    loaded = converted(np.tile(nans, 20), dtype=half).view("u2")
    assert (loaded & (quiet | 0x8000)).tolist() == [quiet, quiet | 0x8000] * 40


def integers_near_ties(dtype):
    limits, rng = np.iinfo(dtype), random.Random(0)
    ties = [
        (1 << top) + (odd << top - kept)
        for kept in (8, 11, 24, 53)
        for top in range(kept, 64)
        for odd in (1, 3)
    ]
    values = [sign * tie + step for tie in ties for step in (-1, 0, 1) for sign in (1, -1)]
    values += [limits.min, limits.max, 0, *(rng.randint(limits.min, limits.max) for _ in range(99))]
    return [value for value in values if limits.min <= value <= limits.max]


@pytest.mark.parametrize(
    "dtype", [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
)
def test_integers_are_rounded_once(dtype):
    values = integers_near_ties(dtype)
    array = np.array(values, dtype)
    for half in FRACTION_BITS:
        loaded = converted(array, dtype=half, cast="all")
        assert loaded.view("u2").tolist() == [nearest(value, half) for value in values]
    for wide, kept in (("float32", 24), ("float64", 53)):
        units = [1 << max(value.bit_length() - kept, 0) for value in values]
        wanted = [round(Fraction(v, unit)) * unit for v, unit in zip(values, units, strict=True)]
        assert converted(array, dtype=wide, cast="all").tolist() == wanted


def test_any_nonzero_byte_is_true():
    loaded = converted(np.array([0, 1, 2, 255], "u1"), "bool", dtype="float32", cast="all")
    assert loaded.tolist() == [0, 1, 1, 1]


@pytest.mark.parametrize("cast", ["floats", "all"])
@pytest.mark.parametrize("dtype", ["float64", np.float64, np.dtype("f8")], ids=repr)
def test_which_tensors_are_converted(cast, dtype):
    kinds = ("float", "bfloat") + (("int", "uint", "bool") if cast == "all" else ())
    expected = {
        name: array.astype("f8") if name.startswith(kinds) and "float4" not in name else array
        for name, array in fixtures.expected("dtypes.pth").items()
    }
    assert_same(pthrs.load(fixtures.path("dtypes.pth"), dtype=dtype, cast=cast), expected)


def test_stored_converts_nothing():
    loaded = pthrs.load(fixtures.path("dtypes.pth"), dtype="stored", exclude=["complex32"])
    expected = fixtures.expected("dtypes.pth")
    for name, array in loaded.items():
        raw = name.startswith(("bits", "float4"))
        assert array.dtype.name == (expected[name].dtype.name if raw else name)
        assert_identical(array.astype(expected[name].dtype), expected[name])
    assert_identical(converted(HALVES, "float16").view("u2"), HALVES)
    assert_identical(converted(HALVES, "bfloat16", dtype=ml_dtypes.bfloat16).view("u2"), HALVES)


@pytest.mark.parametrize(
    "keywords",
    [
        {"dtype": "int8"},
        {"dtype": "complex64"},
        {"dtype": "nonsense"},
        {"dtype": ">f4"},
        {"cast": "some"},
    ],
    ids=str,
)
def test_other_values_are_refused(keywords):
    with pytest.raises(ValueError, match=f"{next(iter(keywords))} must be"):
        pthrs.load(fixtures.path("tiny.pth"), **keywords)


def test_only_stored_needs_ml_dtypes(monkeypatch):
    monkeypatch.setitem(sys.modules, "ml_dtypes", None)
    assert_same(pthrs.load(fixtures.path("dtypes.pth")), fixtures.expected("dtypes.pth"))
    with pytest.raises(ImportError, match="ml_dtypes"):
        pthrs.load(fixtures.path("model.pth"), dtype="stored")


def test_a_computed_scalar_is_converted():
    negated = forge.view(forge.Storage(np.array([7], "i2")), 0, (), (), {"neg": True})
    loaded = pthrs.load(forge.checkpoint(negated), dtype="float32", cast="all")
    assert_identical(loaded["tensor"], np.array(-7, "f4"))
