"""transformers loads a model merged from a trainer's ranks, and gives the original's outputs."""

import shutil

import pytest

import pthrs
from support import trainers


@pytest.mark.parametrize("size", ["5GB", "1kB"])
@pytest.mark.parametrize("name", ["zero3_transformers", "fsdp2_transformers"])
def test_a_merged_model_gives_the_originals_logits(library, backend, tmp_path, name, size):
    torch, transformers = library("torch"), library("transformers")
    pthrs.convert(trainers.SAMPLES[name].path, tmp_path, policy=pthrs.MaxShardSize(size))
    shutil.copy(trainers.FOLDER / "values" / "config.json", tmp_path)

    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path, output_loading_info=True
    )
    assert not any(report.values()), report
    assert model.lm_head.weight is model.model.embed_tokens.weight
    tokens, logits = map(torch.from_numpy, trainers.values("outputs").values())
    # Another processor may add in another order.
    torch.testing.assert_close(model(tokens).logits, logits, rtol=1e-4, atol=1e-4)
