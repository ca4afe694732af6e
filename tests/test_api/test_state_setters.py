"""A class may have pickle call a function in place of `__setstate__`. Its state is not lost."""

import pickle

import numpy as np
import pytest

import pthrs
from support import forge
from support.kinds import Reduced, SetByFunction

pytestmark = [pytest.mark.usefixtures("backend"), pytest.mark.parametrize("protocol", [2, 5])]

WEIGHT = np.arange(3, dtype="f4")
LEFT_OUT = r"left out the state .*support\.kinds\._set_secret.*plain=True"


def test_tensors_in_such_a_state_are_warned_of_and_can_be_had(protocol, tmp_path):
    data = pickle.dumps({"held": SetByFunction(WEIGHT + 1), "weight": WEIGHT}, protocol)
    with pytest.warns(pthrs.CheckpointWarning, match=LEFT_OUT):
        assert list(pthrs.load(data)) == ["weight"]
    with pytest.raises(pthrs.UnsupportedError, match=LEFT_OUT):
        pthrs.convert(data, tmp_path / "flat.safetensors")
    with pytest.warns(pthrs.CheckpointWarning, match="SetByFunction"):
        assert pthrs.load_object(data, plain=True)["held"]["secret"].tolist() == [1, 2, 3]


def test_dequantizing_does_not_hide_such_a_state(protocol):
    codes = forge.Storage(np.full(4, 0x38, "uint8"), "float8_e4m3fn")
    saved = {"weight": forge.view(codes, 0, (2, 2), (2, 1)), "weight_scale": forge.tensor(0.5)}
    # Its opcodes are spliced in, without the frames that later protocols have.
    saved["held"] = forge.Raw(pickle.dumps(SetByFunction(WEIGHT), min(protocol, 3))[2:-1])
    with pytest.warns(pthrs.CheckpointWarning, match=LEFT_OUT):
        assert list(pthrs.load(forge.checkpoint(saved), dtype="fp32")) == ["weight"]


@pytest.mark.parametrize("secret", [7, WEIGHT], ids=["number", "tensor that has a name"])
def test_only_the_structure_lacks_any_other_state(protocol, secret):
    data = pickle.dumps({"held": SetByFunction(secret), "weight": WEIGHT}, protocol)
    assert list(pthrs.load(data)) == ["weight"]
    with pytest.warns(pthrs.CheckpointWarning, match=LEFT_OUT):
        pthrs.load_object(data)


def test_the_calls_that_a_cycle_discards_are_no_loss(protocol):
    items = []
    items.append(made := Reduced(items, 0.5, WEIGHT))
    within = Reduced(others := [], 0.25)
    others.append(pair := (within, others))
    data = pickle.dumps([made, pair], protocol)
    assert list(pthrs.load(data)) == ["0.2"]
    assert pthrs.load_object(data)[0].args[1] == 0.5
