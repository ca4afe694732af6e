"""Which CRCs each `verify` mode checks, and what a call gives when a file is damaged or changes."""

import os
import zlib

import numpy as np
import pytest

import pthrs
from pthrs._checkpoint import opened
from pthrs._loading import load_tensors
from pthrs._read.options import OpenOptions, read_options
from support import fixtures, forge, serving
from support.servers import HttpServer

WEIGHTS = serving.weights(3, (8, 8))
DAMAGED = forge.flipped(serving.saved(WEIGHTS), WEIGHTS["w1"][-1].tobytes())

#: Each way to read `w1`, and whether `verify="auto"` checks it.
CALLS = {
    "load": (lambda c, **k: c.load(**k), True),
    "converted": (lambda c, **k: c.load(dtype="float16", **k), True),
    "stream": (lambda c, **k: list(c.stream(**k)), True),
    "buffer": (lambda c, **k: c.read("w1", out=np.empty((8, 8), "c8"), **k), True),
    "reversed": (lambda c, **k: c.read("w1", index=np.s_[::-1], **k), True),
    "rows": (lambda c, **k: c.read("w1", index=np.s_[:4], **k), True),
    "columns": (lambda c, **k: c.read("w1", index=np.s_[:, ::7], **k), True),
    "mapped": (lambda c, **k: c.load(mmap=True, **k), False),
    "mapped stream": (lambda c, **k: list(c.stream(mmap=True, **k)), False),
}


@pytest.mark.parametrize("verify", ["auto", True, False])
@pytest.mark.parametrize("call", CALLS)
def test_which_calls_notice_a_flipped_bit(backend, tmp_path, call, verify):
    read, by_default = CALLS[call]
    with pthrs.open(serving.written(tmp_path, DAMAGED)) as checkpoint:
        if verify is True or (verify == "auto" and by_default):
            with pytest.raises(pthrs.CorruptCheckpointError, match=r"'w1'.*CRC"):
                read(checkpoint, verify=verify)
        else:
            assert len(read(checkpoint, verify=verify))
        fixtures.assert_identical(checkpoint.read("w2", verify=verify), WEIGHTS["w2"])


def padded_buffer(sizes, total):
    """A checkpoint of views of one flat storage that is damaged beyond them, and the storage."""
    storage = forge.Storage(np.arange(total, dtype="i4"))
    starts = np.cumsum([0, *sizes]).tolist()
    views = {f"v{n}": forge.view(storage, starts[n], (size,), (1,)) for n, size in enumerate(sizes)}
    data = forge.checkpoint(views)
    return forge.flipped(data, len(data) - 2 * total), storage.array


def is_refused(read):
    try:
        read()
    except pthrs.CorruptCheckpointError as error:
        return "CRC" in str(error)
    return False


def test_any_read_of_a_small_storage_checks_it(backend):
    data, _ = padded_buffer([3, 5], 4096)
    with pthrs.open(data) as checkpoint:
        assert is_refused(lambda: checkpoint["v0"])
        assert is_refused(lambda: checkpoint.read("v0", index=1))
        assert is_refused(lambda: checkpoint.load(names="v1"))
        assert is_refused(checkpoint.load)


def test_only_a_small_part_of_a_large_storage_goes_unchecked(backend):
    total = (4 << 20) + 16
    part = total // 16
    data, values = padded_buffer([8, part - 1, part], total)
    with pthrs.open(file := serving.WatchedFile(data)) as checkpoint:
        file.taken()
        fixtures.assert_identical(checkpoint["v0"], values[:8])
        fixtures.assert_identical(checkpoint.load(names="v0")["v0"], values[:8])
        assert file.taken() < 8192
        assert not is_refused(lambda: checkpoint["v1"])
        assert not is_refused(lambda: checkpoint.load(names="v1"))
        assert is_refused(lambda: checkpoint["v2"])
        assert is_refused(lambda: checkpoint.load(names="v2"))
        assert is_refused(lambda: list(checkpoint.stream(names=["v0", "v1"])))


def test_a_whole_load_spares_no_storage(backend):
    data, _ = padded_buffer([8], 5 << 20)
    assert is_refused(lambda: pthrs.load(data))
    assert is_refused(lambda: pthrs.load_object(data))
    with pthrs.open(data) as checkpoint:
        assert is_refused(lambda: list(checkpoint.stream()))


def test_a_view_counts_once_however_many_buffers_receive_it(backend):
    shared = forge.tensor(np.arange(5 << 20, dtype="i4"))
    with pthrs.open(file := serving.WatchedFile(forge.checkpoint([shared] * 2))) as checkpoint:
        out = {name: np.empty(1 << 18, "i4") for name in checkpoint}
        checkpoint.load(index=dict.fromkeys(out, np.s_[: 1 << 18]), out=out)
        assert file.taken() < 3 << 20


@pytest.mark.parametrize(
    "first",
    [
        lambda c: c["w0"],
        lambda c: c.read("w0", index=0),
        lambda c: c.load(index={"w0": 0}),
        lambda c: c.load(),
        lambda c: list(c.stream()),
        lambda c: c.verify(),
    ],
    ids=["lookup", "slice", "slices", "load", "stream", "verify"],
)
def test_a_storage_is_read_for_its_crc_once_for_each_opening(backend, first):
    weights = serving.weights(2, (64, 2048))
    file = serving.WatchedFile(serving.saved(weights))
    with pthrs.open(file) as checkpoint:
        first(checkpoint)
        assert file.taken() > weights["w0"].nbytes
        checkpoint.read("w0", index=5)
        checkpoint.load(names="w0", index={"w0": 6})
        assert file.taken() < weights["w0"].nbytes // 16
        checkpoint.read("w0", index=5, verify=True)
        assert file.taken() > weights["w0"].nbytes
    with pthrs.open(file) as checkpoint:
        checkpoint.read("w0", index=5)
        assert file.taken() > weights["w0"].nbytes


def test_an_unchecked_or_failed_read_does_not_count_as_a_check(backend):
    with pthrs.open(DAMAGED) as checkpoint:
        checkpoint.load(verify=False)
        checkpoint.load(mmap=True)
        with pytest.warns(pthrs.CheckpointWarning, match="'w1'"):
            checkpoint.load(errors="skip")
        for _ in range(2):
            assert is_refused(lambda: checkpoint.read("w1", index=0))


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
    weights = serving.weights(100, (8, 8))
    data = forge.flipped(serving.saved(weights), weights["w50"][-1].tobytes())
    with pthrs.open(data) as checkpoint:
        for name, array in [*weights.items()] * 2:
            if name == "w50":
                with pytest.raises(pthrs.CorruptCheckpointError, match=r"'w50'.*CRC"):
                    checkpoint[name]
            else:
                fixtures.assert_identical(found := checkpoint[name], array)
                found[:] = 0
                fixtures.assert_identical(checkpoint.read(name, dtype="f8"), array.astype("f8"))


def test_tiny_tensors_share_reads_only_in_a_long_run_of_lookups(backend):
    weights = serving.weights(400, (8, 8))
    with pthrs.open(file := serving.WatchedFile(serving.saved(weights))) as checkpoint:
        file.taken()
        for name in reversed(weights):
            fixtures.assert_identical(checkpoint[name], weights[name])
            assert file.taken() < 1024
        fixtures.assert_same(dict(checkpoint), weights)
        assert len(file.sizes) < 50


@pytest.mark.parametrize("world_size", [2, 3, 8])
def test_ranks_check_each_storage_once_between_them(backend, world_size):
    weights = serving.weights(16, (24, 4))
    data = serving.saved(weights)
    for array in weights.values():
        data = forge.flipped(data, array[-1].tobytes())
    options = read_options(errors="skip")._replace(share_checks=True)
    refused = []
    for rank in range(world_size):
        rows = np.s_[rank * 24 // world_size : (rank + 1) * 24 // world_size]
        with opened(data, OpenOptions()) as catalogue, pytest.warns(pthrs.CheckpointWarning):
            loaded = load_tensors(catalogue, options, index=dict.fromkeys(weights, rows))
        refused += weights.keys() - loaded
    assert sorted(refused) == sorted(weights)


def test_only_half_or_less_of_a_remote_storage_goes_unchecked(backend, tmp_path):
    weights = serving.weights(1, (64, 4096))
    path = serving.written(tmp_path, forge.flipped(serving.saved(weights), 1_000_000))
    with HttpServer(tmp_path) as server, pthrs.open(f"{server.url}/{path.name}") as checkpoint:
        fixtures.assert_identical(checkpoint.read("w0", index=np.s_[:32]), weights["w0"][:32])
        assert is_refused(lambda: checkpoint.read("w0", index=np.s_[:33]))


def test_values_that_were_never_saved_are_not_zeros(backend):
    data = forge.checkpoint(
        {"w": forge.tensor(np.zeros((2, 3), "f4"))}, crc=lambda name: "/data/" not in name
    )
    with pthrs.open(data) as checkpoint:
        assert checkpoint.tensors["w"].shape == (2, 3)
        assert "skip_data" in checkpoint.tensors["w"].problem
        for read in (lambda: checkpoint["w"], lambda: checkpoint.load(out={"w": np.ones((2, 3))})):
            with pytest.raises(pthrs.UnsupportedError, match="skip_data"):
                read()
        with pytest.warns(pthrs.CheckpointWarning):
            assert checkpoint.load() == {}
    with pytest.warns(pthrs.CheckpointWarning):
        assert not isinstance(pthrs.load_object(data)["w"], np.ndarray)


def test_a_lookup_reads_only_its_own_storage(backend):
    weights = serving.weights(16, (64, 256))
    with pthrs.open(file := serving.WatchedFile(serving.saved(weights))) as checkpoint:
        file.taken()
        for name, array in weights.items():
            fixtures.assert_identical(checkpoint[name], array)
            assert file.taken() < 1.1 * array.nbytes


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
