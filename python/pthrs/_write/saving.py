"""Writing arrays that are in memory."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from .. import _backends
from .._backends.protocol import Backend
from .._base.dtypes import CODES, DTYPES, NAMES, WIDTHS, Array
from .._base.errors import UnsupportedError, Within, prefixed, quote
from .._read.options import read_options
from .._read.overflow import warn_of_overflow
from .._read.planner import targets, tied
from .._selection import rules_of
from .._table.slices import chunked
from .._table.vectors import firsts, padded, vector
from . import layout
from .arrays import converted
from .files import Feed, write_file
from .layout import Listing
from .output import Draft, FormatName, Output
from .plan import Policy
from .transfer import for_writing


def save(
    tensors: Mapping[str, Any],
    destination: str | os.PathLike[str],
    *,
    dtype: Any = None,
    format: FormatName | None = None,
    policy: Policy | None = None,
    metadata: Mapping[str, str] | None = None,
    overwrite: bool = False,
) -> list[Path]:
    """Write a flat mapping of arrays, whole or not at all. Returns the paths written.

    Args:
        tensors: Arrays or CPU torch tensors by name. Names for the same one stay tied in a torch
            file.
        destination: A file or, with a `policy`, `format="dcp"` or a final slash, a folder.
        dtype: `"float32"`, `"float64"`, `"float16"` or `"bfloat16"` converts floating arrays. In a
            mapping from patterns to those, the first that matches a name decides.
        format: `"torch"`, `"safetensors"` or `"dcp"`. By default from the suffix; for a folder,
            safetensors, or a distributed checkpoint if the policy splits tensors.
        policy: Decides the shards: `MaxShardSize`, `ShardByDevice` or your own.
        metadata: Text for each safetensors header.
        overwrite: Replace the file, or the weight files and index of the folder.

    Raises:
        FileExistsError: There is an earlier output, and `overwrite` is not set.
        UnsupportedError: The format cannot hold a tensor's name or dtype.
    """
    check_flat(tensors)
    return write_flat(tensors, Output(destination, format, policy, metadata, overwrite), dtype)


def check_flat(tensors: object) -> None:
    if not isinstance(tensors, Mapping):
        raise TypeError(f"tensors must map names to arrays, not be a {type(tensors).__name__}")
    for name in tensors:
        if not isinstance(name, str):
            raise TypeError(f"a tensor's name must be a str, not {name!r}")


def write_flat(
    tensors: Mapping[str, Any], output: Output, dtype: Any, devices: Sequence[str] = ()
) -> list[Path]:
    """`devices` are those that the tensors came from, for a policy."""
    options, backend = for_writing(read_options(dtype=dtype, threads=1)), _backends.choose(None)
    names, held = list(tensors), [_as_array(name, value) for name, value in tensors.items()]
    arrays, stored = [array for array, _ in held], vector(code for _, code in held)
    overflowed: set[int] = set()

    def refuse(key: int, error: UnsupportedError) -> None:
        raise prefixed(f"tensor {quote(names[key])}", error)

    with Within(output.label), ExitStack() as stack:
        rules = rules_of(output.label, tensors, names, options.patterns)
        listing = _listing(backend, names, arrays, stored, targets(options, stored, rules))
        if devices:
            listing = listing._replace(origin=lambda key: (devices[key], ()))
        draft = output.draft(listing, output.metadata or {}, refuse)
        output.review(draft)
        staged = output.stage(draft, stack)
        feed = Feed(_chunks(backend, arrays, stored, draft, overflowed))
        for path, laid_out in staged:
            write_file(path, laid_out, feed, backend)
        if overflowed:
            infinite = np.isin(listing.tie, listing.tie[list(overflowed)])
            warn_of_overflow(output.label, names, listing.dtype, infinite)
        return output.publish(draft, staged)


def _as_array(name: str, value: Any) -> tuple[Array, int]:
    """An array with the value's bits, and the code of its dtype."""
    # Looking at the type, not at numpy.ma, spares importing that.
    if not hasattr(value, "__array__") or hasattr(type(value), "mask"):
        raise TypeError(
            f"{quote(name)} must be a plain array, not a {type(value).__name__}; "
            "save takes a flat mapping of names to arrays, and save_object anything"
        )
    # Whoever has a tensor has imported torch.
    torch = sys.modules.get("torch")
    is_tensor = torch is not None and isinstance(value, torch.Tensor)
    dtype = DTYPES.get(str(value.dtype).removeprefix("torch.")) if is_tensor else None
    if dtype and dtype.kind == "quantized":
        raise TypeError(f"{quote(name)} is quantized; save its dequantize() or its int_repr()")
    try:
        value = value.detach() if is_tensor else value
        if dtype and dtype.carrier != dtype.name:
            bits = value.view(getattr(torch, f"int{8 * dtype.width}"))
            return np.asarray(bits), CODES[dtype.name]
        array = np.asarray(value)
    except (TypeError, RuntimeError) as error:  # as from a torch tensor that NumPy cannot view
        raise TypeError(f"{quote(name)} cannot be made a NumPy array: {error}") from error
    if array.dtype.name not in DTYPES:
        raise TypeError(f"{quote(name)} has dtype {array.dtype}, which PyTorch lacks")
    return array, CODES[array.dtype.name]


def _listing(
    backend: Backend, names: list[str], arrays: list[Array], stored: Array, target: Array
) -> Listing:
    (shape, ndim), keys = padded([array.shape for array in arrays], 1), np.arange(len(arrays))
    # Arrays over exactly the same memory are tied, unless they are empty.
    native, empty = vector(a.dtype.isnative for a in arrays), (keys + 1) * ~shape.all(axis=0)
    tie = firsts(np.delete(backend.layouts(arrays), 1, axis=0), stored, native, empty)
    return Listing(names, target, ndim, shape, tied(tie, target), keys)


def _chunks(
    backend: Backend, arrays: list[Array], codes: Array, draft: Draft, overflowed: set[int]
) -> Iterator[Array]:
    """The files' data. Adds to `overflowed` the arrays that get new infinities."""
    listing, pieces = draft.format.listing, draft.stored()
    widths = np.maximum(vector(array.itemsize for array in arrays), WIDTHS[listing.dtype])
    owners, boxes, _ = chunked(listing.boxes(pieces), layout.CHUNK_BYTES // widths[pieces.tensor])
    for at, key in enumerate(pieces.tensor[owners].tolist()):
        array, stored, target = arrays[key], NAMES[codes[key]], NAMES[listing.dtype[key]]
        where: Any = (*(slice(span.start, span.stop) for span in boxes.box(at, array.ndim)), ...)
        values = np.ascontiguousarray(array[where]).reshape(-1)
        if not values.dtype.isnative:
            values = values.byteswap()
        if stored != target:
            values, infinite = converted(backend, values, stored, target)
            overflowed.update([key] * infinite)
        yield values.view(np.uint8)
