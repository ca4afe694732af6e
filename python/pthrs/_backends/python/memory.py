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


class _Mapping:
    """As `mmap.mmap`, which before Python 3.13 keeps a descriptor for as long as it lives."""

    def __init__(self, descriptor: int, start: int, length: int, private: bool) -> None:
        libc, size = ctypes.CDLL(None, use_errno=True), ctypes.c_size_t(length)
        libc.mmap.restype = ctypes.c_void_p
        access = mmap.PROT_READ | mmap.PROT_WRITE * private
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
    skipped = start % mmap.ALLOCATIONGRANULARITY
    start, length = start - skipped, length + skipped
    # Where pointers have 32 bits, the C library's offsets may too.
    if os.name == "posix" and sys.maxsize > 1 << 32:
        return np.asarray(_Mapping(descriptor.number, start, length, private))[skipped:]
    access = mmap.ACCESS_COPY if private else mmap.ACCESS_READ
    mapping = mmap.mmap(descriptor.number, length, access=access, offset=start)
    return np.frombuffer(mapping, np.uint8, offset=skipped)


def layouts(arrays: list[Array]) -> Array:
    shape, ndim = padded([array.shape for array in arrays], 1)
    strides, _ = padded([array.strides for array in arrays], 0)
    addresses = vector([array.__array_interface__["data"][0] for array in arrays])
    return np.vstack([addresses, vector([a.flags.writeable for a in arrays]), ndim, shape, strides])


def map_views(
    plan: Plan, copies: Array, source: Source, mapping: Array, start: int, whole: bool, /
) -> list[Array | None]:
    own, address = plan.copies.take(copies), mapping.__array_interface__["data"][0]
    views: list[Array | None] = [None] * len(own)
    for at, code in enumerate(plan.outputs[0, plan.output[copies]].tolist()):
        view = own.tensor(at).view
        assert view is not None
        try:
            offset = content_start(source.read, view.record) - start + view.offset
        except FAULTS:
            continue
        width = DTYPES[view.dtype].width
        # An axis of length 1 keeps its stride too, unless that is absurd.
        axes = zip(view.shape, view.strides, strict=True)
        strides = [s * width if n > 1 or 0 <= s < 1 << 40 else 0 for n, s in axes]
        if not (address + offset) % (width if whole else component_width(view.dtype)):
            views[at] = np.ndarray(view.shape, plan.dtypes[code], mapping, offset, strides)
    return views
