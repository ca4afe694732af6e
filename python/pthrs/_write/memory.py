"""Storages that are in memory, or on a device, as runs of bytes."""

import io
import sys
from bisect import bisect_right
from collections.abc import Callable, Hashable, Iterator, Sequence
from itertools import accumulate
from typing import Any, TypeAlias

import numpy as np

from .._base.dtypes import Array
from .._base.errors import UnsupportedError
from .._graph.nodes import Call
from . import layout
from .layout import Layout
from .torch_zip import one_archive, saved_storage

#: Gives a range of a storage's bytes.
_Read: TypeAlias = Callable[[slice], Array]


class Held:
    """The storages of one save. None is copied until its turn comes to be written.

    Attributes:
        parted: Whether one storage is viewed in several dtypes, and so will be written for each.
    """

    def __init__(self) -> None:
        self.sizes: list[int] = []
        self.parted = False
        self._reads: list[_Read] = []
        self._keys: dict[Hashable, int] = {}
        self._dtypes: dict[int, str] = {}
        self._flat: tuple[Array | None, Array] = None, np.empty(0, np.uint8)

    def _key(self, identity: Hashable, nbytes: int, read: _Read) -> int:
        if identity not in self._keys:
            self._keys[identity] = len(self.sizes)
            self.sizes.append(nbytes)
            self._reads.append(read)
        return self._keys[identity]

    def array(self, array: Array) -> Call:
        """The storage of an array's elements. Arrays over exactly the same memory share one."""

        def read(where: slice) -> Array:
            if self._flat[0] is not array:
                values = np.ascontiguousarray(array).reshape(-1)
                values = values if values.dtype.isnative else values.byteswap()
                self._flat = array, values.view(np.uint8)
            return self._flat[1][where]

        identity = array.ctypes.data, array.shape, array.strides, array.dtype
        key = self._key(identity if array.size else id(array), array.nbytes, read)
        return saved_storage(array.dtype.name, key, array.nbytes)

    def storage(self, given: Any) -> Call:
        """One of torch's, whole."""
        torch = sys.modules["torch"]
        typed = isinstance(given, torch.TypedStorage)
        storage = given._untyped_storage if typed else given
        dtype = str(given.dtype).removeprefix("torch.") if typed else None
        if storage.device.type == "meta":
            raise UnsupportedError("a storage on the meta device has no values to save")

        def read(where: slice) -> Array:
            whole = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
            # `Tensor.numpy` would make the storage unresizable.
            return np.from_dlpack(whole[where].cpu())

        nbytes, kind = storage.nbytes(), dtype or "uint8"
        self.parted |= self._dtypes.setdefault(storage._cdata, kind) != kind and nbytes > 0
        key = self._key((storage._cdata, kind), nbytes, read)
        return saved_storage(dtype, key, nbytes, torch.serialization.location_tag(storage))

    def chunks(self) -> Iterator[Array]:
        """All their bytes, in turn."""
        for size, read in zip(self.sizes, self._reads, strict=True):
            for start in range(0, size, layout.CHUNK_BYTES):
                yield read(slice(start, start + layout.CHUNK_BYTES))

    def as_file(self, pickled: bytes, name: str) -> "Unwritten":
        """The checkpoint that they would make with this pickle, less its CRCs."""
        reads = [np.frombuffer(pickled, np.uint8).__getitem__, *self._reads]
        return Unwritten(one_archive(len(pickled), self.sizes), reads, name)


class Unwritten(io.RawIOBase):
    """A file that is only laid out, to be read as if it had been written."""

    def __init__(self, laid_out: Layout, reads: Sequence[_Read], name: str) -> None:
        frame, done, sizes = np.frombuffer(laid_out.frame, np.uint8), 0, list[int]()
        self.name, self._position, self._reads = name, 0, list[_Read]()
        for (place, length), read in zip(laid_out.gaps, reads, strict=True):
            self._reads += frame[done:place].__getitem__, read
            sizes += place - done, length
            done = place
        self._reads.append(frame[done:].__getitem__)
        self._starts = [0, *accumulate(sizes), laid_out.size]

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET, /) -> int:
        self._position = offset + (0, self._position, self._starts[-1])[whence]
        return self._position

    def read(self, size: int = -1, /) -> Any:
        if (at := bisect_right(self._starts, self._position) - 1) == len(self._reads):
            return b""
        start = self._position - self._starts[at]
        data = self._reads[at](slice(start, None if size < 0 else start + size))
        self._position += len(data)
        return data.data
