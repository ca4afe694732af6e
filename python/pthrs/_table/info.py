"""What the catalogue says about a tensor."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from .._base.dtypes import DTYPES
from .records import INLINE, PerTensor, Shape, Tensor


class PieceInfo(NamedTuple):
    """Where one rectangle of a sharded tensor is. `rank` is `None` if no rank is recorded."""

    offsets: Shape
    shape: Shape
    file: str
    rank: int | None


class Quantization(NamedTuple):
    """How integers map to values: one scale and zero point, or one of each along `axis`."""

    scheme: str
    scale: float | None = None
    zero_point: int | None = None
    axis: int | None = None


@dataclass(frozen=True, repr=False, kw_only=True)
class TensorInfo:
    """A tensor as it is stored, known without reading it.

    Attributes:
        name: Its dotted name.
        shape: Its sizes.
        dtype: The stored dtype, under torch's name.
        strides: The stored strides, in elements.
        device: Where it was when saved, such as `cuda:0`.
        entry: The container's record that holds its bytes, if one does.
        alias_of: For a tied weight, the first name of the same view of the same storage.
        pieces: If it comes from shards, the `offsets`, `shape`, `file` and `rank` of each piece.
        quantization: For one of torch's quantized tensors, its `scheme`, with `scale` and
            `zero_point` or else `axis`.
        problem: Why it cannot be read, or `None`.
    """

    name: str
    shape: Shape
    dtype: str
    strides: Shape
    device: str = "cpu"
    entry: str | None = None
    alias_of: str | None = None
    pieces: tuple[PieceInfo, ...] = ()
    quantization: Quantization | None = None
    problem: str | None = None

    @property
    def numel(self) -> int:
        """The number of elements."""
        return math.prod(self.shape) if self.dtype in DTYPES else 0

    @property
    def nbytes(self) -> int:
        """The bytes that the elements take in the stored dtype."""
        if self.dtype not in DTYPES:
            return 0
        dtype = DTYPES[self.dtype]
        packing = dtype.packing if self.quantization else 1
        return (self.numel * dtype.width + packing - 1) // packing

    def __repr__(self) -> str:
        notes = [(name, getattr(self, name)) for name in ("alias_of", "quantization", "problem")]
        extra = "".join(f", {name}={value!r}" for name, value in notes if value is not None)
        return f"TensorInfo({self.name!r}, shape={self.shape}, dtype={self.dtype!r}{extra})"


# So that pickles can name these by a public path.
for _kind in (PieceInfo, Quantization):
    setattr(TensorInfo, _kind.__name__, _kind)
    _kind.__module__ = "pthrs"
    _kind.__qualname__ = f"TensorInfo.{_kind.__name__}"


def describe(name: str, tensor: Tensor, alias_of: str | None = None) -> TensorInfo:
    """Return the public description of a tensor."""
    entry = None
    if tensor.view and tensor.view.record.header != INLINE:
        entry = tensor.view.record.name.decode("utf-8", "replace")
    quantization = None
    if isinstance(tensor.quantization, PerTensor):
        scale, zero_point = tensor.quantization
        quantization = Quantization("per_tensor_affine", scale, zero_point)
    elif tensor.quantization:
        quantization = Quantization("per_channel_affine", axis=tensor.quantization.axis)
    return TensorInfo(
        name=name,
        shape=tensor.shape,
        dtype=tensor.dtype,
        strides=tensor.strides,
        device=tensor.device,
        entry=entry,
        alias_of=alias_of,
        pieces=tuple(PieceInfo(p.offsets, p.shape, p.file, p.rank) for p in tensor.pieces),
        quantization=quantization,
        problem=tensor.problem.text if tensor.problem else None,
    )
