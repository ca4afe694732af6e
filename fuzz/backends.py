"""An Atheris target: the two backends give the same result, or the same class of error."""

import functools

import harness
import mutations
import numpy as np
from harness import BACKENDS, LIMITS, attempt, pthrs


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
]


def compare(data):
    for call in CALLS:
        results = (
            attempt(functools.partial(call, data, backend=backend, limits=LIMITS))
            for backend in BACKENDS
        )
        harness.require_same(f"the backends' results of {call}", *results)


if __name__ == "__main__":
    harness.run(compare, mutations.mutate)
