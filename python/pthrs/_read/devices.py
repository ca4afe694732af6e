"""What reading needs of memory that an engine cannot write to, such as a GPU's."""

from collections.abc import Callable
from typing import Any, Protocol, TypeAlias

import numpy as np

from .._base.dtypes import Array
from .._table.records import Shape

#: Returns once the copies that it stands for have ended.
Wait: TypeAlias = Callable[[], None]


class DeviceBuffer(np.ndarray[Any, np.dtype[Any]]):
    """Stands for a `target` on a device while it is checked as a buffer.

    It has the target's shape, strides and dtype, and an address that is only to be compared.
    """

    target: Any

    def __repr__(self) -> str:
        return f"<a buffer of shape {self.shape} on a device>"

    __str__ = __repr__


class StagingBuffer(Protocol):
    """Bytes in the host's memory from which devices can copy by themselves."""

    array: Array

    def send(self, start: int, target: Any, place: tuple[slice, ...]) -> None:
        """Begin to copy the row-major elements from this byte on to a box of a target."""


class Devices(Protocol):
    """One call's way to its devices.

    Attributes:
        takes_all: Whether the results that have no buffer are to be made on a device.
        in_use: Whether they are, or some buffer is on one.
    """

    takes_all: bool
    in_use: bool

    def as_array(self, out: Any) -> tuple[Array, str | None]:
        """Return a caller's buffer as an array or a `DeviceBuffer`, and the dtype that it holds."""

    def empty(self, shape: Shape, dtype: str) -> Any:
        """Return a target for a result that has no buffer."""

    def synchronize(self) -> None:
        """Wait for all the work on the device where `empty` makes its targets."""

    def stage(self, nbytes: int) -> StagingBuffer:
        """Return a new staging buffer."""

    def mark(self) -> Wait:
        """Return a function that waits for all the copies begun so far."""
