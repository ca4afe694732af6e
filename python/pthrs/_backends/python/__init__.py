"""The backend in plain Python and NumPy. Its modules mirror those of the Rust crate."""

from __future__ import annotations

import mmap
import sys
from collections.abc import Sequence
from zlib import crc32

import numpy as np
from numpy import empty

from ..._base.dtypes import Array
from ..._io.sources import Source
from ..._model.records import Record
from . import tar, zip
from .container import Archive
from .engine import execute
from .legacy import parse_stream
from .record import locate

__all__ = [
    "NAME",
    "archive",
    "crc32",
    "empty",
    "execute",
    "locate",
    "map_file",
    "parse_stream",
    "simd",
    "tar_archive",
    "zip_archive",
]

NAME = "python"


def simd() -> str:
    return "none"


def zip_archive(source: Source, start: int, end: int) -> Archive:
    return Archive(zip.list_records(source, start, end))


def tar_archive(source: Source, start: int, end: int) -> Archive:
    return Archive(tar.list_records(source, start, end))


def archive(records: Sequence[Record]) -> Archive:
    return Archive(records)


def map_file(descriptor: int, start: int, length: int, private: bool) -> Array:
    skipped = start % mmap.ALLOCATIONGRANULARITY
    access = mmap.ACCESS_COPY if private else mmap.ACCESS_READ
    untracked = (
        {"trackfd": False} if sys.version_info >= (3, 13) and sys.platform != "win32" else {}
    )
    mapping = mmap.mmap(
        descriptor, skipped + length, access=access, offset=start - skipped, **untracked
    )
    return np.frombuffer(mapping, np.uint8, offset=skipped)
