"""What a check finds."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from .verdicts import Verdict, accepts, verdict

_PLACES_LISTED = 10
_PROBLEMS_LISTED = 100
_LONGEST_STEP = 200


@dataclass(frozen=True)
class GlobalFound:
    """A `module.name` that a pickle would import.

    Attributes:
        accepted: It is allowed, or the caller said to accept it.
        places: The first few pickles that name it, each as the steps from the source to it.
    """

    name: str
    verdict: Verdict
    accepted: bool
    places: tuple[str, ...]


@dataclass(frozen=True)
class ProblemFound:
    """Damage, or something that could not be examined. The source itself is the empty place."""

    place: str
    text: str


@dataclass(frozen=True)
class CheckResult:
    """All that was found in one source.

    Attributes:
        problems: The first hundred.
        files: The files examined, not counting the members of archives.
        pickles: The pickles found in them.
        opened: Something in it was read to its end as a checkpoint, a pickle or an array.
        error: Why the source as a whole does not open, for a cause other than damage.
    """

    source: str
    globals: tuple[GlobalFound, ...]
    problems: tuple[ProblemFound, ...]
    files: int
    pickles: int
    opened: bool
    error: str | None

    @property
    def refused(self) -> tuple[GlobalFound, ...]:
        return tuple(found for found in self.globals if not found.accepted)

    @property
    def ok(self) -> bool:
        return not (self.problems or self.refused)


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

    def add_globals(self, names: Iterable[str], place: str) -> None:
        for name in names:
            if len(places := self._globals.setdefault(name, {})) < _PLACES_LISTED:
                places[place] = None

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

    def result(self, source: str, allow: Sequence[str]) -> CheckResult:
        found = tuple(
            GlobalFound(name, verdict(name), accepts(name, allow), tuple(places))
            for name, places in sorted(self._globals.items())
        )
        problems = tuple(ProblemFound(*problem) for problem in self._problems.items())
        counts = self.files, self.pickles
        return CheckResult(source, found, problems, *counts, self.opened, self.error)
