"""Gathering what a check finds."""

import re
from collections.abc import Iterable, Sequence

from ..results import PLACES_LISTED, CheckResult
from .verdicts import accepts, verdict

_PROBLEMS_LISTED = 100
_LONGEST_STEP = 200
_PYTHON_FILE = re.compile(r"(?i)\.(py|pyc|pyw|pyd|so)\Z")


def inside(place: str, step: str) -> str:
    """The place one step further in."""
    step = step if len(step) <= _LONGEST_STEP else step[:_LONGEST_STEP] + "..."
    return f"{place} > {step}" if place else step


def worded(error: BaseException) -> str:
    """An error's cause, without the name of the file, which its place gives."""
    if isinstance(error, MemoryError):
        return "out of memory"
    return (error.strerror if isinstance(error, OSError) else None) or str(error)


class Findings:
    """A result in the making."""

    def __init__(self) -> None:
        self.files = self.pickles = self.faults = 0
        self.opened = False
        self.error: str | None = None
        self._globals: dict[str, dict[str, None]] = {}
        self._problems: dict[str, str] = {}
        #: The modules and packages among the files, which a pickle could import.
        self.modules: set[str] = set()
        self._imports_in_text: dict[str, tuple[str, str]] = {}

    def add_file_name(self, path: str) -> None:
        if _PYTHON_FILE.search(path[-4:]):
            self.modules.update(step.partition(".")[0] for step in re.split(r"[/\\]", path))

    def add_imports_in_text(self, names: Iterable[str], place: str) -> None:
        for name in names:
            self._imports_in_text.setdefault(name.partition(".")[0], (name, place))

    def confirm_imports(self, modules: set[str]) -> None:
        """Count as a pickle the text that would import one of these modules."""
        for module in sorted(modules.intersection(self._imports_in_text) - {""}):
            name, place = self._imports_in_text[module]
            self.add_globals([name], place)

    def add_globals(self, names: Iterable[str], place: str) -> None:
        for name in names:
            if len(places := self._globals.setdefault(name, {})) < PLACES_LISTED:
                places[place] = None

    def has_global(self, name: str) -> bool:
        return name in self._globals

    def add_missed(self, names: Iterable[str], place: str) -> None:
        """Add those that have no place yet."""
        self.add_globals([name for name in names if name not in self._globals], place)

    def add_problem(self, place: str, text: str) -> None:
        """Only the first of a place is kept, since the others follow from it."""
        self.faults += 1
        if len(self._problems) < _PROBLEMS_LISTED:
            self._problems.setdefault(place, text)

    def fail(self, text: str) -> None:
        """The source as a whole does not open."""
        self.error = self.error or text
        self.add_problem("", text)

    def result(self, source: str, allow: Sequence[str]) -> CheckResult.Source:
        found = (
            CheckResult.Global(
                name=name, verdict=verdict(name), accepted=accepts(name, allow), places=(*places,)
            )
            for name, places in sorted(self._globals.items())
        )
        problems = (CheckResult.Problem(place=at, text=text) for at, text in self._problems.items())
        return CheckResult.Source(
            source=source,
            globals=tuple(found),
            problems=tuple(problems),
            files=self.files,
            pickles=self.pickles,
            opened=self.opened,
            error=self.error,
        )
