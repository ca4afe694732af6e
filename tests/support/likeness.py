"""Whether two structures of torch's values are alike: in types, bits, strides and all sharing."""

import enum
import sys
from collections import deque

import numpy as np

_PARTS = {
    "coo": ("_indices", "_values"),
    "csr": ("crow_indices", "col_indices", "values"),
    "csc": ("ccol_indices", "row_indices", "values"),
}


def assert_alike(actual, wanted, *, layouts=True):
    """Without `layouts`, tensors may lie anywhere in storages of any size."""
    __tracebackhide__ = True
    comparison = _Comparison(layouts)
    comparison.pending.append(("saved", actual, wanted))
    while comparison.pending:
        comparison.compare(*comparison.pending.pop())


def _is_instance(value):
    """Whether it is compared by its attributes."""
    return hasattr(value, "__dict__") and not isinstance(value, type | enum.Enum | str)


class _Comparison:
    def __init__(self, layouts):
        self.layouts = layouts
        self.torch, self.pending, self.kept = sys.modules["torch"], [], []
        self.forward, self.backward = {}, {}

    def pair(self, place, one, other):
        """Whether these identities are new. Each may only ever go with the other."""
        new = one not in self.forward
        assert self.forward.setdefault(one, other) == other, f"{place} is shared, and should not be"
        assert self.backward.setdefault(other, one) == one, f"{place} should be shared"
        return new

    def each(self, place, actual, wanted):
        actual, wanted = list(actual), list(wanted)
        assert len(actual) == len(wanted), f"{place} has {len(actual)} items, not {len(wanted)}"
        self.pending += [
            (f"{place}[{at}]", *two) for at, two in enumerate(zip(actual, wanted, strict=True))
        ]

    def compare(self, place, actual, wanted):
        torch = self.torch
        assert type(actual) is type(wanted), f"{place} is a {type(actual)}, not a {type(wanted)}"
        self.kept += actual, wanted
        mutable = isinstance(wanted, dict | list | deque | set | np.ndarray) or _is_instance(wanted)
        if mutable and not self.pair(place, id(actual), id(wanted)):
            return
        if isinstance(wanted, torch.Tensor):
            self.tensors(place, actual, wanted)
        elif isinstance(wanted, torch.TypedStorage):
            assert actual.dtype == wanted.dtype, place
            self.storages(place, actual._untyped_storage, wanted._untyped_storage)
            return
        elif isinstance(wanted, np.ma.MaskedArray):
            self.each(place, *((a.data, a.mask, a.fill_value) for a in (actual, wanted)))
        elif isinstance(wanted, np.ndarray | np.generic):
            facts = [(a.dtype, a.shape, a.flags.f_contiguous) for a in (actual, wanted)]
            assert facts[0] == facts[1], f"{place}: {facts}"
            if wanted.dtype.hasobject:
                self.each(place, actual.flat, wanted.flat)
            else:
                assert actual.tobytes() == wanted.tobytes(), f"{place}: {actual} for {wanted}"
        elif isinstance(wanted, dict):
            self.each(place, dict.items(actual), dict.items(wanted))
        elif isinstance(wanted, list | tuple | deque):
            self.each(place, actual, wanted)
        elif slots := getattr(wanted, "__slots__", None):
            self.each(place, *([getattr(a, s, None) for s in slots] for a in (actual, wanted)))
        elif not _is_instance(wanted):
            assert actual == wanted or repr(actual) == repr(wanted), f"{place}: {actual!r}"
        if mutable and hasattr(wanted, "__dict__") and not getattr(wanted, "is_nested", False):
            masked = isinstance(wanted, np.ma.MaskedArray)
            self.each(
                f"vars({place})", *(() if masked else vars(a).items() for a in (actual, wanted))
            )

    def tensors(self, place, actual, wanted):
        names = "dtype", "layout", "device", "requires_grad", "is_nested"
        facts = [[getattr(t, name) for name in names] for t in (actual, wanted)]
        assert facts[0] == facts[1], f"{place}: {facts}"
        if wanted.is_nested:
            self.each(place, actual.detach().unbind(), wanted.detach().unbind())
            return
        assert actual.shape == wanted.shape, place
        if wanted.layout != self.torch.strided:
            parts = _PARTS[str(wanted.layout)[-3:].replace("bs", "cs")]
            self.each(place, *([getattr(t, p)().detach() for p in parts] for t in (actual, wanted)))
            assert not wanted.is_sparse or actual.is_coalesced() == wanted.is_coalesced(), place
            return
        if not self.layouts and not wanted.is_quantized:
            bits = [t.detach().resolve_conj().resolve_neg().flatten() for t in (actual, wanted)]
            bits = [t.new_empty(t.shape).copy_(t).view(self.torch.uint8) for t in bits]
            assert bits[0].equal(bits[1]), f"{place} has other values"
            return
        facts = [
            (t.stride(), t.numel() and t.storage_offset(), t.is_conj(), t.is_neg(), t.is_leaf)
            for t in (actual, wanted)
        ]
        assert facts[0] == facts[1], f"{place}: {facts}"
        if wanted.is_quantized:
            per = "" if wanted.qscheme() == self.torch.per_tensor_affine else "per_channel_"
            parts = [f"q_{per}{name}{'s' * bool(per)}" for name in ("scale", "zero_point")]
            parts += ["qscheme", *["q_per_channel_axis"] * bool(per)]
            self.each(place, *([getattr(t, p)() for p in parts] for t in (actual, wanted)))
        self.storages(place, actual.untyped_storage(), wanted.untyped_storage())

    def storages(self, place, actual, wanted):
        self.kept += actual, wanted
        assert (actual.nbytes(), actual.device) == (wanted.nbytes(), wanted.device), place
        held = wanted.nbytes() and wanted.device.type != "meta"
        if held and self.pair(place, (actual.data_ptr(),), (wanted.data_ptr(),)):
            one, other = (self.torch.ByteTensor().set_(s) for s in (actual, wanted))
            assert one.equal(other), f"{place} has other bytes"
