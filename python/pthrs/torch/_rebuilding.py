"""Tensors of every kind, as `torch.load` gives them.

Each is made from what the table has checked of it: no argument in the file reaches torch unread.
"""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
import torch

from .._base.dtypes import CODES, DTYPES, IN_NUMPY, NAMES, Array
from .._base.errors import CheckpointError, CorruptCheckpointError, UnsupportedError, printable
from .._catalogue import Catalogue
from .._read.options import ReadOptions
from .._read.request import Omissions
from .._table.info import describe
from .._table.lossless import Lossless
from .._table.records import Jagged, PerChannel, PerTensor, Shape, Tensor, View
from .._table.vectors import distinct, unpadded
from ._placing import Placer
from ._reading import Copy, Reads
from ._tensors import as_tensors, empty_quantized, torch_dtype


def checked(make: Callable[..., Any], *args: Any, **keywords: Any) -> Any:
    """Call torch with values from the file, whose fault it is if torch refuses them."""
    try:
        return make(*args, **keywords)
    except (CheckpointError, torch.OutOfMemoryError):
        raise
    except (RuntimeError, TypeError, ValueError, IndexError, OverflowError) as error:
        reason = printable(str(error).partition("\n")[0][:300])
        raise CorruptCheckpointError(f"torch refuses it: {reason}") from None


def _view(
    storage: torch.UntypedStorage, dtype: torch.dtype, offset: int, shape: Shape, strides: Shape
) -> torch.Tensor:
    return torch.empty(0, dtype=dtype, device=storage.device).set_(storage, offset, shape, strides)


def _ingredients(tensor: Tensor) -> list[View]:
    """The views that say how its elements are to be understood."""
    return [part for part in tensor.quantization or tensor.ragged or () if isinstance(part, View)]


class Rebuilder:
    """Makes the tensor, storage or array for a slot. Each method may raise a `CheckpointError`."""

    def __init__(
        self, catalogue: Catalogue, graph: Lossless, options: ReadOptions, placer: Placer
    ) -> None:
        self._table, self._graph, self._placer = catalogue.table, graph, placer
        self._reads, tensors = Reads(catalogue, graph, options, placer), graph.tensors
        self.omissions, self.name = Omissions(options.skip), self._reads.name
        specials = distinct(graph.slots[tensors.special[graph.slots] != 0]).tolist()
        self._specials = {slot: tensors.tensor(slot) for slot in specials}
        # Before anything is read.
        for slot, tensor in () if options.skip else self._specials.items():
            if slot < graph.named and tensor.problem and tensor.problem.kind != "valueless":
                self.omissions.fail(self.name(slot), tensor.problem.error())
        self._reads.fetch()
        axes = unpadded(tensors.shape, tensors.ndim), unpadded(tensors.strides, tensors.ndim)
        columns = tensors.dtype.tolist(), tensors.offset.tolist(), self._reads.copied.tolist()
        self._columns = list(zip(*columns, *axes, strict=True))
        self._placed: dict[int, torch.Tensor] = {}
        self._storages: dict[tuple[Any, ...], Any] = {}

    def left_out(self, slot: int, error: CheckpointError) -> Any:
        """Raise a tensor's error, or note it and give the tensor's description."""
        tensor, name = self._graph.tensors.tensor(slot), self.name(slot)
        if tensor.problem and tensor.problem.kind == "valueless":
            self.omissions.valueless.append(name)
        else:
            self.omissions.fail(name, error)
        return describe("" if name == "<unnamed>" else name, tensor)

    def _result(self, slot: int) -> Any:
        if (special := self._specials.get(slot)) and special.problem:
            raise special.problem.error()
        if isinstance(result := self._reads.result(slot), CheckpointError):
            raise result
        return result

    def tensor(self, slot: int) -> torch.Tensor:
        """A new one each time, which shares its memory with any other of the same storage."""
        code, offset, copied, shape, strides = self._columns[slot]
        if special := self._specials.get(slot):
            if special.problem and special.problem.kind == "valueless" and special.device == "meta":
                dtype, axes = torch_dtype(special.dtype), (special.shape, special.strides)
                return checked(torch.empty_strided, *axes, dtype=dtype, device="meta")
            if not copied:
                return checked(self._special, slot, special, self._result(slot))
        if copied:
            return self._copy(slot)
        dtype = torch_dtype(NAMES[code])
        return checked(_view, self._result(slot), dtype, offset // dtype.itemsize, shape, strides)

    def _copy(self, slot: int) -> torch.Tensor:
        if (
            self._placer.all_meta
            and DTYPES[name := NAMES[self._reads.target[slot]]].kind != "quantized"
        ):
            shape = self._graph.tensors.tensor(slot).shape
            return torch.empty(shape, dtype=torch_dtype(name), device="meta")
        copy: Copy = self._result(slot)
        if id(copy) not in self._placed:
            (tensor,) = checked(as_tensors, copy.dtype, [copy.array], [copy.scheme])
            storage = tensor.untyped_storage()
            placed = self._placer.place(storage, self._graph.tensors.origin(slot)[0])
            if tensor.is_quantized:
                tensor = checked(tensor.to, placed.device)
            elif placed is not storage:
                tensor = _view(placed, tensor.dtype, 0, tensor.shape, tensor.stride())
            self._placed[id(copy)] = tensor
        return self._placed[id(copy)].detach()

    @cached_property
    def _small(self) -> dict[View, torch.Tensor | CheckpointError]:
        """One tensor for each view: jagged tensors can be added only if their offsets are one."""
        views = list({view: 0 for each in self._specials.values() for view in _ingredients(each)})
        return {
            view: read if isinstance(read, CheckpointError) else torch.from_numpy(read)
            for view, read in zip(views, self._reads.small(views), strict=True)
        }

    def _special(self, slot: int, saved: Tensor, storage: torch.UntypedStorage) -> torch.Tensor:
        parts: list[Any] = [self._small[view] for view in _ingredients(saved)]
        if error := next((part for part in parts if isinstance(part, CheckpointError)), None):
            raise error
        assert saved.view is not None
        place = saved.view.offset // DTYPES[saved.view.dtype].width, saved.shape, saved.strides
        if isinstance(scheme := saved.quantization, PerTensor):
            empty = empty_quantized(saved.dtype, storage.device, *scheme)
        elif isinstance(scheme, PerChannel):
            empty = empty_quantized(saved.dtype, storage.device, parts[0], parts[1], scheme.axis)
        else:
            empty = torch.empty(0, dtype=torch_dtype(saved.view.dtype), device=storage.device)
        tensor = empty.set_(storage, *place)
        tensor = tensor.conj().detach() if saved.conjugate else tensor
        tensor = torch._neg_view(tensor).detach() if saved.negative else tensor
        return self._nested(slot, saved, tensor, parts) if saved.ragged else tensor

    def _nested(self, slot: int, saved: Tensor, values: torch.Tensor, layout: list[Any]) -> Any:
        # Splitting it into components is what checks that they lie within its values.
        components = self._table.components.get(slot) if slot < self._graph.named else None
        if components is None:
            raise UnsupportedError("it is a nested tensor that is an attribute of another value")
        if type(components) is not range:
            raise self._table.columns().tensors.tensor(components[0]).problem.error()  # type: ignore[union-attr]
        values = values.to(torch_dtype(NAMES[self._reads.target[slot]]))
        if not isinstance(saved.ragged, Jagged):
            return torch._nested_view_from_buffer(values, *(part.long() for part in layout))
        offsets = [part.to(values.device) for part in layout]
        axis = saved.ragged.axis + 1
        return torch.nested.nested_tensor_from_jagged(values, *offsets, jagged_dim=axis)

    def storage(self, slot: int) -> Any:
        """The same object for every mention of the same storage."""
        tensor, saved = self.tensor(slot), self._graph.tensors.tensor(slot)
        whole, start = tensor.untyped_storage(), tensor.storage_offset() * tensor.element_size()
        quantized = DTYPES[saved.dtype].kind == "quantized" and not self._reads.copied[slot]
        dtype = torch_dtype(saved.dtype) if quantized else tensor.dtype
        if (key := (whole._cdata, start, tensor.nbytes, dtype)) not in self._storages:
            part = (
                whole if tensor.nbytes == whole.nbytes() else whole[start : start + tensor.nbytes]
            )
            typed = torch.storage.TypedStorage(wrap_storage=part, dtype=dtype, _internal=True)
            self._storages[key] = typed, whole
        return self._storages[key][0]

    def is_storage(self, slot: int) -> bool:
        return bool(self._graph.storages[slot])

    def array(self, slot: int) -> Array:
        """A NumPy array that was saved as one. Dtypes that NumPy lacks are widened."""
        copy: Copy = self._result(slot)
        array = copy.array
        if not IN_NUMPY[CODES[copy.dtype]]:
            (tensor,) = as_tensors(copy.dtype, [array], [None])
            array = tensor.to(torch_dtype(DTYPES[copy.dtype].default)).numpy()
        strides = self._columns[slot][-1]
        fortran = len(strides) > 1 and strides[0] < strides[-1] and sorted(strides) == [*strides]
        return np.asfortranarray(array) if fortran else array
