"""Gathering what a check finds in one source.

A *place* says where something is: the names that lead to it, through archives, joined by ` > `.
The source itself is the empty place.
"""

import re
from collections.abc import Collection, Iterable, Sequence

from ..results import PLACES_LISTED, CheckResult
from .verdicts import accepts, verdict

_PROBLEMS_LISTED = 100
_LONGEST_NAME_IN_PLACE = 200
_MODULE_SUFFIXES = (".py", ".pyc", ".pyw", ".pyd", ".so")


def place_within(place: str, name: str) -> str:
    """Return the place of something with this name inside another place."""
    if len(name) > _LONGEST_NAME_IN_PLACE:
        name = name[:_LONGEST_NAME_IN_PLACE] + "..."
    return f"{place} > {name}" if place else name


def cause_of(error: BaseException) -> str:
    """Return an error's cause without the name of its file, which the place gives."""
    if isinstance(error, MemoryError):
        return "out of memory"
    if isinstance(error, OSError) and error.strerror:
        return error.strerror
    return str(error)


class Findings:
    """The result for one source, in the making.

    Attributes:
        files, pickles, opened, error: As in `CheckResult.Source`.
        problem_count: All the problems added, whether they are listed or not.
        modules: The Python modules and packages among the source's files.
    """

    def __init__(self, source: str) -> None:
        self.source = source
        self.files = 0
        self.pickles = 0
        self.opened = False
        self.error: str | None = None
        self.problem_count = 0
        self.modules: set[str] = set()
        self._places_by_global: dict[str, dict[str, None]] = {}
        #: The classes that some pickle uses for more than making instances, or may.
        self._may_be_called: set[str] = set()
        self._problems_by_place: dict[str, str] = {}
        #: For each module that text would import if it were unpickled, a global and its place.
        self._imports_in_text: dict[str, tuple[str, str]] = {}

    def add_globals(self, names: Iterable[str], place: str) -> None:
        for name in names:
            places = self._places_by_global.setdefault(name, {})
            if len(places) < PLACES_LISTED:
                places[place] = None

    def add_new_globals(self, names: Iterable[str], place: str) -> None:
        """Add only the globals that have not been found in a more exact place."""
        new_names = [name for name in names if not self.has_global(name)]
        self.add_globals(new_names, place)
        self.add_callable_classes(new_names)

    def add_callable_classes(self, names: Iterable[str]) -> None:
        """Note that these may be called, and not only given to `__new__`."""
        self._may_be_called.update(names)

    def has_global(self, name: str) -> bool:
        return name in self._places_by_global

    def add_problem(self, place: str, text: str) -> None:
        """Add a problem. Only the first of a place is listed, since the others follow from it."""
        self.problem_count += 1
        if len(self._problems_by_place) < _PROBLEMS_LISTED:
            self._problems_by_place.setdefault(place, text)

    def fail(self, text: str) -> None:
        """Record that the source as a whole does not open."""
        self.error = self.error or text
        self.add_problem("", text)

    # Text such as "cat\ndog\n" would import the module `at` if it were unpickled. That counts only
    # if such a module came with it, which is known once all the files have been seen.

    def add_file_name(self, path: str) -> None:
        """Note the modules and packages that a file of this path provides, if any."""
        if path.lower().endswith(_MODULE_SUFFIXES):
            self.modules.update(step.partition(".")[0] for step in re.split(r"[/\\]", path))

    def add_imports_in_text(self, names: Iterable[str], place: str) -> None:
        """Note the globals of data that does not seem to be a pickle."""
        for name in names:
            if module := name.partition(".")[0]:
                self._imports_in_text.setdefault(module, (name, place))

    def confirm_imports(self, modules: Collection[str]) -> None:
        """Count as found the globals in text that would import one of these modules."""
        for module, (name, place) in self._imports_in_text.items():
            if module in modules:
                self.add_new_globals([name], place)

    def result(self, allow: Sequence[str]) -> CheckResult.Source:
        """Return the finished result, in which the globals that match `allow` are accepted."""
        found_globals = tuple(
            CheckResult.Global(
                name=name,
                verdict=verdict(name),
                accepted=accepts(name, allow, may_be_called=name in self._may_be_called),
                places=tuple(places),
            )
            for name, places in sorted(self._places_by_global.items())
        )
        problems = tuple(
            CheckResult.Problem(place=place, text=text)
            for place, text in self._problems_by_place.items()
        )
        return CheckResult.Source(
            source=self.source,
            globals=found_globals,
            problems=problems,
            files=self.files,
            pickles=self.pickles,
            opened=self.opened,
            error=self.error,
        )
