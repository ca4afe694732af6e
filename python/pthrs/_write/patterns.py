"""Matching patterns against a path a step at a time, so that paths need never be spelt out."""

import re
from collections.abc import Collection, Iterable, Sequence
from fnmatch import fnmatchcase
from typing import TypeAlias

#: The places in the patterns that the text so far can have reached.
State: TypeAlias = frozenset[int]

_TOKEN = re.compile(r"(?s)\*+|\[!?+\]?+[^\]]*\]|.")


class Patterns:
    """Globs as `fnmatch` reads them, of which the `exact` ones stand only for themselves.

    One matches a path if it matches all of it, or all of it up to a dot.
    """

    def __init__(self, patterns: Sequence[str], exact: Collection[str]) -> None:
        #: What each place takes, and whether that is a wildcard. Each pattern ends in a `None`.
        self._tokens: list[tuple[str, bool] | None] = []
        self._owners: list[str] = []
        starts = []
        for pattern in patterns:
            starts.append(len(self._tokens))
            for token in pattern if pattern in exact else _TOKEN.findall(pattern):
                wild = pattern not in exact and (len(token) > 1 or token in "*?")
                self._tokens.append((token, wild))
            self._tokens.append(None)
            self._owners += [pattern] * (len(self._tokens) - starts[-1])
        self._stars = {at for at, t in enumerate(self._tokens) if t and t[1] and t[0][0] == "*"}
        self.start = self._closed(starts)
        self._letters: dict[tuple[State, str], State] = {}
        self._steps: dict[tuple[State, str], tuple[State, frozenset[str]]] = {}

    def step(self, state: State, name: str) -> tuple[State, frozenset[str]]:
        """The state after a step and its dot, and the patterns that match, which it then lacks."""
        if (known := self._steps.get((state, name))) is None:
            if "." in name:
                after, found = state, frozenset[str]()
                for part in name.split("."):
                    after, more = self.step(after, part)
                    found = found | more if more else found
            else:
                after = state
                for letter in name if state else ():
                    after = self._letter(after, letter)
                found = frozenset(self._owners[at] for at in after if self._tokens[at] is None)
                if found:
                    after = frozenset(at for at in after if self._owners[at] not in found)
                after = self._letter(after, ".")
            known = self._steps[state, name] = after, found
        return known

    def cover(self, path: str) -> bool:
        return bool(self.step(self.start, path)[1])

    def _letter(self, state: State, letter: str) -> State:
        if (after := self._letters.get((state, letter))) is None:
            taking = (at for at in state if self._takes(at, letter))
            after = self._closed(at + (at not in self._stars) for at in taking)
            self._letters[state, letter] = after
        return after

    def _takes(self, at: int, letter: str) -> bool:
        if (token := self._tokens[at]) is None:
            return False
        return fnmatchcase(letter, token[0]) if token[1] else letter == token[0]

    def _closed(self, places: Iterable[int]) -> State:
        """A star may take nothing."""
        reached = frozenset(places)
        return reached.union(at + 1 for at in reached & self._stars)
