"""An Atheris target: safetensors files, on both backends and against safetensors itself."""

import json
import math
import random
from functools import partial

import atheris
import harness
import numpy as np
import safetensors
import tensor_files
from harness import BACKENDS, LIMITS, attempt, pthrs
from tensor_files import DTYPES, joined, split

MOST_AXES = 64 if np.lib.NumpyVersion(np.__version__) >= "2.0.0" else 32


def read(file, backend):
    """The metadata, and each tensor's facts and values or class of error."""
    with pthrs.open(file, backend=backend, limits=LIMITS) as checkpoint:
        stored = partial(checkpoint.read, dtype="stored")
        tensors = {
            name: (info, attempt(partial(stored, name)))
            for name, info in checkpoint.tensors.items()
        }
        return dict(checkpoint.metadata), tensors


def require_saved(info, array, code, shape, data):
    if code == "F4":  # torch counts pairs
        shape = [*shape[:-1], shape[-1] / 2]
    found = info.dtype, list(array.shape), array.tobytes()
    assert found == (DTYPES[code][0], shape, data), f"{info.name!a} is not what the file holds"


def has_array(code, shape):
    """Whether torch has such a dtype, and NumPy such a shape whatever the dtype."""
    pairs_up = code != "F4" or (shape and shape[-1] % 2 == 0)
    fits = len(shape) <= MOST_AXES and math.prod(filter(None, shape)) < 1 << 56
    return DTYPES[code][0] and pairs_up and fits


def repeats_a_key(header):
    objects = []
    json.loads(header, object_pairs_hook=objects.append, parse_int=str)
    return any(len(dict(pairs)) < len(pairs) for pairs in objects)


def check_against_library(file, result, warnings):
    """What safetensors reads, pthrs reads alike."""
    try:
        expected = dict(safetensors.deserialize(file))
    except safetensors.SafetensorError:
        return
    header = split(file)[0]
    if not header.startswith(b"{") or repeats_a_key(header):
        return
    assert not isinstance(result, type), f"safetensors reads it, and pthrs raises {result}"
    assert not warnings, warnings
    assert result[0] == (json.loads(header).get("__metadata__") or {})
    assert result[1].keys() == expected.keys()
    for name, (info, array) in result[1].items():
        code, shape, data = (expected[name][key] for key in ("dtype", "shape", "data"))
        if not isinstance(array, type):
            require_saved(info, array, code, shape, data)
        else:
            assert not has_array(code, shape), info


def check_against_header(file, tensors, warnings):
    """What pthrs reads is what the header says, and it warns if it had to be lenient."""
    header, data = split(file)
    entries = json.loads(header.rstrip(b"\0 \t\r\n"))
    metadata = entries.pop("__metadata__", None)
    assert list(tensors) == list(entries)
    for name, (info, array) in tensors.items():
        if not isinstance(array, type):
            code, shape, span = (entries[name][key] for key in ("dtype", "shape", "data_offsets"))
            require_saved(info, array, code, shape, data[slice(*span)])
    end = max((entry["data_offsets"][1] for entry in entries.values()), default=0)
    is_text = type(metadata) is dict and all(type(text) is str for text in metadata.values())
    assert warnings or (b"\0" not in header and end == len(data) and (is_text or metadata is None))


def compare(file):
    if file[8:9] != b"{":
        return
    (python, warnings), rust = (harness.watched(partial(read, file, b)) for b in BACKENDS)
    harness.require_same("the backends", (python, warnings), rust)
    warnings = [text for text in warnings if "safetensors itself refuses" in text]
    check_against_library(file, python, warnings)
    if not isinstance(python, type):
        check_against_header(file, python[1], warnings)


def mutate(file, max_size, seed):
    """Make a new file, change its header and correct the length, or change it as it stands."""
    rng, (header, data) = random.Random(seed), split(file)
    match rng.randrange(10):
        case 0 | 1:
            file = tensor_files.generated(rng)
        case 2:
            file = atheris.Mutate(file, max_size)
        case 3 | 4:
            file = joined(atheris.Mutate(header, len(header) + 64), data)
        case _:
            file = tensor_files.changed(file, rng)
    return file[:max_size]


if __name__ == "__main__":
    harness.run(compare, mutate)
