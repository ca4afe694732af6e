"""What the sharded formats share: their files, one set of limits, and tensors made of pieces."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence

from .._base.errors import CorruptCheckpointError, Within, listing, quote
from .._base.limits import Budget
from .._io.folders import Folder
from .._io.sources import Source
from .._model.nodes import Call, Dict, Node, Set, Sparse
from .._model.records import DEFLATED, Problem, Shape, StoredPiece, Tensor, check_shape, row_major
from .._model.table import SHARDING_INFO, Table
from .._model.tiling import find_flaw
from .._read.context import Context
from .single import open_range


class Shards:
    """A folder's files, each opened once, and what parsing them has cost in all."""

    def __init__(self, context: Context, folder: Folder) -> None:
        self.context, self._folder = context, folder
        self._sources: dict[str, Source | None] = {}
        limits = context.limits
        self.names = Budget("max_tensors", limits.max_tensors, "the number of tensor names")
        self.steps = Budget("max_objects", limits.max_objects, "the steps taken to list the shards")

    def open(self, files: Iterable[str]) -> None:
        """Open these files together. One that is missing is an error only when it is needed."""
        new = [file for file in dict.fromkeys(files) if file not in self._sources]
        for file, source in zip(new, self._folder.find_all(new), strict=True):
            self._sources[file] = source and self.context.adopt(source)

    def require(self, file: str) -> None:
        """Open a file that the caller named, so that its absence is a `FileNotFoundError`."""
        self._sources[file] = self.context.adopt(self._folder.open(file))

    def source(self, file: str) -> Source:
        self.open([file])
        source = self._sources[file]
        if source is None:
            raise CorruptCheckpointError(
                f"the file {quote(file)} is missing; download or copy it again"
            )
        return source

    def parse(self, file: str, span: range | None = None, roots: Sequence[str] = ()) -> Table:
        """The checkpoint that fills a file, or a span of it."""
        source = self.source(file)
        start, end = (0, source.size) if span is None else (span.start, span.stop)
        with Within(f"file {quote(file)}"):
            table = open_range(self.context, source, start, end, roots)
            # A backend bounds only the one parse.
            pickles = (r for r in table.records() if r.name.lower().endswith(b".pkl"))
            self.context.charge(sum(r.size for r in pickles if r.method == DEFLATED))
        return table

    def rows(self, table: Table, origin: Hashable) -> list[tuple[str, Tensor]]:
        """One table's rows, counted, and told apart from those of any other origin."""
        self.names.spend(len(table))
        rows = table.rows()
        self.context.charge(sum(len(name) for name, _ in rows), "the text of the tensors' names")
        self.steps.spend(sum(name.count(".") + 1 for name, _ in rows))
        return [(name, tagged(tensor, origin)) for name, tensor in rows]


def tagged(tensor: Tensor, origin: Hashable) -> Tensor:
    """A tensor whose identity is its own among those of other files."""
    return tensor._replace(identity=(origin, tensor.identity))


def saved_object(table: Table, origin: Hashable) -> Node:
    """A table's structure, with the tensors that `Shards.rows` gives. Ask only once for each."""
    # Each node is held beside its result, so that its id stays its own.
    done: dict[int, tuple[Node, Node]] = {}
    mutable: list[Node] = []

    def converted(node: Node) -> Node:
        kind = type(node)
        if kind is Tensor:
            return tagged(node, origin)
        if kind not in (tuple, list, Dict, Set, Call, Sparse):
            return node
        if id(node) not in done:
            if kind is tuple:
                rebuild(node)
            elif kind is Sparse:
                parts = tuple((name, tagged(part, origin)) for name, part in node.parts)
                done[id(node)] = node, node._replace(parts=parts)
            else:
                done[id(node)] = node, node
                mutable.append(node)
        return done[id(node)][1]

    def rebuild(top: tuple[Node, ...]) -> None:
        path = [(top, iter(top))]
        while path:
            node, pending = path[-1]
            inner = next((x for x in pending if type(x) is tuple and id(x) not in done), None)
            if inner is None:
                done[id(node)] = path.pop()[0], tuple(map(converted, node))
            else:
                path.append((inner, iter(inner)))

    root = converted(table.graph().root)
    while mutable:
        node = mutable.pop()
        if type(node) is list:
            node[:] = map(converted, node)
        elif type(node) is Call:
            node.args, node.state = converted(node.args), converted(node.state)
            node.items, node.entries = converted(node.items), converted(node.entries)
            node.meaning = converted(node.meaning)
        else:
            converted(node.entries if type(node) is Dict else node.items)
    return root


def assembled(name: str, dtype: str, shape: Shape, pieces: Iterable[StoredPiece]) -> Tensor:
    """The tensor that pieces make up. It has a problem unless they tile it."""
    check_shape(shape, shape)
    # A rank with no share of a tensor saves an empty piece, at offsets that mean nothing.
    kept = sorted((piece for piece in pieces if 0 not in piece.shape), key=lambda p: p.offsets)
    tensor = Tensor(name, dtype, shape, row_major(shape), pieces=tuple(kept))
    flaw = find_flaw(shape, [(piece.offsets, piece.shape) for piece in kept])
    if flaw is None:
        return tensor
    files = dict.fromkeys(kept[at].file for at in flaw.pieces)
    cause = f", in {listing(files)}" if files else "; a shard may be missing"
    return tensor._replace(problem=Problem("corrupt", flaw.text + cause))


def inherit(whole: Table, parts: Sequence[Table]) -> Table:
    """Give a folder's table what its files' tables say. Of headers that differ, the first wins."""
    whole.metadata = {
        key: text
        for part in reversed(parts)
        for key, text in part.metadata.items()
        if key != SHARDING_INFO
    }
    whole.skip_data = any(part.skip_data for part in parts)
    whole.continues = any(part.continues for part in parts)
    whole.globals = lambda: {name for part in parts for name in part.globals()}
    whole.records = lambda: [record for part in parts for record in part.records()]
    return whole
