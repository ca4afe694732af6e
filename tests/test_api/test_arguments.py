"""Arguments of the wrong kind are refused, in words that lead to the right one."""

import numpy as np
import pytest

import pthrs
from support import fixtures, serving

MODEL = fixtures.path("model.pth")


def test_text_is_not_taken_for_a_flag(tmp_path):
    (path := tmp_path / "model.pt").write_bytes(b"earlier")
    with pytest.raises(ValueError, match="overwrite must be True or False"):
        pthrs.convert(MODEL, path, overwrite="no")
    assert path.read_bytes() == b"earlier"
    with pytest.raises(ValueError, match="split must be True or False"):
        pthrs.MaxShardSize("1GB", split="no")


@pytest.mark.parametrize("limits", [0, False, {}])
def test_an_empty_value_is_not_taken_for_the_default_limits(limits):
    with pytest.raises(TypeError, match="limits must be"):
        pthrs.open(MODEL, limits=limits)


@pytest.mark.parametrize("dtype", ["a,(", ("f4", -1)])
def test_any_bad_dtype_gets_the_list_of_good_ones(dtype):
    with pytest.raises(ValueError, match="dtype must be None"):
        pthrs.load(MODEL, dtype=dtype)


def test_a_folder_without_a_policy_says_what_to_pass(tmp_path):
    with pytest.raises(IsADirectoryError, match="pass a policy"):
        pthrs.convert(MODEL, tmp_path, format="torch")


def test_a_tensor_is_not_suggested_as_a_root(backend):
    with pytest.raises(KeyError, match=r"the nearest names are 'layer\.norm'.$"):
        pthrs.open(serving.saved({"layer.norm.w": np.ones(1)}), root="layer.norm.w")


def test_save_names_the_value_that_is_no_array(tmp_path):
    class NeedsDetaching:
        def __array__(self, *args, **keywords):
            raise RuntimeError("detach it")

    with pytest.raises(TypeError, match=r"'w' cannot be made a NumPy array: detach it"):
        pthrs.save({"w": NeedsDetaching()}, tmp_path / "model.pt")
