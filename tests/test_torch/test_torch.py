"""`pthrs.torch`, against `torch.load` and torch's own indexing and conversions."""

import importlib
import pickle
import random
import sys

import numpy as np
import pytest

import pthrs
from support import fixtures, serving

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*quantized tensor creation functions", "ignore:.*TypedStorage", "ignore:ComplexHalf"
)

SAMPLES = ["model.pth", "legacy.pth", "dtypes.pth", "views.pth", "conj_neg.pth", "quantized.pth"]


@pytest.fixture
def pt(torch, backend, monkeypatch):
    monkeypatch.setitem(sys.modules, "ml_dtypes", None)
    return importlib.import_module("pthrs.torch")


def bits(tensor):
    """A tensor's values as NumPy holds them without loss, which any basic index applies to."""
    torch = sys.modules["torch"]
    tensor = tensor.dequantize() if tensor.is_quantized else tensor
    tensor = tensor.detach().resolve_conj().resolve_neg()
    return tensor.view(getattr(torch, f"int{8 * tensor.itemsize}", tensor.dtype)).numpy()


def assert_equal(actual, wanted, index=..., name="tensor"):
    assert actual.dtype == wanted.dtype, name
    fixtures.assert_identical(bits(actual), serving.indexed(bits(wanted), index), (name, index))


def test_importing_pthrs_does_not_import_torch():
    assert serving.run("print('torch' in sys.modules, hasattr(pthrs, 'torch'))") == "False False\n"


@pytest.mark.parametrize("mmap", [False, True])
@pytest.mark.parametrize("sample", SAMPLES)
def test_loads_streams_and_slices_are_those_of_torch(torch, pt, sample, mmap):
    rng, wanted = random.Random(sample), torch.load(fixtures.path(sample))
    with pt.open(fixtures.path(sample)) as checkpoint:
        for loaded in (checkpoint.load(mmap=mmap), dict(checkpoint.stream(mmap=mmap))):
            assert loaded.keys() == wanted.keys()
            for name, tensor in loaded.items():
                assert_equal(tensor, wanted[name], name=name)
        for name, whole in list(wanted.items()) * 30:
            index = serving.random_index(rng, whole.shape)
            part = checkpoint.read(name, index=index, mmap=mmap)
            if checkpoint.tensors[name].quantization and not part.is_quantized:
                assert whole.qscheme() != torch.per_tensor_affine
                whole = whole.dequantize()
            assert_equal(part, whole, index, name)


@pytest.mark.parametrize("container", serving.CONTAINERS)
@pytest.mark.parametrize("dtype", ["uint16", "float32", "complex64"])
def test_any_container_gives_aligned_tensors(torch, pt, tmp_path, container, dtype):
    wanted = serving.weights(3, (3, 5), dtype)
    path = serving.written(tmp_path, serving.saved(wanted, container))
    for mmap in (False, True):
        loaded = pt.load(path, mmap=mmap)
        fixtures.assert_same({name: tensor.numpy() for name, tensor in loaded.items()}, wanted)
        assert all(tensor.data_ptr() % tensor.itemsize == 0 for tensor in loaded.values())


def test_quantized_tensors_keep_their_schemes(torch, pt):
    path = fixtures.path("quantized.pth")
    loaded, wanted = pt.load(path), torch.load(path)
    for name, tensor in wanted.items():
        assert loaded[name].qscheme() == tensor.qscheme()
        assert torch.equal(loaded[name].int_repr(), tensor.int_repr())
        assert torch.equal(pt.load(path, dtype=torch.float32)[name], tensor.dequantize())
    assert torch.equal(pt.load(path, dtype="stored")["qint8"], wanted["qint8"].int_repr())
    with pt.open(path) as checkpoint:
        part = checkpoint.read("columns", index=np.s_[2, None, None, :0:-1])
        assert (part.q_per_channel_axis(), part.q_per_channel_scales().tolist()) == (2, [0.3, 0.02])
        assert torch.equal(checkpoint.read("channels", index=1), wanted["channels"].dequantize()[1])


@pytest.mark.parametrize("dtype", ["qint8", "quint8", "qint32", "quint4x2", "quint2x4"])
def test_slices_of_random_quantized_tensors(torch, pt, tmp_path, dtype):
    rng, path = random.Random(dtype), tmp_path / "model.pt"
    torch.manual_seed(0)
    tensors = {}
    for n in range(12):
        values = torch.randn([rng.randint(1, 6) for _ in range(rng.randint(1, 4))])
        axis = rng.randrange(values.ndim)
        scales, zeros = torch.rand(2, values.shape[axis]) * 3
        if n % 3 == 0:
            quantized = torch.quantize_per_tensor(values, rng.random(), 1, getattr(torch, dtype))
        else:
            # torch packs by channel only with floating zero points.
            zeros = zeros if "x" in dtype or (n % 3 == 1 and dtype != "qint32") else zeros.long()
            quantized = torch.quantize_per_channel(
                values, scales, zeros, axis, getattr(torch, dtype)
            )
        tensors[str(n)] = quantized
    torch.save(tensors, path)
    with pt.open(path) as checkpoint, pthrs.open(path) as arrays:
        for name, whole in list(tensors.items()) * 10:
            index = serving.random_index(rng, whole.shape)
            wanted = serving.indexed(bits(whole), index)
            fixtures.assert_identical(bits(checkpoint.read(name, index=index)), wanted)
            fixtures.assert_identical(arrays.read(name, index=index).view("i4"), wanted)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
def test_a_dtype_converts_floats_and_keeps_the_rest(torch, pt, dtype):
    path, dtype = fixtures.path("dtypes.pth"), getattr(torch, dtype)
    loaded = pt.load(path, dtype=dtype)
    for name, tensor in torch.load(path).items():
        converts = tensor.is_floating_point() and not name.startswith("float4")
        assert_equal(loaded[name], tensor.to(dtype) if converts else tensor, name=name)
    with pytest.raises(ValueError, match="int8"):
        pt.load(path, dtype=torch.int8)


def test_a_dtype_that_this_torch_lacks_is_unsupported(torch, pt, monkeypatch):
    monkeypatch.setattr(torch, "bits16", None)
    with pytest.warns(pthrs.CheckpointWarning, match="has no bits16"):
        assert "bits16" not in pt.load(fixtures.path("dtypes.pth"), errors="skip")


def test_tensors_lie_in_the_memory_that_was_read_into(torch, pt, backend, monkeypatch):
    engine, arrays = pthrs._backends.choose(backend), []
    execute = engine.execute

    def watched(*arguments):
        outcome = execute(*arguments)
        arrays.extend(outcome[0])
        return outcome

    monkeypatch.setattr(engine, "execute", watched)
    for sample, name in [("model.pth", "layers.0.weight"), ("quantized.pth", "channels")]:
        arrays.clear()
        with pt.open(fixtures.path(sample)) as checkpoint:
            tensor = checkpoint.load(names=name)[name]
        assert tensor.data_ptr() == arrays[0].ctypes.data


def tied_model(torch):
    model = torch.nn.Sequential(
        torch.nn.Embedding(9, 4), torch.nn.LayerNorm(4), torch.nn.Linear(4, 9)
    ).bfloat16()
    model[2].weight = model[0].weight
    return model


@pytest.mark.parametrize("how", ["assigned", "mapped", "filled"])
def test_a_model_runs_and_trains_on_what_is_loaded(torch, pt, tmp_path, how):
    saved, path, tokens = tied_model(torch), tmp_path / "model.pt", torch.arange(9)
    torch.save(saved.state_dict(), path)
    if how == "filled":
        model = tied_model(torch)
        pt.open(path).load(out=model.state_dict(keep_vars=True))
    else:
        with torch.device("meta"):
            model = tied_model(torch)
        state = pt.load(path, mmap=how == "mapped")
        assert state["0.weight"] is state["2.weight"]
        model.load_state_dict(state, assign=True)
        assert model[0].weight.data_ptr() == state["0.weight"].data_ptr()
    assert model[0].weight.data_ptr() == model[2].weight.data_ptr()
    assert torch.equal(model(tokens), saved(tokens))
    model(tokens).sum().backward()
    torch.optim.SGD(model.parameters(), lr=1).step()
    assert torch.equal(model[2].bias, saved[2].bias - 9)


@serving.linux_only
def test_mappings_are_copy_on_write(torch, pt, tmp_path):
    data = fixtures.data("model.pth")
    path = serving.written(tmp_path, data)
    with pt.open(path) as checkpoint:
        first = checkpoint.read("layers.0.weight", mmap=True).zero_()
        second = checkpoint.read("layers.0.weight", mmap=True)
    assert serving.is_mapped(first.data_ptr(), path)
    assert not first.any()
    assert torch.equal(second, torch.load(path)["layers.0.weight"])
    pt.load(source := bytearray(data), mmap=True)["embed.weight"].zero_()
    assert path.read_bytes() == source == data


@pytest.mark.parametrize("sample", SAMPLES)
def test_strided_tensors_of_any_dtype_are_buffers(torch, pt, sample):
    rng = random.Random(sample)
    with pt.open(fixtures.path(sample)) as checkpoint:
        for name, whole in list(torch.load(fixtures.path(sample)).items()) * 10:
            whole = whole.dequantize() if whole.is_quantized else whole
            if whole.is_floating_point() and not name.startswith("float4"):
                whole = whole.to(rng.choice([whole.dtype, torch.bfloat16, torch.float64]))
            index = serving.random_index(rng, whole.shape)
            shape = serving.indexed(bits(whole), index).shape
            fused = torch.empty((2, *shape[::-1], 2), dtype=whole.dtype)
            out = fused[1, ..., 1].permute(tuple(reversed(range(len(shape)))))
            bits(fused)[...] = 7
            assert checkpoint.read(name, index=index, out=out) is out
            assert_equal(out, whole, index, name)
            assert (bits(fused)[0] == 7).all()
            assert (bits(fused)[..., 0] == 7).all()


def test_parts_of_a_fused_parameter_are_buffers(torch, pt):
    wanted = torch.load(fixtures.path("model.pth"))
    fused = torch.nn.Parameter(torch.ones(16, 16, dtype=torch.bfloat16))
    stale = fused.square().sum()
    out = {f"layers.{n}.weight": part for n, part in enumerate(fused.chunk(2, dim=1))}
    with pt.open(fixtures.path("model.pth")) as checkpoint:
        checkpoint.load(out=out, index=dict.fromkeys(out, np.s_[:, 8:]))
        with pytest.raises(ValueError, match="overlaps"):
            checkpoint.load(out=dict.fromkeys(out, fused))
    assert torch.equal(fused, torch.cat([wanted[name][:, 8:] for name in out], dim=1))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()


def test_inference_tensors_and_arrays_are_buffers(torch, pt):
    with torch.inference_mode():
        tensor = torch.empty(16)
    with pt.open(fixtures.path("model.pth")) as checkpoint:
        for out in (tensor, np.empty(16, "f4")[::-1]):
            assert checkpoint.read("layers.0.bias", out=out) is out
            assert out.tolist() == fixtures.expected("model.pth")["layers.0.bias"].tolist()


def test_tensors_that_cannot_be_written_to_are_refused(torch, pt):
    from torch.testing._internal.two_tensor import TwoTensor

    plain, freed = torch.zeros(16), torch.zeros(16)
    freed.untyped_storage().resize_(0)
    refused = {
        "on meta": plain.to("meta"),
        "sparse": plain.to_sparse(),
        "quantized": torch.quantize_per_tensor(plain, 1.0, 0, torch.qint8),
        "conjugated": plain.cfloat().conj(),
        "not initialized": torch.nn.UninitializedParameter(),
        "TwoTensor": TwoTensor(plain, plain),
        "freed": freed,
        "share memory": plain[:1].expand(16),
        "cannot be converted": plain.to(torch.float8_e5m2),
    }
    with pt.open(fixtures.path("model.pth")) as checkpoint:
        for words, out in refused.items():
            with pytest.raises((TypeError, ValueError), match=words):
                checkpoint.read("layers.0.bias", out=out)


def test_a_pickled_checkpoint_still_gives_tensors(torch, pt):
    with pickle.loads(pickle.dumps(pt.open(fixtures.path("model.pth")))) as checkpoint:
        assert checkpoint["layers.0.weight"].dtype == torch.bfloat16


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_buffer_stays_as_resizable_as_it_was(torch, pt, dtype):
    out = torch.empty(16, 16, dtype=getattr(torch, dtype))
    pt.open(fixtures.path("model.pth")).read("layers.0.weight", out=out)
    assert torch.equal(out, torch.load(fixtures.path("model.pth"))["layers.0.weight"].to(out.dtype))
    out.untyped_storage().resize_(0)
    assert out.untyped_storage().nbytes() == 0
