"""Checkpoints that PyTorch writes during the test give PyTorch's values."""

import argparse
import collections
import io
import random

import numpy as np
import pytest

import pthrs
from support import generate
from support.fixtures import assert_identical, assert_same

pytestmark = [
    pytest.mark.usefixtures("backend"),
    # torch calls much of what it can save experimental or deprecated.
    pytest.mark.filterwarnings("ignore", "error::pthrs.CheckpointWarning"),
]

NATIVE = "float64 float32 float16 complex64 complex128 bool"
INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
WIDENED = "bfloat16 float8_e4m3fn float8_e5m2 float8_e4m3fnuz float8_e5m2fnuz float8_e8m0fnu"
DTYPES = [*NATIVE.split(), *INTEGERS, *WIDENED.split(), "complex32"]


def written(save, value, **keywords):
    file = io.BytesIO()
    save(value, file, **keywords)
    return file.getvalue()


def values(tensor):
    tensor = tensor.detach().resolve_conj().resolve_neg()
    name = str(tensor.dtype).removeprefix("torch.")
    if tensor.is_quantized:
        return tensor.dequantize().numpy()
    if name == "complex32":
        return tensor.cfloat().numpy()
    return (tensor.float() if name in WIDENED.split() else tensor).numpy()


def all_values(tensors):
    return {name: values(tensor) for name, tensor in tensors.items()}


def generated(torch, rng):
    """A structure of views of a few storages of random bits, and its tensors by name."""
    storages = []
    for name in rng.choices(DTYPES, k=3):
        dtype = getattr(torch, name)
        data = bytearray(rng.randbytes(rng.choice([1, 9, 300, 5000]) * dtype.itemsize))
        raw = torch.frombuffer(data, dtype=torch.uint8).clone()
        storage = (raw & 1 if name == "bool" else raw).view(dtype)
        if name == "complex32":  # torch's own widening of its NaNs varies with the strides
            storage.view(torch.float16).nan_to_num_()
        storages.append(storage)

    def leaf():
        storage = rng.choice(storages)
        offset, shape, strides = generate.layout(rng, len(storage))
        tensor = storage.as_strided(shape, strides, offset)
        if tensor.dtype in (torch.complex64, torch.complex128) and rng.random() < 0.3:
            tensor = tensor.conj()
        if rng.random() < 0.2:
            tensor = torch.nn.Parameter(tensor, requires_grad=False)
        return tensor, tensor

    wrappers = [collections.OrderedDict, lambda state: argparse.Namespace(**state)]
    saved, found = generate.structure(rng, leaf, wrappers)
    return saved, generate.by_name(found)


def without_nan_payloads(arrays):
    """torch's conversions and conjugation give NaNs whose bits depend on its kernels."""
    for array in arrays.values():
        if array.dtype.kind in "fc":
            parts = array.reshape(-1).view(array.real.dtype)
            parts[np.isnan(parts)] = np.nan
    return arrays


def test_generated_checkpoints(torch):
    for seed in generate.seeds(300):
        rng = random.Random(seed)
        saved, tensors = generated(torch, rng)
        protocol, zipped = seed % 5 + 1, bool(seed % 2)
        data = written(
            torch.save, saved, pickle_protocol=protocol, _use_new_zipfile_serialization=zipped
        )
        expected = {name: array.copy() for name, array in all_values(tensors).items()}
        try:
            with pthrs.open(data) as checkpoint:
                assert list(checkpoint) == list(tensors)
                loaded = checkpoint.load() if tensors else {}
                assert_same(without_nan_payloads(loaded), without_nan_payloads(expected))
                for name, tensor in tensors.items():
                    info = checkpoint.tensors[name]
                    assert (f"torch.{info.dtype}", info.strides) == (
                        str(tensor.dtype),
                        tensor.stride(),
                    )
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise


def test_random_quantized_tensors_equal_dequantize(torch):
    torch.manual_seed(0)
    tensors = {}
    for dtype in (torch.qint8, torch.quint8, torch.qint32):
        x, scales = (
            torch.randn(5, 33) * (1e6 if dtype == torch.qint32 else 9),
            torch.rand(33, dtype=torch.float64),
        )
        tensors[f"{dtype}"] = torch.quantize_per_tensor(x, 0.0123, 17, dtype)
        tensors[f"{dtype} channels"] = torch.quantize_per_channel(
            x, scales, torch.randint(99, (33,)), 1, dtype
        )
    for dtype in (torch.quint8, torch.quint4x2):
        tensors[f"{dtype} floats"] = torch.quantize_per_channel(
            torch.randn(5, 8), torch.rand(5), torch.rand(5) * 9, 0, dtype
        )
    assert_same(pthrs.load(written(torch.save, tensors)), all_values(tensors))


def test_batched_hybrid_and_uncoalesced_sparse_tensors(torch):
    torch.manual_seed(0)
    dense = torch.randn(2, 4, 6, 3) * (torch.rand(4, 6, 1) > 0.6)
    tensors = [
        dense.to_sparse(3),
        dense.to_sparse_csr(1),
        dense.to_sparse_csc(1),
        dense.to_sparse_bsr((2, 3), 1),
        dense.to_sparse_bsc((2, 3), 1),
        torch.sparse_coo_tensor([[1, 1, 0]], [1, 2, 4], (3,)),
        torch.zeros(2, 2).to_sparse_csr(),
        torch.tensor(1.5).to_sparse(),
        torch.nn.Parameter(dense.to_sparse()),
    ]
    for found, tensor in zip(pthrs.load_object(written(torch.save, tensors)), tensors, strict=True):
        assert np.array_equal(found.to_dense(), values(tensor.to_dense()))


def test_nested_tensors_of_every_shape(torch):
    nest, parts = torch.nested.nested_tensor, [torch.randn(1, 3), torch.randn(2, 3)]
    tensors = [
        nest([torch.tensor(1.0), torch.tensor(2.0)]),
        nest(parts).transpose(1, 2),
        nest(parts, layout=torch.jagged).transpose(1, 2),
    ]
    expected = {
        f"{n}.{at}": part
        for n, tensor in enumerate(tensors)
        for at, part in enumerate(tensor.unbind())
    }
    assert_same(pthrs.load(written(torch.save, [*tensors, nest([])])), all_values(expected))


def zoo(torch):
    nn = torch.nn
    return nn.ModuleDict(
        {
            "lstm": nn.LSTM(2, 2, bidirectional=True),
            "attention": nn.TransformerEncoderLayer(4, 2, 4),
            "normed": nn.utils.weight_norm(nn.Conv1d(2, 2, 1)),
            "spectral": nn.utils.spectral_norm(nn.Linear(2, 2)),
            "list": nn.ParameterList([torch.randn(2)]),
            "parallel": nn.DataParallel(nn.BatchNorm2d(2)),
        }
    )


@pytest.mark.parametrize("protocol", [1, 2, 4])
def test_whole_modules_give_their_state_dicts(torch, protocol):
    model = zoo(torch)
    data = written(torch.save, model, pickle_protocol=protocol)
    assert_same(pthrs.load(data), all_values(model.state_dict()))
    assert_same(pthrs.load_object(data).state_dict(), all_values(model.state_dict()))


def test_classes_that_dill_defines_by_value(torch, external):
    class Local(torch.nn.Linear):
        pass

    model, arrays = Local(2, 2), {"array": np.arange(3), "empty": np.zeros(0)}
    data = written(torch.save, {"m": model} | arrays, pickle_module=external.module("dill"))
    assert_same(pthrs.load(data), all_values(model.state_dict(prefix="m.")) | arrays)
    assert pthrs.load_object(data)["m"].type_name == "Local"


def test_a_whole_optimizer_is_keyed_by_tensors(torch):
    weight = torch.nn.Parameter(torch.randn(3))
    optimizer = torch.optim.SGD([weight], momentum=0.9)
    weight.sum().backward()
    optimizer.step()
    expected = {
        "state.0.momentum_buffer": optimizer.state[weight]["momentum_buffer"],
        "param_groups.0.params.0": weight,
    }
    assert_same(pthrs.load(written(torch.save, optimizer)), all_values(expected))


def test_torchscript_attributes_of_every_kind(torch):
    model, x = torch.nn.Identity(), torch.randn(2, 2)
    dense = {name: x.abs().to(getattr(torch, name)) for name in DTYPES}
    dense["conjugated"] = torch.randn(2, dtype=torch.complex64).conj()
    dense["quantized"] = torch.quantize_per_tensor(x, 0.1, 1, torch.qint8)
    others = {"coo": x.to_sparse(), "csr": x.to_sparse_csr(), "meta": x.to("meta")}
    for name, tensor in (dense | others).items():
        setattr(model, f"a_{name}", tensor)
    data = written(torch.jit.save, torch.jit.script(model))
    with pytest.warns(pthrs.CheckpointWarning, match="left out .*a_meta.*is a meta tensor"):
        saved = pthrs.load_object(data)
    assert_same({name: saved[f"a_{name}"] for name in dense}, all_values(dense))
    for name in ("a_coo", "a_csr"):
        assert_identical(saved[name].to_dense(), x.numpy())


def test_an_export_with_views_and_subclasses(torch):
    from torch.testing._internal.two_tensor import TwoTensor

    model, base = torch.nn.Identity(), torch.randn(4, 4)
    tensors = {
        "part": base[1:, ::2],
        "turned": base.t(),
        "empty": torch.empty(0),
        "brain": base.bfloat16(),
        "scalar": torch.tensor(1.5),
    }
    for name, tensor in (tensors | {"two": TwoTensor(base, -base)}).items():
        model.register_buffer(name, tensor)
    data = written(torch.export.save, torch.export.export(model, (base,)))
    expected = all_values(tensors | {"two.a": base, "two.b": -base})
    assert_same(dict(sorted(pthrs.load(data).items())), dict(sorted(expected.items())))


def test_an_export_of_every_dtype(torch):
    model, x = torch.nn.Identity(), torch.rand(2) * 9
    tensors = {f"a_{name}": x.to(getattr(torch, name)) for name in DTYPES}
    for name, tensor in tensors.items():
        model.register_buffer(name, tensor)
    data = written(torch.export.save, torch.export.export(model, (x,)))
    assert_same(pthrs.load(data), all_values(tensors))
