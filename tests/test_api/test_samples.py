"""Files that PyTorch wrote give PyTorch's values."""

import numpy as np
import pytest

import pthrs
from support import fixtures
from support.fixtures import assert_same

pytestmark = pytest.mark.usefixtures("backend")


@pytest.mark.parametrize("name", fixtures.COMPLETE)
def test_values_are_torchs(name):
    loaded = pthrs.load(fixtures.path(name))
    assert_same(loaded, fixtures.expected(name))
    assert all(a.flags.writeable and a.flags.c_contiguous for a in loaded.values())


@pytest.mark.parametrize("name", fixtures.COMPLETE)
def test_the_catalogue_and_single_reads_agree_with_torch(name):
    expected = fixtures.expected(name)
    with pthrs.open(fixtures.path(name)) as checkpoint:
        assert {n: info.dtype for n, info in checkpoint.tensors.items()} == fixtures.stored_dtypes(
            name
        )
        assert {n: info.shape for n, info in checkpoint.tensors.items()} == {
            n: array.shape for n, array in expected.items()
        }
        assert_same(dict(checkpoint), expected)
        checkpoint.verify()


@pytest.mark.parametrize(
    ("name", "format"),
    [
        ("model.pth", "zip"),
        ("legacy.pth", "legacy"),
        ("legacy_protocol1.pth", "legacy"),
        ("plain.pkl", "pickle"),
        ("script.pt", "torchscript"),
        ("frozen.pt", "torchscript"),
        ("exported.pt2", "pt2"),
        ("package.pt", "package"),
        ("model.safetensors", "safetensors"),
    ],
)
def test_the_format_comes_from_the_content(name, format, tmp_path):
    path = tmp_path / "misleading.npz"
    path.write_bytes(fixtures.data(name))
    with pthrs.open(path) as checkpoint:
        assert checkpoint.format == format


@pytest.mark.parametrize("name", ["model.pth", "legacy.pth"])
def test_tied_weights_share_one_array(name):
    loaded = pthrs.load(fixtures.path(name))
    assert loaded["lm_head.weight"] is loaded["embed.weight"]


def test_other_views_of_one_storage_share_nothing():
    first, *others = pthrs.load(fixtures.path("views.pth")).values()
    assert not any(np.shares_memory(first, other) for other in others)
