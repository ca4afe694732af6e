"""The functions that read a checkpoint."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import closing
from typing import Any

from . import _backends
from ._base.dtypes import Array
from ._base.errors import Within
from ._base.limits import Limits
from ._base.patterns import Names, Rename
from ._base.progress import ProgressOption
from ._base.version import VERSION
from ._catalogue import new_context
from ._checkpoint import AnySource, BaseCheckpoint, Checkpoint, opened
from ._formats.opening import list_members
from ._loading import load_tensors
from ._notices import warn_of_file
from ._read.options import Cast, Errors, OpenOptions, Verify, flag, read_options


def load(
    source: AnySource,
    *,
    names: Names | None = None,
    exclude: Names | None = None,
    rename: Rename | None = None,
    root: str | None = None,
    member: str | None = None,
    variant: str | None = None,
    limits: Limits | None = None,
    backend: str | None = None,
    storage_options: Mapping[str, Any] | None = None,
    dtype: Any = None,
    cast: Cast = "floats",
    mmap: bool = False,
    verify: Verify = "auto",
    errors: Errors = "raise",
    threads: int | None = None,
    progress: ProgressOption = None,
) -> dict[str, Array]:
    """Read a checkpoint's tensors into NumPy arrays, by dotted name. Nothing in the file is run.

    Only the selected tensors are read. The keywords from `root` to `storage_options` are those of
    `open`.

    Args:
        source: A path, a URL, a bytes-like object, a binary file object or an open `Checkpoint`.
        names: The tensors to read: a pattern, a list of patterns whose order the result keeps, or a
            function of the name. A pattern is a dotted name or a glob, and also matches all that
            lies under it.
        exclude: The tensors to leave out, in the same forms.
        rename: A function from old name to new, or a mapping whose keys are names or prefixes that
            end in a dot, as in `{"model.": ""}`. The longest key that fits is applied, once, after
            the selection.
        dtype: `None` keeps the dtypes that NumPy has, and widens the others. `"stored"` converts
            nothing. `"float32"`, `"float64"`, `"float16"`, `"bfloat16"`, their NumPy dtypes,
            `"fp32"`, `"fp16"`, `"half"` and `"bf16"` convert floating tensors, and dequantize FP8,
            INT4 and MXFP4 weights. In a mapping from patterns to dtypes, the first pattern that
            matches a name decides.
        cast: `"all"` applies `dtype` to integers and booleans too.
        mmap: Give read-only views of the file, wherever the stored bytes are the result.
        verify: `"auto"` checks the CRC of each storage that is read from, except for a mapping or a
            small part of a large storage. `True` checks those too, and `False` checks none.
        errors: `"skip"` leaves out damaged or unsupported tensors, and names them in a warning. It
            also recovers the whole tensors of a file that is cut short.
        threads: How many threads read. By default, the usable cores, up to 16.
        progress: `True` draws a bar if standard error is a terminal. A function is called on the
            calling thread with `(bytes_done, bytes_total)`, and cancels the call by raising.

    Returns:
        The arrays by name. Unless it is mapped, each is writable, C-contiguous and in native byte
            order. Tied weights share one array. Keeping one array does not keep the others, except
            that small neighbours may share a block of under 2 MiB.

    Raises:
        CheckpointError: The source is not a checkpoint, is damaged or unsupported, or passes a
            limit; or `dtype` would make a finite value infinite.
        KeyError: A pattern, a key of `rename`, or the root, member or variant matches nothing.
        ValueError: `rename` gives two tensors the same name.
    """
    open_options = OpenOptions(
        root=root,
        member=member,
        variant=variant,
        limits=limits,
        backend=backend,
        storage_options=storage_options,
        salvage=errors == "skip",
    )
    options = read_options(
        dtype=dtype,
        cast=cast,
        mmap=mmap,
        verify=verify,
        errors=errors,
        threads=threads,
        progress=progress,
    )
    with opened(source, open_options) as catalogue:
        return load_tensors(catalogue, options, names=names, exclude=exclude, rename=rename)


def load_object(
    source: AnySource,
    *,
    plain: bool = False,
    member: str | None = None,
    variant: str | None = None,
    limits: Limits | None = None,
    backend: str | None = None,
    storage_options: Mapping[str, Any] | None = None,
    dtype: Any = None,
    cast: Cast = "floats",
    mmap: bool = False,
    verify: Verify = "auto",
    errors: Errors = "raise",
    threads: int | None = None,
    progress: ProgressOption = None,
) -> Any:
    """Read the whole saved structure, with arrays for tensors. Nothing is imported or called.

    Dicts, lists, tuples, sets, numbers, text and bytes are themselves, with their shared references
    and cycles. A class or function is a `Global`, and an instance is an `Object`.

    `OrderedDict`, `defaultdict`, `Counter`, `deque` and `torch.Size` become subclasses of dict,
    list and tuple that remember what they were, for `save_object`. So test them with `isinstance`.

    The other arguments are those of `load`.

    Args:
        plain: Give dicts, lists and text in place of objects, and containers of the exact built-in
            types. One warning lists the types that changed.
        dtype: As for `load`, but it converts only weights: not scalars, an optimizer's state or the
            parts of a quantized weight. A tensor that would overflow stays as stored, with a
            warning.
    """
    from ._saved_object import load_saved_object

    open_options = OpenOptions(
        member=member,
        variant=variant,
        limits=limits,
        backend=backend,
        storage_options=storage_options,
        salvage=errors == "skip",
    )
    options = read_options(
        dtype=dtype,
        cast=cast,
        mmap=mmap,
        verify=verify,
        errors=errors,
        threads=threads,
        progress=progress,
    )
    plain = flag("plain", plain)
    with opened(source, open_options) as catalogue, Within(catalogue.label):
        saved = load_saved_object(catalogue, options, plain=plain)
        warn_of_file(catalogue, tensors_expected=False)
        return saved


def open(
    source: AnySource,
    *,
    root: str | None = None,
    member: str | None = None,
    variant: str | None = None,
    limits: Limits | None = None,
    backend: str | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> Checkpoint:
    """Open a checkpoint, reading only its metadata.

    Args:
        source: A path, a URL, a bytes-like object or a binary file object. Given an open
            `Checkpoint`, the result shares its files, and works until that one is closed.
        root: Keep only the names under this dotted prefix, and remove the prefix. `"auto"` finds
            the model in a training checkpoint.
        member: What to open in a folder or an archive: a file, an index, a subfolder, or a pattern
            for a set of ranks' files. `members` lists the choices.
        variant: In a model folder, `"fp16"` reads `model.fp16.safetensors` or its shards. A folder
            with only one variant needs none.
        limits: Bounds on what the file can make pthrs do. By default, `Limits()`.
        backend: `"rust"` or `"python"`. By default the environment's `PTHRS_BACKEND`, or else the
            fastest installed. One that is not installed is an `ImportError`.
        storage_options: For a URL: credentials and other settings of its store.
    """
    return Checkpoint(
        source,
        root=root,
        member=member,
        variant=variant,
        limits=limits,
        backend=backend,
        storage_options=storage_options,
    )


def members(
    source: AnySource,
    *,
    limits: Limits | None = None,
    backend: str | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> list[str]:
    """List the checkpoints in a folder or an archive, as `member=` names them. A file has none.

    The arguments are those of `open`.
    """
    options = OpenOptions(limits=limits, backend=backend, storage_options=storage_options)
    if isinstance(source, BaseCheckpoint):
        with opened(source, options):
            return []  # What is open is one checkpoint.
    context = new_context(source, options)
    with closing(context), Within(context.label):
        return list_members(context, source, storage_options)


def build_info() -> dict[str, str]:
    """Return the `version`, the default `backend`, and the vector instructions that it uses.

    `simd` is `"avx512"`, `"avx2"`, `"neon"` or `"scalar"`, or `"none"` on the Python backend.
    """
    backend = _backends.choose(None)
    return {"version": VERSION, "backend": backend.NAME, "simd": backend.simd()}
