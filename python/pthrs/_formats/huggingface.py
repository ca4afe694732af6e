"""Hugging Face folders: which files are the weights."""

import re
from collections.abc import Sequence

from .._base.errors import CheckpointError, CorruptCheckpointError, listing
from .._io.folders import is_index
from .._model.table import SHARDING_INFO, Table
from . import indexed, saved_offsets
from .shards import Shards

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
        weight_map = indexed.weight_map(shards, indexes[0])
        listed = {indexes[0], *weight_map.values()}
        if others := [file for file in files if file not in listed]:
            raise ambiguous([*indexes, *others])
        return indexed.parse(shards, weight_map)

    tables: dict[str, Table] = {}
    if all(file.endswith(".safetensors") for file in files):
        shards.open(files)
        tables = {file: shards.parse(file, roots=roots) for file in files}
        if any(SHARDING_INFO in table.metadata for table in tables.values()):
            _require_all_numbers(files)
            return saved_offsets.parse(shards, tables)
    if numbered := [file for file in files if _ONE_OF_SEVERAL.search(file)]:
        raise CorruptCheckpointError(
            f"the index (*{_INDEX}) of the shards {listing(numbered)} is missing; "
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
