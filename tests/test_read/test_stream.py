"""`stream`: pairs in file order, read ahead in bounded memory."""

import io
import threading
import weakref
import zipfile

import numpy as np
import pytest

import pthrs
from pthrs._read import reader
from support import fixtures, forge, serving

WEIGHTS = serving.weights(6, (64, 256))
MIB = 1 << 20


@pytest.fixture
def small_rounds(monkeypatch):
    """Each tensor is a round of its own, as large ones are."""
    monkeypatch.setattr(reader, "ROUND_BYTES", 1)


@pytest.mark.parametrize("sample", fixtures.COMPLETE)
def test_every_sample_has_torchs_values(backend, small_rounds, sample):
    with pthrs.open(fixtures.path(sample)) as checkpoint:
        pairs = sorted(checkpoint.stream(), key=lambda pair: pair[0])
    wanted = fixtures.expected(sample)
    assert [name for name, _ in pairs] == sorted(wanted)
    fixtures.assert_same(dict(pairs), {name: wanted[name] for name in sorted(wanted)})


def test_pairs_come_in_file_order_selected_and_renamed(backend):
    with pthrs.open(serving.saved(WEIGHTS)) as checkpoint:
        pairs = checkpoint.stream(names=["w4", "w0", "w2", "w1"], exclude="w1", rename=str.upper)
        fixtures.assert_same(dict(pairs), {f"W{n}": WEIGHTS[f"w{n}"] for n in (0, 2, 4)})


def test_tied_weights_share_an_array(backend, small_rounds):
    streamed = dict(pthrs.open(fixtures.path("model.pth")).stream())
    assert streamed["embed.weight"] is streamed["lm_head.weight"]


def test_a_bad_call_fails_before_the_first_pair(backend):
    with pthrs.open(serving.saved(WEIGHTS), limits=pthrs.Limits(max_bytes=100_000)) as checkpoint:
        with pytest.raises(KeyError):
            checkpoint.stream(names=["absent"])
        with pytest.raises(pthrs.LimitError):
            checkpoint.stream()


@pytest.mark.parametrize("container", ["aligned", "deflated"])
def test_a_storage_shared_by_many_rounds_is_checked_once_and_first(
    backend, small_rounds, container
):
    numbers = np.random.default_rng(0).integers(0, 256, (16, 1 << 16), dtype=np.uint8)
    storage = forge.Storage(numbers.ravel())
    rows = {f"r{n}": forge.view(storage, n << 16, (1 << 16,), (1,)) for n in range(16)}
    data = serving.CONTAINERS[container](rows)
    with pthrs.open(file := serving.WatchedFile(data)) as checkpoint:
        file.taken()
        fixtures.assert_same(dict(checkpoint.stream()), dict(zip(rows, numbers, strict=True)))
        assert file.taken() < 2.1 * numbers.nbytes
    checkpoint = pthrs.open(forge.flipped(data, numbers[-1, -64:].tobytes()))
    with checkpoint, pytest.raises(pthrs.CorruptCheckpointError, match=r"'r0'.*CRC"):
        next(checkpoint.stream())


@pytest.mark.parametrize("options", [{}, {"verify": True}, {"mmap": True, "verify": True}])
def test_no_view_of_a_damaged_storage_is_given_in_a_later_round(backend, small_rounds, options):
    storage = forge.Storage(WEIGHTS["w0"].ravel())
    saved = {f"r{n}": forge.view(storage, n << 12, (1 << 12,), (1,)) for n in range(4)}
    data = serving.CONTAINERS["aligned"](saved | {"sound": forge.tensor(WEIGHTS["w1"])})
    checkpoint = pthrs.open(forge.flipped(data, WEIGHTS["w0"][-1].tobytes()))
    with checkpoint, pytest.warns(pthrs.CheckpointWarning, match="skipped 4"):
        streamed = dict(checkpoint.stream(errors="skip", **options))
    fixtures.assert_same(streamed, {"sound": WEIGHTS["w1"]})


def test_an_unzipped_folders_computed_tensors_keep_their_place(backend, tmp_path):
    storages = [forge.Storage(array.ravel()) for array in WEIGHTS.values()]
    saved = {
        f"w{n}": forge.view(storage, 0, (4,), (1,), {"neg": n % 2 == 1})
        for n, storage in enumerate(storages)
    }
    with zipfile.ZipFile(io.BytesIO(forge.checkpoint(saved))) as archive:
        archive.extractall(tmp_path)
    with pthrs.open(tmp_path) as checkpoint:
        assert [name for name, _ in checkpoint.stream()] == list(WEIGHTS)


def test_the_next_tensor_is_read_while_the_caller_has_this_one(backend, small_rounds):
    file, elsewhere = serving.WatchedFile(serving.saved(WEIGHTS)), threading.Semaphore(0)

    def note():
        if 3 * WEIGHTS["w0"].nbytes > file.tell() > WEIGHTS["w0"].nbytes + 512:
            elsewhere.release()

    with pthrs.open(file) as checkpoint:
        file.hook = note
        pairs = checkpoint.stream()
        assert next(pairs)[0] == "w0"
        assert elsewhere.acquire(timeout=60)
        pairs.close()


@pytest.mark.parametrize("how", ["closed", "dropped"])
def test_an_abandoned_stream_stops_and_frees_everything(backend, small_rounds, how):
    file, before = serving.WatchedFile(serving.saved(WEIGHTS)), set(threading.enumerate())
    with serving.no_collector(), pthrs.open(file) as checkpoint:
        file.taken()
        pairs = checkpoint.stream()
        first = weakref.ref(next(pairs)[1])
        if how == "closed":
            pairs.close()
        else:
            del pairs
        assert first() is None
        assert set(threading.enumerate()) <= before
        assert file.taken() < 2.5 * WEIGHTS["w0"].nbytes
        fixtures.assert_same(checkpoint.load(), WEIGHTS)


def test_a_stream_ends_with_an_error_if_its_checkpoint_closes(backend, small_rounds):
    with pthrs.open(serving.saved(WEIGHTS)) as checkpoint:
        pairs = checkpoint.stream()
        next(pairs)
    with pytest.raises(ValueError, match="closed"):
        list(pairs)


def test_a_program_may_exit_in_the_middle_of_a_stream(backend, tmp_path):
    script = """
        pairs = pthrs.open(sys.argv[1]).stream(threads=2)
        print(next(pairs)[0])
    """
    path = serving.written(tmp_path, serving.saved(serving.weights(40, (512, 512))))
    assert serving.run(script, path) == "w0\n"


@serving.linux_only
@pytest.mark.parametrize("kind", ["stored", "deflated", "quantized", "negated"])
def test_memory_stays_within_twice_the_largest_tensor(backend, tmp_path, kind):
    # Larger than the allowance, so that a third tensor in memory would show.
    count, size = 20 * MIB, 80 * MIB
    tensors = {}
    for n in range(3):
        if kind == "quantized":
            base = forge.tensor(np.ones(count, "i4"), "qint32").args[:4]
            scheme = (forge.Name("torch.per_tensor_affine"), 1.0, 0)
            tensors[n] = forge.Call("torch._utils._rebuild_qtensor", (*base, scheme))
        elif kind == "negated":
            storage = forge.Storage(np.zeros(count, "f4"))
            tensors[n] = forge.view(storage, 0, (count,), (1,), {"neg": True})
        elif kind == "deflated":
            tensors[n] = forge.tensor(np.zeros(count, "f2"))
        else:
            tensors[n] = forge.tensor(np.zeros(count, "u1"), "float8_e5m2")
    script = """
        checkpoint = pthrs.open(sys.argv[1])
        before = status("VmRSS")
        for name, array in checkpoint.stream(dtype="float32"):
            threading.Event().wait(0.1)  # a slow consumer, so that reading gets ahead
        print(status("VmHWM") - before)
    """
    path = serving.written(tmp_path, forge.checkpoint(tensors, deflate=kind == "deflated"))
    peak = int(serving.run(script, path))
    path.unlink()
    assert size <= peak <= 2 * size + 64 * MIB
