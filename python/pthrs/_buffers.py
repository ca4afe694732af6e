"""Checking the buffers that a caller passes as `out`."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from ._dtypes import DTYPES, Array, result_dtype
from ._errors import quote
from ._records import Shape

_RANK = {"bool": 0, "integer": 0, "bits": 0, "float": 1, "quantized": 1, "complex": 2}


class Buffer(NamedTuple):
    """A caller's memory as an array, and the dtype that it holds."""

    array: Array
    dtype: str


def as_buffer(out: Any) -> Buffer:
    """A NumPy array, or any other object with a writable buffer."""
    try:
        array = out if isinstance(out, np.ndarray) else np.asarray(memoryview(out))
    except TypeError:
        raise TypeError(f"out must be a writable array, not {type(out).__name__}") from None
    return Buffer(np.asarray(array), array.dtype.name)


def buffer_target(name: str, buffer: Buffer, shape: Shape, stored: str, wanted: str | None) -> str:
    """The dtype to convert a tensor to, so that it fills this buffer."""
    array, dtype = buffer
    what = f"out for {quote(name)}"
    if array.shape != shape:
        raise ValueError(f"{what} has shape {array.shape}, but the result has shape {shape}")
    if not array.flags.writeable:
        raise ValueError(f"{what} is read-only")
    if _overlaps_itself(array):
        raise ValueError(f"{what} has elements that share memory")
    if dtype not in DTYPES or not array.dtype.isnative:
        raise TypeError(f"{what} has dtype {array.dtype}, which no tensor can be read as")
    if wanted == "stored" or DTYPES[stored].kind == "bits":
        target = result_dtype(stored, "stored", "floats")
        if dtype != target and dtype != f"uint{8 * DTYPES[target].width}":
            raise TypeError(f"{what} has dtype {dtype}, which cannot hold the bits of {stored}")
        return target
    producible = DTYPES[dtype].carrier == dtype or dtype in ("bfloat16", stored)
    if not producible or _RANK[DTYPES[dtype].kind] < _RANK[DTYPES[stored].kind]:
        raise TypeError(
            f"{what} has dtype {dtype}, which {stored} cannot be converted to; "
            "pass dtype='stored' to receive the bits"
        )
    return dtype


def _overlaps_itself(array: Array) -> bool:
    axes = sorted((abs(s), n) for n, s in zip(array.shape, array.strides, strict=True) if n > 1)
    covered = array.itemsize
    for stride, length in axes if array.size else ():
        if stride < covered:
            return True
        covered += stride * (length - 1)
    return False


def placement(array: Array) -> tuple[int, Shape, Shape]:
    """Equal for two arrays over exactly the same memory."""
    return array.__array_interface__["data"][0], array.shape, array.strides


def check_disjoint(buffers: Iterable[tuple[str, Array]]) -> None:
    """Refuse buffers that overlap, since threads would fill them in no certain order."""
    spans = []
    for name, array in buffers:
        if array.size:
            start, shape, strides = placement(array)
            steps = [(n - 1) * s for n, s in zip(shape, strides, strict=True)]
            low = start + sum(step for step in steps if step < 0)
            spans.append((low, low + sum(map(abs, steps)) + array.itemsize, name, array))
    spans.sort(key=lambda span: span[0])
    for at, (_, high, name, array) in enumerate(spans):
        for later in range(at + 1, len(spans)):
            if spans[later][0] >= high:
                break
            if np.shares_memory(array, spans[later][3]):
                raise ValueError(f"out for {quote(name)} overlaps out for {quote(spans[later][2])}")
