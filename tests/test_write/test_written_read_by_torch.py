"""What pthrs writes, read by PyTorch, safetensors and transformers."""

import json
import shutil
import zipfile

import numpy as np
import pytest

import pthrs
from pthrs._write import zip
from support import fixtures
from support.writing import arrays

pytestmark = pytest.mark.filterwarnings(
    "ignore:ComplexHalf support is experimental", "ignore:torch.distributed is disabled"
)

NOT_IN_SAFETENSORS = ["complex128", "complex32", "bits8", "bits1x8", "bits2x4", "bits4x2", "bits16"]


def assert_equal_bits(torch, actual, wanted):
    def bits(tensor):
        flat = tensor.detach().resolve_conj().resolve_neg().reshape(-1)
        dense = torch.empty(flat.shape, dtype=flat.dtype).copy_(flat)
        return tensor.dtype, tensor.shape, dense.view(torch.uint8).numpy().tobytes()

    assert actual.keys() == wanted.keys()
    for name in wanted:
        assert bits(actual[name]) == bits(wanted[name]), name


@pytest.mark.parametrize("wide", [zip.ZIP64_FROM, 100], ids=["zip", "zip64"])
@pytest.mark.parametrize("name", ["model.pth", "dtypes.pth", "views.pth", "conj_neg.pth"])
def test_torch_load(tmp_path, monkeypatch, torch, backend, name, wide):
    monkeypatch.setattr(zip, "ZIP64_FROM", wide)
    (path,) = pthrs.convert(fixtures.path(name), tmp_path / "a.pt")
    wanted = torch.load(fixtures.path(name), weights_only=True)
    for mmap in (True, False):
        assert_equal_bits(torch, torch.load(path, weights_only=True, mmap=mmap), wanted)


def test_tied_weights_share_memory_in_torch(tmp_path, torch, backend):
    (path,) = pthrs.convert(fixtures.path("model.pth"), tmp_path / "a.pt")
    loaded = torch.load(path, weights_only=True, mmap=True)
    assert loaded["embed.weight"].data_ptr() == loaded["lm_head.weight"].data_ptr()


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float64"])
def test_dtype_converts_as_torch_does(tmp_path, torch, backend, dtype):
    (path,) = pthrs.convert(fixtures.path("model.pth"), tmp_path / "a.pt", dtype=dtype)
    saved = torch.load(fixtures.path("model.pth"), weights_only=True)
    wanted = {name: tensor.to(getattr(torch, dtype)) for name, tensor in saved.items()}
    assert_equal_bits(torch, torch.load(path, weights_only=True), wanted)


def test_safetensors(tmp_path, torch, external, backend):
    source = fixtures.path("dtypes.pth")
    (path,) = pthrs.convert(source, tmp_path / "a.safetensors", exclude=NOT_IN_SAFETENSORS)
    saved = torch.load(source, weights_only=True)
    wanted = {name: tensor for name, tensor in saved.items() if name not in NOT_IN_SAFETENSORS}
    assert_equal_bits(torch, external.module("safetensors.torch").load_file(path), wanted)


def test_torch_shards_with_an_index(tmp_path, torch, backend):
    source, policy = fixtures.path("model.pth"), pthrs.MaxShardSize(6000)
    *shards, index = pthrs.convert(source, tmp_path, format="torch", policy=policy)
    loaded = {
        name: torch.load(tmp_path / file, weights_only=True, mmap=True)[name]
        for name, file in json.loads(index.read_text())["weight_map"].items()
    }
    assert len(shards) > 1
    assert_equal_bits(torch, loaded, torch.load(source, weights_only=True))


@pytest.mark.parametrize("size", [1000, 3000, 10**9])
@pytest.mark.parametrize("name", ["model.pth", "dtypes.pth", "views.pth"])
def test_distributed_checkpoint_load(tmp_path, torch, external, backend, name, size):
    pthrs.convert(fixtures.path(name), tmp_path, policy=pthrs.MaxShardSize(size, split=True))
    wanted = torch.load(fixtures.path(name), weights_only=True)
    loaded = {
        name: torch.empty(tensor.shape, dtype=tensor.dtype) for name, tensor in wanted.items()
    }
    external.module("torch.distributed.checkpoint").load(
        loaded, checkpoint_id=tmp_path, no_dist=True
    )
    assert_equal_bits(torch, loaded, wanted)


def test_dcp_to_torch_save_needs_no_model(tmp_path, torch, external):
    pthrs.save(arrays(), tmp_path / "a", policy=pthrs.MaxShardSize(1000, split=True))
    utilities = external.module("torch.distributed.checkpoint.format_utils")
    utilities.dcp_to_torch_save(tmp_path / "a", tmp_path / "a.pt")
    wanted = {name: torch.from_numpy(array) for name, array in arrays().items()}
    assert_equal_bits(torch, torch.load(tmp_path / "a.pt", weights_only=True), wanted)


@pytest.mark.parametrize("root", [None, "model"])
def test_resharding_keeps_the_nesting(tmp_path, torch, external, backend, root):
    def flattened(value, *path):
        if isinstance(value, torch.Tensor):
            return {path: value}
        items = value.items() if isinstance(value, dict) else enumerate(value)
        return {k: v for step, item in items for k, v in flattened(item, *path, step).items()}

    def nested(folder):
        utilities.dcp_to_torch_save(folder, tmp_path / "a.pt")
        return torch.load(tmp_path / "a.pt", weights_only=True)

    utilities = external.module("torch.distributed.checkpoint.format_utils")
    state = {
        "model": {"layers.0.weight": torch.randn(40, 30), "norm": {"scale": torch.tensor(2.0)}},
        "optimizer": {"state": {0: {"step": torch.tensor(4)}}, "lists": [[torch.ones(2)]]},
    }
    dcp = external.module("torch.distributed.checkpoint")
    dcp.save(state, checkpoint_id=tmp_path / "old", no_dist=True)
    policy, wanted = pthrs.MaxShardSize(3000, split=True), nested(tmp_path / "old")
    pthrs.convert(tmp_path / "old", tmp_path / "new", policy=policy, root=root)
    wanted = wanted[root] if root else wanted
    assert_equal_bits(torch, flattened(nested(tmp_path / "new")), flattened(wanted))


def test_a_list_that_loses_its_other_values_can_still_be_loaded(tmp_path, torch, external):
    pthrs.convert(fixtures.FOLDER / "sharded/dcp", tmp_path / "a", format="dcp")
    utilities = external.module("torch.distributed.checkpoint.format_utils")
    utilities.dcp_to_torch_save(tmp_path / "a", tmp_path / "a.pt")
    loaded = torch.load(tmp_path / "a.pt", weights_only=True)
    assert loaded["optimizer"] == {"groups": {"1": {"step": 4}}}


@pytest.mark.parametrize("name", ["model.pth", "dtypes.pth", "views.pth"])
def test_save_takes_what_pthrs_torch_loads(tmp_path, torch, backend, name):
    import pthrs.torch

    (path,) = pthrs.save(pthrs.torch.load(fixtures.path(name)), tmp_path / "a.pt")
    wanted = torch.load(fixtures.path(name), weights_only=True)
    assert_equal_bits(torch, torch.load(path, weights_only=True), wanted)


@pytest.mark.filterwarnings("ignore:torch.quantize_per_tensor")
def test_save_converts_torchs_bfloat16_and_explains_quantized(tmp_path, torch, backend):
    import pthrs.torch

    tensor = torch.randn(3, 5).bfloat16().T
    (path,) = pthrs.save({"a": tensor}, tmp_path / "a.pt", dtype="float32")
    assert_equal_bits(torch, torch.load(path, weights_only=True), {"a": tensor.float()})
    with pytest.raises(TypeError, match="dequantize"):
        pthrs.save(pthrs.torch.load(fixtures.path("quantized.pth")), tmp_path / "b.pt")


@pytest.mark.opt_in
def test_a_file_and_a_tensor_over_4_gib(tmp_path, torch, backend):
    row = np.random.default_rng(0).integers(0, 255, 1_000_003, np.uint8)
    after = np.arange(5.0)
    try:
        (first,) = pthrs.save(
            {"big": np.broadcast_to(row, (4400, len(row))), "after": after}, tmp_path / "a.pt"
        )
        (path,) = pthrs.convert(first, first, rename=str.upper, overwrite=True)
        with zipfile.ZipFile(path) as archive:
            assert archive.getinfo("archive/data/0").file_size > 1 << 32
            assert archive.testzip() is None
        loaded = torch.load(path, weights_only=True, mmap=True)
        assert np.array_equal(loaded["AFTER"].numpy(), after)
        assert loaded["BIG"].shape == (4400, len(row))
        assert all(np.array_equal(line, row) for line in loaded["BIG"].numpy())
    finally:
        shutil.rmtree(tmp_path)


def test_parameters_are_saved_whatever_their_dtype(tmp_path, torch):
    values = torch.arange(3.0)
    tensors = {str(d): torch.nn.Parameter(values.to(d)) for d in (torch.float32, torch.bfloat16)}
    tensors["tied"] = tensors["torch.float32"]
    loaded = torch.load(pthrs.save(tensors, tmp_path / "a.pt")[0])
    assert_equal_bits(torch, loaded, tensors)
    assert loaded["tied"].data_ptr() == loaded["torch.float32"].data_ptr()


@pytest.mark.opt_in
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_distilgpt2_gives_the_same_logits(tmp_path, torch, external, backend):
    models = external.module("transformers").AutoModelForCausalLM
    hub, name = external.module("huggingface_hub"), "distilbert/distilgpt2"
    weights, config = (hub.hf_hub_download(name, f) for f in ("model.safetensors", "config.json"))

    def logits(model):
        with torch.no_grad():
            return models.from_pretrained(model)(torch.tensor([[464, 3290, 318, 257]])).logits

    wanted, source = logits(name), weights
    try:
        for format, size in (("torch", "160MB"), ("safetensors", "200MB")):
            folder = tmp_path / format
            paths = pthrs.convert(source, folder, format=format, policy=pthrs.MaxShardSize(size))
            shutil.copy(config, folder)
            assert len(paths) > 2
            assert torch.equal(logits(folder), wanted)
            source = folder
    finally:
        shutil.rmtree(tmp_path)


def test_convert_refuses_a_sparse_tensor_beside_dequantized_weights(torch, backend, tmp_path):
    codes = torch.tensor([[1.0, -3.0]]).to(torch.float8_e4m3fn)
    state = {"weight": codes, "weight_scale": torch.tensor(0.25), "mask": torch.eye(2).to_sparse()}
    torch.save(state, tmp_path / "in.pt")
    with pytest.raises(pthrs.UnsupportedError, match="parts of sparse tensors"):
        pthrs.convert(tmp_path / "in.pt", tmp_path / "out.safetensors", dtype="float32")
