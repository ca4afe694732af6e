"""An open checkpoint, as users see it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from typing import Any, Self, TypeAlias, TypeVar

from . import _loading
from ._base.dtypes import Array
from ._base.errors import Within, listing
from ._base.limits import Limits
from ._base.patterns import Names, Rename
from ._base.progress import ProgressOption
from ._catalogue import Catalogue, Reference, open_catalogue
from ._formats.resolve import Location
from ._read.options import Cast, Errors, OpenOptions, ReadOptions, Verify, read_options
from ._table.info import TensorInfo
from ._table.slices import AnyIndex

T = TypeVar("T")

#: What every public function takes as its `source`.
AnySource: TypeAlias = "Location | BaseCheckpoint[Any]"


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
        self._lookups: _loading.Lookups | None = None

    def _lookup_options(self) -> ReadOptions:
        return read_options()

    # What is known without reading

    @property
    def source(self) -> str:
        """The path or URL, without credentials, or a description of the object given."""
        return self._context.label

    @property
    def files(self) -> tuple[str, ...]:
        """The files chosen in a folder or an archive, an index first. Empty for a single file."""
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
        """Every `module.name` that the pickles refer to, as they spell it.

        Protocol 2, which torch uses, spells `builtins.set` as `__builtin__.set`.
        """
        return frozenset(self._catalogue.table.globals())

    def structure(self) -> Any:
        """Return the saved object as `load_object` does, but with a `TensorInfo` for each tensor.

        It reads no tensor, and gives the whole object whatever the root.
        """
        from ._saved_object import describe_saved_object

        with Within(self.source):
            return describe_saved_object(self._catalogue)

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
        """Read one tensor, or a slice of it.

        The other keywords are those of `pthrs.load`. Having nothing else to return, it raises even
        under `errors="skip"`.

        Args:
            name: The tensor's name.
            index: Integers, slices, `...` and `None`, as in NumPy's basic indexing. A list of
                slices gives those parts, joined along the axis in which they differ.
            out: A writable array of the result's shape, to fill and return. The values are
                converted to its dtype.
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
        tensor: T = _loading.read_tensor(self._catalogue, options, name, index, out)
        return tensor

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
        """Read many tensors in one parallel pass.

        The other keywords are those of `pthrs.load`.

        Args:
            index: A slice, as for `read`, for each of some names. The other tensors come whole.
            out: A buffer, as for `read`, for each of some names. Without `names`, its keys are the
                selection. With `names`, each key must be among them. In `index` and `out`, the
                names are those before `rename`.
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
        return _loading.load_tensors(
            self._catalogue,
            options,
            names=names,
            exclude=exclude,
            rename=rename,
            index=index,
            out=out,
        )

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
        """Give `(name, array)` pairs in file order, while another thread reads the next.

        If the caller keeps no array, memory stays within twice the largest result plus 64 MiB.
        Closing or dropping the iterator stops the reading. The keywords are those of `pthrs.load`.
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
        return _loading.stream_tensors(
            self._catalogue, options, names=names, exclude=exclude, rename=rename
        )

    def verify(self, *, threads: int | None = None, progress: ProgressOption = None) -> None:
        """Check every CRC and every view's bounds, and raise one error that lists what is wrong."""
        from ._read.verifying import verify

        options = read_options(threads=threads, progress=progress)
        with Within(self.source):
            verify(self._context, options, self._catalogue.table)

    # The protocols

    def __getitem__(self, name: str) -> T:
        if self._lookups is None:
            self._lookups = _loading.Lookups(self._catalogue, self._lookup_options())
        tensor: T = self._lookups.read(name)
        return tensor

    def get(self, name: str, default: Any = None) -> Any:
        # A mapping's own method would take a `KeyError` from within the read for an absent name.
        return self[name] if name in self._catalogue else default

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
        self._attach(Reference(*state).open(), owns_sources=True)


class Checkpoint(BaseCheckpoint[Array]):
    """A read-only mapping from dotted names to arrays, which are read when asked for.

    Make one with `pthrs.open`, and close it or use it in a `with` block. `checkpoint[name]` reads a
    tensor, while `len`, iteration and `in` read nothing. Every name in `tensors` is a key, even one
    that cannot be read. A notebook shows it as a table, and completes its keys.

    It is safe to share between threads and across `fork`. One that was opened from a path or URL
    pickles as a reference to that.
    """

    def to_dask(self, name: str) -> Any:
        """Return a tensor as a lazy `dask.array.Array`, each chunk of which reads its own slice.

        It has the dtype that `read` gives by default. Chunks follow Dask's `array.chunk-size`, and
        are cut along the axes that are slowest in the file.

        An array from a path or URL still works once the checkpoint is closed. One from bytes or a
        file object needs it open, and works only on threads.
        """
        from ._dask import to_dask

        return to_dask(self._catalogue, name)
