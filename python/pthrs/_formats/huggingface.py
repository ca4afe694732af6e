"""Hugging Face folders: which files are the weights, and the index that joins shards."""

from __future__ import annotations

import re
from collections.abc import Sequence
from functools import cache

from .._base.errors import (
    CheckpointError,
    CorruptCheckpointError,
    UnsupportedError,
    Within,
    listing,
    quote,
    warn,
)
from .._io.folders import confined, is_index
from .._model.nodes import Dict, Node, meaning, pairs
from .._model.records import Problem, StoredPiece, Tensor, broken
from .._model.table import SHARDING_INFO, Graph, Table
from .._model.walk import settle
from . import saved_offsets
from .json_text import parse_object
from .shards import Shards, inherit, saved_object

# What transformers, diffusers and peft call a model's weights, in the order that they prefer.
_FAMILIES = (
    ("model.safetensors", "pytorch_model.bin"),
    ("diffusion_pytorch_model.safetensors", "diffusion_pytorch_model.bin"),
    ("adapter_model.safetensors", "adapter_model.bin"),
)
_INDEX = ".index.json"
USUAL_NAMES = [name + end for family in _FAMILIES for name in family for end in ("", _INDEX)]

_WEIGHTS = (".safetensors", ".bin", ".pt", ".pth", ".ckpt")
# A trainer's state, other frameworks' weights, and the hidden files that macOS leaves.
_NOT_WEIGHTS = re.compile(
    r"\.|(training_args|optimizer|scheduler|scaler|rng_state|openvino_\w+?|tf_model|flax_model)"
    r"(_\d+)?\."
)
_ONE_OF_SEVERAL = re.compile(r"-\d+-of-(?!0*1\b)\d+\b")


def ambiguous(names: Sequence[str]) -> CheckpointError:
    return CheckpointError(
        f"the folder is ambiguous: it holds several sets of weights ({listing(names)}); "
        "open the file or index that you want, or move the others away"
    )


def candidates(names: Sequence[str]) -> list[str]:
    """The indexes and files that could be a folder's weights: the usual ones, if it has any."""
    found = [name for name in names if saved_offsets.rank_of(name) is not None]
    for family in _FAMILIES:
        forms = ([n for n in (name, name + _INDEX) if n in names] for name in family)
        found += next(filter(None, forms), [])
    if not set(found).isdisjoint(USUAL_NAMES):
        return found
    suffixes = ".safetensors" if found else _WEIGHTS
    return [n for n in names if (is_index(n) or n.endswith(suffixes)) and not _NOT_WEIGHTS.match(n)]


def parse(shards: Shards, files: Sequence[str], roots: Sequence[str]) -> Table:
    """The one checkpoint that a folder's candidates make up."""
    if indexes := [file for file in files if is_index(file)]:
        if len(indexes) > 1:
            raise ambiguous(indexes)
        weight_map = _weight_map(shards, indexes[0])
        listed = {indexes[0], *weight_map.values()}
        if others := [file for file in files if file not in listed]:
            raise ambiguous([*indexes, *others])
        return _indexed(shards, weight_map)

    if all(file.endswith(".safetensors") for file in files):
        shards.open(files)
        tables = {file: shards.parse(file, roots=roots) for file in files}
        if any(SHARDING_INFO in table.metadata for table in tables.values()):
            _require_all_numbers(files)
            return saved_offsets.parse(shards, tables)
    else:
        tables = {}
    if numbered := [file for file in files if _ONE_OF_SEVERAL.search(file)]:
        raise CorruptCheckpointError(
            f"the index (*{_INDEX}) of the shards {listing(numbered)} is missing; "
            "download or copy it again"
        )
    if len(files) > 1:
        raise ambiguous(files)
    table = tables[files[0]] if tables else shards.parse(files[0], roots=roots)
    table.format = "huggingface"
    return table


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


def _weight_map(shards: Shards, index: str) -> dict[str, str]:
    source, what = shards.source(index), f"the index {quote(index)}"
    weight_map = parse_object(source.read(0, source.size), what).get("weight_map")
    if not isinstance(weight_map, dict) or not all(type(f) is str for f in weight_map.values()):
        raise CorruptCheckpointError(f"{what} has no weight_map from names to files")
    with Within(what):
        plain = {file: confined(file) for file in dict.fromkeys(weight_map.values())}
    return {name: plain[file] for name, file in weight_map.items()}


class _Shard:
    """One file that an index names: its tensors, by the key that each is saved under."""

    def __init__(self, shards: Shards, file: str, listed: set[str]) -> None:
        self.file, self.table = file, shards.parse(file)
        self._saved: dict[str, Node] | None = None
        with Within(f"file {quote(file)}"):
            self._offsets = saved_offsets.offsets_in(self.table) or {}
        self.rows: dict[str, list[tuple[str, Tensor]]] = {}
        rows = shards.rows(self.table, file)
        # A key may hold something other than one tensor: extra state, or packed weights.
        nested = listed.difference(name for name, _ in rows)
        if nested:
            nested &= self.saved().keys()
            self.rows = {key: [] for key in nested}
        lengths = set(map(len, nested))
        for name, tensor in rows:
            dots = re.finditer(r"\.", name) if nested and name not in listed else ()
            prefixes = (name[: dot.start()] for dot in dots if dot.start() in lengths)
            key = next((prefix for prefix in prefixes if prefix in nested), name)
            self.rows.setdefault(key, []).append((name, self._placed(name, tensor)))

    def _placed(self, name: str, tensor: Tensor) -> Tensor:
        if any(self._offsets.get(name, ())):
            text = f"{quote(self.file)} holds only one piece of it, which an index cannot express"
            return broken(tensor.identity, Problem("corrupt", text))
        if tensor.problem or tensor.ragged:
            return tensor
        whole = StoredPiece((0,) * len(tensor.shape), tensor.shape, self.file, None, lambda: tensor)
        return tensor._replace(pieces=(whole,))

    def saved(self) -> dict[str, Node]:
        """The entries of the mapping that the file holds."""
        if self._saved is None:
            root = meaning(saved_object(self.table, self.file))
            entries = pairs(root.entries) if type(root) is Dict else ()
            self._saved = {key: node for key, node in entries if type(key) is str}
        return self._saved

    def node(self, key: str) -> Node:
        rows = self.rows[key]
        return rows[0][1] if rows and rows[0][0] == key else self.saved()[key]


def _indexed(shards: Shards, weight_map: dict[str, str]) -> Table:
    listed: dict[str, set[str]] = {}
    for key, file in weight_map.items():
        listed.setdefault(file, set()).add(key)
    shards.open(listed)
    parsed: dict[str, _Shard] = {}
    problems: dict[str, Problem] = {}
    for file in sorted(listed):
        try:
            parsed[file] = _Shard(shards, file, listed[file])
        except (CorruptCheckpointError, UnsupportedError) as error:
            problems[file] = Problem.of(error)

    entries: list[tuple[str, _Shard | Tensor]] = []
    for key, file in weight_map.items():
        if file in parsed and key in parsed[file].rows:
            entries.append((key, parsed[file]))
        else:
            shards.names.spend(1)
            absent = Problem("corrupt", f"the index puts it in {quote(file)}, which lacks it")
            entries.append((key, broken(key, problems.get(file, absent))))
    entries += _unlisted(shards.context.label, weight_map, list(parsed.values()))

    @cache
    def graph() -> Graph:
        nodes = ((key, at.node(key) if isinstance(at, _Shard) else at) for key, at in entries)
        unique = settle(nodes, id)
        return Graph(Dict([part for entry in unique.items() for part in entry]))

    rows = (
        row
        for key, at in entries
        for row in (at.rows[key] if isinstance(at, _Shard) else [(key, at)])
    )
    table = Table("huggingface", settle(rows, lambda t: t.identity).items(), graph=graph)
    return inherit(table, [shard.table for shard in parsed.values()])


def _unlisted(
    label: str, weight_map: dict[str, str], parsed: list[_Shard]
) -> list[tuple[str, _Shard]]:
    """The tensors that shards hold and the index omits, which transformers loads too."""
    strays = [(key, s) for s in parsed for key in s.rows if weight_map.get(key) != s.file]
    if copies := [key for key, _ in strays if key in weight_map]:
        warn(f"{label}: ignored copies in other shards than the index names: {listing(copies)}")
    unlisted = [(key, shard) for key, shard in strays if key not in weight_map]
    if unlisted:
        names = listing(key for key, _ in unlisted)
        warn(f"{label}: included tensors that the shards hold but the index omits: {names}")
    return unlisted
