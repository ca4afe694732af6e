"""Finding a set of ranks' files where that takes more than a folder's names."""

from collections.abc import Sequence
from contextlib import suppress
from fnmatch import fnmatchcase

from ..._base.errors import CheckpointError
from ..._io.folders import Folder, confined
from ..._table.table import Table
from ..shards import Shards
from . import names
from .parts import is_cut_llama

_LONGEST_TAG = 255
# A server may say that it has every name.
_MOST_PROBED = 1 << 14


def latest_tag(folder: Folder, below: str) -> str | None:
    """The subfolder that DeepSpeed's `latest` names, if it is such a file."""
    with suppress(FileNotFoundError, PermissionError, CheckpointError, UnicodeDecodeError):
        text = folder.head(below + names.LATEST, _LONGEST_TAG + 1).decode().strip()
        return confined(text) if len(text) <= _LONGEST_TAG and text.isprintable() else None
    return None


def matching(pattern: str, present: Sequence[str]) -> list[str]:
    """The files that a pattern names. As in a shell, it takes a dot to match a hidden one."""
    shown = (name for name in present if name and (name[0] != "." or pattern[:1] == "."))
    return [name for name in shown if fnmatchcase(name, pattern)]


def _present(folder: Folder, below: str, wanted: Sequence[str]) -> list[str]:
    with suppress(FileNotFoundError, PermissionError):
        found = set(folder.look(below, wanted))
        return [name for name in wanted if name in found]
    return []


def _counted(folder: Folder, below: str, template: str) -> list[str]:
    """The files that are numbered from 0, asked for in ever larger batches."""
    found: list[str] = []
    while len(found) < _MOST_PROBED:
        wanted = list(map(template.format, range(len(found), 2 * len(found) + 1)))
        found += (batch := _present(folder, below, wanted))
        if len(batch) < len(wanted):
            break
    return found


def series(folder: Folder, below: str, pattern: str) -> list[str]:
    """Where there is no listing, the files that have a rank in place of a pattern's one `*`."""
    if pattern.count("*") != 1:
        return []
    return _counted(folder, below, pattern.replace("{", "{{").replace("}", "}}").replace("*", "{}"))


def probed(folder: Folder, below: str, known: Sequence[str]) -> list[str]:
    """Where there is no listing, the `known` names and those of DeepSpeed's and Llama's files."""
    found = {*known, *_present(folder, below, names.USUAL)}
    for template in names.SERIES:
        found.update(_counted(folder, below, template) if template.format(0) in found else ())
    return sorted(found)


def require_whole(shards: Shards, table: Table, beside: Sequence[str]) -> None:
    """Raise if a folder's one file is the first of a Llama's ranks."""
    files = list(shards.files)
    if (
        files == [names.SERIES[0].format(0)]
        and names.LLAMA_PARAMS in beside
        and is_cut_llama(table)
    ):
        from .llama import require_ranks

        require_ranks(shards, files, table)
