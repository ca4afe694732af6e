"""An Atheris target: the two backends give the same result, or the same class of error."""

import functools

import harness
import mutations
import numpy as np
from harness import BACKENDS, LIMITS, attempt, pthrs

from support import graphs


def catalogue(data, **keywords):
    with pthrs.open(data, root="auto", **keywords) as checkpoint:
        facts = [checkpoint.format, checkpoint.root, checkpoint.globals, dict(checkpoint.tensors)]
        return [*facts, attempt(checkpoint.structure), attempt(checkpoint.verify)]


def slices(data, **keywords):
    with pthrs.open(data, **keywords) as checkpoint:
        infos = [info for info in checkpoint.tensors.values() if info.shape][:4]
        read = functools.partial(checkpoint.read, index=np.s_[..., ::-2], mmap=True)
        return [attempt(functools.partial(read, info.name)) for info in infos]


CALLS = [
    functools.partial(pthrs.load, verify=True),
    functools.partial(pthrs.load, errors="skip", dtype="float32", cast="all"),
    functools.partial(pthrs.load_object, errors="skip", dtype="stored", mmap=True),
    catalogue,
    slices,
    graphs.transcript,
]


def compare(data):
    for call in CALLS:
        python, rust = (
            harness.watched(functools.partial(call, data, backend=backend, limits=LIMITS))
            for backend in BACKENDS
        )
        harness.require_same(f"the backends' results of {call}", python[0], rust[0])
        assert len(python[1]) == len(rust[1]), (
            f"the backends warn differently: {python[1], rust[1]}"
        )
    harness.require_same_memory(data)


if __name__ == "__main__":
    harness.run(compare, mutations.mutate)
