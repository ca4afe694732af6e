"""An Atheris target: the two backends give the same result, or the same class of error."""

import functools
import sys
import warnings

import atheris
import mutations
import numpy as np

# This applies while fuzzing too, since pthrs imports most of its modules on first use.
INSTRUMENTED = functools.partial(atheris.instrument_imports, include=["pthrs"])
with INSTRUMENTED():
    import pthrs

LIMITS = pthrs.Limits(max_bytes=1 << 20, max_objects=20_000, max_tensors=500, max_depth=50)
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
        python, rust = (
            attempt(functools.partial(call, data, backend=backend, limits=LIMITS))
            for backend in ("python", "rust")
        )
        if digest(python, {}) != digest(rust, {}):
            raise AssertionError(f"{call} gave\n{python!a:.2000}\nbut Rust gave\n{rust!a:.2000}")


if __name__ == "__main__":
    warnings.simplefilter("error")
    warnings.simplefilter("ignore", pthrs.CheckpointWarning)
    atheris.Setup(sys.argv, compare, custom_mutator=mutations.mutate)
    with INSTRUMENTED():
        atheris.Fuzz()
