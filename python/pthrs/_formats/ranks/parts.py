"""Telling that a file which was opened alone is only one rank's part. Every load asks."""

import glob
import os
import re

from ..._base.errors import quote
from ..._read.context import Context
from ..._table.table import Table

_MERGED = ("zero", "ranks", "llama")
_MASTER_WEIGHTS = (
    "optimizer_state_dict.fp32_flat_groups.",
    "optimizer_state_dict.single_partition_of_fp32_groups.",
)
QUERIES = "layers.0.attention.wq.weight"


def _place(context: Context) -> tuple[str, str]:
    """The folder that the file is in, as the caller would open it, and the file's name."""
    if context.files:
        below, _, name = context.files[0].rpartition("/")
        return quote(context.label) + (f" with member={quote(below)}" if below else ""), name
    if context.label.startswith("<"):
        return "", ""
    path = context.label.partition("?")[0] if "://" in context.label else context.label
    cut = max(path.rfind("/"), path.rfind("\\"))
    return quote(path[: max(cut, 1)] if cut >= 0 else "."), path[cut + 1 :]


def advice(context: Context) -> str:
    """How to get the whole tensors."""
    from . import names

    folder, name = _place(context)
    verl, pattern = names.VERL.fullmatch(name), ""
    if verl and verl["set"] != "model":
        pattern = f", with the pattern {quote(verl['set'] + '_*')} as member="
    elif names.rank_in(name) is None:
        pattern = ", with a pattern for their names as member="
    return f"to merge all the ranks' files, open their folder {folder}".rstrip() + pattern


def is_cut_llama(table: Table) -> bool:
    """Whether its queries, which are square when whole, have a fraction of their rows."""
    if QUERIES not in table.names():
        return False
    shape = table.tensor(table.names().index(QUERIES)).shape
    return len(shape) == 2 and 0 < shape[0] < shape[1] and shape[1] % shape[0] == 0


def _lies_alone(path: str) -> bool:
    """Whether it is a local file with no other of DeepSpeed's beside it."""
    folder, name = os.path.split(path)
    return os.path.isfile(path) and set(glob.glob("*_states.pt", root_dir=folder or ".")) <= {name}


def whole_of(context: Context, table: Table) -> str:
    """What a file of ZeRO's or Llama's is a part of, in words. For any other, nothing."""
    if table.format in _MERGED or not table.length:
        return ""
    if table.names()[-1].startswith(_MASTER_WEIGHTS):
        # Flat partitions cannot be taken for a model, so this only points to the way to one.
        flattened = "a DeepSpeed ZeRO checkpoint, with the weights flattened"
        return "" if _lies_alone(context.label) else flattened
    path = context.files[0] if context.files else context.label
    if "_model_states" in path and re.match(r"zero_pp_rank_.*_model_states", _place(context)[1]):
        return "a DeepSpeed ZeRO checkpoint, with only placeholders for the weights"
    if "consolidated." in path and re.match(r"consolidated\.[0-9]+\.", _place(context)[1]):
        return "a Llama model" if is_cut_llama(table) else ""
    return ""
