"""`index` as a list: what `np.concatenate` makes of NumPy's own slices."""

import random

import numpy as np
import pytest

import pthrs
from support import fixtures, folders, forge, serving
from support.fixtures import assert_identical, assert_same
from support.servers import HttpServer

KINDS = ["dtypes.pth", "views.pth", "legacy_views.pth", "quantized.pth", "conj_neg.pth"]
KINDS += ["numpy.pth", "model.safetensors"]
BASE = serving.weights(1, (6, 8))["w0"]


def random_join(rng, array):
    """A list of indices that differ along one axis, or now and then one index; and the result."""

    def cut(length):
        ends = [rng.choice([None, rng.randint(-length - 1, length + 1)]) for _ in range(2)]
        return slice(*ends, rng.choice([None, None, None, 2, -1, -3]))

    if not array.size or not array.ndim or rng.random() < 0.15:
        index = serving.random_index(rng, array.shape)
        return index, serving.indexed(array, index)
    axis = rng.randrange(array.ndim)
    items = [rng.choice([rng.randrange(n), cut(n), np.s_[:], np.s_[:]]) for n in array.shape]
    before, after = (*[None] * rng.choice([0, 0, 1]), *items[:axis]), items[axis + 1 :]
    after = after[: rng.randint(0, len(after))]
    cuts = [cut(array.shape[axis]) for _ in range(rng.randint(1, 4))]
    if len(cuts) > 1 and len({range(array.shape[axis])[each] for each in cuts}) == 1:
        return random_join(rng, array)
    parts = [(*before, each, *after) if before or after else each for each in cuts]
    along = sum(not isinstance(item, int) for item in before)
    return parts, np.concatenate([array[part] for part in parts], along)


def check(rng, checkpoint, wanted, times):
    for _ in range(times):
        joins = {name: random_join(rng, array) for name, array in wanted.items()}
        index, parts = ({name: join[at] for name, join in joins.items()} for at in (0, 1))
        options = {"mmap": rng.random() < 0.3, "verify": rng.choice([True, "auto"])}
        assert_same(checkpoint.load(index=index, **options), parts)
        out = {name: serving.Fenced(rng, part.shape, part.dtype) for name, part in parts.items()}
        buffers = {name: fenced.array for name, fenced in out.items()}
        checkpoint.load(index=index, out=buffers, threads=rng.randint(1, 3))
        assert_same(buffers, parts)
        for fenced in out.values():
            fenced.assert_nothing_else_written()


@pytest.mark.parametrize("sample", KINDS)
def test_every_kind_of_tensor(backend, sample):
    with pthrs.open(fixtures.path(sample)) as checkpoint:
        check(random.Random(sample), checkpoint, fixtures.expected(sample), 12)


@pytest.mark.parametrize("container", serving.CONTAINERS)
def test_random_views_in_a_file_and_at_a_url(backend, tmp_path, container):
    rng, numbers = random.Random(container), np.arange(50_000, dtype="f4")
    views = {f"v{n}": serving.random_view(rng, numbers) for n in range(8)}
    data = serving.CONTAINERS[container]({name: view for name, (view, _) in views.items()})
    path = serving.written(tmp_path, data)
    with HttpServer(tmp_path) as server:
        for source in (path, f"{server.url}/{path.name}"):
            with pthrs.open(source) as checkpoint:
                check(rng, checkpoint, {name: array for name, (_, array) in views.items()}, 3)


@pytest.mark.parametrize("sample", folders.FORMATS)
def test_tensors_in_shards_and_pieces(backend, sample):
    wanted = folders.model()
    with pthrs.open(folders.FOLDER / sample, root="auto") as checkpoint:
        check(random.Random(sample), checkpoint, {name: wanted[name] for name in checkpoint}, 12)


@pytest.mark.parametrize(
    ("index", "axis"),
    [
        ([np.s_[:2], np.s_[4:, :], np.s_[3:4, ...]], 0),
        ([np.s_[..., 6:], np.s_[:, :2]], 1),
        ([np.s_[:, 2:4]] * 3, 1),
        ([np.s_[6:], np.s_[3:3]], 0),
    ],
    ids=str,
)
def test_other_spellings_and_parts_that_are_alike(backend, index, axis):
    with pthrs.open(serving.saved({"w": BASE})) as checkpoint:
        joined = checkpoint.read("w", index=index, dtype="float16")
    assert_identical(joined, np.concatenate([BASE[part] for part in index], axis).astype("f2"))


def test_tied_weights_share_a_result_only_if_their_parts_are_the_same(backend):
    ends, middle = [np.s_[:1], np.s_[5:]], [np.s_[2:3], np.s_[5:]]
    index = {"a": ends, "b": middle, "c": list(ends), "d": np.s_[4:]}
    with pthrs.open(forge.checkpoint(dict.fromkeys(index, forge.tensor(BASE)))) as checkpoint:
        got = checkpoint.load(index=index)
        shared = np.empty((2, 8), "f4")
        checkpoint.load(index=index, out={"a": shared, "c": shared})
    assert_same(got, {"a": BASE[[0, 5]], "b": BASE[[2, 5]], "c": BASE[[0, 5]], "d": BASE[4:]})
    assert got["a"] is got["c"]
    assert_identical(shared, BASE[[0, 5]])


def test_only_the_parts_are_read_unless_their_storage_is_checked(backend):
    wanted = serving.weights(1, (64, 16384))["w0"]
    file = serving.WatchedFile(serving.saved({"w": wanted}))
    with pthrs.open(file) as checkpoint:
        file.getbuffer()[file.getvalue().index(wanted[30].tobytes())] ^= 1
        file.taken()
        joined = checkpoint.read("w", index=[np.s_[60:], np.s_[:4]], verify=False)
        assert joined.nbytes <= file.taken() <= joined.nbytes + 8192
        with pytest.raises(pthrs.CorruptCheckpointError, match="CRC"):
            checkpoint.read("w", index=[np.s_[60:], np.s_[:4]])


@pytest.mark.parametrize(
    ("index", "error", "words"),
    [
        ([], ValueError, "at least one"),
        ([0, 1], TypeError, "must be a slice"),
        ([(0, 1)], TypeError, "must be a slice"),
        ([np.s_[:2], None], TypeError, "must be a slice"),
        ([[np.s_[:2]]], TypeError, "must be a slice"),
        ([np.s_[:2, :2], np.s_[2:4, 2:4]], ValueError, "axes 0 and 1"),
        ([np.s_[0, :], np.s_[1, :]], ValueError, "differ in an integer"),
        ([np.s_[0, :2], np.s_[:1, 2:]], ValueError, "same places"),
        ([np.s_[None, :2], np.s_[2:, None]], ValueError, "same places"),
        ([np.s_[:2, :2]] * 2, ValueError, "all the same"),
        ([np.s_[:]] * 2, ValueError, "all the same"),
        ([np.s_[:2], np.s_[2:, 8]], IndexError, "out of bounds"),
    ],
    ids=str,
)
def test_a_bad_list_names_its_tensor(backend, index, error, words):
    checkpoint = pthrs.open(serving.saved({"good": BASE, "bad": BASE}))
    with checkpoint, pytest.raises(error, match=f"'bad'.*{words}"):
        checkpoint.load(index={"good": [np.s_[:1], np.s_[2:]], "bad": index})


def test_parts_whose_lengths_overflow_are_refused(backend):
    expanded = forge.view(forge.Storage(np.ones(1, "u1")), 0, (1 << 62,), (0,))
    checkpoint = pthrs.open(forge.checkpoint({"w": expanded}))
    with checkpoint, pytest.raises(ValueError, match="too long"):
        checkpoint.read("w", index=[np.s_[:]] * 4 + [np.s_[:1]])


@pytest.mark.filterwarnings("ignore:.*quantized tensor creation", "ignore:.*TypedStorage")
def test_quantized_torch_tensors_keep_the_scales_of_their_parts(torch, backend):
    import pthrs.torch

    rng, path = random.Random(0), fixtures.path("quantized.pth")
    with pthrs.torch.open(path) as checkpoint:
        for name, whole in list(torch.load(path).items()) * 25:
            index, wanted = random_join(rng, whole.dequantize().numpy())
            assert_identical(checkpoint.read(name, index=index).dequantize().numpy(), wanted)
        assert checkpoint.read("channels", index=[np.s_[1:], np.s_[:1]]).is_quantized
