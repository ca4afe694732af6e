"""`torch.export` archives: JSON that describes raw records and nested checkpoints."""

from collections.abc import Iterator
from typing import Any

from .._backends.protocol import Archive
from .._base.errors import FAULTS, CorruptCheckpointError, UnsupportedError, listing, quote
from .._base.json_text import parse_object, sizes
from .._base.limits import Cost
from .._read.context import Context
from .._table.records import Problem, Record, Tensor, broken, check_shape, checked_view, flat_view
from .._table.table import Note, Table, of_objects, settle

_CLASSIC = "uint8 int8 int16 int32 int64 float16 float32 float64 complex32 complex64 complex128"
_FLOAT8 = [f"float8_{kind}" for kind in ("e4m3fn", "e5m2", "e4m3fnuz", "e5m2fnuz", "e8m0fnu")]
_DTYPE_CODES = {
    **dict(enumerate([*_CLASSIC.split(), "bool", "bfloat16"], 1)),
    **dict(enumerate(["uint16", *_FLOAT8, "uint32", "uint64"], 28)),
}
_KINDS = (b"weights", b"constants")
_EARLY_NAMES = (b"serialized_state_dict.pt", b"serialized_constants.pt")

Rows = Iterator[tuple[str, Tensor]]


def is_early_layout(archive: Archive) -> bool:
    return archive.find(_EARLY_NAMES[0]) is not None


def programs(archive: Archive, root: bytes) -> list[bytes]:
    """The exported programs in an archive, by name."""
    folder = root + b"models/"
    names = [record.name.replace(b"\\", b"/") for record in archive.records().records()]
    return [
        n[len(folder) : -len(b".json")]
        for n in names
        if n.startswith(folder) and n.endswith(b".json")
    ]


def parse(context: Context, archive: Archive, root: bytes, model: bytes | None) -> Table:
    """One program's weights and constants, under their own names."""
    reader = _Reader(context, archive, root)
    if model is None:
        rows = [row for name in _EARLY_NAMES for row in reader.saved_dict(name)]
    else:
        rows = [row for kind in _KINDS for row in reader.described(kind, model)]
    table = of_objects("pt2", settle(rows, lambda tensor: tensor.identity))
    return table._replace(globals=reader.globals.copy, notes=reader.notes.copy)


class _Reader:
    def __init__(self, context: Context, archive: Archive, root: bytes) -> None:
        self._context, self._archive, self._root = context, archive, root
        self.globals: set[str] = set()
        self.notes: list[Note] = []
        # Failures are kept too, since any number of names can lead to one record.
        self._nested: dict[Record, Table | Problem] = {}
        self._names, self._text = context.name_budgets()
        record = self._optional(root + b"byteorder")
        order = b"little" if record is None else context.content(record)
        if order not in (b"little", b"big"):
            raise CorruptCheckpointError(f"its byteorder is {quote(order)}, not little or big")
        self._big_endian = order == b"big"

    def _optional(self, name: bytes) -> Record | None:
        """A record whose absence changes the result, so must not be mere damage to its name."""
        record = self._archive.find(name)
        for other in self._archive.records().records() if record is None else ():
            if len(other.name) == len(name):
                self._context.backend.content_start(other)
        return record

    def _parse(self, record: Record) -> Table:
        context = self._context
        plain = context.unpack(record)
        inner = context.backend.zip_archive(plain.source, plain.start, plain.end, context.parsing())
        roots = inner.roots()
        if len(roots) != 1:
            raise CorruptCheckpointError(f"entry {quote(record.name)} is not one checkpoint")
        table = inner.parse(roots[0], context.parsing())
        self.globals.update(table.globals())
        return table

    def _checkpoint(self, record: Record, prefix: str | None = None) -> Rows:
        if record not in self._nested:
            try:
                self._nested[record] = self._parse(record)
            except FAULTS as error:
                self._nested[record] = Problem.of(error)
        table = self._nested[record]
        if isinstance(table, Problem):
            raise table.error()
        self._names.spend(table.length)
        for note in table.notes():
            self._context.parsing().memory.spend(Cost.NOTE + len(note.name) + len(prefix or ""))
            self.notes.append(note.under(prefix or ""))
        alone = table.names()[:1] == ["tensor"]
        for name, tensor in table.rows():
            if prefix is not None:
                own = name == "tensor" or (alone and name.startswith("tensor."))
                name = prefix + name.removeprefix("tensor") if own else f"{prefix}.{name}"
            self._text.spend(len(name))
            yield name, tensor._replace(identity=(record, tensor.identity))

    def saved_dict(self, name: bytes) -> Rows:
        record = self._optional(name)
        return self._checkpoint(record) if record and record.size else iter(())

    def described(self, kind: bytes, model: bytes) -> Rows:
        folder = b"%sdata/%s/" % (self._root, kind)
        name = b"%s%s_%s_config.json" % (folder, model, kind)
        record = self._archive.find(name)
        if record is None:
            if self._archive.find(folder + model + b".pt") is None:
                raise CorruptCheckpointError(f"entry {quote(name)} is missing")
            yield from self.saved_dict(folder + model + b".pt")
            return
        config = parse_object(self._context.content(record), f"entry {quote(name)}").get("config")
        if not isinstance(config, dict):
            raise CorruptCheckpointError(f"entry {quote(name)} has no config")
        for key, fields in config.items():
            try:
                yield from list(self._entry(folder, key, fields))
            except FAULTS as error:
                yield key, broken((folder, key), Problem.of(error))

    def _entry(self, folder: bytes, name: str, fields: Any) -> Rows:
        path = _field(fields, "path_name", str).encode("utf-8", "surrogatepass")
        record = self._archive.find(folder + path)
        if record is None:
            raise CorruptCheckpointError(f"its storage, entry {quote(folder + path)}, is missing")
        if not fields.get("use_pickle"):
            self._names.spend(1)
            yield name, self._raw(record, (folder, name), _field(fields, "tensor_meta", dict))
        elif not path.startswith((b"custom_obj_", b"opaque_obj_")):
            yield from self._checkpoint(record, name)

    def _raw(self, record: Record, identity: tuple[bytes, str], meta: dict[str, Any]) -> Tensor:
        code = _field(meta, "dtype", int)
        if code not in _DTYPE_CODES:
            raise UnsupportedError(f"its dtype code {code} is unknown")
        shape, strides, (offset,) = (
            sizes([_field(number, "as_int", int) for number in numbers], "its layout")
            for numbers in (
                _field(meta, "sizes", list),
                _field(meta, "strides", list),
                [meta.get("storage_offset")],
            )
        )
        check_shape(shape, strides)
        tensor = Tensor(identity, _DTYPE_CODES[code], shape, strides, _device(meta.get("device")))
        if not record.size and not record.crc and 0 not in shape:
            # torch loads these as zeros, which were never the model's values.
            text = "it is a meta or fake tensor, exported without values"
            return tensor._replace(problem=Problem("valueless", text))
        storage = flat_view(record, big_endian=self._big_endian)
        return tensor._replace(view=checked_view(storage, tensor.dtype, offset, shape, strides))


def _field(fields: Any, name: str, kind: type) -> Any:
    if not isinstance(fields, dict) or type(fields.get(name)) is not kind:
        raise CorruptCheckpointError(f"its description lacks a valid {listing([name])}")
    return fields[name]


def _device(fields: Any) -> str:
    if not isinstance(fields, dict) or not isinstance(fields.get("type"), str):
        return "cpu"
    index = fields.get("index")
    return str(fields["type"]) + (f":{index}" if type(index) is int else "")
