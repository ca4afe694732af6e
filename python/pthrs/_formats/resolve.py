"""The one step from what a caller passes as `source` to a file or a folder."""

import os
import re
import stat
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import IO, Any, NamedTuple, TypeAlias

from .._base.errors import NotACheckpointError, printable
from .._base.limits import Limits
from .._io.folders import Folder, LocalFolder, Span, absolute, is_index, split
from .._io.remote.urls import is_url, redacted
from .._io.sources import BufferSource, Source, from_file_object, from_path
from .._read.context import Context
from .file import Contents, examine

Location: TypeAlias = "str | os.PathLike[str] | bytes | bytearray | memoryview | IO[bytes]"


class Origin(NamedTuple):
    """Where on this machine a source lies."""

    #: Absolute. A file object may have none that is known.
    path: str | None
    #: Whether the caller gave the path itself, and not a URL or a file object.
    by_path: bool = False
    #: Whether the checkpoint is inside the archive at the path.
    in_archive: bool = False
    #: A file object's status, which tells its file whatever that is called.
    status: os.stat_result | None = None

    def is_at(self, path: str | os.PathLike[str]) -> bool:
        """Return whether a path names this same file or folder."""
        try:
            return os.path.samestat(self.status or os.stat(self.path or ""), os.stat(path))
        except (OSError, ValueError):
            return False


@dataclass(slots=True)
class Resolved:
    """What a source is: a file, a folder, or an archive, which is both."""

    file: Span | None = None
    #: The folder in which `member` and `Checkpoint.files` name things.
    root: Folder | None = None
    #: An archive is usually made from outside its folder. This is that folder's name in `root`.
    top: str = ""
    #: The index that the caller named, in which case the folder is its parent.
    index: str | None = None
    origin: Origin | None = None
    #: What the file holds, unless archives were not to be entered.
    contents: Contents | None = None

    @property
    def folder(self) -> Folder | None:
        """The folder that the source is, or that the archive was made of."""
        return self.root.subfolder(self.top) if self.root and self.top else self.root

    @property
    def is_archive(self) -> bool:
        return self.root is not None and self.root.is_archive

    def subfolder(self, member: str) -> Folder | None:
        """Return the subfolder that `member` names, or `None` if it names anything else."""
        if self.root is None or self.index is not None:
            return None
        path = self.root.plain_name(member)
        if not path:
            return None
        parent, name = split(path)
        with suppress(FileNotFoundError, NotADirectoryError, PermissionError):
            if self.root.listable:
                is_folder = f"{name}/" in self.root.names(parent)
            else:
                is_folder = bool(self.root.names(f"{path}/"))
            return self.root.subfolder(f"{path}/") if is_folder else None
        return None


def label(location: object) -> str:
    """Return a name for the source in messages, without a URL's credentials."""
    if isinstance(location, str) and is_url(location):
        return redacted(location)
    if isinstance(location, str | os.PathLike):
        return printable(os.fsdecode(location))
    name = getattr(location, "name", None)
    return label(name) if isinstance(name, str) else f"<{type(location).__name__}>"


def reference(location: object) -> str | None:
    """Return what another process would open to get the same source, if anything."""
    if is_url(location):
        return str(location)
    return absolute(os.fsdecode(location)) if isinstance(location, str | os.PathLike) else None


def origin_of(location: object) -> Origin | None:
    """Return where on this machine a source lies, if it does. Nothing is opened."""
    if isinstance(location, str) and is_url(location):
        return _origin_of_url(location)
    if isinstance(location, str | os.PathLike):
        return Origin(absolute(os.fsdecode(location)), by_path=True)
    return _origin_of_file_object(location)


def _origin_of_url(url: str) -> Origin | None:
    """Return the file or folder that a URL's last link names, if that is a local one."""
    from .._io.remote.chains import locate

    last_link = re.search(r"(?:^|::)((?:file|local)://.*)", url)
    if last_link is None:
        return None
    try:
        path = locate(last_link[1], {}, Limits()).path
    except (ImportError, OSError, ValueError):  # which opening it will report
        return None
    in_archive = re.search(r"(?:^|::)(zip|tar)(://|::|$)", url[: last_link.start()]) is not None
    return Origin(path, in_archive=in_archive)


def _origin_of_file_object(file: Any) -> Origin | None:
    try:
        origin = Origin(None, status=os.fstat(file.fileno()))
    except (AttributeError, OSError, TypeError, ValueError):
        return None
    name = getattr(file, "name", None)
    if isinstance(name, str | bytes | os.PathLike) and origin.is_at(os.fsdecode(name)):
        return origin._replace(path=absolute(os.fsdecode(name)))
    return origin


def resolve(
    context: Context,
    location: object,
    storage_options: Mapping[str, Any] | None = None,
    *,
    enter_archives: bool = True,
) -> Resolved:
    """Open a source as a file or a folder. The context adopts the file, and closes it.

    Args:
        enter_archives: Look at a file's content, and give a ZIP or TAR that is not itself a
            checkpoint as a folder too. Without this, nothing in the file is parsed.
    """
    if isinstance(location, str) and is_url(location):
        resolved = _resolve_url(context, location, storage_options or {})
    elif isinstance(location, str | os.PathLike):
        path = os.fsdecode(location)
        resolved = _resolve_path(context, path, Origin(absolute(path), by_path=True))
    else:
        resolved = _resolve_object(context, location)
    if resolved.file is None or not enter_archives:
        return resolved

    file = resolved.file
    origin = resolved.origin
    if 0 < file.source.size <= file.start:
        raise NotACheckpointError(
            "not a checkpoint: it is empty from its current position; call seek(0) first"
        )
    contents = examine(context, file.source, file.start, file.end)
    if contents.packed is None:
        return Resolved(file, origin=origin, contents=contents)
    return _enter_archive(context, file, contents, origin)


def _whole_file(context: Context, source: Source, origin: Origin | None) -> Resolved:
    return Resolved(Span(context.adopt(source), 0, source.size), origin=origin)


def _resolve_path(context: Context, path: str, origin: Origin | None) -> Resolved:
    if is_index(path) and not os.path.isdir(path):
        parent, index = os.path.split(path)
        return Resolved(root=LocalFolder(parent), index=index, origin=origin)
    status = os.stat(path)
    if stat.S_ISDIR(status.st_mode):
        return Resolved(root=LocalFolder(path), origin=origin)
    full_path = origin.path if origin and origin.path else absolute(path)
    return _whole_file(context, from_path(path, full_path, status), origin)


def _resolve_url(context: Context, url: str, storage_options: Mapping[str, Any]) -> Resolved:
    from .._io.remote.chains import locate

    store = locate(url, storage_options, context.limits)
    origin = _origin_of_url(url)
    if store.local:
        return _resolve_path(context, store.path, origin)
    from . import remote

    parent, name = store.split(store.path)
    if not name or is_index(name):
        folder = remote.folder_at(store, parent, context.variant)
        return Resolved(root=folder, index=name or None, origin=origin)
    found = remote.file_or_folder(store, context.variant, context.member)
    if isinstance(found, Folder):
        return Resolved(root=found, origin=origin)
    return _whole_file(context, found, origin)


def _resolve_object(context: Context, location: Any) -> Resolved:
    """Resolve bytes or a file object, whose checkpoint starts at its current position."""
    try:
        view = memoryview(location)
    except TypeError:
        if not hasattr(location, "read"):
            raise TypeError(
                "source must be a path, a URL, a bytes-like object or a binary file object, "
                f"not {type(location).__name__}"
            ) from None
    else:
        return _whole_file(context, BufferSource(view if view.c_contiguous else bytes(view)), None)
    source, start = from_file_object(location)
    file = Span(context.adopt(source), min(start, source.size), source.size)
    return Resolved(file, origin=_origin_of_file_object(location))


def _enter_archive(
    context: Context, file: Span, contents: Contents, origin: Origin | None
) -> Resolved:
    from . import weight_names
    from .archive import ArchiveFolder
    from .inventory import Inventory

    packed = contents.packed
    assert packed is not None
    root = ArchiveFolder(context, packed.records)
    if packed.as_checkpoint is not None:
        # It may be a torch ZIP that was zipped again, or a model's folder with a stray `data.pkl`.
        candidates = Inventory(root).search().candidates
        only_records = all(weights.kind == "unzipped" for weights in candidates)
        if only_records and (checkpoint := packed.as_checkpoint()):
            return Resolved(file, origin=origin, contents=checkpoint)

    names = [name for name in root.names() if not weight_names.is_hidden(name)]
    top = names[0] if len(names) == 1 and names[0].endswith("/") else ""
    origin = origin._replace(in_archive=True) if origin else None
    return Resolved(file, root, top, origin=origin, contents=contents)
