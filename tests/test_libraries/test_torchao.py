"""`load_into` loads torchao's quantized models as `load_state_dict` does."""

import importlib

import pytest


@pytest.mark.parametrize(
    "config",
    ["Int8WeightOnlyConfig", "Int8DynamicActivationInt8WeightConfig", "Float8WeightOnlyConfig"],
)
def test_a_quantized_model_gives_the_same_outputs(library, tmp_path, config):
    torch, quantization = library("torch"), library("torchao.quantization")

    def build():
        nn = torch.nn
        model = nn.Sequential(nn.Linear(32, 16), nn.LayerNorm(16), nn.Linear(16, 16))
        quantization.quantize_(model, getattr(quantization, config)())
        return model

    saved, wanted, model = build(), build(), build()
    torch.save(saved.state_dict(), path := tmp_path / "model.pt")
    wanted.load_state_dict(torch.load(path, weights_only=True))
    assert importlib.import_module("pthrs.torch").load_into(model, path) == ([], [])
    assert type(model[0].weight) is type(wanted[0].weight)
    given = torch.rand(20, 32)
    assert torch.equal(model(given), wanted(given))
    assert torch.equal(model(given), saved(given))
