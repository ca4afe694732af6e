"""`pthrs.torch.save` and `save_object`, read back by `torch.load`."""

import collections
import copy
import importlib
import inspect
import pickle
import zipfile

import numpy as np
import pytest

import pthrs
from pthrs._write import copying
from support.writing import contents

pytestmark = pytest.mark.filterwarnings("ignore:TypedStorage is deprecated")


@pytest.fixture
def pt(torch):
    return importlib.import_module("pthrs.torch")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.pt"


def trained(torch, state=None):
    """A model and its optimizer, one step on from their start or from a saved state."""
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.BatchNorm1d(4))
    optimizer = torch.optim.Adam(model.parameters())
    if state:
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])
    model(torch.rand(5, 3)).pow(3).sum().backward()
    optimizer.step()
    return {"model": model.state_dict(), "optimizer": optimizer.state_dict()}


def test_they_are_public(pt):
    for name in ("save", "save_object"):
        assert name in dir(pt)
        assert b"_saving" not in pickle.dumps(getattr(pt, name))
        ours, numpys = (inspect.signature(getattr(each, name)).parameters for each in (pt, pthrs))
        assert list(ours) == list(numpys)


@pytest.mark.parametrize("mmap", [False, True])
def test_training_resumes(torch, pt, backend, out, mmap):
    state = trained(torch)
    assert pt.save_object(state, out) == [out]
    loaded = torch.load(out, weights_only=True, mmap=mmap)
    assert loaded["model"]._metadata == state["model"]._metadata
    resumed, wanted = trained(torch, loaded), trained(torch, copy.deepcopy(state))
    torch.testing.assert_close(resumed["model"], wanted["model"], rtol=0, atol=0)
    with zipfile.ZipFile(out) as archive:
        assert archive.testzip() is None


@pytest.mark.parametrize("dtype", [None, "float64"])
def test_views_keep_their_strides_and_storage(torch, pt, backend, out, monkeypatch, dtype):
    monkeypatch.setattr(copying, "CHUNK_BYTES", 64)
    whole = torch.nn.Parameter(torch.arange(60.0).reshape(6, 10))
    saved = {"whole": whole, "again": whole, "part": whole.detach()[1::2].T, "n": torch.arange(2)}
    pt.save_object(saved, out, dtype=dtype)
    loaded = torch.load(out, weights_only=True)
    assert loaded["whole"] is loaded["again"]
    assert (type(loaded["whole"]), loaded["whole"].requires_grad) == (type(whole), True)
    loaded["whole"].data += 1
    wanted = (whole.detach().to(getattr(torch, dtype or "float32")) + 1)[1::2].T
    torch.testing.assert_close(loaded["part"], wanted, rtol=0, atol=0, check_stride=True)
    torch.testing.assert_close(loaded["n"], saved["n"])


def test_the_tensors_are_left_as_they_were(torch, pt, out):
    pt.save_object(tensor := torch.ones(4), out)
    assert tensor._version == 0
    tensor.untyped_storage().resize_(0)


def test_modules_arrays_and_storages_are_themselves(torch, pt, out):
    layer, storage = torch.nn.Linear(2, 2), torch.arange(3, dtype=torch.uint8).untyped_storage()
    pt.save_object([layer, np.arange(2), storage, torch.Size([1]), torch.int8], out)
    module, array, bare, *rest = torch.load(out, weights_only=False)
    assert torch.equal(module(torch.ones(2)), layer(torch.ones(2)))
    assert (type(array), array.tolist(), bare.tolist()) == (np.ndarray, [0, 1], [0, 1, 2])
    assert repr(rest) == "[torch.Size([1]), torch.int8]"


def test_a_storage_in_two_dtypes_is_written_for_each(torch, pt, out):
    """`torch.save` refuses it."""
    saved = [floats := torch.rand(4), floats.view(torch.int32)]
    with pytest.warns(pthrs.CheckpointWarning, match="will not share"):
        pt.save_object(saved, out)
    torch.testing.assert_close(torch.load(out), saved, rtol=0, atol=0)


def test_arrays_of_a_module_that_was_never_imported_are_its_parameters_again(torch, backend, out):
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2)).eval()
    model[0].bias.requires_grad = False
    torch.save(model, out)
    inert = pthrs.load_object(out)
    inert["0"].weight[:] = 3
    pthrs.save_object(inert, out, overwrite=True)
    loaded, model[0].weight.data[:] = torch.load(out, weights_only=False), 3
    assert torch.equal(loaded(torch.ones(1, 2)), model(torch.ones(1, 2)))
    assert [p.requires_grad for p in loaded.parameters()] == [True, False, True, True]
    loaded.register_forward_hook(print)


@pytest.mark.parametrize(
    ("name", "keywords"),
    [("a.pt", {}), ("a.safetensors", {}), ("a", {"policy": pthrs.ShardByDevice()})],
)
def test_save_takes_any_dense_tensor(torch, pt, external, backend, tmp_path, name, keywords):
    values = torch.rand(3, 4)
    saved = {
        "learnt": torch.nn.Parameter(values.T),
        "brain": values.bfloat16(),
        "negated": torch._neg_view(values[1:]),
        "count": torch.tensor(7),
    }
    first, *_ = pt.save(saved, tmp_path / name, dtype={"learnt": torch.float16}, **keywords)
    load = torch.load if name == "a.pt" else external.module("safetensors.torch").load_file
    torch.testing.assert_close(load(first), {**saved, "learnt": values.T.half()}, rtol=0, atol=0)


def test_save_keeps_a_state_dicts_versions_in_a_torch_file(torch, pt, out):
    pt.save(state := trained(torch)["model"], out)
    loaded = torch.load(out, weights_only=True)
    assert (type(loaded), loaded._metadata) == (collections.OrderedDict, state._metadata)


def test_save_refuses_what_is_not_flat_or_has_no_values(torch, pt, out):
    with pytest.raises(TypeError, match=r"'model' must be a tensor.*save_object"):
        pt.save(trained(torch), out)
    for tensor in torch.empty(2, device="meta"), torch.eye(2).to_sparse():
        with pytest.raises(TypeError, match="'w'"):
            pt.save({"w": tensor}, out.with_suffix(".safetensors"))
    assert not contents(out.parent)
