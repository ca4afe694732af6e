"""Checkpoints built by hand, without torch: old forms, odd forms and damaged ones.

    forge.checkpoint({"w": forge.tensor(array)}, deflate=True)   # the bytes of a ZIP
    forge.legacy({"w": forge.view(forge.Storage(array), 1, (2,), (1,))})

`dumps` pickles plain values, and the stand-ins here for everything that would need an import.
"""

import io
import struct
import tarfile
import zlib
from dataclasses import dataclass, field
from typing import Any

import numpy as np

LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
STORAGE_CLASSES = {
    "float64": "Double",
    "float32": "Float",
    "float16": "Half",
    "bfloat16": "BFloat16",
    "int64": "Long",
    "int32": "Int",
    "int16": "Short",
    "int8": "Char",
    "uint8": "Byte",
    "bool": "Bool",
    "complex64": "ComplexFloat",
    "complex128": "ComplexDouble",
    "qint8": "QInt8",
    "qint32": "QInt32",
    "quint8": "QUInt8",
    "quint4x2": "QUInt4x2",
}


@dataclass(frozen=True)
class Name:
    """A global, as `module.name`."""

    dotted: str


@dataclass(frozen=True)
class Raw:
    """Opcodes that push one value."""

    code: bytes


@dataclass(eq=False)
class Call:
    """A call of a global or of another value, and what the pickle then does to its result."""

    function: Any
    args: tuple = ()
    state: Any = None
    items: list = field(default_factory=list)
    entries: list = field(default_factory=list)  # pairs


@dataclass(eq=False)
class Pairs:
    """A dict whose keys may repeat or be unhashable."""

    entries: list


@dataclass(eq=False)
class Persistent:
    id: Any


@dataclass(eq=False)
class Storage:
    """An array's bytes. `dtype` is torch's name, by default that of the array's dtype."""

    array: np.ndarray
    dtype: str | None = None
    device: str = "cpu"
    #: A length to declare in place of the true one.
    count: int | None = None
    #: For a legacy stream, the offset and length of the part that is meant.
    window: tuple | None = None

    def __post_init__(self):
        self.dtype = self.dtype or self.array.dtype.name
        if self.count is None:
            self.count = self.array.size if self.typed else self.array.nbytes

    @property
    def typed(self):
        return self.dtype in STORAGE_CLASSES

    @property
    def kind(self):
        typed = f"torch.{STORAGE_CLASSES.get(self.dtype)}Storage"
        return Name(typed if self.typed else "torch.storage.UntypedStorage")

    def bytes(self, byteorder="little"):
        return (self.array.byteswap() if byteorder == "big" else self.array).tobytes()


def view(storage, offset, shape, strides, *metadata):
    """A tensor as today's torch pickles it."""
    args = (storage, offset, tuple(shape), tuple(strides), False, Call("collections.OrderedDict"))
    if storage.typed:
        return Call("torch._utils._rebuild_tensor_v2", (*args, *metadata))
    dtype = Name(f"torch.{storage.dtype}")
    return Call("torch._utils._rebuild_tensor_v3", (*args, dtype, *metadata))


def tensor(array, dtype=None, **storage):
    """A contiguous tensor with a storage of its own."""
    array = np.asarray(array)
    strides = [int(np.prod(array.shape[axis + 1 :])) for axis in range(array.ndim)]
    return view(Storage(array, dtype, **storage), 0, array.shape, strides)


def module(parameters=(), buffers=(), children=(), **attributes):
    """An `nn.Module`, pickled whole."""
    parts = {"_parameters": parameters, "_buffers": buffers, "_modules": children}
    return Call("models.Net", state={k: dict(v) for k, v in parts.items()} | attributes)


def _counted(opcode, data):
    return opcode + struct.pack("<I", len(data)) + data


class _Pickler:
    def __init__(self, legacy, python2):
        self.legacy, self.python2 = legacy, python2
        self.out = bytearray(b"\x80\x02")
        self.memo, self.keys = {}, {}

    def remember(self, value):
        self.out += b"r" + struct.pack("<I", len(self.memo))
        self.memo[id(value)] = (len(self.memo), value)

    def marked(self, values, opcode):
        self.out += b"("
        for value in values:
            self.save(value)
        self.out += opcode

    def fill(self, items=(), entries=()):
        if items:
            self.marked(items, b"e")
        if entries:
            self.marked([part for entry in entries for part in entry], b"u")

    def save(self, value):
        if id(value) in self.memo:
            self.out += b"j" + struct.pack("<I", self.memo[id(value)][0])
        elif isinstance(value, Storage):
            key = self.keys.setdefault(value, str(len(self.keys)))
            fields = ("storage", value.kind, key, value.device, value.count)
            window = value.window and (f"view of {key}", *value.window)
            self.save(Persistent((*fields, window) if self.legacy else fields))
        elif isinstance(value, Persistent):
            self.save(value.id)
            self.out += b"Q"
        elif isinstance(value, Call):
            self.save(Name(value.function) if isinstance(value.function, str) else value.function)
            self.save(value.args)
            self.out += b"R"
            self.remember(value)
            self.fill(value.items, value.entries)
            if value.state is not None:
                self.save(value.state)
                self.out += b"b"
        elif isinstance(value, list):
            self.out += b"]"
            self.remember(value)
            self.fill(items=value)
        elif isinstance(value, dict | Pairs):
            self.out += b"}"
            self.remember(value)
            self.fill(entries=value.entries if isinstance(value, Pairs) else value.items())
        elif isinstance(value, tuple):
            self.marked(value, b"t")
            self.remember(value)
        elif isinstance(value, set | frozenset):
            self.save(Call(f"__builtin__.{type(value).__name__}", (sorted(value),)))
        else:
            self.out += self.literal(value)

    def literal(self, value):
        match value:
            case None | True | False:
                return {None: b"N", True: b"\x88", False: b"\x89"}[value]
            case int() if abs(value) < 1 << 31:
                return b"J" + struct.pack("<i", value)
            case int():
                width = value.bit_length() // 8 + 1
                return _counted(b"\x8b", value.to_bytes(width, "little", signed=True))
            case float():
                return b"G" + struct.pack(">d", value)
            case str():
                data = value.encode("utf-8", "surrogatepass")
                return _counted(b"T" if self.python2 else b"X", data)
            case bytes():
                return _counted(b"T" if self.python2 else b"B", value)
            case Name(dotted):
                return "c{}\n{}\n".format(*dotted.rsplit(".", 1)).encode()
            case Raw(code):
                return code
        raise TypeError(f"cannot forge {value!r}")


def _pickled(value, legacy=False, python2=False):
    pickler = _Pickler(legacy, python2)
    pickler.save(value)
    return bytes(pickler.out + b"."), {key: storage for storage, key in pickler.keys.items()}


def dumps(value, *, python2=False):
    """A pickle. `python2` writes text and bytes alike as Python 2's `str`."""
    return _pickled(value, python2=python2)[0]


def records(value, *, root="archive/", byteorder="little", python2=False):
    """The records of a torch ZIP by name, to be changed and given to `zipped`."""
    pickle, storages = _pickled(value, python2=python2)
    found = {"data.pkl": pickle} | ({"byteorder": byteorder.encode()} if byteorder else {})
    found |= {f"data/{key}": storage.bytes(byteorder) for key, storage in storages.items()}
    return {root + name: data for name, data in (found | {"version": b"3\n"}).items()}


def zipped(
    entries, *, deflate=False, zip64=False, descriptors=False, crc=True, align=1, comment=b""
):
    """A ZIP of a mapping, or of pairs, from names to contents. `crc` may be a test of the name."""
    body, directory = bytearray(), bytearray()
    entries = list(entries.items() if isinstance(entries, dict) else entries)
    for name, data in entries:
        check = zlib.crc32(data) if (crc(name) if callable(crc) else crc) else 0
        name = name.encode("utf-8", "surrogateescape")
        packed = zlib.compress(data, wbits=-15) if deflate else data
        start, sizes = len(body), (len(packed), len(data))
        common = struct.pack("<HHH4x", 45, 8 * descriptors, 8 * deflate)
        padding = -(start + 34 + len(name)) % align
        extra = b"FB" + struct.pack("<H", padding) + b"Z" * padding if align > 1 else b""
        local = (0, 0, 0) if descriptors else (check, *sizes)
        body += b"PK\3\4" + common + struct.pack("<IIIHH", *local, len(name), len(extra))
        body += name + extra + packed
        if descriptors:
            body += b"PK\7\x08" + struct.pack("<IQQ" if zip64 else "<III", check, *sizes)
        extra = struct.pack("<HHQQQ", 1, 24, *sizes[::-1], start) if zip64 else b""
        *sizes, start = [0xFFFFFFFF] * 3 if zip64 else (*sizes, start)
        directory += b"PK\1\2\0\0" + common
        directory += struct.pack("<IIIHH10xI", check, *sizes, len(name), len(extra), start)
        directory += name + extra
    place, end = (len(entries), len(entries), len(directory), len(body)), b""
    if zip64:
        end = struct.pack("<4sQHH8xQQQQ", b"PK\6\6", 44, 45, 45, *place)
        end += struct.pack("<4sIQI", b"PK\6\7", 0, len(body) + len(directory), 1)
        place = (0xFFFF, 0xFFFF, 0xFFFFFFFF, 0xFFFFFFFF)
    end += struct.pack("<4s4xHHIIH", b"PK\5\6", *place, len(comment)) + comment
    return bytes(body + directory + end)


def checkpoint(value, *, root="archive/", byteorder="little", python2=False, **zip_options):
    """A torch ZIP."""
    return zipped(records(value, root=root, byteorder=byteorder, python2=python2), **zip_options)


def legacy(value, *, python2=False):
    """A legacy stream."""
    pickle, storages = _pickled(value, legacy=True, python2=python2)
    keys = sorted(storages)
    magic = b"\x80\x02\x8a\x0a" + LEGACY_MAGIC.to_bytes(10, "little") + b"."
    parts = [magic, dumps(1001), dumps({}), pickle, dumps(keys, python2=python2)]
    parts += [struct.pack("<q", storages[key].count) + storages[key].bytes() for key in keys]
    return b"".join(parts)


def tarred(entries, *, format=tarfile.PAX_FORMAT):
    """A TAR of a mapping, or of pairs, from names to contents."""
    out = io.BytesIO()
    with tarfile.open(fileobj=out, mode="w", format=format) as archive:
        for name, data in entries.items() if isinstance(entries, dict) else entries:
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return out.getvalue()


def torch_tar(value, storages, tensors, windows=()):
    """torch's oldest format. `value` refers to an integer key as `Persistent("KEY")`.

    `storages` maps keys to `Storage`, `tensors` keys to `(storage key, offset, shape, strides)`,
    and `windows` lists `(key, storage key, offset, count)`.
    """
    stored, described = dumps(len(storages)), dumps(len(tensors))
    for key, storage in storages.items():
        stored += dumps((key, storage.device, storage.kind), python2=True)
        stored += struct.pack("<q", storage.count) + storage.bytes()
    for key, (storage, offset, shape, strides) in tensors.items():
        described += dumps((key, storage, Name("torch.FloatTensor")))
        described += struct.pack(f"<i4x{2 * len(shape) + 1}q", len(shape), *shape, *strides, offset)
    members = {"sys_info": dumps({}), "pickle": dumps(value, python2=True), "tensors": described}
    return tarred(members | {"storages": stored + dumps(list(windows))})


def containers(value):
    """The same value in a ZIP and in a legacy stream, by `Checkpoint.format`."""
    return {"zip": checkpoint(value), "legacy": legacy(value)}


def flipped(data, at, bit=0):
    """The data with one bit changed, at an offset or at the start of the given bytes."""
    at = data.index(at) if isinstance(at, bytes) else at
    return data[:at] + bytes([data[at] ^ 1 << bit]) + data[at + 1 :]
