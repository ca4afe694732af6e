"""The backends give the same bits or the same class of error, on sound files and damaged ones."""

import random
import warnings

import numpy as np
import pytest

import pthrs
from support import fixtures, forge, generate

CARRIERS = {
    **{name: name for name in ("float64", "float32", "float16", "complex64", "complex128")},
    **{
        name: name
        for name in ("int64", "int32", "int16", "int8", "uint8", "uint16", "uint32", "uint64")
    },
    **{f"float8_{kind}": "u1" for kind in ("e4m3fn", "e5m2", "e4m3fnuz", "e5m2fnuz", "e8m0fnu")},
    "bfloat16": "u2",
    "bool": "u1",
}


def as_bits(arrays):
    return [(name, array.dtype, array.shape, array.tobytes()) for name, array in arrays.items()]


@pytest.fixture
def outcome(request):
    """Loads with every backend, and gives what they agree on: the bits, or the error's class."""

    def one(data, backend, keywords):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", pthrs.CheckpointWarning)
            try:
                return as_bits(pthrs.load(data, backend=backend, **keywords))
            except pthrs.CheckpointError as error:
                return type(error)

    backends = request.config.option.backend or ["python", "rust"]

    def agreed(data, case, **keywords):
        first, *others = (one(data, backend, keywords) for backend in backends)
        assert all(other == first for other in others), f"{case}: {first} but {others}"
        return first

    return agreed


def generated(rng):
    """A checkpoint of random bits, and each tensor's stored values by NumPy's own striding."""
    storages = []
    for dtype in rng.choices(list(CARRIERS), k=3):
        carrier = np.dtype(CARRIERS[dtype])
        data = rng.randbytes(rng.choice([1, 9, 300, 5000]) * carrier.itemsize)
        array = np.frombuffer(data, carrier)
        storages.append(forge.Storage(array & 1 if dtype == "bool" else array, dtype))

    def leaf():
        storage = rng.choice(storages)
        offset, shape, strides = generate.layout(rng, storage.array.size)
        steps = [stride * storage.array.itemsize for stride in strides]
        values = np.lib.stride_tricks.as_strided(storage.array[offset:], shape, steps)
        return forge.view(storage, offset, shape, strides), values

    wrappers = [
        lambda state: forge.Call("m.C", state=state),
        lambda state: forge.Call("collections.OrderedDict", entries=list(state.items())),
    ]
    saved, found = generate.structure(rng, leaf, wrappers)
    if rng.random() < 0.3:
        return forge.legacy(saved), generate.by_name(found)
    options = {name: rng.random() < 0.4 for name in ("deflate", "zip64", "descriptors")}
    options |= {"byteorder": rng.choice(["little", "big", None]), "align": rng.choice([1, 64])}
    return forge.checkpoint(saved, **options), generate.by_name(found)


def test_generated_checkpoints(outcome):
    for seed in generate.seeds(200):
        rng = random.Random(seed)
        data, expected = generated(rng)
        stored = [
            (name, shape, bits) for name, _, shape, bits in outcome(data, seed, dtype="stored")
        ]
        assert stored == [(name, a.shape, a.tobytes()) for name, a in expected.items()], seed
        for dtype in (None, "float32", "float64", "float16", "bfloat16"):
            keywords = {
                "cast": rng.choice(["floats", "all"]),
                "threads": rng.randint(1, 3),
                "verify": rng.choice(["auto", True, False]),
            }
            # Random bits overflow, which only a tensor's own name allows.
            by_name = dict.fromkeys(expected, dtype) if dtype and expected else dtype
            assert len(outcome(data, (seed, dtype), dtype=by_name, **keywords)) == len(expected)


@pytest.mark.parametrize("name", ["tiny.pth", "legacy_tiny.pth"])
def test_every_truncation_is_an_error(outcome, name):
    data = fixtures.data(name)
    for length in range(len(data)):
        assert outcome(data[:length], length, verify=True) in (
            pthrs.CorruptCheckpointError,
            pthrs.NotACheckpointError,
        ), length


def flips(data):
    """Every bit of a short file. Most of a longer one is padding, so two bits of each byte do."""
    for at in range(len(data)):
        for bit in range(8) if len(data) < 1000 else (at % 4, 4 + at // 4 % 4):
            yield (at, bit), forge.flipped(data, at, bit)


VALUES = np.array([1.5, -2], "f4")


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        (fixtures.data("tiny.pth"), fixtures.expected("tiny.pth")),
        (
            forge.checkpoint(forge.tensor(VALUES), root="", byteorder="big", deflate=True),
            {"tensor": VALUES},
        ),
    ],
    ids=["torch's own", "deflated and big-endian"],
)
def test_a_bit_flip_of_a_zip_gives_the_original_or_an_error(outcome, data, expected):
    original = as_bits(expected)
    for case, damaged in flips(data):
        result = outcome(damaged, case, verify=True)
        assert isinstance(result, type) or result == original, case


def test_every_bit_flip_of_a_legacy_stream_ends_alike(outcome):
    results = [outcome(damaged, case) for case, damaged in flips(fixtures.data("legacy_tiny.pth"))]
    assert as_bits(fixtures.expected("legacy_tiny.pth")) in results
    assert pthrs.CorruptCheckpointError in results


@pytest.mark.parametrize(
    "name", ["legacy_protocol1.pth", "legacy_protocol5.pth", "plain.pkl", "model.safetensors"]
)
def test_random_damage_without_checksums_ends_alike(outcome, name):
    refused = 0
    for seed in generate.seeds(200):
        rng, data = random.Random(seed), bytearray(fixtures.data(name))
        at = rng.randrange(len(data))
        data[at : at + rng.randint(0, 2)] = rng.randbytes(rng.randint(0, 2))
        refused += isinstance(outcome(data, seed), type)
    assert refused
