"""An open checkpoint."""

from __future__ import annotations

import typing
from collections.abc import Iterator, Mapping
from itertools import chain, repeat
from typing import Any, Self, TypeVar

from . import _backends, _loading
from ._base.dtypes import Array
from ._base.errors import CorruptCheckpointError, Within, listing
from ._base.limits import Limits
from ._base.progress import ProgressOption
from ._catalogue import AUTO_ROOTS, Catalogue
from ._formats import locations
from ._formats.locations import Location
from ._read.buffers import ABSENT, Buffers, as_array
from ._read.context import Context
from ._read.options import Cast, Errors, ReadOptions, Verify, read_options
from ._selection import Names, Rename, renamed, require, rule_of, select
from ._table.info import TensorInfo
from ._table.records import INLINE
from ._table.slices import AnyIndex

T = TypeVar("T")

_DEFAULT_LIMITS = Limits()
_ROWS_FINGERPRINTED = 64


def opening(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """The keywords of `open`, among a call's arguments."""
    names = "root", "member", "variant", "limits", "backend", "storage_options"
    return {name: arguments.get(name) for name in names}


def new_context(source: Location, limits: Limits | None, backend: str | None) -> Context:
    """A context that owns no source yet."""
    limits = _DEFAULT_LIMITS if limits is None else limits
    if not isinstance(limits, Limits):
        raise TypeError(f"limits must be a pthrs.Limits, not {type(limits).__name__}")
    return Context(locations.label(source), _backends.choose(backend), limits)


class BaseCheckpoint(Mapping[str, T]):
    """All of a checkpoint that does not depend on the type of its arrays."""

    def __init__(
        self,
        source: Location,
        *,
        root: str | None = None,
        member: str | None = None,
        variant: str | None = None,
        limits: Limits | None = None,
        backend: str | None = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        self._keywords = opening(locals())
        for keyword, text in (("root", root), ("member", member), ("variant", variant)):
            if not (text is None or isinstance(text, str)):
                raise TypeError(f"{keyword} must be a str or None, not {text!r}")
        self._digest: tuple[Any, ...] | None = None
        self._lookups: dict[tuple[Any, ...], _loading.Lookups] = {}
        self._reference = locations.reference(source)
        self._context = context = new_context(source, limits, backend)
        context.member, context.variant = member, variant or None
        try:
            with Within(context.label):
                roots = AUTO_ROOTS if root == "auto" else ()
                table = locations.parse(context, source, storage_options, roots)
            self._catalogue = Catalogue(context, table, root)
            self._unpacked = tuple(context.unpacked)
        except BaseException:
            context.close()
            raise

    # What is known without reading

    @property
    def source(self) -> str:
        """The path or URL, without credentials, or a description of the object given."""
        return self._context.label

    @property
    def files(self) -> tuple[str, ...]:
        """The files chosen in a folder or an archive, by their names there. One file has none."""
        return tuple(self._context.files)

    @property
    def format(self) -> str:
        """The container's kind, such as `"zip"`, `"legacy"` or `"safetensors"`."""
        return self._catalogue.table.format

    @property
    def root(self) -> str | None:
        """The prefix that the names leave out, which `root="auto"` may have chosen."""
        return self._catalogue.root

    @property
    def tensors(self) -> Mapping[str, TensorInfo]:
        """Each tensor's description, by name."""
        return self._catalogue

    @property
    def metadata(self) -> Mapping[str, str]:
        """The text in a safetensors header. Empty for other formats."""
        return dict(self._catalogue.table.metadata)

    @property
    def globals(self) -> frozenset[str]:
        """Every `module.name` that the pickles refer to, as they spell it."""
        return frozenset(self._catalogue.table.globals())

    def structure(self) -> Any:
        """The whole saved object, as `load_object` gives it but with `TensorInfo` for tensors."""
        with Within(self.source):
            return _loading.structure(self._catalogue, None)

    # Reading

    def read(
        self,
        name: str,
        *,
        index: AnyIndex = None,
        out: Any = None,
        dtype: Any = None,
        cast: Cast = "floats",
        mmap: bool = False,
        verify: Verify = "auto",
        errors: Errors = "raise",
        threads: int | None = None,
        progress: ProgressOption = None,
    ) -> T:
        """One tensor or a basic slice of it, touching only the bytes that it needs.

        A list of slices as `index` gives those parts, joined along the axis in which they differ.
        Given `out`, a writable array of the result's shape, it converts to that array's dtype,
        fills it and returns it. With nothing else to return, it raises even if `errors="skip"`.
        """
        return self._read(name, index, out, self._options(**locals()))

    def load(
        self,
        *,
        names: Names | None = None,
        exclude: Names | None = None,
        rename: Rename | None = None,
        index: Mapping[str, AnyIndex] | None = None,
        out: Mapping[str, Any] | None = None,
        dtype: Any = None,
        cast: Cast = "floats",
        mmap: bool = False,
        verify: Verify = "auto",
        errors: Errors = "raise",
        threads: int | None = None,
        progress: ProgressOption = None,
    ) -> dict[str, T]:
        """Many tensors in one parallel pass.

        `index` and `out` map names, before any renaming, to slices and to buffers. With `out`
        and no `names`, its keys are the names, and with both, each of its keys must be selected.
        """
        return self._load_many(names, exclude, rename, index, out, self._options(**locals()))

    def stream(
        self,
        *,
        names: Names | None = None,
        exclude: Names | None = None,
        rename: Rename | None = None,
        dtype: Any = None,
        cast: Cast = "floats",
        mmap: bool = False,
        verify: Verify = "auto",
        errors: Errors = "raise",
        threads: int | None = None,
        progress: ProgressOption = None,
    ) -> Iterator[tuple[str, T]]:
        """`(name, array)` pairs in file order, reading ahead in bounded memory."""
        return self._stream(names, exclude, rename, self._options(**locals()))

    def verify(self, *, threads: int | None = None, progress: ProgressOption = None) -> None:
        """Check every CRC and every view's bounds. Raises one error that lists what is wrong."""
        from ._read.verifying import verify

        options = read_options(threads=threads, progress=progress)
        with Within(self.source):
            verify(self._context, options, self._catalogue.table)

    _options = staticmethod(read_options)

    def _read(self, name: str, index: AnyIndex, out: Any, options: ReadOptions) -> T:
        options = options._replace(skip=False)
        self._catalogue.require(name)
        if options.patterns:
            rule = rule_of(name, self._catalogue.rows, options.patterns)
            options = options.with_dtype(options.by_rule()[rule])
        whole = index is None and out is None and not (options.mmap or options.progress)
        whole = whole and not (options.devices and options.devices.in_use)
        if whole and (found := self._prepared(options).read(name, options.threads)) is not None:
            return typing.cast(T, found)
        indices, buffers = ({} if given is None else {name: given} for given in (index, out))
        return self._load(options, [name], None, indices, buffers, lookup=True)[name]

    def _load_many(
        self,
        names: Names | None,
        exclude: Names | None,
        rename: Rename | None,
        index: Mapping[str, AnyIndex] | None,
        out: Mapping[str, Any] | None,
        options: ReadOptions,
    ) -> dict[str, T]:
        for keyword, given in (("index", index), ("out", out)):
            if not isinstance(given, Mapping | None):
                kind = type(given).__name__
                raise TypeError(f"{keyword} must map names to values, not be a {kind}")
        if out and not all(map(self._catalogue.rows.__contains__, out)):
            out = self._without_second_names(options, out)
        if index or out:
            require(self.source, self._catalogue.rows, chain(index or (), out or ()))
        if names is None and out is not None:
            chosen = list(out) if exclude is None else self._select(list(out), exclude)
        else:
            # It is gone through twice.
            names = list(names) if isinstance(names, Iterator) else names
            chosen = self._select(names, exclude)
            if out and (unfilled := sorted(out.keys() - self._select(names))):
                raise ValueError(f"out has buffers that names does not select: {listing(unfilled)}")
        return self._load(options, chosen, rename, index, out)

    def _stream(
        self,
        names: Names | None,
        exclude: Names | None,
        rename: Rename | None,
        options: ReadOptions,
    ) -> Iterator[tuple[str, T]]:
        chosen = self._select(names, exclude)
        with Within(self.source):
            return _loading.stream(options, self._catalogue, chosen, renamed(chosen, rename))

    def _buffers(self, options: ReadOptions, given: list[Any]) -> Buffers:
        convert = options.devices.as_array if options.devices else as_array
        return Buffers.of(self._context.backend, given, convert)

    def _without_second_names(self, options: ReadOptions, out: Mapping[str, Any]) -> dict[str, Any]:
        """Less the names that the checkpoint lacks, where it fills their buffers by others."""
        twins = dict(
            zip(out, self._buffers(options, [*out.values()]).twins().tolist(), strict=True)
        )
        filled = {twin for name, twin in twins.items() if name in self}
        return {name: out[name] for name in out if name in self or twins[name] not in filled}

    def _select(self, names: Names | None, exclude: Names | None = None) -> list[str]:
        if names is None and exclude is None:
            return self._catalogue.names()
        return select(self.source, self._catalogue.rows, names, exclude)

    def _prepared(self, options: ReadOptions) -> _loading.Lookups:
        if (key := (options.dtype, options.cast, options.verify)) not in self._lookups:
            self._lookups[key] = _loading.Lookups(options, self._catalogue)
        return self._lookups[key]

    def _load(
        self,
        options: ReadOptions,
        names: list[str],
        rename: Rename | None,
        index: Any,
        out: Any,
        lookup: bool = False,
    ) -> dict[str, T]:
        keys, indices = renamed(names, rename), list(map(index.get, names)) if index else None
        given = list(map(out.get, names, repeat(ABSENT))) if out else None
        buffers = self._buffers(options, given) if given else None
        with Within(self.source):
            results, omitted = _loading.load(
                options, self._catalogue, names, indices, buffers, lookup
            )
        if given:
            pairs = zip(results, given, strict=True)
            results = [own if own is not ABSENT and got is not None else got for got, own in pairs]
        loaded = dict(zip(keys, results, strict=True))
        return {key: got for key, got in loaded.items() if got is not None} if omitted else loaded

    # The protocols

    def __getitem__(self, name: str) -> T:
        lookups = self._lookups.get((None, "floats", None)) or self._prepared(self._options())
        found: T | None = lookups.read(name)
        return self.read(name) if found is None else found

    def get(self, name: str, default: Any = None) -> Any:
        return self.read(name) if name in self else default

    def __contains__(self, name: object) -> bool:
        return name in self._catalogue

    def __iter__(self) -> Iterator[str]:
        return iter(self._catalogue)

    def __len__(self) -> int:
        return len(self._catalogue)

    # A mapping's own comparison would read every tensor.
    __eq__ = object.__eq__
    __hash__ = object.__hash__

    def __repr__(self) -> str:
        state = ", closed" if self._context.closed else ""
        return f"<Checkpoint {self.source}: {self.format}, {len(self)} tensors{state}>"

    def _repr_html_(self) -> str:
        from ._notebook import table

        return table(self.source, self.format, self.tensors)

    def _ipython_key_completions_(self) -> list[str]:
        # A terminal would act on the others as it offered them.
        return list(filter(str.isprintable, self))

    def close(self) -> None:
        """Release the source. Arrays already read, mapped ones too, stay valid."""
        self._context.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __getstate__(self) -> tuple[Any, ...]:
        if self._reference is None:
            raise TypeError("only a checkpoint opened from a path or a URL can be pickled")
        return self._reference, self._keywords, self._fingerprint()

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        reference, keywords, fingerprint = state
        type(self).__init__(self, reference, **keywords)
        if self._fingerprint()[: len(fingerprint)] != fingerprint:
            self.close()
            raise CorruptCheckpointError(f"{self.source}: it changed after it was pickled")

    def _fingerprint(self) -> tuple[Any, ...]:
        """Enough to notice that a path now holds another checkpoint, with no tensor read.

        CRCs tell a copy from a change. Where a tensor has none, only the files' versions can.
        """
        if self._digest is None:
            table = self._catalogue.table
            names, step = table.names(), table.length // _ROWS_FINGERPRINTED + 1
            rows = [(names[row], table.tensor(row)) for row in range(0, table.length, step)]
            crcs, tensors = table.records().crc.tolist(), table.columns().tensors
            facts = [(name, t.dtype, t.shape, t.view and t.view.record.crc) for name, t in rows]
            bare = (tensors.crc == 0) & (tensors.size > 0) & (tensors.header != INLINE)
            summed = any(crcs) and not (bare.any() or tensors.piece_count.any())
            digest = self._context.backend.crc32(ascii((facts, crcs)).encode())
            self._digest = table.length, digest, None if summed else self._context.versions()
        return self._digest


def _reopen(kind: Any, *state: Any) -> Any:
    """What the pickles of earlier releases call."""
    checkpoint = kind.__new__(kind)
    checkpoint.__setstate__(state)
    return checkpoint


class Checkpoint(BaseCheckpoint[Array]):
    """A read-only mapping from dotted names to arrays, which are read when asked for.

    Make one with `pthrs.open`. It is safe to share between threads and across `fork`, and one
    opened from a path or URL pickles as a reference to that.
    """

    def to_dask(self, name: str) -> Any:
        """A tensor as a lazy `dask.array.Array`, each chunk of which reads only its slice."""
        from ._dask import to_dask

        return to_dask(self, name)
