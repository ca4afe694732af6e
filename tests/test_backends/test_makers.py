"""Tensors that other libraries pickle in their own ways, and what must not pass in silence."""

import argparse
import gzip
import json
import pickle
import warnings

import numpy as np
import pytest
import safetensors.numpy

import pthrs
from support import folders, forge
from support.fixtures import assert_same
from support.forge import Call, Name

pytestmark = pytest.mark.usefixtures("backend")

A, B = np.arange(6, dtype="float32").reshape(2, 3), np.array([7, 8])
V2 = Name("torch._utils._rebuild_tensor_v2")


def transposed():
    """The arguments of `_rebuild_tensor_v2` for `A.T`."""
    return forge.view(forge.Storage(A.ravel()), 0, (3, 2), (1, 3)).args


def with_attributes(array, state):
    args = V2, Name("torch.Tensor"), forge.tensor(array).args, state
    return Call("torch._tensor._rebuild_from_type_v2", args)


def unknown():
    return Call("device.storage._rebuild_its_tensor", transposed())


IMAGE = Name("fastai.torch_core.TensorImage")
MAKERS = {
    "npu": Call("torch_npu.utils.storage._rebuild_npu_tensor", (*transposed(), 2)),
    "fastai": Call("fastai.torch_core._fa_rebuild_tensor", (IMAGE, *transposed())),
    "fastai type": Call("fastai.torch_core._rebuild_from_type", (V2, IMAGE, transposed(), {})),
}


@pytest.mark.parametrize("maker", MAKERS)
def test_a_makers_tensor_has_its_shape(maker):
    data = forge.checkpoint({"w": MAKERS[maker]})
    assert_same(pthrs.load(data), {"w": A.T})
    assert_same(pthrs.load_object(data), {"w": A.T})


def test_fastais_quantized_tensor():
    base = forge.tensor(np.array([1, 3], "i1"), "qint8").args[:4]
    args = IMAGE, *base, (Name("torch.per_tensor_affine"), 0.5, 1), False, {}
    data = forge.checkpoint(Call("fastai.torch_core._fa_rebuild_qtensor", args))
    assert_same(pthrs.load(data), {"tensor": np.array([0, 1], "f4")})


@pytest.mark.parametrize(
    "function",
    ["jax._src.array._reconstruct_array", "jax._src.device_array.reconstruct_device_array"],
)
def test_a_jax_array_is_the_numpy_array_inside(function):
    parts = (*np.asfortranarray(A).__reduce__(), {"weak_type": False})
    arguments = pickle.dumps(parts, 3)[2:-1]
    data = b"\x80\x03c%s\n%s\n%sR." % (*function.encode().rsplit(b".", 1), arguments)
    assert_same(pthrs.load(data), {"tensor": A})


@pytest.mark.parametrize("protocol", [0, 2, 5])
@pytest.mark.parametrize("array", [A, A.T, A.astype(">i2"), A[0, 1], A[:0]])
def test_a_masked_array_has_data_and_a_mask(array, protocol):
    masked = np.ma.array(array, mask=array % 2 == 1, fill_value=9)
    data = pickle.dumps({"m": masked}, protocol)
    wanted = {"data": masked.data.astype(masked.dtype.newbyteorder("=")), "mask": masked.mask}
    assert_same(pthrs.load(data), {f"m.{name}": np.asarray(part) for name, part in wanted.items()})
    saved = pthrs.load_object(data)["m"]
    assert (saved.data.tolist(), saved.mask.tolist()) == (array.tolist(), masked.mask.tolist())
    assert saved.state[6] == 9


def test_tensors_among_attributes_follow_their_tensor():
    slots = None, {"main_grad": forge.tensor(B)}
    parameter = Call("torch._utils._rebuild_parameter_with_state", (forge.tensor(A), 1, {}, slots))
    weight = with_attributes(A, {"flag": True, "SCB": forge.tensor(B), "s": [forge.tensor(A)]})
    data = forge.checkpoint({"w": weight, "p": parameter, "plain": with_attributes(B, {"n": 1})})
    wanted = {"w": A, "w.SCB": B, "w.s.0": A, "p": A, "p.main_grad": B, "plain": B}
    assert_same(pthrs.load(data), wanted)
    with pytest.warns(
        pthrs.CheckpointWarning, match=r"'w.SCB', 'w.s.0', 'p.main_grad'; pthrs.load"
    ):
        assert_same(pthrs.load_object(data), {"w": A, "p": A, "plain": B})
    alone = pthrs.load(forge.checkpoint(weight))
    assert_same(alone, {"tensor": A, "tensor.SCB": B, "tensor.s.0": A})


def test_attributes_as_torch_saves_them(torch, tmp_path):
    weight = torch.nn.Parameter(torch.arange(3.0))
    weight.SCB, plain = torch.tensor([0.5]), torch.ones(2)
    plain.scale = torch.tensor(2)
    torch.save({"w": weight, "t": plain, "b": torch.nn.Buffer(torch.ones(1))}, tmp_path / "a.pt")
    wanted = {"w": weight, "w.SCB": weight.SCB, "t": plain, "t.scale": plain.scale}
    wanted = {name: t.detach().numpy() for name, t in wanted.items()} | {"b": np.ones(1, "f4")}
    assert_same(pthrs.load(tmp_path / "a.pt"), wanted)


def test_a_tensor_among_its_own_attributes_is_named_once():
    state = {}
    state["again"] = with_attributes(A, state)
    assert_same(pthrs.load(forge.checkpoint(state)), {"again": A, "again.again": A})


@pytest.mark.parametrize("wrapped", [False, True])
def test_a_storage_under_an_unknown_function_is_not_passed_off_as_a_tensor(wrapped, tmp_path):
    value, name = unknown(), "layer.w.0"
    if wrapped:
        args = Name("device.storage._rebuild_its_tensor"), IMAGE, transposed(), {}
        value, name = Call("torch._tensor._rebuild_from_type_v2", args), "layer.w.2.0"
    data = forge.checkpoint({"layer": {"w": value}, "b": forge.tensor(B)})
    with pthrs.open(data) as checkpoint:
        for read in (checkpoint.load, checkpoint.stream, lambda: checkpoint[name]):
            with pytest.warns(pthrs.CheckpointWarning, match=r"'layer.w' .*_rebuild_its_tensor"):
                read()
        assert_same(checkpoint.load(names=["b"]), {"b": B})
    with pytest.warns(pthrs.CheckpointWarning, match=r": 'w' \("):
        pthrs.load(data, root="layer")
    with pytest.raises(pthrs.UnsupportedError, match=r"'layer.w' .*_rebuild_its_tensor"):
        pthrs.convert(data, tmp_path / "out.pt")


def test_a_storage_saved_as_itself_needs_no_warning():
    saved = {"s": forge.Storage(B), "o": Call("m.C", (forge.tensor(A),), {"s": forge.Storage(B)})}
    assert_same(pthrs.load(forge.checkpoint(saved)), {"s": B, "o.0": A, "o.s": B})


HIDDEN = {
    "zip": folders.saved({"w": A}),
    "legacy": forge.legacy({"w": forge.tensor(A)}),
    "pickle": pickle.dumps({"w": A}),
    "protocol 0": pickle.dumps({"w": A}, 0),
    "gzip": gzip.compress(pickle.dumps({"w": A})),
    "safetensors": safetensors.numpy.save({"w": A}),
    "twice": pickle.dumps([pickle.dumps({"w": A})]),
}


@pytest.mark.parametrize("kind", HIDDEN)
@pytest.mark.parametrize("form", [bytes, bytearray])
def test_a_checkpoint_in_bytes_is_named(kind, form):
    data = pickle.dumps({"run": {"worker": form(HIDDEN[kind])}, "model": {"b": B}}, 5)
    with pytest.warns(pthrs.CheckpointWarning, match=r"look into: 'run.worker';"):
        assert_same(pthrs.load(data), {"model.b": B})
    with pytest.warns(pthrs.CheckpointWarning, match="'run.worker'"):
        assert not pthrs.load(data, exclude="model.*")
    assert pthrs.open(data).read("model.b", index=1) == 8
    for root in ("model", "auto"):
        assert_same(pthrs.load(data, root=root), {"b": B})
    assert pthrs.load_object(data)["run"]["worker"] == HIDDEN[kind]


def test_other_bytes_need_no_warning():
    blobs = [
        pickle.dumps({"lr": np.float64(0.1), "name": "x" * 100}),
        gzip.compress(bytes(range(256))),
        b"\x80\x02" + bytes(100),
        b"certainly, this sentence only starts and ends as a pickle might do.",
        forge.zipped({"notes.txt": b"hello"}),
    ]
    data = pickle.dumps({"model": {"blobs": blobs}, "net": {"b": B}})
    assert_same(pthrs.load(data, limits=pthrs.Limits(max_tensors=1)), {"net.b": B})
    assert_same(pthrs.load(data, root="auto"), {"b": B})


def test_a_shard_passes_on_what_it_hides(tmp_path):
    (tmp_path / "a.bin").write_bytes(forge.checkpoint({"w": unknown()}))
    folders.write_index(tmp_path, {"w": "a.bin"})
    with pytest.warns(pthrs.CheckpointWarning, match="_rebuild_its_tensor"):
        assert_same(pthrs.load(tmp_path), {"w.0": A.ravel()})


@pytest.mark.parametrize("shards", [0, 1])
def test_one_ranks_sharded_tensor_warns_even_with_no_part(shards):
    module = "torch.distributed._shard.sharded_tensor"
    local = [Call(f"{module}.shard.Shard", state={"tensor": forge.tensor(A)})] * shards
    kind, wrapper = Name(f"{module}.api.ShardedTensor"), "torch._utils._rebuild_wrapper_subclass"
    value = Call("torch._tensor._rebuild_from_type_v2", (Name(wrapper), kind, (kind,), (local, 0)))
    with warnings.catch_warnings(record=True, action="always") as caught:
        loaded = pthrs.load(forge.checkpoint({"w": value, "b": forge.tensor(B)}))
    assert_same(loaded, ({"w.0.0.tensor": A} if shards else {}) | {"b": B})
    assert ["rank's part of each ShardedTensor: 'w'" in str(w.message) for w in caught] == [True]


def test_an_attribute_that_refers_back_costs_no_name():
    state, group = {}, []
    weight = with_attributes(A, state)
    layer = forge.module({"weight": weight, "bias": forge.tensor(B)})
    state |= {"owner": layer, "group": group}
    group.append(weight)
    saved = {
        "first": group,
        "model": forge.module(children={"a": layer, "b": layer}),
        "last": group,
    }
    names = [name for name in pthrs.load(forge.checkpoint([state, saved])) if "group" not in name]
    model = [f"1.model.{child}.{name}" for child in "ab" for name in ("weight", "bias")]
    assert names == ["0.owner.weight", "0.owner.bias", "1.first.0", *model, "1.last.0"]


def test_a_module_keeps_the_names_of_its_state_dict():
    scaled, flagged = with_attributes(A, {"SCB": forge.tensor(B)}), with_attributes(B, {"on": 1})
    data = forge.checkpoint(forge.module({"weight": scaled, "bias": flagged}))
    with pytest.warns(pthrs.CheckpointWarning, match="attributes of tensors, at 'weight';"):
        assert_same(pthrs.load(data), {"weight": A, "bias": B})


@pytest.mark.parametrize("holder", [lambda s: [s, (2, 3)], lambda s: {"size": 6, "storage": s}])
def test_a_storage_inside_an_argument_warns_too(holder):
    data = forge.checkpoint({"w": Call("m.rebuild", (holder(forge.Storage(B)),))})
    with pytest.warns(pthrs.CheckpointWarning, match=r"'w' \('m.rebuild'\)"):
        assert len(pthrs.load(data)) == 1


def test_a_place_has_the_name_that_an_automatic_root_gives_it():
    saved = {"module._orig_mod.a": unknown(), "module._orig_mod.b": forge.tensor(B)}
    checkpoint = pthrs.open(forge.checkpoint({"state_dict": saved}), root="auto")
    with pytest.warns(pthrs.CheckpointWarning, match=r": 'a' \("):
        assert checkpoint["a.0"].shape == (6,)


def test_a_damaged_checkpoint_in_bytes_is_named():
    with pytest.warns(pthrs.CheckpointWarning, match="'cut'"):
        assert_same(pthrs.load(pickle.dumps({"b": B, "cut": HIDDEN["zip"][:-30]})), {"b": B})


def test_looking_into_bytes_takes_nothing_from_the_checkpoint():
    data = pickle.dumps({"b": B, "log": gzip.compress(pickle.dumps([0] * 100_000))})
    checkpoint = pthrs.open(data, limits=pthrs.Limits(max_memory=1 << 20))
    left = checkpoint._context.parsing().memory.left
    with pytest.warns(pthrs.CheckpointWarning, match="too large to look into: 'log'"):
        assert_same(checkpoint.load(), {"b": B})
    assert checkpoint._context.parsing().memory.left == left


def test_an_export_passes_on_names_and_warnings():
    saved = {"w": with_attributes(A, {"scale": forge.tensor(B)}), "r": unknown()}
    entries = {f"data/weights/{name}": forge.checkpoint(value) for name, value in saved.items()}
    config = {name: {"path_name": name, "use_pickle": True} for name in saved}
    for kind, given in (("weights", config), ("constants", {})):
        entries[f"data/{kind}/m_{kind}_config.json"] = json.dumps({"config": given}).encode()
    data = forge.zipped({"archive_format": b"pt2", "models/m.json": b"", **entries})
    with pytest.warns(pthrs.CheckpointWarning, match=r": 'r' \("):
        assert_same(pthrs.load(data), {"w": A, "w.scale": B, "r.0": A.ravel()})


@pytest.mark.filterwarnings("ignore:torch.distributed", "ignore:TypedStorage")
def test_a_distributed_checkpoint_passes_on_warnings(torch, tmp_path):
    import torch.distributed.checkpoint as dcp

    scaled = torch.ones(2)
    scaled.scale = torch.ones(1)
    saved = {"w": scaled, "o": argparse.Namespace(a=scaled), "blob": HIDDEN["zip"]}
    dcp.save({"model": saved}, checkpoint_id=tmp_path, no_dist=True)
    with pytest.warns(pthrs.CheckpointWarning) as caught:
        assert list(pthrs.load(tmp_path, root="auto")) == ["w", "o.a"]
    assert [str(w.message).split("'")[1] for w in caught] == ["o.a.scale", "blob"]
