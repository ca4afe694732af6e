"""`index`: the values of NumPy's basic indexing, from only the bytes that it needs."""

import random

import numpy as np
import pytest

import pthrs
from support import fixtures, forge, serving
from support.fixtures import assert_identical
from support.serving import indexed, random_index

KINDS = ["dtypes.pth", "views.pth", "legacy_views.pth", "quantized.pth", "conj_neg.pth"]
KINDS += ["numpy.pth", "nested.pth", "plain.pkl", "model.safetensors"]


@pytest.mark.parametrize("mmap", [False, True])
@pytest.mark.parametrize("sample", KINDS)
def test_slices_of_every_kind_of_tensor_have_torchs_values(backend, sample, mmap):
    rng, wanted = random.Random(sample), fixtures.expected(sample)
    with pthrs.open(fixtures.path(sample)) as checkpoint:
        for _ in range(40):
            index = {name: random_index(rng, array.shape) for name, array in wanted.items()}
            for name, array in checkpoint.load(index=index, mmap=mmap).items():
                assert_identical(array, indexed(wanted[name], index[name]), (name, index[name]))
                assert mmap or (array.flags.c_contiguous and array.flags.writeable)


@pytest.mark.parametrize("container", serving.CONTAINERS)
@pytest.mark.parametrize("dtype", ["int8", "float16", "float32", "int64", "complex128"])
def test_random_views_by_every_way_of_reading(backend, tmp_path, container, dtype):
    rng = random.Random(container + dtype)
    numbers = np.random.default_rng(0).normal(0, 40, 400_000 // np.dtype(dtype).itemsize)
    numbers = (numbers + 1j * numbers[::-1] if dtype == "complex128" else numbers).astype(dtype)
    views = {f"v{n}": serving.random_view(rng, numbers) for n in range(8)}
    data = serving.CONTAINERS[container]({name: view for name, (view, _) in views.items()})
    wanted = {name: array for name, (_, array) in views.items()}
    for source in (serving.written(tmp_path, data), data, serving.WatchedFile(data)):
        with pthrs.open(source) as checkpoint:
            for mmap in (False, True):
                options = {"threads": rng.randint(1, 3), "verify": rng.choice([True, "auto"])}
                fixtures.assert_same(dict(checkpoint.stream(mmap=mmap, **options)), wanted)
                index = {name: random_index(rng, array.shape) for name, array in wanted.items()}
                parts = {name: indexed(array, index[name]) for name, array in wanted.items()}
                fixtures.assert_same(checkpoint.load(index=index, mmap=mmap, **options), parts)
            out = {name: serving.Fenced(rng, part.shape, dtype) for name, part in parts.items()}
            buffers = {name: fenced.array for name, fenced in out.items()}
            checkpoint.load(index=index, out=buffers, **options)
            fixtures.assert_same(buffers, parts)
            for fenced in out.values():
                fenced.assert_nothing_else_written()


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_a_large_tensor_quantized_by_channel(backend, axis):
    rng = np.random.default_rng(axis)
    integers = rng.integers(-128, 128, (2, 600, 500), dtype=np.int8)
    scales = 2.0 ** rng.integers(-4, 4, integers.shape[axis])
    zeros = rng.integers(-9, 9, integers.shape[axis])
    scheme = forge.Name("torch.per_channel_affine"), forge.tensor(scales), forge.tensor(zeros), axis
    base = forge.tensor(integers, "qint8").args[:4]
    data = forge.checkpoint({"q": forge.Call("torch._utils._rebuild_qtensor", (*base, scheme))})
    wanted = ((integers.swapaxes(axis, 2) - zeros) * scales).swapaxes(axis, 2).astype("f4")
    with pthrs.open(data) as checkpoint:
        for index in (..., np.s_[::-1, 3:, ::-1], np.s_[1, :, 7]):
            assert_identical(checkpoint.read("q", index=index), wanted[index])


def test_an_empty_slice_of_a_packed_tensor_reads_nothing_past_it(backend):
    scheme = (forge.Name("torch.per_tensor_affine"), 1.0, 0)
    storage = forge.Storage(np.arange(5, dtype=np.uint8), "quint4x2")
    tensor = forge.Call("torch._utils._rebuild_qtensor", (storage, 0, (3, 3), (3, 1), scheme))
    with pthrs.open(forge.checkpoint({"q": tensor})) as checkpoint:
        assert checkpoint.read("q", index=np.s_[3:, 2:]).shape == (0, 1)


@pytest.mark.parametrize(
    ("index", "error", "words"),
    [
        (4, IndexError, "out of bounds"),
        (-5, IndexError, "out of bounds"),
        ((0, 0, 0), IndexError, "too many"),
        ((..., ...), IndexError, "one ellipsis"),
        (np.s_[::0], ValueError, "zero"),
        (np.s_[0.5:], TypeError, "integers"),
        (np.s_[:, [0, 1]], TypeError, "not list"),
        (np.array([0]), TypeError, "not ndarray"),
        (True, TypeError, "not bool"),
        ("row", TypeError, "not str"),
    ],
)
def test_a_bad_index_names_its_tensor(backend, index, error, words):
    checkpoint = pthrs.open(fixtures.path("views.pth"))
    with checkpoint, pytest.raises(error, match=f"'base'.*{words}"):
        checkpoint.read("base", index=index)


def test_numpy_integers_and_huge_steps_are_indices(backend):
    wanted = fixtures.expected("views.pth")["base"]
    with pthrs.open(fixtures.path("views.pth")) as checkpoint:
        for index in (np.int8(-1), np.s_[np.uint64(1) :], np.s_[:: 10**30, :: -(10**30)]):
            assert_identical(checkpoint.read("base", index=index), wanted[index])


def test_an_index_for_an_unknown_name_is_refused(backend):
    with pthrs.open(fixtures.path("views.pth")) as checkpoint:
        with pytest.raises(KeyError, match=r"nearest.*'base'"):
            checkpoint.load(index={"bass": 0})
        with pytest.raises(TypeError, match="must map names"):
            checkpoint.load(index=np.s_[:2])


def test_a_result_that_numpy_cannot_hold_can_be_skipped(backend):
    checkpoint = pthrs.open(fixtures.path("tiny.pth"))
    with checkpoint, pytest.warns(pthrs.CheckpointWarning, match="'w'.*NumPy cannot"):
        assert list(checkpoint.load(index={"w": (None,) * 64}, errors="skip")) == ["b"]


@pytest.mark.parametrize("container", ["aligned", "legacy"])
@pytest.mark.parametrize(
    "index", [np.s_[16:32], np.s_[:, 4096:8192], np.s_[::-8], np.s_[5, 5], np.s_[:0]], ids=str
)
def test_only_the_needed_bytes_are_read(backend, container, index):
    wanted = serving.weights(3, (64, 16384))
    file = serving.WatchedFile(serving.saved(wanted, container))
    with pthrs.open(file) as checkpoint:
        assert file.taken() < len(file.getvalue()) // 20
        part = checkpoint.read("w1", index=index, verify=False)
    assert_identical(part, indexed(wanted["w1"], index))
    assert part.nbytes <= file.taken() <= part.nbytes + 8192


def test_nearby_ranges_are_read_together(backend):
    file = serving.WatchedFile(serving.saved(serving.weights(1, (4096, 64))))
    with pthrs.open(file) as checkpoint:
        file.taken()
        checkpoint.read("w0", index=np.s_[:, :32])
    assert len(file.sizes) < 20
