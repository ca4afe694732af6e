"""Hugging Face folders: one file, an index with its shards, or pieces with saved offsets."""

import re
from collections.abc import Sequence

from .._base.errors import CheckpointError, CorruptCheckpointError, listing
from .._io.folders import is_index
from .._table.table import SHARDING_INFO, Table
from . import indexed, saved_offsets, weight_names
from .choice import choose
from .shards import Shards

_ONE_OF_SEVERAL = re.compile(r"-\d+-of-(?!0*1\b)\d+\b")


def ambiguous(names: Sequence[str]) -> CheckpointError:
    variants = weight_names.variants_in(names)
    return CheckpointError(
        f"the folder is ambiguous: it holds several sets of weights ({listing(names)}); "
        + ("choose one with variant= or member=" if variants else "choose one with member=")
    )


def candidates(names: Sequence[str]) -> list[str]:
    """The indexes and files that could be a folder's weights."""
    choice = choose(names)
    return list(choice.files) if choice and choice.kind in ("library", "loose") else []


def parse(shards: Shards, files: Sequence[str], roots: Sequence[str]) -> Table:
    """The one checkpoint that the chosen files make up."""
    if any(map(is_index, files)):
        if len(files) > 1:
            raise ambiguous(files)
        return indexed.parse(shards, indexed.weight_map(shards, files[0]))

    tables: dict[str, Table] = {}
    if all(file.endswith(".safetensors") for file in files):
        tables = {file: shards.parse(file, roots=roots) for file in shards.in_turn(files)}
        if any(SHARDING_INFO in table.metadata for table in tables.values()):
            _require_all_numbers(files)
            return saved_offsets.parse(shards, tables)
    if numbered := [file for file in files if _ONE_OF_SEVERAL.search(file)]:
        raise CorruptCheckpointError(
            f"the index (*.index.json) of the shards {listing(numbered)} is missing; "
            "download or copy it again"
        )
    if len(files) > 1:
        raise ambiguous(files)
    table = tables[files[0]] if tables else shards.parse(files[0], roots=roots)
    return table._replace(format="huggingface")


def _require_all_numbers(files: Sequence[str]) -> None:
    """Where names count the files, as in `model-00002-of-00003`, none may be absent."""
    matches = [re.search(r"-(\d{1,9})-of-(\d{1,9})\.safetensors\Z", file) for file in files]
    # One rank may have nothing to write under a number, so files named by rank prove nothing.
    counted = [m for m in matches if m and saved_offsets.rank_of(m.string) is None]
    numbers, total = {int(m[1]) for m in counted}, max((int(m[2]) for m in counted), default=0)
    if len(numbers) < total:
        absent = next(number for number in range(1, total + 1) if number not in numbers)
        raise CorruptCheckpointError(
            f"the file '*-{absent:05}-of-{total:05}.safetensors' is missing; "
            "download or copy it again"
        )
