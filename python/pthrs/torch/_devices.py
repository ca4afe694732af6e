"""torch's tensors as buffers, and the copies to those that are on a device."""

import math
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeAlias

import numpy as np
import torch

from .._base.dtypes import DTYPES, Array, carrier
from .._read.buffers import as_array
from .._read.devices import Elsewhere, Wait
from .._table.records import Shape
from ._tensors import as_tensors, dtype_name, torch_dtype

Device: TypeAlias = str | int | torch.device | None

# A device's addresses may be handles, or the same as the host's. So for the check of overlaps each
# storage there gets a range of its own, beyond any address that a process has.
_FIRST_ADDRESS = 1 << 60


def on_host(device: torch.device) -> bool:
    return bool(device.type == "cpu")


def last_element(tensor: torch.Tensor) -> int:
    """How many elements of its storage lie between its first and its last."""
    return sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))


def refusal(out: torch.Tensor) -> str | None:
    """Why a tensor's memory cannot simply be written to."""
    if torch.nn.parameter.is_lazy(out):
        return "is not initialized yet"
    if out.is_meta:
        return "is on meta, so has no memory; pthrs.torch.load_into gives a model's tensors some"
    if reason := unlike_an_array(out):
        return reason
    needed = (out.storage_offset() + last_element(out) + 1) * out.element_size()
    if out.numel() and needed > out.untyped_storage().nbytes():
        return "has had its storage freed or shrunk"
    return None


def unlike_an_array(out: torch.Tensor) -> str | None:
    """Why a tensor's values are not just its elements."""
    if out.layout != torch.strided or out.is_nested or out.is_quantized:
        return "is sparse, nested or quantized"
    if out.is_conj() or out.is_neg():
        return "is a lazily conjugated or negated view"
    if dtype_name(out.dtype) not in DTYPES:
        return f"has dtype {out.dtype}, which no tensor can be read as"
    if type(out).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        return f"is a {type(out).__name__}; pass the plain tensor that holds its values"
    return None


class _Memory:
    """Lends a tensor's memory to NumPy. `Tensor.numpy` would make its storage unresizable."""

    def __init__(self, tensor: torch.Tensor, dtype: np.dtype[Any], address: int) -> None:
        self._storage = tensor.untyped_storage()
        self.__array_interface__ = {
            "version": 3,
            "shape": tuple(tensor.shape),
            "strides": tuple(step * dtype.itemsize for step in tensor.stride()),
            "typestr": dtype.str,
            "data": (address, False),
        }


class Link:
    """The `Devices` of one call.

    Copies join the streams that were current when it was made, so they come after the caller's
    earlier work on a buffer, or on memory that torch hands out again.
    """

    def __init__(self, device: Device = None) -> None:
        self._streams: dict[torch.device, Any] = {}
        self._addresses: dict[tuple[torch.device, int], int] = {}
        self._free = _FIRST_ADDRESS
        # An empty tensor settles which GPU is meant, and fails as torch does if there is none.
        self._device = None if device is None else torch.empty(0, device=device).device
        self.takes_all = self.in_use = self._device is not None and not on_host(self._device)
        if self.takes_all:
            self._engage(self._device)

    def _engage(self, device: torch.device) -> None:
        if device not in self._streams:
            # Where a device has no streams, each copy ends before it returns.
            module = None if device.type == "cpu" else getattr(torch, device.type, None)
            current = getattr(module, "current_stream", None)
            self._streams[device], self.in_use = current and current(device), True

    def on(self, device: torch.device) -> AbstractContextManager[Any]:
        stream = self._streams[device]
        return nullcontext() if stream is None else getattr(torch, device.type).stream(stream)

    def is_queued(self, device: torch.device) -> bool:
        return self._streams[device] is not None

    def as_array(self, out: Any) -> tuple[Array, str | None]:
        if not isinstance(out, torch.Tensor):
            return as_array(out)
        if reason := refusal(out):
            raise TypeError(f"out {reason}")
        # As after any write in place, autograd must refuse a graph that saved the old values.
        if not out.is_inference():
            torch.autograd.graph.increment_version(out)
        name = dtype_name(out.dtype)
        if not out.numel():  # and so it may have no address
            return np.empty(out.shape, carrier(name)), name
        if on_host(out.device):
            return np.asarray(_Memory(out, carrier(name), out.data_ptr())), name
        self._engage(out.device)
        storage = out.untyped_storage()
        if (key := (out.device, storage.data_ptr())) not in self._addresses:
            self._addresses[key], self._free = self._free, self._free + storage.nbytes()
        address = self._addresses[key] + out.storage_offset() * out.element_size()
        array = np.asarray(_Memory(out, carrier(name), address)).view(Elsewhere)
        array.target = out
        return array, name

    def wrap(self, name: str, arrays: list[Array], schemes: list[Any]) -> list[torch.Tensor]:
        """The results that were put together on the host, as tensors where they belong."""
        tensors = as_tensors(name, arrays, schemes)
        return [tensor.to(self._device) for tensor in tensors] if self.takes_all else tensors

    def empty(self, shape: Shape, dtype: str) -> torch.Tensor:
        with self.on(self._device):
            return torch.empty(shape, dtype=torch_dtype(dtype), device=self._device)

    def stage(self, nbytes: int) -> "_Stage":
        # Pinning on a new thread would set up the first GPU, unless another is made current.
        queued = next(filter(self.is_queued, self._streams), None)
        with nullcontext() if queued is None else self.on(queued):
            memory = torch.empty(nbytes, dtype=torch.uint8, device="cpu", pin_memory=bool(queued))
        return _Stage(self, memory)

    def mark(self) -> Wait:
        events = [stream.record_event() for stream in self._streams.values() if stream is not None]

        def wait() -> None:
            for event in events:
                event.synchronize()

        return wait


class _Stage:
    def __init__(self, link: Link, memory: torch.Tensor) -> None:
        self._link, self._memory, self.array = link, memory, memory.numpy()

    def send(self, start: int, target: torch.Tensor, place: tuple[slice, ...]) -> None:
        with torch.inference_mode(), self._link.on(target.device):
            # As integers, which every device can copy with any strides, and bit for bit.
            bits = getattr(torch, f"int{8 * target.element_size()}", target.dtype)
            box = target.detach().view(bits)[place]
            values = self._memory[start : start + math.prod(box.shape) * box.element_size()]
            box.copy_(values.view(bits).view(box.shape), self._link.is_queued(target.device))
