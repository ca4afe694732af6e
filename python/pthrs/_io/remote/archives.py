"""The members of a ZIP or TAR, as `zip://…::` and `tar://…::` name them."""

import struct
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, suppress
from functools import partial
from typing import Any, NamedTuple

from ..._base.errors import CorruptCheckpointError
from ..._base.limits import Budget, Limits, byte_limit
from ..sources import Source, cut_short, spool
from .filesystems import FileSystem, PerProcess, chunks_of, fsspec
from .source import Chunks, RemoteSource, SourceFile, chunks_between
from .store import Store

# A ZIP's local header, which ends in the lengths of the name and the extra field that follow it.
_LOCAL_HEADER = struct.Struct("<26xHH")


class _Opened(NamedTuple):
    """An archive as it is stored, the same uncompressed, and how much may be inflated."""

    stored: Source
    plain: Source
    budget: Budget


class Archive(FileSystem):
    """fsspec finds the members. One stored as it is is read in place, and any other inflated once.

    Through fsspec's own files, each range could cost all the bytes before it.
    """

    def __init__(
        self, url: str, link: str, outer: Store, options: Mapping[str, Any], limits: Limits
    ) -> None:
        self._protocol, _, path = link.partition("://")
        self.url = url
        self.path = path.strip("/")
        self._is_object_store = False
        self.place = f"{self._protocol}::{outer.place}{outer.path}"
        self._outer = outer
        self._options = dict(options)
        self._limits = limits
        self._compression = self._options.pop("compression", None)
        self._opened: _Opened | None = None
        self.system = PerProcess(url, self._connect)

    def _sources(self) -> _Opened:
        """Return the archive, opening it on first use."""
        if self._opened is None:
            stored = plain = self._outer.open(self._outer.path)
            budget = Budget("max_bytes", byte_limit(self._limits, stored.size), "the inflated data")
            inferred = fsspec().utils.infer_compression(self._outer.split(self._outer.path)[1])
            if self._protocol == "tar" and (method := self._compression or inferred):
                with fsspec().compression.compr[method](SourceFile(stored), mode="rb") as file:
                    plain = spool(_charged(chunks_of(file), budget))
                stored.check_unchanged()
            self._opened = _Opened(stored, plain, budget)
        return self._opened

    def _connect(self) -> Any:
        file = SourceFile(self._sources().plain)
        return fsspec().filesystem(self._protocol, fo=file, **self._options)

    def _file(self, path: str, info: Mapping[str, Any]) -> Source:
        return self.call(partial(self._member, path, info))

    def _member(self, path: str, info: Mapping[str, Any], system: Any) -> Source:
        stored, plain, budget = self._sources()
        # Opening it checks its header, and that it is not encrypted.
        with system.open(path, "rb") as file:
            if (span := self._span(path, info, system)) is not None:
                source: Source = _Member(plain, span, info.get("CRC", 0))
            else:
                source = spool(_charged(chunks_of(file), budget))
        stored.check_unchanged()
        source.version = stored.size, stored.version
        return source

    def _span(self, path: str, info: Mapping[str, Any], system: Any) -> range | None:
        """Return where a member's bytes lie, if they lie as they are."""
        if self._protocol == "tar":
            with suppress(KeyError):
                member = system.tar.getmember(path)
                if member.isreg() and not member.issparse():
                    return range(member.offset_data, member.offset_data + member.size)
        elif info["compress_type"] == 0 and info["compress_size"] == info["size"]:
            header = self._sources().plain.read(info["header_offset"], _LOCAL_HEADER.size)
            start = info["header_offset"] + len(header) + sum(_LOCAL_HEADER.unpack(header))
            return range(start, start + info["size"])
        return None


def _charged(chunks: Iterable[bytes], budget: Budget) -> Iterator[bytes]:
    for chunk in chunks:
        budget.spend(len(chunk))
        yield chunk


class _Member(RemoteSource):
    """A range of an archive. If it has a CRC, reading all of it in order checks that."""

    def __init__(self, archive: Source, span: range, crc: int) -> None:
        if span.stop > archive.size:
            raise cut_short(span.stop)
        super().__init__(len(span), None)
        self._archive = archive
        self._start = span.start
        self._crc = crc
        self.tuning = self.tuning._replace(serial=bool(crc) or archive.tuning.serial)
        #: How far it has been read without a gap, and the CRC up to there.
        self._summed = 0, 0

    def _fetch(self, start: int, end: int) -> Chunks:
        chunks = chunks_between(self._archive, self._start + start, self._start + end)
        with closing(chunks):
            for chunk in chunks:
                reached, crc = self._summed
                if self._crc and start <= reached < start + len(chunk):
                    self._summed = start + len(chunk), zlib.crc32(chunk[reached - start :], crc)
                start += len(chunk)
                yield chunk

    def _revalidate(self) -> None:
        self._archive.check_unchanged()
        reached, crc = self._summed
        if reached == self.size and crc != self._crc:
            raise CorruptCheckpointError(
                "it fails its CRC in the ZIP that holds it; download or copy that again"
            )
