"""`dtype` as a mapping from patterns, in every call that takes it."""

import json
import random
from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatchcase

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy

import pthrs
from support import cli, fixtures, forge
from support.fixtures import assert_identical, assert_same

pytestmark = pytest.mark.usefixtures("backend")

W = np.array([[1 / 3, 2.5], [-1e-3, 1000.1]], "float32")
STEP = np.array([7])
RULES = {"head.*": "float64", "norm.w": None, "*.w": "fp16"}
WANTED = {
    "embed.w": W.astype("float16"),
    "head.w": W.astype("float64"),
    "norm.w": W * 2,
    "again.w": W.astype("float16"),
    "bias": W[0],
    "step.w": STEP,
}
ARRAYS = {name: W if array.dtype in ("f2", "f8") else array for name, array in WANTED.items()}


@pytest.fixture
def path(tmp_path):
    """`embed.w`, `head.w` and `again.w` are tied."""
    storage = forge.Storage(W)
    saved = {
        name: forge.view(storage, 0, (2, 2), (2, 1)) if array is W else forge.tensor(array)
        for name, array in ARRAYS.items()
    }
    return cli.saved(tmp_path / "tied.pt", saved)


def in_order(arrays):
    return {name: arrays[name] for name in WANTED}


@pytest.mark.parametrize(
    "way",
    [
        lambda path: pthrs.load(path, dtype=RULES),
        lambda path: pthrs.load(path, dtype=RULES, mmap=True),
        lambda path: pthrs.load(path, names=list(WANTED)[::-1], dtype=RULES),
        lambda path: pthrs.load_object(path, dtype=RULES),
        lambda path: dict(pthrs.open(path).stream(names=list(WANTED)[::-1], dtype=RULES)),
    ],
)
def test_the_first_match_decides_and_ties_hold_within_a_dtype(path, way):
    loaded = way(path)
    assert_same(in_order(loaded), WANTED)
    assert loaded["embed.w"] is loaded["again.w"]


def test_one_at_a_time(path):
    with pthrs.open(path) as checkpoint:
        for name, wanted in WANTED.items():
            assert_identical(checkpoint.read(name, dtype=RULES), wanted)
            assert_identical(checkpoint.read(name, dtype=RULES, index=np.s_[:1]), wanted[:1])
        assert_identical(checkpoint["head.w"], W)


def test_seeded_rules_agree_with_fnmatch_and_astype(path):
    rng = random.Random(0)
    patterns = ["*", "*.w", "?e*", "e*", "*a*", "bias", "head.w", "[an]*", "*d.w", "s*", "*n*"]
    for _ in range(60):
        chosen = rng.sample(patterns, rng.randint(1, len(patterns)))
        rules = {pattern: rng.choice(["float16", "float32", "float64"]) for pattern in chosen}
        loaded = pthrs.load(path, names=rng.sample(list(ARRAYS), 4), dtype=rules, cast="all")
        for name, array in loaded.items():
            matches = [dtype for pattern, dtype in rules.items() if fnmatchcase(name, pattern)]
            assert_identical(array, ARRAYS[name].astype([*matches, ARRAYS[name].dtype][0]))


def test_patterns_see_names_under_the_root_and_before_renaming():
    keywords = {"root": "auto", "rename": str.upper, "dtype": {"embed.*": "half"}}
    loaded = pthrs.load(fixtures.path("last.ckpt"), **keywords)
    assert [name for name, array in loaded.items() if array.dtype == "float16"] == ["EMBED.WEIGHT"]


def test_one_object_under_two_names_follows_the_first_pattern_in_load_object():
    shared = forge.tensor(W)
    data = forge.checkpoint({"a": shared, "b": shared, "m": forge.module(cache=forge.tensor(W))})
    saved = pthrs.load_object(data, dtype={"b": "float64", "*": "float16"})
    assert saved["a"] is saved["b"]
    assert_identical(saved["a"], W.astype("float64"))
    assert_identical(saved["m"]["cache"], W.astype("float16"))


def test_buffers_overrule_patterns_and_stored_gives_bits():
    bits = np.array([0x3F80, 0xC000], "uint16")
    storage = forge.Storage(bits, "bfloat16")
    data = forge.checkpoint({name: forge.view(storage, 0, (2,), (1,)) for name in "abc"})
    tied = np.empty(2, "float32")
    out = {"a": tied, "b": tied, "c": np.empty(2, "uint16")}
    pthrs.open(data).load(out=out, dtype={"a": "float64", "c": "stored"})
    assert_identical(tied, np.array([1, -2], "float32"))
    assert_identical(out["c"], bits)


def test_a_tensor_that_is_left_out_does_not_shift_the_rules():
    path = fixtures.path("meta.pth")
    (name, *_) = wanted = fixtures.expected("meta.pth")
    names = sorted(pthrs.open(path), key=wanted.__contains__)
    with pytest.warns(pthrs.CheckpointWarning, match="meta"):
        loaded = pthrs.load(path, names=names, dtype={name: "float64"})
    assert_identical(loaded[name], wanted[name].astype("float64"))


def test_a_pattern_that_matches_nothing_is_an_error(path, tmp_path):
    for call in (
        lambda dtype: pthrs.load(path, dtype=dtype),
        lambda dtype: pthrs.open(path).read("bias", dtype=dtype),
        lambda dtype: pthrs.load_object(path, dtype=dtype),
        lambda dtype: pthrs.convert(path, tmp_path / "a.pt", dtype=dtype),
        lambda dtype: pthrs.save(ARRAYS, tmp_path / "b.pt", dtype=dtype),
    ):
        with pytest.raises(KeyError, match=r"dtype's 'nrom\.\*'.*'norm\.w'"):
            call({"nrom.*": "fp32", "*": "fp16"})


@pytest.mark.parametrize(
    ("short", "dtype"),
    [("bf16", ml_dtypes.bfloat16), ("fp16", "float16"), ("half", "float16"), ("fp32", "float32")],
)
def test_short_names(short, dtype):
    data = forge.checkpoint({"w": forge.tensor(W.astype("float64"))})
    assert_identical(pthrs.load(data, dtype=short)["w"], W.astype(dtype))


def test_bad_mappings(path):
    with pytest.raises(TypeError, match="keys of dtype"):
        pthrs.load(path, dtype={np.float32: "fp16"})
    with pytest.raises(ValueError, match="not 'int8'"):
        pthrs.load(path, dtype={"*": "int8"})


def on_threads(path, destination, dtype):
    with ThreadPoolExecutor(1) as pool:
        pthrs.convert(path, destination, dtype=dtype, executor=pool)


def by_command(path, destination, dtype):
    flags = [f"--dtype={pattern}={name or 'stored'}" for pattern, name in dtype.items()]
    assert cli.run("convert", path, destination, *flags).status == 0


WRITERS = [
    pthrs.convert,
    on_threads,
    lambda path, destination, dtype: pthrs.save(pthrs.load(path), destination, dtype=dtype),
]


@pytest.mark.parametrize("write", [*WRITERS, by_command])
def test_writers(path, tmp_path, write):
    write(path, tmp_path / "out.safetensors", dtype=RULES)
    assert_same(in_order(safetensors.numpy.load_file(tmp_path / "out.safetensors")), WANTED)
    write(path, tmp_path / "out.pt", dtype=RULES)
    with pthrs.open(tmp_path / "out.pt") as written:
        assert_same(written.load(), WANTED)
        aliases = {name: info.alias_of for name, info in written.tensors.items() if info.alias_of}
    assert aliases == {"again.w": "embed.w"}


def test_a_dtype_with_no_pattern_is_for_the_rest(path, tmp_path):
    cli.run("convert", path, out := tmp_path / "o.safetensors", "--dtype=bf16", "--dtype=h*=fp32")
    header, _ = json.JSONDecoder().raw_decode(out.read_bytes()[8:].decode("latin-1"))
    assert [header[name]["dtype"] for name in ("embed.w", "head.w")] == ["BF16", "F32"]


@pytest.mark.parametrize("write", WRITERS)
def test_overflow_is_judged_by_each_name_s_dtype(tmp_path, write):
    large, huge = forge.tensor([1e5]), forge.tensor([1e39])
    saved = {"a": large, "b": large, "c": huge, "d": huge, "e": forge.tensor([np.inf, 1e5])}
    rules = {"[a]": "fp16", "[bce]": "fp32"}
    with pytest.warns(pthrs.CheckpointWarning, match="stay as stored") as caught:
        write(cli.saved(tmp_path / "in.pt", saved), tmp_path / "out.pt", dtype=rules)
    said = " ".join(str(each.message) for each in caught)
    assert [name for name in saved if f"'{name}'" in said] == ["a", "c"]
    written = pthrs.load(tmp_path / "out.pt")
    assert [name for name in saved if written[name].dtype == "float32"] == ["b", "e"]


def test_a_quantized_tensor_that_no_pattern_converts_is_refused(tmp_path):
    source = fixtures.path("quantized.pth")
    first, second, *_ = wanted = fixtures.expected("quantized.pth")
    with pytest.raises(pthrs.UnsupportedError, match=f"'{second}': it is quantized"):
        pthrs.convert(source, tmp_path / "a.pt", dtype={first: "fp32"})
    pthrs.convert(source, tmp_path / "a.pt", names=first, dtype={first: "fp32"})
    assert_identical(pthrs.load(tmp_path / "a.pt")[first], wanted[first])


def test_torch_dtypes(torch, path):
    import pthrs.torch

    saved = torch.load(path)
    loaded = pthrs.torch.load(path, dtype={"head.*": torch.bfloat16})
    for name, tensor in saved.items():
        wanted = tensor.bfloat16() if name == "head.w" else tensor
        torch.testing.assert_close(loaded[name], wanted, rtol=0, atol=0)
