"""The bytes that a pickle's literal stands for. Below protocol 3, bytes are written as text."""

import codecs
from collections.abc import Iterator

from . import signatures, tars
from .opcodes import LONGEST_ARGUMENT, decoded
from .pickles import Scan
from .spans import Span, Work, of_bytes, spooled
from .stack import Literal


def content(literal: Literal, work: Work) -> Span | None:
    """The bytes, unless their start shows that they are only data, as a large array's are."""
    span, encoding = literal.content, literal.encoding
    if encoding in (None, "latin-1"):
        return span
    head = _as_bytes(decoded(span.read(span.start, LONGEST_ARGUMENT), literal.encoding or ""))
    if not (signatures.is_container(head) or tars.starts_one(head)):
        (scan := Scan(of_bytes(head), work, strict=True)).run()
        ran_out = 0 < scan.opcodes.wanted <= span.size
        if not (ran_out or scan.end or scan.globals or scan.opcodes.misframed):
            return None
    return spooled(map(_as_bytes, _text(span, encoding or "", work)), work)


def _as_bytes(text: str) -> bytes:
    return text.encode("latin-1", "replace")


def _text(span: Span, encoding: str, work: Work) -> Iterator[str]:
    if encoding == "unicode-escape":  # which has no decoder that takes pieces
        work.memory.spend(span.size)
        yield decoded(span.read(span.start, span.size), encoding)
        return
    decoder = codecs.getincrementaldecoder(encoding)("replace")
    for _, block in span.blocks(work):
        yield decoder.decode(block)
