"""What every kind of URL leads to: files by path, and folders of them."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from operator import call
from typing import Any, TypeVar

from ..folders import Folder
from ..sources import Source
from .pool import MOST_REQUESTS, concurrent_map
from .urls import redacted

T = TypeVar("T")

# A folder's page, its config and the usual names of its weights are all asked for at once.
_MOST_QUESTIONS = 20


class Store:
    """One link of a URL. Subclasses give `open` and `names`, and are safe to call from threads."""

    url: str
    #: What the URL stands for there.
    path: str
    #: What tells its files from those at the same paths elsewhere, if paths do not.
    place = ""
    #: Whether calls from several threads run at once, and not in turn.
    concurrent = False
    #: Whether `names` gives all that there is. If not, `exists` finds the rest.
    listable = True
    #: Whether its paths are this machine's.
    local = False
    #: A function and the arguments that make it in another process.
    recipe: tuple[Any, ...]

    def reads_in_order(self) -> bool:
        """Return whether one thread is to read its files, as it must a ZIP's for their CRCs."""
        return not self.concurrent

    def __reduce__(self) -> tuple[Any, ...]:
        return self.recipe

    def open(self, path: str) -> Source:
        """Return a file. Raises `FileNotFoundError` or `IsADirectoryError` if it is none."""
        raise NotImplementedError

    def names(self, path: str) -> list[str]:
        """Return what is directly in a folder. Folders end in a slash."""
        raise NotImplementedError

    def exists(self, path: str) -> bool | None:
        """Return whether there is such a file, or `None` if the store refuses to say."""
        raise NotImplementedError

    def probe(self, path: str) -> Source | bool | None:
        """As `exists`, but it gives the file itself if that takes no further request."""
        return self.exists(path)

    def join(self, path: str, name: str) -> str:
        return (path and path.rstrip("/") + "/") + name

    def split(self, path: str) -> tuple[str, str]:
        """Return a path's folder and its last step."""
        parent, slash, name = path.rpartition("/")
        return parent or slash, name


class StoredFolder(Folder):
    """A folder in a store.

    Where the store cannot list it, its names are the links on its page and the files that are
    asked for and exist. What it learns is kept, since each question is a request. The files that
    may be `wanted_next` are asked for along with the page.
    """

    def __init__(self, store: Store, path: str, wanted_next: Sequence[str] = ()) -> None:
        self.listable = store.listable
        self._store = store
        self._path = path
        self._wanted_next = wanted_next
        #: The names on each subfolder's page.
        self._linked: dict[str, list[str]] = {}
        #: Whether each file that was asked for exists, or `None` if the store refused to say.
        self._exists: dict[str, bool | None] = {}
        #: The files that came with those answers, until they are opened.
        self._ready: dict[str, Source] = {}

    def open(self, name: str) -> Source:
        try:
            ready = self._ready.pop(name, None)
            return ready or self._store.open(self._store.join(self._path, name))
        except IsADirectoryError:
            raise FileNotFoundError(f"{redacted(self._store.url)}: {name!r} is a folder") from None

    def each(self, action: Callable[[str], T], names: Sequence[str]) -> Iterator[T]:
        return iter(concurrent_map(action, names, MOST_REQUESTS if self._store.concurrent else 1))

    def names(self, below: str = "") -> list[str]:
        if below:
            return self._store.names(self._store.join(self._path, below))
        return self.look("", ())

    def look(self, below: str, expected: Sequence[str]) -> list[str]:
        """As `names`, asking for each of the `expected` ones where there is no listing."""
        path = self._store.join(self._path, below)
        if self.listable:
            return sorted(set(self._store.names(path)))
        self._ask(below, expected)
        names = set(self._linked[below])
        names.update(name for name in expected if self._exists.get(below + name))
        if names:
            return sorted(names)
        advice = "the usual weight files here and gives no listing; "
        advice += "pass the URL of a file or an index"
        if any(self._exists[below + name] is None for name in expected):
            raise PermissionError(f"{redacted(path)}: the server refuses access to {advice}")
        raise FileNotFoundError(f"{redacted(path)}: the server has none of {advice}")

    def _ask(self, below: str, names: Sequence[str]) -> None:
        """Find out all at once what is not yet known of a subfolder's page and of these files."""
        questions = []
        if below not in self._linked:
            questions.append(partial(self._list, below))
            names = [*names, *self._wanted_next]
        linked = set(self._linked.get(below, ()))
        for name in dict.fromkeys(names):
            if name not in linked and below + name not in self._exists:
                questions.append(partial(self._probe, below + name))
        concurrent_map(call, questions, _MOST_QUESTIONS if self._store.concurrent else 1)

    def _list(self, below: str) -> None:
        self._linked[below] = self._store.names(self._store.join(self._path, below))

    def _probe(self, name: str) -> None:
        path = self._store.join(self._path, name)
        # An index or a config is small, and likely to be read.
        answer = self._store.probe(path) if name.endswith(".json") else self._store.exists(path)
        if isinstance(answer, Source):
            self._ready[name] = answer
            answer = True
        self._exists[name] = answer
