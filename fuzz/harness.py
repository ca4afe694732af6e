"""What the Atheris targets share: pthrs with coverage, and ways to compare its results."""

import bisect
import dataclasses
import functools
import sys
import warnings

import atheris
import numpy as np

# This applies while fuzzing too, since pthrs imports most of its modules on first use.
INSTRUMENTED = functools.partial(atheris.instrument_imports, include=["pthrs"])
with INSTRUMENTED():
    import pthrs

BACKENDS = ("python", "rust")
LIMITS = pthrs.Limits(max_bytes=1 << 20, max_objects=20_000, max_tensors=500, max_depth=50)
MOST_MEMORY = 1 << 20
DEEPEST = 60


def digest(value, seen, depth=0):
    """A hash of a structure's types and contents, even if it shares or loops."""
    if isinstance(value, np.ndarray):
        return hash((value.dtype.name, value.shape, value.tobytes()))
    if isinstance(value, pthrs.TensorInfo):
        # The backends word their messages separately.
        return hash(repr(vars(value) | {"problem": bool(value.problem)}))
    if isinstance(value, pthrs.Object):
        parts = [value.type_name, value.args, value.state, value.list_items, value.dict_items]
    elif isinstance(value, pthrs.SparseTensor):
        read = all(isinstance(part, np.ndarray) for part in value.parts.values())
        parts = [value.layout, value.shape, value.parts, read and attempt(value.to_dense)]
    elif isinstance(value, dict):
        parts = [part for entry in value.items() for part in entry]
    elif isinstance(value, list | tuple | set | frozenset):
        parts = value
    else:
        return hash((type(value), hex(value) if isinstance(value, int) else repr(value)))
    if id(value) not in seen and depth < DEEPEST:
        seen[id(value)] = (0, value)
        if isinstance(value, set | frozenset):
            # Members come in any order, so none may affect what another has seen.
            digests = sorted(digest(part, {}, max(depth + 1, DEEPEST - 5)) for part in parts)
        else:
            digests = [digest(part, seen, depth + 1) for part in parts]
        seen[id(value)] = (hash((type(value), *digests)), value)
    return seen.get(id(value), (0,))[0]


def attempt(call):
    try:
        return call()
    except pthrs.CheckpointError as error:
        return type(error)


def watched(call):
    """A call's result or class of error, and what it warned of on the way to a result."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", pthrs.CheckpointWarning)
        result = attempt(call)
    return result, [] if isinstance(result, type) else [str(one.message) for one in caught]


def require_same(what, one, other):
    if digest(one, {}) != digest(other, {}):
        raise AssertionError(f"{what} differ:\n{one!a:.3000}\n{other!a:.3000}")


def require_same_memory(source):
    """The least `max_memory` that opens a source is the same on both backends."""

    def refusal(backend, most):
        limits = dataclasses.replace(LIMITS, max_memory=most)
        return attempt(lambda: pthrs.open(source, backend=backend, limits=limits).close())

    if refusal("rust", MOST_MEMORY) is None:
        least = bisect.bisect(range(MOST_MEMORY), False, key=lambda n: refusal("rust", n) is None)
        assert refusal("python", least) is None, f"only Rust opens it with max_memory={least}"
        for most in {least - 1, least // 2} if least else ():
            found = [refusal(backend, most) for backend in BACKENDS]
            assert found == [pthrs.LimitError] * 2, f"{found} with max_memory={most} of {least}"


def run(target, mutator=None):
    warnings.simplefilter("error")
    warnings.simplefilter("ignore", pthrs.CheckpointWarning)
    atheris.Setup(sys.argv, target, **({"custom_mutator": mutator} if mutator else {}))
    with INSTRUMENTED():
        atheris.Fuzz()
