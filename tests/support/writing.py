"""Samples, and ways to look at output, for the tests of writing."""

import os
import warnings

import numpy as np

import pthrs

from . import forge
from .fixtures import assert_same

#: A destination's name and keywords, for each kind of output.
OUTPUTS = {
    "torch": ("out.pt", {}),
    "safetensors": ("out.safetensors", {}),
    "dcp": ("out", {"format": "dcp"}),
    "torch shards": ("out", {"format": "torch", "policy": pthrs.MaxShardSize(9000)}),
    "safetensors shards": ("out", {"policy": pthrs.MaxShardSize(9000)}),
    "split": ("out", {"policy": pthrs.MaxShardSize(3000, split=True)}),
}
FOLDERS = [kind for kind, (name, _) in OUTPUTS.items() if name == "out"]
STEPS = ("mkdir", "fsync", "rename", "replace", "link", "unlink")


def arrays(seed=0):
    """Tensors that each kind of output spreads over several shards, if it has any."""
    rng = np.random.default_rng(seed)
    return {
        "embed": rng.random((40, 30), np.float32),
        "odd": rng.integers(0, 255, 7, np.uint8),
        "cube": rng.random((5, 11, 13)),
        "scalar": np.array(seed, np.int64),
        "empty": np.zeros((3, 0), np.float16),
        "half": rng.random((50, 33)).astype(np.float16),
    }


def forged(path, tensors, **zip_options):
    """Write a torch ZIP of arrays without pthrs."""
    value = {name: forge.tensor(array) for name, array in tensors.items()}
    path.write_bytes(forge.checkpoint(value, **zip_options))
    return path


def contents(folder):
    """Everything under a folder, hidden or not, by relative name. A folder's content is `None`."""
    return {
        path.relative_to(folder).as_posix(): path.read_bytes() if path.is_file() else None
        for path in sorted(folder.rglob("*"))
    }


def written(paths):
    return {path.name: path.read_bytes() for path in paths}


def policy(plan):
    """A user's policy, from a function of the tensors and the cost."""
    plan.description = "for a test"
    return plan


def whole(tensor):
    return pthrs.Piece(tensor.name, (0,) * len(tensor.shape), tensor.shape)


def before_each_step(monkeypatch, action):
    """Call `action` before everything that changes the file system, other than a write."""
    busy = False

    def hooked(function):
        def step(*args, **keywords):
            nonlocal busy
            if not busy:
                busy = True
                try:
                    action()
                finally:
                    busy = False
            return function(*args, **keywords)

        return step

    for name in STEPS:
        monkeypatch.setattr(os, name, hooked(getattr(os, name)))


def generation(path, **keywords):
    """Which seed's tensors a path holds, all of them."""
    with warnings.catch_warnings():
        # An overwrite that was stopped may leave shards that no index names.
        warnings.filterwarnings("ignore", ".*left out the weights")
        loaded = pthrs.load(path, **keywords)
    assert_same(loaded, arrays(int(loaded["scalar"])))
    return int(loaded["scalar"])
