"""A storage reader for `torch.distributed.checkpoint.load`."""

import io
import math
import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch
from torch.distributed import checkpoint as dcp
from torch.distributed.checkpoint.metadata import TensorProperties
from torch.distributed.checkpoint.planner import LoadItemType
from torch.futures import Future

from .._base.errors import UnsupportedError, quote
from .._base.limits import Limits
from .._catalogue import Catalogue
from .._checkpoint import AnySource, opened
from .._dequantizing import dequantized
from .._loading import load_tensors
from .._quantized_weights import scaled_codes
from .._read.options import OpenOptions, ReadOptions, Verify, read_options
from ._devices import for_torch, unlike_an_array
from ._misfits import codes_as_weights, refuse_rank_part
from ._saved_values import SavedValues
from ._tensors import can_convert, is_wide_float, shapes_and_dtypes


class StorageReader(dcp.StorageReader):  # type: ignore[misc]
    """Lets `torch.distributed.checkpoint.load` read any source, at any world size.

    Each rank reads its own share, and the ranks share the checking of CRCs. Nothing in the source
    is unpickled: values that are not tensors are rebuilt as plain data.

    The arguments are those of `pthrs.torch.load`. The source is opened anew for each load.
    """

    def __init__(
        self,
        source: AnySource,
        *,
        root: str | None = None,
        member: str | None = None,
        variant: str | None = None,
        limits: Limits | None = None,
        backend: str | None = None,
        storage_options: Mapping[str, Any] | None = None,
        verify: Verify = "auto",
        threads: int | None = None,
    ) -> None:
        self._source = source
        self._open_options = OpenOptions(
            root=root,
            member=member,
            variant=variant,
            limits=limits,
            backend=backend,
            storage_options=storage_options,
        )
        self._open_options.check()
        self._options = read_options(verify=verify, threads=threads)
        self._stack = ExitStack()
        self._load: _Load | None = None

    def reset(self, checkpoint_id: Any = None) -> None:
        """Close the source, and take `checkpoint_id` for the next one if it is given."""
        self._stack.close()
        self._load = None
        if checkpoint_id:
            self._source = checkpoint_id

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: Any) -> bool:
        """Return whether it is a path or a URL."""
        return isinstance(checkpoint_id, str | os.PathLike)

    def read_metadata(self) -> dcp.Metadata:
        """Open the source, and describe each of its tensors as one chunk."""
        self.reset()
        catalogue = self._stack.enter_context(opened(self._source, self._open_options))
        self._load = _Load(catalogue)
        return self._load.metadata()

    def set_up_storage_reader(self, metadata: dcp.Metadata, is_coordinator: bool) -> None:
        """Do nothing, since `read_metadata` has opened the source."""

    def prepare_local_plan(self, plan: dcp.LoadPlan) -> dcp.LoadPlan:
        """Return the plan as it is."""
        return plan

    def prepare_global_plan(self, plans: list[dcp.LoadPlan]) -> list[dcp.LoadPlan]:
        """Tell each rank whether they read all of each tensor, and so can share its checking."""
        assert self._load is not None
        is_covered = self._load.is_covered(item for plan in plans for item in plan.items)
        return [replace(plan, storage_data=is_covered) for plan in plans]

    def read_data(self, plan: dcp.LoadPlan, planner: dcp.LoadPlanner) -> Future[None]:
        """Read this rank's items, and close the source."""
        assert self._load is not None
        options = for_torch(self._options)
        tensors = [item for item in plan.items if item.type != LoadItemType.BYTE_IO]
        values = [item for item in plan.items if item.type == LoadItemType.BYTE_IO]
        try:
            for batch in _with_distinct_names(tensors):
                shared = options._replace(share_checks=bool(plan.storage_data))
                self._load.read_tensors(batch, planner, shared)
            self._load.read_values(values, planner, options)
        finally:
            self.reset()
        done: Future[None] = Future()
        done.set_result(None)
        return done


class _Load:
    """One opening of a `StorageReader`'s source."""

    def __init__(self, catalogue: Catalogue) -> None:
        refuse_rank_part(catalogue)
        self._catalogue = catalogue
        self._saved = SavedValues(catalogue)
        flat = self._saved.flat_values()
        self._values = {
            name: node
            for name, node in flat.items()
            if name not in catalogue or self._saved.is_numpy_value(node)
        }
        tensors = [name for name in catalogue if name not in self._values]
        self._kinds = shapes_and_dtypes(catalogue, tensors)

    def metadata(self) -> dcp.Metadata:
        """Return what torch's planners need to know of each tensor and each other value."""
        described: dict[str, Any] = dict.fromkeys(self._values, dcp.BytesStorageMetadata())
        for name, (shape, dtype) in self._kinds.items():
            size = torch.Size(shape)
            whole = dcp.ChunkStorageMetadata(offsets=torch.Size([0] * len(size)), sizes=size)
            # A tensor of an unknown dtype has a problem, which is told if it is asked for.
            properties = TensorProperties(dtype=getattr(torch, dtype, torch.uint8))
            described[name] = dcp.TensorStorageMetadata(properties, size, [whole])
        return dcp.Metadata(described)

    def is_covered(self, items: Iterable[dcp.ReadItem]) -> bool:
        """Return whether the items take, between them, all of each tensor that they touch."""
        boxes = {
            (item.storage_index.fqn, item.storage_offsets, item.lengths)
            for item in items
            if item.type != LoadItemType.BYTE_IO
        }
        elements: Counter[str] = Counter()
        for name, _, lengths in boxes:
            elements[name] += math.prod(lengths)
        return all(count == math.prod(self._kinds[name].shape) for name, count in elements.items())

    def read_tensors(
        self, items: list[dcp.ReadItem], planner: dcp.LoadPlanner, options: ReadOptions
    ) -> None:
        """Read items of distinct tensors in one pass, straight into the planner's if possible."""
        names = [item.storage_index.fqn for item in items]
        targets = [planner.resolve_tensor(item).detach() for item in items]
        index = {}
        out = {}
        for name, item, target in zip(names, items, targets, strict=True):
            shape, dtype = self._kinds[name]
            if item.lengths != shape:
                extents = zip(item.storage_offsets, item.lengths, strict=True)
                index[name] = tuple(slice(start, start + length) for start, length in extents)
            if not unlike_an_array(target) and can_convert(dtype, target.dtype):
                out[name] = target
            else:
                self._catalogue.require(name)
        catalogue = self._with_true_weights(out, planner)
        read = load_tensors(catalogue, options, names=names, index=index, out=out)
        for name, item, target in zip(names, items, targets, strict=True):
            if name not in out:
                target.copy_(read[name])
            planner.commit_tensor(item, target)

    def _with_true_weights(self, out: dict[str, torch.Tensor], planner: Any) -> Catalogue:
        """Return the catalogue with the codes dequantized that would otherwise pass for weights."""
        state_dict = getattr(planner, "state_dict", {})
        wanted = [
            name
            for name, weight in scaled_codes(self._catalogue).items()
            if name in out and is_wide_float(out[name]) and weight.scale not in state_dict
        ]
        catalogue = dequantized(self._catalogue, wanted)
        unknown_schemes = scaled_codes(catalogue)
        for name in wanted:
            if name in unknown_schemes:
                raise codes_as_weights(catalogue, unknown_schemes[name])
        return catalogue

    def read_values(
        self, items: list[dcp.ReadItem], planner: dcp.LoadPlanner, options: ReadOptions
    ) -> None:
        """Give the planner the values that are not tensors."""
        if not items:
            return
        nodes = [self._values[item.storage_index.fqn] for item in items]
        state_dict = getattr(planner, "state_dict", {})
        for item, value in zip(items, self._saved.load_as_data(nodes, options), strict=True):
            # The planner would put the value in the tensor's place, and leave the model unfilled.
            wants_tensor = isinstance(state_dict.get(item.dest_index.fqn), torch.Tensor)
            if wants_tensor and not isinstance(value, int | float | None):
                raise UnsupportedError(
                    f"{self._catalogue.label}: {quote(item.storage_index.fqn)} was not saved as a "
                    "dense tensor, so it cannot fill one; use pthrs.torch.load_into"
                )
            # The planner unpickles what it is given, so it never gets the source's own bytes.
            saved = io.BytesIO()
            torch.save(value, saved)
            saved.seek(0)
            planner.load_bytes(item, saved)


def _with_distinct_names(items: list[dcp.ReadItem]) -> list[list[dcp.ReadItem]]:
    """Split items into batches that name no tensor twice. A rank may hold several shards of one."""
    batches: defaultdict[int, list[dcp.ReadItem]] = defaultdict(list)
    seen: Counter[str] = Counter()
    for item in items:
        batches[seen[item.storage_index.fqn]].append(item)
        seen[item.storage_index.fqn] += 1
    return list(batches.values())
