"""From a URL to a file or a folder, and finding a folder's files where its server lists none."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import TypeVar

from .._base.errors import NotACheckpointError
from .._io import magic
from .._io.folders import Folder, split
from .._io.remote.store import Store, StoredFolder
from .._io.sources import Source
from . import dcp, weight_names
from .inventory import Inventory, configured_weights
from .ranks import names as rank_names
from .weight_names import CONFIG
from .weight_sets import preferred, sets_in

T = TypeVar("T")

#: What to ask for first where a folder cannot be listed.
USUAL_NAMES = [*weight_names.usual_names(), dcp.METADATA, dcp.rank_metadata(0)]
_USUAL_VARIANT = "fp16"


def folder_at(store: Store, path: str, variant: str | None) -> Folder:
    """Return the folder at a path in a store. `variant` is the one that the caller asked for."""
    folder = StoredFolder(store, path, wanted_next=[CONFIG])
    return folder if store.listable else UnlistedFolder(folder, variant)


def file_or_folder(store: Store, variant: str | None, member: str | None) -> Source | Folder:
    """Return what a URL names that does not end in a slash."""
    folder = folder_at(store, store.path, variant)
    # Over HTTP, a folder asked for without its slash is not found, refused, or a page of links.
    try:
        source = store.open(store.path)
    except IsADirectoryError:
        return folder
    except (FileNotFoundError, PermissionError):
        if not store.listable and _shows_weights(folder, member):
            return folder
        raise
    if not store.listable:
        head = source.read(0, min(source.size, magic.SNIFF_BYTES))
        is_page = not head or (magic.is_web_page(head) and not magic.is_safetensors(head))
        if is_page and _shows_weights(folder, member):
            source.close()
            return folder
    return source


def _shows_weights(folder: Folder, member: str | None) -> bool:
    """Return whether a URL is a folder's. Any page has links, so only finding weights shows it."""
    inventory = Inventory(folder)
    try:
        if member is not None and _has_member(inventory, member):
            return True
        return bool(inventory.sets_by_name("") or inventory.search().candidates)
    except (ConnectionError, TimeoutError):
        raise
    except (OSError, NotACheckpointError):
        return False


def _has_member(inventory: Inventory, member: str) -> bool:
    path = inventory.folder.plain_name(member)
    if path is None:
        return False
    subfolder, name = split(path)
    # A pattern for ranks' files matches at least rank 0's.
    if inventory.present(subfolder, [name, name.replace("*", "0")]):
        return True
    return bool(inventory.names(f"{path}/"))


class UnlistedFolder(Folder):
    """A folder over HTTP. Its names are the links on its page, and the usual names that exist."""

    listable = False

    def __init__(self, stored: Folder, variant: str | None) -> None:
        self._stored = stored
        self._variant = variant
        self._names: dict[str, list[str]] = {}

    def open(self, name: str) -> Source:
        return self._stored.open(name)

    def each(self, action: Callable[[str], T], names: Sequence[str]) -> Iterator[T]:
        return self._stored.each(action, names)

    def look(self, below: str, expected: Sequence[str]) -> list[str]:
        return self._stored.look(below, expected)

    def names(self, below: str = "") -> list[str]:
        if below not in self._names:
            parent, name = split(below)
            # A server that links to a subfolder has a page for it too.
            is_linked = name in self._names.get(parent, ())
            self._names[below] = self._stored.names(below) if is_linked else self._guess(below)
        return self._names[below]

    def _guess(self, subfolder: str) -> list[str]:
        """Ask for the likeliest names, and for others only while those show no weights."""
        of_variant = weight_names.usual_names(self._variant or _USUAL_VARIANT)
        batches = [of_variant, USUAL_NAMES] if self._variant else [USUAL_NAMES, of_variant]
        found: set[str] = set()
        failure: OSError | None = None
        for batch in batches:
            try:
                found.update(self.look(subfolder, batch))
            except (FileNotFoundError, PermissionError) as error:
                failure = error
            if found.issuperset(batch):
                raise NotACheckpointError(
                    "not a checkpoint: its server answers for every name, so no folder's files can "
                    "be found there; check the URL and login, or pass the URL of a file or an index"
                )
            found.update(self._configured(subfolder))
            if preferred(sets_in(list(found)), self._variant):
                break
        else:
            found.update(rank_names.probed(self, subfolder, sorted(found)))

        if dcp.rank_metadata(0) in found:
            found.update(rank_names.series(self, subfolder, f"__*{dcp.METADATA}"))
        if failure and not found:
            raise failure
        return sorted(found)

    def _configured(self, subfolder: str) -> list[str]:
        """Return the config and the weights that it names, if it does and they are there."""
        with suppress(FileNotFoundError, PermissionError):
            if CONFIG in self.look(subfolder, [CONFIG]):
                name = configured_weights(self, subfolder)
                if name and self.plain_name(name) and name in self.look(subfolder, [name]):
                    return [CONFIG, name]
        return []
