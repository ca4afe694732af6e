"""What trainers call their ranks' files, and what the names alone show of a set."""

import re
from collections.abc import Iterable, Sequence
from typing import Literal, TypeAlias

from ..._base.errors import CorruptCheckpointError, listing, quote

Layout: TypeAlias = Literal["zero", "ranks", "llama"]

_NUMBER = "[0-9]{1,9}"
_RANK = f"(?P<rank>{_NUMBER})"
VERL = re.compile(rf"(?P<set>.+)_world_size_(?P<size>{_NUMBER})_rank_{_RANK}\.pt")
LLAMA = re.compile(rf"consolidated\.{_RANK}\.pth")
ZERO_OPTIMIZER = re.compile(rf"(?:bf16_)?zero_pp_rank_{_RANK}_mp_rank_0+_optim_states\.pt")
#: At stage 3. At the others there is one `ZERO_MODEL`.
ZERO_MODELS = re.compile(rf"zero_pp_rank_{_RANK}_mp_rank_0+_model_states\.pt")
ZERO_MODEL = "mp_rank_00_model_states.pt"
DEEPSPEED = re.compile(
    r"(.*_)?mp_rank_[0-9]+_(model|optim)_states\.pt|layer_[0-9]+-.*model_states\.pt"
)
MEGATRON = re.compile(r"(^|/)mp_rank_[0-9]+(_[0-9]+){0,2}/\Z")
#: Beside the folders of DeepSpeed's saves, it holds the name of the last.
LATEST = "latest"
LLAMA_PARAMS = "params.json"

_VERL_STATE = ("optim", "extra_state")
#: The files that are numbered from 0, for a folder that cannot be listed.
SERIES = (
    "consolidated.{:02}.pth",
    "zero_pp_rank_{}_mp_rank_00_optim_states.pt",
    "bf16_zero_pp_rank_{}_mp_rank_00_optim_states.pt",
    "zero_pp_rank_{}_mp_rank_00_model_states.pt",
)
USUAL = (LATEST, LLAMA_PARAMS, ZERO_MODEL, *(name.format(0) for name in SERIES))


def layout_of(name: str) -> Layout:
    if DEEPSPEED.fullmatch(name):
        return "zero"
    return "llama" if LLAMA.fullmatch(name) else "ranks"


def sets(names: Iterable[str]) -> dict[str, list[str]]:
    """The sets of ranks' files among these names. A file that is a whole by itself is in none."""
    found: dict[str, list[str]] = {}
    for name in names:
        if verl := VERL.fullmatch(name):
            found.setdefault(f"{verl['set']}_*", []).append(name)
        elif (layout := layout_of(name)) != "ranks":
            found.setdefault(layout, []).append(name)
    return {key: files for key, files in found.items() if not _may_be_whole(files)}


def _may_be_whole(files: Sequence[str]) -> bool:
    return len(files) == 1 and files[0] in (ZERO_MODEL, SERIES[0].format(0))


def model_set(files: Sequence[str]) -> list[str]:
    """The one set of a model's ranks among a folder's loose files, if there is one."""
    models = [own for key, own in sets(files).items() if key in ("zero", "llama", "model_*")]
    alone = list(files) == ["model_world_size_1_rank_0.pt"]
    return models[0] if len(models) == 1 and not alone else []


def is_state(name: str) -> bool:
    """Whether a file is of a set that a trainer saves beside its model's."""
    return (verl := VERL.fullmatch(name)) is not None and verl["set"] in _VERL_STATE


def rank_in(name: str) -> int | None:
    """The rank that a trainer's name for a file gives."""
    matches = (pattern.fullmatch(name) for pattern in (VERL, LLAMA, ZERO_OPTIMIZER, ZERO_MODELS))
    return next((int(match["rank"]) for match in matches if match), None)


def in_order(files: Iterable[str]) -> list[str]:
    """With numbers compared as numbers."""
    return sorted(files, key=lambda name: re.sub("[0-9]+", lambda m: m[0].zfill(20), name))


def numbered(files: Sequence[str], count: int | None = None, says: str = "") -> list[str]:
    """The files by rank, if there is one for each. `says` is what gave the `count` of ranks."""
    found: dict[int | None, str] = {}
    for file in files:
        if (other := found.setdefault(rank := rank_in(file), file)) != file:
            raise repeated(rank, other, file)
        if count is not None and (rank or 0) >= count:
            raise foreign(file, f"it is rank {rank}, but {says} has {count} rank(s)")
    for rank in range(len(files) if count is None else count):
        if rank not in found:
            raise absent(rank, files[0], f"; {says} has {count} ranks" if count else "")
    return [found[rank] for rank in range(len(files))]


def verl_order(files: Sequence[str]) -> list[str] | None:
    """The files by rank, if they have verl's names."""
    matches = [match for match in map(VERL.fullmatch, files) if match]
    if len(matches) < len(files):
        return None
    sizes = [int(match["size"]) for match in matches]
    if len(set(sizes)) > 1:
        other = next(file for file, size in zip(files, sizes, strict=True) if size != sizes[0])
        raise CorruptCheckpointError(
            f"{listing([files[0], other])} are from runs with different numbers of ranks; "
            "move one run away, or choose it with a pattern as member="
        )
    return numbered(files, sizes[0], "its name says that the run")


def absent(rank: int, sibling: str, detail: str = "") -> CorruptCheckpointError:
    """The error for a missing rank, whose file would be named as its `sibling` is."""
    patterns = (
        pattern.fullmatch(sibling) for pattern in (VERL, LLAMA, ZERO_OPTIMIZER, ZERO_MODELS)
    )
    match = next(filter(None, patterns))
    digits = f"{rank:02}" if match.re is LLAMA else str(rank)
    name = sibling[: match.start("rank")] + digits + sibling[match.end("rank") :]
    return CorruptCheckpointError(
        f"rank {rank} is missing: there is no file {quote(name)}{detail}; "
        "copy every rank's file into the folder"
    )


def repeated(rank: int | None, one: str, other: str) -> CorruptCheckpointError:
    what = "a rank" if rank is None else f"rank {rank}"
    return CorruptCheckpointError(f"{what} is repeated: {listing([one, other])} both hold it")


def misnamed(file: str, rank: int) -> CorruptCheckpointError:
    return CorruptCheckpointError(
        f"file {quote(file)}: it was saved by rank {rank}, so that rank is repeated or "
        f"misnamed, and rank {rank_in(file)} is missing"
    )


def foreign(file: str, cause: str) -> CorruptCheckpointError:
    return CorruptCheckpointError(
        f"file {quote(file)}: it does not fit the other ranks, and may be from another run: {cause}"
    )
