"""Telling that a file which was opened alone is only one rank's part of a checkpoint.

Every load asks, so this module imports the rest of its package only once it has found a part.
"""

import glob
import os
import re
from collections.abc import Iterable
from itertools import compress
from typing import NamedTuple

from ..._base.errors import listing, quote
from ..._read.context import Context
from ..._table.table import SHARDING_INFO, Table

#: The weight of a Llama whose shape shows on how many ranks the model was cut.
QUERIES = "layers.0.attention.wq.weight"

_MERGED_FORMATS = ("zero", "ranks", "llama")
_MASTER_WEIGHTS = (
    "optimizer_state_dict.fp32_flat_groups.",
    "optimizer_state_dict.single_partition_of_fp32_groups.",
)
_NEEDS_THE_MODEL = (
    "only the model's code can join those parts, so use its trainer's converter; "
    "pthrs.rewrite copies the file as it is"
)


class RankPart(NamedTuple):
    """What a file is one rank's part of, and how to get the whole."""

    #: In words that can follow "one rank's part of".
    whole: str
    advice: str
    #: The table's names of the tensors that are parts, or `None` if any of them may be.
    names: frozenset[str] | None = None
    #: False if it cannot be taken for a model and has nothing to be merged with.
    worth_a_warning: bool = True

    def concerns(self, names: Iterable[str]) -> bool:
        """Return whether any of these names of the table may be a part."""
        return self.names is None or not self.names.isdisjoint(names)

    def __str__(self) -> str:
        return f"the file holds only one rank's part of {self.whole}; {self.advice}"


def rank_part(context: Context, table: Table) -> RankPart | None:
    """Return what an opened file is one rank's part of, or `None` if it is whole.

    This may look at every name and at the file's folder, so keep the answer.
    """
    if table.format in _MERGED_FORMATS:
        return None
    if SHARDING_INFO in table.metadata:
        whole = "a checkpoint: it is one rank's shard, so may hold only parts of tensors"
        return RankPart(whole, _open_the_folder(context))
    return _part_by_layout(context, table) or _distributed_tensors(context, table)


def is_cut_llama(table: Table) -> bool:
    """Return whether a Llama's queries, which are square when whole, lack some of their rows."""
    if QUERIES not in table.names():
        return False
    shape = table.tensor(table.names().index(QUERIES)).shape
    return len(shape) == 2 and 0 < shape[0] < shape[1] and shape[1] % shape[0] == 0


def _distributed_tensors(context: Context, table: Table) -> RankPart | None:
    """Return the part that a file's DTensors and ShardedTensors make it."""
    is_local_tensor = table.columns().partial
    sharded = dict.fromkeys(note.name for note in table.notes() if note.kind == "part")
    if not sharded and not is_local_tensor.any():
        return None

    names = list(compress(table.names(), is_local_tensor.tolist()))
    kinds = [f"each DTensor: {listing(names)}"] if names else []
    if sharded:
        places = listing(sharded) if any(sharded) else "the saved object"
        kinds.append(f"each ShardedTensor: {places}")
        # A ShardedTensor's local shards are named NAME.0.N.tensor.
        names += [name for name in table.names() if "".join(name.rsplit(".", 3)[:-3]) in sharded]
    # A rank may hold no shard at all, and then what is wrong is what the file lacks.
    return RankPart(" and of ".join(kinds), _merge_advice(context), frozenset(names) or None)


def _part_by_layout(context: Context, table: Table) -> RankPart | None:
    """Return the part that a file is where no tensor says so, as in ZeRO's and Llama's files."""
    if not table.length:
        return None
    path = _path(context)
    name = _file_name(path)
    is_zero = name.startswith(("zero_pp_rank_", "bf16_zero_pp_rank_"))
    if table.names()[-1].startswith(_MASTER_WEIGHTS) or (is_zero and "_optim_states" in name):
        return RankPart(
            "a DeepSpeed ZeRO checkpoint, with the weights flattened",
            _open_the_folder(context),
            worth_a_warning=not _lies_alone(context.label),
        )
    if is_zero and "_model_states" in name:
        whole = "a DeepSpeed ZeRO checkpoint, with only placeholders for the weights"
        return RankPart(whole, _open_the_folder(context))
    if _is_llama_rank(context, table, name):
        return RankPart("a Llama model", _open_the_folder(context))
    if "mp_rank_" in path and _is_model_parallel(context, path):
        return RankPart("a model that was cut by tensor or pipeline parallelism", _NEEDS_THE_MODEL)
    return None


def _is_llama_rank(context: Context, table: Table, name: str) -> bool:
    if not name:
        return is_cut_llama(table)
    match = name.startswith("consolidated.") and re.match(r"consolidated\.([0-9]+)\.", name)
    if not match:
        return False
    if match[1].strip("0") or is_cut_llama(table):
        return True
    return _has_neighbour(context, "consolidated.01.pth")


def _is_model_parallel(context: Context, path: str) -> bool:
    """Return whether it is one of several ranks of Megatron, or of DeepSpeed's model itself."""
    if re.fullmatch(r"mp_rank_[0-9]+_model_states\.pt", _file_name(path)):
        # Sequence parallelism numbers its files too, but has no second file for ZeRO's rank 0.
        second = "zero_pp_rank_0_mp_rank_01_optim_states.pt"
        return _has_neighbour(context, second) or _has_neighbour(context, f"bf16_{second}")
    match = re.search(r"(?:^|[/\\])mp_rank_([0-9_]+)[/\\]model_optim_rng\.pt\Z", path)
    if not match:
        return False
    seconds = ("mp_rank_01", "mp_rank_01_000", "mp_rank_00_001")
    return bool(match[1].strip("0_")) or any(_has_neighbour(context, f"../{s}") for s in seconds)


def _has_neighbour(context: Context, name: str) -> bool:
    """Return whether the file is on this machine, with a file of this name in its folder."""
    path = os.path.join(context.label, context.files[0]) if context.files else context.label
    return os.path.isfile(path) and os.path.exists(os.path.join(os.path.dirname(path), name))


def _lies_alone(path: str) -> bool:
    """Return whether it is a local file with no other of DeepSpeed's beside it."""
    folder, name = os.path.split(path)
    return os.path.isfile(path) and set(glob.glob("*_states.pt", root_dir=folder or ".")) <= {name}


def _path(context: Context) -> str:
    """Return the file's path, within the folder that was opened if any. Bytes have none."""
    if context.files:
        return context.files[0]
    if context.label.startswith("<"):
        return ""
    return context.label.partition("?")[0] if "://" in context.label else context.label


def _file_name(path: str) -> str:
    return path[max(path.rfind("/"), path.rfind("\\")) + 1 :]


def _open_the_folder(context: Context, pattern: str = "") -> str:
    """Return the advice to open the file's folder, or the files there that a pattern names."""
    path = _path(context)
    folder = path.removesuffix(_file_name(path))
    if context.files:
        source = f" {quote(context.label)}"
        member = folder + pattern if pattern else folder.rstrip("/")
    else:
        source = f" {quote(folder[:-1] or folder or '.')}" if path else ""
        member = pattern
    advice = f"to merge all the ranks' files, open their folder{source}"
    return f"{advice} with member={quote(member)}" if member else advice


def _merge_advice(context: Context) -> str:
    """Return how to merge the state dicts of which this file is one."""
    from .names import VERL

    name = _file_name(_path(context))
    if verl := VERL.fullmatch(name):
        return _open_the_folder(context, "" if verl["set"] == "model" else f"{verl['set']}_*")
    numbers = list(re.finditer("[0-9]+", name))
    if not numbers:
        return f"{_open_the_folder(context)}, with a pattern for their names as member="
    after_rank = [n for n in numbers if name[: n.start()].rstrip("_-.").lower().endswith("rank")]
    rank = (after_rank or numbers)[-1]
    pattern = f"{glob.escape(name[: rank.start()])}*{glob.escape(name[rank.end() :])}"
    return _open_the_folder(context, pattern)
