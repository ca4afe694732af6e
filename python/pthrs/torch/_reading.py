"""The bytes behind a graph's tensors: whole storages where they can be, so that views share."""

import sys
from collections.abc import Callable, Iterator
from functools import cached_property
from itertools import pairwise, repeat
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch

from .._base.dtypes import CODES, WIDTHS, Array
from .._base.errors import CheckpointError, CorruptCheckpointError, printable
from .._base.progress import Progress, ProgressOption
from .._catalogue import Catalogue
from .._read.options import ReadOptions
from .._read.planner import targets
from .._read.reader import in_rounds
from .._read.request import Request
from .._saved_object import UNNAMED, dtypes_by_slot, first_names
from .._table.columns import Tensors, of_views
from .._table.lossless import Lossless
from .._table.records import INLINE, Shape, View
from .._table.vectors import distinct, firsts, vector
from ._placing import Placer
from ._tensors import as_tensors

_REFUSALS = (RuntimeError, TypeError, ValueError, LookupError, OverflowError, AttributeError)
_LONGEST_REASON = 300


class HostArray(NamedTuple):
    """A tensor's values in an array of their own, with their dtype and, if quantized, scheme."""

    dtype: str
    array: Array
    scheme: Any


#: What was read for a slot, or why nothing was.
Result: TypeAlias = torch.UntypedStorage | torch.Tensor | HostArray | CheckpointError


def checked(make: Callable[..., Any], *args: Any, **keywords: Any) -> Any:
    """Call torch with values from the file, whose fault it is if torch refuses them."""
    try:
        return make(*args, **keywords)
    except (CheckpointError, torch.OutOfMemoryError):
        raise
    except (
        RuntimeError,
        TypeError,
        ValueError,
        LookupError,
        OverflowError,
        AttributeError,
    ) as error:
        reason = printable(str(error).partition("\n")[0][:_LONGEST_REASON])
        raise CorruptCheckpointError(f"torch refuses it: {reason}") from None


def view_of(
    storage: torch.UntypedStorage, dtype: torch.dtype, offset: int, shape: Shape, strides: Shape
) -> torch.Tensor:
    return torch.empty(0, dtype=dtype, device=storage.device).set_(storage, offset, shape, strides)


def _host_arrays(dtype: str, arrays: list[Array], schemes: list[Any]) -> list[HostArray]:
    return list(map(HostArray, repeat(dtype), arrays, schemes))


class StorageReads:
    """Reads all that a graph's tensors need in one pass, and any other tensor when asked.

    Most tensors are views of a storage that is read whole. One that is converted, or whose bytes
    are in the pickle, is read as a copy of its own.

    Attributes:
        is_copy: For each slot, whether it is read as a copy.
        dtypes: For each slot, the code of the dtype that it is to have.
        unconverted: The slots that keep their stored dtypes, since the one asked for overflowed.
    """

    def __init__(
        self, catalogue: Catalogue, graph: Lossless, options: ReadOptions, placer: Placer
    ) -> None:
        self._catalogue = catalogue
        self._graph = graph
        self._placer = placer
        self._options = options._replace(skip=True, wrap=_host_arrays)
        self._budget = catalogue.context.output_budget()
        self._results: dict[int, Result] = {}
        self.unconverted: list[int] = []

        tensors = graph.tensors
        asked = dtypes_by_slot(catalogue, options)
        self._stored_dtypes = targets(options.with_dtype(None), tensors.dtype)
        self.dtypes = self._stored_dtypes.copy()
        self.dtypes[: graph.named] = asked.codes[: graph.named]
        self._may_overflow = np.zeros(len(tensors), bool)
        self._may_overflow[: graph.named] = asked.explicit[: graph.named]

        #: Columns in which each tensor will stand for the whole of its storage.
        self._storages = storages = tensors.like(tensors.data.copy())
        special = _examine_specials(tensors, storages)
        self._is_sound = ~special.has_problem
        # Bytes in the pickle that no storage holds are a NumPy array's.
        in_storage = np.isin(tensors.record, tensors.record[graph.storages])
        self._is_numpy = (tensors.header == INLINE) & ~in_storage
        widths = WIDTHS[storages.dtype]
        is_misaligned = (tensors.size % widths != 0) | (tensors.offset % widths != 0)
        is_converted = special.is_cast | (self.dtypes != tensors.dtype)
        has_no_storages = catalogue.table.lossless is None
        needs_copy = self._is_numpy | is_misaligned | is_converted | has_no_storages
        self.is_copy: Array = needs_copy & self._is_sound & ~special.is_nested
        #: For each slot, the slot under which its storage, or its copy, is read.
        self._read_as = _storage_slots(storages, is_view=self._is_sound & ~self.is_copy)
        _widen_to_storages(storages)

    @cached_property
    def _names(self) -> dict[int, str]:
        return first_names(self._catalogue)

    def name(self, slot: int) -> str:
        """Return a tensor's first name, or that of a nested one's first component."""
        if slot >= self._graph.named:
            return UNNAMED
        first = next(iter(self._catalogue.table.components.get(slot, ())), slot)
        return self._names.get(first, UNNAMED)

    def read_all(self) -> None:
        """Read every tensor in the graph, and every storage that it holds bare."""
        graph = self._graph
        slots = distinct(graph.slots)
        is_wanted = self._is_sound[slots] & (~graph.storages[slots] | (slots < graph.named))
        if self._placer.all_meta:
            is_wanted &= self._is_numpy[slots]
        self._read(slots[is_wanted], self._options.progress)

    def result(self, slot: int) -> Result:
        """Return, on its device, a sound tensor's copy or the storage that it is a view of."""
        read_as = int(self._read_as[slot])
        if read_as not in self._results:
            if self._placer.all_meta and not self.is_copy[slot]:
                size = int(self._storages.size[read_as])
                self._results[read_as] = torch.UntypedStorage(size, device="meta")
            else:
                self._read(vector([slot]))
        return self._results[read_as]

    def placed_copy(self, slot: int, copy: HostArray) -> torch.Tensor:
        """Return a copy as a tensor on its device."""
        (tensor,) = checked(as_tensors, copy.dtype, [copy.array], [copy.scheme])
        storage = tensor.untyped_storage()
        placed = self._placer.place(storage, self._graph.tensors.origin(slot)[0])
        if tensor.is_quantized:
            tensor = checked(tensor.to, placed.device)
        elif placed is not storage:
            tensor = view_of(placed, tensor.dtype, 0, tensor.shape, tensor.stride())
        return tensor

    def small_arrays(self, views: list[View]) -> list[Array | CheckpointError]:
        """Return such views as scales and offsets, as arrays that NumPy can compute with."""
        options = self._options.with_dtype(None)._replace(raw=False, mmap=False)
        request = self._request(options, of_views(views), np.arange(len(views)), None)
        found = dict(_outputs(request, [0, request.count], Progress(None, 0, "")))
        results = [found[output] for output in request.outputs.tolist()]
        return [each.array if isinstance(each, HostArray) else each for each in results]

    def _read(self, slots: Array, progress: ProgressOption = None) -> None:
        copies = slots[self.is_copy[slots]]
        wholes = distinct(self._read_as[slots[~self.is_copy[slots]]])
        options = self._options
        of_wholes = self._request(options, self._storages, wholes, self._storages.dtype[wholes])
        of_copies = self._request(options, self._graph.tensors, copies, self.dtypes[copies])
        total = int(of_wholes.nbytes.sum() + of_copies.nbytes.sum())
        with Progress(progress, total, "Loading") as bar:
            self._run(of_wholes, wholes, self._place_storage, bar)
            self._run(of_copies, copies, self._place_copy, bar)

        overflowed = copies[vector(of_copies.overflowed())]
        overflowed = overflowed[~self._may_overflow[overflowed]]
        if len(overflowed):
            self.unconverted += overflowed.tolist()
            self.dtypes[overflowed] = self._stored_dtypes[overflowed]
            again = self._request(options, self._graph.tensors, overflowed, self.dtypes[overflowed])
            self._run(again, overflowed, self._place_copy, Progress(None, 0, ""))

    @cached_property
    def _reads_in_rounds(self) -> bool:
        """What goes to a device is read a round at a time, so that the host holds only that."""
        tensors = self._graph.tensors
        locations = (tensors.labels[label] or "cpu" for label in distinct(tensors.device).tolist())
        return self._placer.may_leave_host(locations)

    def _request(
        self, options: ReadOptions, tensors: Tensors, slots: Array, dtype: Array | None
    ) -> Request:
        return Request(
            self._catalogue.context,
            options,
            tensors,
            slots,
            str,
            dtype=dtype,
            may_overflow=lambda at: True,
            deliveries=(lambda plan: in_rounds(plan.nbytes())) if self._reads_in_rounds else None,
            budget=self._budget,
        )

    def _run(
        self,
        request: Request,
        slots: Array,
        place: Callable[[int, HostArray], Result],
        progress: Progress,
    ) -> None:
        """Read a request's outputs, and keep each one, once placed, for all the slots it serves."""
        bounds = in_rounds(request.nbytes) if self._reads_in_rounds else [0, request.count]
        outputs = request.outputs.tolist()
        first_slots = dict(zip(outputs[::-1], slots[::-1].tolist(), strict=True))
        placed: dict[int, Result] = {}
        for output, read in _outputs(request, bounds, progress):
            if isinstance(read, HostArray):
                placed[output] = place(first_slots[output], read)
            else:
                placed[output] = read
            del read  # or it would be held while the next round is read
        self._results.update(zip(slots.tolist(), map(placed.__getitem__, outputs), strict=True))

    def _place_storage(self, slot: int, read: HostArray) -> Result:
        storage = torch.from_numpy(read.array.view(np.uint8)).untyped_storage()
        location = self._storages.labels[self._storages.device[slot]]
        return self._placer.place(storage, location or "cpu")

    def _place_copy(self, slot: int, read: HostArray) -> Result:
        # Only the call that makes it says whether it is to be a tensor or to stay an array.
        if self._is_numpy[slot]:
            return read
        try:
            return self.placed_copy(slot, read)
        except CheckpointError as error:
            return error


def _outputs(
    request: Request, bounds: list[int], progress: Progress
) -> Iterator[tuple[int, HostArray | CheckpointError]]:
    """Yield each output with its number, reading those between two bounds together."""
    for first, last in pairwise(bounds):
        results = request.deliver(first, request.run(first, last, progress)) if last else []
        results.reverse()
        for output in range(first, last):
            yield output, results.pop() or request.reader.faults[output]


class _Specials(NamedTuple):
    """For each slot, what only its `Tensor` says."""

    has_problem: Array
    is_nested: Array
    #: It is stored in one dtype and was to be converted to another as it was loaded.
    is_cast: Array


def _examine_specials(tensors: Tensors, storages: Tensors) -> _Specials:
    """Look at the special tensors, and put the dtypes that they are stored in into `storages`."""
    found = _Specials(*np.zeros((3, len(tensors)), bool))
    for slot in np.flatnonzero(tensors.special).tolist():
        tensor = tensors.tensor(slot)
        found.has_problem[slot] = tensor.problem is not None
        found.is_nested[slot] = tensor.ragged is not None
        if tensor.view and not tensor.quantization:
            found.is_cast[slot] = tensor.view.dtype != tensor.value_dtype()
        storages.dtype[slot] = CODES[tensor.view.dtype if tensor.view else "uint8"]
    return found


def _storage_slots(tensors: Tensors, is_view: Array) -> Array:
    """Return for each view the slot under which its storage is read, and for any other its own.

    That is the view of the storage with the widest dtype, so that all are aligned. Bytes that must
    be swapped are read once for each dtype.
    """
    slots = np.arange(len(tensors))
    is_swapped = (tensors.big_endian > 0) != (sys.byteorder == "big")
    swapped_dtype = np.where(is_swapped, tensors.dtype, -1)
    keys = np.vstack([tensors.record, swapped_dtype, np.where(is_view, -1, slots)])
    widest_first = (-WIDTHS[tensors.dtype]).argsort(kind="stable")
    found = np.empty_like(slots)
    found[widest_first] = widest_first[firsts(keys[:, widest_first])]
    return found


def _widen_to_storages(tensors: Tensors) -> None:
    """Make each column a flat view of the whole of its record."""
    tensors.special[:] = 0
    tensors.offset[:] = 0
    tensors.ndim[:] = 1
    tensors.shape[:] = 1
    tensors.shape[0] = tensors.size // WIDTHS[tensors.dtype]
    tensors.strides[:] = 0
    tensors.strides[0] = 1
