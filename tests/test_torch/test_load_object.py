"""`pthrs.torch.load_object` beside `torch.load`."""

import argparse
import pickle
import sys
import warnings
import weakref

import numpy as np
import pytest

import pthrs
from support import fixtures, forge, kinds
from support.likeness import assert_alike

pytestmark = [
    pytest.mark.usefixtures("backend"),
    pytest.mark.filterwarnings("ignore::UserWarning", "error::pthrs.CheckpointWarning"),
]


@pytest.fixture
def pt(torch, external):
    return external.module("pthrs.torch")


@pytest.fixture
def from_gpus(torch, tmp_path, monkeypatch):
    """A file whose storages say that they were on two GPUs and the CPU."""
    flat, tags = torch.arange(12.0), iter(["cuda:0", "cuda:0", "cuda:1", "cpu"])
    value = {"a": flat[:4], "b": flat[2:], "c": torch.nn.Parameter(flat * 2), "d": flat.long()}
    with monkeypatch.context() as patch:
        patch.setattr(torch.serialization, "location_tag", lambda _: next(tags))
        torch.save(value, tmp_path / "gpus.pt")
    return tmp_path / "gpus.pt"


def test_each_sample_that_weights_only_accepts(torch, pt):
    accepted = 0
    for path in sorted(fixtures.path("model.pth").parent.glob("*.pth")):
        try:
            wanted = torch.load(path, weights_only=True)
        except (pickle.UnpicklingError, AttributeError):  # the latter for newer dtypes, if legacy
            continue
        print(path.name)
        assert_alike(pt.load_object(path), wanted)
        accepted += 1
    assert accepted >= 10


@pytest.mark.parametrize(
    "given",
    [
        lambda _: "cpu",
        lambda _: "meta",
        lambda torch: torch.device("cpu"),
        lambda _: {"cuda:0": "cpu", "cuda:1": "meta"},
        lambda _: lambda storage, _: storage,
        lambda _: lambda storage, location: None if location == "cpu" else storage,
    ],
    ids=["text", "meta", "device", "dict", "function", "function that declines"],
)
def test_map_location(torch, pt, from_gpus, given):
    wanted = torch.load(from_gpus, given(torch), weights_only=True)
    assert_alike(pt.load_object(from_gpus, given(torch)), wanted)


def test_a_function_is_asked_once_for_each_storage(torch, pt, from_gpus):
    def asked(load):
        seen = []
        load(from_gpus, lambda storage, at: seen.append((storage.nbytes(), at)) or storage)
        return seen

    assert asked(pt.load_object) == asked(torch.load)


def test_a_missing_device_is_the_error_that_torch_gives(torch, pt, from_gpus):
    for load in (torch.load, pt.load_object):
        with pytest.raises(RuntimeError, match="CUDA"):
            load(from_gpus, {"cuda:0": "cuda:99"})


@pytest.mark.parametrize("given", [3, lambda *_: "cpu"])
def test_a_bad_map_location(pt, from_gpus, given):
    with pytest.raises(TypeError, match="map_location must"):
        pt.load_object(from_gpus, given)


def test_numpy_values_are_themselves_and_classes_inert(torch, pt, tmp_path):
    values = [np.float32(0.5), np.eye(2, 3, dtype="i2").T, np.dtype("f8"), np.array([None, 1])]
    torch.save([values, argparse.Namespace(w=torch.ones(2))], tmp_path / "a.pt")
    loaded, inert = pt.load_object(tmp_path / "a.pt")
    assert_alike(loaded, values)
    assert (type(inert), inert.type_name) == (pthrs.Object, "argparse.Namespace")
    assert_alike(inert.w, torch.ones(2))
    with pytest.warns(pthrs.CheckpointWarning, match="argparse.Namespace"):
        assert_alike(pt.load_object(tmp_path / "a.pt", plain=True)[1], {"w": torch.ones(2)})


def test_dtype_converts_as_torch_does(torch, pt, from_gpus):
    wanted = torch.load(from_gpus, "cpu")
    loaded = pt.load_object(from_gpus, "cpu", dtype={"[acd]": torch.bfloat16})
    wanted |= {"a": wanted["a"].bfloat16(), "c": torch.nn.Parameter(wanted["c"].bfloat16())}
    assert_alike(loaded, wanted, layouts=False)


def test_damage_is_an_error_or_left_out(torch, pt, from_gpus):
    damaged = forge.flipped(from_gpus.read_bytes(), np.arange(12, dtype="i8").tobytes())
    with pytest.raises(pthrs.CorruptCheckpointError, match="'d'"):
        pt.load_object(damaged, "cpu")
    with pytest.warns(pthrs.CheckpointWarning, match="'d'"):
        loaded = pt.load_object(damaged, "cpu", errors="skip")
    assert isinstance(loaded["d"], pthrs.TensorInfo)
    assert loaded["a"].tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("zipped", [True, False])
def test_a_module_class_is_inert(torch, pt, tmp_path, zipped):
    torch.save([torch.nn.ReLU], path := tmp_path / "a.pt", _use_new_zipfile_serialization=zipped)
    assert list(map(str, pt.load_object(path))) == ["torch.nn.modules.activation.ReLU"]


def test_a_weight_that_would_overflow_stays_as_stored(torch, pt, tmp_path):
    value = {"w": torch.ones(2), "large": torch.full((2,), 1e9), "step": torch.tensor(1001.0)}
    torch.save(value, path := tmp_path / "a.pt")
    with pytest.warns(pthrs.CheckpointWarning, match="leaves 'large' as stored"):
        loaded = pt.load_object(path, dtype=torch.float16)
    assert_alike(loaded, value | {"w": value["w"].half()})


@pytest.mark.parametrize("dtype", [None, "float64"])
def test_the_host_holds_only_a_round_of_what_goes_to_a_device(
    torch, pt, tmp_path, monkeypatch, dtype
):
    monkeypatch.setattr("pthrs._read.reader.ROUND_BYTES", 10_000)
    value = [torch.full((1000,), float(at)) for at in range(20)]
    torch.save(value, path := tmp_path / "a.pt")
    on_host, held, from_numpy = weakref.WeakValueDictionary(), [], torch.from_numpy

    def watched(array):
        on_host[len(held)] = array
        return from_numpy(array)

    def move(storage, _):
        held.append((len(on_host), read[-1] if read else 0))
        return storage.clone()

    read = []
    monkeypatch.setattr(torch, "from_numpy", watched)
    loaded = pt.load_object(path, move, dtype=dtype, progress=lambda done, _: read.append(done))
    assert [each.tolist() for each in loaded] == [each.tolist() for each in value]
    assert max(count for count, _ in held) <= 2
    assert held[0][1] <= 10_000


def test_classes_in_safe_globals_are_built_as_torch_builds_them(torch, pt, tmp_path):
    inner = kinds.Slotted(torch.ones(2), kinds.Mode.FAST)
    value = {"a": kinds.Settings([inner], None), "b": kinds.Reduced([1], state={"x": inner})}
    value["a"].mode = value["a"]
    torch.save(value, path := tmp_path / "a.pt")
    classes = [kinds.Settings, kinds.Slotted, kinds.Mode, kinds.Reduced]
    with torch.serialization.safe_globals(classes):
        assert_alike(pt.load_object(path), torch.load(path, weights_only=True))
    with torch.serialization.safe_globals(classes[:-1]):
        assert {type(each) for each in pt.load_object(path).values()} == {pthrs.Object}


def test_a_dtensor_is_built_with_its_mesh(torch, pt, external, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    dtensor = external.module("torch.distributed.tensor")
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        mesh = dtensor.init_device_mesh("cpu", (1,))
        saved = dtensor.distribute_tensor(torch.arange(4.0), mesh, [dtensor.Shard(0)])
        torch.save(saved, path := tmp_path / "a.pt")
        with warnings.catch_warnings(action="ignore"):  # It is one rank's part.
            loaded = pt.load_object(path)
        assert loaded.device_mesh == mesh
        assert (loaded + saved).full_tensor().tolist() == [0, 2, 4, 6]
    finally:
        torch.distributed.destroy_process_group()
