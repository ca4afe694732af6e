"""Every writer gives the same dtypes: weights change, and nothing else does."""

import ml_dtypes
import numpy as np
import pytest

import pthrs
from support import forge
from support.fixtures import assert_identical

pytestmark = pytest.mark.filterwarnings("ignore:.*(stay as stored|nesting)")

MOMENTS = ("exp_avg", "exp_avg_sq", "momentum_buffer")


def training_run(seed):
    """Nested tensors, and by name what each is: a weight, a moment, too large, or anything else."""
    rng = np.random.default_rng(seed)
    roles = {}

    def tensor(path, role, shape=None, scale=1.0):
        shape = tuple(rng.integers(1, 5, rng.integers(1, 3))) if shape is None else shape
        roles[path] = role
        return np.asarray((rng.random(shape) + 1) * scale, rng.choice(["float32", "float64"]))

    model_key = str(rng.choice(["model", "state_dict", "net"]))
    optimizer_key = str(rng.choice(["optimizer", "opt", "optimizer_state_dict"]))
    model = {f"l{n}.weight": tensor(f"{model_key}.l{n}.weight", "weight") for n in range(3)}
    model["bn.running_var"] = tensor(f"{model_key}.bn.running_var", "large", scale=1e6)
    model["temperature"] = tensor(f"{model_key}.temperature", "other", ())
    state = {}
    for number in range(2):
        prefix = f"{optimizer_key}.state.{number}"
        state[number] = {name: tensor(f"{prefix}.{name}", "moment") for name in MOMENTS}
        state[number]["step"] = tensor(f"{prefix}.step", "other", (), scale=1000)
        state[number]["absmax1"] = tensor(f"{prefix}.absmax1", "other")
    return {model_key: model, optimizer_key: {"state": state}}, roles


def mapped(value, function):
    if isinstance(value, dict):
        return {key: mapped(item, function) for key, item in value.items()}
    return function(value)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("seed", range(4))
def test_the_same_dtypes_from_each(backend, tmp_path, seed, dtype):
    saved, roles = training_run(seed)
    source = forge.checkpoint(mapped(saved, forge.tensor))
    flat = pthrs.load(source)
    converted = {"weight"} if dtype is np.float16 else {"weight", "moment", "large"}
    wanted = {name: a.astype(dtype) if roles[name] in converted else a for name, a in flat.items()}

    calls = {
        "convert.safetensors": (pthrs.convert, source),
        "convert.dcp": (pthrs.convert, source),
        "rewrite.pt": (pthrs.rewrite, source),
        "rewrite.safetensors": (pthrs.rewrite, source),
        "rewrite.dcp": (pthrs.rewrite, source),
        "save.pt": (pthrs.save, flat),
        "iterator.safetensors": (pthrs.save, iter(flat.items())),
        "save_object.pt": (pthrs.save_object, saved),
    }
    for name, (write, given) in calls.items():
        write(given, tmp_path / name, dtype=dtype)
        loaded = pthrs.load(tmp_path / name, dtype="stored")
        assert loaded.keys() == wanted.keys()
        for key, array in wanted.items():
            assert_identical(loaded[key], array, f"{name}: {key}")
