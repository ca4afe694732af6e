"""Which CRCs each `verify` mode checks, and what a call gives when a file is damaged or changes."""

import os
import zlib

import numpy as np
import pytest

import pthrs
from support import fixtures, forge, serving

WEIGHTS = serving.weights(3, (8, 8))
DAMAGED = forge.flipped(serving.saved(WEIGHTS), WEIGHTS["w1"][-1].tobytes())

#: Each way to read `w1`, and whether it copies the whole storage.
CALLS = {
    "load": (lambda c, **k: c.load(**k), True),
    "converted": (lambda c, **k: c.load(dtype="float16", **k), True),
    "stream": (lambda c, **k: list(c.stream(**k)), True),
    "buffer": (lambda c, **k: c.read("w1", out=np.empty((8, 8), "c8"), **k), True),
    "reversed": (lambda c, **k: c.read("w1", index=np.s_[::-1], **k), True),
    "rows": (lambda c, **k: c.read("w1", index=np.s_[:4], **k), False),
    "columns": (lambda c, **k: c.read("w1", index=np.s_[:, ::7], **k), False),
    "mapped": (lambda c, **k: c.load(mmap=True, **k), False),
    "mapped stream": (lambda c, **k: list(c.stream(mmap=True, **k)), False),
}


@pytest.mark.parametrize("verify", ["auto", True, False])
@pytest.mark.parametrize("call", CALLS)
def test_which_calls_notice_a_flipped_bit(backend, tmp_path, call, verify):
    read, whole = CALLS[call]
    with pthrs.open(serving.written(tmp_path, DAMAGED)) as checkpoint:
        if verify is True or (verify == "auto" and whole):
            with pytest.raises(pthrs.CorruptCheckpointError, match=r"'w1'.*CRC"):
                read(checkpoint, verify=verify)
        else:
            assert len(read(checkpoint, verify=verify))
        fixtures.assert_identical(checkpoint.read("w2", verify=verify), WEIGHTS["w2"])


def test_a_storage_copied_in_full_by_several_views_is_checked(backend):
    storage = forge.Storage(WEIGHTS["w0"].ravel())
    halves = {f"h{n}": forge.view(storage, 32 * n, (32,), (1,)) for n in range(2)}
    data = forge.flipped(forge.checkpoint(halves), WEIGHTS["w0"][-1].tobytes())
    fixtures.assert_identical(pthrs.load(data, names=["h0"])["h0"], storage.array[:32])
    with pytest.raises(pthrs.CorruptCheckpointError, match="CRC"):
        pthrs.load(data)


@pytest.mark.parametrize("negated", [False, True])
def test_an_empty_slice_has_its_storage_checked_on_request(backend, negated):
    view = forge.view(forge.Storage(WEIGHTS["w0"].ravel()), 0, (64,), (1,), {"neg": negated})
    data = forge.flipped(forge.checkpoint({"w": view}), WEIGHTS["w0"][-1].tobytes())
    with pthrs.open(data) as checkpoint:
        assert checkpoint.read("w", index=np.s_[:0]).shape == (0,)
        with pytest.raises(pthrs.CorruptCheckpointError, match="CRC"):
            checkpoint.read("w", index=np.s_[:0], verify=True)


def test_an_empty_view_with_absurd_strides_holds_no_bytes():
    view = forge.view(forge.Storage(WEIGHTS["w0"].ravel()), 0, (0, 2**57), (2**62, 2**62))
    with pthrs.open(forge.checkpoint({"w": view})) as checkpoint:
        tensors = checkpoint._catalogue.table.columns().tensors
    assert np.ravel([*tensors.spans(), tensors.held()]).tolist() == [0, 0, 0]


def test_lookups_in_order_fail_only_at_the_damaged_tensor(backend):
    weights = serving.weights(20, (8, 8))
    data = forge.flipped(serving.saved(weights), weights["w9"][-1].tobytes())
    with pthrs.open(data) as checkpoint:
        for name, array in [*weights.items()] * 2:
            if name == "w9":
                with pytest.raises(pthrs.CorruptCheckpointError, match=r"'w9'.*CRC"):
                    checkpoint[name]
            else:
                fixtures.assert_identical(found := checkpoint[name], array)
                found[:] = 0
                fixtures.assert_identical(checkpoint.read(name, dtype="f8"), array.astype("f8"))


def test_lookups_read_ahead_only_in_order_and_within_a_bound(backend):
    weights, size = serving.weights(64, (64, 256)), 64 << 10
    with pthrs.open(file := serving.WatchedFile(serving.saved(weights))) as checkpoint:
        file.taken()
        for name in list(weights)[::-2]:
            fixtures.assert_identical(checkpoint[name], weights[name])
            assert file.taken() < 1.1 * size
        for name in list(weights)[:8]:
            fixtures.assert_identical(checkpoint.read(name), weights[name])
            assert file.taken() < 1.1 * size
        taken = [(checkpoint[name], file.taken())[1] for name in weights]
    assert 2 * size < max(taken) < 10 * size
    assert sum(taken) < 1.1 * size * len(weights)


def test_a_deflated_storage_is_checked_by_the_crc_of_its_content(backend):
    data = serving.saved(WEIGHTS, "deflated")
    crc = zlib.crc32(WEIGHTS["w1"]).to_bytes(4, "little")
    data = forge.flipped(data, data.rindex(crc))
    fixtures.assert_same(pthrs.load(data, verify=False), WEIGHTS)
    with pytest.raises(pthrs.CorruptCheckpointError, match=r"'w1'.*CRC"):
        pthrs.load(data)


@pytest.mark.parametrize("options", [{}, {"verify": False}, {"mmap": True}, {"dtype": "float64"}])
@pytest.mark.parametrize("container", ["aligned", "deflated"])
def test_a_storage_that_cannot_be_read_gives_no_array(backend, container, options):
    data = serving.saved(WEIGHTS, container)
    name = data.index(b"archive/data/1")
    # The local header's name, or the type of the first deflate block.
    at = name + (14 if container == "deflated" else 0)
    with pthrs.open(data[:at] + b"\xff" + data[at + 1 :]) as checkpoint:
        for read in (checkpoint.load, checkpoint.stream):
            with pytest.warns(pthrs.CheckpointWarning, match="skipped 1.*'w1'"):
                assert list(dict(read(errors="skip", **options))) == ["w0", "w2"]
        with pytest.raises(pthrs.CorruptCheckpointError, match="'w1'"):
            checkpoint.read("w1", out=np.empty((8, 8), "f4"), errors="skip", **options)


def test_damaged_scales_fail_their_tensor(backend):
    scales = np.array([0.013, 0.02, 0.3]).tobytes()
    with pytest.warns(pthrs.CheckpointWarning, match="'channels'.*CRC"):
        loaded = pthrs.load(forge.flipped(fixtures.data("quantized.pth"), scales), errors="skip")
    assert "channels" not in loaded
    wanted = fixtures.expected("quantized.pth")
    fixtures.assert_same(loaded, {name: wanted[name] for name in loaded})


def cut_short(path):
    os.truncate(path, path.stat().st_size // 2)


def rewrite(path):
    with path.open("r+b") as file:
        file.seek(path.stat().st_size // 2)
        file.write(bytes(4096))


def rewrite_and_cut_short(path):
    rewrite(path)
    os.truncate(path, path.stat().st_size - 4096)


@pytest.mark.parametrize("errors", ["raise", "skip"])
@pytest.mark.parametrize("container", ["aligned", "legacy"])
@pytest.mark.parametrize("change", [cut_short, rewrite, rewrite_and_cut_short])
def test_a_file_that_changes_under_a_load_fails_it(backend, tmp_path, change, container, errors):
    path = serving.written(tmp_path, serving.saved(serving.weights(5, (512, 256)), container))
    with pytest.raises(pthrs.CorruptCheckpointError, match="after it was opened"):
        pthrs.load(path, errors=errors, progress=lambda done, total: done or change(path))


@pytest.mark.skipif(os.name == "nt", reason="an open file cannot be replaced")
def test_a_file_replaced_by_a_rename_is_still_read(backend, tmp_path):
    path = serving.written(tmp_path, serving.saved(WEIGHTS))
    with pthrs.open(path) as checkpoint:
        (tmp_path / "new").write_bytes(DAMAGED)
        (tmp_path / "new").replace(path)
        fixtures.assert_same(checkpoint.load(), WEIGHTS)


def test_an_error_from_a_file_object_passes_through(backend):
    def fail():
        raise ConnectionResetError("gone")

    file = serving.WatchedFile(serving.saved(serving.weights(8, (512, 256))))
    with pthrs.open(file) as checkpoint:
        file.hook = fail
        with pytest.raises(ConnectionResetError, match="gone"):
            checkpoint.load(errors="skip", threads=3)
        with pytest.raises(ConnectionResetError, match="gone"):
            next(checkpoint.stream(errors="skip"))
