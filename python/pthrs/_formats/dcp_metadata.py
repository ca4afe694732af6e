"""The `.metadata` pickles of a distributed checkpoint, as columns.

A large job has a million pieces, so each field is read for all of them at once.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from .._base.dtypes import DTYPES, Array
from .._base.errors import FAULTS, CorruptCheckpointError, UnsupportedError, quote
from .._base.limits import Budget, Cost
from .._graph.nodes import Call, Dict, Global, Node, meaning, pairs
from .._io.folders import confined
from .._table.browsing import NONE, Browser
from .._table.records import INT64_MAX, MAX_AXES, Problem, Shape, check_shape
from .._table.tiling import lies_outside
from .._table.vectors import firsts, spread, unpadded, vector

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
        return self._make(column[chosen] for column in self)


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


class Metadata:
    """What some metadata files say between them. Each rank writes one if they do not coordinate.

    Attributes:
        items: By flattened name.
        files, transforms: The position of each data file's name, and of each list of extensions
            that data went through. The first of those lists is the empty one.
    """

    def __init__(self, memory: Budget) -> None:
        self.items: dict[str, Item] = {}
        self.files: dict[str, int] = {}
        self.transforms = {"": 0}
        self._memory = memory
        self._positions: dict[str, int] = {}
        self._entries: list[Entries] = []

    def add(self, browser: Browser) -> None:
        """Read one file."""
        file = _MetadataFile(_Fields(browser, self._memory), self.files, self.transforms)
        for name, item in zip(file.names, file.items, strict=True):
            self._positions.setdefault(name, len(self._positions))
            self.items[name] = _reconciled(self.items.get(name, item), item)
        positions = vector(map(self._positions.__getitem__, file.names))
        self._entries.append(file.entries._replace(item=positions[file.entries.item]))

    def entries(self) -> Entries:
        """Return those of all the files in turn, without any of an item that has a problem."""
        parts = self._entries
        axes = max(len(part.shape) for part in parts)
        self._memory.spend(sum(len(part.item) for part in parts) * axes * Cost.AXIS)
        entries = Entries(
            item=np.concatenate([part.item for part in parts]),
            corner=np.hstack([_with_rows(part.corner, axes, 0) for part in parts]),
            shape=np.hstack([_with_rows(part.shape, axes, 1) for part in parts]),
            places=Places._make(np.hstack([np.array(part.places) for part in parts])),
        )
        is_sound = np.array([item.problem is None for item in self.items.values()], bool)
        return entries if is_sound.all() else entries.take(is_sound[entries.item])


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


class _MetadataFile:
    """Reads one pickle. A fault in the description of one item becomes that item's problem.

    Attributes:
        names, items: Its items, to whose positions here its `entries` refer.
    """

    def __init__(self, fields: _Fields, files: dict[str, int], transforms: dict[str, int]) -> None:
        self._fields = fields
        self._browser = browser = fields.browser
        self._problems: dict[int, Problem] = {}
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
        stored = self._read_storage(storage_data, files, transforms)

        sizes, chunks, properties = fields.attributes(descriptions, "size", "chunks", "properties")
        is_tensor = ~self._are_saved_whole(descriptions, sizes, chunks)
        shapes = fields.tuples(sizes, padding=1)
        self._fault(is_tensor & (shapes.lengths < 0), _no_valid("size"))
        dtypes = self._read_dtypes(properties)
        self.entries = self._read_entries(is_tensor, chunks, shapes, stored)

        paths = _planned_paths(browser.nodes(planner_data)[0])
        self.items: list[Item] = []
        for position, shape in enumerate(unpadded(shapes.matrix, shapes.lengths)):
            name = self.names[position]
            path = _checked_path(name, paths.get(name), fields.memory)
            if position in self._problems:
                self.items.append(Item(path, problem=self._problems[position]))
            elif is_tensor[position]:
                self.items.append(_tensor_item(path, shape, dtypes[position]))
            else:
                self.items.append(Item(path))

    def _fault(self, is_faulty: Array, text: str) -> None:
        for position in np.flatnonzero(is_faulty).tolist():
            self._problems.setdefault(position, Problem("corrupt", text))

    def _read_storage(
        self, storage_data: Array, files: dict[str, int], transforms: dict[str, int]
    ) -> _Stored:
        fields = self._fields
        indices, infos = fields.mapping(storage_data, "storage_data")
        fqns, saved_offsets = fields.attributes(indices, "fqn", "offset")
        paths, start, length, descriptors = fields.attributes(
            infos, "relative_path", "offset", "length", "transform_descriptors"
        )
        name, names = self._browser.texts(fqns)
        path, relative_paths = self._browser.texts(paths)
        offsets = fields.tuples(saved_offsets, padding=0)
        for what, is_invalid in (
            ("storage entry", (name < 0) | (path < 0)),
            ("offset", (start < 0) | ((offsets.lengths < 0) & (saved_offsets != NONE))),
            ("length", length < 0),
        ):
            if is_invalid.any():
                raise CorruptCheckpointError(_no_valid(what))

        positions = {text: position for position, text in enumerate(self.names)}
        item = vector(positions.setdefault(text, len(positions)) for text in names)[name]
        file = vector(files.setdefault(confined(text), len(files)) for text in relative_paths)[path]
        places = Places(file, start, length, self._read_transforms(descriptors, transforms))
        return _Stored(item, offsets, places)

    def _read_transforms(self, descriptors: Array, transforms: dict[str, int]) -> Array:
        """Return the position in `transforms` of each list of extensions, adding the new ones."""
        found = np.zeros(len(descriptors), np.int64)
        given = np.flatnonzero(descriptors != NONE)
        lengths, items = self._fields.sequences(descriptors[given])
        positions, texts = self._browser.texts(items)
        if (lengths < 0).any() or (positions < 0).any():
            raise CorruptCheckpointError(_no_valid("transforms"))
        names = [texts[position][:_LONGEST_TRANSFORM] for position in positions.tolist()]
        ends = lengths.cumsum()
        bounds = zip((ends - lengths).tolist(), ends.tolist(), strict=True)
        lists = (", ".join(names[first:last]) for first, last in bounds)
        found[given] = vector(transforms.setdefault(text, len(transforms)) for text in lists)
        return found

    def _are_saved_whole(self, descriptions: Array, sizes: Array, chunks: Array) -> Array:
        """Return which items are not tensors."""
        is_whole = (sizes == NONE) & (chunks == NONE)
        nodes = self._browser.nodes(descriptions[is_whole])
        is_whole[is_whole.copy()] = [_class_name(node) == "BytesStorageMetadata" for node in nodes]
        return np.asarray(is_whole)

    def _read_dtypes(self, properties: Array) -> list[str | None]:
        """Return the dtype in each item's properties, whose state is a tuple or else a dict."""
        states = self._browser.states(properties)
        lengths, items = self._fields.sequences(states)
        handles = self._fields.attributes(properties, "dtype")[0].copy()
        filled = lengths[lengths > 0]
        handles[lengths > 0] = items[filled.cumsum() - filled]

        distinct = list(set(handles.tolist()))
        nodes = dict(zip(distinct, self._browser.nodes(vector(distinct)), strict=True))
        dtypes: list[str | None] = [None] * len(properties)
        for position in np.flatnonzero(properties != NONE).tolist():
            node = nodes[int(handles[position])]
            if type(node) is not Global or node.module != "torch":
                self._problems.setdefault(position, Problem("corrupt", _no_valid("dtype")))
            elif node.name not in DTYPES:
                error = UnsupportedError(f"its dtype {quote(node.name)} is unknown")
                self._problems.setdefault(position, Problem.of(error))
            else:
                dtypes[position] = node.name
        return dtypes

    def _read_entries(
        self, is_tensor: Array, chunks: Array, shapes: _Tuples, stored: _Stored
    ) -> Entries:
        """Return an entry for each chunk that is not empty, and then for each other item."""
        counts, boxes = self._fields.sequences(chunks)
        self._fault(is_tensor & (counts < 0), _no_valid("chunks"))
        item = spread(np.maximum(counts, 0))[0]
        saved_offsets, saved_sizes = self._fields.attributes(boxes, "offsets", "sizes")
        offsets = self._fields.tuples(saved_offsets, padding=0)
        sizes = self._fields.tuples(saved_sizes, padding=1)
        for what, tuples in (("offsets", offsets), ("sizes", sizes)):
            self._fault(np.bincount(item[tuples.lengths < 0]), _no_valid(what))

        # A rank with no share of a tensor lists an empty chunk, at offsets that mean nothing.
        is_filled = sizes.matrix.all(axis=0)
        ndim = shapes.lengths[item]
        misfits = is_filled & ((offsets.lengths != ndim) | (sizes.lengths != ndim))
        for chunk in np.flatnonzero(misfits).tolist():
            if item[chunk] not in self._problems:
                text = lies_outside(shapes.get(item[chunk]), offsets.get(chunk), sizes.get(chunk))
                self._problems[int(item[chunk])] = Problem("corrupt", text)

        kept = np.flatnonzero(is_filled & ~misfits)
        others = np.flatnonzero(~is_tensor)
        axes = max(len(offsets.matrix), len(sizes.matrix), len(stored.offsets.matrix))
        self._fields.memory.spend((len(kept) + len(stored.item)) * axes * Cost.AXIS)
        no_box = np.zeros((axes, len(others)), np.int64)
        item = np.append(item[kept], others)
        corner = np.hstack([_with_rows(offsets.matrix[:, kept], axes, 0), no_box])
        shape = np.hstack([_with_rows(sizes.matrix[:, kept], axes, 1), no_box + 1])
        lengths = np.append(ndim[kept], np.full(len(others), -1))
        row = self._find(stored, item, _Tuples(corner, lengths))
        found = np.flatnonzero(row >= 0)
        return Entries(
            item[found], corner[:, found], shape[:, found], stored.places.take(row[found])
        )

    def _find(self, stored: _Stored, item: Array, offsets: _Tuples) -> Array:
        """Return the row of the `storage_data` for each item at its offsets, or -1."""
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
