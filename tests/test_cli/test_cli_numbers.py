"""`pthrs stats` and `pthrs diff`, against Python's exact arithmetic."""

import bisect
import decimal
import itertools
import math
import tracemalloc
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest

import pthrs
from pthrs._inspect import blocks
from support import cli, fixtures, forge, serving

INF, NAN = math.inf, math.nan
MOST = np.finfo(np.float64).max.item()


@pytest.fixture(params=["whole", "in blocks"])
def block_size(request, monkeypatch):
    if request.param == "in blocks":
        monkeypatch.setattr(blocks, "BLOCK", 23)
        monkeypatch.setattr(blocks, "RUN", 5)


def stats(path, *flags):
    return cli.run("stats", path, "--json", *flags).json["tensors"]


def assert_summarizes(row, array):
    values = array.ravel().tolist()
    finite = sorted(value for value in values if math.isfinite(value))
    assert (row["nan"], row["inf"]) == (sum(map(math.isnan, values)), sum(map(math.isinf, values)))
    if not finite:
        assert (row["min"], row["max"], row["mean"], row["std"]) == (None, None, None, None)
        assert row["histogram"] == {"edges": [], "counts": []}
        return
    assert (row["min"], row["max"]) == (finite[0], finite[-1])
    exact_mean = sum(map(Fraction, finite)) / len(finite)
    variance = sum(Fraction(value) ** 2 for value in finite) / len(finite) - exact_mean**2
    std = (decimal.Decimal(variance.numerator) / variance.denominator).sqrt()
    assert row["std"] == pytest.approx(float(std), rel=1e-12, abs=5e-324)
    mean = float(exact_mean)
    error = 1e-15 * max(-finite[0], finite[-1]) if array.dtype.kind == "f" else 0
    assert row["mean"] == pytest.approx(mean, rel=0, abs=error)
    edges, counts = row["histogram"]["edges"], row["histogram"]["counts"]
    assert (edges[0], edges[-1], len(counts) <= 16) == (finite[0], finite[-1], True)
    starts = [*(bisect.bisect_left(finite, edge) for edge in edges[:-1]), len(finite)]
    assert counts == [end - start for start, end in itertools.pairwise(starts)]


@pytest.mark.parametrize(
    "name", ["model.pth", "dtypes.pth", "views.pth", "quantized.pth", "conj_neg.pth", "sparse.pth"]
)
def test_stats_of_torchs_values(name, backend, block_size):
    expected, rows = fixtures.expected(name), stats(fixtures.path(name))
    assert list(dict.fromkeys(row["name"] for row in rows)) == list(expected)
    for row in rows:
        array = expected[row["name"]]
        assert (row["part"] in ("real", "imag")) == (array.dtype.kind == "c")
        assert_summarizes(row, array.imag if row["part"] == "imag" else array.real)


def test_stats_of_extremes(tmp_path, block_size):
    random = np.random.default_rng(0)
    arrays = [
        np.array([2**63 - 1, 2**63 - 2, 2**63 - 4] * 9),
        np.array([-(2**63), 2**63 - 1, -1]),
        np.array([2**64 - 1, 0, 2**64 - 2], np.uint64),
        np.array([-128, 127], np.int8),
        np.array([MOST] * 30),
        np.array([MOST, MOST, -MOST, -MOST, -5e-324, 0, 5e-324] * 5),
        np.array([0.0] * 30 + [5e-324, -1.5e-323]),
        np.array([0.1] * 30),
        np.array([1.0] * 30 + [math.nextafter(1, 0), math.nextafter(1, 2)]),
        np.array([NAN] * 30 + [INF, 2, -INF, 3], np.float16),
        np.array([NAN, INF]),
        np.zeros((3, 0)),
        np.array(True),
    ]
    for _ in range(40):
        bits = random.integers(0, 2**64, 60, np.uint64) >> random.integers(0, 64, dtype=np.uint64)
        spread = random.normal(random.normal(), 10.0 ** random.integers(-18, 3), 60)
        arrays += [bits, bits.view(np.int64), bits.view(np.float64), bits.view(np.float32)]
        arrays += [spread, np.sort(spread), spread * 1.5 ** np.arange(60)]
    path = cli.saved(tmp_path / "extremes.pth", [forge.tensor(array) for array in arrays])
    for row, array in zip(stats(path), arrays, strict=True):
        assert_summarizes(row, array)


@pytest.mark.parametrize(
    "dtype", [ml_dtypes.bfloat16, "float16", "int16", "uint16", "int8", "bool"]
)
def test_stats_of_a_large_tensor_of_narrow_values(dtype, tmp_path, backend):
    patterns = np.random.default_rng(0).integers(0, 2 if dtype == "bool" else 1 << 16, 600)
    values = patterns.astype(f"u{np.dtype(dtype).itemsize}").view(dtype)
    values = np.concatenate([values, values[:100]])
    repeats = 400
    pthrs.save({"w": np.tile(values, repeats)}, tmp_path / "m.pt")
    (row,) = stats(tmp_path / "m.pt")
    # Repeating the values multiplies the counts, and changes nothing else.
    row["nan"] /= repeats
    row["inf"] /= repeats
    row["histogram"]["counts"] = [count / repeats for count in row["histogram"]["counts"]]
    assert_summarizes(row, values.astype("float32") if dtype is ml_dtypes.bfloat16 else values)


def test_stats_of_several_sources(tmp_path):
    sound = cli.saved_arrays(tmp_path / "1.pt", a=[1.0], b=[2.0])
    diverged = cli.saved_arrays(tmp_path / "2.pt", a=[1.0], b=[NAN, 3.0])
    result = cli.run("stats", sound, diverged, "--only-nonfinite", "--fail-on", "nan")
    assert result.status == 1
    assert result.words == [
        str(sound),
        "2 tensors: 0 with NaN, 0 with infinities",
        "",
        str(diverged),
        "name min max mean std nan inf histogram",
        "b 3 3 3 0 1 0 █",
        "",
        "2 tensors: 1 with NaN, 0 with infinities",
    ]
    rows = cli.run("stats", sound, diverged, "--only-nonfinite", "--json").json["tensors"]
    assert [(row["source"], row["name"]) for row in rows] == [(str(diverged), "b")]

    found = pthrs.stats(sound, [diverged], names=iter("b"))
    assert [(row.source, row.max) for row in found.tensors] == [(str(sound), 2), (str(diverged), 3)]
    assert pthrs.stats(sound, diverged, only_nonfinite=True).tensors == found.tensors[1:]


def test_stats_as_text(tmp_path):
    path = cli.saved_arrays(tmp_path / "m.pth", i=[0] * 8 + [2], z=[complex(0.5, NAN), 1.5 - 1j])
    result = cli.run("stats", path)
    assert result.status == 0
    assert result.words == [
        "name min max mean std nan inf histogram",
        "i 0 2 0.2222 0.6285 0 0 █ ▁",
        "z (real) 0.5 1.5 1 0.5 0 0 █ █",
        "z (imag) -1 -1 -1 0 1 0 █",
        "",
        "2 tensors: 1 with NaN, 0 with infinities",
    ]


def diff(folder, old, new, *flags):
    paths = (cli.saved_arrays(folder / name, w=array) for name, array in (("a", old), ("b", new)))
    return cli.run("diff", *paths, "--json", "--ignore-dtype", *flags)


@pytest.mark.parametrize(
    ("old", "new", "flags", "differing", "largest"),
    [
        ([2**63 - 1], [2**63 - 2], [], 1, 1),
        ([-(2**63)], [2**63 - 1], [], 1, 2**64 - 1),
        ([-(2**63)], [2**63 - 1], ["--atol", 2**64], 0, 2**64 - 1),
        ([0, 0], [2**60, 2**60 + 1], ["--atol", 2**60], 1, 2**60 + 1),
        (np.uint64([2**64 - 1, 5]), [-2, 5], [], 1, 2**64 + 1),
        (np.int8([-128]), np.uint8([255]), [], 1, 383),
        ([True, False], [False, False], [], 1, 1),
        ([2**53 + 1, 2**62], [2.0**53, 2.0**62], [], 1, 1.0),
        ([-1], [math.nextafter(-1, 0)], [], 1, 2.0**-53),
        (np.float16([65504]), np.float16([-65504]), [], 1, 131008.0),
        (np.float32([0.1]), [0.1], [], 1, np.float32(0.1).item() - 0.1),
        ([NAN, INF, -INF, 0.0], [NAN, INF, -INF, -0.0], [], 0, 0),
        ([NAN, INF], [NAN, INF], ["--rtol", 1], 0, 0),
        ([NAN, 1.0, 1.0], [1.0, NAN, 9.0], ["--atol", 100], 2, "NaN"),
        ([INF, INF, 1.0], [-INF, 1.0, INF], ["--rtol", 1], 3, "Infinity"),
        ([100.0, 1.0, 0.0], [110.0, 2.0, 0.25], ["--rtol", 0.125, "--atol", 0.25], 1, 10.0),
        ([100, -100], [112, -113], ["--rtol", 0.125], 1, 13),
        ([1 + 1j, 5j], [4 + 5j, 5j], [], 1, 5.0),
        ([3 + 4j, 3 + 4j], [3 + 6.5j, 3 + 7j], ["--rtol", 0.5], 1, 3.0),
        ([complex(NAN, 1), complex(INF, 1)], [complex(NAN, 3), complex(INF, 1)], [], 1, 2.0),
        ([2.0, 2.0], [2 + 0j, 2 + 1j], [], 1, 1.0),
    ],
)
def test_differences(old, new, flags, differing, largest, tmp_path):
    result = diff(tmp_path, old, new, *flags)
    assert (result.status, result.err) == (int(differing > 0), "")
    assert sum(entry["differing"] for entry in result.json["changed"]) == differing
    assert result.json["max_difference"] == largest


@pytest.mark.parametrize("old_dtype", [ml_dtypes.bfloat16, "float16", "float32"])
@pytest.mark.parametrize("new_dtype", [ml_dtypes.bfloat16, "float16", "float32", "uint16"])
def test_differences_of_narrow_floats_are_exact(old_dtype, new_dtype, tmp_path):
    random = np.random.default_rng(0)
    # Where the magnitudes are far apart, a float32 subtraction would round.
    old = (random.random(80_000) * 1e-6).astype(old_dtype)
    new = random.integers(0, 4, 80_000).astype(new_dtype)
    new[::3] = old[::3].astype(new_dtype)
    new[:40_000] = old[:40_000].astype(new_dtype)
    for name, array in (("old.pt", old), ("new.pt", new)):
        pthrs.save({"w": array}, tmp_path / name)
    gaps = np.abs(new.astype("float64") - old.astype("float64"))
    for atol in (0, 2):
        (changed,) = pthrs.diff(tmp_path / "old.pt", tmp_path / "new.pt", atol=atol).changed
        assert (changed.differing, changed.max_difference) == ((gaps > atol).sum(), gaps.max())


def test_a_nan_difference_is_not_forgotten(tmp_path, block_size):
    old, new = np.zeros(60), np.arange(60.0)
    new[30] = NAN
    (entry,) = diff(tmp_path, old, new).json["changed"]
    assert (entry["differing"], entry["max_difference"]) == (59, "NaN")


def test_elements_are_paired_whatever_the_strides(tmp_path, backend, block_size):
    values = np.arange(210.0).reshape(5, 6, 7)
    permuted = forge.view(forge.Storage(values.transpose(2, 0, 1).copy()), 0, (5, 6, 7), (6, 1, 30))
    old = cli.saved(tmp_path / "old.pth", {"w": permuted})
    values[4, 5, 6] += 3
    values[0, 1, 2] -= 1
    result = cli.run("diff", old, cli.saved_arrays(tmp_path / "new.pth", w=values))
    assert result.words[1] == "~ w 3 2 of 210 values"


@pytest.mark.parametrize("other", ["legacy.pth", "last.ckpt"])
def test_the_same_weights_in_another_format(other, backend):
    result = cli.run("diff", fixtures.path("model.pth"), fixtures.path(other), "--root", "auto")
    assert result == (0, "No differences, 6 unchanged\n", "")


def test_every_kind_of_change(tmp_path):
    same, ones = np.arange(3), np.ones(2)
    old = cli.saved_arrays(tmp_path / "a", same=same, gone=ones, shape=ones, dtype=ones, v=ones)
    new = cli.saved_arrays(
        tmp_path / "b", same=same, fresh=same, shape=ones[None], dtype=np.float32(ones), v=[1, 1.5]
    )
    result = cli.run("diff", old, new)
    assert result.status == 1
    assert result.words[1:] == [
        "- gone float64 [2]",
        "+ fresh int64 [3]",
        "~ shape - [2] -> [1, 2]",
        "~ dtype 0 float64 -> float32",
        "~ v 0.5 1 of 2 values",
        "",
        "1 added, 1 removed, 3 changed, 1 unchanged; the largest difference is 0.5",
    ]
    assert cli.run("diff", old, new, "--names", "fresh").status == 1
    assert cli.run("diff", old, new, "--names", "dtype", "--ignore-dtype").status == 0


def test_weights_tied_on_one_side_only(tmp_path):
    old = cli.saved(tmp_path / "old.pth", dict.fromkeys("ab", forge.tensor([1.0])))
    new = cli.saved_arrays(tmp_path / "new.pth", a=[1.0], b=[2.0])
    for pair in ((old, new), (new, old)):
        assert [entry["name"] for entry in cli.run("diff", *pair, "--json").json["changed"]] == [
            "b"
        ]


def test_a_meta_tensor_differs_from_a_real_one(tmp_path):
    args = (forge.Name("torch.float64"), (1,), (1,), False)
    meta = forge.Call("torch._utils._rebuild_meta_tensor_no_storage", args)
    old = cli.saved(tmp_path / "old.pth", {"w": meta})
    result = cli.run("diff", old, cli.saved_arrays(tmp_path / "new.pth", w=[0.0]))
    assert (result.status, result.words[1]) == (1, "~ w - only one has values")


def both_commands(path):
    return [cli.run("stats", path), cli.run("diff", path, path)]


@pytest.mark.parametrize("length", [100, 10])
def test_damage_is_noticed_in_slices_and_views(length, tmp_path, backend, block_size):
    values = np.arange(7.0, 107)
    path = cli.saved(tmp_path / "m.pth", {"w": forge.view(forge.Storage(values), 0, [length], [1])})
    path.write_bytes(forge.flipped(path.read_bytes(), values.tobytes()))
    for result in both_commands(path):
        result.assert_error("'w'", "CRC")


def test_max_bytes_bounds_the_whole_job(tmp_path, backend):
    expanded = forge.view(forge.Storage(np.ones(1)), 0, (1 << 20, 1 << 20), (0, 0))
    for result in both_commands(cli.saved(tmp_path / "m.pth", {"w": expanded})):
        result.assert_error("max_bytes")


def test_memory_is_bounded(tmp_path, monkeypatch):
    # tracemalloc sees NumPy's allocations, and so the arrays of the Python backend.
    monkeypatch.setenv("PTHRS_BACKEND", "python")
    monkeypatch.setattr(blocks, "BLOCK", 1 << 15)
    storage = forge.Storage(np.arange(1 << 15, dtype=np.float64))
    tensors = [forge.view(storage, at, [(1 << 15) - 128], [1]) for at in range(128)]
    path = cli.saved(tmp_path / "m.pth", [*tensors, forge.view(storage, 0, (128, 1 << 15), (0, 1))])
    tracemalloc.start()
    try:
        assert [result.status for result in both_commands(path)] == [0, 0]
        assert tracemalloc.get_traced_memory()[1] < 12 << 20
    finally:
        tracemalloc.stop()


def test_a_deflated_tensor_of_many_blocks_is_inflated_once(backend, monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK", 1 << 14)
    values = np.random.default_rng(0).random(1 << 18)
    file = serving.WatchedFile(serving.saved({"a": values}, "deflated"))
    with pthrs.open(file) as checkpoint:
        file.taken()
        (row,) = pthrs.stats(checkpoint).tensors
    assert list(row.counts) == np.histogram(values, row.edges)[0].tolist()
    assert file.taken() < 1.1 * len(file.getvalue())
