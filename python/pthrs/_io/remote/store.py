"""What every kind of URL leads to: files by path, and folders of them."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from ..folders import Folder
from ..sources import Source
from .source import MOST_REQUESTS
from .urls import redacted

T = TypeVar("T")


class Store:
    """One link of a URL. Subclasses give `open` and `names`, and are safe to call from threads."""

    url: str
    #: What the URL stands for there.
    path: str
    #: What tells its files from those at the same paths elsewhere, if paths do not.
    place = ""
    #: Whether calls from several threads run side by side, and not in turn.
    concurrent = False
    #: Whether `names` gives all that there is. If not, `exists` finds the rest.
    listable = True
    #: Whether its paths are this machine's.
    local = False
    #: A function and the arguments that make it in another process.
    recipe: tuple[Any, ...]

    def __reduce__(self) -> tuple[Any, ...]:
        return self.recipe

    def open(self, path: str) -> Source:
        """A file's bytes. Raises `FileNotFoundError` or `IsADirectoryError` if it is none."""
        raise NotImplementedError

    def names(self, path: str) -> list[str]:
        """What is directly in a folder. Folders end in a slash."""
        raise NotImplementedError

    def exists(self, path: str) -> bool | None:
        """Whether there is such a file, or `None` if the store refuses to say."""
        raise NotImplementedError

    def join(self, path: str, name: str) -> str:
        return (path and path.rstrip("/") + "/") + name

    def split(self, path: str) -> tuple[str, str]:
        """A path's folder and its last step."""
        parent, slash, name = path.rpartition("/")
        return parent or slash, name

    def each(self, action: Callable[[str], T], names: Sequence[str]) -> list[T]:
        if not self.concurrent:
            return list(map(action, names))
        pool = ThreadPoolExecutor(MOST_REQUESTS, "pthrs-open")
        try:
            return list(pool.map(action, names))
        finally:
            pool.shutdown(cancel_futures=True)


class StoredFolder(Folder):
    """A folder in a store.

    Where that cannot list it, it asks for the `usual` names and for the `numbered` ones.
    """

    def __init__(
        self, store: Store, path: str, usual: Sequence[str], numbered: Callable[[int], str]
    ) -> None:
        self._store, self._path, self._usual, self._numbered = store, path, usual, numbered
        self.listable = store.listable

    def open(self, name: str) -> Source:
        try:
            return self._store.open(self._store.join(self._path, name))
        except IsADirectoryError:
            raise FileNotFoundError(f"{redacted(self._store.url)}: {name!r} is a folder") from None

    def find_all(self, names: Sequence[str]) -> Iterator[Source | None]:
        return iter(self._store.each(self.find, names))

    def names(self, below: str = "") -> list[str]:
        if below:
            return self._store.names(self._store.join(self._path, below))
        return self.look("", self._usual)

    def look(self, below: str, expected: Sequence[str]) -> list[str]:
        """As `names`, asking for each of the `expected` ones where there is no listing."""
        path = self._store.join(self._path, below)
        names = set(self._store.names(path))
        if self.listable:
            return sorted(names)
        refusals = self._probe(path, [name for name in expected if name not in names], names)
        rank = 0
        while self._numbered(rank) in names:
            rank += 1
            if self._numbered(rank) not in names:
                self._probe(path, [self._numbered(rank)], names)
        if not names:
            raise (PermissionError if refusals else FileNotFoundError)(
                f"{redacted(path)}: the server "
                f"{'refuses access to' if refusals else 'has none of'} the usual weight files "
                "here and gives no listing; pass the URL of a file or an index"
            )
        return sorted(names)

    def _probe(self, path: str, wanted: Sequence[str], found: set[str]) -> bool:
        """Add the files that exist. Returns whether any was refused."""
        store = self._store
        answers = store.each(store.exists, [store.join(path, name) for name in wanted])
        found.update(name for name, exists in zip(wanted, answers, strict=True) if exists)
        return None in answers
