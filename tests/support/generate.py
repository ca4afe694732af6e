"""Seeded random shapes, views and structures, with the names that the rules give."""

import os


def seeds(default):
    """The seeds to try. `PTHRS_TEST_CASES` sets how many."""
    return range(int(os.environ.get("PTHRS_TEST_CASES", default)))


def layout(rng, length):
    """An offset, a shape and strides that lie within a storage of this many elements."""
    while True:
        shape = [
            rng.choice([0, 1, 1, 2, 2, 3, 3, 4, 5, 7, 17, 70]) for _ in range(rng.randint(0, 4))
        ]
        strides, step, style = [0] * len(shape), 1, rng.choice(["dense", "permuted", "gaps", "any"])
        axes = list(reversed(range(len(shape))))
        if style != "dense":
            rng.shuffle(axes)
        for axis in axes:
            step *= rng.randint(1, 2) if style == "gaps" else 1
            strides[axis] = rng.randint(0, 9) if style == "any" else step
            step *= max(shape[axis], 1)
        reach = 1 + sum(max(n - 1, 0) * stride for n, stride in zip(shape, strides, strict=True))
        if reach <= length and (style != "any" or step <= 20_000):
            return rng.choice([0, rng.randint(0, length - reach)]), shape, strides


def structure(rng, leaf, wrappers, depth=3):
    """Nested containers, and `(steps, expected)` for each tensor in them.

    `leaf()` gives a tensor and what to expect of it; `wrappers` make mappings out of a dict.
    """
    if not depth or rng.random() < 0.2:
        if rng.random() < 0.15:
            return rng.choice([None, 7, -(2**70), 0.5, "text", b"\xff", {1}]), []
        tensor, expected = leaf()
        return tensor, [((), expected)]
    wrap = rng.choice([list, tuple, dict, *wrappers])
    count, keys = rng.randint(0, 4), ["weight", "bias", "é模", "a b", "x.y"]
    if wrap in (list, tuple):
        keys = range(count)
    else:
        keys = rng.sample([*keys, 3, -1, None, 2.5] if wrap is dict else keys, count)
    children = {key: structure(rng, leaf, wrappers, depth - 1) for key in keys}
    values = {key: value for key, (value, _) in children.items()}
    found = [((str(key), *steps), x) for key, (_, below) in children.items() for steps, x in below]
    return wrap(values.values() if wrap in (list, tuple) else values), found


def by_name(found):
    return {".".join(steps) or "tensor": expected for steps, expected in found}
