"""The bytes behind a graph's tensors: whole storages where they can be, so that views share."""

import sys
from functools import cached_property
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np
import torch

from .._base.dtypes import CODES, WIDTHS, Array
from .._base.errors import CheckpointError
from .._base.progress import Progress
from .._catalogue import Catalogue
from .._loading import slot_rules
from .._read.options import ReadOptions
from .._read.planner import targets
from .._read.request import Request
from .._selection import rule_of
from .._table.columns import Tensors, of_views
from .._table.lossless import Lossless
from .._table.records import INLINE, View
from .._table.vectors import distinct, firsts, vector
from ._placing import Placer


class Copy(NamedTuple):
    """A tensor's values in memory of their own, with their dtype and, if quantized, scheme."""

    dtype: str
    array: Array
    scheme: Any


def _copies(dtype: str, arrays: list[Array], schemes: list[Any]) -> list[Copy]:
    return list(map(Copy, repeat(dtype), arrays, schemes))


class Reads:
    """Reads all that the tensors need in one pass, and any that it did not foresee when asked.

    Attributes:
        copied: For each slot, whether it is read by itself, and not as a view of its storage.
        target: The code of the dtype that each is to have.
    """

    def __init__(
        self, catalogue: Catalogue, graph: Lossless, options: ReadOptions, placer: Placer
    ) -> None:
        self._catalogue, self._graph, self._placer = catalogue, graph, placer
        self._options = options._replace(skip=True, wrap=_copies)
        self._budget, tensors = catalogue.context.output_budget(), graph.tensors
        self._rules = slot_rules(catalogue, options, catalogue.label)
        if self._rules is not None:
            unnamed = rule_of("", catalogue.rows, options.patterns)
            others = np.full(len(tensors) - graph.named, unnamed)
            self._rules = np.append(self._rules[: graph.named], others)
        self.target = targets(options, tensors.dtype, self._rules)
        self._flat = flat = tensors.like(tensors.data.copy())
        self._sound, nested, cast = self._settle_specials(flat)
        # Bytes in the pickle that no storage holds are an array's.
        self._arrays = (flat.header == INLINE) & ~np.isin(flat.record, flat.record[graph.storages])
        askew = (flat.size % WIDTHS[flat.dtype] != 0) | (flat.offset % WIDTHS[flat.dtype] != 0)
        copied = self._arrays | cast | askew | (self.target != tensors.dtype)
        self.copied: Array = (copied | (catalogue.table.lossless is None)) & self._sound & ~nested
        self._homes = _homes(flat, self._sound & ~self.copied)
        #: By slot, what was read for it or the reason why nothing was.
        self._results: dict[int, Copy | torch.UntypedStorage | CheckpointError] = {}

    def _settle_specials(self, flat: Tensors) -> Array:
        """Give each its stored dtype. Say which have no problem, are nested, and are to be cast."""
        facts = np.zeros((3, len(flat)), bool)
        facts[0] = True
        for slot in np.flatnonzero(flat.special).tolist():
            tensor = self._graph.tensors.tensor(slot)
            cast = tensor.view and tensor.view.dtype != tensor.value_dtype()
            facts[:, slot] = (
                not tensor.problem,
                bool(tensor.ragged),
                cast and not tensor.quantization,
            )
            flat.dtype[slot] = CODES[tensor.view.dtype if tensor.view else "uint8"]
        return facts

    @cached_property
    def _names(self) -> dict[int, str]:
        names = self._catalogue.names()
        slots = self._catalogue.columns(names).slots
        return dict(zip(slots[::-1].tolist(), names[::-1], strict=True))

    def name(self, slot: int) -> str:
        """A tensor's first name, or that of a nested one's first component."""
        if slot >= self._graph.named:
            return "<unnamed>"
        first = next(iter(self._catalogue.table.components.get(slot, ())), slot)
        return self._names.get(first, "<unnamed>")

    def fetch(self) -> None:
        """Read every tensor in the graph, and every storage that it holds bare."""
        slots = distinct(self._graph.slots)
        wanted = self._sound[slots] & (~self._graph.storages[slots] | (slots < self._graph.named))
        if self._placer.all_meta:
            wanted &= self._arrays[slots]
        self._read(slots[wanted], self._options.progress)

    def _read(self, slots: Array, progress: Any = None) -> None:
        copies, homes = (
            slots[self.copied[slots]],
            distinct(self._homes[slots[~self.copied[slots]]]),
        )
        rules = None if self._rules is None else self._rules[copies]
        work = [
            self._request(self._options.with_dtype(None), self._flat, homes),
            self._request(self._options, self._graph.tensors, copies, rules),
        ]
        with Progress(progress, sum(int(each.nbytes.sum()) for each in work), "Loading") as bar:
            for request, own in zip(work, (homes, copies), strict=True):
                self._results.update(zip(own.tolist(), _results(request, bar), strict=True))
        labels, devices = self._flat.labels, self._flat.device[homes].tolist()
        for home, device in zip(homes.tolist(), devices, strict=True):
            if isinstance(read := self._results[home], Copy):
                storage = torch.from_numpy(read.array.view(np.uint8)).untyped_storage()
                self._results[home] = self._placer.place(storage, labels[device] or "cpu")

    def _request(
        self, options: ReadOptions, tensors: Tensors, slots: Array, rules: Array | None = None
    ) -> Request:
        context, budget = self._catalogue.context, self._budget
        return Request(context, options, tensors, slots, str, budget=budget, rules=rules)

    def result(self, slot: int) -> Copy | torch.UntypedStorage | CheckpointError:
        """A sound tensor's copy, or the storage that it is a view of, on its device."""
        home = int(self._homes[slot])
        if home not in self._results:
            if self._placer.all_meta and not self.copied[slot]:
                size = int(self._flat.size[home])
                self._results[home] = torch.UntypedStorage(size, device="meta")
            else:
                self._read(vector([slot]))
        return self._results[home]

    def small(self, views: list[View]) -> list[Array | CheckpointError]:
        """Such views as scales and offsets, as arrays that NumPy can compute with."""
        options = self._options.with_dtype(None)._replace(raw=False, mmap=False)
        request = self._request(options, of_views(views), np.arange(len(views)))
        found = _results(request, Progress(None, 0, ""))
        return [each.array if isinstance(each, Copy) else each for each in found]


def _results(request: Request, progress: Progress) -> list[Copy | CheckpointError]:
    if not request.count:
        return []
    outputs = request.deliver(0, request.run(0, request.count, progress))
    return [outputs[at] or request.reader.faults[at] for at in request.outputs.tolist()]


def _homes(flat: Tensors, viewed: Array) -> Array:
    """Make each column its whole record, and give the one to read for each `viewed` slot.

    That is the one with the widest dtype, so that all are aligned. Bytes that must be swapped
    are read once for each dtype.
    """
    widths, every = WIDTHS[flat.dtype], np.arange(len(flat))
    swapped = (flat.big_endian > 0) != (sys.byteorder == "big")
    order = (-widths).argsort(kind="stable")
    keys = np.vstack([flat.record, flat.dtype * swapped, np.where(viewed, -1, every)])
    homes = np.empty_like(every)
    homes[order] = order[firsts(keys[:, order])]
    flat.offset[:], flat.ndim[:], flat.special[:] = 0, 1, 0
    flat.shape[:], flat.strides[:] = 1, 0
    flat.shape[0], flat.strides[0] = flat.size // widths, 1
    return homes
