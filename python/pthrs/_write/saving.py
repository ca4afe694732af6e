"""Writing arrays that are in memory."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Unpack

import numpy as np

from .. import _backends
from .._backends.protocol import Backend
from .._base import dtypes
from .._base.dtypes import DTYPES, Array, carrier
from .._base.errors import UnsupportedError, Within, prefixed, quote
from .._model.info import TensorInfo
from .._model.records import row_major
from .._read import computed
from .._read.buffers import placement
from . import chunks
from .files import write_file
from .output import Entry, Output, WriteKeywords
from .plan import Piece


def save(
    tensors: Mapping[str, Any],
    destination: str | os.PathLike[str],
    *,
    dtype: Any = None,
    **keywords: Unpack[WriteKeywords],
) -> list[Path]:
    """Write a flat mapping of arrays, whole or not at all. Returns the paths written.

    Args:
        tensors: Arrays by name. Names for the same array stay tied in a torch file.
        destination: A file or, with a `policy` or `format="dcp"`, a folder.
        dtype: `"float32"`, `"float64"`, `"float16"` or `"bfloat16"` converts floating arrays.
        format: `"torch"`, `"safetensors"` or `"dcp"`. By default from the suffix; for a folder,
            safetensors, or a distributed checkpoint if the policy splits tensors.
        policy: Decides the shards: `MaxShardSize`, `ShardByDevice` or your own.
        metadata: Text for each safetensors header.
        overwrite: Replace the file, or the weight files and index of the folder.

    Raises:
        FileExistsError: There is an earlier output, and `overwrite` is not set.
        UnsupportedError: The format cannot hold a tensor's name or dtype.
    """
    for name in keywords.keys() - WriteKeywords.__optional_keys__:
        raise TypeError(f"unexpected keyword argument {name!r}")
    if not isinstance(tensors, Mapping):
        raise TypeError(f"tensors must map names to arrays, not be a {type(tensors).__name__}")
    wanted, backend = dtypes.requested(dtype) or "stored", _backends.choose(None)
    output = Output(destination, keywords)
    arrays = {name: _as_array(name, value) for name, value in tensors.items()}
    entries = [_entry(name, array, wanted) for name, array in arrays.items()]
    with Within(output.label), ExitStack() as stack:
        draft = output.draft(entries, output.metadata or {}, _refuse)
        staged, written = output.stage(draft, stack), draft.format.tensors
        for path, layout in staged:
            content = (
                chunk
                for piece, _, _ in layout.data()
                for chunk in _chunks(backend, arrays[piece.name], piece, written[piece.name].dtype)
            )
            write_file(path, layout, content, backend)
        return output.publish(draft, staged)


def _refuse(name: str, error: UnsupportedError) -> None:
    raise prefixed(f"tensor {quote(name)}", error)


def _as_array(name: object, value: Any) -> Array:
    if not isinstance(name, str):
        raise TypeError(f"a tensor's name must be a str, not {name!r}")
    # Looking at the type, not at numpy.ma, spares importing that.
    if not hasattr(value, "__array__") or hasattr(type(value), "mask"):
        raise TypeError(
            f"{quote(name)} must be a plain array, not a {type(value).__name__}; "
            "save takes a flat mapping of names to arrays"
        )
    try:
        array = np.asarray(value)
    except (TypeError, RuntimeError) as error:  # as from a torch tensor that NumPy cannot view
        raise TypeError(f"{quote(name)} cannot be made a NumPy array: {error}") from error
    if array.dtype.name not in DTYPES:
        raise TypeError(f"{quote(name)} has dtype {array.dtype}, which PyTorch lacks")
    return array


def _entry(name: str, array: Array, wanted: str) -> Entry:
    stored = array.dtype.name
    target = dtypes.result_dtype(stored, wanted, "floats")
    # Unlike a load, which widens what NumPy lacks, this converts only what `dtype` covers.
    if DTYPES[stored].kind != "float":
        target = stored
    info = TensorInfo(name=name, shape=array.shape, dtype=target, strides=row_major(array.shape))
    return Entry(info, (placement(array), array.dtype) if array.size else name)


def _chunks(backend: Backend, array: Array, piece: Piece, target: str) -> Iterator[Array]:
    stored = array.dtype.name
    most = chunks.CHUNK_BYTES // max(array.itemsize, DTYPES[target].width)
    for index in chunks.chunk_indices(piece, most):
        where: Any = (*index, ...)
        values = np.ascontiguousarray(array[where]).reshape(-1)
        if not values.dtype.isnative:
            values = values.byteswap()
        if stored != target:
            converted = np.empty(values.shape, carrier(target))
            computed.assign(backend, values, stored, target, converted)
            values = converted
        yield values.view(np.uint8)
