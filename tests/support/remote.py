"""Weights for the tests of remote files."""

import os

import numpy as np
import safetensors.numpy

from . import folders

MIB = 1 << 20
ARRAYS = {f"w{n}": np.arange(300_000, dtype="float32").reshape(600, 500) + n for n in range(3)}
NEGATED = {name: -array for name, array in ARRAYS.items()}


def replace(path):
    """Put `NEGATED` where `ARRAYS` were."""
    safetensors.numpy.save_file(NEGATED, path)
    os.utime(path, (1, 1))


def noise(count, nbytes):
    """Tensors that do not compress, and of which no two stretches are alike."""
    rng = np.random.default_rng(count)
    return {f"w{n:02}": rng.integers(1 << 62, size=nbytes // 8) for n in range(count)}


def write_shards(folder, arrays):
    """A model folder with a shard for each tensor."""
    folder.mkdir(exist_ok=True)
    files = {name: f"{name}.safetensors" for name in arrays}
    for name, file in files.items():
        safetensors.numpy.save_file({name: arrays[name]}, folder / file)
    folders.write_index(folder, files, "model.safetensors.index.json")
    return folder
