"""Values that are in memory, or on a device, as a checkpoint that can be read like any other."""

import math
import sys
from bisect import bisect_right
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import fields
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from .. import _backends
from .._base.dtypes import CODES, DTYPES, Array
from .._base.errors import UnsupportedError, quote, warn
from .._base.limits import Limits
from .._checkpoint import BaseCheckpoint
from .._graph.pickler import SavedStorage, dumps
from .._io.sources import BufferSource, Source, Tuning, cut_short
from .._read.context import Context
from .._table.columns import Tensors, blank, joined, of_records
from .._table.records import bare_record, reach
from .._table.table import Table, listed
from .._table.vectors import dense_strides, padded, vector
from .._values.saving import dtype_name, graph_to_save

#: The most that is copied at once from a device, or from an array that is not contiguous.
COPY_BYTES = 8 << 20

# The limits guard against hostile files, and these values are the caller's.
_NO_LIMITS = Limits(**{field.name: 1 << 60 for field in fields(Limits)})

#: Returns the bytes of a value from one offset up to another, as a flat array.
ReadRange: TypeAlias = Callable[[Any, int, int], Array]


class MemorySource(Source):
    """The bytes of arrays, tensors and storages, laid end to end as numbered records.

    An array or a tensor appears as its elements in row-major order. Nothing is copied until it is
    read, and then only the part that was asked for.

    Attributes:
        sizes: The length of each record.
    """

    def __init__(self) -> None:
        self.size = 0
        self.sizes: list[int] = []
        self._starts: list[int] = []
        self._values: list[Any] = []
        self._readers: list[ReadRange] = []
        self._numbers: dict[Hashable, int] = {}
        self._devices: set[Any] = set()

    def add_array(self, array: Array) -> int:
        """Return the number of an array's record. Arrays over exactly the same memory share one."""
        address = array.__array_interface__["data"][0] if array.size else id(array)
        identity = (address, array.shape, array.strides, array.dtype)
        return self._add(identity, array, array.nbytes, _read_array)

    def add_tensor(self, tensor: Any) -> int:
        """Return the number of a dense torch tensor's record. Equal views share one."""
        device = tensor.device
        if not tensor.is_cpu:
            self._wait_for(device)
        address = tensor.data_ptr() if tensor.numel() else id(tensor)
        view = (tensor.shape, tensor.stride(), tensor.dtype, tensor.is_conj(), tensor.is_neg())
        return self._add((device, address, view), tensor, tensor.nbytes, _read_tensor)

    def add_storage(self, storage: Any, dtype: str) -> int:
        """Return the number of the record for a torch `UntypedStorage` viewed as `dtype`."""
        device = storage.device
        if device.type == "cpu":
            return self._add((storage._cdata, dtype), storage, storage.nbytes(), _read_address)
        self._wait_for(device)
        return self._add((storage._cdata, dtype), storage, storage.nbytes(), _read_device_storage)

    def _add(self, identity: Hashable, value: Any, nbytes: int, reader: ReadRange) -> int:
        number = self._numbers.setdefault(identity, len(self.sizes))
        if number == len(self.sizes):
            self.sizes.append(nbytes)
            self._starts.append(self.size)
            self._values.append(value)
            self._readers.append(reader)
            self.size += nbytes
        return number

    def _wait_for(self, device: Any) -> None:
        """Let the caller's stream finish, since other threads will copy on other streams."""
        if device not in self._devices:
            self._devices.add(device)
            sys.modules["torch"].empty(1, device=device).cpu()
            self.tuning = Tuning(block=COPY_BYTES)

    def records(self) -> Tensors:
        """Return a column for each record, as an unnamed tensor of bytes."""
        sizes = vector(self.sizes)
        records = blank(len(sizes), axes=1, sources=[self])
        records.start[:] = self._starts
        records.end[:] = records.start + sizes
        records.size[:] = sizes
        records.packed[:] = sizes
        records.record[:] = np.arange(len(sizes))
        records.dtype[:] = CODES["uint8"]
        records.ndim[:] = 1
        records.shape[0] = sizes
        records.strides[0] = 1
        return records

    def views(self, offset: int, length: int) -> Iterator[Array]:
        """Yield a range as flat arrays of bytes, each within one record and `COPY_BYTES`.

        Memory that is contiguous and on the host is not copied.
        """
        end = offset + length
        if end > self.size:
            raise cut_short(end)
        while offset < end:
            number = bisect_right(self._starts, offset) - 1
            start = offset - self._starts[number]
            count = min(end - offset, self.sizes[number] - start, COPY_BYTES)
            yield self._readers[number](self._values[number], start, start + count)
            offset += count

    def read(self, offset: int, length: int) -> bytes:
        return b"".join(view.data for view in self.views(offset, length))

    def read_into(self, offset: int, buffer: memoryview) -> None:
        filled = 0
        for view in self.views(offset, len(buffer)):
            buffer[filled : filled + len(view)] = view.data
            filled += len(view)


def _read_array(array: Array, start: int, stop: int) -> Array:
    if array.flags.c_contiguous and array.dtype.isnative:
        return array.reshape(-1).view(np.uint8)[start:stop]
    return _read_elements(array, start, stop, _copy_array)


def _read_tensor(tensor: Any, start: int, stop: int) -> Array:
    if tensor.is_cpu and tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg()):
        return _read_address(tensor, start, stop)
    return _read_elements(tensor.detach(), start, stop, _copy_tensor)


def _read_device_storage(storage: Any, start: int, stop: int) -> Array:
    torch = sys.modules["torch"]
    whole = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
    return _copy_tensor(whole[start:stop])


class _HostMemory:
    """Bytes of a torch tensor or storage, as NumPy can view them. It keeps their owner alive."""

    def __init__(self, owner: Any, start: int, stop: int) -> None:
        self._owner = owner
        self.__array_interface__ = {
            "version": 3,
            "typestr": "|u1",
            "shape": (stop - start,),
            "data": (owner.data_ptr() + start, True),
        }


def _read_address(owner: Any, start: int, stop: int) -> Array:
    """View contiguous memory on the host. `Tensor.numpy` would make its storage unresizable."""
    if not owner.data_ptr():
        raise UnsupportedError("a tensor's storage has been freed, so it has no values to save")
    return np.asarray(_HostMemory(owner, start, stop))


def _copy_array(part: Array) -> Array:
    return np.ascontiguousarray(part, part.dtype.newbyteorder("=")).reshape(-1).view(np.uint8)


def _copy_tensor(part: Any) -> Array:
    copy = part.cpu().resolve_conj().resolve_neg().contiguous()
    return _read_address(copy, 0, copy.nbytes)


def _read_elements(value: Any, start: int, stop: int, copy: Callable[[Any], Array]) -> Array:
    """Copy the elements of an array or a tensor that a range of its row-major bytes touches."""
    first, skipped = divmod(start, value.itemsize)
    last = -(-stop // value.itemsize)
    copies = [copy(part) for part in _row_major_parts(value, first, last)]
    whole = copies[0] if len(copies) == 1 else np.concatenate(copies)
    return whole[skipped : skipped + stop - start]


def _row_major_parts(value: Any, first: int, last: int) -> Iterator[Any]:
    """Yield views that hold, in turn, the elements from `first` up to `last` in row-major order."""
    if value.ndim <= 1:
        yield value.reshape(-1)[first:last]
        return
    row_length = math.prod(value.shape[1:])
    first_row, head = divmod(first, row_length)
    last_row, tail = divmod(last, row_length)
    if first_row == last_row:
        yield from _row_major_parts(value[first_row], head, tail)
        return
    if head:
        yield from _row_major_parts(value[first_row], head, row_length)
        first_row += 1
    if first_row < last_row:
        yield value[first_row:last_row]
    if tail:
        yield from _row_major_parts(value[last_row], 0, tail)


def _new_context(label: str) -> Context:
    return Context(label, _backends.choose(None), _NO_LIMITS)


# A flat mapping


class OpenArrays(NamedTuple):
    """A flat mapping as a checkpoint. Each tensor is row-major, and fills its record."""

    context: Context
    table: Table
    source: MemorySource


def open_arrays(tensors: Mapping[str, Any], label: str) -> OpenArrays:
    """Describe arrays, and torch tensors on any device, by name. Tied ones share a record.

    Raises:
        TypeError: It is not a mapping from text to dense arrays of dtypes that torch has.
    """
    if not isinstance(tensors, Mapping):
        raise TypeError(f"tensors must map names to arrays, not be a {type(tensors).__name__}")
    # Whoever has a tensor has imported torch.
    torch = sys.modules.get("torch")
    source = MemorySource()
    names: list[str] = []
    values: list[Any] = []
    numbers: list[int] = []
    devices: list[int] = []
    labels = {"": 0}
    for name, value in tensors.items():
        if not isinstance(name, str):
            raise TypeError(f"a tensor's name must be a str, not {name!r}")
        device = ""
        if torch is not None and isinstance(value, torch.Tensor):
            _require_dense(name, value)
            numbers.append(source.add_tensor(value))
            device = "" if value.is_cpu else str(value.device)
        else:
            value = _as_array(name, value)
            numbers.append(source.add_array(value))
        if dtype_name(value.dtype) not in DTYPES:
            raise TypeError(f"{quote(name)} has dtype {value.dtype}, which pthrs cannot save")
        names.append(name)
        values.append(value)
        devices.append(labels.setdefault(device, len(labels)))

    shape, ndim = padded([value.shape for value in values], padding=1)
    columns = source.records().take(vector(numbers)).widened(len(shape))
    columns.dtype[:] = [CODES[dtype_name(value.dtype)] for value in values]
    columns.ndim[:] = ndim
    columns.shape[:] = shape
    columns.strides[:] = dense_strides(shape)
    columns.device[:] = devices
    columns.labels = list(labels)
    return OpenArrays(_new_context(label), listed("memory", names, columns), source)


def _as_array(name: str, value: Any) -> Array:
    # Looking at the type, not at numpy.ma, spares importing that.
    if not hasattr(value, "__array__") or hasattr(type(value), "mask"):
        raise TypeError(
            f"{quote(name)} must be a plain array, not a {type(value).__name__}; "
            "save takes a flat mapping of names to arrays, and save_object anything"
        )
    try:
        array = np.asarray(value)
    except (TypeError, RuntimeError) as error:
        raise TypeError(f"{quote(name)} cannot be made a NumPy array: {error}") from error
    if dtype_name(array.dtype) not in DTYPES:
        raise TypeError(f"{quote(name)} has dtype {array.dtype}, which PyTorch lacks")
    return array


def _require_dense(name: str, tensor: Any) -> None:
    """Refuse a torch tensor whose values are not simply elements of its storage."""
    torch = sys.modules["torch"]
    if tensor.is_quantized:
        raise TypeError(f"{quote(name)} is quantized; save its dequantize() or its int_repr()")
    if tensor.is_meta:
        reason = "it is on the meta device, so has no values"
    elif tensor.is_nested or tensor.layout != torch.strided:
        reason = "it is sparse or nested; use save_object"
    elif type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        reason = f"a {type(tensor).__name__} keeps its values in other tensors; use save_object"
    elif _bytes_spanned(tensor) > tensor.untyped_storage().nbytes():
        reason = "its storage has been freed or shrunk"
    else:
        return
    raise TypeError(f"{quote(name)} cannot be made a NumPy array: {reason}")


def _bytes_spanned(tensor: Any) -> int:
    """Return how far into its storage a torch tensor reaches."""
    count = tensor.numel()
    if count and not tensor.is_contiguous():
        count = reach(tensor.shape, tensor.stride())
    return int(tensor.storage_offset() + count) * int(tensor.itemsize) if count else 0


# Any value


class OpenValue(NamedTuple):
    """Any value as the records of a torch file.

    Attributes:
        pickled: The content of `data.pkl`. Its storages' keys are their records' numbers.
        source: The storages' bytes, in the order of their keys.
    """

    context: Context
    pickled: bytes
    source: MemorySource

    def storages(self) -> Tensors:
        """Return a column of bytes for each storage, named as in a torch file."""
        storages = self.source.records()
        names = [b"data/%d" % key for key in range(len(storages))]
        lengths = vector(map(len, names))
        storages.text = b"".join(names)
        storages.name_end[:] = lengths.cumsum()
        storages.name_start[:] = storages.name_end - lengths
        return storages

    def parse(self) -> Table:
        """Return the table that the file would have. Only a change to the value needs it."""
        pickle = bare_record(BufferSource(self.pickled), b"data.pkl", 0, len(self.pickled))
        archive = self.context.backend.archive(joined([of_records([pickle]), self.storages()]))
        return archive.parse(b"", self.context.parsing())


class _Storages:
    """Gives a record to each array and storage that a value holds, and returns its persistent id.

    Attributes:
        split: Whether a storage is viewed in several dtypes, and so has a record for each.
    """

    def __init__(self) -> None:
        self.source = MemorySource()
        self.split = False
        self._first_dtypes: dict[int, str] = {}

    def add_array(self, array: Array, dtype: str) -> SavedStorage:
        return SavedStorage(dtype, self.source.add_array(array), array.nbytes)

    def add_storage(self, storage: Any, dtype: str | None) -> SavedStorage:
        device = sys.modules["torch"].serialization.location_tag(storage)
        if device == "meta":
            raise UnsupportedError("a storage on the meta device has no values to save")
        nbytes = storage.nbytes()
        viewed_as = dtype or "uint8"
        if nbytes and self._first_dtypes.setdefault(storage._cdata, viewed_as) != viewed_as:
            self.split = True
        return SavedStorage(dtype, self.source.add_storage(storage, viewed_as), nbytes, device)

    def require_savable(self, value: Any) -> None:
        if isinstance(value, BaseCheckpoint):
            raise TypeError(
                "an open checkpoint is no value to save; use pthrs.rewrite or its load()"
            )


def open_value(value: Any, label: str, *, arrays_as_tensors: bool) -> OpenValue:
    """Pickle a value as `torch.save` would, leaving its storages where they are.

    Args:
        arrays_as_tensors: Whether NumPy arrays become tensors, or are pickled as NumPy's.
    """
    storages = _Storages()
    graph = graph_to_save(value, storages, arrays_as_tensors=arrays_as_tensors)
    pickled = dumps(graph.root, effects=graph.effects)
    if storages.split:
        warn(f"{label}: tensors that view one storage in other dtypes will not share it")
    return OpenValue(_new_context(label), pickled, storages.source)
