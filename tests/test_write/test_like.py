"""`like=`: finding a model in a checkpoint, and the folder that it becomes."""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file

import pthrs
from support import fixtures, forge
from support.model_folders import CONFIG, TENSORS, built, files
from support.writing import contents

TUNED = {name: array + 1 for name, array in TENSORS.items()}
KEPT = {"config.json": CONFIG, "tokenizer.json": "{}", "templates/chat.jinja": "hello"}
LEFT_OUT = {
    "pytorch_model.bin": TENSORS,
    "tf_model.h5": "",
    "onnx/model.onnx": "",
    "onnx/config.json": "{}",
    "optimizer.pt": TENSORS,
    "trainer_state.json": "{}",
    "checkpoint-5/model.safetensors": TENSORS,
    "checkpoint-5/config.json": CONFIG,
    ".git/HEAD": "",
}


@pytest.fixture
def base(tmp_path):
    return built(tmp_path / "base", KEPT | LEFT_OUT | {"model.safetensors": TENSORS})


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def state(tensors=TUNED, prefix=""):
    return {prefix + name: forge.tensor(array) for name, array in tensors.items()}


@pytest.mark.parametrize(
    "saved",
    [
        state(),
        {"epoch": 1, "state_dict": state(prefix="net."), "head": state({"a.bias": np.ones(2)})},
        {"app": {"model": state(prefix="module._orig_mod.")}},
        {name.replace(".", "._checkpoint_wrapped_module."): t for name, t in state().items()},
    ],
    ids=["plain", "lightning", "compiled", "wrapped"],
)
def test_the_model_is_found_under_any_prefix(saved, base, out):
    pthrs.convert(forge.checkpoint(saved), out, like=base, dtype="fp16")
    assert files(out) == files(KEPT | {"model.safetensors": ""})
    wanted = {name: array.astype(np.float16) for name, array in TUNED.items()}
    np.testing.assert_equal(load_file(out / "model.safetensors"), wanted)
    assert (out / "config.json").read_text() == CONFIG.replace("float32", "float16")


def test_the_config_gets_the_dtype_that_the_source_has(base, out):
    pthrs.save({name: array.astype("f2") for name, array in TUNED.items()}, out, like=base)
    assert json.loads((out / "config.json").read_text())["dtype"] == "float16"


@pytest.mark.parametrize(
    ("saved", "message"),
    [
        ({"model": state(), "ema": state()}, "'model', 'ema' each fit.*root="),
        ({"m": state({"a.weight": TUNED["a.weight"]})}, "under 'm', it lacks 'a.bias', 'b.weight'"),
        (state(TUNED | {"c.weight": np.ones(2)}), "also has 'c.weight'"),
        (state(TUNED | {"a.bias": np.ones(2)}), r"'a.bias' have other shapes.*\[2\] for \[16\]"),
        (state({"x": np.ones(2)}), "lacks"),
    ],
)
def test_a_source_that_does_not_fit_is_refused(saved, message, base, out):
    with pytest.raises(pthrs.UnsupportedError, match=message):
        pthrs.convert(forge.checkpoint(saved), out, like=base)
    assert not out.exists()


def test_with_a_root_differences_are_only_told_of(base, out):
    source = forge.checkpoint({"m": state(TUNED | {"c.weight": np.ones(2)})})
    with pytest.warns(pthrs.CheckpointWarning, match="also has 'c.weight'"):
        pthrs.convert(source, out, like=base, root="m")
    assert "c.weight" in load_file(out / "model.safetensors")


@pytest.mark.parametrize("head", ["shared", "equal", "other"])
def test_a_head_that_the_base_does_without_must_be_the_embedding(head, tmp_path, out):
    values = TUNED["a.weight"]
    layout = {"config.json": "{}", "model.safetensors": {"model.embed_tokens.weight": values}}
    embedding = forge.tensor(values)
    heads = {"shared": embedding, "equal": forge.tensor(values), "other": forge.tensor(-values)}
    source = forge.checkpoint(
        {"model.embed_tokens.weight": embedding, "lm_head.weight": heads[head]}
    )
    base = built(tmp_path / "base", layout)
    if head == "other":
        with pytest.raises(pthrs.UnsupportedError, match=r"also has 'lm_head\.weight'"):
            pthrs.convert(source, out, like=base)
    else:
        pthrs.convert(source, out, like=base)
        assert list(load_file(out / "model.safetensors")) == ["model.embed_tokens.weight"]


def test_a_base_with_no_weights_takes_the_model_that_load_would_find(tmp_path, out):
    source = forge.checkpoint({"epoch": 1, "state_dict": state()})
    pthrs.convert(source, out, like=built(tmp_path / "base", KEPT))
    np.testing.assert_equal(load_file(out / "model.safetensors"), TUNED)


def test_a_trainers_checkpoint_may_be_its_own_base(tmp_path, out):
    source = built(shutil.copytree(fixtures.FOLDER / "ranks/zero3", tmp_path / "step"), KEPT)
    before = contents(source)
    pthrs.convert(source, out, like=source)
    assert files(out) == files(KEPT | {"model.safetensors": ""})
    np.testing.assert_equal(load_file(out / "model.safetensors"), pthrs.load(source))
    assert contents(source) == before


def test_weights_take_the_names_of_the_bases_library(tmp_path, out):
    layout = {"config.json": "{}", "diffusion_pytorch_model.bin": TENSORS}
    pthrs.save(TUNED, out, like=built(tmp_path / "base", layout))
    assert files(out) == ["config.json", "diffusion_pytorch_model.safetensors"]


@pytest.mark.parametrize(
    ("layout", "message"),
    [
        ({"model.safetensors": TENSORS}, "no config.json"),
        (
            {
                "config.json": "{}",
                "modules.json": '[{"path": "2_Dense"}]',
                "model.safetensors": TENSORS,
                "2_Dense/model.safetensors": TENSORS,
            },
            "further weights in '2_Dense",
        ),
    ],
)
def test_a_base_that_one_source_cannot_fill(layout, message, tmp_path, out):
    with pytest.raises(pthrs.UnsupportedError, match=message):
        pthrs.save(TUNED, out, like=built(tmp_path / "base", layout))


def test_under_an_automatic_root_the_prefix_is_still_found(base, out):
    source = forge.checkpoint({"epoch": 1, "state_dict": state(prefix="net.")})
    pthrs.convert(source, out, like=base, root="auto")
    np.testing.assert_equal(load_file(out / "model.safetensors"), TUNED)


def test_with_no_weights_to_compare_a_lone_prefix_is_for_the_caller_to_judge(tmp_path, out):
    source = forge.checkpoint({"epoch": 1, "state_dict": state(prefix="net.")})
    base = built(tmp_path / "base", KEPT)
    with pytest.raises(pthrs.UnsupportedError, match=r"pass root='state_dict\.net'"):
        pthrs.convert(source, out, like=base)
    pthrs.convert(source, out, like=base, root="state_dict.net")
    np.testing.assert_equal(load_file(out / "model.safetensors"), TUNED)


def test_an_adapter_is_only_like_an_adapter(tmp_path, out):
    adapter = built(tmp_path / "adapter", {"adapter_model.safetensors": TENSORS})
    with pytest.raises(pthrs.UnsupportedError, match="it is an adapter"):
        pthrs.convert(adapter, out, like=built(tmp_path / "whole", KEPT))
    pthrs.convert(adapter, out, like=built(tmp_path / "peft", {"adapter_config.json": "{}"}))
    assert files(out) == ["adapter_config.json", "adapter_model.safetensors"]


@pytest.mark.parametrize("buffer", ["embeddings.position_ids", "h.0.attn.bias"])
def test_a_buffer_that_transformers_no_longer_saves_is_not_missed(buffer, tmp_path, out):
    base = built(tmp_path / "base", KEPT | {"model.safetensors": TENSORS | {buffer: np.arange(4)}})
    pthrs.convert(forge.checkpoint({"model": state()}), out, like=base)
    np.testing.assert_equal(load_file(out / "model.safetensors"), TUNED)


def test_a_head_beside_the_model_is_told_of(base, out):
    source = forge.checkpoint(state(prefix="bert.") | state({"classifier.weight": np.ones(2)}))
    with pytest.warns(pthrs.CheckpointWarning, match=r"left out 'classifier\.weight'"):
        pthrs.convert(source, out, like=base)
    np.testing.assert_equal(load_file(out / "model.safetensors"), TUNED)


def test_the_bases_other_weights_are_told_of(tmp_path, out):
    base = built(tmp_path / "base", KEPT | {"model.safetensors": TENSORS, "voices.pt": TENSORS})
    with pytest.warns(pthrs.CheckpointWarning, match=r"left out 'voices\.pt'"):
        pthrs.save(TUNED, out, like=base)


def test_plain_weights_go_into_a_quantized_folder_only_with_a_new_config(out):
    config = json.dumps({"quantization_config": {"quant_method": "fp8"}})
    built(out, {"config.json": config, "model.safetensors": TENSORS})
    with pytest.raises(pthrs.UnsupportedError, match=r"not quantized.*like="):
        pthrs.save(TUNED, f"{out}/", overwrite=True)
    pthrs.save(TUNED, out, like=out, overwrite=True)
    assert json.loads((out / "config.json").read_text()) == {}
    np.testing.assert_equal(load_file(out / "model.safetensors"), TUNED)
