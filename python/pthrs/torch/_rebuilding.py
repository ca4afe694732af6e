"""Tensors of every kind, as `torch.load` gives them.

Each is made from what the table has checked of it: no argument in the file reaches torch unread.
"""

from functools import cached_property
from typing import Any

import numpy as np
import torch

from .._base.dtypes import CODES, DTYPES, IN_NUMPY, NAMES, Array
from .._base.errors import CheckpointError, UnsupportedError
from .._catalogue import Catalogue
from .._read.options import ReadOptions
from .._read.request import Omissions
from .._saved_object import UNNAMED, warn_of_unconverted
from .._table.info import TensorInfo, describe
from .._table.lossless import Lossless
from .._table.records import Jagged, PerChannel, PerTensor, Tensor, View
from .._table.vectors import distinct, unpadded
from ._placing import Placer
from ._reading import HostArray, StorageReads, checked, view_of
from ._tensors import as_tensors, empty_quantized, torch_dtype


def _auxiliary_views(tensor: Tensor) -> list[View]:
    """Return the scales, sizes or offsets that say how a tensor's elements are to be understood."""
    return [part for part in tensor.quantization or tensor.ragged or () if isinstance(part, View)]


class Rebuilder:
    """Makes the tensor, storage or array for a slot, or raises its `CheckpointError`."""

    def __init__(
        self, catalogue: Catalogue, graph: Lossless, options: ReadOptions, placer: Placer
    ) -> None:
        self._catalogue = catalogue
        self._graph = graph
        self._placer = placer
        self._reads = StorageReads(catalogue, graph, options, placer)
        self.omissions = Omissions(options.skip)

        tensors = graph.tensors
        special_slots = distinct(graph.slots[tensors.special[graph.slots] != 0]).tolist()
        #: The tensors that need more than their columns.
        self._specials = {slot: tensors.tensor(slot) for slot in special_slots}
        if not options.skip:
            self._raise_known_problems()
        self._reads.read_all()

        # Lists are quicker than columns to take one item from.
        self._dtypes = tensors.dtype.tolist()
        self._offsets = tensors.offset.tolist()
        self._shapes = list(unpadded(tensors.shape, tensors.ndim))
        self._strides = list(unpadded(tensors.strides, tensors.ndim))
        self._is_copy = self._reads.is_copy.tolist()
        self._placed_arrays: dict[int, torch.Tensor] = {}
        #: Each typed storage, with the whole that it is part of, whose address is in its key.
        self._typed_storages: dict[tuple[Any, ...], tuple[Any, Any]] = {}

    def _raise_known_problems(self) -> None:
        """Fail before anything is read."""
        for slot, tensor in self._specials.items():
            if slot < self._graph.named and tensor.problem and tensor.problem.kind != "valueless":
                self.omissions.fail(self.name(slot), tensor.problem.error())

    def name(self, slot: int) -> str:
        return self._reads.name(slot)

    def leave_out(self, slot: int, error: CheckpointError) -> TensorInfo:
        """Raise a tensor's error, or note it and return the tensor's description."""
        tensor = self._graph.tensors.tensor(slot)
        name = self.name(slot)
        if tensor.problem and tensor.problem.kind == "valueless":
            self.omissions.valueless[name] = tensor.problem.text
        else:
            self.omissions.fail(name, error)
        return describe("" if name == UNNAMED else name, tensor)

    def warn(self) -> None:
        """Say which tensors were left out, or left as they were stored."""
        self.omissions.warn(self._catalogue.label)
        if self._reads.unconverted:
            warn_of_unconverted(self._catalogue.label, map(self.name, self._reads.unconverted))

    def _result(self, slot: int) -> Any:
        special = self._specials.get(slot)
        if special and special.problem:
            raise special.problem.error()
        result = self._reads.result(slot)
        if isinstance(result, CheckpointError):
            raise result
        return result

    def tensor(self, slot: int) -> torch.Tensor:
        """Return a new tensor, which shares its memory with any other of the same storage."""
        special = self._specials.get(slot)
        made: torch.Tensor
        if special and special.device == "meta" and _is_valueless(special):
            dtype = torch_dtype(special.dtype)
            made = checked(
                torch.empty_strided, special.shape, special.strides, dtype=dtype, device="meta"
            )
        elif self._is_copy[slot]:
            made = self._copy(slot)
        elif special:
            made = checked(self._special, slot, special, self._result(slot))
        else:
            dtype = torch_dtype(NAMES[self._dtypes[slot]])
            offset = self._offsets[slot] // dtype.itemsize
            storage = self._result(slot)
            made = checked(view_of, storage, dtype, offset, self._shapes[slot], self._strides[slot])
        return made

    def _copy(self, slot: int) -> torch.Tensor:
        dtype = NAMES[self._reads.dtypes[slot]]
        if self._placer.all_meta and DTYPES[dtype].kind != "quantized":
            return torch.empty(self._shapes[slot], dtype=torch_dtype(dtype), device="meta")
        copy = self._result(slot)
        if isinstance(copy, HostArray):
            if id(copy) not in self._placed_arrays:
                self._placed_arrays[id(copy)] = self._reads.placed_copy(slot, copy)
            copy = self._placed_arrays[id(copy)]
        return copy.detach()

    @cached_property
    def _auxiliary(self) -> dict[View, torch.Tensor | CheckpointError]:
        """One tensor for each view: jagged tensors can be added only if their offsets are one."""
        every = (view for tensor in self._specials.values() for view in _auxiliary_views(tensor))
        views = list(dict.fromkeys(every))
        return {
            view: read if isinstance(read, CheckpointError) else torch.from_numpy(read)
            for view, read in zip(views, self._reads.small_arrays(views), strict=True)
        }

    def _special(self, slot: int, saved: Tensor, storage: torch.UntypedStorage) -> torch.Tensor:
        """Return a quantized, conjugated, negated or nested view of a storage."""
        parts = []
        for view in _auxiliary_views(saved):
            part = self._auxiliary[view]
            if isinstance(part, CheckpointError):
                raise part
            parts.append(part)
        assert saved.view is not None
        scheme = saved.quantization
        if isinstance(scheme, PerTensor):
            tensor = empty_quantized(saved.dtype, storage.device, scheme.scale, scheme.zero_point)
        elif isinstance(scheme, PerChannel):
            scales, zero_points = parts
            tensor = empty_quantized(saved.dtype, storage.device, scales, zero_points, scheme.axis)
        else:
            tensor = torch.empty(0, dtype=torch_dtype(saved.view.dtype), device=storage.device)
        offset = saved.view.offset // DTYPES[saved.view.dtype].width
        tensor = tensor.set_(storage, offset, saved.shape, saved.strides)
        if saved.conjugate:
            tensor = tensor.conj().detach()
        if saved.negative:
            tensor = torch._neg_view(tensor).detach()
        return self._nested(slot, saved, tensor, parts) if saved.ragged else tensor

    def _nested(self, slot: int, saved: Tensor, values: torch.Tensor, layout: list[Any]) -> Any:
        table = self._catalogue.table
        # Splitting it into components is what checks that they lie within its values.
        components = table.components.get(slot) if slot < self._graph.named else None
        if components is None:
            raise UnsupportedError("it is a nested tensor that is an attribute of another value")
        if type(components) is not range:
            problem = table.columns().tensors.tensor(components[0]).problem
            assert problem is not None
            raise problem.error()
        values = values.to(torch_dtype(NAMES[self._reads.dtypes[slot]]))
        if not isinstance(saved.ragged, Jagged):
            return torch._nested_view_from_buffer(values, *(part.long() for part in layout))
        offsets = [part.to(values.device) for part in layout]
        axis = saved.ragged.axis + 1
        return torch.nested.nested_tensor_from_jagged(values, *offsets, jagged_dim=axis)

    def storage(self, slot: int) -> Any:
        """Return a `TypedStorage`, which is the same object for every mention of the same bytes."""
        tensor = self.tensor(slot)
        whole = tensor.untyped_storage()
        start = tensor.storage_offset() * tensor.element_size()
        dtype = tensor.dtype
        saved_dtype = self._graph.tensors.tensor(slot).dtype
        if DTYPES[saved_dtype].kind == "quantized" and not self._is_copy[slot]:
            dtype = torch_dtype(saved_dtype)
        key = (whole._cdata, start, tensor.nbytes, dtype)
        if key not in self._typed_storages:
            is_whole = tensor.nbytes == whole.nbytes()
            part = whole if is_whole else whole[start : start + tensor.nbytes]
            typed = torch.storage.TypedStorage(wrap_storage=part, dtype=dtype, _internal=True)
            self._typed_storages[key] = (typed, whole)
        return self._typed_storages[key][0]

    def array(self, slot: int) -> Array:
        """Return a NumPy array that was saved as one. Dtypes that NumPy lacks are widened."""
        copy = self._result(slot)
        if not isinstance(copy, HostArray):
            raise UnsupportedError("it is a NumPy array whose bytes are also a torch storage's")
        array = copy.array
        if not IN_NUMPY[CODES[copy.dtype]]:
            (tensor,) = as_tensors(copy.dtype, [array], [None])
            array = tensor.to(torch_dtype(DTYPES[copy.dtype].default)).numpy()
        strides = list(self._strides[slot])
        is_fortran = len(strides) > 1 and strides[0] < strides[-1] and strides == sorted(strides)
        return np.asfortranarray(array) if is_fortran else array


def _is_valueless(tensor: Tensor) -> bool:
    return tensor.problem is not None and tensor.problem.kind == "valueless"
