"""Writers and `load_object` narrow weights and nothing else, and all of them agree."""

import pickle

import numpy as np
import pytest

import pthrs
from support import forge

pytestmark = pytest.mark.usefixtures("backend")

W = np.full((2, 2), 1e-9, "float32")
WEIGHTS = ["model.fc.weight", "model.int8.bias", "model.state.0.weight"]
MOMENTS = ["adam.state.0.exp_avg", "adam.state.0.exp_avg_sq"]
SCALE, STEP, OTHER_STATE = "model.int8.weight_scale", "adam.state.0.step", "adam.state.1.absmax1"


def checkpoint():
    model = {
        "fc.weight": forge.tensor(W),
        "int8.weight": forge.tensor(W.astype("int8")),
        "int8.weight_scale": forge.tensor(W[0]),
        "int8.bias": forge.tensor(W[0]),
        "state.0.weight": forge.tensor(W),
    }
    moments = {"exp_avg": forge.tensor(W), "exp_avg_sq": forge.tensor(W)}
    state = {
        0: {"step": forge.tensor(np.float32(1001)), **moments},
        1: {"absmax1": forge.tensor(W)},
    }
    best = forge.tensor(np.float32(0.91342))
    return forge.checkpoint({"model": model, "adam": {"state": state}, "best_score": best})


def flattened(value, path=()):
    if not isinstance(value, dict):
        return {".".join(map(str, path)): value}
    return {n: a for key, inner in value.items() for n, a in flattened(inner, (*path, key)).items()}


def by_load_object(source, _, dtype):
    saved = pthrs.load_object(source, dtype=dtype)
    return {name: array.dtype.name for name, array in flattened(saved).items()}


def by_writer(write, file):
    def dtypes(source, folder, dtype):
        write(source, folder / file, dtype=dtype)
        with pthrs.open(folder / file) as written:
            return {name: info.dtype for name, info in written.tensors.items()}

    return dtypes


def save(source, destination, dtype):
    pthrs.save(pthrs.load(source), destination, dtype=dtype)


def save_object(source, destination, dtype):
    pthrs.save_object(pthrs.load_object(source), destination, dtype=dtype)


def convert_a_flat_copy(source, destination, dtype):
    (flat,) = pthrs.convert(source, destination.with_name("flat.safetensors"))
    pthrs.convert(flat, destination, dtype=dtype)


WAYS = {
    "load_object": by_load_object,
    "convert": by_writer(pthrs.convert, "out.safetensors"),
    "rewrite": by_writer(pthrs.rewrite, "out.pt"),
    "save": by_writer(save, "out.safetensors"),
    "save_object": by_writer(save_object, "out.pt"),
    "flat copy": by_writer(convert_a_flat_copy, "out.safetensors"),
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(
    ("dtype", "narrowed"),
    [
        ("fp16", WEIGHTS),
        ("bf16", WEIGHTS + MOMENTS),
        ({"*": "fp16"}, WEIGHTS),
        ({"adam": "fp16", "adam.*": "fp16", "*.0": "stored"}, []),
        ({"*.step": "fp16", "best_score": "fp16"}, [STEP, "best_score"]),
        ({"*exp_avg": "fp16", "*_sq": "fp16"}, MOMENTS[:1]),
        ({"*.weight_scale": "fp16", OTHER_STATE: "fp16"}, [SCALE, OTHER_STATE]),
        ({"adam": "stored", "*.step": "fp16"}, []),
    ],
    ids=str,
)
def test_what_is_narrowed(tmp_path, way, dtype, narrowed):
    dtypes = WAYS[way](checkpoint(), tmp_path, dtype)
    assert {name for name in dtypes if dtypes[name].endswith("float16")} == set(narrowed)


def test_load_owes_every_floating_tensor_but_the_scales_of_codes():
    loaded = pthrs.load(checkpoint(), dtype="fp16")
    kept = [name for name, array in loaded.items() if array.dtype != "float16"]
    assert kept == ["model.int8.weight", SCALE]


def test_a_root_does_not_hide_what_a_tensor_is(tmp_path):
    pthrs.convert(checkpoint(), tmp_path / "out.pt", root="adam.state.0", dtype="fp16")
    assert {array.dtype.name for array in pthrs.load(tmp_path / "out.pt").values()} == {"float32"}


@pytest.mark.parametrize("way", ["load_object", "convert", "rewrite"])
def test_numpy_arrays_are_weights_only_where_there_is_no_tensor(tmp_path, way):
    array = forge.Raw(pickle.dumps(W, protocol=2)[2:-1])
    alone = WAYS[way](forge.checkpoint({"mean": array}), tmp_path, "fp16")
    assert alone == {"mean": "float16"}
    (tmp_path / "beside").mkdir()
    data = forge.checkpoint({"mean": array, "w": forge.tensor(W)})
    assert WAYS[way](data, tmp_path / "beside", "fp16") == {"mean": "float32", "w": "float16"}


def test_tensors_that_pickle_itself_saved_are_not_arrays(torch):
    data = pickle.dumps({"w": torch.ones(2), "mean": W})
    assert by_load_object(data, None, "fp16") == {"w": "float16", "mean": "float32"}
