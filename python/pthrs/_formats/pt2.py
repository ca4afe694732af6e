"""`torch.export` archives, in which JSON describes each weight and constant.

A weight is a raw record, or a nested `torch.save`. Earlier layouts have one nested save for all
the weights, and one for the constants.
"""

from collections.abc import Iterator
from typing import Any, TypeAlias

from .._backends.protocol import Archive
from .._base.errors import FAULTS, CorruptCheckpointError, UnsupportedError, quote
from .._base.json_text import parse_object, sizes
from .._base.limits import Cost
from .._read.context import Context
from .._table.records import Problem, Record, Tensor, broken, check_shape, checked_view, flat_view
from .._table.table import Note, Table, of_objects, settle

# `ScalarType` in torch.export's schema.
_DTYPE_CODES = {
    1: "uint8",
    2: "int8",
    3: "int16",
    4: "int32",
    5: "int64",
    6: "float16",
    7: "float32",
    8: "float64",
    9: "complex32",
    10: "complex64",
    11: "complex128",
    12: "bool",
    13: "bfloat16",
    28: "uint16",
    29: "float8_e4m3fn",
    30: "float8_e5m2",
    31: "float8_e4m3fnuz",
    32: "float8_e5m2fnuz",
    33: "float8_e8m0fnu",
    34: "uint32",
    35: "uint64",
}
_SECTIONS = (b"weights", b"constants")
_EARLY_SAVES = (b"serialized_state_dict.pt", b"serialized_constants.pt")
# Constants that are objects of the program's own classes, and hold no tensor that can be named.
_OBJECT_PREFIXES = (b"custom_obj_", b"opaque_obj_")

Rows: TypeAlias = Iterator[tuple[str, Tensor]]


def is_early_layout(archive: Archive) -> bool:
    """Return whether an archive is in the first layout, which has no root and one program."""
    return archive.find(_EARLY_SAVES[0]) is not None


def programs(archive: Archive, root: bytes) -> list[bytes]:
    """Return the names of the exported programs in an archive."""
    folder = root + b"models/"
    paths = (record.name.replace(b"\\", b"/") for record in archive.records().records())
    return [
        path.removeprefix(folder).removesuffix(b".json")
        for path in paths
        if path.startswith(folder) and path.endswith(b".json")
    ]


def parse(context: Context, archive: Archive, root: bytes, program: bytes | None) -> Table:
    """Return a program's weights and constants by their own names. `None` is the first layout's."""
    reader = _Reader(context, archive, root)
    if program is None:
        rows = [row for name in _EARLY_SAVES for row in reader.saved_dict(name)]
    else:
        rows = [row for section in _SECTIONS for row in reader.section(section, program)]
    table = of_objects("pt2", settle(rows, lambda tensor: tensor.identity))
    return table._replace(globals=reader.globals.copy, notes=reader.notes.copy)


class _Reader:
    """Reads the tensors under one root, and gathers the globals and notes of the nested saves."""

    def __init__(self, context: Context, archive: Archive, root: bytes) -> None:
        self.globals: set[str] = set()
        self.notes: list[Note] = []
        self._context = context
        self._archive = archive
        self._root = root
        self._name_count, self._name_text = context.name_budgets()
        # Failures are kept too, since any number of names can lead to one record.
        self._saves: dict[Record, Table | Problem] = {}

        record = self._find_undamaged(root + b"byteorder")
        order = b"little" if record is None else context.content(record)
        if order not in (b"little", b"big"):
            raise CorruptCheckpointError(f"its byteorder is {quote(order)}, not little or big")
        self._big_endian = order == b"big"

    def _find_undamaged(self, name: bytes) -> Record | None:
        """Return a record whose absence changes the result, so must not be damage to its name."""
        record = self._archive.find(name)
        if record is None:
            for other in self._archive.records().records():
                if len(other.name) == len(name):
                    # This raises if the name in its local header is another.
                    self._context.backend.content_start(other)
        return record

    def section(self, section: bytes, program: bytes) -> Rows:
        """Yield a program's weights, or its constants."""
        folder = self._root + b"data/" + section + b"/"
        config_name = folder + program + b"_" + section + b"_config.json"
        what = f"entry {quote(config_name)}"
        record = self._archive.find(config_name)
        if record is None:
            one_save = folder + program + b".pt"
            if self._archive.find(one_save) is None:
                raise CorruptCheckpointError(f"{what} is missing")
            yield from self.saved_dict(one_save)
            return

        config = parse_object(self._context.content(record), what).get("config")
        if not isinstance(config, dict):
            raise CorruptCheckpointError(f"{what} has no config")
        for name, description in config.items():
            try:
                rows = list(self._described(folder, name, description))
            except FAULTS as error:
                rows = [(name, broken((folder, name), Problem.of(error)))]
            yield from rows

    def saved_dict(self, name: bytes) -> Rows:
        """Yield the tensors of a nested save that holds a mapping, if it is there."""
        record = self._find_undamaged(name)
        if record and record.size:
            yield from self._saved_tensors(record, prefix=None)

    def _described(self, folder: bytes, name: str, description: Any) -> Rows:
        file = _field(description, "path_name", str).encode("utf-8", "surrogatepass")
        record = self._archive.find(folder + file)
        if record is None:
            raise CorruptCheckpointError(f"its storage, entry {quote(folder + file)}, is missing")
        if not description.get("use_pickle"):
            self._name_count.spend(1)
            meta = _field(description, "tensor_meta", dict)
            yield name, self._raw_tensor(record, (folder, name), meta)
        elif not file.startswith(_OBJECT_PREFIXES):
            yield from self._saved_tensors(record, prefix=name)

    def _raw_tensor(
        self, record: Record, identity: tuple[bytes, str], meta: dict[str, Any]
    ) -> Tensor:
        code = _field(meta, "dtype", int)
        if code not in _DTYPE_CODES:
            raise UnsupportedError(f"its dtype code {code} is unknown")
        dtype = _DTYPE_CODES[code]
        shape = _integers(_field(meta, "sizes", list))
        strides = _integers(_field(meta, "strides", list))
        (offset,) = _integers([meta.get("storage_offset")])
        check_shape(shape, strides)

        tensor = Tensor(identity, dtype, shape, strides, _device(meta.get("device")))
        if not record.size and not record.crc and 0 not in shape:
            # torch loads these as zeros, which were never the model's values.
            text = "it is a meta or fake tensor, exported without values"
            return tensor._replace(problem=Problem("valueless", text))
        storage = flat_view(record, big_endian=self._big_endian)
        return tensor._replace(view=checked_view(storage, dtype, offset, shape, strides))

    def _saved_tensors(self, record: Record, prefix: str | None) -> Rows:
        """Yield the tensors of a nested save, with their names under `prefix` if there is one."""
        table = self._saved_table(record)
        self._name_count.spend(table.length)
        for note in table.notes():
            self._context.parsing().memory.spend(Cost.NOTE + len(note.name) + len(prefix or ""))
            self.notes.append(note.under(prefix or ""))
        # A tensor that is saved alone is called `tensor`, and its attributes `tensor.NAME`.
        is_saved_alone = table.names()[:1] == ["tensor"]
        for name, tensor in table.rows():
            if prefix is None:
                full_name = name
            elif name == "tensor" or (is_saved_alone and name.startswith("tensor.")):
                full_name = prefix + name.removeprefix("tensor")
            else:
                full_name = f"{prefix}.{name}"
            self._name_text.spend(len(full_name))
            yield full_name, tensor._replace(identity=(record, tensor.identity))

    def _saved_table(self, record: Record) -> Table:
        """Return a nested save's table, parsing it only once."""
        if record not in self._saves:
            try:
                self._saves[record] = self._parse_save(record)
            except FAULTS as error:
                self._saves[record] = Problem.of(error)
        table = self._saves[record]
        if isinstance(table, Problem):
            raise table.error()
        return table

    def _parse_save(self, record: Record) -> Table:
        context = self._context
        plain = context.unpack(record)
        inner = context.backend.zip_archive(plain.source, plain.start, plain.end, context.parsing())
        roots = inner.roots()
        if len(roots) != 1:
            raise CorruptCheckpointError(f"entry {quote(record.name)} is not one checkpoint")
        table = inner.parse(roots[0], context.parsing())
        self.globals.update(table.globals())
        return table


def _field(fields: Any, name: str, kind: type) -> Any:
    """Return a member of a JSON object, which must be of exactly this type."""
    if not isinstance(fields, dict) or type(fields.get(name)) is not kind:
        raise CorruptCheckpointError(f"its description lacks a valid {quote(name)}")
    return fields[name]


def _integers(wrapped: list[Any]) -> tuple[int, ...]:
    """Return sizes that are each written as `{"as_int": n}`."""
    return sizes([_field(number, "as_int", int) for number in wrapped], "its layout")


def _device(fields: Any) -> str:
    """Return the name of a device that is written as `{"type": "cuda", "index": 0}`."""
    if not isinstance(fields, dict) or not isinstance(fields.get("type"), str):
        return "cpu"
    index = fields.get("index")
    return f"{fields['type']}:{index}" if type(index) is int else str(fields["type"])
