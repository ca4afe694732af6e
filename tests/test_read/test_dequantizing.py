"""A floating `dtype` gives a quantized model's true weights."""

import json
import multiprocessing
import random
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple

import ml_dtypes
import numpy as np
import pytest

import pthrs
from pthrs._read import staging
from support import forge, serving
from support.fixtures import assert_identical, assert_same

pytestmark = pytest.mark.usefixtures("backend")

FP8, BF16 = ml_dtypes.float8_e4m3fn, ml_dtypes.bfloat16
RNG = np.random.default_rng(0)
BIAS = {"norm.weight": np.ones(3, "float32")}


class Case(NamedTuple):
    stored: dict
    config: dict | None
    weight: np.ndarray
    name: str = "fc.weight"


def spread(scales, block, shape):
    for axis, length in enumerate(block):
        scales = scales.repeat(length, axis)
    return scales[tuple(map(slice, shape))].astype("float32")


def compressed(**weights):
    return {"quant_method": "compressed-tensors", "config_groups": {"g": {"weights": weights}}}


def fp8(shape, block, scale_name, config, scale_shape=None, scale_dtype="float32"):
    codes = (RNG.standard_normal(shape) * 50).astype(FP8)
    grid = [-(-length // step) for length, step in zip(shape, block, strict=True)]
    scales = (RNG.random(grid) / 100).astype(scale_dtype)
    weight = codes.astype("float32") * spread(scales, block, shape)
    if scale_name == "weight_scale":
        weight = weight.astype(scale_dtype).astype("float32")
    scales = scales if scale_shape is None else scales.reshape(scale_shape)
    stored = {"fc.weight": codes, f"fc.{scale_name}": scales, "fc.input_scale": np.float32(1)}
    return Case(stored, config, weight)


def nibbles(numbers, word):
    """Two to a byte along the last axis, the low half first."""
    padding = -numbers.shape[-1] % (2 * np.dtype(word).itemsize)
    numbers = np.pad(numbers, [(0, 0)] * (numbers.ndim - 1) + [(0, padding)]).astype("uint8")
    return np.ascontiguousarray(numbers[..., ::2] | numbers[..., 1::2] << 4).view(word)


def int4(shape, group, symmetric, config=True):
    codes = RNG.integers(-8, 8, shape)
    grid = shape[0], shape[1] // group
    scales = RNG.random(grid).astype(BF16)
    points = RNG.integers(-8, 8, grid) * (not symmetric)
    shifted = codes.astype("float32") - spread(points, (1, group), shape)
    weight = (shifted * spread(scales, (1, group), shape)).astype(BF16).astype("float32")
    stored = {
        "fc.weight_packed": nibbles(codes + 8, "int32"),
        "fc.weight_scale": scales,
        "fc.weight_shape": np.array(shape),
    }
    if not symmetric:
        stored["fc.weight_zero_point"] = nibbles(points.T + 8, "int32").T
    settings = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": group}
    return Case(stored, compressed(symmetric=symmetric, **settings) if config else None, weight)


def mxfp4(shape):
    codes = RNG.integers(0, 16, shape, "uint8")
    exponents = RNG.integers(118, 132, (*shape[:-1], shape[-1] // 32), "uint8")
    values = codes.view(ml_dtypes.float4_e2m1fn).astype("float32")
    weight = np.ldexp(values, exponents.astype("int32").repeat(32, -1) - 127)
    packed = nibbles(codes, "uint8")
    if len(shape) == 2:
        return Case({"fc.weight_packed": packed, "fc.weight_scale": exponents}, None, weight)
    stored = {"fc.up_blocks": packed.reshape(*exponents.shape, 16), "fc.up_scales": exponents}
    return Case(stored, {"quant_method": "mxfp4"}, weight.swapaxes(1, 2).copy(), "fc.up")


BLOCKS = {"quant_method": "fp8", "weight_block_size": [8, 16]}
CASES = {
    "tensor": fp8((5, 7), (5, 7), "weight_scale", {"quant_method": "fp8"}, ()),
    "ComfyUI": fp8((4, 3, 2, 2), (4, 3, 2, 2), "scale_weight", None, (1,)),
    "channel": fp8((6, 9), (1, 9), "weight_scale", compressed(strategy="channel"), None, BF16),
    "flat channel": fp8((6, 6), (1, 6), "weight_scale", None, (6,)),
    "blocks": fp8((16, 48), (8, 16), "weight_scale_inv", None),
    "ragged blocks": fp8((12, 40), (8, 16), "weight_scale_inv", BLOCKS, None, BF16),
    "experts": fp8((3, 12, 40), (1, 8, 16), "weight_scale_inv", BLOCKS),
    "int4": int4((5, 36), 12, symmetric=True),
    "int4 with zero points": int4((11, 32), 16, symmetric=False),
    "int4 alone": int4((3, 64), 32, symmetric=True, config=False),
    "mxfp4": mxfp4((5, 96)),
    "gpt-oss": mxfp4((2, 5, 64)),
}
each_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES)


def folder(parent, stored, config):
    path = parent / "model"
    path.mkdir()
    arrays = {name: np.asarray(array) for name, array in stored.items()}
    pthrs.save(arrays | BIAS, path / "model.safetensors")
    if config:
        (path / "config.json").write_text(json.dumps({"quantization_config": config}))
    return path


@each_case
def test_the_weights_come_without_their_scales(tmp_path, case):
    path = folder(tmp_path, case.stored, case.config)
    for dtype in ("float32", "float64", BF16, "float16"):
        wanted = {name: a.astype(dtype) for name, a in {case.name: case.weight, **BIAS}.items()}
        assert_same(dict(sorted(pthrs.load(path, dtype=dtype).items())), wanted)
    with pthrs.open(path) as checkpoint:
        assert_identical(dict(checkpoint.stream(dtype="fp32"))[case.name], case.weight)
        assert_identical(pthrs.load_object(checkpoint, dtype="fp32")[case.name], case.weight)
        assert set(checkpoint.load()) == {*case.stored, *BIAS}


@each_case
def test_slices_and_small_steps(tmp_path, case, monkeypatch):
    monkeypatch.setattr(staging, "_STEP_ELEMENTS", 23)
    rng = random.Random(0)
    with pthrs.open(folder(tmp_path, case.stored, case.config)) as checkpoint:
        for _ in range(15):
            index = serving.random_index(rng, case.weight.shape)
            found = checkpoint.read(case.name, index=index, dtype="float32")
            assert_identical(found, serving.indexed(case.weight, index))


@each_case
def test_the_writers(tmp_path, case):
    path = folder(tmp_path, case.stored, case.config)
    wanted = {case.name: case.weight.astype(BF16), "norm.weight": np.ones(3, BF16)}
    pthrs.convert(path, tmp_path / "flat.pt", dtype="bf16")
    pthrs.rewrite(path, f"{tmp_path}/rewritten/", dtype="bf16")
    for output in ("flat.pt", "rewritten"):
        assert_same(dict(sorted(pthrs.load(tmp_path / output, dtype="stored").items())), wanted)
    if case.config:
        assert "quantization_config" not in (tmp_path / "rewritten/config.json").read_text()


def test_a_worker_dequantizes_its_shard(tmp_path):
    case = CASES["int4 with zero points"]
    path = folder(tmp_path, case.stored, case.config)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        pthrs.convert(path, tmp_path / "out", dtype="fp32", policy=one_each, executor=pool)
    assert_identical(pthrs.load(tmp_path / "out")[case.name], case.weight)


def test_a_shard_opened_alone_finds_the_config_beside_it(tmp_path):
    case = CASES["ragged blocks"]
    path = folder(tmp_path, case.stored, case.config) / "model.safetensors"
    assert_identical(pthrs.load(path, dtype="fp32")["fc.weight"], case.weight)
    # Twelve rows with two scales could be blocks of six.
    with pytest.raises(pthrs.UnsupportedError, match=r"\(6, 16\) or of \(8, 16\).*config\.json"):
        pthrs.load(path.read_bytes(), dtype="fp32")


def one_each(tensors, cost):
    return [[pthrs.Piece(each.name, (0,) * len(each.shape), each.shape)] for each in tensors]


def test_scales_in_another_shard_and_under_a_root(tmp_path):
    case = CASES["blocks"]
    arrays = {f"model.{name}": np.asarray(array) for name, array in case.stored.items()}
    pthrs.save(arrays, tmp_path / "out", policy=one_each)
    loaded = pthrs.load(tmp_path / "out", root="model", dtype="fp32", rename={"fc.": ""})
    assert_same(loaded, {"weight": case.weight})


def test_a_pattern_chooses_which_weights(tmp_path):
    case = CASES["blocks"]
    other = {name.replace("fc.", "head."): array for name, array in case.stored.items()}
    path = folder(tmp_path, case.stored | other, None)
    loaded = pthrs.load(path, dtype={"head.weight": "stored", "*": "fp16"})
    assert set(loaded) == {"fc.weight", *other, *BIAS}
    assert_identical(loaded["fc.weight"], case.weight.astype("float16"))
    assert_identical(loaded["head.weight_scale_inv"], other["head.weight_scale_inv"])


@pytest.mark.parametrize(
    ("case", "part"),
    [
        ("ragged blocks", "fc.weight_scale_inv"),
        ("channel", "fc.weight_scale"),
        ("int4", "fc.weight_scale"),
        ("int4", "fc.weight_shape"),
        ("int4 with zero points", "fc.weight_zero_point"),
        ("gpt-oss", "fc.up_scales"),
    ],
)
@pytest.mark.parametrize("fault", ["missing", "cut short"])
def test_a_part_that_does_not_fit_is_named(tmp_path, case, part, fault):
    stored = dict(CASES[case].stored)
    whole = stored.pop(part)
    if fault == "cut short":
        stored[part] = whole[:-1]
    path = folder(tmp_path, stored, CASES[case].config)
    with pytest.raises(pthrs.CorruptCheckpointError, match=f"'{part}'"):
        pthrs.load(path, dtype="bf16")
    assert_same(pthrs.load(path, names="norm", dtype="fp32"), BIAS)


def test_float8_without_a_scale_is_a_weight(tmp_path):
    stored = {"fc.weight": np.ones((2, 2), FP8), "fc.scale": np.ones(2, FP8)}
    loaded = pthrs.load(folder(tmp_path, stored, None), dtype="fp16")
    assert {name: array.dtype for name, array in loaded.items()} == dict.fromkeys(loaded, "float16")
    assert len(loaded) == 3


@pytest.mark.parametrize("other", ["fc.input_scale", "head.weight_scale"])
def test_other_names_show_that_a_scale_is_missing(tmp_path, other):
    codes = np.ones((2, 2), FP8)
    stored = {"fc.weight": codes, "head.weight": codes, other: np.float32(2)}
    with pytest.raises(pthrs.CorruptCheckpointError, match=r"'fc\.weight_scale' is missing"):
        pthrs.load(folder(tmp_path, stored, None), dtype="fp16")


def test_codes_whose_scale_is_a_plain_number_do_not_pass_for_weights():
    codes = forge.tensor(np.ones((2, 2), FP8).view("uint8"), "float8_e4m3fn")
    with pytest.raises(pthrs.CorruptCheckpointError, match=r"'fc\.weight_scale' is missing"):
        pthrs.load(forge.checkpoint({"fc.weight": codes, "fc.weight_scale": 0.25}), dtype="fp32")
    cast = pthrs.load(forge.checkpoint({"fc.weight": codes, "loss_scale": 0.25}), dtype="fp32")
    assert_identical(cast["fc.weight"], np.ones((2, 2), "float32"))


@pytest.mark.parametrize(("shape", "block"), [((21, 21), (12, 12)), ((60, 21), (12, 12))])
def test_without_a_config_ragged_blocks_are_not_guessed(tmp_path, shape, block):
    case = fp8(shape, block, "weight_scale_inv", None)
    with pytest.raises(pthrs.UnsupportedError, match="gives weight_block_size"):
        pthrs.load(folder(tmp_path, case.stored, None), dtype="fp32")


def test_without_a_config_a_whole_axis_shows_the_size_of_square_blocks(tmp_path):
    case = fp8((13, 32), (8, 8), "weight_scale_inv", None)
    loaded = pthrs.load(folder(tmp_path, case.stored, None), dtype="fp32")
    assert_identical(loaded["fc.weight"], case.weight)


def test_a_weights_scale_may_be_float8(tmp_path):
    stored = {"fc.weight": np.ones((2, 2), FP8), "fc.weight_scale": np.full(1, 4, FP8)}
    loaded = pthrs.load(folder(tmp_path, stored, None), dtype="fp32")
    assert_identical(loaded["fc.weight"], np.full((2, 2), 4, "float32"))


@pytest.mark.parametrize("part", ["fc.weight_offset", "fc.weight_scale_inv"])
def test_a_part_that_would_be_ignored_is_refused(tmp_path, part):
    stored = CASES["tensor"].stored | {part: np.float32(3)}
    with pytest.raises(pthrs.UnsupportedError, match="cannot undo"):
        pthrs.load(folder(tmp_path, stored, None), dtype="fp16")


def test_weights_that_need_their_inputs_rotated_are_refused(tmp_path):
    case = CASES["channel"]
    rotation = {"type": "hadamard", "apply": [{"targets": ["Linear"], "location": "input"}]}
    config = case.config | {"transform_config": {"config_groups": {"v": rotation}}}
    with pytest.raises(pthrs.UnsupportedError, match="transform_config"):
        pthrs.load(folder(tmp_path, case.stored, config), dtype="fp16")


def test_a_floating_buffer_gets_codes_only_with_their_scale(tmp_path):
    case = CASES["blocks"]
    codes = case.stored["fc.weight"]
    out = np.zeros(codes.shape, "float32")
    with pthrs.open(folder(tmp_path, case.stored, None)) as checkpoint:
        refusal = r"without their scale 'fc\.weight_scale_inv'; pass a floating dtype"
        with pytest.raises(pthrs.UnsupportedError, match=refusal):
            checkpoint.read("fc.weight", out=out)
        with pytest.raises(pthrs.UnsupportedError, match=refusal):
            checkpoint.load(out={"fc.weight": out})
        assert not out.any()

        assert_identical(checkpoint.read("fc.weight", out=out, dtype="fp32"), case.weight)
        checkpoint.load(names=["fc.weight", "fc.weight_scale_inv"], out={"fc.weight": out})
        assert_identical(out, codes.astype("float32"))
        assert_identical(checkpoint.read("fc.weight", out=np.zeros_like(codes)), codes)


def test_integer_codes_do_not_fill_a_floating_buffer(tmp_path):
    stored = {"fc.weight": np.ones((2, 2), "int8"), "fc.weight_scale": np.float32(2)}
    refusal = pytest.raises(pthrs.UnsupportedError, match="read them without out")
    with pthrs.open(folder(tmp_path, stored, None)) as checkpoint, refusal:
        checkpoint.read("fc.weight", out=np.zeros((2, 2), "float32"), dtype="fp32")


@pytest.mark.parametrize(
    "names",
    [
        ("fc.weight", "fc.scale"),
        ("w.qdata", "w.scale"),
        ("fc.weight", "fc.qscale_weight"),
        ("fc.weight", "fc.weights_scaling_factor"),
        ("fc.weight", "fc.weight_inv_scale"),
    ],
)
def test_float8_of_an_unknown_scheme_is_refused(tmp_path, names):
    stored = dict(zip(names, [np.ones((2, 2), FP8), np.ones((2, 1), "float32")], strict=True))
    with pytest.raises(pthrs.UnsupportedError, match=f"'{names[1]}'.*leave dtype out"):
        pthrs.load(folder(tmp_path, stored, None), dtype="fp16")


@pytest.mark.parametrize(
    "names",
    [
        ("fc.weight", "fc.weight_scale"),
        ("fc.qweight", "fc.scales"),
        ("fc.weight", "fc.weight.absmax"),
        ("fc.weight", "fc.SCB"),
    ],
)
def test_integers_of_an_unknown_scheme_stay_with_their_scales(tmp_path, names):
    stored = dict(zip(names, [np.ones((2, 2), "int8"), np.full(2, 1e-9, "float32")], strict=True))
    loaded = pthrs.load(folder(tmp_path, stored, None), dtype="fp16", cast="all")
    assert loaded.pop("norm.weight").dtype == "float16"
    assert_same({name: loaded[name] for name in names}, stored)


def test_a_structure_is_not_dequantized():
    codes = forge.Storage(np.full(4, 0x38, "uint8"), "float8_e4m3fn")
    model = {"weight": forge.view(codes, 0, (2, 2), (2, 1)), "weight_scale": forge.tensor(0.5)}
    data = forge.checkpoint({"model": model, "epoch": 1})
    assert_same(pthrs.load(data, dtype="fp32"), {"model.weight": np.full((2, 2), 0.5, "float32")})
    with pytest.raises(pthrs.UnsupportedError, match=r"'model\.weight'.*pthrs\.convert"):
        pthrs.load_object(data, dtype="fp32")
