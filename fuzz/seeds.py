"""First inputs, made from the tests' fixtures: `python fuzz/seeds.py TARGET FOLDER`."""

import bz2
import gzip
import io
import lzma
import pickle
import random
import re
import struct
import sys
import tarfile
import warnings
import zipfile
from pathlib import Path

import grammar
import json_text
import numpy as np
import tensor_files

from support import fixtures, forge

ROOT = Path(__file__).resolve().parents[1]
LONGEST_TOKEN = 64  # libFuzzer ignores longer ones
FILES = [fixtures.data(name) for name in fixtures.NAMES]
STORAGE = forge.Storage(np.arange(6, dtype="f4"))
SAVED = {"w": forge.view(STORAGE, 1, (2, 2), (1, 2)), "rest": [STORAGE, 1 << 70, b"\xff", {1}]}


def records(data):
    """A ZIP's records by name, or none if it is not a small, sound ZIP."""
    try:
        with warnings.catch_warnings(action="ignore"), zipfile.ZipFile(io.BytesIO(data)) as archive:
            small = sum(entry.file_size for entry in archive.infolist()) < 1 << 20
            return {name: archive.read(name) for name in archive.namelist()} if small else {}
    except Exception:  # zipfile raises many kinds on damaged input.
        return {}


def other_libraries():
    """A call of each function that the grammar knows from outside torch's core."""
    made = grammar.Grammar(random.Random(0))
    made.noise = 0
    calls = [make() for make in (made.other_library, made.array, made.subclass) * 30]
    return list({call.function: call for call in reversed(calls)}.values())


def pickles():
    entries = [entry for data in FILES for entry in records(data).items()]
    plain = [1, -(1 << 70), 0.5, "é\n", b"\xff", bytearray(b"x"), {(1, None): {2}}, np.eye(2)]
    plain.append(np.ma.masked_equal(np.eye(2), 0))
    return [
        *(content for name, content in entries if name.endswith(".pkl")),
        *(pickle.dumps(plain, protocol) for protocol in range(6)),
        forge.dumps(SAVED, python2=True),
        forge.dumps(other_libraries()),
    ]


def generated():
    return [grammar.checkpoint(random.Random(seed)) for seed in range(200)]


def sized_pickles():
    """Pickles, each after the sizes of its first sixteen storages."""
    found = [bytes(32) + data for data in pickles()]
    for archive in filter(None, map(records, FILES + generated())):
        named = {name.partition("/")[2]: content for name, content in archive.items()}
        sizes = [len(named.get(f"data/{key}", b"")) for key in range(16)]
        found.append(struct.pack("<16H", *sizes) + named.get("data.pkl", b""))
    return found


def zips():
    options = [{}, {"deflate": True}, {"zip64": True, "descriptors": True}, {"byteorder": "big"}]
    forged = [forge.checkpoint(SAVED, crc=crc, **some) for some in options for crc in (True, False)]
    return [*filter(records, FILES), *forged]


def containers():
    tensors = {3: (2, 0, (2, 2), (2, 1)), 4: (None, 0, (), ())}
    saved = {"w": forge.Persistent("3"), "empty": forge.Persistent("4")}
    tar = forge.torch_tar(saved, {1: STORAGE}, tensors, [(2, 1, 1, 4)])
    formats = (tarfile.PAX_FORMAT, tarfile.GNU_FORMAT, tarfile.USTAR_FORMAT)
    long_names = [forge.tarred({"a/" * 60 + "b": b""}, format=kind)[:2048] for kind in formats]
    return [
        *(data for data in FILES if not records(data)),
        forge.legacy(SAVED, python2=True),
        *(start.rstrip(b"\0").ljust(512 * 3, b"\0") + tar for start in long_names[:2]),
        long_names[2][:512] + tar,
        tar,
    ]


def wrapped():
    tiny = fixtures.data("tiny.pth")
    packed = [gzip.compress(tiny, mtime=0), bz2.compress(tiny), lzma.compress(tiny)]
    return [*packed, forge.tarred({"a": tiny}), forge.zipped({"a.pt": tiny})]


def headers(count):
    return [tensor_files.generated(random.Random(seed)) for seed in range(count)]


def sized_headers():
    """safetensors headers, each after the length of its data."""
    parts = map(tensor_files.split, headers(30))
    return [struct.pack("<Q", len(data)) + header for header, data in parts]


def noise(count, length):
    return [random.Random(seed).randbytes(length) for seed in range(count)]


def pickle_tokens():
    """The parser's own string literals, as opcodes."""
    source = "".join(path.read_text() for path in sorted(ROOT.glob("src/*/*.rs")))
    words = set(re.findall(r'"([\w.]{2,80})"', source, re.ASCII))
    calls = {"c{}\n{}\n".format(*word.rsplit(".", 1)) for word in words if "." in word}
    texts = {f"U{chr(len(word))}{word}" for word in words if "." not in word}
    return {token.encode() for token in calls | texts}


def dictionary(target):
    """Tokens for libFuzzer."""
    tokens = set() if target == "headers" else pickle_tokens()
    if target in ("headers", "containers"):
        tokens |= {*json_text.ODD_TEXTS, *(f'"{word}"'.encode() for word in tensor_files.WORDS)}
    short = sorted(token for token in tokens if len(token) <= LONGEST_TOKEN)
    return "".join('"\\x' + token.hex(" ").replace(" ", "\\x") + '"\n' for token in short)


SEEDS = {
    "zip": zips,
    "containers": lambda: containers() + sized_headers(),
    "pickle": sized_pickles,
    "load": lambda: noise(50, 64),
    "backends": lambda: [*zips(), *containers(), *wrapped(), forge.checkpoint(other_libraries())],
    "headers": lambda: headers(50),
    "folders": lambda: noise(40, 400),
}

if __name__ == "__main__":
    target, folder = sys.argv[1], Path(sys.argv[2])
    folder.mkdir(parents=True, exist_ok=True)
    for number, seed in enumerate(SEEDS[target]()):
        (folder / f"seed-{number}").write_bytes(seed)
    folder.with_suffix(".dict").write_text(dictionary(target))
