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
    #: Whether calls from several threads run side by side, and not in turn.
    concurrent = False
    #: Whether `names` gives all that there is. If not, `exists` finds the rest.
    listable = True
    #: Whether its paths are this machine's.
    local = False
    #: A function and the arguments that make it in another process.
    recipe: tuple[Any, ...]

    def reads_in_order(self) -> bool:
        """Whether one thread is to read its files, as it must a ZIP's to check their CRCs."""
        return not self.concurrent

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

    def probe(self, path: str) -> Source | bool | None:
        """As `exists`, but it gives the file itself if that takes no further request."""
        return self.exists(path)

    def join(self, path: str, name: str) -> str:
        return (path and path.rstrip("/") + "/") + name

    def split(self, path: str) -> tuple[str, str]:
        """A path's folder and its last step."""
        parent, slash, name = path.rpartition("/")
        return parent or slash, name


class StoredFolder(Folder):
    """A folder in a store.

    Where that cannot list it, it asks for the `usual` names and for the `numbered` ones. What
    it learns is kept, since each question is a request. Those that may be `wanted_next` are asked
    for along with the first.
    """

    def __init__(
        self,
        store: Store,
        path: str,
        usual: Sequence[str],
        numbered: Callable[[int], str],
        wanted_next: Sequence[str] = (),
    ) -> None:
        self._store, self._path, self._usual, self._numbered = store, path, usual, numbered
        self.listable, self._wanted_next = store.listable, wanted_next
        #: The names on each subfolder's page, and whether each file that was asked for exists.
        self._linked: dict[str, list[str]] = {}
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
        return self.look("", self._usual)

    def look(self, below: str, expected: Sequence[str]) -> list[str]:
        """As `names`, asking for each of the `expected` ones where there is no listing."""
        path = self._store.join(self._path, below)
        if self.listable:
            return sorted(set(self._store.names(path)))
        self._ask(below, expected)
        names, answers = set(self._linked[below]), self._exists
        refusals = any(answers[below + name] is None for name in expected if name not in names)
        names.update(name for name in expected if answers.get(below + name))
        rank = 0
        while self._numbered(rank) in names:
            rank += 1
            self._ask(below, [following := self._numbered(rank)])
            names.update([following] if answers.get(below + following) else ())
        if not names:
            raise (PermissionError if refusals else FileNotFoundError)(
                f"{redacted(path)}: the server "
                f"{'refuses access to' if refusals else 'has none of'} the usual weight files "
                "here and gives no listing; pass the URL of a file or an index"
            )
        return sorted(names)

    def _ask(self, below: str, names: Sequence[str]) -> None:
        """Find out all at once what is not yet known of a subfolder's page and of these files."""
        questions, linked = [], set(self._linked.get(below, ()))
        if below not in self._linked:
            questions, names = [partial(self._list, below)], [*names, *self._wanted_next]
        paths = (below + name for name in dict.fromkeys(names) if name not in linked)
        questions += [partial(self._probe, path) for path in paths if path not in self._exists]
        concurrent_map(call, questions, _MOST_QUESTIONS if self._store.concurrent else 1)

    def _list(self, below: str) -> None:
        self._linked[below] = self._store.names(self._store.join(self._path, below))

    def _probe(self, name: str) -> None:
        # An index or a config is small, and likely to be read.
        ask = self._store.probe if name.endswith(".json") else self._store.exists
        if isinstance(answer := ask(self._store.join(self._path, name)), Source):
            self._ready[name], answer = answer, True
        self._exists[name] = answer
