"""`load_into` gives a real model the outputs that `from_pretrained` does. It downloads one."""

import importlib

import pytest

from support.servers import HttpServer

pytestmark = [pytest.mark.opt_in, pytest.mark.filterwarnings("ignore::DeprecationWarning")]

NAME = "distilbert/distilgpt2"


@pytest.mark.parametrize("built_on", ["cpu", "meta"])
@pytest.mark.parametrize("source", ["folder", "bin", "http", "hub"])
def test_distilgpt2_gives_the_same_logits(torch, external, backend, tmp_path, source, built_on):
    transformers, hub = external.module("transformers"), external.module("huggingface_hub")
    models, tokens = transformers.AutoModelForCausalLM, torch.tensor([[464, 3290, 318, 257]])
    for file in ("config.json", "model.safetensors"):
        (tmp_path / file).symlink_to(hub.hf_hub_download(NAME, file))
    wanted = models.from_pretrained(tmp_path)
    if source == "bin":
        torch.save(wanted.state_dict(), tmp_path / "pytorch_model.bin")
    with torch.device(built_on):
        model = models.from_config(wanted.config).eval()

    with HttpServer(tmp_path) as server:
        sources = {"folder": tmp_path, "http": f"{server.url}/", "hub": f"hf://{NAME}"}
        location = sources.get(source, tmp_path / "pytorch_model.bin")
        # The published file still has the attention masks that GPT-2 once saved.
        masks = None if source == "bin" else "*.attn.bias"
        importlib.import_module("pthrs.torch").load_into(model, location, exclude=masks)
    (tmp_path / "pytorch_model.bin").unlink(missing_ok=True)

    assert model.lm_head.weight is model.transformer.wte.weight
    with torch.no_grad():
        assert torch.equal(model(tokens).logits, wanted(tokens).logits)
