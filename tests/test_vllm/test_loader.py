"""What the plug-in hands a model, beside vLLM's default loader, and what it refuses."""

import shutil
from types import SimpleNamespace

import pytest

import pthrs
from support import folders, ranks, serving
from support.servers import HubServer

pytestmark = [
    pytest.mark.vllm,
    pytest.mark.filterwarnings("ignore", "error::pthrs.CheckpointWarning"),
]

PROMPTS = [{"prompt_token_ids": [1, 2, 3]}]


@pytest.fixture(scope="module")
def tiny(vllm, torch, tmp_path_factory):
    """A small Llama's folder with only its config, and a function that makes weights for it."""
    import transformers

    sizes = {"hidden_size": 128, "intermediate_size": 64, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=256, num_hidden_layers=1, **sizes)
    config.architectures = ["LlamaForCausalLM"]
    config.save_pretrained(bare := tmp_path_factory.mktemp("tiny"))

    def weights(seed):
        torch.manual_seed(seed)
        return transformers.LlamaForCausalLM(config).state_dict()

    return SimpleNamespace(bare=bare, weights=weights)


@pytest.fixture
def save(torch, tmp_path):
    """Writes a file of small tensors, each filled with its number."""
    from safetensors.torch import save_file

    def save(name, **numbers):
        (path := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        tensors = {key: torch.full((2, 3), number) for key, number in numbers.items()}
        (save_file if name.endswith(".safetensors") else torch.save)(tensors, path)
        return str(path)

    return save


def loader(load_format="pthrs", config=None, **extra):
    from vllm.config import LoadConfig
    from vllm.model_executor.model_loader import get_model_loader

    given = LoadConfig(load_format=load_format, model_loader_extra_config=extra, **config or {})
    return get_model_loader(given)


@pytest.fixture
def handed(tiny):
    """What a loader gives a model with these attributes. As on a reload, the path is set last."""
    from vllm.config import ModelConfig

    def handed(loader, path, config=None, **attributes):
        model_config = ModelConfig(str(tiny.bare), skip_tokenizer_init=True, dtype="float32")
        vars(model_config).update(model=str(path), **config or {})
        return dict(loader.get_all_weights(model_config, SimpleNamespace(**attributes)))

    return handed


def numbers(tensors):
    return {name: tensor.unique().item() for name, tensor in tensors.items()}


LAYOUTS = {
    "safetensors before bin": {"model.safetensors": "ab", "pytorch_model.bin": "ab"},
    "bin among a trainer's files": {"pytorch_model.bin": "ab", "training_args.bin": "c"},
    "shards with no index": {"one.safetensors": "a", "two.safetensors": "b"},
    "mistral's first": {"model.safetensors": "c", "consolidated.safetensors": "ab"},
    "a pt file": {"weights.pt": "ab", "optimizer.pt": "c"},
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_folder_gives_what_the_default_loader_takes(handed, save, tmp_path, layout):
    for number, (name, keys) in enumerate(LAYOUTS[layout].items()):
        save(name, **dict.fromkeys(keys, number))
    wanted = numbers(handed(loader("auto"), tmp_path))
    assert numbers(handed(loader(), tmp_path)) == wanted
    assert wanted.keys() == {"a", "b"}


@pytest.mark.parametrize("file", ["model.safetensors", "pytorch_model.bin"])
def test_a_float8_model_comes_in_the_default_loaders_order(handed, torch, tmp_path, file):
    """safetensors groups a file's tensors by dtype, but models need a weight beside its scale."""
    from safetensors.torch import save_file

    state = {}
    for layer in ("model.layers.2.indexer.wk", "model.layers.10.indexer.wk"):
        state[f"{layer}.weight"] = torch.rand(4, 4).to(torch.float8_e4m3fn)
        state[f"{layer}.weight_scale_inv"] = torch.rand(1, 1)
    state["lm_head.weight"] = torch.rand(4, 4).bfloat16()
    (save_file if file.endswith("safetensors") else torch.save)(state, tmp_path / file)
    wanted = handed(loader("auto"), tmp_path)
    for ours in (loader(), loader(weights=str(tmp_path / file))):
        got = handed(ours, tmp_path)
        assert list(got) == list(wanted)
        torch.testing.assert_close(got, wanted, rtol=0, atol=0)


@serving.linux_only
def test_a_model_that_keeps_all_its_input_holds_no_copy_of_safetensors(handed, save, tmp_path):
    path = save("model.safetensors", a=1.0, b=2.0)
    for ours in (loader(), loader(weights=str(tmp_path))):
        got = handed(ours, tmp_path)
        assert all(serving.is_mapped(tensor.data_ptr(), path) for tensor in got.values())


def test_files_may_repeat_a_name_only_with_the_same_values(handed, save, tmp_path):
    save("model.fp16.safetensors", a=2)
    save("model.safetensors", a=2)
    assert numbers(handed(loader(), tmp_path)) == {"a": 2}
    save("model.fp16.safetensors", a=1)
    with pytest.raises(pthrs.UnsupportedError, match="hold different values for 'a'"):
        handed(loader(), tmp_path)
    assert numbers(handed(loader(variant="fp16"), tmp_path)) == {"a": 1}
    assert numbers(handed(loader(member="model.safetensors"), tmp_path)) == {"a": 2}
    folders.write_index(tmp_path, {"a": "model.fp16.safetensors"}, "model.safetensors.index.json")
    with pytest.warns(pthrs.CheckpointWarning, match=r"left out.*'model\.safetensors'"):
        assert numbers(handed(loader(), tmp_path)) == numbers(handed(loader("auto"), tmp_path))


def test_secondary_weights_have_their_folders_patterns_and_prefixes(handed, save, tmp_path):
    from vllm.model_executor.model_loader import DefaultModelLoader

    save("model.safetensors", a=1)
    save("tower/model.safetensors", a=2)
    save("sparse.pt", weight=3)
    save("colbert.pt", weight=4)
    source, here = DefaultModelLoader.Source, str(tmp_path)
    secondary = [
        source(here, None, subfolder="tower", prefix="audio."),
        source(here, None, prefix="sparse.", allow_patterns_overrides=["sparse.pt"]),
    ]
    wanted = handed(loader("auto"), tmp_path, secondary_weights=secondary)
    assert list(numbers(wanted).items()) == [("a", 1), ("audio.a", 2), ("sparse.weight", 3)]
    assert numbers(handed(loader(), tmp_path, secondary_weights=secondary)) == numbers(wanted)
    other = loader(weights=save("other/last.ckpt", **{"ema.a": 5}), root="ema")
    got = handed(other, tmp_path, secondary_weights=secondary)
    assert numbers(got) == numbers(wanted) | {"a": 5}
    got = handed(loader(), tmp_path, allow_patterns_overrides=["t*/*.safetensors"])
    assert numbers(got) == {"a": 2}


def test_weights_that_the_model_or_rank_does_not_use_are_not_read(handed, save, tmp_path):
    experts = {f"mlp.experts.{n}.up.weight": n for n in range(3)}
    save("model.safetensors", unused=7, **experts)
    (ours := loader()).local_expert_ids = {1}
    got = handed(ours, tmp_path, is_unused_checkpoint_weight="unused".__eq__)
    assert numbers(got) == {"mlp.experts.1.up.weight": 1}


@pytest.mark.parametrize("sample", folders.FORMATS)
def test_a_folder_of_shards_or_pieces_gives_whole_tensors(handed, sample):
    got = handed(loader(), folders.FOLDER / sample)
    wanted = {name: array.tolist() for name, array in folders.model().items()}
    assert {name: tensor.tolist() for name, tensor in got.items()} == wanted


def test_the_hub_is_asked_for_the_revision_and_kept_in_download_dir(handed, torch, tmp_path):
    import huggingface_hub

    name = "distilbert/distilgpt2"
    pinned = {"revision": huggingface_hub.model_info(name).sha}
    got = handed(loader(config={"download_dir": str(tmp_path)}), name, pinned)
    assert list(tmp_path.glob(f"*/snapshots/{pinned['revision']}/model.safetensors"))
    torch.testing.assert_close(got, handed(loader("auto"), name), rtol=0, atol=0)
    shutil.rmtree(tmp_path)
    nothing = {"download_dir": str(tmp_path), "ignore_patterns": ["*.safetensors", "*.bin"]}
    with pytest.raises(RuntimeError, match="Cannot find any model weights"):
        handed(loader(config=nothing), name)


def test_a_variant_on_the_hub_is_read_at_the_revision(handed, save, tmp_path):
    with HubServer(tmp_path) as hub:
        for number, branch in enumerate(["main", "old"]):
            commit = hub.commit(branch).name
            save(f"{commit}/model.safetensors", a=7)
            save(f"{commit}/model.fp16.safetensors", a=number)
        ours = loader(variant="fp16", storage_options={"endpoint": hub.url, "token": False})
        assert numbers(handed(ours, "org/model", {"revision": "old"})) == {"a": 1}


def test_a_draft_model_does_not_get_the_main_ones_weights(handed, save, tmp_path):
    ours = loader(weights=save("last.ckpt", **{"ema.a": 1}), root="ema")
    save("draft/model.safetensors", a=2)
    assert numbers(handed(ours, "main")) == {"a": 1}
    assert numbers(handed(ours, tmp_path / "draft", {"runner_type": "draft"})) == {"a": 2}
    assert numbers(handed(ours, "main", {"runner_type": "draft"})) == {"a": 1}


@pytest.mark.parametrize(
    ("extra", "words"),
    [
        ({"num_threads": 2}, "no key 'num_threads'; its keys are weights, root"),
        ({"threads": "2"}, "threads must be int"),
        ({"threads": 0}, "at least 1"),
        ({"verify": "no"}, "verify must be"),
        ({"weights": ""}, "weights is empty"),
        ({"storage_options": "anon"}, "storage_options must be dict"),
    ],
    ids=str,
)
def test_bad_settings_are_refused(vllm, extra, words):
    with pytest.raises(ValueError, match=words):
        loader(**extra)


def test_bad_sources_are_refused(handed, save, tmp_path):
    with pytest.raises(FileNotFoundError, match=r"absent\.pt"):
        handed(loader(weights="absent.pt"), tmp_path)
    path = save("model.pt", a=1)
    with pytest.raises(ValueError, match="not both"):
        handed(loader(weights=path), tmp_path, {"model_weights": path})
    with pytest.raises(ValueError, match="torchao"):
        handed(loader(config={"safetensors_load_strategy": "torchao"}), tmp_path)
    ranks.write(tmp_path / "ranks", ranks.dtensors(ranks.numbers(a=(4, 2)), (2,)))
    with pytest.raises(pthrs.UnsupportedError, match="only one rank's part"):
        handed(loader(weights=str(tmp_path / "ranks" / ranks.verl_file(2, 0))), tmp_path)


def test_damage_is_an_error_unless_checks_are_off(handed, save, torch, tmp_path):
    save("pytorch_model.bin", a=1.0)
    path, (old, new) = tmp_path / "pytorch_model.bin", (torch.full((6,), n) for n in (1.0, 2.0))
    path.write_bytes(path.read_bytes().replace(old.numpy().tobytes(), new.numpy().tobytes()))
    with pytest.raises(pthrs.CorruptCheckpointError, match="CRC"):
        handed(loader(), tmp_path)
    assert numbers(handed(loader(verify=False, threads=1), tmp_path)) == {"a": 2}


@pytest.fixture
def run(generate, tiny, torch, tmp_path):
    """What the small model says with these weights: from the folder, or given as `weights`."""

    def run(state, load_format="pthrs", extra=None, **options):
        shutil.copy(tiny.bare / "config.json", tmp_path)
        torch.save(state, path := tmp_path / ("pytorch_model.bin" if extra is None else "a.ckpt"))
        given = {} if extra is None else {"weights": str(path), **extra}
        options |= {"load_format": load_format, "model_loader_extra_config": given}
        return generate(tmp_path, PROMPTS, skip_tokenizer_init=True, **options)

    return run


def test_weights_that_were_never_loaded(run, tiny):
    def without(name):
        return {key: tensor for key, tensor in tiny.weights(0).items() if key != name}

    with pytest.raises(ValueError, match=r"not initialized.*'lm_head\.weight'"):
        run(without("lm_head.weight"))
    with pytest.raises(ValueError, match=r"not initialized.*qkv_proj\.weight \(part k\)"):
        run(without("model.layers.0.self_attn.k_proj.weight"))
    with pytest.raises(ValueError, match=r"not initialized.*gate_up_proj\.weight \(part 1\)"):
        run(without("model.layers.0.mlp.up_proj.weight"), extra={})
    assert run(without("model.layers.0.mlp.up_proj.weight"), extra={"enable_weights_track": False})


def test_an_expert_that_was_never_loaded(generate, torch, tmp_path):
    import transformers
    from safetensors.torch import load_file, save_file

    sizes = {"hidden_size": 128, "intermediate_size": 64, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
    config = transformers.MixtralConfig(vocab_size=256, num_local_experts=3, **sizes, **heads)
    transformers.MixtralForCausalLM(config).save_pretrained(tmp_path)
    options = {"skip_tokenizer_init": True, "dtype": "bfloat16"}
    wanted = generate(tmp_path, PROMPTS, **options)
    assert generate(tmp_path, PROMPTS, load_format="pthrs", **options) == wanted

    state = {name: t.clone() for name, t in load_file(tmp_path / "model.safetensors").items()}
    del state["model.layers.0.block_sparse_moe.experts.2.w3.weight"]
    save_file(state, tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match=r"not initialized.*w13_weight \(part w3\)"):
        generate(tmp_path, PROMPTS, load_format="pthrs", **options)


def test_a_head_that_the_config_ties_away_must_equal_the_embedding(run, tiny):
    state, tied = tiny.weights(0), {"hf_overrides": {"tie_word_embeddings": True}}
    state["lm_head.weight"] = state["model.embed_tokens.weight"].clone()
    assert run(state, **tied)
    state["lm_head.weight"][-1, -1] += 1
    with pytest.raises(pthrs.UnsupportedError, match=r"'lm_head\.weight' differs"):
        run(state, **tied)


def test_damage_stops_the_engine(generate, tiny, torch, tmp_path):
    shutil.copy(tiny.bare / "config.json", tmp_path)
    torch.save(state := tiny.weights(0), path := tmp_path / "pytorch_model.bin")
    data = bytearray(path.read_bytes())
    data[data.index(state["lm_head.weight"].numpy().tobytes())] ^= 1
    path.write_bytes(data)
    with pytest.raises(pthrs.CorruptCheckpointError, match=r"'lm_head\.weight'.*CRC"):
        generate(tmp_path, PROMPTS, skip_tokenizer_init=True, load_format="pthrs")


def test_two_workers_say_what_they_do_with_the_default_loader(generate, tiny, tmp_path):
    from safetensors.torch import save_file

    shutil.copy(tiny.bare / "config.json", tmp_path)
    save_file(tiny.weights(0), tmp_path / "model.safetensors")
    options = {"tensor_parallel_size": 2, "distributed_executor_backend": "mp"}
    wanted = generate(tmp_path, PROMPTS, skip_tokenizer_init=True, **options)
    got = generate(tmp_path, PROMPTS, skip_tokenizer_init=True, load_format="pthrs", **options)
    assert got == wanted


def test_a_reload_reads_the_path_that_it_is_given(run, tiny, torch, tmp_path):
    torch.save({"model": tiny.weights(1)}, later := tmp_path / "later.ckpt")

    def reload(engine):
        engine.collective_rpc("reload_weights", kwargs={"weights_path": str(later)})

    wanted = run(tiny.weights(1), "auto")
    assert run(tiny.weights(0), extra={}) != wanted
    assert run(tiny.weights(0), extra={}, then=reload) == wanted
