"""Large reads into memory that is already in use, which some processors fill in their own way."""

import numpy as np
import pytest

import pthrs
from support import serving
from support.remote import MIB

RANDOM = np.random.default_rng(0)
ARRAYS = {
    name: np.frombuffer(RANDOM.bytes(size), "u1")
    for name, size in {"odd": 66 * MIB + 77, "short": MIB // 4 + 1, "even": 4 * MIB}.items()
}
MARGIN = 300


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = serving.written(tmp_path_factory.mktemp("used"), serving.saved(ARRAYS))
    yield path
    path.unlink()


def used(shift):
    """Buffers, and the larger arrays that they are cut from."""
    wholes = {name: np.full(own.size + MARGIN, 0xAA, "u1") for name, own in ARRAYS.items()}
    return {name: wholes[name][shift : shift + own.size] for name, own in ARRAYS.items()}, wholes


@pytest.mark.parametrize(("shift", "verify"), [(0, "auto"), (48, False), (131, "auto")])
def test_buffers_are_filled_exactly_at_any_alignment(path, backend, shift, verify):
    out, wholes = used(shift)
    with pthrs.open(path) as checkpoint:
        checkpoint.load(out=out, verify=verify)
    for name, own in ARRAYS.items():
        expected = np.pad(own, (shift, MARGIN - shift), constant_values=0xAA)
        assert np.array_equal(wholes[name], expected)


def test_one_changed_bit_fails_the_crc(path, backend):
    out, _ = used(0)
    with open(path, "r+b", buffering=0) as file:
        at = file.seek(30 * MIB + 1)
        (byte,) = file.read(1)
        file.seek(at)
        file.write(bytes([byte ^ 4]))
        try:
            with (
                pthrs.open(path) as checkpoint,
                pytest.raises(pthrs.CorruptCheckpointError, match=r"'odd'.*CRC"),
            ):
                checkpoint.load(out=out)
        finally:
            file.seek(at)
            file.write(bytes([byte]))
