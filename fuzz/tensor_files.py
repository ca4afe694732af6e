"""safetensors files, sound and nearly so."""

import json
import math
import struct

import json_text
from grammar import Grammar

#: Each code's dtype as torch names it, and its bits.
DTYPES = {
    "BOOL": ("bool", 8),
    "BF16": ("bfloat16", 16),
    "C64": ("complex64", 64),
    "F4": ("float4_e2m1fn_x2", 4),
    "F6_E2M3": (None, 6),
    "F6_E3M2": (None, 6),
    "F8_E4M3": ("float8_e4m3fn", 8),
    "F8_E4M3FNUZ": ("float8_e4m3fnuz", 8),
    "F8_E5M2": ("float8_e5m2", 8),
    "F8_E5M2FNUZ": ("float8_e5m2fnuz", 8),
    "F8_E8M0": ("float8_e8m0fnu", 8),
    **{f"F{bits}": (f"float{bits}", bits) for bits in (16, 32, 64)},
    **{f"I{bits}": (f"int{bits}", bits) for bits in (8, 16, 32, 64)},
    **{f"U{bits}": (f"uint{bits}", bits) for bits in (8, 16, 32, 64)},
}
NAMES = [
    "a",
    "a.0",
    "a#2",
    "",
    ".",
    "é",
    "😀",
    "\0",
    '"\\',
    "*",
    "module.a",
    "_orig_mod.a",
    "dtype",
]
WORDS = [*DTYPES, "__metadata__", "dtype", "shape", "data_offsets", "a", "DCP_SHARDING_INFO"]


def joined(header, data):
    return struct.pack("<Q", len(header)) + header + data


def split(file):
    """A file's header and data."""
    end = 8 + int.from_bytes(file[:8], "little")
    return file[8:end], file[end:]


def generated(rng):
    grammar, entries, data = Grammar(rng), [], b""
    grammar.noise = 0
    for name in rng.sample(NAMES, rng.randint(0, 4)):
        code, shape = rng.choice(list(DTYPES)), grammar.shape()
        size = max(0, math.prod(shape) * DTYPES[code][1] // 8)
        offsets = [len(data), len(data) + size]
        fields = [("dtype", code), ("shape", shape), ("data_offsets", offsets)]
        entries.append((name, dict(rng.sample(fields, 3))))
        data += rng.randbytes(size)
    if rng.random() < 0.4:
        values = rng.choice([NAMES, NAMES, NAMES, [1, None, {"a": [0.5]}]])
        entries.append(("__metadata__", {key: rng.choice(values) for key in rng.sample(NAMES, 2)}))
    rng.shuffle(entries)
    header = json.dumps(dict(entries), ensure_ascii=rng.random() < 0.5, separators=",:").encode()
    padding = rng.choice([b" "] * 9 + [b"\0"]) * (-len(header) % 8)
    return joined(header + padding, data + rng.choice([b""] * 9 + [b"\0", b"more"]))


def changed(file, rng, words=WORDS):
    header, data = split(file)
    return joined(json_text.mutate(header, rng, words), data)
