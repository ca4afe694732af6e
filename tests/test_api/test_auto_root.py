"""`root="auto"` never gives an optimizer's state as the model."""

import numpy as np
import pytest

import pthrs
from support import forge

pytestmark = pytest.mark.usefixtures("backend")

W = np.ones((2, 2), "float32")


def model():
    return {"fc.weight": forge.tensor(W)}


def optimizer():
    return {"state": {0: {"exp_avg": forge.tensor(W)}}, "param_groups": [{"params": [0]}]}


def test_the_model_under_a_lone_wrapper():
    data = forge.checkpoint({"app": {"model": model(), "optim": optimizer()}})
    with pthrs.open(data, root="auto") as checkpoint:
        assert (checkpoint.root, list(checkpoint)) == ("app.model", ["fc.weight"])


@pytest.mark.parametrize("key", ["model_ema", "ema_state_dict", "G_ema"])
def test_an_averaged_copy_is_told_of(key):
    with pytest.warns(pthrs.CheckpointWarning, match=f"'{key}' could be the model"):
        pthrs.load(forge.checkpoint({"model": model(), key: model()}), root="auto")


def test_a_model_under_an_unknown_key_is_named_in_the_error():
    data = forge.checkpoint({"generator": model(), "opt_g": optimizer()})
    with pytest.raises(pthrs.CheckpointError, match=r"'opt_g\.state\.0\.exp_avg'.*'generator' as"):
        pthrs.load(data, root="auto")
    assert list(pthrs.load(data, root="generator")) == ["fc.weight"]


def test_an_optimizers_own_file_has_no_model():
    with pytest.raises(pthrs.CheckpointError, match="leave root= out"):
        pthrs.load(forge.checkpoint(optimizer()), root="auto")


def test_a_flat_file_of_a_training_checkpoint(tmp_path):
    pthrs.save(
        {"model.w": W, "optimizer.state.0.exp_avg": W + 1}, path := tmp_path / "a.safetensors"
    )
    with pytest.raises(pthrs.CheckpointError, match="'model' as root="):
        pthrs.open(path, root="auto")


def test_a_child_called_state_is_part_of_the_model():
    saved = {"state.0.weight": forge.tensor(W), "optimizer.fc.bias": forge.tensor(W)}
    assert list(pthrs.load(forge.checkpoint(saved), root="auto")) == list(saved)
