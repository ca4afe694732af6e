"""`pthrs.torch.load_object` builds torchao's tensors, which are in torch's safe globals."""


def test_torchao_tensors_are_themselves(library, tmp_path):
    torch, pt = library("torch"), library("pthrs.torch")
    quantization = library("torchao.quantization")
    layer = torch.nn.Linear(32, 4)
    quantization.quantize_(layer, quantization.Int8WeightOnlyConfig())
    torch.save(layer.state_dict(), path := tmp_path / "a.pt")
    loaded, wanted = pt.load_object(path)["weight"], torch.load(path, weights_only=True)["weight"]
    assert type(loaded) is type(wanted) is not torch.Tensor
    assert loaded.dequantize().equal(wanted.dequantize())
