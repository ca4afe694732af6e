"""`mmap=True`: views of the file where that gives the right values, and copies elsewhere."""

import errno

import numpy as np
import pytest

import pthrs
from support import fixtures, forge, serving
from support.serving import linux_only


@pytest.mark.parametrize("sample", fixtures.COMPLETE)
def test_every_sample_has_torchs_values(backend, sample):
    loaded = pthrs.load(fixtures.path(sample), mmap=True)
    fixtures.assert_same(loaded, fixtures.expected(sample))
    assert all(array.flags.aligned for array in loaded.values())


def test_views_keep_their_strides_and_share_memory(backend):
    views = pthrs.load(fixtures.path("views.pth"), mmap=True)
    for name, strides in {"transposed": (4, 24), "stepped": (48, 12), "expanded": (0, 4)}.items():
        assert views[name].strides == strides
        assert np.shares_memory(views[name], views["base"])


@pytest.mark.parametrize("kind", [str, bytes, bytearray])
def test_views_cannot_be_made_writable(backend, kind):
    source = kind(fixtures.path("model.pth") if kind is str else fixtures.data("model.pth"))
    view = pthrs.load(source, mmap=True)["embed.weight"]
    with pytest.raises(ValueError, match="read-only"):
        view[0] = 0
    with pytest.raises(ValueError, match="WRITEABLE"):
        view.flags.writeable = True


@linux_only
def test_a_view_outlives_its_checkpoint_and_file_and_takes_the_mapping_with_it(backend, tmp_path):
    wanted = serving.weights(2, (64, 64))
    path = serving.written(tmp_path, serving.saved(wanted))
    with serving.no_collector():
        with pthrs.open(path) as checkpoint:
            view = checkpoint.read("w1", index=np.s_[::-2, 3], mmap=True)
        assert serving.is_mapped(view.ctypes.data, path)
        path.unlink()
        fixtures.assert_identical(view, wanted["w1"][::-2, 3])
        assert serving.mappings(f"{path} (deleted)")
        del view
        assert not serving.mappings(f"{path} (deleted)")


@pytest.mark.parametrize(
    ("container", "dtype"),
    [("deflated", None), ("misaligned", None), ("big_endian", None), ("aligned", "float64")],
)
def test_what_cannot_be_a_view_is_copied_and_checked(backend, tmp_path, container, dtype):
    wanted = serving.weights(1, (8, 8))["w0"]
    data = serving.saved({"w": wanted}, container)
    copy = pthrs.load(serving.written(tmp_path, data), mmap=True, dtype=dtype)["w"]
    fixtures.assert_identical(copy, wanted.astype(dtype or "f4"))
    assert copy.flags.writeable
    if container != "deflated":
        stored = wanted.byteswap() if container == "big_endian" else wanted
        path = serving.written(tmp_path, forge.flipped(data, stored.tobytes()))
        with pytest.raises(pthrs.CorruptCheckpointError, match="CRC"):
            pthrs.load(path, mmap=True, dtype=dtype)


def test_a_file_system_that_cannot_map_gives_copies(backend, monkeypatch):
    def refuse(*arguments):
        raise OSError(errno.ENODEV, "No such device")

    monkeypatch.setattr(pthrs._backends.choose(backend), "map_file", refuse)
    loaded = pthrs.load(fixtures.path("model.pth"), mmap=True)
    fixtures.assert_same(loaded, fixtures.expected("model.pth"))


def test_a_file_cut_short_since_it_was_opened_is_not_mapped(backend, tmp_path):
    path = serving.written(tmp_path, serving.saved(serving.weights(2, (64, 64))))
    with pthrs.open(path) as checkpoint:
        path.write_bytes(b"")
        with pytest.raises(pthrs.CorruptCheckpointError, match="truncated"):
            checkpoint.load(mmap=True)
