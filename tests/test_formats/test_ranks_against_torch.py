"""Random tensors that PyTorch cut among ranks come back whole, and in slices that cross ranks."""

import random
import subprocess
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

import pthrs
from support import generate
from support.fixtures import assert_same
from support.serving import indexed, random_index

SCRIPT = Path(generate.__file__).with_name("cutting.py")


@pytest.fixture(scope="module")
def cut(torch, tmp_path_factory):
    folder, count = tmp_path_factory.mktemp("cut"), len(generate.seeds(16))
    subprocess.run([sys.executable, "-P", SCRIPT, folder, str(count)], check=True)
    return folder


@pytest.mark.parametrize(
    "way", ["placed", "shuffled", "fsdp2", "strided", "sharded_tensor", "zero"]
)
def test_wholes_and_slices(cut, backend, way):
    rng, met = random.Random(way), Counter()
    for values in sorted(cut.glob(f"{way}-*.npz")):
        with np.load(values) as file, pthrs.open(values.with_suffix("")) as checkpoint:
            model = dict(file)
            assert list(checkpoint) == list(model)
            for name, tensor in checkpoint.tensors.items():
                assert tensor.shape == model[name].shape
                if way == "strided" and tensor.problem:
                    # Only an uneven cut may give a rank rows that are not neighbours.
                    assert any(length % len(checkpoint.files) for length in tensor.shape)
                    with pytest.raises(pthrs.UnsupportedError, match="_StridedShard"):
                        checkpoint.read(name)
                    del model[name]
                    continue
                pieces = tensor.pieces or ()
                met["uneven parts"] += len({piece.shape for piece in pieces}) > 1
                met["ranks without a part"] += 0 < len(pieces) < len(checkpoint.files)
            assert_same(checkpoint.load(names=list(model), verify=True), model)
            for _ in range(5):
                index = {name: random_index(rng, array.shape) for name, array in model.items()}
                parts = {name: indexed(array, index[name]) for name, array in model.items()}
                assert_same(checkpoint.load(names=list(model), index=index), parts)
    assert met["uneven parts"] > 3
    assert met["ranks without a part"] > 3
