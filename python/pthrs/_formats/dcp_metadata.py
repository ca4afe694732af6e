"""The `.metadata` pickle of a distributed checkpoint, as plain records."""

from typing import Any, NamedTuple

from .._base.dtypes import DTYPES
from .._base.errors import FAULTS, CorruptCheckpointError, UnsupportedError, quote
from .._base.limits import Budget
from .._graph.nodes import Call, Dict, Global, Node, meaning, pairs
from .._io.folders import confined
from .._table.records import INT64_MAX, MAX_AXES, Problem, Shape

#: The keys and list positions that lead to an item.
Path = tuple[str | int, ...]
_LONGEST_TRANSFORM = 100


class Place(NamedTuple):
    """Where one `torch.save` lies, and the transforms that it went through, if any."""

    file: str
    span: range
    transform: str | None


class Chunk(NamedTuple):
    offsets: Shape
    shape: Shape
    place: Place


class Declared(NamedTuple):
    """A tensor. Its `dtype` is `None` if the writer left that to the chunks."""

    dtype: str | None
    shape: Shape
    chunks: list[Chunk]


class Item(NamedTuple):
    """One entry of the flattened state: a tensor, the place of another value, or a problem."""

    path: Path
    value: Declared | Place | Problem


def _malformed(what: str) -> CorruptCheckpointError:
    return CorruptCheckpointError(f"the metadata has no valid {what}")


def _class_name(node: Node) -> str | None:
    function = meaning(node.function) if type(node) is Call else None
    return function.name if type(function) is Global else None


def _size(node: Node, what: str) -> int:
    if type(node) is not int or not 0 <= node <= INT64_MAX:
        raise _malformed(what)
    return node


class _Reader:
    """A pickle can use one value in many places, so each look at one is charged for."""

    def __init__(self, steps: Budget) -> None:
        self._steps = steps
        self._places: dict[tuple[str, Shape | None], Place] = {}
        self._files: dict[str, str] = {}

    def entries(self, node: Node, what: str) -> list[tuple[Node, Node]]:
        if type(node) is not Dict:
            raise _malformed(what)
        self._steps.spend(len(node.entries))
        return [(meaning(key), meaning(value)) for key, value in pairs(node.entries)]

    def by_name(self, node: Node, what: str) -> dict[str, Node]:
        entries = self.entries(node, what)
        if not all(type(key) is str for key, _ in entries):
            raise _malformed(what)
        return dict(entries)

    def fields(self, node: Node, what: str) -> dict[str, Node]:
        return self.by_name(meaning(node.state) if type(node) is Call else None, what)

    def sequence(self, node: Node, what: str) -> list[Any]:
        if type(node) not in (tuple, list):
            raise _malformed(what)
        self._steps.spend(len(node))
        return [meaning(item) for item in node]

    def shape(self, node: Node, what: str) -> Shape:
        sizes = self.sequence(node, what)
        if len(sizes) > MAX_AXES:
            raise UnsupportedError(f"it has {len(sizes)} axes, and NumPy allows {MAX_AXES}")
        return tuple(_size(size, what) for size in sizes)

    def read_places(self, storage_data: Node) -> None:
        for key, value in self.entries(storage_data, "storage_data"):
            index, info = self.fields(key, "index"), self.fields(value, "storage entry")
            name, offsets, file = index.get("fqn"), index.get("offset"), info.get("relative_path")
            if type(name) is not str or type(file) is not str:
                raise _malformed("storage entry")
            if file not in self._files:
                self._files[file] = confined(file)
            start, length = (_size(info.get(field), field) for field in ("offset", "length"))
            transforms = self.sequence(info.get("transform_descriptors") or (), "transforms")
            if not all(type(transform) is str for transform in transforms):
                raise _malformed("transforms")
            transform = ", ".join(name[:_LONGEST_TRANSFORM] for name in transforms) or None
            place = Place(self._files[file], range(start, start + length), transform)
            where = name, None if offsets is None else self.shape(offsets, "offset")
            if self._places.setdefault(where, place) != place:
                raise CorruptCheckpointError(f"it stores {quote(name)} twice, so it is ambiguous")

    def _place(self, name: str, offsets: Shape | None) -> Place:
        if (name, offsets) not in self._places:
            what = "it" if offsets is None else f"its piece at {list(offsets)}"
            raise CorruptCheckpointError(f"the metadata does not say where {what} is stored")
        return self._places[name, offsets]

    def value(self, name: str, node: Node) -> Declared | Place:
        if _class_name(node) == "BytesStorageMetadata":
            return self._place(name, None)
        fields = self.fields(node, "description of it")
        chunks: dict[Shape, Chunk] = {}
        for chunk in self.sequence(fields.get("chunks"), "chunks"):
            box = self.fields(chunk, "chunk")
            offsets, sizes = (self.shape(box.get(field), field) for field in ("offsets", "sizes"))
            if 0 not in sizes:
                new = Chunk(offsets, sizes, self._place(name, offsets))
                if chunks.setdefault(offsets, new) != new:
                    raise CorruptCheckpointError(f"its pieces overlap at element {list(offsets)}")
        dtype, shape = self._dtype(fields.get("properties")), self.shape(fields.get("size"), "size")
        return Declared(dtype, shape, list(chunks.values()))

    def _dtype(self, properties: Node) -> str | None:
        if properties is None:
            return None
        state = meaning(properties.state) if type(properties) is Call else None
        if type(state) is tuple and state:
            dtype = meaning(state[0])
        else:
            dtype = self.by_name(state, "properties").get("dtype")
        if type(dtype) is not Global or dtype.module != "torch":
            raise _malformed("dtype")
        if dtype.name not in DTYPES:
            raise UnsupportedError(f"its dtype {quote(dtype.name)} is unknown")
        return dtype.name

    def path(self, name: str, node: Node) -> Path:
        """The planner's path for a name. The name stands alone unless the path spells it."""
        path = self.sequence(node, "path") if type(node) in (tuple, list) else []
        if path and all(type(s) is str or (type(s) is int and 0 <= s <= INT64_MAX) for s in path):
            steps = list(map(str, path))
            if sum(map(len, steps)) <= len(name) and ".".join(steps) == name:
                return tuple(path)
        return (name,)


def read_items(root: Node, steps: Budget) -> dict[str, Item]:
    """What a parsed `.metadata` lists, by flattened name."""
    reader, root = _Reader(steps), meaning(root)
    if _class_name(root) != "Metadata":
        raise CorruptCheckpointError("it is not the metadata of a distributed checkpoint")
    fields = reader.fields(root, "fields")
    reader.read_places(fields.get("storage_data"))
    # A planner of the user's own may keep anything here.
    planned = fields.get("planner_data")
    entries = reader.entries(planned, "planner_data") if type(planned) is Dict else []
    paths = {name: path for name, path in entries if type(name) is str}
    items = {}
    for name, node in reader.by_name(fields.get("state_dict_metadata"), "list of items").items():
        value: Declared | Place | Problem
        try:
            value = reader.value(name, node)
        except FAULTS as error:
            value = Problem.of(error)
        items[name] = Item(reader.path(name, paths.get(name)), value)
    return items
