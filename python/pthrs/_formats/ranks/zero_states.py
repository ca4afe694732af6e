"""What DeepSpeed's two kinds of file say: `*_optim_states.pt` and `*_model_states.pt`."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeAlias, TypeVar

from ..._base.dtypes import Array
from ..._base.errors import CorruptCheckpointError, UnsupportedError, quote
from ..._base.limits import Budget
from ..._graph.nodes import Node
from ..._table.records import Shape
from ..._table.table import Note, Path, Table
from ..._table.vectors import unpadded, vector
from ..fields import FieldReader, count, excerpt, malformed
from ..pieces import of_another_run
from ..shards import Shards
from .files import ExtraState, read_extra_state, within

T = TypeVar("T")
#: What must be the same on every rank of one save, by the words for it in a message.
Facts: TypeAlias = Mapping[str, object]

#: How the names of the state dict's tensors start in a model's file.
MODULE = "module."

_STATE = "optimizer_state_dict"
_OPTIMIZER_KEYS = (
    "fp32_flat_groups",
    "single_partition_of_fp32_groups",
    "partition_count",
    "param_alignment_paddings",
    "ds_zero_partition_groups",
)
# The wrapped optimizer is under one of two keys, and counts its steps in its groups or its state.
_WRAPPED = (_STATE, "base_optimizer_state")
_STEPS = [(_STATE, key, part, 0, "step") for key in _WRAPPED for part in ("param_groups", "state")]
_RATES = [(_STATE, key, "param_groups", 0, "lr") for key in _WRAPPED]
_PROGRESS_KEYS = ("global_steps", "global_samples", "dp_world_size", "ds_version")
_MODEL_KEYS = (
    "param_shapes",
    "frozen_param_shapes",
    "frozen_param_fragments",
    "shared_params",
    "buffer_names",
    "mp_world_size",
)
# torch's `checkpoint_wrapper` is a step in its parameters' names, but not in the state dict's.
_WRAPPER = "_checkpoint_wrapped_module."
_MOST_PADDING = 1 << 32


class OptimizerFile(NamedTuple):
    """What one rank's optimizer saved.

    Attributes:
        is_stage_3: Stage 3 cuts each parameter among the ranks, and the others cut each group.
        masters: The slots of its flat vectors of master weights.
        paddings: For each group, the elements that follow each parameter. Most saves list none.
    """

    is_stage_3: bool
    rank_count: int
    masters: Array
    paddings: list[Shape]
    facts: Facts


class ModuleTensor(NamedTuple):
    """A tensor of the saved state dict. At stage 3 a parameter's is an empty placeholder."""

    slot: int
    #: Equal for tensors that are the same view.
    tie: int
    shape: Shape


class ModelFile(NamedTuple):
    """What the first rank's model saved, with every name as the state dict spells it.

    Attributes:
        groups, frozen: The shapes of the parameters in each optimizer group, and of the others.
        fragments: The slots of this rank's parts of the frozen parameters.
        aliases: For each further name of a parameter, its first.
        module: The state dict's tensors.
        parallel_size: On how many ranks tensor or sequence parallelism put the model.
    """

    groups: list[dict[str, Shape]]
    frozen: dict[str, Shape]
    fragments: dict[str, int]
    aliases: dict[str, str]
    buffers: set[str]
    module: dict[str, ModuleTensor]
    parallel_size: int
    extra: ExtraState
    notes: list[Note]
    progress: Facts


def needs_the_model(parallelism: str, detail: str = "") -> UnsupportedError:
    return UnsupportedError(
        f"it was saved by DeepSpeed with {parallelism} parallelism, and only the model's code can "
        f"join that{detail}"
    )


def listed_twice(file: str) -> CorruptCheckpointError:
    return CorruptCheckpointError(f"file {quote(file)}: it lists a parameter twice")


def _scalar(node: Node) -> object:
    """Return a node if it is text or a number that is fit to compare and to print."""
    if type(node) is float:
        return repr(node)
    return node if type(node) is str or (type(node) is int and node.bit_length() < 64) else None


def read_optimizer(file: str, table: Table, memory: Budget) -> OptimizerFile:
    paths: list[Path] = [(_STATE, key) for key in _OPTIMIZER_KEYS]
    paths += [("ds_version",), *_STEPS, *_RATES]
    reader, nodes = excerpt(table, paths, memory)
    saved = dict(zip(paths, nodes, strict=True))
    state = dict(zip(_OPTIMIZER_KEYS, nodes, strict=False))
    is_stage_3 = state["fp32_flat_groups"] is not None
    vectors = state["fp32_flat_groups" if is_stage_3 else "single_partition_of_fp32_groups"]
    with within(file):
        if vectors is None:
            raise UnsupportedError("it holds no master weights of ZeRO stage 1, 2 or 3")
        rank_count = _rank_count(reader, state)
        items = reader.items(vectors, "master weights")
        masters = [count(reader.slot(node), "master weights") for node in items]
        if not masters:
            raise malformed("master weights")
        groups = reader.items(state["param_alignment_paddings"] or (), "paddings")
        paddings = [reader.counts(group, "paddings") for group in groups]
        if any(max(group, default=0) > _MOST_PADDING for group in paddings):
            raise malformed("paddings")

    def first_found(candidates: Sequence[Path]) -> object:
        """Return the first value at these paths. One that is a tensor is known by its CRC."""
        for path in candidates:
            slot = reader.slot(saved[path])
            if slot is not None:
                return f"CRC {table.columns().tensors.crc[slot]:08x}"
            if _scalar(saved[path]) is not None:
                return _scalar(saved[path])
        return None

    facts = {
        "stage": "3" if is_stage_3 else "1 or 2",
        "number of ranks": rank_count,
        "number of groups": len(masters),
        "padding of parameters": paddings,
        "DeepSpeed version": _scalar(saved["ds_version",]),
        "optimizer's step": first_found(_STEPS),
        "learning rate": first_found(_RATES),
    }
    return OptimizerFile(is_stage_3, rank_count, vector(masters), paddings, facts)


def _rank_count(reader: FieldReader, state: dict[str, Node]) -> int:
    """Return among how many ranks the optimizer was cut, which it says once or for each group."""
    saved = state["partition_count"]
    counts = set(reader.counts([saved] if type(saved) is int else saved, "partition_count"))
    if len(counts) > 1 or state["ds_zero_partition_groups"] is not None:
        raise needs_the_model("expert")
    if not counts or 0 in counts:
        raise malformed("partition_count")
    return counts.pop()


def read_progress(table: Table, memory: Budget) -> Facts:
    """Return how far the run had got when a model's file was saved."""
    _, nodes = excerpt(table, [(key,) for key in _PROGRESS_KEYS], memory)
    progress = dict(zip(_PROGRESS_KEYS, map(_scalar, nodes), strict=True))
    return progress | {"tensor count": table.length}


def read_model(file: str, table: Table, shards: Shards) -> ModelFile:
    shards.count(table)
    memory = shards.context.parsing().memory
    reader, nodes = excerpt(table, [(key,) for key in _MODEL_KEYS], memory)
    saved = dict(zip(_MODEL_KEYS, nodes, strict=True))

    def mapping(node: Node, what: str) -> dict[str, Node]:
        return {} if node is None else reader.mapping(node, what)

    def shapes(node: Node, what: str) -> dict[str, Shape]:
        return {name: reader.shape(shape, what) for name, shape in mapping(node, what).items()}

    with within(file):
        listed = reader.items(saved["param_shapes"], "param_shapes")
        groups = [shapes(group, "param_shapes") for group in listed]
        frozen = shapes(saved["frozen_param_shapes"], "frozen_param_shapes")
        what = "frozen_param_fragments"
        parts = mapping(saved[what], what)
        fragments = {name: count(reader.slot(parts.get(name)), what) for name in frozen if parts}
        shared = mapping(saved["shared_params"], "shared_params")
        buffers = reader.items(saved["buffer_names"] or (), "buffer_names")
        extra = read_extra_state(table, ("module",), memory)
    shards.names.spend(sum(map(len, groups)) + len(frozen) + len(shared))
    module = _module_tensors(table)

    def key(name: str) -> str:
        """Return the state dict's key for a parameter's name."""
        return name if name in module else name.replace(_WRAPPER, "")

    def keyed(by_name: Mapping[str, T]) -> dict[str, T]:
        by_key = {key(name): value for name, value in by_name.items()}
        if len(by_key) < len(by_name):
            raise listed_twice(file)
        return by_key

    notes = (note for note in table.notes() if note.name.startswith(MODULE))
    return ModelFile(
        groups=[keyed(group) for group in groups],
        frozen=keyed(frozen),
        fragments=keyed(fragments),
        aliases={key(alias): key(name) for alias, name in shared.items() if type(name) is str},
        buffers={key(name) for name in buffers if type(name) is str},
        module=module,
        parallel_size=saved["mp_world_size"] if type(saved["mp_world_size"]) is int else 1,
        extra=extra,
        notes=[note._replace(name=note.name.removeprefix(MODULE)) for note in notes],
        progress=read_progress(table, memory),
    )


def _module_tensors(table: Table) -> dict[str, ModuleTensor]:
    tensors, slots, _ = table.columns()
    ties = tensors.ties(slots)
    ties = slots if ties is None else ties
    shapes = unpadded(tensors.shape[:, slots], tensors.ndim[slots])
    rows = zip(table.names(), map(ModuleTensor, slots.tolist(), ties.tolist(), shapes), strict=True)
    return {name.removeprefix(MODULE): tensor for name, tensor in rows if name.startswith(MODULE)}


def require_agreement(files: Sequence[str], facts: Sequence[Facts]) -> None:
    """Raise unless every file says what the first does."""
    for file, found in zip(files, facts, strict=True):
        for what, due in facts[0].items():
            if found[what] != due:
                raise of_another_run(
                    file,
                    f"its {what} is {quote(str(found[what]))}, but {quote(str(due))} in "
                    f"{quote(files[0])}",
                )
