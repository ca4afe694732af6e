"""The ring that feeds a device, against one that copies as late as it is allowed to."""

import random
import threading
from contextlib import contextmanager

import numpy as np
import pytest

import pthrs
from pthrs._base.dtypes import carrier
from pthrs._checkpoint import catalogue_of
from pthrs._loading import load_tensors, stream_tensors
from pthrs._read import device_reader
from pthrs._read.buffers import as_array
from pthrs._read.devices import DeviceBuffer
from pthrs._read.options import read_options
from support import fixtures, forge, serving
from support.fixtures import assert_identical

ROUND = 4096


class OnDevice:
    def __init__(self, array):
        self.array = array


class Slow:
    """A device whose copies happen only when someone waits for them."""

    def __init__(self, takes_all=True):
        self.takes_all = self.in_use = takes_all
        self.queue = []
        self.done = 0
        self.sizes = []
        #: The most buffers that were being copied from at once.
        self.deepest = 0
        #: The targets made since it last finished all its work, and whether any was then written.
        self.fresh = set()
        self.wrote_too_soon = False
        self._lock = threading.Lock()

    def as_array(self, out):
        if not isinstance(out, OnDevice):
            return as_array(out)
        self.in_use = True
        buffer = out.array.view(DeviceBuffer)
        buffer.target = out
        return buffer, None

    def empty(self, shape, dtype):
        target = OnDevice(np.full(shape, 77, carrier(dtype)))
        self.fresh.add(target)
        return target

    def synchronize(self):
        self.fresh.clear()

    def stage(self, nbytes):
        device = self
        self.sizes.append(nbytes)

        class Stage:
            array = np.empty(nbytes, np.uint8)

            def send(self, start, target, place):
                device.wrote_too_soon |= target in device.fresh
                box = target.array[(*place, ...)]
                device.queue.append(
                    (self, box, np.ndarray(box.shape, box.dtype, self.array, start))
                )

        return Stage()

    def mark(self):
        end = len(self.queue)

        def wait():
            with self._lock:
                pending = {id(stage) for stage, *_ in self.queue[self.done :]}
                self.deepest = max(self.deepest, len(pending))
                for _, box, values in self.queue[self.done : end]:
                    box[...] = values
                self.done = max(self.done, end)

        return wait


@pytest.fixture
def device(backend, monkeypatch):
    monkeypatch.setattr(device_reader, "FEWEST_BYTES", ROUND)
    monkeypatch.setattr(device_reader, "MOST_BYTES", ROUND)
    return Slow()


class Opened:
    """A checkpoint whose `load` and `stream` use a simulated device."""

    def __init__(self, checkpoint, device):
        self._catalogue = catalogue_of(checkpoint)
        self._device = device

    def load(self, **keywords):
        return self._call(load_tensors, **keywords)

    def stream(self, **keywords):
        return self._call(stream_tensors, **keywords)

    def _call(self, function, **keywords):
        choices = {key: keywords.pop(key) for key in ("names", "index", "out") if key in keywords}
        options = read_options(**keywords)._replace(devices=self._device, raw=True)
        return function(self._catalogue, options, **choices)


@contextmanager
def opened(source, device):
    with pthrs.open(source) as checkpoint:
        yield Opened(checkpoint, device)


@pytest.mark.parametrize("container", serving.CONTAINERS)
def test_any_slice_of_any_view_arrives(device, container):
    rng, numbers = random.Random(container), np.arange(20_000, dtype="float32")
    views = {f"v{at}": serving.random_view(rng, numbers) for at in range(25)}
    data = serving.CONTAINERS[container]({name: view for name, (view, _) in views.items()})
    index = {name: serving.random_index(rng, own.shape) for name, (_, own) in views.items()}
    with opened(data, device) as checkpoint:
        whole, sliced = checkpoint.load(mmap=True), checkpoint.load(index=index, dtype="float64")
    for name, (_, wanted) in views.items():
        assert_identical(whole[name].array, wanted, name)
        assert_identical(
            sliced[name].array, serving.indexed(wanted, index[name]).astype("f8"), name
        )


def test_joined_parts_arrive_and_stay_on_the_host_alike(backend, device):
    wanted, parts = serving.weights(2, (90, 70)), [np.s_[:, 50:], np.s_[:, :0], np.s_[:, 30:3:-2]]
    device.takes_all, joined = (
        False,
        {n: np.hstack([w[p] for p in parts]) for n, w in wanted.items()},
    )
    out = OnDevice(np.empty(joined["w0"].shape, "float32"))
    with opened(serving.saved(wanted), device) as checkpoint:
        found = checkpoint.load(names="*", index=dict.fromkeys(wanted, parts), out={"w0": out})
    assert found["w0"] is out
    assert_identical(out.array, joined["w0"])
    assert_identical(found["w1"], joined["w1"])


@pytest.mark.parametrize("sample", ["conj_neg.pth", "quantized.pth", "views.pth"])
def test_computed_values_arrive(device, sample):
    wanted = fixtures.expected(sample)
    out = {name: OnDevice(np.empty_like(array)) for name, array in wanted.items()}
    with opened(fixtures.path(sample), device) as checkpoint:
        checkpoint.load(out=out)
    for name, array in wanted.items():
        assert_identical(out[name].array, array, name)


def test_a_few_buffers_carry_everything_with_copies_in_flight(device):
    wanted = serving.weights(6, (300, 100))
    with opened(serving.saved(wanted), device) as checkpoint:
        found = checkpoint.load()
    assert device.sizes == [ROUND] * device_reader.RING_BUFFERS
    assert device.deepest > 1
    for name, array in wanted.items():
        assert_identical(found[name].array, array, name)


def test_a_streamed_tensor_has_arrived_when_it_is_handed_over(device, monkeypatch):
    monkeypatch.setattr("pthrs._read.reader.ROUND_BYTES", 3 * ROUND)
    wanted = serving.weights(12, (30, 50))
    with opened(serving.saved(wanted), device) as checkpoint:
        found = {name: target.array.copy() for name, target in checkpoint.stream()}
    assert list(found) == list(wanted)
    # A target may have the memory of a dropped tensor that the caller's kernels still use.
    assert not device.wrote_too_soon
    for name, array in wanted.items():
        assert_identical(found[name], array, name)


def damaged(wanted, name):
    data = bytearray(serving.saved(wanted))
    data[data.index(wanted[name].tobytes()) + 5] ^= 1
    return data


def test_a_crc_is_checked_across_rounds(device):
    wanted = serving.weights(3, (100, 100))
    with opened(damaged(wanted, "w1"), device) as checkpoint:
        with pytest.raises(pthrs.CorruptCheckpointError, match=r"'w1'.*CRC"):
            checkpoint.load()
        assert device.done == len(device.queue)
        with pytest.warns(pthrs.CheckpointWarning, match="skipped 1 tensor"):
            assert list(checkpoint.load(errors="skip")) == ["w0", "w2"]
        with pytest.warns(pthrs.CheckpointWarning, match="skipped 1 tensor"):
            assert list(dict(checkpoint.stream(errors="skip"))) == ["w0", "w2"]


def test_a_storage_that_the_host_and_a_device_share_is_checked(device):
    numbers = np.arange(1, 4001, dtype="float32")
    storage = forge.Storage(numbers)
    halves = {name: forge.view(storage, at, [2000], [1]) for name, at in (("a", 0), ("b", 2000))}
    data, device.takes_all = bytearray(forge.checkpoint(halves)), False
    data[data.index(numbers.tobytes())] ^= 1
    with opened(data, device) as checkpoint, pytest.raises(pthrs.CorruptCheckpointError):
        checkpoint.load(names=["a", "b"], out={"a": OnDevice(np.empty(2000, "float32"))})


def test_progress_rises_and_cancelling_leaves_no_copy_in_flight(device):
    seen, wanted = [], serving.weights(2, (100, 100))

    def watch(done, total):
        seen.append((done, total))
        if done > total / 2:
            raise InterruptedError

    threads = threading.active_count()
    with opened(serving.saved(wanted), device) as checkpoint, pytest.raises(InterruptedError):
        checkpoint.load(progress=watch)
    assert len(seen) > 5
    assert seen == sorted(seen)
    assert {total for _, total in seen} == {80_000}
    assert 0 < device.done == len(device.queue)
    assert threading.active_count() == threads


def test_a_view_that_declares_exabytes_is_refused_before_it_is_cut(device):
    huge = forge.view(forge.Storage(np.ones(1, "float32")), 0, [1 << 58], [0])
    with (
        opened(forge.checkpoint({"a": huge}), device) as checkpoint,
        pytest.raises(pthrs.LimitError),
    ):
        checkpoint.load()


def test_tied_weights_are_sent_once_and_no_selection_is_no_work(device):
    tensor = forge.tensor(np.arange(5, dtype="float32"))
    with opened(forge.checkpoint({"a": tensor, "b": tensor}), device) as checkpoint:
        found = checkpoint.load()
        assert checkpoint.load(names=[]) == dict(checkpoint.stream(names=[])) == {}
    assert found["a"] is found["b"]
    assert len(device.queue) == 1
