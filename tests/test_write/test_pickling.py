"""The pickle writer, read back by Python's own unpickler."""

import pickle

import pytest

from pthrs._write.pickling import dumps


def test_values_that_are_equal_keep_their_types():
    value = [1, 1.0, True, 0, 0.0, False, None, 2.5, (1 << 40,), {"a": "a"}]
    assert repr(pickle.loads(dumps(value))) == repr(value)


def test_another_type_is_refused():
    with pytest.raises(TypeError, match="complex"):
        dumps(1 + 0j)
