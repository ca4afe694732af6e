"""`save` of tensors that come one at a time."""

import sys
from collections import UserDict

import numpy as np
import pytest

import pthrs
from support import serving
from support.fixtures import assert_same
from support.writing import OUTPUTS, arrays, contents, written


@pytest.mark.parametrize("kind", OUTPUTS)
def test_it_gives_the_same_bytes_as_a_dict(backend, tmp_path, kind):
    name, keywords = OUTPUTS[kind]
    keywords = {"dtype": "bf16", "overwrite": True, **keywords}
    wanted = written(pthrs.save(arrays(), tmp_path / name, **keywords))
    for tensors in (iter(arrays().items()), UserDict(arrays())):
        assert written(pthrs.save(tensors, tmp_path / name, **keywords)) == wanted


def test_an_iterator_may_refill_one_buffer(tmp_path):
    def refilled():
        buffer = np.empty(3)
        for number in range(3):
            buffer[:] = number
            yield f"w{number}", buffer

    (path,) = pthrs.save(refilled(), tmp_path / "a.pt")
    assert_same(pthrs.load(path), {f"w{n}": np.full(3, float(n)) for n in range(3)})


def test_a_mappings_tied_names_stay_tied(tmp_path):
    weight = np.ones(3)
    (path,) = pthrs.save(UserDict(a=weight, b=weight, c=np.ones(3)), tmp_path / "a.pt")
    assert [tensor.alias_of for tensor in pthrs.open(path).tensors.values()] == [None, "a", None]


def failing():
    yield "a", np.ones(2)
    raise ZeroDivisionError("mine")


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (failing, ZeroDivisionError, "mine"),
        (lambda: [("a", np.ones(1))] * 2, ValueError, "two tensors have the name 'a'"),
        (lambda: [np.ones(2)], TypeError, "pairs of a name and an array"),
    ],
)
def test_an_error_leaves_no_output(tmp_path, make, error, message):
    with pytest.raises(error, match=message):
        pthrs.save(make(), f"{tmp_path}/out/")
    assert contents(tmp_path) == {}


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_one_tensor_is_held_at_a_time(tmp_path):
    script = """
        before = status("VmHWM")
        pthrs.save(((f"w{n}", np.full(8 << 20, n, "u1")) for n in range(16)), sys.argv[1])
        print(status("VmHWM") - before)
    """
    assert int(serving.run(script, tmp_path / "a.safetensors")) < 64 << 20
    (tmp_path / "a.safetensors").unlink()


def test_a_mapping_may_refill_one_buffer(tmp_path):
    buffer = np.zeros(2, np.float32)

    class Refilled(UserDict):
        def __getitem__(self, name):
            buffer[:] = self.data[name]
            return buffer

    values = {"a": 1, "b": 2, "c": 2, "d": 3}
    (path,) = pthrs.save(Refilled(values), tmp_path / "out.pt")
    assert_same(pthrs.load(path), {name: np.full(2, n, np.float32) for name, n in values.items()})


def test_an_existing_file_is_refused_before_the_iterator_is_read(tmp_path):
    (tmp_path / "out.pt").touch()
    pairs = iter(arrays().items())
    with pytest.raises(FileExistsError):
        pthrs.save(pairs, tmp_path / "out.pt")
    assert len(list(pairs)) == len(arrays())
