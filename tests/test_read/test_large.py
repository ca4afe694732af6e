"""Sizes and offsets that do not fit 32 bits."""

import numpy as np
import pytest

import pthrs

pytestmark = pytest.mark.opt_in

# A prime, so that a block put at a wrong power-of-two offset shows.
PERIOD = 1_000_003
ROWS = (1 << 32) // PERIOD + 2
ROW = np.random.default_rng(0).integers(256, size=PERIOD, dtype="u1")


@pytest.fixture(scope="module", params=["zip", "legacy"])
def path(request, torch, tmp_path_factory):
    path = tmp_path_factory.mktemp("large") / "large.pth"
    large = torch.from_numpy(ROW).repeat(ROWS, 1)
    large[:, 0] = torch.arange(ROWS) % 251
    saved = {"large": large, "last_row": large[-1], "after": torch.arange(5.0)}
    torch.save(saved, path, _use_new_zipfile_serialization=request.param == "zip")
    del saved, large
    yield path
    path.unlink()


def test_a_tensor_over_4_gib_and_another_after_it(path, backend):
    loaded = pthrs.load(path)
    assert loaded["large"].shape == (ROWS, PERIOD)
    assert np.array_equal(loaded["large"][:, 0], np.arange(ROWS) % 251)
    assert all(np.array_equal(row[1:], ROW[1:]) for row in loaded["large"])
    assert np.array_equal(loaded["last_row"], loaded["large"][-1])
    assert loaded["after"].tolist() == [0, 1, 2, 3, 4]
