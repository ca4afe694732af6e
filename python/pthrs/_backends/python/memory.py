"""Mappings of files, and where arrays lie."""

from __future__ import annotations

import ctypes
import mmap
import os
import sys
import weakref

import numpy as np

from ..._base.dtypes import DTYPES, Array, component_width
from ..._base.errors import FAULTS
from ..._io.sources import Descriptor, Source
from ..._table.plan import Plan
from ..._table.vectors import padded, vector
from .record import content_start

# An axis of length 1 keeps its stride in a mapped view, unless that is this absurd.
_ABSURD_STRIDE = 1 << 40


class _Mapping:
    """As `mmap.mmap`, which before Python 3.13 keeps a descriptor for as long as it lives."""

    def __init__(self, descriptor: int, start: int, length: int, private: bool) -> None:
        libc = ctypes.CDLL(None, use_errno=True)
        libc.mmap.restype = ctypes.c_void_p
        size = ctypes.c_size_t(length)
        access = mmap.PROT_READ | mmap.PROT_WRITE if private else mmap.PROT_READ
        kind = mmap.MAP_PRIVATE if private else mmap.MAP_SHARED
        address = libc.mmap(None, size, access, kind, descriptor, ctypes.c_int64(start))
        if address == ctypes.c_void_p(-1).value:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        # Arrays may be used until the very end, so it is not unmapped at exit.
        weakref.finalize(self, libc.munmap, ctypes.c_void_p(address), size).atexit = False
        self.__array_interface__ = {
            "version": 3,
            "shape": (length,),
            "typestr": "|u1",
            "data": (address, not private),
        }


def map_file(descriptor: Descriptor, start: int, length: int, private: bool) -> Array:
    """Return bytes of a file: read-only, or copy-on-write if `private`."""
    # A mapping has to start on a page.
    skipped = start % mmap.ALLOCATIONGRANULARITY
    start -= skipped
    length += skipped
    # Where pointers have 32 bits, the C library's offsets may too.
    if os.name == "posix" and sys.maxsize > 1 << 32:
        return np.asarray(_Mapping(descriptor.number, start, length, private))[skipped:]
    access = mmap.ACCESS_COPY if private else mmap.ACCESS_READ
    mapping = mmap.mmap(descriptor.number, length, access=access, offset=start)
    return np.frombuffer(mapping, np.uint8, offset=skipped)


def layouts(arrays: list[Array]) -> Array:
    """Return a column for each array, as `Backend.layouts` describes."""
    shape, ndim = padded([array.shape for array in arrays], 1)
    strides, _ = padded([array.strides for array in arrays], 0)
    addresses = vector(map(_address, arrays))
    writable = vector([array.flags.writeable for array in arrays])
    return np.vstack([addresses, writable, ndim, shape, strides])


def _address(array: Array) -> int:
    address: int = array.__array_interface__["data"][0]
    return address


def map_views(
    plan: Plan, copies: Array, source: Source, mapping: Array, start: int, for_torch: bool, /
) -> list[Array | None]:
    """Return some copies as views of a mapping, as `Backend.map_views` describes."""
    codes = plan.outputs[0, plan.output[copies]].tolist()
    address = _address(mapping)
    arrays: list[Array | None] = [None] * len(copies)
    for at, view in enumerate(plan.copies.take(copies).views()):
        try:
            offset = content_start(source.read, view.record) - start + view.offset
        except FAULTS:
            continue
        width = DTYPES[view.dtype].width
        alignment = width if for_torch else component_width(view.dtype)
        if (address + offset) % alignment:
            continue
        strides = [
            stride * width if length > 1 or 0 <= stride < _ABSURD_STRIDE else 0
            for length, stride in zip(view.shape, view.strides, strict=True)
        ]
        arrays[at] = np.ndarray(view.shape, plan.dtypes[codes[at]], mapping, offset, strides)
    return arrays
