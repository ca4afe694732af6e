"""What trainers call their ranks' files: finding those, and what names alone show of a set."""

import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from typing import Literal, TypeAlias

from ..._base.errors import CheckpointError, CorruptCheckpointError, listing, quote
from ..._io.folders import Folder, confined
from ..pieces import of_another_run

Layout: TypeAlias = Literal["zero", "ranks", "llama"]

_NUMBER = "[0-9]{1,9}"
_RANK = f"(?P<rank>{_NUMBER})"
VERL = re.compile(rf"(?P<set>.+)_world_size_(?P<size>{_NUMBER})_rank_{_RANK}\.pt")
LLAMA = re.compile(rf"consolidated\.{_RANK}\.pth")
ZERO_OPTIMIZER = re.compile(rf"(?:bf16_)?zero_pp_rank_{_RANK}_mp_rank_{_NUMBER}_optim_states\.pt")
_ZERO_3_MODEL = re.compile(rf"zero_pp_rank_{_RANK}_mp_rank_{_NUMBER}_model_states\.pt")
_DEEPSPEED = re.compile(
    r"(.*_)?mp_rank_[0-9]+_(model|optim)_states\.pt|layer_[0-9]+-.*model_states\.pt"
)
_WITH_RANK = (VERL, LLAMA, ZERO_OPTIMIZER, _ZERO_3_MODEL)
#: Matches the subfolder of one of Megatron's ranks.
MEGATRON = re.compile(r"(^|/)mp_rank_[0-9]+(_[0-9]+){0,2}/\Z")

#: The model's file before stage 3, when there is one for all the ranks.
ZERO_MODEL = "mp_rank_00_model_states.pt"
#: Beside the folders of DeepSpeed's saves, it holds the name of the last.
LATEST = "latest"
LLAMA_PARAMS = "params.json"
#: Templates for the files that are numbered from 0, for a folder that cannot be listed.
SERIES = (
    "consolidated.{:02}.pth",
    "zero_pp_rank_{}_mp_rank_00_optim_states.pt",
    "bf16_zero_pp_rank_{}_mp_rank_00_optim_states.pt",
    "zero_pp_rank_{}_mp_rank_00_model_states.pt",
)
FIRST_LLAMA, FIRST_ZERO_OPTIMIZER, _, FIRST_ZERO_MODEL = (name.format(0) for name in SERIES)
_USUAL = (LATEST, LLAMA_PARAMS, ZERO_MODEL, *(name.format(0) for name in SERIES))

_VERL_STATE = ("optim", "extra_state")
_LONGEST_TAG = 255
# A server may say that it has every name.
_MOST_PROBED = 1 << 14


def layout_of(name: str) -> Layout:
    """Return the layout of the set that a file of this name would belong to."""
    if _DEEPSPEED.fullmatch(name):
        return "zero"
    return "llama" if LLAMA.fullmatch(name) else "ranks"


def sets(names: Iterable[str]) -> dict[str, list[str]]:
    """Return the sets of ranks' files among these names, by layout or else by verl's pattern.

    A lone file that may be a whole model by itself is in no set.
    """
    found: dict[str, list[str]] = {}
    for name in names:
        if verl := VERL.fullmatch(name):
            found.setdefault(f"{verl['set']}_*", []).append(name)
        elif (layout := layout_of(name)) != "ranks":
            found.setdefault(layout, []).append(name)
    return {
        key: files for key, files in found.items() if files not in ([ZERO_MODEL], [FIRST_LLAMA])
    }


def model_set(files: Sequence[str]) -> list[str]:
    """Return the one set of a model's ranks among a folder's loose files, if there is one."""
    if list(files) == ["model_world_size_1_rank_0.pt"]:
        return []
    models = [found for key, found in sets(files).items() if key in ("zero", "llama", "model_*")]
    return models[0] if len(models) == 1 else []


def is_state(name: str) -> bool:
    """Return whether a file is of a set that a trainer saves beside its model's."""
    verl = VERL.fullmatch(name)
    return verl is not None and verl["set"] in _VERL_STATE


def is_zero_model(name: str) -> bool:
    """Return whether a file is one of those in which DeepSpeed saves the model itself."""
    before_stage_3 = re.fullmatch(rf"mp_rank_{_NUMBER}_model_states\.pt", name)
    return bool(before_stage_3 or _ZERO_3_MODEL.fullmatch(name))


def model_parallel_rank(name: str) -> int:
    """Return the `mp_rank` in the name of one of DeepSpeed's files."""
    match = re.search(f"mp_rank_({_NUMBER})_", name)
    return int(match[1]) if match else 0


def _match_rank(name: str) -> re.Match[str] | None:
    return next(filter(None, (pattern.fullmatch(name) for pattern in _WITH_RANK)), None)


def rank_in(name: str) -> int | None:
    """Return the rank that a trainer's name for a file gives."""
    match = _match_rank(name)
    return int(match["rank"]) if match else None


def in_order(files: Iterable[str]) -> list[str]:
    """Return the files sorted by name, with numbers compared as numbers."""
    return sorted(files, key=lambda name: re.sub("[0-9]+", lambda m: m[0].zfill(20), name))


def numbered(files: Sequence[str], count: int | None = None, says: str = "") -> list[str]:
    """Return the files by rank. Raises unless there is one for each.

    Args:
        count: How many ranks there must be, if that is known.
        says: Where the count comes from, in words that "has 4 ranks" can follow.
    """
    by_rank: dict[int | None, str] = {}
    for file in files:
        rank = rank_in(file)
        if by_rank.setdefault(rank, file) != file:
            raise repeated(rank, by_rank[rank], file)
        if count is not None and (rank or 0) >= count:
            raise of_another_run(file, f"it is rank {rank}, but {says} has {count} rank(s)")
    for rank in range(len(files) if count is None else count):
        if rank not in by_rank:
            raise absent(rank, files[0], f"; {says} has {count} ranks" if count else "")
    return [by_rank[rank] for rank in range(len(files))]


def verl_order(files: Sequence[str]) -> list[str] | None:
    """Return the files by rank, if they all have verl's names."""
    matches = [match for match in map(VERL.fullmatch, files) if match]
    if len(matches) < len(files):
        return None
    size = int(matches[0]["size"])
    for match in matches:
        if int(match["size"]) != size:
            raise CorruptCheckpointError(
                f"{listing([files[0], match.string])} are from runs with different numbers of "
                "ranks; move one run away, or choose it with a pattern as member="
            )
    return numbered(files, size, "its name says that the run")


def matching(pattern: str, present: Sequence[str]) -> list[str]:
    """Return the files that a pattern names. As in a shell, only a dot matches a hidden one."""
    visible = (name for name in present if name and (name[0] != "." or pattern[:1] == "."))
    return [name for name in visible if fnmatchcase(name, pattern)]


def latest_tag(folder: Folder, below: str) -> str | None:
    """Return the subfolder that DeepSpeed's `latest` names, if it is such a file."""
    with suppress(FileNotFoundError, PermissionError, CheckpointError, UnicodeDecodeError):
        text = folder.head(below + LATEST, _LONGEST_TAG + 1).decode().strip()
        return confined(text) if len(text) <= _LONGEST_TAG and text.isprintable() else None
    return None


# Folders that cannot be listed


def series(folder: Folder, below: str, pattern: str) -> list[str]:
    """Return the files that have a rank, counted from 0, in place of a pattern's one `*`."""
    if pattern.count("*") != 1:
        return []
    template = pattern.replace("{", "{{").replace("}", "}}").replace("*", "{}")
    return _probe_series(folder, below, template)


def probed(folder: Folder, below: str, known: Sequence[str]) -> list[str]:
    """Return the `known` names, and those of DeepSpeed's and Llama's files that the folder has."""
    found = {*known, *_probe(folder, below, _USUAL)}
    for template in SERIES:
        if template.format(0) in found:
            found.update(_probe_series(folder, below, template))
    return sorted(found)


def _probe(folder: Folder, below: str, wanted: Sequence[str]) -> list[str]:
    """Return those of these files that the folder has."""
    with suppress(FileNotFoundError, PermissionError):
        found = set(folder.look(below, wanted))
        return [name for name in wanted if name in found]
    return []


def _probe_series(folder: Folder, below: str, template: str) -> list[str]:
    """Return the files that are numbered from 0, asking for them in ever larger batches."""
    found: list[str] = []
    while len(found) < _MOST_PROBED:
        wanted = [template.format(rank) for rank in range(len(found), 2 * len(found) + 1)]
        batch = _probe(folder, below, wanted)
        found += batch
        if len(batch) < len(wanted):
            break
    return found


# Errors


def absent(rank: int, sibling: str, detail: str = "") -> CorruptCheckpointError:
    """Return the error for a missing rank, whose file would be named as its `sibling` is."""
    match = _match_rank(sibling)
    assert match is not None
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
