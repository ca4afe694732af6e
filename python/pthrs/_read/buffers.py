"""Checking the buffers that a caller passes as `out`."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from .._base.dtypes import DTYPES, Array, result_dtype
from .._base.errors import quote
from .._model.records import Shape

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


class _Span(NamedTuple):
    """Addresses, or their remainders, between which all of a buffer lies."""

    low: int
    high: int
    name: str
    array: Array


def check_disjoint(buffers: Iterable[tuple[str, Array]]) -> None:
    """Refuse buffers that overlap, since threads would fill them in no certain order."""
    spans = [_span(name, array) for name, array in buffers if array.size]
    for cluster in _clusters(spans):
        for one, other in _meeting(_folded(cluster)):
            if not np.shares_memory(one.array, other.array):
                continue
            problem = f"out for {quote(one.name)} overlaps out for {quote(other.name)}"
            if placement(one.array) == placement(other.array):
                problem += "; the checkpoint does not tie them, so leave one out"
            raise ValueError(problem)


def _steps(array: Array) -> list[tuple[int, int]]:
    """The stride of each axis that has any, and how many times it is taken."""
    return [(s, n - 1) for n, s in zip(array.shape, array.strides, strict=True) if n > 1]


def _span(name: str, array: Array, period: int = 0) -> _Span:
    """Given a period, the span of the addresses' remainders, which may run past its end."""
    moves = [s * count for s, count in _steps(array) if not period or s % period]
    low = placement(array)[0] + sum(move for move in moves if move < 0)
    low = low % period if period else low
    return _Span(low, low + sum(map(abs, moves)) + array.itemsize, name, array)


def _clusters(spans: list[_Span]) -> Iterator[list[_Span]]:
    """The groups of several spans that are joined by overlaps."""
    cluster: list[_Span] = []
    high = 0
    for span in sorted(spans, key=lambda span: span.low):
        if span.low >= high:
            if len(cluster) > 1:
                yield cluster
            cluster = []
        cluster.append(span)
        high = max(high, span.high)
    if len(cluster) > 1:
        yield cluster


def _folded(cluster: list[_Span]) -> list[_Span]:
    """Columns of one fused buffer all span one another, but lie apart within a row."""
    longest = (max((abs(s) for s, _ in _steps(span.array)), default=0) for span in cluster)
    period = math.gcd(*longest)
    spans = [_span(span.name, span.array, period) for span in cluster]
    if not period or any(span.high - span.low > period for span in spans):
        return cluster
    wrapped = [span for span in spans if span.high > period]
    return spans + [span._replace(low=0, high=span.high - period) for span in wrapped]


def _meeting(spans: list[_Span]) -> Iterator[tuple[_Span, _Span]]:
    spans = sorted(spans, key=lambda span: span.low)
    for at, span in enumerate(spans):
        for later in range(at + 1, len(spans)):
            if spans[later].low >= span.high:
                break
            yield span, spans[later]
