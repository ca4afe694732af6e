"""Dequantized weights have the bits that compressed-tensors and transformers give."""

import json

import pytest


def loaded(library, folder, stored, config, dtype):
    tensors = {f"fc.{name}": tensor.contiguous() for name, tensor in stored.items()}
    library("safetensors.torch").save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps({"quantization_config": config}))
    (weight,) = library("pthrs.torch").load(folder, dtype=dtype).values()
    return weight


def assert_same_bits(torch, found, wanted):
    assert (found.dtype, found.shape) == (wanted.dtype, wanted.shape)
    assert torch.equal(found.view(torch.uint8), wanted.contiguous().view(torch.uint8))


FLOAT8 = {"num_bits": 8, "type": "float"}
INT4 = {"num_bits": 4, "type": "int"}


@pytest.mark.parametrize("scale_dtype", ["bfloat16", "float16", "float32"])
@pytest.mark.parametrize(
    ("format", "settings", "grid"),
    [
        ("float-quantized", FLOAT8 | {"strategy": "tensor"}, (1,)),
        ("float-quantized", FLOAT8 | {"strategy": "channel"}, (44, 1)),
        ("float-quantized", FLOAT8 | {"strategy": "block", "block_structure": [32, 64]}, (2, 2)),
        ("pack-quantized", INT4 | {"strategy": "channel"}, (44, 1)),
        ("pack-quantized", INT4 | {"strategy": "group", "group_size": 32}, (44, 3)),
        ("pack-quantized", INT4 | {"group_size": 32, "symmetric": False}, (44, 3)),
        ("mxfp4-pack-quantized", {"num_bits": 4, "type": "float", "group_size": 32}, (44, 3)),
    ],
)
def test_compressed_tensors(library, tmp_path, format, settings, grid, scale_dtype):
    torch = library("torch")
    quantization = library("compressed_tensors.quantization")
    compressor = library("compressed_tensors.compressors").BaseCompressor.get_value_from_registry(
        format
    )
    arguments = quantization.QuantizationArgs(**settings)
    scheme = quantization.QuantizationScheme(targets=["Linear"], weights=arguments)
    torch.manual_seed(0)
    dtype = getattr(torch, scale_dtype)
    scale = torch.rand(grid) / 2 + 0.1
    if format.startswith("mxfp4"):
        scale = scale.log2().round().exp2()
    layer = {"weight": torch.randn(44, 96).to(dtype), "weight_scale": scale.to(dtype)}
    if not arguments.symmetric:
        layer["weight_zero_point"] = torch.randint(-8, 8, grid, dtype=torch.int8)
    stored = compressor.compress(layer, scheme)
    wanted = compressor.decompress(stored, scheme)["weight"]
    groups = {"group_0": json.loads(scheme.model_dump_json())}
    config = {"quant_method": "compressed-tensors", "format": format, "config_groups": groups}
    for target in (torch.bfloat16, torch.float16, torch.float32):
        found = loaded(library, tmp_path, stored, config, target)
        assert_same_bits(torch, found, wanted.to(target))


@pytest.mark.parametrize("scale_dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("shape", [(64, 96), (2, 64, 96)])
def test_transformers_fp8(library, tmp_path, shape, scale_dtype):
    torch = library("torch")
    operation = library("transformers.integrations.finegrained_fp8").Fp8Dequantize(None)
    torch.manual_seed(0)
    codes = (torch.randn(shape) * 100).clamp(-448, 448).to(torch.float8_e4m3fn)
    scales = (torch.rand(*shape[:-2], 2, 3) / 1000).to(getattr(torch, scale_dtype))
    stored = {"weight": codes, "weight_scale_inv": scales}
    config = {"quant_method": "fp8", "weight_block_size": [32, 32]}
    for target in (torch.bfloat16, torch.float16, torch.float32):
        wanted = operation._dequantize_one(codes, scales, target)
        assert_same_bits(torch, loaded(library, tmp_path, stored, config, target), wanted)


def test_transformers_mxfp4(library, tmp_path):
    torch = library("torch")
    convert = library("transformers.integrations.mxfp4").convert_moe_packed_tensors
    torch.manual_seed(0)
    blocks = torch.randint(256, (3, 10, 4, 16), dtype=torch.uint8)
    scales = torch.randint(115, 135, (3, 10, 4), dtype=torch.uint8)
    stored = {"down_proj_blocks": blocks, "down_proj_scales": scales}
    for target in (torch.bfloat16, torch.float16, torch.float32):
        found = loaded(library, tmp_path, stored, {"quant_method": "mxfp4"}, target)
        assert_same_bits(torch, found, convert(blocks, scales, dtype=target))
