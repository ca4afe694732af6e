"""The `.metadata` pickles of a distributed checkpoint, as columns.

A large job has a million pieces, so each field is read for all of them at once.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from .._base.dtypes import DTYPES, Array
from .._base.errors import FAULTS, CorruptCheckpointError, Within, quote
from .._base.limits import Budget, Cost
from .._graph.nodes import Call, Dict, Global, Node, meaning, pairs
from .._io.folders import confined
from .._table.browsing import NONE, Browser
from .._table.records import INT64_MAX, MAX_AXES, Problem, Shape, check_shape
from .._table.tiling import lies_outside
from .._table.vectors import firsts, unpadded, vector

#: The keys and list positions that lead to an item.
Path = tuple[str | int, ...]
_LONGEST_TRANSFORM = 100


class Item(NamedTuple):
    """One entry of the flattened state.

    Attributes:
        shape: That of a tensor. `None` for any other value, which is saved whole.
        dtype: `None` too if the writer left it to the pieces.
    """

    path: Path
    shape: Shape | None = None
    dtype: str | None = None
    problem: Problem | None = None


class Places(NamedTuple):
    """Where `torch.save` archives lie.

    Attributes:
        file, transform: Positions in `Metadata.files` and `Metadata.transforms`.
    """

    file: Array
    start: Array
    length: Array
    transform: Array

    def take(self, chosen: Array) -> "Places":
        return Places._make(column[chosen] for column in self)


class Entries(NamedTuple):
    """What ranks saved: the pieces of tensors that are not empty, and other items whole.

    Attributes:
        item: The position in `Metadata.items` of what it belongs to.
        corner, shape: The box of a piece, with a row for each axis.
    """

    item: Array
    corner: Array
    shape: Array
    places: Places

    def take(self, chosen: Array) -> "Entries":
        places = self.places.take(chosen)
        return Entries(self.item[chosen], self.corner[:, chosen], self.shape[:, chosen], places)


class Metadata(NamedTuple):
    """What a checkpoint's metadata says.

    Attributes:
        items: By flattened name.
        entries: Those of every item that has no problem.
        files: The names of the data files.
        transforms: Each list of extensions that data went through. The first is the empty one.
    """

    items: dict[str, Item]
    entries: Entries
    files: list[str]
    transforms: list[str]


def combine(parts: Sequence["MetadataFile"], memory: Budget) -> Metadata:
    """Return what some files say between them. Each rank writes one if they do not coordinate."""
    items: dict[str, Item] = {}
    positions: dict[str, int] = {}
    files: dict[str, int] = {}
    transforms = {"": 0}
    found = []
    for part in parts:
        with Within(f"file {quote(part.file)}"):
            entries = part.entries()
        for name, item in part.items().items():
            items[name] = _reconciled(items.get(name, item), item)
        places = entries.places._replace(
            file=_numbered(part.files, files)[entries.places.file],
            transform=_numbered(part.transforms, transforms)[entries.places.transform],
        )
        item_positions = _numbered(part.names, positions)[entries.item]
        found.append(entries._replace(item=item_positions, places=places))

    axes = max(len(entries.shape) for entries in found)
    memory.spend(sum(len(entries.item) for entries in found) * axes * Cost.AXIS)
    entries = Entries(
        item=np.concatenate([each.item for each in found]),
        corner=np.hstack([_with_rows(each.corner, axes, 0) for each in found]),
        shape=np.hstack([_with_rows(each.shape, axes, 1) for each in found]),
        places=Places._make(np.hstack([np.array(each.places) for each in found])),
    )
    is_sound = np.array([item.problem is None for item in items.values()], bool)
    return Metadata(items, entries.take(is_sound[entries.item]), list(files), list(transforms))


def _numbered(texts: Iterable[str], numbers: dict[str, int]) -> Array:
    """Return each text's number, giving the next to one that has none yet."""
    return vector(numbers.setdefault(text, len(numbers)) for text in texts)


def _reconciled(first: Item, later: Item) -> Item:
    """Return what two ranks' accounts of one item come to."""
    if first.problem or later.problem:
        return first._replace(problem=first.problem or later.problem)
    if (first.shape, first.dtype) != (later.shape, later.dtype):
        text = "ranks disagree on its shape or dtype, so it is ambiguous"
        return first._replace(problem=Problem("corrupt", text))
    return first


def _with_rows(matrix: Array, rows: int, padding: int) -> Array:
    if len(matrix) == rows:
        return matrix
    return np.pad(matrix, ((0, rows - len(matrix)), (0, 0)), constant_values=padding)


def _no_valid(what: str) -> str:
    return f"the metadata has no valid {what}"


class _Tuples(NamedTuple):
    """Sequences of sizes, as the columns of a matrix. One that is not valid has length -1."""

    matrix: Array
    lengths: Array

    def get(self, position: int) -> Shape:
        return tuple(self.matrix[: self.lengths[position], position].tolist())


class _Fields:
    """Reads vectors of handles. A pickle can use one value in many places, so all is charged."""

    def __init__(self, browser: Browser, memory: Budget) -> None:
        self.browser = browser
        self.memory = memory

    def _lengths(self, containers: Array, *, mappings: bool) -> Array:
        lengths = self.browser.lengths(containers, mappings)
        self.memory.spend(int(np.maximum(lengths, 0).sum()) * Cost.STEP)
        return lengths

    def attributes(self, objects: Array, *names: str) -> list[Array]:
        """Return each of these attributes of every object. One that is absent is `NONE`."""
        states = self.browser.states(objects)
        self._lengths(states, mappings=True)
        return [self.browser.lookup(states, name) for name in names]

    def mapping(self, handle: Array, what: str) -> tuple[Array, Array]:
        """Return the keys and the values of one mapping."""
        if self._lengths(handle, mappings=True)[0] < 0:
            raise CorruptCheckpointError(_no_valid(what))
        entries = self.browser.children(handle)
        return entries[::2], entries[1::2]

    def sequences(self, handles: Array) -> tuple[Array, Array]:
        """Return each sequence's length, or -1 for what is not one, and all their items in turn."""
        lengths = self._lengths(handles, mappings=False)
        return lengths, self.browser.children(handles[lengths > 0])

    def tuples(self, handles: Array, padding: int) -> _Tuples:
        """Return sequences of sizes, which have no more items than a tensor can have axes."""
        lengths = self._lengths(handles, mappings=False)
        lengths = np.where(lengths > MAX_AXES, -1, lengths)
        numbers = self.browser.children(handles[lengths > 0])
        axes = int(lengths.max(initial=1))
        self.memory.spend(len(handles) * axes * Cost.AXIS)
        matrix = np.full((axes, len(handles)), padding, np.int64)
        matrix.T[np.arange(axes) < lengths[:, None]] = numbers
        return _Tuples(matrix, np.where((matrix < 0).any(axis=0), -1, lengths))


class _Stored(NamedTuple):
    """The `storage_data`: for an item's name and a piece's offsets, where that is."""

    #: The position of the name among the items, or one beyond them if it is no item's.
    item: Array
    #: Their length is -1 for an item that is saved whole.
    offsets: _Tuples
    places: Places


class _Chunks(NamedTuple):
    """The boxes that the tensors' descriptions list."""

    item: Array
    offsets: _Tuples
    sizes: _Tuples


class MetadataFile:
    """One pickle, as columns. A fault in the description of an item becomes that item's problem.

    It keeps nothing of the parsed pickle, which is by far the larger and so can be let go before
    the chunks are matched with their places.

    Attributes:
        names: Those of its items.
        files, transforms: What the positions in its entries' places refer to.
    """

    def __init__(self, file: str, browser: Browser, memory: Budget) -> None:
        self.file = file
        self._memory = memory
        self._problems: dict[int, Problem] = {}
        fields = _Fields(browser, memory)
        described, storage_data, planner_data = fields.attributes(
            browser.root(), "state_dict_metadata", "storage_data", "planner_data"
        )
        if described[0] == NONE:
            raise CorruptCheckpointError("it is not the metadata of a distributed checkpoint")
        keys, values = fields.mapping(described, "list of items")
        positions, self.names = browser.texts(keys)
        if (positions < 0).any():
            raise CorruptCheckpointError(_no_valid("list of items"))
        # Of names that repeat, the last counts.
        descriptions = vector(dict(zip(positions.tolist(), values.tolist(), strict=True)).values())
        self._stored = self._read_storage(fields, storage_data)

        sizes, chunks, properties = fields.attributes(descriptions, "size", "chunks", "properties")
        self._is_tensor = (sizes != NONE) | (chunks != NONE)
        others = np.flatnonzero(~self._is_tensor)
        classes = map(_class_name, browser.nodes(descriptions[others]))
        self._is_tensor[others] = [name != "BytesStorageMetadata" for name in classes]
        self._shapes = fields.tuples(sizes, padding=1)
        self._fault(self._is_tensor & (self._shapes.lengths < 0), _no_valid("size"))
        self._dtypes = self._read_dtypes(fields, properties)
        self._chunks = self._read_chunks(fields, chunks)
        paths = _planned_paths(browser.nodes(planner_data)[0])
        self._paths = [_checked_path(name, paths.get(name), memory) for name in self.names]

    def _fault(self, is_faulty: Array, text: str) -> None:
        for position in np.flatnonzero(is_faulty).tolist():
            self._problems.setdefault(position, Problem("corrupt", text))

    def _read_storage(self, fields: _Fields, storage_data: Array) -> _Stored:
        indices, infos = fields.mapping(storage_data, "storage_data")
        fqns, saved_offsets = fields.attributes(indices, "fqn", "offset")
        paths, start, length, descriptors = fields.attributes(
            infos, "relative_path", "offset", "length", "transform_descriptors"
        )
        name, names = fields.browser.texts(fqns)
        file, relative_paths = fields.browser.texts(paths)
        offsets = fields.tuples(saved_offsets, padding=0)
        for what, is_invalid in (
            ("storage entry", (name < 0) | (file < 0)),
            ("offset", (start < 0) | ((offsets.lengths < 0) & (saved_offsets != NONE))),
            ("length", length < 0),
        ):
            if is_invalid.any():
                raise CorruptCheckpointError(_no_valid(what))

        self.files = [confined(path) for path in relative_paths]
        transform, self.transforms = _read_transforms(fields, descriptors)
        item = _numbered(names, {text: at for at, text in enumerate(self.names)})[name]
        return _Stored(item, offsets, Places(file, start, length, transform))

    def _read_dtypes(self, fields: _Fields, properties: Array) -> list[str | None]:
        """Return the dtype in each item's properties, whose state is a tuple or else a dict."""
        lengths, items = fields.sequences(fields.browser.states(properties))
        handles = fields.attributes(properties, "dtype")[0].copy()
        filled = lengths[lengths > 0]
        handles[lengths > 0] = items[filled.cumsum() - filled]

        distinct = list(set(handles.tolist()))
        nodes = dict(zip(distinct, fields.browser.nodes(vector(distinct)), strict=True))
        dtypes: list[str | None] = [None] * len(properties)
        for position in np.flatnonzero(properties != NONE).tolist():
            node = nodes[int(handles[position])]
            if type(node) is not Global or node.module != "torch":
                self._problems.setdefault(position, Problem("corrupt", _no_valid("dtype")))
            elif node.name not in DTYPES:
                text = f"its dtype {quote(node.name)} is unknown"
                self._problems.setdefault(position, Problem("unsupported", text))
            else:
                dtypes[position] = node.name
        return dtypes

    def _read_chunks(self, fields: _Fields, lists: Array) -> _Chunks:
        counts, boxes = fields.sequences(lists)
        self._fault(self._is_tensor & (counts < 0), _no_valid("chunks"))
        item = np.arange(len(counts)).repeat(np.maximum(counts, 0))
        offsets, sizes = fields.attributes(boxes, "offsets", "sizes")
        chunks = _Chunks(item, fields.tuples(offsets, padding=0), fields.tuples(sizes, padding=1))
        self._fault(np.bincount(item[chunks.offsets.lengths < 0]), _no_valid("offsets"))
        self._fault(np.bincount(item[chunks.sizes.lengths < 0]), _no_valid("sizes"))
        return chunks

    def items(self) -> dict[str, Item]:
        """Return its items. Some problems are known only once `entries` has been called."""
        items = {}
        shapes = unpadded(self._shapes.matrix, self._shapes.lengths)
        for position, (name, shape) in enumerate(zip(self.names, shapes, strict=True)):
            path = self._paths[position]
            if position in self._problems:
                items[name] = Item(path, problem=self._problems[position])
            elif self._is_tensor[position]:
                items[name] = _tensor_item(path, shape, self._dtypes[position])
            else:
                items[name] = Item(path)
        return items

    def entries(self) -> Entries:
        """Return an entry for each chunk that is not empty, and then for each other item."""
        item, offsets, sizes = self._chunks
        # A rank with no share of a tensor lists an empty chunk, at offsets that mean nothing.
        is_filled = sizes.matrix.all(axis=0)
        ndim = self._shapes.lengths[item]
        misfits = is_filled & ((offsets.lengths != ndim) | (sizes.lengths != ndim))
        for chunk in np.flatnonzero(misfits).tolist():
            if item[chunk] not in self._problems:
                whole = self._shapes.get(item[chunk])
                text = lies_outside(whole, offsets.get(chunk), sizes.get(chunk))
                self._problems[int(item[chunk])] = Problem("corrupt", text)

        kept = np.flatnonzero(is_filled & ~misfits)
        others = np.flatnonzero(~self._is_tensor)
        axes = max(len(offsets.matrix), len(sizes.matrix), len(self._stored.offsets.matrix))
        self._memory.spend((len(kept) + len(self._stored.item)) * axes * Cost.AXIS)
        no_box = np.zeros((axes, len(others)), np.int64)
        item = np.append(item[kept], others)
        corner = np.hstack([_with_rows(offsets.matrix[:, kept], axes, 0), no_box])
        shape = np.hstack([_with_rows(sizes.matrix[:, kept], axes, 1), no_box + 1])
        lengths = np.append(ndim[kept], np.full(len(others), -1))
        row = self._find(item, _Tuples(corner, lengths))
        found = np.flatnonzero(row >= 0)
        places = self._stored.places.take(row[found])
        return Entries(item[found], corner[:, found], shape[:, found], places)

    def _find(self, item: Array, offsets: _Tuples) -> Array:
        """Return the row of the `storage_data` for each item at its offsets, or -1."""
        stored = self._stored
        count = len(stored.item)
        stored_offsets = _with_rows(stored.offsets.matrix, len(offsets.matrix), 0)
        first = firsts(
            np.hstack([stored_offsets, offsets.matrix]),
            np.append(stored.offsets.lengths, offsets.lengths),
            np.append(stored.item, item),
        )
        repeats = np.flatnonzero(first[:count] != np.arange(count))
        places = stored.places
        is_elsewhere = np.array(places.take(repeats)) != np.array(places.take(first[repeats]))
        for position in stored.item[repeats[is_elsewhere.any(axis=0)]].tolist():
            if position < len(self.names):
                name = quote(self.names[position])
                raise CorruptCheckpointError(f"it stores {name} twice, so it is ambiguous")

        row = np.where(first[count:] < count, first[count:], -1)
        for entry in np.flatnonzero(row < 0).tolist():
            if item[entry] not in self._problems:
                is_whole = offsets.lengths[entry] < 0
                what = "it" if is_whole else f"its piece at {list(offsets.get(entry))}"
                text = f"the metadata does not say where {what} is stored"
                self._problems[int(item[entry])] = Problem("corrupt", text)
        return row


def _read_transforms(fields: _Fields, descriptors: Array) -> tuple[Array, list[str]]:
    """Return each list of extensions as a position among the distinct ones, and those as text."""
    given = np.flatnonzero(descriptors != NONE)
    lengths, items = fields.sequences(descriptors[given])
    positions, texts = fields.browser.texts(items)
    if (lengths < 0).any() or (positions < 0).any():
        raise CorruptCheckpointError(_no_valid("transforms"))
    names = [texts[position][:_LONGEST_TRANSFORM] for position in positions.tolist()]
    ends = lengths.cumsum()
    bounds = zip((ends - lengths).tolist(), ends.tolist(), strict=True)
    transforms = {"": 0}
    found = np.zeros(len(descriptors), np.int64)
    found[given] = _numbered((", ".join(names[first:last]) for first, last in bounds), transforms)
    return found, list(transforms)


def _class_name(node: Node) -> str | None:
    function = meaning(node.function) if type(node) is Call else None
    return function.name if type(function) is Global else None


def _tensor_item(path: Path, shape: Shape, dtype: str | None) -> Item:
    try:
        check_shape(shape, shape)
    except FAULTS as error:
        return Item(path, problem=Problem.of(error))
    return Item(path, shape, dtype)


def _planned_paths(planner_data: Node) -> dict[str, Node]:
    """Return the planner's path for each name. A planner of the user's own may keep anything."""
    entries = map(meaning, planner_data.entries) if type(planner_data) is Dict else ()
    return {name: path for name, path in pairs(list(entries)) if type(name) is str}


def _checked_path(name: str, saved: Node, memory: Budget) -> Path:
    """Return a saved path if it spells the name, and otherwise the name alone."""
    path: Sequence[Node] = saved if type(saved) in (tuple, list) else ()
    memory.spend(len(path) * Cost.STEP)
    if path and all(type(s) is str or (type(s) is int and 0 <= s <= INT64_MAX) for s in path):
        steps = list(map(str, path))
        if sum(map(len, steps)) <= len(name) and ".".join(steps) == name:
            return tuple(path)
    return (name,)
