"""Mappings of files, and where arrays lie."""

from __future__ import annotations

import ctypes
import mmap
import os
import sys
import weakref

import numpy as np

from ..._base.dtypes import Array
from ..._io.sources import Descriptor
from ..._model.vectors import padded, vector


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
