"""`pthrs.torch.from_pretrained` gives the models that transformers' own does."""

import copy
import importlib
import shutil
from types import SimpleNamespace

import pytest

import pthrs
from support import ranks
from support.servers import HttpServer

SMALL = {"vocab_size": 64, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2}
SMALL |= {"num_attention_heads": 2, "num_key_value_heads": 2}
KINDS = {
    "llama": ("AutoModelForCausalLM", SMALL),
    "mixtral": ("AutoModelForCausalLM", SMALL | {"num_local_experts": 12}),
    "gpt2": ("AutoModelForCausalLM", {"vocab_size": 64, "n_embd": 16, "n_layer": 1, "n_head": 2}),
    "t5": (
        "AutoModelForSeq2SeqLM",
        {"vocab_size": 64, "d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 1, "num_heads": 2},
    ),
}


@pytest.fixture(scope="module")
def from_pretrained(library):
    library("transformers")
    return importlib.import_module("pthrs.torch").from_pretrained


@pytest.fixture(scope="module")
def saved_model(library, tmp_path_factory):
    """Gives a kind's folder, its `Auto` class, and the model that transformers loads from there."""
    torch, transformers = library("torch"), library("transformers")
    made = {}

    def saved_model(kind):
        if kind not in made:
            auto, sizes = getattr(transformers, KINDS[kind][0]), KINDS[kind][1]
            model = auto.from_config(transformers.AutoConfig.for_model(kind, **sizes))
            model.generation_config.max_new_tokens = 7
            model.save_pretrained(folder := tmp_path_factory.mktemp(kind))
            wanted = auto.from_pretrained(folder)
            made[kind] = SimpleNamespace(torch=torch, folder=folder, auto=auto, wanted=wanted)
        return made[kind]

    return saved_model


def assert_same_model(model, saved):
    tokens = saved.torch.tensor([[1, 5, 9, 33]])
    inputs = {"decoder_input_ids": tokens} if model.config.is_encoder_decoder else {}
    assert type(model) is type(saved.wanted)
    assert saved.torch.equal(model(tokens, **inputs).logits, saved.wanted(tokens, **inputs).logits)
    assert len(list(model.parameters())) == len(list(saved.wanted.parameters()))
    assert model.generation_config.max_new_tokens == 7


@pytest.mark.parametrize("source", ["folder", "training checkpoint", "zero", "url", "archive"])
@pytest.mark.parametrize("kind", KINDS)
def test_any_source_gives_the_same_logits(from_pretrained, saved_model, tmp_path, kind, source):
    saved = saved_model(kind)
    if source == "folder":
        model = from_pretrained(saved.auto, saved.folder)
    elif source == "archive":
        archive = shutil.make_archive(tmp_path / "a", "zip", saved.folder.parent, saved.folder.name)
        model = from_pretrained(saved.auto, archive)
    elif source == "url":
        with HttpServer(saved.folder) as server:
            model = from_pretrained(saved.auto, f"{server.url}/")
    elif source == "zero":
        arrays = {name: p.detach().numpy() for name, p in saved.wanted.named_parameters()}
        ranks.write(tmp_path, ranks.zero(3, 2, [arrays]))
        model = from_pretrained(saved.auto, tmp_path, like=saved.folder)
    else:
        state = {f"module.{name}": tensor for name, tensor in saved.wanted.state_dict().items()}
        saved.torch.save({"model": state, "step": 9}, tmp_path / "last.pt")
        model = from_pretrained(type(saved.wanted), tmp_path / "last.pt", like=saved.folder)
    assert_same_model(model, saved)


def test_the_config_is_found_beside_a_file_or_given(from_pretrained, saved_model, tmp_path):
    saved = saved_model("llama")
    weights = saved.folder / "model.safetensors"
    assert_same_model(from_pretrained(saved.auto, weights), saved)
    with HttpServer(saved.folder) as server, pthrs.open(weights.read_bytes()) as checkpoint:
        assert_same_model(from_pretrained(saved.auto, f"{server.url}/{weights.name}"), saved)
        assert_same_model(from_pretrained(saved.auto, checkpoint, like=server.url), saved)
        assert from_pretrained(saved.auto, checkpoint, config=saved.wanted.config).lm_head
    assert_same_model(from_pretrained(saved.auto, saved.folder, config=saved.wanted.config), saved)
    with pytest.raises(FileNotFoundError, match=r"no config\.json; pass like="):
        from_pretrained(saved.auto, shutil.copy(weights, tmp_path))


def test_other_keywords_go_to_transformers(from_pretrained, saved_model):
    saved = saved_model("llama")
    keywords = {"dtype": "bfloat16", "attn_implementation": "eager", "rms_norm_eps": 0.5}
    model, report = from_pretrained(saved.auto, saved.folder, output_loading_info=True, **keywords)
    wanted = saved.auto.from_pretrained(saved.folder, **keywords)
    assert not report["missing_keys"]
    assert (model.dtype, model.config._attn_implementation) == (saved.torch.bfloat16, "eager")
    assert_same_model(model, SimpleNamespace(torch=saved.torch, wanted=wanted))


def test_float8_codes_are_dequantized_for_a_plain_config(from_pretrained, saved_model, tmp_path):
    saved, name = saved_model("llama"), "model.layers.0.mlp.up_proj.weight"
    state = saved.wanted.state_dict()
    codes = (state[name] * 64).to(saved.torch.float8_e4m3fn)
    state |= {name: codes, f"{name}_scale": saved.torch.tensor(1 / 64)}
    saved.torch.save(state, tmp_path / "model.pt")
    model = from_pretrained(saved.auto, tmp_path / "model.pt", like=saved.folder)
    assert model.state_dict()[name].equal(codes.float() / 64)


@pytest.mark.parametrize("dtype", ["int8", "float8_e4m3fn"])
def test_codes_are_not_cast_for_lack_of_a_quantizer(from_pretrained, saved_model, tmp_path, dtype):
    saved = saved_model("llama")
    name = "model.layers.0.mlp.up_proj.weight"
    state = saved.wanted.state_dict()
    state[name] = (state[name] * 1024).to(getattr(saved.torch, dtype))
    state[f"{name}_scale"] = saved.torch.tensor(1 / 1024)
    saved.torch.save(state, tmp_path / "model.pt")
    config = copy.deepcopy(saved.wanted.config)
    config.quantization_config = {"quant_method": "unheard of"}
    with pytest.raises(pthrs.UnsupportedError, match="would take them for weights"):
        from_pretrained(saved.auto, tmp_path / "model.pt", config=config)


def test_other_weights_than_were_meant_are_refused(from_pretrained, saved_model, tmp_path):
    saved = saved_model("llama")
    for keyword in ("subfolder", "revision"):
        with pytest.raises(TypeError, match=f"{keyword} does not choose the weights"):
            from_pretrained(saved.auto, saved.folder, **{keyword: "step900"})

    folder = shutil.copytree(saved.folder, tmp_path / "tuned")
    (folder / "adapter_config.json").write_text('{"peft_type": "LORA"}')
    with pytest.raises(pthrs.UnsupportedError, match="load_adapter"):
        from_pretrained(saved.auto, folder)
    assert_same_model(from_pretrained(saved.auto, folder, member="model.safetensors"), saved)


def test_a_source_that_does_not_fit_is_refused(from_pretrained, saved_model, tmp_path):
    saved, path = saved_model("llama"), tmp_path / "last.ckpt"
    state = saved.wanted.state_dict()

    def load(content, **keywords):
        saved.torch.save(content, path)
        return from_pretrained(saved.auto, path, like=saved.folder, **keywords)

    inside = {"state_dict": {f"net.{name}": tensor for name, tensor in state.items()}}
    with pytest.raises(RuntimeError, match=r"pass root='state_dict\.net'"):
        load(inside)
    assert_same_model(load(inside, root="state_dict.net"), saved)

    headless = {name: tensor for name, tensor in state.items() if name != "lm_head.weight"}
    with pytest.raises(RuntimeError, match=r"missing key\(s\) 'lm_head\.weight'.*strict=False"):
        load(headless)
    assert load(headless, strict=False).model.norm.weight.equal(state["model.norm.weight"])

    huge = state["lm_head.weight"] * 1e8
    huge[0, 0] = float("nan")
    with pytest.raises(pthrs.UnsupportedError, match="infinite in float16"):
        load(state | {"lm_head.weight": huge}, dtype="float16")

    ranks.write(tmp_path, ranks.dtensors(ranks.numbers(a=(4, 2)), (2,)))
    with pytest.raises(pthrs.UnsupportedError, match="only one rank's part"):
        from_pretrained(saved.auto, tmp_path / ranks.verl_file(2, 0), like=saved.folder)


@pytest.mark.parametrize("kind", ["llama", "mixtral"])
def test_damage_is_an_error(from_pretrained, saved_model, tmp_path, kind):
    saved = saved_model(kind)
    state = importlib.import_module("safetensors.torch").load_file(
        saved.folder / "model.safetensors"
    )
    saved.torch.save({name: t.clone() for name, t in state.items()}, path := tmp_path / "model.pt")
    name = next(name for name in state if name.endswith(("w1.weight", "up_proj.weight")))
    data = bytearray(path.read_bytes())
    data[data.index(state[name].numpy().tobytes())] ^= 1
    with pytest.raises(pthrs.CorruptCheckpointError, match="CRC"):
        from_pretrained(saved.auto, data, like=saved.folder)
