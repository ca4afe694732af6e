"""What the rules share: the graph, the limits, and the record of all that they change."""

from _compat_pickle import IMPORT_MAPPING, NAME_MAPPING

from ..._base.errors import quote, warn
from ..._base.limits import Budget, Cost, Memory
from ..._graph.nodes import Call, Dict, Global, Node, Sparse, meaning, modern_name
from ..._read.context import Context
from ..._table.lossless import Lossless
from ..builder import _type_name as type_name
from ..numpy_values import short_text
from ..traits import function_name

ALLOCATORS = ("copyreg._reconstructor", "copyreg.__newobj__")
_DEEPEST_CLASS = 8
_TYPES_LISTED = 100


def dotted(node: Node) -> str:
    """Today's name for a global, or for what `getattr` takes from one. Else nothing."""
    steps: list[str] = []
    while type(node := meaning(node)) is Call and len(steps) < _DEEPEST_CLASS:
        name = meaning(node.args[1]) if len(node.args) == 2 else None
        if function_name(node.function) != "builtins.getattr" or not isinstance(name, str | bytes):
            return ""
        if len(name) > 200:
            return ""
        steps.append(name if type(name) is str else short_text(name))
        node = node.args[0]
    if type(node) is not Global:
        return ""
    # Protocol 2 spells the standard library as Python 2 did.
    usual = IMPORT_MAPPING.get(node.module, node.module), node.name
    symbol = Global(*NAME_MAPPING.get((node.module, node.name), usual))
    return ".".join([modern_name(symbol), *reversed(steps)])


def class_name(call: Call) -> str:
    """The class of what a call makes, or else its function."""
    name = dotted(call.function) or type_name(call)
    if name in ALLOCATORS and call.args:
        return dotted(call.args[0]) or name
    return name


def mapping(name: str, entries: list[Node], attributes: Dict | None = None) -> Call:
    """An `OrderedDict` or a `Counter`."""
    made = Call(Global("collections", name), ())
    made.entries, made.state, made.meaning = entries, attributes, Dict(entries)
    return made


class Job:
    """One graph's conversion."""

    def __init__(self, graph: Lossless, context: Context, for_torch: bool) -> None:
        self.graph, self.for_torch, self.limits = graph, for_torch, context.limits
        self.steps = Budget("max_objects", context.limits.max_objects, "the steps to make it plain")
        self.memory = Memory(context.limits)
        self.memory.allow_for(context.size)
        self._label = context.label
        self._changes: dict[str, set[str]] = {}
        self._losses: set[str] = set()
        #: The ids of the objects that one of `ALLOCATORS` made, as NEWOBJ would have.
        self.allocated: set[int] = set()
        #: By the id of their first argument, the discarded calls that no rule has yet taken up.
        self.effects: dict[int, list[Call]] = {}
        for effect in graph.effects:
            subject = meaning(effect.args[0]) if effect.args else None
            self.effects.setdefault(id(subject), []).append(effect)

    def charge(self, count: int, each: int = Cost.STEP) -> None:
        """For work that a shared value can multiply."""
        self.steps.spend(count)
        self.memory.spend(count * each)

    def is_tensor(self, node: Node) -> bool:
        return type(meaning(node)) is Sparse or self.graph.slot(node) is not None

    def changed(self, old: str, new: str) -> None:
        self._changes.setdefault(new, set()).add(old)

    def lost(self, what: str) -> None:
        self._losses.add(what)

    def warn(self) -> None:
        changes = sorted(self._changes.items())
        said = [f"{_listed([*map(quote, old)])} to {new}" for new, old in changes]
        parts = [f"changed {'; '.join(said)}"] * bool(said)
        parts += [f"left out {_listed(list(self._losses))}"] * bool(self._losses)
        if parts:
            warn(f"{self._label}: plain {'; and '.join(parts)}")


def _listed(items: list[str]) -> str:
    more = len(items) - _TYPES_LISTED
    return ", ".join(sorted(items)[:_TYPES_LISTED]) + f" and {more} more" * (more > 0)
