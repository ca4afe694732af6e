"""A TAR's members as `tarfile` sees them, since torch and other loaders read through that."""

import posixpath
import tarfile
from collections.abc import Iterator
from typing import Any

from ..._base.errors import CorruptCheckpointError, LimitError
from .spans import Span, Work, spooled

_BLOCK = tarfile.BLOCKSIZE


class _Metered:
    """A file whose reads are charged, which bounds `tarfile`'s loops and its backtracking."""

    def __init__(self, span: Span, work: Work) -> None:
        self._span, self._work, self._at = span, work, 0
        self.parsing = True

    def tell(self) -> int:
        return self._at

    def seek(self, position: int) -> None:
        self._at = position

    def read(self, length: int) -> bytes:
        if length < 0 or self._at < 0:
            raise tarfile.ReadError("a size is negative")
        length = max(0, min(length, self._span.size - self._at))
        self._work.step(32 + (length * length >> 11 if self.parsing else 0))
        self._at += length
        return self._span.read(self._span.start + self._at - length, length)


def starts_one(head: bytes) -> bool:
    try:
        tarfile.TarInfo.frombuf(head[:_BLOCK], "utf-8", "replace")
    except tarfile.HeaderError:
        return False
    return True


def _leads_out(member: tarfile.TarInfo) -> bool:
    if not (member.issym() or member.islnk()):
        return False
    # A hard link's target is named from the top of the archive.
    start = posixpath.dirname(member.name) if member.issym() else ""
    target = posixpath.normpath(posixpath.join(start, member.linkname))
    return target.partition("/")[0] in ("", "..")


class Members:
    """Each file's name and content, up to any damage. After iterating, `end` is where it ended."""

    def __init__(self, span: Span, work: Work) -> None:
        self._span, self._work, self.end = span, work, span.end
        #: The names of the links that lead out of the archive.
        self.links_out: list[str] = []

    def __iter__(self) -> Iterator[tuple[str, Span]]:
        try:
            yield from self._members()
        except (LimitError, OSError, MemoryError):
            raise
        except Exception as error:  # On hostile headers it raises all kinds.
            how = "truncated" if "end of data" in str(error) else f"damaged ({error})"
            raise CorruptCheckpointError(f"the TAR is {how}") from None

    def _members(self) -> Iterator[tuple[str, Span]]:
        span, file = self._span, _Metered(self._span, self._work)
        archive: Any = tarfile.TarFile(fileobj=file)  # type: ignore[arg-type]
        while (member := archive.next()) is not None:
            archive.members.clear()
            self._work.step(len(archive.pax_headers))
            if _leads_out(member):
                self.links_out.append(member.name)
            if member.issparse():
                file.parsing, reader = False, archive.extractfile(member)
                content = spooled(iter(lambda: reader.read(1 << 20), b""), self._work)  # noqa: B023
                file.parsing = True
                yield member.name, content
            elif member.size >= 0 and (
                member.isreg() or member.type not in tarfile.SUPPORTED_TYPES
            ):
                start = span.start + member.offset_data
                yield member.name, span.part(start, start + member.size)
        end = span.start + archive.offset
        if (block := span.read(end, _BLOCK)) != bytes(_BLOCK):
            raise tarfile.ReadError("a bad header" if len(block) == _BLOCK else "end of data")
        self.end = span.part(end).without_padding(self._work).start
