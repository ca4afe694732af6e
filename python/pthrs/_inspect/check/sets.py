"""The checkpoints that span several files, of a folder or of an archive."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from typing import NamedTuple

from ..._base.errors import CheckpointError
from ..._formats import dcp, huggingface, indexed, weight_names
from ..._formats.choice import choose
from ..._formats.ranks import finding, merging
from ..._formats.ranks.names import SERIES, layout_of, rank_in
from ..._formats.saved_offsets import rank_of
from ..._formats.shards import Shards
from ..._io.folders import Folder, is_index
from ..._read.context import Context
from ..._table.table import Table

_DISTRIBUTED = re.compile(r"(__\d+)?\.metadata|.*\.distcp")
_OF_WEIGHTS = re.compile(r"\.(safetensors|bin|pth?|ckpt)\.")
#: Only its tensors show whether it is the whole model.
_FIRST_LLAMA = [SERIES[0].format(0)]
_SEARCHED = 1 << 20


class FileSet(NamedTuple):
    """An index, a distributed checkpoint's files, ranks' files, or shards that no index names."""

    below: str
    files: Sequence[str]
    #: For ranks' files, all that their folder has.
    beside: Sequence[str] = ()

    def paths(self) -> list[str]:
        return [self.below + file for file in self.files]

    def parse(self, context: Context, folder: Folder) -> Table:
        shards = Shards(context, folder, self.below)
        if self.beside and self.files != _FIRST_LLAMA:
            return merging.parse(shards, self.files, self.beside, ())
        if _DISTRIBUTED.fullmatch(self.files[0]):
            return dcp.parse(shards, dcp.metadata_files(self.files), ())
        table = huggingface.parse(shards, self.files, ())
        finding.require_whole(shards, table, self.beside)
        return table


def may_belong(path: str) -> bool:
    """Whether a file of this name may be part of a set."""
    name = path[-255:].replace("\\", "/").rpartition("/")[2]
    if name.startswith("._"):
        return False
    if rank_in(name) is not None or layout_of(name) == "zero":
        return True
    return is_index(name) or bool(_DISTRIBUTED.fullmatch(name)) or _is_shard(name)


def _is_shard(name: str) -> bool:
    """Data sets number their files too, so a mere `.bin` or `.pt` is none."""
    if weight_names.NUMBERED.search(name) is None or not weight_names.may_be_weights(name):
        return False
    return name.endswith(".safetensors") or weight_names.form_of(name) is not None


class Survey:
    """Every set among these listings, each by its subfolder.

    Args:
        ranks: A pattern that the caller gave for the files of a job's ranks.

    Attributes:
        unrelated: The files that only have the name of an index, as `search.index.json` does.
    """

    def __init__(
        self,
        folder: Folder,
        listings: Mapping[str, Sequence[str]],
        new_context: Callable[[], Context],
        variant: str | None,
        ranks: str | None,
    ) -> None:
        self._ranks = ranks
        self._folder, self._new_context, self._variant = folder, new_context, variant
        self._listings = listings
        self._present = {below + name for below, names in listings.items() for name in names}
        self._indexed: set[str] = set()
        self.unrelated: set[str] = set()

    def sets(self) -> Iterator[FileSet]:
        """A folder must be listed before its subfolders, where its indexes may name shards."""
        for below, names in self._listings.items():
            if own := [name for name in names if name[-1] != "/" and may_belong(name)]:
                yield from (FileSet(below, files) for files in self._sets_in(below, names, own))
            if files := self._ranks_in(below, names, likely=bool(own)):
                yield FileSet(below, files, names)

    def _ranks_in(self, below: str, names: Sequence[str], *, likely: bool) -> Sequence[str]:
        parent, slash, pattern = (self._ranks or "").rpartition("/")
        named = parent + slash == below and pattern not in names
        if named and (files := finding.matching(pattern, [n for n in names if n[-1] != "/"])):
            return files
        model = choose(names) if likely else None
        return (
            model.files if model and (model.kind == "ranks" or model.files == _FIRST_LLAMA) else ()
        )

    def _sets_in(self, below: str, names: Sequence[str], own: list[str]) -> Iterator[Sequence[str]]:
        indexes = [name for name in own if is_index(name) and self._is_of_weights(below, name)]
        self.unrelated |= {below + name for name in set(filter(is_index, own)) - set(indexes)}
        model = choose(names, self._variant) or choose(names)

        def is_spare(name: str) -> bool:
            """Whether it is another form of the model that would be loaded."""
            if not (model and model.form and (form := weight_names.form_of(name))):
                return False
            return form.library == model.form.library and name not in model.files

        for index in indexes:
            shards = self._shards_of(below, index)
            self._indexed |= shards or set()
            # Downloads often take every JSON file but one form of the weights.
            if shards is None or not (is_spare(index) and shards.isdisjoint(self._present)):
                yield [index]
        if any(map(_DISTRIBUTED.fullmatch, own)):
            hidden = [name for name in names if name.startswith(".pthrs-")]
            if saved := choose([*filter(_DISTRIBUTED.fullmatch, own), *hidden]):
                yield saved.files
        numbered = [name for name in own if _is_shard(name) and not is_index(name)]
        ranks = [name for name in numbered if rank_of(name) is not None]
        if ranks and self._lack_index(below, ranks):
            yield ranks
        for total, files in _series([name for name in numbered if rank_of(name) is None]):
            needs_index = weight_names.form_of(files[0]) and not is_spare(files[0])
            if (needs_index or len(files) < total) and self._lack_index(below, files):
                yield files

    def _lack_index(self, below: str, files: Sequence[str]) -> bool:
        return self._indexed.isdisjoint(below + file for file in files)

    def _is_of_weights(self, below: str, index: str) -> bool:
        with suppress(OSError, CheckpointError):
            return bool(_OF_WEIGHTS.search(index)) or (
                b'"weight_map"' in self._folder.head(below + index, _SEARCHED)
            )
        return True

    def _shards_of(self, below: str, index: str) -> set[str] | None:
        with closing(self._new_context()) as context:
            try:
                files = indexed.weight_map(Shards(context, self._folder, below), index)
            except (OSError, CheckpointError):  # which opening the set will report
                return None
        return {below + file for file in set(files.values())}


def _series(shards: Sequence[str]) -> Iterator[tuple[int, list[str]]]:
    """Those that differ only in their number, with how many there should be."""
    found: dict[tuple[int, str, str], list[str]] = {}
    for name in shards:
        if match := weight_names.NUMBERED.search(name):
            key = int(match[2]), name[: match.start()], name[match.end() :]
            found.setdefault(key, []).append(name)
    return ((key[0], files) for key, files in found.items())
