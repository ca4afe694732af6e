"""A module as its state dict, under the names that `pthrs.load` gives."""

from ..._backends.python.names import Entry, Steps
from ..._base.limits import Cost, exceeded
from ..._graph.nodes import Call, Node, meaning
from ..._table.table import settle
from .job import Job, mapping
from .tensors import detached


class Modules(Steps):
    def __init__(self, job: Job) -> None:
        super().__init__(job.steps)
        self._job = job
        #: By the id of its meaning, each value of a mapping as it was saved.
        self._saved: dict[int, Node] = {}
        self._members: dict[int, list[Entry] | None] = {}

    def keyed(self, entries: list[Node]) -> list[Entry]:
        self._job.memory.spend(len(entries) * Cost.STEP)
        self._saved.update((id(meaning(value)), value) for value in entries[1::2])
        return super().keyed(entries)

    def positional(self, *_: object) -> list[Entry]:
        """No module's name has a position in it."""
        return []

    def _of(self, node: Node) -> list[Entry] | None:
        """A module's tensors and children. `None` for anything else."""
        if type(node) is not Call:
            return None
        if id(node) not in self._members:
            kind, steps = self.call(node)
            named = [(step or "", value) for step, value in steps if value is not None]
            self._members[id(node)] = named if kind == "module" else None
        return self._members[id(node)]

    def state_dict(self, top: Call) -> Call | None:
        """`None` unless it is a module. A child that is its own ancestor is passed over."""
        if (members := self._of(top)) is None:
            return None
        job, rows = self._job, list[Entry]()
        path, inside = [("", top, iter(members))], {id(top)}
        while path:
            prefix, module, pending = path[-1]
            for step, node in pending:
                job.charge(1, Cost.NAME + len(prefix) + len(step))
                if (members := self._of(node)) is None:
                    rows.append((prefix + step, self._saved.get(id(node), node)))
                elif id(node) not in inside:
                    if len(path) >= job.limits.max_depth:
                        raise exceeded("max_depth", job.limits.max_depth, "the nesting of modules")
                    inside.add(id(node))
                    path.append((f"{prefix}{step}.", node, iter(members)))
                    break
            else:
                inside.remove(id(module))
                path.pop()
        named = settle(rows, id).items()
        return mapping(
            "OrderedDict", [x for name, node in named for x in (name, detached(job, node))]
        )
