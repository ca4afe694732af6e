"""Changes that reach past a checkpoint's checksums and leave its pickles well formed."""

import contextlib
import io
import pickletools
import random
import warnings

import atheris
import grammar
import json_text
import seeds
from grammar import ODD_VALUES

from support import forge


def opcodes(data):
    """Bytes cut before each opcode, for as long as they are one pickle after another."""
    stream, starts = io.BytesIO(data), [0]
    with contextlib.suppress(ValueError), warnings.catch_warnings(action="ignore"):
        while True:
            for _ in pickletools.genops(stream):
                starts.append(stream.tell())
    return [data[start:end] for start, end in zip(starts, [*starts[1:], None], strict=True)]


def is_value(opcode):
    return opcode[:1] in b"cKMJGNXUC)]}h\x88\x89\x8a\x8c"


KNOWN = sorted({opcode for pickle in seeds.pickles() for opcode in opcodes(pickle)})
VALUES = [*filter(is_value, KNOWN), *(forge.dumps(value)[2:-1] for value in ODD_VALUES * 5)]
GLOBALS = [opcode for opcode in KNOWN if opcode[:1] == b"c"]


def mutate_pickle(data, rng):
    parts = opcodes(data)
    at = rng.choice([at for at, part in enumerate(parts) if is_value(part)] or [0])
    match rng.randrange(8):
        case 0:
            parts.insert(rng.randrange(len(parts)), rng.choice(KNOWN))
        case 1:
            del parts[at : at + rng.randint(1, 4)]
        case 2:
            parts[at] = rng.choice(list(filter(is_value, parts)) or VALUES)
        case 3:
            parts[at] = b"h" + bytes([rng.randint(0, min(255, at // 3))])
        case 4:
            parts[at] = b"K" + bytes([rng.randrange(9)])
        case _:
            parts[at] = rng.choice(GLOBALS if parts[at][:1] == b"c" else VALUES)
    return b"".join(parts)


def mutate(data, max_size, seed):
    """Make a new checkpoint, change one record of a ZIP, or change the file as it stands."""
    rng = random.Random(seed)
    if rng.random() < 0.3:
        return grammar.checkpoint(rng)[:max_size]
    records = seeds.records(data)
    parsed = [name for name in records if name.endswith((".pkl", "config.json"))]
    if not records or rng.random() < 0.1:
        structured = not records and rng.random() < 0.6
        return (mutate_pickle(data, rng) if structured else atheris.Mutate(data, max_size))[
            :max_size
        ]
    name = rng.choice(parsed if parsed and rng.random() < 0.9 else list(records))
    content = records[name]
    if name not in parsed or rng.random() < 0.2:
        records[name] = atheris.Mutate(content, len(content) + 64)
    else:
        records[name] = (mutate_pickle if name.endswith(".pkl") else json_text.mutate)(content, rng)
    return forge.zipped(records, deflate=rng.random() < 0.1)[:max_size]
