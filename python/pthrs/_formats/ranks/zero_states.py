"""What DeepSpeed's two kinds of file say: `*_optim_states.pt` and `*_model_states.pt`."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

from ..._base.dtypes import Array
from ..._base.errors import CorruptCheckpointError, UnsupportedError, quote
from ..._base.limits import Budget
from ..._graph.nodes import Node
from ..._table.records import Shape
from ..._table.table import Note, Table
from ..._table.vectors import unpadded, vector
from ..shards import Shards
from .files import within
from .names import foreign
from .values import count, excerpt, malformed

T = TypeVar("T")
#: What must be the same on every rank of one save, by the words for it in a message.
Facts: TypeAlias = Mapping[str, object]

_STATE = "optimizer_state_dict"
_OPTIMIZER_KEYS = (
    "fp32_flat_groups",
    "single_partition_of_fp32_groups",
    "partition_count",
    "param_alignment_paddings",
    "ds_zero_partition_groups",
)
# Optimizers count their steps in their groups or in their state.
_STEPS = [
    (_STATE, inner, part, 0, "step")
    for inner in (_STATE, "base_optimizer_state")
    for part in ("param_groups", "state")
]
_PROGRESS = ("global_steps", "global_samples", "dp_world_size", "ds_version")
_MODEL_KEYS = (
    "param_shapes",
    "frozen_param_shapes",
    "frozen_param_fragments",
    "shared_params",
    "buffer_names",
    "mp_world_size",
    "module",
)
_MODULE = "module."
# torch's `checkpoint_wrapper` is a step in its parameters' names, but not in the state dict's.
_WRAPPER = "_checkpoint_wrapped_module."
_MOST_PADDING = 1 << 32


class Optimizer(NamedTuple):
    #: It is of stage 3, which cuts each parameter. The others cut each group.
    cuts_each: bool
    ranks: int
    #: Of the master weights.
    slots: Array
    #: For each group, the padding that follows each parameter. It may have no groups.
    gaps: list[Shape]
    facts: Facts


class Model(NamedTuple):
    #: The shapes of the parameters in each optimizer group, and of the others.
    groups: list[dict[str, Shape]]
    frozen: dict[str, Shape]
    #: The slots of this rank's parts of the frozen ones.
    fragments: dict[str, int]
    #: From an alias to the parameter's first name.
    shared: dict[str, str]
    buffers: set[str]
    #: For each tensor in the state dict: its slot, what it shares with its ties, and its shape.
    module: dict[str, tuple[int, int, Shape]]
    #: The state dict's keys whose values are no tensors.
    others: list[str]
    notes: list[Note]
    progress: Facts


def _experts() -> UnsupportedError:
    return UnsupportedError(
        "it was saved by DeepSpeed with expert parallelism, and only the model's code can join that"
    )


def listed_twice(file: str) -> CorruptCheckpointError:
    return CorruptCheckpointError(f"file {quote(file)}: it lists a parameter twice")


def _scalar(node: Node) -> Any:
    return node if type(node) is str or (type(node) is int and node.bit_length() < 64) else None


def read_optimizer(file: str, table: Table, memory: Budget) -> Optimizer:
    paths = [*((_STATE, key) for key in _OPTIMIZER_KEYS), ("ds_version",), *_STEPS]
    values, (each, groups, counts, gaps, experts, version, *steps) = excerpt(table, paths, memory)
    with within(file):
        if each is None and groups is None:
            raise UnsupportedError("it holds no master weights of ZeRO stage 1, 2 or 3")
        listed = [counts] if type(counts) is int else counts
        if len(ranks := set(values.counts(listed, "partition_count"))) > 1 or experts is not None:
            raise _experts()
        weights = values.items(groups if each is None else each, "master weights")
        slots = [count(values.slot(node), "master weights") for node in weights]
        if not slots or not all(ranks or [0]):
            raise malformed("partition_count" if slots else "master weights")
        gaps = [values.counts(own, "paddings") for own in values.items(gaps or (), "paddings")]
        if any(max(own, default=0) > _MOST_PADDING for own in gaps):
            raise malformed("paddings")
    crcs = table.columns().tensors.crc
    # A step that is a tensor is known by its CRC.
    taken = [s if (slot := values.slot(s)) is None else f"CRC {crcs[slot]:08x}" for s in steps]
    facts = {
        "stage": "1 or 2" if each is None else "3",
        "number of ranks": (number := ranks.pop()),
        "number of groups": len(slots),
        "padding of parameters": gaps,
        "DeepSpeed version": _scalar(version),
        "optimizer's step": next((step for step in map(_scalar, taken) if step is not None), None),
    }
    return Optimizer(each is not None, number, vector(slots), gaps, facts)


def read_progress(table: Table, memory: Budget) -> Facts:
    """How far the run had got when a model's file was saved."""
    found = excerpt(table, [(key,) for key in _PROGRESS], memory)[1]
    return dict(zip(_PROGRESS, map(_scalar, found), strict=True)) | {"tensor count": table.length}


def read_model(file: str, table: Table, shards: Shards) -> Model:
    shards.count(table)
    memory = shards.context.parsing().memory
    values, found = excerpt(table, [(key,) for key in _MODEL_KEYS], memory)
    groups, frozen, fragments, shared, buffers, parallel, state_dict = found

    def optional(node: Node, what: str) -> dict[str, Node]:
        return {} if node is None else values.mapping(node, what)

    def shapes(node: Node, what: str) -> dict[str, Shape]:
        return {name: values.shape(own, what) for name, own in optional(node, what).items()}

    with within(file):
        if type(parallel) is int and parallel > 1:
            raise UnsupportedError(
                "it was saved by DeepSpeed with tensor parallelism, and only the model's code "
                "can join that"
            )
        groups = [shapes(own, "param_shapes") for own in values.items(groups, "param_shapes")]
        frozen = shapes(frozen, "frozen_param_shapes")
        parts = optional(fragments, "frozen_param_fragments")
        what = "frozen_param_fragments"
        fragments = {n: count(values.slot(parts.get(n)), what) for n in frozen if parts}
        shared = {a: n for a, n in optional(shared, "shared_params").items() if type(n) is str}
        buffers = {n for n in values.items(buffers or (), "buffer_names") if type(n) is str}
    shards.names.spend(sum(map(len, groups)) + len(frozen) + len(shared))

    tensors, slots, _ = table.columns()
    ties, own = tensors.ties(slots), unpadded(tensors.shape[:, slots], tensors.ndim[slots])
    rows = zip(slots.tolist(), (slots if ties is None else ties).tolist(), own, strict=True)
    named = zip(table.names(), rows, strict=True)
    module = {name[len(_MODULE) :]: row for name, row in named if name.startswith(_MODULE)}
    inside = (note for note in table.notes() if note.name.startswith(_MODULE))
    notes = [note._replace(name=note.name[len(_MODULE) :]) for note in inside]
    progress = read_progress(table, memory)

    def key(name: str) -> str:
        return name if name in module else name.replace(_WRAPPER, "")

    def keyed(named: Mapping[str, T]) -> dict[str, T]:
        if len(found := {key(name): value for name, value in named.items()}) < len(named):
            raise listed_twice(file)
        return found

    parameters = list(map(keyed, groups)), keyed(frozen), keyed(fragments)
    shared = {key(alias): key(name) for alias, name in shared.items()}
    others = values.beside_tensors(state_dict)
    return Model(*parameters, shared, set(map(key, buffers)), module, others, notes, progress)


def agree(files: Sequence[str], facts: Sequence[Facts]) -> None:
    """Raise unless every file says what the first does."""
    for file, own in zip(files, facts, strict=True):
        for what, expected in facts[0].items():
            if own[what] != expected:
                found, due = quote(str(own[what])), quote(str(expected))
                raise foreign(file, f"its {what} is {found}, but {due} in {quote(files[0])}")
