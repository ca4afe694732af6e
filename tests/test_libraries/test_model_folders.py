"""transformers, diffusers, PEFT and sentence-transformers load what `rewrite` writes."""

import json
import shutil

import pytest
from safetensors import safe_open

import pthrs

SHARDS = pthrs.MaxShardSize("12kB")
_BERT = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 32}
_BERT |= {"intermediate_size": 32, "max_position_embeddings": 16}
_BART = {"d_model": 16, "vocab_size": 32, "max_position_embeddings": 16} | {
    f"{part}_{key}": value
    for part in ("encoder", "decoder")
    for key, value in (("layers", 1), ("attention_heads", 2), ("ffn_dim", 16))
}
MODELS = {
    "LlamaForCausalLM": _BERT | {"tie_word_embeddings": True},
    "MistralForCausalLM": _BERT | {"num_key_value_heads": 2},
    "GPT2LMHeadModel": {"n_embd": 16, "n_layer": 1, "n_head": 2, "vocab_size": 32},
    "BertForMaskedLM": _BERT,
    "RobertaForMaskedLM": _BERT,
    "BartForConditionalGeneration": _BART,
    "T5ForConditionalGeneration": {"d_model": 16, "d_ff": 16, "num_layers": 1, "vocab_size": 32},
}


@pytest.fixture
def torch(library):
    library("torch").manual_seed(0)
    return library("torch")


@pytest.fixture
def transformers(library, torch):
    return library("transformers")


@pytest.fixture
def same(torch):
    return lambda first, second: torch.testing.assert_close(first, second, rtol=0, atol=0)


def made(transformers, name="LlamaForCausalLM"):
    kind = getattr(transformers, name)
    return kind(kind.config_class(**MODELS[name])).eval()


def loaded(model, folder, **keywords):
    other, report = type(model).from_pretrained(folder, output_loading_info=True, **keywords)
    assert not any(report.values()), report
    return other


def logits(torch, model):
    tokens = torch.tensor([[3, 9, 4, 20]])
    extra = {"decoder_input_ids": tokens} if model.config.is_encoder_decoder else {}
    return model(input_ids=tokens, **extra).logits


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def pickled(torch, model, folder):
    """A folder as transformers 4 wrote it."""
    model.config.dtype = model.dtype
    model.config.save_pretrained(folder)
    torch.save(model.state_dict(), folder / "pytorch_model.bin")
    return folder


@pytest.mark.parametrize("name", MODELS)
def test_safetensors_has_the_names_that_transformers_writes(
    name, torch, transformers, same, tmp_path
):
    model = made(transformers, name)
    pthrs.rewrite(pickled(torch, model, tmp_path / "old"), tmp_path / "new", format="safetensors")
    model.save_pretrained(tmp_path / "own")
    new, own = (safe_open(tmp_path / f / "model.safetensors", "pt").keys() for f in ("new", "own"))
    assert new == own
    same(logits(torch, loaded(model, tmp_path / "new")), logits(torch, model))


@pytest.mark.parametrize("saved", ["1GB", "6kB"])
@pytest.mark.parametrize(
    "keywords",
    [{}, {"format": "torch"}, {"policy": SHARDS}, {"format": "torch", "policy": SHARDS}],
    ids=["as it is", "torch", "shards", "torch shards"],
)
def test_halved_in_place(keywords, saved, torch, transformers, same, backend, tmp_path):
    model, folder = made(transformers), tmp_path / "model"
    model.save_pretrained(folder, max_shard_size=saved)
    expected = logits(torch, loaded(model, folder, dtype=torch.bfloat16))
    pthrs.rewrite(folder, folder, dtype="bf16", overwrite=True, **keywords)
    same(logits(torch, loaded(model, folder)), expected)


def test_variants(torch, transformers, same, tmp_path):
    models = {variant: made(transformers) for variant in ("ema", None)}
    for variant, model in models.items():
        model.save_pretrained(tmp_path / "old", variant=variant)
    pthrs.rewrite(tmp_path / "old", tmp_path / "new", policy=SHARDS, format="torch")
    for variant, model in models.items():
        same(logits(torch, loaded(model, tmp_path / "new", variant=variant)), logits(torch, model))


def test_the_parts_of_a_composite_model_get_the_dtype(torch, transformers, same, tmp_path):
    vision = _BERT | {"image_size": 8, "patch_size": 4}
    model = transformers.CLIPModel(transformers.CLIPConfig(text_config=_BERT, vision_config=vision))
    model.save_pretrained(tmp_path / "first")
    loaded(model, tmp_path / "first").save_pretrained(old := tmp_path / "old")
    assert json.loads((old / "config.json").read_text())["text_config"]["dtype"] == "float32"
    pthrs.rewrite(old, tmp_path / "new", dtype="float16")
    text = transformers.CLIPTextModel.from_pretrained(tmp_path / "new")
    same(text.get_input_embeddings().weight, model.text_model.get_input_embeddings().weight.half())
    same(loaded(model, tmp_path / "new").state_dict(), model.half().state_dict())


def test_the_trainer_resumes(torch, transformers, same, tmp_path):
    data = [{"input_ids": row, "labels": row} for row in torch.randint(32, (8, 6))]

    def train(folder, checkpoint=None):
        arguments = transformers.TrainingArguments(
            tmp_path / folder,
            max_steps=4,
            save_steps=2,
            learning_rate=0.01,
            per_device_train_batch_size=2,
            use_cpu=True,
            disable_tqdm=True,
        )
        trainer = transformers.Trainer(made(transformers), arguments, train_dataset=data)
        trainer.train(checkpoint and str(checkpoint))
        return trainer.model.state_dict()

    expected = train("run")
    pthrs.rewrite(tmp_path / "run", tmp_path / "copy", policy=SHARDS)
    assert "model.safetensors.index.json" in names(tmp_path / "copy/checkpoint-2")
    same(train("again", tmp_path / "copy/checkpoint-2"), expected)


@pytest.fixture
def pipeline(library, torch, transformers):
    diffusers = library("diffusers")
    small = {"block_out_channels": (8,), "norm_num_groups": 4, "layers_per_block": 1}
    unet = diffusers.UNet2DConditionModel(
        sample_size=8,
        down_block_types=("CrossAttnDownBlock2D",),
        up_block_types=("CrossAttnUpBlock2D",),
        cross_attention_dim=16,
        attention_head_dim=2,
        **small,
    )
    words = {"<|startoftext|>": 0, "<|endoftext|>": 1, "a</w>": 2}
    return diffusers.StableDiffusionPipeline(
        vae=diffusers.AutoencoderKL(**small),
        text_encoder=transformers.CLIPTextModel(transformers.CLIPTextConfig(**_BERT)),
        tokenizer=transformers.CLIPTokenizer(vocab=words, merges=[], model_max_length=8),
        unet=unet,
        scheduler=diffusers.DDIMScheduler(steps_offset=1, clip_sample=False),
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    )


def image(torch, pipeline, folder, **keywords):
    generator = torch.Generator().manual_seed(0)
    pipeline = type(pipeline).from_pretrained(folder, **keywords)
    return pipeline("a", num_inference_steps=2, generator=generator, output_type="pt").images


def test_a_pipeline_goes_from_pickles_to_shards(pipeline, torch, same, tmp_path):
    pipeline.save_pretrained(old := tmp_path / "old", safe_serialization=False)
    assert "diffusion_pytorch_model.bin" in names(old / "unet")
    pthrs.rewrite(
        old, new := tmp_path / "new", format="safetensors", policy=pthrs.MaxShardSize("30kB")
    )
    assert "diffusion_pytorch_model.safetensors.index.json" in names(new / "unet")
    same(image(torch, pipeline, new, use_safetensors=True), image(torch, pipeline, old))


def test_a_sharded_variant_of_a_pipeline_goes_to_pickles(pipeline, torch, same, tmp_path):
    pipeline.save_pretrained(tmp_path, variant="ema", max_shard_size="30kB")
    expected = image(torch, pipeline, tmp_path, variant="ema")
    pthrs.rewrite(tmp_path, tmp_path, format="torch", overwrite=True)
    assert names(tmp_path / "unet") == ["config.json", "diffusion_pytorch_model.ema.bin"]
    same(image(torch, pipeline, tmp_path, variant="ema"), expected)


def test_a_pipeline_is_halved_but_for_one_part(pipeline, torch, same, tmp_path):
    pipeline.save_pretrained(tmp_path / "old")
    pthrs.rewrite(tmp_path / "old", tmp_path / "new", dtype={"vae/*": "fp32", "*": "bf16"})
    new = type(pipeline).from_pretrained(tmp_path / "new", dtype=torch.float32)
    same(new.vae.state_dict(), pipeline.vae.state_dict())
    for part in ("unet", "text_encoder"):
        same(
            getattr(new, part).state_dict(), getattr(pipeline, part).bfloat16().float().state_dict()
        )


@pytest.mark.parametrize("format", ["torch", "safetensors"])
def test_adapters(format, library, torch, transformers, same, tmp_path):
    peft, base = library("peft"), made(transformers)
    base.save_pretrained(tmp_path / "base")
    settings = peft.LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    model = peft.get_peft_model(base, settings).eval()
    model.add_adapter("second", settings)
    model.save_pretrained(tmp_path / "old", safe_serialization=format == "torch")
    with pytest.warns(pthrs.CheckpointWarning, match="one file"):
        pthrs.rewrite(
            tmp_path / "old", tmp_path / "new", format=format, policy=pthrs.MaxShardSize("2kB")
        )
    for name, below in (("default", ""), ("second", "second")):
        model.set_adapter(name)
        new = peft.PeftModel.from_pretrained(
            loaded(base, tmp_path / "base"), tmp_path / "new" / below
        )
        same(logits(torch, new), logits(torch, model))


def test_sentence_transformers(library, torch, transformers, same, tmp_path):
    kind = library("sentence_transformers").SentenceTransformer
    modules = library("sentence_transformers.sentence_transformer.modules")
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "b"]
    tokenizer = transformers.BertTokenizer(vocab={word: at for at, word in enumerate(words)})
    for part in (tokenizer, transformers.BertModel(transformers.BertConfig(**_BERT))):
        part.save_pretrained(tmp_path / "bert")
    parts = modules.Transformer(str(tmp_path / "bert")), modules.Pooling(16), modules.Dense(16, 330)
    model = kind(modules=[*parts, modules.Normalize()], device="cpu")
    model.save(str(old := tmp_path / "old"), create_model_card=False, safe_serialization=False)
    shutil.rmtree(tmp_path / "bert")

    def encoded(folder, **keywords):
        return kind(str(folder), **keywords).encode(["a b", "b"], convert_to_tensor=True)

    keywords = {"dtype": "bf16", "format": "safetensors", "policy": pthrs.MaxShardSize("5kB")}
    with pytest.warns(pthrs.CheckpointWarning, match=r"2_Dense.* one file"):
        pthrs.rewrite(old, new := tmp_path / "new", **keywords)
    assert "model.safetensors.index.json" in names(new)
    same(encoded(new), encoded(old, model_kwargs={"dtype": torch.bfloat16}))
