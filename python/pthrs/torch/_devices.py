"""torch's tensors as buffers, and the copies to those that are on a device."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, TypeAlias

import numpy as np
import torch

from .._base.dtypes import DTYPES, Array, carrier
from .._read.buffers import as_array
from .._read.devices import DeviceBuffer, Wait
from .._read.options import ReadOptions
from .._table.records import Shape
from ._tensors import as_tensors, dtype_name, torch_dtype

Device: TypeAlias = str | int | torch.device | None

# A device's addresses may be handles, or the same as the host's. So for the check of overlaps each
# storage there gets a range of its own, beyond any address that a process has.
_FIRST_ADDRESS = 1 << 60


def for_torch(options: ReadOptions, device: Device = None) -> ReadOptions:
    """Return options under which a read gives tensors on a device, and takes tensors as `out`."""
    devices = TorchDevices(device)
    return options._replace(raw=True, wrap=devices.wrap, devices=devices)


def on_host(device: torch.device) -> bool:
    """Return whether the engine can write to a device's memory by itself."""
    return bool(device.type == "cpu")


def last_element(tensor: torch.Tensor) -> int:
    """Return how many elements of a tensor's storage lie between its first and its last."""
    if tensor.is_contiguous():
        return int(tensor.numel() - 1)
    return sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))


def unlike_an_array(tensor: torch.Tensor) -> str | None:
    """Return why a tensor's values are not just the elements in its storage, if they are not."""
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
        return "is sparse, nested or quantized"
    if tensor.is_conj() or tensor.is_neg():
        return "is a lazily conjugated or negated view"
    if dtype_name(tensor.dtype) not in DTYPES:
        return f"has dtype {tensor.dtype}, which no tensor can be read as"
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        return f"is a {type(tensor).__name__}; pass the plain tensor that holds its values"
    return None


def _why_unwritable(out: torch.Tensor) -> str | None:
    """Return why a tensor's memory cannot simply be written to, if it cannot."""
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


class _Memory:
    """Lends a tensor's memory to NumPy. `Tensor.numpy` would make its storage unresizable."""

    def __init__(self, tensor: torch.Tensor, dtype: np.dtype[Any], address: int) -> None:
        self._storage = tensor.untyped_storage()
        strides = None
        if not tensor.is_contiguous():
            strides = tuple(step * dtype.itemsize for step in tensor.stride())
        self.__array_interface__ = {
            "version": 3,
            "shape": tensor.shape,
            "strides": strides,
            "typestr": dtype.str,
            "data": (address, False),
        }


class TorchDevices:
    """The `Devices` of one call.

    Copies join the streams that were current when it was made, so they come after the caller's
    earlier work on a buffer, or on memory that torch hands out again.
    """

    def __init__(self, device: Device = None) -> None:
        #: Each device in use, with its stream, or `None` if each copy ends before it returns.
        self._streams: dict[torch.device, Any] = {}
        self._addresses: dict[tuple[torch.device, int], int] = {}
        self._next_address = _FIRST_ADDRESS
        # An empty tensor settles which GPU is meant, and fails as torch does if there is none.
        self._device = None if device is None else torch.empty(0, device=device).device
        self.takes_all = self._device is not None and not on_host(self._device)
        self.in_use = False
        if self.takes_all:
            self._start_using(self._device)

    def _start_using(self, device: torch.device) -> None:
        if device not in self._streams:
            current_stream = getattr(_device_module(device), "current_stream", None)
            self._streams[device] = current_stream(device) if current_stream else None
            self.in_use = True

    def has_stream(self, device: torch.device) -> bool:
        """Return whether copies to a device are queued, and so end later."""
        return self._streams[device] is not None

    @contextmanager
    def on(self, device: torch.device) -> Iterator[None]:
        """Make a device and this call's stream on it the current ones of this thread."""
        if not self.has_stream(device):
            yield
            return
        module = _device_module(device)
        # The device first: a stream's context puts back the stream of the thread's device, and on
        # a new thread that would set up the first GPU.
        with module.device(device), module.stream(self._streams[device]):
            yield

    def as_array(self, out: Any) -> tuple[Array, str | None]:
        """Return a caller's buffer as an array or a `DeviceBuffer`, and the dtype that it holds."""
        if not isinstance(out, torch.Tensor):
            return as_array(out)
        if reason := _why_unwritable(out):
            raise TypeError(f"out {reason}")
        # As after any write in place, autograd must refuse a graph that saved the old values.
        if not out.is_inference():
            torch.autograd.graph.increment_version(out)
        dtype = dtype_name(out.dtype)
        if not out.numel():  # and so it may have no address
            return np.empty(out.shape, carrier(dtype)), dtype
        if on_host(out.device):
            return np.asarray(_Memory(out, carrier(dtype), out.data_ptr())), dtype
        self._start_using(out.device)
        memory = _Memory(out, carrier(dtype), self._made_up_address(out))
        buffer = np.asarray(memory).view(DeviceBuffer)
        buffer.target = out
        return buffer, dtype

    def _made_up_address(self, out: torch.Tensor) -> int:
        """Return an address for a tensor on a device, by which overlaps can be found."""
        storage = out.untyped_storage()
        key = (out.device, storage.data_ptr())
        if key not in self._addresses:
            self._addresses[key] = self._next_address
            self._next_address += storage.nbytes()
        return int(self._addresses[key] + out.storage_offset() * out.element_size())

    def wrap(self, dtype: str, arrays: list[Array], schemes: list[Any]) -> list[torch.Tensor]:
        """Return results that were put together on the host as tensors, on the caller's device."""
        tensors = as_tensors(dtype, arrays, schemes)
        return [tensor.to(self._device) for tensor in tensors] if self.takes_all else tensors

    def empty(self, shape: Shape, dtype: str) -> torch.Tensor:
        """Return an uninitialized tensor on the caller's device."""
        with self.on(self._device):
            return torch.empty(shape, dtype=torch_dtype(dtype), device=self._device)

    def synchronize(self) -> None:
        """Wait for all the work on the caller's device, on any stream."""
        if self.has_stream(self._device):
            with self.on(self._device):
                _device_module(self._device).synchronize(self._device)

    def stage(self, nbytes: int) -> "_StagingBuffer":
        """Return a buffer on the host, which is pinned if copies from it are queued."""
        # Pinning on a new thread would set up the first GPU, unless another is made current.
        queued = next(filter(self.has_stream, self._streams), None)
        with nullcontext() if queued is None else self.on(queued):
            memory = torch.empty(nbytes, dtype=torch.uint8, device="cpu", pin_memory=bool(queued))
        return _StagingBuffer(self, memory)

    def mark(self) -> Wait:
        """Return a function that waits for all the copies begun so far."""
        events = {}
        for device in filter(self.has_stream, self._streams):
            with self.on(device):
                events[device] = self._streams[device].record_event()

        def wait() -> None:
            for device, event in events.items():
                with self.on(device):
                    event.synchronize()

        return wait


def _device_module(device: torch.device) -> Any:
    """Return `torch.cuda` or its like for a device, if it has one."""
    return None if device.type == "cpu" else getattr(torch, device.type, None)


class _StagingBuffer:
    """A `StagingBuffer` in memory that torch allocated."""

    def __init__(self, devices: TorchDevices, memory: torch.Tensor) -> None:
        self._devices = devices
        self._memory = memory
        self.array = memory.numpy()

    def send(self, start: int, target: torch.Tensor, place: tuple[slice, ...]) -> None:
        with torch.inference_mode(), self._devices.on(target.device):
            # As integers, which every device can copy with any strides, and bit for bit.
            bits = getattr(torch, f"int{8 * target.element_size()}", target.dtype)
            box = target.detach().view(bits)[place]
            values = self._memory[start : start + math.prod(box.shape) * box.element_size()]
            is_queued = self._devices.has_stream(target.device)
            box.copy_(values.view(bits).view(box.shape), non_blocking=is_queued)
