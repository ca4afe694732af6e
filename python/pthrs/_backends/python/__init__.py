"""The backend in plain Python and NumPy. Its modules mirror those of the Rust crate."""

from __future__ import annotations

from zlib import crc32

from numpy import empty

from ..._base.errors import UnsupportedError
from ..._base.limits import Parsing
from ..._io import tar
from ..._io.sources import Source
from ..._table.columns import Tensors
from ..._table.records import Record, bare_record
from . import zip
from .container import Archive
from .engine import execute, read_tensor
from .legacy import legacy_end, parse_stream
from .memory import layouts, map_file, map_views
from .record import chunks
from .record import content_start as _content_start
from .safetensors import parse_safetensors
from .slices import boxes

__all__ = [
    "NAME",
    "archive",
    "boxes",
    "chunks",
    "content_start",
    "crc32",
    "empty",
    "execute",
    "layouts",
    "legacy_end",
    "map_file",
    "map_views",
    "parse_safetensors",
    "parse_stream",
    "read_tensor",
    "simd",
    "tar_archive",
    "zip_archive",
]

NAME = "python"


def simd() -> str:
    return "none"


def zip_archive(source: Source, start: int, end: int, parsing: Parsing) -> Archive:
    return Archive(zip.list_records(source, start, end, parsing.memory))


def tar_archive(source: Source, start: int, end: int, parsing: Parsing) -> Archive:
    records = []
    for member in tar.members(source, start, end, parsing.memory):
        if member.is_link() or member.is_sparse():
            raise UnsupportedError("the TAR has links or sparse members")
        if member.is_file():
            records.append(bare_record(source, member.name, member.start, member.size))
    return Archive(records)


def archive(records: Tensors) -> Archive:
    return Archive(records.records())


def content_start(record: Record) -> int:
    return _content_start(record.source.read, record)
