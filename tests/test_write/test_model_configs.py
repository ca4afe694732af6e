"""`rewrite` of a model folder: what it changes in `config.json`, and what it takes from there."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file

import pthrs
from support import forge
from support.model_folders import CONFIG, TENSORS, built, dtypes, files


def rewritten(tmp_path, layout, **keywords):
    pthrs.rewrite(built(tmp_path / "old", layout), tmp_path / "new", **keywords)
    return tmp_path / "new"


def config_after(tmp_path, config, **keywords):
    layout = {"config.json": config, "model.safetensors": TENSORS}
    return (rewritten(tmp_path, layout, **keywords) / "config.json").read_bytes()


@pytest.mark.parametrize(
    "template",
    [
        '{"torch_dtype":"@"}',
        '{\r\n\t"dtype" : "@",\r\n\t"eps": 1E-05, "limit": Infinity, "name": "é\\u00e9"\r\n}',
        '\ufeff{"dtype": "@", "torch_dtype": "@"}\n\n',
        '{"dtype": null, "text_config": {"dtype": "@", "x": {"model_type": "", "dtype": "@"}}}',
        '{"d\\u0074ype": "@", "note": "\\"dtype\\": \\"float32\\" {[\\\\", "torch_dtype": "@"}',
        '{"quantization_config": null, "ssm": {"dtype": "float32"}, "dtype": "@"}',
        '{"list": [{"dtype": "float32"}, "dtype", "float32"], "router_dtype": "float32"}',
        '{"dtype": "auto", "torch_dtype": {"": "float32"}, "a_config": {"dtype": "int8"}}',
        '["dtype", "float32"]',
    ],
)
def test_only_the_dtype_changes(template, tmp_path):
    after = config_after(tmp_path, template.replace("@", "float32"), dtype="bf16")
    assert after.decode() == template.replace("@", "bfloat16")


@pytest.mark.parametrize(
    ("dtype", "expected"),
    [
        (None, "float64"),
        ("stored", "float64"),
        ({"a.bias": "fp16"}, "float64"),
        ({"a.weight": "fp16"}, "float16"),
        ({"*.bias": "fp32", "*": "bf16"}, "bfloat16"),
    ],
)
def test_it_gets_a_dtype_that_most_of_the_model_was_given(dtype, expected, tmp_path):
    assert (
        json.loads(config_after(tmp_path, '{"dtype": "float64"}', dtype=dtype))["dtype"] == expected
    )


def test_an_adapter_has_no_say_in_its_models_config(tmp_path):
    layout = {"config.json": CONFIG, "adapter_model.safetensors": TENSORS}
    assert (rewritten(tmp_path, layout, dtype="fp16") / "config.json").read_text() == CONFIG


def test_a_config_that_cannot_be_read_matters_only_if_it_must_change(tmp_path):
    with pytest.raises(pthrs.CorruptCheckpointError, match=r"'config.json'.* not valid JSON"):
        config_after(tmp_path, CONFIG[:-3], dtype="fp16")
    assert config_after(tmp_path, CONFIG[:-3]).decode() == CONFIG[:-3]


def test_integer_codes_keep_their_scales_and_their_config(tmp_path):
    config = '{"dtype": "@", "quantization_config": {"quant_method": "gptq", "dtype": "float32"}}'
    quantized = {"q.qweight": np.ones((2, 8), np.int32), "q.scales": np.ones((1, 8), np.float32)}
    layout = {
        "config.json": config.replace("@", "float32"),
        "model.safetensors": TENSORS | quantized,
    }
    new = rewritten(tmp_path, layout, dtype="fp16")
    assert (new / "config.json").read_text() == config.replace("@", "float16")
    loaded = load_file(new / "model.safetensors")
    assert [loaded[name].dtype for name in ("a.weight", *quantized)] == ["f2", "i4", "f4"]


@pytest.mark.parametrize("in_place", [False, True])
def test_weights_that_the_config_names(in_place, tmp_path):
    layout = {
        "config.json": '{"transformers_weights": "own.safetensors"}',
        "own.safetensors": TENSORS,
    }
    old = built(tmp_path / "old", layout)
    pthrs.rewrite(old, new := old if in_place else tmp_path / "new", dtype="fp16", overwrite=True)
    assert dtypes(new) == {"own.safetensors": {"float16"}}
    assert (new / "config.json").read_text() == layout["config.json"]
    pthrs.rewrite(new, new, format="torch", overwrite=True)
    assert files(new) == ["config.json", "pytorch_model.bin"]
    assert (new / "config.json").read_text() == '{"transformers_weights": null}'


def tied(head="shared"):
    """A pickle whose head is its embedding, equals it or differs from it. Another pair is tied."""
    values = TENSORS["a.weight"]
    embedding, other = forge.tensor(values), forge.tensor(np.ones(3, np.float32))
    heads = {
        "shared": embedding,
        "equal": forge.tensor(values),
        "other": forge.tensor(values.T.copy()),
    }
    names = "lm_head.weight", "model.embed_tokens.weight", "first.weight", "second.weight"
    return forge.checkpoint(dict(zip(names, (heads[head], embedding, other, other), strict=True)))


@pytest.mark.parametrize(
    ("config", "head", "once"),
    [
        ({"tie_word_embeddings": True}, "shared", True),
        ({"tie_word_embeddings": True}, "equal", True),
        ({"tie_word_embeddings": True}, "other", False),
        ({"text_config": {"tie_word_embeddings": True}}, "shared", False),
        (
            {"tie_word_embeddings": False, "text_config": {"tie_word_embeddings": True}},
            "shared",
            False,
        ),
        ({"model_type": "llama"}, "shared", False),
        ({"model_type": "llama"}, "equal", False),
        ({"model_type": "custom", "auto_map": {}}, "shared", False),
        ({}, "shared", False),
    ],
)
def test_a_weight_that_it_ties_is_written_once(config, head, once, tmp_path):
    layout = {"config.json": json.dumps(config), "pytorch_model.bin": tied(head)}
    names = load_file(rewritten(tmp_path, layout, format="safetensors") / "model.safetensors")
    assert names.keys() - {"lm_head.weight"} == {
        "model.embed_tokens.weight",
        "first.weight",
        "second.weight",
    }
    assert ("lm_head.weight" not in names) == once


@pytest.mark.parametrize(
    "keywords",
    [
        {"format": "safetensors", "drop": "model"},
        {"format": "safetensors", "dtype": {"model.*": "fp16"}},
        {"format": "torch"},
    ],
)
def test_a_head_stays_if_nothing_else_would_give_it(keywords, tmp_path):
    layout = {"config.json": '{"tie_word_embeddings": true}', "pytorch_model.bin": tied()}
    loaded = pthrs.load(rewritten(tmp_path, layout, **keywords))
    np.testing.assert_array_equal(loaded["lm_head.weight"], TENSORS["a.weight"])


@pytest.fixture
def fp8(tmp_path):
    # Four float8 codes of 1.0, and a float32 scale of 2.0.
    header = {
        "a.weight": {"dtype": "F8_E4M3", "shape": [2, 2], "data_offsets": [0, 4]},
        "a.weight_scale": {"dtype": "F32", "shape": [], "data_offsets": [4, 8]},
    }
    text = json.dumps(header).encode()
    data = b"\x38" * 4 + np.float32(2).tobytes()
    layout = {
        "model.safetensors": len(text).to_bytes(8, "little") + text + data,
        "config.json": '{"quantization_config": {"quant_method": "fp8"}}',
        "hf_quant_config.json": "{}",
    }
    return built(tmp_path / "fp8", layout)


def test_dequantizing_leaves_nothing_that_says_otherwise(fp8):
    weights = fp8 / "model.safetensors"
    with pytest.raises(pthrs.UnsupportedError, match="give the folder"):
        pthrs.rewrite(weights, weights, dtype="fp16", overwrite=True)
    pthrs.rewrite(fp8, fp8, dtype="fp16", overwrite=True)
    assert files(fp8) == ["config.json", "model.safetensors"]
    assert load_file(weights)["a.weight"].tolist() == [[2, 2], [2, 2]]


def test_codes_are_not_put_beside_a_config_of_plain_weights(fp8, tmp_path):
    plain = built(tmp_path / "plain", {"config.json": CONFIG})
    with pytest.raises(pthrs.UnsupportedError, match=r"it is quantized.*pass a dtype"):
        pthrs.convert(fp8, f"{plain}/")
    with pytest.raises(pthrs.UnsupportedError, match=r"it is quantized.*pass a dtype"):
        pthrs.convert(fp8, tmp_path / "new", like=plain)


def test_like_says_quantized_just_when_there_are_scales(fp8, tmp_path):
    widened = {"a.weight": np.ones((2, 2), np.float32), "a.weight_scale": np.array(2, np.float32)}
    pthrs.save(widened, tmp_path / "codes", like=fp8)
    assert "quantization_config" in (tmp_path / "codes/config.json").read_text()
    for destination in (tmp_path / "true", fp8):
        pthrs.convert(fp8, destination, like=fp8, dtype="fp16", overwrite=True)
        assert files(destination) == ["config.json", "model.safetensors"]
        assert json.loads((destination / "config.json").read_text()) == {}
