"""The sample checkpoints that `fixtures/make.py` wrote with PyTorch, and PyTorch's values."""

from pathlib import Path

import numpy as np

FOLDER = Path(__file__).parents[1] / "fixtures"
NAMES = sorted(file.stem for file in (FOLDER / "values").glob("*.npz"))
#: All but `meta.pth`, which loads with a warning.
COMPLETE = [name for name in NAMES if name != "meta.pth"]


def path(name):
    return FOLDER / name


def data(name):
    return path(name).read_bytes()


def expected(name):
    """What `pthrs.load` should give by default, in order."""
    with np.load(FOLDER / "values" / f"{name}.npz") as file:
        return {key: file[f"arr_{n}"] for n, key in enumerate(file["names"].tolist())}


def stored_dtypes(name):
    """torch's name for the dtype of each tensor."""
    with np.load(FOLDER / "values" / f"{name}.npz") as file:
        return dict(zip(file["names"].tolist(), file["dtypes"].tolist(), strict=True))


def assert_identical(actual, wanted, name="array"):
    """The same dtype, shape and bits, which tells zeros' signs and NaNs apart."""
    __tracebackhide__ = True
    assert isinstance(actual, np.ndarray), f"{name} is {actual!r}"
    found, asked = (actual.dtype, actual.shape), (wanted.dtype, wanted.shape)
    assert found == asked, f"{name} is {found}, not {asked}"
    assert actual.tobytes() == wanted.tobytes(), f"{name} is\n{actual}\nnot\n{wanted}"


def assert_same(actual, wanted):
    """The same names in the same order, with identical arrays."""
    __tracebackhide__ = True
    assert list(actual) == list(wanted), f"the names are {list(actual)}, not {list(wanted)}"
    for name, array in wanted.items():
        assert_identical(actual[name], array, name)
