"""The globals of one pickle, as far as any of Python's unpicklers would get with it.

The loader's machine will not do: it refuses oddities that `pickle.load` accepts, and whatever
followed one would go unseen.
"""

import re

from . import signatures
from .opcodes import Damage, Opcodes
from .spans import Span, Work
from .stack import OPENERS, STEPS_FOR_A_PICKLE, Stack
from .verdicts import acts_on_import, is_listed_as_dangerous

# Below this, following the stack costs less than preparing to skim.
_SKIMMED_FROM = 32 << 10
_NAME = re.compile(r"[\w.<>-]+")


class Scan:
    """One pickle, or data that may be one.

    Attributes:
        signed: It starts by declaring its protocol.
        end: The position after it, if it ends.
        damage: Why it does not, or else the first malformed argument.

    It is `strict` about frames if it is signed, or if the caller says so.
    """

    def __init__(
        self, span: Span, work: Work, *, follows: bool = False, strict: bool = False
    ) -> None:
        self._span, self._work, self._follows = span, work, follows
        self._head = span.read(span.start, 2)
        self.signed = self._head in signatures.PROTOCOLS
        self._strict = strict or self.signed
        self._start(skimming=False)

    def _start(self, *, skimming: bool) -> Stack:
        """Begin a pass, and forget what any earlier one found."""
        self.opcodes = Opcodes(self._span, self._work, skimming=skimming, strict=self._strict)
        self._stack = Stack(self._span, self._work, self.opcodes, follows=self._follows)
        self.globals, self.literals = self._stack.globals, self._stack.literals
        return self._stack

    @property
    def end(self) -> int | None:
        return self._stack.end

    @property
    def damage(self) -> str | None:
        return self._stack.damage

    def run(self) -> None:
        """Fill in the attributes. After a `LimitError` they hold what was met before it."""
        if self._head[:1] not in OPENERS:
            self._stack.damage = "it is not a pickle"
            return
        self._work.step(STEPS_FOR_A_PICKLE)
        # A long pickle of torch's own protocol is skimmed, if it can be.
        span, skims = self._span, self._head in signatures.PROTOCOLS[:2]
        try:
            self._stack.follow(span.start + _SKIMMED_FROM if skims else span.end)
            if self.end is None and not self._start(skimming=True).skim():
                self._start(skimming=False).follow(span.end)
        except Damage as damage:
            self._stack.damage = None
            self._stack.note(str(damage))
        self._work.step(self.opcodes.unpaid)

    def is_evident(self, *, expected: bool, binary: bool = False) -> bool:
        """Whether this is a pickle, and not text or numbers that begin as one might.

        `expected` says that its name or its place suggests one.
        """
        if self.signed and (expected or self.end is not None):
            return True
        named = [n for n in self.globals if _NAME.fullmatch(n) and "copyreg.extension_" not in n]
        if not named:
            return expected and self.end is not None
        if self.signed or expected or binary:
            return True
        # Lines of words read as imports, and now and then as a call of one word with another.
        stack, ended = self._stack, self.end is not None
        if stack.gave_arguments or self.end == self._span.end or (ended and stack.called):
            return True
        acted = stack.called or stack.changed or ended
        return any(acts_on_import(n) or (acted and is_listed_as_dangerous(n)) for n in named)
