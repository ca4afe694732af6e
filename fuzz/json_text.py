"""Changes to JSON, with the texts on which parsers differ."""

import json
import re

from grammar import EDGES

ODD_TEXTS = [
    *(str(number).encode() for number in [*EDGES, 1 << 64, (1 << 64) + 4]),
    *b'-0 1.0 1e0 4E0 01 1e999 NaN -Infinity null true [] {} [[]] [0] [0,0] [1,1,1] ""'.split(),
    *rb'"\u0061" "\u0000" "\ud800" "\udc00\ud800" "\ud83d\ude00" "\/" "\x" "a.b" "a#2"'.split(),
    *(b'"%s"' % text for text in (b"\xff", b"\xed\xa0\x80", b"\xc3\xa9", b"\n", b"\x7f")),
    b"9" * 5000,
    b"[" * 200 + b"]" * 200,
    b"[" * 3000 + b"]" * 3000,
]
SPACES = [b" ", b"\t", b"\r\n", b"\0", b"\x0c", b"\xef\xbb\xbf", b"\xc2\xa0", b","]
STRING = rb'"(?:[^"\\]|\\.)*"'
SCALAR = re.compile(STRING + rb"|[\w.+-]+")
#: A member whose value holds no object, and one whose value is such an object.
MEMBERS = [
    re.compile(rb"%s: ?(%s|\[[^][]*\]|[\w.+-]+)" % (STRING, STRING)),
    re.compile(rb"%s: ?\{[^{}]*\}" % STRING),
]


def mutate(text, rng, words=()):
    """Change one token or member. `words` are strings that mean something to the reader."""
    kind = rng.randrange(10)
    found = list((rng.choice(MEMBERS) if kind < 3 else SCALAR).finditer(text))
    if not found:
        return rng.choice(ODD_TEXTS)
    old, other = rng.choice(found), rng.choice(found)[0]
    before, new, after = text[: old.start()], old[0], text[old.end() :]
    match kind:
        case 0:
            new += b"," + other
        case 1 if after.startswith(b","):
            new, after = b"", after[1:]
        case 1:
            before, new = before.rstrip(b", "), b""
        case 2:
            key = json.dumps(rng.choice([*words, "other"])).encode()
            new = rng.choice([new + b"," + key, new.partition(b":")[0]])
            new += b":" + rng.choice(ODD_TEXTS)
        case 3:
            new = other
        case 4:
            new = rng.choice(SPACES) + new
        case 5 | 6 | 7 if new.isdigit() and len(new) < 20:
            new = b"%d" % (int(new) + rng.choice([-1, 1, 2, 4, int(new)]))
        case 5 | 6 if b'\\"' in new and (inner := _unquoted(new)):
            new = json.dumps(mutate(inner, rng, words).decode("latin-1")).encode()
        case 5 | 6 | 7 if words:
            new = json.dumps(rng.choice(words)).encode()
        case _:
            new = rng.choice(ODD_TEXTS)
    return before + new + after


def _unquoted(string):
    """What a string holds, which may be JSON itself."""
    try:
        return json.loads(string).encode()
    except ValueError:
        return None
