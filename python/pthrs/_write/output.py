"""From the writing keywords and the tensors to a published file or folder."""

import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from itertools import accumulate, chain, count, pairwise
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from .._base.dtypes import WIDTHS
from .._base.errors import UnsupportedError, printable, quote, warn
from .._base.errors import listing as quoted
from .._io.folders import is_index
from .._io.remote.urls import is_url
from .._read.options import flag
from .._table.vectors import padded, vector
from .dcp import Distributed
from .layout import Cost, Format, Layout, Listing, Pieces, Shard
from .naming import Stem
from .origin import Origin
from .plan import Policy, checked_plan, describe_policy
from .policies import MaxShardSize
from .publishing import FileDestination, FolderDestination, Index
from .safetensors import Safetensors
from .torch_zip import TorchZip

_FORMATS: dict[str, type[Format]] = {
    kind.name: kind for kind in (TorchZip, Safetensors, Distributed)
}
_SUFFIXES = {
    **dict.fromkeys((".pt", ".pth", ".bin", ".ckpt", ".pt.tar", ".pth.tar"), "torch"),
    ".safetensors": "safetensors",
    ".dcp": "dcp",
}
_SHARDED = ("huggingface", "dcp", "safetensors")

FormatName: TypeAlias = Literal["torch", "safetensors", "dcp"]
_Refuse: TypeAlias = Callable[[int, UnsupportedError], None]


class Draft(NamedTuple):
    """Every file of the output, laid out."""

    format: Format
    shards: list[Shard]
    #: The name of the index, if there is to be one.
    index_name: str | None

    def stored(self) -> Pieces:
        """The pieces whose elements fill the files, in turn."""
        return Pieces(*map(np.hstack, zip(*(shard.stored for shard in self.shards), strict=True)))

    def index_content(self, renamed: Callable[[str], str] = str) -> bytes:
        return self.format.index([s._replace(file=renamed(s.file)) for s in self.shards])


class Output:
    """A destination, with the keywords that say how to write it. Checks all that it can at once."""

    def __init__(
        self,
        destination: Any,
        format: Any,
        policy: Any,
        metadata: Any,
        overwrite: Any,
        source: str | None = None,
    ) -> None:
        if sys.byteorder != "little":
            raise UnsupportedError("pthrs does not write checkpoints on big-endian machines")
        if not isinstance(destination, str | os.PathLike):
            raise TypeError(f"destination must be a path, not {type(destination).__name__}")
        if is_url(destination):
            raise ValueError("destination must be a local path, not a URL")
        self._path = os.fsdecode(destination)
        if not self._path:
            raise ValueError("destination is empty; use '.' for the current folder")
        self.label = printable(self._path)
        self._policy: Policy | None = policy
        if isinstance(self._policy, type) or not (self._policy is None or callable(self._policy)):
            raise TypeError(
                f"policy must be a callable such as pthrs.MaxShardSize('5GB'), not {self._policy!r}"
            )
        self.metadata = _checked_metadata(metadata)
        self._is_folder = self._policy is not None or self._path.endswith(("/", os.sep))
        self._kinds = self._possible_formats(format)
        self._check_metadata_fits(self._kinds[0])
        self._is_folder |= self._kinds == [Distributed]
        overwrite = flag("overwrite", overwrite)
        self._place = (
            FolderDestination(self._path, overwrite, source, Distributed in self._kinds)
            if self._is_folder
            else FileDestination(self._path, overwrite)
        )
        self._place.check()

    @property
    def is_one_torch_file(self) -> bool:
        """Only that can hold more than tensors."""
        return self._kinds == [TorchZip] and self._policy is None

    def one_file(self, layout: Layout) -> Draft:
        """The draft of one torch file that is laid out already."""
        none, shape = vector(()), padded([], 1)[0]
        draft = self.draft(Listing([], none, none, shape, none, none), {}, lambda *_: None)
        return draft._replace(shards=[draft.shards[0]._replace(layout=layout)])

    def steady(self) -> AbstractContextManager[None]:
        """The context in which to open the source and to `follow` it."""
        place = self._place
        return place.steady() if isinstance(place, FolderDestination) else nullcontext()

    def follow(self, origin: Origin, files: Sequence[str], format: str, member: bool) -> bool:
        """Take note of a local source, with its `Checkpoint`'s facts. Says if it replaces that."""
        source, place = origin.path, self._place
        folder = os.path.dirname(source) if is_index(source) else source
        read = [os.path.join(folder, name) for name in files] if os.path.isdir(folder) else [source]
        if isinstance(place, FileDestination):
            return place.replaces(read)
        place.keep_stem(read)
        if os.path.isdir(source):
            place.succeed(read, origin.plain, len(files) > 1 and format not in _SHARDED)
        if unread := place.unread(read, member):
            warn(
                f"{self.label}: converting it in place deletes weights that were not read "
                f"({quoted(unread)}); to keep those, write to another path"
            )
        return place.replaces(read)

    def review(self, draft: Draft) -> None:
        """Warn if the folder would not load as what is about to be written."""
        if isinstance(self._place, FolderDestination):
            new = [shard.file for shard in draft.shards] + list(filter(None, [draft.index_name]))
            with self.steady():
                doubts = self._place.doubts(new)
            for doubt in doubts:
                warn(f"{self.label}: {doubt}")

    def _possible_formats(self, name: str | None) -> list[type[Format]]:
        """The format, or where only the plan can tell, the two for whole and split tensors."""
        name = suffix_format(self._path) if name is None else name
        if name is not None:
            if name not in _FORMATS:
                raise ValueError(f"format must be 'torch', 'safetensors' or 'dcp', not {name!r}")
            return [_FORMATS[name]]
        if not self._is_folder:
            raise ValueError(
                f"{self.label}: the suffix names no format; end it in .safetensors or .pt, or in "
                f"{os.sep} for a folder, pass format=, or pass a policy to write a folder of shards"
            )
        if self._policy is None:
            return [Safetensors]
        if type(self._policy) is MaxShardSize:
            return [Distributed if self._policy.split else Safetensors]
        return [Safetensors, Distributed]

    def _check_metadata_fits(self, kind: type[Format]) -> None:
        if self.metadata and kind is not Safetensors:
            raise ValueError(f"only safetensors has a place for metadata, not {kind.name!r}")

    def draft(self, listing: Listing, metadata: Mapping[str, str], refuse: _Refuse) -> Draft:
        """Plan the shards. `refuse` raises for a key that cannot be held, or lets it be left."""
        kinds, plan = self._kinds, None
        if len(kinds) > 1:
            plan = self._plan([kind(listing, metadata) for kind in kinds])
            kinds = [kinds[_first_split(plan, listing) is not None]]
            self._check_metadata_fits(kinds[0])
        objections = kinds[0].objections(listing, indexed=self._policy is not None)
        for at in sorted(objections):
            refuse(int(listing.key[at]), UnsupportedError(objections[at]))
        if objections:
            listing = listing.take(np.delete(np.arange(len(listing.names)), list(objections)))
        format = kinds[0](listing, metadata)
        if plan is None or objections:
            plan = self._plan([format])
        if not format.holds_splits and (name := _first_split(plan, listing)) is not None:
            assert self._policy is not None
            raise ValueError(
                f"{describe_policy(self._policy)} splits {quote(name)}, but format "
                f"{format.name!r} holds only whole tensors; use format='dcp'"
            )
        stem = self._place.stem if isinstance(self._place, FolderDestination) else Stem()
        # The index of no tensors would not name their file.
        indexed = self._policy is not None and bool(listing.names) and not stem.is_adapter
        names, index = format.file_names(stem, len(plan), indexed)
        if stem.is_adapter and index:
            warn(f"{self.label}: PEFT reads an adapter only from one file, and this will be shards")
        shards = zip(names, plan, map(format.layout, plan), strict=True)
        return Draft(format, [Shard(name, pieces, *laid) for name, pieces, laid in shards], index)

    def _plan(self, formats: Sequence[Format]) -> list[Pieces]:
        listing = formats[0].listing
        if self._policy is None:
            return [listing.whole()]
        tensors = listing.described(formats[0].shares_tied)
        shards = checked_plan(self._policy, tensors, Cost(tensors, *formats)) or [[]]
        pieces, positions = list(chain.from_iterable(shards)), dict(zip(tensors, count()))
        offsets = padded([piece.offsets for piece in pieces], 0, len(listing.shape))[0]
        shape = padded([piece.shape for piece in pieces], 1, len(listing.shape))[0]
        every = Pieces(vector(positions[piece.name] for piece in pieces), offsets, shape)
        return [every.take(slice(*own)) for own in pairwise([0, *accumulate(map(len, shards))])]

    def least_size(self, listing: Listing) -> int:
        """The bytes that any plan will write, known before a policy spends time on them."""
        sizes = listing.shape.prod(axis=0, dtype=float) * WIDTHS[listing.dtype]
        if self._kinds[0].shares_tied:
            sizes = sizes[np.unique(listing.tie, return_index=True)[1]]
        return int(sizes.sum())

    def size(self, draft: Draft) -> int:
        """The bytes of all the files."""
        index = len(draft.index_content()) if draft.index_name else 0
        return index + sum(shard.layout.size for shard in draft.shards)

    def stage(self, draft: Draft, stack: ExitStack) -> list[tuple[str, Layout]]:
        """Where to write each shard. What is not published goes when the stack is closed."""
        staging = self._place.stage(stack)
        stack.enter_context(self._naming(staging))
        return [(os.path.join(staging, shard.file), shard.layout) for shard in draft.shards]

    @contextmanager
    def _naming(self, staging: str) -> Iterator[None]:
        """Have an error about a staged file name the path that the caller knows."""
        try:
            yield
        except OSError as error:
            if isinstance(error.filename, str) and os.path.dirname(error.filename) == staging:
                name = os.path.basename(error.filename)
                error.filename = os.path.join(self._path, name) if self._is_folder else self._path
            raise

    def publish(self, draft: Draft, staged: Sequence[tuple[str, Layout]]) -> list[Path]:
        """Put the written shards in place. Gives their paths, and then that of the index."""
        first = staged[0][0]
        if isinstance(self._place, FileDestination):
            self._place.publish(first)
            return [Path(self._path)]
        names = [shard.file for shard in draft.shards]
        index = Index(draft.index_name, draft.index_content) if draft.index_name else None
        self._place.publish(os.path.dirname(first), names, index)
        return [Path(self._path, name) for name in (*names, draft.index_name) if name]


def suffix_format(path: str) -> str | None:
    lower = path.lower().rstrip("/" + os.sep)
    return next((_SUFFIXES[suffix] for suffix in _SUFFIXES if lower.endswith(suffix)), None)


def _checked_metadata(metadata: Any) -> dict[str, str] | None:
    if metadata is None:
        return None
    if not isinstance(metadata, Mapping):
        raise TypeError(f"metadata must be a mapping, not {type(metadata).__name__}")
    for key, value in metadata.items():
        if not (isinstance(key, str) and isinstance(value, str)):
            raise TypeError(f"metadata must map str to str, not {key!r} to {value!r}")
    return dict(metadata)


def _first_split(plan: list[Pieces], listing: Listing) -> str | None:
    cut = (p.tensor[(p.shape != listing.shape[:, p.tensor]).any(axis=0)] for p in plan)
    return next((listing.names[each[0]] for each in cut if len(each)), None)
