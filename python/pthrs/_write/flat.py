"""Named tensors, on their way to one file or to shards of any format."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from itertools import accumulate, pairwise
from types import MappingProxyType
from typing import NamedTuple

import numpy as np

from .._base.dtypes import CODES, DTYPES, NAMES, WIDTHS, Array
from .._base.errors import CheckpointError, UnsupportedError, quote
from .._catalogue import Catalogue
from .._dtype_policy import weight_dtypes
from .._edits.nesting import saved_paths
from .._formats.weight_names import Stem
from .._table.info import TensorInfo
from .._table.lossless import Lossless
from .._table.records import Tensor, row_major
from .._table.slices import Boxes
from .._table.table import SHARDING_INFO, Path
from .._table.vectors import firsts, padded, vector
from .contents import Contents
from .copying import Problems
from .dcp import Distributed, SavedValue
from .layout import (
    FileFormat,
    Index,
    OutputFile,
    OutputPlan,
    Pieces,
    Shard,
    TensorList,
    TensorSlices,
    require_within_limit,
)
from .options import WriteOptions
from .safetensors import Safetensors
from .sharding import MaxShardSize, Piece, Policy, apply_policy, describe_policy
from .torch_file import TorchFile

#: These say where a shard's tensors lie in the whole, which is not true of the output.
SHARDING_KEYS = (SHARDING_INFO, "DCP_VERSION")


class FileChoice(NamedTuple):
    """How named tensors are spread over files, and what those are called.

    Attributes:
        format: If None, safetensors, unless the policy splits a tensor.
        stem: What the files' names share.
        single_name: The name for a lone file, in place of the stem's.
        always_indexed: Even a lone shard gets an index.
        shard_metadata: By the name of a tensor, the header's text for a shard that starts with it.
        index_template: The keys of the source's index, to carry over.
    """

    format: str | None
    policy: Policy | None = None
    stem: Stem = Stem()
    single_name: str | None = None
    always_indexed: bool = False
    shard_metadata: Mapping[str, Mapping[str, str]] = MappingProxyType({})
    index_template: Mapping[str, object] = MappingProxyType({})

    def is_distributed(self) -> bool:
        """Return whether it is sure to be a distributed checkpoint."""
        splits = type(self.policy) is MaxShardSize and self.policy.split
        return self.format == "dcp" or (self.format is None and splits)


class FlatContents(Contents):
    """Some of a catalogue's tensors, each under a name of its own.

    Args:
        names: For each tensor to write, its name in the catalogue and then in the output.
        values: Items that are not tensors, which only a distributed checkpoint can hold.
        nesting: The graph as which a distributed checkpoint is to nest the tensors. Without it,
            only the nesting of a source in that format is kept.
    """

    def __init__(
        self,
        catalogue: Catalogue,
        names: Mapping[str, str],
        choice: FileChoice,
        options: WriteOptions,
        values: Sequence[SavedValue] = (),
        *,
        nesting: Lossless | None = None,
    ) -> None:
        super().__init__(catalogue, options)
        self._choice = choice
        self._values = values
        self._nesting = nesting
        self._old_names = list(names)
        self._new_names = list(names.values())
        self._tensors, self._slots, _ = catalogue.columns(self._old_names)
        asked = weight_dtypes(catalogue, options.read, self._old_names)
        self._codes = asked.codes.copy()
        self._may_overflow = asked.explicit
        ties = self._tensors.ties(self._slots)
        self._ties = np.arange(len(self._slots)) if ties is None else ties
        self._is_kept = np.ones(len(self._slots), bool)
        # The positions among the names of the tensors in the last plan, and of its slices.
        self._listed = np.arange(len(self._slots))
        self._sliced = self._listed
        # Only these can have a problem, or computed values.
        for position in np.flatnonzero(self._tensors.special[self._slots]).tolist():
            if error := self._objection(position, catalogue.tensor(self._old_names[position])):
                self._leave_out(position, error)

    def _objection(self, position: int, tensor: Tensor) -> CheckpointError | None:
        """Return why a tensor cannot be read. Raise if its copy would only look right."""
        if tensor.problem and tensor.problem.kind == "valueless":
            return UnsupportedError(f"{tensor.problem.text}; errors='skip' leaves such tensors out")
        if tensor.problem:
            return tensor.problem.error()
        # A bare storage of a quantized dtype has no scale to lose.
        has_scale = tensor.quantization is not None or tensor.view is None
        stays_integer = DTYPES[NAMES[self._codes[position]]].kind != "float"
        if DTYPES[tensor.dtype].kind == "quantized" and has_scale and stays_integer:
            raise UnsupportedError(
                f"tensor {quote(self._old_names[position])}: it is quantized, and its integers "
                "alone would lose their scale; pass a dtype such as 'float32' to write its values"
            )
        return None

    def _leave_out(self, position: int, error: CheckpointError) -> None:
        self._omissions.fail(self._old_names[position], error)
        self._is_kept[position] = False

    def dtypes(self) -> dict[str, str]:
        kept = np.flatnonzero(self._is_kept).tolist()
        return {self._old_names[position]: NAMES[self._codes[position]] for position in kept}

    def revise(self, problems: Problems) -> None:
        # A torch file reads only the first of the names that are tied, so all of them are meant.
        errors: dict[int, CheckpointError] = {}
        for slice_position, error in sorted(problems.faults.items()):
            errors.setdefault(int(self._ties[self._sliced[slice_position]]), error)
        for position in np.flatnonzero(np.isin(self._ties, list(errors)) & self._is_kept).tolist():
            self._leave_out(position, errors[int(self._ties[position])])

        overflowed = self._sliced[sorted(problems.overflowed)]
        written_ties = firsts(self._ties, self._codes)
        too_large = np.isin(written_ties, written_ties[overflowed]) & ~self._may_overflow
        for position in np.flatnonzero(too_large & self._is_kept).tolist():
            self._too_large[NAMES[self._codes[position]]].append(self._old_names[position])
            stored = NAMES[self._tensors.dtype[self._slots[position]]]
            is_quantized = DTYPES[stored].kind == "quantized"
            self._codes[position] = CODES["float32" if is_quantized else stored]

    # Laying out

    def lay_out(self) -> OutputPlan:
        file_format, pieces_by_shard = self._plan_shards()
        if not (self._is_kept.any() or self._values):
            self._refuse_if_all_damaged()
        shards = [
            self._format_of_shard(file_format, pieces).lay_out(pieces) for pieces in pieces_by_shard
        ]
        shards += file_format.further_shards()
        choice = self._choice
        is_distributed = isinstance(file_format, Distributed)
        # The index of no tensors would not name their file.
        wants_index = choice.always_indexed and len(self._listed) > 0
        index = None
        if len(shards) == 1 and not (is_distributed or wants_index):
            names = [choice.single_name or choice.stem.single(file_format.suffix)]
        elif choice.stem.is_adapter and not is_distributed:
            raise UnsupportedError("PEFT reads an adapter only from one file, and not from shards")
        else:
            names = file_format.shard_names(choice.stem, len(shards))

            @cache
            def index_content(prefix: str) -> bytes:
                by_name = {prefix + name: shard for name, shard in zip(names, shards, strict=True)}
                return file_format.index(by_name, choice.index_template)

            index = Index(file_format.index_name(choice.stem), index_content)
        files = [OutputFile(name, shard.layout) for name, shard in zip(names, shards, strict=True)]
        return OutputPlan(file_format.name, files, self._slices(file_format.tensors, shards), index)

    def _slices(self, tensors: TensorList, shards: Sequence[Shard]) -> TensorSlices:
        """Return the source's data for these shards."""
        stored = Pieces(
            np.hstack([shard.stored.tensor for shard in shards]),
            np.hstack([shard.stored.offsets for shard in shards]),
            np.hstack([shard.stored.shape for shard in shards]),
        )
        self._sliced = self._listed[stored.tensor]
        # A tied tensor is read once, so all its names must allow it.
        strict_ties = tensors.tie[~self._may_overflow[self._listed]]
        return TensorSlices(
            tensors=self._tensors,
            slots=self._slots[self._sliced],
            boxes=Boxes.at(stored.offsets, stored.shape, tensors.ndim[stored.tensor]),
            dtype=tensors.dtype[stored.tensor],
            may_overflow=~np.isin(tensors.tie[stored.tensor], strict_ties, kind="table"),
            counts=[len(shard.stored.tensor) for shard in shards],
        )

    def _plan_shards(self) -> tuple[FileFormat, list[Pieces]]:
        """Return the format and each shard's pieces, less what the format cannot hold."""
        policy = self._choice.policy
        name = self._choice.format
        if name is None and (policy is None or type(policy) is MaxShardSize):
            name = "dcp" if self._choice.is_distributed() else "safetensors"
        tensors = self._list_tensors()
        self._require_within_limit(tensors, shares_tied=name == "torch")
        shards = None
        if name is None:
            # Only its plan can tell whether the caller's own policy splits tensors.
            shards = self._apply_policy([self._format(n, tensors) for n in ("safetensors", "dcp")])
            name = "safetensors" if _first_split(shards, tensors) is None else "dcp"
        self._options.require_place_for_metadata(name)

        file_format = self._format(name, tensors)
        objections = file_format.objections(indexed=policy is not None)
        for position, reason in sorted(objections.items()):
            self._leave_out(int(self._listed[position]), UnsupportedError(reason))
        if objections:
            file_format = self._format(name, self._list_tensors())
        if shards is None or objections:
            shards = self._apply_policy([file_format])

        split = _first_split(shards, file_format.tensors)
        if policy and split is not None and not file_format.holds_pieces:
            raise ValueError(
                f"{describe_policy(policy)} splits {quote(split)}, but format {name!r} holds only "
                "whole tensors; use format='dcp'"
            )
        return file_format, shards

    def _list_tensors(self) -> TensorList:
        """Return the tensors that are kept, and note their positions among the names."""
        kept = self._listed = np.flatnonzero(self._is_kept)
        slots = self._slots[kept]
        return TensorList(
            names=[self._new_names[position] for position in kept.tolist()],
            dtype=self._codes[kept],
            ndim=self._tensors.ndim[slots],
            shape=self._tensors.shape[:, slots],
            tie=firsts(self._ties[kept], self._codes[kept]),
        )

    def _require_within_limit(self, tensors: TensorList, *, shares_tied: bool) -> None:
        """Refuse an output that is too large before a policy spends time on it."""
        sizes = tensors.shape.prod(axis=0, dtype=float) * WIDTHS[tensors.dtype]
        if shares_tied:
            sizes = sizes[tensors.tie == np.arange(len(sizes))]
        require_within_limit(int(sizes.sum()), self.catalogue.context.max_bytes)

    def _format(self, name: str, tensors: TensorList) -> FileFormat:
        if name == "torch":
            return TorchFile(tensors)
        if name == "dcp":
            return Distributed(tensors, self._paths_of(tensors), self._values)
        metadata = self._options.metadata
        if metadata is None:
            metadata = without_sharding_keys(self.catalogue.table.metadata)
        return Safetensors(tensors, metadata)

    def _format_of_shard(self, file_format: FileFormat, pieces: Pieces) -> FileFormat:
        """Return the format with one shard's own metadata, if it has any."""
        by_name = self._choice.shard_metadata
        if not (by_name and isinstance(file_format, Safetensors) and len(pieces.tensor)):
            return file_format
        first_name = self._old_names[self._listed[pieces.tensor[0]]]
        return Safetensors(file_format.tensors, by_name[first_name])

    def _paths_of(self, tensors: TensorList) -> Callable[[], list[Path]]:
        """Return a function that gives the nesting to keep in a distributed checkpoint."""
        catalogue = self.catalogue
        slots = self._slots[self._listed].tolist()
        if (nesting := self._nesting) is not None:
            return lambda: saved_paths(nesting, None, slots, tensors.names)
        if catalogue.table.format != "dcp":
            return lambda: [(name,) for name in tensors.names]
        return lambda: saved_paths(catalogue.table.graph(), catalogue.root, slots, tensors.names)

    def _apply_policy(self, formats: Sequence[FileFormat]) -> list[Pieces]:
        """Return each shard's pieces, sized to fit in whichever of these formats."""
        tensors = formats[0].tensors
        if self._choice.policy is None:
            return [tensors.whole()]
        described = self._describe(tensors, with_ties=formats[0].shares_tied)
        shards = apply_policy(self._choice.policy, described, _Cost(described, formats)) or [[]]
        pieces = [piece for shard in shards for piece in shard]
        positions = {name: position for position, name in enumerate(described)}
        axes = len(tensors.shape)
        every = Pieces(
            tensor=vector(positions[piece.name] for piece in pieces),
            offsets=padded([piece.offsets for piece in pieces], 0, axes)[0],
            shape=padded([piece.shape for piece in pieces], 1, axes)[0],
        )
        bounds = [0, *accumulate(map(len, shards))]
        return [every.take(slice(first, last)) for first, last in pairwise(bounds)]

    def _describe(self, tensors: TensorList, *, with_ties: bool) -> dict[str, TensorInfo]:
        """Return what a policy is told of each tensor."""
        described = {}
        slots = self._slots[self._listed].tolist()
        first_tied = tensors.tie.tolist()
        for position, (piece, dtype) in enumerate(tensors.each(tensors.whole())):
            device, saved_pieces = self._tensors.origin(slots[position])
            is_alias = with_ties and first_tied[position] != position
            described[piece.name] = TensorInfo(
                name=piece.name,
                shape=piece.shape,
                dtype=dtype,
                strides=row_major(piece.shape),
                device=device,
                pieces=saved_pieces,
                alias_of=tensors.names[first_tied[position]] if is_alias else None,
            )
        return described


class _Cost:
    """A policy's `cost`: at most the bytes that a piece takes, in whichever of some formats.

    Attributes:
        per_file: The part of that which a file pays only once, however many pieces it holds.
    """

    def __init__(self, tensors: Mapping[str, TensorInfo], formats: Sequence[FileFormat]) -> None:
        self._tensors = tensors
        self._formats = formats
        self.per_file = max(file_format.cost_per_file() for file_format in formats)

    def __call__(self, piece: Piece) -> int:
        # The caller's own policy may give lists, or NumPy's integers.
        piece = Piece(piece.name, tuple(map(int, piece.offsets)), tuple(map(int, piece.shape)))
        dtype = self._tensors[piece.name].dtype
        return self.per_file + max(file_format.cost(piece, dtype) for file_format in self._formats)


def without_sharding_keys(metadata: Mapping[str, str]) -> dict[str, str]:
    return {key: text for key, text in metadata.items() if key not in SHARDING_KEYS}


def _first_split(shards: Sequence[Pieces], tensors: TensorList) -> str | None:
    """Return the name of the first tensor that is in more than one piece, if any is."""
    for pieces in shards:
        is_part: Array = (pieces.shape != tensors.shape[:, pieces.tensor]).any(axis=0)
        if is_part.any():
            return tensors.names[int(pieces.tensor[is_part.argmax()])]
    return None
