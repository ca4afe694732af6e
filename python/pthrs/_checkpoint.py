"""An open checkpoint, as users see it."""

from __future__ import annotations

import typing
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from itertools import chain, repeat
from typing import Any, Self, TypeAlias, TypeVar

from . import _catalogue, _loading
from ._base.dtypes import Array
from ._base.errors import Within, listing
from ._base.limits import Limits
from ._base.patterns import Names, Rename, require_names
from ._base.progress import ProgressOption
from ._catalogue import Catalogue, open_catalogue
from ._dtype_policy import for_dtype
from ._formats.locations import Location
from ._read.buffers import ABSENT, Buffers, as_array
from ._read.context import Context
from ._read.options import Cast, Errors, OpenOptions, ReadOptions, Verify, read_options
from ._selection import rules_of
from ._table.info import TensorInfo
from ._table.slices import AnyIndex

T = TypeVar("T")

#: What every public function takes as its `source`.
AnySource: TypeAlias = "Location | BaseCheckpoint[Any]"


def opening(arguments: Mapping[str, Any]) -> dict[str, Any]:  # FORWARD
    return {name: arguments.get(name) for name in OpenOptions._fields[:6]}


def new_context(source: Location, limits: Limits | None, backend: str | None) -> Context:  # FORWARD
    return _catalogue.new_context(source, OpenOptions(limits=limits, backend=backend))


def catalogue_of(source: object) -> Catalogue | None:
    """Return the catalogue of a source that is an open `Checkpoint`, and `None` for any other."""
    return source._catalogue if isinstance(source, BaseCheckpoint) else None


@contextmanager
def opened(source: AnySource, options: OpenOptions) -> Iterator[Catalogue]:
    """Give the catalogue of any source, and close it afterwards unless it was open already.

    The only keyword that goes with an open `Checkpoint` is a `root` among its own names.
    """
    if isinstance(source, BaseCheckpoint):
        yield _reused(source._catalogue, options)
    else:
        catalogue = open_catalogue(source, options)
        with closing(catalogue.context):
            yield catalogue


def _reused(catalogue: Catalogue, options: OpenOptions) -> Catalogue:
    """Return the catalogue of an open checkpoint, under the root that a call asks for."""
    options.check()
    too_late = [keyword for keyword in options.given() if keyword != "root"]
    if options.root == "auto" and not catalogue.is_auto:
        too_late.append("root")  # The model is found while the file is parsed.
    if too_late:
        raise TypeError(f"the checkpoint is open already; pass {listing(too_late)} to open instead")
    if catalogue.context.closed:
        raise ValueError("the checkpoint is closed")
    if options.root and options.root != "auto":
        return catalogue.under(options.root)
    return catalogue


class BaseCheckpoint(Mapping[str, T]):
    """All of a checkpoint that does not depend on the type of its arrays."""

    def __init__(
        self,
        source: AnySource,
        *,
        root: str | None = None,
        member: str | None = None,
        variant: str | None = None,
        limits: Limits | None = None,
        backend: str | None = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        options = OpenOptions(
            root=root,
            member=member,
            variant=variant,
            limits=limits,
            backend=backend,
            storage_options=storage_options,
        )
        if isinstance(source, BaseCheckpoint):
            self._attach(_reused(source._catalogue, options), owns_sources=False)
        else:
            self._attach(open_catalogue(source, options), owns_sources=True)

    def _attach(self, catalogue: Catalogue, *, owns_sources: bool) -> None:
        self._catalogue = catalogue
        self._context = catalogue.context
        self._owns_sources = owns_sources
        self._lookups: dict[tuple[Any, ...], _loading.Lookups] = {}

    # FORWARD
    _keywords = property(lambda self: self._catalogue.options._asdict())
    _reference = property(lambda self: self._catalogue.location)
    _unpacked = property(lambda self: self._catalogue.unpacked)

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
        options = read_options(
            dtype=dtype,
            cast=cast,
            mmap=mmap,
            verify=verify,
            errors=errors,
            threads=threads,
            progress=progress,
        )
        return self._read(name, index, out, options)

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
        options = read_options(
            dtype=dtype,
            cast=cast,
            mmap=mmap,
            verify=verify,
            errors=errors,
            threads=threads,
            progress=progress,
        )
        return self._load_many(names, exclude, rename, index, out, options)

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
        options = read_options(
            dtype=dtype,
            cast=cast,
            mmap=mmap,
            verify=verify,
            errors=errors,
            threads=threads,
            progress=progress,
        )
        return self._stream(names, exclude, rename, options)

    def verify(self, *, threads: int | None = None, progress: ProgressOption = None) -> None:
        """Check every CRC and every view's bounds. Raises one error that lists what is wrong."""
        from ._read.verifying import verify

        options = read_options(threads=threads, progress=progress)
        with Within(self.source):
            verify(self._context, options, self._catalogue.table)

    _options = staticmethod(read_options)

    def _read(self, name: str, index: AnyIndex, out: Any, options: ReadOptions) -> T:
        options = options._replace(skip=False)
        if (catalogue := for_dtype(self._catalogue, options)) is not self._catalogue:
            indices, buffers = ({} if given is None else {name: given} for given in (index, out))
            found = _load_chosen(catalogue, options, [name], None, indices, buffers, lookup=True)
            return typing.cast(T, found[name])
        self._catalogue.require(name)
        if options.patterns:
            (rule,) = rules_of(self.source, self._catalogue.rows, [name], options.patterns)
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
        return load_tensors(
            self._catalogue,
            options,
            names=names,
            exclude=exclude,
            rename=rename,
            index=index,
            out=out,
        )

    def _stream(
        self,
        names: Names | None,
        exclude: Names | None,
        rename: Rename | None,
        options: ReadOptions,
    ) -> Iterator[tuple[str, T]]:
        catalogue = for_dtype(self._catalogue, options)
        chosen = catalogue.select(names, exclude)
        keys = catalogue.renamed(chosen, rename)
        with Within(self.source):
            return _loading.stream(options, catalogue, chosen, keys)

    def _select(self, names: Names | None, exclude: Names | None = None) -> list[str]:  # FORWARD
        return self._catalogue.select(names, exclude)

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
        # FORWARD
        return _load_chosen(self._catalogue, options, names, rename, index, out, lookup=lookup)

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
        if self._owns_sources:
            self._context.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __getstate__(self) -> tuple[str, bytes]:
        token, opening = self._catalogue.reference()
        return token, opening

    def __setstate__(self, state: tuple[str, bytes]) -> None:
        self._attach(_catalogue.Reference(*state).open(), owns_sources=True)


class Checkpoint(BaseCheckpoint[Array]):
    """A read-only mapping from dotted names to arrays, which are read when asked for.

    Make one with `pthrs.open`. It is safe to share between threads and across `fork`, and one
    opened from a path or URL pickles as a reference to that.
    """

    def to_dask(self, name: str) -> Any:
        """A tensor as a lazy `dask.array.Array`, each chunk of which reads only its slice."""
        from ._dask import to_dask

        return to_dask(self, name)


def load_tensors(
    catalogue: Catalogue,
    options: ReadOptions,
    *,
    names: Names | None = None,
    exclude: Names | None = None,
    rename: Rename | None = None,
    index: Mapping[str, AnyIndex] | None = None,
    out: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """Do the work of `Checkpoint.load`, on a catalogue."""
    for keyword, given in (("index", index), ("out", out)):
        if not isinstance(given, Mapping | None):
            raise TypeError(f"{keyword} must map names to values, not be a {type(given).__name__}")
    catalogue = for_dtype(catalogue, options)
    if out and not all(map(catalogue.rows.__contains__, out)):
        out = _without_second_names(catalogue, options, out)
    if index or out:
        require_names(catalogue.label, catalogue.rows, chain(index or (), out or ()))
    if names is None and out is not None:
        chosen = list(out) if exclude is None else catalogue.select(list(out), exclude)
    else:
        if isinstance(names, Iterator):
            names = list(names)  # It is gone through twice.
        chosen = catalogue.select(names, exclude)
        unfilled = sorted(out.keys() - catalogue.select(names)) if out else []
        if unfilled:
            raise ValueError(f"out has buffers that names does not select: {listing(unfilled)}")
    return _load_chosen(catalogue, options, chosen, rename, index, out, lookup=False)


def _load_chosen(
    catalogue: Catalogue,
    options: ReadOptions,
    names: list[str],
    rename: Rename | None,
    index: Mapping[str, AnyIndex] | None,
    out: Mapping[str, Any] | None,
    *,
    lookup: bool,
) -> dict[str, Any]:
    """Read the tensors with exactly these names, and return them by their new names."""
    keys = catalogue.renamed(names, rename)
    indices = list(map(index.get, names)) if index else None
    given = list(map(out.get, names, repeat(ABSENT))) if out else None
    buffers = _as_buffers(catalogue, options, given) if given else None
    with Within(catalogue.label):
        results, omitted = _loading.load(options, catalogue, names, indices, buffers, lookup)
    if given:
        # The caller gets back its own objects, and not the arrays that stood for them.
        results = [
            result if buffer is ABSENT or result is None else buffer
            for result, buffer in zip(results, given, strict=True)
        ]
    loaded = dict(zip(keys, results, strict=True))
    if omitted:
        return {key: result for key, result in loaded.items() if result is not None}
    return loaded


def _as_buffers(catalogue: Catalogue, options: ReadOptions, given: list[Any]) -> Buffers:
    convert = options.devices.as_array if options.devices else as_array
    return Buffers.of(catalogue.context.backend, given, convert)


def _without_second_names(
    catalogue: Catalogue, options: ReadOptions, out: Mapping[str, Any]
) -> dict[str, Any]:
    """Drop the names that the checkpoint lacks, where it fills their buffers by other names."""
    twins = _as_buffers(catalogue, options, list(out.values())).twins().tolist()
    twin_of = dict(zip(out, twins, strict=True))
    filled = {twin for name, twin in twin_of.items() if name in catalogue}
    return {name: out[name] for name in out if name in catalogue or twin_of[name] not in filled}
