"""First inputs, made from the tests' fixtures: `python fuzz/seeds.py TARGET FOLDER`."""

import gzip
import io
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
import numpy as np

from support import fixtures, forge

ROOT = Path(__file__).resolve().parents[1]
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


def pickles():
    entries = [entry for data in FILES for entry in records(data).items()]
    plain = [1, -(1 << 70), 0.5, "é\n", b"\xff", bytearray(b"x"), {(1, None): {2}}, np.eye(2)]
    return [
        *(content for name, content in entries if name.endswith(".pkl")),
        *(pickle.dumps(plain, protocol) for protocol in range(6)),
        forge.dumps(SAVED, python2=True),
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
    return [gzip.compress(tiny, mtime=0), forge.tarred({"a": tiny}), forge.zipped({"a.pt": tiny})]


def dictionary():
    """The parser's own string literals, as tokens for libFuzzer."""
    source = "".join(path.read_text() for path in sorted(ROOT.glob("src/*/*.rs")))
    words = set(re.findall(r'"([\w.]{2,60})"', source, re.ASCII))
    calls = {"c{}\n{}\n".format(*word.rsplit(".", 1)) for word in words if "." in word}
    texts = {f"U{chr(len(word))}{word}" for word in words if "." not in word}
    return "".join(
        '"\\x' + token.encode().hex(" ").replace(" ", "\\x") + '"\n'
        for token in sorted(calls | texts)
    )


SEEDS = {
    "zip": zips,
    "containers": containers,
    "pickle": sized_pickles,
    "load": lambda: [random.Random(seed).randbytes(64) for seed in range(50)],
    "backends": lambda: zips() + containers() + wrapped(),
}

if __name__ == "__main__":
    target, folder = sys.argv[1], Path(sys.argv[2])
    folder.mkdir(parents=True, exist_ok=True)
    for number, seed in enumerate(SEEDS[target]()):
        (folder / f"seed-{number}").write_bytes(seed)
    (folder.parent / "tokens.dict").write_text(dictionary())
